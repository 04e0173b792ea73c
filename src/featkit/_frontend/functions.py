"""`featkit.fbank` and `featkit.mfcc`: features of samples that are already in memory."""

import functools
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from featkit._engines.under_torch import hidden_from_torch_compile, is_tensor, is_traced
from featkit._errors import UsageError, flags_as_keywords
from featkit._frontend import arrays
from featkit._frontend.kinds import FeatureOptions
from featkit._frontend.pipeline import Pipeline, make_pipeline
from featkit._frontend.plan import FeatureMatrix
from featkit._frontend.presets import MODEL_PRESETS, feature_options

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_SAMPLE_RATE = 16000


class _Request(NamedTuple):
    pipeline: Pipeline
    keys: Sequence[str]
    plausible_peak: float
    backend: str


@overload
def fbank(
    samples: "Tensor", sample_rate: int | None = ..., *, lengths: None = ..., **options: Any
) -> "Tensor": ...
@overload
def fbank(
    samples: "Tensor", sample_rate: int | None = ..., *, lengths: ArrayLike, **options: Any
) -> "tuple[Tensor, Tensor]": ...
@overload
def fbank(
    samples: ArrayLike, sample_rate: int | None = ..., *, lengths: None = ..., **options: Any
) -> FeatureMatrix: ...
@overload
def fbank(
    samples: ArrayLike, sample_rate: int | None = ..., *, lengths: ArrayLike, **options: Any
) -> tuple[FeatureMatrix, NDArray[np.int64]]: ...
@hidden_from_torch_compile
def fbank(
    samples: Any,
    sample_rate: int | None = None,
    *,
    lengths: Any = None,
    preset: str = "featkit",
    key: str | Sequence[str] = "",
    backend: str = "auto",
    **options: Any,
) -> Any:
    """Log-mel filterbank features of one channel, as float32 (frames, columns).

    `samples` are int16, or floats within ±1: an array, or a torch tensor, whose features stay on
    its device. With `lengths` they are a padded batch (clips, samples), and the result is a pair:
    features (clips, frames, columns), padded with zeros, and the frames of each clip. `sample_rate`
    is theirs: by default 16000, or with a model's preset that model's.

    `options` are those of `featkit fbank`, with underscores, and they beat the `preset`. `key`,
    one for each clip, joins `seed` in seeding the dither.

    >>> import numpy as np, featkit
    >>> featkit.fbank(np.zeros(16000, np.int16), sample_rate=16000, num_mel_bins=40).shape
    (98, 40)
    >>> featkit.fbank(np.zeros((2, 16000)), lengths=[16000, 8000])[1].tolist()
    [98, 48]
    """
    pipeline, peak = _resolved("fbank", sample_rate, preset, options)
    return features_of(samples, lengths, pipeline, key, peak, backend)


@overload
def mfcc(
    samples: "Tensor", sample_rate: int | None = ..., *, lengths: None = ..., **options: Any
) -> "Tensor": ...
@overload
def mfcc(
    samples: "Tensor", sample_rate: int | None = ..., *, lengths: ArrayLike, **options: Any
) -> "tuple[Tensor, Tensor]": ...
@overload
def mfcc(
    samples: ArrayLike, sample_rate: int | None = ..., *, lengths: None = ..., **options: Any
) -> FeatureMatrix: ...
@overload
def mfcc(
    samples: ArrayLike, sample_rate: int | None = ..., *, lengths: ArrayLike, **options: Any
) -> tuple[FeatureMatrix, NDArray[np.int64]]: ...
@hidden_from_torch_compile
def mfcc(
    samples: Any,
    sample_rate: int | None = None,
    *,
    lengths: Any = None,
    preset: str = "featkit",
    key: str | Sequence[str] = "",
    backend: str = "auto",
    **options: Any,
) -> Any:
    """Kaldi's mel-frequency cepstra. The arguments and the result are as for `fbank`.

    `options` are those of `featkit mfcc`, with underscores.

    >>> import numpy as np, featkit
    >>> featkit.mfcc(np.zeros(16000, np.int16), sample_rate=16000).shape
    (98, 13)
    """
    pipeline, peak = _resolved("mfcc", sample_rate, preset, options)
    return features_of(samples, lengths, pipeline, key, peak, backend)


def features_of(
    samples: Any,
    lengths: Any,
    pipeline: Pipeline,
    key: str | Sequence[str],
    peak: float,
    backend: str = "auto",
) -> Any:
    on_torch = type(samples) is not np.ndarray and is_tensor(samples)
    if not on_torch and backend not in ("auto", "cpu"):
        raise UsageError(f"an array takes the backend auto or cpu, not '{backend}'")
    batch = arrays.as_batch(samples if on_torch else arrays.as_array(samples), lengths)
    keys = arrays.clip_keys(key, len(batch), numbered=lengths is not None)
    if lengths is None and not on_torch:  # The commonest call, without a batch's bookkeeping.
        count = arrays.checked_frames(batch.shape[1], pipeline)
        rows = np.empty((count, pipeline.columns), np.float32)
        filled = pipeline.on_cpu(keys[0], arrays.checked_samples(batch[0], peak), rows)
        return rows if filled == count else rows[:filled]
    compute = _of_tensor if on_torch else _of_array
    features, frames = compute(batch, lengths, _Request(pipeline, keys, peak, backend))
    if lengths is None:
        return features[0] if pipeline.is_counted else features[0, : frames[0]]
    return features, frames


