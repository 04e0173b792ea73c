"""The pipeline of pitch. The tracker takes the place of an engine, and always runs on the CPU."""

from typing import NoReturn

from featkit._engines.plan import Backend, FeatureMatrix, Samples
from featkit._frontend.kinds import PitchOptions
from featkit._frontend.pipeline import Pipeline, pitch_unsupported_error
from featkit._frontend.pitch.plan import PitchPlan
from featkit._frontend.pitch.processing import PitchProcessor
from featkit._frontend.pitch.tracker import track_pitch
from featkit._frontend.plan import SpectralPlan
from featkit._frontend.steps.base import SteppedRows, apply_step, apply_steps
from featkit._rows import BLOCK_BYTES, Array, Rows, read_whole

_PROCESSING_BYTES_PER_FRAME = 100  # of temporary arrays, which is far more than its result takes
_MOST_BLOCKS_AT_ONCE = 4


class PitchPipeline(Pipeline):
    def __init__(
        self, options: PitchOptions, input_rate: int, frames_like: SpectralPlan | None = None
    ) -> None:
        """`frames_like` is the plan of other features, whose frames the pitch is to have."""
        super().__init__(options, input_rate)
        self._plan = PitchPlan(options, self.rate, frames_like)
        self.frame_steps = [PitchProcessor(options)] if options.process else []
        self._set_frame_size(self._plan.shift / self._plan.low_rate, options.columns_before_then)

    @property
    def plan(self) -> NoReturn:
        raise pitch_unsupported_error()

    def _frame_count_before_then_steps(self, samples: int) -> int:
        for step in self.sample_steps:
            samples = step.count(samples)
        frames = self._plan.frame_count(samples)
        if frames:
            for step in self.frame_steps:
                frames = step.count(frames)
        return frames

    def after_engine(
        self, key: str, samples: Samples, matrix: FeatureMatrix | None
    ) -> FeatureMatrix:
        for step in self.sample_steps:
            samples = step.whole(samples)
        return read_whole(self._track_and_process(key, samples))

    def compute_into(self, key: str, samples: Samples, out: FeatureMatrix) -> int:
        rows = self.after_engine(key, samples, None)
        out[: len(rows)] = rows
        return len(rows)

    def compute_long(
        self, key: str, samples: Samples | Rows, backend: Backend
    ) -> FeatureMatrix | Rows:
        """The pitch of a frame depends on all the others, so the tracker runs now, not lazily."""
        block_count = self.estimate_bytes(samples.shape[0]) / BLOCK_BYTES
        rows: Array | Rows = samples
        for step in self.sample_steps:
            rows = SteppedRows(step, rows, block_count)
            rows.prepare(map)
        return self._track_and_process(key, rows)

    def _track_and_process(self, key: str, samples: Array | Rows) -> Array | Rows:
        rows: Array | Rows = track_pitch(self._plan, samples)
        for step in self.frame_steps:
            block_count = rows.shape[0] * _PROCESSING_BYTES_PER_FRAME / BLOCK_BYTES
            if block_count > _MOST_BLOCKS_AT_ONCE:
                rows = SteppedRows(step.for_utterance(key, rows), rows, block_count)
            else:
                rows = apply_step(step.for_utterance(key, rows), rows)
        return apply_steps(self.then_steps, key, rows)
