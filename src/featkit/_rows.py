"""Samples or frames that need not be in memory. Whatever is long travels as `Rows`."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")
R = TypeVar("R")
Array = NDArray[Any]
Span = tuple[int, int]  # the first row, and the one after the last

# So much stays in the cache on its way through.
BLOCK_BYTES = 2**21
# Anything larger is never held whole. It is 4.4 minutes of 80 bins, or of samples at 16 kHz.
LONG_BYTES = 2**23

# glibc hands freed memory back to the system above twice the largest block that it has yet seen
# freed. Without this one, which is never touched, most arrays would land on fresh pages.
np.empty(LONG_BYTES, np.uint8)


class OrderedMap(Protocol):
    """Like `map`, and in order too, but perhaps on many threads."""

    def __call__(self, work: Callable[[T], R], items: Iterable[T], /) -> Iterator[R]: ...


class Rows:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self, first: int, stop: int) -> Array:
        """A new array, from any thread. The range is inside the first axis."""
        raise NotImplementedError

    def prepare(self, each: OrderedMap) -> None:
        """Called before the rows are read in blocks, for what needs a look at all of them."""

    def whole(self) -> Array:
        return self.read(0, self.shape[0])

    def spans(self) -> Iterator[Span]:
        """The blocks to read it in."""
        return split_into_spans(self.shape[0], BLOCK_BYTES * self.shape[0] // max(1, self.nbytes))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_long(self) -> bool:
        return self.nbytes > LONG_BYTES


def split_into_spans(count: int, step: int) -> Iterator[Span]:
    step = max(1, step)
    return ((first, min(count, first + step)) for first in range(0, count, step))


def split_rows(rows: Array, counts: Iterable[int]) -> list[Array]:
    return [rows[a:b] for a, b in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def read_blocks(value: Array | Rows, each: OrderedMap = map) -> Iterable[Array]:
    if not isinstance(value, Rows):
        return (value,)
    return each(lambda span: value.read(*span), value.spans())


def read_rows(value: Array | Rows, first: int, stop: int) -> Array:
    return value.read(first, stop) if isinstance(value, Rows) else value[first:stop]


def read_whole(value: Array | Rows) -> Array:
    return value.whole() if isinstance(value, Rows) else value


def read_unless_long(value: Array | Rows) -> Array | Rows:
    """In memory, unless it is long."""
    return value.whole() if isinstance(value, Rows) and not value.is_long else value


class MappedRows(Rows):
    """A function of each row on its own, which gives this type."""

    def __init__(self, rows: Rows, function: Callable[[Array], Array], dtype: Any) -> None:
        self._rows, self._function = rows, function
        self.shape, self.dtype = rows.shape, np.dtype(dtype)

    def read(self, first: int, stop: int) -> Array:
        return self._function(self._rows.read(first, stop))

    def prepare(self, each: OrderedMap) -> None:
        self._rows.prepare(each)

    def spans(self) -> Iterator[Span]:
        return self._rows.spans()

    @property
    def is_long(self) -> bool:
        return self._rows.is_long


def map_rows(value: Array | Rows, function: Callable[[Array], Array], dtype: Any) -> Array | Rows:
    value = read_unless_long(value)
    return MappedRows(value, function, dtype) if isinstance(value, Rows) else function(value)
