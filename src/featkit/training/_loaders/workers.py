"""torch's DataLoader, without the traps of its persistent workers."""

import copy
import pickle
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from featkit.training._batch_memory import forking_workers
from featkit.training._batches import import_torch
from featkit.training._datasets.base import BaseDataset


class LoaderWorkers:
    """Persistent ones are used again only if their last pass met with no error.

    torch would go on with a worker that has died or timed out, and with one whose `worker_init_fn`
    failed, which it reports only once.
    """

    def __init__(self, dataset: Any, options: dict[str, Any]) -> None:
        self.loader = import_torch().utils.data.DataLoader(dataset, **options)
        self._used: Any = None

    def __getstate__(self) -> tuple[Any, bytes]:
        """For ranks that are spawned, as by Lightning's `ddp_spawn`. torch would send a generator's
        state in shared memory, and free that before the process starts."""
        (loader := copy.copy(self.loader)).generator = None
        return loader, pickle.dumps(self.loader.generator)

    def __setstate__(self, state: tuple[Any, bytes]) -> None:
        self.loader, self._used = state[0], None
        self.loader.generator = pickle.loads(state[1])

    @property
    def are_kept(self) -> bool:
        return self._used is not None and self.loader.persistent_workers

    def dismiss(self) -> None:
        self._used = None

    def one_pass(self) -> Generator[Any]:
        if self._used is None:
            self._used = copy.copy(self.loader)  # It is the loader that keeps them.
        batches = None
        try:
            with forking_workers():
                batches = iter(self._used)
            yield from batches
        except GeneratorExit:
            raise
        except BaseException:
            self.dismiss()
            # The traceback would keep them until a collection, which then waits 5 s for each.
            getattr(batches, "_shutdown_workers", bool)()
            raise


def _parts(dataset: Any) -> Sequence[Any]:
    """Of torch's Subset, ConcatDataset and ChainDataset, and of wrappers like them."""
    if hasattr(dataset, "dataset"):
        return [dataset.dataset]
    return parts if isinstance(parts := getattr(dataset, "datasets", None), list | tuple) else ()


def within(dataset: Any) -> Iterator[Any]:
    """It, and all that it wraps."""
    yield dataset
    for part in _parts(dataset):
        if part is not dataset:
            yield from within(part)


def ours_within(dataset: Any) -> list[BaseDataset]:
    """featkit's datasets among those."""
    return [x for x in within(dataset) if isinstance(x, BaseDataset)]


def is_for_evaluation(dataset: Any) -> bool:
    return any(x._options.evaluates for x in ours_within(dataset))


def set_epoch(dataset: Any, epoch: int) -> None:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    else:
        for part in _parts(dataset):
            set_epoch(part, epoch)
