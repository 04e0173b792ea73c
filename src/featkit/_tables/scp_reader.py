"""An scp, whose lines point into files of any format."""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator

from featkit._errors import DataError, with_location
from featkit._io.snapshots import MAX_STAMPED_FILES, file_changed_error, stamp_of_path
from featkit._io.specifiers import from_bytes, split_offset, to_bytes
from featkit._rows import Array
from featkit._tables.access import STALE, TableAccess
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.history import TableHistory, refuse_if_out_of_date
from featkit._tables.lists import KeyIndex
from featkit._tables.stored import StoredArray, split_range

_LAST_WORD = re.compile(rb"([^\0- ]+) $")
# A run of lines that point into one archive, or else one line.
_OFFSET = rb"[0-9]++(?:\[.*\])?\n"
_RUN = re.compile(rb"[^ ]++ (?:(.*):%s(?:[^ ]++ \1:%s)*+|(.*)\n)" % (_OFFSET, _OFFSET))
_COLUMN_RANGE = re.compile(rb",[0-9]+:[0-9]+\]\n")
_MOVED = "If the archives have moved, see convert --relocate."


class ScpCatalog(Catalog):
    """An scp. `relocate` changes each place before it is used."""

    def __init__(
        self, name: str, access: TableAccess, relocate: Callable[[str], str] = str
    ) -> None:
        before = stamp_of_path(name)
        self._index, self._access = KeyIndex(name, access.inputs, access.problems), access
        self.name = self._index.name
        self.relocate = relocate
        access.problems.raise_if_any()
        # Only now, since a command that sends it may write the archives too.
        self._paths = dict(self._sampled_paths())
        access.files.pin(name, self._paths)
        if stamp_of_path(name) != before:  # Those may be the archives of its successor.
            raise file_changed_error(self.name)
        tables = {os.path.dirname(x) if is_file else x for x, is_file in self._paths.items()}
        refuse_if_out_of_date(name, sorted(tables), access.problems)

    def _read_history(self) -> TableHistory:
        selects_columns = _COLUMN_RANGE.search(self._index.sample(MAX_STAMPED_FILES))
        return TableHistory(self._paths, selects_columns=bool(selects_columns))

    def _sampled_paths(self) -> Iterator[tuple[str, bool]]:
        """Each file, and whether it is one value's own. To go through a million lines for them
        would take as long again as opening does."""
        for archive, other in dict.fromkeys(_RUN.findall(self._index.sample(MAX_STAMPED_FILES))):
            if not other.endswith(b"|"):
                yield (
                    self.relocate(from_bytes(archive) or split_range(from_bytes(other))[0]),
                    not archive,
                )

    def stamp(self) -> int:
        return self._index.crc32()

    def keys(self) -> Iterable[str]:
        return self._index

    def places(self) -> Iterator[str]:
        """As the file has them."""
        return (self._index.entry(row)[1] for row in range(len(self)))

    def __len__(self) -> int:
        return len(self._index)

    def entry(self, key: str) -> TableEntry:
        return self._entry(self._index.find(key)[0])

    def key_at(self, row: int) -> str:
        return self._index.entry(row)[0]

    def scan(self) -> Iterator[TableEntry]:
        rows: Iterable[int] = range(len(self))
        if self._access.gate.refused_places is not None:
            rows = filter(self._may_be_read, rows)
        return map(self._entry, rows)

    def _may_be_read(self, row: int) -> bool:
        is_command = split_range(self._index.entry(row)[1])[0].endswith("|")
        return not is_command or self._access.gate.admits(self._entry(row).where, is_in_list=True)

    def array(self, key: str) -> Array:
        path, _, offset = self._index.find(key)[1].rpartition(":")
        is_offset = len(offset) < 19 and offset.isascii() and offset.isdecimal()
        found = self._access.plain_matrix(path, int(offset), key) if is_offset else None
        return self.entry(key).read() if found is None else found

    def _entry(self, row: int) -> TableEntry:
        key, place = self._index.entry(row)
        place = self.relocate(place)
        where = f"{self.name}:{self._index.line_number(row)}: {key}: {place}"
        return TableEntry(key, where, functools.partial(self._open, key, place))

    def _open(self, key: str, place: str) -> StoredArray:
        """Keys are often renamed in an scp. But if the archive has another of its keys here, and
        the scp has that key elsewhere in the archive, then the scp is out of date."""
        if stored := self._access.labelled(place, key):
            return stored
        stored = self._access.at(place)
        path, offset = split_offset(split_range(place)[0])
        if offset and not (tail := self._access.before(path, offset, 256)).endswith(
            to_bytes(f"{key} ")
        ):
            # The bytes of the value before it may look like the start of the key.
            word = _LAST_WORD.search(tail)
            for start in range(len(word[1]) if word else 0):
                other = from_bytes(word[1][start:]) if word else ""
                if other in self._index:
                    theirs = split_offset(split_range(self.relocate(self._index[other]))[0])
                    if (
                        theirs[0] == path
                        and theirs[1] != offset
                        and not self._has_key(other, *theirs)
                    ):
                        raise DataError(f"the archive has {other} at this offset", STALE)
                    break
        return stored

    def _has_key(self, key: str, path: str, offset: int | None) -> bool:
        label = to_bytes(f"{key} ")
        return self._access.before(path, offset or 0, len(label)) == label

    def missing(self) -> Iterator[tuple[str, DataError]]:
        @functools.lru_cache(maxsize=1024)
        def fault(path: str) -> DataError | None:
            try:
                self._access.inputs.guard(self._access.files.stat_and_pin(path), path)
            except OSError as error:
                return DataError(error.strerror or "", _MOVED)
            return None

        for row in range(len(self)):
            key, place = self._index.entry(row)
            name = split_range(self.relocate(place))[0]
            if name.endswith("|"):
                self._access.gate.admits(self._entry(row).where, is_in_list=True)
            elif error := fault(split_offset(name)[0]):
                yield key, with_location(error, self._entry(row).where)
