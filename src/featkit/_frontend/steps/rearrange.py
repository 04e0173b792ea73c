"""The steps of Kaldi's programs on frames. None of them overwrites its source."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from featkit._errors import DataError
from featkit._frontend.steps.base import Step, read_with_repeated_ends, take_rows
from featkit._jit import loader
from featkit._jit.arena import address_of
from featkit._rows import Array, Rows, read_rows

WIDTH = 16  # columns in a vector, on any processor
LEAST_VARIANCE = 1e-10  # Kaldi's floor in a window


def _run(name: str, columns: int, calls: Sequence[Sequence[int]]) -> None:
    loader.call_each("featkit._frontend.steps.column_kernels", (name, columns % WIDTH), calls)


def _floats(rows: Array) -> Array:
    return np.ascontiguousarray(rows, np.float32)


class Deltas(Step):
    """Each order is a filter over the frames themselves, whose ends are repeated."""

    def __init__(self, order: int, window: int, columns: int) -> None:
        slope, filters = np.arange(-window, window + 1.0), [np.ones(1)]
        for _ in range(order):
            filters.append(np.convolve(filters[-1], slope / (slope @ slope)))
        self.filters, self.reach = [*map(_floats, filters)], order * window
        self.columns = columns or None  # that are kept

    def width(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if (columns := self.columns or shape[0]) > shape[0]:
            raise DataError(f"it cannot truncate {shape[0]} columns to {columns}")
        return (columns * len(self.filters),)

    def ready(self, rows: int) -> int:
        return rows - self.reach

    def first_needed(self, row: int) -> int:
        return row - self.reach

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        rows = _floats(
            read_with_repeated_ends(source, first - self.reach, stop + self.reach)[
                :, : self.columns
            ]
        )
        count, columns = stop - first, rows.shape[1]
        result, calls = np.empty((count, columns * len(self.filters)), np.float32), []
        for order, taps in enumerate(self.filters):
            start = address_of(rows) + 4 * columns * (self.reach - len(taps) // 2)
            target, weights = (
                address_of(result) + 4 * columns * order,
                (address_of(taps), len(taps)),
            )
            calls.append((start, target, count, columns, *weights, result.shape[1], 0))
        _run("filter", columns, calls)
        return result


@dataclass(repr=False, eq=False)
class SlidingCmvn(Step):
    """Normalised by a window around each frame, or else up to it but of at least `least` frames."""

    window: int
    is_centred: bool
    least: int
    with_variances: bool

    def bounds(self, rows: Any, count: Any) -> tuple[Any, Any]:
        """Of the windows of these rows, as arrays or tensors. None reaches beyond an end."""
        starts = (rows - (self.window // 2 if self.is_centred else self.window)).clip(0)
        stops = starts + self.window if self.is_centred else (rows + 1).clip(self.least)
        beyond = (stops - count).clip(0)
        return (starts - beyond).clip(0), stops - beyond

    def ready(self, rows: int) -> int:
        if self.is_centred:
            return rows - (self.window - 1) // 2 if rows >= self.window else 0
        return rows if rows >= self.least else 0

    @property
    def _period(self) -> int:
        """The running sums start anew at its multiples, so that any block gives the same bits."""
        return max(256, self.window)

    def first_needed(self, row: int) -> int:
        return row - row % self._period - max(self.window, self.least)

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        anchors = range(first - first % self._period, stop, self._period)
        starts, stops = self.bounds(np.arange(anchors[0], stop), source.shape[0])
        rows = _floats(read_rows(source, low := int(starts[0]), int(stops[-1])))
        result = np.empty((stop - first, columns := rows.shape[1]), np.float32)
        places = address_of(rows) - 4 * columns * low, address_of(result) - 4 * columns * first
        bounds = [address_of(each) - 8 * anchors[0] for each in (starts, stops)]
        calls = [
            (*places, x, columns, *bounds, first, min(stop, x + anchors.step)) for x in anchors
        ]
        _run("slide variances" if self.with_variances else "slide", columns, calls)
        return result


class Projection(Step):
    """By a matrix with a column for each of the frame's, and perhaps one more of offsets."""

    def __init__(self, matrix: Array) -> None:
        matrix = np.atleast_2d(matrix)  # as text on one line is read
        if matrix.ndim != 2 or not matrix.size or not (abs(matrix) < 1e38).all():
            raise DataError(
                f"a transform is a matrix of numbers, and this is {matrix.shape} or NaN"
            )
        self.matrix = _floats(matrix)

    @functools.cached_property
    def _weights(self) -> Array:
        return np.append(self.matrix.T, np.zeros(len(self.matrix) + WIDTH, np.float32))

    def width(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.matrix.shape[1] - shape[0] not in (0, 1):
            sizes = " by ".join(map(str, self.matrix.shape))
            raise DataError(f"a transform of {sizes} does not fit {shape[0]} columns")
        return (len(self.matrix),)

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        rows = _floats(read_rows(source, first, stop))
        result = np.empty((len(rows), len(self.matrix)), np.float32)
        call = (
            address_of(rows),
            address_of(result),
            *result.shape,
            address_of(self._weights),
            rows.shape[1],
        )
        _run("project", len(self.matrix), [(*call, 0, 0)])
        return result


@dataclass(repr=False, eq=False)
class Subsampler(Step):
    """Every `step`th frame from the `offset`, or else each frame so many `times`."""

    step: int
    offset: int
    times: int

    def __post_init__(self) -> None:
        self.pace = self.step / self.times

    def count(self, rows: int) -> int:
        return max(0, -((self.offset - rows) // self.step)) * self.times

    def first_needed(self, row: Any) -> Any:
        return row // self.times * self.step + self.offset

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        return take_rows(source, self.first_needed(np.arange(first, stop)))


class ColumnSelector(Step):
    def __init__(self, numbers: Sequence[int]) -> None:
        self.numbers, self._last = np.array(numbers), max(numbers)

    def width(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self._last >= shape[0]:
            raise DataError(f"there is no column {self._last}, of {shape[0]}", "They count from 0.")
        return self.numbers.shape

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        return read_rows(source, first, stop).take(self.numbers, axis=1, mode="clip")


class IdentityStep(Step):
    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        return read_rows(source, first, stop)


@dataclass(repr=False, eq=False)
class ColumnPaster(Step):
    """With the columns of `others`, as far as the shortest goes."""

    others: Sequence[Array | Rows]
    tolerance: int  # in frames

    def count(self, rows: int) -> int:
        counts = [rows, *(other.shape[0] for other in self.others)]
        if max(counts) - min(counts) > self.tolerance:
            raise DataError(
                f"there are {' and '.join(map(str, counts))} frames to join, which is more than "
                f"{self.tolerance} apart",
                "Give all the same framing. If the shift is not whole samples, resample with "
                "--sample-frequency 16000 --allow-downsample.",
            )
        return min(counts)

    def width(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0] + sum(other.shape[1] for other in self.others),)

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        parts = [read_rows(each, first, stop) for each in (source, *self.others)]
        return np.concatenate(parts, axis=1, dtype=np.float32)
