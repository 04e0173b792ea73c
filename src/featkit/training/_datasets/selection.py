"""Which records of which sources make up an epoch: limits, and weights."""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featkit._errors import DataError
from featkit._rows import Array
from featkit.training._datasets.options import DatasetOptions
from featkit.training._seeding import generator

_log = logging.getLogger(__name__)

Numbers = NDArray[np.int64]
Measure = Callable[[int, Numbers], Array]  # of a source's rows; NaN where it is not known


class Draws(NamedTuple):
    """Records by their number in the selection, and how often each has been served before."""

    picks: Numbers
    turns: Numbers


class RecordSelection:
    def __init__(
        self,
        names: Sequence[str],
        sizes: Sequence[int],
        options: DatasetOptions,
        **measures: Measure,
    ) -> None:
        self.dropped: dict[str, int] = {}
        self.rows = [
            self._within_limits(number, np.arange(size), options, measures)
            for number, size in enumerate(sizes)
        ]
        if counts := ", ".join(f"{n} by {name}" for name, n in self.dropped.items() if n):
            _log.warning("of %d records, the limits leave out %s", sum(sizes), counts)
        for name, size, rows in zip(names, sizes, self.rows, strict=True):
            if not len(rows):
                cause = f"the limits leave none of the {size} records of {name}"
                raise DataError(cause if size else f"{name} has no records")
        self._starts, self._seed = np.cumsum([0, *map(len, self.rows)]), options.seed
        self.size = int(self._starts[-1])
        self.shares = None if options.weights is None else _shares(self.size, options.weights)
        self._drawn: tuple[int, Draws] | None = None

    def _within_limits(
        self, source: int, rows: Numbers, options: DatasetOptions, measures: dict[str, Measure]
    ) -> Numbers:
        for kind, measure in measures.items():
            values = None
            for name, is_beyond in ((f"min_{kind}", np.less), (f"max_{kind}", np.greater)):
                if (limit := getattr(options, name)) is not None:
                    values = measure(source, rows) if values is None else values
                    is_out = is_beyond(values, limit)
                    self.dropped[name] = self.dropped.get(name, 0) + int(is_out.sum())
                    rows, values = rows[~is_out], values[~is_out]
        return rows

    def draws(self, lap: int, indices: Numbers | None = None) -> Draws:
        """What these indices of the dataset, or all, stand for in this pass."""
        indices = np.arange(self.size) if indices is None else indices
        if self.shares is None:
            return Draws(indices, np.full(len(indices), lap))
        if not (drawn := self._drawn) or drawn[0] != lap:
            served = zip(_served(self.shares, lap), _served(self.shares, lap + 1), strict=True)
            each = [self._weighted(source, *span) for source, span in enumerate(served)]
            drawn = self._drawn = lap, Draws(*map(np.concatenate, zip(*each, strict=True)))
        return Draws(drawn[1].picks[indices], drawn[1].turns[indices])

    def _weighted(self, source: int, first: int, stop: int) -> Draws:
        """A source goes round at its own pace, so no record comes again before all have come."""
        size = len(self.rows[source])
        turns, picks = np.divmod(np.arange(first, stop), size)
        for turn in {
            *turns[:1].tolist(),
            *turns[-1:].tolist(),
        }:  # Those between are whole, in any order.
            order = generator(self._seed, "weights", source, turn).permutation(size)
            picks[turns == turn] = order[picks[turns == turn]]
        return Draws(picks + self._starts[source], turns)

    def by_source(self, picks: Numbers) -> list[tuple[int, Numbers, Numbers]]:
        """Each source that has any of them, their places among the picks, and their rows in it."""
        if len(self.rows) == 1:
            return [(0, np.arange(len(picks)), self.rows[0][picks])]
        sources = np.searchsorted(self._starts, picks, "right") - 1
        found = ((n, np.flatnonzero(sources == n)) for n in np.unique(sources).tolist())
        return [(n, at, self.rows[n][picks[at] - self._starts[n]]) for n, at in found]


def _shares(total: int, weights: Sequence[float]) -> list[Fraction]:
    """The weights' shares of the total, but for each at least 1."""
    exact, shares = [Fraction(float(x)) for x in weights], dict[int, Fraction]()
    left, weight = Fraction(total), sum(exact)
    for source in sorted(range(len(exact)), key=exact.__getitem__):
        shares[source] = max(Fraction(1), left * exact[source] / weight)
        left, weight = left - shares[source], weight - exact[source]
    return [shares[source] for source in range(len(exact))]


def _served(shares: Sequence[Fraction], laps: int) -> list[int]:
    """Of each source in so many laps. The sums are rounded, so a remainder is carried on."""
    edges = [math.floor(x * laps + Fraction(1, 2)) for x in itertools.accumulate(shares)]
    return [high - low for low, high in itertools.pairwise([0, *edges])]
