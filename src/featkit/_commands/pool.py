"""Run batches on threads and hand back their results in order, with few of them in memory."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Batches that may wait for each thread, so that one slow batch does not idle the others.
_DEPTH = 4


@dataclass
class _Task(Generic[T, R]):
    batch: T
    weight: int
    future: Future[R]


def batched(
    items: Iterable[T], weigh: Callable[[T], int], limit: int
) -> Iterator[tuple[list[T], int]]:
    """Runs of items, each closed once it weighs `limit`; and their weights."""
    batch, weight = [], 0
    for item in items:
        batch.append(item)
        if (weight := weight + weigh(item)) >= limit:
            yield batch, weight
            batch, weight = [], 0
    if batch:
        yield batch, weight


def in_order(
    work: Callable[[T], R],
    batches: Iterable[tuple[T, int]],
    threads: int,
    usual_weight: int,
    on_failure: Callable[[], None],
) -> Generator[R, None, None]:
    """`work(batch)` for each (batch, weight). Batches far above the usual weight do not queue.

    The calling thread is one of the `threads`: it takes a batch whenever it has no result to hand
    back. One thread more than cores would leave a quarter of them idle.
    `on_failure` must unblock any `work` in progress: the threads are waited for after it.
    """
    if threads == 1:
        for batch, _ in batches:
            yield work(batch)
        return
    pending: deque[_Task[T, R]] = deque()
    waiting, budget = 0, threads * _DEPTH * usual_weight
    pool = ThreadPoolExecutor(threads - 1)
    source = iter(batches)
    try:
        while True:
            while (len(pending) <= threads or waiting < budget) and (item := next(source, None)):
                pending.append(_Task(*item, pool.submit(work, item[0])))
                waiting += item[1]
            if not pending:
                return
            if pending[0].future.done() or not _take_one(work, pending):
                waiting -= pending[0].weight
                yield _result(pending.popleft().future)
    except BaseException:
        on_failure()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _result(future: Future[R]) -> R:
    """Waits in short spells: a signal that another thread has taken does not wake this one."""
    while not future.done():
        with contextlib.suppress(TimeoutError):
            future.exception(0.2)
    return future.result()


def _take_one(work: Callable[[T], R], pending: Iterable[_Task[T, R]]) -> bool:
    for task in pending:
        if task.future.cancel():
            task.future = Future()
            task.future.set_result(work(task.batch))
            return True
    return False
