"""CMVN statistics as the output of a job.

Statistics are in Kaldi's layout: two rows, with a column for each of the features' and one more.
The first row holds the sums and the number of frames, and the second the sums of squares.
"""

import functools
from collections.abc import Callable
from typing import Generic, NamedTuple

import numpy as np

from featkit._errors import DataError
from featkit._frontend.steps.cmvn_statistics import accumulate_cmvn
from featkit._job.batch import Batch
from featkit._job.matrices import AnyMatrix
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

WriteStatistics = Callable[[list[tuple[str, Array]]], None]
FrameWeights = Callable[[str, Array | Rows], Array | None]  # from an utterance's key and features

# Each block of so many frames is summed on its own. The last bits of the result depend on this.
_BLOCK_ROWS = 2**14


class UtteranceStatistics(NamedTuple):
    """What `CmvnSums.measure` hands to `CmvnSums.add`."""

    key: str
    owner: str  # the speaker, or whatever else the statistics are added up for
    frames: int  # without any padding
    sums: Array | Callable[[], Array]  # A long utterance is summed later, on all threads.


class CmvnSums(Generic[AnyMatrix]):
    """Adds up the statistics of a job's matrices by owner, into `totals`. Padding does not count.

    With `write`, each utterance's statistics are written under its key instead.
    """

    def __init__(
        self,
        on_threads: OrderedMap,
        owner_of: Callable[[AnyMatrix], str],
        write: WriteStatistics | None = None,
        weights_of: FrameWeights | None = None,
    ) -> None:
        self.totals: dict[str, Array] = {}
        self._on_threads = on_threads
        self._owner_of = owner_of
        self._write = write
        self._weights_of = weights_of
        self._columns: int | None = None

    def measure(self, batch: Batch[AnyMatrix]) -> Batch[UtteranceStatistics]:
        """The stage before `add`."""
        return batch.map(self._measure)

    def add(self, batch: Batch[UtteranceStatistics]) -> None:
        """Add a batch to the totals. The order is the table's, so the sums are reproducible."""
        batch.for_each(self._add)
        batch.frames_taken += sum(utterance.frames for utterance in batch)

    def _measure(self, matrix: AnyMatrix) -> UtteranceStatistics:
        owner, rows = self._owner_of(matrix), matrix.rows
        if rows.ndim != 2 or not rows.size or rows.dtype.kind == "c":
            raise DataError(f"it is {rows.dtype} {rows.shape}, not a matrix with frames")
        rows = read_unless_long(rows)
        frames = len(matrix.audio_rows)
        if isinstance(rows, Rows):
            later = functools.partial(self._sum, matrix, rows, self._on_threads)
            return UtteranceStatistics(matrix.key, owner, frames, later)
        return UtteranceStatistics(matrix.key, owner, frames, self._sum(matrix, rows, map))

    def _sum(self, matrix: AnyMatrix, rows: Array | Rows, each: OrderedMap) -> Array:
        if isinstance(rows, Rows):
            rows.prepare(each)
        weights = self._weights_of(matrix.key, rows) if self._weights_of else None
        if weights is not None and weights.shape != rows.shape[:1]:
            raise DataError(f"it has {rows.shape[0]} frames, and weights of {weights.shape}")
        audio = matrix.audio_rows
        if not audio:
            raise DataError("it is nothing but padding")
        blocks = [(first, min(first + _BLOCK_ROWS, audio.stop)) for first in audio[::_BLOCK_ROWS]]
        sum_block = functools.partial(_sum_block, rows, weights)
        with np.errstate(all="ignore"):  # `_add` refuses NaN and infinity.
            return functools.reduce(np.add, each(sum_block, blocks))

    def _add(self, utterance: UtteranceStatistics) -> None:
        sums = utterance.sums() if callable(utterance.sums) else utterance.sums
        columns = sums.shape[1] - 1
        if self._columns not in (None, columns):
            raise DataError(f"it has {columns} columns, and those before it {self._columns}")
        if not np.isfinite(sums).all():
            raise DataError("it holds NaN or infinity, which would spoil the statistics")
        self._columns = columns
        if self._write:
            self._write([(utterance.key, sums)])
        else:
            self.totals[utterance.owner] = self.totals.get(utterance.owner, 0) + sums


def _sum_block(matrix: Array | Rows, weights: Array | None, block: Span) -> Array:
    """The statistics of a block of frames, which is read in pieces that fit the cache."""
    start, end = block
    columns = matrix.shape[1]
    total = np.zeros((2, columns + 1))
    for first, stop in split_into_spans(end - start, BLOCK_BYTES // (4 * columns)):
        rows = read_rows(matrix, start + first, start + stop)
        if weights is None:
            accumulate_cmvn([rows], total)
            continue
        row_weights = weights[start + first : start + stop, None].astype(np.float64)
        weighted = rows * row_weights
        total[0, :-1] += weighted.sum(0)
        total[1, :-1] += (weighted * rows).sum(0)
        total[0, -1] += row_weights.sum()
    return total
