"""`featkit.fbank`: features of samples that are already in memory."""

import functools
import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from featkit import limits
from featkit.errors import DataError, UsageError
from featkit.features.cpu import backend
from featkit.features.options import INT16_SCALE, fbank_options
from featkit.features.plan import Clip, Matrix, Plan, Samples, make_plan

# Real float audio overshoots ±1 a little, and audio on the int16 scale by far more than this.
_PLAUSIBLE_PEAK = 16


def fbank(
    samples: ArrayLike,
    sample_rate: int = 16000,
    *,
    preset: str = "featkit",
    key: str = "",
    **options: Any,
) -> Matrix:
    """Kaldi's log-mel filterbank features of one channel, as float32 (frames, columns).

    `samples` are int16, or floats within ±1. `options` are those of `featkit fbank`, with
    underscores, and they beat the `preset`. `key` joins `seed` in seeding the dither.

    >>> import numpy as np, featkit
    >>> featkit.fbank(np.zeros(16000, np.int16), sample_rate=16000, num_mel_bins=40).shape
    (98, 40)
    """
    plan = _plan(sample_rate, preset, **options)
    checked = _checked(np.asarray(samples), plan)
    frames = plan.frame_count(len(checked))
    if not frames:
        raise DataError(f"{len(checked)} samples at {sample_rate} Hz are too few for one frame")
    rows = np.empty((frames, plan.columns), np.float32)
    backend.compute_into([Clip(key, checked, plan, frames)], rows)
    return rows


@functools.lru_cache(maxsize=256)
def _plan(sample_rate: int, preset: str, **options: object) -> Plan:
    if sample_rate != int(sample_rate):
        raise UsageError(f"sample_rate must be a whole number of Hz, not {sample_rate!r}")
    plan = make_plan(fbank_options(preset, options), int(sample_rate))
    if warning := plan.warning():
        warnings.warn(warning, stacklevel=3)
    return plan


def _checked(samples: np.ndarray[Any, Any], plan: Plan) -> Samples:
    if samples.ndim == 2 and 1 in samples.shape:
        samples = samples.reshape(-1)
    if samples.ndim != 1:
        raise UsageError(
            f"samples must be one channel, but their shape is {samples.shape}",
            "Choose a channel, such as samples[:, 0].",
        )
    if samples.dtype.kind == "i" and samples.itemsize == 2:
        return np.ascontiguousarray(samples, np.int16)
    if samples.dtype.kind != "f":
        raise UsageError(
            f"samples must be int16 or float, not {samples.dtype}, whose scale is not known",
            "Divide them by their full scale, to get floats within ±1.",
        )
    peak = max(-float(samples.min(initial=0)), float(samples.max(initial=0)))
    if not peak <= limits.SAMPLE_PEAK:
        raise DataError("the samples include NaN, infinity or numbers far too large for audio")
    scale = plan.options.sample_scale
    if peak > _PLAUSIBLE_PEAK * max(1, INT16_SCALE / scale):
        raise UsageError(
            f"float samples must be within ±1, but these reach {peak:g}",
            "If they are on the int16 scale already, pass sample_scale=1.",
        )
    return np.ascontiguousarray(samples, np.float32)
