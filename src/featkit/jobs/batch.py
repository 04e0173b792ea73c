"""One batch of an extraction: computed on a worker thread, then written and counted."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from featkit.errors import DataError
from featkit.features.backends import Backend
from featkit.features.plan import Clip, Matrix
from featkit.jobs.clips import Cutter, Filtered
from featkit.jobs.ledger import Ledger, Progress
from featkit.jobs.settings import RunOptions
from featkit.jobs.utterances import Utterance
from featkit.native.arena import Arena
from featkit.streams.outputs import Outputs
from featkit.tables.numbers import NumberWriter
from featkit.tables.writing import Value, Writer

_log = logging.getLogger(__name__)


class Computed(NamedTuple):
    keys: list[str]
    matrices: Sequence[Value]  # in `memory`
    seconds: list[float]
    rates: list[int]
    left_out: list[tuple[str, Filtered | DataError]]
    memory: Arena


class Worker:
    """Its `run` is called from many threads."""

    def __init__(
        self, cutter: Cutter, backend: Backend, pack: Callable[[Matrix], Value] | None
    ) -> None:
        self._cutter, self._backend, self._pack = cutter, backend, pack
        self._spare: deque[Arena] = deque()
        self._per_thread = threading.local()

    def run(self, batch: Sequence[Utterance]) -> Computed:
        samples = self._per_thread.__dict__.setdefault("samples", Arena())
        samples.clear()
        clips, left_out = [], []
        for utterance, outcome in zip(batch, self._cutter.clips(batch, samples), strict=True):
            if isinstance(outcome, Clip):
                clips.append(outcome)
            else:
                left_out.append((utterance.key, outcome))
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = self._backend.new_arena()
        matrices = self._backend.compute(clips, memory)
        return Computed(
            [clip.key for clip in clips],
            list(map(self._pack, matrices)) if self._pack else matrices,
            [len(clip.samples) / clip.plan.input_rate for clip in clips],
            [clip.plan.input_rate for clip in clips],
            left_out,
            memory,
        )

    def recycle(self, computed: Computed) -> None:
        computed.memory.clear()
        self._spare.append(computed.memory)


class Results:
    def __init__(
        self,
        writer: Writer,
        outputs: Outputs,
        options: RunOptions,
        ledger: Ledger,
        progress: Progress | None,
    ) -> None:
        self._writer, self._ledger, self._progress = writer, ledger, progress
        self._durations, self._frame_counts = (
            NumberWriter(outputs, name) if name else None
            for name in (options.write_utt2dur, options.write_num_frames)
        )
        self._rates: Counter[int] = Counter()
        self.utterances, self.frames, self.seconds = 0, 0, 0.0

    def add(self, batch: Computed) -> None:
        for key, why in batch.left_out:
            if isinstance(why, Filtered):
                self._ledger.filter(key, why.reason)
        self._ledger.bad([(key, why) for key, why in batch.left_out if isinstance(why, DataError)])
        self._writer.write(zip(batch.keys, batch.matrices, strict=True))
        frame_counts = [matrix.shape[0] for matrix in batch.matrices]
        if self._durations:
            self._durations.write(zip(batch.keys, batch.seconds, strict=True))
        if self._frame_counts:
            self._frame_counts.write(zip(batch.keys, frame_counts, strict=True))
        self._rates.update(batch.rates)
        self.utterances += len(batch.keys)
        self.frames += sum(frame_counts)
        self.seconds += sum(batch.seconds)
        self.report_progress()

    def report_progress(self) -> None:
        if self._progress:
            self._progress(self.utterances + self._ledger.left_out, self._ledger.total)

    def close(self, *, resampled: bool) -> None:
        self._ledger.close(self.utterances)
        if len(self._rates) > 1 and not resampled:
            _log.warning(
                "mixed sample rates, so a column does not mean one frequency: %s. "
                "To resample, give --sample-frequency with --allow-downsample or --allow-upsample.",
                ", ".join(f"{count} at {rate} Hz" for rate, count in self._rates.most_common()),
            )
