"""Cut clips into ragged batches of a bounded size, and lay them out in one buffer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featkit._features.dither import utterance_seed
from featkit._features.plan import Clip, Samples


class Cursor(NamedTuple):
    clip: int = 0
    frame: int = 0  # within that clip
    row: int = 0  # of all clips together


class Chunk(NamedTuple):
    parts: list[Samples]
    table: NDArray[np.int64]  # the columns of Piece, and then the row at which each piece ends
    rows: int
    after: Cursor


def next_chunk(clips: Sequence[Clip], at: Cursor, most_frames: int) -> Chunk:
    """Up to `most_frames` frames from `at` on. The clips share a plan and need no resampling."""
    plan = clips[0].plan
    parts, table, filled, rows = [], [], 0, 0
    index, frame = at.clip, at.frame
    while index < len(clips) and rows < most_frames:
        key, samples, _, frames, window = clips[index]
        before, origin, count = window or (0, 0, len(samples))
        stop = min(frames, frame + most_frames - rows)
        first, last = plan.samples_of(before + frame, before + stop)
        parts.append(samples[first - origin : last - origin])
        seed = utterance_seed(plan.options.seed, key) if plan.options.dither else 0
        table.append((filled - first, count, rows - frame - before, seed, rows + stop - frame))
        filled += len(parts[-1])
        rows += stop - frame
        index, frame = (index + 1, 0) if stop == frames else (index, stop)
    return Chunk(parts, np.array(table, np.int64), rows, Cursor(index, frame, at.row + rows))
