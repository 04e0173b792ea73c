"""The tracker's sizes and tables, for audio at one rate.

A frame's score at a lag is its normalised cross-correlation (NCCF) with the signal so much later.
It is measured at whole lags, and interpolated to the candidates, which lie in a geometric series.
"""

import math
from array import array
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from featkit import _limits as limits
from featkit._frontend.kinds import PitchOptions
from featkit._frontend.plan import SpectralPlan
from featkit._frontend.steps.resample import LowPassResampler
from featkit._jit.arena import address_of, aligned_bytes
from featkit._options.declare import OptionError
from featkit._rows import Array

WIDTH = 16  # values in a vector, on any processor
GROUP = 2 * WIDTH  # candidates whose best predecessors are looked for together
_LONGEST_LAG = 2048
_NEVER = 1e30  # the cost of a candidate that only fills its group


class PitchKernelShape(NamedTuple):
    """All that is fixed when the kernels are compiled."""

    length: int
    first_lag: int
    lags: int  # that are measured, in whole vectors
    states: int  # candidates, in whole groups
    height: int  # lags that one vector of candidates is interpolated from

    @property
    def reach(self) -> int:
        """The samples that are read for a frame."""
        return whole_vectors(self.length + self.first_lag + self.lags)

    @property
    def posts(self) -> int:
        """Vectors for the first candidate of each group, and the very last."""
        return whole_vectors(self.states // GROUP + 1) // WIDTH


class PitchTable(IntEnum):
    """The int64 addresses that describe a plan. All but the first are of float32."""

    BAND_STARTS = 0  # for each vector of candidates, the first lag that it is interpolated from
    BANDS = 1  # and its weights for each lag from there
    IN_FRAME = 2  # 1 for each sample of a frame, then 0
    LAG_SHARES = 3  # what gives the mean over the lags
    BASE_COSTS = 4
    SOFT_COSTS = 5  # by which a long lag's score counts less
    PENALTIES = 6  # of a change by each number of candidates, from minus `states`
    POST_PENALTIES = 7  # for each predecessor, of the change to each post
    HERTZ = 8


def whole_vectors(count: int) -> int:
    return count + -count % WIDTH


class PitchPlan:
    def __init__(
        self, options: PitchOptions, rate: int, beside: SpectralPlan | None = None
    ) -> None:
        """`beside` is the plan of other features, whose frames the pitch is to have."""
        self.options, self.rate = options, rate
        low_rate, self.shift = _rate_and_shift(options, rate, beside)
        self.low_rate, self.length = low_rate, _in_samples(options.frame_length, low_rate)
        margin = options.upsample_filter_width / (2 * low_rate)
        first_lag = math.ceil(low_rate * (1 / options.max_f0 - margin))
        last_lag = math.floor(low_rate * (1 / options.min_f0 + margin))
        self._check(first_lag, last_lag)
        self.span = self.length + last_lag
        self.first_sample = 0 if options.snip_edges else self.shift // 2 - self.span // 2
        # Kaldi's tracker has its own frames. Those of another framing are followed one for one.
        self._followed = beside if beside and beside.options.framing != "kaldi" else None
        if followed := self._followed:
            centre = (followed.first_sample + followed.length / 2) * low_rate / followed.rate
            self.first_sample = round(centre) - self.span // 2
        self.low_pass = LowPassResampler(
            rate, low_rate, options.lowpass_cutoff, options.lowpass_filter_width
        )

        seconds, measured = _candidates(options), last_lag + 1 - first_lag
        self.candidates, states = len(seconds), len(seconds) + -len(seconds) % GROUP
        seconds = np.pad(seconds, (0, spare := states - len(seconds)), "edge")
        starts, bands = _bands(seconds * low_rate - first_lag, measured, options)
        self.shape = PitchKernelShape(
            self.length, first_lag, whole_vectors(measured), states, bands.shape[1]
        )
        factor = np.float32(math.log1p(options.delta_pitch) ** 2 * options.penalty_factor)
        posts = np.arange(self.shape.posts * WIDTH) * GROUP
        posts = np.minimum(posts, self.candidates - 1)
        tables = {
            PitchTable.BANDS: bands,
            PitchTable.IN_FRAME: np.arange(whole_vectors(self.length)) < self.length,
            PitchTable.LAG_SHARES: (np.arange(self.shape.lags) < measured) / measured,
            PitchTable.BASE_COSTS: np.repeat([1, _NEVER], [self.candidates, spare]),
            PitchTable.SOFT_COSTS: seconds * np.float32(options.soft_min_f0),
            PitchTable.PENALTIES: np.arange(-states, states) ** 2 * factor,
            PitchTable.POST_PENALTIES: (posts - np.arange(states)[:, None]) ** 2 * factor,
            PitchTable.HERTZ: 1 / seconds,
        }
        self._tables = [starts, *map(_on_a_line, tables.values())]
        self.tables = array("q", map(address_of, self._tables))

    def _check(self, first_lag: int, last_lag: int) -> None:
        options, rate = self.options, self.low_rate
        if not (2 <= self.length <= limits.FRAME_SAMPLES and self.shift):
            raise OptionError(
                f"a frame is {self.length} samples at {rate} Hz, and a shift {self.shift}",
                "--frame-length and --frame-shift are in milliseconds.",
                ["frame_length", "frame_shift", "resample_frequency"],
            )
        if not (options.min_f0 < options.max_f0 and first_lag >= 0 and last_lag <= _LONGEST_LAG):
            raise OptionError(
                f"pitch from {options.min_f0:g} to {options.max_f0:g} Hz is not to be found "
                f"at {rate} Hz",
                "Change --min-f0, --max-f0 or --resample-frequency.",
                ["min_f0", "max_f0", "resample_frequency", "upsample_filter_width"],
            )
        if 2 * options.lowpass_cutoff > (lower := min(rate, self.rate)):
            cause = f"--lowpass-cutoff must be at most half of {lower} Hz"
            raise OptionError(cause, "", ["lowpass_cutoff", "resample_frequency"])

    def frame_count(self, samples: int) -> int:
        low_samples = self.low_pass.count(samples)
        if self._followed:
            return self._followed.frame_count(-(-samples * self._followed.rate // self.rate))
        if low_samples < self.length:
            return 0
        if self.options.snip_edges:
            return (low_samples - self.length) // self.shift + 1
        return (2 * low_samples + self.shift) // (2 * self.shift)


def _in_samples(milliseconds: float, rate: int) -> int:
    return int(rate * float(np.float32(milliseconds)) / 1000)  # as Kaldi's tracker rounds


def _rate_and_shift(
    options: PitchOptions, rate: int, beside: SpectralPlan | None
) -> tuple[int, int]:
    """The tracker's rate, and its samples from one frame to the next.

    Kaldi rounds the shift down: a hop of 256 samples at 22,050 Hz becomes 46 at 4,000 Hz, not 46.4,
    and the frames drift by 1%. So exact frames take the next rate at which the hop is whole.
    """
    least = options.resample_frequency
    if beside:
        hop, rate = beside.shift, beside.rate
    elif options.exact_pitch_frames:
        hop = int(rate * options.frame_shift / 1000 + 0.01)  # 10.6666 ms at 24 kHz means 256.
    else:
        return least, _in_samples(options.frame_shift, least)
    low_rate = least + -least % (rate // math.gcd(hop, rate))
    return low_rate, hop * low_rate // rate


def _candidates(options: PitchOptions) -> Array:
    """Their lags in seconds, rounded at each step as in Kaldi."""
    lags, longest = [np.float32(1 / options.max_f0)], np.float32(1 / options.min_f0)
    ratio = 1 + float(np.float32(options.delta_pitch))
    while (lag := np.float32(float(lags[-1]) * ratio)) <= longest:
        lags.append(lag)
        if len(lags) > limits.PITCH_CANDIDATES:
            cause = f"there would be over {limits.PITCH_CANDIDATES} candidates for the pitch"
            raise OptionError(cause, "Raise --delta-pitch.", ["delta_pitch"])
    return np.array(lags)


def _bands(places: Array, measured: int, options: PitchOptions) -> tuple[Array, Array]:
    """A sinc under a Hann window, from the measured lags to these places among them."""
    width, places = options.upsample_filter_width, places.astype(np.float64).reshape(-1, WIDTH)
    starts = np.ceil(places[:, 0] - width).clip(0).astype(np.int64)
    height = min(measured, int((np.floor(places[:, -1] + width) + 1 - starts).max()))
    starts = np.minimum(starts, measured - height)
    distance = places[:, None, :] - (starts[:, None] + np.arange(height))[..., None]
    window = (0.5 + 0.5 * np.cos(np.pi * distance / width)) * (abs(distance) < width)
    return starts, np.sinc(distance) * window


def _on_a_line(table: Array) -> Array:
    (floats := aligned_bytes(4 * table.size).view(np.float32))[:] = table.ravel()
    return floats
