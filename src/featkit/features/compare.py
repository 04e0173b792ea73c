"""When two sets of features count as equal."""

import numpy as np

from featkit.features.plan import Matrix, Plan

# Correct float32 programs stay under a third of this; a pre-emphasis of 0.969 is 300 times over.
AMPLITUDE_TOLERANCE = 1e-4
LOG_ENERGY_TOLERANCE = 2e-3


def disagreement(ours: Matrix, trusted: Matrix, plan: Plan) -> str:
    """How they differ, or nothing. Mel values are compared as amplitudes, against the frame's
    largest, because the logarithm magnifies rounding in a nearly silent bin without bound."""
    if ours.shape != trusted.shape:
        return f"the shape is {ours.shape}, not {trusted.shape}"
    options, both = plan.options, np.array([ours, trusted], np.float64)
    if options.use_energy:
        error = np.ptp(both[..., plan.energy_column], axis=0).max()
        if not error <= LOG_ENERGY_TOLERANCE:
            return f"the log energy is off by {error:.2g}"
    mel = both[..., plan.mel_column :][..., : options.num_mel_bins]
    with np.errstate(all="ignore"):
        mel = np.exp(mel) if options.use_log_fbank else mel
        mel = np.sqrt(mel) if options.use_power else mel
        error = (np.ptp(mel, axis=0) / (mel[1].max(axis=1, keepdims=True) + 1e-30)).max()
    if not error <= AMPLITUDE_TOLERANCE:
        return f"an amplitude is off by {error:.2g} of its frame's largest"
    return ""
