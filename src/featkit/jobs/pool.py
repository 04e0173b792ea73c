"""Run batches on threads and hand back their results in order, with few of them in memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Batches that may wait for each thread, so that one slow batch does not idle the others.
_DEPTH = 3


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

    `on_failure` must unblock any `work` in progress: the threads are waited for after it.
    """
    if threads == 1:
        for batch, _ in batches:
            yield work(batch)
        return
    pending: deque[tuple[Future[R], int]] = deque()
    waiting, budget = 0, threads * _DEPTH * usual_weight
    pool = ThreadPoolExecutor(threads)
    try:
        for batch, weight in batches:
            pending.append((pool.submit(work, batch), weight))
            waiting += weight
            while pending and (
                pending[0][0].done() or (len(pending) > threads and waiting > budget)
            ):
                future, weight = pending.popleft()
                waiting -= weight
                yield future.result()
        while pending:
            yield pending.popleft()[0].result()
    except BaseException:
        on_failure()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
