"""The pipeline of pitch, which has no work for an engine."""

from typing import NoReturn

from featkit._engines.plan import Backend
from featkit._frontend.kinds import PitchOptions
from featkit._frontend.pipeline import Pipeline, pitch_unsupported_error
from featkit._frontend.pitch.plan import PitchPlan
from featkit._frontend.pitch.processing import PitchProcessor
from featkit._frontend.pitch.tracker import track_pitch
from featkit._frontend.plan import FeatureMatrix, Samples, SpectralPlan
from featkit._frontend.steps.base import SteppedRows
from featkit._frontend.steps.chain import apply_step, apply_steps
from featkit._rows import BLOCK_BYTES, Array, Rows, read_whole


class PitchPipeline(Pipeline):
    def __init__(
        self, options: PitchOptions, input_rate: int, beside: SpectralPlan | None = None
    ) -> None:
        """`beside` is the plan of other features, whose frames the pitch is to have."""
        super().__init__(options, input_rate)
        self._plan = PitchPlan(options, self.rate, beside)
        self.after = [PitchProcessor(options)] if options.process else []
        self._measure(self._plan.shift / self._plan.low_rate, options.columns_before_then)

    @property
    def plan(self) -> NoReturn:
        raise pitch_unsupported_error()

    def _frame_count_before_then(self, samples: int) -> int:
        for step in self.before:
            samples = step.count(samples)
        frames = self._plan.frame_count(samples)
        return self.after[0].count(frames) if frames and self.after else frames

    def finish(self, key: str, samples: Samples, matrix: FeatureMatrix | None) -> FeatureMatrix:
        for step in self.before:
            samples = step.whole(samples)
        return read_whole(self._followed(key, track_pitch(self._plan, samples)))

    def _followed(self, key: str, rows: Array | Rows) -> Array | Rows:
        for step in self.after:  # In blocks, since it takes a hundred bytes for each frame.
            blocks = rows.shape[0] * 100 / BLOCK_BYTES
            rows = (
                SteppedRows(step.of(key, rows), rows, blocks)
                if blocks > 4
                else apply_step(step.of(key, rows), rows)
            )
        return apply_steps(self.links, key, rows)

    def on_cpu(self, key: str, samples: Samples, out: FeatureMatrix) -> int:
        rows = self.finish(key, samples, None)
        out[: len(rows)] = rows
        return len(rows)

    def long(self, key: str, samples: Samples | Rows, backend: Backend) -> FeatureMatrix | Rows:
        """The path depends on all frames, so it is found now."""
        rows: Array | Rows = samples
        for step in self.before:
            (rows := SteppedRows(step, rows, self.weigh(samples.shape[0]) / BLOCK_BYTES)).prepare(
                map
            )
        return self._followed(key, track_pitch(self._plan, rows))
