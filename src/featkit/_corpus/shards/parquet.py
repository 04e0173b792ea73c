"""The sizes of a Parquet column's pages, before pyarrow unpacks any.

A cell lies within one page, and a page of a few kilobytes may unpack to gigabytes. pyarrow tells
nothing of pages, so their headers are read here. Each is a struct in Thrift's compact protocol:
fields that start with a byte, which holds the step to their number and their type.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from featkit import _limits as limits
from featkit._audio.sources import AudioSource
from featkit._corpus.manifests.fields import ManifestColumns
from featkit._corpus.manifests.rows import ManifestRowParser
from featkit._corpus.reading import ReadingContext, UnsupportedUtterance, stem
from featkit._corpus.utterances import Utterance
from featkit._errors import (
    DataError,
    EntryError,
    JobError,
    UsageError,
    missing_extra_message,
    with_location,
)
from featkit._io.file_types import PeekedInput
from featkit._io.spool import Spool
from featkit._io.stores import ByteStore, MemoryStore
from featkit._options.job import ManifestOptions
from featkit._rows import BLOCK_BYTES

# The fields of a page's header. Those of the last three are structs that start with a count.
_UNPACKED_SIZE, _STORED_SIZE, _KINDS_OF_PAGE = 2, 3, (5, 7, 8)
# The types that such a header has.
_TRUE, _FALSE, _INTEGERS, _BYTES, _STRUCT = 1, 2, (4, 5, 6), 8, 12
_DEEPEST = 8
_BYTES_A_VALUE = 8  # A run of equal values is stored once, but each takes room when it is read.


class _ParquetPage(NamedTuple):
    stored: int  # in bytes
    unpacked: int


def pages(file: IO[bytes], chunk: Any) -> Iterator[_ParquetPage]:
    """Of a column in a row group, as pyarrow describes it. Damage raises ValueError."""
    offset = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    end = offset + chunk.total_compressed_size
    while offset < end:
        file.seek(offset)
        header = _struct(file, _DEEPEST)
        stored, unpacked = _size(header, _STORED_SIZE), _size(header, _UNPACKED_SIZE)
        values = sum(_size(header[kind], 1) for kind in _KINDS_OF_PAGE if kind in header)
        offset = file.tell() + stored
        yield _ParquetPage(stored, max(unpacked, _BYTES_A_VALUE * values))


def _size(struct: Any, field: int) -> int:
    size = struct.get(field) if isinstance(struct, dict) else None
    if not isinstance(size, int) or size < 0:
        raise ValueError("the header of a page lacks a size")
    return size


def _struct(file: IO[bytes], depth: int) -> dict[int, Any]:
    """Its integers and structs, by their fields' numbers."""
    fields: dict[int, Any] = {}
    number = 0
    while head := int.from_bytes(file.read(1)):
        number = number + (head >> 4) if head >> 4 else _signed(file)
        kind = head & 15
        if kind in _INTEGERS:
            fields[number] = _signed(file)
        elif kind == _STRUCT and depth:
            fields[number] = _struct(file, depth - 1)
        elif kind == _BYTES:
            file.seek(_unsigned(file) % 2**32, 1)
        elif kind not in (_TRUE, _FALSE):
            raise ValueError("the header of a page cannot be read")
    return fields


def _unsigned(file: IO[bytes]) -> int:
    """Seven bits in each byte, the lowest first."""
    number = 0
    for shift in range(0, 70, 7):
        byte = int.from_bytes(file.read(1))
        number |= (byte & 127) << shift
        if byte < 128:
            break
    return number


def _signed(file: IO[bytes]) -> int:
    """The sign is the lowest bit."""
    number = _unsigned(file)
    return (number >> 1) ^ -(number & 1)


# MERGED: Parquet as Hugging Face writes it: a column of audio files, beside their text.


_ROWS = 1024  # at most at a time, without their audio


