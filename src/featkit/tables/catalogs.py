"""The kinds of table that can be read: an archive, an scp, a folder, and a file of arrays."""

import contextlib
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from featkit.errors import DataError, JobError, UsageError, in_archive, located
from featkit.streams.cursor import Cursor, StreamCursor
from featkit.streams.framing import next_key
from featkit.streams.inputs import NO_COMMANDS, display_name
from featkit.streams.names import from_bytes, parse_read, split_offset, to_bytes
from featkit.streams.sinks import reporting
from featkit.streams.stores import File, Handle, Store, read_bytes, unreadable
from featkit.tables import quick, values
from featkit.tables.access import Access
from featkit.tables.filenames import FOLDER_FORM, key_of_stem
from featkit.tables.index import Index
from featkit.tables.ranges import split_range
from featkit.tables.stored import Array, Stored

FILE_EXTENSIONS = (".npy", ".npz", ".pt", ".pth", *values.PICKLE_EXTENSIONS, *values.HTK_EXTENSIONS)
# What people keep beside features in a folder. Any other file is tried, and fails if it is not one.
_COMPANIONS = (".txt", ".md", ".json", ".scp", ".log", ".csv", ".tsv", ".yaml", "frame_shift")

_PLAIN_KEY = re.compile(rb"([!-~]+) ")
_OFFSET = re.compile("[0-9]{1,18}").fullmatch
_MOVED = "If the archives have moved, see convert --relocate."


class Entry(NamedTuple):
    key: str
    where: str  # for messages
    opener: Callable[[], Stored]

    def open(self) -> Stored:
        try:
            return self.opener()
        except DataError as error:
            raise located(error, self.where) from None

    def read(self, stored: Stored | None = None) -> Array:
        try:
            return (stored or self.opener()).read()
        except DataError as error:
            raise located(error, self.where) from None


class Catalog:
    name: str

    def keys(self) -> Iterable[str]:
        raise NotImplementedError

    def entry(self, key: str) -> Entry:
        """Raises KeyError for a key that is not there."""
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def scan(self) -> Iterator[Entry]:
        """In order. An entry may fail to open, and the next can still be read."""
        return map(self.entry, self.keys())

    def arrays(self) -> Iterator[tuple[str, Array]]:
        return ((key, self.array(key)) for key in self.keys())

    def array(self, key: str) -> Array:
        return self.entry(key).read()

    def known_length(self) -> int | None:
        return len(self)

    def missing(self) -> Iterator[tuple[str, DataError]]:
        """The keys whose files are not there, which is known before any work."""
        return iter(())


class Archive(Catalog):
    """Damage hides where the next entry starts, so it ends a scan with an error."""

    def __init__(self, name: str, access: Access) -> None:
        self.name, self._source, self._access = display_name(name), name, access
        self._path = from_bytes(os.fsencode(name)) if name != "-" and os.path.isfile(name) else None

    def known_length(self) -> None:
        return None

    def scan(self) -> Iterator[Entry]:
        if self._path:
            yield from (entry for entry, _ in self._walk(Cursor(self._store)))
            return
        with self._access.inputs.open(self._source) as stream:
            yield from (entry for entry, _ in self._walk(StreamCursor(stream)))

    def arrays(self) -> Iterator[tuple[str, Array]]:
        if not self._path or self._access.policy.headerless:
            yield from ((entry.key, entry.read()) for entry in self.scan())
            return
        file, offset, seen = self._access.files.handle(self._path), 0, set[str]()
        with contextlib.suppress(OSError):
            while label := _PLAIN_KEY.match(head := os.pread(file.descriptor, 256, offset)):
                key, start = label[1].decode(), label.end()
                if key in seen or not (
                    found := quick.matrix_at(file, offset + start, head[start:])
                ):
                    break
                seen.add(key)
                yield key, found[0]
                offset = found[1]
        for entry, _ in self._walk(Cursor(file, offset), seen):
            yield entry.key, entry.read()

    def array(self, key: str) -> Array:
        found = self._access.quickly(self._path, self._offsets[key]) if self._path else None
        return self.entry(key).read() if found is None else found

    def _walk(self, cursor: Cursor, seen: set[str] | None = None) -> Iterator[tuple[Entry, int]]:
        seen = seen or set()
        while True:
            key, where = None, f"{self.name}: at byte {cursor.position}"
            try:
                if (key := next_key(cursor)) is None:
                    break
                offset = cursor.position
                where = f"{self.name}: {key} at byte {offset}"
                stored = self._value(cursor)
            except DataError as error:
                raise in_archive(error, where, key) from None
            if key in seen:
                self._access.problems.add(
                    f"{where}: the key comes twice", "Keys must be unique.", key
                )
                self._access.problems.refuse_any()
                continue
            seen.add(key)
            yield Entry(key, where, already_open(stored)), offset

    def _value(self, cursor: Cursor) -> Stored:
        place = self._path and f"{self._path}:{cursor.position}"
        stored = values.read_entry(cursor, self._access.policy)
        stored.place = place
        return stored

    @functools.cached_property
    def _store(self) -> Store:
        if self._path:
            return File(self._access.files, self._path)
        # A stream that is to be read at random waits in a file with no name.
        with self._access.inputs.open(self._source) as stream, tempfile.TemporaryFile() as file:
            with reporting(f"a temporary file in {tempfile.gettempdir()} (TMPDIR)"):
                shutil.copyfileobj(stream, file, 2**20)
                file.flush()
            return Handle(os.dup(file.fileno()))

    @functools.cached_property
    def _offsets(self) -> dict[str, int]:
        return {entry.key: offset for entry, offset in self._walk(Cursor(self._store))}

    def keys(self) -> Iterable[str]:
        return self._offsets

    def __len__(self) -> int:
        return len(self._offsets)

    def entry(self, key: str) -> Entry:
        offset = self._offsets[key]
        where = f"{self.name}: {key} at byte {offset}"
        return Entry(key, where, lambda: self._value(Cursor(self._store, offset)))


