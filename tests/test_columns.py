"""Named tuples that are held as columns."""

import pickle
from typing import NamedTuple

import pytest

from featkit._columns import Columns, column


class Span(NamedTuple):
    key: str
    start: float = 0.0
    end: float = -1.0


ROWS = [Span("a", 0.0, 1.5), Span("b", 0.0, 2.5)]


def test_columns_behave_as_their_rows():
    spans = Columns(Span, ["a", "b"], end=[1.5, 2.5])
    assert list(spans) == list(pickle.loads(pickle.dumps(spans))) == ROWS
    assert len(spans) == 2 and spans[-1].end == 2.5 and list(spans[:1]) == ROWS[:1]


@pytest.mark.parametrize("rows", [ROWS, Columns(Span, key=["a", "b"], end=[1.5, 2.5])])
def test_a_column_is_found_by_its_field_in_either_form(rows):
    assert column(rows, Span.key) == ["a", "b"]
    assert column(rows, Span.end) == [1.5, 2.5]
    assert column(rows[:0], Span.start) == []


def test_a_misspelled_field_is_refused():
    with pytest.raises(TypeError, match="stop"):
        Columns(Span, ["a"], stop=[1.0])
