"""From a source to an open recording, once for all its utterances."""

import functools
import threading
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from featkit._audio import archive
from featkit._audio.base import ALL, Audio, FileData
from featkit._audio.sources import Source
from featkit._audio.views import Gathered
from featkit._errors import DataError
from featkit._streams.commands import Commands
from featkit._streams.names import split_offset
from featkit._streams.spool import Spool
from featkit._streams.stores import Files, Store, read_bytes, unreadable

if TYPE_CHECKING:
    from featkit._audio.formats import Formats

_SECONDS_AT_A_TIME = 30  # that are decoded ahead, between looks at whether the job has ended


@dataclass
class Uses:
    """The sources that have several segments, in order: how many, and when the last ends."""

    counts: Counter[Source] = field(default_factory=Counter)
    ends: dict[Source, float] = field(default_factory=dict)

    def add(self, source: Source, count: int, end: float) -> None:
        self.counts[source] += count
        self.ends[source] = max(end, self.ends.get(source, 0))


@dataclass
class _Shared:
    uses: int
    end: float
    turn: int | None = None  # its place among the recordings that are slow to open
    outcome: Audio | DataError | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)


class Recordings:
    """Opens sources for many threads. One with several utterances is opened, or decoded, once."""

    def __init__(self, commands: Commands, spool: Spool, uses: Uses, threads: int) -> None:
        self._commands, self._spool, self._files, self._is_closed = commands, spool, Files(), False
        self._shared = {x: _Shared(count, uses.ends[x]) for x, count in uses.counts.items()}
        # All workers may be waiting for one recording, so the next few are decoded meanwhile.
        self._slow = [source for source in self._shared if source.is_slow_to_open()]
        for turn, source in enumerate(self._slow):
            self._shared[source].turn = turn
        self._threads, self._started, self._lock = threads, 0, threading.Lock()
        self._ahead = ThreadPoolExecutor(threads)

    @functools.cached_property
    def _formats(self) -> "Formats":
        from featkit._audio.formats import Formats  # Small WAV and FLAC files do without.

        return Formats(self._commands, self._spool)

    def close(self) -> None:
        self._is_closed = True
        self._ahead.shutdown(cancel_futures=True)

    def open(self, source: Source) -> Audio:
        if not (shared := self._shared.get(source.listed())):
            return self._open(source)
        if shared.turn is not None:
            self._look_ahead(shared.turn)
        return self._open_once(source, shared) or self._open(source)

    def is_shared(self, source: Source) -> bool:
        return source.listed() in self._shared

    def _open_once(self, source: Source, shared: _Shared) -> Audio | None:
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

    def used(self, uses: Mapping[Source, int]) -> None:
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

    def _decode(self, source: Source, shared: _Shared) -> None:
        """A failure is kept for those who come to it."""
        if audio := self._open_once(source, shared):
            step, stop = _SECONDS_AT_A_TIME * audio.rate, int(min(ALL, shared.end * audio.rate))
            for goal in range(step, stop + step, step):
                if self._is_closed or audio.reach(min(goal, stop)) < goal:
                    return

    def _open(self, source: Source) -> Audio:
        if source.fault:
            raise DataError(*source.fault)
        if source.parts:
            return Gathered.of_all([self._open(part) for part in source.parts])
        try:
            return self._formats.open(self._data(source), source)
        except OSError as error:
            raise unreadable("audio", error) from None

    def _data(self, source: Source) -> Store:
        if source.spooled:
            return source.spooled
        if source.kind in ("command", "device"):
            return self._formats.record(source)
        path, offset = (source.name, 0) if source.kind == "file" else split_offset(source.name)
        data = FileData(self._files, path, offset or 0)
        source.check(path, data.stamp)
        if source.kind == "file":
            return data
        skipped, size = archive.entry_extent(read_bytes(data, 0, archive.HEAD_BYTES))
        data.start, data.size = data.start + skipped, min(data.size - skipped, size)
        return data
