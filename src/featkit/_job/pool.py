"""How many cores a job may use. Slurm and taskset limit the affinity; containers set a quota, and
leave all cores in view."""

import contextlib
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from featkit import _limits as limits
from featkit._errors import UsageError


def usable_cores(proc: str = "/proc/self") -> int:
    seen = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([seen or 1, *_quotas(Path(proc))])


def _quotas(proc: Path) -> Iterator[int]:
    """Of this process's control group and of each above it, in either version."""
    for group in _groups(proc):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # With no limit it is `max`, or -1.
                quota, period = map(int, " ".join((group / x).read_text() for x in names).split())
                if min(quota, period) > 0:
                    yield math.ceil(quota / period)


def _groups(proc: Path) -> Iterator[Path]:
    with contextlib.suppress(OSError, ValueError):
        lines = (
            line.split(":", 2) for line in os.fsdecode((proc / "cgroup").read_bytes()).splitlines()
        )
        paths = {name: path for _, names, path in lines for name in names.split(",")}
        for mount in os.fsdecode((proc / "mountinfo").read_bytes()).splitlines():
            if " - cgroup" not in mount:
                continue
            (_, _, _, root, top, *_), (kind, _, options) = (x.split() for x in mount.split(" - "))
            name = "" if kind == "cgroup2" else "cpu" if "cpu" in options.split(",") else None
            if name in paths:
                # A container sees only its own group, mounted at the top.
                own = Path(paths[name])
                below = own.relative_to(root) if own.is_relative_to(root) else Path()
                yield from (Path(top, folder) for folder in (below, *below.parents))


# MERGED: Threads that hand back their results in order, with few of them in memory.


T = TypeVar("T")
R = TypeVar("R")

# Usual items that may wait for each thread, so that a slow one does not idle the others.
_DEPTH = 4
# The blocks of one utterance go to one file, so more threads for them would only take memory.
_BLOCK_THREADS = 8


@dataclass
class _Task:
    item: Any
    weight: float
    future: "futures.Future[Any]"


class Pool:
    """The calling thread is one of the `threads`: it takes an item whenever it has no result to
    hand back. One thread more than cores would leave a quarter of them idle.

    While it `is_live`, no item is asked for before the last one's result has been handed back.
    """

    def __init__(self, threads: int | None, is_live: Callable[[], bool] = bool) -> None:
        if threads is not None and not 1 <= threads <= limits.JOBS:
            raise UsageError(f"--jobs must be 1 to {limits.JOBS}, not {threads}")
        self.threads = threads or min(usable_cores(), limits.JOBS)
        self.is_live = is_live
        self._others = futures.ThreadPoolExecutor(max(1, self.threads - 1))
        self._for_blocks = Pool(_BLOCK_THREADS) if self.threads > _BLOCK_THREADS else self

    def close(self) -> None:
        for pool in (self, self._for_blocks):
            pool._others.shutdown(cancel_futures=True)

    def map(self, work: Callable[[T], R], items: Iterable[T], /) -> Iterator[R]:
        """For work that never blocks. None of it outlasts a failure."""
        # About a dozen blocks are in memory, however many threads there are.
        few = self._for_blocks
        return few.weighed(work, ((item, max(1, few.threads / 3)) for item in items), settle=True)

    def weighed(
        self, work: Callable[[T], R], items: Iterable[tuple[T, float]], *, settle: bool = False
    ) -> Iterator[R]:
        """An item's weight is 1 if it is usual. Those that are far heavier do not queue."""
        if self.threads == 1:
            yield from (work(item) for item, _ in items)
            return
        pending, waiting, source = deque[_Task](), 0.0, iter(items)
        try:
            while True:
                while (
                    (len(pending) <= self.threads or waiting < self.threads * _DEPTH)
                    and (settle or not (pending and self.is_live()))
                    and (item := next(source, None))
                ):
                    pending.append(_Task(*item, self._others.submit(work, item[0])))
                    waiting += item[1]
                if not pending:
                    return
                if pending[0].future.done() or not _take_one(work, pending):
                    waiting -= pending[0].weight
                    yield _result(pending.popleft().future)
        finally:
            running = [task.future for task in pending if not task.future.cancel()]
            futures.wait(running if settle else ())


def _result(future: "futures.Future[R]") -> R:
    """Waits in short spells: a signal that another thread has taken does not wake this one."""
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(0.2)
    return future.result()


def _take_one(work: Callable[[Any], Any], pending: Iterable[_Task]) -> bool:
    for task in pending:
        if task.future.cancel():
            task.future = futures.Future()
            try:
                task.future.set_result(work(task.item))
            except Exception as error:  # It waits its turn, so that the first failure is told.
                task.future.set_exception(error)
            return True
    return False
