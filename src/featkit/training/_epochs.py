"""Which epoch a dataset is in, also under a loader that does not tell it.

torch's DataLoader gives a dataset no sign that a new pass has begun, and its workers have only
copies of the dataset. So a dataset looks up the call stack for the DataLoader's fetcher, of which
every pass makes a new one, and counts those in memory that its copies share. Indexing a dataset
by hand counts nothing, so `dataset[0]` can be repeated.
"""

import os
import sys
import weakref
import zlib
from types import FrameType
from typing import Any

# The cells that are shared. `_LATEST` holds the mark of the latest pass above `_EPOCH_BITS`, and
# the next pass's epoch below. Workers that begin a pass together all write the same to it, in one
# store, so they need no lock. From `_JOINED` on, each worker notes the last pass that it took up.
_LATEST, _TIMES_TOLD, _TOLD, _JOINED = range(4)
_MOST_WORKERS = 256
_EPOCH_BITS, _EPOCH_MASK = 31, 2**31 - 1

_all: "weakref.WeakSet[EpochCounter]" = weakref.WeakSet()


def _share_all() -> None:
    for counter in list(_all):
        counter._share()


os.register_at_fork(before=_share_all)


def _worker_info() -> Any:
    data = sys.modules.get("torch.utils.data")
    return data and data.get_worker_info()


def _calling_fetcher() -> Any:
    """The fetcher of the DataLoader that is asking for items, through any wrappers; or None."""
    if not (module := sys.modules.get("torch.utils.data._utils.fetch")):
        return None
    code = module._MapDatasetFetcher.fetch.__code__
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame and frame.f_locals["self"]


class EpochCounter:
    """`lap` counts passes over the data. It is the `epoch`, unless epochs are nominal."""

    def __init__(self) -> None:
        self.epoch = self.lap = 0
        self._cells: Any = [0] * (_JOINED + _MOST_WORKERS)
        self._tensor: Any = None  # which holds the cells, once they are shared
        self._owner, self._times_told, self._is_fixed = os.getpid(), 0, False
        self._fetcher: weakref.ref[Any] | None = None
        _all.add(self)

    @property
    def upcoming(self) -> int:
        """The epoch of the next pass."""
        return int(self._cells[_LATEST]) & _EPOCH_MASK

    def set(self, epoch: int) -> None:
        """It holds from now to the end of the next pass. In a worker it holds for that worker."""
        self.epoch = self.lap = epoch
        if _worker_info():
            self._is_fixed = True
            return
        cells = self._own_cells()
        cells[_LATEST] = cells[_TOLD] = int(epoch)
        cells[_TIMES_TOLD] += 1

    def suggest(self, epoch: int) -> None:
        """For a dataset that `set_epoch` does not reach, behind a wrapper of the user's own."""
        if not (self._is_fixed or self._cells[_TIMES_TOLD]):
            self.epoch = self.lap = epoch

    def follow_loader(self) -> None:
        """Call it before items are loaded."""
        if self._is_fixed or (fetcher := _calling_fetcher()) is None:
            return
        cells = self._own_cells()
        times_told = cells[_TIMES_TOLD]
        if not self._fetcher or self._fetcher() is not fetcher:
            self._fetcher = weakref.ref(fetcher)
            self.epoch = self.lap = self._join_pass(cells)
        elif times_told != self._times_told:
            self.epoch = self.lap = cells[_TOLD]
        self._times_told = times_told

    def _join_pass(self, cells: Any) -> int:
        """The first worker to take up a pass counts it. The others know it by the seed that they
        share. Persistent workers keep that seed, but find that they have been in that pass."""
        info = _worker_info()
        worker, seed = (info.id, info.seed - info.id) if info else (0, -1)
        mark = zlib.crc32(b"%d %d" % (seed, cells[_TIMES_TOLD])) | 1
        latest, own = int(cells[_LATEST]), _JOINED + worker % _MOST_WORKERS
        if latest >> _EPOCH_BITS != mark or latest == cells[own]:
            latest = cells[_LATEST] = (mark << _EPOCH_BITS) + (latest & _EPOCH_MASK) + 1
        cells[own] = latest
        return (latest & _EPOCH_MASK) - 1

    def follow_sampler(self, caller: FrameType) -> None:
        """Call it with the frame that asks for the dataset's length, as a sampler does when it
        begins a pass. With several ranks, Accelerate and so transformers' Trainer tell only their
        sampler at which epoch a run resumes."""
        if caller.f_code.co_name != "__iter__" or "torch.utils.data" not in sys.modules:
            return
        sampler = caller.f_locals.get("self")
        if isinstance(sampler, sys.modules["torch.utils.data"].Sampler):
            epoch = getattr(sampler, "epoch", None)
            if isinstance(epoch, int) and epoch > self.upcoming:
                self.set(epoch)

    def _own_cells(self) -> Any:
        """A child process that is not a loader's worker, such as a rank, counts for itself."""
        if self._owner != os.getpid() and not _worker_info():
            self._owner, self._cells, self._tensor = os.getpid(), list(self._cells), None
        return self._cells

    def _share(self) -> None:
        """Before a process is started. Without torch, it cannot be a worker."""
        cells = self._own_cells()
        if self._tensor is None and sys.modules.get("torch.utils.data"):
            self._keep_in(sys.modules["torch"].tensor(cells, device="cpu").share_memory_())

    def _keep_in(self, tensor: Any) -> None:
        self._tensor, self._cells = tensor, tensor.numpy().data

    def saved(self) -> "EpochCounter | int":
        """For a pickle: the counter itself for a process that is being spawned, else the epoch."""
        return self if _is_spawning() else self.epoch

    @classmethod
    def restored(cls, saved: "EpochCounter | int") -> "EpochCounter":
        if isinstance(saved, EpochCounter):
            return saved
        counter = cls()
        counter.epoch = counter.lap = counter._cells[_LATEST] = saved
        return counter

    def __getstate__(self) -> dict[str, Any]:
        """Only a process that is being spawned goes on sharing the cells."""
        if is_spawning := _is_spawning():
            self._share()
        tensor = self._tensor if is_spawning else None
        return vars(self) | {"_cells": list(self._cells), "_tensor": tensor, "_fetcher": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._tensor is not None:
            self._keep_in(self._tensor)
        _all.add(self)


def _is_spawning() -> bool:
    context = sys.modules.get("multiprocessing.context")
    return bool(context and context.get_spawning_popen())
