"""Two tables side by side: whether they are equal, where they differ most, and probably why."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from featkit._commands.inspection.causes import cause_of_shapes, cause_of_values
from featkit._errors import DataError, located, skippable
from featkit._features.compare import (
    AMPLITUDE_TOLERANCE,
    LARGEST_TOLERANCE,
    MEAN_TOLERANCE,
    amplitude_errors,
)
from featkit._features.options import LOG_SCALES
from featkit._rows import Array, Map, Rows, held, rows_of, whole
from featkit._tables.catalogs.base import Catalog

_BLOCK_VALUES = 2**18  # Each takes about 100 bytes while it is compared.
# The most for the mean difference, and for any.
_NORMALISED = 1e-4, 0.05
_BY_DIFFERENCE = {"normalised": _NORMALISED, "other": (MEAN_TOLERANCE, LARGEST_TOLERANCE)}
_RULES = {
    "log-mel": f"log-mel: amplitudes within {AMPLITUDE_TOLERANCE:g} of the frame's largest",
    "mel": f"mel: amplitudes within {AMPLITUDE_TOLERANCE:g} of the frame's largest",
    "decibels": f"decibels: amplitudes within {AMPLITUDE_TOLERANCE:g} of the frame's largest",
    "normalised": f"normalised log-mel: a mean difference within {_NORMALISED[0]:g}, "
    f"and none above {_NORMALISED[1]:g}",
    "other": f"a mean difference within {MEAN_TOLERANCE:g}, and none above {LARGEST_TOLERANCE:g}",
}


def _kind(values: Array) -> str:
    """Neighbouring mel filters overlap, so their columns rise and fall together. Cepstra do not."""
    if values.ndim != 2 or values.shape[1] < 3 or len(values) < 3:
        return "other"
    is_linear = values.min() >= 0 and values.max() > 1000
    logs = np.log(values + 1e-7) if is_linear else values
    centred = logs - logs.mean(axis=0)
    unit = centred / (np.linalg.norm(centred, axis=0) + 1e-30)
    if not np.mean((unit[:, 1:] * unit[:, :-1]).sum(axis=0)) > 0.6 or abs(logs).max() > 101:
        return "other"
    if is_linear:
        return "mel"
    if logs.min() < -24 or np.ptp(logs) > 60:  # No natural logarithm goes so low, or so far.
        return "decibels"
    return "normalised" if abs(logs.mean()) < 2 and logs.std() < 1.5 else "log-mel"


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
                with np.errstate(all="ignore"):
                    problem, cause = self._compare_values(key, ours, theirs, storage)
        except DataError as error:
            return [skippable(located(error, entry.where)).message]
        self._compared += 1
        self._different += bool(problem)
        self._causes[cause] += 1
        return [f"{key}: {problem}"] if problem else []

    def _compare_values(
        self, key: str, ours: Array | Rows, theirs: Array | Rows, storage: set[str]
    ) -> tuple[str, str]:
        """A block at a time. The first tells the kind of values, and the worst the likely cause."""
        rows = ours.shape[0] if ours.ndim else 1
        step = max(1, _BLOCK_VALUES * rows // ours.size)

        def pair(first: int) -> list[Array]:
            span = first, min(rows, first + step)
            return [_as_matrix(rows_of(x, *span) if x.ndim else whole(x)) for x in (ours, theirs)]

        # The first matrix that is long enough to tell decides the rule for the rest.
        kind = self._kind or _kind(pair(0)[1])
        self._kind = kind if rows >= 20 else self._kind
        kind = kind if self._tolerance is None else "other"
        found = self._each(lambda at: _compare_block(pair(at), kind, at), range(0, rows, step))
        by_column, totals, plain, amplitudes = zip(*found, strict=True)
        columns, total = np.sum(by_column, axis=0), sum(totals)
        self._count, self._sum = self._count + rows * len(columns), self._sum + total
        largest, worst = (max(x, key=lambda one: one.score) for x in (plain, amplitudes))
        if self._tolerance is not None:
            fails = largest.score > self._tolerance
        elif kind in _BY_DIFFERENCE:
            mean, most = _BY_DIFFERENCE[kind]
            fails = largest.score > most or total / rows / len(columns) > mean
        else:
            fails = worst.score > AMPLITUDE_TOLERANCE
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
            "rule": _RULES[self._kind or "other"]
            if given is None
            else f"no difference above {given:g}",
            "compared": self._compared,
            "different": self._different,
            "mean_difference": float(self._sum / self._count) if self._count else None,
            "worst": self._worst,
            "likely_cause": likely[0] if likely else None,
        }


def _compare_block(pair: list[Array], kind: str, first: int) -> tuple[Any, ...]:
    """The sums of the differences by column and in all, the largest, and the worst by the rule."""

    def largest(scores: Array) -> tuple[Array, _Difference]:
        scores = np.nan_to_num(np.where(same, 0, scores), copy=False, nan=1e38, posinf=1e38)
        at = frame, column = tuple(map(int, np.unravel_index(scores.argmax(), scores.shape)))
        return scores, _Difference(scores[at], first + frame, column, *(x[at].item() for x in pair))

    with np.errstate(all="ignore"):
        ours, theirs = pair
        same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        difference, plain = _, worst = largest(abs(ours - theirs))
        if kind not in _BY_DIFFERENCE:
            logs = [x / LOG_SCALES["dB"] for x in pair] if kind == "decibels" else pair
            worst = largest(amplitude_errors(*logs, log=kind != "mel", power=True))[1]
        return difference.sum(axis=0), difference.sum(), plain, worst


def _as_matrix(values: Array) -> Array:
    values = np.atleast_1d(values)
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], axis=-1)
    return values.astype(np.float64).reshape(len(values), -1)
