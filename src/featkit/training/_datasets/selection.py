"""Which records make up an epoch: the limits on duration and tokens, and the sources' weights.

Three kinds of number name a record:

    row      its place in its source
    record   its place among those that the limits have kept, of all sources one after another
    index    what `dataset[index]` takes

Without weights, the index is the record. With weights, an index maps to another record in each
*lap*, which is one pass over the dataset. Either way it also maps to the number of times that the
record has been served before, which seeds its augmentation.
"""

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
from featkit.training._seeding import generator_for

_log = logging.getLogger(__name__)

Int64s = NDArray[np.int64]


class RecordLimit(NamedTuple):
    """A pair of keywords such as `min_duration` and `max_duration`."""

    quantity: str
    low: float | None
    high: float | None
    # From a source's number and some of its rows to their values. A value of NaN passes any limit.
    measure: Callable[[int, Int64s], Array]


class RecordDraws(NamedTuple):
    """What some indices map to."""

    records: Int64s
    times_served: Int64s


class RowsOfSource(NamedTuple):
    """The part of a list of records that is in one source."""

    source: int
    places: Int64s  # in that list
    rows: Int64s


class RecordSelection:
    """The records that a dataset serves, and the map from its indices to them."""

    def __init__(
        self,
        names: Sequence[str],
        sizes: Sequence[int],
        limits: Sequence[RecordLimit],
        weights: Sequence[float] | None,
        seed: int,
    ) -> None:
        self.dropped: dict[str, int] = {}  # by the keyword of the limit
        self.kept_rows = [
            self._rows_within(limits, source, size) for source, size in enumerate(sizes)
        ]
        if counts := [f"{count} by {name}" for name, count in self.dropped.items() if count]:
            _log.warning("of %d records, the limits leave out %s", sum(sizes), ", ".join(counts))
        for name, size, rows in zip(names, sizes, self.kept_rows, strict=True):
            if not size:
                raise DataError(f"{name} has no records")
            if not len(rows):
                raise DataError(f"the limits leave none of the {size} records of {name}")

        self._first_records = np.cumsum([0, *map(len, self.kept_rows)])  # of each source
        self.size = int(self._first_records[-1])
        # With weights: how many records of a lap come from each source, on average.
        self.shares = None if weights is None else _shares(self.size, weights)
        self._seed = seed
        self._latest_lap: tuple[int, RecordDraws] | None = None

    def _rows_within(self, limits: Sequence[RecordLimit], source: int, size: int) -> Int64s:
        rows = np.arange(size)
        for quantity, low, high, measure in limits:
            if low is None and high is None:
                continue  # Measuring may open every file.
            values = measure(source, rows)
            for keyword, bound, is_beyond in (
                (f"min_{quantity}", low, np.less),
                (f"max_{quantity}", high, np.greater),
            ):
                if bound is not None:
                    is_dropped = is_beyond(values, bound)
                    self.dropped[keyword] = self.dropped.get(keyword, 0) + int(is_dropped.sum())
                    rows = rows[~is_dropped]
                    values = values[~is_dropped]
        return rows

    def draws(self, lap: int, indices: Int64s | None = None) -> RecordDraws:
        """Return what these indices, or all, map to in a lap."""
        if indices is None:
            indices = np.arange(self.size)
        if self.shares is None:
            return RecordDraws(indices, np.full(len(indices), lap))
        whole_lap = self._weighted_lap(self.shares, lap)
        return RecordDraws(whole_lap.records[indices], whole_lap.times_served[indices])

    def _weighted_lap(self, shares: Sequence[Fraction], lap: int) -> RecordDraws:
        if self._latest_lap:
            cached_lap, draws = self._latest_lap
            if cached_lap == lap:
                return draws
        spans = zip(_served_after(shares, lap), _served_after(shares, lap + 1), strict=True)
        parts = [self._draw_from(source, first, stop) for source, (first, stop) in enumerate(spans)]
        draws = RecordDraws(
            np.concatenate([part.records for part in parts]),
            np.concatenate([part.times_served for part in parts]),
        )
        self._latest_lap = lap, draws
        return draws

    def _draw_from(self, source: int, first: int, stop: int) -> RecordDraws:
        """Return a source's draws from number `first` up to `stop`, counted over the whole run.

        Each source is sampled without replacement. When it runs out it is reshuffled, even in the
        middle of an epoch.
        """
        size = len(self.kept_rows[source])
        rounds, places = np.divmod(np.arange(first, stop), size)
        # The rounds between the first and the last are whole, so their order does not matter.
        for partial_round in {*rounds[:1].tolist(), *rounds[-1:].tolist()}:
            order = generator_for(self._seed, "weights", source, partial_round).permutation(size)
            is_in_round = rounds == partial_round
            places[is_in_round] = order[places[is_in_round]]
        return RecordDraws(places + self._first_records[source], times_served=rounds)

    def by_source(self, records: Int64s) -> list[RowsOfSource]:
        """Split records among the sources that have any of them."""
        if len(self.kept_rows) == 1:
            return [RowsOfSource(0, np.arange(len(records)), self.kept_rows[0][records])]
        sources = np.searchsorted(self._first_records, records, "right") - 1
        groups = []
        for source in np.unique(sources).tolist():
            places = np.flatnonzero(sources == source)
            rows = self.kept_rows[source][records[places] - self._first_records[source]]
            groups.append(RowsOfSource(source, places, rows))
        return groups


def _shares(total: int, weights: Sequence[float]) -> list[Fraction]:
    """Divide the total by the weights, exactly, but give each source at least 1."""
    exact_weights = [Fraction(float(weight)) for weight in weights]
    shares = [Fraction(0)] * len(weights)
    total_left = Fraction(total)
    weight_left = sum(exact_weights)
    # The lightest come first, so that the others make up for any that are raised to 1.
    for source in sorted(range(len(weights)), key=exact_weights.__getitem__):
        shares[source] = max(Fraction(1), total_left * exact_weights[source] / weight_left)
        total_left -= shares[source]
        weight_left -= exact_weights[source]
    return shares


def _served_after(shares: Sequence[Fraction], laps: int) -> list[int]:
    """Count the records that each source has given in so many laps.

    Running sums are rounded, and not the shares. So every lap has the same size, and a fraction of
    a record is carried on to the next lap.
    """
    edges = [math.floor(total * laps + Fraction(1, 2)) for total in itertools.accumulate(shares)]
    return [high - low for low, high in itertools.pairwise([0, *edges])]
