"""The source of the FLAC decoder, from a job down to a frame. `subframes.py` has the rest.

Nothing here decodes: these functions write the machine code that does. In each, `f` is the function
being written, and `with f.loop(...)` or `with f.when(...)` happen when the decoder runs. The
generated functions call each other so:

    kernel           for each job: decode groups of frames, or search for one frame
      group          as many frames as fill the rows of scratch memory
        frame        one frame's header, its subframes into rows, and its checksum
        predictor    all the rows at once, from residuals to samples

`group` then restores left and right from a side channel, and copies the wanted samples out.
"""

import functools
import operator
from enum import IntEnum

from featkit._audio.flac.decoder import (
    JOB_COLUMNS,
    SCRATCH_ROW_LENGTH,
    SCRATCH_ROWS,
    FlacJob,
    FlacStatus,
)
from featkit._audio.flac.header import (
    BLOCK_SIZES,
    DEPTHS,
    LEFT_SIDE,
    MID_SIDE,
    RATE_UNITS,
    RATES,
    SIDE_RIGHT,
)
from featkit._audio.flac.subframes import (
    TAP_TABLE_LENGTH,
    BitReader,
    PredictorTypes,
    write_predictor,
    write_subframe_reader,
)
from featkit._jit.program import KernelFunction, KernelProgram
from featkit._jit.values import F32, I8, I16, I32, I64, LlvmType, Pointer, Value, vector_type

# By the greatest depth that a form of the decoder takes. A side channel has one bit more.
_TYPES = {16: PredictorTypes(I32, I32), 31: PredictorTypes(I32, I64), 32: PredictorTypes(I64, I64)}
_FRAME_SYNC_BITS = 0x7FFC  # the first 15 of a frame
# Which subframe is the side channel, by the frame's layout. -1 means none.
_SIDE_CHANNEL = [-1] * LEFT_SIDE + [1, 0, 1]
_BOTH_CHANNELS = 0b11


class _PendingFrame(IntEnum):
    """The int64 fields that are kept of a frame between its reading and its prediction."""

    START = 0  # its address
    END = 1
    FIRST_SAMPLE = 2
    SIZE = 3  # in samples
    STEREO_LAYOUT = 4  # if left and right must be restored from a side channel, and otherwise 0
    NEEDED_CHANNELS = 5  # a bit for each channel that has a row
    FIRST_ROW = 6
    NEXT_ROW = 7  # the first row that is free after it


def generate(program: KernelProgram, depth: int) -> None:
    """Write kernel(jobs, job_count, scratch) for samples of at most this depth."""
    decode_group = _write_group_decoder(program, _TYPES[depth], I16 if depth == 16 else F32)
    f = program.function("kernel", 3)
    jobs, job_count, scratch = f.arguments
    with f.loop(0, job_count) as index:
        job = jobs.pointer_to(I64) + index * JOB_COLUMNS
        start = job[FlacJob.POSITION]
        end = job[FlacJob.END]
        direction = job[FlacJob.SEARCH]

        # A job that searches starts as DAMAGED, and so skips the loop that decodes.
        initial_status = direction.equals(0).choose(
            direction.like(FlacStatus.OK), FlacStatus.DAMAGED
        )
        job[FlacJob.STATUS] = initial_status

        def has_more_to_decode() -> Value:
            is_ok = job[FlacJob.STATUS].equals(FlacStatus.OK)
            return is_ok & (job[FlacJob.NEXT] < job[FlacJob.STOP])

        with f.repeat(has_more_to_decode):
            position = job[FlacJob.POSITION]
            job[FlacJob.STATUS] = f.call(decode_group, job.address(), position, scratch)

        # A search tries each byte 0xFF as the start of a frame, until one is valid.
        bytes_left = f.variable(direction.equals(0).choose(direction, end - start))
        with f.repeat(lambda: bytes_left.value > 0):
            position = (direction > 0).choose(end - bytes_left.value, start + bytes_left.value - 1)
            bytes_left.value -= 1
            with f.when(position.pointer_to(I8)[0].equals(-1), rarely=True):
                status = f.call(decode_group, job.address(), position, scratch)
                job[FlacJob.STATUS] = status
                bytes_left.value = status.differs(FlacStatus.OK).choose(bytes_left.value, 0)
    f.finish()


