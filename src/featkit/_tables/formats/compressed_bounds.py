"""The source of the kernel that finds a matrix's least and largest value."""

from featkit._jit.program import KernelProgram
from featkit._jit.values import F32, Value


def generate(program: KernelProgram, shape: None) -> None:
    """Write kernel(values, count, bounds). The upper bound is NaN if any value is not finite."""
    f = program.function("kernel", 3)
    values, count, bounds = f.arguments[0].pointer_to(F32), *f.arguments[1:]
    least, most = (f.variable(values[0].spread(f.lanes)) for _ in range(2))
    poison = f.variable(f.constant(f.floats, 0))

    def see(some: Value) -> None:
        least.value, most.value = some.at_most(least.value), some.at_least(most.value)
        poison.value += some * 0

    whole = count & -f.lanes
    with f.loop(0, whole, f.lanes) as i:
        see((values + i).view(f.floats)[0])
    with f.loop(whole, count) as i:
        see(values[i].spread(f.lanes))
    for lane in range(f.lanes):
        least.value = least.value.lane(lane).spread(f.lanes).at_most(least.value)
        most.value = most.value.lane(lane).spread(f.lanes).at_least(most.value)
        poison.value += poison.value.lane(lane).spread(f.lanes)
    bounds.pointer_to(F32)[0] = least.value.lane(0)
    bounds.pointer_to(F32)[1] = (most.value + poison.value).lane(0)
    f.finish()
