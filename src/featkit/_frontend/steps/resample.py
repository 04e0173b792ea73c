"""The two resamplers and the change of speed, as steps on the samples.

Kaldi's resampler and sox's `speed` are both a windowed sinc, and differ only in its shape. This
module designs their filters, and `polyphase` runs them. soxr is a library of its own.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from featkit._engines.plan import Count
from featkit._errors import UsageError
from featkit._frontend.steps.base import Constants, Padded, Step, StreamStage, read_with_fill
from featkit._frontend.steps.polyphase import PolyphaseFilter, PolyphaseKernel
from featkit._frontend.steps.transforms import as_float_samples
from featkit._io.spool import Spool
from featkit._io.stores import ByteStore
from featkit._rows import LONG_BYTES, Array, Rows, Span, read_rows

if TYPE_CHECKING:
    from fractions import Fraction

    from torch import Tensor

# A cutoff is a share of the lower Nyquist frequency. A reach is half the filter's length, in
# samples at the lower rate.
_KALDI_CUTOFF = 0.99
_KALDI_REACH = 6 / _KALDI_CUTOFF  # six zero crossings
# The sharp filter of sox's `rate`, as `sox -V4` prints it. It is 3 dB down at 0.95.
_SOX_CUTOFF = 0.9568138
# Its reach and Kaiser's beta: for 126 dB where it is sox's only stage, and else for 132 dB.
_SOX_ONLY_STAGE = 97.25, 13.0401
_SOX_FIRST_STAGE = 102.25, 13.7113


class _FilterStep(Step):
    """A step in which each new sample is a weighted sum of the old ones around it."""

    def _kernel(self) -> PolyphaseKernel:
        raise NotImplementedError

    def needs(self, first: int, stop: int) -> Span:
        """The old samples that these new ones are made of. The span may pass either end."""
        kernel = self._kernel()
        return kernel.first_input(first), kernel.first_input(stop - 1) + kernel.taps

    def ready(self, rows: int) -> int:
        return self.count(rows - self._kernel().taps)

    def first_needed(self, row: int) -> int:
        return self._kernel().first_input(row)

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        low, high = self.needs(first, stop)
        low, high = max(0, low), min(high, source.shape[0])
        return self._kernel().run(read_rows(source, low, high), low, first, stop)


class Resampler(Step):
    """A change of rate. It gives as many samples as begin before the audio ends."""

    def __init__(self, old_rate: int, new_rate: int) -> None:
        self.old_rate = old_rate
        self.new_rate = new_rate
        # The old samples after which the two rates' samples fall together again.
        self._stride = old_rate // math.gcd(old_rate, new_rate)

    def count(self, rows: Count) -> Count:
        return (rows * self.new_rate + (self.old_rate - 1)) // self.old_rate


class KaldiResampler(Resampler, _FilterStep):
    """Kaldi's resampler: a sinc under a Hann window."""

    def _kernel(self) -> PolyphaseKernel:
        return _kaldi_kernel(self.old_rate, self.new_rate)

    def torch_constants(self) -> dict[str, Array]:
        design = _kaldi_filter(self.old_rate, self.new_rate)
        return {"starts": design.starts, "weights": design.weights}

    def on_tensors(self, values: "Tensor", lengths: "Tensor", constants: Constants) -> Padded:
        import torch

        starts, weights = constants["starts"], constants["weights"]
        phases, taps = weights.shape
        new = torch.arange(self.count(values.shape[1]), device=values.device)
        phase = new % phases
        padded = torch.nn.functional.pad(values, (taps, taps + self._stride))
        first = new // phases * self._stride + starts[phase] + taps
        # A tap at a time: a convolution would run in TF32, or in half precision under autocast.
        total = padded[:, first] * weights[phase, 0]
        for tap in range(1, taps):
            total = total + padded[:, first + tap] * weights[phase, tap]
        return total, self.count(lengths)


class LowPassResampler(Resampler, _FilterStep):
    """Kaldi's resampler with any cutoff in Hz and any number of zero crossings, as for pitch."""

    def __init__(self, old_rate: int, new_rate: int, cutoff: float, crossings: int) -> None:
        super().__init__(old_rate, new_rate)
        share = 2 * cutoff / min(old_rate, new_rate)
        design = _windowed_sinc(exact_ratio(old_rate, new_rate), share, crossings / share, _hann)
        self._low_pass = PolyphaseKernel(design)

    def _kernel(self) -> PolyphaseKernel:
        return self._low_pass


@dataclass(repr=False, eq=False)
class SpeedChange(_FilterStep):
    """`sox IN OUT speed FACTOR`, with no dither, rounding or clipping."""

    factor: "Fraction"
    rate: int = 16000  # Where the count falls on a half, sox's rounding errors depend on the rate.

    def count(self, rows: int) -> int:
        return int(rows / (self.rate * float(self.factor) / self.rate) + 0.5)

    def _kernel(self) -> PolyphaseKernel:
        return _sox_kernel(self.factor)


