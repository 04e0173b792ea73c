"""Two tables side by side: whether they are equal, where they differ most, and probably why."""

from collections import Counter
from typing import Any

import numpy as np

from featkit._commands.inspection.causes import cause_of_shapes, cause_of_values
from featkit._commands.inspection.findings import Findings
from featkit._commands.table_job import skippable
from featkit._errors import DataError
from featkit._features.compare import (
    AMPLITUDE_TOLERANCE,
    LARGEST_TOLERANCE,
    MEAN_TOLERANCE,
    amplitude_errors,
)
from featkit._tables.catalogs.base import Catalog
from featkit._tables.stored import Array

_RULES = {
    "log-mel": f"log-mel: amplitudes within {AMPLITUDE_TOLERANCE:g} of the frame's largest",
    "mel": f"mel: amplitudes within {AMPLITUDE_TOLERANCE:g} of the frame's largest",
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
    if not np.mean((unit[:, 1:] * unit[:, :-1]).sum(axis=0)) > 0.6 or abs(logs).max() > 80:
        return "other"
    return "mel" if is_linear else "log-mel"


class Comparison:
    def __init__(self, other: Catalog, tolerance: float | None, findings: Findings) -> None:
        self._other, self._tolerance, self._findings = other, tolerance, findings
        self._unseen = dict.fromkeys(other.keys())
        self._kind = ""
        self._compared, self._different, self._count, self._sum = 0, 0, 0, 0.0
        self._worst: dict[str, Any] | None = None
        self._worst_score = 0.0
        self._causes: Counter[str] = Counter()

    def pass_over(self, key: str) -> None:
        self._unseen.pop(key, None)

    def compare(self, key: str, ours: Array, encoding: str) -> None:
        self.pass_over(key)
        try:
            entry = self._other.entry(key)
            stored = entry.open()
            theirs = entry.read(stored)
        except KeyError:
            self._findings.add(f"{key} is not in {self._other.name}", key=key)
            return
        except DataError as error:
            self._findings.note(key, skippable(error))
            return
        self._compared += 1
        if ours.shape != theirs.shape:
            problem = f"its shape is {ours.shape} here and {theirs.shape} there"
            self._differs(key, problem, cause_of_shapes(ours.shape, theirs.shape))
        elif ours.size:
            storage = {encoding, stored.encoding, ours.dtype.name, theirs.dtype.name}
            with np.errstate(all="ignore"):
                self._compare_values(key, _as_matrix(ours), _as_matrix(theirs), storage)

    def _compare_values(self, key: str, ours: Array, theirs: Array, storage: set[str]) -> None:
        same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        difference = np.nan_to_num(np.where(same, 0, abs(ours - theirs)), nan=1e38, posinf=1e38)
        self._count, self._sum = self._count + difference.size, self._sum + difference.sum()
        # The first matrix that is long enough to tell decides the rule for the rest.
        kind = self._kind or _kind(theirs)
        self._kind = kind if len(theirs) >= 20 else self._kind
        if self._tolerance is not None:
            scores, fails = difference, difference.max() > self._tolerance
        elif kind == "other":
            scores = difference
            fails = difference.max() > LARGEST_TOLERANCE or difference.mean() > MEAN_TOLERANCE
        else:
            errors = amplitude_errors(ours, theirs, log=kind == "log-mel", power=True)
            scores = np.nan_to_num(np.where(same, 0, errors), nan=1e38, posinf=1e38)
            fails = scores.max() > AMPLITUDE_TOLERANCE
            # A column of another kind, such as pitch, would vanish beside the loud bins.
            if (
                not fails
                and kind == "log-mel"
                and difference.mean(axis=0).max() > LARGEST_TOLERANCE
            ):
                scores, fails = difference, True
        frame, column = map(int, np.unravel_index(scores.argmax(), scores.shape))
        here, there = ours[frame, column].item(), theirs[frame, column].item()
        if scores.max() > self._worst_score:
            self._worst_score = scores.max()
            shown = [value if np.isfinite(value) else str(value) for value in (here, there)]
            self._worst = {"key": key, "frame": frame, "bin": column, "values": shown}
        if fails:
            problem = f"frame {frame}, bin {column} is {here:.7g} here and {there:.7g} there"
            self._differs(key, problem, cause_of_values(ours, theirs, storage))

    def _differs(self, key: str, problem: str, cause: str) -> None:
        self._different += 1
        self._causes[cause] += 1
        self._findings.add(f"{key}: {problem}", key=key)

    def report(self, *, whole: bool) -> dict[str, Any]:
        for key in self._unseen if whole else ():
            self._findings.add(f"{key} is only in {self._other.name}", key=key)
        given = self._tolerance
        del self._causes[""]
        likely = [
            cause for cause, count in self._causes.most_common(1) if 2 * count >= self._different
        ]
        return {
            "against": self._other.name,
            "rule": _RULES[self._kind or "other"]
            if given is None
            else f"no difference above {given:g}",
            "compared": self._compared,
            "different": self._different,
            "mean_difference": float(self._sum / self._count) if self._count else None,
            "worst": self._worst,
            "likely_cause": likely[0] if likely else None,
        }


def _as_matrix(values: Array) -> Array:
    values = np.atleast_1d(values)
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], axis=-1)
    return values.astype(np.float64).reshape(len(values), -1)