def already_open(stored: Stored) -> Callable[[], Stored]:
    return lambda: stored


class Script(Catalog):
    """An scp. `relocate` changes each place before it is used."""

    def __init__(self, name: str, access: Access) -> None:
        self._index, self._access = Index(name, access.inputs, access.problems), access
        self.name = self._index.name
        self.relocate: Callable[[str], str] = str
        access.problems.refuse_any()

    def keys(self) -> Iterable[str]:
        return self._index

    def __len__(self) -> int:
        return len(self._index)

    def entry(self, key: str) -> Entry:
        return self._entry(self._index.find(key)[0])

    def scan(self) -> Iterator[Entry]:
        return map(self._entry, range(len(self)))

    def array(self, key: str) -> Array:
        path, _, offset = self._index[key].rpartition(":")
        found = self._access.quickly(path, int(offset)) if _OFFSET(offset) else None
        return self.entry(key).read() if found is None else found

    def _entry(self, row: int) -> Entry:
        key, place = self._index.entry(row)
        place = self.relocate(place)
        where = f"{self.name}:{self._index.line_number(row)}: {key}: {place}"
        return Entry(key, where, functools.partial(self._access.at, place))

    def missing(self) -> Iterator[tuple[str, DataError]]:
        @functools.lru_cache(maxsize=1024)
        def fault(path: str) -> DataError | None:
            try:
                self._access.inputs.guard(os.stat(to_bytes(path)), path)
            except OSError as error:
                return DataError(error.strerror or "", _MOVED)
            return None

        for row in range(len(self)):
            key, place = self._index.entry(row)
            name = split_range(self.relocate(place))[0]
            if name.endswith("|"):
                if not self._access.policy.allow_commands:
                    raise JobError(f"{self._entry(row).where}: it is a command", NO_COMMANDS)
            elif error := fault(split_offset(name)[0]):
                yield key, located(error, self._entry(row).where)


class Folder(Catalog):
    """A file for each key, which is the file's name without a known extension."""

    def __init__(self, name: str, access: Access) -> None:
        self.name, self._access = name, access
        try:
            with os.scandir(os.fsencode(name)) as listing:
                names = sorted(item.name for item in listing if not item.is_dir())
        except OSError as error:
            raise unreadable(name, error) from None
        files: dict[str, str] = {}
        for file in map(from_bytes, names):
            if not file.startswith(".") and not file.lower().endswith(_COMPANIONS):
                key = key_of_file(file)
                if files.setdefault(key, file) != file:
                    cause = f"{name}: {files[key]} and {file} would both have the key {key}"
                    access.problems.add(cause, "Remove one.", key)
        self._files = dict(sorted(files.items(), key=lambda item: to_bytes(item[0])))
        access.problems.refuse_any()

    def keys(self) -> Iterable[str]:
        return self._files

    def __len__(self) -> int:
        return len(self._files)

    def entry(self, key: str) -> Entry:
        file = self._files.get(key) or self._files[key_of_file(key)]
        path = os.path.join(from_bytes(os.fsencode(self.name)), file)
        return Entry(key, path, functools.partial(self._access.whole_file, path))


def key_of_file(name: str) -> str:
    stem, extension = os.path.splitext(os.path.basename(name))
    return key_of_stem(stem if extension.lower() in FILE_EXTENSIONS else stem + extension)


class Arrays(Catalog):
    """One file of arrays by key, or of one array, which gets the file's name as its key."""

    def __init__(self, name: str, access: Access) -> None:
        self.name, path = name, from_bytes(os.fsencode(name))
        file = File(access.files, path)
        try:
            self._arrays = values.read_file(file, path, access.policy)
        except DataError as error:
            raise located(error, name) from None
        self.has_keys = list(self._arrays) != [""]
        if not self.has_keys:
            self._arrays[""].place = path
            self._arrays = {key_of_file(path): self._arrays[""]}

    def keys(self) -> Iterable[str]:
        return self._arrays

    def __len__(self) -> int:
        return len(self._arrays)

    def entry(self, key: str) -> Entry:
        if key not in self._arrays:
            raise KeyError(key)
        return Entry(key, f"{self.name}: {key}", functools.partial(self._arrays.__getitem__, key))


def open_catalog(source: str, access: Access) -> Catalog:
    """The table that an IN argument names."""
    kind, name, _ = parse_read(source)
    if not name:
        raise UsageError("the input is an empty name", "Is a variable not set?")
    if not kind and (form := FOLDER_FORM.fullmatch(name)):
        return Folder(form[2], access)
    if kind == "scp" or (not kind and name.lower().endswith(".scp")):
        return Script(name, access)
    if not kind and os.path.isdir(name):
        listed = os.path.join(name, "feats.scp")
        if not os.path.exists(listed) and os.path.exists(os.path.join(name, "wav.scp")):
            raise DataError(
                f"the data directory {name} has no feats.scp", "Run featkit fbank first."
            )
        return Script(listed, access) if os.path.exists(listed) else Folder(name, access)
    if not kind and name != "-" and os.path.isfile(name):
        file = File(access.files, from_bytes(os.fsencode(name)))
        is_lone = access.policy.headerless and not name.lower().endswith(".ark")
        head = read_bytes(file, 0, 16)
        if (
            is_lone
            or name.lower().endswith((*FILE_EXTENSIONS, ".json"))
            or values.has_no_keys(head, file.size)
        ):
            return Arrays(name, access)
    return Archive(name, access)
