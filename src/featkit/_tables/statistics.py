"""CMVN statistics: two rows of float64, the sums and then the count, and the sums of squares.

Kaldi keeps global ones as one matrix with no key. WeNet keeps them as JSON.
"""

import json
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from featkit._errors import DataError
from featkit._native import loader
from featkit._native.arena import address
from featkit._streams.sinks import Bytes
from featkit._tables import kaldi_values
from featkit._tables.stored import Array

Statistics = NDArray[np.float64]

_LEAST_VARIANCE = 1e-20  # Kaldi's floor
_BLOCK_ROWS = 2**14


def accumulate(matrix: Array) -> Statistics:
    statistics = np.zeros((2, matrix.shape[1] + 1))
    statistics[0, -1] = len(matrix)
    with np.errstate(all="ignore"):
        for start in range(0, len(matrix), _BLOCK_ROWS):
            block = matrix[start : start + _BLOCK_ROWS].astype(np.float64)
            statistics[:, :-1] += block.sum(axis=0), np.einsum("ij,ij->j", block, block)
    return statistics


def accumulate_each(matrices: Sequence[Array]) -> Statistics:
    """Of contiguous float32 matrices of one width, stacked."""
    stack = np.empty((len(matrices), 2, matrices[0].shape[1] + 1))
    start, step = address(stack), stack.strides[0]
    calls = [(address(x), *x.shape, start + step * row) for row, x in enumerate(matrices)]
    loader.call_each("featkit._features.cpu.sums", None, calls)
    return stack


class Normaliser:
    """Rounds as apply-cmvn does: a scale and an offset for each column, in float32."""

    def __init__(self, statistics: Array, *, variances: bool) -> None:
        if statistics.ndim != 2 or len(statistics) not in (1, 2) or statistics.shape[1] < 2:
            raise DataError(f"its shape is {statistics.shape}, which CMVN statistics never have")
        if not np.isfinite(statistics).all() or (count := statistics[0, -1]) < 1:
            raise DataError("these statistics count no frames, or hold NaN")
        mean, *squares = statistics[:, :-1].astype(np.float64) / count
        if variances and not squares:
            raise DataError("these statistics have no sums of squares", "Drop --norm-vars.")
        scale = (
            np.maximum(squares[0] - mean**2, _LEAST_VARIANCE) ** -0.5 if variances else mean * 0 + 1
        )
        self._scale, self._offset = scale.astype(np.float32), (-mean * scale).astype(np.float32)

    def __call__(self, matrix: Array) -> Array:
        if not matrix.size:
            return matrix
        if matrix.ndim != 2 or matrix.shape[1] != len(self._scale):
            raise DataError(
                f"its shape is {matrix.shape}, but the statistics have {len(self._scale)} columns"
            )
        normalised: Array = matrix * self._scale + self._offset
        return normalised


def encode_global(statistics: Statistics, form: str) -> list[Bytes]:
    """`form` is json, text or binary."""
    if form != "json":
        return (kaldi_values.text if form == "text" else kaldi_values.binary)(statistics)
    sums, squares = statistics[:, :-1].tolist()
    fields = {"mean_stat": sums, "var_stat": squares, "frame_num": int(statistics[0, -1])}
    return [json.dumps(fields).encode() + b"\n"]


def from_json(data: bytes) -> Statistics:
    try:
        fields = json.loads(data)
        rows = [*fields["mean_stat"], fields["frame_num"]], [*fields["var_stat"], 0]
        statistics = np.array(rows, np.float64)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise DataError(
            f"it is not WeNet's statistics: {type(error).__name__}: {error!s:.100}",
            "They are JSON with mean_stat, var_stat and frame_num.",
        ) from None
    return statistics
