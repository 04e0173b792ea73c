"""torch's DataLoader, with a place in the data that can be saved and gone back to."""

import copy
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from featkit.errors import DataError, FeatkitError, UsageError
from featkit.training.batches import PaddedBatch, import_torch
from featkit.training.dataset import FeatureDataset
from featkit.training.ring import Parcel, Ring
from featkit.training.schedules import Schedule
from featkit.training.seeding import plain, seeded_globals

STATE_VERSION = 1


@dataclass(frozen=True)
class _Place:
    epoch: int = 0
    position: int = 0  # batches served in this epoch
    lap: int = 0  # passes over the data; the epoch, unless epochs are nominal
    offset: int = 0  # batches served in this lap


class Loader:
    """Iterating serves the rest of the current epoch."""

    def __init__(self, dataset: Any, nominal_epoch: int | None) -> None:
        self.dataset, self._nominal = dataset, nominal_epoch
        self.reset()

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration serves, from 0."""
        return self._place.epoch

    @property
    def position(self) -> int:
        """How many batches of it have been served."""
        return self._place.position

    @property
    def drained(self) -> bool:
        """Whether an epoch has just ended, and no batch of the next has been served."""
        return self._place.epoch > 0 and not self._place.position

    def reset(self) -> None:
        """Go back to the start of epoch 0."""
        self._go_to(_Place())

    def _go_to(self, place: _Place) -> None:
        self._place = place
        self._stream: Iterator[tuple[int, int, Any]] | None = None

    def _open(self) -> Iterator[tuple[int, int, Any]]:
        """(lap, offset, batch) from the current place: to the lap's end, or for ever if nominal."""
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        while self._place.position != self._nominal:
            # Kept between epochs, so that nominal ones lose neither workers nor their prefetch.
            self._stream = self._stream or self._open()
            try:
                lap, offset, batch = next(self._stream)
            except StopIteration:
                self._go_to(replace(self._place, lap=self._place.lap + 1, offset=0))
                break
            except BaseException:
                self._stream = None  # Going on opens the data again, at this batch if it can.
                raise
            self._place = _Place(self.epoch, self.position + 1, lap, offset + 1)
            yield batch
        self._place = replace(self._place, epoch=self.epoch + 1, position=0)

    def _identity(self) -> list[Any]:
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers and strings. It counts the batches that were served, not those fetched."""
        return {"version": STATE_VERSION, "identity": self._identity(), **asdict(self._place)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.get("version") != STATE_VERSION:
            raise UsageError(f"this is no state of a loader of version {STATE_VERSION}")
        try:
            identity = list(state["identity"])
            counts = [operator.index(state[name]) for name in asdict(_Place())]
        except (KeyError, TypeError) as error:
            raise UsageError(f"this state is damaged: {type(error).__name__}: {error}") from None
        if identity != self._identity():
            raise UsageError(
                "this state is from other data, or from other settings of the batches",
                "Only the workers and the rank may differ. To start afresh, do not load it.",
            )
        place = _Place(*counts)
        if not all(0 <= n < 2**63 for n in counts) or place.position > (self._nominal or math.inf):
            raise UsageError("this state is damaged: no loader comes to such a place")
        self._go_to(place)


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
        self._ring_is_free = False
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
        if wants_ring and not self._ring_is_free:
            try:
                fetcher.ring = Ring(inner.num_workers * inner.prefetch_factor + 2)
            except OSError:  # Address space is limited here.
                fetcher.ring = None
        self._ring_is_free = inner.persistent_workers
        yield from _unwrapped(iter(inner), fetcher.ring)
        self._ring_is_free = True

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
    results: Iterator[tuple[int, int, Any]], ring: Ring | None
) -> Iterator[tuple[int, int, Any]]:
    for lap, offset, batch in results:
        if isinstance(batch, FeatkitError):
            raise batch
        if ring and isinstance(batch, Parcel):
            batch = ring.take(batch)._as_tensors()
        yield lap, offset, batch


class _Tasks:
    """What the DataLoader sees as its sampler."""

    def __init__(self, schedule: Schedule, nominal_epoch: int | None) -> None:
        self._schedule, self._nominal, self.place = schedule, nominal_epoch, _Place()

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


class IterableLoader(Loader):
    def __init__(self, dataset: Any, nominal_epoch: int | None, options: dict[str, Any]) -> None:
        self._start = (
            copy.deepcopy(dataset.state_dict()) if hasattr(dataset, "state_dict") else None
        )
        super().__init__(dataset, nominal_epoch)
        self._inner = import_torch().utils.data.DataLoader(dataset, **options)

    def reset(self) -> None:
        super().reset()
        if self._start is not None:
            self.dataset.load_state_dict(copy.deepcopy(self._start))

    def __len__(self) -> int:
        return self._nominal or len(self._inner)

    def _open(self) -> Iterator[tuple[int, int, Any]]:
        place = self._place
        if place.offset and not self._keeps_place:
            raise UsageError(
                "after an error, this iterable dataset would serve its first batches again",
                "Call reset(), or read the pack with FeatureDataset, which can go on.",
            )
        for lap in itertools.count(place.lap) if self._nominal else [place.lap]:
            offset = place.offset if lap == place.lap else 0
            if hasattr(self.dataset, "set_epoch") and not offset:
                self.dataset.set_epoch(lap)
            for batch in self._inner:
                yield lap, offset, batch
                offset += 1
            if not offset:
                raise DataError("there is not one batch in the data")

    @property
    def _keeps_place(self) -> bool:
        return not (self._start is None or self._inner.num_workers or self._inner.batch_size)

    def _identity(self) -> list[Any]:
        if not self._keeps_place:
            raise UsageError(
                "an iterable dataset can be resumed only through a state_dict of its own, "
                "with no workers and no batch_size",
                "Read the pack with FeatureDataset, which has no such limits.",
            )
        return [type(self.dataset).__name__, self._nominal]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"dataset": self.dataset.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.dataset.load_state_dict(state["dataset"])