def _write_group_decoder(
    program: KernelProgram, types: PredictorTypes, output_type: LlvmType
) -> KernelFunction:
    """Write group(job, start, scratch), which decodes one frame or as many as fill the rows.

    The job moves past each frame that is valid. The function returns a `FlacStatus`.
    """
    read_frame = _write_frame_reader(program, types.sample)
    predict = write_predictor(program, types)
    f = program.function("group", 3)
    job_address, start, rows = f.arguments
    job = job_address.pointer_to(I64)
    frames = f.local_array(I64, SCRATCH_ROWS * len(_PendingFrame))
    tap_table = f.local_array(I32, TAP_TABLE_LENGTH).address()

    wanted_count = sum((job[FlacJob.WANTED_CHANNELS] >> bit) & 1 for bit in range(SCRATCH_ROWS))
    # A frame takes one row more than is wanted, for a side channel or one that is stepped over.
    last_first_row = SCRATCH_ROWS - job[FlacJob.CHANNELS].at_most(wanted_count + 1)

    status = f.variable(start.like(FlacStatus.OK))
    frame_count = f.variable(start.like(0))
    next_row = f.variable(start.like(0))
    position = f.variable(start)
    next_sample = f.variable(job[FlacJob.NEXT])
    wants_more = f.variable(start > 0)  # true at first
    with f.repeat(lambda: wants_more.value & status.value.equals(FlacStatus.OK)):
        frame = frames + frame_count.value * len(_PendingFrame)
        frame[_PendingFrame.START] = position.value
        frame[_PendingFrame.FIRST_ROW] = next_row.value
        arguments = (job_address, frame.address(), next_sample.value, rows, tap_table)
        status.value = f.call(read_frame, *arguments)
        with f.when(status.value.equals(FlacStatus.OK)):
            position.value = frame[_PendingFrame.END]
            next_row.value = frame[_PendingFrame.NEXT_ROW]
            next_sample.value = frame[_PendingFrame.FIRST_SAMPLE] + frame[_PendingFrame.SIZE]
            frame_count.value += 1
            is_done = next_sample.value >= job[FlacJob.STOP]
            is_over = (
                is_done | (frame_count.value >= SCRATCH_ROWS) | (next_row.value > last_first_row)
            )
            wants_more.value = is_over.equals(0)

    f.call(predict, rows, tap_table, next_row.value)
    with f.loop(0, frame_count.value) as index:
        frame = frames + index * len(_PendingFrame)
        _deliver_frame(f, job, frame, rows.pointer_to(types.sample), output_type)
    f.finish(status.value)
    return f


# Reading a frame


