"""Kaldi's matrices and vectors.

A binary value opens with `\\0B`. Then `FM ` or `DM ` is a float or double matrix: its rows and
columns each as the byte 4 and a little-endian int32, and its values row by row. `FV ` and `DV ` are
vectors, with one such size. With no token it is a vector of integers, whose size and items all have
that form.

A text matrix is ` [`, a line for each row, and `]`. On one line that is a vector, and a line of
integers has no brackets.
"""

import os
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from featkit import _limits as limits
from featkit._errors import DataError, JobError
from featkit._io.archives import BINARY_MARK
from featkit._io.cursor import ByteCursor, check_value_size
from featkit._io.stores import ByteStore, WatchedHandle, read_bytes
from featkit._jit.arena import address_of
from featkit._rows import BLOCK_BYTES, Array, Rows, map_rows, read_blocks
from featkit._tables.formats.compressed import HEADER, CompressedMatrix, body_size, decoder
from featkit._tables.stored import DenseArray, LoadedArray, StoredArray
from featkit._tables.writer_base import EncodedArray

_MATRIX = struct.Struct("<5sbibi")
_VECTOR = struct.Struct("<5sbi")
_INTEGERS = struct.Struct("<2sbi")
_INTEGER = np.dtype([("width", "u1"), ("value", "<i4")])
_TYPES: dict[bytes, np.dtype[Any]] = {b"F": np.dtype("<f4"), b"D": np.dtype("<f8")}
_TEXT_ROWS = 1024  # formatted at a time
_NOT_A_VALUE = "no matrix or vector starts here"


def read_binary(cursor: ByteCursor) -> StoredArray:
    token = cursor.peek(6)[2:]
    if token[:3] in (b"FM ", b"DM "):
        _, width, rows, other_width, columns = _MATRIX.unpack(cursor.read(_MATRIX.size))
        if width == other_width == 4:
            return DenseArray(cursor, (rows, columns), _TYPES[token[:1]], token[:2].decode())
    elif token[:3] in (b"FV ", b"DV "):
        _, width, count = _VECTOR.unpack(cursor.read(_VECTOR.size))
        if width == 4:
            return DenseArray(cursor, (count,), _TYPES[token[:1]], token[:2].decode())
    elif token[:3] == b"CM " or token in (b"CM2 ", b"CM3 "):
        return CompressedMatrix(cursor, cursor.read(3 + token.index(b" "))[2:-1].decode())
    elif token[:1] == b"\4":
        items = DenseArray(
            cursor, _INTEGERS.unpack(cursor.read(_INTEGERS.size))[2:], _INTEGER, ""
        ).whole()
        if (items["width"] == 4).all():
            return LoadedArray(items["value"], "integers")
    elif len(token) < 4:
        cursor.read(6)
    raise DataError(f"{_NOT_A_VALUE}: Kaldi's token is {token!r}")


def read_text(cursor: ByteCursor) -> StoredArray:
    if not cursor.peek(16).lstrip(b" \t").startswith(b"["):
        line = cursor.until(b"\n", limits.TEXT_VECTOR_BYTES)
        if not line.endswith(b"\n"):
            raise DataError(f"{_NOT_A_VALUE}, or it is cut short")
        whole = not line.translate(None, b"0123456789+- \t\r\n")
        return LoadedArray(_numbers([line], "i4" if whole else "f4").reshape(-1), "text")
    text = cursor.until(b"]", BLOCK_BYTES)
    text = text[text.index(b"[") + 1 :]
    pieces: list[tuple[int, Callable[[], list[bytes]]]] = []
    start = cursor.position
    while True:
        if not text.endswith(b"]"):  # A piece of a long matrix, which ends with its line.
            text += cursor.until(b"\n", limits.MATRIX_BYTES)
            check_value_size(cursor.position - start)
        body, end, rest = text.partition(b"]")
        if not text or rest.strip():
            raise DataError("truncated: the closing ] is missing")
        if end:
            break
        pieces.append((len(_lines(text)), _to_read_again(*cursor.keep(text), len(text))))
        text = cursor.until(b"]", BLOCK_BYTES)
    lines = _lines(body)
    if len(lines) == 1 and b"\n" not in body and not pieces:
        return LoadedArray(_numbers(lines, "f4")[0], "text")
    return _TextMatrix([*pieces, (len(lines), lambda: lines)])


def _lines(text: bytes) -> list[bytes]:
    return [line for line in text.splitlines() if line and not line.isspace()]


def _to_read_again(store: ByteStore, offset: int, size: int) -> Callable[[], list[bytes]]:
    return lambda: _lines(read_bytes(store, offset, size))


def _numbers(lines: list[bytes], kind: str) -> Array:
    if not lines or not lines[0].strip():
        return np.empty((0, 0), kind)
    try:
        if not lines[0].decode("latin-1").strip():  # loadtxt would take it for an empty line.
            raise ValueError("a line holds only control characters")
        return np.loadtxt(lines, kind, comments=None, ndmin=2, encoding="latin-1")
    except (ValueError, OverflowError) as error:
        raise DataError(
            f"its text is not rows of numbers: {str(error)[:100]}",
            "If this is an index, write scp: before its name.",
        ) from None


