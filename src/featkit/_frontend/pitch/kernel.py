"""The source of the pitch tracker's two kernels. The lanes hold lags, or candidates, of one frame.

The forward kernel measures each frame's NCCF and takes one step of Viterbi's search. The backward
kernel follows the best path back. Both start with the same three arguments:

- `tables`: the plan's addresses, by `PitchTable`.
- `costs`: the least cost of a path to each candidate. It has a row for the frame before the first,
  and then one for each frame. No back pointers are kept: the backward kernel finds them again.
- `scores`: each frame's NCCF at the measured lags, without the ballast.
"""

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from featkit._engines.constants import INT16_SCALE
from featkit._frontend.pitch.plan import (
    GROUP_SIZE,
    VECTOR_WIDTH,
    PitchKernelShape,
    PitchTable,
    round_up_to_vectors,
)
from featkit._jit.program import KernelFunction, KernelProgram
from featkit._jit.values import F32, I32, I64, Pointer, Value, vector_type

_FLOATS = vector_type(F32, VECTOR_WIDTH)
_INTEGERS = vector_type(I32, VECTOR_WIDTH)
_RUN = 8  # predecessors that are looked at together
# The vectors of lags whose sums the registers hold, by the processor's lanes.
_LAG_VECTORS_AT_ONCE = {16: 6, 8: 3, 4: 1}


def generate(program: KernelProgram, direction_and_shape: tuple[str, PitchKernelShape]) -> None:
    direction, shape = direction_and_shape
    writer = _ForwardWriter if direction == "forward" else _BackwardWriter
    writer(program.function("kernel", 8), shape).emit()


class _SearchWriter:
    """What the writers of both kernels share."""

    def __init__(self, f: KernelFunction, shape: PitchKernelShape) -> None:
        self._f = f
        self._shape = shape
        tables, costs, scores, *self._other_arguments = f.arguments
        self._tables = {name: tables.pointer_to(I64)[name].pointer_to(F32) for name in PitchTable}
        self._costs = costs.pointer_to(F32)
        self._scores = scores.pointer_to(F32)
        self._zero = f.constant(_FLOATS, 0)
        self._infinity = f.constant(_FLOATS, float("inf"))

    def _band(self, number: Value) -> tuple[Value, Pointer]:
        """The first lag and the weights that interpolate this vector of candidates."""
        weights = self._tables[PitchTable.BANDS] + number * (self._shape.band_height * VECTOR_WIDTH)
        return self._tables[PitchTable.BAND_STARTS].view(I64)[number], weights


