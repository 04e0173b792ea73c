"""The loader of a map-style dataset: whole batches are the tasks of torch's DataLoader."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from featkit._errors import DataError, FeatkitError
from featkit._native.loader import digest_of_source
from featkit._native.target import current_target
from featkit.training._base import Dataset, Losses
from featkit.training._batches import PaddedBatch
from featkit.training._resumable import Loader, Place
from featkit.training._ring import Ring
from featkit.training._room import Room
from featkit.training._schedules import Schedule
from featkit.training._seeding import plain, seeded_globals
from featkit.training._workers import Workers, set_epoch


class _Task(NamedTuple):
    slot: int  # in the ring, if there is one
    epoch: int
    lap: int
    offset: int
    indices: list[Any]


class Fetcher:
    """What the DataLoader sees as its dataset: from a task to a whole batch."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None, seed: int) -> None:
        self.dataset, self._collate, self._seed = dataset, collate, seed
        self.ring: Ring | None = None
        self.ring_is_free = False
        self._is_ours = isinstance(dataset, Dataset)
        self.makes_arrays = not collate and self._is_ours and not dataset._options.tensors

    def _batch(self, task: _Task, losses: Losses) -> Any:
        dataset, ring = self.dataset, self.ring
        room = Room(ring.memory(task.slot) if ring else None)
        set_epoch(dataset, task.epoch)
        if self._is_ours:
            dataset._lap = task.lap
            examples = dataset._fetch(task.indices, losses, room if self.makes_arrays else None)
        elif getattr(dataset, "__getitems__", None):
            examples = dataset.__getitems__(task.indices)
        else:
            examples = [dataset[index] for index in task.indices]
        if self._collate:
            return self._collate(examples)
        if not (self.makes_arrays and all(type(example) is dict for example in examples)):
            return PaddedBatch(examples, tensors=True)
        batch = room.collate(examples)
        return (ring and ring.put(task.slot, batch)) or batch._as_tensors()

    def __getitem__(self, task: _Task) -> tuple[int, int, int, Losses, Any]:
        losses: Losses = []
        try:
            with seeded_globals(self._seed, "batch", task.epoch, task.offset, task.indices[0]):
                batch = self._batch(task, losses)
        except StopIteration as error:  # It would pass for the end of the epoch.
            raise RuntimeError("loading a batch raised StopIteration") from error
        except FeatkitError as error:  # torch would wrap it in the worker's traceback.
            batch = error
        return task.slot, task.lap, task.offset, losses, batch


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
        own = {"batch_size": None, "sampler": self._tasks, "collate_fn": as_it_is}
        self._workers = Workers(fetcher, dict(**own, **options))

    def __len__(self) -> int:
        return self._nominal or self._schedule.count(self._place.lap)

    def _open(self) -> Iterator[tuple[int, int, Any]]:
        inner, fetcher = self._workers.loader, self._workers.loader.dataset
        if inner.num_workers and isinstance(self.dataset, Dataset):
            current_target(), digest_of_source()  # Else each worker would, in every epoch.
        # torch's thread for pinning would get a batch before it is out of its slot.
        wants_ring = fetcher.makes_arrays and inner.num_workers and not inner.pin_memory
        # Workers of an abandoned epoch may still be writing to their ring. Persistent ones are
        # waited for, and could not get a new one anyway.
        if wants_ring and not (fetcher.ring_is_free or self._workers.are_kept):
            try:
                fetcher.ring = Ring(inner.num_workers * inner.prefetch_factor + 2)
            except OSError:  # Address space is limited here.
                fetcher.ring = None
        if fetcher.ring:
            fetcher.ring.reclaim()
        self._tasks.place, self._tasks.ring, fetcher.ring_is_free = self._place, fetcher.ring, False
        return _unwrapped(self._workers.one_pass(), fetcher)

    @functools.cached_property
    def _data(self) -> Any:
        dataset = self.dataset
        return dataset._fingerprint() if isinstance(dataset, Dataset) else type(dataset).__name__

    def _identity(self) -> list[Any]:
        size = len(self.dataset) if hasattr(self.dataset, "__len__") else None
        facts = [self._data, size, self._nominal, *self._schedule.settings()]
        return list(map(plain, facts))


def _unwrapped(
    results: Generator[tuple[int, int, int, Losses, Any]], fetcher: Fetcher
) -> Iterator[tuple[int, int, Any]]:
    ring = fetcher.ring
    with closing(results):  # An error's traceback would keep the workers, as part of a cycle.
        for slot, lap, offset, losses, batch in results:
            if losses:
                fetcher.dataset._account(losses)
            if isinstance(batch, FeatkitError):
                raise batch
            yield lap, offset, ring.take(slot, batch) if ring else batch
    fetcher.ring_is_free = True


class _Tasks:
    """What the DataLoader sees as its sampler."""

    def __init__(self, schedule: Schedule, nominal_epoch: int | None) -> None:
        self._schedule, self._nominal, self.place = schedule, nominal_epoch, Place()
        self.ring: Ring | None = None

    def __iter__(self) -> Iterator[_Task]:
        place, nominal = self.place, self._nominal
        served = itertools.count(place.position)
        for lap in itertools.count(place.lap) if nominal else [place.lap]:
            offset = place.offset if lap == place.lap else 0
            for indices in self._schedule.batches(lap, offset):
                turn = next(served)
                epoch = place.epoch + (turn // nominal if nominal else 0)
                yield _Task(self.ring.claim() if self.ring else 0, epoch, lap, offset, indices)
                offset += 1
            if not offset:
                raise DataError(
                    "there is not one batch in the data", "Lower batch_size, or keep the last."
                )
