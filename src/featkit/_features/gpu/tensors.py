"""Features of a padded batch on its own device. Nothing here waits for the device or reads it."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from featkit._errors import UsageError
from featkit._features import transforms
from featkit._features.dither import utterance_seed
from featkit._features.gpu.links import Padded, TensorLink, stacked
from featkit._features.gpu.ragged import Engine, Ragged
from featkit._features.gpu.self_check import Engines
from featkit._features.gpu.torch_engine import Tables
from featkit._features.options import INT16_SCALE
from featkit._features.pipeline import Pipeline, no_pitch
from featkit._features.plan import Clip, Matrix
from featkit._features.resample import KaldiResampler, Soxr, resampling
from featkit._features.steps import Step


def padded_features(
    samples: Tensor, lengths: Tensor | None, keys: Sequence[str], pipeline: Pipeline, backend: str
) -> Padded:
    device, options, seeds = samples.device, pipeline.plan.options, None
    if options.dither:
        on_host = torch.tensor([utterance_seed(options.seed, key) for key in keys], device="cpu")
        seeds = on_host.to(device, non_blocking=True)

    def engine(samples: Tensor, counts: Tensor, seeds: Tensor, frames: int) -> Tensor:
        run = _engines(device, backend).get(pipeline.plan, samples.dtype)
        return run(Ragged.of_rows(samples, counts, seeds, frames)).view(len(samples), frames, -1)

    return _lowered(pipeline, device)(samples, lengths, seeds, engine)


@functools.cache
def _engines(device: torch.device, backend: str) -> Engines:
    def probe(engine: Engine, clips: list[Clip]) -> Matrix:
        columns = (
            np.array([clip.samples for clip in clips]),
            [len(clip.samples) for clip in clips],
            [utterance_seed(clip.plan.options.seed, clip.key) for clip in clips],
        )
        samples, counts, seeds = (torch.tensor(column, device=device) for column in columns)
        return engine(Ragged.of_rows(samples, counts, seeds, clips[0].frames)).cpu().numpy()

    return Engines(device, backend, probe)


class TensorSteps:
    """A pipeline's steps in torch. No shape depends on a value, and no branch on a length."""

    def __init__(self, pipeline: Pipeline, device: torch.device) -> None:
        if pipeline.plan.options.with_pitch:
            raise no_pitch()
        self._pipeline, self._links = pipeline, [TensorLink(link) for link in pipeline.links]
        tables = {f"{k}{n}": x for n, own in enumerate(self._links) for k, x in own.tables.items()}
        for step in (*pipeline.before, *pipeline.after):
            if isinstance(step, Soxr):
                raise UsageError(
                    f"soxr cannot take {step.old_rate} Hz to {step.new_rate} Hz on a GPU, in a "
                    "graph or with a gradient",
                    "Resample first, or pass resampler='kaldi', which moves the top mel bins.",
                )
            if isinstance(step, KaldiResampler):
                filter = resampling(step.old_rate, step.new_rate)
                self._stride, tables["starts"], tables["weights"] = filter
            if isinstance(step, transforms.Affine):
                tables |= {"shift": step.shift, "scale": step.scale}
        with torch.inference_mode(False):
            self.tables = Tables(device, **tables)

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
        if isinstance(step, transforms.PeakNormalised):
            peak = samples.abs().amax(dim=1, keepdim=True)
            return samples / peak.masked_fill(peak == 0, 1) * step.level, counts
        if isinstance(step, transforms.Emphasis):
            return samples - step.coefficient * pad(samples, (1, -1)), counts
        if isinstance(step, transforms.Silence):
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
        if isinstance(step, transforms.Floor):
            largest = _masked(features, frames, -torch.inf).amax(dim=(1, 2), keepdim=True)
            floored = torch.maximum(features, largest - min(step.depth, 1e38))
            return (floored + step.shift) * step.scale, frames
        if isinstance(step, transforms.Standardised):
            return _standardised(step, features, frames), frames
        if isinstance(step, transforms.Padding):  # Any silence has gone through the engine.
            return _padded(features, step.total), (frames > 0) * step.total
        if isinstance(step, transforms.Stacked):
            return stacked(step, features, frames), (frames + step.shift - 1) // step.shift
        assert isinstance(step, transforms.Affine)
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


def _standardised(step: transforms.Standardised, features: Tensor, frames: Tensor) -> Tensor:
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
