"""The interface of a table's writer, and the pieces that all writers share.

A writer gets a value in one of two ways. Short values arrive whole, through `write`. A long value
is never held in memory: `reserve` sets a place aside for it, which any thread may then fill with
blocks of rows.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from featkit._io.cursor import ByteCursor
from featkit._io.outputs import ListOutput
from featkit._io.sinks import Bytes, WriteAt
from featkit._io.spool import Spool
from featkit._rows import Array, OrderedMap, Rows, Span, read_blocks, split_rows
from featkit._tables.notes import EntryNotes
from featkit._tables.provenance import RecordKeeper
from featkit._tables.stored import DenseArray, bytes_of_array, checked_cast

# fill(first_row, block) stores a block of a reserved value. Any thread may call it, in any order.
FillRows = Callable[[int, Array], None]


class EncodedArray(NamedTuple):
    """A value as most formats store it: a header, followed by its rows in one type."""

    head: bytes
    body: Array | Rows
    dtype: np.dtype[Any] | None = None  # the type to store, if it is not that of `body`

    @property
    def size(self) -> int:
        """The number of bytes in the header and the body together."""
        return len(self.head) + self.body.size * (self.dtype or self.body.dtype).itemsize

    def pieces(self) -> Iterator[Bytes]:
        """Yield all the bytes in order. A long body is read one block at a time."""
        yield self.head
        yield from map(self._encode, read_blocks(self.body))

    def start_filling(self, write_at: WriteAt) -> FillRows:
        """Write the header, and return the function that writes rows after it."""
        row_bytes = (self.size - len(self.head)) // self.body.shape[0]
        write_at(0, [self.head])

        def fill(first_row: int, block: Array) -> None:
            write_at(len(self.head) + first_row * row_bytes, [self._encode(block)])

        return fill

    def _encode(self, block: Array) -> Bytes:
        return bytes_of_array(block if self.dtype is None else checked_cast(block, self.dtype))


class TableWriter:
    """Stores values under keys. A subclass needs to implement only `write`.

    The attributes tell a job what the format can hold, so that it can refuse an option at the
    start.
    """

    holds_values = True  # False for an scp on its own, which holds only the places of values.
    holds_float16 = True
    holds_frame_shift = False  # If true, `frame_seconds` goes into the header of each value.
    takes_compression = False  # whether --compress is allowed
    # Whether compressed matrices are stored as such. A text archive takes compression, but stores
    # the numbers that decompressing gives.
    holds_compressed = False
    has_places = False  # whether `places` can be called
    holds_repeats = False  # whether `RepeatedRows` are stored without being written out
    holds_notes = False  # whether `notes` are stored
    holds_record = False  # whether the writer itself stores the record that `recorder` has

    frame_seconds = 0.01
    notes: Mapping[str, EntryNotes] = {}  # by key, for the values of the next write
    sinks: tuple[object, ListOutput | None] = None, None  # where the data and the index go
    recorder: RecordKeeper | None = None  # set by `open_writer`

    def write(self, entries: Iterable[tuple[str, Any]]) -> None:
        """Store each value under its key, which must be new.

        A value is an array, or `Rows` that cannot fail to be read. It may be an `EncodedArray` if
        the writer `holds_compressed`, and it is a place if the writer holds no values. The caller
        reuses the arrays' memory, so a writer must copy whatever it keeps.
        """
        raise NotImplementedError

    def write_stack(self, keys: Sequence[str], rows: Array, frames: Sequence[int]) -> None:
        """Store float32 matrices that lie one after another in `rows`, with these lengths."""
        self.write(zip(keys, split_rows(rows, frames), strict=True))

    @contextlib.contextmanager
    def reserve(
        self, key: str, like: Array | Rows | EncodedArray, spool: Spool
    ) -> Iterator[FillRows]:
        """Set a place aside for a long value with the shape and type of `like`.

        If the `with` block fails, the value leaves no trace in the table. This default collects the
        rows in the spool, which suits outputs that must be written in order or cannot be undone.
        """
        fill, rows = reserve_in_spool(like.body if isinstance(like, EncodedArray) else like, spool)
        yield fill
        self.write([(key, like._replace(body=rows) if isinstance(like, EncodedArray) else rows)])

    def places(self) -> list[str]:
        """Where the values of the latest write are, in an scp's notation."""
        raise NotImplementedError

    def entries_in_record(self, keys: Sequence[str]) -> Iterable[str]:
        """The names that the `TableRecord` uses for the values of the latest write."""
        return keys

    def prefer_text(self) -> None:
        """Write text if the format has a text form, as `--binary=false` asks."""


def reserve_in_spool(like: Array | Rows, spool: Spool) -> tuple[FillRows, DenseArray]:
    """Make room for an array in the spool. Return what fills it, and what reads it afterwards."""
    store = spool.reserve(like.nbytes)
    rows = DenseArray(ByteCursor(store), like.shape, like.dtype, "")
    return EncodedArray(b"", like).start_filling(store.write_at), rows


def copy_rows(
    rows: Rows, fill: FillRows, each: OrderedMap, then: Callable[[Array], None] | None = None
) -> None:
    """Copy long rows into a reserved place, with each block read and stored by one thread.

    `then` is called with every block, in order, on the calling thread.
    """

    def copy_block(span: Span) -> Array:
        first, stop = span
        block = rows.read(first, stop)
        fill(first, block)
        return block

    for block in each(copy_block, rows.spans()):
        if then:
            then(block)
