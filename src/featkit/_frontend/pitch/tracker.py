"""What Kaldi knows of the audio's loudness at each frame, if the audio comes in chunks.

Its program always has at least two: all of the audio, and then the end that the filter held back.
"""

import math
from typing import NamedTuple

import numpy as np

from featkit._frontend.options import INT16_SCALE
from featkit._frontend.pitch.plan import PitchPlan
from featkit._frontend.steps.base import SteppedRows
from featkit._jit import loader
from featkit._jit.arena import address_of, aligned_bytes
from featkit._rows import LONG_BYTES, Array, Rows, read_rows, split_into_spans

_BLOCK = 2**19
_REVISED_FROM = 0.01  # a difference of variances, as a share of their sum


class BallastSchedule(NamedTuple):
    ballasts: Array  # for each frame: as first known, and as revised
    stops: Array  # the frames that are there after each chunk
    revised_in: int  # a chunk


def schedule(plan: PitchPlan, samples: int, signal: Array | Rows) -> BallastSchedule:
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
    return BallastSchedule(np.minimum(ballasts, np.float32(1e37)), stops, revised_in)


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
    for first, stop in split_into_spans(int(cuts[-1]), _BLOCK):
        values = read_rows(signal, first, stop).astype(np.float64)
        low, high = np.searchsorted(cuts, (first + 1, stop))
        starts = np.append(0, cuts[low:high] - first)
        sums[0, low : high + 1] += np.add.reduceat(values, starts)
        sums[1, low : high + 1] += np.add.reduceat(np.square(values, out=values), starts)
    means, squares = sums.cumsum(axis=1) / cuts
    return np.asarray(np.maximum(squares - means**2, 0)[which] * INT16_SCALE**2)


# MERGED: The cheapest path through the candidates of all frames, by Viterbi's search.


_BEST = -1  # in place of a candidate


def track_pitch(plan: PitchPlan, samples: Array | Rows) -> Array:
    """Each frame's NCCF and its pitch in Hz. The samples must give a frame."""
    step = plan.low_pass
    signal = SteppedRows(step, samples, 1) if isinstance(samples, Rows) else step.whole(samples)
    known = schedule(plan, samples.shape[0], signal)
    result = np.empty((len(known.ballasts), 2), np.float32)
    search = _Search(plan, signal, known.ballasts, result)
    if plan.options.simulate_first_pass_online:
        unrevised = _Search(plan, signal, known.ballasts[:, [0, 0]].copy("C"), result)
        _decide_by_chunks(known, plan.options.max_frames_latency, unrevised, search)
    else:
        search.decide_all()
    return result


def _decide_by_chunks(
    known: BallastSchedule, latency: int, early: "_Search", late: "_Search"
) -> None:
    done, stops = 0, known.stops.tolist()
    for chunk, stop in enumerate(stops[:-2]):  # The last two come together.
        if (ready := stop - latency) > done:
            (early if chunk < known.revised_in else late).trace(done, ready, stop, _BEST)
            done = ready
    late.trace(done, stops[-1], stops[-1], _BEST)


class _Search:
    """It holds the costs of two blocks of frames. Any other is computed again from its start."""

    def __init__(
        self, plan: PitchPlan, signal: Array | Rows, ballasts: Array, result: Array
    ) -> None:
        self._plan, self._signal, self._ballasts, self._result = plan, signal, ballasts, result
        self._size = LONG_BYTES // (4 * (plan.shape.states + plan.shape.lags)) - 2
        self._starts = [np.where(np.arange(plan.shape.states) < plan.candidates, 0, np.inf)]
        self._held: dict[int, tuple[Array, Array]] = {}
        self._tables = plan.tables.buffer_info()[0]
        self._forward, self._backward = (
            loader.load("featkit._frontend.pitch.kernel", (name, plan.shape), 8)
            for name in ("forward", "backward")
        )

    def decide_all(self) -> None:
        """Paths never cross. So where the outermost two have met, all before is decided."""
        done, frames = 0, len(self._result)
        for first, stop in list(split_into_spans(frames, self._size))[1:-1]:
            ends = {self.trace(first, 0, stop, state) for state in (0, self._plan.candidates - 1)}
            if len(ends) == 1:
                self.trace(done, first, first, ends.pop())
                done = first
        self.trace(done, frames, frames, _BEST)

    def trace(self, first: int, write_stop: int, stop: int, state: int) -> int:
        """As the backward kernel, over any blocks."""
        for number in reversed(range(first // self._size, -(-stop // self._size))):
            origin, held = number * self._size, self._block(number)
            own = max(0, first - origin), write_stop - origin, min(self._size, stop - origin)
            rows = address_of(self._result) + 8 * origin
            state = self._backward(self._tables, *map(address_of, held), rows, *own, state)
        return state

    def _block(self, number: int) -> tuple[Array, Array]:
        for due in range(min(number, len(self._starts) - 1), number + 1):
            if due not in self._held:
                if len(self._held) > 1:
                    del self._held[max(self._held, key=lambda other: abs(other - due))]
                self._held[due] = self._computed(due)
        return self._held[number]

    def _computed(self, number: int) -> tuple[Array, Array]:
        plan, shape, first = self._plan, self._plan.shape, number * self._size
        ballasts = self._ballasts[first : first + self._size]
        costs = (
            aligned_bytes(4 * (len(ballasts) + 1) * shape.states)
            .view("f4")
            .reshape(-1, shape.states)
        )
        costs[0], scores = self._starts[number], np.empty((len(ballasts), shape.lags), np.float32)
        start = plan.first_sample + first * plan.shift
        samples = self._samples(start, (len(ballasts) - 1) * plan.shift + shape.reach)
        places = map(address_of, (costs, scores, *samples))
        self._forward(self._tables, *places, plan.shift, address_of(ballasts), len(ballasts))
        self._starts[number + 1 : number + 2] = [costs[-1].copy()]
        return costs, scores

    def _samples(self, start: int, count: int) -> tuple[Array, Array]:
        """Pre-emphasised, and as they are where they start a frame. Zeros lie beyond the ends."""
        low, high = max(0, start), min(start + count, self._signal.shape[0])
        samples = np.zeros(count, np.float32)
        (inside := samples[low - start : high - start])[:] = read_rows(self._signal, low, high)
        if not (coefficient := self._plan.options.preemphasis_coefficient):
            return samples, samples
        heads = samples * np.float32(1 - coefficient)
        inside -= np.float32(coefficient) * np.append(inside[0], inside[:-1])
        return samples, heads
