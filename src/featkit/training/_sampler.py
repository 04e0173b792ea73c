"""Which records make up each batch of an epoch. It is planned from lengths alone."""

import bisect
import heapq
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from featkit._errors import UsageError
from featkit._options.keywords import explains_type_errors
from featkit.training._datasets.base import BaseDataset
from featkit.training._epochs import DatasetView, EpochCounter, survey
from featkit.training._loaders.workers import is_for_evaluation
from featkit.training._seeding import generator

_log = logging.getLogger(__name__)

# Lengths are blurred by so much before they are sorted, so that batches differ between epochs.
# An epoch that would have too many batches takes the next, smaller blur.
_JITTERS = (0.02, 0.01, 1e-9)
# If lengths differ between epochs, the count of batches is the highest of so many trial epochs.
_MOST_TRIALS, _MOST_TRIED_RECORDS = 50, 50_000

Rows = NDArray[np.intp]


def joined_ranks() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if torch has a group of several."""
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized() and group.get_world_size() > 1:
        return group.get_rank(), group.get_world_size()
    return None


class BatchSampler:
    """Yields lists of indices: `batch_size` of them, or as many as fit `max_frames` once padded.

    With `max_frames`, records of like length go together, except in the modes that keep the order.
    A dataset that is not featkit's then needs `lengths`. Each of `world_size` ranks gets its
    own share. Each iteration is the next epoch, until `set_epoch` is used to name them.

    >>> from featkit.training import BatchSampler
    >>> list(BatchSampler(range(5), max_frames=100, lengths=[90, 10, 50, 20, 45]))
    [[0], [2, 4], [3, 1]]
    """

    _varying: BaseDataset | None = None  # if its lengths differ between epochs
    _has_warned = False
    # These defaults are also for samplers that were pickled without them.
    _counters: Sequence[EpochCounter] = ()  # of the datasets
    _view = DatasetView(0)
    _evaluates = _is_told = _keeps_count = False
    _count: int | None = None  # of the batches of all ranks in each epoch, with max_frames

    @explains_type_errors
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
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if batch_size is max_frames is None or any(
            n is not None and n < 1 for n in (batch_size, max_frames)
        ):
            raise UsageError("give a batch_size or max_frames of at least 1")
        self._rank, self._world_size = rank, world_size
        self._check_ranks()
        self._keeps_order = isinstance(dataset, BaseDataset) and dataset._options.keeps_order
        if shuffle and self._keeps_order:
            raise UsageError(
                f"a dataset in the mode {dataset.mode} keeps its order", "Drop shuffle."
            )
        self._size = len(dataset)
        self._lengths: NDArray[Any] = np.zeros(0)
        if max_frames is not None:
            if lengths is None and not isinstance(dataset, BaseDataset):
                raise UsageError("max_frames needs the lengths of this dataset's records")
            if lengths is None:
                self._varying = dataset if dataset._varies else None
                lengths = dataset._frames(0) if dataset._varies else dataset.frames
            self._lengths = np.asarray(lengths)
            if self._lengths.shape != (self._size,):
                raise UsageError(f"there are {self._lengths.size} lengths for {self._size} records")
            if drop_last and (world_size or (joined_ranks() or (0, 1))[1]) == 1:
                _log.warning("drop_last drops nothing here: with max_frames, no batch is short")
        self._batch_size, self._max_frames = batch_size or self._size, max_frames
        self._shuffle, self._drop_last, self._seed = shuffle, drop_last, seed
        self._view, self._counters = survey(dataset)
        self._evaluates, self._keeps_count, self._epoch = is_for_evaluation(dataset), True, 0
        self._planned: tuple[object, list[Rows]] = None, []
        self._total = int(self._lengths.sum())
        self._warn_of_long_records(dataset, 0)

    def _check_ranks(self) -> None:
        if not 0 <= (self._rank or 0) < (count := self._world_size or 1):
            raise UsageError(f"rank must be 0 to {count - 1}, not {self._rank}")

    def _ranks(self) -> tuple[int, int]:
        """This rank, and their number. Accelerate shares out any sampler's batches and Lightning
        cannot, so in a process group either default would be wrong under one of them."""
        if joined_ranks() and (
            self._world_size is None or (self._rank is None and self._world_size > 1)
        ):
            raise UsageError(
                "there are several ranks, and this BatchSampler has not been told its share",
                "Give it rank and world_size, or use make_loader, which finds them. If Accelerate "
                "prepares the DataLoader, it shares the batches out: then give world_size=1.",
            )
        return self._rank or 0, self._world_size or 1

    def _warn_of_long_records(self, dataset: Any, epoch: int) -> None:
        if self._has_warned or not self._max_frames:
            return
        if count := int((self._lengths > self._max_frames).sum()):
            self._has_warned, index = True, int(self._lengths.argmax())
            name = (
                dataset._key_at(index, epoch) if isinstance(dataset, BaseDataset) else f"[{index}]"
            )
            _log.warning(
                "%d of the records are longer than max_frames=%d, and each is a batch of its own. "
                "The longest is %s, with %d. max_duration leaves such records out.",
                *(count, self._max_frames, name, self._lengths[index]),
            )

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._is_told = epoch, True

    @property
    def sampler(self) -> Self:
        """Lightning and Accelerate look for `set_epoch` on a batch sampler's `sampler`."""
        return self

    def __iter__(self) -> Iterator[list[int]]:
        """A generator, since torch's DataLoader makes an iterator that it never uses."""
        epoch = self._epoch
        if not self._is_told:
            epoch = max([epoch, *(counter.upcoming(self._view) for counter in self._counters)])
            self._epoch = epoch + 1
        for counter in self._counters:  # The plan holds only for this epoch's speeds.
            counter.announce(self._view, epoch)
        for rows in self._plan(epoch):
            yield rows.tolist()

    def __len__(self) -> int:
        return len(self._plan(self._epoch))

    def _plan(self, epoch: int) -> list[Rows]:
        rank, ranks = self._ranks()
        if self._planned[0] != (subject := (epoch, rank, ranks, self._keeps_count)):
            has_choice = self._max_frames and (self._shuffle or self._varying is not None)
            is_counted = has_choice and self._keeps_count
            batches = self._counted_batches(epoch) if is_counted else self._batches(epoch)
            self._planned = subject, self._share_out(batches, ranks)[rank::ranks]
        return self._planned[1]

    def _batches(
        self, epoch: int, jitter: float = _JITTERS[0], most_batches: int | None = None
    ) -> list[Rows]:
        """Those of all ranks. To keep to `most_batches`, they may exceed `max_frames`."""
        if self._varying is not None:
            self._lengths = self._varying._frames(epoch)
            self._warn_of_long_records(self._varying, epoch)
        rng = generator(self._seed, "batches", epoch)
        order = self._order(rng, jitter)
        batches = self._cut(order, self._max_frames)
        if most_batches and len(batches) > most_batches:
            limit = self._lowest_limit(order, most_batches)
            _log.warning(
                "epoch %d has longer records than most. To fit them into as many batches as the "
                "other epochs have, a batch may have %d frames, and not max_frames=%d.",
                *(epoch, limit, self._max_frames),
            )
            batches = self._cut(order, limit)
        if self._shuffle and self._max_frames:
            batches = [batches[i] for i in rng.permutation(len(batches))]
        return batches

    def _lowest_limit(self, order: Rows, count: int) -> int:
        """The fewest frames in a batch with which the records fit into so many batches."""
        enough = (int(self._lengths.max()) + 1) * -(-self._size // count)
        limits = range(self._max_frames or 1, enough + 1)
        return limits[bisect.bisect(limits, False, key=lambda n: len(self._cut(order, n)) <= count)]

    def _counted_batches(self, epoch: int) -> list[Rows]:
        """Equally many in every epoch. Lightning and schedules of the learning rate ask for the
        length once, and Lightning would cut a longer epoch short and not validate a shorter one.

        Sorted with no blur, the same lengths always fit the count. Lengths that vary, by speeds or
        weights, get a count with some room to spare. An epoch that still does not fit it gets
        larger batches. A count for the worst possible epoch would leave most batches part empty.
        """
        batches = self._batches(epoch)
        if self._count is None:
            trials = 1 if self._varying is None else _MOST_TRIED_RECORDS // self._size
            epochs = range(min(max(trials, 1), _MOST_TRIALS))
            most = max(len(batches if n == epoch else self._batches(n)) for n in epochs)
            self._count = most if self._varying is None else most + most // 200
        for jitter in _JITTERS[1:]:
            if len(batches) > self._count:
                is_last_try = jitter == _JITTERS[-1]
                batches = self._batches(epoch, jitter, self._count if is_last_try else None)
        return _halved(batches, self._count)

    def _order(self, rng: np.random.Generator, jitter: float) -> Rows:
        if not self._max_frames or self._keeps_order:
            return rng.permutation(self._size) if self._shuffle else np.arange(self._size)
        blur = rng.uniform(1 - jitter, 1 + jitter, self._size) if self._shuffle else 1
        return np.argsort(-(self._lengths.astype(np.float64) * blur), kind="stable")

    def _cut(self, order: Rows, most: int | None) -> list[Rows]:
        """Into batches of at most so many frames, with their padding."""
        batches, start = [], 0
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

    def _share_out(self, batches: list[Rows], ranks: int) -> list[Rows]:
        """A multiple of the ranks, unless that would count a record of a test set twice."""
        if self._drop_last:
            return batches[: len(batches) - len(batches) % ranks]
        batches = _halved(batches, len(batches) + -len(batches) % ranks)
        if (missing := -len(batches) % ranks) and self._evaluates:
            _log.warning(
                "%d records in batches of one cannot be shared evenly among %d ranks. Combine the "
                "ranks' results after the loop, and not after each batch.",
                *(len(batches), ranks),
            )
            return batches
        return batches + batches[-1:] * missing

    def _named_settings(self) -> dict[str, Any]:
        return {
            "batch_size": self._batch_size if self._batch_size < self._size else None,
            "max_frames": self._max_frames,
            "shuffle": self._shuffle,
            "drop_last": self._drop_last,
            "the loader's seed": self._seed,
            "world_size": self._ranks()[1],
        }

    def _settings(self) -> list[Any]:
        sizes = [self._size, self._batch_size, self._max_frames, self._total]
        return [*sizes, self._shuffle, self._drop_last, self._seed, self._ranks()[1]]


class GroupBatchSampler(BatchSampler):
    """That of `make_loader`, which nothing else shares out. It finds its ranks only when it is
    used, since Lightning starts its process group after the loaders have been made."""

    def _check_ranks(self) -> None:
        if (self._world_size or 1) > 1 and self._rank is None and not joined_ranks():
            message = "world_size=%d with no rank and no process group: this gets rank 0's share"
            _log.warning(message, self._world_size)
        if self._world_size:
            super()._check_ranks()

    def _ranks(self) -> tuple[int, int]:
        if self._world_size != 1 and (joined := joined_ranks()):
            self._rank = joined[0] if self._rank is None else self._rank
            self._world_size = self._world_size or joined[1]
        super()._check_ranks()
        return self._rank or 0, self._world_size or 1


def _halved(batches: list[Rows], count: int) -> list[Rows]:
    """So many batches, by halving the largest in their places; fewer if records are few."""
    if len(batches) >= count:
        return batches
    heap, start = [], 0
    for rows in batches:
        heap.append((-len(rows), -start, rows))  # Of equally large ones, the last comes first.
        start += len(rows)
    heapq.heapify(heap)
    while len(heap) < count and len(heap[0][2]) > 1:
        _, place, rows = heapq.heappop(heap)
        first, second = np.array_split(rows, 2)
        heapq.heappush(heap, (-len(first), place, first))
        heapq.heappush(heap, (-len(second), place - len(first), second))
    return [rows for *_, rows in sorted(heap, key=lambda entry: -entry[1])]
