"""CMVN statistics: two rows of float64, the sums and then the count, and the sums of squares."""

from collections.abc import Sequence

import numpy as np

from featkit._errors import DataError
from featkit._native import loader
from featkit._native.arena import address
from featkit._rows import Array, Rows, mapped

_LEAST_VARIANCE = 1e-20  # Kaldi's floor


def accumulate(matrices: Sequence[Array], onto: Array | None = None) -> list[Array]:
    """The statistics of each, row by row, so that blocks in turn `onto` one give the same bits."""
    totals, calls = [], {4: list[tuple[int, ...]](), 8: []}
    matrices = [np.ascontiguousarray(x, "f4" if x.dtype == "f4" else "f8") for x in matrices]
    for matrix in matrices:
        totals.append(np.zeros((2, matrix.shape[1] + 1)) if onto is None else onto)
        calls[matrix.itemsize].append((address(matrix), *matrix.shape, address(totals[-1])))
    for width, own in calls.items():
        loader.call_each("featkit._features.cpu.sums", width, own)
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


class Normaliser:
    """Rounds as apply-cmvn does: a scale and an offset for each column, in float32."""

    def __init__(self, statistics: Array, *, variances: bool) -> None:
        mean, scale = mean_and_scale(statistics, variances=variances)
        self._scale, self._offset = scale.astype(np.float32), (-mean * scale).astype(np.float32)

    def __call__(self, matrix: Rows) -> Array | Rows:
        if not matrix.size:
            return matrix.whole()
        if matrix.ndim != 2 or matrix.shape[1] != len(self._scale):
            raise DataError(
                f"its shape is {matrix.shape}, but the statistics have {len(self._scale)} columns"
            )
        dtype = np.result_type(matrix.dtype, np.float32)
        return mapped(matrix, lambda block: block * self._scale + self._offset, dtype)
