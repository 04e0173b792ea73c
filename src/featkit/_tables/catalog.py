"""What every kind of table offers."""

import functools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, NoReturn, Self, TypeVar, cast

from featkit._errors import DataError, with_location
from featkit._io.snapshots import FileSnapshot, SavedSnapshot, file_changed_error
from featkit._io.specifiers import from_bytes, split_offset
from featkit._rows import Array
from featkit._tables.history import TableHistory
from featkit._tables.stored import StoredArray, split_range

T = TypeVar("T")


class TableEntry(NamedTuple):
    key: str
    where: str  # for messages
    opener: Callable[[], StoredArray]
    nbytes: int | None = None  # if it is open already
    row: int = 0  # its place in the input, for a job that takes another order

    @classmethod
    def of(cls, key: str, where: str, outcome: StoredArray | DataError) -> Self:
        """One that has been opened already, or has failed to."""

        def opener() -> StoredArray:
            if isinstance(outcome, DataError):
                raise type(outcome)(*outcome.args)
            return outcome

        return cls(key, where, opener, getattr(outcome, "nbytes", 0))

    def open(self) -> StoredArray:
        try:
            return self.opener()
        except DataError as error:
            raise with_location(error, self.where) from None

    def read(self, stored: StoredArray | None = None) -> Array:
        try:
            return (stored or self.opener()).whole()
        except DataError as error:
            raise with_location(error, self.where) from None


class Catalog:
    name: str

    def keys(self) -> Iterable[str]:
        raise NotImplementedError

    def entry(self, key: str) -> TableEntry:
        """Raises KeyError for a key that is not there."""
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def key_at(self, row: int) -> str:
        return self._listed[row]

    @functools.cached_property
    def _listed(self) -> list[str]:
        return list(self.keys())

    @functools.cached_property
    def history(self) -> TableHistory:
        """How it was made, if featkit made it."""
        return self._read_history()

    def _read_history(self) -> TableHistory:
        return TableHistory([split_offset(split_range(self._spelt_name)[0])[0]])

    @property
    def _spelt_name(self) -> str:
        """As an scp would spell it."""
        return from_bytes(os.fsencode(self.name))

    def with_frame_facts(self, entry: TableEntry, *, always: bool = False) -> TableEntry:
        """The entry, whose value will have its `facts` wherever the table's entries differ."""
        if self.history.is_uniform and not always:
            return entry
        describe, table = self.history.records.describe, self._spelt_name
        return entry._replace(opener=lambda: describe(entry.opener(), table, entry.key))

    def stamp(self) -> int:
        """A checksum of what it holds in memory, by which a worker knows it again."""
        return zlib.crc32(ascii(list(self.keys())).encode())

    def source_entry(self, name: str) -> TableEntry:
        """The entry that a segment or a caption names."""
        return self.entry(name)

    def faults(self) -> Iterator[DataError]:
        """What is wrong with the table as a whole, which no entry would show."""
        return iter(())

    def scan(self) -> Iterator[TableEntry]:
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


class _ReplacedTable:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, _: str) -> NoReturn:
        raise file_changed_error(self._name)


def verify_unpickled(
    table: T, name: str, snapshot: FileSnapshot, stamp: int, state: tuple[SavedSnapshot, int]
) -> T:
    """A table that was opened again from a pickle, if it is the one that had this `state`.

    Else what raises when it is used: an error while a task is unpickled would end the worker, and
    leave its pool waiting.
    """
    return (
        table if snapshot.resume(state[0]) and stamp == state[1] else cast(T, _ReplacedTable(name))
    )
