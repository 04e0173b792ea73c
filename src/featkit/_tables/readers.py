"""Opening a table for reading: which kind of `Catalog` a name means.

cuts with features, Shar, Parquet       see corpus_tables.py
feats.scp, scp:NAME, a data directory   ScpCatalog
a folder with a pack's manifest         PackCatalog
any other folder, npy:DIR               FolderCatalog, in this module
x.npz, x.npy, x.pt, x.ark:12            FileCatalog, in this module
anything else, ark:NAME, a stream       ArkCatalog
"""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable

from featkit._errors import DataError, UsageError, with_location
from featkit._io.file_types import content_type_of, open_and_peek, wrong_type_error
from featkit._io.saved_datasets import is_saved_dataset
from featkit._io.snapshots import (
    MAX_STAMPED_FILES,
    STAMP_IDENTITY,
    file_changed_error,
    stamp_of_path,
)
from featkit._io.specifiers import from_bytes, to_bytes
from featkit._io.stores import FileStore, read_bytes, unreadable_error
from featkit._tables.access import TableAccess
from featkit._tables.ark_reader import ArkCatalog
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.corpus_tables import find_stored_features, live_set_of
from featkit._tables.formats import registry, statistics
from featkit._tables.formats.base import ArraysByKey
from featkit._tables.formats.registry import key_of_file
from featkit._tables.history import TableHistory
from featkit._tables.pack_format import PACK_MANIFEST, PACK_RECORDS
from featkit._tables.pack_reader import PackCatalog
from featkit._tables.scp_reader import ScpCatalog
from featkit._tables.stored import split_place

_START_OF_ARCHIVE = re.compile(rb"[^\0- ]+ (\0B| \[)")  # a key, and a binary or a text value
# What people keep beside features in a folder. Any other file is taken for an array, so that a
# damaged one is an error and is not passed over.
_NOT_ARRAYS = (".txt", ".md", ".json", ".scp", ".log", ".csv", ".tsv", ".yaml", "frame_shift")


def open_catalog(source: str, access: TableAccess, relocate: Callable[[str], str] = str) -> Catalog:
    """Open the table that an IN argument names. `relocate` changes the paths in an scp."""
    kind, name, _ = access.inputs.specifier(source)
    if not name:
        raise UsageError("the input is an empty name", "Is a variable not set?")
    if found := find_stored_features(name, access):  # Kaldi's programs need a kind before any name.
        return found.open(relocate)
    if live_set_of(name) is not None:
        raise DataError(f"{name} has no stored features", "It may be the AUDIO of extract_fbank.")
    if kind:
        return ScpCatalog(name, access, relocate) if kind == "scp" else ArkCatalog(name, access)
    if match := registry.FOLDER_SPECIFIER.fullmatch(name):
        return FolderCatalog(match["folder"], access)
    if name.lower().endswith(".scp"):
        return ScpCatalog(name, access, relocate)
    if os.path.isdir(name):
        return _open_folder(name, access, relocate)
    if name != "-" and os.path.isfile(name):
        return _open_file(name, access)
    path, _ = split_place(name)
    if path != name and not os.path.exists(name):  # a place, such as feats.ark:12
        return FileCatalog(name, lambda: {"": access.at(from_bytes(os.fsencode(name)))})
    return ArkCatalog(name, access)


def _open_folder(name: str, access: TableAccess, relocate: Callable[[str], str]) -> Catalog:
    def holds(file: str) -> bool:
        return os.path.exists(os.path.join(name, file))

    if holds(PACK_MANIFEST) or holds(PACK_RECORDS):
        return PackCatalog(name, access)
    if holds("feats.scp"):
        return ScpCatalog(os.path.join(name, "feats.scp"), access, relocate)
    if holds("wav.scp"):
        hint = "Run featkit fbank --data-dir first."
        raise DataError(f"the data directory {name} has no feats.scp", hint)
    if is_saved_dataset(name):
        hint = "If it holds audio, it may be the AUDIO of fbank, cmvn or pack."
        raise DataError(f"{name} is a saved dataset that lacks the column key or feats", hint)
    return FolderCatalog(name, access)


def _open_file(name: str, access: TableAccess) -> Catalog:
    """Tell an archive from a file of arrays by its first bytes, or failing that by its name."""
    path = from_bytes(os.fsencode(name))
    access.files.pin(name, [path])
    file = FileStore(access.files, path)
    head = read_bytes(file, 0, 512)

    if access.policy.headerless:  # Then the bytes tell nothing.
        is_archive = name.lower().endswith(".ark")
    else:
        starts_as_archive = bool(_START_OF_ARCHIVE.match(head))
        may_be_foreign = not (starts_as_archive or statistics.is_wenet_statistics(head))
        if may_be_foreign and (error := _foreign_file_error(name, head, access)):
            raise error
        has_other_extension = name.lower().endswith(registry.READABLE_EXTENSIONS)
        is_archive = not registry.is_array_file(head, file.size) and (
            starts_as_archive or not has_other_extension
        )
    if is_archive:
        return ArkCatalog(name, access)

    def read() -> ArraysByKey:
        arrays = registry.read_file(file, path, access.policy)
        if "" in arrays:  # An scp can point only to a file of one array.
            arrays[""].place = path
        return arrays

    return FileCatalog(name, read)


