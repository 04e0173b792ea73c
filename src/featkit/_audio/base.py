"""The interface of an open recording, and the errors and constants that all readers share."""

import numpy as np
from numpy.typing import NDArray

from featkit._errors import DataError
from featkit._io.stores import FileOpener, FileStore
from featkit._jit.arena import Arena
from featkit._rows import Array

# int16 if the file stores at most 16 bits, and otherwise float32 with full scale at ±1.
Samples = NDArray[np.int16] | NDArray[np.float32]

# More samples than any recording has. As the end of a range, it means the end of the recording.
ALL_SAMPLES = 2**62
# A range that runs this far beyond `int(end * rate)` holds a segment's end under every rounding.
ROUNDING_MARGIN_SAMPLES = 3

# These two may stand in place of a channel's number.
MIX_CHANNELS = -2  # the mean of all channels
ALL_CHANNELS = -3  # all channels, in a column each

FETCH_AGAIN_HINT = "Copy or download the file again."


class BadAudio(DataError):
    """The fault is in this recording, not in the machine, so --skip-bad may pass over it."""


class Audio:
    """An open recording, from which any thread may read any range of samples.

    Call `reach` before `read`. A compressed recording may know its length only after it has been
    decoded, and `reach` decodes no further than it is asked to:

        stop = audio.reach(10 * audio.rate)       # ten seconds, or all that there is
        samples = audio.read(0, stop, 0, Arena())

    Any number of recordings may be open at once, since only a few of them hold a file descriptor.
    """

    __slots__ = ()
    rate: int
    channels: int
    encoding: str  # for reports, such as "PCM_16" or "OGG OPUS"
    # Whether a range costs as much the second time that it is read as it did the first time.
    decodes_on_each_read = False
    # A warning about the part that has been reached, such as "its last MP3 frame lacks 2 bytes".
    remark = ""

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        """Make the first `stop` samples readable, and return how many of them the recording has.

        With no argument, the result is the recording's length. Samples are counted in one channel.
        This may have to decode that far, and raises `BadAudio` if it meets damage on the way.
        """
        raise NotImplementedError

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        """Return the samples from `first` up to `stop`, which must have been reached.

        If the recording has several channels, `channel` may also be `ALL_CHANNELS`, or
        `MIX_CHANNELS`, which always gives float32. The result may lie in `arena`.
        """
        raise NotImplementedError


class FileSlice(FileStore):
    """The `size` bytes of a file that begin at `start`, such as one entry of an archive.

    A new slice runs to the end of the file. Its owner may then narrow `start` and `size`.
    """

    def __init__(self, files: FileOpener, path: str, start: int = 0) -> None:
        super().__init__(files, path)
        self._file_size = self.size
        self.start = start
        self.size = self._file_size - start

    @property
    def runs_to_end_of_file(self) -> bool:
        return self.start + self.size == self._file_size

    def read_into(self, offset: int, target: memoryview) -> int:
        return super().read_into(self.start + offset, target[: max(0, self.size - offset)])


def nearest_sample(seconds: float, rate: int) -> int:
    """Round a time as Kaldi's extract-segments does. One beyond any audio gives `ALL_SAMPLES`."""
    return int(min(seconds * rate + 0.5, ALL_SAMPLES))


def mix_into(target: Samples, frames: Array) -> None:
    """Write the mean of two or more columns of `frames` into `target`, with full scale at ±1."""
    full_scale = 1
    if frames.itemsize == 2:
        # NumPy converts a whole array far sooner than it converts each column.
        frames, full_scale = frames.astype(np.float32), 32768
    first, second, *others = frames.T
    np.add(first.astype(np.float32, copy=False), second, out=target)
    for column in others:
        target += column
    target /= frames.shape[1] * full_scale


def too_few_samples_error(present: int, promised: int, rate: int) -> BadAudio:
    cause = f"truncated or damaged: {present / rate:.2f} s of {promised / rate:.2f} s can be read"
    return BadAudio(cause, FETCH_AGAIN_HINT)
