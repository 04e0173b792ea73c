"""Parts of a matrix, which an scp names as `[0:9]`, `[0:9,2:4]` or `[:,2:4]`, ends included."""

import re
from collections.abc import Iterator, Sequence

from featkit._errors import DataError
from featkit._rows import LONG_BYTES, Array, Map, Span, spans
from featkit._tables.stored import Stored

# Kaldi allows this, since segment times are rounded and the last frames are snipped.
_ROW_OVERSHOOT = 3
_SPAN = r"(?:([0-9]{1,18}):([0-9]{1,18})|:)"
_RANGE = re.compile(rf"{_SPAN}(?:,{_SPAN})?")


class Part(Stored):
    def __init__(self, whole: Stored, rows: range, columns: Sequence[int] | None = None) -> None:
        self.facts = whole.facts and whole.facts.of_rows(rows)
        if isinstance(whole, Part):  # Kaldi rejects a range of a range.
            rows = whole.rows[rows.start : rows.stop]
            if whole._columns is not None:
                outer = whole._columns
                columns = outer if columns is None else [outer[column] for column in columns]
            whole = whole._whole
        self._whole: Stored = whole
        self.rows: range = rows
        self._columns: Sequence[int] | None = columns
        self.shape = (len(rows), *(whole.shape[1:] if columns is None else [len(columns)]))
        self.dtype, self.encoding, self.is_pcm = whole.dtype, whole.encoding, whole.is_pcm
        self.frame_seconds = whole.frame_seconds
        spans = f"{rows.start}:{rows.stop - 1}"
        if columns is not None:
            spans += f",{columns[0]}:{columns[-1]}"
        in_a_row = columns is None or list(columns) == list(range(columns[0], columns[-1] + 1))
        self.place = f"{whole.place}[{spans}]" if whole.place and in_a_row else None

    def read(self, first: int, stop: int) -> Array:
        values = self._whole.read(self.rows.start + first, self.rows.start + stop)
        return values if self._columns is None else values.take(self._columns, axis=1)

    def prepare(self, each: Map) -> None:
        self._whole.prepare(each)

    def spans(self) -> Iterator[Span]:
        """By what is read, which may be far more than the columns that are kept."""
        return spans(len(self.rows), next(self._whole.spans())[1])

    @property
    def is_long(self) -> bool:
        return self._whole.nbytes * len(self.rows) > LONG_BYTES * self._whole.shape[0]


def split_range(place: str) -> tuple[str, str | None]:
    if place.endswith("]") and (start := place.rfind("[")) > 0 and ":" in place[start:]:
        return place[:start], place[start + 1 : -1]
    return place, None


def apply_range(whole: Stored, text: str) -> Part:
    if not (match := _RANGE.fullmatch(text)):
        raise DataError(f"[{text}] is not a range", "Write [0:9], [0:9,2:4] or [:,2:4].")
    first, last, left, right = (int(end) if end else None for end in match.groups())
    misfit = DataError(
        f"[{text}] does not fit its shape, {whole.shape}", "Ranges include their ends."
    )
    if len(whole.shape) < (1 if left is None else 2) or not whole.shape[0]:
        raise misfit
    rows, columns = range(whole.shape[0]), None
    if first is not None and last is not None:
        if first > last or first >= len(rows) or last >= len(rows) + _ROW_OVERSHOOT:
            raise misfit
        rows = rows[first : last + 1]
    if left is not None and right is not None:
        if len(whole.shape) != 2 or not left <= right < whole.shape[1]:
            raise misfit
        columns = range(left, right + 1)
    return Part(whole, rows, columns)