class _TextMatrix(StoredArray):
    dtype, encoding = np.dtype(np.float32), "text"

    def __init__(self, pieces: list[tuple[int, Callable[[], list[bytes]]]]) -> None:
        """For each piece, how many lines it has, and what gives them."""
        self._pieces = pieces
        rows = sum(count for count, _ in pieces)
        self.shape = rows, len(self._lines(0, 1)[0].split()) if rows else 0

    def _lines(self, first: int, stop: int) -> list[bytes]:
        found = []
        for count, lines in self._pieces:
            if first < count and stop > 0:
                found += lines()[max(0, first) : stop]
            first, stop = first - count, stop - count
        return found

    def read(self, first: int, stop: int) -> Array:
        if first == stop:
            return np.empty((0, self.shape[1]), np.float32)
        values = _numbers(self._lines(first, stop), "f4")
        if values.shape != (stop - first, self.shape[1]):
            raise DataError("its rows differ in length")
        return values


def _storable(value: Array | Rows) -> np.dtype[Any]:
    """The type that Kaldi has for it."""
    if value.dtype.kind == "f" and value.ndim in (1, 2):
        return _TYPES[b"D" if value.dtype.itemsize > 4 else b"F"]
    is_integers = value.dtype.kind in "iub" and value.ndim == 1
    if is_integers and all((block == block.astype("<i4")).all() for block in read_blocks(value)):
        return _INTEGER
    raise JobError(
        f"an archive holds a matrix or vector of floats, or a vector of 32-bit integers, "
        f"not {value.dtype} {value.shape}",
        "Use another format, such as x.npz, or --dtype float32.",
    )


def matrix_head(rows: int, columns: int, token: bytes = b"F") -> bytes:
    return _MATRIX.pack(BINARY_MARK + token + b"M ", 4, rows, 4, columns)


def layout(value: Array | Rows | EncodedArray) -> EncodedArray:
    """In binary form, unless it has a form already."""
    if isinstance(value, EncodedArray):
        return value
    if (dtype := _storable(value)) is _INTEGER:
        return EncodedArray(
            _INTEGERS.pack(BINARY_MARK, 4, value.size), map_rows(value, _with_widths, dtype)
        )
    token = b"F" if dtype.itemsize == 4 else b"D"
    if value.ndim == 1:
        return EncodedArray(_VECTOR.pack(BINARY_MARK + token + b"V ", 4, value.size), value, dtype)
    rows, columns = value.shape if value.size else (0, 0)  # Kaldi has no 0-by-n matrix.
    return EncodedArray(matrix_head(rows, columns, token), value, dtype)


def _with_widths(integers: Array) -> Array:
    items = np.empty(len(integers), _INTEGER)
    items["width"], items["value"] = 4, integers
    return items


def text(value: Array | Rows) -> Iterator[bytes]:
    if _storable(value) is _INTEGER:
        start, row, end = b"", b"%d ", b"\n"
    elif value.ndim == 1 or not value.size:
        start, row, end = b" [ ", b"%.7g ", b"]\n"
    else:
        start, row, end = b" [", b"\n  " + b"%.7g " * value.shape[1], b"]\n"
    yield start
    for block in read_blocks(value) if value.size else ():
        for part in np.split(block, range(_TEXT_ROWS, len(block), _TEXT_ROWS)):
            yield row * len(part) % tuple(part.ravel().tolist())
    yield end


# MERGED: The short cut for reading a whole binary matrix from a file, which is what training does.
# MERGED: The general reader's layers cost half as much again as copying a usual matrix. Anything unusual
# MERGED: gives None here and is left to it, since it also explains what is wrong.


HEAD_BYTES = 6 + HEADER.size

_NOTHING = bytearray()
_PLAIN = b"\0BFM \4"
_SIZES = struct.Struct("<6xibi")
_COMPRESSED = {b"\0BCM2 ": "CM2", b"\0BCM3 ": "CM3", b"\0BCM ": "CM"}
_FLOAT32, _BYTE = np.dtype("<f4"), np.dtype("u1")


def matrix_at(
    file: WatchedHandle, offset: int, head: bytes, after: bytearray = _NOTHING
) -> tuple[Array, int, int] | None:
    """The matrix at `offset`, which starts with `head`; the offset after it; and how much of what
    follows the same call has put in `after`. The caller must then check the file."""
    if len(head) < HEAD_BYTES:
        return None
    if head.startswith(_PLAIN):
        rows, width, columns = _SIZES.unpack_from(head)
        start, size = offset + _SIZES.size, 4 * rows * columns
        if rows > 0 and columns > 0 and width == 4 and start + size <= file.size:
            matrix: Any = np.empty((rows, columns), _FLOAT32)
            if (more := os.preadv(file.descriptor, (matrix, after), start) - size) >= 0:
                return matrix, start + size, more
    elif token := _COMPRESSED.get(head[:6]) or _COMPRESSED.get(head[:5]):
        _, _, rows, columns = HEADER.unpack_from(head, len(token) + 3)
        start, size = offset + len(token) + 3, HEADER.size + body_size(token, rows, columns)
        if rows > 0 and columns > 0 and start + size <= file.size:
            stored: Any = np.empty(size, _BYTE)
            matrix = np.empty((rows, columns), _FLOAT32)
            if (more := os.preadv(file.descriptor, (stored, after), start) - size) >= 0:
                header = address_of(stored)
                decoder(token)(header, header + HEADER.size, address_of(matrix), rows, columns)
                return matrix, start + size, more
    return None
