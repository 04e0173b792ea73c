"""Quick passes over contiguous float32 arrays that are not empty."""

import functools
import struct
from array import array

from featkit._jit import loader
from featkit._jit.arena import address_of
from featkit._rows import Array

_BITS, _FLOAT = struct.Struct("i"), struct.Struct("f")


@functools.cache
def _kernel(name: str) -> loader.Kernel:
    return loader.load("featkit._frontend.steps.extremes_kernel", name, 3)


def _measure(name: str, values: Array) -> float:
    return _FLOAT.unpack(_BITS.pack(_kernel(name)(address_of(values), values.size, 0)))[0]  # type: ignore[no-any-return]


def largest(values: Array) -> float:
    return _measure("largest", values)


def peak(values: Array) -> float:
    """The largest magnitude, or NaN if there is one."""
    return _measure("peak", values)


def floor(values: Array, least: float, shift: float, scale: float) -> None:
    """In place: (max(values, least) + shift) * scale."""
    factors = array("f", (least, shift, scale))
    _kernel("floor")(address_of(values), values.size, factors.buffer_info()[0])


def repeat(rows: Array, count: int) -> None:
    """In place: the last of the first so many rows becomes all the others."""
    width = rows.shape[1]
    _kernel("repeat")(address_of(rows) + 4 * count * width, rows.size - count * width, width)
