"""How far two right programs may differ, by the look of their values."""

import numpy as np

from featkit._features.compare import (
    AMPLITUDE_TOLERANCE,
    LARGEST_TOLERANCE,
    MEAN_TOLERANCE,
    amplitude_errors,
)
from featkit._features.options import LOG_SCALES
from featkit._rows import Array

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
