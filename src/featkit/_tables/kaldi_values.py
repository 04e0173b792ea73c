"""Kaldi's matrices and vectors.

A binary value opens with `\\0B`. Then `FM ` or `DM ` is a float or double matrix: its rows and
columns each as the byte 4 and a little-endian int32, and its values row by row. `FV ` and `DV ` are
vectors, with one such size. With no token it is a vector of integers, whose size and items all have
that form.

A text matrix is ` [`, a line for each row, and `]`. On one line that is a vector, and a line of
integers has no brackets.
"""

import struct
from typing import Any

import numpy as np

from featkit import _limits as limits
from featkit._errors import DataError
from featkit._streams.cursor import Cursor
from featkit._streams.framing import BINARY
from featkit._streams.sinks import Bytes
from featkit._tables.compressed import Compressed
from featkit._tables.stored import Array, Dense, Loaded, Stored

_MATRIX = struct.Struct("<5sbibi")
_VECTOR = struct.Struct("<5sbi")
_INTEGERS = struct.Struct("<2sbi")
_INTEGER = np.dtype([("width", "u1"), ("value", "<i4")])
_TYPES: dict[bytes, np.dtype[Any]] = {b"F": np.dtype("<f4"), b"D": np.dtype("<f8")}
_TEXT_ROWS = 1024  # formatted at a time
_NOT_A_VALUE = "no matrix or vector starts here"


def read_binary(cursor: Cursor) -> Stored:
    token = cursor.peek(6)[2:]
    if token[:3] in (b"FM ", b"DM "):
        _, width, rows, other_width, columns = _MATRIX.unpack(cursor.read(_MATRIX.size))
        if width == other_width == 4:
            return Dense(cursor, (rows, columns), _TYPES[token[:1]], token[:2].decode())
    elif token[:3] in (b"FV ", b"DV "):
        _, width, count = _VECTOR.unpack(cursor.read(_VECTOR.size))
        if width == 4:
            return Dense(cursor, (count,), _TYPES[token[:1]], token[:2].decode())
    elif token[:3] == b"CM " or token in (b"CM2 ", b"CM3 "):
        return Compressed(cursor, cursor.read(3 + token.index(b" "))[2:-1].decode())
    elif token[:1] == b"\4":
        items = Dense(
            cursor, _INTEGERS.unpack(cursor.read(_INTEGERS.size))[2:], _INTEGER, ""
        ).read()
        if (items["width"] == 4).all():
            return Loaded(items["value"], "integers")
    elif len(token) < 4:
        cursor.read(6)
    raise DataError(f"{_NOT_A_VALUE}: Kaldi's token is {token!r}")


def read_text(cursor: Cursor) -> Stored:
    if not cursor.peek(16).lstrip(b" \t").startswith(b"["):
        line = cursor.until(b"\n", limits.TEXT_VECTOR_BYTES)
        if not line.endswith(b"\n"):
            raise DataError(f"{_NOT_A_VALUE}, or it is cut short")
        whole = not line.translate(None, b"0123456789+- \t\r\n")
        return Loaded(_numbers([line], "i4" if whole else "f4").reshape(-1), "text")
    text = cursor.until(b"]", limits.MATRIX_BYTES)
    if not text.endswith(b"]"):
        raise DataError("truncated: the closing ] is missing")
    body = text[text.index(b"[") + 1 : -1]
    lines = [line for line in body.splitlines() if line and not line.isspace()]
    if len(lines) == 1 and b"\n" not in body:
        return Loaded(_numbers(lines, "f4")[0], "text")
    return _TextMatrix(lines)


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


class _TextMatrix(Stored):
    dtype, encoding = np.dtype(np.float32), "text"

    def __init__(self, lines: list[bytes]) -> None:
        self._lines = lines
        self.shape = len(lines), len(lines[0].split()) if lines else 0

    def rows(self, first: int, stop: int) -> Array:
        if first == stop:
            return np.empty((0, self.shape[1]), np.float32)
        values = _numbers(self._lines[first:stop], "f4")
        if values.shape != (stop - first, self.shape[1]):
            raise DataError("its rows differ in length")
        return values


def storable(array: Array) -> Array:
    """The array in a type that Kaldi has."""
    if array.dtype.kind == "f" and array.ndim in (1, 2):
        return np.ascontiguousarray(array, "<f8" if array.itemsize > 4 else "<f4")
    if array.dtype.kind in "iub" and array.ndim == 1 and (array == array.astype("<i4")).all():
        return array.astype("<i4")
    raise DataError(
        f"an archive holds a matrix or vector of floats, or a vector of 32-bit integers, "
        f"not {array.dtype} {array.shape}",
        "Use another format, such as x.npz, or --dtype float32.",
    )


def binary(array: Array) -> list[Bytes]:
    if array.dtype.kind == "i":
        items = np.empty(len(array), _INTEGER)
        items["width"], items["value"] = 4, array
        return [_INTEGERS.pack(BINARY, 4, len(array)) + items.tobytes()]
    token = BINARY + (b"F" if array.itemsize == 4 else b"D")
    if array.ndim == 1:
        head = _VECTOR.pack(token + b"V ", 4, len(array))
    else:
        rows, columns = array.shape if array.size else (0, 0)  # Kaldi has no 0-by-n matrix.
        head = _MATRIX.pack(token + b"M ", 4, rows, 4, columns)
    return [head, array.data.cast("B")] if array.size else [head]


def text(array: Array) -> list[Bytes]:
    if array.dtype.kind == "i":
        return [b"%d " * len(array) % tuple(array.tolist()) + b"\n"]
    if array.ndim == 1 or not array.size:
        return [b" [ " + b"%.7g " * array.size % tuple(array.ravel().tolist()) + b"]\n"]
    row = b"\n  " + b"%.7g " * array.shape[1]
    blocks = np.split(array, range(_TEXT_ROWS, len(array), _TEXT_ROWS))
    return [b" [", *(row * len(block) % tuple(block.ravel().tolist()) for block in blocks), b"]\n"]
