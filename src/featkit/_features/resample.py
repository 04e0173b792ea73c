"""The two resamplers, as steps. Both give as many samples as begin before the audio ends."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featkit._features.options import INT16_SCALE
from featkit._features.plan import Count
from featkit._features.steps import Flow, Step, extended
from featkit._features.transforms import as_floats
from featkit._native import loader
from featkit._native.arena import address
from featkit._rows import LONG_BYTES, Array, Rows, rows_of
from featkit._streams.spool import Spool
from featkit._streams.stores import Store

_ZERO_CROSSINGS = 6
_CUTOFF = 0.99  # of the lower Nyquist frequency


class Resampling(NamedTuple):
    """New sample `n * phases + p` is `weights[p]` times the old ones from `n * stride + starts[p]`.

    Samples beyond the ends are zero.
    """

    stride: int
    starts: NDArray[np.int64]
    weights: NDArray[np.float32]  # (phases, taps), with taps a multiple of 16


@functools.lru_cache(maxsize=16)
def resampling(old_rate: int, new_rate: int) -> Resampling:
    common = math.gcd(old_rate, new_rate)
    # Times are in old samples, and the cutoff in cycles for each.
    cutoff = _CUTOFF * min(old_rate, new_rate) / 2 / old_rate
    reach = _ZERO_CROSSINGS / (2 * cutoff)
    centres = np.arange(new_rate // common) * old_rate / new_rate
    starts = np.ceil(centres - reach).astype(np.int64)
    taps = 16 * math.ceil((2 * reach + 1) / 16)
    distance = (starts - centres)[:, None] + np.arange(taps)
    window = np.where(abs(distance) < reach, 0.5 + 0.5 * np.cos(np.pi * distance / reach), 0)
    weights = 2 * cutoff * np.sinc(2 * cutoff * distance) * window
    return Resampling(old_rate // common, starts, weights.astype(np.float32))


@dataclass(repr=False, eq=False)
class Resampler(Step):
    old_rate: int
    new_rate: int

    def count(self, rows: Count) -> Count:
        return (rows * self.new_rate + (self.old_rate - 1)) // self.old_rate


class KaldiResampler(Resampler):
    """A sinc under a Hann window."""

    def ready(self, rows: int) -> int:
        taps = len(resampling(self.old_rate, self.new_rate).weights[0])
        return (rows - taps) * self.new_rate // self.old_rate

    def first_needed(self, row: int) -> int:
        stride, _, weights = resampling(self.old_rate, self.new_rate)
        return int(row // weights.shape[0] * stride - weights.shape[1])

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        stride, starts, weights = resampling(self.old_rate, self.new_rate)
        phases, taps = weights.shape
        early = first % phases  # The kernel starts at phase 0.
        low, high = self.first_needed(first), -(-stop // phases) * stride + taps
        old = rows_of(source, max(0, low), min(high, source.shape[0]))
        padded = np.zeros(high - low, np.float32)
        scale = np.float32(1 / INT16_SCALE if old.dtype == np.int16 else 1)
        np.multiply(old, scale, out=padded[max(0, -low) :][: len(old)])
        result = np.empty(early + stop - first, np.float32)
        kernel = loader.load("featkit._features.cpu.resampler", None, 8)
        tables = address(weights), address(starts)
        kernel(address(padded[taps:]), address(result), len(result), *tables, phases, taps, stride)
        return result[early:]


class Soxr(Resampler):
    """At librosa's quality. It can only start at the start, so a long result waits in a spool."""

    def flow(self) -> Flow:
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
    def __init__(self, step: Soxr) -> None:
        import soxr

        self._step, self._taken, self._given = step, 0, 0
        self._stream: Any = soxr.ResampleStream(step.old_rate, step.new_rate, 1, quality="HQ")

    def push(self, rows: Array, is_last: bool) -> Array:
        result: Array = self._stream.resample_chunk(as_floats(rows), last=is_last)
        self._taken += len(rows)
        if is_last:  # soxr rounds the count to the nearest, and librosa makes it up with a zero.
            result = extended(result, 0, self._step.count(self._taken) - self._given)
        self._given += len(result)
        return result


@dataclass(repr=False, eq=False)
class _Recorded(Step):
    store: Store

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        samples = np.empty(stop - first, np.float32)
        self.store.read_into(4 * first, samples.view(np.uint8).data)
        return samples


RESAMPLERS = {"kaldi": KaldiResampler, "soxr": Soxr}
