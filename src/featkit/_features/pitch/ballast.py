"""What Kaldi knows of the audio's loudness at each frame, if the audio comes in chunks.

Its program always has at least two: all of the audio, and then the end that the filter held back.
"""

import math
from typing import NamedTuple

import numpy as np

from featkit._features.options import INT16_SCALE
from featkit._features.pitch.plan import PitchPlan
from featkit._rows import Array, Rows, rows_of, spans

_BLOCK = 2**19
_REVISED_FROM = 0.01  # a difference of variances, as a share of their sum


class Schedule(NamedTuple):
    ballasts: Array  # for each frame: as first known, and as revised
    stops: Array  # the frames that are there after each chunk
    revised_in: int  # a chunk


def schedule(plan: PitchPlan, samples: int, signal: Array | Rows) -> Schedule:
    """For so many samples, which gave this filtered `signal`."""
    options, total = plan.options, signal.shape[0]
    frames, ends = plan.frame_count(samples), np.append(_filtered_so_far(plan, samples), total)
    inside = (ends - plan.span - plan.first_sample) // plan.shift + 1
    stops = np.where(ends < plan.span, 0, inside).clip(0, frames)
    stops[-1], revised_in = frames, 0
    variances = np.empty((frames, 2), np.float32)
    if options.nccf_ballast_online:
        ends = np.arange(frames) * plan.shift + (plan.first_sample + plan.span)
        variances[:] = _variances(signal, np.minimum(ends, total))[:, None]
    else:
        known = _variances(signal, ends)
        variances[:] = np.repeat(known, np.diff(stops, prepend=0))[:, None]
        revised_in = min(len(stops) - 1, int(np.searchsorted(stops, options.recompute_frame)))
        early, new = variances[: options.recompute_frame], known[revised_in]
        if (abs(early[:, 0] - new) > _REVISED_FROM * (early[:, 0] + new)).any():
            early[:, 1] = new
    with np.errstate(over="ignore"):
        ballasts = np.square(variances * (plan.length * math.sqrt(options.nccf_ballast)))
    return Schedule(np.minimum(ballasts, np.float32(1e37)), stops, revised_in)


def _filtered_so_far(plan: PitchPlan, samples: int) -> Array:
    """After each chunk. The filter gives no sample until it has all that this depends on."""
    options, low_rate = plan.options, plan.low_rate
    size = int(options.frames_per_chunk * plan.rate * options.frame_shift / 1000) or samples
    ticks = math.lcm(plan.rate, low_rate)
    reach = np.float32(options.lowpass_filter_width / (2 * options.lowpass_cutoff))
    ends = np.minimum(np.arange(size, samples + size, size), samples) * (ticks // plan.rate)
    return np.asarray(-((int(reach * np.float32(ticks)) - ends) // (ticks // low_rate))).clip(0)


def _variances(signal: Array | Rows, ends: Array) -> Array:
    """Of the samples before each of these ends, on the int16 scale."""
    cuts, which = np.unique(np.maximum(ends, 1), return_inverse=True)
    sums = np.zeros((2, len(cuts)))
    for first, stop in spans(int(cuts[-1]), _BLOCK):
        values = rows_of(signal, first, stop).astype(np.float64)
        low, high = np.searchsorted(cuts, (first + 1, stop))
        starts = np.append(0, cuts[low:high] - first)
        sums[0, low : high + 1] += np.add.reduceat(values, starts)
        sums[1, low : high + 1] += np.add.reduceat(np.square(values, out=values), starts)
    means, squares = sums.cumsum(axis=1) / cuts
    return np.asarray(np.maximum(squares - means**2, 0)[which] * INT16_SCALE**2)