def _write_frame_reader(program: KernelProgram, sample_type: LlvmType) -> KernelFunction:
    """Write frame(job, pending_frame, expected_sample, rows, tap_table).

    It reads the residuals of the channels that are needed into rows, checks the frame's bytes, and
    fills in the `_PendingFrame`, whose START and FIRST_ROW are given. It returns a `FlacStatus`.
    """
    read_subframe = write_subframe_reader(program, sample_type)
    frame_checksum = _write_frame_checksum(program)
    f = program.function("frame", 5)
    job_address, frame_address, expected_sample, rows_address, tap_table = f.arguments
    job = job_address.pointer_to(I64)
    frame = frame_address.pointer_to(I64)
    rows = rows_address.pointer_to(sample_type)
    start = frame[_PendingFrame.START]
    end_bit = job[FlacJob.END] * 8
    depth = job[FlacJob.DEPTH]
    bits = BitReader(f, start * 8, end_bit)
    first_sample, size, layout = _read_frame_header(f, bits, job, expected_sample)

    is_in_range = (first_sample < job[FlacJob.STOP]) & (first_sample + size > job[FlacJob.FIRST])
    wanted = is_in_range.choose(job[FlacJob.WANTED_CHANNELS], 0)
    # LEFT_SIDE stores the left channel (bit 1) as it is, and SIDE_RIGHT the right one (bit 2).
    wants_only_stored = (layout < MID_SIDE) & wanted.equals(layout - (LEFT_SIDE - 1))
    needs_both = (layout >= LEFT_SIDE) & (wanted > 0) & wants_only_stored.equals(0)
    needed = needs_both.choose(wanted.like(_BOTH_CHANNELS), wanted)
    side_channel = f.table(I64, _SIDE_CHANNEL)[layout]

    row = f.variable(frame[_PendingFrame.FIRST_ROW])
    with f.loop(0, job[FlacJob.CHANNELS]) as channel:
        channel_depth = channel.equals(side_channel).choose(depth + 1, depth)
        is_needed = (needed >> channel) & 1
        row_address = (rows + row.value * SCRATCH_ROW_LENGTH).address()
        column_address = tap_table + 4 * row.value
        bits.position.value = f.call(
            read_subframe,
            bits.position.value,
            end_bit,
            row_address,
            column_address,
            size,
            channel_depth,
            is_needed,
        )
        bits.fail_if(bits.position.value.equals(0))
        row.value += is_needed

    frame_end = ((bits.position.value + 7) >> 3) + 2  # Padding to a byte and the CRC-16 follow.
    bits.fail_if(frame_end > job[FlacJob.END])
    behind_rows = (rows + SCRATCH_ROWS * SCRATCH_ROW_LENGTH).address()
    bits.fail_if(f.call(frame_checksum, start, frame_end - start, behind_rows).differs(0))

    frame[_PendingFrame.END] = frame_end
    frame[_PendingFrame.FIRST_SAMPLE] = first_sample
    frame[_PendingFrame.SIZE] = size
    frame[_PendingFrame.STEREO_LAYOUT] = needs_both.choose(layout, 0)
    frame[_PendingFrame.NEEDED_CHANNELS] = needed
    frame[_PendingFrame.NEXT_ROW] = row.value
    f.finish(f.constant(I64, FlacStatus.OK))
    return f


def _read_frame_header(
    f: KernelFunction, bits: BitReader, job: Pointer, expected_sample: Value
) -> tuple[Value, Value, Value]:
    """Return the frame's first sample, its size in samples, and the code of its layout.

    `header.read_frame_header` describes the fields. If the frame disagrees with the job, the
    function that is being written returns the `FlacStatus` that says how.
    """
    start = bits.position.value >> 3
    bits.fail_if(bits.unsigned(15).differs(_FRAME_SYNC_BITS))
    counts_samples = bits.unsigned(1)
    size_code = bits.unsigned(4)
    rate_code = bits.unsigned(4)
    layout = bits.unsigned(4)
    depth_code = bits.unsigned(3)
    reserved_bit = bits.unsigned(1)
    bits.fail_if((reserved_bit > 0) | (layout > MID_SIDE) | size_code.equals(0))

    number = _read_frame_number(f, bits)
    samples_per_number = (counts_samples > 0).choose(start.like(1), job[FlacJob.SAMPLES_PER_NUMBER])
    first_sample = number * samples_per_number
    size = f.variable(f.table(I64, BLOCK_SIZES)[size_code])
    with f.when((size_code >> 1).equals(3)):  # 6 or 7
        size.value = bits.unsigned((size_code - 5) * 8) + 1
    rate = f.variable(f.table(I64, RATES + RATE_UNITS)[rate_code])
    with f.when(rate_code >= len(RATES)):
        rate.value *= bits.unsigned(rate_code.equals(len(RATES)).choose(start.like(8), 16))
    bits.unsigned(8)  # the CRC-8
    bits.fail_if(_header_checksum(f, start, bits.position.value >> 3).differs(0))

    channels = (layout < LEFT_SIDE).choose(layout + 1, 2)
    # The status to fail with, what the frame has, whether that counts, and what it should have.
    checks = (
        (FlacStatus.WRONG_RATE, rate.value, rate_code > 0, job[FlacJob.RATE]),
        (FlacStatus.WRONG_CHANNELS, channels, channels > 0, job[FlacJob.CHANNELS]),
        (
            FlacStatus.WRONG_DEPTH,
            f.table(I64, DEPTHS)[depth_code],
            depth_code > 0,
            job[FlacJob.DEPTH],
        ),
        (FlacStatus.MISPLACED, first_sample, job[FlacJob.SEARCH].equals(0), expected_sample),
    )
    for status, found, is_checked, expected in checks:
        with f.when(is_checked & found.differs(expected), rarely=True):
            job[FlacJob.FOUND] = found
            f.finish(found.like(status))
    return first_sample, size.value, layout


