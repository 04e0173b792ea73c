"""A folder with a file for each key, and one file of arrays."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping

from featkit._errors import DataError, with_location
from featkit._io.snapshots import (
    MAX_STAMPED_FILES,
    STAMP_IDENTITY,
    file_changed_error,
    stamp_of_path,
)
from featkit._io.specifiers import from_bytes, split_offset, to_bytes
from featkit._io.stores import unreadable_error
from featkit._tables.access import TableAccess
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.formats import statistics
from featkit._tables.formats.registry import FILE_EXTENSIONS, key_of_file
from featkit._tables.history import TableHistory
from featkit._tables.stored import LoadedArray, StoredArray, split_range

# What people keep beside features in a folder. Any other file is tried, and fails if it is not one.
_COMPANIONS = (".txt", ".md", ".json", ".scp", ".log", ".csv", ".tsv", ".yaml", "frame_shift")


class FolderCatalog(Catalog):
    """A file for each key, which is the file's name without a known extension."""

    def __init__(self, name: str, access: TableAccess) -> None:
        self.name, self._access = name, access
        self._folder = os.path.join(from_bytes(os.fsencode(name)), "")
        before = stamp_of_path(name)
        try:
            with os.scandir(os.fsencode(name)) as listing:
                items = list(listing)
            names = sorted(item.name for item in items if not item.is_dir())
            for inner in (os.fsdecode(item.path) for item in items if item.is_dir()):
                if any(file.lower().endswith(FILE_EXTENSIONS) for file in os.listdir(inner)):
                    cause = f"{inner} holds arrays too, and folders of features are not searched"
                    access.problems.add(cause, "List all the files in an scp.")
        except OSError as error:
            raise unreadable_error(name, error) from None
        files: dict[str, str] = {}
        self._hidden = {from_bytes(file) for file in names if file.startswith(b".")}
        for file in map(from_bytes, names):
            if not file.startswith(".") and not file.lower().endswith(_COMPANIONS):
                key = key_of_file(file)
                if files.setdefault(key, file) != file:
                    cause = f"{name}: {files[key]} and {file} would both have the key {key}"
                    access.problems.add(cause, "Remove one.", key)
        self._files = dict(sorted(files.items(), key=lambda item: to_bytes(item[0])))
        access.problems.raise_if_any()
        access.files.pin(name, map(self._path, self._files))
        if (
            stamp_of_path(name)[STAMP_IDENTITY] != before[STAMP_IDENTITY]
        ):  # Some of those may be another folder's.
            raise file_changed_error(name)

    def keys(self) -> Iterable[str]:
        return self._files

    def __len__(self) -> int:
        return len(self._files)

    def entry(self, key: str) -> TableEntry:
        path = self._path(key)
        return TableEntry(key, path, functools.partial(self._access.whole_file, path))

    def _path(self, key: str) -> str:
        return self._folder + self._files[key]

    def _read_history(self) -> TableHistory:
        """Files that were written one by one have records of their own. Any one of the others
        leads to the folder's."""
        own, others = list[str](), list[str]()
        for file in self._files.values():
            (own if f".{file}.featkit-info" in self._hidden else others).append(file)
        chosen = own[:: len(own) // MAX_STAMPED_FILES + 1] + others[:1]
        return TableHistory(self._folder + file for file in chosen)

    def source_entry(self, name: str) -> TableEntry:
        return self.entry(name if name in self._files else key_of_file(name))


class FileCatalog(Catalog):
    """One file of arrays by key, or of one array, which gets the file's name as its key."""

    def __init__(self, name: str, read: Callable[[], Mapping[str, StoredArray]]) -> None:
        self.name = name
        try:
            self._arrays = read()
        except DataError as error:
            raise with_location(error, name) from None
        self.has_keys = list(self._arrays) != [""]
        if not self.has_keys:
            path = split_offset(split_range(from_bytes(os.fsencode(name)))[0])[0]
            self._arrays = {key_of_file(path): self._arrays[""]}

    def as_statistics(self) -> TableEntry | None:
        """Its one matrix of global CMVN statistics, if it is not a table."""
        if statistics.is_espnets(self._arrays):
            return TableEntry(
                "", self.name, lambda: LoadedArray(statistics.from_espnet(self._arrays), "npz")
            )
        return None if self.has_keys else next(self.scan())

    def keys(self) -> Iterable[str]:
        return self._arrays

    def __len__(self) -> int:
        return len(self._arrays)

    def entry(self, key: str) -> TableEntry:
        if key not in self._arrays:
            raise KeyError(key)
        return TableEntry(
            key, f"{self.name}: {key}", functools.partial(self._arrays.__getitem__, key)
        )
