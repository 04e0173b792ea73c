"""Statistics for cepstral mean and variance normalisation, in Kaldi's layout.

For features of n columns they are a float64 matrix of 2 by n + 1:

    sum of column 0        ...  sum of column n - 1        number of frames
    sum of its squares     ...  sum of its squares         0

This module gathers them, and applies them with `CmvnNormaliser`.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from featkit._errors import DataError
from featkit._frontend.steps.base import Constants, Padded, Step
from featkit._jit import loader
from featkit._jit.arena import address_of
from featkit._rows import Array, Rows, map_rows, read_rows

if TYPE_CHECKING:
    from torch import Tensor

    from featkit._jit.program import KernelProgram

_LEAST_VARIANCE = 1e-20  # Kaldi's floor
# NumPy pays for each row of a broadcast, so this many rows are treated as one long row.
_ROWS_AT_ONCE = 16


class ShiftAndScale(np.ndarray):
    """Marks statistics that stand for FunASR's am.mvn, which is never applied without its scale."""


def accumulate_cmvn(matrices: Sequence[Array], onto: Array | None = None) -> list[Array]:
    """The statistics of each matrix: new ones, or else added `onto` those that are given.

    The rows are added in order, so the blocks of a long matrix give the bits of the whole.
    """
    matrices = [np.ascontiguousarray(x, "f4" if x.dtype == "f4" else "f8") for x in matrices]
    results = []
    calls_by_itemsize: dict[int, list[tuple[int, ...]]] = {4: [], 8: []}
    for matrix in matrices:
        statistics = np.zeros((2, matrix.shape[1] + 1)) if onto is None else onto
        results.append(statistics)
        call = address_of(matrix), *matrix.shape, address_of(statistics)
        calls_by_itemsize[matrix.itemsize].append(call)
    for itemsize, calls in calls_by_itemsize.items():
        loader.call_each(__name__, itemsize, calls)
    return results


def generate(program: "KernelProgram", itemsize: int) -> None:
    """Write kernel(matrix, rows, columns, statistics) for `accumulate_cmvn`."""
    from featkit._jit.values import F32, F64, vector_type

    f = program.function("kernel", 4)
    element = F32 if itemsize == 4 else F64
    matrix, rows, columns, statistics = f.arguments
    sums = statistics.pointer_to(F64)
    squares = sums + (columns + 1)
    in_vectors = columns & -f.lanes
    for start, stop, lanes in ((0, in_vectors, f.lanes), (in_vectors, columns, 1)):
        with f.loop(start, stop, lanes) as column:
            sum_place = (sums + column).view(vector_type(F64, lanes))
            square_place = (squares + column).view(vector_type(F64, lanes))
            total, square = f.variable(sum_place[0]), f.variable(square_place[0])
            with f.loop(0, rows) as row:
                place = matrix.pointer_to(element) + (row * columns + column)
                value = place.view(vector_type(element, lanes))[0]
                if itemsize == 4:
                    value = value.to(F64)
                total.value += value
                square.value += value * value
            sum_place[0], square_place[0] = total.value, square.value
    sums[columns] += rows.to(F64)
    f.finish()


def mean_and_scale(statistics: Array, *, variances: bool) -> tuple[Array, Array]:
    """Each column's mean and scale, in float64. The scale is 1 over the deviation, or else 1.

    Without `variances`, the statistics may lack their second row.
    """
    if statistics.ndim != 2 or len(statistics) not in (1, 2) or statistics.shape[1] < 2:
        raise DataError(f"its shape is {statistics.shape}, which CMVN statistics never have")
    count = statistics[0, -1]
    if not np.isfinite(statistics).all() or count < 1:
        raise DataError("these statistics count no frames, or hold NaN")
    moments = statistics[:, :-1].astype(np.float64) / count
    mean = moments[0]
    if not variances:
        return mean, np.ones_like(mean)
    if len(moments) < 2:
        raise DataError("these statistics have no sums of squares", "Drop --norm-vars.")
    return mean, np.maximum(moments[1] - mean**2, _LEAST_VARIANCE) ** -0.5


def skip_cmvn_columns(statistics: Array, columns: Sequence[int]) -> Array:
    """The statistics with a mean of 0 and a variance of 1 in these columns, which spares them."""
    if not columns:
        return statistics
    if statistics.ndim != 2 or len(statistics) != 2 or max(columns) >= statistics.shape[1] - 1:
        raise DataError(f"statistics of the shape {statistics.shape} have no column {max(columns)}")
    statistics = statistics.astype(np.float64)
    statistics[0, columns] = 0
    statistics[1, columns] = statistics[0, -1]
    return statistics


class CmvnNormaliser(Step):
    """Applies statistics with apply-cmvn's rounding: a float32 scale and offset for each column."""

    def __init__(self, statistics: Array, *, variances: bool, reverse: bool = False) -> None:
        with np.errstate(all="ignore"):
            mean, scale = mean_and_scale(statistics, variances=variances)
            scale, offset = (1 / scale, mean) if reverse else (scale, -mean * scale)
            self.scale = scale.astype(np.float32)
            self.offset = offset.astype(np.float32)
        if not (np.isfinite(self.scale).all() and np.isfinite(self.offset).all()):
            raise DataError("these statistics hold absurdly large numbers")

    def row_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if shape != self.scale.shape:
            raise DataError(f"there are {shape[0]} columns, and statistics for {len(self.scale)}")
        return shape

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        return self._normalise(read_rows(source, first, stop))

    def __call__(self, matrix: Rows) -> Array | Rows:
        """Normalise a stored matrix of any type. Unlike a step, this keeps float64."""
        if not matrix.size:
            return matrix.whole()
        if matrix.ndim != 2 or matrix.shape[1] != len(self.scale):
            raise DataError(
                f"its shape is {matrix.shape}, but the statistics have {len(self.scale)} columns"
            )
        return map_rows(matrix, self._normalise, np.result_type(matrix.dtype, np.float32))

    def _normalise(self, block: Array) -> Array:
        result = np.empty(block.shape, np.result_type(block.dtype, np.float32))
        in_long_rows = len(block) - len(block) % _ROWS_AT_ONCE
        for rows, (scale, offset) in (
            (slice(in_long_rows), self._for_a_long_row),
            (slice(in_long_rows, None), (self.scale, self.offset)),
        ):
            target = result[rows].reshape(-1, len(scale))
            np.multiply(block[rows].reshape(target.shape), scale, out=target)
            target += offset
        return result

    @functools.cached_property
    def _for_a_long_row(self) -> tuple[Array, Array]:
        scale, offset = np.tile([self.scale, self.offset], _ROWS_AT_ONCE)
        return scale, offset

    def torch_constants(self) -> dict[str, Array]:
        return {"scale": self.scale, "offset": self.offset}

    def on_tensors(self, values: "Tensor", lengths: "Tensor", constants: Constants) -> Padded:
        return values * constants["scale"] + constants["offset"], lengths
