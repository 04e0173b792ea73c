"""What a dataset reads from: a table with its lists, or a pickled list of records."""

import copy
import itertools
import logging
import os
import re
import zlib
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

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
from featkit._tables.lists import holds_label_sequences
from featkit._tables.pack_reader import PackCatalog, PackRecord
from featkit._tables.stored import as_float32

_log = logging.getLogger(__name__)

Fields = dict[str, Any]


class FeatureSource(Protocol):
    has_label_sequences: bool

    def __len__(self) -> int: ...
    def key(self, row: int) -> str: ...
    def id(self, row: int) -> Hashable: ...
    def path(self, row: int) -> str: ...
    def load(self, row: int) -> tuple[Array, Fields]: ...
    def fields(self, row: int) -> Fields: ...
    def glance(self, row: int) -> Fields: ...
    def frames(self, count: int) -> NDArray[np.int64]: ...
    def fingerprint(self, count: int) -> int: ...
    def stamp(self) -> int: ...
    def labels(self) -> Iterable[Hashable]: ...
    def stored_label_ids(self) -> Mapping[Any, int]: ...


class TableSource:
    def __init__(self, rows: JoinedTable) -> None:
        problems = InputProblems()
        for _, error in rows.faults:
            problems.add(error.message, error.hint)
        problems.raise_if_any("Complete the lists, or make a pack with --skip-bad.")
        if rows.empty:
            _log.warning(
                "%d captions hold no frame and are left out: %s",
                len(rows.empty),
                ", ".join(rows.empty[:20]),
            )
        self._rows, self.key, self.frames, self.stamp = rows, rows.key, rows.frames, rows.stamp
        self.pack = rows.catalog if isinstance(rows.catalog, PackCatalog) else None
        # Whether all its frames are equally far apart, and none is padding.
        self.is_uniform = rows.catalog.history.is_uniform
        if rows.labels is not None:
            self.has_label_sequences = holds_label_sequences(rows.labels)
        else:
            self.has_label_sequences = self.pack is not None and self.pack.has_label_sequences

    def __len__(self) -> int:
        return len(self._rows)

    def id(self, row: int) -> Hashable:
        return self._rows.key(row)

    def seconds(self, row: int, rate: FrameRate) -> float:
        """Of its audio."""
        stored = self._rows.entry(row).open()
        return unpadded_frames(stored) * rate.for_entry(stored).seconds

    def path(self, row: int) -> str:
        entry = self._rows.entry(row)
        stored = entry.open()
        if (place := stored.address if isinstance(stored, PackRecord) else stored.place) is None:
            raise UsageError(f"{entry.where}: it has no path of its own")
        return place

    def load(self, row: int) -> tuple[Array, Fields]:
        array, fields = self._rows.load(row)
        if array.dtype.kind != "f":
            entry = self._rows.entry(row)
            array = as_float32(array, entry.open().is_pcm, entry.where)
        return array, fields

    def fields(self, row: int) -> Fields:
        return self._rows.fields(row)

    def glance(self, row: int) -> Fields:
        """The fields, without the cost of verifying them."""
        entry, listed = self._rows.entry(row), self._rows.listed_fields(row)
        try:
            stored = None if self.pack is None else entry.opener()
            return stored.glance() | listed if isinstance(stored, PackRecord) else listed
        except DataError as error:
            raise with_location(error, entry.where) from None

    def fingerprint(self, count: int) -> int:
        """A pack has checksums of everything. Of another table, three records stand for all."""
        lists = [
            index.crc32() for index in (self._rows.text, self._rows.labels) if index is not None
        ]
        if self.pack is not None and len(self.pack) == len(self):
            return zlib.crc32(bytes(f"{lists}" if lists else "", "ascii"), self.pack.fingerprint)
        crc = zlib.crc32(ascii([*map(self.key, range(count)), *lists]).encode())
        for row in (0, count // 2, count - 1):
            crc = zlib.crc32(self.load(row)[0].tobytes(), crc)
        return crc

    def labels(self) -> Iterable[Hashable]:
        return () if self._rows.labels is None else map(self._rows.label, range(len(self)))

    def stored_label_ids(self) -> Mapping[Any, int]:
        return self.pack.labels if self.pack is not None and self._rows.labels is None else {}


class FieldNames(NamedTuple):
    id: str
    path: str
    label: str


class RecordList:
    """A list of dictionaries, or a pair of that and a map from labels to ids."""

    has_label_sequences = False  # A list in a record names several classes.

    def __init__(
        self, name: str, listed: Any, root: str, names: FieldNames, access: TableAccess
    ) -> None:
        self._name, self._root, self._names, self._access = name, root, names, access
        has_map = isinstance(listed, tuple) and len(listed) == 2 and isinstance(listed[0], list)
        self._records: list[Any]
        self._label_ids: Mapping[Any, int]
        self._records, self._label_ids = listed if has_map else (listed, {})
        self._names_by_id = {number: name for name, number in self._label_ids.items()}
        problems, seen = InputProblems(), dict[Hashable, int]()
        for row, record in enumerate(self._records):
            where = f"{name}: record {row}"
            if not isinstance(record, dict):
                problems.add(f"{where} is a {type(record).__name__}, not a dictionary")
            elif absent := [field for field in names[:2] if field not in record]:
                hint = f"Set id_field and path_field. It has {', '.join(map(str, record))}."
                problems.add(f"{where} has no field {absent[0]}", hint)
            elif np.size(record[names.id]) != 1:
                problems.add(f"{where} has several values as its {names.id}")
            elif seen.setdefault(self.id(row), row) != row:
                problems.add(
                    f"{where} has the id of record {seen[self.id(row)]}", "Ids must be unique."
                )
        problems.raise_if_any()
        rows = (n for n, x in enumerate(self._records) if isinstance(x[names.path], str | bytes))
        access.files.pin(name, itertools.chain([name], map(self.path, rows)))

    def warn_if_unlabelled(self) -> None:
        if self._records and not any(self._names.label in record for record in self._records):
            fields = ", ".join(map(str, self._records[0]))
            message = "%s: no record has the label_field %s. The first has %s."
            _log.warning(message, self._name, self._names.label, fields)

    def __len__(self) -> int:
        return len(self._records)

    def id(self, row: int) -> Hashable:
        found: Hashable = _plain(np.asarray(self._records[row][self._names.id]).item())
        return found

    def key(self, row: int) -> str:
        return str(self.id(row))

    def path(self, row: int) -> str:
        return os.path.join(self._root, _plain(self._records[row][self._names.path]))

    def load(self, row: int) -> tuple[Array, Fields]:
        path = self.path(row)
        entry = TableEntry(
            self.key(row),
            f"{self._name}: {self.key(row)}: {path}",
            lambda: self._access.whole_file(path),
        )
        stored = entry.open()
        return as_float32(entry.read(stored), stored.is_pcm, entry.where), self.fields(row)

    def fields(self, row: int) -> Fields:
        fields: Fields = copy.deepcopy(self._records[row]) | {"id": self.id(row)}
        fields.pop("label", None)
        if (label := self._records[row].get(self._names.label)) is not None:
            fields["label"] = self._named(np.asarray(label).tolist())
        return fields

    def glance(self, row: int) -> Fields:
        return self.fields(row)

    def _named(self, label: Any) -> Any:
        """Beside a stored map, an integer is an id of that map."""
        if isinstance(label, list):
            return list(map(self._named, label))
        return label if label in self._label_ids else self._names_by_id.get(label, label)

    def fingerprint(self, count: int) -> int:
        facts = [(self.id(row), self._records[row][self._names.path]) for row in range(count)]
        return zlib.crc32(ascii([facts, list(self.labels())]).encode())

    def stamp(self) -> int:
        return self.fingerprint(len(self))

    def frames(self, count: int) -> NDArray[np.int64]:
        return np.array([len(np.atleast_1d(self.load(row)[0])) for row in range(count)], np.int64)

    def labels(self) -> Iterable[Hashable]:
        for record in self._records:
            if (label := record.get(self._names.label)) is not None:
                yield from np.ravel(label).tolist()

    def stored_label_ids(self) -> Mapping[Any, int]:
        return dict(self._label_ids)


def _plain(value: Any) -> Any:
    return from_bytes(value) if isinstance(value, bytes) else value


def pickled_list(name: str, access: TableAccess) -> Any:
    """What the file holds, if it is a pickle of a list or a tuple. Else None."""
    if not os.path.isfile(name):
        return None
    file = FileStore(access.files, from_bytes(os.fsencode(name)))
    # After the protocol and a frame's length, a dictionary opens with "}" and an array with a name.
    if not re.match(rb"(\x80[\2-\5](\x95.{8})?)?[(\]]", read_bytes(file, 0, 12), re.DOTALL):
        return None
    try:
        value = pickles.read_plain(ByteCursor(file), trust=access.policy.trust_pickle)
    except DataError as error:
        if not name.lower().endswith(PICKLE_EXTENSIONS):
            return None  # An archive whose first key starts with a bracket.
        raise with_location(error, name) from None
    return value if isinstance(value, list | tuple) else None
