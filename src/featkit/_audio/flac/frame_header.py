"""The source of the reading of a frame's header."""

from featkit._audio.flac import checksums
from featkit._audio.flac.header import BLOCK_SIZES, DEPTHS, LEFT_SIDE, MID_SIDE, RATE_UNITS, RATES
from featkit._audio.flac.jobs import FlacJob, FlacStatus
from featkit._audio.flac.subframes import Bits
from featkit._jit.program import KernelFunction
from featkit._jit.values import I64, Pointer, Value


def read_header(
    f: KernelFunction, bits: Bits, job: Pointer, due: Value
) -> tuple[Value, Value, Value]:
    """The frame's first sample, which should be `due`, its size, and the code of its channels."""
    start = bits.position.value >> 3
    bits.fail_if(bits.unsigned(15).differs(0x7FFC))
    counts_samples, size_code, rate_code = bits.unsigned(1), bits.unsigned(4), bits.unsigned(4)
    layout, depth_code = bits.unsigned(4), bits.unsigned(3)
    bits.fail_if((bits.unsigned(1) > 0) | (layout > MID_SIDE) | size_code.equals(0))
    first = _number(f, bits) * (counts_samples > 0).choose(start.like(1), job[FlacJob.UNIT])
    size = f.variable(f.table(I64, BLOCK_SIZES)[size_code])
    with f.when((size_code >> 1).equals(3)):
        size.value = bits.unsigned((size_code - 5) * 8) + 1
    rate = f.variable(f.table(I64, RATES + RATE_UNITS)[rate_code])
    with f.when(rate_code >= len(RATES)):
        rate.value *= bits.unsigned(rate_code.equals(len(RATES)).choose(start.like(8), 16))
    bits.unsigned(8)
    bits.fail_if(checksums.of_header(f, start, bits.position.value >> 3).differs(0))

    channels = (layout < LEFT_SIDE).choose(layout + 1, 2)
    for fault, found, is_stated, expected in (
        (FlacStatus.RATE, rate.value, rate_code > 0, job[FlacJob.RATE]),
        (FlacStatus.CHANNELS, channels, channels > 0, job[FlacJob.CHANNELS]),
        (FlacStatus.DEPTH, f.table(I64, DEPTHS)[depth_code], depth_code > 0, job[FlacJob.DEPTH]),
        (FlacStatus.MISPLACED, first, job[FlacJob.SEARCH].equals(0), due),
    ):
        with f.when(is_stated & found.differs(expected), rarely=True):
            job[FlacJob.FOUND] = found
            f.finish(found.like(fault))
    return first, size.value, layout


def _number(f: KernelFunction, bits: Bits) -> Value:
    """It is coded as UTF-8 is, and has at most 36 bits."""
    ones = (bits.window() ^ -1).leading_zeros().at_most(7)
    bits.position.value += ones + 1
    number = f.variable(bits.unsigned(7 - ones))
    with f.loop(1, ones):
        number.value = (number.value << 6) | (bits.unsigned(8) & 0x3F)
    return number.value
