"""What the readers of audio share: where bytes are kept, and what a reader offers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from featkit._errors import DataError
from featkit._io.stores import FileOpener, FileStore
from featkit._jit.arena import Arena

Samples = NDArray[np.int16] | NDArray[np.float32]

FETCH_AGAIN = "Copy or download the file again."
ALL_SAMPLES = 2**62  # samples
ROUNDING_MARGIN_SAMPLES = 3  # so many more take in the end of a segment, however that is rounded
MIX_CHANNELS = -2  # in place of a channel's number: the mean of all
ALL_CHANNELS = -3  # all of them, a column each


class BadAudio(DataError):
    """The fault is in this recording, not in the machine, so --skip-bad may pass over it."""


class DecoderDeclined(Exception):
    """In place of its first block, a library says that it cannot read all of a recording."""


def nearest_sample(seconds: float, rate: int) -> int:
    """As extract-segments rounds. A time beyond any audio gives `ALL_SAMPLES`."""
    return int(min(seconds * rate + 0.5, ALL_SAMPLES))


def too_short(present: int, promised: int, rate: int) -> BadAudio:
    cause = f"truncated or damaged: {present / rate:.2f} s of {promised / rate:.2f} s can be read"
    return BadAudio(cause, FETCH_AGAIN)


class Audio:
    """An open recording. Any number may wait, since only a few hold a descriptor."""

    __slots__ = ()
    rate: int
    channels: int
    encoding: str
    decodes_on_each_read = False  # whether a range that has been read costs as much the next time
    remark = ""  # what is odd about the part that has been reached, for a warning

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        """Its length in samples of one channel, or `stop` if it has as many. From any thread.

        It may have to decode that far, and so may find a fault. Only what is reached can be read.
        """
        raise NotImplementedError

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        """From any thread. int16 if they are stored so, else float32 with full scale at ±1.

        Only several channels have a `MIX_CHANNELS`, which is always float32, or `ALL_CHANNELS`.
        """
        raise NotImplementedError


def mix_into(target: Samples, frames: NDArray[Any]) -> None:
    """`frames` have a column for each channel."""
    target[:] = frames[:, 0]
    for column in frames.T[1:]:
        target += column
    target /= frames.shape[1] * (32768 if frames.itemsize == 2 else 1)


class FileSlice(FileStore):
    """A stretch of a file."""

    def __init__(self, files: FileOpener, path: str, start: int = 0) -> None:
        super().__init__(files, path)
        self._end, self.start, self.size = self.size, start, self.size - start

    @property
    def is_tail(self) -> bool:
        return self.start + self.size == self._end

    def read_into(self, offset: int, target: memoryview) -> int:
        return super().read_into(self.start + offset, target[: max(0, self.size - offset)])
