"""The loader of a map-style dataset, which is one that takes indices.

torch's DataLoader is used only as an ordered pool of workers, whose unit of work is a whole batch:

    _TaskSampler    its sampler, in the main process. Turns the schedule into `BatchTask`s
    BatchFetcher    its dataset, in a worker. Turns a task into a `FetchedBatch`
    _receive        in the main process again. Counts skipped records, and unpacks the batch

Each task carries its epoch and its place. So a worker has no state that could go stale, and the
loader can start at any batch.
"""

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
from featkit.training._datasets.base import (
    BaseDataset,
    featkit_datasets_in,
    is_for_evaluation,
    set_epoch_through_wrappers,
    walk_wrappers,
)
from featkit.training._datasets.skips import (
    MAX_STAND_IN_TRIES,
    SkipCollector,
    SkippedRecord,
    collecting_skips,
    no_stand_in_error,
)
from featkit.training._loaders.base import (
    Loader,
    LoaderProgress,
    LoaderWorkers,
    NoBatch,
    NumberedBatch,
    no_collation,
)
from featkit.training._loaders.schedules import BatchSchedule
from featkit.training._sampler import BatchSampler, process_group_ranks
from featkit.training._seeding import as_python_value, seeded_globals

_log = logging.getLogger(__name__)


class BatchTask(NamedTuple):
    slot: int  # of the shared memory, if that is used
    epoch: int
    lap: int
    offset: int
    indices: list[Any]


class FetchedBatch(NamedTuple):
    slot: int
    lap: int
    offset: int
    skips: list[tuple[int, list[SkippedRecord]]]  # by place in `BatchFetcher.featkit_datasets`
    batch: Any  # or `NoBatch`, a `BatchInSlot`, or the FeatkitError that loading raised


class MapLoader(Loader):
    def __init__(
        self,
        dataset: Any,
        nominal_epoch: int | None,
        schedule: BatchSchedule,
        fetcher: "BatchFetcher",
        options: dict[str, Any],
    ) -> None:
        super().__init__(dataset, nominal_epoch)
        self._schedule = schedule
        self._fetcher = fetcher
        # A rank may get none of the few records of a test set.
        may_be_empty = self._evaluates and not getattr(schedule.sampler, "_drop_last", True)
        self._tasks = _TaskSampler(schedule, nominal_epoch, may_be_empty)
        options = dict(batch_size=None, sampler=self._tasks, collate_fn=no_collation, **options)
        self._workers = LoaderWorkers(fetcher, options)

    def __len__(self) -> int:
        return self._nominal_epoch or self._schedule.batch_count(self._progress.lap)

    def _open_batches(self) -> Iterator[NumberedBatch]:
        if self._workers.data_loader.num_workers and isinstance(self.dataset, BaseDataset):
            # Both are cached. Without these calls, each worker would make them in every epoch.
            current_target()
            digest_of_source()
        self._prepare_slots()
        self._tasks.start = self._progress
        self._tasks.slots = self._fetcher.slots
        return _receive(self._workers.one_pass(), self._fetcher)

    def _prepare_slots(self) -> None:
        """Give the fetcher shared memory for the next pass, if its batches can be built there."""
        data_loader = self._workers.data_loader
        fetcher = self._fetcher
        # torch's thread for pinning would get a batch before it has been unpacked from its slot.
        wants_slots = fetcher.uses_buffer and data_loader.num_workers and not data_loader.pin_memory
        # The workers of an abandoned pass may still be writing to their slots. Persistent workers
        # are waited for, and could not be given new memory anyway.
        is_reusable = fetcher.slots and fetcher.has_finished_pass and not fetcher.slots.retired
        if wants_slots and not (is_reusable or self._workers.are_kept):
            prefetched = data_loader.num_workers * data_loader.prefetch_factor
            try:
                fetcher.slots = SharedBatchSlots(prefetched + 2)
            except OSError:  # Address space is limited here, so batches take torch's way.
                fetcher.slots = None
        if fetcher.slots:
            fetcher.slots.drop_claims()
        fetcher.has_finished_pass = False

    def _use_state_version(self, version: int) -> None:
        super()._use_state_version(version)
        if isinstance(self._schedule.sampler, BatchSampler):
            self._schedule.sampler._keeps_count = version >= 3

    def _identity(self) -> list[object]:
        size = len(self.dataset) if hasattr(self.dataset, "__len__") else None
        facts = [self._dataset_identity, size, self._nominal_epoch, *self._schedule.identity()]
        return list(map(as_python_value, facts))

    def _named_settings(self) -> dict[str, object]:
        settings = {
            "looped_nominal_epoch": self._nominal_epoch,
            **self._schedule.named_settings(),
            **self._dataset_settings,
        }
        return {name: as_python_value(value) for name, value in settings.items()}

    # These two read files, and a program may save a state after every batch.

    @functools.cached_property
    def _dataset_identity(self) -> int | str:
        if isinstance(self.dataset, BaseDataset):
            return self.dataset._fingerprint()
        return type(self.dataset).__name__

    @functools.cached_property
    def _dataset_settings(self) -> dict[str, object]:
        datasets = self._fetcher.featkit_datasets
        settings: dict[str, object] = {}
        for number, dataset in enumerate(datasets):
            suffix = f" of dataset {number}" if len(datasets) > 1 else ""
            settings |= {name + suffix: value for name, value in dataset._named_settings().items()}
        return settings


