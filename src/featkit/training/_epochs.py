"""Which epoch a dataset is in, even under a loader that does not tell it.

Augmentation is seeded by the epoch. `make_loader` sends the epoch with each batch, but torch's own
DataLoader gives a dataset no sign that a new pass has begun, and its workers have only copies of
the dataset. Left at that, every epoch would get the same augmentation.

So a dataset looks up the call stack for the DataLoader's fetcher, of which every pass makes a new
one. It counts those fetchers in memory that all its copies share. Indexing a dataset by hand counts
nothing, so `dataset[0]` can be repeated.

A pass keeps its epoch whatever other loaders do meanwhile. Passes are counted for each
`DatasetView`, so that a validation Subset does not use up the epochs of the training Subset. Once
the user has called `set_epoch`, counting stops and passes get the epoch that was set.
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

# Not imported on first use, which may be inside a pickler that would then not know this class.
from multiprocessing.heap import Arena as SharedBlock
from types import FrameType
from typing import Any, NamedTuple

_log = logging.getLogger(__name__)

# A history remembers only so much, in order to fit into its cell of shared memory.
_MAX_VIEWS = 64
_MAX_PASSES = 32
_CELL_BYTES = 8192
# A cell starts with the number of calls of `set_epoch`, as an int64. The pickled history follows.
_HEADER_BYTES = 8

_SAMPLED_INDICES = 64  # of each Subset, to tell it from others of its size
_PASSES_BEFORE_WARNING = 3  # in one epoch that was set. Two may be a peek and the real pass.


class DatasetView(NamedTuple):
    """Identifies what a loader was given: the dataset itself, or a wrapper such as a Subset.

    A view is described by its contents, because a spawned worker has other objects than its parent.
    """

    size: int
    checksum: int = 0  # of the indices of any Subsets

    def is_about_as_large_as(self, other: "DatasetView") -> bool:
        return self.size <= 2 * other.size and other.size <= 2 * self.size


def view_and_counters(dataset: Any) -> tuple[DatasetView, list["EpochCounter"]]:
    """Return the view for a loader's dataset, and the counters of featkit's datasets within it."""
    torch_data = sys.modules.get("torch.utils.data")
    checksum = 0
    counters = []
    seen = set()
    parts = [dataset]
    for part in parts:  # The list grows as wrappers are opened.
        if id(part) in seen:
            continue
        seen.add(id(part))
        attributes = getattr(part, "__dict__", {})
        counter = attributes.get("_epoch_counter")
        if isinstance(counter, EpochCounter):
            counters.append(counter)
            continue
        if torch_data and isinstance(part, torch_data.Subset):
            for place in range(min(len(part.indices), _SAMPLED_INDICES)):
                checksum = zlib.crc32(str(part.indices[place]).encode(), checksum)
        parts.extend(wrapped_datasets(part))
        if torch_data:  # A wrapper of the user's may keep its dataset under any name.
            parts.extend(x for x in attributes.values() if isinstance(x, torch_data.Dataset))
    return DatasetView(operator.length_hint(dataset), checksum), counters


def wrapped_datasets(wrapper: Any) -> list[Any]:
    """The datasets directly within a Subset, a ConcatDataset, a ChainDataset or the like."""
    one = [wrapper.dataset] if hasattr(wrapper, "dataset") else []
    several = getattr(wrapper, "datasets", None)
    return [*one, *several] if isinstance(several, list | tuple) else one


class EpochCounter:
    """One dataset's epoch, kept in step between the main process and a DataLoader's workers.

    `epoch` and `lap` are for the items that this process is loading now. A lap is one pass over the
    data. The two are equal, except under `make_loader` with a `looped_nominal_epoch`.
    """

    def __init__(self, epoch: int = 0) -> None:
        self.epoch = self.lap = epoch
        self._owner_pid = os.getpid()
        self._is_set_in_worker = False
        self._is_set_by_make_loader = False
        self._use_memory(cell=None, contents=bytes(_CELL_BYTES))
        self._store(_PassHistory(first_epoch=epoch))
        self._running_passes = weakref.WeakKeyDictionary[Any, _RunningPass]()  # by their fetchers
        _all_counters.add(self)

    # An epoch that somebody names

    def set_by_user(self, epoch: int) -> None:
        """Use this epoch until the next call. In a worker, that holds for this worker alone."""
        self.epoch = self.lap = epoch
        if _worker_info():
            self._is_set_in_worker = True
            return
        with self._history() as history:
            history.restart_at(int(epoch))
            self._set_calls[0] += 1

    def set_by_make_loader(self, epoch: int) -> None:
        """Use this epoch for the batch at hand. Other loaders of the dataset go on counting."""
        self.epoch = self.lap = epoch
        self._is_set_by_make_loader = True

    def suggest(self, epoch: int) -> None:
        """Take `make_loader`'s epoch, if a wrapper of the user's keeps all `set_epoch` away."""
        if not (self._is_set_in_worker or self._is_set_by_make_loader or self._set_calls[0]):
            self.epoch = self.lap = epoch

    def next_epoch(self, view: DatasetView) -> int:
        """The epoch that the next pass over this view would get."""
        with self._history() as history:
            return history.next_epoch(view)

    def set_by_sampler(self, view: DatasetView, epoch: int) -> None:
        """Give this epoch to the pass that a sampler is beginning."""
        self.epoch = self.lap = epoch
        with self._history() as history:
            history.set_next_epoch(view, int(epoch))
            history.passes = [earlier for earlier in history.passes if earlier.view != view]

    # An epoch that is found on the call stack

    def follow_loader(self) -> None:
        """Take the epoch of the DataLoader pass that is asking for items, if there is one."""
        if self._is_set_in_worker or (fetcher := _calling_fetcher()) is None:
            return
        if fetcher not in self._running_passes:
            # All the datasets join, or a small one that a worker did not draw on would lag.
            view, counters = view_and_counters(fetcher.dataset)
            for counter in {self, *counters}:
                if fetcher not in counter._running_passes:
                    counter._join_pass(fetcher, view)
        running = self._running_passes[fetcher]
        if running.set_calls != self._set_calls[0]:
            # `set_epoch` has been called in mid-pass, as Lightning's hooks do.
            with self._history() as history:
                running = _RunningPass(history.first_epoch, self._set_calls[0])
                self._running_passes[fetcher] = running
        self.epoch = self.lap = running.epoch

    def _join_pass(self, fetcher: object, view: DatasetView) -> None:
        info = _worker_info()
        worker = info.id if info else 0
        base_seed = info.seed - info.id if info else -1
        with self._history() as history:
            epoch = history.join_pass(view, base_seed, worker)
            self._running_passes[fetcher] = _RunningPass(epoch, self._set_calls[0])
            is_stuck = self._set_calls[0] == 1 and history.repeats() >= _PASSES_BEFORE_WARNING
            if is_stuck and not history.has_warned:
                history.has_warned = True
                _log.warning(
                    "set_epoch(%d) was called once, and %d passes have now had that epoch's "
                    "augmentation. Call set_epoch before every epoch.",
                    history.first_epoch,
                    _PASSES_BEFORE_WARNING,
                )

    def follow_sampler(self, caller: FrameType, size: int) -> None:
        """Catch up with a torch sampler that is in a later epoch.

        With several ranks, Accelerate (and so transformers' Trainer) tells only its sampler at
        which epoch a run resumes. A sampler asks for the dataset's length when it begins a pass, so
        `caller` is the frame that has called `len(dataset)`.
        """
        torch_data = sys.modules.get("torch.utils.data")
        if caller.f_code.co_name != "__iter__" or torch_data is None:
            return
        sampler = caller.f_locals.get("self")
        if isinstance(sampler, torch_data.Sampler):
            epoch = getattr(sampler, "epoch", None)
            if isinstance(epoch, int) and epoch > self.next_epoch(DatasetView(size)):
                self.set_by_sampler(DatasetView(size), epoch)

    # The memory that holds the history. It is private until a process is started.

    @contextlib.contextmanager
    def _history(self) -> Iterator["_PassHistory"]:
        """Lend the history for reading and changing, while no other process can do either."""
        self._detach_from_parent()
        with self._locked():
            history = pickle.loads(self._memory[_HEADER_BYTES:])
            yield history
            self._store(history)

    def _store(self, history: "_PassHistory") -> None:
        pickled = pickle.dumps(history)
        self._memory[_HEADER_BYTES : _HEADER_BYTES + len(pickled)] = pickled

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        return self._cell.locked() if self._cell else contextlib.nullcontext()

    def _contents(self) -> bytes:
        with self._locked():
            return bytes(self._memory)

    def _use_memory(self, cell: "_SharedCell | None", contents: bytes | None) -> None:
        """Move to this cell, or without one to private memory. Any `contents` are written there."""
        memory = cell.memory if cell else memoryview(bytearray(_CELL_BYTES))
        if contents is not None:
            memory[:] = contents
        self._cell = cell
        self._memory = memory
        self._set_calls = memory[:_HEADER_BYTES].cast("q")  # an array of one number

    def _detach_from_parent(self) -> None:
        """A child process that is not a loader's worker, such as a rank, counts for itself."""
        if self._owner_pid != os.getpid() and not _worker_info():
            self._owner_pid = os.getpid()
            self._use_memory(None, self._contents())

    def _share_with_child(self) -> None:
        """Move to shared memory before a process starts. Without torch, that is no worker."""
        self._detach_from_parent()
        if self._cell is None and "torch.utils.data" in sys.modules:
            self._use_memory(_new_cell(), self._contents())

    # Pickles. Only a process that is being spawned goes on sharing the memory.

    def saved(self) -> "EpochCounter | int":
        """What a dataset's pickle holds: the counter for a spawned process, else just the epoch."""
        return self if _is_spawning() else self.epoch

    @classmethod
    def restored(cls, saved: "EpochCounter | int") -> "EpochCounter":
        return saved if isinstance(saved, EpochCounter) else cls(saved)

    def __reduce__(self) -> tuple[Any, ...]:
        if not _is_spawning():
            return type(self), (self.epoch,)
        self._share_with_child()
        contents = None if self._cell else self._contents()
        return type(self), (self.epoch,), (self.lap, self._owner_pid, self._cell, contents)

    def __setstate__(self, state: tuple[int, int, "_SharedCell | None", bytes | None]) -> None:
        self.lap, self._owner_pid, cell, contents = state
        self._use_memory(cell, contents)


class _RunningPass(NamedTuple):
    """What one process knows of a pass that it is taking part in."""

    epoch: int
    set_calls: int  # how often `set_epoch` had been called when the pass got that epoch


@dataclass
class _Pass:
    """What all processes know of a pass."""

    view: DatasetView
    base_seed: int  # which its workers have in common, or -1 with no workers
    epoch: int
    joined_workers: int = 0  # a bit for each


@dataclass
class _PassHistory:
    """What the loaders of one dataset have done since its epoch was last set."""

    first_epoch: int = 0  # at which counting begins, or the one that was set
    is_set: bool = False  # by the user, so that passes are not counted
    next_epochs: dict[DatasetView, int] = field(default_factory=dict)
    passes: list[_Pass] = field(default_factory=list)  # the latest last
    has_warned: bool = False

    def restart_at(self, epoch: int) -> None:
        self.first_epoch = epoch
        self.is_set = True
        self.next_epochs = {}
        self.passes = []

    def next_epoch(self, view: DatasetView) -> int:
        if view in self.next_epochs or self.is_set:
            return self.next_epochs.get(view, self.first_epoch)
        # A new view carries on from those of about its size, since a program may draw a new
        # training Subset for every epoch.
        epochs = [n for other, n in self.next_epochs.items() if view.is_about_as_large_as(other)]
        return max(epochs, default=self.first_epoch)

    def set_next_epoch(self, view: DatasetView, epoch: int) -> None:
        self.next_epochs[view] = epoch
        if len(self.next_epochs) > _MAX_VIEWS:
            del self.next_epochs[next(filter(self._can_forget, self.next_epochs))]

    def _can_forget(self, view: DatasetView) -> bool:
        """Whether the view would repeat no epoch if it came back as a new one.

        Of more than 64 views, two are within a factor of two in size, so one can always go.
        """
        return any(
            other != view and epoch >= self.next_epochs[view] and view.is_about_as_large_as(other)
            for other, epoch in self.next_epochs.items()
        )

    def join_pass(self, view: DatasetView, base_seed: int, worker: int) -> int:
        """Return the epoch of the pass that a worker is beginning.

        The first worker to begin a pass counts it, and the others recognise it by their base seed.
        Persistent workers keep that seed for all passes, so a pass is also new if the worker has
        been in the latest one already.
        """
        matches = (x for x in reversed(self.passes) if (x.view, x.base_seed) == (view, base_seed))
        current = next(matches, None)
        worker_bit = 1 << worker
        if current is None or current.joined_workers & worker_bit:
            current = _Pass(view, base_seed, self.next_epoch(view))
            self.passes = [*self.passes, current][-_MAX_PASSES:]
            self.set_next_epoch(view, self.first_epoch if self.is_set else current.epoch + 1)
        current.joined_workers |= worker_bit
        return current.epoch

    def repeats(self) -> int:
        """Count the passes over the largest view that have had the first epoch.

        Smaller views, as for validation, may well have several passes in one epoch.
        """
        largest = max(self.next_epochs)
        return sum((x.view, x.epoch) == (largest, self.first_epoch) for x in self.passes)


class _SharedCell:
    """A small piece of memory that is shared with forked and spawned processes.

    Shared memory costs file descriptors, and a corpus may have hundreds of datasets, so cells are
    cut from large blocks. A block is freed with its last cell, and no cell is used twice. A cell
    can be pickled only for a process that is being spawned.
    """

    def __init__(self, block: SharedBlock, start: int) -> None:
        self._block = block
        self._start = start

    @property
    def memory(self) -> memoryview:
        return memoryview(self._block.buffer)[self._start : self._start + _CELL_BYTES]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold a file lock, because the system releases that if a worker is killed."""
        fcntl.lockf(self._block.fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._block.fd, fcntl.LOCK_UN)


_BLOCK_BYTES = 1024 * _CELL_BYTES  # Only the pages that are written take up memory.
# By process id, since a forked child must not hand out the cells that its parent will.
_unused_cells: dict[int, Iterator[_SharedCell]] = {}


def _new_cell() -> _SharedCell:
    pid = os.getpid()
    if pid in _unused_cells and (cell := next(_unused_cells[pid], None)):
        return cell
    block = SharedBlock(_BLOCK_BYTES)
    starts = range(0, _BLOCK_BYTES, _CELL_BYTES)
    _unused_cells[pid] = (_SharedCell(block, start) for start in starts)
    return next(_unused_cells[pid])


def _worker_info() -> Any:
    """torch's description of this DataLoader worker, or None in any other process."""
    torch_data = sys.modules.get("torch.utils.data")
    return torch_data and torch_data.get_worker_info()


def _calling_fetcher() -> Any:
    """The fetcher of the DataLoader that is asking for items, through any wrappers; or None."""
    fetch_module = sys.modules.get("torch.utils.data._utils.fetch")
    if fetch_module is None:
        return None
    fetch_code = fetch_module._MapDatasetFetcher.fetch.__code__
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not fetch_code:
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def _is_spawning() -> bool:
    """Whether the pickle that is being made is for a process that multiprocessing is starting."""
    context = sys.modules.get("multiprocessing.context")
    return bool(context and context.get_spawning_popen())


_all_counters: "weakref.WeakSet[EpochCounter]" = weakref.WeakSet()


def _share_all_counters() -> None:
    for counter in list(_all_counters):
        counter._share_with_child()


os.register_at_fork(before=_share_all_counters)
