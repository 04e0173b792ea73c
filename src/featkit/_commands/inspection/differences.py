"""How far the features of two correct programs may differ, and what explains a larger difference.

A table from another program does not say what it holds, so `guess_rule` tells from the values
whether they are log-mel, linear, normalised or something else. The `ComparisonRule` for that kind
gives each difference a score, and sets limits on the scores.

The second half of this module knows the signatures of common mistakes, such as a wrong sample
scale or dither. Those functions return a sentence, or "" if they recognise nothing.
"""

import math
from typing import NamedTuple

import numpy as np

from featkit._engines.compare import (
    AMPLITUDE_TOLERANCE,
    LARGEST_TOLERANCE,
    MEAN_TOLERANCE,
    amplitude_errors,
)
from featkit._engines.constants import INT16_SCALE
from featkit._frontend.options import LOG_SCALES
from featkit._rows import Array


class ComparisonRule(NamedTuple):
    """When two matrices count as equal."""

    description: str
    mean_limit: float  # for the mean of the scores
    largest_limit: float  # for any one score


def _amplitude_rule(kind: str) -> ComparisonRule:
    description = f"{kind}: amplitudes within {AMPLITUDE_TOLERANCE:g} of the frame's largest"
    return ComparisonRule(description, math.inf, AMPLITUDE_TOLERANCE)


LOG_MEL = _amplitude_rule("log-mel")
LINEAR_MEL = _amplitude_rule("mel")
DECIBELS = _amplitude_rule("decibels")
NORMALISED = ComparisonRule(
    "normalised log-mel: a mean difference within 0.0001, and none above 0.05", 1e-4, 0.05
)
OTHER_VALUES = ComparisonRule(
    f"a mean difference within {MEAN_TOLERANCE:g}, and none above {LARGEST_TOLERANCE:g}, in "
    "deviations of the column if those are above 1",
    MEAN_TOLERANCE,
    LARGEST_TOLERANCE,
)

# Rounding moves even the quietest bin by less than this share of its frame's largest amplitude.
_ROUNDING_NOISE = 3e-6
# The fewest levels that each of Kaldi's compressions spreads over a range, and the axis of that
# range: CM has one for each column, and the others one for the matrix.
_COMPRESSION_LEVELS = {"CM": (63, 0), "CM2": (65535, None), "CM3": (255, None)}
# The share of compressed values that rounding may plausibly send to the next level.
_MOST_FLIPPED = 0.02
_KALDI_DEFAULT_BINS = 23
_MODEL_WINDOW_FRAMES = 3000, 1024  # of Whisper and of AST


def rule_of_tolerance(tolerance: float) -> ComparisonRule:
    """The rule of `--tolerance`, whose scores are the plain differences."""
    return ComparisonRule(f"no difference above {tolerance:g}", math.inf, tolerance)


def guess_rule(values: Array) -> ComparisonRule:
    """Choose the rule by the look of a matrix.

    Neighbouring mel filters overlap, so their columns rise and fall together. Cepstra do not.
    """
    if values.ndim != 2 or min(values.shape) < 3:
        return OTHER_VALUES
    is_linear = values.min() >= 0 and values.max() > min(1000, 50 * np.median(values))
    logs = np.log(values + 1e-7 * min(1, values.max())) if is_linear else values
    if not _neighbour_correlation(logs) > 0.6 or abs(logs).max() > 150:
        return OTHER_VALUES
    if is_linear:
        return LINEAR_MEL
    if logs.min() < -24 or logs.max() > 36 or np.ptp(logs) > 60:  # beyond any natural logarithm
        return DECIBELS
    return NORMALISED if abs(logs.mean()) < 2 and logs.std() < 1.5 else LOG_MEL


def _neighbour_correlation(values: Array) -> float:
    """The mean correlation over time of each column with the next."""
    centred = values - values.mean(axis=0)
    unit = centred / (np.linalg.norm(centred, axis=0) + 1e-30)
    return float(np.mean((unit[:, 1:] * unit[:, :-1]).sum(axis=0)))


