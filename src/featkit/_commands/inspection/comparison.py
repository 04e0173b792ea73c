"""Two tables side by side: whether they are equal, where they differ most, and probably why."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from featkit._commands.inspection.causes import cause_of_shapes, cause_of_values
from featkit._commands.inspection.rules import LIMITS, WORDS, is_rounding, kind_of, scores
from featkit._errors import DataError, located, skippable
from featkit._features.compare import LARGEST_TOLERANCE
from featkit._rows import Array, Map, Rows, held, rows_of, whole
from featkit._tables.catalogs.base import Catalog

_BLOCK_VALUES = 2**18  # Each takes about 100 bytes while it is compared.


class _Difference(NamedTuple):
    score: float
    frame: int
    column: int
    here: float
    there: float


class Comparison:
    def __init__(self, other: Catalog, tolerance: float | None, each: Map) -> None:
        self._other, self._tolerance, self._each = other, tolerance, each
        self.name, self.unseen = other.name, dict.fromkeys(other.keys())
        self._kind = ""
        self._compared, self._different, self._count, self._sum = 0, 0, 0, 0.0
        self._worst: dict[str, Any] | None = None
        self._worst_score = 0.0
        self._causes: Counter[str] = Counter()

    def passing(self, utterances: Iterable[Any]) -> Iterator[Any]:
        for utterance in utterances:
            self.unseen.pop(utterance.key, None)
            yield utterance

    def compare(self, key: str, ours: Array | Rows, encoding: str) -> list[str]:
        """What is wrong."""
        try:
            entry, problem, cause = self._other.entry(key), "", ""
        except KeyError:
            return [f"{key} is not in {self.name}"]
        try:
            if isinstance(theirs := held(stored := entry.opener()), Rows):
                theirs.prepare(self._each)
            if ours.shape != theirs.shape:
                problem = f"its shape is {ours.shape} here and {theirs.shape} there"
                cause = cause_of_shapes(ours.shape, theirs.shape)
            elif ours.size:
                storage = {encoding, stored.encoding, ours.dtype.name, theirs.dtype.name}
                shared = encoding if encoding == stored.encoding else ""
                with np.errstate(all="ignore"):
                    problem, cause = self._compare_values(key, ours, theirs, storage, shared)
        except DataError as error:
            return [skippable(located(error, entry.where)).message]
        self._compared += 1
        self._different += bool(problem)
        self._causes[cause] += 1
        return [f"{key}: {problem}"] if problem else []

    def _compare_values(
        self, key: str, ours: Array | Rows, theirs: Array | Rows, storage: set[str], encoding: str
    ) -> tuple[str, str]:
        """A block at a time. The first tells the kind of values, and the worst the likely cause."""
        rows = ours.shape[0] if ours.ndim else 1
        step = max(1, _BLOCK_VALUES * rows // ours.size)

        def pair(first: int) -> list[Array]:
            span = first, min(rows, first + step)
            return [_as_matrix(rows_of(x, *span) if x.ndim else whole(x)) for x in (ours, theirs)]

        # The first matrix that is long enough to tell decides the rule for the rest.
        kind = self._kind or kind_of(pair(0)[1])
        self._kind = kind if rows >= 20 else self._kind
        kind, encoding = (kind, encoding) if self._tolerance is None else ("given", "")
        found = self._each(
            lambda at: _compare_block(pair(at), kind, encoding, at), range(0, rows, step)
        )
        by_column, totals, plain, scored = zip(*found, strict=True)
        columns = np.sum(by_column, axis=0)
        self._count, self._sum = self._count + rows * len(columns), self._sum + columns.sum()
        largest, worst = (max(x, key=lambda one: one.score) for x in (plain, scored))
        mean, most = LIMITS.get(kind) or (np.inf, self._tolerance)
        fails = worst.score > most or sum(totals) / rows / len(columns) > mean
        # A column of another kind, such as pitch, would vanish beside the loud bins.
        if not fails and kind == "log-mel" and columns.max() / rows > LARGEST_TOLERANCE:
            worst, fails = largest, True
        score, frame, column, here, there = worst
        if score > self._worst_score:
            self._worst_score = score
            shown = [value if np.isfinite(value) else str(value) for value in (here, there)]
            self._worst = {"key": key, "frame": frame, "bin": column, "values": shown}
        if not fails:
            return "", ""
        mine, other = pair(frame - frame % step)
        problem = f"frame {frame}, bin {column} is {here:.7g} here and {there:.7g} there"
        return problem, cause_of_values(mine, other, storage)

    def report(self) -> dict[str, Any]:
        given = self._tolerance
        del self._causes[""]
        likely = [
            cause for cause, count in self._causes.most_common(1) if 2 * count >= self._different
        ]
        return {
            "against": self.name,
            "rule": WORDS[self._kind or "other"]
            if given is None
            else f"no difference above {given:g}",
            "compared": self._compared,
            "different": self._different,
            "mean_difference": float(self._sum / self._count) if self._count else None,
            "worst": self._worst,
            "likely_cause": likely[0] if likely else None,
        }


def _compare_block(pair: list[Array], kind: str, encoding: str, first: int) -> tuple[Any, ...]:
    """The sums of the differences by column and of the scores, the largest, and the worst."""

    def largest(sizes: Array) -> tuple[Array, _Difference]:
        sizes = np.nan_to_num(np.where(same, 0, sizes), copy=False, nan=1e38, posinf=1e38)
        at = frame, column = tuple(map(int, np.unravel_index(sizes.argmax(), sizes.shape)))
        return sizes, _Difference(sizes[at], first + frame, column, *(x[at].item() for x in pair))

    with np.errstate(all="ignore"):
        ours, theirs = pair
        same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        difference, plain = largest(abs(ours - theirs))
        same |= is_rounding(theirs, difference, encoding)
        scored, worst = largest(scores(ours, theirs, difference, kind))
        return difference.sum(axis=0), scored.sum(), plain, worst


def _as_matrix(values: Array) -> Array:
    values = np.atleast_1d(values)
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], axis=-1)
    return values.astype(np.float64).reshape(len(values), -1)
