"""The steps on the host that come before and after the work of every back end."""

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from featkit._features.plan import Clip, Matrix
from featkit._features.resample import resample
from featkit._native.arena import Arena

# Fills the rows with the features of clips that share a plan and a sample type. Their samples are
# at the plan's working rate, and no mean is to be subtracted.
Fill = Callable[[Sequence[Clip], Matrix], None]


def compute_runs(clips: Sequence[Clip], arena: Arena, fill: Fill) -> list[Matrix]:
    """The clips' features, in memory from `arena`. Like neighbours share one call of `fill`."""
    matrices: list[Matrix] = []
    for (plan, _), group in groupby(clips, lambda clip: (clip.plan, clip.samples.dtype)):
        run = list(group)
        frames = sum(clip.frames for clip in run)
        rows = arena.take(4 * frames * plan.columns).view(np.float32)
        matrices += compute_into(run, rows.reshape(frames, -1), fill)
    return matrices


def compute_into(clips: Sequence[Clip], rows: Matrix, fill: Fill) -> list[Matrix]:
    plan = clips[0].plan
    if plan.rate != plan.input_rate:
        clips = [clip._replace(samples=resample(clip.samples, plan)) for clip in clips]
    fill(clips, rows)
    matrices, row = [], 0
    for clip in clips:
        matrices.append(rows[row : row + clip.frames])
        row += clip.frames
    if plan.options.subtract_mean:
        for matrix in matrices:
            matrix -= matrix.mean(axis=0, dtype=np.float64)
    return matrices
