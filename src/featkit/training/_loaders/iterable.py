"""The loader of an iterable dataset, such as WebDataset's, which has an order of its own.

The loader counts epochs and passes them on. It cannot seek in such a dataset, so it can resume only
through the dataset's own `state_dict`, and only if no worker or half-made batch lies between them.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from featkit._errors import DataError, UsageError
from featkit.training._batches import import_torch
from featkit.training._datasets.base import set_epoch_through_wrappers
from featkit.training._loaders.base import Loader, LoaderProgress, LoaderWorkers, NumberedBatch


class IterableLoader(Loader):
    def __init__(self, dataset: Any, nominal_epoch: int | None, options: dict[str, Any]) -> None:
        has_state = hasattr(dataset, "state_dict")
        self._first_dataset_state = copy.deepcopy(dataset.state_dict()) if has_state else None
        options = options | {"collate_fn": functools.partial(_collate, options["collate_fn"])}

        given_to_torch = dataset
        self._shared_lap = None
        # torch shares out and seeds a DataPipe itself, and must see it for that.
        is_data_pipe = isinstance(dataset, import_torch().utils.data.IterDataPipe)
        if options.get("persistent_workers") and not is_data_pipe:
            from featkit.training._loaders.persistent import PersistentIterable

            given_to_torch = PersistentIterable(dataset, options.get("worker_init_fn"))
            options["worker_init_fn"] = PersistentIterable.start_worker
            self._shared_lap = given_to_torch.lap
        self._workers = LoaderWorkers(given_to_torch, options)

        generator = options["generator"]  # The workers' seeds are drawn from it.
        self._first_generator_state = generator.get_state() if generator else None
        super().__init__(dataset, nominal_epoch)

    def reset(self) -> None:
        super().reset()
        self._workers.dismiss()  # Their copies of the dataset have moved on.
        if self._first_generator_state is not None:
            self._workers.data_loader.generator.set_state(self._first_generator_state)
        if self._first_dataset_state is not None:
            self.dataset.load_state_dict(copy.deepcopy(self._first_dataset_state))

    def __len__(self) -> int:
        return self._nominal_epoch or len(self._workers.data_loader)

    @property
    def _can_resume(self) -> bool:
        """Whether the dataset's own state says just which batches have been served."""
        data_loader = self._workers.data_loader
        has_state = self._first_dataset_state is not None
        return has_state and not data_loader.num_workers and not data_loader.batch_size

    def _open_batches(self) -> Iterator[NumberedBatch]:
        if self._progress.offset and not self._can_resume:
            raise UsageError(
                "after an error, this iterable dataset would serve its first batches again",
                "Call reset(), or read the pack with FeatureDataset, which can go on.",
            )
        is_endless = bool(self._nominal_epoch)
        return _run_laps(self._workers, self.dataset, self._shared_lap, self._progress, is_endless)

    def _identity(self) -> list[object]:
        if not self._can_resume:
            raise UsageError(
                "an iterable dataset can be resumed only through a state_dict of its own, "
                "with no workers and no batch_size",
                "Read the pack with FeatureDataset, which has no such limits. Lightning asks for "
                "a state at each checkpoint, so give it such a dataset in torch's DataLoader.",
            )
        return [type(self.dataset).__name__, self._nominal_epoch]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"dataset": self.dataset.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.dataset.load_state_dict(state["dataset"])


def _collate(collate_fn: Callable[[Any], Any], examples: Any) -> Any:
    try:
        return collate_fn(examples)
    except StopIteration as error:  # It would pass for the end of the data.
        raise RuntimeError("collate_fn raised StopIteration") from error


def _run_laps(
    workers: LoaderWorkers, dataset: Any, shared_lap: Any, start: LoaderProgress, is_endless: bool
) -> Iterator[NumberedBatch]:
    """Yield the batches from `start` on. `shared_lap` is a tensor that persistent workers read."""
    laps = itertools.count(start.lap) if is_endless else [start.lap]
    for lap in laps:
        offset = start.offset if lap == start.lap else 0
        if not offset:
            set_epoch_through_wrappers(dataset, lap)
        if shared_lap is not None:
            shared_lap.fill_(lap)
        for batch in workers.one_pass():
            yield NumberedBatch(lap, offset, batch)
            offset += 1
        if not offset:
            raise DataError("there is not one batch in the data")
