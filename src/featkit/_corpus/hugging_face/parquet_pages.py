"""The audio files in a chunk of Parquet, found in its pages without pyarrow.

Through pyarrow, audio is unpacked a page at a time and then copied twice, which takes nearly as
long as its features. Here a file in a page that is not compressed is a range of bytes, and one in a
page of Snappy is unpacked while it is in the cache. Either can be reached again by its `Cell`.

This reads what pyarrow and `datasets` write by default. Anything else raises ValueError, as does
any damage, and the caller then leaves the chunk to pyarrow.

A page of data has "levels", which tell the rows that are not null, and then their values. Those
are either each a length and so many bytes, or indexes into an earlier page, the dictionary.
"""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np

from featkit._corpus.hugging_face.cells import Cell, PlacedStore, store_at
from featkit._io.parquet import (
    DATA_PAGE,
    DATA_PAGE_V2,
    DICTIONARY_PAGE,
    SNAPPY,
    UNCOMPRESSED,
    ParquetPage,
    ParquetTable,
    size_field,
)
from featkit._io.snappy import SnappyReader
from featkit._io.stores import FileOpener, FileStore, MemoryStore, read_bytes
from featkit._io.thrift import read_varint

_PLAIN, _RUNS = 0, 3  # encodings
_BY_DICTIONARY = (2, 8)
# Fields of the pages' headers.
_ENCODING_FIELDS = {DATA_PAGE: 2, DICTIONARY_PAGE: 2, DATA_PAGE_V2: 4}
_LEVEL_ENCODING = 3
_V2_LEVEL_BYTES, _V2_REPETITION_BYTES, _V2_IS_COMPRESSED = 5, 6, 7


def files_in_chunk(
    table: ParquetTable, group: int, leaf: str, files: FileOpener, path: str
) -> Iterator[PlacedStore | None]:
    """Yield each row's audio file, or None for a row that has none."""
    column = table.file.schema.column(table.leaf_numbers[leaf])
    codec = table.chunk(group, leaf).codec
    pages = list(table.checked_pages(group, leaf, may_be_large=True))
    is_usual = codec in (UNCOMPRESSED, SNAPPY) and not column.max_repetition_level
    if not is_usual or any(page.has_checksum or not page.kind for page in pages):
        raise ValueError("the chunk is not of the usual kind")

    dictionary = None
    for page in pages:
        reader = _PageReader(page, codec == SNAPPY, files, path)
        encoding = page.details.get(_ENCODING_FIELDS[page.kind])
        if page.kind == DICTIONARY_PAGE and encoding in (_PLAIN, *_BY_DICTIONARY):
            dictionary = _Dictionary(reader.values(page.values), files, path)
            continue
        are_present = reader.which_are_present(column.max_definition_level)
        count = sum(are_present)
        if encoding == _PLAIN:
            values = reader.values(count)
        elif encoding in _BY_DICTIONARY and dictionary:
            values = map(dictionary.entry, reader.indexes(count))
        else:
            raise ValueError("a page is not of the usual kind")
        for is_present in are_present:
            yield next(values) if is_present else None


class _PageReader:
    """Reads a page from its start to its end."""

    def __init__(self, page: ParquetPage, is_snappy: bool, files: FileOpener, path: str) -> None:
        self._page = page
        self._files = files
        self._file = FileStore(files, path)
        self._offset = page.offset
        self._stop = page.offset + page.stored_bytes
        self._snappy = None
        self._v2_levels = b""
        if page.kind == DATA_PAGE_V2:  # Its levels come first, and are never compressed.
            if size_field(page.details, _V2_REPETITION_BYTES):
                raise ValueError("a page is not of the usual kind")
            self._v2_levels = self._read(size_field(page.details, _V2_LEVEL_BYTES))
            is_snappy = is_snappy and bool(page.details.get(_V2_IS_COMPRESSED, True))
        if is_snappy:
            size = page.unpacked_bytes - len(self._v2_levels)
            self._snappy = SnappyReader.at_start(self._file, self._offset, size)

    def which_are_present(self, full_level: int) -> list[bool]:
        page = self._page
        if not full_level:
            return [True] * page.values
        if page.kind == DATA_PAGE_V2:
            levels = self._v2_levels
        elif page.details.get(_LEVEL_ENCODING) == _RUNS:
            levels = self._read(self._read_length())
        else:
            raise ValueError("a page is not of the usual kind")
        return [x == full_level for x in _decode_runs(levels, full_level.bit_length(), page.values)]

    def indexes(self, count: int) -> list[int]:
        data = self._read(self._remaining())
        return _decode_runs(data[1:], int.from_bytes(data[:1]), count)

    def values(self, count: int) -> Iterator[PlacedStore]:
        values = self._each_value(count)
        # Where it costs nothing, all the lengths are checked before any is believed.
        return values if self._snappy else iter(list(values))

    def _each_value(self, count: int) -> Iterator[PlacedStore]:
        for number in range(1, count + 1):
            size = self._read_length()
            if size > self._remaining() or (number == count and size != self._remaining()):
                raise ValueError("the values do not fill their page")
            if self._snappy:
                cell: Cell = ("snappy", *self._snappy.place())
                yield PlacedStore(MemoryStore(self._snappy.read(size)), cell)
            else:
                cell = ("bytes", self._offset)
                self._offset += size
                yield PlacedStore(store_at(cell, size, self._files, self._file.path), cell)

    def _remaining(self) -> int:
        return self._snappy.remaining if self._snappy else self._stop - self._offset

    def _read_length(self) -> int:
        return int.from_bytes(self._read(4), "little")

    def _read(self, count: int) -> bytes:
        if count > self._remaining():
            raise ValueError("a value runs past the end of its page")
        if self._snappy:
            return bytes(self._snappy.read(count))
        self._offset += count
        return read_bytes(self._file, self._offset - count, count)


class _Dictionary:
    """Writers number the entries as they first come, so these are read as the rows need them."""

    def __init__(self, entries: Iterator[PlacedStore], files: FileOpener, path: str) -> None:
        self._entries = entries
        self._files = files
        self._path = path
        self._passed: list[tuple[Cell, int]] = []  # each with its size

    def entry(self, index: int) -> PlacedStore:
        if index < len(self._passed):
            cell, size = self._passed[index]
            return PlacedStore(store_at(cell, size, self._files, self._path), cell)
        for entry in self._entries:
            self._passed.append((entry.cell, entry.size))
            if index < len(self._passed):
                return entry
        raise ValueError("an index is beyond its dictionary")


def _decode_runs(data: bytes, bits: int, count: int) -> list[int]:
    """Decode `count` numbers of so many bits, in Parquet's mixture of two kinds of run.

    A run starts with a number. If that is even, half of it is how often one value comes. If it is
    odd, half of it counts groups of eight values, which are packed from the lowest bit up.
    """
    numbers: list[Any] = []
    stream = io.BytesIO(data)
    while len(numbers) < count:
        length, is_packed = divmod(read_varint(stream), 2)
        size = length * bits if is_packed else (bits + 7) // 8
        if not length or bits > 32 or size > len(data) - stream.tell():
            raise ValueError("the levels or the indexes of a page cannot be read")
        run = stream.read(size)
        if is_packed and bits:
            each_bit = np.unpackbits(np.frombuffer(run, np.uint8), bitorder="little")
            numbers += (each_bit.reshape(-1, bits) @ (1 << np.arange(bits))).tolist()
        else:
            numbers += [int.from_bytes(run, "little")] * min(
                count, length * (8 if is_packed else 1)
            )
    return numbers[:count]
