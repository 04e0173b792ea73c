"""The loader of a map-style dataset: whole batches are the tasks of torch's DataLoader."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from featkit._errors import DataError, FeatkitError
from featkit.training._batches import PaddedBatch, import_torch
from featkit.training._dataset import FeatureDataset
from featkit.training._resumable import Loader, Place
from featkit.training._ring import Parcel, Ring
from featkit.training._schedules import Schedule
from featkit.training._seeding import plain, seeded_globals


class _Task(NamedTuple):
    turn: int
    epoch: int
    lap: int
    offset: int
    indices: list[Any]


class Fetcher:
    """What the DataLoader sees as its dataset: from a task to a whole batch."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None, seed: int) -> None:
        self._dataset, self._collate, self._seed = dataset, collate, seed
        self.ring: Ring | None = None
        self.ring_is_free = False
        self.makes_arrays = (
            not collate and isinstance(dataset, FeatureDataset) and not dataset._tensors
        )

    def _batch(self, task: _Task, examples: list[Any]) -> Any:
        if self._collate:
            return self._collate(examples)
        if not self.ring:
            return PaddedBatch(examples, tensors=True)
        batch = PaddedBatch(examples)
        return self.ring.put(task.turn, batch) or batch._as_tensors()

    def __getitem__(self, task: _Task) -> tuple[int, int, Any]:
        dataset = self._dataset
        try:
            _set_epoch(dataset, task.epoch)
            with seeded_globals(self._seed, "batch", task.epoch, task.offset, task.indices[0]):
                if getattr(dataset, "__getitems__", None):
                    examples = dataset.__getitems__(task.indices)
                else:
                    examples = [dataset[index] for index in task.indices]
                return task.lap, task.offset, self._batch(task, examples)
        except StopIteration as error:  # It would pass for the end of the epoch.
            raise RuntimeError("loading a batch raised StopIteration") from error
        except FeatkitError as error:  # torch would wrap it in the worker's traceback.
            return task.lap, task.offset, error


def _set_epoch(dataset: Any, epoch: int) -> None:
    """Also through torch's Subset and ConcatDataset."""
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    elif hasattr(dataset, "dataset"):
        _set_epoch(dataset.dataset, epoch)
    else:
        for part in getattr(dataset, "datasets", ()):
            _set_epoch(part, epoch)


def as_it_is(batch: Any) -> Any:
    return batch


class MapLoader(Loader):
    def __init__(
        self,
        dataset: Any,
        nominal_epoch: int | None,
        schedule: Schedule,
        fetcher: Fetcher,
        options: dict[str, Any],
    ) -> None:
        super().__init__(dataset, nominal_epoch)
        self._schedule, self._tasks = schedule, _Tasks(schedule, nominal_epoch)
        self._inner = import_torch().utils.data.DataLoader(
            fetcher, batch_size=None, sampler=self._tasks, collate_fn=as_it_is, **options
        )

    def __len__(self) -> int:
        return self._nominal or self._schedule.count(self._place.lap)

    def _open(self) -> Iterator[tuple[int, int, Any]]:
        self._tasks.place = self._place
        inner, fetcher = self._inner, self._inner.dataset
        # torch's thread for pinning would get a batch before it is out of its slot.
        wants_ring = fetcher.makes_arrays and inner.num_workers and not inner.pin_memory
        # Workers of an abandoned epoch may still be writing to their ring. Persistent ones are
        # waited for, and could not get a new one anyway.
        if wants_ring and not fetcher.ring_is_free:
            try:
                fetcher.ring = Ring(inner.num_workers * inner.prefetch_factor + 2)
            except OSError:  # Address space is limited here.
                fetcher.ring = None
        fetcher.ring_is_free = inner.persistent_workers
        return _unwrapped(iter(inner), fetcher)

    @functools.cached_property
    def _data(self) -> Any:
        dataset = self.dataset
        return (
            dataset._fingerprint()
            if isinstance(dataset, FeatureDataset)
            else type(dataset).__name__
        )

    def _identity(self) -> list[Any]:
        size = len(self.dataset) if hasattr(self.dataset, "__len__") else None
        facts = [self._data, size, self._nominal, *self._schedule.settings()]
        return list(map(plain, facts))


def _unwrapped(
    results: Iterator[tuple[int, int, Any]], fetcher: Fetcher
) -> Iterator[tuple[int, int, Any]]:
    ring = fetcher.ring
    for lap, offset, batch in results:
        if isinstance(batch, FeatkitError):
            raise batch
        if ring and isinstance(batch, Parcel):
            batch = ring.take(batch)._as_tensors()
        yield lap, offset, batch
    fetcher.ring_is_free = True


class _Tasks:
    """What the DataLoader sees as its sampler."""

    def __init__(self, schedule: Schedule, nominal_epoch: int | None) -> None:
        self._schedule, self._nominal, self.place = schedule, nominal_epoch, Place()

    def __iter__(self) -> Iterator[_Task]:
        place, nominal = self.place, self._nominal
        served = itertools.count(place.position)
        for lap in itertools.count(place.lap) if nominal else [place.lap]:
            offset = place.offset if lap == place.lap else 0
            for indices in self._schedule.batches(lap, offset):
                turn = next(served)
                epoch = place.epoch + (turn // nominal if nominal else 0)
                yield _Task(turn, epoch, lap, offset, indices)
                offset += 1
            if not offset:
                raise DataError(
                    "there is not one batch in the data", "Lower batch_size, or keep the last."
                )
