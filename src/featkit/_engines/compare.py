"""When two computations of the same features count as equal.

Correct float32 programs differ by their rounding. The self-check of the GPU engines and
`featkit inspect` both use these tolerances to tell that from a real difference.
"""

import numpy as np
from numpy.typing import NDArray

from featkit._engines.plan import FeatureMatrix, Plan

Doubles = NDArray[np.float64]

# Correct float32 programs stay under a third of this; a pre-emphasis of 0.969 is 300 times over.
AMPLITUDE_TOLERANCE = 1e-4
LOG_ENERGY_TOLERANCE = 2e-3
# Of the mean and the largest difference between cepstra.
MEAN_TOLERANCE = 3e-4
LARGEST_TOLERANCE = 0.1


def amplitude_errors(ours: Doubles, trusted: Doubles, *, log: bool, power: bool) -> Doubles:
    """The differences of mel values as amplitudes, relative to the largest in their frame.

    `log` and `power` say what the values are. Comparing logarithms directly would magnify the
    rounding in a nearly silent bin without bound.
    """
    with np.errstate(all="ignore"):
        both = np.exp([ours, trusted]) if log else np.array([ours, trusted])
        if power:
            both = np.sqrt(both)
        largest = both[1].max(axis=1, keepdims=True)
        errors: Doubles = np.ptp(both, axis=0) / (largest + 1e-30)
    return errors


def describe_disagreement(ours: FeatureMatrix, trusted: FeatureMatrix, plan: Plan) -> str:
    """How two results of a plan differ, or "" if they agree. NaN never agrees."""
    if ours.shape != trusted.shape:
        return f"the shape is {ours.shape}, not {trusted.shape}"
    computed, expected = ours.astype(np.float64), trusted.astype(np.float64)
    differences = abs(computed - expected)
    if plan.use_energy:
        error = differences[:, plan.energy_column].max()
        if not error <= LOG_ENERGY_TOLERANCE:
            return f"the log energy is off by {error:.2g}"

    if plan.dct is not None:
        # A lifter magnifies rounding too, so the errors are those of the cepstra without it.
        gains = np.abs(plan.gains) if plan.gains else np.linalg.norm(plan.dct, axis=1)
        if plan.energy_last:
            gains = np.roll(gains, -1)
        errors = differences / np.maximum(gains, 1)
        if errors.mean() <= MEAN_TOLERANCE and errors.max() <= LARGEST_TOLERANCE:
            return ""
        return f"the cepstra are off by {errors.mean():.2g} on average"

    if plan.filters:
        mel = slice(plan.mel_column, plan.mel_column + len(plan.filters))
        scale = plan.log.scale if plan.log else 1
        errors = amplitude_errors(
            computed[:, mel] / scale,
            expected[:, mel] / scale,
            log=bool(plan.log),
            power=plan.use_power,
        )
    else:
        errors = differences / (abs(expected).max(axis=1, keepdims=True) + 1e-30)
    error = errors.max()
    if not error <= AMPLITUDE_TOLERANCE:
        return f"an amplitude is off by {error:.2g} of its frame's largest"
    return ""
