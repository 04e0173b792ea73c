"""From the indices of a batch to the batch, in a worker if there are any."""

import functools
import itertools
import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from featkit._errors import DataError, FeatkitError, UsageError
from featkit._jit.loader import digest_of_source
from featkit._jit.target import current_target
from featkit.training._batch_memory import BatchBuffer, SharedBatchSlots
from featkit.training._batches import PaddedBatch, import_torch
from featkit.training._datasets.base import MOST_STAND_INS, BaseDataset
from featkit.training._datasets.skips import Losses, SkipCollector, tallying
from featkit.training._loaders.base import Loader, LoaderPosition, NoBatch
from featkit.training._loaders.schedules import BatchSchedule
from featkit.training._loaders.workers import (
    LoaderWorkers,
    is_for_evaluation,
    ours_within,
    set_epoch,
    within,
)
from featkit.training._sampler import BatchSampler, joined_ranks
from featkit.training._seeding import plain, seeded_globals


class BatchTask(NamedTuple):
    slot: int  # in the ring, if there is one
    epoch: int
    lap: int
    offset: int
    indices: list[Any]


class FetchedBatch(NamedTuple):
    slot: int
    lap: int
    offset: int
    losses: list[tuple[int, Losses]]  # each after its dataset's place among `ours`
    batch: Any


