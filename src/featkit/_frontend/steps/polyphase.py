"""The native form of resampling: a polyphase filter, run as the product with a band matrix.

Each lane of a vector holds one new sample. A band has the weights of `_BAND_WIDTH` neighbouring
new samples as its columns, each moved down to where its old samples start, with zeros around it.
The kernel goes down the band, and adds one old sample times one row to all lanes at once.

A lane adds up its products from the oldest to the newest, and the zeros change no sum. So the bits
of a new sample depend neither on the range that is asked for nor on the sample's place in it.
"""

import math
from array import array
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featkit._engines.constants import INT16_SCALE
from featkit._jit import loader
from featkit._jit.arena import address_of, aligned_bytes
from featkit._rows import Array

if TYPE_CHECKING:
    from featkit._jit.program import KernelFunction, KernelProgram
    from featkit._jit.values import Pointer, Value

_BAND_WIDTH = 16  # on any processor
# The bands repeat after a period of new samples. One this long loses little to a last band that
# reaches into the next period.
_LONG_PERIOD = 128
# The periods that the kernel works on at once, by the processor's lanes: enough sums to hide the
# latency of a multiply-add, and few enough for the registers.
_PERIODS_AT_ONCE = {4: 3, 8: 6, 16: 12}


class PolyphaseFilter(NamedTuple):
    """New sample `n * phases + p` is `weights[p]` times the old ones from `n * stride + starts[p]`.

    Old samples beyond the ends are zero.
    """

    stride: int
    starts: NDArray[np.int64]
    weights: NDArray[np.float32]  # (phases, taps)


