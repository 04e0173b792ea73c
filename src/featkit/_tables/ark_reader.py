"""Reading a Kaldi archive, from a file or a stream.

An archive is a series of entries, each a key, a space and a value. It has no directory, so random
access first walks over all the headers to find the offsets. Damage hides where the next entry
starts, so it ends the walk with an error.
"""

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
from featkit._tables.formats.kaldi import read_matrix_fast
from featkit._tables.formats.registry import read_entry
from featkit._tables.stored import StoredArray

_ASCII_KEY = re.compile(rb"([!-~]+) ")
_READ_AHEAD_BYTES = 256  # enough for the next entry's key and header, as a rule
# Matrices are held back until the file is checked for changes. To hold more than this would push
# them out of the processor's cache.
_BYTES_BETWEEN_CHECKS = 2**17


class ArkCatalog(Catalog):
    """An archive. A stream that is read at random is first copied to the spool."""

    def __init__(self, name: str, access: TableAccess) -> None:
        self.name = display_name(name)
        self._source = name
        self._access = access
        self._path: str | None = None  # None for a stream
        if name != "-" and os.path.isfile(name):
            self._path = from_bytes(os.fsencode(name))
            access.files.pin(name, [self._path])

    @functools.cached_property
    def store(self) -> ByteStore:
        """All the bytes. For a stream, the first use waits until it has ended."""
        if self._path:
            return FileStore(self._access.files, self._path)
        with self._access.inputs.open(self._source) as stream:
            return Spool(LONG_BYTES).record(chunks_of(stream))

    @functools.cached_property
    def _offsets(self) -> dict[str, int]:
        return {key: offset for key, offset, _ in self._walk(ByteCursor(self.store), set())}

    def keys(self) -> Iterable[str]:
        return self._offsets

    def __len__(self) -> int:
        return len(self._offsets)

    def known_length(self) -> None:
        return None

    def entry(self, key: str) -> TableEntry:
        offset = self._offsets[key]
        return TableEntry(
            key, self._where(key, offset), lambda: self._open(ByteCursor(self.store, offset))
        )

    def array(self, key: str) -> Array:
        if self._path:
            matrix = self._access.read_matrix_if_keyed(self._path, self._offsets[key], key)
            if matrix is not None:
                return matrix
        return self.entry(key).read()

    def scan(self) -> Iterator[TableEntry]:
        is_spooled = "store" in vars(self)  # A stream can be read only once.
        if self._path or is_spooled:
            yield from self._entries(ByteCursor(self.store), set())
        else:
            with self._access.inputs.open(self._source) as stream:
                yield from self._entries(StreamCursor(stream, Spool()), set())

    def arrays(self) -> Iterator[tuple[str, Array]]:
        """Take the fast path for as long as the entries allow, and then the general one."""
        if not self._path or self._access.policy.headerless:
            yield from ((entry.key, entry.read()) for entry in self.scan())
            return
        store = self.store
        file = self._access.files.handle(self._path)
        seen: set[str] = set()
        held_back: list[tuple[str, Array]] = []
        offset = checked_offset = 0
        read_ahead = bytearray(_READ_AHEAD_BYTES)
        with contextlib.suppress(OSError):
            head = os.pread(file.descriptor, _READ_AHEAD_BYTES, 0)
            while match := _ASCII_KEY.match(head):
                key = match[1].decode()
                if key in seen:
                    break
                key_end = match.end()
                found = read_matrix_fast(file, offset + key_end, head[key_end:], read_ahead)
                if not found:
                    break
                matrix, offset, bytes_ahead = found
                head = bytes(read_ahead)[:bytes_ahead]
                seen.add(key)
                held_back.append((key, matrix))
                if offset - checked_offset >= _BYTES_BETWEEN_CHECKS:
                    file.check()
                    yield from held_back
                    held_back = []
                    checked_offset = offset
        read_bytes(store, 0, 0)  # An empty read checks the file, and explains any error.
        yield from held_back
        for entry in self._entries(ByteCursor(store, offset), seen):
            yield entry.key, entry.read()

    def _entries(self, cursor: ByteCursor, seen: set[str]) -> Iterator[TableEntry]:
        for key, offset, stored in self._walk(cursor, seen):
            yield TableEntry.of(key, self._where(key, offset), stored)

    def _walk(self, cursor: ByteCursor, seen: set[str]) -> Iterator[tuple[str, int, StoredArray]]:
        """Yield each key from the cursor on, with its value's offset and the opened value."""
        on_repeated_key = self._access.problems.raise_repeated_key
        return archive_entries(cursor, self.name, self._open, on_repeated_key, seen)

    def _open(self, cursor: ByteCursor) -> StoredArray:
        place = self._path and f"{self._path}:{cursor.position}"
        stored = read_entry(cursor, self._access.policy)
        stored.place = place
        return stored

    def _where(self, key: str, offset: int) -> str:
        return f"{self.name}: {key} at byte {offset}"
