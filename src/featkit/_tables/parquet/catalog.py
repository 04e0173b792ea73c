"""x.parquet as an IN: one file, a pattern of files, or what `datasets` has saved of them."""

import bisect
import functools
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from featkit import _limits as limits
from featkit._errors import DataError
from featkit._io.parquet import naming_table_in_errors
from featkit._io.saved_datasets import is_saved_dataset, saved_dataset_files, with_missing_shards
from featkit._io.shard_ranges import SHARD_RANGE
from featkit._io.specifiers import from_bytes
from featkit._io.stores import read_bytes
from featkit._options.job import NO_COLUMN
from featkit._rows import Array
from featkit._tables.access import TableAccess
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.corpus_tables import FoundFeatures, files_named_by
from featkit._tables.history import TableHistory
from featkit._tables.notes import EntryNotes
from featkit._tables.parquet import OWN_START
from featkit._tables.parquet.columns import ColumnFile, IdleFiles
from featkit._tables.parquet.footer import WRITER_NAME
from featkit._tables.parquet.foreign import ForeignFeats
from featkit._tables.parquet.reader import IndexedFeats
from featkit._tables.parquet.trailer import damaged_error, read_trailer
from featkit._tables.provenance import TableRecord
from featkit._tables.stored import StoredArray

_Cells = list[str | None]
_GZIP_START = b"\x1f\x8b"


def find_features(name: str, access: TableAccess) -> FoundFeatures | None:
    """The first file that can be read tells. If none can, that is the thing to say."""
    paths = [from_bytes(os.fsencode(path)) for path in _files_of(name)]
    errors = []
    for path in paths:
        try:
            columns, has_audio = _glance_at(path, access)
        except DataError as error:
            errors.append(error)
            continue
        # Without keys, features beside audio are just one more column of a corpus.
        if "feats" not in columns or (has_audio and "key" not in columns):
            return None
        return FoundFeatures(lambda relocate: ParquetCatalog(name, paths, access), has_audio)
    if errors:
        raise errors[0]
    return None


def _files_of(name: str) -> list[str]:
    if os.path.isdir(name):
        return saved_dataset_files(name) if is_saved_dataset(name) else []
    paths = files_named_by(name)
    names_each_file = os.path.lexists(name) or SHARD_RANGE.search(name)
    return paths if names_each_file else with_missing_shards(name, paths)


def _glance_at(path: str, access: TableAccess) -> tuple[list[str], bool]:
    """The columns that a file is sure to have, and whether it holds audio."""
    file = ColumnFile(access.files, path, {})
    head = read_bytes(file.store, 0, len(OWN_START))
    if head == OWN_START:
        return ["key", "feats"], False
    if head.startswith(_GZIP_START):  # Only a stream of audio is read through gzip.
        return [], True
    with naming_table_in_errors(path):
        columns, has_audio, _ = file.describe()
    return columns, has_audio


class _FeatureFile:
    """One file of a table. Its keys are read at once, and all else on demand."""

    def __init__(self, file: ColumnFile) -> None:
        self.path = path = file.store.path
        self._file = file
        with naming_table_in_errors(path):
            self._trailer = read_trailer(self._file.store)
            self.columns, _, writer_name = self._file.describe()
            if writer_name == WRITER_NAME and not self._trailer:
                raise damaged_error("it does not start as featkit's Parquet files do")
            for column in ("key", "feats"):
                if self.columns.count(column) != 1:
                    raise self._no_column_error(column, "Features need one each of key and feats.")
            blocks = self._file.texts("key")
            self.keys = _checked_keys(itertools.chain.from_iterable(blocks))
            self.feats: IndexedFeats | ForeignFeats
            if not self._trailer:
                self.feats = ForeignFeats(self._file, list(map(len, blocks)))
                return
            self.feats = IndexedFeats(self._file.store, self._trailer)
            if len(self.feats) != len(self.keys):
                raise damaged_error(f"it has {len(self.keys)} keys for {len(self.feats)} values")

    def record(self) -> TableRecord | None:
        if not (self._trailer and self._trailer.record):
            return None
        return TableRecord.decode(self._trailer.record, f"the end of {self.path}")

    def cells(self, chosen_column: str, usual_column: str) -> _Cells:
        """The column that the user has chosen, or else the usual one if the file has it."""
        column = chosen_column or usual_column
        if column == NO_COLUMN or not (chosen_column or column in self.columns):
            return [None] * len(self.keys)
        with naming_table_in_errors(self.path):
            if self.columns.count(column) != 1:
                raise self._no_column_error(column)
            cells = list(itertools.chain.from_iterable(self._file.texts(column)))
            if len(cells) != len(self.keys):
                raise damaged_error(f"it has {len(self.keys)} keys, and {len(cells)} of {column}")
        return cells

    def _no_column_error(self, column: str, hint: str = "") -> DataError:
        count = self.columns.count(column) or "no"
        return DataError(f"it has {count} columns named {column}: {self.columns!s:.300}", hint)


