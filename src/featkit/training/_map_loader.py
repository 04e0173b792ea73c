"""The loader of a map-style dataset: whole batches are the tasks of torch's DataLoader."""

import functools
import itertools
import logging
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

from featkit._errors import DataError, FeatkitError
from featkit._native.loader import digest_of_source
from featkit._native.target import current_target
from featkit.training._base import Dataset
from featkit.training._fetcher import Fetched, Fetcher, Task
from featkit.training._resumable import Loader, NoBatch, Place
from featkit.training._ring import Ring
from featkit.training._sampler import BatchSampler, joined_ranks
from featkit.training._schedules import Schedule
from featkit.training._seeding import plain
from featkit.training._workers import Workers

_log = logging.getLogger(__name__)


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
        may_be_empty = self._evaluates and not getattr(schedule.sampler, "_drop_last", True)
        self._schedule, self._tasks = schedule, _Tasks(schedule, nominal_epoch, may_be_empty)
        own = {"batch_size": None, "sampler": self._tasks, "collate_fn": as_it_is}
        self._workers = Workers(fetcher, dict(**own, **options))

    def __len__(self) -> int:
        return self._nominal or self._schedule.count(self._place.lap)

    def _use_version(self, version: int) -> None:
        super()._use_version(version)
        if isinstance(sampler := self._schedule.sampler, BatchSampler):
            sampler._keeps_count = version >= 3

    def _open(self) -> Iterator[tuple[int, int, Any]]:
        inner, fetcher = self._workers.loader, self._workers.loader.dataset
        if inner.num_workers and isinstance(self.dataset, Dataset):
            current_target(), digest_of_source()  # Else each worker would, in every epoch.
        # torch's thread for pinning would get a batch before it is out of its slot.
        wants_ring = fetcher.makes_arrays and inner.num_workers and not inner.pin_memory
        # Workers of an abandoned epoch may still be writing to their ring. Persistent ones are
        # waited for, and could not get a new one anyway.
        is_fit = fetcher.ring_is_free and fetcher.ring and not fetcher.ring.retired
        if wants_ring and not (is_fit or self._workers.are_kept):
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


def _unwrapped(results: Generator[Fetched], fetcher: Fetcher) -> Iterator[tuple[int, int, Any]]:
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


class _Tasks:
    """What the DataLoader sees as its sampler."""

    def __init__(
        self, schedule: Schedule, nominal_epoch: int | None, may_be_empty: bool = False
    ) -> None:
        self._schedule, self._nominal, self.place = schedule, nominal_epoch, Place()
        self._may_be_empty = may_be_empty
        self.ring: Ring | None = None

    def __iter__(self) -> Iterator[Task]:
        place, nominal = self.place, self._nominal
        served = itertools.count(place.position)
        for lap in itertools.count(place.lap) if nominal else [place.lap]:
            offset = place.offset if lap == place.lap else 0
            for indices in self._schedule.batches(lap, offset):
                turn = next(served)
                epoch = place.epoch + (turn // nominal if nominal else 0)
                yield Task(self.ring.claim() if self.ring else 0, epoch, lap, offset, indices)
                offset += 1
            # A rank may get none of the few records of a test set.
            if not offset and (nominal or not self._may_be_empty):
                raise DataError(
                    "there is not one batch in the data", "Lower batch_size, or keep the last."
                )
