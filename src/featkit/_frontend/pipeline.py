"""A front end for audio at one rate: steps on the samples, then frames, then steps on those."""

import functools

from featkit import _limits as limits
from featkit._engines.plan import Backend
from featkit._errors import UsageError
from featkit._frontend.kinds import FeatureOptions, PitchOptions
from featkit._frontend.plan import EngineInput, FeatureMatrix, Samples, SpectralPlan
from featkit._frontend.steps.base import Step
from featkit._frontend.steps.resample import RESAMPLERS
from featkit._options.declare import OptionError
from featkit._rows import Rows


class Pipeline:
    is_plain = False  # whether it is all an engine's work
    longest: int | None = None  # in samples of the input
    _least_bytes = 0.0

    def __init__(self, options: FeatureOptions, input_rate: int) -> None:
        self.options, self.input_rate, self.columns = options, input_rate, options.columns
        self.rate, self.links = _working_rate(options, input_rate), options.links
        self.before: list[Step] = []
        self.after: list[Step] = []  # and then the links
        if self.rate != input_rate:
            self.before.append(RESAMPLERS[options.resampler](input_rate, self.rate))
        self.is_counted = all(link.step.is_counted for link in self.links)

    def _measure(self, seconds: float, columns: float) -> None:
        """From the time between rows before the links, and the most columns in that time."""
        most, columns = columns / seconds, self.options.columns_before_then
        for link in self.links:
            seconds, columns = seconds * link.step.pace, link.columns(int(columns))
            most = max(most, columns / seconds)
        self.frame_seconds = seconds
        # The most memory that a sample of the input comes to, as samples or as features.
        self.bytes_per_sample = max(
            2.0, 4 * max(most, self.rate * bool(self.before)) / self.input_rate
        )

    @property
    def plan(self) -> SpectralPlan:
        """For what runs an engine itself."""
        raise NotImplementedError

    def warning(self) -> str:
        """What is legal about the options but probably not meant, if anything."""
        return ""

    def frame_count(self, samples: int) -> int:
        """The rows that so many samples of the input give, if they are not too long.

        Unless it `is_counted`, there may be fewer.
        """
        frames = self._frame_count_before_then(samples)
        for link in self.links:
            frames = frames and link.step.count(frames)
        return frames

    def _frame_count_before_then(self, samples: int) -> int:
        raise NotImplementedError

    def fills_a_frame(self, samples: int) -> bool:
        """Without any padding."""
        return bool(self._frame_count_before_then(samples))

    def weigh(self, samples: int) -> float:
        """About the most bytes that they come to."""
        return samples * self.bytes_per_sample + self._least_bytes

    def excess(self, samples: int) -> str:
        """Why so many are too long, or nothing. It starts with a verb."""
        if self.longest is None or samples <= self.longest:
            return ""
        seconds, window = samples / self.input_rate, self.options.pad_to
        return f"is {seconds:.7g} s long, past the window of {window:g} s"

    def clip(self, key: str, samples: Samples) -> EngineInput | None:
        """Any work for a back end, whose matrix goes to `finish`. They must give a frame."""
        return None

    def finish(self, key: str, samples: Samples, matrix: FeatureMatrix | None) -> FeatureMatrix:
        raise NotImplementedError

    def on_cpu(self, key: str, samples: Samples, out: FeatureMatrix) -> int:
        """The bits of `clip` and `finish`, in as many of the rows as it returns."""
        raise NotImplementedError

    def long(self, key: str, samples: Samples | Rows, backend: Backend) -> FeatureMatrix | Rows:
        """As far as can be, computed when they are read, a window at a time."""
        raise NotImplementedError


def make_pipeline(options: FeatureOptions, input_rate: int) -> Pipeline:
    """One that was kept must not bring along a table that was opened earlier."""
    make = _made.__wrapped__ if any(link.table for link in options.links) else _made
    return make(options, input_rate)


@functools.lru_cache(maxsize=256)
def _made(options: FeatureOptions, input_rate: int) -> Pipeline:
    if isinstance(options, PitchOptions):
        from featkit._frontend.pitch.pipeline import PitchPipeline

        return PitchPipeline(options, input_rate)
    from featkit._frontend.spectral import SpectralPipeline

    return SpectralPipeline(options, input_rate)


def pitch_unsupported_error() -> UsageError:
    return UsageError(
        "pitch is tracked on the CPU and over a whole utterance, so not in a stream, a graph or a "
        "tensor on a GPU or with a gradient",
        "Call the front end on each utterance.",
    )


def _working_rate(options: FeatureOptions, input_rate: int) -> int:
    if not limits.LOWEST_RATE <= input_rate <= limits.HIGHEST_RATE:
        raise OptionError(
            f"the sample rate is {input_rate} Hz, "
            f"and must be {limits.LOWEST_RATE} to {limits.HIGHEST_RATE} Hz"
        )
    wanted = options.sample_frequency or input_rate
    down = wanted < input_rate
    if wanted != input_rate and not (options.allow_downsample if down else options.allow_upsample):
        own = "auto" if options.fields()["sample_frequency"].default is None else input_rate
        raise OptionError(
            f"the sample rate is {input_rate} Hz, but --sample-frequency is {wanted}",
            f"Resample with --allow-{'down' if down else 'up'}sample, "
            f"or keep each file's rate with --sample-frequency={own}.",
        )
    return wanted
