"""The sampler: which records make up each batch of an epoch.

An epoch is planned from lengths alone, with nothing loaded. The plan depends only on the seed and
the epoch's number, so every rank works out the same plan and takes its share, and a resumed run
skips straight to its batch. Planning has three steps:

1. Order the records: as they are, shuffled, or by length.
2. Cut that order into batches, by `batch_size` and `max_frames`.
3. Halve a few batches, until every epoch and every rank has the same number of them.
"""

import bisect
import heapq
import logging
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from featkit._errors import UsageError
from featkit._options.keywords import explains_type_errors
from featkit._rows import Array
from featkit.training._datasets.base import BaseDataset, is_for_evaluation
from featkit.training._epochs import DatasetView, EpochCounter, view_and_counters
from featkit.training._seeding import generator_for

_log = logging.getLogger(__name__)

# Each length is changed by a random share of up to this before sorting, so that batches differ
# between epochs. An epoch that gets too many batches is planned again with less.
_JITTER = 0.02
_SMALL_JITTER = 0.01
_TIE_BREAKING_JITTER = 1e-9

# If lengths differ between epochs, the number of batches is found from trial epochs.
_MAX_TRIAL_EPOCHS = 50
_MAX_TRIAL_RECORDS = 50_000  # in all trials together

Indices = NDArray[np.intp]


class Ranks(NamedTuple):
    """This process's place in distributed training."""

    rank: int
    world_size: int


def process_group_ranks() -> Ranks | None:
    """Return the ranks of torch's process group, if there is one with several processes."""
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized() and group.get_world_size() > 1:
        return Ranks(group.get_rank(), group.get_world_size())
    return None


