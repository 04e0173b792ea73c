"""The rows of an array as a file holds them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featkit._errors import DataError
from featkit._rows import Array, Rows
from featkit._streams.cursor import Cursor, cut_short
from featkit._streams.stores import Store
from featkit._tables.provenance import FrameFacts

NUMERIC_KINDS = "fiubc"


class Stored(Rows):
    encoding: str
    place: str | None = None  # how an scp would name it, if one can
    frame_seconds: float | None = None  # if the format records it
    facts: FrameFacts | None = None  # from its table's record, unless all entries there are alike
    is_pcm = False  # whether `load` takes signed integers for samples, and scales them to ±1


def fetch(store: Store, offset: int, target: Array) -> Array:
    if target.size:
        count = store.read_into(offset, target.reshape(-1).view(np.uint8).data)
        if count < target.nbytes:
            raise cut_short(target.nbytes, count)
    return target


def raw(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def cast(array: Array, dtype: Any) -> Array:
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


class Dense(Stored):
    """Values of one type, row after row."""

    def __init__(
        self, cursor: Cursor, shape: tuple[int, ...], dtype: np.dtype[Any], encoding: str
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
        values = fetch(self._store, self._offset + skipped, np.empty(shape, self._stored_type))
        return values if self.dtype is self._stored_type else values.astype(self.dtype)


class Loaded(Stored):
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
