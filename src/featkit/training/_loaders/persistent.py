"""An iterable dataset in workers that outlive an epoch.

This is apart from `iterable.py` because it subclasses a class of torch, which `featkit.training`
must not import until it is needed.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from featkit.training._datasets.base import set_epoch_through_wrappers
from featkit.training._seeding import seed_for


class PersistentIterable(IterableDataset[Any]):
    """Wraps the user's dataset, to give each persistent worker every epoch's number and a new seed.

    A worker has a copy of the dataset, which `set_epoch` in the main process does not reach, and
    torch gives a worker its seed only once. Either way, every epoch would have the same order.
    """

    def __init__(self, dataset: Any, worker_init_fn: Callable[[int], None] | None) -> None:
        self._dataset = dataset
        self._worker_init_fn = worker_init_fn
        self._base_seed = 0  # which torch gave the workers when they started
        self.lap = torch.zeros((), dtype=torch.int64).share_memory_()  # The loader writes to it.

    def __len__(self) -> int:
        return len(self._dataset)

    @staticmethod
    def start_worker(worker_id: int) -> None:
        """The DataLoader's `worker_init_fn`. It hides this wrapper, and then calls the user's."""
        info: Any = get_worker_info()
        wrapper = info.dataset
        wrapper._base_seed = info.seed - worker_id
        object.__setattr__(info, "dataset", wrapper._dataset)  # `info` is frozen.
        if wrapper._worker_init_fn:
            wrapper._worker_init_fn(worker_id)

    def __iter__(self) -> Iterator[Any]:
        # This must be a generator: an error in `iter` would kill a worker that is starting again.
        info: Any = get_worker_info()
        lap = int(self.lap)
        if lap:
            base_seed = seed_for(self._base_seed, lap) // 4  # With any id, it still fits an int64.
            object.__setattr__(info, "seed", base_seed + info.id)
        set_epoch_through_wrappers(self._dataset, lap)
        yield from self._dataset
