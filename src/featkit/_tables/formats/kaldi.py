"""Kaldi's matrices and vectors, as they stand in an archive or alone in a file.

A binary value starts with `\\0B` and a token. Each size is the byte 4, which is its width, and then
a little-endian int32.

    `FM `, `DM `   a float or double matrix: its rows, its columns, and the values row by row
    `FV `, `DV `   a float or double vector: its size, and the values
    `CM `, `CM2 `, `CM3 `   a compressed matrix; see compressed.py
    no token       a vector of integers: its size, and each item in the same form as a size

A text matrix is ` [`, one line for each row, and `]`. The same on a single line is a vector. A
vector of integers is one line with no brackets.
"""

import os
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from featkit import _limits as limits
from featkit._errors import DataError, JobError
from featkit._io.archives import BINARY_MARK
from featkit._io.cursor import ByteCursor, check_value_size
from featkit._io.stores import ByteStore, WatchedHandle, read_bytes
from featkit._jit.arena import address_of
from featkit._rows import BLOCK_BYTES, Array, Rows, map_rows, read_blocks
from featkit._tables.formats import compressed
from featkit._tables.stored import DenseArray, LoadedArray, StoredArray
from featkit._tables.writer_base import EncodedArray

_MATRIX_HEADER = struct.Struct("<5sbibi")
_VECTOR_HEADER = struct.Struct("<5sbi")
_INTEGERS_HEADER = struct.Struct("<2sbi")
_INTEGER_ITEM = np.dtype([("width", "u1"), ("value", "<i4")])
_FLOAT32 = np.dtype("<f4")
_FLOAT_TYPES: dict[bytes, np.dtype[Any]] = {b"F": _FLOAT32, b"D": np.dtype("<f8")}
_NOT_A_VALUE = "no matrix or vector starts here"


# Reading binary values


def read_binary(cursor: ByteCursor) -> StoredArray:
    """Read the header of the value at the cursor, which starts with `\\0B`."""
    token = cursor.peek(6)[len(BINARY_MARK) :]
    if token[:3] in (b"FM ", b"DM "):
        header = cursor.read(_MATRIX_HEADER.size)
        _, rows_width, rows, columns_width, columns = _MATRIX_HEADER.unpack(header)
        if rows_width == columns_width == 4:
            return DenseArray(cursor, (rows, columns), _FLOAT_TYPES[token[:1]], token[:2].decode())
    elif token[:3] in (b"FV ", b"DV "):
        _, width, count = _VECTOR_HEADER.unpack(cursor.read(_VECTOR_HEADER.size))
        if width == 4:
            return DenseArray(cursor, (count,), _FLOAT_TYPES[token[:1]], token[:2].decode())
    elif token[:3] == b"CM " or token in (b"CM2 ", b"CM3 "):
        name = token[: token.index(b" ")]
        cursor.read(len(BINARY_MARK) + len(name) + 1)
        return compressed.CompressedMatrix(cursor, name.decode())
    elif token[:1] == b"\4":
        _, _, count = _INTEGERS_HEADER.unpack(cursor.read(_INTEGERS_HEADER.size))
        items = DenseArray(cursor, (count,), _INTEGER_ITEM, "").whole()
        if (items["width"] == 4).all():
            return LoadedArray(items["value"], "integers")
    elif len(token) < 4:
        cursor.read(6)  # This raises the error for a file that is cut short.
    raise DataError(f"{_NOT_A_VALUE}: Kaldi's token is {token!r}")


# The fast path for whole matrices

FAST_HEAD_BYTES = len(b"\0BCM2 ") + compressed.HEADER.size  # the longest header of a matrix

_FLOAT_MATRIX_START = b"\0BFM \4"
_FLOAT_MATRIX_SIZES = struct.Struct("<6xibi")
_COMPRESSED_TOKENS = {b"\0BCM2 ": "CM2", b"\0BCM3 ": "CM3", b"\0BCM ": "CM"}
_BYTE = np.dtype("u1")
_NO_READ_AHEAD = bytearray()


