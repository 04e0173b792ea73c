"""Native passes for a mix. With NumPy they would take about as long as the mix's features.

Samples are int16 or float32, and are taken as they are stored. The vectors have one width on every
processor, so that the sums are added in the same order everywhere.
"""

import functools
import struct
from typing import TYPE_CHECKING

import numpy as np

from featkit._jit import loader
from featkit._jit.arena import address_of
from featkit._rows import Array

if TYPE_CHECKING:
    from featkit._jit.program import KernelFunction, KernelProgram
    from featkit._jit.values import Pointer, Value

_LANES = 16
_GROUP = 8  # vectors whose squares are added in float32, before their sum goes into float64
# A kernel takes and returns only integers, so a float travels as its bits.
_INT64 = struct.Struct("q")
_FLOAT64 = struct.Struct("d")


def sum_of_squares(samples: Array) -> float:
    samples = np.ascontiguousarray(samples)
    bits = _kernel("squares", samples.itemsize)(address_of(samples), samples.size, 0, 0)
    total: float = _FLOAT64.unpack(_INT64.pack(bits))[0]
    return total


def write_scaled(total: Array, samples: Array, scale: float, *, adds: bool) -> None:
    """Put `samples * scale` into `total`, or add it. `total` must be contiguous and float32."""
    if samples.shape != total.shape:
        samples = np.broadcast_to(samples, total.shape)
    samples = np.ascontiguousarray(samples)
    [bits] = _INT64.unpack(_FLOAT64.pack(scale))
    kernel = _kernel("add" if adds else "put", samples.itemsize)
    kernel(address_of(samples), samples.size, address_of(total), bits)


@functools.cache
def _kernel(name: str, sample_bytes: int) -> loader.Kernel:
    return loader.load(__name__, (name, sample_bytes), 4)


# The source of the kernels. It runs, and imports the code generator, only if they are not cached.


def generate(program: "KernelProgram", shape: tuple[str, int]) -> None:
    """Write kernel(samples, count, total, scale) for one of the two functions above."""
    from featkit._jit.values import F32, F64, I16

    name, sample_bytes = shape
    f = program.function("kernel", 4)
    address, count, total, scale = f.arguments
    samples = address.pointer_to(I16 if sample_bytes == 2 else F32)
    if name == "squares":
        _emit_squares(f, samples, count)
    else:
        factor = scale.bits_as(F64).to(F32)
        _emit_scaled(f, samples, count, total.pointer_to(F32), factor, adds=name == "add")


def _emit_squares(f: "KernelFunction", samples: "Pointer", count: "Value") -> None:
    from featkit._jit.values import F64, I64, vector_type

    total = f.variable(f.constant(F64, 0))
    in_groups = count & -(_GROUP * _LANES)
    for start, stop, group, lanes in ((0, in_groups, _GROUP, _LANES), (in_groups, count, 1, 1)):
        sums = f.variable(f.constant(vector_type(F64, lanes), 0))
        with f.loop(start, stop, group * lanes) as i:
            vectors = [_load_floats(samples + (i + n * lanes), lanes) for n in range(group)]
            first, *others = [values * values for values in vectors]
            sums.value += sum(others, first).to(F64)
        for lane in range(lanes):
            total.value += sums.value.lane(lane)
    f.finish(total.value.bits_as(I64))


def _emit_scaled(
    f: "KernelFunction",
    samples: "Pointer",
    count: "Value",
    total: "Pointer",
    scale: "Value",
    *,
    adds: bool,
) -> None:
    from featkit._jit.values import F32, vector_type

    in_vectors = count & -_LANES
    for start, stop, lanes in ((0, in_vectors, _LANES), (in_vectors, count, 1)):
        scales = scale.spread(lanes)
        with f.loop(start, stop, lanes) as i:
            place = (total + i).view(vector_type(F32, lanes))
            scaled = _load_floats(samples + i, lanes) * scales
            place[0] = place[0] + scaled if adds else scaled
    f.finish()


def _load_floats(samples: "Pointer", lanes: int) -> "Value":
    from featkit._jit.values import F32, vector_type

    values = samples.view(vector_type(samples.element, lanes))[0]
    return values if values.is_float else values.to(F32)
