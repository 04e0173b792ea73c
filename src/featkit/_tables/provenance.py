"""How a table was made, and the hidden file that records it.

An archive has no room for its frame rate or its padding, and Kaldi must still be able to read it.
So the table NAME gets a *record* beside it, `.NAME.featkit-info`, which docs/formats.md describes.
A record holds a fingerprint of its table's data, and is ignored once another program has replaced
that data. A Parquet file has room, and holds its record itself.

This module defines what is recorded, and reads and writes one record. history.py combines the
records of all the files behind a table.
"""

import contextlib
import functools
import logging
import os
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from featkit._errors import DataError, JobError
from featkit._io.atomic import FOLDER_RECORD_NAME, FileSink, FolderSink, hidden_path_beside
from featkit._io.outputs import ListOutput, Outputs
from featkit._io.replacing import ANY_FILE
from featkit._io.sealed import seal_json, unseal_json
from featkit._io.sinks import reporting_write_errors
from featkit._io.stores import unreadable_error

_log = logging.getLogger(__name__)

_TABLE_FORMAT = b"featkit-table 1"
_ENTRIES_FORMAT = b"featkit-entries 1"
# A checksum of a whole archive would take as long as the job. Other options change every value, so
# a few windows of a file are enough to tell, and a few files of a folder.
_FINGERPRINT_SAMPLES = 8
_WINDOW_BYTES = 4096
_MAX_EARLIER_OPTIONS = 16


# What is recorded. The fields of `FrameTiming` and `Provenance` are stored under their names here.


class FrameTiming(NamedTuple):
    """Where the rows of a matrix lie in its audio."""

    frame_seconds: float  # the shift from one row to the next
    frame_length: float  # in milliseconds
    snip_edges: bool  # whether only the frames that fit inside the audio were kept
    has_gaps: bool = (
        False  # Unvoiced frames were removed, so a row's number does not give its time.
    )
    sample_rate: int | None = None  # of the samples that were framed

    def after_step(self, pace: float, *, keeps_times: bool) -> Self:
        """The timing after a step that gives one row for every `pace` rows."""
        has_gaps = self.has_gaps or not keeps_times
        return self._replace(frame_seconds=self.frame_seconds * pace, has_gaps=has_gaps)


KALDI_TIMING = FrameTiming(0.01, 25.0, snip_edges=True)  # assumed for a table with no record


class FrameFacts(NamedTuple):
    """What is known about the rows of one matrix."""

    timing: FrameTiming | None
    unpadded: int | None = None  # If the matrix ends in padding, the number of rows before that.
    leading: int = 0  # the rows of padding that it starts with, as a cut of lhotse's may

    def of_rows(self, rows: range) -> Self:
        """The facts of a range of this matrix's rows."""
        leading = min(len(rows), max(0, self.leading - rows.start))
        if self.unpadded is None or self.unpadded >= rows.stop:
            return self._replace(unpadded=None, leading=leading)
        return self._replace(unpadded=max(0, self.unpadded - rows.start), leading=leading)


class Provenance(NamedTuple):
    """How a whole table was made.

    `features`, `preset` and `config` are empty for a mixture of several front ends.
    """

    options: str  # a checksum of everything that decided the values
    features: str = ""  # the kind, such as fbank, or "custom" for arrays from `featkit.write`
    preset: str = ""
    config: str = ""  # as --print-config gives it. Empty if no config can express the options.
    changes: tuple[str, ...] = ()  # what was done to the features afterwards, such as add-deltas
    timing: FrameTiming | None = None  # of the first matrix, and usually of all
    # Empty unless rows are padding. Then "recorded", or "unknown" if nothing says by how much.
    padding: str = ""

    def changed_by(self, change: str) -> Self:
        """The provenance of a table that is made from this one by one more step."""
        options = options_checksum((self.options, change))
        return self._replace(options=options, changes=(*self.changes, change))

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"timing": _timing_to_json(self.timing)}


def options_checksum(options: object) -> str:
    """A value for `Provenance.options`, from plain data whose repr is the same in every release."""
    return f"{zlib.crc32(ascii(options).encode()):08x}"


class _UnusualEntries(NamedTuple):
    """The entries that are padded, or whose timing is not their table's.

    An entry is named by its offset in an archive, and by its key in any other table.
    """

    unpadded: dict[str, int]
    other_timings: dict[str, int]  # a position in `TableRecord.other_timings`
    leading: dict[str, int]


