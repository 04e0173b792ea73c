"""Each class has one method that turns samples into log-mel frames. Only that is replaced."""

import copy
import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np

from featkit._errors import DataError, UsageError
from featkit._features import api
from featkit._features.kinds import FbankOptions
from featkit._features.options import StepOptions
from featkit._features.pipeline import Pipeline, make_pipeline
from featkit._inputs.models.hugging_face import from_transformers
from featkit._inputs.models.section import Section
from featkit._rows import Array

_NO_STEPS: dict[str, Any] = {name: field.default for name, field in StepOptions.fields().items()}
_TOLERANCE = 1e-3  # of the mean difference in the probe


class _Adapted:
    """What has dither, no frame or another device is left to the class itself."""

    __slots__ = ()
    _pipelines: list[Pipeline]

    def _options(self, options: FbankOptions) -> list[FbankOptions]:
        return [replace(options, subtract_mean=False, **_NO_STEPS)]

    def _pipeline(self, which: int = 0) -> Pipeline:
        if not hasattr(self, "_pipelines"):
            config = Section(type(self).__name__, self.to_dict())  # type: ignore[attr-defined]
            options = FbankOptions.picked(from_transformers(config).values)
            rate = options.sample_frequency
            assert rate  # Every model states its own.
            made = [make_pipeline(own, rate) for own in self._options(options)]
            self._pipelines = made  # type: ignore[misc]  # in a slot, which no config saves
        return self._pipelines[which]

    def _takes(self, samples: int, device: Any = "cpu") -> bool:
        plan = self._pipeline().plan
        return str(device) == "cpu" and not plan.options.dither and samples >= plan.fft_length

    def _features(self, samples: Any, which: int = 0) -> Array:
        floats = np.asarray(samples, np.float32)
        return api.features_of(floats, None, self._pipeline(which), "", math.inf)  # type: ignore[no-any-return]

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), vars(self)


class _Whisper(_Adapted):
    __slots__ = ()
    hook = "_np_extract_fbank_features"

    def _options(self, options: FbankOptions) -> list[FbankOptions]:
        return [replace(options, pad_to=0), options]

    def _of_batch(self, batch: Array, device: str, original: Any) -> Any:
        if batch.ndim != 2 or not self._takes(batch.shape[1], device):
            return original(batch, device)
        plan = self._pipeline().plan
        result = np.empty((len(batch), plan.columns, plan.frame_count(batch.shape[1])), np.float32)
        is_window = batch.shape[1] == self._pipeline(1).longest
        for samples, target in zip(batch, result, strict=True):
            if is_window:  # Padded again by featkit, its silence needs no FFT.
                samples = samples[: (samples != 0).tobytes().rfind(1) + 1 or 1]
            target[:] = self._features(samples, is_window).T
        return result

    def _np_extract_fbank_features(self, waveform_batch: Array, device: str = "cpu") -> Any:
        return self._of_batch(waveform_batch, device, super()._np_extract_fbank_features)  # type: ignore[misc]

    def _torch_extract_fbank_features(self, waveform: Array, device: str = "cpu") -> Any:
        return self._of_batch(waveform, device, super()._torch_extract_fbank_features)  # type: ignore[misc]


class _Parakeet(_Adapted):
    __slots__ = ()
    hook = "_torch_extract_fbank_features"

    def _options(self, options: FbankOptions) -> list[FbankOptions]:
        return super()._options(replace(options, preemphasis_coefficient=0, drop_last_frame=False))

    def _torch_extract_fbank_features(self, waveform: Any, device: str = "cpu") -> Any:
        import torch

        if waveform.requires_grad or not self._takes(waveform.shape[1], device):
            return super()._torch_extract_fbank_features(waveform, device)  # type: ignore[misc]
        return torch.from_numpy(np.stack([self._features(samples) for samples in waveform]))


class _Kaldi(_Adapted):
    __slots__ = ()
    hook = "_extract_fbank_features"

    def _extract_fbank_features(self, waveform: Array, **length: int) -> Any:
        if waveform.ndim != 1 or not self._takes(len(waveform)):
            return super()._extract_fbank_features(waveform, **length)  # type: ignore[misc]
        rows = self._features(waveform)
        total = length.get("max_length", len(rows))  # AST's
        return np.pad(rows[:total], ((0, max(0, total - len(rows))), (0, 0))) if length else rows


_MIXINS = {"WhisperFeatureExtractor": _Whisper, "ParakeetFeatureExtractor": _Parakeet}


@functools.cache
def _subclass(original: type) -> type:
    """Under the same name, which is what a saved config records."""
    mixin = _MIXINS.get(original.__name__, _Kaldi)
    return type(original.__name__, (mixin, original), {"__slots__": ("_pipelines",)})


def _blank(original: type) -> Any:
    return object.__new__(_subclass(original))


def adapted(extractor: Any) -> Any:
    if inner := getattr(extractor, "feature_extractor", None):
        (processor := copy.copy(extractor)).feature_extractor = adapted(inner)
        return processor
    if isinstance(extractor, _Adapted):
        return extractor
    if not hasattr(extractor, "to_dict"):
        raise UsageError(f"a {type(extractor).__name__} is no feature extractor of transformers")
    vars(ours := _blank(type(extractor))).update(copy.deepcopy(vars(extractor)))
    plan = ours._pipeline().plan
    # The method is private, so a later transformers may have changed what it is for.
    noise = np.random.default_rng(0).normal(0, 0.1, plan.rate).astype(np.float32)
    name = extractor.model_input_names[0]
    mine, theirs = (np.asarray(x(noise, sampling_rate=plan.rate)[name]) for x in (ours, extractor))
    agrees = mine.shape == theirs.shape and abs(mine - theirs).mean() < _TOLERANCE
    if not (hasattr(extractor, ours.hook) and (agrees or plan.options.dither)):
        cause = f"this version's {type(extractor).__name__} is not the one that featkit knows"
        raise DataError(cause, "Use it as it is.")
    return ours
