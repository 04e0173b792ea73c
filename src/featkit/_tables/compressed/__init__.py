"""Kaldi's compressed matrices, to the byte.

After the token come the least value and the range as float32, and the rows and columns as int32.
`CM2` and `CM3` then hold each value as a 16-bit or 8-bit fraction of the range, row by row. `CM`
holds four 16-bit fractions for each column (its least, its quartiles, its largest), and then a byte
for each value, column by column: 0 to 64, 64 to 192 and 192 to 255 span the three intervals.
"""

import functools
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from featkit._errors import DataError
from featkit._native import loader
from featkit._native.arena import address
from featkit._streams.cursor import Cursor
from featkit._streams.framing import BINARY
from featkit._tables.stored import Array, Stored, checked_shape, fetch

GROUP = 16  # columns that the encoder takes at once
HEADER = struct.Struct("<ffii")
_FLOAT32 = np.dtype(np.float32)
_DECODING = "featkit._tables.compressed.decoding"
_LEVELS = {"CM2": 65535, "CM3": 255}
# For --compression-method 2 to 7: the token, and the least value and the range if they are fixed.
_METHODS: dict[int, tuple[str, tuple[float, float] | None]] = {
    2: ("CM", None),
    3: ("CM2", None),
    4: ("CM2", (-32768, 65535)),
    5: ("CM3", None),
    6: ("CM3", (0, 255)),
    7: ("CM3", (0, 1)),
}


class Packed(NamedTuple):
    """A compressed matrix as it stands in an archive."""

    head: bytes
    body: Array  # bytes
    shape: tuple[int, ...]


def _method(method: int, rows: int) -> tuple[str, tuple[float, float] | None]:
    return _METHODS[method if method > 1 else 2 if rows > 8 else 3]


def body_size(token: str, rows: int, columns: int) -> int:
    return columns * (8 + rows if token == "CM" else 2 * rows if token == "CM2" else rows)


@functools.cache
def decoder(token: str) -> loader.Kernel:
    return loader.load(_DECODING, token, 5)


def _head(token: str, header: bytes) -> bytes:
    return BINARY + token.encode() + b" " + header


class Compressed(Stored):
    dtype = _FLOAT32

    def __init__(self, cursor: Cursor, token: str) -> None:
        self.encoding, self._header = token, cursor.read(HEADER.size)
        self._least, self._range, rows, columns = HEADER.unpack(self._header)
        self.shape = checked_shape((rows, columns))
        if not columns and cursor.peek(4) == bytes(4):
            cursor.read(4)  # Kaldi writes an empty one with four bytes too many.
        self._store, self._offset = cursor.take(body_size(token, rows, columns))

    def is_result_of(self, method: int) -> bool:
        token, fixed = _method(method, self.shape[0])
        return token == self.encoding and fixed in (None, (self._least, self._range))

    def packed(self) -> Packed:
        body = np.empty(body_size(self.encoding, *self.shape), np.uint8)
        head = _head(self.encoding, self._header)
        return Packed(head, fetch(self._store, self._offset, body), self.shape)

    def rows(self, first: int, stop: int) -> Array:
        (total, columns), count = self.shape, stop - first
        values = np.empty((count, columns), np.float32)
        if not values.size:
            return values
        body = np.empty(body_size(self.encoding, count, columns), np.uint8)
        if self.encoding != "CM":
            fetch(self._store, self._offset + body_size(self.encoding, first, columns), body)
        elif count == total:
            fetch(self._store, self._offset, body)
        else:
            fetch(self._store, self._offset, body[: 8 * columns])
            for column, target in enumerate(body[8 * columns :].reshape(columns, count)):
                fetch(self._store, self._offset + 8 * columns + column * total + first, target)
        header = np.frombuffer(self._header, np.uint8)
        decoder(self.encoding)(address(header), address(body), address(values), count, columns)
        return values


def compress(matrices: Sequence[Array], method: int) -> list[Packed]:
    """As `copy-feats --compress=true --compression-method=METHOD` would. None may be empty."""
    matrices = [np.ascontiguousarray(matrix, np.float32) for matrix in matrices]
    packed, calls, kept = [], [], []  # The kernel's arrays are kept until it has run.
    for matrix, own in zip(matrices, _ranges(matrices), strict=True):
        token, fixed = _method(method, len(matrix))
        header = HEADER.pack(*(fixed or own), *matrix.shape)
        if token == "CM":
            arrays, body = _room_for_quartiles(matrix, header)
            calls.append((*map(address, arrays), *arrays[1].shape))
            kept.append((arrays, body[: 8 * matrix.shape[1]]))
        else:
            body = _evenly(matrix, fixed or own, token)
        packed.append(Packed(_head(token, header), body, matrix.shape))
    loader.call_each("featkit._tables.compressed.encoding", GROUP, calls)
    for (_, _, _, marks, _), start in kept:
        start.data[:] = marks.data[: len(start)]
    return packed


def decompress(matrices: Sequence[Packed]) -> list[Array]:
    values, calls = [np.empty(packed.shape, np.float32) for packed in matrices], defaultdict(list)
    for packed, target in zip(matrices, values, strict=True):
        token = packed.head[len(BINARY) : -HEADER.size - 1].decode()
        header = address(np.frombuffer(packed.head, np.uint8)) + len(packed.head) - HEADER.size
        calls[token].append((header, address(packed.body), address(target), *packed.shape))
    for token, own in calls.items():
        loader.call_each(_DECODING, token, own)
    return values


def _ranges(matrices: Sequence[Array]) -> list[tuple[float, float]]:
    """Each one's least value, and the distance from there to its largest."""
    bounds = np.empty((len(matrices), 2), np.float32)
    calls = [(address(x), x.size, address(bounds) + 8 * row) for row, x in enumerate(matrices)]
    loader.call_each("featkit._tables.compressed.bounds", None, calls)
    least, most = bounds.T
    with np.errstate(over="ignore", invalid="ignore"):
        wide = least.astype(np.float64)
        spans = np.where(most == least, (wide + (1 + abs(wide))).astype(np.float32), most) - least
    if not np.isfinite(spans).all():
        raise DataError("it holds NaN or infinity, which compression would hide")
    return list(zip(least.tolist(), spans.tolist(), strict=True))


def _evenly(matrix: Array, limits: tuple[float, float], token: str) -> Array:
    least, span = np.array(limits, np.float32)
    # The product is rounded to float32 and the sum is not, as in Kaldi.
    steps = np.clip((matrix - least) / span, 0, 1) * np.float32(_LEVELS[token])
    codes: Array = np.add(steps, 0.499, dtype=np.float64)
    return codes.astype("<u2" if token == "CM2" else "u1").reshape(-1).view(np.uint8)


def _room_for_quartiles(matrix: Array, header: bytes) -> tuple[tuple[Array, ...], Array]:
    """The arrays that the encoding kernel takes, and the body that it fills but for its start."""
    rows, columns = matrix.shape
    if columns % GROUP:
        narrow, matrix = matrix, np.zeros((rows, columns + -columns % GROUP), np.float32)
        matrix[:, :columns] = narrow
    marks = np.empty(8 * matrix.shape[1], np.uint8)
    body = np.empty(8 * columns + rows * matrix.shape[1], np.uint8)
    scratch, numbers = np.empty((rows, GROUP), np.int32), np.frombuffer(header, np.uint8)
    arrays = numbers, matrix, scratch, marks, body[8 * columns :]
    return arrays, body[: body_size("CM", rows, columns)]
