"""HTK's and Sphinx's feature files. Both are big-endian, and neither has a magic number.

HTK's header holds the number of rows, the frame period in units of 100 ns, the bytes in a row, and
a parameter kind. The low six bits of the kind say what the features are, and the others are flags.

Sphinx's header is only the number of values, which are float32 and come 13 to a row.
"""

import functools
import struct

import numpy as np

from featkit._errors import DataError, JobError
from featkit._io.cursor import ByteCursor
from featkit._rows import Array, MappedRows, Rows
from featkit._tables.formats.base import FileFormat, FolderOutput
from featkit._tables.stored import DenseArray, StoredArray
from featkit._tables.writer_base import EncodedArray

HEADER = struct.Struct(">iihH")
_PERIODS_PER_SECOND = 1e7

_BASE_KIND_MASK = 0o77
_WAVEFORM = 0
_IREFC = 5
_USER = 9
_DISCRETE = 10
_COMPRESSED_FLAG = 0o2000
_CHECKSUM_FLAG = 0o10000  # Two bytes of CRC follow the rows.

_SPHINX_COLUMNS = 13


def _matches(head: bytes, size: int) -> bool:
    """A file is taken for HTK's if its first bytes, read as a header, give its exact size."""
    if len(head) < HEADER.size:
        return False
    rows, period, row_bytes, kind = HEADER.unpack_from(head)
    expected_size = HEADER.size + rows * row_bytes + (2 if kind & _CHECKSUM_FLAG else 0)
    return bool(period >= 0 and row_bytes > 0 and size == expected_size)


def read_htk(cursor: ByteCursor) -> StoredArray:
    rows, period, row_bytes, kind = HEADER.unpack(cursor.read(HEADER.size))
    base_kind = kind & _BASE_KIND_MASK
    is_integers = base_kind in (_WAVEFORM, _IREFC, _DISCRETE)
    value_bytes = 2 if is_integers or kind & _COMPRESSED_FLAG else 4
    if row_bytes <= 0 or row_bytes % value_bytes or (base_kind == _WAVEFORM and row_bytes != 2):
        raise DataError("it is not an HTK file of features")
    columns = row_bytes // value_bytes

    stored: StoredArray
    if is_integers:  # These have no rows of scales, even if they are flagged as compressed.
        stored = DenseArray(cursor, (rows, columns), np.dtype(">i2"), "htk")
    elif kind & _COMPRESSED_FLAG:
        # Two rows of float32, which the header counts as four, hold each column's scale and offset.
        scale, offset = DenseArray(cursor, (2, columns), np.dtype(">f4"), "").whole()
        codes = DenseArray(cursor, (rows - 4, columns), np.dtype(">i2"), "")
        stored = _CompressedHtk(codes, functools.partial(_decompress, scale, offset), "f4")
    else:
        stored = DenseArray(cursor, (rows, columns), np.dtype(">f4"), "htk")
    stored.frame_seconds = period / _PERIODS_PER_SECOND if period > 0 else None
    cursor.take(2 if kind & _CHECKSUM_FLAG else 0)
    return stored


class _CompressedHtk(MappedRows, StoredArray):
    encoding = "htk"


def _decompress(scale: Array, offset: Array, codes: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray((codes + offset) / scale)


def read_sphinx(cursor: ByteCursor) -> StoredArray:
    count = int.from_bytes(cursor.read(4), "big", signed=True)
    rows, left_over = divmod(count, _SPHINX_COLUMNS)
    if left_over:
        raise DataError(f"it is not a Sphinx file of {_SPHINX_COLUMNS} columns")
    return DenseArray(cursor, (rows, _SPHINX_COLUMNS), np.dtype(">f4"), "sphinx")


def _encode(value: Array | Rows, frame_seconds: float) -> EncodedArray:
    # The bytes in a row must fit the header's int16.
    if value.ndim != 2 or value.dtype.kind != "f" or not 0 < value.shape[1] < 2**13:
        raise JobError(f"HTK holds matrices of floats, not {value.dtype} {value.shape}")
    rows, columns = value.shape
    period = min(round(frame_seconds * _PERIODS_PER_SECOND), 2**31 - 1)
    return EncodedArray(HEADER.pack(rows, period, 4 * columns, _USER), value, np.dtype(">f4"))


FORMAT = FileFormat(
    extensions=(".htk", ".mfc", ".fbk", ".plp", ".fea"),
    matches=_matches,
    read=lambda store, cursor, policy: {"": read_htk(cursor)},
    is_known_by_extension=True,
    folder_output=FolderOutput("htk", ".htk", _encode, holds_float16=False, holds_frame_shift=True),
)
