"""What libsndfile and FFmpeg share: the bytes that go into them, and the samples that come out.

A library decodes "links". A link is one of the complete files that `cat` or a broadcast may have
chained together, so most files are a single link. `splice` makes a link from pieces of the file,
with no tags or junk, and `decoder_file` gives the library a descriptor for it.

A library's decoder is a generator of `DecodedBlock`s. `DecodedAudio` draws on it once, in order,
and only as far as is needed, and keeps the samples in the spool. Seeking would be no way out, since
MP3, AAC and Opus give other samples after a seek.
"""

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

# A piece of a link: a range of bytes in the file, or other bytes to put in at that place.
LinkPiece = range | bytes

_MAX_COPY_IN_MEMORY_BYTES = 2**22


def splice(data: ByteStore, pieces: Sequence[LinkPiece]) -> ByteStore:
    """Return a store that holds these pieces one after the other. Nothing is copied."""
    if list(pieces) == [range(data.size)]:
        return data
    if isinstance(data, FileSlice) and len(pieces) == 1 and isinstance(pieces[0], range):
        # It stays a slice, so that `decoder_file` may still open the file itself.
        narrowed = copy.copy(data)
        narrowed.start += pieces[0].start
        narrowed.size = len(pieces[0])
        return narrowed
    return _SplicedStore(data, pieces)


class _SplicedStore:
    def __init__(self, data: ByteStore, pieces: Sequence[LinkPiece]) -> None:
        self._data = data
        self._pieces = pieces
        self._piece_starts = [0, *itertools.accumulate(map(len, pieces))]
        self.size = self._piece_starts[-1]

    def read_into(self, offset: int, target: memoryview) -> int:
        index = bisect.bisect_right(self._piece_starts, offset) - 1
        filled = 0
        while filled < len(target) and index < len(self._pieces):
            skipped = offset + filled - self._piece_starts[index]
            piece = self._pieces[index][skipped : skipped + len(target) - filled]
            destination = target[filled : filled + len(piece)]
            if isinstance(piece, bytes):
                destination[:] = piece
            else:
                count = self._data.read_into(piece.start, destination)
                if count < len(piece):
                    return filled + count
            filled += len(piece)
            index += 1
        return filled


class DecoderFile(io.FileIO):
    """A file descriptor that one decoder has to itself.

    A library that called back into Python for its bytes would take the GIL for each frame, and
    would take an exception there, such as Ctrl-C's, for the end of the file.
    """

    original: FileSlice | None = None  # what the descriptor reads, unless it reads a copy

    def check_unchanged(self) -> None:
        """Raise if the original file has changed since the job first opened it."""
        if self.original:
            self.original.check(self._watched)

    @functools.cached_property
    def _watched(self) -> WatchedFile:
        return WatchedFile(self.fileno(), self.original.path if self.original else "")


@contextlib.contextmanager
def decoder_file(data: ByteStore, *, may_start_midway: bool = False) -> Iterator[DecoderFile]:
    """Open a file that holds `data` from its current position to its end.

    That position is 0, unless the decoder `may_start_midway`. Data that do not lie so in a file
    already are copied to a temporary one.
    """
    if (
        isinstance(data, FileSlice)
        and data.runs_to_end_of_file
        and (may_start_midway or data.start == 0)
    ):
        with DecoderFile(os.open(to_bytes(data.path), os.O_RDONLY | os.O_NONBLOCK)) as file:
            file.original = data
            file.check_unchanged()
            file.seek(data.start)
            yield file
    else:
        with DecoderFile(_open_nameless_file(data.size), "r+") as file:
            for chunk in read_chunks(data, 0, data.size):
                with reporting_tmpdir_errors():
                    write_all(file.fileno(), [chunk])
            file.seek(0)
            yield file


def _open_nameless_file(size: int) -> int:
    """Return the descriptor of an empty temporary file, which is in memory if `size` is small."""
    if size <= _MAX_COPY_IN_MEMORY_BYTES:
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has memfd_create.
            return os.memfd_create("audio")
    with reporting_tmpdir_errors(), tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class DecodedBlock(NamedTuple):
    """A decoder yields at least one block, and all have the same rate, channels and type."""

    samples: Samples  # contiguous, with a column for each channel
    rate: int
    encoding: str
    remark: str = ""  # a warning about the audio from this block on


