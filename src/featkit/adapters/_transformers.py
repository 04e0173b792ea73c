"""Each class has one method that turns samples into log-mel frames. Only that is replaced."""

import contextlib
import copy
import functools
import inspect
import math
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from featkit._engines.under_torch import is_tensor
from featkit._errors import UsageError
from featkit._frontend.arrays import features_of_samples
from featkit._frontend.kinds import FbankOptions
from featkit._frontend.models.hugging_face import EXTRACTOR_READERS, from_transformers
from featkit._frontend.models.section import ConfigSection
from featkit._frontend.options import UtteranceStepOptions
from featkit._frontend.pipeline import Pipeline, make_pipeline
from featkit._rows import Array
from featkit.adapters import _probe

_NO_STEPS: dict[str, Any] = {
    name: field.default for name, field in UtteranceStepOptions.fields().items()
}


class _Kernels(NamedTuple):
    """What featkit has made of an extractor, for as long as its attributes stay as they were."""

    attributes: dict[str, Any]
    pipelines: list[Pipeline]  # If there are none, the class's own code runs.


class _Adapted:
    """What has dither, no frame or another device is left to the class itself. So is an extractor
    whose attributes have been changed to something that featkit does not reproduce."""

    __slots__ = ()
    hook: ClassVar[str]  # the method that is replaced
    _kernels: _Kernels  # in a slot, which no config saves

    def _options(self, options: FbankOptions) -> list[FbankOptions]:
        return [replace(options, subtract_mean=False, **_NO_STEPS)]

    def _is_same(self, pipelines: list[Pipeline], noise: Array) -> bool:
        """Whether the pipelines give what the class's own method does."""
        raise NotImplementedError

    def _probed_pipelines(self) -> list[Pipeline]:
        config = ConfigSection(type(self).__name__, self.to_dict())  # type: ignore[attr-defined]
        options = FbankOptions.picked(from_transformers(config).values)
        rate = options.sample_frequency
        assert rate  # Every model states its own.
        pipelines = [make_pipeline(own, rate) for own in self._options(options)]
        if options.dither:
            return []
        if not self._is_same(pipelines, _probe.signal(rate)):
            raise _probe.unknown(self)
        return pipelines

    def _pipelines_for(self, samples: int, device: Any = "cpu") -> list[Pipeline]:
        """An empty list means that the class's own code has to run."""
        attributes, kernels = _attributes_of(self), getattr(self, "_kernels", None)
        if not kernels or kernels.attributes != attributes:
            kernels = _Kernels(attributes, [])
            # Whatever is wrong with the new values, the class's own code will show or accept it.
            with contextlib.suppress(Exception):
                kernels = _Kernels(attributes, self._probed_pipelines())
            self._kernels = kernels  # type: ignore[misc]
        fits = kernels.pipelines and samples >= kernels.pipelines[0].plan.fft_length
        return kernels.pipelines if fits and str(device) == "cpu" else []

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), vars(self)


def _attributes_of(extractor: object) -> dict[str, Any]:
    """With a copy of each array's bytes, since filters and windows can be changed in place."""

    def frozen(value: Any) -> Any:
        if is_tensor(value):
            return value.requires_grad, frozen(value.numpy(force=True))
        return (value.shape, value.tobytes("A")) if isinstance(value, np.ndarray) else value

    return {name: frozen(value) for name, value in vars(extractor).items()}


def _features(samples: Any, pipeline: Pipeline) -> Array:
    floats = np.asarray(samples, np.float32)
    return features_of_samples(floats, None, pipeline, "", math.inf)  # type: ignore[no-any-return]


class _Whisper(_Adapted):
    __slots__ = ()
    hook = "_np_extract_fbank_features"

    def _options(self, options: FbankOptions) -> list[FbankOptions]:
        return [replace(options, pad_to=0), options]

    def _is_same(self, pipelines: list[Pipeline], noise: Array) -> bool:
        from transformers.utils.import_utils import is_torch_available

        name = "_torch_extract_fbank_features" if is_torch_available() else self.hook
        theirs = getattr(super(), name)(noise[None], "cpu")
        return _probe.agree(_features(noise, pipelines[0]).T, theirs[0])

    def _of_batch(self, batch: Array, device: str, original: Any) -> Any:
        if batch.ndim != 2 or not (pipelines := self._pipelines_for(batch.shape[1], device)):
            return original(batch, device)
        plain, padding = pipelines
        shape = len(batch), plain.plan.columns, plain.plan.frame_count(batch.shape[1])
        result, is_window = np.empty(shape, np.float32), batch.shape[1] == padding.longest
        for samples, target in zip(batch, result, strict=True):
            if is_window:  # Padded again by featkit, its silence needs no FFT.
                samples = samples[: (samples != 0).tobytes().rfind(1) + 1 or 1]
            target[:] = _features(samples, padding if is_window else plain).T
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

    def _is_same(self, pipelines: list[Pipeline], noise: Array) -> bool:
        import torch

        theirs = super()._torch_extract_fbank_features(torch.from_numpy(noise)[None], "cpu")  # type: ignore[misc]
        return _probe.agree(_features(noise, pipelines[0]), theirs[0])

    def _torch_extract_fbank_features(self, waveform: Any, device: str = "cpu") -> Any:
        import torch

        pipelines = self._pipelines_for(waveform.shape[1], device)
        if waveform.requires_grad or not pipelines:
            return super()._torch_extract_fbank_features(waveform, device)  # type: ignore[misc]
        return torch.from_numpy(np.stack([_features(x, pipelines[0]) for x in waveform]))


class _Kaldi(_Adapted):
    __slots__ = ()
    hook = "_extract_fbank_features"

    def _is_same(self, pipelines: list[Pipeline], noise: Array) -> bool:
        original, ours = super()._extract_fbank_features, _features(noise, pipelines[0])  # type: ignore[misc]
        pads = "max_length" in inspect.signature(original).parameters  # AST's does.
        return _probe.agree(ours, original(noise, len(ours)) if pads else original(noise))

    def _extract_fbank_features(self, waveform: Array, **length: int) -> Any:
        if waveform.ndim != 1 or not (pipelines := self._pipelines_for(len(waveform))):
            return super()._extract_fbank_features(waveform, **length)  # type: ignore[misc]
        rows = _features(waveform, pipelines[0])
        total = length.get("max_length", len(rows))  # AST's
        return np.pad(rows[:total], ((0, max(0, total - len(rows))), (0, 0))) if length else rows


_MIXINS = {"WhisperFeatureExtractor": _Whisper, "ParakeetFeatureExtractor": _Parakeet}


@functools.cache
def _subclass(original: type) -> type:
    """Under the same name, which is what a saved config records."""
    mixin = _MIXINS.get(original.__name__, _Kaldi)
    return type(original.__name__, (mixin, original), {"__slots__": ("_kernels",)})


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
    if type(extractor).__name__ in EXTRACTOR_READERS and not hasattr(extractor, ours.hook):
        raise _probe.unknown(extractor)
    with _probe.adapting():
        ours._kernels = _Kernels(_attributes_of(ours), ours._probed_pipelines())
    return ours
