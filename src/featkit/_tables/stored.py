"""An array in a file, whose shape and type are known but whose values have not been read.

Every format's reader returns a `StoredArray`. That is a kind of `Rows`, so the caller can ask for
the shape alone, a few rows, or everything. This module also has Kaldi's ranges, such as
`feats.ark:12[0:9]`, and the rules for converting stored values to another type.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from featkit._errors import DataError
from featkit._io.cursor import ByteCursor, truncated_error
from featkit._io.specifiers import split_offset
from featkit._io.stores import ByteStore
from featkit._rows import LONG_BYTES, Array, OrderedMap, Rows, Span, split_into_spans
from featkit._tables.provenance import FrameFacts

NUMERIC_KINDS = "fiubc"  # values of `dtype.kind`: float, signed, unsigned, boolean and complex

_MAX_AXES = 32
_MAX_ELEMENTS = 2**48

# Kaldi lets a range end this many rows too late, because segment times are rounded and the last
# frames of a recording are snipped.
_ROW_OVERSHOOT = 3
_INTERVAL = r"(?:([0-9]{1,18}):([0-9]{1,18})|:)"
_RANGE = re.compile(rf"{_INTERVAL}(?:,{_INTERVAL})?")


class StoredArray(Rows):
    """The rows of one stored array, and what its file says about them."""

    encoding: str  # the name that `inspect` shows, such as FM, CM or npy
    place: str | None = None  # how an scp line would point to it, such as feats.ark:12
    frame_seconds: float | None = None  # the frame shift, if the format stores one as HTK does
    facts: FrameFacts | None = None  # set by `Catalog.with_frame_facts`
    is_pcm = False  # whether `as_float32` takes signed integers for samples, and scales them to ±1


class DenseArray(StoredArray):
    """Values of one type that lie row after row, so that any rows can be read on their own."""

    def __init__(
        self, cursor: ByteCursor, shape: tuple[int, ...], dtype: np.dtype[Any], encoding: str
    ) -> None:
        """The values start at the cursor, which is moved past them."""
        self.shape = checked_shape(shape)
        self.encoding = encoding
        self.dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
        self._dtype_in_file = dtype
        self._store, self._offset = cursor.take(math.prod(shape) * dtype.itemsize)

    def read(self, first: int, stop: int) -> Array:
        skipped_bytes = first * math.prod(self.shape[1:]) * self.dtype.itemsize
        return self._read_values(skipped_bytes, (stop - first, *self.shape[1:]))

    def whole(self) -> Array:
        return self._read_values(0, self.shape)

    def _read_values(self, skipped_bytes: int, shape: tuple[int, ...]) -> Array:
        values = np.empty(shape, self._dtype_in_file)
        read_into_array(self._store, self._offset + skipped_bytes, values)
        return values if self.dtype is self._dtype_in_file else values.astype(self.dtype)


class LoadedArray(StoredArray):
    """An array that is already in memory, because its format cannot be read in part."""

    def __init__(self, array: Array, encoding: str, *, is_pcm: bool = False) -> None:
        if array.dtype.kind not in NUMERIC_KINDS:
            raise DataError(f"it holds {array.dtype}, not numbers")
        self._array = array
        self.shape = array.shape
        self.dtype = array.dtype.newbyteorder("=")
        self.encoding = encoding
        self.is_pcm = is_pcm

    def read(self, first: int, stop: int) -> Array:
        return np.array(self._array[first:stop], self.dtype, order="C")

    def whole(self) -> Array:
        return np.array(self._array, self.dtype, order="C")


class ArrayRange(StoredArray):
    """Some of the rows of a stored array, and optionally only some of its columns."""

    def __init__(
        self, whole: StoredArray, rows: range, columns: Sequence[int] | None = None
    ) -> None:
        self.facts = whole.facts and whole.facts.of_rows(rows)
        if isinstance(whole, ArrayRange):
            # Kaldi rejects a range of a range, so `place` must name one range of the original.
            rows = whole.rows[rows.start : rows.stop]
            if whole._columns is not None:
                outer = whole._columns
                columns = outer if columns is None else [outer[column] for column in columns]
            whole = whole._whole
        self._whole: StoredArray = whole
        self.rows: range = rows
        self._columns: Sequence[int] | None = columns
        self.shape = (len(rows), *(whole.shape[1:] if columns is None else [len(columns)]))
        self.dtype = whole.dtype
        self.encoding = whole.encoding
        self.is_pcm = whole.is_pcm
        self.frame_seconds = whole.frame_seconds
        self.place = _place_of_range(whole.place, rows, columns)

    def read(self, first: int, stop: int) -> Array:
        values = self._whole.read(self.rows.start + first, self.rows.start + stop)
        return values if self._columns is None else values.take(self._columns, axis=1)

    def prepare(self, each: OrderedMap) -> None:
        self._whole.prepare(each)

    # Whole rows are read even if few columns are kept, so the next two go by the size of those.

    def spans(self) -> Iterator[Span]:
        _, rows_per_block = next(self._whole.spans())
        return split_into_spans(len(self.rows), rows_per_block)

    @property
    def is_long(self) -> bool:
        return self._whole.nbytes * len(self.rows) > LONG_BYTES * self._whole.shape[0]


def _place_of_range(place: str | None, rows: range, columns: Sequence[int] | None) -> str | None:
    """The range in an scp's notation, or None if that cannot express it."""
    if not place:
        return None
    if columns is None:
        return f"{place}[{rows.start}:{rows.stop - 1}]"
    if list(columns) != list(range(columns[0], columns[-1] + 1)):
        return None
    return f"{place}[{rows.start}:{rows.stop - 1},{columns[0]}:{columns[-1]}]"