def _read_frame_number(f: KernelFunction, bits: BitReader) -> Value:
    """Read a number of at most 36 bits, which is coded as UTF-8 codes a character."""
    leading_ones = (bits.window() ^ -1).leading_zeros().at_most(7)
    bits.position.value += leading_ones + 1
    number = f.variable(bits.unsigned(7 - leading_ones))
    with f.loop(1, leading_ones):
        number.value = (number.value << 6) | (bits.unsigned(8) & 0x3F)
    return number.value


# The two checksums. Each is 0 over bytes that end with their own checksum.

_CACHE_LINE = vector_type(I64, 8)


def _header_checksum(f: KernelFunction, start: Value, end: Value) -> Value:
    """Return the CRC-8 of the bytes between two addresses."""
    return _remainder(f, start, end, degree=8, polynomial=0x107)


def _write_frame_checksum(program: KernelProgram) -> KernelFunction:
    """Write checksum(frame, size, copy), which returns 0 if the frame passes its CRC-16.

    It works on a copy, which takes 64 bytes more than the frame. As a polynomial, a valid frame is
    a multiple of (x + 1)(x^15 + x + 1), and the two factors are checked apart. The first asks for
    an even number of ones. The second means that x^15n = x^n + 1 if n is a power of two. So a piece
    of n bits can be replaced by adding it 14 and 15 pieces further on, until few bits are left.
    """
    f = program.function("checksum", 3)
    frame, size, start = f.arguments
    f.call_c("memcpy", I8.as_pointer(), start.pointer_to(I8), frame.pointer_to(I8), size)
    (start + size).pointer_to(_CACHE_LINE)[0] = 0  # Zeros at the end change neither check.
    stop = start + ((size + 63) & -64)

    all_lines = f.variable(f.constant(_CACHE_LINE, 0))
    with f.loop(start, stop, 64) as address:
        all_lines.value ^= address.pointer_to(_CACHE_LINE)[0]
    parity = functools.reduce(operator.xor, map(all_lines.value.lane, range(8)))
    for half in (32, 16, 8, 4, 2, 1):
        parity ^= parity.shift_in_zeros(half)

    for piece_type, piece_bytes in ((_CACHE_LINE, 64), (I64, 8), (I8, 1)):
        last_15_pieces = (stop - 15 * piece_bytes).at_least(start)
        with f.loop(start, last_15_pieces, piece_bytes) as address:
            pieces = address.pointer_to(piece_type)
            piece = pieces[0]
            pieces[14] ^= piece
            pieces[15] ^= piece
        start = last_15_pieces
    f.finish(_remainder(f, start, stop, degree=15, polynomial=0x8003) | (parity & 1))
    return f


def _remainder(
    f: KernelFunction, start: Value, end: Value, *, degree: int, polynomial: int
) -> Value:
    """Divide the bytes between two addresses by a polynomial, one bit at a time."""
    remainder = f.variable(f.constant(I64, 0))
    with f.loop(start * 8, end * 8) as bit:
        so_far = remainder.value
        byte = (bit >> 3).pointer_to(I8)[0].to(I64)
        longer = (so_far << 1) | ((byte >> (7 - (bit & 7))) & 1)
        remainder.value = longer ^ ((longer >> degree) > 0).choose(longer.like(polynomial), 0)
    return remainder.value


# From the rows to the job's target


