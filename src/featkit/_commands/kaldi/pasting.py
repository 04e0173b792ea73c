"""paste-feats, which joins the columns of several tables.

The first table sets the keys and their order. Each of the others is searched for those keys, even
if it arrives on a pipe.
"""

from collections.abc import Iterable, Iterator, Sequence

from featkit._commands.kaldi.program import (
    KaldiCall,
    KaldiProgramOptions,
    binary_option,
    open_kaldi_input,
    open_kaldi_output,
    open_single_value,
    write_changed,
)
from featkit._errors import DataError, JobError, with_location
from featkit._frontend.steps.base import apply_step
from featkit._frontend.steps.rearrange import ColumnPaster
from featkit._io.specifiers import rspecifier_flags, to_bytes
from featkit._job.ledger import JobWarnings
from featkit._job.summaries import TableSummary
from featkit._job.table_source import StoredMatrix
from featkit._options.declare import option, option_group
from featkit._options.job import OutputOptions
from featkit._rows import Array, Rows
from featkit._tables.access import TableAccess
from featkit._tables.catalog import TableEntry
from featkit._tables.readers import open_catalog

# For each key of the first table, the entries of the others. A key waits here from the time that it
# is listed until a thread pastes it.
_Partners = dict[str, list[TableEntry]]


@option_group
class PasteFeats(KaldiProgramOptions):
    """Put the columns of several tables side by side, for each key of the first; or with plain
    names, those of single matrices."""

    length_tolerance: int = option(
        0, "Frames by which they may differ; the shortest counts.", low=0
    )
    binary: bool = binary_option()

    def run(self, call: KaldiCall) -> TableSummary:
        first, *others, output = call.arguments
        is_single = call.names_single_values()
        options = OutputOptions(binary=self.binary)
        with call.job() as job:
            table = open_kaldi_output(job, output, options, is_single_value=is_single)
            access = job.begin()
            entries, provenance = open_kaldi_input(job, first, access, is_single_value=is_single)
            table.remember(provenance.changed_by("paste-feats") if provenance else None)

            partners: _Partners = {}
            if is_single:
                partners[first] = [open_single_value(name, access) for name in others]
            else:
                entries = _finding_partners(entries, others, partners, access, job.warnings)
            write_changed(job, entries, lambda matrix: self._paste(matrix, partners), table)
        return job.summary()

    def _paste(self, first: StoredMatrix, partners: _Partners) -> StoredMatrix:
        others = [_open_as_matrix(entry) for entry in partners.pop(first.key)]
        paster = ColumnPaster(others, self.length_tolerance)
        return first.with_rows(apply_step(paster, first.as_float_matrix().rows))


def _open_as_matrix(entry: TableEntry) -> Array | Rows:
    try:
        matrix = StoredMatrix.open(entry)
        matrix.stored.prepare(map)
        return matrix.as_float_matrix().rows
    except DataError as error:
        raise with_location(error, entry.where) from None


def _finding_partners(
    entries: Iterable[TableEntry],
    names: Sequence[str],
    partners: _Partners,
    access: TableAccess,
    warnings: JobWarnings,
) -> Iterator[TableEntry]:
    """Pass the first table's entries on, and put those of the named tables into `partners`."""
    tables = [_SearchedTable(name, access) for name in names]
    used_keys = set()
    for entry in entries:
        partners[entry.key] = [table.entry(entry.key) for table in tables]
        used_keys.add(entry.key)
        yield entry
    for table in tables:
        if unused := [key for key in table.read_to_end() if key not in used_keys]:
            cause = f"{table.name} has {len(unused)} more than the first table"
            warnings.once(table.name, f"{cause}, such as {unused[0]}; they are not used")


class _SearchedTable:
    """A table that is asked for the keys of another.

    An archive is read only as far as each key needs, so two pipes in the same order flow side by
    side. The entries on the way are held, in case they are asked for later. Two of Kaldi's flags
    bound that:

    `,s`   The archive is sorted, so the search for a key ends at the first greater one.
    `,cs`  The keys are asked for in sorted order, so lesser ones need not be held.

    If such a promise proves false, and has cost an utterance, the job ends.
    """

    def __init__(self, name: str, access: TableAccess) -> None:
        self._catalog = open_catalog(name, access)
        self.name = self._catalog.name
        flags = rspecifier_flags(name)
        self._is_sorted = "s" in flags
        self._is_asked_in_order = "cs" in flags
        # None for a table that knows its keys, such as an scp, and so needs no search.
        self._unread = self._catalog.scan() if self._catalog.known_length() is None else None
        self._last_key = b""
        self._held: dict[str, TableEntry] = {}
        self._dropped: set[str] = set()  # keys that `,cs` said would not be asked for
        self._given_up: set[str] = set()  # keys that `,s` said would not come

    def entry(self, key: str) -> TableEntry:
        """The key's entry. If there is none, an entry that fails when it is opened."""
        try:
            return self._search(key, self._unread) if self._unread else self._catalog.entry(key)
        except KeyError:
            hint = "If it is not sorted in the C locale, drop ,s." if key in self._given_up else ""
            return TableEntry.of(key, self.name, DataError(f"it has no {key}", hint))

    def read_to_end(self) -> Iterable[str]:
        """Return keys that include all unused ones. Only its end tells if a command has failed."""
        if not self._unread:
            return self._catalog.keys()
        return [*sorted(self._dropped), *self._held, *map(self._checked_key, self._unread)]

    def _search(self, key: str, unread: Iterator[TableEntry]) -> TableEntry:
        if key in self._dropped:
            cause = f"the first table is not sorted: {key} comes after a greater key"
            raise JobError(cause, f"Drop ,cs from {self.name}.")
        wanted = to_bytes(key)
        while key not in self._held:
            if self._is_sorted and self._last_key > wanted:
                self._given_up.add(key)
                break
            entry = next(unread, None)
            if entry is None:
                break
            self._last_key = to_bytes(self._checked_key(entry))
            if self._is_asked_in_order and self._last_key < wanted:
                self._dropped.add(entry.key)
            else:
                self._held[entry.key] = entry
        return self._held.pop(key)

    def _checked_key(self, entry: TableEntry) -> str:
        if entry.key in self._given_up:
            cause = f"{self.name} is not sorted: {entry.key} comes after a greater key"
            raise JobError(cause, "Drop its ,s.")
        return entry.key


PROGRAMS = [PasteFeats.as_program("paste-feats", "IN IN... OUT")]
