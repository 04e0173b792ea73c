"""CMVN statistics: two rows of float64, the sums and then the count, and the sums of squares."""

import functools
from collections.abc import Sequence

import numpy as np

from featkit._errors import DataError
from featkit._frontend.steps.base import Step
from featkit._jit import loader
from featkit._jit.arena import address_of
from featkit._rows import Array, Rows, map_rows, read_rows

_LEAST_VARIANCE = 1e-20  # Kaldi's floor
_TOGETHER = 16  # rows that NumPy takes as one, since it pays for each


class ShiftAndScale(np.ndarray):
    """Statistics that stand for FunASR's am.mvn, which is never applied without its scale."""


def accumulate_cmvn(matrices: Sequence[Array], onto: Array | None = None) -> list[Array]:
    """The statistics of each, row by row, so that blocks in turn `onto` one give the same bits."""
    totals, calls = [], {4: list[tuple[int, ...]](), 8: []}
    matrices = [np.ascontiguousarray(x, "f4" if x.dtype == "f4" else "f8") for x in matrices]
    for matrix in matrices:
        totals.append(np.zeros((2, matrix.shape[1] + 1)) if onto is None else onto)
        calls[matrix.itemsize].append((address_of(matrix), *matrix.shape, address_of(totals[-1])))
    for width, own in calls.items():
        loader.call_each("featkit._frontend.steps.cmvn_kernel", width, own)
    return totals


def mean_and_scale(statistics: Array, *, variances: bool) -> tuple[Array, Array]:
    """Of each column, in float64. The scale is one over the deviation, or else 1."""
    if statistics.ndim != 2 or len(statistics) not in (1, 2) or statistics.shape[1] < 2:
        raise DataError(f"its shape is {statistics.shape}, which CMVN statistics never have")
    if not np.isfinite(statistics).all() or (count := statistics[0, -1]) < 1:
        raise DataError("these statistics count no frames, or hold NaN")
    mean, *squares = statistics[:, :-1].astype(np.float64) / count
    if not variances:
        return mean, np.ones_like(mean)
    if not squares:
        raise DataError("these statistics have no sums of squares", "Drop --norm-vars.")
    return mean, np.maximum(squares[0] - mean**2, _LEAST_VARIANCE) ** -0.5


def skip_cmvn_columns(statistics: Array, columns: Sequence[int]) -> Array:
    """With a mean of 0 and a variance of 1 in these columns, so that they stay as they are."""
    if not columns:
        return statistics
    if statistics.ndim != 2 or len(statistics) != 2 or max(columns) >= statistics.shape[1] - 1:
        raise DataError(f"statistics of the shape {statistics.shape} have no column {max(columns)}")
    statistics = statistics.astype(np.float64)
    statistics[:, columns] = [[0], [statistics[0, -1]]]
    return statistics


class CmvnNormaliser(Step):
    """Rounds as apply-cmvn does: a scale and an offset for each column, in float32."""

    def __init__(self, statistics: Array, *, variances: bool, reverse: bool = False) -> None:
        with np.errstate(all="ignore"):
            mean, scale = mean_and_scale(statistics, variances=variances)
            scale, offset = (1 / scale, mean) if reverse else (scale, -mean * scale)
            self.scale, self.offset = scale.astype(np.float32), offset.astype(np.float32)
        if not (np.isfinite(self.scale).all() and np.isfinite(self.offset).all()):
            raise DataError("these statistics hold absurdly large numbers")

    def width(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape != self.scale.shape:
            raise DataError(f"there are {shape[0]} columns, and statistics for {len(self.scale)}")
        return shape

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        return self._applied(read_rows(source, first, stop))

    def _applied(self, block: Array) -> Array:
        result = np.empty(block.shape, np.result_type(block.dtype, np.float32))
        whole = len(block) - len(block) % _TOGETHER
        for rows, (scale, offset) in (
            (slice(whole), self._repeated),
            (slice(whole, None), self._repeated[:, : len(self.scale)]),
        ):
            own = result[rows].reshape(-1, len(scale))
            np.add(np.multiply(block[rows].reshape(own.shape), scale, out=own), offset, out=own)
        return result

    @functools.cached_property
    def _repeated(self) -> Array:
        return np.tile([self.scale, self.offset], _TOGETHER)

    def __call__(self, matrix: Rows) -> Array | Rows:
        """Of stored values of any type."""
        if not matrix.size:
            return matrix.whole()
        if matrix.ndim != 2 or matrix.shape[1] != len(self.scale):
            raise DataError(
                f"its shape is {matrix.shape}, but the statistics have {len(self.scale)} columns"
            )
        return map_rows(matrix, self._applied, np.result_type(matrix.dtype, np.float32))