class _ParquetShard:
    """`leaf` is the column with the bytes of the audio, if there is one."""

    def __init__(self, file: PeekedInput, options: ManifestOptions) -> None:
        if not file.is_plain_file:
            hint = "Its index is at its end, so it must be a file, and not compressed."
            raise JobError(f"{file.name}: Parquet cannot be read as a stream", hint)
        try:
            import pyarrow.parquet
        except ImportError:
            raise UsageError(missing_extra_message(f"{file.name}: Parquet", "parquet")) from None
        rules = {
            "buffer_size": BLOCK_BYTES,
            "pre_buffer": False,
            "page_checksum_verification": True,
        }
        # Through Python's own file object, reading takes twice as long.
        self.file = pyarrow.parquet.ParquetFile(f"/dev/fd/{file.stream.fileno()}", **rules)
        self._stream = file.stream
        self.fields = ManifestColumns(self.file.schema_arrow.names, options)
        leaves = [self.file.schema.column(i) for i in range(self.file.metadata.num_columns)]
        self.leaves = {leaf.path: number for number, leaf in enumerate(leaves)}
        binary = {
            x.path
            for x in leaves
            if x.physical_type == "BYTE_ARRAY" and x.logical_type.type == "NONE"
        }
        self.audio = audio = self.fields.name("audio")
        self.leaf = next((x for x in (f"{audio}.bytes", audio) if x in binary), None)
        if not self.leaf and any(x.startswith(f"{audio}.array.") for x in self.leaves):
            raise DataError(
                f"its {audio} holds arrays of samples, and no files", "Cast it to Audio."
            )

    def groups(self) -> Iterator[tuple[int, range, Any]]:
        """Each row group's number, its rows from 1, and what is known of its audio."""
        first = 1
        for number in range(self.file.num_row_groups):
            group = self.file.metadata.row_group(number)
            chunk = group.column(self.leaves[self.leaf]) if self.leaf else None
            if group.num_rows:
                yield number, range(first, first + group.num_rows), chunk
            first += group.num_rows

    def batches(self, group: int, names: list[str], size: int) -> Iterator[Any]:
        """Of at most `size` rows. They are fewer if a page is large, since every row may repeat
        one large cell of a dictionary."""
        inner = tuple(f"{name}." for name in names)
        leaves = (leaf for leaf in self.leaves if leaf in names or leaf.startswith(inner))
        largest = max((self._largest_page(group, leaf) for leaf in leaves), default=0)
        size = min(size, 1 + limits.PARQUET_PAGE_BYTES // 2 // (1 + largest))
        yield from self.file.iter_batches(size, [group], names, use_threads=False)

    def _largest_page(self, group: int, leaf: str) -> int:
        """In bytes. Audio may be as large as it is stored, because a recording may be long."""
        chunk, largest = self.file.metadata.row_group(group).column(self.leaves[leaf]), 0
        growth = limits.PARQUET_AUDIO_GROWTH if leaf == self.leaf else 0
        for page in pages(self._stream, chunk):
            if page.unpacked > (most := max(limits.PARQUET_PAGE_BYTES, growth * page.stored)):
                raise EntryError(
                    f"a page of its column {leaf} unpacks to {page.unpacked} bytes, and the most "
                    f"is {most}",
                    "Remove any huge cell, or write the table with a smaller row_group_size.",
                )
            largest = max(largest, page.unpacked)
        return largest

    def files(self, group: int, usual_bytes: int) -> Iterator[Any]:
        """Each row's bytes, or None."""
        for batch in self.batches(group, [str(self.leaf)], 1 + BLOCK_BYTES // usual_bytes):
            column = batch.column(0) if self.leaf == self.audio else batch.column(0).flatten()[0]
            yield from (value.as_buffer() if value.is_valid else None for value in column)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (JobError, UsageError):
        raise
    except DataError as error:
        raise with_location(error, name) from None
    except (OSError, ValueError, NotImplementedError) as error:  # pyarrow's errors are these too.
        cause = f"{name}: truncated or damaged: {str(error).strip()}"
        raise EntryError(cause, "Copy or download it again.") from None


def _usual_bytes(chunk: Any, rows: range) -> int:
    return 1 + int(chunk.total_uncompressed_size) // len(rows)


def utterances(
    file: PeekedInput, whole: AudioSource, reading: ReadingContext
) -> Iterator[Utterance[AudioSource]]:
    """Times are not applied to audio that the table holds: they tell where it was cut from."""
    with _blaming(whole.name):
        table = _ParquetShard(file, reading.options)
        fields, paths = table.fields, reading.paths(file.name)
        by_path = ManifestRowParser(fields, paths, with_notes=reading.wants_notes, comma=False)
        wanted = {path[0] for path in fields.paths.values() if path}
        if table.leaf:
            wanted = wanted - {table.audio} | table.leaves.keys() & {f"{table.audio}.path"}
        for group, rows, chunk in table.groups():
            batches = table.batches(group, sorted(wanted), _ROWS)
            records = (record for batch in batches for record in batch.to_pylist())
            for row, has_bytes in zip(rows, _has_bytes(table, group, rows, chunk), strict=True):
                record = next(records) if wanted else {}
                try:
                    if has_bytes:
                        size = _usual_bytes(chunk, rows)
                        source = AudioSource(
                            f"{whole.name}:{row}", 0, "packed", size, whole.modified
                        )
                        notes = fields.notes(record) if reading.wants_notes else None
                        made = Utterance(
                            _key(fields, record, whole, row), source, None, None, notes
                        )
                    elif table.leaf and not (fields.get(record, "audio") or {}).get("path"):
                        raise UnsupportedUtterance("has no audio").of(
                            _key(fields, record, whole, row)
                        )
                    else:
                        made = by_path(0, record)
                except UnsupportedUtterance as objection:
                    made = objection.at(f"{whole.name}:{row}")
                except DataError as error:
                    reading.problems.add(f"{whole.name}:{row}: {error.message}", error.hint)
                    continue
                if reading.is_new(made.key, f"{whole.name}:{row}"):
                    yield made


def _has_bytes(table: _ParquetShard, group: int, rows: range, chunk: Any) -> list[bool]:
    known = chunk and chunk.statistics
    if not chunk or (known and known.has_null_count and known.null_count in (0, len(rows))):
        return [bool(chunk) and not known.null_count] * len(rows)
    return [data is not None for data in table.files(group, _usual_bytes(chunk, rows))]


def _key(fields: ManifestColumns, record: dict[str, Any], whole: AudioSource, row: int) -> str:
    if (key := fields.text(record, "key")) is not None:
        return key
    audio = fields.get(record, "audio")
    if path := audio and audio.get("path"):
        return stem(str(path))
    if (own := stem(whole.name)).isdigit():  # as in train/0000.parquet
        own = f"{stem(os.path.dirname(os.path.abspath(whole.name)))}-{own}"
    return f"{own}-{row - 1:06d}"


def contents(
    file: PeekedInput, first: int, options: ManifestOptions, spool: Spool
) -> Iterator[tuple[int, ByteStore]]:
    """The number and the audio of each row from this one on."""
    with _blaming(file.name):
        table = _ParquetShard(file, options)
        for group, rows, chunk in table.groups():
            if rows.stop > first and chunk:
                files = table.files(group, _usual_bytes(chunk, rows))
                for row, data in zip(rows, files, strict=True):
                    if row >= first and data is not None:
                        yield row, MemoryStore(memoryview(data).cast("B"))
