"""The two resamplers and the change of speed, as steps."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from featkit._frontend.plan import Count
from featkit._frontend.steps.base import Step, StreamStage, read_with_fill
from featkit._frontend.steps.polyphase import Polyphase, Resampling
from featkit._frontend.steps.transforms import as_float_samples
from featkit._io.spool import Spool
from featkit._io.stores import ByteStore
from featkit._rows import LONG_BYTES, Array, Rows, Span, read_rows

# Cutoffs are shares of the lower Nyquist frequency, and reaches are in samples at the lower rate.
_KALDI_CUTOFF = 0.99
_KALDI_REACH = 6 / _KALDI_CUTOFF  # six zero crossings
# The sharp filter of sox's `rate`, as `sox -V4` prints it. It is 3 dB down at 0.95.
_SOX_CUTOFF = 0.9568138
# Its reach and Kaiser's beta: 126 dB where it is sox's only stage, and else 132 dB.
_SOX_ALONE, _SOX_FIRST = (97.25, 13.0401), (102.25, 13.7113)


def resampling(old_rate: int, new_rate: int) -> Resampling:
    """Kaldi's filter, a sinc under a Hann window."""
    return _windowed_sinc(Fraction(old_rate, new_rate), _KALDI_CUTOFF, _KALDI_REACH, _hann)


def low_pass(old_rate: int, new_rate: int, cutoff: float, crossings: int) -> Resampling:
    """The same, with a cutoff in Hz."""
    share = 2 * cutoff / min(old_rate, new_rate)
    return _windowed_sinc(Fraction(old_rate, new_rate), share, crossings / share, _hann)


def _hann(x: Array) -> Array:
    return 0.5 + 0.5 * np.cos(np.pi * x)


def _kaiser(beta: float, x: Array) -> Array:
    return np.i0(beta * np.sqrt(1 - x * x)) / float(np.i0(beta))


def _windowed_sinc(
    step: Fraction, cutoff: float, reach: float, window: Callable[[Array], Array]
) -> Resampling:
    """`step` is the time from one new sample to the next. All times are in old samples."""
    stretch = max(1.0, float(step))
    cutoff, reach = cutoff / stretch, reach * stretch
    centres = np.arange(step.denominator) * step.numerator / step.denominator
    starts = np.ceil(centres - reach).astype(np.int64)
    distance = (starts - centres)[:, None] + np.arange(math.ceil(2 * reach))
    weights = cutoff * np.sinc(cutoff * distance) * window(np.clip(distance / reach, -1, 1))
    return Resampling(step.numerator, starts, (weights * (distance < reach)).astype(np.float32))


@functools.lru_cache(maxsize=16)
def _kaldi_filter(old_rate: int, new_rate: int) -> Polyphase:
    return Polyphase(resampling(old_rate, new_rate))


@functools.lru_cache(maxsize=64)
def _sox_filter(factor: Fraction) -> Polyphase:
    if factor == 1:  # sox leaves the effect out.
        return Polyphase(Resampling(1, np.zeros(1, np.int64), np.ones((1, 1), np.float32)))
    reach, beta = _SOX_ALONE if max(factor.as_integer_ratio()) <= 4 else _SOX_FIRST
    return Polyphase(_windowed_sinc(factor, _SOX_CUTOFF, reach, functools.partial(_kaiser, beta)))


class _Filtered(Step):
    """Each new sample is a weighted sum of the old ones around it."""

    def _filter(self) -> Polyphase:
        raise NotImplementedError

    def needs(self, first: int, stop: int) -> Span:
        """The samples that `read` asks of the source, as far as it has them."""
        filter = self._filter()
        return filter.start(first), filter.start(stop - 1) + filter.taps

    def ready(self, rows: int) -> int:
        return self.count(rows - self._filter().taps)

    def first_needed(self, row: int) -> int:
        return self._filter().start(row)

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        low, high = self.needs(first, stop)
        low, high = max(0, low), min(high, source.shape[0])
        return self._filter().run(read_rows(source, low, high), low, first, stop)


@dataclass(repr=False, eq=False)
class SpeedChange(_Filtered):
    """`sox IN OUT speed FACTOR`, with no dither, rounding or clipping."""

    factor: Fraction
    rate: int = 16000  # Where the count falls on a half, sox's rounding errors depend on it.

    def count(self, rows: int) -> int:
        return int(rows / (self.rate * float(self.factor) / self.rate) + 0.5)

    def _filter(self) -> Polyphase:
        return _sox_filter(self.factor)


@dataclass(repr=False, eq=False)
class Resampler(Step):
    """It gives as many samples as begin before the audio ends."""

    old_rate: int
    new_rate: int

    def count(self, rows: Count) -> Count:
        return (rows * self.new_rate + (self.old_rate - 1)) // self.old_rate


class KaldiResampler(Resampler, _Filtered):
    def _filter(self) -> Polyphase:
        return _kaldi_filter(self.old_rate, self.new_rate)


class LowPassResampler(Resampler, _Filtered):
    def __init__(self, old_rate: int, new_rate: int, cutoff: float, crossings: int) -> None:
        super().__init__(old_rate, new_rate)
        self._polyphase = Polyphase(low_pass(old_rate, new_rate, cutoff, crossings))

    def _filter(self) -> Polyphase:
        return self._polyphase


class SoxrResampler(Resampler):
    """At librosa's quality. It can only start at the start, so a long result waits in a spool."""

    def flow(self) -> StreamStage:
        return _SoxrFlow(self)

    def whole(self, source: Array) -> Array:
        return self.flow().push(source, True)

    def fitted(self, source: Iterable[Array]) -> Step:
        def resampled() -> Iterator[bytes]:
            yield from (flow.push(block, False).tobytes() for block in source)
            yield flow.push(np.empty(0, np.float32), True).tobytes()

        flow = self.flow()
        return _Recorded(Spool(LONG_BYTES).record(resampled()))


class _SoxrFlow:
    def __init__(self, step: SoxrResampler) -> None:
        import soxr

        self._step, self._taken, self._given = step, 0, 0
        self._stream: Any = soxr.ResampleStream(step.old_rate, step.new_rate, 1, quality="HQ")

    def push(self, rows: Array, is_last: bool) -> Array:
        result: Array = self._stream.resample_chunk(as_float_samples(rows), last=is_last)
        self._taken += len(rows)
        if is_last:  # soxr rounds the count to the nearest, and librosa makes it up with a zero.
            result = read_with_fill(result, 0, self._step.count(self._taken) - self._given)
        self._given += len(result)
        return result


@dataclass(repr=False, eq=False)
class _Recorded(Step):
    store: ByteStore

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        samples = np.empty(stop - first, np.float32)
        self.store.read_into(4 * first, samples.view(np.uint8).data)
        return samples


RESAMPLERS = {"kaldi": KaldiResampler, "soxr": SoxrResampler}
