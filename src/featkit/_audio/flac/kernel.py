"""The source of the FLAC decoder, by RFC 9639: its jobs and frames."""

import functools
import operator
from enum import IntEnum

from featkit._audio.flac import checksums
from featkit._audio.flac.frame_header import read_header
from featkit._audio.flac.header import LEFT_SIDE, MID_SIDE, SIDE_RIGHT
from featkit._audio.flac.jobs import ROW_LENGTH, ROWS, FlacJob, FlacStatus
from featkit._audio.flac.subframes import TABLE_LENGTH, Bits, PredictorTypes, predictor, subframe
from featkit._jit.program import KernelFunction, KernelProgram
from featkit._jit.values import F32, I8, I16, I32, I64, LlvmType, Pointer, Value, vector_type

# By the greatest depth. A side channel has one bit more.
_TYPES = {16: PredictorTypes(I32, I32), 31: PredictorTypes(I32, I64), 32: PredictorTypes(I64, I64)}


class _Frame(IntEnum):
    """What is kept of one that has been read, until its samples have been predicted."""

    START = 0
    END = 1
    FIRST = 2
    SIZE = 3
    LAYOUT = 4
    NEEDED = 5  # a bit for each channel that has a row
    ROW = 6  # the first of those
    NEXT_ROW = 7


def generate(program: KernelProgram, depth: int) -> None:
    """Write kernel(jobs, job count, scratch) for samples of at most this depth."""
    group = _group(program, _TYPES[depth], I16 if depth == 16 else F32)
    f = program.function("kernel", 3)
    jobs, count, scratch = f.arguments
    with f.loop(0, count) as index:
        job = jobs.pointer_to(I64) + index * len(FlacJob)
        start, end, step = job[FlacJob.POSITION], job[FlacJob.END], job[FlacJob.SEARCH]
        job[FlacJob.FAULT] = step.equals(0).choose(step.like(FlacStatus.NONE), FlacStatus.DAMAGED)
        with f.repeat(
            lambda: (
                job[FlacJob.FAULT].equals(FlacStatus.NONE) & (job[FlacJob.NEXT] < job[FlacJob.STOP])
            )
        ):
            job[FlacJob.FAULT] = f.call(group, job.address(), job[FlacJob.POSITION], scratch)
        left = f.variable(step.equals(0).choose(step, end - start))
        with f.repeat(lambda: left.value > 0):
            place = (step > 0).choose(end - left.value, start + left.value - 1)
            left.value -= 1
            with f.when(place.pointer_to(I8)[0].equals(-1), rarely=True):
                job[FlacJob.FAULT] = fault = f.call(group, job.address(), place, scratch)
                left.value = fault.differs(FlacStatus.NONE).choose(left.value, 0)
    f.finish()


def _group(program: KernelProgram, types: PredictorTypes, result: LlvmType) -> KernelFunction:
    """Decodes one frame, or as many as fill the rows. The job moves past those that are sound.

    Returns a `FlacStatus`.
    """
    reader, predict = _reader(program, types.sample), predictor(program, types)
    f = program.function("group", 3)
    address, start, rows = f.arguments
    job, frames = address.pointer_to(I64), f.local_array(I64, ROWS * len(_Frame))
    table = f.local_array(I32, TABLE_LENGTH).address()
    wanted = sum((job[FlacJob.WANTED] >> channel) & 1 for channel in range(ROWS))
    # A frame takes a row more than is wanted, for a side channel or one that is stepped over.
    last_row = ROWS - job[FlacJob.CHANNELS].at_most(wanted + 1)
    fault, count, row = (f.variable(start.like(x)) for x in (FlacStatus.NONE, 0, 0))
    position, due, has_room = (
        f.variable(start),
        f.variable(job[FlacJob.NEXT]),
        f.variable(start > 0),
    )
    with f.repeat(lambda: has_room.value & fault.value.equals(FlacStatus.NONE)):
        frame = frames + count.value * len(_Frame)
        frame[_Frame.START], frame[_Frame.ROW] = position.value, row.value
        fault.value = f.call(reader, address, frame.address(), due.value, rows, table)
        with f.when(fault.value.equals(FlacStatus.NONE)):
            position.value, row.value = frame[_Frame.END], frame[_Frame.NEXT_ROW]
            due.value, count.value = frame[_Frame.FIRST] + frame[_Frame.SIZE], count.value + 1
            is_over = (
                (due.value >= job[FlacJob.STOP]) | (count.value >= ROWS) | (row.value > last_row)
            )
            has_room.value = is_over.equals(0)
    f.call(predict, rows, table, row.value)
    with f.loop(0, count.value) as index:
        _deliver(f, job, frames + index * len(_Frame), rows.pointer_to(types.sample), result)
    f.finish(fault.value)
    return f


