"""Parquet as Hugging Face writes it: a column of audio, beside its text.

The rows are listed from the small columns alone, so each is a "packed" source, whose audio is found
when its turn comes. That is done by `parquet_pages.py`, and in any chunk that it leaves by pyarrow.
"""

import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

from featkit import _limits as limits
from featkit._audio.base import BadAudio
from featkit._audio.sources import AudioSource
from featkit._corpus.hugging_face.columns import AudioCells, HubColumns, failing_store, records_of
from featkit._corpus.hugging_face.parquet_pages import files_in_chunk
from featkit._corpus.hugging_face.rows import HubRow, table_of_shard
from featkit._corpus.reading import ReadingContext
from featkit._corpus.utterances import Utterances
from featkit._errors import EntryError, JobError
from featkit._io.file_types import PeekedInput
from featkit._io.parquet import ParquetTable, naming_table_in_errors
from featkit._io.records import RecordFields
from featkit._io.snapshots import WatchedFile, file_changed_error
from featkit._io.specifiers import from_bytes
from featkit._io.spool import Spool
from featkit._io.stores import ByteStore, FileOpener
from featkit._options.job import ManifestOptions
from featkit._rows import BLOCK_BYTES

_MAX_BATCH_ROWS = 1024  # that are read at a time without their audio


def utterances(file: PeekedInput, shard: AudioSource, context: ReadingContext) -> Utterances:
    """Yield an utterance for each row, without reading the audio."""
    table = open_table(file, context.options)
    yield from table_of_shard(shard, table.columns, context).utterances(table.rows(shard))


def contents(
    file: PeekedInput, first: int, options: ManifestOptions, spool: Spool
) -> Iterator[tuple[int, ByteStore]]:
    """Yield the number and the audio of each row that has any, from the row `first` on."""
    table = open_table(file, options)
    with naming_table_in_errors(file.name):
        for group in table.row_groups():
            if group.rows.stop > first:
                for row, data in zip(group.rows, table.audio_of(group), strict=True):
                    if row >= first and data:
                        yield row, data


def open_table(file: PeekedInput, options: ManifestOptions) -> "_ParquetShard":
    if not file.is_plain_file:
        hint = "Its index is at its end, so it must be a file, and not compressed."
        raise JobError(f"{file.name}: Parquet cannot be read as a stream", hint)
    with naming_table_in_errors(file.name):
        return _ParquetShard(file, options)


class _RowGroup(NamedTuple):
    number: int
    rows: range  # which count from 1 in the whole file


