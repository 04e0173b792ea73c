"""Many clips in one buffer, with no padding, and what an engine does with them."""

from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from featkit._features.options import INT16_SCALE
from featkit._features.plan import Plan


class Piece(IntEnum):
    """The int64 columns of the table with a row for each clip, or each chunk of a long one.

    A chunk is addressed as if its whole clip were there, so its origins may be negative.
    """

    SAMPLE_ORIGIN = 0  # where the clip's sample 0 is in the buffer
    COUNT = 1  # samples in the whole clip, at whose ends it is mirrored; at least 1
    ROW_ORIGIN = 2  # the row of the clip's frame 0
    SEED = 3


class Ragged(NamedTuple):
    samples: Tensor  # int16, or float32 with full scale at ±1; at the plan's working rate
    pieces: Tensor
    owners: Tensor  # int64: for each row of the result, its piece

    @classmethod
    def of_rows(cls, samples: Tensor, counts: Tensor, seeds: Tensor, frames: int) -> "Ragged":
        """From a padded batch, with `frames` rows for every clip."""
        clips = torch.arange(len(samples), device=samples.device)
        columns = clips * samples.shape[1], counts.clamp(min=1), clips * frames, seeds
        owners = clips[:, None].expand(-1, frames).reshape(-1).contiguous()
        return cls(samples.reshape(-1).contiguous(), torch.stack(columns, dim=1), owners)


def scale_of(samples: Tensor, plan: Plan) -> float:
    """What brings the samples to the scale that the options ask for."""
    return plan.options.sample_scale / (1 if samples.is_floating_point() else INT16_SCALE)


class Engine(Protocol):
    name: str

    def __call__(self, batch: Ragged) -> Tensor:
        """Queue the work on the current stream, and return without waiting for it."""
