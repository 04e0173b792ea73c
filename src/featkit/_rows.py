"""Arrays that need not be in memory.

The samples or the features of a ten-hour recording take gigabytes. So anything long travels as
`Rows`: a shape, and a way to read any range of the first axis. A resampler, a feature extractor or
CMVN is `Rows` over other `Rows`, and nothing is computed until a writer reads a block.

Short values are plain arrays. The functions here take either form.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")
Array = NDArray[Any]
Span = tuple[int, int]  # the first row, and the one after the last

# A block of this size stays in the processor's cache on its way from reader to writer.
BLOCK_BYTES = 2**21
# Anything larger is never held whole. It is 4.4 minutes of 80 bins, or of samples at 16 kHz.
LONG_BYTES = 2**23

# glibc hands freed memory back to the system above twice the largest block that it has yet seen
# freed. This array, which is never touched, raises that threshold. Without it, most later arrays
# would land on fresh pages.
np.empty(LONG_BYTES, np.uint8)


class OrderedMap(Protocol):
    """Like the built-in `map`. It may work on many threads, but gives the results in order."""

    def __call__(
        self, work: Callable[[Item], Outcome], items: Iterable[Item], /
    ) -> Iterator[Outcome]: ...


class Rows:
    """An array whose rows are read or computed on demand.

    A subclass sets `shape` and `dtype`, and defines `read`.
    """

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def read(self, first: int, stop: int) -> Array:
        """Rows `first` to `stop - 1`, which must exist, as a new array. Any thread may call it."""
        raise NotImplementedError

    def prepare(self, each: OrderedMap) -> None:
        """Do what needs a pass over all rows, such as finding their mean, on the threads of `each`.

        It is called once, before the rows are read in blocks.
        """

    def whole(self) -> Array:
        return self.read(0, self.shape[0])

    def spans(self) -> Iterator[Span]:
        """The blocks in which the rows are best read."""
        rows_per_block = BLOCK_BYTES * self.shape[0] // max(1, self.nbytes)
        return split_into_spans(self.shape[0], rows_per_block)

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
        """Whether the rows are too many to be held at once."""
        return self.nbytes > LONG_BYTES


class MappedRows(Rows):
    """Other rows after `function`, which treats each row alone, keeps its shape, and gives `dtype`.

    A cast is an example.
    """

    def __init__(self, rows: Rows, function: Callable[[Array], Array], dtype: DTypeLike) -> None:
        self._rows = rows
        self._function = function
        self.shape = rows.shape
        self.dtype = np.dtype(dtype)

    def read(self, first: int, stop: int) -> Array:
        return self._function(self._rows.read(first, stop))

    def prepare(self, each: OrderedMap) -> None:
        self._rows.prepare(each)

    def spans(self) -> Iterator[Span]:
        return self._rows.spans()

    @property
    def is_long(self) -> bool:
        return self._rows.is_long


class RepeatedRows(Rows):
    """An array, and then its last row again and again, up to a `total`. Padding is an example."""

    def __init__(self, head: Array, total: int) -> None:
        self.head = head
        self.shape = (total, *head.shape[1:])
        self.dtype = head.dtype

    def read(self, first: int, stop: int) -> Array:
        return self.head.take(np.arange(first, stop), axis=0, mode="clip")


def read_rows(value: Array | Rows, first: int, stop: int) -> Array:
    """`value[first:stop]`. Of an array this is a view, and not a copy."""
    return value.read(first, stop) if isinstance(value, Rows) else value[first:stop]


def read_whole(value: Array | Rows) -> Array:
    """The value in memory, however long it is."""
    return value.whole() if isinstance(value, Rows) else value


def read_unless_long(value: Array | Rows) -> Array | Rows:
    """The value in memory if it is short, and otherwise as it is."""
    return value.whole() if isinstance(value, Rows) and not value.is_long else value


def read_blocks(value: Array | Rows, each: OrderedMap = map) -> Iterable[Array]:
    """All rows in order, a block at a time, read through `each`. An array is one block."""
    if not isinstance(value, Rows):
        return (value,)
    return each(lambda span: value.read(*span), value.spans())


def map_rows(
    value: Array | Rows, function: Callable[[Array], Array], dtype: DTypeLike
) -> Array | Rows:
    """Apply `function` to a short value at once, and to a long one as its blocks are read."""
    value = read_unless_long(value)
    return MappedRows(value, function, dtype) if isinstance(value, Rows) else function(value)


def split_into_spans(count: int, step: int) -> Iterator[Span]:
    """Cover `count` rows with spans of `step` rows, or at least one. The last may be shorter."""
    step = max(1, step)
    return ((first, min(count, first + step)) for first in range(0, count, step))


def split_rows(rows: Array, counts: Iterable[int]) -> list[Array]:
    """Undo a concatenation: views of consecutive rows, `counts[i]` in the i-th."""
    edges = itertools.accumulate(counts, initial=0)
    return [rows[first:stop] for first, stop in itertools.pairwise(edges)]
