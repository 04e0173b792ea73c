"""The pitch tracker's sizes and tables, for audio at one rate.

A frame's score at a lag is its normalised cross-correlation (NCCF) with the signal so much later.
The NCCF is measured at whole lags, and interpolated to the candidates: the lags that the search
chooses among, which lie in a geometric series from that of --max-f0 to that of --min-f0.

A path through the frames costs, at each frame, `1 - score * (1 - soft_min_f0 * lag)` for its
candidate, and a penalty that grows with the square of the jump from the candidate before.
"""

import math
from array import array
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from featkit import _limits as limits
from featkit._engines.plan import Plan
from featkit._frontend.kinds import PitchOptions
from featkit._frontend.steps.resample import LowPassResampler
from featkit._jit.arena import address_of, aligned_bytes
from featkit._options.declare import OptionError
from featkit._rows import Array

VECTOR_WIDTH = 16  # values in a vector, on any processor
# The search finds the best predecessors of so many candidates together. The first candidate of
# each group, and the very last candidate, are the posts that bound that search.
GROUP_SIZE = 2 * VECTOR_WIDTH
_LONGEST_LAG = 2048
_PROHIBITIVE_COST = 1e30  # of a candidate that is there only to fill its group


def round_up_to_vectors(count: int) -> int:
    return count + -count % VECTOR_WIDTH


