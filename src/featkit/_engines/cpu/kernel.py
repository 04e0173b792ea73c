"""The code for one block of frames, one in each lane: from samples to rows of the result."""

from functools import reduce
from operator import add

from featkit._engines import dither, linear_prediction
from featkit._engines.cpu import functions
from featkit._engines.cpu.fft import FftWriter, SampleLoader, radices
from featkit._engines.cpu.layout import (
    CEPSTRA,
    HEAD,
    FrameKernelShape,
    InputColumn,
    LaneTable,
    PlanEntry,
    PlanFactor,
    ScratchRegion,
)
from featkit._frontend.plan import Logarithm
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


class KernelMemory:
    """The settings and the scratch memory, as one function sees them."""

    def __init__(
        self, f: KernelFunction, shape: FrameKernelShape, settings: Value, scratch: Value
    ) -> None:
        self.settings = settings.pointer_to(I64)
        self.sample = I16 if shape.int16 else F32
        self._shape = shape
        self._vectors = scratch.pointer_to(f.floats)
        self._vectors.alignment = 4 * f.lanes

    def lane_table(self, table: LaneTable) -> Pointer:
        return (self._vectors + 2 * table).view(I64 if table <= LaneTable.ROW else I32)

    def region(self, region: ScratchRegion) -> Pointer:
        return self._vectors + (HEAD + region * self._shape.region)


