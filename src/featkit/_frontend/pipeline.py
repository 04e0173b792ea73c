"""Pipelines: a front end made ready for audio at one sample rate.

Every route from samples to features, whether a command, a dataset, a stream or a torch module,
takes its stages from a `Pipeline`:

    samples -> sample_steps -> engine -> frame_steps -> then_steps -> features

`sample_steps` resample, pre-emphasise or pad the audio. An engine turns samples into frames, as
the `plan` says. `frame_steps` normalise, pad or stack those, and `then_steps` come from `--then`.

This module has the interface. `spectral.py` and `pitch/pipeline.py` implement it, and
`make_pipeline` in `settings.py` chooses between them.
"""

from featkit import _limits as limits
from featkit._engines.plan import Backend, EngineInput, FeatureMatrix, Samples
from featkit._errors import UsageError
from featkit._frontend.kinds import FeatureOptions
from featkit._frontend.plan import SpectralPlan
from featkit._frontend.steps.base import Step
from featkit._frontend.steps.resample import RESAMPLERS
from featkit._options.declare import OptionError
from featkit._rows import Rows

FLOAT_BYTES = 4
_INT16_BYTES = 2.0


class Pipeline:
    """The stages that turn one utterance into features. Any thread may use it.

    There are three ways to run them, which give the same bits:

    - `engine_input`, an engine, and then `after_engine`. This lets a job batch the engine's work.
    - `compute_into`, for one utterance on the CPU.
    - `compute_long`, for an utterance that should not be in memory all at once.

    In all three, `key` seeds the dither and finds the utterance in the table of any step.
    """

    is_engine_only = False  # True if there is no step at all, before the engine or after it
    ends_in_repeats = False  # True if the last step pads by repeating a frame, as Whisper's does
    max_samples: int | None = None  # the longest input that fits the window of --pad-to
    frame_seconds: float  # from one row of features to the next
    bytes_per_sample: float  # the most memory that any stage takes for a sample of the input
    _padding_bytes = 0.0  # what the frames of --pad-to take, however short the input is

    def __init__(self, options: FeatureOptions, input_rate: int) -> None:
        self.options = options
        self.columns = options.columns
        self.input_rate = input_rate
        self.rate = _working_rate(options, input_rate)  # after any resampling
        self.sample_steps: list[Step] = []
        self.frame_steps: list[Step] = []
        self.then_steps = options.then_steps
        if self.rate != input_rate:
            self.sample_steps.append(RESAMPLERS[options.resampler](input_rate, self.rate))
        # False if the number of frames depends on the values, as with select-voiced-frames.
        self.is_counted = all(parsed.step.is_counted for parsed in self.then_steps)

    def _set_frame_size(self, seconds: float, peak_values_per_row: float) -> None:
        """Work out `frame_seconds` and `bytes_per_sample`, once a subclass has made its steps.

        Before `then_steps`, rows are `seconds` apart, and no stage holds more than
        `peak_values_per_row` values for one of them.
        """
        most_values_per_second = peak_values_per_row / seconds
        columns = self.options.columns_before_then
        for parsed in self.then_steps:
            seconds *= parsed.step.pace
            columns = parsed.columns(columns)
            most_values_per_second = max(most_values_per_second, columns / seconds)
        if self.sample_steps:  # They make a copy of the samples as floats.
            most_values_per_second = max(most_values_per_second, self.rate)
        self.frame_seconds = seconds
        most_bytes_per_second = FLOAT_BYTES * most_values_per_second
        self.bytes_per_sample = max(_INT16_BYTES, most_bytes_per_second / self.input_rate)

    @property
    def plan(self) -> SpectralPlan:
        """The engine's share of the work, for callers that run an engine themselves."""
        raise NotImplementedError

    def warning(self) -> str:
        """Say what is legal about the options but probably not meant, or return ""."""
        return ""

    def frame_count(self, samples: int) -> int:
        """The number of rows for so many samples of input, which must fit any `max_samples`.

        Unless the pipeline `is_counted`, this is only an upper bound.
        """
        frames = self._frame_count_before_then_steps(samples)
        for parsed in self.then_steps:
            frames = parsed.step.count(frames) if frames else 0
        return frames

    def _frame_count_before_then_steps(self, samples: int) -> int:
        raise NotImplementedError

    def fills_a_frame(self, samples: int) -> bool:
        """Whether so many samples of input would give a frame without the help of --pad-to."""
        return bool(self._frame_count_before_then_steps(samples))

    def estimate_bytes(self, samples: int) -> float:
        """About the most memory that any stage takes for so many samples of input."""
        return samples * self.bytes_per_sample + self._padding_bytes

    def why_too_long(self, samples: int) -> str:
        """Return "" if so many samples fit, or else a reason to put after the audio's name."""
        if self.max_samples is None or samples <= self.max_samples:
            return ""
        seconds = samples / self.input_rate
        return f"is {seconds:.7g} s long, past the window of {self.options.pad_to:g} s"

    def engine_input(self, key: str, samples: Samples) -> EngineInput | None:
        """Run the steps before the engine, on enough samples for at least one frame.

        The result is None if there is no work for an engine, as with pitch.
        """
        return None

    def after_engine(
        self, key: str, samples: Samples, matrix: FeatureMatrix | None
    ) -> FeatureMatrix:
        """Run the steps after the engine on its `matrix`, which they may overwrite.

        `samples` are those that `engine_input` was given. Pitch is tracked in them.
        """
        raise NotImplementedError

    def after_engine_lazily(self, matrix: FeatureMatrix) -> Rows:
        """`after_engine` for a pipeline that `ends_in_repeats`, without making those repeats."""
        raise NotImplementedError

    def compute_into(self, key: str, samples: Samples, out: FeatureMatrix) -> int:
        """Compute on the CPU into `out`, which has `frame_count` rows. Return how many are used."""
        raise NotImplementedError

    def compute_long(
        self, key: str, samples: Samples | Rows, backend: Backend
    ) -> FeatureMatrix | Rows:
        """Return features that, as far as possible, are computed in blocks as they are read."""
        raise NotImplementedError


def pitch_unsupported_error() -> UsageError:
    return UsageError(
        "pitch is tracked on the CPU and over a whole utterance, so not in a stream, a graph or a "
        "tensor on a GPU or with a gradient",
        "Call the front end on each utterance.",
    )


def _working_rate(options: FeatureOptions, input_rate: int) -> int:
    """The rate at which features are computed. Resampling to it needs the user's permission."""
    if not limits.LOWEST_RATE <= input_rate <= limits.HIGHEST_RATE:
        raise OptionError(
            f"the sample rate is {input_rate} Hz, "
            f"and must be {limits.LOWEST_RATE} to {limits.HIGHEST_RATE} Hz"
        )
    rate = options.sample_frequency or input_rate
    is_downsampled = rate < input_rate
    is_allowed = options.allow_downsample if is_downsampled else options.allow_upsample
    if rate != input_rate and not is_allowed:
        has_auto = options.fields()["sample_frequency"].default is None  # A spectrogram has not.
        same_rate = "auto" if has_auto else input_rate
        raise OptionError(
            f"the sample rate is {input_rate} Hz, but --sample-frequency is {rate}",
            f"Resample with --allow-{'down' if is_downsampled else 'up'}sample, "
            f"or keep each file's rate with --sample-frequency={same_rate}.",
        )
    return rate
