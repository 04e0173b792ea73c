"""x.parquet as an OUT.

The pages of `feats` go to the file as they come. Only the keys, texts and speakers of the present
group of rows are held, and follow its features. Where a page or a group ends depends on the values
alone, and not on the batches that they came in.
"""

import json
from collections.abc import Iterable

import numpy as np

from featkit import _limits as limits
from featkit._errors import JobError, UsageError, missing_extra_message
from featkit._io.sinks import Bytes, Sink
from featkit._rows import BLOCK_BYTES, Array, Rows
from featkit._tables.formats.base import FileWriter
from featkit._tables.notes import NO_NOTES
from featkit._tables.parquet import OWN_START, trailer
from featkit._tables.parquet.footer import ColumnChunk, WrittenGroup, encode_footer
from featkit._tables.parquet.pages import (
    STORABLE_TYPES,
    EncodedPage,
    FeatsType,
    PagePlan,
    encode_text_page,
    feats_wrapping,
    plan_pages,
)

# Other readers hold a whole group in memory, in several forms.
_GROUP_BYTES = 2**25
_GROUP_ROWS = 2**15
_MOST_NUMBERS = 2**31 - 1  # in one cell, since Arrow counts a list's items in 32 bits
_TEXT_COLUMNS = "key", "text", "speaker"
_TYPE_OF_NO_VALUES = FeatsType(np.dtype("float32"), ())
_EMPTY_PAGE = PagePlan(0, 0, starts_value=True)


class ParquetWriter(FileWriter):
    holds_repeats = True
    holds_notes = True
    holds_record = True

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        try:
            import pyarrow  # noqa: F401  The footer needs it, and the job should not fail only then.
        except ImportError:
            raise UsageError(missing_extra_message(f"{sink.name}: Parquet", "parquet")) from None
        self._feats: FeatsType | None = None  # that of the first value with any frames
        self._page_index = bytearray()
        self._groups: list[WrittenGroup] = []
        self._columns_in_use = {"key", "feats"}

        self._size = len(OWN_START)  # with the bytes that are still unsent
        self._sent_size = 0
        self._unsent: list[Bytes] = [OWN_START]
        self._begin_group()

    def write(self, entries: Iterable[tuple[str, Array | Rows]]) -> None:
        for key, value in entries:
            self._check_value(key, value)
            cells = self._text_cells(key)
            row_bytes = value.nbytes + sum([len(cell) for cell in cells if cell])
            if self._group_bytes + row_bytes > _GROUP_BYTES or len(self._cells) == _GROUP_ROWS:
                self._end_group()
            self._group_bytes += row_bytes
            self._cells.append(cells)
            self._add_value(value)
        self._send()

    def close(self) -> None:
        self._end_group()
        feats = self._feats or _TYPE_OF_NO_VALUES
        record = self.recorder.record if self.recorder else None
        # This copy of the front end is for other programs, which cannot find the trailer.
        about = {"version": trailer.VERSION} | (record.provenance.as_json() if record else {})
        columns = [x for x in ("key", "feats", "text", "speaker") if x in self._columns_in_use]
        footer = encode_footer(columns, feats, self._groups, {"featkit": json.dumps(about)})
        encoded_record = record.encode() if record else b""
        self._unsent += trailer.encode_ending(feats, self._page_index, encoded_record, footer)
        self._send()

    def _check_value(self, key: str, value: Array | Rows) -> None:
        """A column has one type, and a frame of an `Array2D` has one length."""
        is_like_the_first = self._feats is not None and self._feats == (
            value.dtype,
            value.shape[1:],
        )
        if is_like_the_first and value.ndim and value.size <= _MOST_NUMBERS:
            return
        if value.ndim in (1, 2) and not value.shape[0]:  # Kaldi's empty matrix has no width.
            return
        if value.ndim not in (1, 2) or not value.size or value.dtype.name not in STORABLE_TYPES:
            raise JobError(
                f"{key}: it is {value.dtype.name} of shape {value.shape}, and {self._sink.name} "
                "holds only vectors or matrices of real numbers",
                "Write x.npz.",
            )
        if value.size > _MOST_NUMBERS or (value.ndim == 2 and value.shape[1] > limits.COLUMNS):
            raise JobError(
                f"{key}: a matrix of shape {value.shape} is too large for a cell of Parquet",
                "Cut it with segments or --chunk, or write an archive.",
            )
        feats = FeatsType(value.dtype.newbyteorder("="), value.shape[1:])
        self._feats = first = self._feats or feats
        if feats != first:
            can_cast = feats.frame_shape == first.frame_shape
            raise JobError(
                f"{key}: it is {feats}, and each value before it in {self._sink.name} is {first}",
                "Give all one type, as --dtype does." if can_cast else "Write x.ark or x.npz.",
            )

    def _text_cells(self, key: str) -> list[bytes | None]:
        """The row's cells in the `_TEXT_COLUMNS`."""
        cells: list[bytes | None] = []
        for name, text in zip(_TEXT_COLUMNS, (key, *self.notes.get(key, NO_NOTES)), strict=True):
            try:
                cells.append(None if text is None else text.encode())
            except UnicodeEncodeError:
                raise JobError(
                    f"{key}: its {name} is not UTF-8, as all text in {self._sink.name} must be",
                    "Convert the list that it comes from with iconv, or write an archive.",
                ) from None
        return cells

    def _add_value(self, value: Array | Rows) -> None:
        if not value.size:  # Its page is the same for any type.
            self._add_feats_page(_EMPTY_PAGE, b"", _TYPE_OF_NO_VALUES)
            return
        feats = self._feats
        assert feats
        for plan, values in plan_pages(value, feats):
            self._add_feats_page(plan, values, feats)

    def _add_feats_page(self, plan: PagePlan, values: Bytes, feats: FeatsType) -> None:
        page = feats_wrapping(plan, feats).around(values)
        self._page_index += trailer.PAGE_ENTRY.pack(self._size, page.size, *plan)
        self._add_page(page, self._feats_chunk)

    def _add_page(self, page: EncodedPage, chunk: ColumnChunk) -> None:
        chunk.count(page)
        self._unsent += page.head, page.values, page.tail
        self._size += page.size
        if self._size - self._sent_size > BLOCK_BYTES:
            self._send()

    def _send(self) -> None:
        if self._unsent:
            self._sink.write(self._unsent)
        self._unsent = []
        self._sent_size = self._size

    def _begin_group(self) -> None:
        self._feats_chunk = ColumnChunk(self._size)
        self._cells: list[list[bytes | None]] = []
        self._group_bytes = 0

    def _end_group(self) -> None:
        """A column with only nulls so far is written too, since a later group may have text."""
        if not self._cells:
            return
        chunks = {"feats": self._feats_chunk}
        for name, cells in zip(_TEXT_COLUMNS, zip(*self._cells, strict=True), strict=True):
            chunks[name] = ColumnChunk(self._size)
            self._add_page(encode_text_page(cells), chunks[name])
            if cells.count(None) < len(cells):
                self._columns_in_use.add(name)
        self._groups.append(WrittenGroup(len(self._cells), chunks))
        self._begin_group()
