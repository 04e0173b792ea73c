"""The source of the CPU kernel. Running this Python writes LLVM code, and computes no features.

The kernel has two functions. `kernel` deals the frames of many inputs out to the lanes. Whenever
all lanes have one it calls `block`, which takes those frames from samples to rows of the result.

`f` is always the function that is being written. `with f.loop(...)` is a loop in the machine code,
while a Python `for` or `if` is unrolled or decided when the code is written.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from numpy.typing import NDArray

from featkit._engines import dither
from featkit._engines.cpu.fft import FftWriter, SampleLoader, choose_radices
from featkit._engines.cpu.layout import (
    CEPSTRA_AT_ONCE,
    LANE_TABLE_VECTORS,
    FrameKernelShape,
    InputColumn,
    LaneTable,
    PlanEntry,
    PlanFactor,
    ScratchRegion,
)
from featkit._engines.linear_prediction import lpc_cepstra
from featkit._engines.plan import Logarithm
from featkit._jit.program import KernelFunction, KernelProgram, Variable
from featkit._jit.target import QUAD
from featkit._jit.values import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Pointer,
    Value,
    gather_lanes,
    scatter_lanes,
    vector_type,
)

_SIGN_BIT = -(1 << 31)
_CACHE_LINE = 64
_MAX_PREFETCH_BYTES = 1024


def generate(program: KernelProgram, shape: FrameKernelShape) -> None:
    """Write block(plan table, scratch) and kernel(plan table, scratch, input table, count)."""
    block = program.function("block", 2)
    FrameBlockWriter(block, shape).emit()
    _emit_dealer(program.function("kernel", 4), block, shape)


class KernelMemory:
    """The plan table and the scratch memory, as one function of the kernel sees them."""

    def __init__(
        self, f: KernelFunction, shape: FrameKernelShape, plan_table: Value, scratch: Value
    ) -> None:
        self.plan = plan_table.pointer_to(I64)
        self.sample_type = I16 if shape.int16 else F32
        self._shape = shape
        self._vectors = scratch.pointer_to(f.floats)
        self._vectors.alignment = 4 * f.lanes

    def lane_table(self, table: LaneTable) -> Pointer:
        return (self._vectors + 2 * table).view(I64 if table <= LaneTable.ROW else I32)

    def region(self, region: ScratchRegion) -> Pointer:
        return self._vectors + (LANE_TABLE_VECTORS + region * self._shape.region_vectors)


def _emit_dealer(f: KernelFunction, block: KernelFunction, shape: FrameKernelShape) -> None:
    """Give each frame of each input the next lane, and call `block` when the lanes are full."""
    plan_table, scratch, inputs, input_count = f.arguments
    memory = KernelMemory(f, shape, plan_table, scratch)
    tables = {table: memory.lane_table(table) for table in LaneTable}
    shift = memory.plan[PlanEntry.SHIFT]
    first_sample = memory.plan[PlanEntry.FIRST_SAMPLE]
    row_bytes = memory.plan[PlanEntry.ROW_BYTES]
    sample_bytes = 2 if shape.int16 else 4
    lanes_filled = f.variable(f.constant(I64, 0))
    with f.loop(0, input_count) as index:
        entry = inputs.pointer_to(I64) + index * len(InputColumn)
        samples = entry[InputColumn.SAMPLES].pointer_to(memory.sample_type)
        count = entry[InputColumn.COUNT]
        result = entry[InputColumn.RESULT]
        seed = entry[InputColumn.SEED]
        with f.loop(entry[InputColumn.FIRST_FRAME], entry[InputColumn.STOP_FRAME]) as frame:
            lane = lanes_filled.value
            start = first_sample + frame * shift
            tables[LaneTable.SOURCE][lane] = samples.address() + start * sample_bytes
            with f.when((start < 0) | (start + shape.reach > count)):
                copies = memory.region(ScratchRegion.EDGES).view(memory.sample_type)
                copy = copies + lane * shape.reach
                _copy_edge_frame(f, samples, count, start, shape, copy)
                tables[LaneTable.SOURCE][lane] = copy.address()
            tables[LaneTable.ROW][lane] = result + frame * row_bytes

            # This block's rows, and the next block's new samples, arrive while the FFT runs.
            _prefetch(tables[LaneTable.ROW][lane], 4 * shape.width)
            ahead = start + f.lanes * shift + shape.length // 2
            _prefetch(samples.address() + ahead * sample_bytes, shape.length // 2 * sample_bytes)

            if shape.dither:
                tables[LaneTable.NUMBER][lane] = frame.to(I32)
                tables[LaneTable.SEED_LOW][lane] = seed.to(I32)
                tables[LaneTable.SEED_HIGH][lane] = (seed >> 32).to(I32)
            lanes_filled.value = (lane + 1) & (f.lanes - 1)
            with f.when(lanes_filled.value.equals(0)):
                f.call(block, plan_table, scratch)
    with f.when(lanes_filled.value > 0):
        # Spare lanes repeat the first, and write the same values to the same row.
        with f.loop(lanes_filled.value, f.lanes) as lane:
            for table in tables.values():
                table[lane] = table[0]
        f.call(block, plan_table, scratch)
    f.finish()


def _prefetch(address: Value, size: int) -> None:
    for offset in range(0, min(size, _MAX_PREFETCH_BYTES), _CACHE_LINE):
        (address + offset).pointer_to(I8).prefetch()


def _copy_edge_frame(
    f: KernelFunction,
    samples: Pointer,
    count: Value,
    start: Value,
    shape: FrameKernelShape,
    copy: Pointer,
) -> None:
    """Copy a frame that reaches beyond the utterance's `count` samples.

    The audio goes on with zeros, or turns back at its ends as often as it takes.
    """
    if shape.edges == "zeros":
        with f.loop(0, shape.reach) as i:
            copy[i] = 0
            with f.when((start + i >= 0) & (start + i < count)):
                copy[i] = samples[start + i]
        return
    # The index of a sample and that of its image beyond the end add up to `turn`.
    turn = 2 * count - (1 if shape.edges == "mirror" else 2)
    period = turn + 1 if shape.edges == "mirror" else turn.at_least(1)
    phase = f.variable((start % period + period) % period)
    with f.loop(0, shape.reach) as i:
        copy[i] = samples[phase.value.at_most(turn - phase.value)]
        next_phase = phase.value + 1
        phase.value = (next_phase < period).choose(next_phase, 0)


class FrameBlockWriter:
    """Writes the function that takes one frame in each lane from samples to its row.

    Element i of the two work areas, `_frames` and `_spectrum`, is a vector with value i of every
    frame. Each stage reads one area and writes the other, or works in place.
    """

    def __init__(self, f: KernelFunction, shape: FrameKernelShape) -> None:
        self._f = f
        self._shape = shape
        self._memory = KernelMemory(f, shape, *f.arguments)
        self._plan = self._memory.plan
        self._frames = self._memory.region(ScratchRegion.FRAMES)
        self._spectrum = self._memory.region(ScratchRegion.SPECTRUM)
        self._zero = f.constant(f.floats, 0)

    def emit(self) -> None:
        f, shape = self._f, self._shape
        minus_preemphasis = -self._factor(PlanFactor.PREEMPHASIS)
        if shape.dither:
            self._draw_noise()
        mean = self._load_frames(minus_preemphasis) * self._factor(PlanFactor.REMOVE_DC)
        # Pre-emphasis is linear, so the mean can come off after it. A constant signal gives the
        # same roundings here as in _load_frames, and so exactly zero, as it does in Kaldi.
        emphasised_mean = mean.mul_add(minus_preemphasis, mean)
        window = self._plan[PlanEntry.WINDOW].pointer_to(F32)

        def windowed_sample(index: Value, offset: int) -> Value:
            weight = (window + index)[offset].spread(f.lanes)
            if shape.is_unprocessed:
                return (self._frames + index)[offset] * weight
            # Negated, which no magnitude shows: x86 can read only the second operand from memory.
            return (emphasised_mean - (self._frames + index)[offset]) * weight

        def raw_sample(index: Value, offset: int) -> Value:
            return (self._spectrum + index)[offset] - mean

        if shape.energy != "none":
            self._write_energy(raw_sample if shape.energy == "raw" else windowed_sample)
        FftWriter(f, shape, self._frames, self._spectrum).emit(windowed_sample, shape.length)

        if not shape.mel_bins:
            # Kaldi's order: the real value at Nyquist takes the place of X[0]'s imaginary part.
            self._spectrum[1] = self._spectrum[shape.fft_length]
            self._write_columns(self._spectrum, shape.width, PlanEntry.MEL_COLUMN)
        elif not shape.cepstra:
            self._apply_filters()
            self._write_columns(self._frames, shape.width, PlanEntry.MEL_COLUMN)
        else:
            self._apply_filters()
            self._apply_dct()
            if shape.gains:
                self._apply_linear_prediction()
            self._write_columns(self._frames + 1, shape.width - 1, PlanEntry.MEL_COLUMN)
            if shape.energy == "none":
                self._write_columns(self._frames, 1, PlanEntry.ENERGY_COLUMN)
        f.finish()

    def _factor(self, factor: PlanFactor) -> Value:
        return self._plan[PlanEntry.FACTORS].pointer_to(F32)[factor].spread(self._f.lanes)

    def _lane_pointers(self, table: LaneTable) -> list[Pointer]:
        addresses = self._memory.lane_table(table)
        return [addresses[lane].pointer_to(F32) for lane in range(self._f.lanes)]

    def _draw_noise(self) -> None:
        """Fill `_spectrum` with the noise that `dither` defines, one value for each sample."""
        f, reach = self._f, self._shape.reach
        seed_low, seed_high, frame_number = (
            self._memory.lane_table(table).view(vector_type(I32, f.lanes))[0]
            for table in (LaneTable.SEED_LOW, LaneTable.SEED_HIGH, LaneTable.NUMBER)
        )
        state = dither.frame_state(seed_low, seed_high, frame_number)
        deviation = self._factor(PlanFactor.DITHER)
        minus_twice_variance = deviation * deviation * -2
        # Three short loops overlap their rounds better than one long one. Between them, a pair's
        # first slot holds its radius, and the second the bits of its angle and sign.
        with f.loop(0, reach // 2) as pair:
            radius, angle, sign = dither.draw(state, pair.to(I32).spread(f.lanes))
            slots = self._spectrum + 2 * pair
            slots[0] = radius.to(F32).mul_add(dither.RADIUS_STEP, dither.RADIUS_STEP / 2)
            slots[1] = (angle | (sign & _SIGN_BIT)).bits_as(F32)
        with f.loop(0, reach, 2) as i:
            self._spectrum[i] = (_log(self._spectrum[i]) * minus_twice_variance).sqrt()
        with f.loop(0, reach, 2) as i:
            slots = self._spectrum + i
            bits = slots[1].bits_as(I32)
            radius = (slots[0].bits_as(I32) ^ (bits & _SIGN_BIT)).bits_as(F32)
            lowest_angle = -dither.ANGLE_CENTRE * dither.ANGLE_STEP
            angle = (bits & 0x7FF).to(F32).mul_add(dither.ANGLE_STEP, lowest_angle)
            cos, sin = _cos_sin(angle)
            slots[0], slots[1] = radius * cos, radius * sin

    def _load_frames(self, minus_preemphasis: Value) -> Value:
        """Fill `_frames` with pre-emphasised samples, and return their means before that.

        For the raw energy, `_spectrum` gets the samples as they were before pre-emphasis.
        """
        f, shape = self._f, self._shape
        sources = self._lane_pointers(LaneTable.SOURCE)
        totals = [f.variable(self._zero) for _ in range(2)]

        def read_tile(tile: Value) -> list[Value]:
            samples = gather_lanes([source + tile * QUAD for source in sources])
            if shape.int16:  # Each word holds two samples, and each becomes a word's top half.
                words = [word.bits_as(I32) for word in samples]
                samples = [half.to(F32) for word in words for half in (word << 16, word & -65536)]
            if shape.dither:
                noise = self._spectrum + tile * shape.tile
                samples = [sample + noise[i] for i, sample in enumerate(samples)]
            return samples

        def store_tile(tile: Value, count: int) -> None:
            for i, sample in enumerate(read_tile(tile)[:count]):
                emphasised = previous.value.mul_add(minus_preemphasis, sample)
                stored = sample if shape.is_unprocessed else emphasised
                (self._frames + tile * shape.tile)[i] = stored
                if shape.energy == "raw":
                    (self._spectrum + tile * shape.tile)[i] = sample
                totals[i % len(totals)].value += sample
                previous.value = sample

        # As in Kaldi, the first sample is its own predecessor.
        previous = f.variable(read_tile(f.constant(I64, 0))[0])
        whole_tiles, rest = divmod(shape.length, shape.tile)
        with f.loop(0, whole_tiles) as tile:
            store_tile(tile, shape.tile)
        store_tile(f.constant(I64, whole_tiles), rest)

        # The FFT's first stage reads on to a multiple of its stride. The window is zero there, but
        # what the last block left could be infinite.
        stride = shape.fft_length // choose_radices(shape.fft_length)[0]
        with f.loop(shape.length, -(-shape.length // stride) * stride) as i:
            self._frames[i] = 0
        return _sum_of(totals) / shape.length

    def _write_energy(self, load_sample: SampleLoader) -> None:
        f, length = self._f, self._shape.length
        totals = [f.variable(self._zero) for _ in range(QUAD)]

        def add_squares(start: Value, count: int) -> None:
            for offset, total in enumerate(totals[:count]):
                sample = load_sample(start, offset)
                total.value = sample.mul_add(sample, total.value)

        in_quads = length - length % QUAD
        with f.loop(0, in_quads, QUAD) as start:
            add_squares(start, QUAD)
        add_squares(f.constant(I64, in_quads), length - in_quads)
        energy = _sum_of(totals) * self._factor(PlanFactor.ENERGY_SCALE)
        log_energy = _log(energy.at_least(self._factor(PlanFactor.ENERGY_FLOOR)))
        column = self._plan[PlanEntry.ENERGY_COLUMN]
        scatter_lanes([log_energy], [row + column for row in self._lane_pointers(LaneTable.ROW)])

    def _apply_filters(self) -> None:
        """Sum `_spectrum` into mel bins, or their logarithms, in `_frames`: QUAD at a time."""
        f, shape = self._f, self._shape
        spans = self._plan[PlanEntry.MEL_SPANS].pointer_to(I64)
        weights = self._plan[PlanEntry.MEL_WEIGHTS].pointer_to(F32)
        weights_used = f.variable(f.constant(I64, 0))
        with f.loop(0, -(-shape.mel_bins // QUAD)) as group:
            span = spans + group * (1 + QUAD)
            taps = span[0]
            group_weights = weights + weights_used.value
            starts = [self._spectrum + span[1 + i] for i in range(QUAD)]
            totals = [f.variable(self._zero) for _ in range(QUAD)]
            with f.loop(0, taps) as tap:
                for i, (start, total) in enumerate(zip(starts, totals, strict=True)):
                    weight = (group_weights + tap * QUAD)[i].spread(f.lanes)
                    total.value = start[tap].mul_add(weight, total.value)
            for i, total in enumerate(totals):
                value = total.value
                if shape.log:
                    value = _apply_logarithm(value, shape.log)
                if shape.gains:  # PLP's power law is the exponential of a scaled logarithm.
                    value = _exp(value)
                (self._frames + group * QUAD)[i] = value
            weights_used.value += taps * QUAD

    def _apply_dct(self) -> None:
        """Replace the mel bins in `_frames` with their DCT.

        The DCT's even rows are symmetric and its odd rows antisymmetric, so they need only the
        sums, or the differences, of the lower bins and their mirror images.
        """
        f, bins = self._f, self._shape.mel_bins
        half = -(-bins // 2)
        with f.loop(0, half) as i:
            low, high = self._frames[i], self._frames[bins - 1 - i]
            self._spectrum[2 * i], self._spectrum[2 * i + 1] = low + high, low - high
        dct = self._plan[PlanEntry.DCT].pointer_to(F32)
        with f.loop(0, self._shape.cepstra, CEPSTRA_AT_ONCE) as first:
            totals = [f.variable(self._zero) for _ in range(CEPSTRA_AT_ONCE)]
            with f.loop(0, half) as i:
                folded = self._spectrum + 2 * i
                weights = dct + (first * half + i * CEPSTRA_AT_ONCE)
                for k, total in enumerate(totals):
                    total.value = folded[k % 2].mul_add(weights[k].spread(f.lanes), total.value)
            for k, total in enumerate(totals):
                (self._frames + first)[k] = total.value

    def _apply_linear_prediction(self) -> None:
        """Replace the autocorrelation in `_frames` with PLP's cepstra."""
        autocorrelation = [self._frames[lag] for lag in range(self._shape.cepstra)]
        cepstra = lpc_cepstra(autocorrelation, self._shape.gains, Value.at_least, _log)
        for k, cepstrum in enumerate(cepstra):
            self._frames[k] = cepstrum

    def _write_columns(self, values: Pointer, count: int, first_column: PlanEntry) -> None:
        """Write `count` values of each lane to that lane's row of the result."""
        f = self._f
        column = self._plan[first_column]
        rows = [row + column for row in self._lane_pointers(LaneTable.ROW)]

        def write(first: Value, width: int) -> None:
            vectors = [(values + first)[i] for i in range(width)]
            scatter_lanes(vectors, [row + first for row in rows])

        in_quads = count - count % QUAD
        with f.loop(0, in_quads, QUAD) as first:
            write(first, QUAD)
        if in_quads < count:
            write(f.constant(I64, in_quads), count - in_quads)


