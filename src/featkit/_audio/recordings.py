"""From a source to an open recording, once for all its utterances."""

import functools
import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from featkit._audio import archive
from featkit._audio.base import ALL_SAMPLES, Audio, FileSlice
from featkit._audio.small_files import read_small_files
from featkit._audio.sources import AudioSource
from featkit._audio.views import GatheredChannels
from featkit._errors import DataError, with_location
from featkit._io.processes import ChildProcesses
from featkit._io.specifiers import PathName, from_bytes, split_offset
from featkit._io.spool import Spool
from featkit._io.stores import ByteStore, FileOpener, MemoryStore, read_bytes, unreadable_error
from featkit._jit.arena import Arena

if TYPE_CHECKING:
    from featkit._audio.formats import FormatOpener

_SECONDS_AT_A_TIME = 30  # that are decoded ahead, between looks at whether the job has ended


@dataclass
class RecordingUses:
    """The sources that have several segments, in order: how many, and when the last ends."""

    counts: Counter[AudioSource] = field(default_factory=Counter)
    ends: dict[AudioSource, float] = field(default_factory=dict)

    def add(self, source: AudioSource, count: int, end: float) -> None:
        self.counts[source] += count
        self.ends[source] = max(end, self.ends.get(source, 0))


@dataclass
class _SharedRecording:
    uses: int
    end: float
    turn: int | None = None  # its place among the recordings that are slow to open
    outcome: Audio | DataError | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class RecordingOpener:
    """Opens sources for many threads. One with several utterances is opened, or decoded, once."""

    def __init__(
        self, commands: ChildProcesses, spool: Spool, uses: RecordingUses, threads: int
    ) -> None:
        self._commands, self._spool, self._files, self._is_closed = (
            commands,
            spool,
            FileOpener(),
            False,
        )
        self._shared = {
            x: _SharedRecording(count, uses.ends[x]) for x, count in uses.counts.items()
        }
        # All workers may be waiting for one recording, so the next few are decoded meanwhile.
        self._slow = [source for source in self._shared if source.is_slow_to_open()]
        for turn, source in enumerate(self._slow):
            self._shared[source].turn = turn
        self._threads, self._started, self._lock = threads, 0, threading.Lock()
        self._ahead = ThreadPoolExecutor(threads)

    @functools.cached_property
    def _formats(self) -> "FormatOpener":
        from featkit._audio.formats import FormatOpener  # Small WAV and FLAC files do without.

        return FormatOpener(self._commands, self._spool)

    def close(self) -> None:
        self._is_closed = True
        self._ahead.shutdown(cancel_futures=True)

    def open(self, source: AudioSource) -> Audio:
        if not (shared := self._shared.get(source.listed())):
            return self._open(source)
        if shared.turn is not None:
            self._look_ahead(shared.turn)
        return self._open_once(source, shared) or self._open(source)

    def is_shared(self, source: AudioSource) -> bool:
        return source.listed() in self._shared

    def _open_once(self, source: AudioSource, shared: _SharedRecording) -> Audio | None:
        """None after its last use."""
        with shared.lock:
            if shared.outcome is None and shared.uses > 0:
                try:
                    shared.outcome = self._open(source)
                except DataError as error:
                    shared.outcome = type(error)(*error.args)
            if isinstance(shared.outcome, DataError):
                raise type(shared.outcome)(*shared.outcome.args)
            return shared.outcome

    def used(self, uses: Mapping[AudioSource, int]) -> None:
        """After its last segment, a recording lives only as long as those on their way need it."""
        for source, count in uses.items():
            if shared := self._shared.get(source.listed()):
                with shared.lock:
                    shared.uses -= count
                    shared.outcome = shared.outcome if shared.uses > 0 else None

    def _look_ahead(self, turn: int) -> None:
        with self._lock:
            stop = turn + self._threads
            for source in self._slow[max(self._started, turn + 1) : stop]:
                self._ahead.submit(self._decode, source, self._shared[source])
            self._started = max(self._started, stop)

    def _decode(self, source: AudioSource, shared: _SharedRecording) -> None:
        """A failure is kept for those who come to it."""
        if audio := self._open_once(source, shared):
            step, stop = (
                _SECONDS_AT_A_TIME * audio.rate,
                int(min(ALL_SAMPLES, shared.end * audio.rate)),
            )
            for goal in range(step, stop + step, step):
                if self._is_closed or audio.reach(min(goal, stop)) < goal:
                    return

    def _open(self, source: AudioSource) -> Audio:
        if source.fault:
            raise DataError(*source.fault)
        if source.parts:
            return GatheredChannels.of_all([self._open(part) for part in source.parts])
        try:
            return self._formats.open(self._data(source), source)
        except OSError as error:
            raise unreadable_error("audio", error) from None

    def _data(self, source: AudioSource) -> ByteStore:
        if source.spooled:
            return source.spooled
        if source.kind in ("command", "device"):
            return self._formats.record(source)
        path, offset = (source.name, 0) if source.kind == "file" else split_offset(source.name)
        data = FileSlice(self._files, path, offset or 0)
        source.check(path, data.stamp)
        if source.kind == "file":
            return data
        skipped, size = archive.entry_extent(read_bytes(data, 0, archive.HEAD_BYTES))
        data.start, data.size = data.start + skipped, min(data.size - skipped, size)
        return data


# MERGED: One recording, outside any job.


def recording_name(audio: PathName | bytes) -> str:
    return "the audio" if isinstance(audio, bytes) else from_bytes(os.fsencode(audio))


@contextmanager
def open_recording(audio: PathName | bytes, *, whole: bool) -> Iterator[Audio]:
    """A path is only ever a file: never a command, nor a place in an archive.

    Errors, also those in the caller's block, get its name.
    """
    name = recording_name(audio)
    try:
        if isinstance(audio, bytes):
            source = AudioSource("", 0, "spooled", len(audio), 0, MemoryStore(audio))
        else:
            status = os.stat(audio)
            source = AudioSource(name, 0, "file", status.st_size, status.st_mtime_ns)
        if not source.size:
            raise DataError("it is empty, or no plain file")
        if whole and (small := read_small_files([source], Arena())[0]):
            yield small
            return
        with (
            ChildProcesses() as commands,
            closing(RecordingOpener(commands, Spool(), RecordingUses(), 1)) as files,
        ):
            yield files.open(source)
    except OSError as error:
        raise DataError(f"cannot read {name}: {error.strerror}") from None
    except DataError as error:
        raise with_location(error, name) from None
