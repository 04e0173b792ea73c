"""CMVN statistics as the destination of a job."""

import functools
from collections.abc import Callable

import numpy as np

from featkit._errors import DataError
from featkit._extraction.provenance import FromTable, Origin
from featkit._frontend.steps.cmvn_statistics import accumulate_cmvn
from featkit._rows import (
    BLOCK_BYTES,
    Array,
    OrderedMap,
    Rows,
    Span,
    read_rows,
    read_unless_long,
    split_into_spans,
)
from featkit._run.run import Result, apply

Write = Callable[[list[tuple[str, Array]]], None]
Weigh = Callable[[str, Array | Rows], Array | None]  # each frame of this utterance

_BLOCK_ROWS = 2**14  # Each such block is summed on its own, which the last bits depend on.


class Sums:
    """Added up in the table's order, or else each given to `write`. Padding does not count."""

    def __init__(
        self,
        each: OrderedMap,
        owner: Callable[[str], str],
        write: Write | None,
        weigh: Weigh | None = None,
        origin: Origin | None = None,
    ) -> None:
        self._origin = origin or FromTable(None)
        self._each, self._owner, self._write, self._weigh = each, owner, write, weigh
        self.totals: dict[str, Array] = {}
        self._columns: int | None = None

    def prepare(self, results: list[Result]) -> None:
        apply(self._checked, results)

    def _checked(self, result: Result) -> Array | Rows:
        rows: Array | Rows = result.value
        result.extra = self._owner(result.utterance.key)
        if rows.ndim != 2 or not rows.size or rows.dtype.kind == "c":
            raise DataError(f"it is {rows.dtype} {rows.shape}, not a matrix with frames")
        return (
            rows
            if isinstance(rows := read_unless_long(rows), Rows)
            else self._of(result, rows, map)
        )

    def take(self, results: list[Result]) -> None:
        apply(self._add, results)

    def take_long(self, result: Result) -> None:
        result.value = self._of(result, result.value, self._each)
        self._add(result)

    def _of(self, result: Result, rows: Array | Rows, each: OrderedMap) -> Array:
        weights = self._weigh(result.utterance.key, rows) if self._weigh else None
        if weights is not None and weights.shape != rows.shape[:1]:
            raise DataError(f"it has {rows.shape[0]} frames, and weights of {weights.shape}")
        unpadded = self._origin.facts_of(result).unpadded
        if unpadded == 0:
            raise DataError("it is nothing but padding")
        result.frames = unpadded or rows.shape[0]
        return _statistics(rows, result.frames, weights, each)

    def _add(self, result: Result) -> None:
        columns = result.value.shape[1] - 1
        if self._columns not in (None, columns):
            raise DataError(f"it has {columns} columns, and those before it {self._columns}")
        if not np.isfinite(result.value).all():
            raise DataError("it holds NaN or infinity, which would spoil the statistics")
        self._columns = columns
        if self._write:
            self._write([(result.utterance.key, result.value)])
        else:
            self.totals[result.extra] = self.totals.get(result.extra, 0) + result.value


def _statistics(matrix: Array | Rows, count: int, weights: Array | None, each: OrderedMap) -> Array:
    def of_block(span: Span) -> Array:
        total = np.zeros((2, matrix.shape[1] + 1))
        for first, stop in split_into_spans(
            span[1] - span[0], BLOCK_BYTES // (4 * matrix.shape[1])
        ):
            rows = read_rows(matrix, span[0] + first, span[0] + stop)
            if weights is None:
                accumulate_cmvn([rows], total)
            else:
                own = weights[span[0] + first : span[0] + stop, None].astype(np.float64)
                total[:, :-1] += (weighted := rows * own).sum(0), (weighted * rows).sum(0)
                total[0, -1] += own.sum()
        return total

    with np.errstate(all="ignore"):
        return functools.reduce(np.add, each(of_block, split_into_spans(count, _BLOCK_ROWS)))
