"""What a survey has seen so far: problems, lengths, and statistics of the values.

A job stops at its first few problems. A survey collects them all, and goes on.
"""

import math
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from featkit._errors import EntryError
from featkit._jit.arena import Arena
from featkit._job.batch import Batch, BatchSource
from featkit._job.job import Job
from featkit._job.ledger import Failures
from featkit._rows import (
    Array,
    OrderedMap,
    Rows,
    Span,
    read_rows,
    read_unless_long,
    read_whole,
    split_into_spans,
)

T = TypeVar("T")

_BLOCK_VALUES = 2**18
_HISTOGRAM_BINS = 10


class BlockStatistics(NamedTuple):
    """The statistics of one block of values. All but `not_finite` describe the finite ones."""

    not_finite: int
    finite: int
    total: float
    squares: float
    least: float
    most: float


class ValueStatistics:
    """The range, mean and deviation of the finite values of many utterances."""

    def __init__(self) -> None:
        self._count = 0
        self._total = 0.0
        self._squares = 0.0
        self._least = math.inf
        self._most = -math.inf

    def add(self, blocks: list[BlockStatistics], scale: float = 1) -> None:
        """Count these blocks as if their values had been multiplied by `scale`."""
        for block in blocks:
            self._count += block.finite
            self._total += block.total * scale
            self._squares += block.squares * scale**2
            self._least = min(self._least, block.least * scale)
            self._most = max(self._most, block.most * scale)

    def report(self) -> dict[str, float] | None:
        if not self._count or not math.isfinite(self._squares):
            return None
        mean = self._total / self._count
        deviation = max(0, self._squares / self._count - mean**2) ** 0.5
        return {"min": self._least, "max": self._most, "mean": mean, "std": deviation}


class Findings:
    """Collects what all the parts of a survey find."""

    def __init__(self) -> None:
        self.frames: dict[str, int] = {}  # of each feature matrix, by key
        self.seconds = array("d")  # of each utterance
        self.values = ValueStatistics()
        # Problems are kept by their message, since a data directory's lists are read twice.
        self._key_of_problem: dict[str, str] = {}
        self._damage: EntryError | None = None

    @property
    def problems(self) -> list[dict[str, str]]:
        return [{"key": key, "problem": message} for message, key in self._key_of_problem.items()]

    def add(self, message: str, key: str = "") -> None:
        """Note a problem of one key, or of the input as a whole."""
        self._key_of_problem.setdefault(message, key)

    def keep_only(self, wanted: str) -> None:
        """Forget the problems of all other keys."""
        problems = self._key_of_problem.items()
        self._key_of_problem = {message: key for message, key in problems if key == wanted}

    def until_damage(self, utterances: Iterable[T]) -> Iterator[T]:
        """End quietly where an archive is damaged, so that what came before still counts.

        The input is read ahead of the survey, so the problem waits for `add_damage`.
        """
        try:
            yield from utterances
        except EntryError as error:
            self._damage = error

    def add_damage(self) -> None:
        if self._damage:
            self.add(self._damage.message, self._damage.key)

    def report_lengths(self) -> dict[str, Any]:
        """The report's "utterances", "hours", "seconds" and "histogram"."""
        seconds = np.array(self.seconds)
        report = {"utterances": len(seconds), "hours": seconds.sum().item() / 3600}
        if not len(seconds):
            return report | {"seconds": None, "histogram": []}
        least, most = seconds.min().item(), seconds.max().item()
        counts, edges = np.histogram(seconds, min(_HISTOGRAM_BINS, len(np.unique(seconds))))
        edges = edges.clip(least, most).tolist()  # NumPy widens the range of a single value.
        return report | {
            "seconds": {"min": least, "median": np.median(seconds).item(), "max": most},
            "histogram": [
                {"from": low, "to": high, "count": count}
                for (low, high), count in zip(pairwise(edges), counts.tolist(), strict=True)
            ],
        }


class Measured(NamedTuple, Generic[T]):
    """A clip or a stored matrix, with its values and their statistics."""

    utterance: T
    values: Array | Rows
    blocks: list[BlockStatistics]


def measure_all(
    job: Job,
    source: BatchSource[Any, T],
    values_of: Callable[[T, Arena], Array | Rows],
    on_failures: Callable[[Failures], None],
) -> Iterator[Measured[T]]:
    """Read every value of every utterance, and yield those utterances that could be read.

    Each is valid until the next batch begins. The others go to `on_failures`, and not to the job's
    ledger, which would end the job.
    """

    def measure_short(batch: Batch[T]) -> Batch[Measured[T]]:
        memory = batch.memory.results

        def measure(utterance: T) -> Measured[T]:
            values = read_unless_long(values_of(utterance, memory))
            blocks = [] if isinstance(values, Rows) else _measure(values, map)
            return Measured(utterance, values, blocks)

        return batch.map(measure)

    def measure_long(measured: Measured[T]) -> Measured[T]:
        if not isinstance(measured.values, Rows):
            return measured
        measured.values.prepare(job.pool.map)
        return measured._replace(blocks=_measure(measured.values, job.pool.map))

    for batch in job.batches(source, measure_short):
        has_long = any(isinstance(measured.values, Rows) for measured in batch)
        yield from batch.map(measure_long) if has_long else batch
        on_failures(batch.take_failures())
        job.advance(batch.line_count)


def _measure(values: Array | Rows, each: OrderedMap) -> list[BlockStatistics]:
    """Measure in blocks of a fixed number of values, however wide a row is."""
    if values.ndim == 0:
        values = read_whole(values).reshape(1)
    row_size = values.size // max(1, values.shape[0])

    def measure_block(span: Span) -> BlockStatistics:
        first, stop = span
        first_row, skipped = divmod(first, row_size)
        stop_row = (stop + row_size - 1) // row_size
        flat = read_rows(values, first_row, stop_row).reshape(-1)
        return _statistics_of(flat[skipped : skipped + stop - first])

    return list(each(measure_block, split_into_spans(values.size, _BLOCK_VALUES)))


def _statistics_of(block: Array) -> BlockStatistics:
    block = (abs(block) if block.dtype.kind == "c" else block).astype(np.float64)
    is_finite = np.isfinite(block)
    finite = block if is_finite.all() else block[is_finite]
    with np.errstate(over="ignore", invalid="ignore"):
        total = float(finite.sum())
        squares = float(np.einsum("i,i", finite, finite))
    least = float(finite.min(initial=np.inf))
    most = float(finite.max(initial=-np.inf))
    return BlockStatistics(len(block) - len(finite), len(finite), total, squares, least, most)
