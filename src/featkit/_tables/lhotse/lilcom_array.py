"""Matrices that lilcom has compressed. The extra `lilcom` decodes them.

A matrix is one *piece*, or in lhotse's .lca archives a piece for every 500 rows. A piece is the
bytes `L` and 0, and then a stream of integers: the number of axes, the precision, the length and a
prediction coefficient of each axis, and one integer for each value. There is no checksum.

The library allocates whatever a header claims, and prints its own complaints. So it is given a
piece only once that piece's header has been read here, and has the shape that it should. Beyond the
header it is safe: it reads one integer for each value, and checks every read against the end.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from featkit import _limits as limits
from featkit._errors import DataError, UsageError, missing_extra_message
from featkit._io.cursor import truncated_error
from featkit._io.stores import ByteStore, read_bytes
from featkit._rows import Array
from featkit._tables.stored import StoredArray

_ROWS_PER_PIECE = 500
_MAGIC = b"L\0"
_HEADER_BYTES = 160  # at most
_MOST_AXES = 16
_MOST_BYTES_PER_VALUE = 5
_LARGEST_PRECISION = 20  # Values are multiples of 2 to a power that is at most this far from 0.
_LARGEST_COEFFICIENT = 256
_CACHE_BYTES = 2**22

_DAMAGED_HINT = "Copy it again. If it was written again after the manifest, use the new manifest."


def import_lilcom() -> Any:
    try:
        import lilcom
    except ImportError:
        what = "reading features that lhotse has compressed"
        raise UsageError(missing_extra_message(what, "lilcom")) from None
    return lilcom


class RecentPieces:
    """The latest decoded pieces of a table. Cuts that follow each other often share one."""

    def __init__(self) -> None:
        # It is replaced and never changed, so neither threads nor a fork need a lock.
        self._pieces: dict[Hashable, Array] = {}

    def get(self, name: Hashable) -> Array | None:
        return self._pieces.get(name)

    def add(self, name: Hashable, piece: Array) -> None:
        """The newest piece is kept whatever its size, since it may be a whole recording."""
        kept = {name: piece}
        room = _CACHE_BYTES - piece.nbytes
        for other_name, other in self._pieces.items():
            room -= other.nbytes
            if room < 0:
                break
            kept[other_name] = other
        self._pieces = kept


class LilcomArray(StoredArray):
    """Pieces of these `sizes` that lie one after another from `offset` on."""

    encoding = "lilcom"
    dtype = np.dtype(np.float32)

    def __init__(
        self,
        store: ByteStore,
        offset: int,
        sizes: Sequence[int],
        recent: RecentPieces,
        store_name: Hashable,
    ) -> None:
        """`store_name` tells this store from any other that shares the `recent` pieces."""
        self._store = store
        self._store_name = store_name
        self._recent = recent
        self._edges = list(itertools.accumulate(sizes, initial=offset))
        self._latest: tuple[int, Array] | None = None  # A long piece is read in many blocks.
        stored_bytes = self._edges[-1] - offset
        if self._edges[-1] > store.size:
            raise truncated_error(stored_bytes, max(0, store.size - offset))

        last_start = self._edges[-2]
        head = read_bytes(store, last_start, min(sizes[-1], _HEADER_BYTES))
        last_rows, *row_shape = _shape_in_header(head, last_start)
        self._rows_per_piece = _ROWS_PER_PIECE if len(sizes) > 1 else last_rows
        self.shape = (self._rows_per_piece * (len(sizes) - 1) + last_rows, *row_shape)
        if last_rows > self._rows_per_piece:
            raise _damaged(last_start, f"has {last_rows} rows, where the most is {_ROWS_PER_PIECE}")
        if self.nbytes > max(limits.LILCOM_BYTES, limits.LILCOM_GROWTH * stored_bytes):
            claim = f"claims the shape {self.shape}, for only {stored_bytes} bytes"
            raise _damaged(last_start, claim)

    def read(self, first: int, stop: int) -> Array:
        step = self._rows_per_piece
        values = np.empty((stop - first, *self.shape[1:]), self.dtype)
        for start in range(first - first % step, stop, step):
            low, high = max(first, start), min(stop, start + step)
            is_all = low == start and high == min(start + step, self.shape[0])
            piece = self._decode(start // step) if is_all else self._shared_piece(start // step)
            values[low - first : high - first] = piece[low - start : high - start]
        return values

    def _shared_piece(self, index: int) -> Array:
        """A piece of which only some rows are wanted. The others may be wanted next."""
        latest = self._latest
        if latest and latest[0] == index:
            return latest[1]
        name = (self._store_name, *self._edges[index : index + 2], self._shape_of_piece(index))
        piece = self._recent.get(name)
        if piece is None:
            piece = self._decode(index)
            self._recent.add(name, piece)
        self._latest = index, piece
        return piece

    def _shape_of_piece(self, index: int) -> tuple[int, ...]:
        rows = min(self._rows_per_piece, self.shape[0] - index * self._rows_per_piece)
        return (rows, *self.shape[1:])

    def _decode(self, index: int) -> Array:
        start, end = self._edges[index : index + 2]
        shape = self._shape_of_piece(index)
        value_count = self.size // self.shape[0] * shape[0]
        if end - start > _HEADER_BYTES + _MOST_BYTES_PER_VALUE * value_count:
            raise _damaged(start, f"has {end - start} bytes, too many for the shape {shape}")
        data = read_bytes(self._store, start, end - start)
        if (claimed := _shape_in_header(data[:_HEADER_BYTES], start)) != shape:
            raise _damaged(start, f"has the shape {claimed}, and should have {shape}")
        try:
            piece: Array = import_lilcom().decompress(data)
        except ValueError:
            raise _damaged(start, "is cut short, or does not end where its values do") from None
        if not np.isfinite(piece).all():
            raise _damaged(start, "decodes to values that are not finite")
        return piece


def _damaged(offset: int, what: str) -> DataError:
    return DataError(f"damaged: the lilcom data at byte {offset} {what}", _DAMAGED_HINT)


def _shape_in_header(head: bytes, offset: int) -> tuple[int, ...]:
    """The shape of the piece that starts with `head`. `offset` is only for errors."""
    if not head.startswith(_MAGIC):
        raise DataError(f"damaged: no lilcom data starts at byte {offset}", _DAMAGED_HINT)
    integers = _header_integers(head[len(_MAGIC) :])
    axes = next(integers, 0)
    fields = list(itertools.islice(integers, 1 + 2 * axes)) if 1 <= axes <= _MOST_AXES else []
    shape, coefficients = tuple(fields[1::2]), fields[2::2]
    is_valid = (
        len(fields) == 1 + 2 * axes > 1
        and abs(fields[0]) <= _LARGEST_PRECISION
        and min(shape) >= 1
        and max(map(abs, coefficients)) <= _LARGEST_COEFFICIENT
    )
    if not is_valid:
        raise _damaged(offset, "has an impossible header")
    return shape


def _header_integers(data: bytes) -> Iterator[int]:
    """Decode the first integers of a stream, until it ends or shows that it is no header.

    Bits are read from the lowest up, and the first five give the first integer's width in bits.
    Before each integer stands the change of width for the next one: 0 for none, 1 0 for one less,
    and 1 1 for one more. An integer that is as wide as both its neighbours has its top bit set, so
    that bit is left out. A width of 0 starts a run of zeros, which no header has.
    """
    bits = int.from_bytes(data, "little")
    width, position = bits & 31, 5
    if width == 31:  # One more bit tells 31 from 32.
        width, position = width + (bits >> 5 & 1), 6
    previous_width = width
    while 1 <= width <= 32:
        changes, grows = bits >> position & 1, bits >> position + 1 & 1
        position += 1 + changes
        next_width = width + changes * (1 if grows else -1)
        has_implied_bit = width >= max(previous_width, next_width)
        stored_width = width - has_implied_bit
        unsigned = (bits >> position) % (1 << stored_width) + (has_implied_bit << stored_width)
        position += stored_width
        if position > 8 * len(data):
            return
        yield -(unsigned + 1) // 2 if unsigned % 2 else unsigned // 2
        previous_width, width = width, next_width
