"""The rows of an array as a file holds them."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featkit._errors import DataError
from featkit._io.cursor import ByteCursor, truncated_error
from featkit._io.stores import ByteStore
from featkit._rows import LONG_BYTES, Array, OrderedMap, Rows, Span, split_into_spans
from featkit._tables.provenance import FrameFacts

NUMERIC_KINDS = "fiubc"


class StoredArray(Rows):
    encoding: str
    place: str | None = None  # how an scp would name it, if one can
    frame_seconds: float | None = None  # if the format records it
    facts: FrameFacts | None = None  # from its table's record, unless all entries there are alike
    is_pcm = False  # whether `load` takes signed integers for samples, and scales them to ±1


def read_into_array(store: ByteStore, offset: int, target: Array) -> Array:
    if target.size:
        count = store.read_into(offset, target.reshape(-1).view(np.uint8).data)
        if count < target.nbytes:
            raise truncated_error(target.nbytes, count)
    return target


def bytes_of_array(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def checked_cast(array: Array, dtype: Any) -> Array:
    if array.dtype == dtype:
        return array
    if array.dtype.kind == "c":
        raise DataError(f"it is complex, and {np.dtype(dtype).name} is not")
    try:
        with np.errstate(over="raise"):
            return array.astype(dtype, copy=False)
    except FloatingPointError:
        cause = f"it holds values too large for {np.dtype(dtype).name}"
        raise DataError(cause, "Store a wider type.") from None


def as_float32(array: Array, is_pcm: bool, where: str) -> NDArray[np.float32]:
    # No audio has 64 bits. They are NumPy's default, as for the ids of k-means.
    if array.dtype.kind == "i" and array.itemsize == 8:
        return array.astype(np.float32)
    if array.dtype.kind == "i" and is_pcm:
        return np.asarray(array / 2 ** (8 * array.itemsize - 1), np.float32)
    if array.dtype.kind != "f" and (is_pcm or array.dtype.kind not in "iu"):
        raise TypeError(f"{where} holds {array.dtype}, which has no one meaning as float32")
    return array.astype(np.float32, copy=False)


def checked_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    # An empty array takes no bytes, so nothing else would catch an absurd second axis.
    if len(shape) > 32 or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > 2**48:
        raise DataError(f"its header gives the impossible shape {shape}")
    return shape


class DenseArray(StoredArray):
    """Values of one type, row after row."""

    def __init__(
        self, cursor: ByteCursor, shape: tuple[int, ...], dtype: np.dtype[Any], encoding: str
    ) -> None:
        self.shape, self.encoding, self._stored_type = checked_shape(shape), encoding, dtype
        self.dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
        self._store, self._offset = cursor.take(math.prod(shape) * dtype.itemsize)

    def read(self, first: int, stop: int) -> Array:
        skipped = first * math.prod(self.shape[1:]) * self.dtype.itemsize
        return self._fetch(skipped, (stop - first, *self.shape[1:]))

    def whole(self) -> Array:
        return self._fetch(0, self.shape)

    def _fetch(self, skipped: int, shape: tuple[int, ...]) -> Array:
        values = read_into_array(
            self._store, self._offset + skipped, np.empty(shape, self._stored_type)
        )
        return values if self.dtype is self._stored_type else values.astype(self.dtype)


class LoadedArray(StoredArray):
    """From a format that cannot be read in part."""

    def __init__(self, array: Array, encoding: str, *, is_pcm: bool = False) -> None:
        if array.dtype.kind not in NUMERIC_KINDS:
            raise DataError(f"it holds {array.dtype}, not numbers")
        self._array, self.encoding, self.is_pcm = array, encoding, is_pcm
        self.shape, self.dtype = array.shape, array.dtype.newbyteorder("=")

    def read(self, first: int, stop: int) -> Array:
        return np.array(self._array[first:stop], self.dtype, order="C")

    def whole(self) -> Array:
        return np.array(self._array, self.dtype, order="C")


# MERGED: Parts of a matrix, which an scp names as `[0:9]`, `[0:9,2:4]` or `[:,2:4]`, ends included.


# Kaldi allows this, since segment times are rounded and the last frames are snipped.
_ROW_OVERSHOOT = 3
_SPAN = r"(?:([0-9]{1,18}):([0-9]{1,18})|:)"
_RANGE = re.compile(rf"{_SPAN}(?:,{_SPAN})?")


class ArrayRange(StoredArray):
    def __init__(
        self, whole: StoredArray, rows: range, columns: Sequence[int] | None = None
    ) -> None:
        self.facts = whole.facts and whole.facts.of_rows(rows)
        if isinstance(whole, ArrayRange):  # Kaldi rejects a range of a range.
            rows = whole.rows[rows.start : rows.stop]
            if whole._columns is not None:
                outer = whole._columns
                columns = outer if columns is None else [outer[column] for column in columns]
            whole = whole._whole
        self._whole: StoredArray = whole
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

    def prepare(self, each: OrderedMap) -> None:
        self._whole.prepare(each)

    def spans(self) -> Iterator[Span]:
        """By what is read, which may be far more than the columns that are kept."""
        return split_into_spans(len(self.rows), next(self._whole.spans())[1])

    @property
    def is_long(self) -> bool:
        return self._whole.nbytes * len(self.rows) > LONG_BYTES * self._whole.shape[0]


def split_range(place: str) -> tuple[str, str | None]:
    if place.endswith("]") and (start := place.rfind("[")) > 0 and ":" in place[start:]:
        return place[:start], place[start + 1 : -1]
    return place, None


def apply_range(whole: StoredArray, text: str) -> ArrayRange:
    if not (match := _RANGE.fullmatch(text)):
        raise DataError(f"[{text}] is not a range", "Write [0:9], [0:9,2:4] or [:,2:4].")
    first, last, left, right = (int(end) if end else None for end in match.groups())
    why_outside = DataError(
        f"[{text}] does not fit its shape, {whole.shape}", "Ranges include their ends."
    )
    if len(whole.shape) < (1 if left is None else 2) or not whole.shape[0]:
        raise why_outside
    rows, columns = range(whole.shape[0]), None
    if first is not None and last is not None:
        if first > last or first >= len(rows) or last >= len(rows) + _ROW_OVERSHOOT:
            raise why_outside
        rows = rows[first : last + 1]
    if left is not None and right is not None:
        if len(whole.shape) != 2 or not left <= right < whole.shape[1]:
            raise why_outside
        columns = range(left, right + 1)
    return ArrayRange(whole, rows, columns)
