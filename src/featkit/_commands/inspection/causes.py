"""Differences between two sets of features that have a known signature."""

import math

import numpy as np

from featkit._commands.inspection.rules import kind_of
from featkit._features.options import INT16_SCALE
from featkit._rows import Array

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