class DecoderDeclined(Exception):
    """In place of its first block, a library says that it cannot read all of a recording."""


class DecodedAudio(PcmAudio):
    """A recording that is decoded into the spool as far as `reach` asks.

    An error or a remark has a position in the recording, and concerns only the callers who reach
    beyond that position. So what a segment gets does not depend on how far another thread has come.
    """

    def __init__(self, blocks: Iterator[DecodedBlock], spool: Spool, remark: str) -> None:
        first = next(blocks)
        self._spooled = SpooledBytes(spool)
        channels = first.samples.shape[1]
        layout = PcmLayout(first.rate, channels, first.samples.dtype.str, 0, 0, remark)
        super().__init__(self._spooled, layout, first.encoding)

        self._blocks: Iterator[DecodedBlock] | None = blocks  # None once the decoder has ended
        self._lock = threading.Lock()
        self._error: DataError | None = None  # what ended the decoder, at `self.length`
        self._pending_remark = (ALL_SAMPLES, "")  # the decoder's first remark, and its position
        self._append(first)
        # A short mono recording is a single block, which is then read with no copy.
        is_kept = channels == 1 and self._spooled.in_memory
        self._first_block = first.samples[:, 0] if is_kept else None

    @property
    def is_decoding(self) -> bool:
        """Whether the decoder is still open, and so holds a file descriptor."""
        return self._blocks is not None

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        self.decode_up_to(stop)
        if stop > self.length and self._error:
            raise type(self._error)(*self._error.args)
        position, remark = self._pending_remark
        if stop > position and not self.remark:
            self.remark = remark
        return min(stop, self.length)

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        if self._first_block is not None and stop <= len(self._first_block):
            return self._first_block[first:stop]
        return super().read(first, stop, channel, arena)

    def decode_up_to(self, stop: int) -> None:
        """Decode until there are `stop` samples, or no more. An error is kept for `reach`."""
        while self.length < stop and self._blocks:
            # The lock is held for one block, so that no thread waits for more than it needs.
            with self._lock:
                if self.length < stop and self._blocks:
                    self._decode_one_block(self._blocks)

    def _decode_one_block(self, blocks: Iterator[DecodedBlock]) -> None:
        try:
            if block := next(blocks, None):
                self._append(block)
                return
        except DataError as error:
            self._error = type(error)(*error.args)  # a copy, with no traceback
        except OSError as error:
            self._error = unreadable_error("audio", error)
        except BaseException:  # The next caller must not take this for the recording's end.
            self._error = JobError("its decoding was interrupted")
            self._blocks = None
            raise
        self._blocks = None

    def _append(self, block: DecodedBlock) -> None:
        _, earlier_remark = self._pending_remark
        if block.remark and not earlier_remark:
            self._pending_remark = (self.length, block.remark)
        contents = block.samples.reshape(-1).view("u1").data
        for start in range(0, len(contents), SPOOL_BLOCK_BYTES):
            self._spooled.append(contents[start : start + SPOOL_BLOCK_BYTES])
        self.length += len(block.samples)


class OpenDecoders:
    """Keeps the number of a job's open decoders, and so of its file descriptors, small.

    To make room, the oldest decoder runs to its end. To close it would mean decoding its start
    again later.
    """

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._lock = threading.Lock()
        descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_open = min(MAX_OPEN_FILES, descriptor_limit // 16)
        # Oldest first. The references are weak, so a recording that nobody needs closes by itself.
        self._open: list[weakref.ref[DecodedAudio]] = []

    def start(self, blocks: Iterator[DecodedBlock], remark: str = "") -> DecodedAudio:
        """Decode the first block, and return the recording."""
        audio = DecodedAudio(blocks, self._spool, remark)
        oldest = None
        with self._lock:
            self._open = list(filter(_is_still_decoding, self._open))
            self._open.append(weakref.ref(audio))
            if len(self._open) > self._max_open:
                oldest = self._open.pop(0)()
        if oldest:
            oldest.decode_up_to(ALL_SAMPLES)
        return audio


def _is_still_decoding(reference: weakref.ref[DecodedAudio]) -> bool:
    audio = reference()
    return audio is not None and audio.is_decoding
