"""Steps from rows to rows. One declaration serves a short utterance, a long one and a stream."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import numpy as np

from featkit._rows import Array, OrderedMap, Rows, Span, read_blocks, read_rows, split_into_spans

_NEAR_ROWS = 4096


class StreamStage(Protocol):
    """A step at work on a stream."""

    def push(self, rows: Array, is_last: bool) -> Array:
        """Take the next rows, and give those of the result that have become certain."""


class Step:
    """By default a row comes from the same row of the source, and is as wide.

    Those that are dataclasses have only `__init__` generated, since each method slows every start.
    """

    needs_whole = ""  # the option that asks for it, if it must see all rows before it gives any
    pace = 1.0  # rows of the source for each of its own
    is_counted = True  # If not, `count` is only the most, until it is `of` an utterance.

    def of(self, key: str, features: Array | Rows) -> "Step":
        """For this utterance, whose `features` have been through no step of --then yet."""
        return self

    def count(self, rows: int) -> int:
        return rows

    def width(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of a row, from that of the source's."""
        return shape

    def ready(self, rows: int) -> int:
        """How many are certain once so many of the source have come, whatever follows them."""
        return self.count(rows)

    def first_needed(self, row: int) -> int:
        """No row of the source before this one is read for `row`, or any after it."""
        return row

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        """These rows, at least one, as float32. It may overwrite features, but never samples."""
        raise NotImplementedError

    def fitted(self, source: Iterable[Array]) -> "Step":
        """The step that is read, after any look at all the blocks of the source."""
        return self

    def whole(self, source: Array) -> Array:
        if (fitted := self.fitted([source])) is not self:
            return fitted.whole(source)
        return self.read(source, 0, self.count(len(source)))

    def flow(self) -> StreamStage:
        return _Tail(self)


class SteppedRows(Rows):
    """A step over a long source, in so many blocks. The bits are those of the whole."""

    dtype = np.dtype(np.float32)

    def __init__(self, step: Step, source: Array | Rows, block_count: float) -> None:
        self._step, self._source, self._block_count = step, source, block_count
        self.shape = step.count(source.shape[0]), *step.width(source.shape[1:])

    def prepare(self, each: OrderedMap) -> None:
        if isinstance(self._source, Rows):
            self._source.prepare(each)
        self._step = self._step.fitted(read_blocks(self._source, each))

    def read(self, first: int, stop: int) -> Array:
        return self._step.read(self._source, first, stop)

    def spans(self) -> Iterator[Span]:
        return split_into_spans(self.shape[0], int(self.shape[0] / self._block_count))

    @property
    def is_long(self) -> bool:
        return True


class _Tail(Rows):
    """The source of a step in a stream, as far as it has come. It keeps what is still needed."""

    dtype = np.dtype(np.float32)

    def __init__(self, step: Step) -> None:
        self._step, self._done, self._origin = step, 0, 0
        self._kept: Array | None = None

    def read(self, first: int, stop: int) -> Array:
        assert self._kept is not None and first >= self._origin
        return self._kept[first - self._origin : stop - self._origin].copy()

    def push(self, rows: Array, is_last: bool) -> Array:
        step, first = self._step, self._done
        kept = self._kept = rows if self._kept is None else np.concatenate([self._kept, rows])
        self.shape = (count := self._origin + len(kept), *rows.shape[1:])
        stop = (step.count(count) if is_last else step.ready(count)) if count else 0
        if stop > first:
            result, self._done = step.read(self, first, stop), stop
        else:
            result = np.empty((0, *step.width(rows.shape[1:])), np.float32)
        origin = min(max(self._origin, step.first_needed(self._done)), count)
        self._kept, self._origin = kept[origin - self._origin :].copy(), origin
        return result


def take_rows(source: Array | Rows, places: Array) -> Array:
    """A new array of these rows, which are in order. Wide gaps are not read."""
    low, high = int(places[0]), int(places[-1]) + 1
    if isinstance(source, Rows) and high - low > 2 * len(places) + _NEAR_ROWS:
        return np.concatenate([take_rows(source, half) for half in np.array_split(places, 2)])
    return read_rows(source, low, high).take(places - low, axis=0)


def read_with_repeated_ends(source: Array | Rows, first: int, stop: int) -> Array:
    """These rows, where those beyond the ends are the end rows again."""
    count = source.shape[0]
    low = min(max(0, first), count - 1)
    inside = read_rows(source, low, max(low + 1, min(count, stop)))
    rows, lead = np.empty((stop - first, *inside.shape[1:]), inside.dtype), max(0, -first)
    rows[:lead], rows[lead + len(inside) :] = inside[0], inside[-1]
    rows[lead : lead + len(inside)] = inside[: max(0, len(rows) - lead)]
    return rows


def read_with_fill(source: Array | Rows, first: int, stop: int, fill: Array | float = 0) -> Array:
    """These rows, where those beyond the end are `fill`."""
    if stop <= (count := source.shape[0]):
        return read_rows(source, first, stop)
    rows, real = np.empty((stop - first, *source.shape[1:]), source.dtype), max(0, count - first)
    if real:
        rows[:real] = read_rows(source, first, count)
    rows[real:] = fill
    return rows
