"""How far two right programs may differ, by the look of their values."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from featkit._engines.compare import (
    AMPLITUDE_TOLERANCE,
    LARGEST_TOLERANCE,
    MEAN_TOLERANCE,
    amplitude_errors,
)
from featkit._errors import DataError, raise_unless_skippable, with_location
from featkit._frontend.options import INT16_SCALE, LOG_SCALES
from featkit._rows import Array, OrderedMap, Rows, read_rows, read_unless_long, read_whole
from featkit._tables.catalog import Catalog

# Rounding moves even the quietest bin by less than this share of its frame's largest amplitude.
_NOISE = 3e-6
_AMPLITUDES = f"amplitudes within {AMPLITUDE_TOLERANCE:g} of the frame's largest"
# The most for the mean of the scores, and for any.
LIMITS = {
    **dict.fromkeys(("log-mel", "mel", "decibels"), (np.inf, AMPLITUDE_TOLERANCE)),
    "normalised": (1e-4, 0.05),
    "other": (MEAN_TOLERANCE, LARGEST_TOLERANCE),
}
WORDS = {
    **{kind: f"{kind}: {_AMPLITUDES}" for kind in ("log-mel", "mel", "decibels")},
    "normalised": "normalised log-mel: a mean difference within {:g}, and none above {:g}".format(
        *LIMITS["normalised"]
    ),
    "other": "a mean difference within {:g}, and none above {:g}, in deviations of the column if "
    "those are above 1".format(*LIMITS["other"]),
}
# The fewest levels that a compression spreads over a column's range, or else the matrix's.
_LEVELS = {"CM": (63, 0), "CM2": (65535, None), "CM3": (255, None)}
_FLIPPED_SHARE = 0.02


def kind_of(values: Array) -> str:
    """Neighbouring mel filters overlap, so their columns rise and fall together. Cepstra do not."""
    if values.ndim != 2 or values.shape[1] < 3 or len(values) < 3:
        return "other"
    is_linear = values.min() >= 0 and values.max() > min(1000, 50 * np.median(values))
    logs = np.log(values + 1e-7 * min(1, values.max())) if is_linear else values
    centred = logs - logs.mean(axis=0)
    unit = centred / (np.linalg.norm(centred, axis=0) + 1e-30)
    if not np.mean((unit[:, 1:] * unit[:, :-1]).sum(axis=0)) > 0.6 or abs(logs).max() > 150:
        return "other"
    if is_linear:
        return "mel"
    if logs.min() < -24 or logs.max() > 36 or np.ptp(logs) > 60:  # beyond any natural logarithm
        return "decibels"
    return "normalised" if abs(logs.mean()) < 2 and logs.std() < 1.5 else "log-mel"


def scores(ours: Array, theirs: Array, difference: Array, kind: str) -> Array:
    """Of each value, to be held against the `LIMITS`."""
    if kind == "other":
        # A lifter magnifies rounding with the values. Rounding in a mel bin moves all cepstra of
        # its frame, so a value that is off on its own gets no such allowance.
        scaled: Array = difference / np.fmax(1, theirs.std(axis=0))
        is_alone = scaled > np.maximum(1e-3, 100 * np.median(scaled, axis=1, keepdims=True))
        return np.where(is_alone | (theirs.shape[1] < 3), difference, scaled)
    if kind not in ("log-mel", "mel", "decibels"):
        return difference
    if kind == "decibels":
        ours, theirs = ours / LOG_SCALES["dB"], theirs / LOG_SCALES["dB"]
    errors = amplitude_errors(ours, theirs, log=kind != "mel", power=True)
    if kind == "mel":
        return errors
    # That alone would let anything pass that is 80 dB down.
    share = np.exp((theirs - theirs.max(axis=1, keepdims=True)) / 2)
    found: Array = errors * np.fmax(1, AMPLITUDE_TOLERANCE / (0.1 * share + _NOISE))
    return found


def is_rounding(theirs: Array, difference: Array, encoding: str) -> Array:
    """Which differences are those of two right matrices that were both stored in this encoding.

    The least change may move a level by one of the header's steps, and send a value that lay
    between two levels to the other. That is rare, and so an offset of one level does not pass.
    """
    if encoding not in _LEVELS:
        return np.zeros(difference.shape, bool)
    levels, axis = _LEVELS[encoding]
    is_moved: Array = difference <= (moved := 2 * np.ptp(theirs) / 65535)
    is_near: Array = difference <= moved + 1.01 * np.ptp(theirs, axis=axis) / levels
    flipped = (is_near & ~is_moved).sum()
    return is_near if flipped <= 1 + _FLIPPED_SHARE * difference.size else is_moved


# MERGED: Differences between two sets of features that have a known signature.


_SCALE = "one was made from samples within ±1 and one on the int16 scale: see --sample-scale"


def cause_of_shapes(ours: tuple[int, ...], theirs: tuple[int, ...]) -> str:
    if len(ours) != 2 or len(theirs) != 2 or 0 in ours + theirs:
        return ""
    (few, many), (narrow, wide) = sorted((ours[0], theirs[0])), sorted((ours[1], theirs[1]))
    if ours == theirs[::-1]:
        return "one is transposed"
    if wide - narrow == 1:
        return "one has an energy column: see --use-energy"
    if wide == 3 * narrow:
        return "one has deltas added"
    if wide % narrow == 0 and wide > narrow and many > 1.9 * few - 2:
        return "one has frames stacked: see --stack-frames and --stack-shift"
    if wide != narrow:
        silent = ". A config that is silent means 23" if 23 in (narrow, wide) else ""
        return f"--num-mel-bins is {ours[1]} and {theirs[1]}{silent}"
    if many in (3000, 1024):
        return "one is padded to a model's window: see --pad-to"
    if many - few <= 2:
        return "up to two more frames in one: see --snip-edges, --framing and --drop-last-frame"
    return "the frame counts are far apart: see --frame-shift, the sample rate and the segments"


def cause_of_values(ours: Array, theirs: Array, storage: set[str]) -> str:
    """For float64 matrices of one shape, which were stored in these encodings and types."""
    difference = ours - theirs
    if not np.isfinite(difference).all():
        return "one holds NaN or infinity"
    median, largest = abs(float(np.median(difference))), abs(difference).max()
    # Power goes with the scale's square, which adds 20.79 to its logarithm; magnitude, half that.
    if any(abs(median - power * math.log(INT16_SCALE)) < 0.05 for power in (1, 2)):
        return _SCALE
    if storage & {"CM", "CM2", "CM3"} and largest < np.ptp(theirs) / 40:
        return "compression: to allow for it, give --tolerance"
    if "float16" in storage and largest <= abs(theirs).max() / 1000:
        return "rounding to float16: to allow for it, give --tolerance"
    if len(ours) < 3:
        return ""
    if cause := _cause_in_places(ours, theirs):
        return cause
    if np.median(difference.std(axis=0)) < 0.01:
        return "each column is off by a constant: CMVN, --subtract-mean, --mel-norm or a gain"
    slope = ours.std() / theirs.std()
    if np.std(ours - slope * theirs) < min(ours.std() / 100, difference.std() / 2):
        return f"all values are scaled by {slope:.3g}: see --log-base and --value-scale"
    centred = [values - values.mean(axis=0) for values in (ours, theirs)]
    standard = [values / (values.std(axis=0) + 1e-30) for values in centred]
    if abs(standard[0] - standard[1]).mean() < 1e-3:
        return "each column is scaled and shifted: CMVN with --norm-vars, or --cepstral-lifter"
    loud, quiet = theirs >= np.percentile(theirs, 90), theirs <= np.percentile(theirs, 10)
    loud_error, quiet_error = (np.median(abs(difference[part])) for part in (loud, quiet))
    if loud_error < 0.02 and quiet_error > 20 * loud_error:
        return "loud bins agree and quiet ones do not: see --dither, which is 1 in Kaldi"
    if kind_of(theirs) == "other" and theirs.shape[1] > 2:  # The first cepstrum is the loudness.
        by_loudness = abs(difference[:, 1:]).mean(axis=1)[theirs[:, 0].argsort()]
        tenth = len(by_loudness) // 10 + 1
        if np.median(by_loudness[:tenth]) > 6 * np.median(by_loudness[-tenth:]):
            return "loud frames agree and quiet ones do not: see --dither, which is 1 in Kaldi"
    return ""


def _cause_in_places(ours: Array, theirs: Array) -> str:
    """Where the two agree but for a few frames, a few bins, or their lowest values."""
    size = abs(ours - theirs)
    if len(size) > 12 and size[4:-4].max() < size.max() / 100:
        return "only the first or the last frames differ: see --edges and --pad-to"
    lower, higher = sorted((ours, theirs), key=np.min)
    if abs(np.maximum(lower, higher.min()) - higher).max() < size.max() / 100:
        return "one has a higher floor: see --log-floor and --dynamic-range"
    by_bin = size.mean(axis=0)
    is_at_top = len(by_bin) > 20 and by_bin.argmax() >= 0.9 * len(by_bin)
    if is_at_top and by_bin[-2] > 20 * np.median(by_bin):  # The last alone may be an energy.
        return "the top bins differ most: one was resampled otherwise, see --resampler"
    return ""


# MERGED: Two tables side by side: whether they are equal, where they differ most, and probably why.


_BLOCK_VALUES = 2**18  # Each takes about 100 bytes while it is compared.


class _Difference(NamedTuple):
    score: float
    frame: int
    column: int
    here: float
    there: float


class TableComparison:
    def __init__(self, other: Catalog, tolerance: float | None, each: OrderedMap) -> None:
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
            if isinstance(theirs := read_unless_long(stored := entry.opener()), Rows):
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
            return [raise_unless_skippable(with_location(error, entry.where)).message]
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
            return [
                _as_matrix(read_rows(x, *span) if x.ndim else read_whole(x)) for x in (ours, theirs)
            ]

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
            audio_name = [value if np.isfinite(value) else str(value) for value in (here, there)]
            self._worst = {"key": key, "frame": frame, "bin": column, "values": audio_name}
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
