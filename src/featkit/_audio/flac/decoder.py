"""How Python calls the generated FLAC decoder, and the fast path for many small files.

The decoder takes a table of jobs. A job is a row of int64 values, which tell it what to decode, and
in which it leaves its answer. All jobs are done in one call, without the GIL.
"""

from array import array
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from featkit._audio.flac.header import parse_mono_header
from featkit._jit import loader
from featkit._jit.arena import Arena, address_of
from featkit._rows import LONG_BYTES

MAX_BLOCK_SIZE = 2**16  # the most samples of one channel in a frame
# The decoder works in rows of scratch memory, with one subframe in each. This many are predicted
# together. It is also the most channels that a frame can have.
SCRATCH_ROWS = 8
# In samples. Rows that lay a power of two apart would share a set of the cache.
SCRATCH_ROW_LENGTH = MAX_BLOCK_SIZE + 16
# The decoder reads whole words, so this many bytes must be readable after a job's END.
SPARE_BYTES = 16

_MAX_SMALL_FILE_SAMPLES = LONG_BYTES // 2
# A file that is compressed more than this is mostly silence, and could swamp its batch.
_MAX_SAMPLES_PER_BYTE = 8


class FlacJob(IntEnum):
    """The columns of a job, which decodes one frame after another until it has reached STOP."""

    POSITION = 0  # the address of the first frame. It moves past each valid frame.
    END = 1  # the address at which the bytes end
    NEXT = 2  # the sample that the frame at POSITION must start with. It moves on too.
    # With 1 or -1, the job looks instead for the first or the last valid frame before END, whatever
    # sample that starts with.
    SEARCH = 3
    # What every frame must have.
    RATE = 4
    CHANNELS = 5
    DEPTH = 6
    # The samples for each step in the frames' numbers, unless a frame says that it counts samples.
    SAMPLES_PER_NUMBER = 7
    # What is wanted: the samples from FIRST up to STOP, of each channel whose bit is set.
    FIRST = 8
    STOP = 9
    WANTED_CHANNELS = 10
    # The address of a row for each wanted channel: int16 up to a DEPTH of 16, and else float32.
    TARGET = 11
    # The answer.
    STATUS = 12  # a `FlacStatus`
    FOUND = 13  # what the frame has, if the status is a disagreement
    LAST_FRAME = 14  # the address of the last valid frame, or 0 if there was none
    LAST_FRAME_FIRST = 15  # the first sample of that frame


class FlacStatus(IntEnum):
    """How a job ended. A generated function that gives up returns 0, and so DAMAGED."""

    DAMAGED = 0  # or cut off by END
    OK = 1
    MISPLACED = 2  # The frame does not start with the sample NEXT.
    WRONG_RATE = 3
    WRONG_CHANNELS = 4
    WRONG_DEPTH = 5


JOB_COLUMNS = len(FlacJob)


def run_jobs(jobs: "array[int]", depth: int, max_job_bytes: int) -> None:
    """Do the jobs in a table. Their depths must all be `depth`, or all be at most 16.

    The decoder has three forms: for samples of up to 16 bits, of up to 31, and of 32.
    """
    row_bytes = (8 if depth == 32 else 4) * SCRATCH_ROW_LENGTH
    frame_copy_bytes = max_job_bytes + 64  # The checksum works on a copy, behind the rows.
    scratch = np.empty(SCRATCH_ROWS * row_bytes + frame_copy_bytes, np.uint8)
    form = 16 if depth <= 16 else max(depth, 31)
    kernel = loader.load("featkit._audio.flac.kernel", form, 3)
    table_address, _ = jobs.buffer_info()
    kernel(table_address, len(jobs) // JOB_COLUMNS, address_of(scratch))


def decode_small_files(
    memory: NDArray[np.uint8], spans: Sequence[tuple[int, int]], arena: Arena
) -> list[tuple[NDArray[np.int16], int] | None]:
    """Decode the whole files that lie at these spans of `memory`, in one call.

    This takes the files of most speech corpora, which are short, mono and of 16 bits, and gives the
    samples and the rate of each. It gives None for any other file, and for one with anything odd,
    which `FlacAudio` will explain. `SPARE_BYTES` must be readable after each span.
    """
    view = memory.data
    headers = [
        parse_mono_header(
            view, start, stop, min(_MAX_SMALL_FILE_SAMPLES, _MAX_SAMPLES_PER_BYTE * (stop - start))
        )
        for start, stop in spans
    ]
    total_length = sum([length for _, length, _, _ in headers])
    if not total_length:
        return [None] * len(spans)
    samples = arena.take(2 * total_length).view(np.int16)

    # A file that is not taken has a length of 0, so its job has nothing to do.
    jobs = array("q")
    base = address_of(memory)
    target = address_of(samples)
    for (frames_offset, length, rate, block_size), (_, stop) in zip(headers, spans, strict=True):
        jobs.fromlist([
            base + frames_offset, base + stop, 0, 0,  # POSITION, END, NEXT, SEARCH
            rate, 1, 16, block_size,                  # RATE, CHANNELS, DEPTH, SAMPLES_PER_NUMBER
            0, length, 1, target,                     # FIRST, STOP, WANTED_CHANNELS, TARGET
            0, 0, 0, 0,                               # the answer
        ])  # fmt: skip
        target += 2 * length
    run_jobs(jobs, 16, max([stop - start for start, stop in spans]))

    answers = np.frombuffer(jobs, np.int64).reshape(len(spans), -1).T
    used_all_bytes = answers[FlacJob.POSITION] == answers[FlacJob.END]
    gave_all_samples = answers[FlacJob.NEXT] == answers[FlacJob.STOP]
    are_valid = (used_all_bytes & gave_all_samples).tolist()
    results = []
    first = 0
    for (_, length, rate, _), is_valid in zip(headers, are_valid, strict=True):
        results.append((samples[first : first + length], rate) if is_valid and length else None)
        first += length
    return results