def _foreign_file_error(name: str, head: bytes, access: TableAccess) -> DataError | None:
    """To unzip a manifest would not help, so that is named for what it holds."""
    expected = "a table of features"
    if content_type_of(head) in ("parquet", "arrow"):
        expected += ", with the columns key and feats"
    if not (error := wrong_type_error(head, name, expected)):
        return None
    with open_and_peek(name, access.inputs) as file:
        if content_type_of(file.head) == "json":
            cause = f"{name} is a JSON manifest, not a table of features: it names no stored ones"
            return DataError(cause, "It may be the AUDIO of fbank, mfcc, inspect, cmvn or pack.")
    return error


def open_statistics(name: str, access: TableAccess) -> Catalog | TableEntry:
    """Open CMVN statistics: a table of them by speaker or utterance, or one global matrix."""
    policy = dataclasses.replace(access.policy, headerless="")
    catalog = open_catalog(name, TableAccess(policy, access.inputs, access.problems))
    if isinstance(catalog, ArkCatalog):
        # A stream shows only now whether it holds one matrix with no key.
        store = catalog.store
        if registry.is_array_file(read_bytes(store, 0, 16), store.size):
            catalog = FileCatalog(catalog.name, lambda: registry.read_file(store, "", policy))
    if isinstance(catalog, FileCatalog):
        arrays = catalog.contents
        if statistics.is_espnet_statistics(arrays):
            return TableEntry("", catalog.name, lambda: statistics.read_espnet(arrays))
        if not catalog.has_keys:
            return next(catalog.scan())
    return catalog


class FileCatalog(Catalog):
    """One file of arrays by key. A file of a single array gives it the file's name as its key."""

    def __init__(self, name: str, read: Callable[[], ArraysByKey]) -> None:
        self.name = name
        try:
            self.contents = read()
        except DataError as error:
            raise with_location(error, name) from None
        self.has_keys = list(self.contents) != [""]
        if not self.has_keys:
            path, _ = split_place(self._name_as_place)
            self.contents = {key_of_file(path): self.contents[""]}

    def keys(self) -> Iterable[str]:
        return self.contents

    def __len__(self) -> int:
        return len(self.contents)

    def entry(self, key: str) -> TableEntry:
        if key not in self.contents:
            raise KeyError(key)
        opener = functools.partial(self.contents.__getitem__, key)
        return TableEntry(key, f"{self.name}: {key}", opener)


class FolderCatalog(Catalog):
    """A folder with one file for each key. Keys are sorted by their bytes, as Kaldi sorts them."""

    def __init__(self, name: str, access: TableAccess) -> None:
        self.name = name
        self._access = access
        self._prefix = os.path.join(self._name_as_place, "")
        stamp_before = stamp_of_path(name)
        files = self._list_files()
        self._hidden_files = {file for file in files if file.startswith(".")}
        self._file_by_key = self._assign_keys(files)
        access.problems.raise_if_any()
        access.files.pin(name, map(self._path, self._file_by_key))
        if stamp_of_path(name)[STAMP_IDENTITY] != stamp_before[STAMP_IDENTITY]:
            raise file_changed_error(name)  # Some of the pinned files may be another folder's.

    def _list_files(self) -> list[str]:
        """The names of the folder's files. Arrays in a subfolder are refused, and not ignored."""
        try:
            with os.scandir(os.fsencode(self.name)) as listing:
                items = list(listing)
            names = sorted(item.name for item in items if not item.is_dir())
            for inner in (os.fsdecode(item.path) for item in items if item.is_dir()):
                if any(x.lower().endswith(registry.FILE_EXTENSIONS) for x in os.listdir(inner)):
                    cause = f"{inner} holds arrays too, and folders of features are not searched"
                    self._access.problems.add(cause, "List all the files in an scp.")
        except OSError as error:
            raise unreadable_error(self.name, error) from None
        return list(map(from_bytes, names))

    def _assign_keys(self, files: list[str]) -> dict[str, str]:
        file_by_key: dict[str, str] = {}
        for file in files:
            if file.startswith(".") or file.lower().endswith(_NOT_ARRAYS):
                continue
            key = key_of_file(file)
            first = file_by_key.setdefault(key, file)
            if first != file:
                cause = f"{self.name}: {first} and {file} would both have the key {key}"
                self._access.problems.add(cause, "Remove one.", key)
        return {key: file_by_key[key] for key in sorted(file_by_key, key=to_bytes)}

    def keys(self) -> Iterable[str]:
        return self._file_by_key

    def __len__(self) -> int:
        return len(self._file_by_key)

    def entry(self, key: str) -> TableEntry:
        path = self._path(key)
        return TableEntry(key, path, functools.partial(self._access.whole_file, path))

    def source_entry(self, name: str) -> TableEntry:
        """A list may name a file with its extension, as in `video1.npy`."""
        return self.entry(name if name in self._file_by_key else key_of_file(name))

    def _path(self, key: str) -> str:
        return self._prefix + self._file_by_key[key]

    def _read_history(self) -> TableHistory:
        # A file that was written as a table of its own has a record of its own. Any one of the
        # other files leads to the folder's record.
        recorded: list[str] = []
        others: list[str] = []
        for file in self._file_by_key.values():
            has_record = f".{file}.featkit-info" in self._hidden_files
            (recorded if has_record else others).append(file)
        step = len(recorded) // MAX_STAMPED_FILES + 1
        return TableHistory(self._prefix + file for file in recorded[::step] + others[:1])
