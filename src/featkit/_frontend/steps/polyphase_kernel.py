"""The source of the resampling kernel.

Each lane holds one new sample, and adds up its products from the oldest to the newest. The zeros of
a band change no sum, so the bits depend neither on the range nor on a sample's place in it.
"""

from featkit._frontend.options import INT16_SCALE
from featkit._frontend.steps.polyphase import MOST_PERIODS, WIDTH
from featkit._jit.program import KernelFunction, KernelProgram
from featkit._jit.values import F32, I16, I64, Pointer, Value, vector_type

# By lanes: enough sums to hide the latency of a multiply-add, and few enough for the registers.
_PERIODS = {4: 3, 8: 6, 16: MOST_PERIODS}


def generate(program: KernelProgram, is_int16: bool) -> None:
    """Write kernel(settings, scratch, old, low, high, new, first, stop), for `Polyphase.run`.

    The addresses are those that sample 0 would have.
    """
    f = program.function("kernel", 8)
    settings, scratch, old, low, high, new, first, stop = f.arguments
    bands, offsets, count, height, period, stride, start, span = (
        settings.pointer_to(I64)[index] for index in range(8)
    )
    periods, floats = _PERIODS[f.lanes], ((scratch + 63) & -64).pointer_to(F32)
    turn = f.variable(first // period)
    with f.repeat(lambda: turn.value * period < stop):
        origin = turn.value * stride + start
        source = old.pointer_to(I16 if is_int16 else F32) + origin
        _stage(f, source, low - origin, high - origin, floats, (periods - 1) * stride + span)
        with f.loop(0, count) as band:
            places = [(turn.value + row) * period + band * WIDTH for row in range(periods)]
            wanted = [(place + WIDTH > first) & (place < stop) for place in places]
            with f.when(wanted[0] | wanted[1]):
                samples = floats + offsets.pointer_to(I64)[band]
                rows = [samples + row * stride for row in range(periods)]
                totals = _products(f, rows, bands.pointer_to(F32) + band * height * WIDTH, height)
                for place, is_wanted, parts in zip(places, wanted, totals, strict=True):
                    with f.when(is_wanted):
                        for index, part in enumerate(parts):
                            (new.pointer_to(F32) + place).view(f.floats)[index] = part
        turn.value += periods
    f.finish()


def _stage(
    f: KernelFunction, source: Pointer, low: Value, high: Value, floats: Pointer, size: Value
) -> None:
    """Copy `size` samples as floats, with zeros for those outside `low` to `high`."""

    def converted(samples: Value) -> Value:
        return samples if samples.is_float else samples.to(F32) * (1 / INT16_SCALE)

    with f.when((low > 0) | (high < size), rarely=True), f.loop(0, size, f.lanes) as i:
        (floats + i).view(f.floats)[0] = 0
    low, high = low.at_least(0), high.at_most(size)
    rest = high - (high - low).at_least(0) % f.lanes
    with f.loop(low, rest, f.lanes) as i:
        samples = (source + i).view(vector_type(source.element, f.lanes))[0]
        (floats + i).view(f.floats)[0] = converted(samples)
    with f.loop(rest, high) as i:
        floats[i] = converted(source[i])


def _products(
    f: KernelFunction, rows: list[Pointer], band: Pointer, height: Value
) -> list[list[Value]]:
    """For each row of old samples, the vectors of its WIDTH new ones."""
    parts = range(WIDTH // f.lanes)
    totals = [[f.variable(f.constant(f.floats, 0)) for _ in parts] for _ in rows]
    with f.loop(0, height) as i:
        weights = [(band + i * WIDTH).view(f.floats)[part] for part in parts]
        for row, sums in zip(rows, totals, strict=True):
            sample = row[i].spread(f.lanes)
            for total, weight in zip(sums, weights, strict=True):
                total.value = sample.mul_add(weight, total.value)
    return [[total.value for total in sums] for sums in totals]
