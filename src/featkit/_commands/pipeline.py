"""Utterances to their features, a batch at a time on many threads, in the order of the list."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, Self

from featkit._audio.library import Library
from featkit._audio.sources import Source
from featkit._commands.clips import Cutter, Filtered
from featkit._commands.ledger import Warnings
from featkit._commands.pool import batched, in_order
from featkit._commands.settings import Settings
from featkit._commands.utterances import Places, Utterance
from featkit._commands.weights import weigh
from featkit._errors import DataError
from featkit._features.backends import Backend
from featkit._features.plan import Clip
from featkit._native.arena import Arena
from featkit._streams.commands import Commands
from featkit._streams.file_sink import FileSink
from featkit._streams.sinks import Bytes
from featkit._streams.spool import Spool
from featkit._tables.ark import Send
from featkit._tables.compressed import Packed, decompress
from featkit._tables.statistics import Statistics, accumulate_each
from featkit._tables.writers import Compressor, Value

# One thread's writing would hold up many jobs, so each few of them get a writer.
_JOBS_FOR_A_WRITER = 4
_BATCH_BYTES_FOR_MANY = 2**22


class Computed(NamedTuple):
    """Valid until the next batch is asked for, and for what goes through `send`."""

    keys: list[str]
    matrices: Sequence[Value]  # in `memory`
    statistics: Statistics | None  # of each, if they were asked for
    seconds: list[float]
    rates: list[int]
    filtered: list[tuple[str, str]]
    bad: list[tuple[str, DataError]]
    memory: Arena
    send: Send | None

    @property
    def size(self) -> int:
        return len(self.keys) + len(self.filtered) + len(self.bad)


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    places: Places
    settings: Settings
    backend: Backend
    jobs: int
    warnings: Warnings
    pack: Compressor | None
    gathers_statistics: bool = False

    @contextlib.contextmanager
    def run(
        self,
        groups: Iterable[Iterable[Utterance]],
        shared: Mapping[Source, int],
        commands: Commands,
        spool: Spool,
    ) -> Iterator[Iterator[Computed]]:
        """The batches of all groups in a row. No batch holds utterances of two."""
        size = self.backend.batch_bytes
        if self.jobs >= _JOBS_FOR_A_WRITER:  # Python's work on each batch is not shared.
            size = max(size, _BATCH_BYTES_FOR_MANY)
        batches = (b for group in groups for b in batched(group, lambda x: weigh(x, size), size))
        with (
            Library(commands, spool, shared, self.jobs) as library,
            _Memory(self.backend, self.jobs // _JOBS_FOR_A_WRITER) as memory,
        ):
            cutter = Cutter(self.places, library, self.settings, self.warnings)
            worker = _Worker(self, cutter, memory)
            done = in_order(worker.run, batches, self.jobs, size, lambda: commands.stop(kill=True))
            with contextlib.closing(done):
                yield memory.recycling(done)


class _Memory:
    """The batches' memory, which is used again as soon as it has been written."""

    def __init__(self, backend: Backend, writers: int) -> None:
        self._backend, self._most_waiting = backend, 2 * writers
        self._writers = ThreadPoolExecutor(max(1, writers))
        self.send = self._send if writers else None
        self._spare: deque[Arena] = deque()
        self._last_write: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._writers.shutdown()

    def take(self) -> Arena:
        try:
            return self._spare.pop()
        except IndexError:
            return self._backend.new_arena()

    def _send(self, sink: FileSink, pieces: Sequence[Bytes]) -> None:
        self._last_write = sink.write_on(self._writers, pieces)

    def recycling(self, done: Iterable[Computed]) -> Iterator[Computed]:
        waiting: deque[tuple[Arena, Future[None] | None]] = deque()
        for batch in done:
            yield batch
            waiting.append((batch.memory, self._last_write))
            if len(waiting) > self._most_waiting:
                memory, write = waiting.popleft()
                if write:
                    write.result()
                memory.clear()
                self._spare.append(memory)


class _Worker:
    """Its `run` is called from many threads."""

    def __init__(self, pipeline: Pipeline, cutter: Cutter, memory: _Memory) -> None:
        self._pipeline, self._cutter, self._memory = pipeline, cutter, memory
        self._per_thread = threading.local()

    def run(self, batch: Sequence[Utterance]) -> Computed:
        backend, pack = self._pipeline.backend, self._pipeline.pack
        samples = self._per_thread.__dict__.setdefault("samples", Arena())
        samples.clear()
        clips, filtered, bad = [], [], []
        for utterance, outcome in zip(batch, self._cutter.clips(batch, samples), strict=True):
            if isinstance(outcome, Clip):
                clips.append(outcome)
            elif isinstance(outcome, Filtered):
                filtered.append((utterance.key, outcome.reason))
            else:
                bad.append((utterance.key, outcome))
        memory = self._memory.take()
        matrices = backend.compute(clips, memory)
        values = pack(matrices) if pack else matrices
        statistics = None
        if self._pipeline.gathers_statistics and values:  # As in Kaldi, of what a reader will get.
            packed = [value for value in values if isinstance(value, Packed)]
            statistics = accumulate_each(decompress(packed) or matrices)
        return Computed(
            [clip.key for clip in clips],
            values,
            statistics,
            [len(clip.samples) / clip.plan.input_rate for clip in clips],
            [clip.plan.input_rate for clip in clips],
            filtered,
            bad,
            memory,
            self._memory.send,
        )