class PitchKernelShape(NamedTuple):
    """The sizes that are compiled into the tracker's kernels."""

    length: int  # of a frame
    first_lag: int
    lags: int  # that are measured, rounded up to whole vectors
    states: int  # candidates, rounded up to whole groups
    band_height: int  # lags that one vector of candidates is interpolated from

    @property
    def reach(self) -> int:
        """The samples that are read for a frame."""
        return round_up_to_vectors(self.length + self.first_lag + self.lags)

    @property
    def post_vectors(self) -> int:
        """The vectors that hold one value for each post."""
        return round_up_to_vectors(self.states // GROUP_SIZE + 1) // VECTOR_WIDTH


class PitchTable(IntEnum):
    """The entries of a plan's array of addresses. All but the first point to float32."""

    BAND_STARTS = 0  # int64: for each vector of candidates, the first lag it is interpolated from
    BANDS = 1  # and its weights for each lag from there
    IN_FRAME = 2  # 1 for each sample of a frame, then 0
    LAG_SHARES = 3  # the weights that give the mean over the measured lags
    BASE_COSTS = 4  # 1 for each candidate, then prohibitive
    SOFT_COSTS = 5  # soft_min_f0 * lag, by which the score of a long lag counts less
    PENALTIES = 6  # of a jump by each number of candidates, from minus `states`
    POST_PENALTIES = 7  # for each predecessor, of the jump to each post
    HERTZ = 8  # the pitch of each candidate


class PitchPlan:
    """The tracker for audio at `rate`. Sizes are in samples at `low_rate`, at which it works.

    `beside` is the plan of other features, if the pitch is to have exactly their frames.
    """

    def __init__(self, options: PitchOptions, rate: int, beside: Plan | None = None) -> None:
        self.options = options
        self.rate = rate
        self.low_rate, self.shift = _low_rate_and_shift(options, rate, beside)
        self.length = _to_samples(options.frame_length, self.low_rate)
        # The interpolation needs some lags beyond those of the outermost candidates.
        margin = options.upsample_filter_width / (2 * self.low_rate)
        first_lag = math.ceil(self.low_rate * (1 / options.max_f0 - margin))
        last_lag = math.floor(self.low_rate * (1 / options.min_f0 + margin))
        self._check_sizes(first_lag, last_lag)
        self.span = self.length + last_lag  # the samples that a frame's NCCF depends on

        # Kaldi's tracker has its own rule for frames. Those of another framing are followed.
        self._followed = beside if beside and not beside.has_kaldi_framing else None
        self.first_sample = self._find_first_sample()
        self.low_pass = LowPassResampler(
            rate, self.low_rate, options.lowpass_cutoff, options.lowpass_filter_width
        )

        lag_seconds = _candidate_lags(options)
        self.candidates = len(lag_seconds)
        lag_seconds = np.pad(lag_seconds, (0, -self.candidates % GROUP_SIZE), "edge")
        measured_lags = last_lag + 1 - first_lag
        band_starts, bands = _interpolation_bands(
            lag_seconds * self.low_rate - first_lag, measured_lags, options.upsample_filter_width
        )
        self.shape = PitchKernelShape(
            length=self.length,
            first_lag=first_lag,
            lags=round_up_to_vectors(measured_lags),
            states=len(lag_seconds),
            band_height=bands.shape[1],
        )
        floats = self._float_tables(bands, lag_seconds, measured_lags)
        # `tables` holds only addresses, so the arrays are kept alive here.
        self._arrays = {PitchTable.BAND_STARTS: band_starts}
        self._arrays |= {name: _aligned_floats(values) for name, values in floats.items()}
        self.tables = array("q", [address_of(self._arrays[name]) for name in PitchTable])

    def frame_count(self, samples: int) -> int:
        """The frames that so many samples at `rate` give."""
        if self._followed:
            return self._followed.frame_count(-(-samples * self._followed.rate // self.rate))
        low_samples = self.low_pass.count(samples)
        if low_samples < self.length:
            return 0
        if self.options.snip_edges:
            return (low_samples - self.length) // self.shift + 1
        return (2 * low_samples + self.shift) // (2 * self.shift)

    def _check_sizes(self, first_lag: int, last_lag: int) -> None:
        options, low_rate = self.options, self.low_rate
        if not (2 <= self.length <= limits.FRAME_SAMPLES and self.shift):
            raise OptionError(
                f"a frame is {self.length} samples at {low_rate} Hz, and a shift {self.shift}",
                "--frame-length and --frame-shift are in milliseconds.",
                ["frame_length", "frame_shift", "resample_frequency"],
            )
        if not (options.min_f0 < options.max_f0 and first_lag >= 0 and last_lag <= _LONGEST_LAG):
            raise OptionError(
                f"pitch from {options.min_f0:g} to {options.max_f0:g} Hz is not to be found "
                f"at {low_rate} Hz",
                "Change --min-f0, --max-f0 or --resample-frequency.",
                ["min_f0", "max_f0", "resample_frequency", "upsample_filter_width"],
            )
        lower_rate = min(low_rate, self.rate)
        if 2 * options.lowpass_cutoff > lower_rate:
            cause = f"--lowpass-cutoff must be at most half of {lower_rate} Hz"
            raise OptionError(cause, "", ["lowpass_cutoff", "resample_frequency"])

    def _find_first_sample(self) -> int:
        """Where frame 0 starts, which may be before the audio does."""
        if followed := self._followed:
            centre = (followed.first_sample + followed.length / 2) * self.low_rate / followed.rate
            return round(centre) - self.span // 2
        return 0 if self.options.snip_edges else self.shift // 2 - self.span // 2

    def _float_tables(
        self, bands: Array, lag_seconds: Array, measured_lags: int
    ) -> dict[PitchTable, Array]:
        options, states = self.options, self.shape.states
        penalty = np.float32(math.log1p(options.delta_pitch) ** 2 * options.penalty_factor)
        posts = np.arange(self.shape.post_vectors * VECTOR_WIDTH) * GROUP_SIZE
        posts = np.minimum(posts, self.candidates - 1)
        is_candidate = np.arange(states) < self.candidates
        return {
            PitchTable.BANDS: bands,
            PitchTable.IN_FRAME: np.arange(round_up_to_vectors(self.length)) < self.length,
            PitchTable.LAG_SHARES: (np.arange(self.shape.lags) < measured_lags) / measured_lags,
            PitchTable.BASE_COSTS: np.where(is_candidate, 1, _PROHIBITIVE_COST),
            PitchTable.SOFT_COSTS: lag_seconds * np.float32(options.soft_min_f0),
            PitchTable.PENALTIES: np.arange(-states, states) ** 2 * penalty,
            PitchTable.POST_PENALTIES: (posts - np.arange(states)[:, None]) ** 2 * penalty,
            PitchTable.HERTZ: 1 / lag_seconds,
        }


def _to_samples(milliseconds: float, rate: int) -> int:
    return int(rate * float(np.float32(milliseconds)) / 1000)  # as Kaldi's tracker rounds


def _low_rate_and_shift(options: PitchOptions, rate: int, beside: Plan | None) -> tuple[int, int]:
    """The tracker's rate, and its samples from one frame to the next.

    Kaldi rounds the shift down: a hop of 256 samples at 22,050 Hz becomes 46 at 4,000 Hz, not 46.4,
    and the frames drift by 1%. So exact frames take the next rate at which the hop is whole.
    """
    requested = options.resample_frequency
    if beside:
        hop, rate = beside.shift, beside.rate
    elif options.exact_pitch_frames:
        hop = int(rate * options.frame_shift / 1000 + 0.01)  # 10.6666 ms at 24 kHz means 256.
    else:
        return requested, _to_samples(options.frame_shift, requested)
    low_rate = requested + -requested % (rate // math.gcd(hop, rate))
    return low_rate, hop * low_rate // rate


def _candidate_lags(options: PitchOptions) -> Array:
    """The candidates' lags in seconds, rounded to float32 at each step as in Kaldi."""
    ratio = 1 + float(np.float32(options.delta_pitch))
    longest = np.float32(1 / options.min_f0)
    lags = [np.float32(1 / options.max_f0)]
    while (lag := np.float32(float(lags[-1]) * ratio)) <= longest:
        lags.append(lag)
        if len(lags) > limits.PITCH_CANDIDATES:
            cause = f"there would be over {limits.PITCH_CANDIDATES} candidates for the pitch"
            raise OptionError(cause, "Raise --delta-pitch.", ["delta_pitch"])
    return np.array(lags)


def _interpolation_bands(places: Array, measured_lags: int, crossings: int) -> tuple[Array, Array]:
    """The tables BAND_STARTS and BANDS, for candidates at these places among the measured lags.

    The filter is a sinc under a Hann window, with so many zero `crossings` on each side.
    """
    places = places.astype(np.float64).reshape(-1, VECTOR_WIDTH)
    starts = np.ceil(places[:, 0] - crossings).clip(0).astype(np.int64)
    stops = np.floor(places[:, -1] + crossings) + 1
    height = min(measured_lags, int((stops - starts).max()))
    starts = np.minimum(starts, measured_lags - height)
    distance = places[:, None, :] - (starts[:, None] + np.arange(height))[..., None]
    window = (0.5 + 0.5 * np.cos(np.pi * distance / crossings)) * (abs(distance) < crossings)
    return starts, np.sinc(distance) * window


def _aligned_floats(values: Array) -> Array:
    floats = aligned_bytes(4 * values.size).view(np.float32)
    floats[:] = values.ravel()
    return floats