def _sum_of(variables: list[Variable]) -> Value:
    return reduce(operator.add, (variable.value for variable in variables))


def _apply_logarithm(value: Value, log: Logarithm) -> Value:
    if log.offset:
        value = value + log.offset
    value = _log(value.at_least(log.floor))
    return value if log.scale == 1 else value * log.scale


# Processors have no vector instructions for log, exp, cos and sin, so these are polynomials.


def _fit_polynomial(
    function: Callable[[NDArray[np.float64]], NDArray[np.float64]],
    degree: int,
    domain: tuple[float, float],
) -> Callable[[Value], Value]:
    """Interpolate a function at Chebyshev points, and return what writes the code for it."""
    series = Chebyshev.interpolate(function, degree, domain).convert(kind=Polynomial)

    def evaluate(argument: Value) -> Value:
        # Even and odd powers apart: one long chain of multiplications would leave the core idle.
        even = _horner(series.coef[0::2].tolist(), argument * argument)
        odd = _horner(series.coef[1::2].tolist(), argument * argument)
        return odd.mul_add(argument, even)

    return evaluate


def _horner(coefficients: Sequence[float], argument: Value) -> Value:
    total = argument.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.mul_add(argument, coefficient)
    return total


_ROOT_HALF = math.sqrt(0.5)
_MANTISSA_BITS = 23
_log1p_over_x = _fit_polynomial(lambda x: np.log1p(x) / x, 6, (_ROOT_HALF - 1, 2 * _ROOT_HALF - 1))
_exp2 = _fit_polynomial(np.exp2, 6, (-0.5, 0.5))
# These two take the square of the angle.
_sinc = _fit_polynomial(lambda x: np.sin(np.sqrt(x)) / np.sqrt(x), 3, (0, math.pi**2 / 4))
_cos = _fit_polynomial(lambda x: np.cos(np.sqrt(x)), 3, (0, math.pi**2 / 4))


