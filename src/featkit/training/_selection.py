"""Which records of which sources make up an epoch: limits, and weights."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featkit._errors import DataError
from featkit._rows import Array
from featkit.training._options import DatasetOptions
from featkit.training._seeding import generator

_log = logging.getLogger(__name__)

Numbers = NDArray[np.int64]
Measure = Callable[[int, Numbers], Array]  # of a source's rows; NaN where it is not known


class Draws(NamedTuple):
    """Records by their number in the selection, and how often each has been served before."""

    picks: Numbers
    turns: Numbers


class Selection:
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
        self.quotas = None if options.weights is None else _shares(self.size, options.weights)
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
        if self.quotas is None:
            return Draws(indices, np.full(len(indices), lap))
        if not (drawn := self._drawn) or drawn[0] != lap:
            each = [self._weighted(source, quota, lap) for source, quota in enumerate(self.quotas)]
            drawn = self._drawn = lap, Draws(*map(np.concatenate, zip(*each, strict=True)))
        return Draws(drawn[1].picks[indices], drawn[1].turns[indices])

    def _weighted(self, source: int, quota: int, lap: int) -> Draws:
        """A source goes round at its own pace, so no record comes again before all have come."""
        size = len(self.rows[source])
        turns, picks = np.divmod(np.arange(lap * quota, (lap + 1) * quota), size)
        for turn in {int(turns[0]), int(turns[-1])}:  # Those between are whole, in any order.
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


def _shares(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers from 1 up, as near as can be to the weights' shares of the total."""
    exact = np.array(weights, np.float64) / sum(weights) * total
    shares = np.maximum(1, exact.astype(np.int64))
    while excess := int(shares.sum()) - total:
        gaps = np.where((shares > 1) | (excess < 0), np.sign(excess) * (shares - exact), -np.inf)
        shares[gaps.argmax()] -= np.sign(excess)
    return list(map(int, shares))
