"""NumPy's .npy: a magic string, a header that spells a Python dictionary, and the values."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from featkit._errors import DataError, JobError
from featkit._io.cursor import ByteCursor
from featkit._io.sinks import Sink
from featkit._rows import Array, Rows
from featkit._tables.formats import pickles
from featkit._tables.stored import DenseArray, StoredArray, checked_shape
from featkit._tables.writer_base import EncodedArray, TableWriter

MAGIC = b"\x93NUMPY"
LONGEST_HEADER = 2**16

_TYPE = re.compile(rb"'descr': *'([<>|=]?(?:[fiuc](?:1|2|4|8|16)|b1|O[48]?))'")
_SHAPE = re.compile(rb"'shape': *\(((?: *[0-9]{1,18}L? *(?:,|(?=\))))*) *\)")
_ORDER = re.compile(rb"'fortran_order': *(True|False)")
_FIELD = b"(?:%s)" % b"|".join(pattern.pattern for pattern in (_TYPE, _SHAPE, _ORDER))
_HEADER = re.compile(
    rb"_\{_%s(?:_,_%s){2}_(?:,_)?\}_".replace(b"_", rb"[ \t\r\n]*") % (_FIELD, _FIELD)
)
_STARTS = [MAGIC + bytes([version, 0]) for version in (1, 2, 3)]


def read(cursor: ByteCursor, *, trust_pickle: bool) -> dict[str, StoredArray]:
    """One array under the key "", or what `np.save` was given a dictionary of."""
    start = cursor.read(len(MAGIC) + 2)
    size = int.from_bytes(cursor.read(2 if start[-2] == 1 else 4), "little")
    if start not in _STARTS or size > LONGEST_HEADER:
        raise DataError("its .npy header is damaged")
    facts = cursor.read(size)
    kind, shape, order = (pattern.search(facts) for pattern in (_TYPE, _SHAPE, _ORDER))
    try:
        if not (kind and shape and order and _HEADER.fullmatch(facts)):
            raise TypeError
        dtype = np.dtype(object if b"O" in kind[1] else kind[1].decode())
    except TypeError:
        raise DataError("it is not a plain array of numbers, or its header is damaged") from None
    if dtype.hasobject:
        return pickles.read(cursor, trust=trust_pickle)
    sizes = tuple(map(int, re.findall(rb"[0-9]+", shape[1])))
    if order[1] == b"True":
        stored: StoredArray = _Transposed(
            DenseArray(cursor, (math.prod(checked_shape(sizes)),), dtype, ""), sizes
        )
    else:
        stored = DenseArray(cursor, sizes, dtype, "npy")
    stored.is_pcm = True
    return {"": stored}


class _Transposed(StoredArray):
    """Fortran's order, in which NumPy saves a transposed array: column after column."""

    encoding = "npy"

    def __init__(self, values: DenseArray, shape: tuple[int, ...]) -> None:
        self._values, self.shape, self.dtype = values, shape, values.dtype

    def whole(self) -> Array:
        return np.array(self._values.whole().reshape(self.shape, order="F"), order="C")

    def read(self, first: int, stop: int) -> Array:
        if not self.is_long:
            return self.whole()[first:stop]
        starts = range(0, self.size, self.shape[0])
        columns = np.array([self._values.read(at + first, at + stop) for at in starts])
        return np.ascontiguousarray(columns.reshape(*self.shape[:0:-1], stop - first).T)


def header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    facts = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {shape}, }}"
    facts += " " * (-(len(facts) + 11) % 64) + "\n"  # The values start at a multiple of 64.
    return MAGIC + b"\1\0" + len(facts).to_bytes(2, "little") + facts.encode()


def layout(value: Array | Rows) -> EncodedArray:
    return EncodedArray(header(value.dtype, value.shape), value)


class NpyWriter(TableWriter):
    """A table of one matrix, whose key is lost."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._count = sink, 0

    def write(self, entries: Iterable[tuple[str, Array | Rows]]) -> None:
        for _, value in entries:
            self._count += 1
            self.close()
            for piece in layout(value).pieces():
                self._sink.write([piece])

    def close(self) -> None:
        if self._count != 1:
            raise JobError(f"{self._sink.name} holds exactly one matrix", "Write npy:DIR or x.npz.")
