"""Cut clips into ragged batches of a bounded size, and lay them out in one buffer."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featkit._features.dither import utterance_seed
from featkit._features.plan import Clip, Samples

_PATIENCE, _MOST_PATIENCE = 8, 1024  # in chunks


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


class ChunkSize:
    """The most values in a chunk. It falls when memory runs out, and doubles after some chunks
    have fitted, since another program may have let go. Each rise in vain doubles that wait."""

    def __init__(self, most: int) -> None:
        self.values = self._most = most
        self._fitted, self._patience, self._has_risen, self._has_fallen = 0, _PATIENCE, False, False
        self._lock = threading.Lock()

    def lower(self, values: int) -> bool:
        """Whether this is the first time."""
        with self._lock:
            if self._has_risen:
                self._patience = min(2 * self._patience, _MOST_PATIENCE)
            self.values, self._fitted, self._has_risen = min(self.values, values), 0, False
            is_first, self._has_fallen = not self._has_fallen, True
            return is_first

    def fitted(self) -> None:
        with self._lock:
            self._fitted += 1
            if self._fitted >= self._patience:
                if self._has_risen:
                    self._patience = _PATIENCE
                self._has_risen = self.values < self._most
                self.values, self._fitted = min(2 * self.values, self._most), 0