class PolyphaseKernel:
    """A filter, laid out in bands for the kernel. Any thread may run it."""

    def __init__(self, design: PolyphaseFilter) -> None:
        self._stride = design.stride
        self._starts = design.starts
        phases, self.taps = design.weights.shape

        # A period is a whole number of cycles of the phases. If it can be, it is whole bands too.
        cycles = min(_BAND_WIDTH // math.gcd(phases, _BAND_WIDTH), -(-_LONG_PERIOD // phases))
        period = cycles * phases  # in new samples
        period_stride = cycles * design.stride  # in old samples
        new_samples = np.arange(period + -period % _BAND_WIDTH).reshape(-1, _BAND_WIDTH)
        cycle, phase = np.divmod(new_samples, phases)
        starts = cycle * design.stride + design.starts[phase]

        drops = starts - starts[:, :1]  # how far each column is moved down in its band
        band_count = len(starts)
        height = int(drops.max()) + self.taps
        self._bands = aligned_bytes(4 * band_count * height * _BAND_WIDTH).view(np.float32)
        self._bands[:] = 0
        bands = self._bands.reshape(band_count, height, _BAND_WIDTH)
        for band, band_drops, band_phases in zip(bands, drops, phase, strict=True):
            rows = band_drops + np.arange(self.taps)[:, None]
            band[rows, np.arange(_BAND_WIDTH)] = design.weights[band_phases].T

        first_start = starts[0, 0]
        self._band_offsets = starts[:, 0] - first_start
        span = int(self._band_offsets[-1]) + height  # the old samples that one period reads
        # The kernel aligns the start of its scratch memory, and clears whole vectors at its end.
        most_periods = max(_PERIODS_AT_ONCE.values())
        self._scratch_bytes = 4 * ((most_periods - 1) * period_stride + span + 2 * _BAND_WIDTH)
        tables = address_of(self._bands), address_of(self._band_offsets)
        sizes = band_count, height, period, period_stride, first_start, span
        self._settings = array("q", [*tables, *sizes])

    def first_input(self, new_sample: int) -> int:
        """The first of the `taps` old samples that this new one is made of."""
        cycle, phase = divmod(new_sample, len(self._starts))
        return cycle * self._stride + int(self._starts[phase])

    def run(self, old: Array, origin: int, first: int, stop: int) -> Array:
        """Compute these new samples. `old` begins at sample `origin`, with zeros around it."""
        is_int16 = old.dtype == np.int16
        old = np.ascontiguousarray(old, np.int16 if is_int16 else np.float32)
        # Whole bands are written, which reach past both ends.
        new = np.empty(stop - first + 2 * _BAND_WIDTH, np.float32)[_BAND_WIDTH:-_BAND_WIDTH]
        scratch = np.empty(self._scratch_bytes, np.uint8)
        settings, _ = self._settings.buffer_info()
        loader.load(__name__, is_int16, 8)(
            settings,
            address_of(scratch),
            address_of(old) - origin * old.itemsize,
            origin,
            origin + len(old),
            address_of(new) - 4 * first,
            first,
            stop,
        )
        return new


# The source of the kernel. It runs, and imports the code generator, only if that is not cached.


def generate(program: "KernelProgram", is_int16: bool) -> None:
    """Write kernel(settings, scratch, old, low, high, new, first, stop).

    `old` and `new` are the addresses that sample 0 would have. The old samples from `low` to `high`
    are there, and the new ones from `first` to `stop` are wanted.
    """
    from featkit._jit.values import F32, I16, I64

    f = program.function("kernel", 8)
    settings, scratch, old, low, high, new, first, stop = f.arguments
    bands, band_offsets, band_count, height, period, stride, first_start, span = (
        settings.pointer_to(I64)[index] for index in range(8)
    )
    periods = _PERIODS_AT_ONCE[f.lanes]
    floats = ((scratch + 63) & -64).pointer_to(F32)
    next_period = f.variable(first // period)
    with f.repeat(lambda: next_period.value * period < stop):
        origin = next_period.value * stride + first_start
        source = old.pointer_to(I16 if is_int16 else F32) + origin
        _emit_copy(f, source, low - origin, high - origin, floats, (periods - 1) * stride + span)
        with f.loop(0, band_count) as band:
            places = [(next_period.value + i) * period + band * _BAND_WIDTH for i in range(periods)]
            wanted = [(place + _BAND_WIDTH > first) & (place < stop) for place in places]
            with f.when(wanted[0] | wanted[1]):  # If any period is wanted, one of these is.
                samples = floats + band_offsets.pointer_to(I64)[band]
                inputs = [samples + i * stride for i in range(periods)]
                weights = bands.pointer_to(F32) + band * height * _BAND_WIDTH
                outputs = _emit_products(f, inputs, weights, height)
                for place, is_wanted, vectors in zip(places, wanted, outputs, strict=True):
                    with f.when(is_wanted):
                        for index, vector in enumerate(vectors):
                            (new.pointer_to(F32) + place).view(f.floats)[index] = vector
        next_period.value += periods
    f.finish()


def _emit_copy(
    f: "KernelFunction",
    source: "Pointer",
    low: "Value",
    high: "Value",
    floats: "Pointer",
    size: "Value",
) -> None:
    """Copy `size` samples as floats, with zeros for those outside `low` to `high`."""
    from featkit._jit.values import F32, vector_type

    def as_floats(samples: "Value") -> "Value":
        return samples if samples.is_float else samples.to(F32) * (1 / INT16_SCALE)

    with f.when((low > 0) | (high < size), rarely=True), f.loop(0, size, f.lanes) as i:
        (floats + i).view(f.floats)[0] = 0
    low, high = low.at_least(0), high.at_most(size)
    vectors_stop = high - (high - low).at_least(0) % f.lanes
    with f.loop(low, vectors_stop, f.lanes) as i:
        samples = (source + i).view(vector_type(source.element, f.lanes))[0]
        (floats + i).view(f.floats)[0] = as_floats(samples)
    with f.loop(vectors_stop, high) as i:
        floats[i] = as_floats(source[i])


def _emit_products(
    f: "KernelFunction", inputs: "list[Pointer]", band: "Pointer", height: "Value"
) -> "list[list[Value]]":
    """Multiply each run of old samples by the band, which gives the vectors of its new samples."""
    vectors = range(_BAND_WIDTH // f.lanes)
    totals = [[f.variable(f.constant(f.floats, 0)) for _ in vectors] for _ in inputs]
    with f.loop(0, height) as i:
        weights = [(band + i * _BAND_WIDTH).view(f.floats)[index] for index in vectors]
        for samples, sums in zip(inputs, totals, strict=True):
            sample = samples[i].spread(f.lanes)
            for total, weight in zip(sums, weights, strict=True):
                total.value = sample.mul_add(weight, total.value)
    return [[total.value for total in sums] for sums in totals]