def exact_ratio(numerator: int, denominator: int) -> "Fraction":
    from fractions import Fraction  # A job that does not resample starts sooner without it.

    return Fraction(numerator, denominator)


def _kaldi_filter(old_rate: int, new_rate: int) -> PolyphaseFilter:
    return _windowed_sinc(exact_ratio(old_rate, new_rate), _KALDI_CUTOFF, _KALDI_REACH, _hann)


@functools.lru_cache(maxsize=16)
def _kaldi_kernel(old_rate: int, new_rate: int) -> PolyphaseKernel:
    return PolyphaseKernel(_kaldi_filter(old_rate, new_rate))


@functools.lru_cache(maxsize=64)
def _sox_kernel(factor: "Fraction") -> PolyphaseKernel:
    if factor == 1:  # sox leaves the effect out.
        identity = PolyphaseFilter(1, np.zeros(1, np.int64), np.ones((1, 1), np.float32))
        return PolyphaseKernel(identity)
    reach, beta = _SOX_ONLY_STAGE if max(factor.as_integer_ratio()) <= 4 else _SOX_FIRST_STAGE
    window = functools.partial(_kaiser, beta)
    return PolyphaseKernel(_windowed_sinc(factor, _SOX_CUTOFF, reach, window))


def _windowed_sinc(
    interval: "Fraction", cutoff: float, reach: float, window: Callable[[Array], Array]
) -> PolyphaseFilter:
    """Design a filter for new samples that are `interval` old samples apart.

    `window` takes positions from -1 to 1.
    """
    stretch = max(1.0, float(interval))  # From here on, all times are in old samples.
    cutoff /= stretch
    reach *= stretch
    centres = np.arange(interval.denominator) * interval.numerator / interval.denominator
    starts = np.ceil(centres - reach).astype(np.int64)
    distance = (starts - centres)[:, None] + np.arange(math.ceil(2 * reach))
    weights = cutoff * np.sinc(cutoff * distance) * window(np.clip(distance / reach, -1, 1))
    weights *= distance < reach
    return PolyphaseFilter(interval.numerator, starts, weights.astype(np.float32))


def _hann(position: Array) -> Array:
    return 0.5 + 0.5 * np.cos(np.pi * position)


def _kaiser(beta: float, position: Array) -> Array:
    return np.i0(beta * np.sqrt(1 - position * position)) / float(np.i0(beta))


class SoxrResampler(Resampler):
    """soxr at librosa's quality.

    soxr can only run from the start of the audio. So a long utterance is resampled in one pass
    when the step is fitted, and the result waits in a spool to be read in blocks.
    """

    def flow(self) -> StreamStage:
        return _SoxrStream(self)

    def whole(self, source: Array) -> Array:
        return self.flow().push(source, True)

    def fitted(self, source: Iterable[Array]) -> Step:
        stream = self.flow()

        def resampled() -> Iterator[bytes]:
            for block in source:
                yield stream.push(block, False).tobytes()
            yield stream.push(np.empty(0, np.float32), True).tobytes()

        return _SpooledSamples(Spool(LONG_BYTES).record(resampled()))

    def torch_constants(self) -> dict[str, Array]:
        raise UsageError(
            f"soxr cannot take {self.old_rate} Hz to {self.new_rate} Hz on a GPU, in a "
            "graph or with a gradient",
            "Resample first, or pass resampler='kaldi', which moves the top mel bins.",
        )


class _SoxrStream:
    def __init__(self, step: SoxrResampler) -> None:
        import soxr

        self._step = step
        self._stream = soxr.ResampleStream(step.old_rate, step.new_rate, 1, quality="HQ")
        self._samples_taken = 0
        self._samples_given = 0

    def push(self, rows: Array, is_last: bool) -> Array:
        result: Array = self._stream.resample_chunk(as_float_samples(rows), last=is_last)
        self._samples_taken += len(rows)
        if is_last:  # soxr rounds the count to the nearest, and librosa makes it up with a zero.
            remaining = self._step.count(self._samples_taken) - self._samples_given
            result = read_with_fill(result, 0, remaining)
        self._samples_given += len(result)
        return result


@dataclass(repr=False, eq=False)
class _SpooledSamples(Step):
    """A step whose result is computed already, so it ignores its source."""

    store: ByteStore

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        samples = np.empty(stop - first, np.float32)
        self.store.read_into(4 * first, samples.view(np.uint8).data)
        return samples


# By the values of --resampler.
RESAMPLERS = {"kaldi": KaldiResampler, "soxr": SoxrResampler}