def split_range(place: str) -> tuple[str, str | None]:
    """Split `feats.ark:12[0:9]` into `feats.ark:12` and `0:9`. With no range, that is None."""
    if place.endswith("]"):
        bracket = place.rfind("[")
        if bracket > 0 and ":" in place[bracket:]:
            return place[:bracket], place[bracket + 1 : -1]
    return place, None


def split_place(place: str) -> tuple[str, int | None]:
    """The path and the offset of a place such as `feats.ark:12[0:9]`, without its range."""
    without_range, _ = split_range(place)
    return split_offset(without_range)


def apply_range(whole: StoredArray, text: str) -> ArrayRange:
    """Select a range in Kaldi's notation: `0:9`, `0:9,2:4` or `:,2:4`. Both ends are included."""
    match = _RANGE.fullmatch(text)
    if not match:
        raise DataError(f"[{text}] is not a range", "Write [0:9], [0:9,2:4] or [:,2:4].")
    first, last, left, right = (int(number) if number else None for number in match.groups())
    misfit = DataError(
        f"[{text}] does not fit its shape, {whole.shape}", "Ranges include their ends."
    )
    if not whole.shape or not whole.shape[0]:
        raise misfit

    rows = range(whole.shape[0])
    if first is not None and last is not None:
        if first > last or first >= len(rows) or last >= len(rows) + _ROW_OVERSHOOT:
            raise misfit
        rows = rows[first : last + 1]

    columns = None
    if left is not None and right is not None:
        if len(whole.shape) != 2 or not left <= right < whole.shape[1]:
            raise misfit
        columns = range(left, right + 1)
    return ArrayRange(whole, rows, columns)


def checked_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a shape that was read from a header, unless no array can have it."""
    # An empty array takes no bytes, so no check of the file's size would catch (0, 10**18).
    elements_if_not_empty = math.prod(filter(None, shape))
    if len(shape) > _MAX_AXES or min(shape, default=0) < 0 or elements_if_not_empty > _MAX_ELEMENTS:
        raise DataError(f"its header gives the impossible shape {shape}")
    return shape


def read_into_array(store: ByteStore, offset: int, target: Array) -> Array:
    """Fill a contiguous array with the bytes at `offset`, and return it."""
    if target.size:
        count = store.read_into(offset, target.reshape(-1).view(np.uint8).data)
        if count < target.nbytes:
            raise truncated_error(target.nbytes, count)
    return target


def bytes_of_array(array: Array) -> memoryview:
    """The array's bytes, row after row. A contiguous array is not copied."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def checked_cast(array: Array, dtype: DTypeLike) -> Array:
    """Like `astype`, but refuses to drop an imaginary part or to overflow to infinity."""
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
    """Convert stored values as `featkit.load` documents. `where` names them in the error."""
    kind = array.dtype.kind
    # No audio has 64-bit samples. That is only NumPy's default, as for the ids from k-means.
    if kind == "i" and array.itemsize == 8:
        return array.astype(np.float32)
    if kind == "i" and is_pcm:
        return np.asarray(array / 2 ** (8 * array.itemsize - 1), np.float32)
    if kind != "f" and (is_pcm or kind not in "iu"):
        raise TypeError(f"{where} holds {array.dtype}, which has no one meaning as float32")
    return array.astype(np.float32, copy=False)
