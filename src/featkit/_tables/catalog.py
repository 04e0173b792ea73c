"""The interface of a table that is open for reading.

A `Catalog` knows a table's keys, and gives a `TableEntry` for each. An entry is only a promise:
nothing is read until it is opened. So a job can list entries on one thread and read them on others,
and one damaged entry need not stop the rest.
"""

import functools
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, NoReturn, Self, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from featkit._errors import DataError, with_location
from featkit._io.snapshots import FileSnapshot, SavedSnapshot, file_changed_error
from featkit._io.specifiers import from_bytes
from featkit._rows import Array
from featkit._tables.history import TableHistory
from featkit._tables.notes import NO_NOTES, EntryNotes
from featkit._tables.stored import StoredArray, split_place

T = TypeVar("T")


class TableEntry(NamedTuple):
    """One key of a table, and the way to its value."""

    key: str
    where: str  # its location for messages, such as "feats.scp:3: utt3: feats.ark:812"
    opener: Callable[[], StoredArray]  # Its errors do not yet say `where`.
    nbytes: int | None = None  # the size of the value, if its header has been read already
    row: int = 0  # its position in the input, for a job that reads in another order

    @classmethod
    def of(cls, key: str, where: str, outcome: StoredArray | DataError) -> Self:
        """An entry that has been opened already, or whose opening has failed."""

        def opener() -> StoredArray:
            if isinstance(outcome, DataError):
                raise type(outcome)(*outcome.args)  # a new one, as it may be opened again
            return outcome

        return cls(key, where, opener, 0 if isinstance(outcome, DataError) else outcome.nbytes)

    def open(self) -> StoredArray:
        """Read the value's header. An error says where the entry is."""
        try:
            return self.opener()
        except DataError as error:
            raise with_location(error, self.where) from None

    def read(self, stored: StoredArray | None = None) -> Array:
        """Read the whole value, or all of `stored` if the caller has opened the entry already."""
        try:
            return (stored or self.opener()).whole()
        except DataError as error:
            raise with_location(error, self.where) from None


class Catalog:
    """A table of any kind, open for reading from any thread.

    A subclass implements `keys`, `entry` and `__len__`. It overrides other methods only where it
    knows more, or has a faster way.
    """

    name: str  # for messages
    has_notes = False  # whether `notes` may give any text or speaker
    description = ""  # of a table in a corpus's format, for summaries: "lhotse's kaldi-fbank"

    def keys(self) -> Iterable[str]:
        """The keys, in the table's order."""
        raise NotImplementedError

    def entry(self, key: str) -> TableEntry:
        """The entry of a key. Raises KeyError if there is none."""
        raise NotImplementedError

    def __len__(self) -> int:
        raise NotImplementedError

    def known_length(self) -> int | None:
        """The number of entries, or None if counting them would mean reading the whole table."""
        return len(self)

    def key_at(self, row: int) -> str:
        return self._key_list[row]

    @functools.cached_property
    def _key_list(self) -> list[str]:
        return list(self.keys())

    def source_entry(self, name: str) -> TableEntry:
        """The entry that a segment or a caption means by this name of a recording."""
        return self.entry(name)

    def scan(self) -> Iterator[TableEntry]:
        """Yield the entries in order. If one fails to open, the next can still be read."""
        return map(self.entry, self.keys())

    def array(self, key: str) -> Array:
        """Read one whole value."""
        return self.entry(key).read()

    def arrays(self) -> Iterator[tuple[str, Array]]:
        """Read all the values in order, with their keys."""
        return ((key, self.array(key)) for key in self.keys())

    def notes(self, key: str) -> EntryNotes:
        """The text and the speaker that the table holds for one of its keys."""
        return NO_NOTES

    def frames(self) -> NDArray[np.int64] | None:
        """The number of rows of every entry, or None if each must be opened to find that."""
        return None

    def places(self) -> Iterator[str] | None:
        """The paths that the table points to, as it has them. None if it holds its own values."""
        return None

    def refused(self) -> Iterator[tuple[str, DataError]]:
        """Yield the keys that are known to be unreadable without a look at any file."""
        return iter(())

    def missing(self) -> Iterator[tuple[str, DataError]]:
        """Yield those and the keys whose files do not exist, for a job to report at its start."""
        return self.refused()

    def faults(self) -> Iterator[DataError]:
        """Yield what is wrong with the table as a whole, and would not show in any one entry."""
        return iter(())

    def stamp(self) -> int:
        """A checksum of what the catalog holds in memory, for `verify_unpickled`."""
        return zlib.crc32(ascii(list(self.keys())).encode())

    @functools.cached_property
    def history(self) -> TableHistory:
        """What is recorded of how the table was made."""
        return self._read_history()

    def _read_history(self) -> TableHistory:
        path, _ = split_place(self._name_as_place)
        return TableHistory([path])

    def with_frame_facts(self, entry: TableEntry, *, always: bool = False) -> TableEntry:
        """An entry whose value has its `facts`, such as its padding, when it is opened.

        If all of the table's entries are alike, that lookup is saved unless it is asked for.
        Either way, integers with a recorded frame rate are not taken for samples of audio.
        """
        if self.history.is_stated:
            return entry
        if self.history.is_uniform and not always:
            provenance = self.history.provenance
            if provenance and provenance.timing:
                return entry._replace(opener=lambda: _as_frames(entry.opener()))
            return entry
        records, table = self.history.records, self._name_as_place
        return entry._replace(opener=lambda: records.describe(entry.opener(), table, entry.key))

    @property
    def _name_as_place(self) -> str:
        """The name as an scp would spell it, which does not depend on the locale."""
        return from_bytes(os.fsencode(self.name))


def _as_frames(stored: StoredArray) -> StoredArray:
    stored.is_pcm = False
    return stored


def verify_unpickled(
    table: T, name: str, snapshot: FileSnapshot, stamp: int, state: tuple[SavedSnapshot, int]
) -> T:
    """Return a table that was opened again from a pickle, if it is still the same table.

    `state` is the snapshot and the stamp that were pickled. If the files have changed, the result
    raises when it is first used. To raise now would kill a worker process while it unpickles its
    task, and leave its pool waiting for ever.
    """
    saved_snapshot, saved_stamp = state
    if snapshot.resume(saved_snapshot) and stamp == saved_stamp:
        return table
    return cast(T, _ReplacedTable(name))


class _ReplacedTable:
    """Stands in for a table whose files have changed. Any use of it raises."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> NoReturn:
        raise file_changed_error(self._name)
