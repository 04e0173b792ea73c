"""The sources of a `FeatureDataset`: a table with its lists, or a pickled list of records."""

import abc
import copy
import functools
import itertools
import logging
import os
import re
import zlib
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from featkit._corpus.joined_table import JoinedTable
from featkit._errors import DataError, UsageError, with_location
from featkit._io.cursor import ByteCursor
from featkit._io.specifiers import from_bytes
from featkit._io.stores import FileStore, read_bytes
from featkit._io.text import InputProblems
from featkit._rows import Array
from featkit._tables.access import TableAccess
from featkit._tables.catalog import TableEntry
from featkit._tables.formats import pickles
from featkit._tables.formats.registry import PICKLE_EXTENSIONS
from featkit._tables.frame_times import FrameRate, unpadded_frames
from featkit._tables.history import RecordFinder
from featkit._tables.lists import holds_label_sequences
from featkit._tables.pack_reader import PackCatalog, PackRecord
from featkit._tables.provenance import Provenance
from featkit._tables.stored import as_float32
from featkit.training._datasets.selection import Int64s
from featkit.training._datasets.sources import Item, RecordSource

_log = logging.getLogger(__name__)

_DURATION_DECIMALS = 9  # Without rounding, 35 frames of 0.01 s would be more than 0.35 s.


class FeatureSource(RecordSource):
    """A source whose records are stored arrays."""

    access: TableAccess
    frame_rate: FrameRate
    provenance: Provenance | None = None  # what the table records of its front end
    is_uniform = True  # whether all frames are `frame_rate` apart, and none of them is padding

    @abc.abstractmethod
    def id(self, row: int) -> Hashable:
        """The record's key in `FeatureDataset.paths`, which need not be text."""

    @abc.abstractmethod
    def path(self, row: int) -> str:
        """The file of the record's array, or its place in an archive."""

    @abc.abstractmethod
    def load(self, row: int) -> tuple[Array, Item]:
        """Return a record's array, which is a new one of floats, and its other fields."""

    @abc.abstractmethod
    def fields(self, row: int) -> Item:
        """Return the fields that `load` would."""

    @abc.abstractmethod
    def stamp(self) -> int:
        """A checksum by which an unpickled dataset knows that this is the source that it had."""

    @abc.abstractmethod
    def _count_frames(self) -> Int64s:
        """Return the lengths of the rows in use. Unless this is a pack, that opens each of them."""

    def count_with(self, field: str) -> int:
        """How many records have a field such as `text`. As a rule the first stands for all."""
        return len(self) if field in self.peek(0) else 0

    @functools.cached_property
    def _frames(self) -> Int64s:
        return self._count_frames()

    def lengths(self, rows: Int64s, times_served: Int64s) -> Int64s:
        return self._frames[rows]

    def durations(self, rows: Int64s) -> Array:
        return np.round(self._frames[rows] * self.frame_rate.seconds, _DURATION_DECIMALS)