@dataclass(repr=False, eq=False)
class TableRecord:
    """The contents of one record."""

    provenance: Provenance
    other_timings: list[FrameTiming | None] = field(default_factory=list)
    # The fingerprint of the table's file under "", or those of a few files of its folder by name.
    data: dict[str, list[int]] = field(default_factory=dict)
    # For each time that the table was made again with other options: when, and the old options.
    earlier: list[tuple[int, str]] = field(default_factory=list)
    is_uniform: bool = True  # whether no entry is padded or has another timing
    # A record that was read keeps its entries unparsed until needed. There may be millions.
    unparsed_entries: bytes | None = None
    path: str = ""

    @functools.cached_property
    def _entries(self) -> _UnusualEntries:
        if self.is_uniform or self.unparsed_entries is None:
            return _UnusualEntries({}, {}, {})
        try:
            fields = unseal_json(_ENTRIES_FORMAT, self.unparsed_entries)
            return _UnusualEntries(**{"leading": {}} | fields)
        except TypeError:
            raise _damaged_record(self.path) from None

    @property
    def has_kaldi_timing(self) -> bool:
        """If so, a reader that lacks this record still gets the times right."""
        timing = self.provenance.timing
        is_kaldis = timing is not None and timing._replace(sample_rate=None) == KALDI_TIMING
        return self.is_uniform and is_kaldis

    def note(self, entry: str, facts: FrameFacts) -> None:
        """Add the facts of one entry. Nothing is stored if they are those of the whole table."""
        if facts.unpadded is not None:
            self._entries.unpadded[entry] = facts.unpadded
            self.is_uniform = False
        if facts.leading:
            self._entries.leading[entry] = facts.leading
            self.is_uniform = False
        if facts.timing != self.provenance.timing:
            if facts.timing not in self.other_timings:
                self.other_timings.append(facts.timing)
            self._entries.other_timings[entry] = self.other_timings.index(facts.timing)
            self.is_uniform = False

    def facts_of(self, entry: str | None) -> FrameFacts:
        """The facts of an entry. None means the only entry, in a file that has no keys."""
        unpadded, timing_numbers, leading = self._entries
        if entry is None:
            entry = next(iter(unpadded or timing_numbers or leading), "")
        timing = self.provenance.timing
        if entry in timing_numbers:
            timing = self.other_timings[timing_numbers[entry]]
        return FrameFacts(timing, unpadded.get(entry), leading.get(entry, 0))

    def options_at(self, time_ns: int) -> str:
        """The checksum of the options that the table had at that time."""
        for replaced_at, options in self.earlier:
            if time_ns < replaced_at:
                return options
        return self.provenance.options

    def encode(self) -> bytes:
        fields = self.provenance.as_json() | {
            "other_timings": list(map(_timing_to_json, self.other_timings)),
            "is_uniform": self.is_uniform,
            "data": self.data,
            "earlier": self.earlier,
        }
        unusual = self._entries._asdict()
        if not unusual["leading"]:  # as in nearly every table
            del unusual["leading"]
        entries = b"" if self.is_uniform else seal_json(_ENTRIES_FORMAT, unusual)
        return seal_json(_TABLE_FORMAT, fields) + entries

    @classmethod
    def decode(cls, contents: bytes, path: str) -> Self:
        try:
            heading, body, entries = contents.split(b"\n", 2)
            fields = unseal_json(_TABLE_FORMAT, b"%s\n%s\n" % (heading, body))
            other_timings = list(map(_timing_from_json, fields.pop("other_timings")))
            data = dict(fields.pop("data"))
            earlier = [(int(time), options) for time, options in fields.pop("earlier")]
            is_uniform = fields.pop("is_uniform")
            fields["timing"] = _timing_from_json(fields["timing"])
            fields["changes"] = tuple(fields["changes"])
            provenance = Provenance(**fields)
        except (TypeError, ValueError, KeyError, AttributeError):
            raise _damaged_record(path) from None
        return cls(provenance, other_timings, data, earlier, is_uniform, entries, path)


def _timing_to_json(timing: FrameTiming | None) -> dict[str, Any] | None:
    return timing._asdict() if timing else None


def _timing_from_json(fields: dict[str, Any] | None) -> FrameTiming | None:
    return FrameTiming(**fields) if fields else None


def _damaged_record(path: str) -> JobError:
    return JobError(
        f"{path}, which records how its table was made, is damaged or of a later featkit",
        "Make the table again. Or remove that file, and give the front end with --preset or "
        "--frame-rate wherever times matter.",
    )


# Reading a record


def record_beside(path: str) -> str:
    """`folder/.NAME.featkit-info` for `folder/NAME`."""
    return os.fsdecode(hidden_path_beside(path, b"info"))


def record_path(table: str) -> str:
    """Where a table's record is: inside its folder, or else beside it, after following a link."""
    inside = os.path.join(table, FOLDER_RECORD_NAME)
    if os.path.isfile(inside):
        return inside
    is_real_name = not os.path.islink(table) and os.path.basename(table) not in ("", ".", "..")
    return record_beside(table if is_real_name else os.path.realpath(table))


def read_record(table: str, *, warns: bool = True) -> TableRecord | None:
    """The record of a table, or None if it has none that fits its present data."""
    try:
        record = _read_unverified(record_path(table))
        if not record or _fits_data(record, table):
            return record
    except OSError as error:
        raise unreadable_error(f"the record of {table}", error) from None
    if warns and os.path.exists(table):
        _log.warning(
            "%s has changed since featkit wrote it, so its front end is no longer known. "
            "To end this warning, remove %s.",
            table,
            record_path(table),
        )
    return None


def _read_unverified(path: str) -> TableRecord | None:
    return TableRecord.decode(Path(path).read_bytes(), path) if os.path.isfile(path) else None


