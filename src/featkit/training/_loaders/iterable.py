"""The loader of an iterable dataset, which has an order of its own."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from featkit._errors import DataError, UsageError
from featkit.training._batches import import_torch
from featkit.training._loaders.base import Loader, LoaderPosition
from featkit.training._loaders.workers import LoaderWorkers, set_epoch


class IterableLoader(Loader):
    def __init__(self, dataset: Any, nominal_epoch: int | None, options: dict[str, Any]) -> None:
        self._start = (
            copy.deepcopy(dataset.state_dict()) if hasattr(dataset, "state_dict") else None
        )
        served, self._shared_lap = dataset, None
        options = options | {"collate_fn": functools.partial(_collated, options["collate_fn"])}
        # torch shares out and seeds a DataPipe itself, and must see it for that.
        is_pipe = isinstance(dataset, import_torch().utils.data.IterDataPipe)
        if options.get("persistent_workers") and not is_pipe:
            from featkit.training._loaders.persistent import PersistentIterable

            served = PersistentIterable(dataset, options.get("worker_init_fn"))
            options["worker_init_fn"], self._shared_lap = served.start_worker, served.lap
        self._workers = LoaderWorkers(served, options)
        self._seeds = options["generator"] and options["generator"].get_state()
        super().__init__(dataset, nominal_epoch)

    @property
    def _inner(self) -> Any:
        return self._workers.loader

    def reset(self) -> None:
        super().reset()
        self._workers.dismiss()  # Their copies of the dataset have moved on.
        if self._seeds is not None:
            self._inner.generator.set_state(self._seeds)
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
        return _laps(
            self._workers, self.dataset, self._shared_lap, place, endless=bool(self._nominal)
        )

    @property
    def _keeps_place(self) -> bool:
        return not (self._start is None or self._inner.num_workers or self._inner.batch_size)

    def _identity(self) -> list[Any]:
        if not self._keeps_place:
            raise UsageError(
                "an iterable dataset can be resumed only through a state_dict of its own, "
                "with no workers and no batch_size",
                "Read the pack with FeatureDataset, which has no such limits. Lightning asks for "
                "a state at each checkpoint, so give it such a dataset in torch's DataLoader.",
            )
        return [type(self.dataset).__name__, self._nominal]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"dataset": self.dataset.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.dataset.load_state_dict(state["dataset"])


def _collated(collate: Callable[[Any], Any], examples: Any) -> Any:
    try:
        return collate(examples)
    except StopIteration as error:  # It would pass for the end of the data.
        raise RuntimeError("collate_fn raised StopIteration") from error


def _laps(
    workers: LoaderWorkers, dataset: Any, shared_lap: Any, place: LoaderPosition, *, endless: bool
) -> Iterator[tuple[int, int, Any]]:
    for lap in itertools.count(place.lap) if endless else [place.lap]:
        offset = place.offset if lap == place.lap else 0
        if not offset:
            set_epoch(dataset, lap)
        if shared_lap is not None:
            shared_lap.fill_(lap)
        for batch in workers.one_pass():
            yield lap, offset, batch
            offset += 1
        if not offset:
            raise DataError("there is not one batch in the data")
