"""From the indices of a batch to the batch, in a worker if there are any."""

from collections.abc import Callable
from typing import Any, NamedTuple

from featkit._errors import DataError, FeatkitError, UsageError
from featkit.training._base import MOST_STAND_INS, Dataset
from featkit.training._batches import PaddedBatch, import_torch
from featkit.training._resumable import NoBatch
from featkit.training._ring import Ring
from featkit.training._room import Room
from featkit.training._seeding import seeded_globals
from featkit.training._tally import Losses, Tally, tallying
from featkit.training._workers import is_for_evaluation, ours_within, set_epoch, within


class Task(NamedTuple):
    slot: int  # in the ring, if there is one
    epoch: int
    lap: int
    offset: int
    indices: list[Any]


class Fetched(NamedTuple):
    slot: int
    lap: int
    offset: int
    losses: list[tuple[int, Losses]]  # each after its dataset's place among `ours`
    batch: Any


class Fetcher:
    """What the DataLoader sees as its dataset."""

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any] | None, seed: int) -> None:
        self.dataset, self._collate, self._seed = dataset, collate, seed
        self.ring: Ring | None = None
        self.ring_is_free = False
        self.ours, self._evaluates = ours_within(dataset), is_for_evaluation(dataset)
        self._is_ours = isinstance(dataset, Dataset)
        self.makes_arrays = not collate and self._is_ours and not dataset._options.tensors
        for part in within(dataset):
            is_subset = isinstance(part, import_torch().utils.data.Subset)
            if is_subset and any(x._selection.shares for x in ours_within(part)):
                raise UsageError(
                    "with weights, an index is another record in each epoch, so a Subset would "
                    "get those that were split off",
                    "Split the lists, and make a dataset of each share.",
                )

    def _examples(self, indices: list[Any], room: Room | None = None) -> Any:
        dataset = self.dataset
        if self._is_ours and type(dataset).__getitems__ is Dataset.__getitems__:
            return dataset._fetch(indices, room)
        if getattr(dataset, "__getitems__", None):
            return dataset.__getitems__(indices)
        return [dataset[index] for index in indices]

    def _if_sound(self, index: Any, tally: Tally) -> list[Any]:
        before, examples = tally.stand_ins, self._examples([index])
        return list(examples) if tally.stand_ins == before else []

    def _stand_in(self, index: int, tally: Tally) -> list[Any]:
        """By the outermost indices, so that it never comes from beyond a Subset."""
        size = len(self.dataset)
        for step in range(1, min(size, MOST_STAND_INS)):
            if found := self._if_sound((index + step) % size, tally):
                return found
        _, error = tally.losses[-1][1][-1]
        cause = f"no sound record is left to stand in for a bad one: {error.message}"
        raise DataError(cause, error.hint)

    def _batch(self, task: Task, tally: Tally) -> Any:
        ring = self.ring
        room = Room(ring.memory(task.slot) if ring else None)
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

    def __getitem__(self, task: Task) -> Fetched:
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
        return Fetched(task.slot, task.lap, task.offset, sent, batch)
