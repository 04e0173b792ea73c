"""What the records of a table's files say about the table as a whole.

An scp may point into any number of archives and folders, each with its own record or with none.
provenance.py explains records. This module finds them, sums them up, and notices when an scp is
older than the archives that it points into.
"""

import functools
import os
from collections.abc import Iterable
from typing import Self

from featkit._errors import DataError
from featkit._io.specifiers import to_bytes
from featkit._io.text import InputProblems
from featkit._options.config import config_at_rate
from featkit._tables.formats.registry import key_of_file
from featkit._tables.provenance import (
    Provenance,
    TableRecord,
    options_checksum,
    read_record,
    record_path,
)
from featkit._tables.stored import ArrayRange, StoredArray, split_place


class RecordFinder:
    """Finds the record that covers a file, and remembers the records that it has read."""

    def __init__(self) -> None:
        self._read_record = functools.lru_cache(maxsize=2**14)(read_record)

    def covering(self, path: str) -> tuple[TableRecord | None, bool]:
        """The record of a file or else of its folder, and whether it is that of the file."""
        path = os.fsdecode(to_bytes(path))  # from an scp's spelling to the locale's
        if of_file := self._read_record(path):
            return of_file, True
        of_folder = self._read_record(os.path.dirname(path) or ".")
        return (of_folder if of_folder and os.path.isfile(path) else None), False

    def describe(self, stored: StoredArray, table: str, key: str) -> StoredArray:
        """Give `stored`, the value of `key` in `table`, the `facts` that its record has."""
        path, offset = split_place(stored.place or table)
        record, is_record_of_file = self.covering(path)
        if not record:
            return stored
        entry: str | None
        if offset is not None:  # in an archive
            entry = str(offset)
        elif not stored.place:  # in a file of many arrays, or in a pack
            entry = key
        elif is_record_of_file:  # a file that is a table of one array
            entry = None
        else:  # a file in a folder
            entry = key_of_file(path)
        facts = record.facts_of(entry)
        stored.facts = facts.of_rows(stored.rows) if isinstance(stored, ArrayRange) else facts
        if facts.timing:
            stored.is_pcm = False
        return stored

    def holds_samples(self, stored: StoredArray, table: str) -> bool:
        """Whether `stored` has integers to scale as audio. Rows with a frame rate are not audio."""
        if not stored.is_pcm or stored.dtype.kind == "f":
            return False
        path, _ = split_place(stored.place or table)
        record, _ = self.covering(path)
        return not (record and record.provenance.timing)


class TableHistory:
    """How a table was made, by the records of its files. A long scp gives a sample of its files."""

    provenance: Provenance | None  # as far as all the files agree. None if no file has a record.
    front_ends: list[Provenance]  # one for each config that occurs
    is_uniform: bool  # whether all entries have one timing and no padding, so none needs a lookup
    is_stated = False  # See `stated`.

    def __init__(self, paths: Iterable[str], *, selects_columns: bool = False) -> None:
        self.records = RecordFinder()
        self._sum_up((record for record, _ in map(self.records.covering, paths)), selects_columns)

    def _sum_up(self, of_files: Iterable[TableRecord | None], selects_columns: bool) -> None:
        found = dict.fromkeys(of_files)  # each record once, and None once if any file has none
        records = [record for record in found if record]
        provenances = [record.provenance for record in records]
        timings = {record.provenance.timing if record else None for record in found}

        self.is_uniform = len(timings) < 2 and all(record.is_uniform for record in records)
        self.front_ends = list({x.config: x for x in provenances}.values())

        common = _common_provenance(provenances, has_foreign_files=None in found)
        if common:
            # A config for any sample rate is pinned to the rate that all the audio had.
            timings |= {timing for record in records for timing in record.other_timings}
            rates = {timing.sample_rate if timing else None for timing in timings}
            rate = rates.pop() if len(rates) == 1 else None
            if rate:
                common = common._replace(config=config_at_rate(common.config, rate))
            if selects_columns:
                common = common.changed_by("a range of columns")
        self.provenance = common

    @classmethod
    def of_records(cls, records: Iterable[TableRecord | None]) -> Self:
        """Like `stated`, for files that hold their own records. None is a file that has none."""
        history = cls.stated(None)
        history._sum_up(records, selects_columns=False)
        return history

    @classmethod
    def stated(cls, provenance: Provenance | None, *, is_uniform: bool = True) -> Self:
        """For a table whose own format says how it was made. Its values open with their `facts`."""
        history = cls(())
        history.provenance = provenance
        history.is_uniform = is_uniform
        history.is_stated = True
        return history


def _common_provenance(
    provenances: list[Provenance], *, has_foreign_files: bool
) -> Provenance | None:
    """What can be said of all the files together. A foreign file is one with no record."""
    if not provenances:
        return None
    first = provenances[0]
    options = options_checksum(sorted({x.options for x in provenances}))
    are_alike = len({(x.features, x.config, x.changes) for x in provenances}) == 1
    if are_alike and not has_foreign_files:
        return first._replace(options=options)
    return Provenance(
        options=options,
        timing=None if has_foreign_files else first.timing,
        padding=max(x.padding for x in provenances),  # "unknown" beats "recorded", which beats "".
    )


def refuse_if_out_of_date(index: str, tables: Iterable[str], problems: InputProblems) -> None:
    """Refuse an scp, or cuts, if one of its tables has since been made again with other options.

    Its offsets may all still fit, so nothing else would show that. An scp that featkit wrote has a
    record of the options. For any other, such as a copy by Kaldi's scripts, its time decides.
    """
    if not os.path.isfile(index):
        return
    index_record = undamaged_record(index)
    index_time = os.stat(index).st_mtime_ns
    for table in tables:
        record = undamaged_record(os.fsdecode(to_bytes(table)))
        if not record:
            continue
        expected = (
            index_record.provenance.options if index_record else record.options_at(index_time)
        )
        if expected != record.provenance.options:
            also = f" and remove {record_path(index)}" if index_record else ""
            problems.add(
                f"{index} is out of date: since it was written, {table} has been made again with "
                "other options",
                "Make its features again, under a name of their own. If you do want the new "
                f"features, copy their index over this one{also}.",
            )
            break
    problems.raise_if_any()


def undamaged_record(table: str) -> TableRecord | None:
    """Like `read_record`, but silent about a bad record, for a caller that can do without one."""
    try:
        return read_record(table, warns=False)
    except DataError:
        return None
