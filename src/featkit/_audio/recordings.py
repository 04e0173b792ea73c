"""From an `AudioSource` to an open recording.

A job opens its recordings through one `RecordingOpener`, which makes sure that a recording with
many segments is opened and decoded only once. `open_recording` opens a single file outside any job.
"""

import functools
import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from featkit._audio.base import ALL_SAMPLES, Audio, FileSlice
from featkit._audio.small_files import read_small_files
from featkit._audio.sources import AudioSource, narrow_to_entry, source_in_memory
from featkit._audio.views import GatheredChannels
from featkit._errors import DataError, with_location
from featkit._io.processes import ChildProcesses
from featkit._io.specifiers import PathName, from_bytes, split_offset
from featkit._io.spool import Spool
from featkit._io.stores import ByteStore, FileOpener, unreadable_error
from featkit._jit.arena import Arena

if TYPE_CHECKING:
    from featkit._audio.formats import FormatOpener

# A thread that decodes ahead looks whether the job has ended after each such stretch of audio.
_DECODE_AHEAD_STEP_SECONDS = 30


@dataclass(repr=False, eq=False)
class RecordingUses:
    """The recordings that have several segments, in the order in which a job comes to them."""

    counts: Counter[AudioSource] = field(default_factory=Counter)  # of each one's segments
    ends: dict[AudioSource, float] = field(default_factory=dict)  # of its last segment, in seconds

    def add(self, source: AudioSource, count: int, end: float) -> None:
        self.counts[source] += count
        self.ends[source] = max(end, self.ends.get(source, 0))


@dataclass(repr=False, eq=False)
class _SharedRecording:
    """A recording with several segments, which stays open until the last of them has been read."""

    remaining_uses: int
    last_end: float  # in seconds. Nothing beyond it needs decoding.
    slow_index: int | None = None  # its place among the recordings that are slow to open
    outcome: Audio | DataError | None = None  # None before it is opened, and after its last use
    lock: threading.Lock = field(default_factory=threading.Lock)


