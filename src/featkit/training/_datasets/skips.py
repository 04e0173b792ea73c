"""How a dataset tells its loader of the bad records that it has skipped.

`dataset[index]` must return an item, so for a bad record it returns another one, a *stand-in*.
The loader would rather leave that out of the batch, and it must count the skip in the main process
and not in a worker. But any number of wrappers, such as a Subset, may lie between the two, and they
pass on nothing but indices and items. So the loader puts a `SkipCollector` in a context variable,
where the dataset finds it.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from featkit._errors import DataError

MAX_STAND_IN_TRIES = 1000


class SkippedRecord(NamedTuple):
    key: str
    error: DataError


class CountsSkips(Protocol):
    def _count_skips(self, skipped: list[SkippedRecord]) -> None: ...


@dataclass
class SkipCollector:
    """What happened while a batch was loaded. Whoever opens a collector has the skips counted."""

    loader_epoch: int | None = None  # if `make_loader` has opened it
    skips: list[tuple[CountsSkips, list[SkippedRecord]]] = field(default_factory=list)  # by dataset
    stand_ins: int = 0


OPEN_COLLECTOR: ContextVar[SkipCollector | None] = ContextVar("skip collector", default=None)


@contextlib.contextmanager
def collecting_skips(loader_epoch: int | None = None) -> Iterator[SkipCollector]:
    collector = SkipCollector(loader_epoch)
    token = OPEN_COLLECTOR.set(collector)
    try:
        yield collector
    finally:
        OPEN_COLLECTOR.reset(token)


def no_stand_in_error(last_skipped: SkippedRecord) -> DataError:
    cause = f"no sound record is left to stand in for a bad one: {last_skipped.error.message}"
    return DataError(cause, last_skipped.error.hint)
