"""A front end for audio at one rate: steps on the samples, an engine's plan, steps on frames."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from featkit import _limits as limits
from featkit._features import transforms
from featkit._features.batches import Backend
from featkit._features.cpu import backend as cpu
from featkit._features.options import FeatureOptions
from featkit._features.plan import Clip, Matrix, Plan, Samples, Window, make_plan
from featkit._features.resample import RESAMPLERS
from featkit._features.steps import Step, Stepped
from featkit._native.arena import Arena
from featkit._options.declare import OptionError
from featkit._rows import Array, Rows, rows_of, whole


class Pipeline:
    def __init__(self, options: FeatureOptions, input_rate: int) -> None:
        self.options, self.input_rate, self.columns = options, input_rate, options.columns
        self.plan = plan = make_plan(options, rate := _working_rate(options, input_rate))
        self.frame_seconds = plan.shift * options.stack_shift / rate
        padded, self.longest = _window(plan) if options.pad_to else (0, None)
        if self.longest is not None:  # in samples of the input
            self.longest = self.longest * input_rate // rate
        self.before, self.after = [*self._on_samples()], self._on_frames(padded)
        self.is_plain = not (self.before or self.after)
        # The most memory that a sample of the input comes to, as samples or as features.
        columns = max(plan.columns, self.columns / options.stack_shift)
        self.bytes_a_sample = max(
            2.0, 4 * max(columns / plan.shift, bool(self.before)) * rate / input_rate
        )
        self._least_bytes = 4 * padded * columns

    def _on_samples(self) -> Iterator[Step]:
        options, plan = self.options, self.plan
        if plan.rate != self.input_rate:
            yield RESAMPLERS[options.resampler](self.input_rate, plan.rate)
        if options.preemphasis_coefficient != plan.preemphasis:
            yield transforms.Emphasis(options.preemphasis_coefficient)
        if options.pad_to and options.pad_with == "silence":
            total, quiet = round(options.pad_to * plan.rate), 2 * (plan.fft_length + plan.shift)
            yield transforms.Silence(total, total if options.dither else quiet)

    def _on_frames(self, padded: int) -> list[Step]:
        options, steps = self.options, list[Step]()
        size, shift = options.stack_frames, options.stack_shift
        lost = {"none": None, "sample": 1, "population": 0}[options.unit_variance]
        if options.dynamic_range:
            steps.append(transforms.Floor(options.dynamic_range))
        first_to_count = len(steps)
        if options.subtract_mean or lost is not None:
            offsets = options.variance_offset, options.deviation_offset
            steps.append(transforms.Standardised(options.subtract_mean, lost, *offsets))
        if padded and options.pad_with == "zeros":
            steps.append(transforms.Padding(padded, repeats=False))
        if size * shift > 1:
            is_centred = options.stack_edges == "repeat"
            edges = ((size - 1) // 2, None) if is_centred else (0, options.stack_fill)
            steps.append(transforms.Stacked(size, shift, *edges))
        counts_frames = len(steps) > first_to_count
        if (numbers := options.value_shift + options.value_scale) != (0, 1):
            if steps and not counts_frames and len(numbers) == 2:
                steps[0] = transforms.Floor(options.dynamic_range, *numbers)
            else:
                steps.append(transforms.Affine(options.value_shift, options.value_scale))
        if padded and options.pad_with == "silence":  # As late as can be, which spares work on it.
            place = first_to_count if counts_frames else len(steps)
            steps.insert(place, transforms.Padding(padded, repeats=True))
        return steps

    def frame_count(self, samples: int) -> int:
        """The rows that so many samples of the input give, if they are not too long."""
        if self.is_plain or not samples:
            return self.plan.frame_count(samples)
        for step in self.before:
            samples = step.count(samples)
        if frames := self.plan.frame_count(samples):
            for step in self.after:
                frames = step.count(frames)
        return frames

    def weigh(self, samples: int) -> float:
        """About the most bytes that they come to."""
        return samples * self.bytes_a_sample + self._least_bytes

    def fills_a_frame(self, samples: int) -> bool:
        """Without any padding."""
        return bool(self.plan.frame_count(-(-samples * self.plan.rate // self.input_rate)))

    def excess(self, samples: int) -> str:
        """Why so many are too long, or nothing. It starts with a verb."""
        if self.longest is None or samples <= self.longest:
            return ""
        seconds, window = samples / self.input_rate, self.options.pad_to
        return f"is {seconds:.7g} s long, past the window of {window:g} s"

    def clip(self, key: str, samples: Samples) -> Clip:
        """For a back end, whose matrix goes to `finish`. It must give a frame."""
        for step in self.before:
            samples = step.whole(samples)
        return Clip(key, samples, self.plan, self.plan.frame_count(len(samples)))

    def finish(self, matrix: Matrix) -> Matrix:
        for step in self.after:
            matrix = step.whole(matrix)
        return matrix

    def on_cpu(self, key: str, samples: Samples, out: Matrix) -> None:
        """The bits of `clip` and `finish`, with as few copies as can be."""
        if self.options.stack_frames * self.options.stack_shift > 1:
            out[:] = self.finish(cpu.features(self.clip(key, samples)))
            return
        clips = self._clips(key, samples)
        cpu.fill(clips, rows := out[: sum([clip.frames for clip in clips])])
        for step in self.after:
            if isinstance(step, transforms.Padding):
                step.complete(out, len(rows))
                rows = out
            else:
                step.whole(rows)  # in place

    def _clips(self, key: str, samples: Samples) -> list[Clip]:
        """Only the frames that reach into the silence are taken from a copy that has it."""
        plan = self.plan
        for step in self.before:
            if isinstance(step, transforms.Silence):
                count = step.count(len(samples))
                frames = plan.frame_count(count)
                inside = min(frames - 1, (len(samples) - 3 * plan.fft_length - 32) // plan.shift)
                if inside > 0:
                    low = plan.samples_of(inside, frames)[0]
                    end = step.read(samples, low, count), plan, frames - inside
                    start = Clip(key, samples, plan, inside, Window(0, 0, count))
                    return [start, Clip(key, *end, Window(inside, low, count))]
            samples = step.whole(samples)
        return [Clip(key, samples, plan, plan.frame_count(len(samples)))]

    def long(self, key: str, samples: Samples | Rows, backend: Backend) -> Matrix | Rows:
        """Computed when they are read, a window at a time."""

        def compute(clip: Clip) -> Matrix:
            return backend.compute([clip], Arena())[0]

        if not backend.takes_windows:
            return self.finish(compute(self.clip(key, whole(samples))))
        rows: Array | Rows = samples
        for step in (*self.before, _Frames(key, self.plan, compute), *self.after):
            rows = Stepped(step, rows, self.weigh(samples.shape[0]) / backend.batch_bytes)
        return rows


make_pipeline = functools.lru_cache(maxsize=256)(Pipeline)


@dataclass(repr=False, eq=False)
class _Frames(Step):
    """An engine's work on a long utterance."""

    key: str
    plan: Plan
    compute: Callable[[Clip], Matrix]

    def count(self, rows: int) -> int:
        return self.plan.frame_count(rows)

    def width(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.plan.columns,)

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        (low, high), count = self.plan.samples_of(first, stop), source.shape[0]
        samples = np.ascontiguousarray(rows_of(source, low, min(high, count)))
        window = Window(first, low, count)
        return self.compute(Clip(self.key, samples, self.plan, stop - first, window))


def _working_rate(options: FeatureOptions, input_rate: int) -> int:
    if not limits.LOWEST_RATE <= input_rate <= limits.HIGHEST_RATE:
        raise OptionError(
            f"the sample rate is {input_rate} Hz, "
            f"and must be {limits.LOWEST_RATE} to {limits.HIGHEST_RATE} Hz"
        )
    wanted = options.sample_frequency or input_rate
    down = wanted < input_rate
    if wanted != input_rate and not (options.allow_downsample if down else options.allow_upsample):
        raise OptionError(
            f"the sample rate is {input_rate} Hz, but --sample-frequency is {wanted}",
            f"Resample with --allow-{'down' if down else 'up'}sample, "
            "or keep each file's rate with --sample-frequency=auto.",
        )
    return wanted


def _window(plan: Plan) -> tuple[int, int | None]:
    """The frames that --pad-to gives, and the most samples that fit."""
    samples = round(plan.options.pad_to * plan.rate)
    is_silence = plan.options.pad_with == "silence"
    if not (frames := max(plan.frame_count(samples), 0 if is_silence else samples // plan.shift)):
        raise OptionError("--pad-to is less than a frame", "It is in seconds.", ["pad_to"])
    return frames, samples if is_silence else plan.most_samples(frames)
