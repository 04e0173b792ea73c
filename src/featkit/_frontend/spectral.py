"""The pipeline of features that come from a Fourier transform: fbank, MFCC, PLP and spectrogram.

A `SpectralPlan` holds an engine's work on each frame. Every other option becomes a step before or
after the engine.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from featkit._engines.cpu import backend as cpu
from featkit._engines.plan import Backend, EngineInput, Excerpt, FeatureMatrix, Samples
from featkit._frontend.kinds import SpectralOptions
from featkit._frontend.pipeline import FLOAT_BYTES, Pipeline
from featkit._frontend.plan import SpectralPlan, make_plan
from featkit._frontend.steps import transforms
from featkit._frontend.steps.base import Step, SteppedRows, apply_step, apply_steps
from featkit._frontend.steps.options import NOT_ENERGY
from featkit._jit.arena import Arena
from featkit._options.declare import OptionError
from featkit._rows import Array, RepeatedRows, Rows, read_rows, read_whole

_PITCH_TOLERANCE = 2  # frames by which pitch may be longer or shorter, as in make_fbank_pitch.sh
# NumPy's ddof for each --unit-variance: the variance divides by the number of frames less this.
_LOST_DEGREES_OF_FREEDOM = {"none": None, "sample": 1, "population": 0}


class SpectralPipeline(Pipeline):
    options: SpectralOptions

    def __init__(self, options: SpectralOptions, input_rate: int) -> None:
        super().__init__(options, input_rate)
        self._plan = plan = make_plan(options, self.rate)
        padded_frames = 0
        if options.pad_to:
            padded_frames, max_samples = _padded_window(plan)
            self.max_samples = max_samples * input_rate // self.rate
        self.sample_steps += _sample_steps(plan)
        self.frame_steps = _frame_steps(options, padded_frames)
        self._pitch = _pitch_pipeline(plan, input_rate)
        has_steps = self.sample_steps or self.frame_steps or self.then_steps
        self.is_engine_only = not (has_steps or self._pitch)
        last_step = self.frame_steps[-1] if self.frame_steps else None
        if isinstance(last_step, transforms.FramePadding) and last_step.repeats:
            self.ends_in_repeats = not (self._pitch or self.then_steps or options.dither)

        frames_per_row = options.stack_shift
        # For estimates of memory: a row is largest either as the engine's frames or once stacked.
        peak_values_per_row = max(plan.columns * frames_per_row, options.columns_before_then)
        self._set_frame_size(plan.shift * frames_per_row / self.rate, peak_values_per_row)
        self._padding_bytes = FLOAT_BYTES * padded_frames * peak_values_per_row / frames_per_row

    @property
    def plan(self) -> SpectralPlan:
        return self._plan

    def warning(self) -> str:
        has_vad = any(step.vad_options for step in self.then_steps)
        if has_vad and not self.options.starts_with_energy:
            return f"select-voiced-frames {NOT_ENERGY}"
        return self._plan.warning()

    def _frame_count_before_then_steps(self, samples: int) -> int:
        if self.is_engine_only or not samples:
            return self._plan.frame_count(samples)
        engine_samples = samples
        for step in self.sample_steps:
            engine_samples = step.count(engine_samples)
        frames = self._plan.frame_count(engine_samples)
        if frames:
            for step in self.frame_steps:
                frames = step.count(frames)
        return min(frames, self._pitch.frame_count(samples)) if self._pitch else frames

    def fills_a_frame(self, samples: int) -> bool:
        resampled = -(-samples * self.rate // self.input_rate)  # rounded up
        return bool(self._plan.frame_count(resampled))

    def engine_input(self, key: str, samples: Samples) -> EngineInput:
        for step in self.sample_steps:
            samples = step.whole(samples)
        return EngineInput(key, samples, self._plan, self._plan.frame_count(len(samples)))

    def after_engine(
        self, key: str, samples: Samples, matrix: FeatureMatrix | None
    ) -> FeatureMatrix:
        assert matrix is not None
        for step in self.frame_steps:
            matrix = step.whole(matrix)
        if not (self._pitch or self.then_steps):
            return matrix
        pitch = self._pitch.after_engine(key, samples, None) if self._pitch else None
        return read_whole(self._add_pitch_and_then_steps(key, matrix, pitch))

    def after_engine_lazily(self, matrix: FeatureMatrix) -> Rows:
        *steps, padding = self.frame_steps
        for step in steps:
            matrix = step.whole(matrix)
        total = padding.count(len(matrix))
        return RepeatedRows(matrix[:total], total)

    def _add_pitch_and_then_steps(
        self, key: str, rows: Array | Rows, pitch: Array | Rows | None
    ) -> Array | Rows:
        if pitch is not None:
            from featkit._frontend.steps.rearrange import ColumnPaster  # Few jobs need it.

            rows = apply_step(ColumnPaster([pitch], _PITCH_TOLERANCE), rows)
        return apply_steps(self.then_steps, key, rows)

    def compute_into(self, key: str, samples: Samples, out: FeatureMatrix) -> int:
        is_stacked = self.options.stack_frames * self.options.stack_shift > 1
        if is_stacked or self._pitch or self.then_steps:
            rows = self.after_engine(key, samples, cpu.features(self.engine_input(key, samples)))
            out[: len(rows)] = rows
            return len(rows)

        # No step changes the width, so the engine writes to `out` and the steps work in place.
        pieces = self._engine_pieces(key, samples)
        rows = out[: sum([piece.frames for piece in pieces])]
        cpu.fill(pieces, rows)
        for step in self.frame_steps:
            if isinstance(step, transforms.FramePadding):
                step.complete(out, len(rows))
                rows = out
            else:
                step.whole(rows)  # These steps change the rows in place.
        return len(rows)

    def _engine_pieces(self, key: str, samples: Samples) -> list[EngineInput]:
        """Like `engine_input`, but without copying all the samples just to add silence to them.

        With --pad-to there are two pieces. The first has the frames that lie well inside the
        audio. Only the second, which reaches into the silence, is computed from a padded copy.
        """
        plan = self._plan
        for step in self.sample_steps:
            if isinstance(step, transforms.SilencePadding):  # It is always the last.
                padded_length = step.count(len(samples))
                frames = plan.frame_count(padded_length)
                # A generous bound on how far past `frame * shift` an engine reads, in any framing.
                # Frames that start at least this far before the audio's end need no silence.
                read_ahead = 3 * plan.fft_length + 32
                inner_frames = min(frames - 1, (len(samples) - read_ahead) // plan.shift)
                if inner_frames > 0:
                    tail_start, _ = plan.samples_of(inner_frames, frames)
                    tail = step.read(samples, tail_start, padded_length)
                    head_excerpt = Excerpt(0, 0, padded_length)
                    tail_excerpt = Excerpt(inner_frames, tail_start, padded_length)
                    return [
                        EngineInput(key, samples, plan, inner_frames, head_excerpt),
                        EngineInput(key, tail, plan, frames - inner_frames, tail_excerpt),
                    ]
            samples = step.whole(samples)
        return [EngineInput(key, samples, plan, plan.frame_count(len(samples)))]

    def compute_long(
        self, key: str, samples: Samples | Rows, backend: Backend
    ) -> FeatureMatrix | Rows:
        def run_engine(engine_input: EngineInput) -> FeatureMatrix:
            return backend.compute([engine_input], Arena())[0]

        if not backend.takes_excerpts:
            in_memory = read_whole(samples)
            return self.after_engine(key, in_memory, run_engine(self.engine_input(key, in_memory)))
        block_count = self.estimate_bytes(samples.shape[0]) / backend.batch_bytes
        engine_step = _EngineStep(key, self._plan, run_engine)
        rows: Array | Rows = samples
        for step in (*self.sample_steps, engine_step, *self.frame_steps):
            rows = SteppedRows(step, rows, block_count)
        pitch = self._pitch.compute_long(key, samples, backend) if self._pitch else None
        return self._add_pitch_and_then_steps(key, rows, pitch)


@dataclass(repr=False, eq=False)
class _EngineStep(Step):
    """The engine as a step from samples to frames, so that it can work on any range of frames."""

    key: str
    plan: SpectralPlan
    run_engine: Callable[[EngineInput], FeatureMatrix]

    def count(self, rows: int) -> int:
        return self.plan.frame_count(rows)

    def row_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.plan.columns,)

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        total_samples = source.shape[0]
        first_sample, stop_sample = self.plan.samples_of(first, stop)
        samples = read_rows(source, first_sample, min(stop_sample, total_samples))
        excerpt = Excerpt(first, first_sample, total_samples)
        return self.run_engine(
            EngineInput(self.key, np.ascontiguousarray(samples), self.plan, stop - first, excerpt)
        )


def _padded_window(plan: SpectralPlan) -> tuple[int, int]:
    """Return the number of frames that --pad-to gives, and the most samples that fit in them."""
    samples = round(plan.options.pad_to * plan.rate)
    pads_audio = plan.options.pad_with == "silence"
    frames = plan.frame_count(samples)
    if not pads_audio:  # Padded features have a frame for each shift: 10.24 s is 1024 frames.
        frames = max(frames, samples // plan.shift)
    if not frames:
        raise OptionError("--pad-to is less than a frame", "It is in seconds.", ["pad_to"])
    return frames, samples if pads_audio else plan.most_samples(frames)


def _sample_steps(plan: SpectralPlan) -> Iterator[Step]:
    """The steps between any resampling and the engine."""
    options = plan.options
    if options.normalize_peak:
        yield transforms.PeakNormaliser(options.normalize_peak)
    # With the scope "frame", the engine pre-emphasises.
    if options.preemphasis_scope == "signal" and options.preemphasis_coefficient:
        yield transforms.Preemphasis(options.preemphasis_coefficient)
    if options.pad_to and options.pad_with == "silence":
        total = round(options.pad_to * plan.rate)
        # Without dither all silent frames are alike. One is computed, and FramePadding repeats it.
        # This many zeros put the last frame wholly in silence, in any framing.
        zeros_for_one_frame = 2 * (plan.fft_length + plan.shift)
        yield transforms.SilencePadding(total, total if options.dither else zeros_for_one_frame)


def _frame_steps(options: SpectralOptions, padded_frames: int) -> list[Step]:
    """The steps between the engine and any pitch.

    The logical order is: padding with silence, --dynamic-range, mean and variance,
    padding with zeros, stacking, and --value-shift with --value-scale. The list departs from that
    order where that saves work and changes no value.
    """
    # These steps depend on the number of frames, or change it.
    length_dependent_steps: list[Step] = []
    lost_freedom = _LOST_DEGREES_OF_FREEDOM[options.unit_variance]
    if options.subtract_mean or lost_freedom is not None:
        offsets = options.variance_offset, options.deviation_offset
        length_dependent_steps.append(
            transforms.Standardiser(options.subtract_mean, lost_freedom, *offsets)
        )
    if padded_frames and options.pad_with == "zeros":
        length_dependent_steps.append(transforms.FramePadding(padded_frames, repeats=False))
    if options.stack_frames * options.stack_shift > 1:
        length_dependent_steps.append(_frame_stacker(options))

    floor: list[Step] = []
    affine: list[Step] = []
    shift_and_scale = (*options.value_shift, *options.value_scale)
    if options.dynamic_range and not length_dependent_steps and len(shift_and_scale) == 2:
        # The floor applies one shift and one scale in the same pass.
        floor = [transforms.DynamicRangeFloor(options.dynamic_range, *shift_and_scale)]
    else:
        if options.dynamic_range:
            floor = [transforms.DynamicRangeFloor(options.dynamic_range)]
        if shift_and_scale != (0, 1):
            affine = [transforms.AffineStep(options.value_shift, options.value_scale)]

    # The silent frame is repeated as late as possible, so that fewer steps work on its copies.
    silence: list[Step] = []
    if padded_frames and options.pad_with == "silence":
        silence = [transforms.FramePadding(padded_frames, repeats=True)]
    if length_dependent_steps:
        return [*floor, *silence, *length_dependent_steps, *affine]
    return [*floor, *affine, *silence]


def _frame_stacker(options: SpectralOptions) -> Step:
    size, shift = options.stack_frames, options.stack_shift
    if options.stack_edges == "repeat":  # Each row is centred on its frame.
        return transforms.FrameStacker(size, shift, (size - 1) // 2, None)
    return transforms.FrameStacker(size, shift, 0, options.stack_fill)


def _pitch_pipeline(plan: SpectralPlan, input_rate: int) -> Pipeline | None:
    """The pipeline of --with-pitch, if that is set."""
    pitch_options = plan.options.pitch
    if not pitch_options:
        return None
    from featkit._frontend.pitch.pipeline import PitchPipeline  # Few jobs need it.

    frames_like = plan if plan.options.exact_pitch_frames else None
    try:
        return PitchPipeline(pitch_options, input_rate, frames_like)
    except OptionError as error:
        hint = "Change that in --pitch-config or --pitch-options."
        raise OptionError(f"for the pitch, {error.message}", hint, ["pitch_options"]) from None
