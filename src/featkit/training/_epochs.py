"""Small pieces of memory that a process shares with the workers that it forks or spawns.

Shared memory costs file descriptors, and a corpus may have hundreds of datasets, so the cells are
cut from large blocks. A block is freed with its last cell, and no cell is used twice.
"""

import contextlib
import fcntl
import logging
import operator
import os
import pickle
import sys
import weakref
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing.heap import Arena
from types import FrameType
from typing import Any, NamedTuple

# Not imported on first use, which may be inside a pickler that would then not know an Arena.

CELL_BYTES = 8192
_BLOCK_BYTES = 1024 * CELL_BYTES  # Only the pages that are written take up memory.

# By process id, since a forked child must not hand out the cells that its parent will.
_unused: "dict[int, Iterator[SharedCell]]" = {}


class SharedCell:
    """It can be pickled only for a process that is being spawned."""

    def __init__(self, block: Arena, start: int) -> None:
        self._block, self._start = block, start

    @property
    def memory(self) -> memoryview:
        return memoryview(self._block.buffer)[self._start : self._start + CELL_BYTES]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """A file lock, because the system releases that if a worker is killed."""
        fcntl.lockf(self._block.fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._block.fd, fcntl.LOCK_UN)


def new_cell() -> SharedCell:
    if cell := next(_unused.get(os.getpid(), iter(())), None):
        return cell
    block = Arena(_BLOCK_BYTES)
    cells = (SharedCell(block, start) for start in range(0, _BLOCK_BYTES, CELL_BYTES))
    _unused[os.getpid()] = cells
    return next(cells)


# MERGED: Which epoch a dataset is in, also under a loader that does not tell it.
# MERGED: torch's DataLoader gives a dataset no sign that a new pass has begun, and its workers have only
# MERGED: copies of the dataset. So a dataset looks up the call stack for the DataLoader's fetcher, of which
# MERGED: every pass makes a new one, and counts those in memory that its copies share. Indexing a dataset
# MERGED: by hand counts nothing, so `dataset[0]` can be repeated.
# MERGED: A pass keeps its epoch whatever other loaders do meanwhile. Passes are counted for each `DatasetView` of
# MERGED: the dataset, so that a validation Subset does not use up the epochs of the training Subset. Once
# MERGED: `set_epoch` has been called, passes get the epoch that it named.


_log = logging.getLogger(__name__)

_MOST_VIEWS, _MOST_PASSES = 64, 32  # that are remembered, so that a history fits its cell
_SAMPLED_INDICES = 64  # of each Subset, to tell it from others of its size
_SUSPECT_PASSES = 3  # over one view in one named epoch; fewer may be a peek and the real pass
# A counter's memory holds how often `set_epoch` was called, and then the pickled history.
_HEADER_BYTES = 8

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


class DatasetView(NamedTuple):
    """What a loader was given: the dataset, or a wrapper such as a Subset. It is described by its
    contents, because a spawned worker has other objects than its parent."""

    size: int
    checksum: int = 0  # of the indices of any Subsets

    def is_about_as_large_as(self, other: "DatasetView") -> bool:
        return self.size <= 2 * other.size and other.size <= 2 * self.size


def survey(dataset: Any) -> tuple[DatasetView, list["EpochCounter"]]:
    """The view that this is, and the counters of the featkit datasets to be found within it."""
    data = sys.modules.get("torch.utils.data")
    checksum, counters, seen, parts = 0, [], set(), [dataset]
    for part in parts:  # The list grows as wrappers are opened.
        if id(part) in seen:
            continue
        seen.add(id(part))
        attributes = getattr(part, "__dict__", {})
        if isinstance(counter := attributes.get("_counter"), EpochCounter):
            counters.append(counter)
            continue
        if data and isinstance(part, data.Subset):
            for place in range(min(len(part.indices), _SAMPLED_INDICES)):
                checksum = zlib.crc32(str(part.indices[place]).encode(), checksum)
        if hasattr(part, "dataset"):
            parts.append(part.dataset)
        if isinstance(several := getattr(part, "datasets", None), list | tuple):
            parts.extend(several)
        parts.extend(x for x in attributes.values() if data and isinstance(x, data.Dataset))
    return DatasetView(operator.length_hint(dataset), checksum), counters


@dataclass
class _Pass:
    view: DatasetView
    seed: int  # which its workers have in common
    epoch: int
    workers: int = 0  # a bit for each worker that has joined it