def _reader(program: KernelProgram, element: LlvmType) -> KernelFunction:
    """Reads a frame's residuals into rows, and checks its bytes. Returns a `FlacStatus`."""
    read_channel, checksum = subframe(program, element), checksums.of_frame(program)
    f = program.function("frame", 5)
    job, frame = (x.pointer_to(I64) for x in f.arguments[:2])
    due, rows, table = f.arguments[2], f.arguments[3].pointer_to(element), f.arguments[4]
    start, end, depth = frame[_Frame.START], job[FlacJob.END] * 8, job[FlacJob.DEPTH]
    bits = Bits(f, start * 8, end)
    first, size, layout = read_header(f, bits, job, due)
    wanted = ((first < job[FlacJob.STOP]) & (first + size > job[FlacJob.FIRST])).choose(
        job[FlacJob.WANTED], 0
    )
    is_stored = (layout < MID_SIDE) & wanted.equals(layout - 7)  # as the left or right channel
    needs_both = (layout >= LEFT_SIDE) & (wanted > 0) & is_stored.equals(0)
    needed = needs_both.choose(wanted.like(3), wanted)
    side, row = f.table(I64, [-1] * LEFT_SIDE + [1, 0, 1])[layout], f.variable(frame[_Frame.ROW])

    with f.loop(0, job[FlacJob.CHANNELS]) as channel:
        own_depth, is_needed = channel.equals(side).choose(depth + 1, depth), needed >> channel & 1
        places = (rows + row.value * ROW_LENGTH).address(), table + 4 * row.value
        arguments = bits.position.value, end, *places, size, own_depth, is_needed
        bits.position.value = f.call(read_channel, *arguments)
        bits.fail_if(bits.position.value.equals(0))
        row.value += is_needed
    after = ((bits.position.value + 7) >> 3) + 2
    bits.fail_if(after > job[FlacJob.END])
    copy = (rows + ROWS * ROW_LENGTH).address()
    bits.fail_if(f.call(checksum, start, after - start, copy).differs(0))
    frame[_Frame.END], frame[_Frame.FIRST], frame[_Frame.SIZE] = after, first, size
    frame[_Frame.LAYOUT] = needs_both.choose(layout, 0)
    frame[_Frame.NEEDED], frame[_Frame.NEXT_ROW] = needed, row.value
    f.finish(f.constant(I64, FlacStatus.NONE))
    return f


def _deliver(
    f: KernelFunction, job: Pointer, frame: Pointer, rows: Pointer, result: LlvmType
) -> None:
    """From a frame's rows to the job's target."""
    first, size, needed = frame[_Frame.FIRST], frame[_Frame.SIZE], frame[_Frame.NEEDED]
    low, high = (job[FlacJob.FIRST] - first).at_least(0), (job[FlacJob.STOP] - first).at_most(size)
    source = f.variable(frame[_Frame.ROW] * ROW_LENGTH + low)
    target = f.variable(first - job[FlacJob.FIRST] + low)
    with f.when(frame[_Frame.LAYOUT] > 0):
        _separate(f, rows + frame[_Frame.ROW] * ROW_LENGTH, size, frame[_Frame.LAYOUT])
    with f.loop(0, job[FlacJob.CHANNELS]) as channel, f.when(needed >> channel & 1 > 0):
        with f.when(job[FlacJob.WANTED] >> channel & 1 > 0):
            own = job[FlacJob.TARGET].pointer_to(result) + target.value
            _convert(f, rows + source.value, own, high - low, job[FlacJob.DEPTH])
            target.value += job[FlacJob.STOP] - job[FlacJob.FIRST]
        source.value += ROW_LENGTH
    job[FlacJob.FRAME], job[FlacJob.FRAME_FIRST] = frame[_Frame.START], first
    job[FlacJob.POSITION], job[FlacJob.NEXT] = frame[_Frame.END], first + size


def _separate(f: KernelFunction, rows: Pointer, size: Value, layout: Value) -> None:
    """From a side channel and another to left and right, in place."""
    kind = vector_type(rows.element, f.lanes)
    with f.loop(0, size, f.lanes) as i:
        places = (rows + i).view(kind), (rows + (i + ROW_LENGTH)).view(kind)
        first, second = places[0][0], places[1][0]
        is_right = layout.equals(SIDE_RIGHT)
        right = first - layout.equals(MID_SIDE).choose(second >> 1, second)
        places[0][0] = is_right.choose(first, right) + second
        places[1][0] = is_right.choose(second, right)


def _convert(
    f: KernelFunction, source: Pointer, target: Pointer, count: Value, depth: Value
) -> None:
    """To full scale. It fails if a sample has more bits than it may."""
    for lanes, first, stop in ((f.lanes, 0, count & -f.lanes), (1, count & -f.lanes, count)):
        kind, shift = vector_type(source.element, lanes), (32 - depth).to(I32).spread(lanes)
        lost = f.variable(f.constant(kind, 0))
        with f.loop(first, stop, lanes) as i:
            samples = (source + i).view(kind)[0]
            full = samples.to(I32) << shift
            lost.value |= (full >> shift).to(source.element) ^ samples
            scaled = full.to(F32) * 2.0**-31 if target.element == F32 else (full >> 16).to(I16)
            (target + i).view(vector_type(target.element, lanes))[0] = scaled
        is_lost = functools.reduce(operator.or_, map(lost.value.lane, range(lanes))).differs(0)
        with f.when(is_lost, rarely=True):
            f.finish(f.constant(I64, FlacStatus.DAMAGED))
