"""Features of samples that are in memory: NumPy arrays and torch tensors, alone or in batches.

`featkit.fbank`, `featkit.mfcc`, `FrontEnd` and its torch module all end in `features_of_samples`.
The second half of this module checks what callers hand to them.
"""

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from featkit import _limits as limits
from featkit._engines.constants import INT16_SCALE
from featkit._engines.plan import FeatureMatrix, Samples
from featkit._engines.under_torch import is_tensor, is_traced
from featkit._errors import DataError, UsageError, flags_as_keywords
from featkit._frontend.kinds import FeatureOptions
from featkit._frontend.pipeline import Pipeline
from featkit._frontend.settings import make_pipeline
from featkit._frontend.steps import extremes
from featkit._rows import Array

if TYPE_CHECKING:
    from torch import Tensor

ArrayOrTensor = TypeVar("ArrayOrTensor", Array, "Tensor")

# Float audio may overshoot ±1 a little. Audio on the int16 scale goes far beyond this.
_PEAK_LIMIT = 16
_FLOAT32 = np.dtype(np.float32)


def features_of_samples(
    samples: Any,
    lengths: Any,
    pipeline: Pipeline,
    key: str | Sequence[str],
    peak_limit: float,
    backend: str = "auto",
) -> Any:
    """Do what `featkit.fbank` documents, with this pipeline.

    Floats beyond `peak_limit` are refused, as samples that the caller forgot to scale.
    """
    is_torch = type(samples) is not np.ndarray and is_tensor(samples)
    if not is_torch and backend not in ("auto", "cpu"):
        raise UsageError(f"an array takes the backend auto or cpu, not '{backend}'")
    batch: Any = as_batch(samples if is_torch else as_array(samples), lengths)
    keys = keys_for_clips(key, len(batch), numbered=lengths is not None)

    if lengths is None and not is_torch:  # The commonest call skips a batch's bookkeeping.
        frames = _checked_frame_count(batch.shape[1], pipeline)
        rows = np.empty((frames, pipeline.columns), np.float32)
        filled = pipeline.compute_into(keys[0], checked_samples(batch[0], peak_limit), rows)
        return rows if filled == frames else rows[:filled]

    features: Any
    frame_counts: Any
    if is_torch:
        features, frame_counts = _tensor_features(
            batch, lengths, pipeline, keys, peak_limit, backend
        )
    else:
        features, frame_counts = _array_features(batch, lengths, pipeline, keys, peak_limit)
    if lengths is not None:
        return features, frame_counts
    # Reading a count from a GPU would wait for it, so that is done only where it is needed.
    return features[0] if pipeline.is_counted else features[0, : frame_counts[0]]


def _array_features(
    batch: Array,
    lengths: ArrayLike | None,
    pipeline: Pipeline,
    keys: Sequence[str],
    peak_limit: float,
) -> tuple[FeatureMatrix, NDArray[np.int64]]:
    """Return a batch of features that is padded with zeros, and the frames of each clip."""
    sample_counts = np.asarray([batch.shape[1]] if lengths is None else lengths)
    clips, width = _trimmed_to_window(batch, sample_counts, pipeline).shape
    features = np.empty((clips, pipeline.frame_count(width), pipeline.columns), np.float32)
    frame_counts = []
    for clip, length in enumerate(sample_counts.tolist()):
        samples = checked_samples(batch[clip, :length], peak_limit)
        frames = pipeline.frame_count(length)
        if frames:
            frames = pipeline.compute_into(keys[clip], samples, features[clip, :frames])
        features[clip, frames:] = 0
        frame_counts.append(frames)
    return features, np.array(frame_counts, np.int64)


