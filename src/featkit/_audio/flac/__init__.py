"""A decoder for the FLAC files of speech corpora: whole, mono and 16-bit.

It is several times as fast as libsndfile, and takes a batch in one call without the GIL. Any other
file, and any fault, is left to libsndfile, which then also explains it.
"""

import struct
from array import array
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from featkit._native import loader
from featkit._native.arena import Arena, address

# The mark, the first block's kind and size, its smallest and largest frame in samples, and then
# 20 bits of rate, 3 of channels less one, 5 of depth less one, and 36 of length.
_HEAD = struct.Struct(">4sIHH6xQ")
_MONO_16_BITS = 15
_WORD = struct.Struct(">I")  # of each block: whether it is the last, its kind, and its size
_MOST_SAMPLES = 2**24  # A header may claim anything. Longer files lose little by libsndfile.
_MOST_SAMPLES_A_BYTE = 8  # Beyond this a file is mostly silence, and could swamp its batch.


class Job(IntEnum):
    """The int64 columns of the table with a row for each file."""

    START = 0  # address of the first frame
    END = 1  # address after the last one; the next 8 bytes must be there to read and write
    SAMPLES = 2  # address of the result
    LENGTH = 3
    RATE = 4


_JOB_COLUMNS = len(Job)


def decode(
    files: Sequence[NDArray[np.uint8]], arena: Arena
) -> list[tuple[NDArray[np.int16], int] | None]:
    """Each file's samples and rate, or None. The files are spoilt, and need 8 spare bytes each."""
    layouts = [_layout(contents.data) for contents in files]
    if not (total := sum(length for _, length, _ in layouts)):
        return [None] * len(files)
    memory, jobs, used = arena.take(2 * total).view(np.int16), array("q"), 0
    target = address(memory)
    for contents, (start, length, rate) in zip(files, layouts, strict=True):
        if length:
            origin = address(contents)
            jobs.extend((origin + start, origin + len(contents), target + 2 * used, length, rate))
            used += length
    kernel = loader.load("featkit._audio.flac.kernel", None, 2)
    kernel(jobs.buffer_info()[0], len(jobs) // _JOB_COLUMNS)
    decoded, results, used = iter(jobs[Job.LENGTH :: _JOB_COLUMNS]), [], 0
    for _, length, rate in layouts:
        results.append((memory[used : used + length], rate) if length and next(decoded) else None)
        used += length
    return results


def _layout(contents: memoryview) -> tuple[int, int, int]:
    """Where the frames start, the samples in them, and their rate. Zeros for a file not ours."""
    if len(contents) > _HEAD.size:
        mark, block, _, _, facts = _HEAD.unpack_from(contents)
        length = facts & (2**36 - 1)
        if (mark, block & 0x7FFFFFFF, facts >> 36 & 0xFF) == (
            b"fLaC",
            34,
            _MONO_16_BITS,
        ) and length <= min(_MOST_SAMPLES, _MOST_SAMPLES_A_BYTE * len(contents)):
            offset = len(mark)
            while offset + 4 <= len(contents):
                is_last = (block := _WORD.unpack_from(contents, offset)[0]) >> 31
                offset += 4 + (block & 0xFFFFFF)
                if is_last and offset < len(contents):
                    return offset, length, facts >> 44
    return 0, 0, 0
