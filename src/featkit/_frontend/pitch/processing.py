"""The step process-kaldi-pitch-feats: from NCCF and pitch to features for a recogniser.

It gives up to four columns, in this order: how voiced the frame is; log pitch, less its mean over
the voiced frames nearby; the slope of log pitch, with a little noise; and plain log pitch.
"""

from dataclasses import dataclass

import numpy as np

from featkit._engines import dither
from featkit._errors import DataError
from featkit._frontend.pitch.options import ProcessPitchOptions
from featkit._frontend.steps.base import Step, StepProgram, read_with_repeated_ends, take_rows
from featkit._options.declare import option_group
from featkit._rows import Array, Rows

# Running sums count in whole numbers of this unit, so they do not depend on where a block starts.
_FIXED_POINT_UNIT = 2.0**-40
# The slope's noise is the dither of a pair of samples that no frame has.
_NOISE_PAIR = -1


@option_group
class ProcessKaldiPitchFeats(StepProgram, ProcessPitchOptions):
    """Turn raw pitch into features: voicing, normalised log pitch and its slope."""

    name = "process-kaldi-pitch-feats"

    def step(self, argument: None) -> Step:
        return PitchProcessor(self)


@dataclass(repr=False, eq=False)
class PitchProcessor(Step):
    """Takes the tracker's two columns. The utterance's `key` seeds the noise."""

    options: ProcessPitchOptions
    key: str = ""

    def for_utterance(self, key: str, features: Array | Rows) -> Step:
        return PitchProcessor(self.options, key)

    def count(self, rows: int) -> int:
        return rows + self.options.delay

    def row_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape != (2,):
            raise DataError(f"it takes the two columns of raw pitch, not {shape[0]}")
        return (self.options.processed_columns,)

    @property
    def _left_context(self) -> int:
        return max(self.options.normalization_left_context, self.options.delta_window)

    @property
    def _right_context(self) -> int:
        return max(self.options.normalization_right_context, self.options.delta_window)

    def ready(self, rows: int) -> int:
        with_context = rows - self._right_context
        return self.count(with_context) if with_context > 0 else 0

    def first_needed(self, row: int) -> int:
        return row - self.options.delay - self._left_context

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        frames = np.maximum(np.arange(first, stop) - self.options.delay, 0)
        undelayed = self._process(source, int(frames[0]), int(frames[-1]) + 1)
        return take_rows(undelayed, frames - frames[0])

    def _process(self, source: Array | Rows, first: int, stop: int) -> Array:
        """The features of these frames, before any --delay."""
        options = self.options
        low = max(0, first - self._left_context)
        high = min(source.shape[0], stop + self._right_context)
        nccf, hertz = read_with_repeated_ends(source, low, high).T.astype(np.float64, "C")
        if not (np.isfinite(nccf + hertz).all() and hertz.min() > 0):
            raise DataError("its second column is not a pitch in Hz, or it holds NaN")
        log_pitch = np.log(hertz)
        wanted = np.arange(first, stop) - low

        columns = []
        if options.add_pov_feature:
            voicing = (1.0001 - nccf[wanted].clip(-1, 1)) ** 0.15 - 1
            columns.append(voicing * options.pov_scale + options.pov_offset)
        if options.add_normalized_log_pitch:
            means = self._weighted_means(log_pitch, _probability_of_voicing(nccf), wanted)
            columns.append((log_pitch[wanted] - means) * options.pitch_scale)
        if options.add_delta_pitch:
            lags = range(-options.delta_window, options.delta_window + 1)
            slope = sum(lag * log_pitch.take(wanted + lag, mode="clip") for lag in lags if lag)
            slope = slope / sum(lag**2 for lag in lags) + self._noise(first, stop)
            columns.append(slope * options.delta_pitch_scale)
        if options.add_raw_log_pitch:
            columns.append(log_pitch[wanted])
        return np.stack(columns, axis=1, dtype=np.float32)

    def _weighted_means(self, values: Array, weights: Array, wanted: Array) -> Array:
        """The mean of the values in the normalisation window of each wanted frame."""
        terms = (np.array([values * weights, weights]) / _FIXED_POINT_UNIT).astype(np.int64)
        sums = np.zeros((2, len(values) + 1), np.int64)
        np.cumsum(terms, axis=1, out=sums[:, 1:])
        starts = wanted - self.options.normalization_left_context
        stops = wanted + self.options.normalization_right_context + 1
        total, weight = sums.take(stops, 1, mode="clip") - sums.take(starts, 1, mode="clip")
        return np.asarray(total / weight)

    def _noise(self, first: int, stop: int) -> Array | float:
        """One normal value for each frame, drawn as `dither` describes."""
        deviation = self.options.delta_pitch_noise_stddev
        if not deviation:
            return 0.0
        seed = dither.utterance_seed(self.options.seed + self.options.srand, self.key)
        low, high = np.array([[seed], [seed >> 32]]).astype(np.int32)
        state = dither.frame_state(low, high, np.arange(first, stop, dtype=np.int32))
        radius, angle, sign = dither.draw(state, _NOISE_PAIR)
        radius = np.sqrt(-2 * np.log((radius + 0.5) * dither.RADIUS_STEP)) * deviation
        angle = (angle - dither.ANGLE_CENTRE) * dither.ANGLE_STEP
        return np.asarray(np.copysign(radius, sign) * np.cos(angle))


def _probability_of_voicing(nccf: Array) -> Array:
    """Kaldi's fit to the Keele database."""
    size = np.minimum(abs(nccf), 1)
    odds = 5.4 * np.exp(7.5 * (size - 1)) + 4.2 * np.exp(20 * (size - 1)) - 2 * np.exp(-10 * size)
    return np.asarray(1 / (1 + np.exp(5.2 - 4.8 * size - odds)))
