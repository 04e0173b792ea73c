"""What the records behind a table say of it. An scp may point into any number of archives."""

import functools
import os
from collections.abc import Iterable

from featkit._errors import DataError
from featkit._io.specifiers import split_offset, to_bytes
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
from featkit._tables.stored import ArrayRange, StoredArray, split_range


class RecordFinder:
    """Finds the record that covers a file, which is its own or else that of its folder."""

    def __init__(self) -> None:
        self._read = functools.lru_cache(maxsize=2**14)(read_record)

    def covering(self, path: str) -> tuple[TableRecord | None, bool]:
        """And whether it is the file's own. The path is spelt as in an scp."""
        if own := self._read(path := os.fsdecode(to_bytes(path))):
            return own, True
        of_folder = self._read(os.path.dirname(path) or ".")
        return of_folder if of_folder and os.path.isfile(path) else None, False

    def describe(self, stored: StoredArray, table: str, key: str) -> StoredArray:
        """Give the value its `facts`. One that has no place of its own has this key in `table`."""
        path, offset = split_offset(split_range(stored.place or table)[0])
        record, is_own = self.covering(path)
        entry: str | None
        if offset is not None:
            entry = str(offset)
        elif not stored.place:
            entry = key
        else:
            entry = None if is_own else key_of_file(path)
        if record:
            facts = record.facts_of(entry)
            stored.facts = facts.of_rows(stored.rows) if isinstance(stored, ArrayRange) else facts
        return stored


class TableHistory:
    """Of a whole table, by the files that it has, or for a long scp by a sample of them."""

    def __init__(self, paths: Iterable[str], *, selects_columns: bool = False) -> None:
        self.records = RecordFinder()
        found = {id(x): x for x in (self.records.covering(path)[0] for path in paths)}.values()
        known = [record for record in found if record]
        timings = {record and record.provenance.timing for record in found}
        # Then no entry need be looked up.
        self.is_uniform = len(timings) < 2 and all(record.is_uniform for record in known)
        self.front_ends = list({x.provenance.config: x.provenance for x in known}.values())
        self.provenance = _common([x.provenance for x in known], is_all=len(known) == len(found))
        timings |= {timing for record in known for timing in record.other_timings}
        rates = {timing and timing.sample_rate for timing in timings}
        if self.provenance and len(rates) == 1 and (rate := rates.pop()):
            self.provenance = self.provenance._replace(
                config=config_at_rate(self.provenance.config, rate)
            )
        if self.provenance and selects_columns:
            self.provenance = self.provenance.changed_by("a range of columns")


def _common(each: list[Provenance], *, is_all: bool) -> Provenance | None:
    if not each:
        return None
    options = options_checksum(sorted({x.options for x in each}))
    if is_all and len({(x.features, x.config, x.changes) for x in each}) == 1:
        return each[0]._replace(options=options)
    timing = each[0].timing if is_all else None  # The foreign entries must not be given it.
    return Provenance(options=options, timing=timing, padding=max(x.padding for x in each))


def refuse_if_out_of_date(index: str, tables: Iterable[str], problems: InputProblems) -> None:
    """If one of its tables was made again with other options after the index was written.

    Its offsets may all still fit, so nothing else would show that. An index that featkit wrote has
    a record of the options. For any other, as Kaldi's scripts copy them, its time tells.
    """
    if not os.path.isfile(index):
        return
    own, written = undamaged_record(index), os.stat(index).st_mtime_ns
    for table in tables:
        if not (record := undamaged_record(os.fsdecode(to_bytes(table)))):
            continue
        expected = own.provenance.options if own else record.options_at(written)
        if expected != record.provenance.options:
            also = f" and remove {record_path(index)}" if own else ""
            problems.add(
                f"{index} is out of date: since it was written, {table} has been made again with "
                "other options",
                "Make its features again, under a name of their own. If you do want the new "
                f"features, copy their index over this one{also}.",
            )
            break
    problems.raise_if_any()


def undamaged_record(table: str) -> TableRecord | None:
    """The values can be read without it."""
    try:
        return read_record(table, warns=False)
    except DataError:
        return None