def _resolved(
    kind: str, rate: float | None, preset: str, given: dict[str, Any]
) -> tuple[Pipeline, float]:
    for name in ("value_shift", "value_scale"):
        if name in given and isinstance(given[name], list | np.ndarray):
            given[name] = tuple(arrays.as_array(given[name], name).ravel().tolist())
    if isinstance(given.get("then"), list):
        given["then"] = tuple(given["then"])
    try:
        return _remembered(kind, rate and float(rate), preset, **given)
    except TypeError:  # A value that cannot be hashed is wrong, and this names it.
        return _remembered.__wrapped__(kind, rate and float(rate), preset, **given)


@functools.lru_cache(maxsize=256)
def _remembered(
    kind: str, rate: float | None, preset: str, **given: object
) -> tuple[Pipeline, float]:
    options = feature_options(kind, preset, given)
    usual = options.sample_frequency if preset in MODEL_PRESETS else None
    pipeline = pipeline_for(options, (usual or DEFAULT_SAMPLE_RATE) if rate is None else rate)
    return pipeline, arrays.plausible_peak(options, "sample_scale" in given)


def pipeline_for(options: FeatureOptions, sample_rate: float) -> Pipeline:
    if not float(sample_rate).is_integer():
        raise UsageError(f"sample_rate must be a whole number of Hz, not {sample_rate!r}")
    pipeline = make_pipeline(options, int(sample_rate))
    if warning := pipeline.warning():
        warnings.warn(flags_as_keywords(warning), stacklevel=7)
    return pipeline


def _fitted(batch: Any, lengths: NDArray[Any] | None, pipeline: Pipeline) -> Any:
    """Checks the lengths, if they are known here. A batch's own padding may pass the window."""
    if lengths is not None:
        arrays.check_window(max(arrays.checked_lengths(lengths, batch.shape[1])), pipeline)
        batch = batch[:, : pipeline.longest]
    arrays.checked_frames(batch.shape[1], pipeline)
    return batch


def _of_array(
    batch: NDArray[Any], lengths: Any, request: _Request
) -> tuple[FeatureMatrix, NDArray[np.int64]]:
    pipeline, keys, peak, _ = request
    counts = np.asarray([batch.shape[1]] if lengths is None else lengths)
    clips, width = _fitted(batch, counts, pipeline).shape
    frames = [pipeline.frame_count(count) for count in counts.tolist()]
    features = np.empty((clips, pipeline.frame_count(width), pipeline.columns), np.float32)
    for row, count in enumerate(frames):
        samples = arrays.checked_samples(batch[row, : counts[row]], peak)
        if count:
            count = frames[row] = pipeline.on_cpu(keys[row], samples, features[row, :count])
        features[row, count:] = 0
    return features, np.array(frames, np.int64)


def _of_tensor(batch: "Tensor", lengths: Any, request: _Request) -> "tuple[Tensor, Tensor]":
    import torch

    pipeline, keys, peak, backend = request
    # make_fx can record torch's own operations, for one shape. The others promise more than that.
    is_graph = torch.jit.is_tracing() or torch.compiler.is_compiling()  # type: ignore[attr-defined, no-untyped-call]
    if is_traced() and (is_graph or backend != "torch"):
        raise UsageError(
            "this call cannot be traced or exported: its result would become a constant",
            "Put featkit.FrontEnd(...).module() in the model.",
        )
    on_cpu, learning = batch.is_cpu, batch.requires_grad and torch.is_grad_enabled()
    allowed = ["auto", "torch"]
    if not learning:
        allowed += ["triton", "cpu"] if on_cpu else ["triton"]
    if backend not in allowed:
        raise UsageError(f"this tensor takes the backend {' or '.join(allowed)}, not '{backend}'")
    if batch.dtype != torch.int16 and not batch.is_floating_point():
        raise arrays.unknown_scale(batch.dtype)
    if lengths is not None:
        lengths = lengths if torch.is_tensor(lengths) else torch.tensor(lengths, device="cpu")
        if lengths.is_floating_point():
            raise arrays.not_counts()
    known = lengths.numpy() if lengths is not None and lengths.is_cpu else None
    batch = _fitted(batch, known, pipeline)
    if on_cpu:
        array = (batch.float() if batch.is_floating_point() else batch).detach().numpy()
        counts = None if lengths is None else lengths.cpu().numpy()
        if backend in ("auto", "cpu") and not learning:
            features, frames = _of_array(array, counts, request)
            return torch.from_numpy(features), torch.from_numpy(frames)
        for row, samples in enumerate(array):
            arrays.checked_samples(samples if counts is None else samples[: counts[row]], peak)

    from featkit._frontend.tensors import padded_features

    return padded_features(batch, lengths, keys, pipeline, "torch" if learning else backend)
