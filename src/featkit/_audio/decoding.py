"""Bytes as a library should see them: tidied, and in a file of their own."""

import bisect
import contextlib
import copy
import functools
import io
import itertools
import os
import resource
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from featkit._audio.base import ALL_SAMPLES, FileSlice, Samples
from featkit._audio.pcm import PcmAudio, PcmLayout
from featkit._errors import DataError, JobError
from featkit._io.sinks import write_all
from featkit._io.snapshots import WatchedFile
from featkit._io.specifiers import to_bytes
from featkit._io.spool import SPOOL_BLOCK_BYTES, Spool, SpooledBytes, reporting_tmpdir_errors
from featkit._io.stores import MAX_OPEN_FILES, ByteStore, read_chunks, unreadable_error
from featkit._jit.arena import Arena

_LARGEST_IN_MEMORY = 2**22


class SplicedStore:
    """Ranges of a store, and bytes, one after the other."""

    def __init__(self, data: ByteStore, pieces: Sequence[range | bytes]) -> None:
        self._data, self._pieces = data, pieces
        self._edges = [0, *itertools.accumulate(map(len, pieces))]
        self.size = self._edges[-1]

    def read_into(self, offset: int, target: memoryview) -> int:
        index, done = bisect.bisect_right(self._edges, offset) - 1, 0
        while done < len(target) and index < len(self._pieces):
            piece = self._pieces[index][offset + done - self._edges[index] :][: len(target) - done]
            share = target[done : done + len(piece)]
            if isinstance(piece, bytes):
                share[:] = piece
            elif (count := self._data.read_into(piece.start, share)) < len(piece):
                return done + count
            index, done = index + 1, done + len(piece)
        return done


def spliced(data: ByteStore, pieces: Sequence[range | bytes]) -> ByteStore:
    if list(pieces) == [range(data.size)]:
        return data
    if isinstance(data, FileSlice) and len(pieces) == 1 and isinstance(piece := pieces[0], range):
        data = copy.copy(data)
        data.start, data.size = data.start + piece.start, len(piece)
        return data
    return SplicedStore(data, pieces)


class DecoderFile(io.FileIO):
    """A descriptor for one decoder.

    A library that called back into Python for its bytes would take the GIL for each frame, and
    would take an exception there, such as Ctrl-C's, for the end of the file.
    """

    original: FileSlice | None = None  # unless it is a copy

    @functools.cached_property
    def _opened(self) -> WatchedFile:
        return WatchedFile(self.fileno(), self.original.path if self.original else "")

    def check_same(self) -> None:
        if self.original:
            self.original.check(self._opened)


@contextlib.contextmanager
def decoder_file(data: ByteStore, *, any_position: bool = False) -> Iterator[DecoderFile]:
    """The data go from its position to its end. That is 0, unless the reader takes any."""
    if isinstance(data, FileSlice) and data.is_tail and (any_position or not data.start):
        with DecoderFile(os.open(to_bytes(data.path), os.O_RDONLY | os.O_NONBLOCK)) as file:
            file.original = data
            file.check_same()
            file.seek(data.start)
            yield file
        return
    with DecoderFile(_nameless(data.size), "r+") as file:
        for chunk in read_chunks(data, 0, data.size):
            with reporting_tmpdir_errors():
                write_all(file.fileno(), [chunk])
        file.seek(0)
        yield file


def _nameless(size: int) -> int:
    if size <= _LARGEST_IN_MEMORY:
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has it.
            return os.memfd_create("audio")
    with reporting_tmpdir_errors(), tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


# MERGED: Recordings that can only be decoded in order: once, as far as is needed, into the spool.
# MERGED: Seeking is no way out, since MP3, AAC and Opus give other samples after a seek.


class DecodedBlock(NamedTuple):
    """A decoder yields at least one, and all with the same rate, channels and type."""

    samples: Samples  # contiguous, with a column for each channel
    rate: int
    encoding: str
    remark: str = ""  # on what comes from here on


class DecodedAudio(PcmAudio):
    """Its faults and remarks have a place, and concern only those who reach beyond it. So what a
    segment gets does not depend on how far another thread has come."""

    def __init__(self, blocks: Iterator[DecodedBlock], spool: Spool, remark: str) -> None:
        first, self._samples = next(blocks), SpooledBytes(spool)
        layout = PcmLayout(
            first.rate, first.samples.shape[1], first.samples.dtype.str, 0, 0, remark
        )
        super().__init__(self._samples, layout, first.encoding)
        self.blocks: Iterator[DecodedBlock] | None = blocks  # until the decoder is done
        self._fault: DataError | None = None
        self._lock, self._remark_ahead = threading.Lock(), (ALL_SAMPLES, "")
        self._keep(first)
        self._start = (
            first.samples[:, 0] if self.channels == 1 and self._samples.in_memory else None
        )

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        if self._start is not None and stop <= len(self._start):
            return self._start[first:stop]
        return super().read(first, stop, channel, arena)

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        self.decode(stop)
        if stop > self.length and self._fault:
            raise type(self._fault)(*self._fault.args)
        place, remark = self._remark_ahead
        if stop > place and not self.remark:
            self.remark = remark
        return min(stop, self.length)

    def decode(self, stop: int) -> None:
        while self.length < stop and self.blocks:
            with self._lock:  # for one block at a time, so that none waits for more than it needs
                if self.length < stop and self.blocks:
                    self._advance(self.blocks)

    def _advance(self, blocks: Iterator[DecodedBlock]) -> None:
        try:
            if block := next(blocks, None):
                self._keep(block)
                return
        except DataError as error:
            self._fault = type(error)(*error.args)
        except OSError as error:
            self._fault = unreadable_error("audio", error)
        except BaseException:  # The next to come must not take this for the recording's end.
            self._fault, self.blocks = JobError("its decoding was interrupted"), None
            raise
        self.blocks = None

    def _keep(self, block: DecodedBlock) -> None:
        if block.remark and not self._remark_ahead[1]:
            self._remark_ahead = self.length, block.remark
        contents = block.samples.reshape(-1).view("u1").data
        for start in range(0, len(contents), SPOOL_BLOCK_BYTES):
            self._samples.append(contents[start : start + SPOOL_BLOCK_BYTES])
        self.length += len(block.samples)


class OpenDecoders:
    """Keeps the number of open decoders, and so of descriptors, small. To make room, the oldest
    runs to its end: to close it would mean decoding its start again."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._lock = spool, threading.Lock()
        self._most = min(MAX_OPEN_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16)
        self._open: list[weakref.ref[DecodedAudio]] = []

    def start(self, blocks: Iterator[DecodedBlock], remark: str = "") -> DecodedAudio:
        audio = DecodedAudio(blocks, self._spool, remark)
        with self._lock:
            self._open = [each for each in self._open if (other := each()) and other.blocks]
            self._open.append(weakref.ref(audio))
            oldest = self._open.pop(0)() if len(self._open) > self._most else None
        if oldest:
            oldest.decode(ALL_SAMPLES)
        return audio