class _ParquetShard:
    def __init__(self, file: PeekedInput, options: ManifestOptions) -> None:
        self._name = file.name
        self._path = from_bytes(os.fsencode(file.name))
        self._watched = WatchedFile(file.stream.fileno(), file.name)
        self._files = FileOpener()
        self._table = table = ParquetTable(file.stream.fileno(), file.name)
        self.columns = HubColumns.of_schema(table.file.schema_arrow, options)

        audio, kind = self.columns.audio, self.columns.kind
        inner = {"files": [".bytes"], "samples": [".array", ".sampling_rate"]}.get(kind or "", [""])
        self._audio_fields = [audio + name for name in inner]
        # The leaf that holds the audio itself, or "" if the table has only paths.
        self._audio_leaf = table.leaves_of(self._audio_fields[:1])[0] if audio else ""
        self._path_leaves = table.leaves_of([f"{audio}.path"]) if audio else []

    def row_groups(self) -> Iterator[_RowGroup]:
        """Yield the groups that have rows."""
        metadata = self._table.file.metadata
        first_row = 1
        for number in range(metadata.num_row_groups):
            count = metadata.row_group(number).num_rows
            if count < 0:
                raise ValueError(f"a group has {count} rows")
            if count:
                yield _RowGroup(number, range(first_row, first_row + count))
            first_row += count
        if first_row - 1 != metadata.num_rows:
            raise ValueError(f"it has {first_row - 1} of its {metadata.num_rows} rows")

    def rows(self, shard: AudioSource, *, only_keys: bool = False) -> Iterator[HubRow]:
        columns = self.columns
        with naming_table_in_errors(self._name):
            for group in self.row_groups():
                have_audio, all_have_audio = self._which_have_audio(group)
                names = columns.for_notes if all_have_audio else columns.for_paths
                records = self._records(group, columns.for_keys if only_keys else names)
                size = self._mean_audio_bytes(group) if columns.audio else 0
                for row, has_audio, record in zip(group.rows, have_audio, records, strict=True):
                    path = (record.pop(columns.audio, None) or {}).get("path")
                    name = f"{shard.name}:{row}"
                    source = AudioSource(name, 0, "packed", size, shard.modified, cast=columns.cast)
                    yield HubRow(row, record, path, source if has_audio else None)
            self._watched.check()

    def _records(self, group: _RowGroup, names: list[str]) -> Iterator[RecordFields]:
        """Yield these fields of each row, and of its audio only the path."""
        wanted = names + self._path_leaves
        if not wanted:  # Then only the pages of the audio can bear out the number of rows.
            pages = self._table.checked_pages(group.number, self._audio_leaf, may_be_large=True)
            if sum(page.values for page in pages) < len(group.rows):
                raise ValueError("its audio has fewer values than it has rows")
            yield from records_of({}, len(group.rows))
            return
        for batch in self._table.batches(group.number, wanted, _MAX_BATCH_ROWS):
            yield from records_of(dict(zip(batch.schema.names, batch, strict=True)), len(batch))

    def _mean_audio_bytes(self, group: _RowGroup) -> int:
        """The records of parts hold this number."""
        chunk = self._table.chunk(group.number, self._audio_leaf)
        is_samples = self.columns.kind == "samples"
        size = 4 * chunk.num_values if is_samples else chunk.total_uncompressed_size
        return 1 + size // len(group.rows)

    def _which_have_audio(self, group: _RowGroup) -> tuple[Iterator[bool], bool]:
        """Tell that of each row, and whether it is known of all. The statistics usually do."""
        count = len(group.rows)
        if not self._audio_leaf:
            return itertools.repeat(False, count), False
        chunk = self._table.chunk(group.number, self._audio_leaf)
        if chunk.num_values < count:
            raise ValueError("its audio has fewer values than it has rows")
        if self.columns.kind == "samples":
            return itertools.repeat(True, count), True
        if chunk.null_count in (0, count):
            return itertools.repeat(not chunk.null_count, count), not chunk.null_count
        return (data is not None for data in self.audio_of(group)), False

    def audio_of(self, group: _RowGroup) -> Iterator[ByteStore | None]:
        """Yield each row's audio as a file, or None for a row that has none."""
        if self._files.handle(self._path).stamp != self._watched.stamp:
            raise file_changed_error(self._name)
        done = 0
        try:
            leaf = self._audio_leaf
            for data in files_in_chunk(self._table, group.number, leaf, self._files, self._path):
                yield data
                done += 1
        except ValueError:
            yield from itertools.islice(self._audio_by_pyarrow(group), done, None)

    def _audio_by_pyarrow(self, group: _RowGroup) -> Iterator[ByteStore | None]:
        is_samples = self.columns.kind == "samples"
        if is_samples:
            self._check_number_of_samples(group)
        max_rows = 1 + BLOCK_BYTES // self._mean_audio_bytes(group)
        names = self._audio_fields
        for batch in self._table.batches(group.number, names, max_rows, may_be_large=True):
            self._watched.check()
            cells = AudioCells(batch.column(0), self.columns.kind)
            for row in range(len(batch)):
                data = cells.store(row)
                is_missing = is_samples and not data  # It was listed, since that could not be told.
                yield failing_store(BadAudio("it has no audio")) if is_missing else data

    def _check_number_of_samples(self, group: _RowGroup) -> None:
        """One row's samples may fill any number of pages, so the limit on a page does not do."""
        chunk = self._table.chunk(group.number, self._audio_leaf)
        pages = self._table.checked_pages(group.number, self._audio_leaf, may_be_large=True)
        count = sum(page.values for page in pages)
        stored = chunk.total_compressed_size
        limit = max(limits.PARQUET_PAGE_BYTES // 8, limits.PARQUET_AUDIO_GROWTH * stored)
        if count > limit:
            raise EntryError(
                f"a group of rows unpacks to {count} samples, and the most is {limit}",
                "Remove any huge cell, or write the table with a smaller row_group_size.",
            )
