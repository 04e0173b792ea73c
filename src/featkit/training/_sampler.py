"""Which records make up each batch of an epoch. It is planned from lengths alone."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featkit._errors import UsageError
from featkit._options.keywords import explained
from featkit.training._base import Dataset
from featkit.training._seeding import generator

_log = logging.getLogger(__name__)

# Lengths are blurred by so much before they are sorted, so that batches differ between epochs.
_JITTER = 0.02

Rows = NDArray[np.intp]


class BatchSampler:
    """Yields lists of indices: `batch_size` of them, or as many as fit `max_frames` once padded.

    With `max_frames`, records of like length go together, except in the modes that keep the order.
    A dataset that is not featkit's then needs `lengths`. Each of `world_size` ranks gets its
    own share, in the same number of batches.

    >>> from featkit.training import BatchSampler
    >>> list(BatchSampler(range(5), max_frames=100, lengths=[90, 10, 50, 20, 45]))
    [[0], [2, 4], [3, 1]]
    """

    _varying: Dataset | None = None  # if its lengths differ between epochs
    _has_warned = False

    @explained
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        max_frames: int | None = None,
        lengths: Any = None,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if batch_size is max_frames is None or any(
            n is not None and n < 1 for n in (batch_size, max_frames)
        ):
            raise UsageError("give a batch_size or max_frames of at least 1")
        if not 0 <= rank < world_size:
            raise UsageError(f"rank must be 0 to {world_size - 1}, not {rank}")
        self._keeps_order = isinstance(dataset, Dataset) and dataset._options.keeps_order
        if shuffle and self._keeps_order:
            raise UsageError(
                f"a dataset in the mode {dataset.mode} keeps its order", "Drop shuffle."
            )
        self._size = len(dataset)
        self._lengths: NDArray[Any] = np.zeros(0)
        if max_frames is not None:
            if lengths is None and not isinstance(dataset, Dataset):
                raise UsageError("max_frames needs the lengths of this dataset's records")
            if lengths is None:
                self._varying = dataset if dataset._varies else None
                lengths = dataset._frames(0) if dataset._varies else dataset.frames
            self._lengths = np.asarray(lengths)
            if self._lengths.shape != (self._size,):
                raise UsageError(f"there are {self._lengths.size} lengths for {self._size} records")
            if drop_last and world_size == 1:
                _log.warning("drop_last drops nothing here: with max_frames, no batch is short")
        self._batch_size, self._max_frames = batch_size or self._size, max_frames
        self._shuffle, self._drop_last, self._seed = shuffle, drop_last, seed
        self._rank, self._world_size, self._epoch = rank, world_size, 0
        self._planned: tuple[int, list[Rows]] = -1, []
        self._total = int(self._lengths.sum())
        self._warn_of_long_records(dataset, 0)

    def _warn_of_long_records(self, dataset: Any, epoch: int) -> None:
        if self._has_warned or not self._max_frames:
            return
        if count := int((self._lengths > self._max_frames).sum()):
            self._has_warned, index = True, int(self._lengths.argmax())
            name = dataset._key_at(index, epoch) if isinstance(dataset, Dataset) else f"[{index}]"
            _log.warning(
                "%d of the records are longer than max_frames=%d, and each is a batch of its own. "
                "The longest is %s, with %d. max_duration leaves such records out.",
                *(count, self._max_frames, name, self._lengths[index]),
            )

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[list[int]]:
        return (rows.tolist() for rows in self._plan(self._epoch))

    def __len__(self) -> int:
        return len(self._plan(self._epoch))

    def _plan(self, epoch: int) -> list[Rows]:
        if self._planned[0] != epoch:
            if self._varying is not None:
                self._lengths = self._varying._frames(epoch)
                self._warn_of_long_records(self._varying, epoch)
            rng = generator(self._seed, "batches", epoch)
            batches = self._cut(self._order(rng))
            if self._shuffle and self._max_frames:
                batches = [batches[i] for i in rng.permutation(len(batches))]
            batches = self._share_out(batches)
            self._planned = epoch, batches[self._rank :: self._world_size]
        return self._planned[1]

    def _order(self, rng: np.random.Generator) -> Rows:
        if not self._max_frames or self._keeps_order:
            return rng.permutation(self._size) if self._shuffle else np.arange(self._size)
        blur = rng.uniform(1 - _JITTER, 1 + _JITTER, self._size) if self._shuffle else 1
        return np.argsort(-(self._lengths.astype(np.float64) * blur), kind="stable")

    def _cut(self, order: Rows) -> list[Rows]:
        batches, start, most = [], 0, self._max_frames
        lengths, counts = self._lengths[order] if most else order, np.arange(1, self._size + 1)
        while start < self._size:
            room = self._batch_size
            if most:
                room = min(room, most // (int(lengths[start]) or 1) or 1)
                longest = np.maximum.accumulate(lengths[start : start + room])
                if longest.item(-1) * len(longest) > most:  # A record that is too long goes alone.
                    room = int((longest * counts[: len(longest)]).searchsorted(most, "right")) or 1
            batches.append(order[start : start + room])
            start += room
        # Sorted by length, the last batch would hold the same records in every epoch.
        is_short = start > self._size and not self._max_frames
        return batches[:-1] if self._drop_last and is_short else batches

    def _share_out(self, batches: list[Rows]) -> list[Rows]:
        """A multiple of the ranks. Halving the largest batches loses and repeats nothing."""
        if self._drop_last:
            return batches[: len(batches) - len(batches) % self._world_size]
        for _ in range(-len(batches) % self._world_size):
            place = max(range(len(batches)), key=lambda i: (len(batches[i]), i))
            rows = batches[place]
            if len(rows) == 1 and self._keeps_order:
                _log.warning("to keep the ranks even, record %d is served twice", rows[0])
            # Only with fewer records than batches is one used twice.
            batches[place : place + 1] = np.array_split(rows, 2) if len(rows) > 1 else [rows, rows]
        return batches

    def _named_settings(self) -> dict[str, Any]:
        return {
            "batch_size": self._batch_size if self._batch_size < self._size else None,
            "max_frames": self._max_frames,
            "shuffle": self._shuffle,
            "drop_last": self._drop_last,
            "the loader's seed": self._seed,
            "world_size": self._world_size,
        }

    def _settings(self) -> list[Any]:
        sizes = [self._size, self._batch_size, self._max_frames, self._total]
        return [*sizes, self._shuffle, self._drop_last, self._seed, self._world_size]
