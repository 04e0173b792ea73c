"""An iterable dataset in workers that outlive an epoch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from featkit.training._loaders.workers import set_epoch
from featkit.training._seeding import seed_of


class PersistentIterable(IterableDataset[Any]):
    """A worker has a copy of the dataset, which `set_epoch` in the main process does not reach,
    and torch gives it its seed only once. Either way each epoch would have the same order."""

    def __init__(self, dataset: Any, worker_init_fn: Callable[[int], None] | None) -> None:
        self._dataset, self._init, self._first_seed = dataset, worker_init_fn, 0
        self.lap = torch.zeros((), dtype=torch.int64).share_memory_()

    def __len__(self) -> int:
        return len(self._dataset)

    @staticmethod
    def start_worker(number: int) -> None:
        info: Any = get_worker_info()
        own = info.dataset
        own._first_seed = info.seed - number
        object.__setattr__(info, "dataset", own._dataset)  # It is frozen.
        if own._init:
            own._init(number)

    def __iter__(self) -> Iterator[Any]:
        """A generator, since an error in `iter` would kill a worker that is starting again."""
        info: Any = get_worker_info()
        if lap := int(self.lap):
            object.__setattr__(info, "seed", seed_of(self._first_seed, lap) // 4 + info.id)
        set_epoch(self._dataset, lap)
        yield from self._dataset
