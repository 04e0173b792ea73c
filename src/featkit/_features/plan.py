"""Everything that follows from the options and a sample rate. All back ends share it."""

import dataclasses
import functools
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from featkit import _limits as limits
from featkit._features.mel import mel_filters
from featkit._features.options import FeatureOptions, FrameOptions, MfccOptions
from featkit._options.declare import OptionError

if TYPE_CHECKING:
    from torch import Tensor

EPSILON = 2.0**-23  # Kaldi's floor under every logarithm

Samples = NDArray[np.int16] | NDArray[np.float32]
Matrix = NDArray[np.float32]
Count = TypeVar("Count", int, "Tensor", NDArray[np.int64])


class Plan:
    def __init__(self, options: FeatureOptions, input_rate: int) -> None:
        self.options = options
        self.input_rate = input_rate
        self.rate = _working_rate(options, input_rate)
        self.length = _in_samples(options.frame_length, self.rate)
        self.shift = _in_samples(options.frame_shift, self.rate)
        self.fft_length = self._checked_fft_length()
        self.first_sample = 0 if options.snip_edges else self.shift // 2 - self.length // 2
        self.window = _window(options, self.length)
        self.filters = mel_filters(options, self.rate, self.fft_length)
        self.energy_floor = max(options.energy_floor, EPSILON)
        self.dct = _dct(options) if isinstance(options, MfccOptions) else None
        # One column may stand apart, first or last: the energy, or else the zeroth cepstrum.
        apart = options.use_energy or self.dct is not None
        self.columns = options.columns
        self.mel_column = int(apart and not options.htk_compat)  # where the others start
        self.energy_column = self.columns - 1 if options.htk_compat else 0
        # The most memory that a sample of the input comes to, as samples or as features.
        floats = max(self.columns / self.shift, self.rate != input_rate) * self.rate / input_rate
        self.bytes_a_sample = max(2.0, 4 * floats)

    def resampled_count(self, input_samples: Count) -> Count:
        return -(-input_samples * self.rate // self.input_rate)

    def frame_count(self, input_samples: int) -> int:
        return max(0, self.unclipped_frame_count(input_samples))

    def unclipped_frame_count(self, input_samples: Count) -> Count:
        count = self.resampled_count(input_samples)
        if self.options.snip_edges:
            return (count - self.length) // self.shift + 1
        return (count + self.shift // 2) // self.shift

    def samples_of(self, first_frame: int, stop_frame: int) -> tuple[int, int]:
        """A range that holds all that these frames read or mirror, and any gap after them."""
        margin = self.length + 8  # The CPU kernel reads whole tiles.
        first, stop = (
            self.first_sample + frame * self.shift for frame in (first_frame, stop_frame)
        )
        return max(0, first - margin) if first_frame else 0, stop + self.length + margin

    @property
    def bare(self) -> "Plan":
        """The part that is an engine's work: no resampling, and no mean to subtract."""
        return make_plan(dataclasses.replace(self.options, subtract_mean=False), self.rate)

    def warning(self) -> str:
        """What is legal about these options but probably not meant, if anything."""
        empty = sum(not len(filter.weights) for filter in self.filters)
        if not empty:
            return ""
        return (
            f"{empty} of the {len(self.filters)} mel filters cover no FFT bin at {self.rate} Hz, "
            "so their columns are constant. Fewer bins or a longer frame would fill them."
        )

    def _checked_fft_length(self) -> int:
        at_rate = f"at {self.rate} Hz"
        if not 2 <= self.length <= limits.FRAME_SAMPLES:
            raise OptionError(
                f"a frame of {self.options.frame_length:g} ms is {self.length} samples {at_rate}, "
                f"and must be 2 to {limits.FRAME_SAMPLES}",
                "Change --frame-length, which is in milliseconds.",
                ["frame_length", "sample_frequency"],
            )
        if self.shift < 1:
            raise OptionError(
                f"a shift of {self.options.frame_shift:g} ms is less than a sample {at_rate}",
                "Change --frame-shift, which is in milliseconds.",
                ["frame_shift", "sample_frequency"],
            )
        if self.options.round_to_power_of_two:
            return 1 << (self.length - 1).bit_length()
        if self.length % 2:
            raise OptionError(
                f"a frame is {self.length} samples {at_rate}, and Kaldi's FFT has no odd lengths",
                "Change --frame-length, or use --round-to-power-of-two=true.",
                ["round_to_power_of_two", "frame_length"],
            )
        return self.length


make_plan = functools.lru_cache(maxsize=256)(Plan)


class Window(NamedTuple):
    """Where a clip lies in a long utterance, at whose ends alone the samples are mirrored."""

    first_frame: int
    first_sample: int
    samples: int  # in all of the utterance


class Clip(NamedTuple):
    """One channel of one utterance, or a window of it, ready for a back end."""

    key: str
    samples: Samples  # contiguous; int16, or float32 with full scale at ±1
    plan: Plan
    frames: int
    window: Window | None = None


def _working_rate(options: FrameOptions, input_rate: int) -> int:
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


def _in_samples(milliseconds: float, rate: int) -> int:
    # Kaldi holds the option in float32 and truncates. At 22,050 Hz a minute then has 6,012 frames.
    return int(rate * 0.001 * float(np.float32(milliseconds)))


def _dct(options: MfccOptions) -> NDArray[np.float64]:
    """(cepstra, mel bins), with the lifter."""
    bins, lifter, order = options.num_mel_bins, options.cepstral_lifter, np.arange(options.num_ceps)
    scales = np.sqrt(2 / bins) * (1 + lifter / 2 * np.sin(np.pi * order / (lifter or 1)))
    if not options.htk_compat:  # HTK's transform is not orthonormal.
        scales[0] /= np.sqrt(2)
    return np.asarray(
        scales[:, None] * np.cos(np.pi / bins * np.outer(order, np.arange(bins) + 0.5))
    )


def _window(options: FrameOptions, length: int) -> NDArray[np.float64]:
    angle = np.linspace(0, 2 * np.pi, length, dtype=np.float64)
    cosine = np.cos(angle)
    windows = {
        "povey": (0.5 - 0.5 * cosine) ** 0.85,
        "hamming": 0.54 - 0.46 * cosine,
        "hanning": 0.5 - 0.5 * cosine,
        "rectangular": np.ones(length),
        "sine": np.sin(angle / 2),
        "blackman": options.blackman_coeff
        - 0.5 * cosine
        + (0.5 - options.blackman_coeff) * np.cos(2 * angle),
    }
    return np.asarray(windows[options.window_type], np.float64)
