"""Many named tuples as columns: an object for each costs more than a short utterance does."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T", bound=tuple[Any, ...])


class Columns(Sequence[T]):
    """Of the first fields of `kind`. The others have their defaults."""

    def __init__(self, kind: Any, *columns: Sequence[Any]) -> None:
        rest = [[kind._field_defaults[x]] * len(columns[0]) for x in kind._fields[len(columns) :]]
        self._kind, self.columns = kind, (*columns, *rest)

    def __len__(self) -> int:
        return len(self.columns[0])

    def __iter__(self) -> Iterator[T]:
        return map(tuple.__new__, itertools.repeat(self._kind), zip(*self.columns, strict=True))

    def __getitem__(self, index: Any) -> Any:
        picked = [column[index] for column in self.columns]
        return Columns(self._kind, *picked) if isinstance(index, slice) else self._kind(*picked)


def columns_of(rows: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
    """There must be a row."""
    return rows.columns if isinstance(rows, Columns) else tuple(zip(*rows, strict=True))


def none_missing(rows: Sequence[Any]) -> bool:
    return isinstance(rows, Columns) or all(rows)