class RecordingOpener:
    """Opens the recordings of one job, for any number of threads.

    A recording that is in `uses` is opened once, and shared until `used` has counted all its
    segments. All of a job's threads may be waiting for the same slow recording, such as a long MP3
    file, so the next few slow ones are decoded meanwhile, on threads of the opener's own.
    """

    def __init__(
        self, commands: ChildProcesses, spool: Spool, uses: RecordingUses, threads: int
    ) -> None:
        self._commands = commands
        self._spool = spool
        self._files = FileOpener()
        self._is_closed = False
        self._shared = {
            source: _SharedRecording(count, uses.ends[source])
            for source, count in uses.counts.items()
        }

        self._slow_sources = [source for source in self._shared if source.is_slow_to_open()]
        for index, source in enumerate(self._slow_sources):
            self._shared[source].slow_index = index
        self._threads = threads
        self._ahead_pool = ThreadPoolExecutor(threads)
        self._ahead_lock = threading.Lock()
        self._ahead_stop = 0  # The slow sources before this index need not be started again.

    def open(self, source: AudioSource) -> Audio:
        """Open a source that has been located."""
        shared = self._shared.get(source.as_listed())
        if not shared:
            return self._open_anew(source)
        if shared.slow_index is not None:
            self._start_decoding_after(shared.slow_index)
        return self._open_shared(source, shared) or self._open_anew(source)

    def is_shared(self, source: AudioSource) -> bool:
        """Whether the job has several segments of this source."""
        return source.as_listed() in self._shared

    def used(self, uses: Mapping[AudioSource, int]) -> None:
        """Note that so many more segments of each source have been opened.

        After its last segment, a recording lives only as long as its readers refer to it.
        """
        for source, count in uses.items():
            for recording in source.recordings():
                if shared := self._shared.get(recording.as_listed()):
                    with shared.lock:
                        shared.remaining_uses -= count
                        if shared.remaining_uses <= 0:
                            shared.outcome = None

    def close(self) -> None:
        """Stop decoding ahead, and wait for the threads that do it."""
        self._is_closed = True
        self._ahead_pool.shutdown(cancel_futures=True)

    def _open_shared(self, source: AudioSource, shared: _SharedRecording) -> Audio | None:
        """Return the one `Audio` of a shared recording, or None after its last use."""
        with shared.lock:
            if shared.outcome is None and shared.remaining_uses > 0:
                try:
                    shared.outcome = self._open_anew(source)
                except DataError as error:
                    shared.outcome = type(error)(*error.args)  # a copy, with no traceback
            if isinstance(shared.outcome, DataError):
                raise type(shared.outcome)(*shared.outcome.args)
            return shared.outcome

    def _start_decoding_after(self, slow_index: int) -> None:
        """Start on the slow recordings that follow this one, so that each thread has one."""
        with self._ahead_lock:
            first = max(self._ahead_stop, slow_index + 1)
            stop = slow_index + self._threads
            for source in self._slow_sources[first:stop]:
                self._ahead_pool.submit(self._decode_ahead, source, self._shared[source])
            self._ahead_stop = max(self._ahead_stop, stop)

    def _decode_ahead(self, source: AudioSource, shared: _SharedRecording) -> None:
        """Decode as far as the last segment. An error is kept for the segments that meet it."""
        audio = self._open_shared(source, shared)
        if not audio:
            return
        step = _DECODE_AHEAD_STEP_SECONDS * audio.rate
        stop = int(min(ALL_SAMPLES, shared.last_end * audio.rate))
        for goal in range(step, stop + step, step):
            if self._is_closed or audio.reach(min(goal, stop)) < goal:
                return

    def _open_anew(self, source: AudioSource) -> Audio:
        if source.fault:
            raise DataError(*source.fault)
        if source.parts:
            return GatheredChannels.of_all([self._open_anew(part) for part in source.parts])
        try:
            return self._formats.open(self._bytes_of(source), source)
        except OSError as error:
            raise unreadable_error("audio", error) from None

    def _bytes_of(self, source: AudioSource) -> ByteStore:
        if source.spooled:
            return source.spooled
        if source.kind in ("command", "device"):
            return self._formats.spool_output(source)
        if source.kind == "file":
            data = FileSlice(self._files, source.name)
            source.check(source.name, data.stamp)
            return data
        if source.kind == "range":
            path, start = source.byte_range
            data = FileSlice(self._files, path, start)
            source.check(path, data.stamp)
            data.size = source.size
            return data
        path, offset = split_offset(source.name)
        data = FileSlice(self._files, path, offset or 0)
        source.check(path, data.stamp)
        narrow_to_entry(data)
        return data

    @functools.cached_property
    def _formats(self) -> "FormatOpener":
        # A job of small WAV and FLAC files never comes here, and so never waits for this import.
        from featkit._audio.formats import FormatOpener

        return FormatOpener(self._commands, self._spool)


def recording_name(audio: PathName | bytes) -> str:
    """Return what messages call a path, or the contents of a file."""
    return "the audio" if isinstance(audio, bytes) else from_bytes(os.fsencode(audio))


@contextmanager
def open_recording(audio: PathName | bytes, *, whole: bool) -> Iterator[Audio]:
    """Open one audio file, given its path or its contents, outside any job.

    A path is only ever a file: never a command, nor a place in an archive. `whole` says that the
    caller will read every sample, so that a small file may be read at once. Errors get the file's
    name in front, also those that are raised in the caller's block.
    """
    name = recording_name(audio)
    try:
        if isinstance(audio, bytes):
            source = source_in_memory(audio, "")
        else:
            status = os.stat(audio)
            source = AudioSource(name, 0, "file", status.st_size, status.st_mtime_ns)
        if not source.size:
            raise DataError("it is empty, or no plain file")

        in_memory = read_small_files([source], Arena())[0] if whole else None
        if in_memory:
            yield in_memory
            return
        with (
            ChildProcesses() as commands,
            closing(RecordingOpener(commands, Spool(), RecordingUses(), threads=1)) as opener,
        ):
            yield opener.open(source)
    except OSError as error:
        raise DataError(f"cannot read {name}: {error.strerror}") from None
    except DataError as error:
        raise with_location(error, name) from None
