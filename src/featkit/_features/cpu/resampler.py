"""The source of the resampling kernel: one dot product for each new sample."""

from featkit._native.program import Program
from featkit._native.values import F32, I64


def generate(program: Program, shape: None) -> None:
    """Write kernel(old samples, new samples, count, weights, starts, phases, taps, stride).

    `taps` is a multiple of 16, and the old samples are padded so that every tap can be read.
    """
    f = program.function("kernel", 8)
    old, new, count, weights, starts, phases, taps, stride = f.arguments
    phase, origin = f.variable(f.constant(I64, 0)), f.variable(f.constant(I64, 0))
    with f.loop(0, count) as i:
        samples = old.pointer_to(F32) + (origin.value + starts.pointer_to(I64)[phase.value])
        row = weights.pointer_to(F32) + phase.value * taps
        total = f.variable(f.constant(f.floats, 0))
        with f.loop(0, taps, f.lanes) as tap:
            weight = (row + tap).view(f.floats)[0]
            total.value = (samples + tap).view(f.floats)[0].mul_add(weight, total.value)
        folded, half = total.value, f.lanes
        while half := half // 2:
            folded = folded.pick(range(half)) + folded.pick(range(half, 2 * half))
        new.pointer_to(F32)[i] = folded.lane(0)
        wraps = (phase.value + 1).equals(phases)
        origin.value += wraps.choose(stride, 0)
        phase.value = wraps.choose(f.constant(I64, 0), phase.value + 1)
    f.finish()
