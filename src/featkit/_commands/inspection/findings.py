"""The range, mean and deviation of the finite values in many arrays."""

import difflib
import functools
import itertools
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from featkit._errors import DataError, EntryError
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
from featkit._run.run import Reader, Result, Run, apply, blamed

_BLOCK_VALUES = 2**18


class BlockStatistics(NamedTuple):
    unfit: int  # values that are NaN or infinite. The rest is of the others.
    finite: int
    total: float
    squares: float
    least: float
    most: float


def measured(value: Array | Rows, each: OrderedMap) -> list[BlockStatistics]:
    value = value if value.ndim else read_whole(value).reshape(1)
    width = value.size // max(1, value.shape[0])

    def measure(span: Span) -> BlockStatistics:
        (first, skipped), count = divmod(span[0], width), span[1] - span[0]
        block = read_rows(value, first, -(-span[1] // width)).reshape(-1)[skipped:][:count]
        block = (abs(block) if block.dtype.kind == "c" else block).astype(np.float64)
        if not (finite := np.isfinite(block)).all():
            block = block[finite]
        with np.errstate(over="ignore", invalid="ignore"):
            sums = float(block.sum()), float(np.einsum("i,i", block, block))
        ends = float(block.min(initial=np.inf)), float(block.max(initial=-np.inf))
        return BlockStatistics(count - len(block), len(block), *sums, *ends)

    return list(each(measure, split_into_spans(value.size, _BLOCK_VALUES)))


class ValueStatistics:
    def __init__(self) -> None:
        self._count, self._sum, self._squares = 0, 0.0, 0.0
        self._least, self._most = np.inf, -np.inf

    def add(self, measures: list[BlockStatistics], scale: float = 1) -> None:
        for _, count, total, squares, least, most in measures:
            self._count += count
            self._sum += total * scale
            self._squares += squares * scale**2
            self._least, self._most = min(self._least, least * scale), max(self._most, most * scale)

    def report(self) -> dict[str, float] | None:
        if not self._count or not np.isfinite(self._squares):
            return None
        mean = self._sum / self._count
        deviation = max(0, self._squares / self._count - mean**2) ** 0.5
        return {"min": self._least, "max": self._most, "mean": mean, "std": deviation}


# MERGED: What a survey has seen. It collects every problem, where a job would stop at the first few.


_HISTOGRAM_BINS = 10


class Findings:
    def __init__(self) -> None:
        self._problems: dict[str, str] = {}  # by message: a data directory's lists are read twice
        self._last: list[tuple[str, str]] = []
        self.frames: dict[str, int] = {}  # of the feature matrices
        self.seconds, self.values = array("d"), ValueStatistics()

    @property
    def problems(self) -> list[dict[str, str]]:
        return [{"key": key, "problem": message} for message, key in self._problems.items()]

    def add(self, message: str, key: str = "") -> None:
        self._problems.setdefault(message, key)

    def keep_only(self, key: str) -> None:
        self._problems = {message: x for message, x in self._problems.items() if x == key}

    def until_damage(self, utterances: Iterable[Any]) -> Iterator[Any]:
        """What came before it in an archive still counts."""
        try:
            yield from utterances
        except EntryError as error:
            self._last.append((error.message, error.key))

    def survey(
        self, run: Run, utterances: Iterable[Any], reader: Reader, look: Callable[..., list[str]]
    ) -> None:
        """`look` gets each result that can be read, with its measures, and says what is wrong."""

        def measure(each: OrderedMap, result: Result) -> Array | Rows:
            if isinstance(result.value, Rows):
                result.value.prepare(each)
            result.extra = result.extra, measured(result.value, each)
            return result.value  # type: ignore[no-any-return]

        def prepare(results: list[Result]) -> None:
            apply(lambda result: read_unless_long(result.value), results)
            short = [result for result in results if isinstance(result.value, np.ndarray)]
            apply(functools.partial(measure, map), short)

        found = []
        for results in run.batches([self.until_damage(utterances)], reader, prepare):
            for result in results:
                if isinstance(result.value, Rows):
                    apply(functools.partial(measure, run.pool.map), [result])
                is_bad = isinstance(result.value, DataError)
                said = [blamed(result, reader).message] if is_bad else look(result, *result.extra)
                found += [(message, result.utterance.key) for message in said]
            run.advance(len(results))
        for problem in found + self._last:  # After any that reading ahead has come upon.
            self.add(*problem)

    def lengths(self) -> dict[str, Any]:
        seconds = np.array(self.seconds)
        report = {"utterances": len(seconds), "hours": seconds.sum().item() / 3600}
        if not len(seconds):
            return report | {"seconds": None, "histogram": []}
        least, most = seconds.min().item(), seconds.max().item()
        counts, edges = np.histogram(seconds, min(_HISTOGRAM_BINS, len(np.unique(seconds))))
        edges = edges.clip(least, most).tolist()
        return report | {
            "seconds": {"min": least, "median": np.median(seconds).item(), "max": most},
            "histogram": [
                {"from": edges[i], "to": edges[i + 1], "count": count}
                for i, count in enumerate(counts.tolist())
            ],
        }


def no_such_key(name: str, key: str, keys: Iterable[str]) -> DataError:
    nearest = difflib.get_close_matches(key, list(itertools.islice(keys, 10_000)), n=1)
    return DataError(f"{name} has no key {key}", f"Did you mean {nearest[0]}?" if nearest else "")


def by_frequency(counts: Counter[Any]) -> dict[str, int]:
    return {str(value): count for value, count in counts.most_common()}