class FrameBlockWriter:
    def __init__(self, f: KernelFunction, shape: FrameKernelShape) -> None:
        self._f, self._shape = f, shape
        self._memory = KernelMemory(f, shape, *f.arguments)
        self._settings = self._memory.settings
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
        offset = mean.mul_add(minus_preemphasis, mean)
        window = self._settings[PlanEntry.WINDOW].pointer_to(F32)

        def windowed(column: Value, more: int = 0) -> Value:
            weight = (window + column)[more].spread(f.lanes)
            if shape.is_unprocessed:
                return (self._frames + column)[more] * weight
            # Negated, which no magnitude shows: x86 can read only the second operand from memory.
            return (offset - (self._frames + column)[more]) * weight

        if shape.energy != "none":
            raw = shape.energy == "raw"
            self._write_energy(
                lambda i, j: (self._spectrum + i)[j] - mean if raw else windowed(i, j)
            )
        spectrum = FftWriter(f, shape, self._frames, self._spectrum)
        spectrum.emit(windowed, shape.length)
        if not shape.mel_bins:
            self._spectrum[1] = self._spectrum[shape.fft_length]
            self._write_columns(self._spectrum, shape.width, PlanEntry.MEL_COLUMN)
        elif not shape.cepstra:
            self._apply_filters()
            self._write_columns(self._frames, shape.width, PlanEntry.MEL_COLUMN)
        else:
            self._apply_filters()
            self._transform()
            self._write_columns(self._frames + 1, shape.width - 1, PlanEntry.MEL_COLUMN)
            if shape.energy == "none":
                self._write_columns(self._frames, 1, PlanEntry.ENERGY_COLUMN)
        f.finish()

    def _factor(self, factor: PlanFactor) -> Value:
        return self._settings[PlanEntry.FACTORS].pointer_to(F32)[factor].spread(self._f.lanes)

    def _pointers(self, table: LaneTable) -> list[Pointer]:
        addresses = self._memory.lane_table(table)
        return [addresses[lane].pointer_to(F32) for lane in range(self._f.lanes)]

    def _draw_noise(self) -> None:
        f = self._f
        low, high, number = (
            self._memory.lane_table(table).view(vector_type(I32, f.lanes))[0]
            for table in (LaneTable.SEED_LOW, LaneTable.SEED_HIGH, LaneTable.NUMBER)
        )
        state = dither.frame_state(low, high, number)
        amount = self._factor(PlanFactor.DITHER)
        variance = amount * amount * -2
        # Three short loops overlap their rounds better than one long one.
        with f.loop(0, self._shape.reach // 2) as pair:
            radius, angle, sign = dither.draw(state, pair.to(I32).spread(f.lanes))
            slots = self._spectrum + 2 * pair
            slots[0] = radius.to(F32).mul_add(dither.RADIUS_STEP, dither.RADIUS_STEP / 2)
            slots[1] = (angle | (sign & -(1 << 31))).bits_as(F32)
        with f.loop(0, self._shape.reach, 2) as i:
            self._spectrum[i] = (functions.log(self._spectrum[i]) * variance).sqrt()
        with f.loop(0, self._shape.reach, 2) as i:
            slots = self._spectrum + i
            bits = slots[1].bits_as(I32)
            radius = (slots[0].bits_as(I32) ^ (bits & -(1 << 31))).bits_as(F32)
            angle = (bits & 0x7FF).to(F32).mul_add(dither.ANGLE_STEP, -1023.5 * dither.ANGLE_STEP)
            slots[0], slots[1] = (radius * part for part in functions.cos_sin(angle))

    def _load_frames(self, minus_preemphasis: Value) -> Value:
        """Fill the frames with pre-emphasised samples, and return their means before that."""
        f, shape = self._f, self._shape
        sources = self._pointers(LaneTable.SOURCE)
        totals = [f.variable(self._zero) for _ in range(2)]

        def read_tile(tile: Value) -> list[Value]:
            samples = gather_lanes([source + tile * QUAD for source in sources])
            if shape.int16:
                words = [word.bits_as(I32) for word in samples]
                samples = [half.to(F32) for word in words for half in (word << 16, word & -65536)]
            if shape.dither:
                noise = self._spectrum + tile * shape.tile
                samples = [sample + noise[i] for i, sample in enumerate(samples)]
            return samples

        def load_tile(tile: Value, count: int) -> None:
            for i, sample in enumerate(read_tile(tile)[:count]):
                emphasised = previous.value.mul_add(minus_preemphasis, sample)
                (self._frames + tile * shape.tile)[i] = (
                    sample if shape.is_unprocessed else emphasised
                )
                if shape.energy == "raw":
                    (self._spectrum + tile * shape.tile)[i] = sample
                totals[i % len(totals)].value += sample
                previous.value = sample

        previous = f.variable(read_tile(f.constant(I64, 0))[0])
        whole, rest = divmod(shape.length, shape.tile)
        with f.loop(0, whole) as tile:
            load_tile(tile, shape.tile)
        load_tile(f.constant(I64, whole), rest)
        # The window is zero there, but what the last block left could be infinite.
        stride = shape.fft_length // radices(shape.fft_length)[0]
        with f.loop(shape.length, -(-shape.length // stride) * stride) as i:
            self._frames[i] = 0
        return _total(totals) / shape.length

    def _write_energy(self, sample: SampleLoader) -> None:
        f, length = self._f, self._shape.length
        totals = [f.variable(self._zero) for _ in range(QUAD)]

        def accumulate(start: Value, count: int) -> None:
            for j, total in enumerate(totals[:count]):
                value = sample(start, j)
                total.value = value.mul_add(value, total.value)

        whole = length - length % QUAD
        with f.loop(0, whole, QUAD) as start:
            accumulate(start, QUAD)
        accumulate(f.constant(I64, whole), length - whole)
        energy = _total(totals) * self._factor(PlanFactor.ENERGY_SCALE)
        floored = functions.log(energy.at_least(self._factor(PlanFactor.ENERGY_FLOOR)))
        column = self._settings[PlanEntry.ENERGY_COLUMN]
        scatter_lanes([floored], [row + column for row in self._pointers(LaneTable.ROW)])

    def _apply_filters(self) -> None:
        """Sum the spectrum into mel bins, or their logarithms, in the place of the frames."""
        f, log = self._f, self._shape.log
        spans = self._settings[PlanEntry.MEL_SPANS].pointer_to(I64)
        weights = self._settings[PlanEntry.MEL_WEIGHTS].pointer_to(F32)
        used = f.variable(f.constant(I64, 0))
        with f.loop(0, -(-self._shape.mel_bins // QUAD)) as group:
            span = spans + group * (1 + QUAD)
            taps, group_weights = span[0], weights + used.value
            starts = [self._spectrum + span[1 + i] for i in range(QUAD)]
            totals = [f.variable(self._zero) for _ in range(QUAD)]
            with f.loop(0, taps) as tap:
                for i, (start, total) in enumerate(zip(starts, totals, strict=True)):
                    weight = (group_weights + tap * QUAD)[i].spread(f.lanes)
                    total.value = start[tap].mul_add(weight, total.value)
            for i, total in enumerate(totals):
                value = _logarithm(total.value, log) if log else total.value
                (self._frames + group * QUAD)[i] = (
                    functions.exp(value) if self._shape.gains else value
                )
            used.value += taps * QUAD

    def _transform(self) -> None:
        """Put cepstra in the place of the mel bins.

        The DCT's even rows are symmetric and its odd rows antisymmetric, so they need only the
        sums, or the differences, of the lower bins and their mirror images.
        """
        f, bins = self._f, self._shape.mel_bins
        half = -(-bins // 2)
        with f.loop(0, half) as i:
            low, high = self._frames[i], self._frames[bins - 1 - i]
            self._spectrum[2 * i], self._spectrum[2 * i + 1] = low + high, low - high
        weights = self._settings[PlanEntry.DCT].pointer_to(F32)
        with f.loop(0, self._shape.cepstra, CEPSTRA) as first:
            totals = [f.variable(self._zero) for _ in range(CEPSTRA)]
            with f.loop(0, half) as i:
                folded, own = self._spectrum + 2 * i, weights + (first * half + i * CEPSTRA)
                for k, total in enumerate(totals):
                    total.value = folded[k % 2].mul_add(own[k].spread(f.lanes), total.value)
            for k, total in enumerate(totals):
                (self._frames + first)[k] = total.value
        if gains := self._shape.gains:
            lags = [self._frames[k] for k in range(self._shape.cepstra)]
            for k, value in enumerate(
                linear_prediction.cepstra(lags, gains, Value.at_least, functions.log)
            ):
                self._frames[k] = value

    def _write_columns(self, values: Pointer, count: int, start: PlanEntry) -> None:
        f, column = self._f, self._settings[start]
        rows = [row + column for row in self._pointers(LaneTable.ROW)]

        def write(first: Value, width: int) -> None:
            scatter_lanes(
                [(values + first)[i] for i in range(width)], [row + first for row in rows]
            )

        whole = count - count % QUAD
        with f.loop(0, whole, QUAD) as first:
            write(first, QUAD)
        if whole < count:
            write(f.constant(I64, whole), count - whole)


def _logarithm(total: Value, log: Logarithm) -> Value:
    value = functions.log((total + log.offset if log.offset else total).at_least(log.floor))
    return value if log.scale == 1 else value * log.scale


def _total(variables: list[Variable]) -> Value:
    return reduce(add, (variable.value for variable in variables))


# MERGED: The kernel's outline: deal the frames of many clips to the lanes, and run each full block.


def generate(program: KernelProgram, shape: FrameKernelShape) -> None:
    """Write kernel(settings, scratch, jobs, job count)."""
    block = program.function("block", 2)
    FrameBlockWriter(block, shape).emit()

    f = program.function("kernel", 4)
    settings, scratch, jobs, job_count = f.arguments
    memory = KernelMemory(f, shape, settings, scratch)
    tables = {table: memory.lane_table(table) for table in LaneTable}
    shift, first_sample, row_bytes = (
        memory.settings[name]
        for name in (PlanEntry.SHIFT, PlanEntry.FIRST_SAMPLE, PlanEntry.ROW_BYTES)
    )
    width = 2 if shape.int16 else 4
    filled = f.variable(f.constant(I64, 0))
    with f.loop(0, job_count) as index:
        job = jobs.pointer_to(I64) + index * len(InputColumn)
        samples = job[InputColumn.SAMPLES].pointer_to(memory.sample)
        count, result, seed = job[InputColumn.COUNT], job[InputColumn.RESULT], job[InputColumn.SEED]
        with f.loop(job[InputColumn.FIRST_FRAME], job[InputColumn.STOP_FRAME]) as frame:
            lane, start = filled.value, first_sample + frame * shift
            tables[LaneTable.SOURCE][lane] = samples.address() + start * width
            with f.when((start < 0) | (start + shape.reach > count)):
                copy = memory.region(ScratchRegion.EDGES).view(memory.sample) + lane * shape.reach
                _copy_extended(f, samples, count, start, shape, copy)
                tables[LaneTable.SOURCE][lane] = copy.address()
            tables[LaneTable.ROW][lane] = result + frame * row_bytes
            _prefetch(tables[LaneTable.ROW][lane], 4 * shape.width)
            ahead = start + f.lanes * shift + shape.length // 2
            _prefetch(samples.address() + ahead * width, shape.length // 2 * width)
            if shape.dither:
                tables[LaneTable.NUMBER][lane] = frame.to(I32)
                tables[LaneTable.SEED_LOW][lane] = seed.to(I32)
                tables[LaneTable.SEED_HIGH][lane] = (seed >> 32).to(I32)
            filled.value = (lane + 1) & (f.lanes - 1)
            with f.when(filled.value.equals(0)):
                f.call(block, settings, scratch)
    with f.when(filled.value > 0):
        # Spare lanes repeat the first, and write the same values to the same row.
        with f.loop(filled.value, f.lanes) as lane:
            for table in tables.values():
                table[lane] = table[0]
        f.call(block, settings, scratch)
    f.finish()


def _prefetch(address: Value, size: int) -> None:
    """A block's rows, and the next block's new samples, arrive while its FFT runs."""
    for offset in range(0, min(size, 1024), 64):
        (address + offset).pointer_to(I8).prefetch()


def _copy_extended(
    f: KernelFunction,
    samples: Pointer,
    count: Value,
    start: Value,
    shape: FrameKernelShape,
    copy: Pointer,
) -> None:
    """Copy a frame out of a clip that goes on with zeros, or turns back as often as it takes."""
    if shape.edges == "zeros":
        with f.loop(0, shape.reach) as i:
            copy[i] = 0
            with f.when((start + i >= 0) & (start + i < count)):
                copy[i] = samples[start + i]
        return
    turn = 2 * count - (1 if shape.edges == "mirror" else 2)  # A sample and its image add to this.
    period = turn + 1 if shape.edges == "mirror" else turn.at_least(1)
    phase = f.variable((start % period + period) % period)
    with f.loop(0, shape.reach) as i:
        copy[i] = samples[phase.value.at_most(turn - phase.value)]
        ahead = phase.value + 1
        phase.value = (ahead < period).choose(ahead, 0)
