"""Track the pitch of one utterance: the cheapest path through the candidates, by Viterbi's search.

The search depends on the ballast, a term that grows with the audio's loudness and keeps quiet
frames from deciding the path. Kaldi's tracker takes its audio in chunks, and so knows the loudness
only of the chunks so far. Even its offline program has two: all of the audio, and then the end that
the low-pass filter held back. To give Kaldi's values, this module works out what Kaldi would have
known at each frame, although it has all the audio at hand.
"""

import math
from typing import NamedTuple

import numpy as np

from featkit._engines.constants import INT16_SCALE
from featkit._frontend.pitch.plan import PitchPlan
from featkit._frontend.steps.base import SteppedRows
from featkit._jit import loader
from featkit._jit.arena import address_of, aligned_bytes
from featkit._rows import LONG_BYTES, Array, Rows, read_rows, split_into_spans

_BEST_CANDIDATE = -1  # asks the backward kernel to start from the cheapest
_VARIANCE_BLOCK_SAMPLES = 2**19
# Kaldi revises the ballast only if two variances differ by this share of their sum.
_REVISION_THRESHOLD = 0.01


class BallastSchedule(NamedTuple):
    """What Kaldi knows of the loudness, and when."""

    ballasts: Array  # (frames, 2): as first known, and as revised at --recompute-frame
    frames_after_chunk: Array
    revising_chunk: int  # the chunk in which that revision happens


def track_pitch(plan: PitchPlan, samples: Array | Rows) -> Array:
    """(frames, 2): each frame's NCCF, and its pitch in Hz. The samples must give a frame."""
    signal: Array | Rows
    if isinstance(samples, Rows):
        signal = SteppedRows(plan.low_pass, samples, 1)
    else:
        signal = plan.low_pass.whole(samples)
    schedule = _schedule_ballast(plan, samples.shape[0], signal)
    result = np.empty((len(schedule.ballasts), 2), np.float32)
    search = _ViterbiSearch(plan, signal, schedule.ballasts, result)
    if plan.options.simulate_first_pass_online:
        never_revised = schedule.ballasts[:, [0, 0]].copy("C")
        unrevised_search = _ViterbiSearch(plan, signal, never_revised, result)
        _decide_by_chunks(schedule, plan.options.max_frames_latency, unrevised_search, search)
    else:
        search.decide_all()
    return result


def _decide_by_chunks(
    schedule: BallastSchedule, latency: int, unrevised: "_ViterbiSearch", revised: "_ViterbiSearch"
) -> None:
    """Decide each frame as an online decoder first sees it: by the best path after its chunk."""
    stops = schedule.frames_after_chunk.tolist()
    decided = 0
    for chunk, stop in enumerate(stops[:-2]):  # The last two chunks come together.
        ready = stop - latency
        if ready > decided:
            search = unrevised if chunk < schedule.revising_chunk else revised
            search.trace_back(decided, ready, stop, _BEST_CANDIDATE)
            decided = ready
    revised.trace_back(decided, stops[-1], stops[-1], _BEST_CANDIDATE)


class _SearchBlock(NamedTuple):
    """The forward kernel's results for one block of frames."""

    costs: Array
    scores: Array


