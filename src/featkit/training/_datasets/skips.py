"""What goes wrong while items are loaded, heard through whatever wraps the dataset."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from featkit._errors import DataError

Losses = list[tuple[str, DataError]]


@dataclass
class SkipCollector:
    losses: list[tuple[Any, Losses]] = field(default_factory=list)  # each after its dataset
    stand_ins: int = 0
    epoch: int | None = None  # of the loader that has opened it


OPEN_TALLY: ContextVar[SkipCollector | None] = ContextVar("tally", default=None)


@contextlib.contextmanager
def tallying() -> Iterator[SkipCollector]:
    """Whoever opens one has its losses accounted for, and decides on its stand-ins."""
    token = OPEN_TALLY.set(tally := SkipCollector())
    try:
        yield tally
    finally:
        OPEN_TALLY.reset(token)


@contextlib.contextmanager
def naming(key: str, function: str) -> Iterator[None]:
    """The caller's own function keeps its exception, which is told the record."""
    try:
        yield
    except Exception as error:
        error.add_note(f"in the {function}, on the record {key}")
        raise
