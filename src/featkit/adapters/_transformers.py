"""The adapter for the feature extractors of transformers.

Each class of extractor has one private method that turns samples into log-mel frames. The adapter
makes a subclass in which a mixin replaces only that method. Padding, masks, normalisation and
saving stay with the class itself.

Users' pickles name this module and `_blank`, so neither can be renamed without an entry in
`_former`.
"""

import contextlib
import copy
import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from featkit._engines.under_torch import is_tensor
from featkit._errors import UsageError
from featkit._frontend.arrays import features_of_samples
from featkit._frontend.kinds import FbankOptions
from featkit._frontend.models.hugging_face import EXTRACTOR_READERS
from featkit._frontend.models.reader import read_extractor
from featkit._frontend.options import UtteranceStepOptions
from featkit._frontend.pipeline import Pipeline
from featkit._frontend.settings import make_pipeline
from featkit._rows import Array
from featkit.adapters._probe import features_agree, mismatch_error, probe_signal, with_adapter_hint

_NO_UTTERANCE_STEPS: dict[str, Any] = {
    name: field.default for name, field in UtteranceStepOptions.fields().items()
}


def adapt(extractor: Any) -> Any:
    if inner := getattr(extractor, "feature_extractor", None):  # It is a processor.
        processor = copy.copy(extractor)
        processor.feature_extractor = adapt(inner)
        return processor
    if isinstance(extractor, _ExtractorMixin):
        return extractor
    if not hasattr(extractor, "to_dict"):
        raise UsageError(f"a {type(extractor).__name__} is no feature extractor of transformers")
    adapted = _blank(type(extractor))
    vars(adapted).update(copy.deepcopy(vars(extractor)))
    is_known_class = type(extractor).__name__ in EXTRACTOR_READERS
    if is_known_class and not hasattr(extractor, adapted.replaced_method):
        raise mismatch_error(extractor)
    with with_adapter_hint():
        adapted._probed = _Probed(_snapshot(adapted), adapted._make_and_probe_pipelines())
    return adapted


def _blank(original_class: type) -> Any:
    """An adapted extractor with no attributes yet."""
    return object.__new__(_adapted_class(original_class))


@functools.cache
def _adapted_class(original_class: type) -> type:
    """The subclass has the original's name, because a saved config records that name."""
    name = original_class.__name__
    mixin = _MIXINS.get(name, _KaldiFbankMixin)
    return type(name, (mixin, original_class), {"__slots__": ("_probed",)})


class _Probed(NamedTuple):
    """The pipelines that stand in for an extractor's code, while its attributes stay the same."""

    attributes: dict[str, object]
    pipelines: list[Pipeline]  # If there are none, the class's own code runs.


class _ExtractorMixin:
    """What the mixins for all classes share.

    The class's own code still runs with dither, on another device, for a clip shorter than an FFT,
    and if the attributes have been changed to something that featkit does not reproduce.
    """

    __slots__ = ()
    replaced_method: ClassVar[str]
    _probed: _Probed  # It is in a slot, because the class saves all of `vars(self)` as its config.

    def _options_of_method(self, options: FbankOptions) -> list[FbankOptions]:
        """From the options of the whole extractor, those of each pipeline that the method needs."""
        return [replace(options, subtract_mean=False, **_NO_UTTERANCE_STEPS)]

    def _agrees_with_original(self, pipeline: Pipeline, signal: Array) -> bool:
        """Whether the first pipeline gives what the class's own method does."""
        raise NotImplementedError

    def _make_and_probe_pipelines(self) -> list[Pipeline]:
        options = FbankOptions.from_matching(read_extractor(self).values)
        rate = options.sample_frequency
        assert rate  # Every model states its own.
        pipelines = [make_pipeline(each, rate) for each in self._options_of_method(options)]
        if options.dither:
            return []
        if not self._agrees_with_original(pipelines[0], probe_signal(rate)):
            raise mismatch_error(self)
        return pipelines

    def _pipelines_for(self, samples: int, device: object = "cpu") -> list[Pipeline]:
        """The pipelines for clips of so many samples, or none if the class's code has to run."""
        attributes = _snapshot(self)
        probed = getattr(self, "_probed", None)  # A pickle does not hold it.
        if not probed or probed.attributes != attributes:
            probed = _Probed(attributes, [])
            # Whatever is wrong with the new values, the class's own code will show or accept it.
            with contextlib.suppress(Exception):
                probed = _Probed(attributes, self._make_and_probe_pipelines())
            self._probed = probed  # type: ignore[misc]
        if not probed.pipelines or str(device) != "cpu":
            return []
        return probed.pipelines if samples >= probed.pipelines[0].plan.fft_length else []

    def __reduce__(self) -> tuple[Any, ...]:
        _, original_class = type(self).__bases__
        return _blank, (original_class,), vars(self)