class BatchFetcher:
    """What the DataLoader sees as its dataset."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None, seed: int) -> None:
        self.dataset, self._collate, self._seed = dataset, collate, seed
        self.ring: SharedBatchSlots | None = None
        self.ring_is_free = False
        self.ours, self._evaluates = ours_within(dataset), is_for_evaluation(dataset)
        self._is_ours = isinstance(dataset, BaseDataset)
        self.makes_arrays = not collate and self._is_ours and not dataset._options.tensors
        for part in within(dataset):
            is_subset = isinstance(part, import_torch().utils.data.Subset)
            if is_subset and any(x._selection.shares for x in ours_within(part)):
                raise UsageError(
                    "with weights, an index is another record in each epoch, so a Subset would "
                    "get those that were split off",
                    "Split the lists, and make a dataset of each share.",
                )

    def _examples(self, indices: list[Any], room: BatchBuffer | None = None) -> Any:
        dataset = self.dataset
        if self._is_ours and type(dataset).__getitems__ is BaseDataset.__getitems__:
            return dataset._fetch(indices, room)
        if getattr(dataset, "__getitems__", None):
            return dataset.__getitems__(indices)
        return [dataset[index] for index in indices]

    def _if_sound(self, index: Any, tally: SkipCollector) -> list[Any]:
        before, examples = tally.stand_ins, self._examples([index])
        return list(examples) if tally.stand_ins == before else []

    def _stand_in(self, index: int, tally: SkipCollector) -> list[Any]:
        """By the outermost indices, so that it never comes from beyond a Subset."""
        size = len(self.dataset)
        for step in range(1, min(size, MOST_STAND_INS)):
            if found := self._if_sound((index + step) % size, tally):
                return found
        _, error = tally.losses[-1][1][-1]
        cause = f"no sound record is left to stand in for a bad one: {error.message}"
        raise DataError(cause, error.hint)

    def _batch(self, task: BatchTask, tally: SkipCollector) -> Any:
        ring = self.ring
        room = BatchBuffer(ring.memory(task.slot) if ring else None)
        tally.epoch = task.epoch  # By this a dataset knows that the next call is the loader's.
        set_epoch(self.dataset, task.epoch)
        if self._is_ours:
            self.dataset._counter.lap = task.lap
        examples = self._examples(task.indices, room if self.makes_arrays else None)
        if tally.stand_ins:  # Only one by one can it be told which they are.
            examples = [x for index in task.indices for x in self._if_sound(index, tally)]
            if not examples:
                if self._evaluates:
                    return NoBatch
                examples = self._stand_in(task.indices[0], tally)
        if self._collate:
            return self._collate(examples)
        if not (self.makes_arrays and all(type(example) is dict for example in examples)):
            return PaddedBatch(examples, tensors=True)
        batch = room.collate(examples)
        return (ring and ring.put(task.slot, batch)) or batch._as_tensors()

    def __getitem__(self, task: BatchTask) -> FetchedBatch:
        purpose = self._seed, "batch", task.epoch, task.offset, task.indices[0]
        with tallying() as tally, seeded_globals(*purpose):
            try:
                batch = self._batch(task, tally)
            except StopIteration as error:  # It would pass for the end of the epoch.
                raise RuntimeError("loading a batch raised StopIteration") from error
            except FeatkitError as error:  # torch would wrap it in the worker's traceback.
                batch = error
        places, sent = {id(x): place for place, x in enumerate(self.ours)}, []
        for dataset, losses in tally.losses:
            if id(dataset) in places:
                sent.append((places[id(dataset)], losses))
            else:  # The main process would not find it.
                dataset._account(losses)
        return FetchedBatch(task.slot, task.lap, task.offset, sent, batch)


# MERGED: The loader of a map-style dataset: whole batches are the tasks of torch's DataLoader.


_log = logging.getLogger(__name__)


def as_it_is(batch: Any) -> Any:
    return batch


class MapLoader(Loader):
    def __init__(
        self,
        dataset: Any,
        nominal_epoch: int | None,
        schedule: BatchSchedule,
        fetcher: BatchFetcher,
        options: dict[str, Any],
    ) -> None:
        super().__init__(dataset, nominal_epoch)
        may_be_empty = self._evaluates and not getattr(schedule.sampler, "_drop_last", True)
        self._schedule, self._tasks = schedule, _TaskSampler(schedule, nominal_epoch, may_be_empty)
        own = {"batch_size": None, "sampler": self._tasks, "collate_fn": as_it_is}
        self._workers = LoaderWorkers(fetcher, dict(**own, **options))

    def __len__(self) -> int:
        return self._nominal or self._schedule.count(self._place.lap)

    def _use_version(self, version: int) -> None:
        super()._use_version(version)
        if isinstance(sampler := self._schedule.sampler, BatchSampler):
            sampler._keeps_count = version >= 3

    def _open(self) -> Iterator[tuple[int, int, Any]]:
        inner, fetcher = self._workers.loader, self._workers.loader.dataset
        if inner.num_workers and isinstance(self.dataset, BaseDataset):
            current_target(), digest_of_source()  # Else each worker would, in every epoch.
        # torch's thread for pinning would get a batch before it is out of its slot.
        wants_ring = fetcher.makes_arrays and inner.num_workers and not inner.pin_memory
        # Workers of an abandoned epoch may still be writing to their ring. Persistent ones are
        # waited for, and could not get a new one anyway.
        is_fit = fetcher.ring_is_free and fetcher.ring and not fetcher.ring.retired
        if wants_ring and not (is_fit or self._workers.are_kept):
            try:
                fetcher.ring = SharedBatchSlots(inner.num_workers * inner.prefetch_factor + 2)
            except OSError:  # Address space is limited here.
                fetcher.ring = None
        if fetcher.ring:
            fetcher.ring.reclaim()
        self._tasks.place, self._tasks.ring, fetcher.ring_is_free = self._place, fetcher.ring, False
        return _unwrapped(self._workers.one_pass(), fetcher)

    @functools.cached_property
    def _data(self) -> Any:
        dataset = self.dataset
        return (
            dataset._fingerprint() if isinstance(dataset, BaseDataset) else type(dataset).__name__
        )

    @functools.cached_property
    def _of_datasets(self) -> dict[str, Any]:
        ours, found = self._workers.loader.dataset.ours, dict[str, Any]()
        for number, dataset in enumerate(ours):
            whose = f" of dataset {number}" if len(ours) > 1 else ""
            found |= {f"{name}{whose}": x for name, x in dataset._settings().items()}
        return found

    def _settings(self) -> dict[str, Any]:
        named = {"looped_nominal_epoch": self._nominal} | self._schedule.named_settings()
        return {name: plain(x) for name, x in (named | self._of_datasets).items()}

    def _identity(self) -> list[Any]:
        size = len(self.dataset) if hasattr(self.dataset, "__len__") else None
        facts = [self._data, size, self._nominal, *self._schedule.settings()]
        return list(map(plain, facts))


def _unwrapped(
    results: Generator[FetchedBatch], fetcher: BatchFetcher
) -> Iterator[tuple[int, int, Any]]:
    ring = fetcher.ring
    with closing(results):  # An error's traceback would keep the workers, as part of a cycle.
        for slot, lap, offset, losses, batch in results:
            for place, own in losses:
                fetcher.ours[place]._account(own)
            if batch is NoBatch and joined_ranks():
                _log.warning(
                    "batch %d has only bad records, so this rank gets one batch fewer. Combine "
                    "the ranks' results after the loop, and not after each batch.",
                    offset,
                )
            if isinstance(batch, FeatkitError):
                raise batch
            yield lap, offset, ring.take(slot, batch) if ring else batch
    fetcher.ring_is_free = True


class _TaskSampler:
    """What the DataLoader sees as its sampler."""

    def __init__(
        self, schedule: BatchSchedule, nominal_epoch: int | None, may_be_empty: bool = False
    ) -> None:
        self._schedule, self._nominal, self.place = schedule, nominal_epoch, LoaderPosition()
        self._may_be_empty = may_be_empty
        self.ring: SharedBatchSlots | None = None

    def __iter__(self) -> Iterator[BatchTask]:
        place, nominal = self.place, self._nominal
        served = itertools.count(place.position)
        for lap in itertools.count(place.lap) if nominal else [place.lap]:
            offset = place.offset if lap == place.lap else 0
            for indices in self._schedule.batches(lap, offset):
                turn = next(served)
                epoch = place.epoch + (turn // nominal if nominal else 0)
                yield BatchTask(self.ring.claim() if self.ring else 0, epoch, lap, offset, indices)
                offset += 1
            # A rank may get none of the few records of a test set.
            if not offset and (nominal or not self._may_be_empty):
                raise DataError(
                    "there is not one batch in the data", "Lower batch_size, or keep the last."
                )
