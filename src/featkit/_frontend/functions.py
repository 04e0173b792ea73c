"""`featkit.fbank` and `featkit.mfcc`: one call from samples in memory to features.

They take their options with every call, so the pipelines for recent options are cached. They read
no files: for configs, models and paths there is `FrontEnd`.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from featkit._engines.plan import FeatureMatrix
from featkit._engines.under_torch import hidden_from_torch_compile
from featkit._frontend.arrays import as_array, checked_pipeline, features_of_samples, peak_limit_for
from featkit._frontend.pipeline import Pipeline
from featkit._frontend.presets import MODEL_PRESETS, feature_options
from featkit._frontend.settings import DEFAULT_SAMPLE_RATE

if TYPE_CHECKING:
    from torch import Tensor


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
    pipeline, peak_limit = _pipeline_and_peak_limit("fbank", sample_rate, preset, options)
    return features_of_samples(samples, lengths, pipeline, key, peak_limit, backend)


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
    pipeline, peak_limit = _pipeline_and_peak_limit("mfcc", sample_rate, preset, options)
    return features_of_samples(samples, lengths, pipeline, key, peak_limit, backend)


def _pipeline_and_peak_limit(
    kind: str, sample_rate: float | None, preset: str, options: dict[str, Any]
) -> tuple[Pipeline, float]:
    # The options are the key of a cache, so lists and arrays have to become tuples.
    for name in ("value_shift", "value_scale"):
        if name in options and isinstance(options[name], list | np.ndarray):
            options[name] = tuple(as_array(options[name], name).ravel().tolist())
    if isinstance(options.get("then"), list):
        options["then"] = tuple(options["then"])
    sample_rate = sample_rate and float(sample_rate)  # It may be a tensor.
    try:
        return _resolve_cached(kind, sample_rate, preset, **options)
    except TypeError:  # A value that cannot be hashed is a wrong one, and the checks will name it.
        return _resolve_cached.__wrapped__(kind, sample_rate, preset, **options)


@functools.lru_cache(maxsize=256)
def _resolve_cached(
    kind: str, sample_rate: float | None, preset: str, **options: object
) -> tuple[Pipeline, float]:
    features = feature_options(kind, preset, options)
    if sample_rate is None:
        model_rate = features.sample_frequency if preset in MODEL_PRESETS else None
        sample_rate = model_rate or DEFAULT_SAMPLE_RATE
    pipeline = checked_pipeline(features, sample_rate, stacklevel=7)
    return pipeline, peak_limit_for(features, is_scale_given="sample_scale" in options)
