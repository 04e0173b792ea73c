"""The `feats` of a Parquet or an Arrow file that another program wrote, such as `datasets`.

In Arrow, a column of matrices is one flat array of numbers, a list of where each frame starts in
that, and a list of where each matrix starts among the frames. A saved dataset has those numbers
as they are, so they are read in place. pyarrow can unpack Parquet only from the start of a row
group. So a reader that goes by key unpacks each group once, into the spool.
"""

import bisect
import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from featkit._errors import DataError, raise_unless_skippable
from featkit._io.cursor import ByteCursor
from featkit._io.parquet import naming_table_in_errors
from featkit._io.spool import Spool
from featkit._io.stores import ByteStore, MemoryStore
from featkit._rows import Array
from featkit._tables.parquet.columns import ColumnBatch, ColumnFile
from featkit._tables.parquet.pages import STORABLE_TYPES
from featkit._tables.stored import DenseArray, StoredArray

_Outcome = StoredArray | DataError
_Keep = Callable[
    [memoryview], ByteStore
]  # holds the numbers of a batch while its values are in use

_NUMPY_NAMES = {"halffloat": "float16", "float": "float32", "double": "float64"}


class ForeignFeats:
    def __init__(self, file: ColumnFile, block_rows: Sequence[int]) -> None:
        self._file = file
        # Block i has the rows from _edges[i] up to _edges[i + 1].
        self._edges = list(itertools.accumulate(block_rows, initial=0))
        self._unpacked: dict[int, list[_Outcome]] = {}
        # A forked worker reads what its parent had unpacked, but must not write to the same spool.
        self._by_process: dict[int, tuple[Spool, threading.Lock]] = {}

    def open(self, row: int) -> StoredArray:
        block = bisect.bisect_right(self._edges, row) - 1
        if block not in self._unpacked:
            spool, lock = self._by_process.setdefault(os.getpid(), (Spool(), threading.Lock()))
            with lock:
                if block not in self._unpacked:
                    values = self._read_block(block, lambda data: spool.record([bytes(data)]))
                    self._unpacked[block] = list(values)
        outcome = self._unpacked[block][row - self._edges[block]]
        if isinstance(outcome, DataError):
            raise type(outcome)(*outcome.args)  # a new one, as it may be opened again
        return outcome

    def scan(self) -> Iterator[_Outcome]:
        for block in range(len(self._edges) - 1):
            yield from self._read_block(block, MemoryStore)

    def _read_block(self, block: int, keep: _Keep) -> Iterator[_Outcome]:
        """Yield an outcome for each row. Damage is that of all the rows that are left."""
        first, stop = self._edges[block : block + 2]
        left = stop - first
        if not left:
            return
        try:
            with (
                naming_table_in_errors(f"rows {first + 1} to {stop}"),
                contextlib.closing(self._file.feats(block)) as batches,
            ):
                for batch in batches:
                    if len(batch.array) > left:
                        raise ValueError("it has more features than keys")
                    for outcome in self._values_of(batch, keep):
                        left -= 1
                        yield outcome
                if left:
                    raise ValueError("it has more keys than features")
        except DataError as error:
            yield from itertools.repeat(raise_unless_skippable(error), left)

    def _values_of(self, batch: ColumnBatch, keep: _Keep) -> Iterator[_Outcome]:
        lists = _NestedLists(batch.array)
        store: ByteStore
        if batch.offset_in_file and lists.numbers:
            store, start = self._file.store, batch.offset_in_file(lists.numbers)
        else:
            store, start = keep(memoryview(lists.numbers or b"").cast("B")), 0
        for row in range(len(batch.array)):
            try:
                first_number, shape = lists.locate(row)
                cursor = ByteCursor(store, start + first_number * lists.dtype.itemsize)
                yield DenseArray(cursor, shape, lists.dtype, self._file.encoding)
            except DataError as error:
                yield error.with_traceback(None)


class _NestedLists:
    """The structure of an array of lists of numbers, or of lists of such lists."""

    def __init__(self, array: Any) -> None:
        level = getattr(array, "storage", array)  # With `datasets` imported, it is an Array2D.
        self._starts: list[Array] = []  # for each level of lists, where they start in the next
        self._nulls = [_null_positions(level)]
        while (starts := _list_starts(level)) is not None:
            level = level.values
            self._starts.append(starts)
            self._nulls.append(_null_positions(level))
        type_name = _NUMPY_NAMES.get(str(level.type), str(level.type))
        if type_name not in STORABLE_TYPES or not self._starts:
            raise DataError(f"its column feats holds {array.type}, and no lists of numbers")
        self.dtype = np.dtype(type_name)
        self.numbers = level.buffers()[1]
        self._first_number: int = level.offset

    def locate(self, row: int) -> tuple[int, tuple[int, ...]]:
        """Where a row's numbers start in their buffer, and their shape."""
        first, stop = row, row + 1
        shape = []
        for starts, nulls in zip(self._starts, self._nulls, strict=False):
            _refuse_nulls(nulls, first, stop)
            lengths = np.diff(starts[first : stop + 1])
            if len(lengths) > 1 and lengths.min() != lengths.max():
                raise DataError(f"its frames have from {lengths.min()} to {lengths.max()} values")
            shape.append(int(lengths[0]) if len(lengths) else 0)
            first, stop = int(starts[first]), int(starts[stop])
        _refuse_nulls(self._nulls[-1], first, stop)
        return self._first_number + first, tuple(shape)


def _list_starts(array: Any) -> Array | None:
    """Where each list starts among `array.values`, and where the last ends. None if no lists.

    This reads the buffers, since pyarrow's `to_numpy` imports pandas, which takes half a second.
    """
    kind = type(array).__name__
    positions = slice(array.offset, array.offset + len(array) + 1)
    if kind == "FixedSizeListArray":
        return np.arange(positions.start, positions.stop) * int(array.type.list_size)
    if kind not in ("ListArray", "LargeListArray"):
        return None
    if not len(array):
        return np.zeros(1, np.int64)
    offset_type = np.int32 if kind == "ListArray" else np.int64
    return np.frombuffer(array.buffers()[1], offset_type, positions.stop)[positions]


def _null_positions(array: Any) -> Array:
    bitmap = array.buffers()[0] if array.null_count else None
    if bitmap is None:
        return np.zeros(0, np.int64)
    is_valid = np.unpackbits(np.frombuffer(bitmap, np.uint8), bitorder="little")
    return np.flatnonzero(is_valid[array.offset : array.offset + len(array)] == 0)


def _refuse_nulls(positions: Array, first: int, stop: int) -> None:
    if len(positions) and positions.searchsorted(first) < positions.searchsorted(stop):
        raise DataError("its features are null, or have a null among them")
