"""The pipeline of features that come from an engine's Fourier transform."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from featkit._engines.cpu import backend as cpu
from featkit._engines.plan import Backend
from featkit._frontend.kinds import SpectralOptions
from featkit._frontend.pipeline import Pipeline
from featkit._frontend.plan import (
    EngineInput,
    Excerpt,
    FeatureMatrix,
    Samples,
    SpectralPlan,
    make_plan,
)
from featkit._frontend.steps import transforms
from featkit._frontend.steps.base import Step, SteppedRows
from featkit._frontend.steps.chain import apply_step, apply_steps
from featkit._frontend.steps.voicing import NOT_ENERGY, VoicedFrameSelector
from featkit._jit.arena import Arena
from featkit._options.declare import OptionError
from featkit._rows import Array, Rows, read_rows, read_whole

_PITCH_TOLERANCE = 2  # in frames, as in make_fbank_pitch.sh


class SpectralPipeline(Pipeline):
    options: SpectralOptions

    def __init__(self, options: SpectralOptions, input_rate: int) -> None:
        super().__init__(options, input_rate)
        self._plan = plan = make_plan(options, self.rate)
        padded, longest = _window(plan) if options.pad_to else (0, None)
        self.longest = longest and longest * input_rate // self.rate
        self.before += self._on_samples()
        self.after = self._on_frames(padded)
        self._pitch = _of_pitch(plan, input_rate)
        self.is_plain = not (self.before or self.after or self.links or self._pitch)
        columns = max(plan.columns * options.stack_shift, options.columns_before_then)
        self._measure(plan.shift * options.stack_shift / self.rate, columns)
        self._least_bytes = 4 * padded * columns / options.stack_shift

    @property
    def plan(self) -> SpectralPlan:
        return self._plan

    def warning(self) -> str:
        if not self.options.starts_with_energy and any(
            type(x.step) is VoicedFrameSelector for x in self.links
        ):
            return f"select-voiced-frames {NOT_ENERGY}"
        return self._plan.warning()

    def _on_samples(self) -> Iterator[Step]:
        options, plan = self.options, self.plan
        if options.normalize_peak:
            yield transforms.PeakNormaliser(options.normalize_peak)
        if options.preemphasis_coefficient != plan.preemphasis:
            yield transforms.Preemphasis(options.preemphasis_coefficient)
        if options.pad_to and options.pad_with == "silence":
            total, quiet = round(options.pad_to * plan.rate), 2 * (plan.fft_length + plan.shift)
            yield transforms.SilencePadding(total, total if options.dither else quiet)

    def _on_frames(self, padded: int) -> list[Step]:
        options, steps = self.options, list[Step]()
        size, shift = options.stack_frames, options.stack_shift
        lost = {"none": None, "sample": 1, "population": 0}[options.unit_variance]
        if options.dynamic_range:
            steps.append(transforms.DynamicRangeFloor(options.dynamic_range))
        first_to_count = len(steps)
        if options.subtract_mean or lost is not None:
            offsets = options.variance_offset, options.deviation_offset
            steps.append(transforms.Standardiser(options.subtract_mean, lost, *offsets))
        if padded and options.pad_with == "zeros":
            steps.append(transforms.FramePadding(padded, repeats=False))
        if size * shift > 1:
            is_centred = options.stack_edges == "repeat"
            edges = ((size - 1) // 2, None) if is_centred else (0, options.stack_fill)
            steps.append(transforms.FrameStacker(size, shift, *edges))
        counts_frames = len(steps) > first_to_count
        if (numbers := options.value_shift + options.value_scale) != (0, 1):
            if steps and not counts_frames and len(numbers) == 2:
                steps[0] = transforms.DynamicRangeFloor(options.dynamic_range, *numbers)
            else:
                steps.append(transforms.AffineStep(options.value_shift, options.value_scale))
        if padded and options.pad_with == "silence":  # As late as can be, which spares work on it.
            place = first_to_count if counts_frames else len(steps)
            steps.insert(place, transforms.FramePadding(padded, repeats=True))
        return steps

    def _frame_count_before_then(self, samples: int) -> int:
        if self.is_plain or not (count := samples):
            return self._plan.frame_count(samples)
        for step in self.before:
            count = step.count(count)
        if frames := self._plan.frame_count(count):
            for step in self.after:
                frames = step.count(frames)
        return min(frames, self._pitch.frame_count(samples)) if self._pitch else frames

    def fills_a_frame(self, samples: int) -> bool:
        return bool(self._plan.frame_count(-(-samples * self.rate // self.input_rate)))

    def clip(self, key: str, samples: Samples) -> EngineInput:
        for step in self.before:
            samples = step.whole(samples)
        return EngineInput(key, samples, self._plan, self._plan.frame_count(len(samples)))

    def finish(self, key: str, samples: Samples, matrix: FeatureMatrix | None) -> FeatureMatrix:
        assert matrix is not None
        for step in self.after:
            matrix = step.whole(matrix)
        if not (self._pitch or self.links):
            return matrix
        pitch = self._pitch.finish(key, samples, None) if self._pitch else None
        return read_whole(self._followed(key, matrix, pitch))

    def _followed(self, key: str, rows: Array | Rows, pitch: Array | Rows | None) -> Array | Rows:
        if pitch is not None:
            from featkit._frontend.steps.rearrange import ColumnPaster

            rows = apply_step(ColumnPaster([pitch], _PITCH_TOLERANCE), rows)
        return apply_steps(self.links, key, rows)

    def on_cpu(self, key: str, samples: Samples, out: FeatureMatrix) -> int:
        """With as few copies as can be."""
        if self.options.stack_frames * self.options.stack_shift > 1 or self._pitch or self.links:
            rows = self.finish(key, samples, cpu.features(self.clip(key, samples)))
            out[: len(rows)] = rows
            return len(rows)
        clips = self._clips(key, samples)
        cpu.fill(clips, rows := out[: sum([clip.frames for clip in clips])])
        for step in self.after:
            if isinstance(step, transforms.FramePadding):
                step.complete(out, len(rows))
                rows = out
            else:
                step.whole(rows)  # in place
        return len(rows)

    def _clips(self, key: str, samples: Samples) -> list[EngineInput]:
        """Only the frames that reach into the silence are taken from a copy that has it."""
        plan = self.plan
        for step in self.before:
            if isinstance(step, transforms.SilencePadding):
                count = step.count(len(samples))
                frames = plan.frame_count(count)
                inside = min(frames - 1, (len(samples) - 3 * plan.fft_length - 32) // plan.shift)
                if inside > 0:
                    low = plan.samples_of(inside, frames)[0]
                    end = step.read(samples, low, count), plan, frames - inside
                    start = EngineInput(key, samples, plan, inside, Excerpt(0, 0, count))
                    return [start, EngineInput(key, *end, Excerpt(inside, low, count))]
            samples = step.whole(samples)
        return [EngineInput(key, samples, plan, plan.frame_count(len(samples)))]

    def long(self, key: str, samples: Samples | Rows, backend: Backend) -> FeatureMatrix | Rows:
        def compute(clip: EngineInput) -> FeatureMatrix:
            return backend.compute([clip], Arena())[0]

        if not backend.takes_excerpts:
            return self.finish(key, held := read_whole(samples), compute(self.clip(key, held)))
        rows: Array | Rows = samples
        for step in (*self.before, _Frames(key, self.plan, compute), *self.after):
            rows = SteppedRows(step, rows, self.weigh(samples.shape[0]) / backend.batch_bytes)
        pitch = self._pitch.long(key, samples, backend) if self._pitch else None
        return self._followed(key, rows, pitch)


@dataclass(repr=False, eq=False)
class _Frames(Step):
    """An engine's work on a long utterance."""

    key: str
    plan: SpectralPlan
    compute: Callable[[EngineInput], FeatureMatrix]

    def count(self, rows: int) -> int:
        return self.plan.frame_count(rows)

    def width(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.plan.columns,)

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        (low, high), count = self.plan.samples_of(first, stop), source.shape[0]
        samples = np.ascontiguousarray(read_rows(source, low, min(high, count)))
        window = Excerpt(first, low, count)
        return self.compute(EngineInput(self.key, samples, self.plan, stop - first, window))


def _of_pitch(plan: SpectralPlan, input_rate: int) -> Pipeline | None:
    if not (options := plan.options.pitch):
        return None
    from featkit._frontend.pitch.pipeline import PitchPipeline

    try:
        return PitchPipeline(options, input_rate, plan if plan.options.exact_pitch_frames else None)
    except OptionError as error:
        hint = "Change that in --pitch-config or --pitch-options."
        raise OptionError(f"for the pitch, {error.message}", hint, ["pitch_options"]) from None


def _window(plan: SpectralPlan) -> tuple[int, int | None]:
    """The frames that --pad-to gives, and the most samples that fit."""
    samples = round(plan.options.pad_to * plan.rate)
    is_silence = plan.options.pad_with == "silence"
    if not (frames := max(plan.frame_count(samples), 0 if is_silence else samples // plan.shift)):
        raise OptionError("--pad-to is less than a frame", "It is in seconds.", ["pad_to"])
    return frames, samples if is_silence else plan.most_samples(frames)
