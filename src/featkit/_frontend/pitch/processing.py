"""From NCCF and pitch to the features of process-kaldi-pitch-feats."""

from dataclasses import dataclass, replace

import numpy as np

from featkit._engines import dither
from featkit._errors import DataError
from featkit._frontend.pitch.options import ProcessPitchOptions
from featkit._frontend.steps.base import Step, read_with_repeated_ends, take_rows
from featkit._rows import Array, Rows

_UNIT = 2.0**-40  # Sums of whole numbers do not depend on where a block starts.
_PAIR = -1  # Dither has those from 0.


@dataclass(repr=False, eq=False)
class PitchProcessor(Step):
    options: ProcessPitchOptions
    key: str = ""

    def of(self, key: str, features: Array | Rows) -> Step:
        return replace(self, key=key)

    def count(self, rows: int) -> int:
        return rows + self.options.delay

    def width(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape != (2,):
            raise DataError(f"it takes the two columns of raw pitch, not {shape[0]}")
        return (self.options.processed_columns,)

    def _context(self) -> tuple[int, int]:
        options, window = self.options, self.options.delta_window
        left, right = options.normalization_left_context, options.normalization_right_context
        return max(left, window), max(right, window)

    def ready(self, rows: int) -> int:
        return self.count(inside) if (inside := rows - self._context()[1]) > 0 else 0

    def first_needed(self, row: int) -> int:
        return row - self.options.delay - self._context()[0]

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        frames = np.maximum(np.arange(first, stop) - self.options.delay, 0)
        return take_rows(
            self._rows(source, int(frames[0]), int(frames[-1]) + 1), frames - frames[0]
        )

    def _rows(self, source: Array | Rows, first: int, stop: int) -> Array:
        options, (left, right), count = self.options, self._context(), source.shape[0]
        low, window = max(0, first - left), options.delta_window
        nccf, hertz = read_with_repeated_ends(source, low, min(count, stop + right)).T.astype(
            np.float64, "C"
        )
        if not (np.isfinite(nccf + hertz).all() and hertz.min() > 0):
            raise DataError("its second column is not a pitch in Hz, or it holds NaN")
        logs, own, columns = np.log(hertz), np.arange(first, stop) - low, []
        if options.add_pov_feature:
            warped = (1.0001 - nccf[own].clip(-1, 1)) ** 0.15 - 1
            columns.append(warped * options.pov_scale + options.pov_offset)
        if options.add_normalized_log_pitch:
            means = self._means(logs, _probability_of_voice(nccf), own)
            columns.append((logs[own] - means) * options.pitch_scale)
        if options.add_delta_pitch:
            lags = range(-window, window + 1)
            slope = sum(lag * logs.take(own + lag, mode="clip") for lag in lags if lag)
            slope = slope / sum(lag**2 for lag in lags) + self._noise(first, stop)
            columns.append(slope * options.delta_pitch_scale)
        columns += [logs[own]] * options.add_raw_log_pitch
        return np.stack(columns, axis=1, dtype=np.float32)

    def _means(self, values: Array, weights: Array, own: Array) -> Array:
        options, sums = self.options, np.zeros((2, len(values) + 1), np.int64)
        np.cumsum((np.array([values * weights, weights]) / _UNIT).astype("i8"), 1, out=sums[:, 1:])
        ends = (
            own + options.normalization_right_context + 1,
            own - options.normalization_left_context,
        )
        total, weight = np.subtract(*(sums.take(end, 1, mode="clip") for end in ends))
        return np.asarray(total / weight)

    def _noise(self, first: int, stop: int) -> Array | float:
        if not (deviation := self.options.delta_pitch_noise_stddev):
            return 0.0
        seed = dither.utterance_seed(self.options.seed + self.options.srand, self.key)
        halves = np.array([[seed], [seed >> 32]]).astype(np.int32)
        state = dither.frame_state(halves[0], halves[1], np.arange(first, stop, dtype=np.int32))
        radius, angle, sign = dither.draw(state, _PAIR)
        size = np.sqrt(-2 * np.log((radius + 0.5) * dither.RADIUS_STEP)) * deviation
        return np.asarray(np.copysign(size, sign) * np.cos((angle - 1023.5) * dither.ANGLE_STEP))


def _probability_of_voice(nccf: Array) -> Array:
    """Kaldi's fit to the Keele database."""
    size = np.minimum(abs(nccf), 1)
    odds = 5.4 * np.exp(7.5 * (size - 1)) + 4.2 * np.exp(20 * (size - 1)) - 2 * np.exp(-10 * size)
    return np.asarray(1 / (1 + np.exp(5.2 - 4.8 * size - odds)))
