"""Parquet as Hugging Face writes it: a column of audio files, beside their text.

A cell of audio is a struct of the file's `bytes` and its `path`, or just the bytes. A row that has
only a path is read as a row of any other manifest.

A Parquet file is stored by "row groups". Within a group, each leaf column, such as `audio.bytes`,
is one "chunk" of compressed "pages". pyarrow's objects have no types, and are `Any` here.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from featkit import _limits as limits
from featkit._audio.sources import AudioSource
from featkit._corpus.manifests.fields import ManifestColumns
from featkit._corpus.manifests.rows import ManifestRowParser
from featkit._corpus.reading import ReadingContext, UnsupportedUtterance, key_from_file_name
from featkit._corpus.utterances import Utterance, Utterances
from featkit._errors import (
    DataError,
    EntryError,
    JobError,
    UsageError,
    missing_extra_message,
    with_location,
)
from featkit._io.file_types import PeekedInput
from featkit._io.records import RecordFields
from featkit._io.spool import Spool
from featkit._io.stores import ByteStore, MemoryStore
from featkit._options.job import ManifestOptions
from featkit._rows import BLOCK_BYTES

_MAX_BATCH_ROWS = 1024  # that are read at a time without their audio


class _RowGroup(NamedTuple):
    number: int
    rows: range  # which count from 1 in the whole file
    audio_chunk: Any  # pyarrow's description of the audio's bytes, or None if there are none

    @property
    def mean_audio_bytes(self) -> int:
        return 1 + max(0, int(self.audio_chunk.total_uncompressed_size)) // len(self.rows)


def utterances(file: PeekedInput, shard: AudioSource, context: ReadingContext) -> Utterances:
    """Yield an utterance for each row, without reading the audio.

    Columns of times are not applied to audio that the table holds: they tell where it was cut from.
    """
    with _naming_shard_in_errors(shard.name):
        table = _ParquetShard(file, context.options)
        columns = table.columns
        paths = context.paths_of_manifest(file.name)
        row_parser = ManifestRowParser(columns, paths, with_notes=context.wants_notes)

        def parse(row: int, record: RecordFields, audio_bytes: int) -> Utterance:
            if audio_bytes:
                source = AudioSource(
                    f"{shard.name}:{row}", 0, "packed", audio_bytes, shard.modified
                )
                notes = columns.notes(record) if context.wants_notes else None
                return Utterance(_key_of(record, columns, shard, row), source, None, None, notes)
            if table.audio_leaf and not _path_of(record, columns):
                key = _key_of(record, columns, shard, row)
                raise UnsupportedUtterance("has no audio").for_key(key)
            return row_parser.parse(0, record)

        for row, record, audio_bytes in table.rows_without_audio():
            place = f"{shard.name}:{row}"
            try:
                utterance = parse(row, record, audio_bytes)
            except UnsupportedUtterance as error:
                utterance = error.as_utterance(place)
            except DataError as error:
                context.problems.add(f"{place}: {error.message}", error.hint)
                continue
            if context.claim_key(utterance.key, place):
                yield utterance


def contents(
    file: PeekedInput, first: int, options: ManifestOptions, spool: Spool
) -> Iterator[tuple[int, ByteStore]]:
    """Yield the number and the audio of each row that has any, from the row `first` on."""
    with _naming_shard_in_errors(file.name):
        table = _ParquetShard(file, options)
        for group in table.row_groups():
            if group.rows.stop <= first or not group.audio_chunk:
                continue
            for row, data in zip(group.rows, table.audio_files(group), strict=True):
                if row >= first and data is not None:
                    yield row, MemoryStore(memoryview(data).cast("B"))


def _path_of(record: RecordFields, columns: ManifestColumns) -> object:
    """Return the path that stands beside the audio's bytes, or None."""
    audio = columns.get(record, "audio")
    return audio.get("path") if audio else None


def _key_of(record: RecordFields, columns: ManifestColumns, shard: AudioSource, row: int) -> str:
    """Return the row's key. If it has none, make one from its file's name, or from its number."""
    key = columns.text(record, "key")
    if key is not None:
        return key
    if path := _path_of(record, columns):
        return key_from_file_name(str(path))
    prefix = key_from_file_name(shard.name)
    if prefix.isdigit():  # as in train/0000.parquet
        folder = os.path.dirname(os.path.abspath(shard.name))
        prefix = f"{key_from_file_name(folder)}-{prefix}"
    return f"{prefix}-{row - 1:06d}"


