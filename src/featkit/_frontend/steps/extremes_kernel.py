"""The source of some passes over float32 values, which NumPy takes twice as long for."""

from collections.abc import Callable

from featkit._jit.program import KernelFunction, KernelProgram
from featkit._jit.values import F32, I32, I64, Pointer, Value, vector_type

_CHAINS = 4  # One chain of comparisons would leave the core idle.


def generate(program: KernelProgram, name: str) -> None:
    """Write kernel(values, count, factors), for at least one value.

    `largest` and `peak`, the largest magnitude or else NaN, return the bits of a float32.
    `floor` makes each value (max(value, factors[0]) + factors[1]) * factors[2].
    `repeat` takes a width in place of the factors, and copies the row before the values into them.
    """
    f = program.function("kernel", 3)
    values, count, factors = f.arguments[0].pointer_to(F32), *f.arguments[1:]
    if name == "floor":
        _floor(f, values, count, factors.pointer_to(F32))
    elif name == "repeat":
        _repeat(f, values, count, factors)
    elif name == "largest":
        f.finish(_most(f, values, count, lambda x: x).bits_as(I32).to(I64))
    else:  # As integers, magnitudes keep their order, and NaN comes after infinity.
        f.finish(_most(f, values, count, lambda x: x.bits_as(I32) & 0x7FFFFFFF).to(I64))


def _most(
    f: KernelFunction, values: Pointer, count: Value, size: Callable[[Value], Value]
) -> Value:
    chains = [f.variable(size(values[0].spread(f.lanes))) for _ in range(_CHAINS)]
    whole = count & -(_CHAINS * f.lanes)
    with f.loop(0, whole, _CHAINS * f.lanes) as i:
        for number, chain in enumerate(chains):
            chain.value = size((values + i).view(f.floats)[number]).at_least(chain.value)
    most = f.variable(size(values[0]))
    with f.loop(whole, count) as i:
        most.value = size(values[i]).at_least(most.value)
    for chain in chains:
        for lane in range(f.lanes):
            most.value = chain.value.lane(lane).at_least(most.value)
    return most.value


def _floor(f: KernelFunction, values: Pointer, count: Value, factors: Pointer) -> None:
    whole = count & -f.lanes
    for start, stop, lanes in ((0, whole, f.lanes), (whole, count, 1)):
        least, shift, scale = (factors[i].spread(lanes) for i in range(3))
        with f.loop(start, stop, lanes) as i:
            place = (values + i).view(vector_type(F32, lanes))
            place[0] = (place[0].at_least(least) + shift) * scale
    f.finish()


def _repeat(f: KernelFunction, values: Pointer, count: Value, width: Value) -> None:
    row, whole, start = values + -width, width & -f.lanes, f.variable(f.constant(I64, 0))
    with f.repeat(lambda: start.value < count):
        for first, stop, lanes in ((0, whole, f.lanes), (whole, width, 1)):
            with f.loop(first, stop, lanes) as i:
                kind = vector_type(F32, lanes)
                (values + (start.value + i)).view(kind)[0] = (row + i).view(kind)[0]
        start.value += width
    f.finish()
