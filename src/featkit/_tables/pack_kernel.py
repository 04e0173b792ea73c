"""The source of the checksum's loop."""

from featkit._jit.program import KernelProgram
from featkit._jit.values import I64, vector_type

_LANES = 8


def generate(program: KernelProgram, shape: None) -> None:
    """Write kernel(words, count, sums): the sum of the words, and of that sum after each word.

    Each lane takes every eighth word, and the lanes are then weighed together. `count` is a
    multiple of 8, as it is for any part of a tar file.
    """
    f = program.function("kernel", 3)
    words, sums = (
        f.arguments[0].pointer_to(vector_type(I64, _LANES)),
        f.arguments[2].pointer_to(I64),
    )
    first, second = (f.variable(f.constant(vector_type(I64, _LANES), 0)) for _ in range(2))
    with f.loop(0, f.arguments[1] // _LANES) as i:
        first.value += words[i]
        second.value += first.value
    sums[0], sums[1] = 0, 0
    for lane in range(_LANES):
        sums[0] += first.value.lane(lane)
        sums[1] += second.value.lane(lane) * _LANES - first.value.lane(lane) * lane
    f.finish()