class _TaskSampler:
    """Yields the tasks from `start` on: to the end of that lap, or with nominal epochs for ever."""

    def __init__(
        self, schedule: BatchSchedule, nominal_epoch: int | None, may_be_empty: bool = False
    ) -> None:
        self._schedule = schedule
        self._nominal_epoch = nominal_epoch
        self._may_be_empty = may_be_empty
        # The loader sets these before each pass.
        self.start = LoaderProgress()
        self.slots: SharedBatchSlots | None = None

    def __iter__(self) -> Iterator[BatchTask]:
        start = self.start
        nominal_epoch = self._nominal_epoch
        position = start.position  # It runs on past the end of a nominal epoch.
        laps = itertools.count(start.lap) if nominal_epoch else [start.lap]
        for lap in laps:
            offset = start.offset if lap == start.lap else 0
            for indices in self._schedule.batches(lap, offset):
                epoch = start.epoch + (position // nominal_epoch if nominal_epoch else 0)
                slot = self.slots.claim() if self.slots else 0
                yield BatchTask(slot, epoch, lap, offset, indices)
                position += 1
                offset += 1
            if not offset and (nominal_epoch or not self._may_be_empty):
                hint = "Lower batch_size, or keep the last."
                raise DataError("there is not one batch in the data", hint)


class BatchFetcher:
    """Loads and collates the batch of a task, in a worker if there are any."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None, seed: int) -> None:
        _refuse_subset_of_weighted(dataset)
        self.dataset = dataset
        self.featkit_datasets = featkit_datasets_in(dataset)
        self._collate = collate
        self._seed = seed
        self._evaluates = is_for_evaluation(dataset)
        self._is_unwrapped = isinstance(dataset, BaseDataset)
        # Whether the items are NumPy arrays, which a `BatchBuffer` collates.
        self.uses_buffer = not collate and self._is_unwrapped and not dataset._options.tensors
        self.slots: SharedBatchSlots | None = None
        self.has_finished_pass = False  # so that no worker can be writing to the slots

    def __getitem__(self, task: BatchTask) -> FetchedBatch:
        # The globals are seeded for the sake of a foreign dataset, or of the user's `collate_fn`.
        purpose = self._seed, "batch", task.epoch, task.offset, task.indices[0]
        with collecting_skips(task.epoch) as collector, seeded_globals(*purpose):
            try:
                batch = self._make_batch(task, collector)
            except StopIteration as error:  # It would pass for the end of the epoch.
                raise RuntimeError("loading a batch raised StopIteration") from error
            except FeatkitError as error:  # torch would wrap it in the worker's traceback.
                batch = error
        return FetchedBatch(task.slot, task.lap, task.offset, self._skips_to_send(collector), batch)

    def _make_batch(self, task: BatchTask, collector: SkipCollector) -> Any:
        buffer = BatchBuffer(self.slots.memory(task.slot) if self.slots else None)
        set_epoch_through_wrappers(self.dataset, task.epoch)
        if self._is_unwrapped:
            self.dataset._epoch_counter.lap = task.lap

        examples = self._load(task.indices, buffer if self.uses_buffer else None)
        if collector.stand_ins:  # Only loading them one by one shows which are the stand-ins.
            examples = [x for index in task.indices for x in self._load_if_valid(index, collector)]
            if not examples:
                if self._evaluates:
                    return NoBatch
                examples = self._load_stand_in(task.indices[0], collector)

        if self._collate:
            return self._collate(examples)
        if not (self.uses_buffer and all(type(example) is dict for example in examples)):
            return PaddedBatch(examples, tensors=True)
        batch = buffer.collate(examples)
        in_slot = self.slots.pack(task.slot, batch) if self.slots else None
        return in_slot or batch._as_tensors()

    def _load(self, indices: list[Any], buffer: BatchBuffer | None = None) -> Any:
        dataset = self.dataset
        if self._is_unwrapped and type(dataset).__getitems__ is BaseDataset.__getitems__:
            return dataset._get_batch(indices, buffer)
        if getattr(dataset, "__getitems__", None):
            return dataset.__getitems__(indices)
        return [dataset[index] for index in indices]

    def _load_if_valid(self, index: Any, collector: SkipCollector) -> list[Any]:
        """Return a list of the one example, or an empty list if its record is bad."""
        stand_ins_before = collector.stand_ins
        examples = self._load([index])
        return list(examples) if collector.stand_ins == stand_ins_before else []

    def _load_stand_in(self, bad_index: int, collector: SkipCollector) -> list[Any]:
        """Load the next valid example. Unlike the dataset's choice, it is within any Subset."""
        size = len(self.dataset)
        for step in range(1, min(size, MAX_STAND_IN_TRIES)):
            if examples := self._load_if_valid((bad_index + step) % size, collector):
                return examples
        _, skipped = collector.skips[-1]
        raise no_stand_in_error(skipped[-1])

    def _skips_to_send(self, collector: SkipCollector) -> list[tuple[int, list[SkippedRecord]]]:
        """Name each skip's dataset by a number, since the main process has other objects."""
        numbers = {id(dataset): number for number, dataset in enumerate(self.featkit_datasets)}
        skips = []
        for dataset, skipped in collector.skips:
            if id(dataset) in numbers:
                skips.append((numbers[id(dataset)], skipped))
            else:  # A wrapper of the user's hides it from the main process, so it counts here.
                dataset._count_skips(skipped)
        return skips


def _refuse_subset_of_weighted(dataset: Any) -> None:
    subset_class = import_torch().utils.data.Subset
    for part in walk_wrappers(dataset):
        if not isinstance(part, subset_class):
            continue
        if any(inner._selection.shares for inner in featkit_datasets_in(part)):
            raise UsageError(
                "with weights, an index is another record in each epoch, so a Subset would "
                "get those that were split off",
                "Split the lists, and make a dataset of each share.",
            )


def _receive(results: Generator[FetchedBatch], fetcher: BatchFetcher) -> Iterator[NumberedBatch]:
    """Yield the batches that the workers have fetched, or raise their errors."""
    slots = fetcher.slots
    with closing(results):  # An error's traceback would keep the workers, as part of a cycle.
        for slot, lap, offset, skips, batch in results:
            for number, skipped in skips:
                fetcher.featkit_datasets[number]._count_skips(skipped)
            if batch is NoBatch and process_group_ranks():
                _log.warning(
                    "batch %d has only bad records, so this rank gets one batch fewer. Combine "
                    "the ranks' results after the loop, and not after each batch.",
                    offset,
                )
            if isinstance(batch, FeatkitError):
                raise batch
            yield NumberedBatch(lap, offset, slots.unpack(slot, batch) if slots else batch)
    fetcher.has_finished_pass = True