def read_matrix_fast(
    file: WatchedHandle, offset: int, head: bytes, read_ahead: bytearray = _NO_READ_AHEAD
) -> tuple[Array, int, int] | None:
    """Read a whole float or compressed matrix with one system call, as training does all day.

    The general reader's layers cost half as much again as copying a typical matrix. Anything
    unusual returns None here and is left to that reader, which also explains what is wrong.

    `head` is what the file holds at `offset`. The same system call fills `read_ahead` with the
    bytes after the matrix. Returns the matrix, the offset of its end, and the number of bytes that
    were read ahead. The caller must then check that the file has not changed.
    """
    if len(head) < FAST_HEAD_BYTES:
        return None
    matrix: Any  # mypy does not know that an array is a buffer.
    if head.startswith(_FLOAT_MATRIX_START):
        rows, width, columns = _FLOAT_MATRIX_SIZES.unpack_from(head)
        start = offset + _FLOAT_MATRIX_SIZES.size
        size = 4 * rows * columns
        if rows > 0 and columns > 0 and width == 4 and start + size <= file.size:
            matrix = np.empty((rows, columns), _FLOAT32)
            bytes_ahead = os.preadv(file.descriptor, (matrix, read_ahead), start) - size
            if bytes_ahead >= 0:
                return matrix, start + size, bytes_ahead
    elif token := _COMPRESSED_TOKENS.get(head[:6]) or _COMPRESSED_TOKENS.get(head[:5]):
        token_end = len(token) + 3  # with the mark before it and the space after it
        _, _, rows, columns = compressed.HEADER.unpack_from(head, token_end)
        start = offset + token_end
        size = compressed.HEADER.size + compressed.body_size(token, rows, columns)
        if rows > 0 and columns > 0 and start + size <= file.size:
            encoded: Any = np.empty(size, _BYTE)
            matrix = np.empty((rows, columns), _FLOAT32)
            bytes_ahead = os.preadv(file.descriptor, (encoded, read_ahead), start) - size
            if bytes_ahead >= 0:
                header = address_of(encoded)
                body = header + compressed.HEADER.size
                compressed.decoder(token)(header, body, address_of(matrix), rows, columns)
                return matrix, start + size, bytes_ahead
    return None


# Reading text values


class _TextBlock(NamedTuple):
    """Some of the rows of a text matrix. Those of a long one are not kept in memory."""

    rows: int
    read_lines: Callable[[], list[bytes]]


def read_text(cursor: ByteCursor) -> StoredArray:
    """Read the text value at the cursor. A matrix's numbers are parsed only when they are read."""
    if not cursor.peek(16).lstrip(b" \t").startswith(b"["):
        return _read_bare_line(cursor)

    text = cursor.until(b"]", BLOCK_BYTES)
    text = text[text.index(b"[") + 1 :]
    start = cursor.position
    blocks: list[_TextBlock] = []
    while True:
        if not text.endswith(b"]"):  # The matrix is long. End this block where its line ends.
            text += cursor.until(b"\n", limits.MATRIX_BYTES)
            check_value_size(cursor.position - start)
        last_rows, bracket, after_bracket = text.partition(b"]")
        if not text or after_bracket.strip():
            raise DataError("truncated: the closing ] is missing")
        if bracket:
            break
        store, offset = cursor.keep(text)
        blocks.append(_TextBlock(len(_split_rows(text)), _rereader(store, offset, len(text))))
        text = cursor.until(b"]", BLOCK_BYTES)

    lines = _split_rows(last_rows)
    is_vector = len(lines) == 1 and b"\n" not in last_rows and not blocks
    if is_vector:
        return LoadedArray(_parse_numbers(lines, "f4")[0], "text")
    return _TextMatrix([*blocks, _TextBlock(len(lines), lambda: lines)])


def _read_bare_line(cursor: ByteCursor) -> StoredArray:
    """Read a vector with no brackets. It is of integers if it looks so, and otherwise of floats."""
    line = cursor.until(b"\n", limits.TEXT_VECTOR_BYTES)
    if not line.endswith(b"\n"):
        raise DataError(f"{_NOT_A_VALUE}, or it is cut short")
    is_integers = not line.translate(None, delete=b"0123456789+- \t\r\n")
    return LoadedArray(_parse_numbers([line], "i4" if is_integers else "f4").reshape(-1), "text")


def _split_rows(text: bytes) -> list[bytes]:
    return [line for line in text.splitlines() if line and not line.isspace()]


def _rereader(store: ByteStore, offset: int, size: int) -> Callable[[], list[bytes]]:
    return lambda: _split_rows(read_bytes(store, offset, size))