def _fits_data(record: TableRecord, table: str) -> bool:
    """Compare the fingerprints. A folder may have lost some of its files since, but not all."""
    paths = {name: os.path.join(table, name) if name else table for name in record.data}
    present = [name for name, path in paths.items() if os.path.isfile(path)]
    return bool(present) and all(_fingerprint(paths[x]) == record.data[x] for x in present)


def _fingerprint(path: str) -> list[int]:
    """A file's size, and the CRC-32 of a few windows at even steps. It is a list, as in JSON."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        checksum = 0
        for window in range(_FINGERPRINT_SAMPLES):
            offset = max(0, size - _WINDOW_BYTES) * window // (_FINGERPRINT_SAMPLES - 1)
            checksum = zlib.crc32(os.pread(file.fileno(), _WINDOW_BYTES, offset), checksum)
    return [size, checksum]


# Writing a record


class RecordKeeper:
    """Keeps the records of a new table and of its index in step with them.

    A job that knows how its values were made calls `begin`. If it does not, the records of any
    files that it replaces are removed.
    """

    def __init__(
        self, outputs: Outputs, data: object, index: ListOutput | None, *, is_in_data: bool = False
    ) -> None:
        """`data` is the table's sink. With `is_in_data`, its writer puts the `record` there."""
        self._outputs = outputs
        self._data = data if isinstance(data, FileSink | FolderSink) else None
        self._index = index
        self.has_place = is_in_data or self._data is not None  # A stream has nothing beside it.
        self.record: TableRecord | None = None
        self._is_inside_table = is_in_data
        outputs.on_success(self._write_inside_folder)
        outputs.when_written(self._write_beside_or_remove)

    def begin(self, provenance: Provenance) -> TableRecord:
        """Start the record. The caller may `note` entries in it until the outputs are committed."""
        self.record = TableRecord(provenance)
        if self._index:
            record_index(self._outputs, self._index, provenance)
        return self.record

    def _write_inside_folder(self) -> None:
        # Only if the record is needed, since another program may take every file for an array.
        if isinstance(self._data, FolderSink) and self.record and not self.record.has_kaldi_timing:
            add_record_inside(self._data, self.record)
            self._is_inside_table = True

    def _write_beside_or_remove(self) -> None:
        if self._data and self.record and not self._is_inside_table:
            add_record(self._outputs, self._data.path, self._data.draft, self.record)
            return
        if self._data:
            self._outputs.remove_afterwards(record_beside(self._data.path))
        if self._index and not self.record and isinstance(self._index.sink, FileSink):
            self._outputs.remove_afterwards(record_beside(self._index.sink.path))


def add_record(
    outputs: Outputs, table: str, data: str, record: TableRecord, *, had_other_options: bool = False
) -> None:
    """Add a table's record to `outputs`, so that both are published together.

    `table` is the table's final path, with no link to follow, and `data` is where its complete
    contents are now. `had_other_options` is what the caller knows about an older table at that path
    that has no record.
    """
    _complete(record, table, data, had_other_options=had_other_options)
    outputs.archive(record_beside(table), ANY_FILE).write([record.encode()])


def add_record_inside(folder: FolderSink, record: TableRecord) -> None:
    """Put the record into its folder, so that a copy has it too. It must be the last file."""
    _complete(record, folder.path, folder.draft)
    folder.add(FOLDER_RECORD_NAME.encode(), [record.encode()])


def record_index(outputs: Outputs, index: ListOutput, provenance: Provenance) -> None:
    """Give an scp a record of the options that its tables had, for `refuse_if_out_of_date`."""
    sink = index.sink
    if isinstance(sink, FileSink):
        record = TableRecord(Provenance(options=provenance.options))
        outputs.when_written(lambda: add_record(outputs, sink.path, sink.draft, record))


def _complete(
    record: TableRecord, table: str, data: str, *, had_other_options: bool = False
) -> None:
    """Fill in the fingerprints of `data`, and the history of any `table` that it will replace."""
    old = None
    with contextlib.suppress(DataError, OSError):  # A damaged record is simply replaced.
        old = None if os.path.islink(table) else _read_unverified(record_path(table))
    with reporting_write_errors(table):
        record.data = _fingerprints(data)
        record.earlier = old.earlier if old else []
        if old:
            had_other_options = old.provenance.options != record.provenance.options
        elif os.path.isfile(table) and os.path.isfile(data):  # The first values must tell.
            had_other_options |= _first_window(table) != _first_window(data)
        if had_other_options:
            change = os.stat(data).st_mtime_ns, old.provenance.options if old else ""
            record.earlier = [*record.earlier, change][-_MAX_EARLIER_OPTIONS:]


def _fingerprints(table: str) -> dict[str, list[int]]:
    if not os.path.isdir(table):
        return {"": _fingerprint(table)}
    names = sorted(os.listdir(table))
    step = len(names) // _FINGERPRINT_SAMPLES + 1
    return {name: _fingerprint(os.path.join(table, name)) for name in names[::step]}


def _first_window(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(_WINDOW_BYTES)