class _ViterbiSearch:
    """The search over one utterance, which writes its decisions into `result`.

    The frames are taken in blocks, and only two blocks are held. For any other, the costs at its
    start are kept, from which it can be computed again.
    """

    def __init__(
        self, plan: PitchPlan, signal: Array | Rows, ballasts: Array, result: Array
    ) -> None:
        self._plan = plan
        self._signal = signal
        self._ballasts = ballasts
        self._result = result
        self._block_frames = LONG_BYTES // (4 * (plan.shape.states + plan.shape.lags)) - 2
        self._start_costs = [np.where(np.arange(plan.shape.states) < plan.candidates, 0, np.inf)]
        self._held: dict[int, _SearchBlock] = {}
        self._tables, _ = plan.tables.buffer_info()
        self._forward = loader.load("featkit._frontend.pitch.kernel", ("forward", plan.shape), 8)
        self._backward = loader.load("featkit._frontend.pitch.kernel", ("backward", plan.shape), 8)

    def decide_all(self) -> None:
        """Decide every frame by the best path over the whole utterance.

        Paths never cross. So if those from the lowest and the highest candidate at a block's end
        have met by its start, all paths have, and every earlier frame can be decided at once.
        """
        frames = len(self._result)
        outermost = 0, self._plan.candidates - 1
        decided = 0
        for first, stop in list(split_into_spans(frames, self._block_frames))[1:-1]:
            origins = {self.trace_back(first, 0, stop, state) for state in outermost}
            if len(origins) == 1:
                self.trace_back(decided, first, first, origins.pop())
                decided = first
        self.trace_back(decided, frames, frames, _BEST_CANDIDATE)

    def trace_back(self, first: int, write_stop: int, stop: int, state: int) -> int:
        """Follow a path from `state` at frame `stop - 1` back to frame `first`, over any blocks.

        The frames before `write_stop` are written. Returns the candidate of frame `first - 1`.
        """
        size = self._block_frames
        for number in reversed(range(first // size, -(-stop // size))):
            block = self._block(number)
            origin = number * size
            state = self._backward(
                self._tables,
                address_of(block.costs),
                address_of(block.scores),
                address_of(self._result) + 8 * origin,
                max(0, first - origin),
                write_stop - origin,
                min(size, stop - origin),
                state,
            )
        return state

    def _block(self, wanted: int) -> _SearchBlock:
        """This block, after any earlier ones that are needed to know the costs at its start."""
        for number in range(min(wanted, len(self._start_costs) - 1), wanted + 1):
            if number not in self._held:
                if len(self._held) > 1:
                    farthest = max(self._held, key=lambda other: abs(other - number))
                    del self._held[farthest]
                self._held[number] = self._run_forward(number)
        return self._held[wanted]

    def _run_forward(self, number: int) -> _SearchBlock:
        plan, shape = self._plan, self._plan.shape
        first = number * self._block_frames
        ballasts = self._ballasts[first : first + self._block_frames]
        frames = len(ballasts)
        costs = aligned_bytes(4 * (frames + 1) * shape.states).view(np.float32)
        costs = costs.reshape(frames + 1, shape.states)
        costs[0] = self._start_costs[number]
        scores = np.empty((frames, shape.lags), np.float32)
        samples, heads = self._emphasised_samples(
            plan.first_sample + first * plan.shift, (frames - 1) * plan.shift + shape.reach
        )
        addresses = map(address_of, (costs, scores, samples, heads))
        self._forward(self._tables, *addresses, plan.shift, address_of(ballasts), frames)
        if number + 1 == len(self._start_costs):
            self._start_costs.append(costs[-1].copy())
        return _SearchBlock(costs, scores)

    def _emphasised_samples(self, start: int, count: int) -> tuple[Array, Array]:
        """These samples after pre-emphasis: as they are inside a frame, and as a frame's first.

        Zeros lie beyond the ends.
        """
        low, high = max(0, start), min(start + count, self._signal.shape[0])
        samples = np.zeros(count, np.float32)
        inside = samples[low - start : high - start]
        inside[:] = read_rows(self._signal, low, high)
        coefficient = self._plan.options.preemphasis_coefficient
        if not coefficient:
            return samples, samples
        heads = samples * np.float32(1 - coefficient)
        inside -= np.float32(coefficient) * np.append(inside[0], inside[:-1])
        return samples, heads


def _schedule_ballast(plan: PitchPlan, samples: int, signal: Array | Rows) -> BallastSchedule:
    """The schedule for audio of so many `samples`, which gave this filtered `signal`."""
    options = plan.options
    frames = plan.frame_count(samples)
    chunk_ends = np.append(_filtered_after_each_chunk(plan, samples), signal.shape[0])
    complete_frames = (chunk_ends - plan.span - plan.first_sample) // plan.shift + 1
    frames_after_chunk = np.where(chunk_ends < plan.span, 0, complete_frames).clip(0, frames)
    frames_after_chunk[-1] = frames

    variances = np.empty((frames, 2), np.float32)
    revising_chunk = 0
    if options.nccf_ballast_online:
        frame_ends = np.arange(frames) * plan.shift + (plan.first_sample + plan.span)
        variances[:] = _variances_up_to(signal, np.minimum(frame_ends, signal.shape[0]))[:, None]
    else:
        by_chunk = _variances_up_to(signal, chunk_ends)
        variances[:] = np.repeat(by_chunk, np.diff(frames_after_chunk, prepend=0))[:, None]
        revising_chunk = int(np.searchsorted(frames_after_chunk, options.recompute_frame))
        revising_chunk = min(revising_chunk, len(by_chunk) - 1)
        early = variances[: options.recompute_frame]
        first_known, revised = early[:, 0], by_chunk[revising_chunk]
        if (abs(first_known - revised) > _REVISION_THRESHOLD * (first_known + revised)).any():
            early[:, 1] = revised

    with np.errstate(over="ignore"):
        ballasts = np.square(variances * (plan.length * math.sqrt(options.nccf_ballast)))
    ballasts = np.minimum(ballasts, np.float32(1e37))
    return BallastSchedule(ballasts, frames_after_chunk, revising_chunk)


def _filtered_after_each_chunk(plan: PitchPlan, samples: int) -> Array:
    """How many samples Kaldi's low-pass filter has given after each chunk of the audio.

    The filter gives no sample until it has all that this depends on. As in Kaldi, time is counted
    in ticks, in which the samples of both rates are whole.
    """
    options = plan.options
    chunk_size = int(options.frames_per_chunk * plan.rate * options.frame_shift / 1000) or samples
    ticks_per_second = math.lcm(plan.rate, plan.low_rate)
    reach_seconds = np.float32(options.lowpass_filter_width / (2 * options.lowpass_cutoff))
    reach = int(reach_seconds * np.float32(ticks_per_second))
    taken = np.minimum(np.arange(chunk_size, samples + chunk_size, chunk_size), samples)
    ends = taken * (ticks_per_second // plan.rate)
    return np.asarray(-((reach - ends) // (ticks_per_second // plan.low_rate))).clip(0)


def _variances_up_to(signal: Array | Rows, ends: Array) -> Array:
    """The variance of all samples before each of these ends, on the int16 scale."""
    cuts, cut_of_end = np.unique(np.maximum(ends, 1), return_inverse=True)
    sums = np.zeros((2, len(cuts)))  # of the samples between two cuts, and of their squares
    for first, stop in split_into_spans(int(cuts[-1]), _VARIANCE_BLOCK_SAMPLES):
        values = read_rows(signal, first, stop).astype(np.float64)
        low, high = np.searchsorted(cuts, (first + 1, stop))
        starts = np.append(0, cuts[low:high] - first)
        sums[0, low : high + 1] += np.add.reduceat(values, starts)
        sums[1, low : high + 1] += np.add.reduceat(np.square(values, out=values), starts)
    means, mean_squares = sums.cumsum(axis=1) / cuts
    return np.asarray(np.maximum(mean_squares - means**2, 0)[cut_of_end] * INT16_SCALE**2)
