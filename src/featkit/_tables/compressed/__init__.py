"""Kaldi's compressed matrices, to the byte.

After the token come the least value and the range as float32, and the rows and columns as int32.
`CM2` and `CM3` then hold each value as a 16-bit or 8-bit fraction of the range, row by row. `CM`
holds four 16-bit fractions for each column (its least, its quartiles, its largest), and then a byte
for each value, column by column: 0 to 64, 64 to 192 and 192 to 255 span the three intervals.
"""

import functools
import struct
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

    def values(self) -> Array:
        token, _, header = self.head[len(BINARY) :].partition(b" ")
        values, numbers = np.empty(self.shape, np.float32), np.frombuffer(header, np.uint8)
        decoder(token.decode())(address(numbers), address(self.body), address(values), *self.shape)
        return values


def _method(method: int, rows: int) -> tuple[str, tuple[float, float] | None]:
    return _METHODS[method if method > 1 else 2 if rows > 8 else 3]


def body_size(token: str, rows: int, columns: int) -> int:
    return columns * (8 + rows if token == "CM" else 2 * rows if token == "CM2" else rows)


@functools.cache
def decoder(token: str) -> loader.Kernel:
    return loader.load("featkit._tables.compressed.decoding", token, 5)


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


def compress(matrix: Array, method: int) -> Packed:
    """As `copy-feats --compress=true --compression-method=METHOD` would. It must not be empty."""
    with np.errstate(over="ignore", invalid="ignore"):
        matrix = np.ascontiguousarray(matrix, np.float32)
        least, most = matrix.min(), matrix.max()
        if most == least:
            most = np.float32(float(least) + (1 + abs(float(least))))
        span = most - least
    if not np.isfinite(span):
        raise DataError("it holds NaN or infinity, which compression would hide")
    rows, columns = matrix.shape
    token, fixed = _method(method, rows)
    header = HEADER.pack(*(fixed or (least, span)), rows, columns)
    if token == "CM":
        return Packed(_head(token, header), _by_quartiles(matrix, header), matrix.shape)
    least, span = np.array(fixed or (least, span), np.float32)
    # The product is rounded to float32 and the sum is not, as in Kaldi.
    steps = np.clip((matrix - least) / span, 0, 1) * np.float32(_LEVELS[token])
    codes = np.add(steps, 0.499, dtype=np.float64).astype("<u2" if token == "CM2" else "u1")
    return Packed(_head(token, header), codes.reshape(-1).view(np.uint8), matrix.shape)


def _by_quartiles(matrix: Array, header: bytes) -> Array:
    rows, columns = matrix.shape
    if columns % GROUP:
        matrix = np.pad(matrix, ((0, 0), (0, -columns % GROUP)))
    marks = np.empty((matrix.shape[1], 4), "<u2")
    body = np.empty(8 * columns + rows * matrix.shape[1], np.uint8)
    scratch, numbers = np.empty((rows, GROUP), np.int32), np.frombuffer(header, np.uint8)
    arrays = numbers, matrix, scratch, marks, body[8 * columns :]
    loader.load("featkit._tables.compressed.encoding", GROUP, 7)(
        *map(address, arrays), *matrix.shape
    )
    body[: 8 * columns] = marks[:columns].reshape(-1).view(np.uint8)
    return body[: body_size("CM", rows, columns)]
