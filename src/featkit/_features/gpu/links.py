"""The steps of --then in torch, on a padded batch. No shape depends on a value."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from featkit._errors import UsageError
from featkit._features.cmvn import Normaliser
from featkit._features.steps import Step
from featkit._features.then import steps
from featkit._features.transforms import Stacked
from featkit._rows import Array

if TYPE_CHECKING:
    from featkit._features.then.links import Link


# Values, with the clips on the first axis and time on the second, and the length of each.
Padded = tuple[Tensor, Tensor]
Form = Callable[..., Padded]  # of a step, the features, their frames, and its tables by name
MakeTable = Callable[[Any], Array]  # from the step

_FORMS: dict[type[Step], tuple[Form, dict[str, MakeTable]]] = {}


class TensorLink:
    def __init__(self, link: "Link") -> None:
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


def _taps(step: steps.Deltas) -> Array:
    return np.array([np.pad(own, step.reach - len(own) // 2) for own in step.filters]).T[..., None]


@_form_of(steps.Deltas, taps=_taps)
def _deltas(step: steps.Deltas, features: Tensor, frames: Tensor, taps: Tensor) -> Padded:
    features = features[..., : step.columns]
    rows, total = torch.arange(features.shape[1], device=features.device), features.new_zeros(())
    for lag, weights in enumerate(taps.unbind(), -step.reach):
        places = torch.minimum(rows + lag, frames[:, None] - 1).clamp(min=0)
        total = total + _rows_at(features, places)[:, :, None] * weights
    return total.flatten(2), frames


@_form_of(steps.Projection, weights=lambda step: step.matrix.T)
def _projected(_: Step, features: Tensor, frames: Tensor, weights: Tensor) -> Padded:
    """In float64, which autocast and TF32 leave alone."""
    weights, inner = weights.double(), features.shape[2]
    return (features.double() @ weights[:inner] + weights[inner:].sum(0)).float(), frames


@_form_of(steps.Columns, numbers=lambda step: step.numbers)
def _selected(_: Step, features: Tensor, frames: Tensor, numbers: Tensor) -> Padded:
    return features[..., numbers], frames


@_form_of(Normaliser, scale=lambda step: step.scale, offset=lambda step: step.offset)
def _normalised(_: Step, features: Tensor, frames: Tensor, scale: Tensor, offset: Tensor) -> Padded:
    return features * scale + offset, frames


@_form_of(steps.Copy)
def _copied(_: Step, features: Tensor, frames: Tensor) -> Padded:
    return features, frames


@_form_of(steps.Subsampled)
def _subsampled(step: steps.Subsampled, features: Tensor, frames: Tensor) -> Padded:
    late = step.step - 1 - step.offset
    count = (features.shape[1] + late) // step.step * step.times
    features = features[:, step.first_needed(torch.arange(count, device=features.device))]
    return features, ((frames + late) // step.step).clamp(min=0) * step.times


@_form_of(steps.Sliding)
def _slid(step: steps.Sliding, features: Tensor, frames: Tensor) -> Padded:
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
    return centred.float(), frames


@_form_of(Stacked)
def _spliced(step: Stacked, features: Tensor, frames: Tensor) -> Padded:
    return stacked(step, features, frames), frames


def stacked(step: Stacked, features: Tensor, frames: Tensor) -> Tensor:
    device, count = features.device, frames[:, None, None]
    rows = torch.arange((features.shape[1] + step.shift - 1) // step.shift, device=device)
    wanted = rows[:, None] * step.shift + (torch.arange(step.size, device=device) - step.lead)
    clips = torch.arange(features.shape[0], device=device)[:, None, None]
    stacks = features[clips, torch.minimum(wanted, count - 1).clamp(min=0)]
    if step.fill is not None:
        stacks = stacks.masked_fill((wanted >= count)[..., None], step.fill)
    return stacks.flatten(2)
