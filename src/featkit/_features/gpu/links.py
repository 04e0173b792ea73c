"""The steps of --then in torch, on a padded batch. No shape depends on a value."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from featkit._errors import UsageError
from featkit._features.cmvn import Normaliser
from featkit._features.then import steps
from featkit._features.transforms import Stacked
from featkit._rows import Array

if TYPE_CHECKING:
    from featkit._features.then.links import Link


class TensorLink:
    def __init__(self, link: "Link") -> None:
        self._step = step = link.step
        self.tables: dict[str, Array] = {}
        if isinstance(step, steps.Deltas):
            taps = [np.pad(own, step.reach - len(own) // 2) for own in step.filters]
            self.tables = {"taps": np.array(taps).T[..., None]}
        elif isinstance(step, steps.Projection):
            self.tables = {"weights": step.matrix.T}
        elif isinstance(step, steps.Columns):
            self.tables = {"numbers": step.numbers}
        elif isinstance(step, Normaliser):
            self.tables = {"scale": step.scale, "offset": step.offset}
        elif not isinstance(step, Stacked | steps.Sliding | steps.Subsampled | steps.Copy):
            raise UsageError(
                f"this {link.name} depends on an utterance's key, or its frames on their values, "
                "so it does not run in a graph, or on a tensor on a GPU or with a gradient",
                "Call the front end on arrays.",
            )

    def __call__(
        self, features: Tensor, frames: Tensor, tables: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        step = self._step
        if isinstance(step, steps.Deltas):
            features = _deltas(step, features[..., : step.columns], frames, tables["taps"])
        elif isinstance(step, steps.Projection):
            # In float64, which autocast and TF32 leave alone.
            weights, inner = tables["weights"].double(), features.shape[2]
            features = (features.double() @ weights[:inner] + weights[inner:].sum(0)).float()
        elif isinstance(step, steps.Columns):
            features = features[..., tables["numbers"]]
        elif isinstance(step, Normaliser):
            features = features * tables["scale"] + tables["offset"]
        elif isinstance(step, Stacked):
            features = stacked(step, features, frames)
        elif isinstance(step, steps.Sliding):
            features = _slid(step, features, frames)
        elif isinstance(step, steps.Subsampled):
            late = step.step - 1 - step.offset
            count = (features.shape[1] + late) // step.step * step.times
            features = features[:, step.first_needed(torch.arange(count, device=features.device))]
            frames = ((frames + late) // step.step).clamp(min=0) * step.times
        return features, frames


def _rows_at(features: Tensor, places: Tensor) -> Tensor:
    return features[torch.arange(features.shape[0], device=features.device)[:, None], places]


def _deltas(step: steps.Deltas, features: Tensor, frames: Tensor, taps: Tensor) -> Tensor:
    rows, total = torch.arange(features.shape[1], device=features.device), features.new_zeros(())
    for lag, weights in enumerate(taps.unbind(), -step.reach):
        places = torch.minimum(rows + lag, frames[:, None] - 1).clamp(min=0)
        total = total + _rows_at(features, places)[:, :, None] * weights
    return total.flatten(2)


def _slid(step: steps.Sliding, features: Tensor, frames: Tensor) -> Tensor:
    rows, values = torch.arange(features.shape[1], device=features.device), features.double()
    starts, stops = step.bounds(rows, frames[:, None])
    count = (stops - starts).clamp(min=1)[..., None]

    def mean_of(terms: Tensor) -> Tensor:
        sums = pad(terms.cumsum(1), (0, 0, 1, 0))
        return (_rows_at(sums, stops) - _rows_at(sums, starts)).div(count)

    centred = values - (mean := mean_of(values))
    if step.with_variances:
        variance = (mean_of(values * values) - mean * mean).clamp(min=steps.LEAST_VARIANCE)
        centred = (centred / variance.sqrt()).masked_fill(count == 1, 0)
    return centred.float()


def stacked(step: Stacked, features: Tensor, frames: Tensor) -> Tensor:
    device, count = features.device, frames[:, None, None]
    rows = torch.arange((features.shape[1] + step.shift - 1) // step.shift, device=device)
    wanted = rows[:, None] * step.shift + (torch.arange(step.size, device=device) - step.lead)
    clips = torch.arange(features.shape[0], device=device)[:, None, None]
    stacks = features[clips, torch.minimum(wanted, count - 1).clamp(min=0)]
    if step.fill is not None:
        stacks = stacks.masked_fill((wanted >= count)[..., None], step.fill)
    return stacks.flatten(2)
