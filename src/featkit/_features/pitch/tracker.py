"""The cheapest path through the candidates of all frames, by Viterbi's search."""

import numpy as np

from featkit._features.pitch.ballast import Schedule, schedule
from featkit._features.pitch.plan import PitchPlan
from featkit._features.steps import Stepped
from featkit._native import loader
from featkit._native.arena import address, aligned
from featkit._rows import LONG_BYTES, Array, Rows, rows_of, spans

_BEST = -1  # in place of a candidate


def track(plan: PitchPlan, samples: Array | Rows) -> Array:
    """Each frame's NCCF and its pitch in Hz. The samples must give a frame."""
    step = plan.low_pass
    signal = Stepped(step, samples, 1) if isinstance(samples, Rows) else step.whole(samples)
    known = schedule(plan, samples.shape[0], signal)
    result = np.empty((len(known.ballasts), 2), np.float32)
    search = _Search(plan, signal, known.ballasts, result)
    if plan.options.simulate_first_pass_online:
        unrevised = _Search(plan, signal, known.ballasts[:, [0, 0]].copy("C"), result)
        _decide_by_chunks(known, plan.options.max_frames_latency, unrevised, search)
    else:
        search.decide_all()
    return result


def _decide_by_chunks(known: Schedule, latency: int, early: "_Search", late: "_Search") -> None:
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
            loader.load("featkit._features.pitch.kernel", (name, plan.shape), 8)
            for name in ("forward", "backward")
        )

    def decide_all(self) -> None:
        """Paths never cross. So where the outermost two have met, all before is decided."""
        done, frames = 0, len(self._result)
        for first, stop in list(spans(frames, self._size))[1:-1]:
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
            rows = address(self._result) + 8 * origin
            state = self._backward(self._tables, *map(address, held), rows, *own, state)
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
        costs = aligned(4 * (len(ballasts) + 1) * shape.states).view("f4").reshape(-1, shape.states)
        costs[0], scores = self._starts[number], np.empty((len(ballasts), shape.lags), np.float32)
        start = plan.first_sample + first * plan.shift
        samples = self._samples(start, (len(ballasts) - 1) * plan.shift + shape.reach)
        places = map(address, (costs, scores, *samples))
        self._forward(self._tables, *places, plan.shift, address(ballasts), len(ballasts))
        self._starts[number + 1 : number + 2] = [costs[-1].copy()]
        return costs, scores

    def _samples(self, start: int, count: int) -> tuple[Array, Array]:
        """Pre-emphasised, and as they are where they start a frame. Zeros lie beyond the ends."""
        low, high = max(0, start), min(start + count, self._signal.shape[0])
        samples = np.zeros(count, np.float32)
        (inside := samples[low - start : high - start])[:] = rows_of(self._signal, low, high)
        if not (coefficient := self._plan.options.preemphasis_coefficient):
            return samples, samples
        heads = samples * np.float32(1 - coefficient)
        inside -= np.float32(coefficient) * np.append(inside[0], inside[:-1])
        return samples, heads