def _checked_keys(cells: Iterable[str | None]) -> list[str]:
    keys = []
    for row, key in enumerate(cells, 1):
        if not key:
            raise DataError(f"row {row} has no key")
        if len(key) > limits.KEY_BYTES:
            raise DataError(f"the key of row {row} is longer than {limits.KEY_BYTES} bytes")
        keys.append(key)
    return keys


class ParquetCatalog(Catalog):
    """The rows of all its files, in their order."""

    def __init__(self, name: str, paths: Sequence[str], access: TableAccess) -> None:
        self.name = name
        self._access = access
        access.files.pin(name, paths)
        idle: IdleFiles = {}
        self._files = [_FeatureFile(ColumnFile(access.files, path, idle)) for path in paths]
        # File i has the rows from _edges[i] up to _edges[i + 1].
        self._edges = list(itertools.accumulate((len(x.keys) for x in self._files), initial=0))
        self._row_by_key: dict[str, int] = {}
        for row, key in enumerate(key for file in self._files for key in file.keys):
            first_row = self._row_by_key.setdefault(key, row)
            if first_row != row:
                cause = (
                    f"{self._place_of(row)}: {key} is the key of {self._place_of(first_row)} too"
                )
                access.problems.add(cause, "Keys must be unique.", key)
        access.problems.raise_if_any()

        chosen = {access.columns.text_column, access.columns.speaker_column} - {"", NO_COLUMN}
        has_usual = any({"text", "speaker"} & set(file.columns) for file in self._files)
        self.has_notes = bool(chosen or has_usual)

    def keys(self) -> Iterable[str]:
        return self._row_by_key

    def __len__(self) -> int:
        return len(self._row_by_key)

    def entry(self, key: str) -> TableEntry:
        number, row = self._locate(self._row_by_key[key])
        file = self._files[number]
        return TableEntry(key, f"{file.path}: {key}", functools.partial(file.feats.open, row))

    def scan(self) -> Iterator[TableEntry]:
        for file in self._files:
            for key, outcome in zip(file.keys, file.feats.scan(), strict=True):
                yield TableEntry.of(key, f"{file.path}: {key}", outcome)

    def arrays(self) -> Iterator[tuple[str, Array]]:
        return ((entry.key, entry.read()) for entry in self.scan())

    def frames(self) -> NDArray[np.int64] | None:
        known = [x.feats.frames() for x in self._files if isinstance(x.feats, IndexedFeats)]
        return np.concatenate(known) if len(known) == len(self._files) else None

    def notes(self, key: str) -> EntryNotes:
        texts, speakers = self._notes
        row = self._row_by_key[key]
        return EntryNotes(texts[row], speakers[row] or None)

    @functools.cached_property
    def _notes(self) -> tuple[_Cells, _Cells]:
        chosen = self._access.columns
        texts: _Cells = []
        speakers: _Cells = []
        for file in self._files:
            texts += file.cells(chosen.text_column, "text")
            speakers += file.cells(chosen.speaker_column, "speaker")
        return texts, speakers

    def faults(self) -> Iterator[DataError]:
        try:
            _ = self._notes
        except DataError as error:
            yield error

    def with_frame_facts(self, entry: TableEntry, *, always: bool = False) -> TableEntry:
        number, _ = self._locate(self._row_by_key[entry.key])
        record = self._records[number]
        if not record or (self.history.is_uniform and not always):
            return entry

        def opener() -> StoredArray:
            stored = entry.opener()
            stored.facts = record.facts_of(entry.key)
            return stored

        return entry._replace(opener=opener)

    def _read_history(self) -> TableHistory:
        return TableHistory.of_records(self._records)

    @functools.cached_property
    def _records(self) -> list[TableRecord | None]:
        return [file.record() for file in self._files]

    def _locate(self, row: int) -> tuple[int, int]:
        """The number of a row's file, and its number within that."""
        number = bisect.bisect_right(self._edges, row) - 1
        return number, row - self._edges[number]

    def _place_of(self, row: int) -> str:
        number, row = self._locate(row)
        return f"{self._files[number].path}:{row + 1}"
