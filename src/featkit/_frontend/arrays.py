"""Checks of what callers hand to `featkit.fbank`, `featkit.mfcc` and a `FrontEnd`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featkit import _limits as limits
from featkit._errors import DataError, UsageError
from featkit._frontend.kinds import FeatureOptions
from featkit._frontend.options import INT16_SCALE
from featkit._frontend.pipeline import Pipeline
from featkit._frontend.plan import Samples
from featkit._frontend.steps import extremes

# Real float audio overshoots ±1 a little, and audio on the int16 scale by far more than this.
_PLAUSIBLE_PEAK = 16
_FLOAT32 = np.dtype(np.float32)


def as_array(values: Any, name: str = "samples") -> NDArray[Any]:
    try:
        return np.asarray(values)
    except ValueError:
        hint = "Pad them to one length and give lengths, or pass the list to a FrontEnd."
        cause = f"{name} is a list of lists of unlike lengths"
        raise UsageError(cause, hint if name == "samples" else "") from None


def as_batch(samples: Any, lengths: Any) -> Any:
    if not (shape := tuple(samples.shape)):
        kind = type(samples.item()).__name__
        raise UsageError(f"samples must be an array, a tensor or a list of numbers, not {kind}")
    if lengths is None:
        if len(shape) != 1 and not (len(shape) == 2 and 1 in shape):
            raise UsageError(
                f"samples must be one channel, but their shape is {shape}",
                "Choose a channel, such as samples[:, 0]. For a batch, give its lengths.",
            )
        samples = samples.reshape(1, -1)
    elif len(shape) != 2 or not shape[0] or _shape(lengths) != shape[:1]:
        raise not_a_batch(shape, lengths)
    return samples


def _shape(lengths: Any) -> tuple[int, ...]:
    return tuple((lengths if hasattr(lengths, "shape") else as_array(lengths, "lengths")).shape)


def not_a_batch(shape: tuple[int, ...], lengths: Any) -> UsageError:
    return UsageError(
        "a batch is (clips, samples) with one length for each clip, "
        f"not {shape} with lengths {_shape(lengths)}"
    )


def checked_frames(count: int, pipeline: Pipeline) -> int:
    if not (frames := pipeline.frame_count(count)):
        raise DataError(f"{count} samples at {pipeline.input_rate} Hz are too few for one frame")
    check_window(count, pipeline)
    return frames


def check_window(count: int, pipeline: Pipeline) -> None:
    if excess := pipeline.excess(count):
        hint = "Cut it into pieces, as the command's --chunk does, or pass pad_to=0."
        raise DataError(f"the audio {excess}", hint)


def clip_keys(key: str | Sequence[str], clips: int, *, numbered: bool) -> Sequence[str]:
    if isinstance(key, str):
        return [f"{key} {row}" for row in range(clips)] if numbered else [key]
    if len(key) != clips:
        raise UsageError(f"there are {len(key)} keys for {clips} clips")
    return key


def not_counts() -> UsageError:
    return UsageError("lengths must be whole numbers of samples", "Multiply relative ones out.")


def unknown_scale(dtype: object) -> UsageError:
    return UsageError(
        f"samples must be int16 or float, not {dtype}, whose scale is not known",
        "Divide them by their full scale, to get floats within ±1.",
    )


def checked_lengths(lengths: NDArray[Any], width: int) -> list[int]:
    if lengths.dtype.kind not in "iu":
        raise not_counts()
    if lengths.min() < 0 or lengths.max() > width:
        raise UsageError(f"lengths must be 0 to {width}, not {lengths.min()} to {lengths.max()}")
    return list(lengths.tolist())


def plausible_peak(options: FeatureOptions, scale_was_given: bool) -> float:
    """A caller who names a smaller scale may have samples that are larger by as much."""
    return _PLAUSIBLE_PEAK * max(1, INT16_SCALE / options.sample_scale if scale_was_given else 1)


def checked_samples(samples: NDArray[Any], plausible: float) -> Samples:
    if samples.dtype.kind == "i" and samples.itemsize == 2:
        return np.ascontiguousarray(samples, np.int16)
    if samples.dtype.kind != "f":
        raise unknown_scale(samples.dtype)
    if samples.dtype != _FLOAT32 or not samples.flags.c_contiguous:
        with np.errstate(over="ignore"):
            samples = np.ascontiguousarray(samples, np.float32)
    peak = extremes.peak(samples) if samples.size else 0
    if not peak <= limits.SAMPLE_PEAK:
        raise DataError("the samples include NaN, infinity or numbers far too large for audio")
    if peak > plausible:
        raise UsageError(
            f"float samples must be within ±1, but these reach {peak:g}",
            "If they are on the int16 scale, divide them by 32768, or for Kaldi's features "
            "pass sample_scale=1.",
        )
    return samples
