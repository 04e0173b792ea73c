"""NumPy's .npy: a magic string, a header that spells a Python dictionary, and the values."""

import re
from typing import Any

import numpy as np

from featkit._errors import DataError
from featkit._streams.cursor import Cursor
from featkit._streams.sinks import Bytes
from featkit._tables import pickles
from featkit._tables.stored import Array, Dense, Loaded, Stored

MAGIC = b"\x93NUMPY"
LONGEST_HEADER = 2**16

_TYPE = re.compile(rb"'descr': *'([<>|=]?(?:[fiuc](?:1|2|4|8|16)|b1|O[48]?))'")
_SHAPE = re.compile(rb"'shape': *\(((?: *[0-9]{1,18}L? *(?:,|(?=\))))*) *\)")
_ORDER = re.compile(rb"'fortran_order': *(True|False)")


def read(cursor: Cursor, *, trust_pickle: bool) -> dict[str, Stored]:
    """One array under the key "", or what `np.save` was given a dictionary of."""
    start = cursor.read(len(MAGIC) + 2)
    size = int.from_bytes(cursor.read(2 if start[-2] == 1 else 4), "little")
    if not start.startswith(MAGIC) or size > LONGEST_HEADER:
        raise DataError("its .npy header is damaged")
    facts = cursor.read(size)
    kind, shape, order = (pattern.search(facts) for pattern in (_TYPE, _SHAPE, _ORDER))
    if kind and b"O" in kind[1]:
        return pickles.read(cursor, trust=trust_pickle)
    try:
        if not (kind and shape and order):
            raise TypeError
        dtype = np.dtype(kind[1].decode())
    except TypeError:
        raise DataError("it is not a plain array of numbers, or its header is damaged") from None
    sizes = tuple(map(int, re.findall(rb"[0-9]+", shape[1])))
    stored: Stored
    if order[1] == b"True":
        stored = Loaded(Dense(cursor, sizes[::-1], dtype, "").read().T, "npy")
    else:
        stored = Dense(cursor, sizes, dtype, "npy")
    stored.is_pcm = True
    return {"": stored}


def header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    facts = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {shape}, }}"
    facts += " " * (-(len(facts) + 11) % 64) + "\n"  # The values start at a multiple of 64.
    return MAGIC + b"\1\0" + len(facts).to_bytes(2, "little") + facts.encode()


def encode(array: Array) -> list[Bytes]:
    array = np.asarray(array, order="C")
    return [header(array.dtype, array.shape), array.reshape(-1).view(np.uint8).data]
