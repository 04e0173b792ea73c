"""`inspect --against`: whether two tables are equal, where they differ most, and probably why.

"Ours" is the table that is inspected, and "theirs" the one that `--against` names. Matrices are
compared block by block, so a long one is never held whole.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from featkit._commands.inspection.differences import (
    LOG_MEL,
    OTHER_VALUES,
    ComparisonRule,
    explain_shapes,
    explain_values,
    guess_rule,
    is_compression_noise,
    rule_of_tolerance,
    score_differences,
)
from featkit._engines.compare import LARGEST_TOLERANCE
from featkit._errors import DataError, raise_unless_skippable, with_location
from featkit._rows import Array, OrderedMap, Rows, read_rows, read_unless_long, read_whole
from featkit._tables.catalog import Catalog, TableEntry

_BLOCK_VALUES = 2**18  # Each value takes about 100 bytes while it is compared.
_FRAMES_TO_FIX_RULE = 20
_NOT_FINITE_SCORE = 1e38


class _Mismatch(NamedTuple):
    """Why a pair of matrices is not equal."""

    problem: str
    likely_cause: str


class _ValuePair(NamedTuple):
    """The two values at one place, and how far apart they are."""

    score: float
    frame: int
    column: int
    ours: float
    theirs: float


class _BlockComparison(NamedTuple):
    column_sums: Array  # of the absolute differences
    score_sum: float
    largest: _ValuePair  # by absolute difference
    worst: _ValuePair  # by the rule's score


class TableComparison:
    """Compares each matrix that it is given with the other table's, and keeps the totals."""

    def __init__(self, other: Catalog, tolerance: float | None, each: OrderedMap) -> None:
        self.name = other.name
        self.keys = list(other.keys())
        self._other = other
        self._each = each
        self._has_tolerance = tolerance is not None
        self._rule = None if tolerance is None else rule_of_tolerance(tolerance)
        self._compared = 0
        self._different = 0
        self._value_count = 0
        self._difference_sum = 0.0
        self._worst: tuple[str, _ValuePair] | None = None
        self._causes: Counter[str] = Counter()

    def compare(self, key: str, ours: Array | Rows, encoding: str) -> list[str]:
        """Return what is wrong with this key, if anything. `encoding` is that of our matrix."""
        try:
            entry = self._other.entry(key)
        except KeyError:
            return [f"{key} is not in {self.name}"]
        try:
            mismatch = self._compare_with_entry(ours, encoding, key, entry)
        except DataError as error:
            return [raise_unless_skippable(with_location(error, entry.where)).message]
        self._compared += 1
        if mismatch is None:
            return []
        self._different += 1
        if mismatch.likely_cause:
            self._causes[mismatch.likely_cause] += 1
        return [f"{key}: {mismatch.problem}"]

    def report(self) -> dict[str, Any]:
        """The "comparison" of the report, as JSON's types."""
        mean = float(self._difference_sum / self._value_count) if self._value_count else None
        return {
            "against": self.name,
            "rule": (self._rule or OTHER_VALUES).description,
            "compared": self._compared,
            "different": self._different,
            "mean_difference": mean,
            "worst": _worst_as_json(*self._worst) if self._worst else None,
            "likely_cause": self._likely_cause(),
        }

    def _likely_cause(self) -> str | None:
        """The cause that explains at least half of the matrices that differ."""
        for cause, count in self._causes.most_common(1):
            if 2 * count >= self._different:
                return cause
        return None

    def _compare_with_entry(
        self, ours: Array | Rows, encoding: str, key: str, entry: TableEntry
    ) -> _Mismatch | None:
        stored = entry.opener()
        theirs = read_unless_long(stored)
        if isinstance(theirs, Rows):
            theirs.prepare(self._each)
        if ours.shape != theirs.shape:
            problem = f"its shape is {ours.shape} here and {theirs.shape} there"
            return _Mismatch(problem, explain_shapes(ours.shape, theirs.shape))
        if not ours.size:
            return None

        pair = _MatrixPair(ours, theirs)
        # If both were compressed alike, that is allowed for, unless the user has set the limit.
        is_alike = encoding == stored.encoding and not self._has_tolerance
        with np.errstate(all="ignore"):
            failed = self._find_failure(key, pair, encoding if is_alike else "")
            if failed is None:
                return None
            storage = {encoding, stored.encoding, ours.dtype.name, theirs.dtype.name}
            cause = explain_values(*pair.block_with(failed.frame), storage)
        place = f"frame {failed.frame}, bin {failed.column}"
        return _Mismatch(f"{place} is {failed.ours:.7g} here and {failed.theirs:.7g} there", cause)

    def _find_failure(self, key: str, pair: "_MatrixPair", encoding: str) -> _ValuePair | None:
        """Add a pair to the totals. If it breaks the rule, return the values that do so most."""
        rule = self._rule_for(pair)
        blocks = list(
            self._each(lambda first: _compare_block(pair, first, rule, encoding), pair.block_starts)
        )
        column_sums = np.sum([block.column_sums for block in blocks], axis=0)
        self._value_count += pair.frames * len(column_sums)
        self._difference_sum += column_sums.sum()

        worst = max((block.worst for block in blocks), key=lambda values: values.score)
        mean_score = sum(block.score_sum for block in blocks) / pair.frames / len(column_sums)
        fails = worst.score > rule.largest_limit or mean_score > rule.mean_limit
        # A column of another kind, such as pitch, would vanish beside the loud bins.
        if not fails and rule is LOG_MEL and column_sums.max() / pair.frames > LARGEST_TOLERANCE:
            worst = max((block.largest for block in blocks), key=lambda values: values.score)
            fails = True
        if worst.score > (self._worst[1].score if self._worst else 0):
            self._worst = key, worst
        return worst if fails else None

    def _rule_for(self, pair: "_MatrixPair") -> ComparisonRule:
        """The first matrix that is long enough to tell fixes the rule for all later ones."""
        if self._rule:
            return self._rule
        _, theirs = pair.block_with(0)
        rule = guess_rule(theirs)
        if pair.frames >= _FRAMES_TO_FIX_RULE:
            self._rule = rule
        return rule