class StoredTableSource(FeatureSource):
    """A pack or any other table, joined with its text and labels or cut by captions."""

    def __init__(
        self,
        name: str,
        table: JoinedTable,
        *,
        access: TableAccess,
        frame_rate: FrameRate,
        provenance: Provenance | None,
        limit: int | None,
    ) -> None:
        _report_lost_rows(table)
        self.name = name
        self.size = min(len(table), limit or len(table))
        self.access = access
        self.frame_rate = frame_rate
        self.provenance = provenance
        self.is_uniform = table.catalog.history.is_uniform
        self.has_notes = table.catalog.has_notes
        self.pack = table.catalog if isinstance(table.catalog, PackCatalog) else None
        if table.labels is not None:
            self.has_label_sequences = holds_label_sequences(table.labels)
        else:
            self.has_label_sequences = self.pack is not None and self.pack.has_label_sequences
        self._table = table

    def __len__(self) -> int:
        return len(self._table)

    def key(self, row: int) -> str:
        return self._table.key(row)

    def id(self, row: int) -> Hashable:
        return self._table.key(row)

    def path(self, row: int) -> str:
        entry = self._table.entry(row)
        stored = entry.open()
        path = stored.address if isinstance(stored, PackRecord) else stored.place
        if path is None:
            raise UsageError(f"{entry.where}: it has no path of its own")
        return path

    def load(self, row: int) -> tuple[Array, Item]:
        array, fields = self._table.load(row)
        if array.dtype.kind != "f":
            entry = self._table.entry(row)
            array = as_float32(array, entry.open().is_pcm, entry.where)
        return array, fields

    def fields(self, row: int) -> Item:
        return self._table.fields(row)

    def peek(self, row: int) -> Item:
        """Unlike `fields`, this does not read a pack's whole record to verify its checksum."""
        entry = self._table.entry(row)
        from_lists = self._table.listed_fields(row)
        try:
            stored = None if self.pack is None else entry.opener()
            return stored.glance() | from_lists if isinstance(stored, PackRecord) else from_lists
        except DataError as error:
            raise with_location(error, entry.where) from None

    def _count_frames(self) -> Int64s:
        return self._table.frames(self.size)

    def durations(self, rows: Int64s) -> Array:
        if self.is_uniform:
            return super().durations(rows)
        return np.round([self.unpadded_seconds(row) for row in rows.tolist()], _DURATION_DECIMALS)

    def unpadded_seconds(self, row: int) -> float:
        """The length of a record's audio, by what the table records of its padding and its rate."""
        stored = self._table.entry(row).open()
        return unpadded_frames(stored) * self.frame_rate.for_entry(stored).seconds

    def labels(self) -> Iterable[Hashable]:
        if self._table.labels is None and "label" not in self._table.own_field_counts:
            return ()
        return (label for row in range(len(self)) if (label := self._table.label(row)) is not None)

    def count_with(self, field: str) -> int:
        return self._table.own_field_counts.get(field) or super().count_with(field)

    def stored_label_ids(self) -> Mapping[Any, int]:
        if self.pack is None or self._table.labels is not None:  # A list beats the pack's labels.
            return {}
        return self.pack.labels

    def fingerprint(self) -> int:
        """A pack has checksums of everything. Of another table, three records stand for all."""
        lists = self._table.text, self._table.labels
        list_crcs = [one.crc32() for one in lists if one is not None]
        if self.pack is not None and len(self.pack) == len(self):
            return zlib.crc32(
                ascii(list_crcs).encode() if list_crcs else b"", self.pack.fingerprint
            )
        keys = map(self._table.key, range(self.size))
        crc = zlib.crc32(ascii([*keys, *list_crcs]).encode())
        for row in (0, self.size // 2, self.size - 1):
            array, _ = self.load(row)
            crc = zlib.crc32(array.tobytes(), crc)
        return crc

    def stamp(self) -> int:
        return self._table.stamp()


def _report_lost_rows(table: JoinedTable) -> None:
    """Refuse unreadable keys and those that the lists lack, and warn of captions with no frame."""
    problems = InputProblems()
    for _, error in itertools.chain(table.catalog.refused(), table.faults):
        problems.add(error.message, error.hint)
    problems.raise_if_any(
        "Complete the lists, or make a pack with --skip-bad."
        if table.faults
        else "To leave those out, make a pack with --skip-bad."
    )
    if table.empty:
        message = "%d captions hold no frame and are left out: %s"
        _log.warning(message, len(table.empty), ", ".join(table.empty[:20]))


class RecordFieldNames(NamedTuple):
    """What the dictionaries of a pickled list call the three fields that featkit reads."""

    id: str
    path: str
    label: str


class PickledListSource(FeatureSource):
    """A pickled list of dictionaries, each of which names the file that holds its array.

    The pickle is that list, or a pair of it and a map from labels to ids:

        ([{"id": 7, "path": "feats/7.npy", "label": "dog"}, ...], {"cat": 0, "dog": 1})
    """

    has_label_sequences = False  # A list in a record names several classes.

    def __init__(
        self,
        name: str,
        unpickled: Any,
        *,
        root: str,
        field_names: RecordFieldNames,
        access: TableAccess,
        frame_rate: FrameRate,
        limit: int | None,
    ) -> None:
        is_pair = isinstance(unpickled, tuple) and len(unpickled) == 2
        has_map = is_pair and isinstance(unpickled[0], list)
        self._records: list[Any] = unpickled[0] if has_map else unpickled
        self._label_ids: Mapping[Any, int] = unpickled[1] if has_map else {}
        self._labels_by_id = {number: label for label, number in self._label_ids.items()}
        self._root = root
        self._table_records = RecordFinder()
        self._field_names = field_names
        self.name = name
        self.size = min(len(self), limit or len(self))
        self.access = access
        self.frame_rate = frame_rate

        self._check_records()
        paths = (
            self.path(row)
            for row, record in enumerate(self._records)
            if isinstance(record[field_names.path], str | bytes)
        )
        access.files.pin(name, itertools.chain([name], paths))

    def _check_records(self) -> None:
        names = self._field_names
        problems = InputProblems()
        first_row_by_id: dict[Hashable, int] = {}
        for row, record in enumerate(self._records):
            where = f"{self.name}: record {row}"
            if not isinstance(record, dict):
                problems.add(f"{where} is a {type(record).__name__}, not a dictionary")
            elif missing := [field for field in (names.id, names.path) if field not in record]:
                hint = f"Set id_field and path_field. It has {', '.join(map(str, record))}."
                problems.add(f"{where} has no field {missing[0]}", hint)
            elif np.size(record[names.id]) != 1:
                problems.add(f"{where} has several values as its {names.id}")
            else:
                first_row = first_row_by_id.setdefault(self.id(row), row)
                if first_row != row:
                    problems.add(f"{where} has the id of record {first_row}", "Ids must be unique.")
        problems.raise_if_any()

    def warn_if_unlabelled(self) -> None:
        label_field = self._field_names.label
        if self._records and not any(label_field in record for record in self._records):
            message = "%s: no record has the label_field %s. The first has %s."
            _log.warning(message, self.name, label_field, ", ".join(map(str, self._records[0])))

    def __len__(self) -> int:
        return len(self._records)

    def id(self, row: int) -> Hashable:
        stored = self._records[row][self._field_names.id]  # It may be an array of one value.
        record_id: Hashable = _text_if_bytes(np.asarray(stored).item())
        return record_id

    def key(self, row: int) -> str:
        return str(self.id(row))

    def path(self, row: int) -> str:
        return os.path.join(self._root, _text_if_bytes(self._records[row][self._field_names.path]))

    def load(self, row: int) -> tuple[Array, Item]:
        key = self.key(row)
        path = self.path(row)
        entry = TableEntry(key, f"{self.name}: {key}: {path}", lambda: self.access.whole_file(path))
        stored = entry.open()
        is_pcm = self._table_records.holds_samples(stored, path)
        return as_float32(entry.read(stored), is_pcm, entry.where), self.fields(row)

    def fields(self, row: int) -> Item:
        record = self._records[row]
        fields: Item = copy.deepcopy(record) | {"id": self.id(row)}
        fields.pop("label", None)  # It is not the label if `label_field` names another.
        label = record.get(self._field_names.label)
        if label is not None:
            fields["label"] = self._label_name(np.asarray(label).tolist())
        return fields

    def _label_name(self, label: Any) -> Any:
        """Beside a stored map, a record may give its label as an id of that map."""
        if isinstance(label, list):
            return list(map(self._label_name, label))
        return label if label in self._label_ids else self._labels_by_id.get(label, label)

    def peek(self, row: int) -> Item:
        return self.fields(row)

    def _count_frames(self) -> Int64s:
        records = map(self.load, range(self.size))
        return np.array([len(np.atleast_1d(array)) for array, _ in records], np.int64)

    def labels(self) -> Iterable[Hashable]:
        for record in self._records:
            label = record.get(self._field_names.label)
            if label is not None:
                yield from np.ravel(label).tolist()

    def stored_label_ids(self) -> Mapping[Any, int]:
        return dict(self._label_ids)

    def fingerprint(self) -> int:
        return self._checksum(self.size)

    def stamp(self) -> int:
        return self._checksum(len(self))

    def _checksum(self, count: int) -> int:
        """A checksum of the ids and paths of the first `count` records, and of all labels."""
        path_field = self._field_names.path
        files = [(self.id(row), self._records[row][path_field]) for row in range(count)]
        return zlib.crc32(ascii([files, list(self.labels())]).encode())


def _text_if_bytes(value: Any) -> Any:
    return from_bytes(value) if isinstance(value, bytes) else value


# After any protocol number and frame length, the pickle of a list or a tuple opens with "]" or "(".
# That of a dictionary opens with "}", and that of an array with a name.
_START_OF_PICKLED_LIST = re.compile(rb"(\x80[\2-\5](\x95.{8})?)?[(\]]", re.DOTALL)


def read_pickled_list(name: str, access: TableAccess) -> list[Any] | tuple[Any, ...] | None:
    """Return what the file holds if it is a pickle of a list or a tuple, and otherwise None."""
    if not os.path.isfile(name):
        return None
    file = FileStore(access.files, from_bytes(os.fsencode(name)))
    if not _START_OF_PICKLED_LIST.match(read_bytes(file, 0, 12)):
        return None
    try:
        value = pickles.read_plain(ByteCursor(file), trust=access.policy.trust_pickle)
    except DataError as error:
        if not name.lower().endswith(PICKLE_EXTENSIONS):
            return None  # It is an archive whose first key starts with a bracket.
        raise with_location(error, name) from None
    return value if isinstance(value, list | tuple) else None
