"""What the readers of audio share: where bytes are kept, and what a reader offers."""

import os
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from featkit.errors import DataError
from featkit.native.arena import Arena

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
    holds_file: bool  # False if it reads from the spool

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        """Contiguous samples: int16 if they are stored so, else float32 with full scale at ±1."""


class Data(Protocol):
    size: int

    def read_into(self, offset: int, target: memoryview) -> int:
        """Fill `target`, unless the data ends first. Returns the number of bytes."""


def read_bytes(data: Data, offset: int, count: int) -> bytes:
    buffer = memoryview(bytearray(count))
    return bytes(buffer[: data.read_into(offset, buffer)])


class FileData:
    """A stretch of an open file."""

    def __init__(self, descriptor: int, start: int, size: int) -> None:
        self.descriptor, self.start, self.size = descriptor, start, size

    def read_into(self, offset: int, target: memoryview) -> int:
        target, done = target[: max(0, self.size - offset)], 0
        while done < len(target):
            if not (
                count := os.preadv(self.descriptor, [target[done:]], self.start + offset + done)
            ):
                break
            done += count
        return done
