"""What the kernel is asked to do, and what it answers."""

from array import array
from enum import IntEnum

import numpy as np

from featkit._jit import loader
from featkit._jit.arena import address_of

LARGEST_BLOCK = 2**16  # samples of one channel in a frame
ROWS = 8  # subframes that are predicted together. It is also the most channels of a frame.
# Rows that lay a power of two apart would share a set of the cache.
ROW_LENGTH = LARGEST_BLOCK + 16
SPARE_BYTES = 16  # must be readable after a job's END


class FlacJob(IntEnum):
    """The int64 columns of a row. It decodes frames in a row until it has reached STOP."""

    POSITION = 0  # address of the first frame; becomes that after the last sound one
    END = 1
    NEXT = 2  # the sample that the frame at POSITION must start with; it moves on too
    # 1 or -1 to look instead for the first or last sound frame before END, wherever it belongs.
    SEARCH = 3
    RATE = 4
    CHANNELS = 5
    DEPTH = 6
    UNIT = 7  # samples for each step in the frames' numbers, unless they say that it is 1
    FIRST = 8  # the samples that are wanted
    STOP = 9
    WANTED = 10  # a bit for each channel
    TARGET = 11  # address of a row for each of those: int16 up to a DEPTH of 16, else float32
    FAULT = 12
    FOUND = 13  # what the frame has, if the FAULT is a disagreement
    FRAME = 14  # address of the last sound frame
    FRAME_FIRST = 15  # its first sample


class FlacStatus(IntEnum):
    DAMAGED = 0  # or cut off by END
    NONE = 1
    MISPLACED = 2
    RATE = 3
    CHANNELS = 4
    DEPTH = 5


COLUMNS = len(FlacJob)


def run(jobs: "array[int]", depth: int, size: int) -> None:
    """No job has more bytes than this. All depths are up to 16, or the same."""
    rows = (8 if depth == 32 else 4) * ROWS * ROW_LENGTH
    scratch = np.empty(rows + size + 64, np.uint8)  # A frame is copied behind them.
    kernel = loader.load("featkit._audio.flac.kernel", 16 if depth <= 16 else max(depth, 31), 3)
    kernel(jobs.buffer_info()[0], len(jobs) // COLUMNS, address_of(scratch))
