"""What the readers of audio share: where bytes are kept, and what a reader offers."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from featkit._errors import DataError
from featkit._native.arena import Arena
from featkit._streams.stores import pread_into

Samples = NDArray[np.int16] | NDArray[np.float32]

FETCH_AGAIN = "Copy or download the file again."


class BadAudio(DataError):
    """The fault is in this recording, not in the machine, so --skip-bad may pass over it."""


class NeedsFfmpeg(BadAudio):
    """The file may well be sound, but libsndfile cannot read all of it."""


class Audio(Protocol):
    rate: int
    channels: int
    length: int  # in samples of one channel
    encoding: str
    holds_file: bool  # False if it reads from the spool

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        """Contiguous samples: int16 if they are stored so, else float32 with full scale at ±1."""


class FileData:
    """A stretch of an open file."""

    def __init__(self, descriptor: int, start: int, size: int) -> None:
        self.descriptor, self.start, self.size = descriptor, start, size

    def read_into(self, offset: int, target: memoryview) -> int:
        return pread_into(
            self.descriptor, self.start + offset, target[: max(0, self.size - offset)]
        )
