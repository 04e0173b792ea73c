"""Features of a padded batch on its own device. Nothing here waits for the device or reads it."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from featkit._features.dither import utterance_seed
from featkit._features.gpu.ragged import Ragged
from featkit._features.gpu.self_check import Engines
from featkit._features.options import INT16_SCALE
from featkit._features.plan import Plan
from featkit._features.resample import resampling

_engines = functools.cache(Engines)


def padded_features(
    samples: Tensor, lengths: Tensor | None, keys: Sequence[str], plan: Plan, backend: str
) -> tuple[Tensor, Tensor]:
    """(clips, frames, columns) with zeros after each clip's end, and the frames of each."""
    device, (clips, width) = samples.device, samples.shape
    if samples.is_floating_point():
        samples = samples.float()
    counts = torch.full((clips,), width, device=device)
    if lengths is not None:
        counts = lengths.to(device, torch.int64, non_blocking=not lengths.is_cuda).clamp(0, width)
    if plan.rate != plan.input_rate:
        samples = _resample(samples, counts, plan)
    frames, most = plan.unclipped_frame_count(counts).clamp(min=0), plan.frame_count(width)

    seeds = torch.zeros_like(counts)
    if plan.options.dither:
        on_host = torch.tensor(
            [utterance_seed(plan.options.seed, key) for key in keys], device="cpu"
        )
        seeds = on_host.to(device, non_blocking=True)
    engine = _engines(device, backend).get(plan, samples.dtype)
    rows = engine(Ragged.of_rows(samples, plan.resampled_count(counts), seeds, most))
    features = rows.view(clips, most, -1)

    if lengths is None and not plan.options.subtract_mean:
        return features, frames
    padding = (torch.arange(most, device=device) >= frames[:, None])[..., None]
    features = features.masked_fill(padding, 0)
    if plan.options.subtract_mean:
        mean = features.sum(dim=1, keepdim=True) / frames.clamp(min=1)[:, None, None]
        features = (features - mean).masked_fill(padding, 0)
    return features, frames


@functools.lru_cache(maxsize=16)
def _filter_on(device: torch.device, old_rate: int, new_rate: int) -> tuple[Tensor, Tensor]:
    _, starts, weights = resampling(old_rate, new_rate)
    with torch.inference_mode(False):
        return torch.tensor(starts, device=device), torch.tensor(weights, device=device)


def _resample(samples: Tensor, counts: Tensor, plan: Plan) -> Tensor:
    """A tap at a time: a convolution would run in TF32, or in half precision under autocast."""
    device, width = samples.device, samples.shape[1]
    stride = resampling(plan.input_rate, plan.rate).stride
    starts, weights = _filter_on(device, plan.input_rate, plan.rate)
    phases, taps = weights.shape
    count = plan.resampled_count(width)
    samples = samples if samples.is_floating_point() else samples.float() / INT16_SCALE
    samples = samples.masked_fill(torch.arange(width, device=device) >= counts[:, None], 0)
    padded = pad(samples, (taps, taps + stride))
    first = torch.arange(-(-count // phases), device=device)[:, None] * stride + starts + taps
    total = padded[:, first] * weights[:, 0]
    for tap in range(1, taps):
        total = total + padded[:, tap:][:, first] * weights[:, tap]
    return total.flatten(1)[:, :count]