@dataclass
class _PassHistory:
    """What the loaders of one dataset have done since it was last told its epoch."""

    first: int = 0  # the epoch at which counting begins, or the one that was told
    is_told: bool = False
    upcoming: dict[DatasetView, int] = field(
        default_factory=dict
    )  # the epoch of each one's next pass
    passes: list[_Pass] = field(default_factory=list)  # the latest last
    has_warned: bool = False

    def next_epoch(self, view: DatasetView) -> int:
        """A new view carries on from those of about its size, since a program may draw a new
        training Subset for every epoch."""
        if view in self.upcoming or self.is_told:
            return self.upcoming.get(view, self.first)
        alike = [n for other, n in self.upcoming.items() if view.is_about_as_large_as(other)]
        return max(alike, default=self.first)

    def set_next_epoch(self, view: DatasetView, epoch: int) -> None:
        self.upcoming[view] = epoch
        if len(self.upcoming) > _MOST_VIEWS:
            del self.upcoming[next(filter(self._has_successor, self.upcoming))]

    def _has_successor(self, view: DatasetView) -> bool:
        """Whether the view, if forgotten, would still repeat no epoch. Of more than 64 views, two
        are within a factor of two in size, so one always has."""
        return any(
            other != view and epoch >= self.upcoming[view] and view.is_about_as_large_as(other)
            for other, epoch in self.upcoming.items()
        )

    def join(self, view: DatasetView, seed: int, worker: int) -> int:
        """The epoch of a worker's new pass. The first worker to begin a pass counts it, and the
        others know it by their seed. Persistent workers keep that seed, but find that they have
        already been in that pass."""
        joined = next((x for x in self.passes[::-1] if (x.view, x.seed) == (view, seed)), None)
        if joined is None or joined.workers >> worker & 1:
            joined = _Pass(view, seed, self.next_epoch(view))
            self.passes = [*self.passes, joined][-_MOST_PASSES:]
            self.set_next_epoch(view, self.first if self.is_told else joined.epoch + 1)
        joined.workers |= 1 << worker
        return joined.epoch

    def repeats(self) -> int:
        """Passes in the first epoch over the largest view. Smaller ones, as for validation, may
        well have several in one epoch."""
        largest = max(self.upcoming)
        return sum((x.view, x.epoch) == (largest, self.first) for x in self.passes)


