"""Utterances to their features, a batch at a time on many threads, in the order of the list."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from featkit.audio.library import Library
from featkit.audio.sources import Source
from featkit.errors import DataError
from featkit.features.backends import Backend
from featkit.features.plan import Clip, Matrix
from featkit.jobs.clips import Cutter, Filtered
from featkit.jobs.ledger import Warnings
from featkit.jobs.pool import batched, in_order
from featkit.jobs.settings import Settings
from featkit.jobs.utterances import Places, Utterance
from featkit.jobs.weights import weigh
from featkit.native.arena import Arena
from featkit.streams.commands import Commands
from featkit.streams.spool import Spool
from featkit.tables.compressed import Packed
from featkit.tables.statistics import Statistics, accumulate
from featkit.tables.writing import Value


class Computed(NamedTuple):
    """Valid until the next batch is asked for."""

    keys: list[str]
    matrices: Sequence[Value]  # in `memory`
    statistics: list[Statistics]  # if they were asked for
    seconds: list[float]
    rates: list[int]
    filtered: list[tuple[str, str]]
    bad: list[tuple[str, DataError]]
    memory: Arena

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
    pack: Callable[[Matrix], Value] | None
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
        batches = (b for group in groups for b in batched(group, lambda x: weigh(x, size), size))
        with Library(commands, spool, shared, self.jobs) as library:
            worker = _Worker(self, Cutter(self.places, library, self.settings, self.warnings))
            done = in_order(worker.run, batches, self.jobs, size, lambda: commands.stop(kill=True))
            with contextlib.closing(done):
                yield worker.recycling(done)


class _Worker:
    """Its `run` is called from many threads."""

    def __init__(self, pipeline: Pipeline, cutter: Cutter) -> None:
        self._pipeline, self._cutter = pipeline, cutter
        self._spare: deque[Arena] = deque()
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
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = backend.new_arena()
        matrices = backend.compute(clips, memory)
        values: Sequence[Value] = list(map(pack, matrices)) if pack else matrices
        statistics = []
        if self._pipeline.gathers_statistics:  # As in Kaldi, of what a reader will get.
            statistics = [accumulate(x.values() if isinstance(x, Packed) else x) for x in values]
        return Computed(
            [clip.key for clip in clips],
            values,
            statistics,
            [len(clip.samples) / clip.plan.input_rate for clip in clips],
            [clip.plan.input_rate for clip in clips],
            filtered,
            bad,
            memory,
        )

    def recycling(self, done: Iterable[Computed]) -> Iterator[Computed]:
        for batch in done:
            yield batch
            batch.memory.clear()
            self._spare.append(batch.memory)