@contextlib.contextmanager
def _naming_shard_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (JobError, UsageError):
        raise
    except DataError as error:
        raise with_location(error, name) from None
    except (OSError, ValueError, NotImplementedError) as error:  # pyarrow's errors are these too.
        cause = f"{name}: truncated or damaged: {str(error).strip()}"
        raise EntryError(cause, "Copy or download it again.") from None


class _ParquetShard:
    """An open Parquet file, which is read in batches that fit in memory."""

    def __init__(self, file: PeekedInput, options: ManifestOptions) -> None:
        if not file.is_plain_file:
            hint = "Its index is at its end, so it must be a file, and not compressed."
            raise JobError(f"{file.name}: Parquet cannot be read as a stream", hint)
        try:
            import pyarrow.parquet
        except ImportError:
            raise UsageError(missing_extra_message(f"{file.name}: Parquet", "parquet")) from None
        self._stream = file.stream
        self._file = pyarrow.parquet.ParquetFile(
            # Through Python's own file object, reading takes twice as long.
            f"/dev/fd/{file.stream.fileno()}",
            buffer_size=BLOCK_BYTES,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        self.columns = ManifestColumns(self._file.schema_arrow.names, options)

        leaves = [self._file.schema.column(i) for i in range(self._file.metadata.num_columns)]
        self._leaf_numbers: dict[str, int] = {leaf.path: n for n, leaf in enumerate(leaves)}
        binary_leaves = {
            leaf.path
            for leaf in leaves
            if leaf.physical_type == "BYTE_ARRAY" and leaf.logical_type.type == "NONE"
        }
        audio = self._audio_column = self.columns.name("audio")
        # The leaf that holds the bytes of the audio files, or "" if the table has only paths.
        self.audio_leaf = next((x for x in (f"{audio}.bytes", audio) if x in binary_leaves), "")
        has_samples = any(leaf.startswith(f"{audio}.array.") for leaf in self._leaf_numbers)
        if has_samples and not self.audio_leaf:
            cause = f"its {audio} holds arrays of samples, and no files"
            raise DataError(cause, "Cast it to Audio.")

    def row_groups(self) -> Iterator[_RowGroup]:
        """Yield the groups that have rows."""
        first_row = 1
        for number in range(self._file.num_row_groups):
            group = self._file.metadata.row_group(number)
            chunk = group.column(self._leaf_numbers[self.audio_leaf]) if self.audio_leaf else None
            if group.num_rows:
                yield _RowGroup(number, range(first_row, first_row + group.num_rows), chunk)
            first_row += group.num_rows

    def rows_without_audio(self) -> Iterator[tuple[int, RecordFields, int]]:
        """Yield each row's number, its fields that have a role, and a guess at its audio's size.

        The size is in bytes, and is 0 if the row holds no audio.
        """
        wanted = set(self.columns.names_in_use())
        if self.audio_leaf:  # Of the audio, only the path is read.
            wanted.discard(self._audio_column)
            wanted |= self._leaf_numbers.keys() & {f"{self._audio_column}.path"}
        for group in self.row_groups():
            batches = self._read_batches(group, sorted(wanted), _MAX_BATCH_ROWS)
            records = (record for batch in batches for record in batch.to_pylist())
            mean_bytes = group.mean_audio_bytes if group.audio_chunk else 0
            for row, has_audio in zip(group.rows, self._which_have_audio(group), strict=True):
                record = next(records) if wanted else {}
                yield row, record, mean_bytes if has_audio else 0

    def audio_files(self, group: _RowGroup) -> Iterator[Any]:
        """Yield a buffer with each row's audio file, or None for a row that has none."""
        batch_rows = 1 + BLOCK_BYTES // group.mean_audio_bytes
        for batch in self._read_batches(group, [self.audio_leaf], batch_rows):
            column = batch.column(0)
            if self.audio_leaf != self._audio_column:  # It is a struct, with just that leaf.
                column = column.flatten()[0]
            yield from (cell.as_buffer() if cell.is_valid else None for cell in column)

    def _which_have_audio(self, group: _RowGroup) -> list[bool]:
        """The statistics tell if all rows have audio or none do. Otherwise it must be read."""
        count = len(group.rows)
        if not group.audio_chunk:
            return [False] * count
        statistics = group.audio_chunk.statistics
        if statistics and statistics.has_null_count and statistics.null_count in (0, count):
            return [statistics.null_count == 0] * count
        return [data is not None for data in self.audio_files(group)]

    def _read_batches(self, group: _RowGroup, names: list[str], max_rows: int) -> Iterator[Any]:
        """Yield these columns in batches of at most `max_rows`.

        A batch has fewer rows if a page is large, since every row may repeat one large cell of a
        dictionary.
        """
        prefixes = tuple(f"{name}." for name in names)
        leaves = (x for x in self._leaf_numbers if x in names or x.startswith(prefixes))
        largest_page = max((self._largest_page(group, leaf) for leaf in leaves), default=0)
        rows = min(max_rows, 1 + limits.PARQUET_PAGE_BYTES // 2 // (1 + largest_page))
        yield from self._file.iter_batches(rows, [group.number], names, use_threads=False)

    def _largest_page(self, group: _RowGroup, leaf: str) -> int:
        """Return the unpacked size of a chunk's largest page. Raises if that is beyond the limit.

        A page of audio may also be about as large as it is stored, because a recording may be long.
        """
        chunk = self._file.metadata.row_group(group.number).column(self._leaf_numbers[leaf])
        growth = limits.PARQUET_AUDIO_GROWTH if leaf == self.audio_leaf else 0
        largest = 0
        for stored, unpacked in _page_sizes(self._stream, chunk):
            limit = max(limits.PARQUET_PAGE_BYTES, growth * stored)
            if unpacked > limit:
                raise EntryError(
                    f"a page of its column {leaf} unpacks to {unpacked} bytes, and the most "
                    f"is {limit}",
                    "Remove any huge cell, or write the table with a smaller row_group_size.",
                )
            largest = max(largest, unpacked)
        return largest


# The sizes of pages, before pyarrow unpacks any. A cell lies within one page, and a page of a few
# kilobytes may unpack to gigabytes. pyarrow tells nothing of pages, so their headers are read here.
# Each is a struct in Thrift's compact protocol. A field of a struct starts with a byte that holds
# the step from the previous field's number, and the field's type. A zero byte ends the struct.

# A struct's integers and inner structs, by the numbers of their fields.
_ThriftStruct = dict[int, "int | _ThriftStruct"]

_UNPACKED_SIZE_FIELD = 2
_STORED_SIZE_FIELD = 3
_PAGE_KIND_FIELDS = (5, 7, 8)  # A page has one of these structs, which counts its values.
_VALUE_COUNT_FIELD = 1
_BYTES_PER_VALUE = 8  # A run of equal values is stored once, but each takes room when it is read.

_BOOLEAN_TYPES = (1, 2)  # The type itself is the value.
_INTEGER_TYPES = (4, 5, 6)
_BYTES_TYPE = 8
_STRUCT_TYPE = 12
_MAX_STRUCT_DEPTH = 8


def _page_sizes(file: IO[bytes], chunk: Any) -> Iterator[tuple[int, int]]:
    """Yield the stored and the unpacked bytes of each page of a chunk. Damage raises ValueError."""
    offset = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    end = offset + chunk.total_compressed_size
    while offset < end:
        file.seek(offset)
        header = _read_struct(file, _MAX_STRUCT_DEPTH)
        stored = _size_field(header, _STORED_SIZE_FIELD)
        unpacked = _size_field(header, _UNPACKED_SIZE_FIELD)
        kinds = (header[field] for field in _PAGE_KIND_FIELDS if field in header)
        values = sum(_size_field(kind, _VALUE_COUNT_FIELD) for kind in kinds)
        offset = file.tell() + stored
        yield stored, max(unpacked, _BYTES_PER_VALUE * values)


def _size_field(struct: int | _ThriftStruct, field: int) -> int:
    size = struct.get(field) if isinstance(struct, dict) else None
    if not isinstance(size, int) or size < 0:
        raise ValueError("the header of a page lacks a size")
    return size


def _read_struct(file: IO[bytes], max_depth: int) -> _ThriftStruct:
    fields: _ThriftStruct = {}
    number = 0
    while first_byte := int.from_bytes(file.read(1)):
        step, field_type = divmod(first_byte, 16)
        number = number + step if step else _read_signed(file)
        if field_type in _INTEGER_TYPES:
            fields[number] = _read_signed(file)
        elif field_type == _STRUCT_TYPE and max_depth:
            fields[number] = _read_struct(file, max_depth - 1)
        elif field_type == _BYTES_TYPE:
            file.seek(_read_unsigned(file) % 2**32, os.SEEK_CUR)
        elif field_type not in _BOOLEAN_TYPES:
            raise ValueError("the header of a page cannot be read")
    return fields


def _read_unsigned(file: IO[bytes]) -> int:
    """Read a number that has seven bits in each byte, the lowest first."""
    number = 0
    for shift in range(0, 70, 7):
        byte = int.from_bytes(file.read(1))
        number |= (byte & 127) << shift
        if byte < 128:
            break
    return number


def _read_signed(file: IO[bytes]) -> int:
    """Read a number whose lowest bit is its sign."""
    number = _read_unsigned(file)
    return (number >> 1) ^ -(number & 1)