def _tensor_features(
    batch: "Tensor",
    lengths: Any,
    pipeline: Pipeline,
    keys: Sequence[str],
    peak_limit: float,
    backend: str,
) -> "tuple[Tensor, Tensor]":
    """As `_array_features`, with the result on the batch's device."""
    import torch

    needs_gradient = batch.requires_grad and torch.is_grad_enabled()
    _check_backend_for_tensor(backend, is_on_cpu=batch.is_cpu, needs_gradient=needs_gradient)
    if batch.dtype != torch.int16 and not batch.is_floating_point():
        raise unknown_scale_error(batch.dtype)
    if lengths is not None:
        if not torch.is_tensor(lengths):
            lengths = torch.tensor(lengths, device="cpu")
        if lengths.is_floating_point():
            raise _fractional_lengths_error()
    # What is on a GPU is not checked, since that would wait for the GPU.
    known_lengths = lengths.numpy() if lengths is not None and lengths.is_cpu else None
    batch = _trimmed_to_window(batch, known_lengths, pipeline)

    if batch.is_cpu:
        array = (batch.float() if batch.is_floating_point() else batch).detach().numpy()
        counts = None if lengths is None else lengths.cpu().numpy()
        if backend in ("auto", "cpu") and not needs_gradient:
            features, frame_counts = _array_features(array, counts, pipeline, keys, peak_limit)
            return torch.from_numpy(features), torch.from_numpy(frame_counts)
        for clip, samples in enumerate(array):
            checked_samples(samples if counts is None else samples[: counts[clip]], peak_limit)

    from featkit._frontend.tensors import padded_features

    return padded_features(batch, lengths, keys, pipeline, "torch" if needs_gradient else backend)


def _check_backend_for_tensor(backend: str, *, is_on_cpu: bool, needs_gradient: bool) -> None:
    import torch

    # A tracer sees only torch's own operations. make_fx may record those for this one shape, but
    # torch.jit.trace and torch.export promise a graph that holds for other inputs too.
    makes_graph = torch.jit.is_tracing() or torch.compiler.is_compiling()  # type: ignore[attr-defined, no-untyped-call]
    if is_traced() and (makes_graph or backend != "torch"):
        raise UsageError(
            "this call cannot be traced or exported: its result would become a constant",
            "Put featkit.FrontEnd(...).module() in the model.",
        )
    allowed = ["auto", "torch"]
    if not needs_gradient:
        allowed += ["triton", "cpu"] if is_on_cpu else ["triton"]
    if backend not in allowed:
        raise UsageError(f"this tensor takes the backend {' or '.join(allowed)}, not '{backend}'")


# Checks of the caller's arguments


def checked_pipeline(options: FeatureOptions, sample_rate: float, *, stacklevel: int) -> Pipeline:
    """Make the pipeline for a caller's `sample_rate`, and pass on any warning that it has."""
    if not float(sample_rate).is_integer():
        raise UsageError(f"sample_rate must be a whole number of Hz, not {sample_rate!r}")
    pipeline = make_pipeline(options, int(sample_rate))
    if warning := pipeline.warning():
        warnings.warn(flags_as_keywords(warning), stacklevel=stacklevel)
    return pipeline


def peak_limit_for(options: FeatureOptions, *, is_scale_given: bool) -> float:
    """The largest float sample to accept.

    A caller who gives `sample_scale=1` may mean that the floats are on the int16 scale already.
    """
    return _PEAK_LIMIT * max(1, INT16_SCALE / options.sample_scale if is_scale_given else 1)


def as_array(values: ArrayLike, name: str = "samples") -> Array:
    try:
        return np.asarray(values)
    except ValueError:
        hint = "Pad them to one length and give lengths, or pass the list to a FrontEnd."
        cause = f"{name} is a list of lists of unlike lengths"
        raise UsageError(cause, hint if name == "samples" else "") from None


def as_batch(samples: ArrayOrTensor, lengths: Any) -> ArrayOrTensor:
    """Return the samples as (clips, samples). Without `lengths` they must be one clip."""
    shape = tuple(samples.shape)
    if not shape:
        type_name = type(samples.item()).__name__
        raise UsageError(
            f"samples must be an array, a tensor or a list of numbers, not {type_name}"
        )
    if lengths is None:
        if len(shape) != 1 and not (len(shape) == 2 and 1 in shape):
            raise UsageError(
                f"samples must be one channel, but their shape is {shape}",
                "Choose a channel, such as samples[:, 0]. For a batch, give its lengths.",
            )
        return samples.reshape(1, -1)
    if len(shape) != 2 or not shape[0] or _shape_of_lengths(lengths) != shape[:1]:
        raise not_a_batch_error(shape, lengths)
    return samples


