"""What a back end is, and the steps on the host that come before and after the work of each."""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np

from featkit._features.cmvn import Centred, accumulate
from featkit._features.plan import Clip, Matrix, Plan, Samples, Window
from featkit._features.resample import resample
from featkit._native.arena import Arena
from featkit._rows import Rows, Span, rows_of, spans, whole

# Fills the rows with the features of clips that share a plan and a sample type. Their samples are
# at the plan's working rate, and no mean is to be subtracted.
Fill = Callable[[Sequence[Clip], Matrix], None]

_KIND = operator.attrgetter("plan", "samples.dtype")


class Backend(Protocol):
    device: str
    batch_bytes: int  # of samples or features that it likes to get at once
    takes_windows: bool  # If not, it gets a long utterance whole.

    @property
    def name(self) -> str: ...

    def new_arena(self) -> Arena:
        """Memory of the kind that it likes to put results in."""

    def compute(self, clips: Sequence[Clip], arena: Arena) -> list[Matrix]:
        """The clips' features. Many threads may call this at once."""


def compute_batch(clips: Sequence[Clip], arena: Arena, fill: Fill) -> list[Matrix]:
    """The clips' features, in memory from `arena`. Like neighbours share one call of `fill`."""
    matrices: list[Matrix] = []
    for (plan, _), group in itertools.groupby(clips, _KIND):
        run = list(group)
        frames = sum([clip.frames for clip in run])
        rows = arena.take(4 * frames * plan.columns).view(np.float32)
        matrices += compute_into(run, rows.reshape(frames, -1), fill)
    return matrices


def compute_into(clips: Sequence[Clip], rows: Matrix, fill: Fill) -> list[Matrix]:
    plan = clips[0].plan
    if plan.rate != plan.input_rate:
        counts = [plan.resampled_count(len(clip.samples)) for clip in clips]
        clips = [
            clip._replace(samples=resample(clip.samples, plan, 0, count))
            for clip, count in zip(clips, counts, strict=True)
        ]
    fill(clips, rows)
    starts = itertools.accumulate([clip.frames for clip in clips], initial=0)
    matrices = [rows[first:stop] for first, stop in itertools.pairwise(starts)]
    if plan.options.subtract_mean:
        for matrix, total in zip(matrices, accumulate(matrices), strict=True):
            matrix -= total[0, :-1] / len(matrix)
    return matrices


class LongFeatures(Rows):
    """Computed when they are read, a window at a time. The bits are those of the whole."""

    dtype = np.dtype(np.float32)

    def __init__(self, key: str, samples: Samples | Rows, plan: Plan, backend: Backend) -> None:
        self._key, self._samples, self._plan, self._backend = key, samples, plan, backend
        self._bare, self.shape = plan.bare, (plan.frame_count(samples.shape[0]), plan.columns)

    def spans(self) -> Iterator[Span]:
        weight = self._samples.shape[0] * self._plan.bytes_a_sample
        return spans(self.shape[0], int(self._backend.batch_bytes * self.shape[0] / weight))

    @property
    def is_long(self) -> bool:
        return True

    def read(self, first: int, stop: int) -> Matrix:
        plan, count = self._plan, self._plan.resampled_count(self._samples.shape[0])
        low, high = plan.samples_of(first, stop)
        high = count if stop == self.shape[0] else min(high, count)
        if plan.rate == plan.input_rate:
            samples = rows_of(self._samples, low, high)
        else:
            samples = resample(self._samples, plan, low, high)
        clip = Clip(self._key, samples, self._bare, stop - first, Window(first, low, count))
        return self._backend.compute([clip], Arena())[0]


def long_features(key: str, samples: Samples | Rows, plan: Plan, backend: Backend) -> Matrix | Rows:
    if not backend.takes_windows:
        clip = Clip(key, whole(samples), plan, plan.frame_count(samples.shape[0]))
        return backend.compute([clip], Arena())[0]
    features = LongFeatures(key, samples, plan, backend)
    return Centred(features) if plan.options.subtract_mean else features
