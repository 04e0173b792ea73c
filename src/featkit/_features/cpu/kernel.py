"""The kernel's outline: deal the frames of many clips to the lanes, and run each full block."""

from featkit._features.cpu.block import Block, Memory
from featkit._features.cpu.layout import Job, Lane, Region, Setting, Shape
from featkit._native.program import Function, Program
from featkit._native.values import I8, I32, I64, Pointer, Value


def generate(program: Program, shape: Shape) -> None:
    """Write kernel(settings, scratch, jobs, job count)."""
    block = program.function("block", 2)
    Block(block, shape).emit()

    f = program.function("kernel", 4)
    settings, scratch, jobs, job_count = f.arguments
    memory = Memory(f, shape, settings, scratch)
    tables = {table: memory.lane_table(table) for table in Lane}
    shift, first_sample, row_bytes = (
        memory.settings[name] for name in (Setting.SHIFT, Setting.FIRST_SAMPLE, Setting.ROW_BYTES)
    )
    width = 2 if shape.int16 else 4
    filled = f.variable(f.constant(I64, 0))
    with f.loop(0, job_count) as index:
        job = jobs.pointer_to(I64) + index * len(Job)
        samples = job[Job.SAMPLES].pointer_to(memory.sample)
        count, result, seed = job[Job.COUNT], job[Job.RESULT], job[Job.SEED]
        with f.loop(job[Job.FIRST_FRAME], job[Job.STOP_FRAME]) as frame:
            lane, start = filled.value, first_sample + frame * shift
            tables[Lane.SOURCE][lane] = samples.address() + start * width
            with f.when((start < 0) | (start + shape.reach > count)):
                copy = memory.region(Region.EDGES).view(memory.sample) + lane * shape.reach
                _copy_extended(f, samples, count, start, shape, copy)
                tables[Lane.SOURCE][lane] = copy.address()
            tables[Lane.ROW][lane] = result + frame * row_bytes
            _prefetch(tables[Lane.ROW][lane], 4 * shape.width)
            ahead = start + f.lanes * shift + shape.length // 2
            _prefetch(samples.address() + ahead * width, shape.length // 2 * width)
            if shape.dither:
                tables[Lane.NUMBER][lane] = frame.to(I32)
                tables[Lane.SEED_LOW][lane] = seed.to(I32)
                tables[Lane.SEED_HIGH][lane] = (seed >> 32).to(I32)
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
    f: Function, samples: Pointer, count: Value, start: Value, shape: Shape, copy: Pointer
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
