"""The source of the tracker's two kernels. The lanes hold lags, or candidates, of one frame."""

from collections.abc import Callable, Sequence
from functools import reduce
from operator import add

from featkit._frontend.options import INT16_SCALE
from featkit._frontend.pitch.plan import GROUP, WIDTH, PitchKernelShape, PitchTable, whole_vectors
from featkit._jit.program import KernelFunction, KernelProgram
from featkit._jit.values import F32, I32, I64, Pointer, Value, vector_type

_FLOATS, _INTEGERS = vector_type(F32, WIDTH), vector_type(I32, WIDTH)
_RUN = 8  # predecessors that are looked at together
_INFINITY = float("inf")


def generate(program: KernelProgram, name_and_shape: tuple[str, PitchKernelShape]) -> None:
    name, shape = name_and_shape
    (_Forward if name == "forward" else _Backward)(program.function("kernel", 8), shape).emit()


class _Kernel:
    """`costs` has a row for the frame before the first, and then one for each: the least cost of a
    path to each candidate. `scores` has each frame's NCCF at the measured lags."""

    def __init__(self, f: KernelFunction, shape: PitchKernelShape) -> None:
        self._f, self._shape = f, shape
        addresses, costs, scores, *self._arguments = f.arguments
        self._tables = {x: addresses.pointer_to(I64)[x].pointer_to(F32) for x in PitchTable}
        self._costs, self._scores = costs.pointer_to(F32), scores.pointer_to(F32)
        self._zero, self._infinity = f.constant(_FLOATS, 0), f.constant(_FLOATS, _INFINITY)

    def _band(self, number: Value) -> tuple[Value, Pointer]:
        weights = self._tables[PitchTable.BANDS] + number * (self._shape.height * WIDTH)
        return self._tables[PitchTable.BAND_STARTS].view(I64)[number], weights


