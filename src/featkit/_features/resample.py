"""Resampling as Kaldi does it, with a sinc under a Hann window."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featkit._features.options import INT16_SCALE
from featkit._features.plan import Plan, Samples
from featkit._native import loader
from featkit._native.arena import address
from featkit._rows import Rows, rows_of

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


def resample(samples: Samples | Rows, plan: Plan, first: int, stop: int) -> NDArray[np.float32]:
    """These of the new samples. Only the old ones that they need are read."""
    stride, starts, weights = resampling(plan.input_rate, plan.rate)
    phases, taps = weights.shape
    lap, early = divmod(first, phases)  # The kernel starts at phase 0.
    low, high = lap * stride - taps, -(-stop // phases) * stride + taps
    old = rows_of(samples, max(0, low), min(high, samples.shape[0]))
    padded = np.zeros(high - low, np.float32)
    scale = np.float32(1 / INT16_SCALE if old.dtype == np.int16 else 1)
    np.multiply(old, scale, out=padded[max(0, -low) :][: len(old)])
    result = np.empty(early + stop - first, np.float32)
    kernel = loader.load("featkit._features.cpu.resampler", None, 8)
    tables = address(weights), address(starts)
    kernel(address(padded[taps:]), address(result), len(result), *tables, phases, taps, stride)
    return result[early:]
