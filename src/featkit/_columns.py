"""A list of named tuples that is stored as one list for each field.

A corpus may have millions of one-second utterances, and making a tuple for each costs more than
computing its features. So lists are parsed, checked and pickled by columns. `Columns` still behaves
as a sequence of rows, and `column` takes a field from either form:

    batch = Columns(Utterance, key=keys, source=sources)
    batch[0].key                   # A row is made only when it is asked for.
    column(batch, Utterance.key)   # This is `keys` itself, and type checkers know it holds str.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast, overload

Row = TypeVar("Row", bound=NamedTuple, covariant=True)
Field = TypeVar("Field")


class Columns(Sequence[Row]):
    """Rows of the named tuple `row_type`, held as columns of equal length.

    Columns are given as the tuple's own arguments are: in order, or by name. A field that is given
    no column has its default in every row.
    """

    def __init__(
        self, row_type: type[Row], /, *in_order: Sequence[object], **by_name: Sequence[object]
    ) -> None:
        length = len(in_order[0] if in_order else by_name[row_type._fields[0]])
        later_columns = [
            by_name.pop(name) if name in by_name else [row_type._field_defaults[name]] * length
            for name in row_type._fields[len(in_order) :]
        ]
        if by_name:
            raise TypeError(f"{row_type.__name__} has no further field {min(by_name)}")
        self._row_type = row_type
        self.columns: tuple[Sequence[Any], ...] = (*in_order, *later_columns)

    def __len__(self) -> int:
        return len(self.columns[0])

    def __iter__(self) -> Iterator[Row]:
        # A named tuple's own __new__ is Python code, and `tuple.__new__` is not.
        return map(tuple.__new__, itertools.repeat(self._row_type), zip(*self.columns, strict=True))

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> "Columns[Row]": ...

    def __getitem__(self, index: int | slice) -> "Row | Columns[Row]":
        picked = [values[index] for values in self.columns]
        if isinstance(index, slice):
            return Columns(self._row_type, *picked)
        return self._row_type._make(picked)


def column(rows: Sequence[tuple[object, ...]], field: Field) -> Sequence[Field]:
    """One field of every row, as in `column(batch, Utterance.key)`.

    A type checker takes `Utterance.key` for a value of the field's type, which gives the result
    its type. At run time it is the descriptor that picks the field's position out of a tuple.
    """
    pick = cast(Any, field).__get__
    if isinstance(rows, Columns):
        return cast(Sequence[Field], pick(rows.columns))
    return list(map(pick, rows))


def columns_of(rows: Sequence[tuple[object, ...]]) -> tuple[Any, ...]:
    """Every column of one or more rows, in the order of the fields. `column` is better typed."""
    return rows.columns if isinstance(rows, Columns) else tuple(zip(*rows, strict=True))


def none_missing(rows: Sequence[tuple[object, ...] | None]) -> bool:
    """Whether no row is None. `Columns` cannot hold None, so its rows need not be made."""
    return isinstance(rows, Columns) or all(rows)
