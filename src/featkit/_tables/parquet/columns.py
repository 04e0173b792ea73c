"""The columns of a Parquet or an Arrow file, read through pyarrow within limits.

Rows come in *blocks*, which can be read on their own: the row groups of Parquet, or all of an Arrow
file. Each reading has an open file to itself, so any thread or forked worker may read. pyarrow's
objects have no types, and are `Any` here.
"""

import contextlib
import re
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

from featkit import _limits as limits
from featkit._errors import DataError
from featkit._io.arrow import ArrowReader
from featkit._io.parquet import ParquetTable
from featkit._io.stores import FileOpener, FileStore, WatchedHandle, read_bytes
from featkit._rows import BLOCK_BYTES
from featkit._tables.parquet import PARQUET_MAGIC

_MAX_BATCH_ROWS = 4096
_BYTES_OF_EMPTY_STRING = 64  # as Python holds it
_MOST_GROWTH = 1024  # of a column of features, from its stored size. Padding compresses very well.
_MAX_IDLE_FILES = 4
_AUDIO_TYPE = re.compile(r"(large_)?binary|struct<(.*, )?(bytes|sampling_rate): ")

# The Parquet files of one table that are open and not in use, by path. To open one means parsing a
# footer that describes all its groups, which must not be done again for each of them.
IdleFiles = dict[str, tuple[WatchedHandle, ParquetTable]]


class FileContents(NamedTuple):
    columns: list[str]
    has_audio: bool  # whether a column has files, or samples with their rate
    writer_name: str  # of the program that wrote the file, if it says


class ColumnBatch(NamedTuple):
    array: Any
    # If the array's last buffer was left unread, this tells where a buffer is in the file.
    offset_in_file: Callable[[Any], int] | None = None


class ColumnFile:
    """Errors are pyarrow's own, or lack the file's name. See `naming_table_in_errors`."""

    def __init__(self, files: FileOpener, path: str, idle: IdleFiles) -> None:
        self.store = FileStore(files, path)
        self._idle = idle
        self._files = files
        self.is_parquet = read_bytes(self.store, 0, len(PARQUET_MAGIC)) == PARQUET_MAGIC
        self.encoding = "parquet" if self.is_parquet else "arrow"

    def describe(self) -> FileContents:
        with self._opened() as table:
            if isinstance(table, ParquetTable):
                schema, writer_name = table.file.schema_arrow, table.file.metadata.created_by
            else:
                schema, writer_name = table.schema, ""
        has_audio = any(_AUDIO_TYPE.match(str(field.type)) for field in schema)
        return FileContents(schema.names, has_audio, writer_name or "")

    def texts(self, name: str) -> list[list[str | None]]:
        """A column of text or of integers, as text, block by block."""
        room = limits.PARQUET_PAGE_BYTES + limits.PARQUET_AUDIO_GROWTH * self.store.size
        blocks: list[list[str | None]] = []
        with self._opened() as table:
            for block in range(_block_count(table)):
                blocks.append([])
                for batch in _text_batches(table, block, name):
                    cells = [_as_text(cell, name) for cell in batch.to_pylist()]
                    room -= _BYTES_OF_EMPTY_STRING * len(cells) + sum(map(len, filter(None, cells)))
                    if room < 0:
                        cause = f"its column {name} unpacks to far more than the file's size"
                        raise DataError(cause, "Remove any huge cell.")
                    blocks[-1] += cells
        return blocks

    def feats(self, block: int) -> Generator[ColumnBatch, None, None]:
        """The column `feats` of one block, a few megabytes at a time."""
        with self._opened() as table:
            if isinstance(table, ParquetTable):
                rows = _feats_batch_rows(table, block)
                for batch in table.batches(block, ["feats"], rows, may_be_large=True):
                    yield ColumnBatch(batch.column(0))
                return
            for batch in table:
                if not batch.is_in_place:
                    yield ColumnBatch(batch.column("feats"))
                    continue
                numbers = batch.unread_column("feats").buffers()[-1]
                array = batch.column("feats", without=[numbers] if numbers else [])
                yield ColumnBatch(array, batch.offset_in_file)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[ParquetTable | ArrowReader]:
        path = self.store.path
        handle, table = self._idle.pop(path, None) or (self._files.open(path), None)
        try:
            if self.is_parquet:
                table = table or ParquetTable(handle.descriptor, path)
                yield table
                self._idle[path] = handle, table
                for oldest in list(self._idle)[:-_MAX_IDLE_FILES]:
                    self._idle.pop(oldest, None)
            else:
                with open(handle.descriptor, "rb", closefd=False) as stream:
                    yield ArrowReader(stream, path, is_lazy=True)
        finally:  # A change of the file is the true cause of any other error.
            self.store.check(handle)


def _block_count(table: ParquetTable | ArrowReader) -> int:
    return int(table.file.num_row_groups) if isinstance(table, ParquetTable) else 1


def _text_batches(table: ParquetTable | ArrowReader, block: int, name: str) -> Iterator[Any]:
    if isinstance(table, ParquetTable):
        if table.leaves_of([name]) != [name]:
            raise _not_text_error(name)
        if table.file.metadata.row_group(block).num_rows:
            yield from (batch.column(0) for batch in table.batches(block, [name], _MAX_BATCH_ROWS))
        return
    for batch in table:
        column = batch.column(name)
        if column.type.num_fields:
            raise _not_text_error(name)
        # Every row may repeat one large cell of a dictionary.
        step = 1 if hasattr(column, "dictionary") else _MAX_BATCH_ROWS
        yield from (column.slice(first, step) for first in range(0, len(column), step))


def _as_text(cell: object, column: str) -> str | None:
    if cell is None or isinstance(cell, str):
        return cell
    if type(cell) is not int:
        raise _not_text_error(column)
    return str(cell)


def _not_text_error(column: str) -> DataError:
    return DataError(f"its column {column} holds neither text nor integers", "Cast or rename it.")


def _feats_batch_rows(table: ParquetTable, group: int) -> int:
    """One cell may go on over any number of pages, so the limit on a page does not bound it."""
    chunks: Sequence[Any] = [table.chunk(group, leaf) for leaf in table.leaves_of(["feats"])]
    unpacked = 4 * sum(max(0, int(chunk.num_values)) for chunk in chunks)
    stored = sum(int(chunk.total_compressed_size) for chunk in chunks)
    limit = max(limits.PARQUET_PAGE_BYTES, _MOST_GROWTH * stored)
    if unpacked > limit:
        raise DataError(
            f"its features unpack to {unpacked} bytes, and the most is {limit}",
            "Write the table with use_dictionary=False and compression='none'.",
        )
    rows = int(table.file.metadata.row_group(group).num_rows)
    return max(1, min(_MAX_BATCH_ROWS, 2 * BLOCK_BYTES * rows // max(1, unpacked)))