def _deliver_frame(
    f: KernelFunction, job: Pointer, frame: Pointer, rows: Pointer, output_type: LlvmType
) -> None:
    """Copy the wanted samples of a predicted frame to the target, and move the job past it."""
    first_sample = frame[_PendingFrame.FIRST_SAMPLE]
    size = frame[_PendingFrame.SIZE]
    needed = frame[_PendingFrame.NEEDED_CHANNELS]
    # The part of the frame that is wanted.
    start = (job[FlacJob.FIRST] - first_sample).at_least(0)
    stop = (job[FlacJob.STOP] - first_sample).at_most(size)
    row_index = f.variable(frame[_PendingFrame.FIRST_ROW] * SCRATCH_ROW_LENGTH + start)
    target_index = f.variable(first_sample - job[FlacJob.FIRST] + start)

    with f.when(frame[_PendingFrame.STEREO_LAYOUT] > 0):
        two_rows = rows + frame[_PendingFrame.FIRST_ROW] * SCRATCH_ROW_LENGTH
        _restore_left_and_right(f, two_rows, size, frame[_PendingFrame.STEREO_LAYOUT])
    with f.loop(0, job[FlacJob.CHANNELS]) as channel, f.when(_has_bit(needed, channel)):
        with f.when(_has_bit(job[FlacJob.WANTED_CHANNELS], channel)):
            target = job[FlacJob.TARGET].pointer_to(output_type) + target_index.value
            _copy_at_full_scale(f, rows + row_index.value, target, stop - start, job[FlacJob.DEPTH])
            target_index.value += job[FlacJob.STOP] - job[FlacJob.FIRST]
        row_index.value += SCRATCH_ROW_LENGTH

    job[FlacJob.LAST_FRAME] = frame[_PendingFrame.START]
    job[FlacJob.LAST_FRAME_FIRST] = first_sample
    job[FlacJob.POSITION] = frame[_PendingFrame.END]
    job[FlacJob.NEXT] = first_sample + size


def _has_bit(mask: Value, bit: Value) -> Value:
    return ((mask >> bit) & 1) > 0


def _restore_left_and_right(f: KernelFunction, rows: Pointer, size: Value, layout: Value) -> None:
    """Turn two rows, of which one is the side channel, into left and right in place.

    The side is left minus right, and the mid is their mean, rounded down.
    """
    lanes_type = vector_type(rows.element, f.lanes)
    with f.loop(0, size, f.lanes) as i:
        first_row = (rows + i).view(lanes_type)
        second_row = (rows + (i + SCRATCH_ROW_LENGTH)).view(lanes_type)
        first = first_row[0]
        second = second_row[0]
        is_side_right = layout.equals(SIDE_RIGHT)
        # In the other two layouts, the second row is the side.
        right = first - layout.equals(MID_SIDE).choose(second >> 1, second)
        first_row[0] = is_side_right.choose(first, right) + second
        second_row[0] = is_side_right.choose(second, right)


def _copy_at_full_scale(
    f: KernelFunction, source: Pointer, target: Pointer, count: Value, depth: Value
) -> None:
    """Copy samples of `depth` bits as int16 or float32. A sample with more bits means damage."""
    in_whole_vectors = count & -f.lanes
    for lanes, start, stop in ((f.lanes, 0, in_whole_vectors), (1, in_whole_vectors, count)):
        lanes_type = vector_type(source.element, lanes)
        shift = (32 - depth).to(I32).spread(lanes)
        lost_bits = f.variable(f.constant(lanes_type, 0))
        with f.loop(start, stop, lanes) as i:
            samples = (source + i).view(lanes_type)[0]
            as_int32 = samples.to(I32) << shift
            lost_bits.value |= (as_int32 >> shift).to(source.element) ^ samples
            if target.element == F32:
                scaled = as_int32.to(F32) * 2.0**-31
            else:
                scaled = (as_int32 >> 16).to(I16)
            (target + i).view(vector_type(target.element, lanes))[0] = scaled
        any_lost = functools.reduce(operator.or_, map(lost_bits.value.lane, range(lanes)))
        with f.when(any_lost.differs(0), rarely=True):
            f.finish(f.constant(I64, FlacStatus.DAMAGED))
