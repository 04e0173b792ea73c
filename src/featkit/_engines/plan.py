"""What a back end is, and how clips reach its engine."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from featkit._frontend.plan import EngineInput, FeatureMatrix
from featkit._jit.arena import Arena
from featkit._rows import split_rows

# Fills the rows with the features of clips that share a plan and a sample type.
Fill = Callable[[Sequence[EngineInput], FeatureMatrix], None]

_KIND = operator.attrgetter("plan", "samples.dtype")


class Backend(Protocol):
    batch_bytes: int  # of samples or features that it likes to get at once
    takes_excerpts: bool  # If not, it gets a long utterance whole.

    @property
    def name(self) -> str: ...

    @property
    def device(self) -> str: ...

    def new_arena(self) -> Arena:
        """Memory of the kind that it likes to put results in."""

    def compute(self, clips: Sequence[EngineInput], arena: Arena) -> list[FeatureMatrix]:
        """The clips' features. Many threads may call this at once."""


def compute_batch(clips: Sequence[EngineInput], arena: Arena, fill: Fill) -> list[FeatureMatrix]:
    """The clips' features, in memory from `arena`. Like neighbours share one call of `fill`."""
    matrices: list[FeatureMatrix] = []
    for (plan, _), group in itertools.groupby(clips, _KIND):
        run = list(group)
        total = sum(frames := [clip.frames for clip in run])
        fill(run, rows := arena.take(4 * total * plan.columns).view(np.float32).reshape(total, -1))
        matrices += split_rows(rows, frames)
    return matrices