class _WhisperMixin(_ExtractorMixin):
    """Whisper's method gets a padded batch, and also limits and scales the values."""

    __slots__ = ()
    replaced_method = "_np_extract_fbank_features"

    def _options_of_method(self, options: FbankOptions) -> list[FbankOptions]:
        return [replace(options, pad_to=0), options]

    def _agrees_with_original(self, pipeline: Pipeline, signal: Array) -> bool:
        from transformers.utils.import_utils import is_torch_available

        name = "_torch_extract_fbank_features" if is_torch_available() else self.replaced_method
        theirs = getattr(super(), name)(signal[None], "cpu")
        return features_agree(_features(signal, pipeline).T, theirs[0])

    def _np_extract_fbank_features(self, waveform_batch: Array, device: str = "cpu") -> Array:
        return self._extract(waveform_batch, device, super()._np_extract_fbank_features)  # type: ignore[misc]

    def _torch_extract_fbank_features(self, waveform: Array, device: str = "cpu") -> Array:
        return self._extract(waveform, device, super()._torch_extract_fbank_features)  # type: ignore[misc]

    def _extract(self, batch: Array, device: str, original: Callable[[Array, str], Array]) -> Array:
        """From (clips, samples) to (clips, columns, frames)."""
        pipelines = self._pipelines_for(batch.shape[1], device) if batch.ndim == 2 else []
        if not pipelines:
            return original(batch, device)
        unpadded, padded = pipelines
        clips, width = batch.shape
        shape = clips, unpadded.plan.columns, unpadded.plan.frame_count(width)
        result = np.empty(shape, np.float32)
        for samples, target in zip(batch, result, strict=True):
            if width == padded.max_samples:  # When featkit pads, the silence needs no FFT.
                target[:] = _features(_without_trailing_zeros(samples), padded).T
            else:
                target[:] = _features(samples, unpadded).T
        return result


class _ParakeetMixin(_ExtractorMixin):
    """Parakeet's method gets pre-emphasised tensors, and its caller masks the last frame."""

    __slots__ = ()
    replaced_method = "_torch_extract_fbank_features"

    def _options_of_method(self, options: FbankOptions) -> list[FbankOptions]:
        options = replace(options, preemphasis_coefficient=0, drop_last_frame=False)
        return super()._options_of_method(options)

    def _agrees_with_original(self, pipeline: Pipeline, signal: Array) -> bool:
        import torch

        theirs = super()._torch_extract_fbank_features(torch.from_numpy(signal)[None], "cpu")  # type: ignore[misc]
        return features_agree(_features(signal, pipeline), theirs[0])

    def _torch_extract_fbank_features(self, waveform: Any, device: str = "cpu") -> Any:
        import torch

        pipelines = self._pipelines_for(waveform.shape[1], device)
        if waveform.requires_grad or not pipelines:
            return super()._torch_extract_fbank_features(waveform, device)  # type: ignore[misc]
        return torch.from_numpy(np.stack([_features(clip, pipelines[0]) for clip in waveform]))


class _KaldiFbankMixin(_ExtractorMixin):
    """AST, SeamlessM4T and Speech2Text compute Kaldi's fbank for one clip at a time.

    Only AST's method takes a `max_length`, to which it pads or cuts the frames.
    """

    __slots__ = ()
    replaced_method = "_extract_fbank_features"

    def _agrees_with_original(self, pipeline: Pipeline, signal: Array) -> bool:
        original = super()._extract_fbank_features  # type: ignore[misc]
        ours = _features(signal, pipeline)
        takes_length = "max_length" in inspect.signature(original).parameters
        theirs = original(signal, len(ours)) if takes_length else original(signal)
        return features_agree(ours, theirs)

    def _extract_fbank_features(self, waveform: Array, **keywords: int) -> Any:
        pipelines = self._pipelines_for(len(waveform)) if waveform.ndim == 1 else []
        if not pipelines:
            return super()._extract_fbank_features(waveform, **keywords)  # type: ignore[misc]
        rows = _features(waveform, pipelines[0])
        if "max_length" not in keywords:
            return rows
        missing = max(0, keywords["max_length"] - len(rows))
        return np.pad(rows[: keywords["max_length"]], ((0, missing), (0, 0)))


_MIXINS = {"WhisperFeatureExtractor": _WhisperMixin, "ParakeetFeatureExtractor": _ParakeetMixin}


def _snapshot(extractor: object) -> dict[str, object]:
    """An extractor's attributes, in a form that shows any later change.

    Arrays are copied as bytes, since filters and windows can be changed in place.
    """

    def frozen(value: Any) -> object:
        if is_tensor(value):
            return value.requires_grad, frozen(value.numpy(force=True))
        return (value.shape, value.tobytes("A")) if isinstance(value, np.ndarray) else value

    return {name: frozen(value) for name, value in vars(extractor).items()}


def _features(samples: ArrayLike, pipeline: Pipeline) -> Array:
    """Like transformers, this takes floats of any size."""
    rows: Array = features_of_samples(np.asarray(samples, np.float32), None, pipeline, "", math.inf)
    return rows


def _without_trailing_zeros(samples: Array) -> Array:
    """At least one sample is kept."""
    last_nonzero = (samples != 0).tobytes().rfind(1)  # -1 if there is none
    return samples[: max(1, last_nonzero + 1)]
