"""What a back end is, and how clips reach its engine."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from featkit._features.plan import Clip, Matrix
from featkit._native.arena import Arena
from featkit._rows import unstacked

# Fills the rows with the features of clips that share a plan and a sample type.
Fill = Callable[[Sequence[Clip], Matrix], None]

_KIND = operator.attrgetter("plan", "samples.dtype")


class Backend(Protocol):
    batch_bytes: int  # of samples or features that it likes to get at once
    takes_windows: bool  # If not, it gets a long utterance whole.

    @property
    def name(self) -> str: ...

    @property
    def device(self) -> str: ...

    def new_arena(self) -> Arena:
        """Memory of the kind that it likes to put results in."""

    def compute(self, clips: Sequence[Clip], arena: Arena) -> list[Matrix]:
        """The clips' features. Many threads may call this at once."""


def compute_batch(clips: Sequence[Clip], arena: Arena, fill: Fill) -> list[Matrix]:
    """The clips' features, in memory from `arena`. Like neighbours share one call of `fill`."""
    matrices: list[Matrix] = []
    for (plan, _), group in itertools.groupby(clips, _KIND):
        run = list(group)
        total = sum(frames := [clip.frames for clip in run])
        fill(run, rows := arena.take(4 * total * plan.columns).view(np.float32).reshape(total, -1))
        matrices += unstacked(rows, frames)
    return matrices
