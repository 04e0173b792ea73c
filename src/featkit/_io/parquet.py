"""A Parquet file, read through pyarrow in batches that fit in memory.

A Parquet file is stored by "row groups". Within a group, each leaf column, such as `audio.bytes`,
is one "chunk" of compressed "pages". pyarrow's objects have no types, and are `Any` here.
"""

import contextlib
import io
import os
from collections.abc import Collection, Iterator
from typing import IO, Any, NamedTuple

from featkit import _limits as limits
from featkit._errors import (
    DataError,
    EntryError,
    JobError,
    UsageError,
    missing_extra_message,
    resource_limit_error,
    with_location,
)
from featkit._io.stores import ByteStore, FileHandle, StoreAsFile, read_bytes
from featkit._io.thrift import read_struct
from featkit._rows import BLOCK_BYTES

UNCOMPRESSED, SNAPPY = 0, 1  # codecs
_HEADER_BUFFER_BYTES = 256


@contextlib.contextmanager
def naming_table_in_errors(name: str) -> Iterator[None]:
    """Put the name of a Parquet or Arrow file before an error, and call pyarrow's own damage."""
    try:
        yield
    except (JobError, UsageError):
        raise
    except DataError as error:
        raise with_location(error, name) from None
    except Exception as error:
        is_of_pyarrow = type(error).__module__.startswith("pyarrow")
        if not (is_of_pyarrow or isinstance(error, OSError | ValueError | OverflowError)):
            raise
        if limit_error := resource_limit_error(error, f"cannot read {name}"):
            raise limit_error from None
        cause = f"{name}: truncated or damaged: {str(error).strip()}"
        raise EntryError(cause, "Copy or download it again.") from None


class ParquetChunk(NamedTuple):
    """What the file's footer says of a chunk. The names are pyarrow's."""

    codec: int  # UNCOMPRESSED, SNAPPY or another
    num_values: int
    total_uncompressed_size: int
    total_compressed_size: int
    offset: int  # of its first page
    null_count: int | None  # if it has statistics


class ParquetPage(NamedTuple):
    """What the header of a page says."""

    offset: int  # in the file, of the bytes that follow the header
    stored_bytes: int
    unpacked_bytes: int
    values: int  # with the nulls
    has_checksum: bool
    kind: int  # DATA_PAGE, DICTIONARY_PAGE or DATA_PAGE_V2; or 0 for any other
    details: dict[int, Any]  # the header's struct for that kind, by the numbers of its fields