def score_differences(ours: Array, theirs: Array, difference: Array, rule: ComparisonRule) -> Array:
    """Turn each absolute `difference` into the score that the rule's limits apply to."""
    if rule is LINEAR_MEL:
        return amplitude_errors(ours, theirs, log=False, power=True)
    if rule is LOG_MEL:
        return _log_mel_scores(ours, theirs)
    if rule is DECIBELS:
        return _log_mel_scores(ours / LOG_SCALES["dB"], theirs / LOG_SCALES["dB"])
    if rule is OTHER_VALUES:
        return _scores_in_deviations(theirs, difference)
    return difference


def _log_mel_scores(ours: Array, theirs: Array) -> Array:
    errors = amplitude_errors(ours, theirs, log=True, power=True)
    # Those errors alone would let anything pass that is 80 dB down. So a quiet bin must also be
    # within a tenth of its own amplitude, plus the noise of rounding.
    relative_amplitude = np.exp((theirs - theirs.max(axis=1, keepdims=True)) / 2)
    allowed = 0.1 * relative_amplitude + _ROUNDING_NOISE
    scores: Array = errors * np.fmax(1, AMPLITUDE_TOLERANCE / allowed)
    return scores


def _scores_in_deviations(theirs: Array, difference: Array) -> Array:
    """Divide by each column's deviation, since a lifter magnifies rounding with the values.

    Rounding in a mel bin moves all cepstra of its frame, so a value that is off on its own gets no
    such allowance.
    """
    scaled: Array = difference / np.fmax(1, theirs.std(axis=0))
    is_alone = scaled > np.maximum(1e-3, 100 * np.median(scaled, axis=1, keepdims=True))
    return np.where(is_alone | (theirs.shape[1] < 3), difference, scaled)


def is_compression_noise(theirs: Array, difference: Array, encoding: str) -> Array:
    """Which differences could lie between two correct matrices that both have this encoding.

    The least change in the input may move a level by one of the header's 65,535 steps. It may also
    flip a value that lay between two levels to the other one. Flips are rare, so an offset of one
    level in all values does not pass.
    """
    if encoding not in _COMPRESSION_LEVELS:
        return np.zeros(difference.shape, bool)
    levels, axis = _COMPRESSION_LEVELS[encoding]
    level_shift = 2 * np.ptp(theirs) / 65535
    is_same_level: Array = difference <= level_shift
    is_within_a_level: Array = difference <= level_shift + 1.01 * np.ptp(theirs, axis=axis) / levels
    flipped = (is_within_a_level & ~is_same_level).sum()
    return is_within_a_level if flipped <= 1 + _MOST_FLIPPED * difference.size else is_same_level


def explain_shapes(ours: tuple[int, ...], theirs: tuple[int, ...]) -> str:
    """The likely cause of two shapes that differ."""
    if len(ours) != 2 or len(theirs) != 2 or 0 in ours + theirs:
        return ""
    (our_frames, our_columns), (their_frames, their_columns) = ours, theirs
    few, many = sorted((our_frames, their_frames))
    narrow, wide = sorted((our_columns, their_columns))
    if ours == theirs[::-1]:
        return "one is transposed"
    if wide - narrow == 1:
        return "one has an energy column: see --use-energy"
    if wide == 3 * narrow:
        return "one has deltas added"
    if wide % narrow == 0 and wide > narrow and many > 1.9 * few - 2:
        return "one has frames stacked: see --stack-frames and --stack-shift"
    if wide != narrow:
        cause = f"--num-mel-bins is {our_columns} and {their_columns}"
        if _KALDI_DEFAULT_BINS in (narrow, wide):
            cause += f". A config that is silent means {_KALDI_DEFAULT_BINS}"
        return cause
    if many in _MODEL_WINDOW_FRAMES:
        return "one is padded to a model's window: see --pad-to"
    if many - few <= 2:
        return "up to two more frames in one: see --snip-edges, --framing and --drop-last-frame"
    return "the frame counts are far apart: see --frame-shift, the sample rate and the segments"