def _shape_of_lengths(lengths: Any) -> tuple[int, ...]:
    return tuple((lengths if hasattr(lengths, "shape") else as_array(lengths, "lengths")).shape)


def keys_for_clips(key: str | Sequence[str], clips: int, *, numbered: bool) -> Sequence[str]:
    """One key for each clip. A single key is `numbered`, so that each clip gets its own dither."""
    if isinstance(key, str):
        return [f"{key} {clip}" for clip in range(clips)] if numbered else [key]
    if len(key) != clips:
        raise UsageError(f"there are {len(key)} keys for {clips} clips")
    return key


def checked_samples(samples: Array, peak_limit: float) -> Samples:
    """Return one clip as contiguous int16 or float32, which is what the engines take."""
    if samples.dtype.kind == "i" and samples.itemsize == 2:
        return np.ascontiguousarray(samples, np.int16)
    if samples.dtype.kind != "f":
        raise unknown_scale_error(samples.dtype)
    if samples.dtype != _FLOAT32 or not samples.flags.c_contiguous:
        with np.errstate(over="ignore"):  # What overflows is infinite, and is refused below.
            samples = np.ascontiguousarray(samples, np.float32)
    peak = extremes.peak(samples) if samples.size else 0
    if not peak <= limits.SAMPLE_PEAK:  # NaN fails this comparison too.
        raise DataError("the samples include NaN, infinity or numbers far too large for audio")
    if peak > peak_limit:
        raise UsageError(
            f"float samples must be within ±1, but these reach {peak:g}",
            "If they are on the int16 scale, divide them by 32768, or for Kaldi's features "
            "pass sample_scale=1.",
        )
    return samples


def check_fits_window(samples: int, pipeline: Pipeline) -> None:
    if reason := pipeline.why_too_long(samples):
        hint = "Cut it into pieces, as the command's --chunk does, or pass pad_to=0."
        raise DataError(f"the audio {reason}", hint)


def _checked_frame_count(samples: int, pipeline: Pipeline) -> int:
    frames = pipeline.frame_count(samples)
    if not frames:
        raise DataError(f"{samples} samples at {pipeline.input_rate} Hz are too few for one frame")
    check_fits_window(samples, pipeline)
    return frames


def _trimmed_to_window(
    batch: ArrayOrTensor, lengths: Array | None, pipeline: Pipeline
) -> ArrayOrTensor:
    """Check a batch's width and any `lengths`, and cut off padding that passes the window.

    With --pad-to every clip must fit the window, but the batch's own padding need not.
    """
    if lengths is not None:
        if lengths.dtype.kind not in "iu":
            raise _fractional_lengths_error()
        shortest, longest, width = int(lengths.min()), int(lengths.max()), batch.shape[1]
        if shortest < 0 or longest > width:
            raise UsageError(f"lengths must be 0 to {width}, not {shortest} to {longest}")
        check_fits_window(longest, pipeline)
        batch = batch[:, : pipeline.max_samples]
    _checked_frame_count(batch.shape[1], pipeline)
    return batch


def not_a_batch_error(shape: tuple[int, ...], lengths: Any) -> UsageError:
    return UsageError(
        "a batch is (clips, samples) with one length for each clip, "
        f"not {shape} with lengths {_shape_of_lengths(lengths)}"
    )


def unknown_scale_error(dtype: object) -> UsageError:
    return UsageError(
        f"samples must be int16 or float, not {dtype}, whose scale is not known",
        "Divide them by their full scale, to get floats within ±1.",
    )


def _fractional_lengths_error() -> UsageError:
    return UsageError("lengths must be whole numbers of samples", "Multiply relative ones out.")
