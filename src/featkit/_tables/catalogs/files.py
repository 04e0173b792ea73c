"""A folder with a file for each key, and one file of arrays."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping

from featkit._errors import DataError, located
from featkit._streams.identity import FEW_FILES, NUMBERS, changed, stamp_of
from featkit._streams.names import from_bytes, split_offset, to_bytes
from featkit._streams.stores import unreadable
from featkit._tables import statistics
from featkit._tables.access import Access
from featkit._tables.catalogs.base import Catalog, Entry
from featkit._tables.history import History
from featkit._tables.ranges import split_range
from featkit._tables.stored import Loaded, Stored
from featkit._tables.values import FILE_EXTENSIONS, key_of_file

# What people keep beside features in a folder. Any other file is tried, and fails if it is not one.
_COMPANIONS = (".txt", ".md", ".json", ".scp", ".log", ".csv", ".tsv", ".yaml", "frame_shift")


class Folder(Catalog):
    """A file for each key, which is the file's name without a known extension."""

    def __init__(self, name: str, access: Access) -> None:
        self.name, self._access = name, access
        self._folder = os.path.join(from_bytes(os.fsencode(name)), "")
        before = stamp_of(name)
        try:
            with os.scandir(os.fsencode(name)) as listing:
                items = list(listing)
            names = sorted(item.name for item in items if not item.is_dir())
            for inner in (os.fsdecode(item.path) for item in items if item.is_dir()):
                if any(file.lower().endswith(FILE_EXTENSIONS) for file in os.listdir(inner)):
                    cause = f"{inner} holds arrays too, and folders of features are not searched"
                    access.problems.add(cause, "List all the files in an scp.")
        except OSError as error:
            raise unreadable(name, error) from None
        files: dict[str, str] = {}
        self._hidden = {from_bytes(file) for file in names if file.startswith(b".")}
        for file in map(from_bytes, names):
            if not file.startswith(".") and not file.lower().endswith(_COMPANIONS):
                key = key_of_file(file)
                if files.setdefault(key, file) != file:
                    cause = f"{name}: {files[key]} and {file} would both have the key {key}"
                    access.problems.add(cause, "Remove one.", key)
        self._files = dict(sorted(files.items(), key=lambda item: to_bytes(item[0])))
        access.problems.refuse_any()
        access.files.pin(name, map(self._path, self._files))
        if stamp_of(name)[NUMBERS] != before[NUMBERS]:  # Some of those may be another folder's.
            raise changed(name)

    def keys(self) -> Iterable[str]:
        return self._files

    def __len__(self) -> int:
        return len(self._files)

    def entry(self, key: str) -> Entry:
        path = self._path(key)
        return Entry(key, path, functools.partial(self._access.whole_file, path))

    def _path(self, key: str) -> str:
        return self._folder + self._files[key]

    def _read_history(self) -> History:
        """Files that were written one by one have records of their own. Any one of the others
        leads to the folder's."""
        own, others = list[str](), list[str]()
        for file in self._files.values():
            (own if f".{file}.featkit-info" in self._hidden else others).append(file)
        chosen = own[:: len(own) // FEW_FILES + 1] + others[:1]
        return History(self._folder + file for file in chosen)

    def source_entry(self, name: str) -> Entry:
        return self.entry(name if name in self._files else key_of_file(name))


class Arrays(Catalog):
    """One file of arrays by key, or of one array, which gets the file's name as its key."""

    def __init__(self, name: str, read: Callable[[], Mapping[str, Stored]]) -> None:
        self.name = name
        try:
            self._arrays = read()
        except DataError as error:
            raise located(error, name) from None
        self.has_keys = list(self._arrays) != [""]
        if not self.has_keys:
            path = split_offset(split_range(from_bytes(os.fsencode(name)))[0])[0]
            self._arrays = {key_of_file(path): self._arrays[""]}

    def as_statistics(self) -> Entry | None:
        """Its one matrix of global CMVN statistics, if it is not a table."""
        if statistics.is_espnets(self._arrays):
            return Entry("", self.name, lambda: Loaded(statistics.from_espnet(self._arrays), "npz"))
        return None if self.has_keys else next(self.scan())

    def keys(self) -> Iterable[str]:
        return self._arrays

    def __len__(self) -> int:
        return len(self._arrays)

    def entry(self, key: str) -> Entry:
        if key not in self._arrays:
            raise KeyError(key)
        return Entry(key, f"{self.name}: {key}", functools.partial(self._arrays.__getitem__, key))
