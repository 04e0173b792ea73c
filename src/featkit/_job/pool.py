"""The threads of a job, which hand back their results in order and keep few of them in memory."""

import contextlib
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from featkit import _limits as limits
from featkit._errors import UsageError

Item = TypeVar("Item")
Result = TypeVar("Result")

# How many items of the usual weight may wait for each thread, so that a slow item does not leave
# the other threads idle.
_QUEUE_DEPTH = 4
# The blocks of one long utterance go to one file, so more threads for them would only take memory.
_BLOCK_THREADS = 8


@dataclass(repr=False, eq=False)
class _PendingItem(Generic[Item, Result]):
    item: Item
    weight: float
    future: "futures.Future[Result]"


class Pool:
    """An ordered `map` on threads.

    The calling thread counts as one of the `threads`: it works on an item whenever it has no result
    to hand back. A separate thread for each core would leave a quarter of them idle.

    While `is_lockstep()` is true, the pool asks for no item before it has handed back the last
    one's result. A program that feeds us through a pipe may be waiting for just that result.
    """

    def __init__(self, threads: int | None, is_lockstep: Callable[[], bool] = bool) -> None:
        if threads is not None and not 1 <= threads <= limits.JOBS:
            raise UsageError(f"--jobs must be 1 to {limits.JOBS}, not {threads}")
        self.threads = threads or min(usable_cores(), limits.JOBS)
        self.is_lockstep = is_lockstep
        self._executor = futures.ThreadPoolExecutor(max(1, self.threads - 1))
        self._block_pool = Pool(_BLOCK_THREADS) if self.threads > _BLOCK_THREADS else self

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)
        self._block_pool._executor.shutdown(cancel_futures=True)

    def map(self, work: Callable[[Item], Result], items: Iterable[Item], /) -> Iterator[Result]:
        """Map over the blocks of a long utterance. The work must never wait for input.

        After a failure, no work is still running, so the caller can safely undo its writes.
        """
        pool = self._block_pool
        weight = max(1, pool.threads / 3)  # This keeps about a dozen blocks in memory.
        return pool.map_weighted(work, ((item, weight) for item in items), never_waits=True)

    def map_weighted(
        self,
        work: Callable[[Item], Result],
        items: Iterable[tuple[Item, float]],
        *,
        never_waits: bool = False,
    ) -> Iterator[Result]:
        """Map over items with their weights, where 1 is usual. Far heavier ones do not queue up."""
        if self.threads == 1:
            yield from (work(item) for item, _ in items)
            return
        pending: deque[_PendingItem[Item, Result]] = deque()
        pending_weight = 0.0
        source = iter(items)

        def wants_more() -> bool:
            if len(pending) > self.threads and pending_weight >= self.threads * _QUEUE_DEPTH:
                return False
            return never_waits or not (pending and self.is_lockstep())

        try:
            while True:
                while wants_more() and (weighted := next(source, None)):
                    item, weight = weighted
                    pending.append(_PendingItem(item, weight, self._executor.submit(work, item)))
                    pending_weight += weight
                if not pending:
                    return
                if pending[0].future.done() or not _work_on_one(work, pending):
                    pending_weight -= pending[0].weight
                    yield _wait_for(pending.popleft().future)
        finally:
            running = [waiting.future for waiting in pending if not waiting.future.cancel()]
            if never_waits:
                futures.wait(running)


def _wait_for(future: "futures.Future[Result]") -> Result:
    """Wait in short spells, since a signal that another thread receives does not wake this one."""
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(0.2)
    return future.result()


def _work_on_one(
    work: Callable[[Item], Result], pending: Iterable[_PendingItem[Item, Result]]
) -> bool:
    """Do the first item that no thread has started, on this thread. False if there is none."""
    for waiting in pending:
        if waiting.future.cancel():
            waiting.future = futures.Future()
            try:
                waiting.future.set_result(work(waiting.item))
            except Exception as error:  # It waits its turn, so that the first failure is reported.
                waiting.future.set_exception(error)
            return True
    return False


def usable_cores(proc: str = "/proc/self") -> int:
    """The number of cores that this process may keep busy.

    Slurm and taskset restrict the process's affinity. A container instead sets a quota on its
    control group, and leaves all of the machine's cores in view.
    """
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([visible or 1, *_cpu_quotas(Path(proc))])


def _cpu_quotas(proc: Path) -> Iterator[int]:
    """The quotas of the process's control groups in whole cores, for cgroup v2 and v1."""
    for group in _control_groups(proc):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # With no limit, the quota is `max`.
                text = " ".join((group / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0 and period > 0:  # In v1, no limit is -1.
                    yield math.ceil(quota / period)


def _control_groups(proc: Path) -> Iterator[Path]:
    """The folder of the process's control group for the CPU, and those of the groups above it."""
    with contextlib.suppress(OSError, ValueError):
        path_by_controller: dict[str, str] = {}  # The controller of v2 has an empty name.
        for line in os.fsdecode((proc / "cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            path_by_controller |= dict.fromkeys(controllers.split(","), path)
        for line in os.fsdecode((proc / "mountinfo").read_bytes()).splitlines():
            if " - cgroup" not in line:
                continue
            mount, file_system = line.split(" - ")
            root, mount_point = mount.split()[3:5]
            kind, _, options = file_system.split()
            if kind != "cgroup2" and "cpu" not in options.split(","):
                continue
            controller = "" if kind == "cgroup2" else "cpu"
            if controller in path_by_controller:
                # A container sees only its own group, which is mounted at the top.
                group = Path(path_by_controller[controller])
                below = group.relative_to(root) if group.is_relative_to(root) else Path()
                yield from (Path(mount_point, folder) for folder in (below, *below.parents))
