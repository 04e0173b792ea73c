"""An archive, in a file or a stream."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator

from featkit._io.archives import archive_entries
from featkit._io.cursor import ByteCursor, StreamCursor
from featkit._io.inputs import display_name
from featkit._io.specifiers import from_bytes
from featkit._io.spool import Spool, chunks_of
from featkit._io.stores import ByteStore, FileStore, read_bytes
from featkit._rows import LONG_BYTES, Array
from featkit._tables.access import TableAccess
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.file_readers import FileCatalog
from featkit._tables.formats import kaldi, registry
from featkit._tables.stored import StoredArray

_PLAIN_KEY = re.compile(rb"([!-~]+) ")
_BYTES_BETWEEN_CHECKS = 2**17  # To hold more would push the matrices out of the cache.


class ArkCatalog(Catalog):
    """Damage hides where the next entry starts, so it ends a scan with an error."""

    def __init__(self, name: str, access: TableAccess) -> None:
        self.name, self._source, self._access = display_name(name), name, access
        self._path = from_bytes(os.fsencode(name)) if name != "-" and os.path.isfile(name) else None
        if self._path:
            access.files.pin(name, [self._path])

    def known_length(self) -> None:
        return None

    def scan(self) -> Iterator[TableEntry]:
        if self._path or "_store" in vars(self):  # A stream can be read only once.
            yield from (entry for entry, _ in self._walk(ByteCursor(self._store)))
            return
        with self._access.inputs.open(self._source) as stream:
            yield from (entry for entry, _ in self._walk(StreamCursor(stream, Spool())))

    def arrays(self) -> Iterator[tuple[str, Array]]:
        if not self._path or self._access.policy.headerless:
            yield from ((entry.key, entry.read()) for entry in self.scan())
            return
        store = self._store
        file, offset, seen = self._access.files.handle(self._path), 0, set[str]()
        unchecked, checked = list[tuple[str, Array]](), 0
        with contextlib.suppress(OSError):
            head, after = os.pread(file.descriptor, 256, 0), bytearray(256)
            while label := _PLAIN_KEY.match(head):
                key, start = label[1].decode(), label.end()
                if key in seen or not (
                    found := kaldi.matrix_at(file, offset + start, head[start:], after)
                ):
                    break
                seen.add(key)
                unchecked.append((key, found[0]))
                offset, head = found[1], bytes(after)[: found[2]]
                if offset - checked >= _BYTES_BETWEEN_CHECKS:
                    file.check()
                    yield from unchecked
                    unchecked, checked = [], offset
        read_bytes(store, 0, 0)  # It checks the file, and reports what fails.
        yield from unchecked
        for entry, _ in self._walk(ByteCursor(store, offset), seen):
            yield entry.key, entry.read()

    def array(self, key: str) -> Array:
        found = (
            self._access.plain_matrix(self._path, self._offsets[key], key) if self._path else None
        )
        return self.entry(key).read() if found is None else found

    def _walk(
        self, cursor: ByteCursor, seen: set[str] | None = None
    ) -> Iterator[tuple[TableEntry, int]]:
        twice = self._access.problems.raise_repeated_key
        for key, offset, stored in archive_entries(
            cursor, self.name, self._value, twice, seen or set()
        ):
            yield TableEntry.of(key, f"{self.name}: {key} at byte {offset}", stored), offset

    def _value(self, cursor: ByteCursor) -> StoredArray:
        place = self._path and f"{self._path}:{cursor.position}"
        stored = registry.read_entry(cursor, self._access.policy)
        stored.place = place
        return stored

    @functools.cached_property
    def _store(self) -> ByteStore:
        if self._path:
            return FileStore(self._access.files, self._path)
        with self._access.inputs.open(self._source) as stream:  # It is to be read at random.
            return Spool(LONG_BYTES).record(chunks_of(stream))

    @functools.cached_property
    def _offsets(self) -> dict[str, int]:
        return {entry.key: offset for entry, offset in self._walk(ByteCursor(self._store))}

    def or_arrays(self) -> Catalog:
        """Itself, unless it turns out to be a value with no key. This waits for all of a stream."""
        if registry.has_no_keys(read_bytes(self._store, 0, 16), self._store.size):
            return FileCatalog(
                self.name, lambda: registry.read_file(self._store, "", self._access.policy)
            )
        return self

    def keys(self) -> Iterable[str]:
        return self._offsets

    def __len__(self) -> int:
        return len(self._offsets)

    def entry(self, key: str) -> TableEntry:
        offset = self._offsets[key]
        where = f"{self.name}: {key} at byte {offset}"
        return TableEntry(key, where, lambda: self._value(ByteCursor(self._store, offset)))