def explain_values(ours: Array, theirs: Array, storage: set[str]) -> str:
    """The likely cause of a difference between two float64 matrices of one shape.

    `storage` has the encodings and the types that the two were stored in.
    """
    difference = ours - theirs
    if not np.isfinite(difference).all():
        return "one holds NaN or infinity"
    if cause := _explain_sample_scale(difference) or _explain_storage(theirs, difference, storage):
        return cause
    if len(ours) < 3:  # The other signs need statistics over time.
        return ""
    return (
        _explain_local_differences(ours, theirs)
        or _explain_shift_or_scale(ours, theirs)
        or _explain_dither(theirs, abs(difference))
    )


def _explain_sample_scale(difference: Array) -> str:
    offset = abs(float(np.median(difference)))
    # Power goes with the scale's square, which adds 20.79 to its logarithm; magnitude, half that.
    if any(abs(offset - power * math.log(INT16_SCALE)) < 0.05 for power in (1, 2)):
        return "one was made from samples within ±1 and one on the int16 scale: see --sample-scale"
    return ""


def _explain_storage(theirs: Array, difference: Array, storage: set[str]) -> str:
    largest = abs(difference).max()
    if storage & _COMPRESSION_LEVELS.keys() and largest < np.ptp(theirs) / 40:
        return "compression: to allow for it, give --tolerance"
    if "float16" in storage and largest <= abs(theirs).max() / 1000:
        return "rounding to float16: to allow for it, give --tolerance"
    return ""


def _explain_local_differences(ours: Array, theirs: Array) -> str:
    """For two that agree but for a few frames, a few bins, or their lowest values."""
    size = abs(ours - theirs)
    negligible = size.max() / 100
    if len(size) > 12 and size[4:-4].max() < negligible:
        return "only the first or the last frames differ: see --edges and --pad-to"
    lower, higher = sorted((ours, theirs), key=np.min)
    if abs(np.maximum(lower, higher.min()) - higher).max() < negligible:
        return "one has a higher floor: see --log-floor and --dynamic-range"
    by_bin = size.mean(axis=0)
    peaks_at_top = len(by_bin) > 20 and by_bin.argmax() >= 0.9 * len(by_bin)
    if peaks_at_top and by_bin[-2] > 20 * np.median(by_bin):  # The last alone may be an energy.
        return "the top bins differ most: one was resampled otherwise, see --resampler"
    return ""


def _explain_shift_or_scale(ours: Array, theirs: Array) -> str:
    difference = ours - theirs
    if np.median(difference.std(axis=0)) < 0.01:
        return "each column is off by a constant: CMVN, --subtract-mean, --mel-norm or a gain"
    slope = ours.std() / theirs.std()
    if np.std(ours - slope * theirs) < min(ours.std() / 100, difference.std() / 2):
        return f"all values are scaled by {slope:.3g}: see --log-base and --value-scale"
    if abs(_standardised(ours) - _standardised(theirs)).mean() < 1e-3:
        return "each column is scaled and shifted: CMVN with --norm-vars, or --cepstral-lifter"
    return ""


def _standardised(values: Array) -> Array:
    centred = values - values.mean(axis=0)
    standardised: Array = centred / (centred.std(axis=0) + 1e-30)
    return standardised


def _explain_dither(theirs: Array, size: Array) -> str:
    """Dither is lost in loud signal, and changes only what is quiet."""
    loud_error = np.median(size[theirs >= np.percentile(theirs, 90)])
    quiet_error = np.median(size[theirs <= np.percentile(theirs, 10)])
    if loud_error < 0.02 and quiet_error > 20 * loud_error:
        return "loud bins agree and quiet ones do not: see --dither, which is 1 in Kaldi"
    if guess_rule(theirs) is OTHER_VALUES and theirs.shape[1] > 2:
        # These may be cepstra, of which the first is the frame's loudness.
        quiet_to_loud = size[:, 1:].mean(axis=1)[theirs[:, 0].argsort()]
        tenth = len(quiet_to_loud) // 10 + 1
        if np.median(quiet_to_loud[:tenth]) > 6 * np.median(quiet_to_loud[-tenth:]):
            return "loud frames agree and quiet ones do not: see --dither, which is 1 in Kaldi"
    return ""