class _ForwardWriter(_SearchWriter):
    """Writes kernel(tables, costs, scores, samples, heads, shift, ballasts, frames).

    Pre-emphasis treats a frame's first sample differently, so that one comes from `heads`.
    `ballasts` has two numbers for each frame: as first known, and as revised.
    """

    def emit(self) -> None:
        f, shape = self._f, self._shape
        samples, heads, shift, ballasts, frames = self._other_arguments
        window = f.local_array(_FLOATS, shape.reach // VECTOR_WIDTH).view(F32)
        nccf = f.local_array(_FLOATS, shape.lags // VECTOR_WIDTH).view(F32)
        best_runs = f.local_array(_INTEGERS, shape.post_vectors)
        with f.loop(0, frames) as frame:
            head = heads.pointer_to(F32)[frame * shift]
            energy = self._load_frame(samples.pointer_to(F32) + frame * shift, head, window)
            ballast = ballasts.pointer_to(F32) + 2 * frame
            self._correlate(window, energy, ballast, nccf, self._scores + frame * shape.lags)
            old_costs = self._costs + frame * shape.states
            self._search_posts(old_costs, best_runs)
            self._advance(old_costs, best_runs.view(I32), nccf)
        f.finish()

    def _load_frame(self, samples: Pointer, head: Value, window: Pointer) -> Value:
        """Copy a frame and the samples after it, less the frame's mean. Returns its energy."""
        f, shape = self._f, self._shape

        def sum_over_frame(term: Callable[[Value], Value]) -> Value:
            sums = f.variable(self._zero)
            with f.loop(0, round_up_to_vectors(shape.length), VECTOR_WIDTH) as i:
                is_inside = _load(self._tables[PitchTable.IN_FRAME], i)
                sums.value = term(_load(window, i)).mul_add(is_inside, sums.value)
            return _across_lanes(operator.add, sums.value)

        with f.loop(0, shape.reach, VECTOR_WIDTH) as i:
            _store(window, i, _load(samples, i) * INT16_SCALE)
        window[0] = head * INT16_SCALE
        mean = sum_over_frame(lambda x: x) / shape.length
        with f.loop(0, shape.reach, VECTOR_WIDTH) as i:
            _store(window, i, _load(window, i) - mean)
        return sum_over_frame(lambda x: x * x)

    def _correlate(
        self, window: Pointer, energy: Value, ballasts: Pointer, nccf: Pointer, scores: Pointer
    ) -> None:
        """Measure the NCCF: with the ballast into `nccf` for the search, and without into `scores`.

        The ballast is added under the root, and keeps quiet frames from deciding the path.
        """
        f, shape = self._f, self._shape
        first_ballast, revised_ballast = (ballasts[i].spread(VECTOR_WIDTH) for i in range(2))
        mean_norm = self._zero
        lags_at_once = VECTOR_WIDTH * _LAG_VECTORS_AT_ONCE[f.lanes]
        for first in range(0, shape.lags, lags_at_once):
            lags = range(first, min(shape.lags, first + lags_at_once), VECTOR_WIDTH)
            sums = {lag: (f.variable(self._zero), f.variable(self._zero)) for lag in lags}
            with f.loop(0, shape.length) as i:
                sample = window[i].spread(VECTOR_WIDTH)
                for lag, (products, squares) in sums.items():
                    later = _load(window + i, shape.first_lag + lag)
                    products.value = later.mul_add(sample, products.value)
                    squares.value = later.mul_add(later, squares.value)
            for lag, (products, squares) in sums.items():
                norm = (squares.value * energy).at_most(1e37)
                mean_norm = norm.mul_add(_load(self._tables[PitchTable.LAG_SHARES], lag), mean_norm)
                for target, square in ((nccf, norm + first_ballast), (scores, norm)):
                    _store(target, lag, (square > 0).choose(products.value / square.sqrt(), 0))
        # For a revised ballast, Kaldi does not measure again. It rescales by the mean norm.
        with f.when(ballasts[0].differs(ballasts[1]), rarely=True):
            mean_norm = _across_lanes(operator.add, mean_norm)
            old_square = first_ballast + mean_norm
            scale = (old_square / (revised_ballast + mean_norm).at_least(1e-30)).sqrt()
            with f.loop(0, shape.lags, VECTOR_WIDTH) as i:
                _store(nccf, i, _load(nccf, i) * scale)

    def _search_posts(self, old_costs: Pointer, best_runs: Pointer) -> None:
        """For each post, find the run of predecessors that holds its best one.

        The penalty is convex, so the best predecessors of a group's candidates lie between those
        of the posts at its two ends. `_advance` need look only there.
        """
        f, shape = self._f, self._shape
        post_penalties = self._tables[PitchTable.POST_PENALTIES].view(_FLOATS)
        with f.loop(0, shape.post_vectors) as posts:
            least = f.variable(self._infinity)
            best = f.variable(f.constant(_INTEGERS, 0))
            with f.loop(0, shape.states, _RUN) as run:
                penalties = post_penalties + (run * shape.post_vectors + posts)
                costs = [
                    penalties[j * shape.post_vectors] + (old_costs + run)[j].spread(VECTOR_WIDTH)
                    for j in range(_RUN)
                ]
                cost = _minimum(costs)
                is_better = cost < least.value
                best.value = is_better.choose(run.to(I32).spread(VECTOR_WIDTH), best.value)
                least.value = cost.at_most(least.value)
            best_runs[posts] = best.value

    def _advance(self, old_costs: Pointer, best_runs: Pointer, nccf: Pointer) -> None:
        """Write this frame's row of costs, which follows `old_costs`."""
        f, shape, tables = self._f, self._shape, self._tables
        new_costs = old_costs + shape.states
        lowest = f.variable(self._infinity)
        with f.loop(0, shape.states // GROUP_SIZE) as group:
            left, right = (best_runs[group + side].to(I64) for side in (0, 1))
            first = group * GROUP_SIZE
            # For each vector of the group, by its offset: the cheapest way to reach it.
            arrivals = {x: f.variable(self._infinity) for x in range(0, GROUP_SIZE, VECTOR_WIDTH)}
            with f.loop(left.at_most(right), left.at_least(right) + _RUN, _RUN) as run:
                penalties = tables[PitchTable.PENALTIES] + (shape.states + first - run)
                earlier = [(old_costs + run)[j].spread(VECTOR_WIDTH) for j in range(_RUN)]
                for offset, arrival in arrivals.items():
                    costs = [_load(penalties, offset - j) + cost for j, cost in enumerate(earlier)]
                    arrival.value = _minimum(costs).at_most(arrival.value)
            for offset, arrival in arrivals.items():
                score = self._interpolate(nccf, (first + offset) // VECTOR_WIDTH)
                place = first + offset
                base = _load(tables[PitchTable.BASE_COSTS], place) - score
                cost = arrival.value + (base + _load(tables[PitchTable.SOFT_COSTS], place) * score)
                _store(new_costs, place, cost)
                lowest.value = cost.at_most(lowest.value)
        # Keep the least cost at zero, or float32 would soon be too coarse.
        floor = _across_lanes(Value.at_most, lowest.value)
        with f.loop(0, shape.states, VECTOR_WIDTH) as i:
            _store(new_costs, i, _load(new_costs, i) - floor)

    def _interpolate(self, nccf: Pointer, band: Value) -> Value:
        """The NCCF at one vector of candidates. Two chains of sums keep the core busy."""
        start, weights = self._band(band)
        sums = [self._zero, self._zero]
        for j in range(self._shape.band_height):
            measured = (nccf + start)[j].spread(VECTOR_WIDTH)
            sums[j % 2] = measured.mul_add(_load(weights, j * VECTOR_WIDTH), sums[j % 2])
        return sums[0] + sums[1]


class _BackwardWriter(_SearchWriter):
    """Writes kernel(tables, costs, scores, result, first, write_stop, stop, state).

    The kernel starts at frame `stop - 1` from the candidate `state`, or with -1 from the best one.
    It follows the path back to frame `first`, and returns the candidate of the frame before that.
    The rows of `result` before `write_stop` get their NCCF and pitch.
    """

    def emit(self) -> None:
        f, shape = self._f, self._shape
        result, first, write_stop, stop, last_state = self._other_arguments
        state = f.variable(last_state)
        with f.when(last_state < 0):
            state.value = self._cheapest(lambda i: _load(self._costs + stop * shape.states, i))
        with f.loop(0, stop - first) as steps_back:
            frame = stop - 1 - steps_back
            with f.when(frame < write_stop):
                start, band = self._band(state.value // VECTOR_WIDTH)
                scores = self._scores + (frame * shape.lags + start)
                weights = band + state.value % VECTOR_WIDTH
                row = result.pointer_to(F32) + 2 * frame
                terms = (scores[j] * weights[j * VECTOR_WIDTH] for j in range(shape.band_height))
                row[0] = reduce(operator.add, terms)
                row[1] = self._tables[PitchTable.HERTZ][state.value]
            old_costs = self._costs + frame * shape.states
            penalties = self._tables[PitchTable.PENALTIES] + (shape.states - state.value)
            state.value = self._cheapest(lambda i: _load(old_costs, i) + _load(penalties, i))
        f.finish(state.value)

    def _cheapest(self, costs_from: Callable[[Value], Value]) -> Value:
        """The first candidate with the least cost. `costs_from(i)` is a vector of their costs."""
        f = self._f
        least = f.variable(self._infinity)
        best = f.variable(f.constant(_INTEGERS, 0))
        with f.loop(0, self._shape.states, VECTOR_WIDTH) as i:
            cost = costs_from(i)
            best.value = (cost < least.value).choose(i.to(I32).spread(VECTOR_WIDTH), best.value)
            least.value = cost.at_most(least.value)
        candidates = best.value + f.table(I32, range(VECTOR_WIDTH)).view(_INTEGERS)[0]
        is_least = least.value.equals(_across_lanes(Value.at_most, least.value))
        tied = is_least.choose(candidates, self._shape.states - 1)
        return _across_lanes(Value.at_most, tied).lane(0).to(I64)


def _load(floats: Pointer, index: Value | int) -> Value:
    return (floats + index).view(_FLOATS)[0]


def _store(floats: Pointer, index: Value | int, vector: Value) -> None:
    (floats + index).view(_FLOATS)[0] = vector


def _minimum(vectors: Sequence[Value]) -> Value:
    """The minimum in each lane, as a tree, which waits less than a chain would."""
    half = len(vectors) // 2
    return _minimum(vectors[:half]).at_most(_minimum(vectors[half:])) if half else vectors[0]


def _across_lanes(combine: Callable[[Value, Value], Value], vector: Value) -> Value:
    """Combine all lanes, and leave the result in each."""
    for distance in (8, 4, 2, 1):
        vector = combine(vector, vector.pick([lane ^ distance for lane in range(VECTOR_WIDTH)]))
    return vector
