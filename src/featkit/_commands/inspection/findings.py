"""What a survey has seen. It collects every problem, where a job would stop at the first few."""

import difflib
import functools
import itertools
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from featkit._commands.inspection.values import Values, measured
from featkit._errors import DataError, EntryError
from featkit._rows import Array, Map, Rows, held
from featkit._run.run import Reader, Result, Run, apply, blamed

_HISTOGRAM_BINS = 10


class Findings:
    def __init__(self) -> None:
        self._problems: dict[str, str] = {}  # by message: a data directory's lists are read twice
        self._last: list[tuple[str, str]] = []
        self.frames: dict[str, int] = {}  # of the feature matrices
        self.seconds, self.values = array("d"), Values()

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

        def measure(each: Map, result: Result) -> Array | Rows:
            if isinstance(result.value, Rows):
                result.value.prepare(each)
            result.extra = result.extra, measured(result.value, each)
            return result.value  # type: ignore[no-any-return]

        def prepare(results: list[Result]) -> None:
            apply(lambda result: held(result.value), results)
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
