"""Reading a table through an scp, whose lines point to values in files of any format.

An scp and its archives are separate files, so they can get out of step. Three checks guard against
that: the files are pinned when the scp is opened, their records are compared with the scp's, and
the key in front of each value is compared with the key of its line.
"""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator

from featkit._errors import DataError, with_location
from featkit._io.snapshots import MAX_STAMPED_FILES, file_changed_error, stamp_of_path
from featkit._io.specifiers import from_bytes, split_offset, to_bytes
from featkit._rows import Array
from featkit._tables.access import MAX_OFFSET_DIGITS, STALE_INDEX_HINT, TableAccess
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.history import TableHistory, refuse_if_out_of_date
from featkit._tables.lists import KeyIndex
from featkit._tables.stored import StoredArray, split_place, split_range

_OFFSET_AND_RANGE = rb"[0-9]++(?:\[.*\])?\n"
# Either a run of lines that point into one archive (group 1), or a line of another kind (group 2).
_RUN_OF_LINES = re.compile(
    rb"[^ ]++ (?:(.*):%s(?:[^ ]++ \1:%s)*+|(.*)\n)" % (_OFFSET_AND_RANGE, _OFFSET_AND_RANGE)
)
_COLUMN_RANGE = re.compile(rb",[0-9]+:[0-9]+\]\n")
_LAST_WORD = re.compile(rb"([^\0- ]+) $")
_MOVED_HINT = "If the archives have moved, see convert --relocate."


class ScpCatalog(Catalog):
    """An scp. `relocate` changes each place before it is used."""

    def __init__(
        self, name: str, access: TableAccess, relocate: Callable[[str], str] = str
    ) -> None:
        stamp_before = stamp_of_path(name)
        self._index = KeyIndex(name, access.inputs, access.problems)
        self._access = access
        self.name = self._index.name
        self.relocate = relocate
        access.problems.raise_if_any()

        # The files are pinned only now, since a command that sends the scp may also write them.
        self._is_archive_by_path = dict(self._sample_paths())
        access.files.pin(name, self._is_archive_by_path)
        if stamp_of_path(name) != stamp_before:  # The pinned files may belong to a newer scp.
            raise file_changed_error(self.name)
        tables = {
            path if is_archive else os.path.dirname(path)
            for path, is_archive in self._is_archive_by_path.items()
        }
        refuse_if_out_of_date(name, sorted(tables), access.problems)

    def _sample_paths(self) -> Iterator[tuple[str, bool]]:
        """Yield the files that the scp names, and whether each is an archive.

        A long scp is only sampled. To go through a million lines would double the time to open it.
        """
        runs = _RUN_OF_LINES.findall(self._index.sample(MAX_STAMPED_FILES))
        for archive, other_place in dict.fromkeys(runs):
            if archive:
                yield self.relocate(from_bytes(archive)), True
            elif not other_place.endswith(b"|"):
                path, _ = split_range(from_bytes(other_place))
                yield self.relocate(path), False

    def _read_history(self) -> TableHistory:
        selects_columns = bool(_COLUMN_RANGE.search(self._index.sample(MAX_STAMPED_FILES)))
        return TableHistory(self._is_archive_by_path, selects_columns=selects_columns)

    def stamp(self) -> int:
        return self._index.crc32()

    def keys(self) -> Iterable[str]:
        return self._index

    def __len__(self) -> int:
        return len(self._index)

    def key_at(self, row: int) -> str:
        key, _ = self._index.entry(row)
        return key

    def places(self) -> Iterator[str]:
        """The place on each line, before it is relocated."""
        return (place for _, place in map(self._index.entry, range(len(self))))

    def entry(self, key: str) -> TableEntry:
        row, _ = self._index.find(key)
        return self._entry_at(row)

    def array(self, key: str) -> Array:
        _, place = self._index.find(key)
        path, _, digits = place.rpartition(":")
        if len(digits) <= MAX_OFFSET_DIGITS and digits.isascii() and digits.isdecimal():
            matrix = self._access.read_matrix_if_keyed(path, int(digits), key)
            if matrix is not None:
                return matrix
        return self.entry(key).read()

    def scan(self) -> Iterator[TableEntry]:
        rows: Iterable[int] = range(len(self))
        # `inspect` passes over the commands that it may not run, where other jobs would fail.
        if self._access.gate.refused_places is not None:
            rows = filter(self._may_be_read, rows)
        return map(self._entry_at, rows)

    def _may_be_read(self, row: int) -> bool:
        _, place = self._index.entry(row)
        name, _ = split_range(place)
        return not name.endswith("|") or self._admits_command(row)

    def _admits_command(self, row: int) -> bool:
        return self._access.gate.admits(self._entry_at(row).where, is_in_list=True)

    def missing(self) -> Iterator[tuple[str, DataError]]:
        @functools.lru_cache(maxsize=1024)
        def error_for(path: str) -> DataError | None:
            try:
                self._access.inputs.guard(self._access.files.stat_and_pin(path), path)
            except OSError as error:
                return DataError(error.strerror or "", _MOVED_HINT)
            return None

        for row in range(len(self)):
            key, place = self._index.entry(row)
            name, _ = split_range(self.relocate(place))
            if name.endswith("|"):
                self._admits_command(row)  # A forbidden command is also refused before any work.
                continue
            path, _ = split_offset(name)
            if error := error_for(path):
                yield key, with_location(error, self._entry_at(row).where)

    def _entry_at(self, row: int) -> TableEntry:
        key, place = self._index.entry(row)
        place = self.relocate(place)
        where = f"{self.name}:{self._index.line_number(row)}: {key}: {place}"
        return TableEntry(key, where, functools.partial(self._open, key, place))

    def _open(self, key: str, place: str) -> StoredArray:
        if stored := self._access.open_if_keyed(place, key):
            return stored
        stored = self._access.at(place)
        path, offset = split_place(place)
        if offset:
            self._refuse_if_stale(key, path, offset)
        return stored

    def _refuse_if_stale(self, key: str, path: str, offset: int) -> None:
        """Raise if the key in front of a value shows that the archive was written again.

        Keys are often renamed in an scp, so another key there is no error by itself. It is one if
        the scp has that other key too, at an offset in this archive where that key is not.
        """
        before = self._access.bytes_before(path, offset, 256)
        if before.endswith(to_bytes(f"{key} ")):
            return
        other_key = self._known_key_at_end(before)
        if other_key is None:
            return
        other_path, other_offset = split_place(self.relocate(self._index[other_key]))
        if other_path == path and other_offset != offset:
            prefix = to_bytes(f"{other_key} ")
            if self._access.bytes_before(path, other_offset or 0, len(prefix)) != prefix:
                raise DataError(f"the archive has {other_key} at this offset", STALE_INDEX_HINT)

    def _known_key_at_end(self, data: bytes) -> str | None:
        """The longest of the scp's keys that `data` ends with, before a final space.

        Nothing separates a key from the value before it, whose last bytes may look like letters.
        """
        match = _LAST_WORD.search(data)
        word = match[1] if match else b""
        endings = (from_bytes(word[start:]) for start in range(len(word)))
        return next((ending for ending in endings if ending in self._index), None)