def _log(value: Value) -> Value:
    """The natural logarithm of positive, normal floats, to within 1e-7 before rounding."""
    bits = value.bits_as(I32)
    # Split into a power of two and a mantissa between sqrt(1/2) and sqrt(2).
    exponent = (bits - int(np.float32(_ROOT_HALF).view(np.int32))) & -(1 << _MANTISSA_BITS)
    near_zero = (bits - exponent).bits_as(F32) - 1
    per_bit = math.log(2) / (1 << _MANTISSA_BITS)
    return exponent.to(F32).mul_add(per_bit, near_zero * _log1p_over_x(near_zero))


def _exp(value: Value) -> Value:
    """The exponential, where that is a normal float."""
    power_of_two = value * (1 / math.log(2))
    rounder = 1.5 * (1 << _MANTISSA_BITS)
    rounded = power_of_two + rounder  # Its lowest bits are now the nearest whole number.
    mantissa = _exp2(power_of_two - (rounded - rounder))
    bits = mantissa.bits_as(I32) + (rounded.bits_as(I32) << _MANTISSA_BITS)
    return bits.bits_as(F32)


def _cos_sin(angle: Value) -> tuple[Value, Value]:
    """The cosine and sine of angles within ±π/2, to within 1e-5."""
    square = angle * angle
    return _cos(square), angle * _sinc(square)