def _parse_numbers(lines: list[bytes], dtype: str) -> Array:
    if not lines or not lines[0].strip():
        return np.empty((0, 0), dtype)
    try:
        if not lines[0].decode("latin-1").strip():  # loadtxt would take it for an empty line.
            raise ValueError("a line holds only control characters")
        return np.loadtxt(lines, dtype, comments=None, ndmin=2, encoding="latin-1")
    except (ValueError, OverflowError) as error:
        raise DataError(
            f"its text is not rows of numbers: {str(error)[:100]}",
            "If this is an index, write scp: before its name.",
        ) from None


class _TextMatrix(StoredArray):
    dtype = np.dtype(np.float32)
    encoding = "text"

    def __init__(self, blocks: list[_TextBlock]) -> None:
        self._blocks = blocks
        rows = sum(block.rows for block in blocks)
        columns = len(self._lines(0, 1)[0].split()) if rows else 0
        self.shape = rows, columns

    def read(self, first: int, stop: int) -> Array:
        if first == stop:
            return np.empty((0, self.shape[1]), np.float32)
        values = _parse_numbers(self._lines(first, stop), "f4")
        if values.shape != (stop - first, self.shape[1]):
            raise DataError("its rows differ in length")
        return values

    def _lines(self, first: int, stop: int) -> list[bytes]:
        lines = []
        for block in self._blocks:  # `first` and `stop` count from the start of this block.
            if first < block.rows and stop > 0:
                lines += block.read_lines()[max(0, first) : stop]
            first -= block.rows
            stop -= block.rows
        return lines


# Writing

_ROWS_FORMATTED_AT_ONCE = 1024


def encode_binary(value: Array | Rows | EncodedArray) -> EncodedArray:
    """A value in binary form. One that is encoded already, as by compression, stays as it is."""
    if isinstance(value, EncodedArray):
        return value
    dtype = _type_to_store(value)
    if dtype is _INTEGER_ITEM:
        header = _INTEGERS_HEADER.pack(BINARY_MARK, 4, value.size)
        return EncodedArray(header, map_rows(value, _with_widths, dtype))
    precision = b"F" if dtype.itemsize == 4 else b"D"
    if value.ndim == 1:
        header = _VECTOR_HEADER.pack(BINARY_MARK + precision + b"V ", 4, value.size)
        return EncodedArray(header, value, dtype)
    rows, columns = value.shape if value.size else (0, 0)  # Kaldi has no 0-by-n matrix.
    return EncodedArray(matrix_header(rows, columns, precision), value, dtype)


def matrix_header(rows: int, columns: int, precision: bytes = b"F") -> bytes:
    return _MATRIX_HEADER.pack(BINARY_MARK + precision + b"M ", 4, rows, 4, columns)


def encode_text(value: Array | Rows) -> Iterator[bytes]:
    """Yield a value in text form, with Kaldi's spacing and its seven significant digits."""
    if _type_to_store(value) is _INTEGER_ITEM:
        opening, row_format, closing = b"", b"%d ", b"\n"
    elif value.ndim == 1 or not value.size:
        opening, row_format, closing = b" [ ", b"%.7g ", b"]\n"
    else:
        opening, row_format, closing = b" [", b"\n  " + b"%.7g " * value.shape[1], b"]\n"
    yield opening
    if value.size:
        for block in read_blocks(value):
            for first in range(0, len(block), _ROWS_FORMATTED_AT_ONCE):
                rows = block[first : first + _ROWS_FORMATTED_AT_ONCE]
                yield row_format * len(rows) % tuple(rows.ravel().tolist())
    yield closing


def _type_to_store(value: Array | Rows) -> np.dtype[Any]:
    """Which of Kaldi's three types holds this value without loss. Raises if none does."""
    if value.dtype.kind == "f" and value.ndim in (1, 2):
        return _FLOAT_TYPES[b"D" if value.dtype.itemsize > 4 else b"F"]
    is_integers = value.dtype.kind in "iub" and value.ndim == 1
    if is_integers and all((block == block.astype("<i4")).all() for block in read_blocks(value)):
        return _INTEGER_ITEM
    raise JobError(
        f"an archive holds a matrix or vector of floats, or a vector of 32-bit integers, "
        f"not {value.dtype} {value.shape}",
        "Use another format, such as x.npz, or --dtype float32.",
    )


def _with_widths(integers: Array) -> Array:
    items = np.empty(len(integers), _INTEGER_ITEM)
    items["width"] = 4
    items["value"] = integers
    return items