class _Forward(_Kernel):
    """kernel(tables, costs, scores, samples, heads, shift, ballasts, frames)

    A frame's first sample comes from `heads`. It has two ballasts: as first known, and as revised.
    """

    def emit(self) -> None:
        f, shape = self._f, self._shape
        samples, heads, shift, ballasts, frames = self._arguments
        window, nccf = (
            f.local_array(_FLOATS, n // WIDTH).view(F32) for n in (shape.reach, shape.lags)
        )
        runs = f.local_array(_INTEGERS, shape.posts)
        with f.loop(0, frames) as frame:
            head = heads.pointer_to(F32)[frame * shift]
            energy = self._load(samples.pointer_to(F32) + frame * shift, head, window)
            ballast = ballasts.pointer_to(F32) + 2 * frame
            self._correlate(window, energy, ballast, nccf, self._scores + frame * shape.lags)
            before = self._costs + frame * shape.states
            self._find_runs(before, runs)
            self._advance(before, runs.view(I32), nccf)
        f.finish()

    def _load(self, samples: Pointer, head: Value, window: Pointer) -> Value:
        """Take off the frame's mean, also from what follows it. Returns the frame's energy."""
        f, shape = self._f, self._shape

        def total(term: Callable[[Value], Value]) -> Value:
            sums = f.variable(self._zero)
            with f.loop(0, whole_vectors(shape.length), WIDTH) as i:
                inside = _at(self._tables[PitchTable.IN_FRAME], i)
                sums.value = term(_at(window, i)).mul_add(inside, sums.value)
            return _across(add, sums.value)

        with f.loop(0, shape.reach, WIDTH) as i:
            _put(window, i, _at(samples, i) * INT16_SCALE)
        window[0] = head * INT16_SCALE
        mean = total(lambda x: x) / shape.length
        with f.loop(0, shape.reach, WIDTH) as i:
            _put(window, i, _at(window, i) - mean)
        return total(lambda x: x * x)

    def _correlate(
        self, window: Pointer, energy: Value, ballasts: Pointer, nccf: Pointer, scores: Pointer
    ) -> None:
        """The ballast keeps quiet frames from deciding the path. `scores` have none."""
        f, shape, mean_norm = self._f, self._shape, self._zero
        old, new = (ballasts[i].spread(WIDTH) for i in range(2))
        together = WIDTH * {16: 6, 8: 3}.get(f.lanes, 1)  # What the registers hold.
        for first in range(0, shape.lags, together):
            lags = range(first, min(shape.lags, first + together), WIDTH)
            sums = {lag: (f.variable(self._zero), f.variable(self._zero)) for lag in lags}
            with f.loop(0, shape.length) as i:
                sample = window[i].spread(WIDTH)
                for lag, (products, squares) in sums.items():
                    later = _at(window + i, shape.first_lag + lag)
                    products.value = later.mul_add(sample, products.value)
                    squares.value = later.mul_add(later, squares.value)
            for lag, (products, squares) in sums.items():
                norm = (squares.value * energy).at_most(1e37)
                mean_norm = norm.mul_add(_at(self._tables[PitchTable.LAG_SHARES], lag), mean_norm)
                for target, square in ((nccf, norm + old), (scores, norm)):
                    _put(target, lag, (square > 0).choose(products.value / square.sqrt(), 0))
        with f.when(ballasts[0].differs(ballasts[1]), rarely=True):  # Kaldi only rescales.
            mean_norm = _across(add, mean_norm)
            scale = ((old + mean_norm) / (new + mean_norm).at_least(1e-30)).sqrt()
            with f.loop(0, shape.lags, WIDTH) as i:
                _put(nccf, i, _at(nccf, i) * scale)

    def _find_runs(self, before: Pointer, runs: Pointer) -> None:
        """Where the best predecessor of each post is. As the penalty is convex, those of a group's
        candidates lie between those of the posts at its ends."""
        f, shape = self._f, self._shape
        penalties = self._tables[PitchTable.POST_PENALTIES].view(_FLOATS)
        with f.loop(0, shape.posts) as posts:
            least, best = f.variable(self._infinity), f.variable(f.constant(_INTEGERS, 0))
            with f.loop(0, shape.states, _RUN) as run:
                own = penalties + (run * shape.posts + posts)
                cost = _least(
                    [own[j * shape.posts] + (before + run)[j].spread(WIDTH) for j in range(_RUN)]
                )
                best.value = (cost < least.value).choose(run.to(I32).spread(WIDTH), best.value)
                least.value = cost.at_most(least.value)
            runs[posts] = best.value

    def _advance(self, before: Pointer, runs: Pointer, nccf: Pointer) -> None:
        f, shape, tables = self._f, self._shape, self._tables
        after, lowest = before + shape.states, f.variable(self._infinity)
        with f.loop(0, shape.states // GROUP) as group:
            ends, first = [runs[group + side].to(I64) for side in (0, 1)], group * GROUP
            halves = {half: f.variable(self._infinity) for half in range(0, GROUP, WIDTH)}
            with f.loop(ends[0].at_most(ends[1]), ends[0].at_least(ends[1]) + _RUN, _RUN) as run:
                penalties = tables[PitchTable.PENALTIES] + (shape.states + first - run)
                earlier = [(before + run)[j].spread(WIDTH) for j in range(_RUN)]
                for half, least in halves.items():
                    costs = [_at(penalties, half - j) + cost for j, cost in enumerate(earlier)]
                    least.value = _least(costs).at_most(least.value)
            for half, least in halves.items():
                start, weights = self._band((first + half) // WIDTH)
                constraints = [self._zero, self._zero]
                for j in range(shape.height):
                    measured = (nccf + start)[j].spread(WIDTH)
                    constraints[j % 2] = measured.mul_add(
                        _at(weights, j * WIDTH), constraints[j % 2]
                    )
                score, place = constraints[0] + constraints[1], first + half
                own = _at(tables[PitchTable.BASE_COSTS], place) - score
                cost = least.value + (own + _at(tables[PitchTable.SOFT_COSTS], place) * score)
                _put(after, place, cost)
                lowest.value = cost.at_most(lowest.value)
        floor = _across(Value.at_most, lowest.value)
        with f.loop(0, shape.states, WIDTH) as i:  # Or float32 would soon be too coarse.
            _put(after, i, _at(after, i) - floor)


class _Backward(_Kernel):
    """kernel(tables, costs, scores, result, first, write_stop, stop, state)

    From a candidate of the frame before `stop`, or with -1 from its best, it follows the path back
    to `first`, and returns the candidate before that. Rows before `write_stop` get NCCF and pitch.
    """

    def emit(self) -> None:
        f, shape = self._f, self._shape
        result, first, write_stop, stop, last = self._arguments
        state = f.variable(last)
        with f.when(last < 0):
            state.value = self._best(lambda i: _at(self._costs + stop * shape.states, i))
        with f.loop(0, stop - first) as step:
            frame = stop - 1 - step
            with f.when(frame < write_stop):
                start, weights = self._band(state.value // WIDTH)
                scores, weights = (
                    self._scores + (frame * shape.lags + start),
                    weights + state.value % WIDTH,
                )
                row = result.pointer_to(F32) + 2 * frame
                row[0] = reduce(add, (scores[j] * weights[j * WIDTH] for j in range(shape.height)))
                row[1] = self._tables[PitchTable.HERTZ][state.value]
            before = self._costs + frame * shape.states
            penalties = self._tables[PitchTable.PENALTIES] + (shape.states - state.value)
            state.value = self._best(lambda i: _at(before, i) + _at(penalties, i))
        f.finish(state.value)

    def _best(self, cost_at: Callable[[Value], Value]) -> Value:
        """The first candidate with the least cost."""
        f = self._f
        least, best = f.variable(self._infinity), f.variable(f.constant(_INTEGERS, 0))
        with f.loop(0, self._shape.states, WIDTH) as i:
            cost = cost_at(i)
            best.value = (cost < least.value).choose(i.to(I32).spread(WIDTH), best.value)
            least.value = cost.at_most(least.value)
        places = best.value + f.table(I32, range(WIDTH)).view(_INTEGERS)[0]
        is_least = least.value.equals(_across(Value.at_most, least.value))
        return (
            _across(Value.at_most, is_least.choose(places, self._shape.states - 1)).lane(0).to(I64)
        )


def _at(values: Pointer, index: Value | int) -> Value:
    return (values + index).view(_FLOATS)[0]


def _put(values: Pointer, index: Value | int, value: Value) -> None:
    (values + index).view(_FLOATS)[0] = value


def _least(values: Sequence[Value]) -> Value:
    half = len(values) // 2
    return _least(values[:half]).at_most(_least(values[half:])) if half else values[0]


def _across(combine: Callable[[Value, Value], Value], value: Value) -> Value:
    """Of all lanes, in each."""
    for distance in (8, 4, 2, 1):
        value = combine(value, value.pick([lane ^ distance for lane in range(WIDTH)]))
    return value
