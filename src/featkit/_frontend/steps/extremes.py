"""Native passes over float32 values, which NumPy takes twice as long for.

They find the extremes of an utterance, and do the work of Whisper's floor and padding. Every array
must be contiguous, float32 and not empty.
"""

import functools
import struct
from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING

from featkit._jit import loader
from featkit._jit.arena import address_of
from featkit._rows import Array

if TYPE_CHECKING:
    from featkit._jit.program import KernelFunction, KernelProgram
    from featkit._jit.values import Pointer, Value

_INT32 = struct.Struct("i")
_FLOAT32 = struct.Struct("f")
_CHAINS = 4  # of comparisons at once. One chain would leave the core idle.


def largest(values: Array) -> float:
    return _measure("largest", values)


def peak(values: Array) -> float:
    """The largest magnitude, or NaN if any value is NaN."""
    return _measure("peak", values)


def raise_to_floor(values: Array, floor: float, shift: float, scale: float) -> None:
    """In place, make each value (max(value, floor) + shift) * scale."""
    factors = array("f", (floor, shift, scale))
    factors_address, _ = factors.buffer_info()
    _kernel("floor")(address_of(values), values.size, factors_address)


def repeat_last_row(rows: Array, count: int) -> None:
    """In place, copy the last of the first `count` rows into all the rows after it."""
    width = rows.shape[1]
    _kernel("repeat")(address_of(rows) + 4 * count * width, rows.size - count * width, width)


def _measure(name: str, values: Array) -> float:
    bits = _kernel(name)(address_of(values), values.size, 0)  # A kernel returns only integers.
    number: float = _FLOAT32.unpack(_INT32.pack(bits))[0]
    return number


@functools.cache
def _kernel(name: str) -> loader.Kernel:
    return loader.load(__name__, name, 3)


# The source of the kernels. It runs, and imports the code generator, only if they are not cached.


def generate(program: "KernelProgram", name: str) -> None:
    """Write kernel(values, count, extra) for one of the four functions above."""
    from featkit._jit.values import F32, I32, I64

    f = program.function("kernel", 3)
    address, count, extra = f.arguments
    values = address.pointer_to(F32)
    if name == "floor":
        _emit_floor(f, values, count, extra.pointer_to(F32))
    elif name == "repeat":
        _emit_repeat(f, values, count, extra)
    elif name == "largest":
        f.finish(_emit_maximum(f, values, count, lambda x: x).bits_as(I32).to(I64))
    else:  # As integers, magnitudes keep their order, and NaN comes after infinity.
        f.finish(_emit_maximum(f, values, count, lambda x: x.bits_as(I32) & 0x7FFFFFFF).to(I64))


def _emit_maximum(
    f: "KernelFunction", values: "Pointer", count: "Value", key: "Callable[[Value], Value]"
) -> "Value":
    """The largest `key` of any value."""
    chains = [f.variable(key(values[0].spread(f.lanes))) for _ in range(_CHAINS)]
    in_vectors = count & -(_CHAINS * f.lanes)
    with f.loop(0, in_vectors, _CHAINS * f.lanes) as i:
        for number, chain in enumerate(chains):
            chain.value = key((values + i).view(f.floats)[number]).at_least(chain.value)
    maximum = f.variable(key(values[0]))
    with f.loop(in_vectors, count) as i:
        maximum.value = key(values[i]).at_least(maximum.value)
    for chain in chains:
        for lane in range(f.lanes):
            maximum.value = chain.value.lane(lane).at_least(maximum.value)
    return maximum.value


def _emit_floor(f: "KernelFunction", values: "Pointer", count: "Value", factors: "Pointer") -> None:
    from featkit._jit.values import F32, vector_type

    in_vectors = count & -f.lanes
    for start, stop, lanes in ((0, in_vectors, f.lanes), (in_vectors, count, 1)):
        floor, shift, scale = (factors[i].spread(lanes) for i in range(3))
        with f.loop(start, stop, lanes) as i:
            place = (values + i).view(vector_type(F32, lanes))
            place[0] = (place[0].at_least(floor) + shift) * scale
    f.finish()


def _emit_repeat(f: "KernelFunction", values: "Pointer", count: "Value", width: "Value") -> None:
    """Fill `count` values with copies of the `width` values that come just before them."""
    from featkit._jit.values import F32, I64, vector_type

    last_row = values + -width
    in_vectors = width & -f.lanes
    filled = f.variable(f.constant(I64, 0))
    with f.repeat(lambda: filled.value < count):
        for start, stop, lanes in ((0, in_vectors, f.lanes), (in_vectors, width, 1)):
            with f.loop(start, stop, lanes) as i:
                floats = vector_type(F32, lanes)
                (values + (filled.value + i)).view(floats)[0] = (last_row + i).view(floats)[0]
        filled.value += width
    f.finish()
