"""The steps of --then in torch, on a padded batch. No shape depends on a value."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from featkit._engines.cuda.self_check import CheckedEngines
from featkit._engines.dither import utterance_seed
from featkit._engines.torch_engine import ConstantTensors, RaggedBatch, TensorEngine
from featkit._errors import UsageError
from featkit._frontend.options import INT16_SCALE
from featkit._frontend.pipeline import Pipeline, pitch_unsupported_error
from featkit._frontend.plan import EngineInput, FeatureMatrix
from featkit._frontend.steps import rearrange, transforms
from featkit._frontend.steps.base import Step
from featkit._frontend.steps.cmvn_statistics import CmvnNormaliser
from featkit._frontend.steps.resample import KaldiResampler, SoxrResampler, resampling
from featkit._frontend.steps.transforms import FrameStacker
from featkit._rows import Array

if TYPE_CHECKING:
    from featkit._frontend.steps.parsing import ParsedStep


# Values, with the clips on the first axis and time on the second, and the length of each.
Padded = tuple[Tensor, Tensor]
Form = Callable[..., Padded]  # of a step, the features, their frames, and its tables by name
MakeTable = Callable[[Any], Array]  # from the step

_FORMS: dict[type[Step], tuple[Form, dict[str, MakeTable]]] = {}


class TensorLink:
    def __init__(self, link: "ParsedStep") -> None:
        if type(link.step) not in _FORMS:
            raise UsageError(
                f"this {link.name} depends on an utterance's key, or its frames on their values, "
                "so it does not run in a graph, or on a tensor on a GPU or with a gradient",
                "Call the front end on arrays.",
            )
        self._step, (self._form, tables) = link.step, _FORMS[type(link.step)]
        self.tables = {name: make(link.step) for name, make in tables.items()}

    def __call__(self, features: Tensor, frames: Tensor, tables: Mapping[str, Tensor]) -> Padded:
        return self._form(self._step, features, frames, **tables)


def _form_of(kind: type[Step], **tables: MakeTable) -> Callable[[Form], Form]:
    """The `tables` become buffers, which go with a model to its device."""

    def register(form: Form) -> Form:
        _FORMS[kind] = form, tables
        return form

    return register


def _rows_at(features: Tensor, places: Tensor) -> Tensor:
    return features[torch.arange(features.shape[0], device=features.device)[:, None], places]


def _taps(step: rearrange.Deltas) -> Array:
    return np.array([np.pad(own, step.reach - len(own) // 2) for own in step.filters]).T[..., None]


@_form_of(rearrange.Deltas, taps=_taps)
def _deltas(step: rearrange.Deltas, features: Tensor, frames: Tensor, taps: Tensor) -> Padded:
    features = features[..., : step.columns]
    rows, total = torch.arange(features.shape[1], device=features.device), features.new_zeros(())
    for lag, weights in enumerate(taps.unbind(), -step.reach):
        places = torch.minimum(rows + lag, frames[:, None] - 1).clamp(min=0)
        total = total + _rows_at(features, places)[:, :, None] * weights
    return total.flatten(2), frames


@_form_of(rearrange.Projection, weights=lambda step: step.matrix.T)
def _projected(_: Step, features: Tensor, frames: Tensor, weights: Tensor) -> Padded:
    """In float64, which autocast and TF32 leave alone."""
    weights, inner = weights.double(), features.shape[2]
    return (features.double() @ weights[:inner] + weights[inner:].sum(0)).float(), frames


@_form_of(rearrange.ColumnSelector, numbers=lambda step: step.numbers)
def _selected(_: Step, features: Tensor, frames: Tensor, numbers: Tensor) -> Padded:
    return features[..., numbers], frames


@_form_of(CmvnNormaliser, scale=lambda step: step.scale, offset=lambda step: step.offset)
def _normalised(_: Step, features: Tensor, frames: Tensor, scale: Tensor, offset: Tensor) -> Padded:
    return features * scale + offset, frames


@_form_of(rearrange.IdentityStep)
def _copied(_: Step, features: Tensor, frames: Tensor) -> Padded:
    return features, frames


@_form_of(rearrange.Subsampler)
def _subsampled(step: rearrange.Subsampler, features: Tensor, frames: Tensor) -> Padded:
    late = step.step - 1 - step.offset
    count = (features.shape[1] + late) // step.step * step.times
    features = features[:, step.first_needed(torch.arange(count, device=features.device))]
    return features, ((frames + late) // step.step).clamp(min=0) * step.times


@_form_of(rearrange.SlidingCmvn)
def _slid(step: rearrange.SlidingCmvn, features: Tensor, frames: Tensor) -> Padded:
    rows, values = torch.arange(features.shape[1], device=features.device), features.double()
    starts, stops = step.bounds(rows, frames[:, None])
    count = (stops - starts).clamp(min=1)[..., None]

    def mean_of(constraints: Tensor) -> Tensor:
        sums = pad(constraints.cumsum(1), (0, 0, 1, 0))
        return (_rows_at(sums, stops) - _rows_at(sums, starts)).div(count)

    centred = values - (mean := mean_of(values))
    if step.with_variances:
        variance = (mean_of(values * values) - mean * mean).clamp(min=rearrange.LEAST_VARIANCE)
        centred = (centred / variance.sqrt()).masked_fill(count == 1, 0)
    return centred.float(), frames


@_form_of(FrameStacker)
def _spliced(step: FrameStacker, features: Tensor, frames: Tensor) -> Padded:
    return stacked(step, features, frames), frames


def stacked(step: FrameStacker, features: Tensor, frames: Tensor) -> Tensor:
    device, count = features.device, frames[:, None, None]
    rows = torch.arange((features.shape[1] + step.shift - 1) // step.shift, device=device)
    wanted = rows[:, None] * step.shift + (torch.arange(step.size, device=device) - step.lead)
    clips = torch.arange(features.shape[0], device=device)[:, None, None]
    stacks = features[clips, torch.minimum(wanted, count - 1).clamp(min=0)]
    if step.fill is not None:
        stacks = stacks.masked_fill((wanted >= count)[..., None], step.fill)
    return stacks.flatten(2)


# MERGED: Features of a padded batch on its own device. Nothing here waits for the device or reads it.


def padded_features(
    samples: Tensor, lengths: Tensor | None, keys: Sequence[str], pipeline: Pipeline, backend: str
) -> Padded:
    device, options, seeds = samples.device, pipeline.plan.options, None
    if options.dither:
        on_host = torch.tensor([utterance_seed(options.seed, key) for key in keys], device="cpu")
        seeds = on_host.to(device, non_blocking=True)

    def engine(samples: Tensor, counts: Tensor, seeds: Tensor, frames: int) -> Tensor:
        run = _engines(device, backend).get(pipeline.plan, samples.dtype)
        return run(RaggedBatch.of_rows(samples, counts, seeds, frames)).view(
            len(samples), frames, -1
        )

    return _lowered(pipeline, device)(samples, lengths, seeds, engine)


@functools.cache
def _engines(device: torch.device, backend: str) -> CheckedEngines:
    def probe(engine: TensorEngine, clips: list[EngineInput]) -> FeatureMatrix:
        columns = (
            np.array([clip.samples for clip in clips]),
            [len(clip.samples) for clip in clips],
            [utterance_seed(clip.plan.options.seed, clip.key) for clip in clips],
        )
        samples, counts, seeds = (torch.tensor(column, device=device) for column in columns)
        return engine(RaggedBatch.of_rows(samples, counts, seeds, clips[0].frames)).cpu().numpy()

    return CheckedEngines(device, backend, probe)


class TensorSteps:
    """A pipeline's steps in torch. No shape depends on a value, and no branch on a length."""

    def __init__(self, pipeline: Pipeline, device: torch.device) -> None:
        if pipeline.plan.options.with_pitch:
            raise pitch_unsupported_error()
        self._pipeline, self._links = pipeline, [TensorLink(link) for link in pipeline.links]
        tables = {f"{k}{n}": x for n, own in enumerate(self._links) for k, x in own.tables.items()}
        for step in (*pipeline.before, *pipeline.after):
            if isinstance(step, SoxrResampler):
                raise UsageError(
                    f"soxr cannot take {step.old_rate} Hz to {step.new_rate} Hz on a GPU, in a "
                    "graph or with a gradient",
                    "Resample first, or pass resampler='kaldi', which moves the top mel bins.",
                )
            if isinstance(step, KaldiResampler):
                filter = resampling(step.old_rate, step.new_rate)
                self._stride, tables["starts"], tables["weights"] = filter
            if isinstance(step, transforms.AffineStep):
                tables |= {"shift": step.shift, "scale": step.scale}
        with torch.inference_mode(False):
            self.tables = ConstantTensors(device, **tables)

    def __call__(
        self,
        samples: Tensor,
        lengths: Tensor | None,
        seeds: Tensor | None,
        engine: Callable[[Tensor, Tensor, Tensor, int], Tensor],
    ) -> Padded:
        """(clips, frames, columns) with zeros after each clip's end, and the frames of each."""
        pipeline, plan, (clips, width) = self._pipeline, self._pipeline.plan, samples.shape
        if samples.is_floating_point() or pipeline.before:
            samples = samples.float() / (1 if samples.is_floating_point() else INT16_SCALE)
        counts = torch.zeros(clips, dtype=torch.int64, device=samples.device) + width
        if lengths is not None:
            lengths = lengths.to(samples.device, torch.int64, non_blocking=not lengths.is_cuda)
            counts = torch.minimum(lengths.clamp(min=0), counts)
        is_empty = counts == 0
        for step in pipeline.before:
            samples, counts = self._on_samples(step, _masked(samples, counts), counts)
        frames = plan.unclipped_frame_count(counts).clamp(min=0).masked_fill(is_empty, 0)
        most = plan.unclipped_frame_count(samples.shape[1])
        features = engine(samples, counts, counts * 0 if seeds is None else seeds, most)
        for step in pipeline.after:
            features, frames = self._on_frames(step, _masked(features, frames), frames)
        for number, link in enumerate(self._links):
            own = {name: self.tables[f"{name}{number}"] for name in link.tables}
            features, frames = link(_masked(features, frames), frames, own)
        return features if lengths is None else _masked(features, frames), frames

    def _on_samples(self, step: Step, samples: Tensor, counts: Tensor) -> Padded:
        if isinstance(step, transforms.PeakNormaliser):
            peak = samples.abs().amax(dim=1, keepdim=True)
            return samples / peak.masked_fill(peak == 0, 1) * step.level, counts
        if isinstance(step, transforms.Preemphasis):
            return samples - step.coefficient * pad(samples, (1, -1)), counts
        if isinstance(step, transforms.SilencePadding):
            return _padded(samples, step.total), counts * 0 + step.total
        assert isinstance(step, KaldiResampler)
        # A tap at a time: a convolution would run in TF32, or in half precision under autocast.
        starts, weights, stride = self.tables["starts"], self.tables["weights"], self._stride
        phases, taps = weights.shape
        new = torch.arange(step.count(samples.shape[1]), device=samples.device)
        padded, phase = pad(samples, (taps, taps + stride)), new % phases
        first = new // phases * stride + starts[phase] + taps
        total = padded[:, first] * weights[phase, 0]
        for tap in range(1, taps):
            total = total + padded[:, first + tap] * weights[phase, tap]
        return total, step.count(counts)

    def _on_frames(self, step: Step, features: Tensor, frames: Tensor) -> Padded:
        if isinstance(step, transforms.DynamicRangeFloor):
            largest = _masked(features, frames, -torch.inf).amax(dim=(1, 2), keepdim=True)
            floored = torch.maximum(features, largest - min(step.depth, 1e38))
            return (floored + step.shift) * step.scale, frames
        if isinstance(step, transforms.Standardiser):
            return _standardised(step, features, frames), frames
        if isinstance(step, transforms.FramePadding):  # Any silence has gone through the engine.
            return _padded(features, step.total), (frames > 0) * step.total
        if isinstance(step, transforms.FrameStacker):
            return stacked(step, features, frames), (frames + step.shift - 1) // step.shift
        assert isinstance(step, transforms.AffineStep)
        return (features + self.tables["shift"]) * self.tables["scale"], frames


