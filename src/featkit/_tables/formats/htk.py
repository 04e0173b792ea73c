"""HTK's and Sphinx's feature files, which have no magic number.

HTK's big-endian header holds the rows, the frame period in units of 100 ns, the bytes in a row and
a kind. Sphinx's, also big-endian, is the number of values, which come 13 to a row.
"""

import functools
import struct

import numpy as np

from featkit._errors import DataError, JobError
from featkit._io.cursor import ByteCursor
from featkit._rows import Array, MappedRows, Rows
from featkit._tables.stored import DenseArray, StoredArray
from featkit._tables.writer_base import EncodedArray

HEADER = struct.Struct(">iihH")
_WAVEFORM, _IREFC, _USER, _DISCRETE = 0, 5, 9, 10
_COMPRESSED, _CHECKSUM = 0o2000, 0o10000
_SPHINX_COLUMNS = 13


class _Scaled(MappedRows, StoredArray):
    encoding = "htk"


def _expand(scale: Array, offset: Array, codes: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray((codes + offset) / scale)


def fits(head: bytes, size: int) -> bool:
    """Whether a file of this size that starts so is HTK's."""
    if len(head) < HEADER.size:
        return False
    rows, period, row_bytes, kind = HEADER.unpack_from(head)
    expected = HEADER.size + rows * row_bytes + (2 if kind & _CHECKSUM else 0)
    return bool(period >= 0 and row_bytes > 0 and size == expected)


def read(cursor: ByteCursor) -> StoredArray:
    rows, period, row_bytes, kind = HEADER.unpack(cursor.read(HEADER.size))
    is_integers = kind & 0o77 in (_WAVEFORM, _IREFC, _DISCRETE)
    if (
        row_bytes <= 0
        or row_bytes % (2 if is_integers or kind & _COMPRESSED else 4)
        or (kind & 0o77 == _WAVEFORM and row_bytes != 2)
    ):
        raise DataError("it is not an HTK file of features")
    stored: StoredArray
    if is_integers:  # They have no rows of scales, even if they are marked as compressed.
        stored = DenseArray(cursor, (rows, row_bytes // 2), np.dtype(">i2"), "htk")
    elif kind & _COMPRESSED:
        # Two rows of floats, which count as four, give each column's scale and offset.
        scale, offset = DenseArray(cursor, (2, row_bytes // 2), np.dtype(">f4"), "").whole()
        codes = DenseArray(cursor, (rows - 4, row_bytes // 2), np.dtype(">i2"), "")
        stored = _Scaled(codes, functools.partial(_expand, scale, offset), "f4")
    else:
        stored = DenseArray(cursor, (rows, row_bytes // 4), np.dtype(">f4"), "htk")
    stored.frame_seconds = period / 1e7 if period > 0 else None
    cursor.take(2 if kind & _CHECKSUM else 0)
    return stored


def read_sphinx(cursor: ByteCursor) -> StoredArray:
    rows, rest = divmod(int.from_bytes(cursor.read(4), "big", signed=True), _SPHINX_COLUMNS)
    if rest:
        raise DataError(f"it is not a Sphinx file of {_SPHINX_COLUMNS} columns")
    return DenseArray(cursor, (rows, _SPHINX_COLUMNS), np.dtype(">f4"), "sphinx")


def layout(value: Array | Rows, frame_seconds: float) -> EncodedArray:
    if value.ndim != 2 or value.dtype.kind != "f" or not 0 < value.shape[1] < 2**13:
        raise JobError(f"HTK holds matrices of floats, not {value.dtype} {value.shape}")
    period = min(round(frame_seconds * 1e7), 2**31 - 1)
    header = HEADER.pack(value.shape[0], period, 4 * value.shape[1], _USER)
    return EncodedArray(header, value, np.dtype(">f4"))