class _MatrixPair:
    """Two values of one shape, which are read as blocks of float64 matrices."""

    def __init__(self, ours: Array | Rows, theirs: Array | Rows) -> None:
        self._ours = ours
        self._theirs = theirs
        self.frames = ours.shape[0] if ours.ndim else 1
        self._block_frames = max(1, _BLOCK_VALUES * self.frames // ours.size)
        self.block_starts = range(0, self.frames, self._block_frames)

    def block_with(self, frame: int) -> tuple[Array, Array]:
        """Our and their block that holds this frame."""
        first = frame - frame % self._block_frames
        stop = min(self.frames, first + self._block_frames)
        return _read_as_matrix(self._ours, first, stop), _read_as_matrix(self._theirs, first, stop)


def _read_as_matrix(value: Array | Rows, first: int, stop: int) -> Array:
    """Rows of any shape and type as float64, with two columns for a complex number."""
    block = read_rows(value, first, stop) if value.ndim else np.atleast_1d(read_whole(value))
    if block.dtype.kind == "c":
        block = np.stack([block.real, block.imag], axis=-1)
    return block.astype(np.float64).reshape(len(block), -1)


def _compare_block(
    pair: _MatrixPair, first: int, rule: ComparisonRule, encoding: str
) -> _BlockComparison:
    ours, theirs = pair.block_with(first)

    def highest(scores: Array) -> _ValuePair:
        frame, column = map(int, np.unravel_index(scores.argmax(), scores.shape))
        at = frame, column
        return _ValuePair(scores[at], first + frame, column, ours[at].item(), theirs[at].item())

    with np.errstate(all="ignore"):  # Each thread has its own error state.
        is_equal = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        difference = _finite_scores(abs(ours - theirs), is_equal)
        is_equal |= is_compression_noise(theirs, difference, encoding)
        scores = _finite_scores(score_differences(ours, theirs, difference, rule), is_equal)
        return _BlockComparison(
            difference.sum(axis=0), scores.sum(), highest(difference), highest(scores)
        )


def _finite_scores(scores: Array, is_equal: Array) -> Array:
    """0 where the values are equal, even as two NaNs, and huge where only one is not finite."""
    scores = np.where(is_equal, 0, scores)
    return np.nan_to_num(scores, copy=False, nan=_NOT_FINITE_SCORE, posinf=_NOT_FINITE_SCORE)


def _worst_as_json(key: str, worst: _ValuePair) -> dict[str, Any]:
    # JSON has no numbers for NaN and infinity.
    values = [x if np.isfinite(x) else str(x) for x in (worst.ours, worst.theirs)]
    return {"key": key, "frame": worst.frame, "bin": worst.column, "values": values}