class EpochCounter:
    """`lap` counts passes over the data. It is the `epoch`, unless epochs are nominal."""

    def __init__(self, epoch: int = 0) -> None:
        self.epoch = self.lap = epoch
        self._owner = os.getpid()
        self._is_fixed = False  # by `set` in this worker
        self._is_reached = False  # by the `set_epoch` of `make_loader`
        self._keep_in(None, bytes(CELL_BYTES))
        self._store(_PassHistory(epoch))
        # For each fetcher, its epoch, and how often `set_epoch` had been called when it got that.
        self._live_passes = weakref.WeakKeyDictionary[Any, tuple[int, int]]()
        _all.add(self)

    def set(self, epoch: int) -> None:
        """It holds until the next call. In a worker it holds for that worker."""
        self.epoch = self.lap = epoch
        if _worker_info():
            self._is_fixed = True
            return
        with self._history() as history:
            history.first, history.is_told = int(epoch), True
            history.upcoming, history.passes = {}, []
            self._times_told[0] += 1

    def set_for_batch(self, epoch: int) -> None:
        """`make_loader` names the epoch of each batch, which is no concern of other loaders."""
        self.epoch = self.lap = epoch
        self._is_reached = True

    def suggest(self, epoch: int) -> None:
        """For a dataset that `set_epoch` does not reach, behind a wrapper of the user's own."""
        if not (self._is_fixed or self._is_reached or self._times_told[0]):
            self.epoch = self.lap = epoch

    def upcoming(self, view: DatasetView) -> int:
        """The epoch of the next pass over this view."""
        with self._history() as history:
            return history.next_epoch(view)

    def announce(self, view: DatasetView, epoch: int) -> None:
        """A sampler has chosen the epoch of the pass that it is beginning."""
        self.epoch = self.lap = epoch
        with self._history() as history:
            history.set_next_epoch(view, int(epoch))
            history.passes = [x for x in history.passes if x.view != view]

    def follow_loader(self) -> None:
        """Call it before items are loaded."""
        if self._is_fixed or (fetcher := _calling_fetcher()) is None:
            return
        if fetcher not in self._live_passes:
            # All the datasets join, or a small one that a worker did not draw on would lag.
            view, counters = survey(fetcher.dataset)
            for counter in {self, *counters}:
                if fetcher not in counter._live_passes:
                    counter._join(fetcher, view)
        epoch, times_told = self._live_passes[fetcher]
        if times_told != self._times_told[0]:  # Lightning's hooks run after a pass has begun.
            with self._history() as history:
                epoch = history.first
                self._live_passes[fetcher] = epoch, self._times_told[0]
        self.epoch = self.lap = epoch

    def _join(self, fetcher: Any, view: DatasetView) -> None:
        info = _worker_info()
        worker, seed = (info.id, info.seed - info.id) if info else (0, -1)
        with self._history() as history:
            self._live_passes[fetcher] = history.join(view, seed, worker), self._times_told[0]
            is_stuck = self._times_told[0] == 1 and history.repeats() >= _SUSPECT_PASSES
            if is_stuck and not history.has_warned:
                history.has_warned = True
                _log.warning(
                    "set_epoch(%d) was called once, and %d passes have now had that epoch's "
                    "augmentation. Call set_epoch before every epoch.",
                    *(history.first, _SUSPECT_PASSES),
                )

    def follow_sampler(self, caller: FrameType, size: int) -> None:
        """Call it with the frame that asks for the dataset's length, as a sampler does when it
        begins a pass. With several ranks, Accelerate and so transformers' Trainer tell only their
        sampler at which epoch a run resumes."""
        if caller.f_code.co_name != "__iter__" or "torch.utils.data" not in sys.modules:
            return
        sampler = caller.f_locals.get("self")
        if isinstance(sampler, sys.modules["torch.utils.data"].Sampler):
            epoch = getattr(sampler, "epoch", None)
            if isinstance(epoch, int) and epoch > self.upcoming(DatasetView(size)):
                self.announce(DatasetView(size), epoch)

    @contextlib.contextmanager
    def _history(self) -> Iterator[_PassHistory]:
        """To be read and changed, while no other process does either."""
        self._leave_parent()
        with self._locked():
            history = pickle.loads(self._memory[_HEADER_BYTES:])
            yield history
            self._store(history)

    def _store(self, history: _PassHistory) -> None:
        pickled = pickle.dumps(history)
        self._memory[_HEADER_BYTES : _HEADER_BYTES + len(pickled)] = pickled

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        return self._cell.locked() if self._cell else contextlib.nullcontext()

    def _contents(self) -> bytes:
        with self._locked():
            return bytes(self._memory)

    def _keep_in(self, cell: SharedCell | None, contents: bytes | None) -> None:
        """Use this cell, or without one private memory."""
        memory = cell.memory if cell else memoryview(bytearray(CELL_BYTES))
        if contents is not None:
            memory[:] = contents
        self._cell, self._memory = cell, memory
        self._times_told = memory[:_HEADER_BYTES].cast("q")

    def _leave_parent(self) -> None:
        """A child process that is not a loader's worker, such as a rank, counts for itself."""
        if self._owner != os.getpid() and not _worker_info():
            self._owner = os.getpid()
            self._keep_in(None, self._contents())

    def _share(self) -> None:
        """Before a process is started. Without torch, it cannot be a worker."""
        self._leave_parent()
        if self._cell is None and "torch.utils.data" in sys.modules:
            self._keep_in(new_cell(), self._contents())

    def saved(self) -> "EpochCounter | int":
        """For a pickle: the counter itself for a process that is being spawned, else the epoch."""
        return self if _is_spawning() else self.epoch

    @classmethod
    def restored(cls, saved: "EpochCounter | int") -> "EpochCounter":
        return saved if isinstance(saved, EpochCounter) else cls(saved)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only a process that is being spawned goes on sharing the memory."""
        if not _is_spawning():
            return type(self), (self.epoch,)
        self._share()
        contents = None if self._cell else self._contents()
        return type(self), (self.epoch,), (self.lap, self._owner, self._cell, contents)

    def __setstate__(self, state: tuple[int, int, SharedCell | None, bytes | None]) -> None:
        self.lap, self._owner, cell, contents = state
        self._keep_in(cell, contents)


def _is_spawning() -> bool:
    context = sys.modules.get("multiprocessing.context")
    return bool(context and context.get_spawning_popen())