class ParquetTable:
    """An open Parquet file. `file` is pyarrow's `ParquetFile`, and `name` is for errors."""

    def __init__(self, descriptor: int, name: str) -> None:
        try:
            import pyarrow.parquet
        except ImportError:
            raise UsageError(missing_extra_message(f"{name}: Parquet", "parquet")) from None
        self._handle = FileHandle(os.dup(descriptor))
        self.file = pyarrow.parquet.ParquetFile(
            f"/dev/fd/{descriptor}",  # Through Python's own file object, it takes twice as long.
            buffer_size=BLOCK_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        leaves = map(self.file.schema.column, range(self.file.metadata.num_columns))
        self.leaf_numbers: dict[str, int] = {leaf.path: n for n, leaf in enumerate(leaves)}
        self._chunks = _chunks_of_groups(self._handle)
        if any(len(chunks) != self.file.metadata.num_columns for chunks in self._chunks):
            raise ValueError("a group of rows lacks some columns")
        if len(self._chunks) != self.file.num_row_groups:
            raise ValueError("its footer cannot be read")

    def leaves_of(self, names: Collection[str]) -> list[str]:
        """Return the leaves that are these columns, or are within them."""
        prefixes = tuple(f"{name}." for name in names)
        return [leaf for leaf in self.leaf_numbers if leaf in names or leaf.startswith(prefixes)]

    def chunk(self, group: int, leaf: str) -> ParquetChunk:
        return self._chunks[group][self.leaf_numbers[leaf]]

    def batches(
        self, group: int, names: list[str], max_rows: int, *, may_be_large: bool = False
    ) -> Iterator[Any]:
        """Yield these columns of a row group, in batches of at most `max_rows`.

        A batch has fewer rows if a page is large, since every row may repeat one large cell of a
        dictionary. Columns of audio or features `may_be_large`, as for `checked_pages`.
        """
        pages = (
            page
            for leaf in self.leaves_of(names)
            for page in self.checked_pages(group, leaf, may_be_large=may_be_large)
        )
        largest_page = max(map(memory_for_page, pages), default=0)
        rows = min(max_rows, 1 + limits.PARQUET_PAGE_BYTES // 2 // (1 + largest_page))
        yield from self.file.iter_batches(rows, [group], names, use_threads=False)

    def checked_pages(self, group: int, leaf: str, *, may_be_large: bool) -> Iterator[ParquetPage]:
        """Yield the pages of a chunk. Raises if one unpacks to more than the limit.

        A page that `may_be_large` may also be about as large as it is stored, because a recording
        may be long.
        """
        growth = limits.PARQUET_AUDIO_GROWTH if may_be_large else 0
        stream = io.BufferedReader(StoreAsFile(self._handle), _HEADER_BUFFER_BYTES)
        for page in _pages_of_chunk(stream, self.chunk(group, leaf)):
            if page.offset + page.stored_bytes > self._handle.size:
                raise ValueError("a page runs past the end of the file")
            limit = max(limits.PARQUET_PAGE_BYTES, growth * page.stored_bytes)
            if (size := memory_for_page(page)) > limit:
                raise EntryError(
                    f"a page of its column {leaf} unpacks to {size} bytes, and the most is {limit}",
                    "Remove any huge cell, or write the table with a smaller row_group_size.",
                )
            yield page


def memory_for_page(page: ParquetPage) -> int:
    """A run of equal values is stored once, but each takes room when it is read."""
    return max(page.unpacked_bytes, 8 * page.values)


# Two things are read here and not by pyarrow. It tells nothing of pages, although one of a few
# kilobytes may unpack to gigabytes. And if it is asked to describe a damaged chunk, it aborts the
# process. The footer and the header of a page are each a struct in Thrift's compact protocol.

_GROUPS_FIELD, _CHUNKS_FIELD, _DESCRIPTION_FIELD = 4, 1, 3  # each within the one before
_CHUNK_SIZE_FIELDS = (4, 5, 6, 7)  # in the order of `ParquetChunk`
_FIRST_DATA_PAGE_FIELD, _DICTIONARY_PAGE_FIELD = 9, 11
_STATISTICS_FIELD, _NULL_COUNT_FIELD = 12, 3

_UNPACKED_SIZE_FIELD = 2
_STORED_SIZE_FIELD = 3
_CHECKSUM_FIELD = 4
# A header has one of these fields, a struct whose first field counts the values.
DATA_PAGE, DICTIONARY_PAGE, DATA_PAGE_V2 = _PAGE_KINDS = 5, 7, 8
_VALUE_COUNT_FIELD = 1


def _chunks_of_groups(file: ByteStore) -> list[list[ParquetChunk]]:
    """Read the footer, which its size and a magic follow. Damage raises ValueError."""
    size = int.from_bytes(read_bytes(file, file.size - 8, 4), "little")
    footer = io.BytesIO(read_bytes(file, max(0, file.size - 8 - size), size))
    groups = read_struct(footer).get(_GROUPS_FIELD, [])
    try:
        return [
            [_chunk_of(x[_DESCRIPTION_FIELD]) for x in group[_CHUNKS_FIELD]] for group in groups
        ]
    except (KeyError, TypeError, AttributeError):
        raise ValueError("its footer cannot be read") from None


def _chunk_of(fields: dict[int, Any]) -> ParquetChunk:
    codec, values, unpacked, stored = (size_field(fields, field) for field in _CHUNK_SIZE_FIELDS)
    offset = size_field(fields, _FIRST_DATA_PAGE_FIELD)
    offset = min(offset, fields.get(_DICTIONARY_PAGE_FIELD) or offset)
    nulls = fields.get(_STATISTICS_FIELD, {}).get(_NULL_COUNT_FIELD)
    return ParquetChunk(codec, values, unpacked, stored, offset, nulls)


def _pages_of_chunk(file: IO[bytes], chunk: ParquetChunk) -> Iterator[ParquetPage]:
    """Damage raises ValueError."""
    offset = chunk.offset
    end = offset + chunk.total_compressed_size
    while offset < end:
        file.seek(offset)
        header = read_struct(file)
        stored = size_field(header, _STORED_SIZE_FIELD)
        unpacked = size_field(header, _UNPACKED_SIZE_FIELD)
        kinds = [kind for kind in _PAGE_KINDS if kind in header]
        values = sum(size_field(header[kind], _VALUE_COUNT_FIELD) for kind in kinds)
        kind = kinds[0] if len(kinds) == 1 else 0
        details = header[kind] if kind else {}
        start = file.tell()
        yield ParquetPage(start, stored, unpacked, values, _CHECKSUM_FIELD in header, kind, details)
        offset = start + stored


def size_field(struct: object, field: int) -> int:
    size = struct.get(field) if isinstance(struct, dict) else None
    if not isinstance(size, int) or size < 0:
        raise ValueError("the description of a chunk or a page lacks a size")
    return size