_lowered = functools.lru_cache(maxsize=64)(TensorSteps)


def _masked(values: Tensor, lengths: Tensor, fill: float = 0) -> Tensor:
    beyond = torch.arange(values.shape[1], device=values.device) >= lengths[:, None]
    return values.masked_fill(beyond if values.dim() == 2 else beyond[..., None], fill)


def _padded(values: Tensor, total: int) -> Tensor:
    """`pad` alone would cut what is longer."""
    clips, count, *row = values.shape
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]  # It records no checks.
        return torch.cat([values, values.new_zeros((clips, total - count, *row))], dim=1)
    torch._check(count <= total)
    return pad(values, (*[0, 0] * len(row), 0, total - count))


def _standardised(step: transforms.Standardiser, features: Tensor, frames: Tensor) -> Tensor:
    """From the first frame, so that a column that does not vary comes to exactly zero."""
    count, moved = frames[:, None, None], _masked(features - features[:, :1], frames)
    centred = moved - moved.sum(dim=1, keepdim=True) / count.clamp(min=1)
    features = centred if step.centres else features
    if step.lost_freedom is None:
        return features
    spread = _masked(centred, frames).square().sum(dim=1, keepdim=True)
    variance = spread / (count - step.lost_freedom).clamp(min=1) + step.variance_offset
    deviation = variance.clamp(min=1e-30).sqrt() + step.deviation_offset
    return (features / deviation).masked_fill(deviation < 1e-14, 0)
