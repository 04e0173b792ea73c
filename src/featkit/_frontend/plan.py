"""An engine's work, from samples at one rate to a row for each frame. All engines lower this."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from featkit import _limits as limits
from featkit._frontend.kinds import MfccOptions, PlpOptions, SpectralOptions, SpectrogramOptions
from featkit._frontend.mel import MelFilter, mel_filters
from featkit._frontend.options import EPSILON, LEAST_FLOOR, LOG_SCALES
from featkit._options.declare import OptionError

if TYPE_CHECKING:
    from torch import Tensor

Samples = NDArray[np.int16] | NDArray[np.float32]
FeatureMatrix = NDArray[np.float32]
Count = TypeVar("Count", int, "Tensor", NDArray[np.int64])


class Logarithm(NamedTuple):
    """scale * ln(max(x + offset, floor))"""

    offset: float = 0.0
    floor: float = EPSILON
    scale: float = 1.0


class SpectralPlan:
    def __init__(self, options: SpectralOptions, rate: int) -> None:
        self.options, self.rate = options, rate
        self.length, self.fft_length = _frame_length(options, rate), fft_length(options, rate)
        self.shift = options.hop_length or _in_samples(options.frame_shift, rate)
        if self.shift < 1:
            raise OptionError(
                f"a shift of {options.frame_shift:g} ms is less than a sample at {rate} Hz",
                "Change --frame-shift, which is in milliseconds.",
                ["frame_shift", "sample_frequency"],
            )
        self.first_sample, self._surplus = self._framing()
        self.edges = options.edges or ("mirror" if options.framing == "kaldi" else "reflect")
        self.preemphasis = options.preemphasis_coefficient * (options.preemphasis_scope == "frame")
        self.window = _window(options, self.length)
        # With no filters, a row is the transform itself.
        self.filters = _filters(options, rate, self.fft_length)
        self.energy_floor = max(options.energy_floor, EPSILON)
        self.log: Logarithm | None = None
        self.dct: NDArray[np.float64] | None = None  # (rows, filters)
        # If there are any, the logarithm is undone before the DCT, which then gives an
        # autocorrelation. A row is the cepstra of its linear prediction, times these.
        self.gains: tuple[float, ...] = ()
        if isinstance(options, PlpOptions):
            self.log, self.dct = (
                Logarithm(0, LEAST_FLOOR, options.compress_factor),
                _inverse(options),
            )
            self.gains = tuple((options.cepstral_scale * _lifter(options)).tolist())
        elif options.use_log_fbank:
            floor, scale = max(options.log_floor, LEAST_FLOOR), LOG_SCALES[options.log_base]
            self.log = Logarithm(options.log_offset, floor, scale)
            self.dct = _dct(options) if isinstance(options, MfccOptions) else None
        # One column may stand apart, first or last: the energy, or else the zeroth cepstrum.
        apart = options.use_energy or self.dct is not None
        self.columns = options.frame_columns
        self.mel_column = int(apart and not options.htk_compat)  # where the others start
        self.energy_column = self.columns - 1 if options.htk_compat else 0

    def _framing(self) -> tuple[int, int]:
        """Where the first frame starts, and how many samples count beside those that there are."""
        options, shift, size = self.options, self.shift, self.fft_length
        if options.framing != "kaldi":  # The window lies in the middle of its FFT.
            more = {"center": size, "same": max(0, size - shift), "valid": 0}[options.framing] // 2
            first, surplus = (size - self.length) // 2 - more, 2 * more - size + shift
        elif options.snip_edges:
            first, surplus = 0, shift - self.length
        else:
            first, surplus = shift // 2 - self.length // 2, shift // 2
        return first, surplus - shift * options.drop_last_frame

    def frame_count(self, samples: int) -> int:
        return max(0, (samples + self._surplus) // self.shift) if samples else 0

    def unclipped_frame_count(self, samples: Count) -> Count:
        return (samples + self._surplus) // self.shift

    def most_samples(self, frames: int) -> int:
        return (frames + 1) * self.shift - self._surplus - 1

    def samples_of(self, first_frame: int, stop_frame: int) -> tuple[int, int]:
        """A range that holds all that these frames read or mirror, and any gap after them."""
        margin = self.length + 8  # The CPU kernel reads whole tiles.
        first, stop = (
            self.first_sample + frame * self.shift for frame in (first_frame, stop_frame)
        )
        return max(0, first - margin) if first_frame else 0, stop + self.length + margin

    def warning(self) -> str:
        """What is legal about these options but probably not meant, if anything."""
        return " ".join(self._oddities())

    def _oddities(self) -> Iterator[str]:
        options, rate = self.options, self.rate
        empty = sum(not len(filter.weights) for filter in self.filters)
        if empty and not getattr(options, "allow_empty_filters", False):
            yield (
                f"{empty} of the {len(self.filters)} mel filters cover no FFT bin at {rate} Hz, "
                "so their columns are constant. Fewer bins or a longer frame would fill them."
            )
        for name, count, other in [
            ("frame_length", self.length, "win-length"),
            ("frame_shift", self.shift, "hop-length"),
        ]:
            time = getattr(options, name)
            if time != options.fields()[name].default and time * rate / 1000 - count > 0.5 + 1e-9:
                yield (
                    f"{time:g} ms is {count} samples at {rate} Hz, since Kaldi rounds down. "
                    f"For {count + 1}, give --{other} {count + 1} and --sample-frequency."
                )


make_plan = functools.lru_cache(maxsize=256)(SpectralPlan)


class Excerpt(NamedTuple):
    """Where a clip lies in a long utterance, at whose ends alone the samples are mirrored."""

    first_frame: int
    first_sample: int
    samples: int  # in all of the utterance


class EngineInput(NamedTuple):
    """One channel of one utterance, or a window of it, ready for a back end."""

    key: str
    samples: Samples  # contiguous, at the plan's rate; int16, or float32 with full scale at ±1
    plan: SpectralPlan
    frames: int
    window: Excerpt | None = None


def _in_samples(milliseconds: float, rate: int) -> int:
    # Kaldi holds the option in float32 and truncates. At 22,050 Hz a minute then has 6,012 frames.
    return int(rate * 0.001 * float(np.float32(milliseconds)))


def _frame_length(options: SpectralOptions, rate: int) -> int:
    return options.win_length or _in_samples(options.frame_length, rate)


def fft_length(options: SpectralOptions, rate: int) -> int:
    length, at_rate = _frame_length(options, rate), f"at {rate} Hz"
    if not 2 <= length <= limits.FRAME_SAMPLES:
        raise OptionError(
            f"a frame of {options.frame_length:g} ms is {length} samples {at_rate}, "
            f"and must be 2 to {limits.FRAME_SAMPLES}",
            "Change --frame-length, which is in milliseconds.",
            ["frame_length", "sample_frequency"],
        )
    if size := options.n_fft:
        if size < length or size % 2:
            raise OptionError(
                f"--n-fft must be even and at least a frame, {length} samples {at_rate}",
                "Change it, or --win-length.",
                ["n_fft", "win_length", "frame_length"],
            )
        return size
    if options.round_to_power_of_two:
        return 1 << (length - 1).bit_length()
    if length % 2:
        raise OptionError(
            f"a frame is {length} samples {at_rate}, and Kaldi's FFT has no odd lengths",
            "Change --frame-length, or use --round-to-power-of-two=true.",
            ["round_to_power_of_two", "frame_length"],
        )
    return length


def _filters(options: SpectralOptions, rate: int, size: int) -> list[MelFilter]:
    if isinstance(options, SpectrogramOptions):
        bins = () if options.return_raw_fft else range(1, size // 2 + 1)
        return [MelFilter(each, np.ones(1)) for each in bins]
    return mel_filters(options, rate, size, as_heard=isinstance(options, PlpOptions))


def _lifter(options: MfccOptions | PlpOptions) -> NDArray[np.float64]:
    lifter = options.cepstral_lifter
    return 1 + lifter / 2 * np.sin(np.pi * np.arange(options.num_ceps) / (lifter or 1))


def _inverse(options: PlpOptions) -> NDArray[np.float64]:
    """The inverse transform of an even spectrum whose end bins come again at 0 Hz and Nyquist."""
    steps = options.num_mel_bins + 1
    cosines = np.cos(np.pi / steps * np.outer(range(options.lpc_order + 1), range(steps + 1)))
    cosines[:, [1, -2]] += cosines[:, [0, -1]] / 2
    return np.asarray(cosines[:, 1:-1] / steps)


def _dct(options: MfccOptions) -> NDArray[np.float64]:
    """(cepstra, mel bins), with the lifter."""
    bins, order = options.num_mel_bins, np.arange(options.num_ceps)
    scales = np.sqrt(2 / bins) * _lifter(options)
    if not options.htk_compat:  # HTK's transform is not orthonormal.
        scales[0] /= np.sqrt(2)
    return np.asarray(
        scales[:, None] * np.cos(np.pi / bins * np.outer(order, np.arange(bins) + 0.5))
    )


def _window(options: SpectralOptions, length: int) -> NDArray[np.float64]:
    angle = np.linspace(0, 2 * np.pi, length, not options.periodic_window, dtype=np.float64)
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
