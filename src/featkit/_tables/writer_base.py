"""What every writer of a table offers."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from featkit._io.cursor import ByteCursor
from featkit._io.outputs import ListOutput
from featkit._io.sinks import Bytes, WriteAt
from featkit._io.spool import Spool
from featkit._rows import Array, OrderedMap, Rows, Span, read_blocks, split_rows
from featkit._tables.provenance import RecordKeeper
from featkit._tables.stored import DenseArray, bytes_of_array, checked_cast

FillRows = Callable[[int, Array], None]  # with the first row of a block, from any thread


class EncodedArray(NamedTuple):
    """A value as most formats hold it: a header, and then its rows in one type."""

    head: bytes
    body: Array | Rows
    dtype: Any = None  # by default the body's own

    @property
    def size(self) -> int:
        return len(self.head) + self.body.size * (self.dtype or self.body.dtype).itemsize

    def pieces(self) -> Iterator[Bytes]:
        yield self.head
        yield from map(self._encode, read_blocks(self.body))

    def filling(self, write_at: WriteAt) -> FillRows:
        row_bytes = (self.size - len(self.head)) // self.body.shape[0]
        write_at(0, [self.head])
        return lambda row, block: write_at(len(self.head) + row * row_bytes, [self._encode(block)])

    def _encode(self, block: Array) -> Bytes:
        return bytes_of_array(block if self.dtype is None else checked_cast(block, self.dtype))


class FolderForm(NamedTuple):
    """How a format is written with a file for each key."""

    extension: str
    layout: Callable[
        [Array | Rows, float], EncodedArray
    ]  # of a value, and the seconds between frames
    is_by_rows: bool = True  # whether its rows can be filled in any order
    holds_float16: bool = True
    holds_frame_shift: bool = False


class TableWriter:
    holds_float16 = True
    takes_compression = False  # whether --compress means anything to it
    holds_compressed = False  # whether it then takes the bytes, and not the values that they give
    holds_values = True  # as opposed to their places
    holds_frame_shift = False
    has_places = False
    frame_seconds = 0.01
    sinks: tuple[object, ListOutput | None] = None, None  # of its data and its index
    recorder: RecordKeeper | None = None

    def write(self, entries: Iterable[tuple[str, Any]]) -> None:
        """Store arrays, or rows that cannot fail, under new keys. Their memory is used again."""
        raise NotImplementedError

    def write_stack(self, keys: Sequence[str], rows: Array, frames: Sequence[int]) -> None:
        """The same for float32 matrices of so many rows each, one after another."""
        self.write(zip(keys, split_rows(rows, frames), strict=True))

    @contextlib.contextmanager
    def reserve(self, key: str, like: Any, spool: Spool) -> Iterator[FillRows]:
        """A place for a value of this shape and type. If the block fails, it leaves no trace.

        Where bytes must come in order, or cannot be taken back, the rows wait in the spool.
        """
        fill, rows = reserve_in_spool(like.body if isinstance(like, EncodedArray) else like, spool)
        yield fill
        self.write([(key, like._replace(body=rows) if isinstance(like, EncodedArray) else rows)])

    def places(self) -> list[str]:
        """Of the values that were written last, as an index has them."""
        raise NotImplementedError

    def entries_in_record(self, keys: Sequence[str]) -> Iterable[str]:
        """What the table's record calls the values that were written last, under these keys."""
        return keys

    def prefer_text(self) -> None:
        """What `--binary=false` asks for."""


def reserve_in_spool(like: Array | Rows, spool: Spool) -> tuple[FillRows, DenseArray]:
    """What fills a place in the spool, and what then reads it."""
    store = spool.reserve(like.nbytes)
    rows = DenseArray(ByteCursor(store), like.shape, like.dtype, "")
    return EncodedArray(b"", like).filling(store.write_at), rows


def copy_rows(
    rows: Rows, fill: FillRows, each: OrderedMap, then: Callable[[Array], None] | None = None
) -> None:
    """Each block is read and filled in by one thread. `then` sees them all, in order."""

    def move(span: Span) -> Array:
        fill(span[0], block := rows.read(*span))
        return block

    for block in each(move, rows.spans()):
        if then:
            then(block)
