"""`featkit.fbank` and `featkit.mfcc`: features of samples that are already in memory."""

import functools
import sys
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from featkit._errors import UsageError
from featkit._features import arguments
from featkit._features.batches import compute_into
from featkit._features.cpu.backend import fill
from featkit._features.options import ON_THE_CPU, feature_options
from featkit._features.plan import Clip, Matrix, Plan, make_plan

if TYPE_CHECKING:
    from torch import Tensor


class _Request(NamedTuple):
    plan: Plan
    keys: Sequence[str]
    plausible_peak: float
    backend: str


@overload
def fbank(
    samples: "Tensor", sample_rate: int = ..., *, lengths: None = ..., **options: Any
) -> "Tensor": ...
@overload
def fbank(
    samples: "Tensor", sample_rate: int = ..., *, lengths: ArrayLike, **options: Any
) -> "tuple[Tensor, Tensor]": ...
@overload
def fbank(
    samples: ArrayLike, sample_rate: int = ..., *, lengths: None = ..., **options: Any
) -> Matrix: ...
@overload
def fbank(
    samples: ArrayLike, sample_rate: int = ..., *, lengths: ArrayLike, **options: Any
) -> tuple[Matrix, NDArray[np.int64]]: ...
def fbank(
    samples: Any,
    sample_rate: int = 16000,
    *,
    lengths: Any = None,
    preset: str = "featkit",
    key: str | Sequence[str] = "",
    backend: str = "auto",
    **options: Any,
) -> Any:
    """Kaldi's log-mel filterbank features of one channel, as float32 (frames, columns).

    `samples` are int16, or floats within ±1: an array, or a torch tensor, whose features stay on
    its device. With `lengths` they are a padded batch (clips, samples), and the result is a pair:
    features (clips, frames, columns), padded with zeros, and the frames of each clip.

    `options` are those of `featkit fbank`, with underscores, and they beat the `preset`. `key`,
    one for each clip, joins `seed` in seeding the dither.

    >>> import numpy as np, featkit
    >>> featkit.fbank(np.zeros(16000, np.int16), sample_rate=16000, num_mel_bins=40).shape
    (98, 40)
    >>> featkit.fbank(np.zeros((2, 16000)), lengths=[16000, 8000])[1].tolist()
    [98, 48]
    """
    plan = _plan("fbank", float(sample_rate), preset, **options)
    return _features(samples, lengths, plan, key, backend, "sample_scale" in options)


@overload
def mfcc(
    samples: "Tensor", sample_rate: int = ..., *, lengths: None = ..., **options: Any
) -> "Tensor": ...
@overload
def mfcc(
    samples: "Tensor", sample_rate: int = ..., *, lengths: ArrayLike, **options: Any
) -> "tuple[Tensor, Tensor]": ...
@overload
def mfcc(
    samples: ArrayLike, sample_rate: int = ..., *, lengths: None = ..., **options: Any
) -> Matrix: ...
@overload
def mfcc(
    samples: ArrayLike, sample_rate: int = ..., *, lengths: ArrayLike, **options: Any
) -> tuple[Matrix, NDArray[np.int64]]: ...
def mfcc(
    samples: Any,
    sample_rate: int = 16000,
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
    plan = _plan("mfcc", float(sample_rate), preset, **options)
    return _features(samples, lengths, plan, key, backend, "sample_scale" in options)


def _features(
    samples: Any, lengths: Any, plan: Plan, key: str | Sequence[str], backend: str, scaled: bool
) -> Any:
    is_tensor = (torch := sys.modules.get("torch")) and isinstance(samples, torch.Tensor)
    if not is_tensor and backend not in ("auto", *ON_THE_CPU):
        raise UsageError(f"an array takes the backend auto or cpu, not '{backend}'")
    peak = arguments.plausible_peak(plan, scaled)
    batch = arguments.as_batch(samples if is_tensor else np.asarray(samples), lengths, plan)
    keys = arguments.clip_keys(key, len(batch), numbered=lengths is not None)
    if lengths is None and not is_tensor:  # The commonest call, without a batch's bookkeeping.
        clip = arguments.checked_samples(batch[0], peak)
        rows = np.empty((plan.frame_count(len(clip)), plan.columns), np.float32)
        compute_into([Clip(keys[0], clip, plan, len(rows))], rows, fill)
        return rows
    request = _Request(plan, keys, peak, backend)
    features, frames = (_of_tensor if is_tensor else _of_array)(batch, lengths, request)
    return features[0] if lengths is None else (features, frames)


@functools.lru_cache(maxsize=256)
def _plan(kind: str, sample_rate: float, preset: str, **options: object) -> Plan:
    if not sample_rate.is_integer():
        raise UsageError(f"sample_rate must be a whole number of Hz, not {sample_rate!r}")
    plan = make_plan(feature_options(kind, preset, options), int(sample_rate))
    if warning := plan.warning():
        warnings.warn(warning, stacklevel=3)
    return plan


def _of_array(
    batch: NDArray[Any], lengths: Any, request: _Request
) -> tuple[Matrix, NDArray[np.int64]]:
    (plan, keys, peak, _), (clips, width) = request, batch.shape
    counts = [width] if lengths is None else arguments.checked_lengths(np.asarray(lengths), width)
    frames = [plan.frame_count(count) for count in counts]
    features = np.empty((clips, plan.frame_count(width), plan.columns), np.float32)
    for row, count in enumerate(frames):
        samples = arguments.checked_samples(batch[row, : counts[row]], peak)
        if count:
            compute_into([Clip(keys[row], samples, plan, count)], features[row, :count], fill)
        if lengths is not None:
            features[row, count:] = 0
    return features, np.array(frames, np.int64)


def _of_tensor(batch: "Tensor", lengths: Any, request: _Request) -> "tuple[Tensor, Tensor]":
    import torch

    plan, keys, peak, backend = request
    on_cpu, learning = batch.is_cpu, batch.requires_grad and torch.is_grad_enabled()
    allowed = ["auto", "torch"]
    if not learning:
        allowed += ["triton", "cpu"] if on_cpu else ["triton"]
    if ("cpu" if backend in ON_THE_CPU else backend) not in allowed:
        raise UsageError(f"this tensor takes the backend {' or '.join(allowed)}, not '{backend}'")
    if batch.dtype != torch.int16 and not batch.is_floating_point():
        raise arguments.unknown_scale(batch.dtype)
    if lengths is not None:
        lengths = lengths if torch.is_tensor(lengths) else torch.tensor(lengths, device="cpu")
        if lengths.is_floating_point():
            raise arguments.not_counts()
        if lengths.is_cpu:
            arguments.checked_lengths(lengths.numpy(), batch.shape[1])
    if on_cpu:
        array = (batch.float() if batch.is_floating_point() else batch).detach().numpy()
        counts = None if lengths is None else lengths.cpu().numpy()
        if backend in ("auto", *ON_THE_CPU) and not learning:
            features, frames = _of_array(array, counts, request)
            return torch.from_numpy(features), torch.from_numpy(frames)
        for row, samples in enumerate(array):
            arguments.checked_samples(samples if counts is None else samples[: counts[row]], peak)

    from featkit._features.gpu.tensors import padded_features

    return padded_features(batch, lengths, keys, plan, "torch" if learning else backend)
