"""NumPy's .npy files.

A file is a magic string, two bytes of version, the length of the header, the header, and the
values. The header is a Python dictionary in text, with the keys `descr`, `fortran_order` and
`shape`. It is parsed here with regular expressions, so that nothing in it is evaluated and the
values can be read in part. An array of objects has a pickle in place of its values.
"""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from featkit._errors import DataError, JobError
from featkit._io.cursor import ByteCursor
from featkit._io.replacing import kind_starting_with
from featkit._rows import Array, Rows
from featkit._tables.formats import pickles
from featkit._tables.formats.base import (
    ArraysByKey,
    FileFormat,
    FileOutput,
    FileWriter,
    FolderOutput,
    starts_with,
)
from featkit._tables.stored import DenseArray, StoredArray, checked_shape
from featkit._tables.writer_base import EncodedArray

_MAGIC = b"\x93NUMPY"
_VERSION_1, _VERSION_2, _VERSION_3 = (_MAGIC + bytes([major, 0]) for major in (1, 2, 3))
_MAX_HEADER_BYTES = 2**16
_ALIGNMENT = 64  # The header is padded so that the values start at a multiple of this.

_TYPE = re.compile(rb"'descr': *'([<>|=]?(?:[fiuc](?:1|2|4|8|16)|b1|O[48]?))'")
_SHAPE = re.compile(rb"'shape': *\(((?: *[0-9]{1,18}L? *(?:,|(?=\))))*) *\)")
_ORDER = re.compile(rb"'fortran_order': *(True|False)")
_ANY_FIELD = b"(?:%s)" % b"|".join(field.pattern for field in (_TYPE, _SHAPE, _ORDER))
# Three fields in braces, and nothing else. Each underscore stands for optional white space.
_WHOLE_HEADER = re.compile(
    rb"_\{_%s(?:_,_%s){2}_(?:,_)?\}_".replace(b"_", rb"[ \t\r\n]*") % (_ANY_FIELD, _ANY_FIELD)
)
_NOT_NUMBERS = "it is not a plain array of numbers, or its header is damaged"


def read_npy(cursor: ByteCursor, *, trust_pickle: bool) -> ArraysByKey:
    """Return one array under the key "", or the arrays of a dictionary that `np.save` pickled."""
    start = cursor.read(len(_VERSION_1))
    major_version = start[len(_MAGIC)]
    header_bytes = int.from_bytes(cursor.read(2 if major_version == 1 else 4), "little")
    if start not in (_VERSION_1, _VERSION_2, _VERSION_3) or header_bytes > _MAX_HEADER_BYTES:
        raise DataError("its .npy header is damaged")

    header = cursor.read(header_bytes)
    type_field = _TYPE.search(header)
    shape_field = _SHAPE.search(header)
    order_field = _ORDER.search(header)
    if not (type_field and shape_field and order_field and _WHOLE_HEADER.fullmatch(header)):
        raise DataError(_NOT_NUMBERS)
    if b"O" in type_field[1]:
        return pickles.read_arrays(cursor, trust=trust_pickle)
    try:
        dtype = np.dtype(type_field[1].decode())
    except TypeError:
        raise DataError(_NOT_NUMBERS) from None
    shape = tuple(map(int, re.findall(rb"[0-9]+", shape_field[1])))

    stored: StoredArray
    if order_field[1] == b"True":
        values = DenseArray(cursor, (math.prod(checked_shape(shape)),), dtype, "")
        stored = _FortranOrderArray(values, shape)
    else:
        stored = DenseArray(cursor, shape, dtype, "npy")
    stored.is_pcm = True
    return {"": stored}


class _FortranOrderArray(StoredArray):
    """Values that lie column after column, which is how NumPy saves a transposed array."""

    encoding = "npy"

    def __init__(self, values: DenseArray, shape: tuple[int, ...]) -> None:
        self._values = values
        self.shape = shape
        self.dtype = values.dtype

    def whole(self) -> Array:
        return np.array(self._values.whole().reshape(self.shape, order="F"), order="C")

    def read(self, first: int, stop: int) -> Array:
        if not self.is_long:
            return self.whole()[first:stop]
        column_starts = range(0, self.size, self.shape[0])
        columns = np.array([self._values.read(at + first, at + stop) for at in column_starts])
        reversed_shape = (*reversed(self.shape[1:]), stop - first)
        return np.ascontiguousarray(columns.reshape(reversed_shape).T)


def encode_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """Everything that comes before the values, in version 1 of the format."""
    fields = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {shape}, }}"
    unpadded_bytes = len(_VERSION_1) + 2 + len(fields) + len("\n")
    header = fields + " " * (-unpadded_bytes % _ALIGNMENT) + "\n"
    return _VERSION_1 + len(header).to_bytes(2, "little") + header.encode()


def encode_npy(value: Array | Rows) -> EncodedArray:
    return EncodedArray(encode_header(value.dtype, value.shape), value)


class NpyWriter(FileWriter):
    """Writes a table of exactly one array, whose key is lost."""

    _has_array = False

    def write(self, entries: Iterable[tuple[str, Array | Rows]]) -> None:
        for _, value in entries:
            if self._has_array:
                raise self._not_one_array()
            self._has_array = True
            for piece in encode_npy(value).pieces():
                self._sink.write([piece])

    def close(self) -> None:
        if not self._has_array:
            raise self._not_one_array()

    def _not_one_array(self) -> JobError:
        return JobError(f"{self._sink.name} holds exactly one matrix", "Write npy:DIR or x.npz.")


FORMAT = FileFormat(
    extensions=(".npy",),
    matches=starts_with(_MAGIC),
    read=lambda store, cursor, policy: read_npy(cursor, trust_pickle=policy.trust_pickle),
    file_output=FileOutput((".npy",), NpyWriter, kind_starting_with("a NumPy .npy file", _MAGIC)),
    folder_output=FolderOutput("npy", ".npy", lambda value, frame_seconds: encode_npy(value)),
)
