"""When two sets of features count as equal."""

import numpy as np
from numpy.typing import NDArray

from featkit._frontend.plan import FeatureMatrix, SpectralPlan

Doubles = NDArray[np.float64]

# Correct float32 programs stay under a third of this; a pre-emphasis of 0.969 is 300 times over.
AMPLITUDE_TOLERANCE = 1e-4
LOG_ENERGY_TOLERANCE = 2e-3
MEAN_TOLERANCE, LARGEST_TOLERANCE = 3e-4, 0.1  # of cepstra


def amplitude_errors(ours: Doubles, trusted: Doubles, *, log: bool, power: bool) -> Doubles:
    """Differences of mel values as amplitudes, against their frame's largest.

    The logarithm itself would magnify rounding in a nearly silent bin without bound.
    """
    with np.errstate(all="ignore"):
        both = np.exp([ours, trusted]) if log else np.array([ours, trusted])
        both = np.sqrt(both) if power else both
        errors: Doubles = np.ptp(both, axis=0) / (both[1].max(axis=1, keepdims=True) + 1e-30)
    return errors


def describe_disagreement(ours: FeatureMatrix, trusted: FeatureMatrix, plan: SpectralPlan) -> str:
    """How they differ, or nothing."""
    if ours.shape != trusted.shape:
        return f"the shape is {ours.shape}, not {trusted.shape}"
    options, both = plan.options, np.array([ours, trusted], np.float64)
    if options.use_energy:
        error = np.ptp(both[..., plan.energy_column], axis=0).max()
        if not error <= LOG_ENERGY_TOLERANCE:
            return f"the log energy is off by {error:.2g}"
    if plan.dct is not None:
        # A lifter magnifies rounding too, so the errors are those of the cepstra without it.
        gains = np.abs(plan.gains) if plan.gains else np.linalg.norm(plan.dct, axis=1)
        gains = np.roll(gains, -options.htk_compat)
        errors = np.ptp(both, axis=0) / np.maximum(gains, 1)
        if errors.mean() <= MEAN_TOLERANCE and errors.max() <= LARGEST_TOLERANCE:
            return ""
        return f"the cepstra are off by {errors.mean():.2g} on average"
    if plan.filters:
        mel = both[..., plan.mel_column :][..., : len(plan.filters)]
        mel = mel / plan.log.scale if plan.log else mel
        errors = amplitude_errors(mel[0], mel[1], log=bool(plan.log), power=options.use_power)
    else:
        errors = np.ptp(both, axis=0) / (abs(both[1]).max(axis=1, keepdims=True) + 1e-30)
    error = errors.max()
    if not error <= AMPLITUDE_TOLERANCE:
        return f"an amplitude is off by {error:.2g} of its frame's largest"
    return ""