class BatchSampler:
    """Yields lists of indices: `batch_size` of them, or as many as fit `max_frames` once padded.

    With `max_frames`, records of similar length go together, except in the modes that keep the
    order. A dataset that is not featkit's then needs `lengths`. Each of `world_size` ranks gets its
    own share. Each iteration is the next epoch, until `set_epoch` is used to name the epochs.

    >>> from featkit.training import BatchSampler
    >>> list(BatchSampler(range(5), max_frames=100, lengths=[90, 10, 50, 20, 45]))
    [[0], [2, 4], [3, 1]]
    """

    # Stored pickles hold the attributes by name, so renaming one breaks them. These defaults also
    # serve the pickles of releases that did not have the attribute yet.
    _varying: BaseDataset | None = None  # the dataset, if its lengths differ between epochs
    _has_warned = False  # about records that are longer than `max_frames`
    _view = DatasetView(0)
    _counters: Sequence[EpochCounter] = ()  # of featkit's datasets within the given one
    _evaluates = False  # whether the dataset is for validation or testing
    _is_told = False  # whether `set_epoch` has been called
    _keeps_count = False  # whether all epochs get `_count` batches; not for old loader states
    _count: int | None = None  # of the batches of all ranks together, with `max_frames`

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
        limits = [limit for limit in (batch_size, max_frames) if limit is not None]
        if not limits or any(limit < 1 for limit in limits):
            raise UsageError("give a batch_size or max_frames of at least 1")
        self._rank = rank
        self._world_size = world_size
        self._check_ranks()
        self._keeps_order = isinstance(dataset, BaseDataset) and dataset._options.keeps_order
        if shuffle and self._keeps_order:
            cause = f"a dataset in the mode {dataset.mode} keeps its order"
            raise UsageError(cause, "Drop shuffle.")

        self._size = len(dataset)
        self._batch_size = batch_size or self._size
        self._max_frames = max_frames
        self._shuffle = shuffle
        self._drop_last = drop_last
        self._seed = seed
        self._keeps_count = True
        self._evaluates = is_for_evaluation(dataset)
        self._view, self._counters = view_and_counters(dataset)
        self._epoch = 0
        self._planned: tuple[object, list[Indices]] = None, []  # the latest plan, after its inputs

        self._lengths = np.zeros(0) if max_frames is None else self._first_lengths(dataset, lengths)
        self._total = int(self._lengths.sum())
        has_one_rank = world_size == 1 if world_size else not process_group_ranks()
        if max_frames is not None and drop_last and has_one_rank:
            _log.warning("drop_last drops nothing here: with max_frames, no batch is short")
        self._warn_of_long_records(dataset, epoch=0)

    def _first_lengths(self, dataset: Any, given: Any) -> Array:
        """Return the lengths of the records in epoch 0, and note whether later epochs differ."""
        if given is not None:
            lengths = np.asarray(given)
        elif not isinstance(dataset, BaseDataset):
            raise UsageError("max_frames needs the lengths of this dataset's records")
        elif dataset._lengths_vary:
            self._varying = dataset
            lengths = dataset._frames_in_lap(0)
        else:
            lengths = np.asarray(dataset.frames)
        if lengths.shape != (self._size,):
            raise UsageError(f"there are {lengths.size} lengths for {self._size} records")
        return lengths

    def _warn_of_long_records(self, dataset: object, epoch: int) -> None:
        if self._has_warned or not self._max_frames:
            return
        too_long = int((self._lengths > self._max_frames).sum())
        if not too_long:
            return
        self._has_warned = True
        longest = int(self._lengths.argmax())
        _log.warning(
            "%d of the records are longer than max_frames=%d, and each is a batch of its own. "
            "The longest is %s, with %d. max_duration leaves such records out.",
            too_long,
            self._max_frames,
            dataset._key_at(longest, epoch) if isinstance(dataset, BaseDataset) else f"[{longest}]",
            self._lengths[longest],
        )

    def _check_ranks(self) -> None:
        world_size = self._world_size or 1
        if not 0 <= (self._rank or 0) < world_size:
            raise UsageError(f"rank must be 0 to {world_size - 1}, not {self._rank}")

    def _ranks(self) -> Ranks:
        """Return the ranks that the user gave. In a process group there is no default.

        Accelerate shares out any sampler's batches itself, and Lightning cannot. So either default
        would be wrong under one of them.
        """
        is_unknown = self._world_size is None or (self._rank is None and self._world_size > 1)
        if is_unknown and process_group_ranks():
            raise UsageError(
                "there are several ranks, and this BatchSampler has not been told its share",
                "Give it rank and world_size, or use make_loader, which finds them. If Accelerate "
                "prepares the DataLoader, it shares the batches out: then give world_size=1.",
            )
        return Ranks(self._rank or 0, self._world_size or 1)

    def set_epoch(self, epoch: int) -> None:
        """Make every iteration serve this epoch, until the next call."""
        self._epoch = epoch
        self._is_told = True

    @property
    def sampler(self) -> Self:
        """Lightning and Accelerate look for `set_epoch` on a batch sampler's `sampler`."""
        return self

    def __iter__(self) -> Iterator[list[int]]:
        # This must be a generator, since torch's DataLoader makes an iterator that it never uses.
        epoch = self._epoch
        if not self._is_told:
            epoch = max([epoch, *(counter.next_epoch(self._view) for counter in self._counters)])
            self._epoch = epoch + 1
        for counter in self._counters:  # The plan holds only for this epoch's speeds.
            counter.set_by_sampler(self._view, epoch)
        for indices in self._plan(epoch):
            yield indices.tolist()

    def __len__(self) -> int:
        return len(self._plan(self._epoch))

    def __getstate__(self) -> dict[str, Any]:
        """Use plain numbers, so that a stored pickle names no private class."""
        counters = [counter.saved() for counter in self._counters]
        return vars(self) | {"_view": tuple(self._view), "_counters": counters}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._view = DatasetView(*self._view)
        self._counters = [EpochCounter.restored(saved) for saved in self._counters]

    def __copy__(self) -> Self:
        """Unlike a pickle, a shallow copy goes on telling the same datasets their epoch."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def _plan(self, epoch: int) -> list[Indices]:
        """Return this rank's batches in an epoch."""
        rank, world_size = self._ranks()
        inputs = epoch, rank, world_size, self._keeps_count
        planned_for, batches = self._planned
        if planned_for != inputs:
            count_could_vary = self._max_frames and (self._shuffle or self._varying is not None)
            if count_could_vary and self._keeps_count:
                batches = self._batches_at_fixed_count(epoch)
            else:
                batches = self._batches(epoch)
            batches = self._even_out(batches, world_size)[rank::world_size]
            self._planned = inputs, batches
        return batches

    def _batches(
        self, epoch: int, jitter: float = _JITTER, max_batches: int | None = None
    ) -> list[Indices]:
        """Return the batches of all ranks. To keep to `max_batches` they may pass `max_frames`."""
        if self._varying is not None:
            self._lengths = self._varying._frames_in_lap(epoch)
            self._warn_of_long_records(self._varying, epoch)
        rng = generator_for(self._seed, "batches", epoch)
        order = self._order(rng, jitter)
        batches = self._cut(order, self._max_frames)
        if max_batches and len(batches) > max_batches:
            frame_limit = self._lowest_frame_limit(order, max_batches)
            _log.warning(
                "epoch %d has longer records than most. To fit them into as many batches as the "
                "other epochs have, a batch may have %d frames, and not max_frames=%d.",
                epoch,
                frame_limit,
                self._max_frames,
            )
            batches = self._cut(order, frame_limit)
        if self._shuffle and self._max_frames:
            batches = [batches[place] for place in rng.permutation(len(batches))]
        return batches

    def _order(self, rng: np.random.Generator, jitter: float) -> Indices:
        """Return all indices, in the order in which they are cut into batches."""
        if not self._max_frames or self._keeps_order:
            return rng.permutation(self._size) if self._shuffle else np.arange(self._size)
        factors = rng.uniform(1 - jitter, 1 + jitter, self._size) if self._shuffle else 1
        return np.argsort(-(self._lengths.astype(np.float64) * factors), kind="stable")

    def _cut(self, order: Indices, max_frames: int | None) -> list[Indices]:
        """Cut the order into batches of at most `max_frames`, counting their padding.

        A record that is longer than that is a batch of its own. Batches by `max_frames` are never
        dropped as short, since the last would hold the same shortest records in every epoch.
        """
        if not max_frames:
            starts = range(0, self._size, self._batch_size or 1)
            batches = [order[start : start + self._batch_size] for start in starts]
            is_last_short = bool(batches) and len(batches[-1]) < self._batch_size
            return batches[:-1] if self._drop_last and is_last_short else batches

        lengths = self._lengths[order]
        one_two_three = np.arange(1, self._size + 1)
        batches = []
        start = 0
        while start < self._size:
            # So many fit if the first record is the longest, as it is in a sorted order.
            size = min(self._batch_size, max_frames // (int(lengths[start]) or 1) or 1)
            longest_so_far = np.maximum.accumulate(lengths[start : start + size])
            if longest_so_far.item(-1) * len(longest_so_far) > max_frames:
                padded_frames = longest_so_far * one_two_three[: len(longest_so_far)]
                size = int(padded_frames.searchsorted(max_frames, "right")) or 1
            batches.append(order[start : start + size])
            start += size
        return batches

    def _batches_at_fixed_count(self, epoch: int) -> list[Indices]:
        """Return an epoch's batches, as many as in every other epoch.

        Lightning and schedules of the learning rate ask for the length once. Lightning would cut a
        longer epoch short, and would not validate after a shorter one.
        """
        batches = self._batches(epoch)
        if self._count is None:
            self._count = self._choose_count(epoch, len(batches))
        if len(batches) > self._count:
            batches = self._batches(epoch, _SMALL_JITTER)
        if len(batches) > self._count:
            batches = self._batches(epoch, _TIE_BREAKING_JITTER, max_batches=self._count)
        return _halve_largest(batches, self._count)

    def _choose_count(self, known_epoch: int, known_count: int) -> int:
        """Choose the number of batches for all epochs. One epoch has been planned already.

        Fixed lengths get the count of epoch 0, which they always fit when they are sorted with no
        jitter. Lengths that vary, by speeds or weights, get the highest count of some trial epochs
        and 0.5% to spare. A count for the worst possible epoch would leave most batches part empty,
        so the rare epoch that still does not fit gets larger batches.
        """

        def count_in(epoch: int) -> int:
            return known_count if epoch == known_epoch else len(self._batches(epoch))

        if self._varying is None:
            return count_in(0)
        trials = min(max(_MAX_TRIAL_RECORDS // self._size, 1), _MAX_TRIAL_EPOCHS)
        highest = max(map(count_in, range(trials)))
        return highest + highest // 200

    def _lowest_frame_limit(self, order: Indices, max_batches: int) -> int:
        """Find the smallest `max_frames` with which the records fit into so many batches."""

        def fits(frame_limit: int) -> bool:
            return len(self._cut(order, frame_limit)) <= max_batches

        records_per_batch = -(-self._size // max_batches)
        surely_enough = (int(self._lengths.max()) + 1) * records_per_batch
        candidates = range(self._max_frames or 1, surely_enough + 1)
        return candidates[bisect.bisect_left(candidates, True, key=fits)]

    def _even_out(self, batches: list[Indices], world_size: int) -> list[Indices]:
        """Make the number of batches a multiple of the ranks, so that no rank waits for another.

        If single records cannot be halved further, training repeats the last batch. Evaluation must
        not count a record twice, so there some ranks get one batch fewer.
        """
        if self._drop_last:
            return batches[: len(batches) - len(batches) % world_size]
        batches = _halve_largest(batches, len(batches) + -len(batches) % world_size)
        missing = -len(batches) % world_size
        if missing and self._evaluates:
            _log.warning(
                "%d records in batches of one cannot be shared evenly among %d ranks. Combine the "
                "ranks' results after the loop, and not after each batch.",
                len(batches),
                world_size,
            )
            return batches
        return batches + batches[-1:] * missing


class ProcessGroupSampler(BatchSampler):
    """The sampler of `make_loader`, which takes missing ranks from torch's process group.

    That is safe here, because no framework shares out the batches of such a loader again. The ranks
    are looked up on first use, since Lightning starts its group after the loaders have been made.
    """

    def _check_ranks(self) -> None:
        if (self._world_size or 1) > 1 and self._rank is None and not process_group_ranks():
            message = "world_size=%d with no rank and no process group: this gets rank 0's share"
            _log.warning(message, self._world_size)
        if self._world_size:
            super()._check_ranks()

    def _ranks(self) -> Ranks:
        if self._world_size != 1 and (group := process_group_ranks()):
            self._rank = group.rank if self._rank is None else self._rank
            self._world_size = self._world_size or group.world_size
        super()._check_ranks()
        return Ranks(self._rank or 0, self._world_size or 1)


def _halve_largest(batches: list[Indices], count: int) -> list[Indices]:
    """Split the largest batches in two until there are `count`, or until all are single records.

    The halves take the place of their batch. Of equally large batches, the last is split first.
    """
    if len(batches) >= count:
        return batches
    # Python's heap gives its smallest entry, so sizes and starts are negated. A batch's start is
    # the number of records before it.
    heap = []
    start = 0
    for batch in batches:
        heap.append((-len(batch), -start, batch))
        start += len(batch)
    heapq.heapify(heap)

    while len(heap) < count:
        _, minus_start, largest = heap[0]
        if len(largest) == 1:
            break
        first, second = np.array_split(largest, 2)
        heapq.heapreplace(heap, (-len(first), minus_start, first))
        heapq.heappush(heap, (-len(second), minus_start - len(first), second))

    by_start = {-minus_start: batch for _, minus_start, batch in heap}
    return [by_start[start] for start in sorted(by_start)]
