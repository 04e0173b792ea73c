"""The pipeline of pitch, which has no work for an engine."""

from typing import NoReturn

from featkit._features.batches import Backend
from featkit._features.kinds import PitchOptions
from featkit._features.pipeline import Pipeline, no_pitch
from featkit._features.pitch.plan import PitchPlan
from featkit._features.pitch.processing import Processed
from featkit._features.pitch.tracker import track
from featkit._features.plan import Matrix, Plan, Samples
from featkit._features.steps import Stepped
from featkit._features.then.chain import stepped, through
from featkit._rows import BLOCK_BYTES, Array, Rows, whole


class PitchPipeline(Pipeline):
    def __init__(self, options: PitchOptions, input_rate: int, beside: Plan | None = None) -> None:
        """`beside` is the plan of other features, whose frames the pitch is to have."""
        super().__init__(options, input_rate)
        self._plan = PitchPlan(options, self.rate, beside)
        self.after = [Processed(options)] if options.process else []
        self._measure(self._plan.shift / self._plan.low_rate, options.own_columns)

    @property
    def plan(self) -> NoReturn:
        raise no_pitch()

    def _own_count(self, samples: int) -> int:
        for step in self.before:
            samples = step.count(samples)
        frames = self._plan.frame_count(samples)
        return self.after[0].count(frames) if frames and self.after else frames

    def finish(self, key: str, samples: Samples, matrix: Matrix | None) -> Matrix:
        for step in self.before:
            samples = step.whole(samples)
        return whole(self._followed(key, track(self._plan, samples)))

    def _followed(self, key: str, rows: Array | Rows) -> Array | Rows:
        for step in self.after:  # In blocks, since it takes a hundred bytes for each frame.
            blocks = rows.shape[0] * 100 / BLOCK_BYTES
            rows = (
                Stepped(step.of(key, rows), rows, blocks)
                if blocks > 4
                else stepped(step.of(key, rows), rows)
            )
        return through(self.links, key, rows)

    def on_cpu(self, key: str, samples: Samples, out: Matrix) -> int:
        rows = self.finish(key, samples, None)
        out[: len(rows)] = rows
        return len(rows)

    def long(self, key: str, samples: Samples | Rows, backend: Backend) -> Matrix | Rows:
        """The path depends on all frames, so it is found now."""
        rows: Array | Rows = samples
        for step in self.before:
            (rows := Stepped(step, rows, self.weigh(samples.shape[0]) / BLOCK_BYTES)).prepare(map)
        return self._followed(key, track(self._plan, rows))
