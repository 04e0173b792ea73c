"""How a table was made, and the hidden file beside it that records that.

An archive has no room for its frame rate or its padding, and Kaldi must still be able to read it.
So the table NAME gets the record `.NAME.featkit-info`, as docs/formats.md describes. A record
holds checksums of its data, and counts for nothing once another program has replaced that.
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

_FORMAT, _ENTRIES_FORMAT = b"featkit-table 1", b"featkit-entries 1"
# To read all of an archive for a checksum would take as long as the job. Other options change
# every value, so a few windows are enough to tell. So are a few files of a folder.
_SAMPLES, _WINDOW_BYTES = 8, 4096
_EARLIER_KEPT = 16


class FrameTiming(NamedTuple):
    """Where a matrix's rows lie in its audio."""

    frame_seconds: float  # from one row to the next
    frame_length: float  # in milliseconds
    snip_edges: bool  # whether only frames that fit inside the audio were kept
    has_gaps: bool = False  # Unvoiced frames were removed, so a row's number tells no time.
    sample_rate: int | None = None  # of the samples that were framed

    def after_step(self, pace: float, *, keeps_times: bool) -> Self:
        has_gaps = self.has_gaps or not keeps_times
        return self._replace(frame_seconds=self.frame_seconds * pace, has_gaps=has_gaps)


KALDI_TIMING = FrameTiming(
    0.01, 25.0, snip_edges=True
)  # which a table with no record is taken to have


class FrameFacts(NamedTuple):
    """What is known of one matrix."""

    timing: FrameTiming | None
    unpadded: int | None = None  # how many rows come from the audio, if padding follows them

    def of_rows(self, rows: range) -> Self:
        if self.unpadded is None or self.unpadded >= rows.stop:
            return self._replace(unpadded=None)
        return self._replace(unpadded=max(0, self.unpadded - rows.start))


class Provenance(NamedTuple):
    """What holds for a whole table."""

    options: str  # a checksum of all that decided the values
    features: str = ""  # the kind, such as fbank. With the next two, empty for a mixture.
    preset: str = ""
    config: str = ""  # as --print-config gives it, or empty if no config can hold the options
    changes: tuple[str, ...] = ()  # since then, such as add-deltas
    timing: FrameTiming | None = None  # of the first matrix, and as a rule of all
    # If the front end pads: "recorded", or "unknown" where nothing says by how much.
    padding: str = ""

    def changed_by(self, change: str) -> Self:
        options = options_checksum((self.options, change))
        return self._replace(options=options, changes=(*self.changes, change))


def options_checksum(options: object) -> str:
    return f"{zlib.crc32(ascii(options).encode()):08x}"


class _EntryFacts(NamedTuple):
    """Those that differ from their table's `timing`, or are padded. An entry is named by its
    offset in an archive, and by its key in any other table."""

    unpadded: dict[str, int]
    other_timings: dict[str, int]  # which of the record's


@dataclass(repr=False, eq=False)
class TableRecord:
    provenance: Provenance
    other_timings: list[FrameTiming | None] = field(default_factory=list)
    # The size and checksum of the file, under "", or of a few files of the folder.
    data: dict[str, list[int]] = field(default_factory=dict)
    # Each time that the table was made again with other options: when, and the options until then.
    earlier: list[tuple[int, str]] = field(default_factory=list)
    is_uniform: bool = True  # If so, it has no entries.
    # The path and the unparsed entries of a stored record. There may be millions.
    stored: tuple[str, bytes] | None = None

    @functools.cached_property
    def _entries(self) -> _EntryFacts:
        if self.is_uniform or not self.stored:
            return _EntryFacts({}, {})
        try:
            return _EntryFacts(**unseal_json(_ENTRIES_FORMAT, self.stored[1]))
        except TypeError:
            raise _damaged(self.stored[0]) from None

    @property
    def has_kaldis_frames(self) -> bool:
        """Then a reader that lacks the record still gets the times right."""
        timing = self.provenance.timing
        return self.is_uniform and bool(
            timing and timing._replace(sample_rate=None) == KALDI_TIMING
        )

    def note(self, entry: str, facts: FrameFacts) -> None:
        if facts.unpadded is not None:
            self._entries.unpadded[entry], self.is_uniform = facts.unpadded, False
        if facts.timing != self.provenance.timing:
            if facts.timing not in self.other_timings:
                self.other_timings.append(facts.timing)
            self._entries.other_timings[entry] = self.other_timings.index(facts.timing)
            self.is_uniform = False

    def facts_of(self, entry: str | None) -> FrameFacts:
        """With no `entry`, of the only one."""
        unpadded, others = self._entries.unpadded, self._entries.other_timings
        entry = next(iter(unpadded or others), "") if entry is None else entry
        timing = self.other_timings[others[entry]] if entry in others else self.provenance.timing
        return FrameFacts(timing, unpadded.get(entry))

    def options_at(self, time_ns: int) -> str:
        """Those that the table had at that time."""
        return next((x for until, x in self.earlier if time_ns < until), self.provenance.options)

    def encode(self) -> bytes:
        fields = self.provenance._asdict() | {
            "timing": _as_fields(self.provenance.timing),
            "other_timings": list(map(_as_fields, self.other_timings)),
            **{name: getattr(self, name) for name in ("is_uniform", "data", "earlier")},
        }
        entries = b"" if self.is_uniform else seal_json(_ENTRIES_FORMAT, self._entries._asdict())
        return seal_json(_FORMAT, fields) + entries

    @classmethod
    def decode(cls, contents: bytes, path: str) -> Self:
        with contextlib.suppress(TypeError, ValueError, KeyError, AttributeError):
            heading, body, entries = contents.split(b"\n", 2)
            fields = unseal_json(_FORMAT, b"%s\n%s\n" % (heading, body))
            others = list(map(_timing, fields.pop("other_timings")))
            data, is_uniform = dict(fields.pop("data")), fields.pop("is_uniform")
            earlier = [(int(time), options) for time, options in fields.pop("earlier")]
            fields |= {"timing": _timing(fields["timing"]), "changes": tuple(fields["changes"])}
            return cls(Provenance(**fields), others, data, earlier, is_uniform, (path, entries))
        raise _damaged(path)


def _damaged(path: str) -> JobError:
    return JobError(
        f"{path}, which records how its table was made, is damaged or of a later featkit",
        "Make the table again. Or remove that file, and give the front end with --preset or "
        "--frame-rate wherever times matter.",
    )


def _as_fields(timing: FrameTiming | None) -> dict[str, Any] | None:
    return timing._asdict() if timing else None


def _timing(fields: dict[str, Any] | None) -> FrameTiming | None:
    return FrameTiming(**fields) if fields else None


def record_path(table: str) -> str:
    """A record lies in its folder, or else beside its table, and not beside a link to that."""
    if os.path.isfile(within := os.path.join(table, FOLDER_RECORD_NAME)):
        return within
    is_plain = not os.path.islink(table) and os.path.basename(table) not in ("", ".", "..")
    return record_beside(table if is_plain else os.path.realpath(table))


def record_beside(path: str) -> str:
    return os.fsdecode(hidden_path_beside(path, b"info"))


def _fingerprint(path: str) -> list[int]:
    with open(path, "rb", buffering=0) as file:
        size, checksum = os.fstat(file.fileno()).st_size, 0
        for window in range(_SAMPLES):
            offset = max(0, size - _WINDOW_BYTES) * window // (_SAMPLES - 1)
            checksum = zlib.crc32(os.pread(file.fileno(), _WINDOW_BYTES, offset), checksum)
    return [size, checksum]


def _fingerprints(table: str) -> dict[str, list[int]]:
    if not os.path.isdir(table):
        return {"": _fingerprint(table)}
    names = sorted(os.listdir(table))
    return {x: _fingerprint(os.path.join(table, x)) for x in names[:: len(names) // _SAMPLES + 1]}


def _is_of(record: TableRecord, table: str) -> bool:
    """Files may have been removed from a folder since."""
    paths = {name: os.path.join(table, name) if name else table for name in record.data}
    present = [name for name, path in paths.items() if os.path.isfile(path)]
    return bool(present) and all(_fingerprint(paths[x]) == record.data[x] for x in present)


def _stored_record(path: str) -> TableRecord | None:
    """Whether it is of the present data or not."""
    return TableRecord.decode(Path(path).read_bytes(), path) if os.path.isfile(path) else None


def read_record(table: str, *, warns: bool = True) -> TableRecord | None:
    """None for a table that featkit did not write."""
    try:
        if not (record := _stored_record(record_path(table))) or _is_of(record, table):
            return record
    except OSError as error:
        raise unreadable_error(f"the record of {table}", error) from None
    if warns and os.path.exists(table):
        _log.warning(
            "%s has changed since featkit wrote it, so its front end is no longer known. "
            "To end this warning, remove %s.",
            *(table, record_path(table)),
        )
    return None


def _tie(record: TableRecord, table: str, data: str, *, had_other_options: bool = False) -> None:
    """Tie the record to the complete `data`, which is about to replace any older `table`."""
    old = None
    with contextlib.suppress(DataError, OSError):  # A damaged record is only replaced.
        old = None if os.path.islink(table) else _stored_record(record_path(table))
    with reporting_write_errors(table):
        record.data, record.earlier = _fingerprints(data), old.earlier if old else []
        if old:
            had_other_options = old.provenance.options != record.provenance.options
        elif os.path.isfile(table) and os.path.isfile(data):  # Its first values must tell.
            had_other_options |= _start_of(table) != _start_of(data)
        if had_other_options:
            change = os.stat(data).st_mtime_ns, old.provenance.options if old else ""
            record.earlier = [*record.earlier, change][-_EARLIER_KEPT:]


def _start_of(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(_WINDOW_BYTES)


def add_record(
    outputs: Outputs, table: str, data: str, record: TableRecord, *, had_other_options: bool = False
) -> None:
    """Publish the record of `table` with these outputs. Its complete contents are now at `data`.

    `table` is where the data will be, with no link to follow. `had_other_options` is what the
    caller knows of an older table that has no record.
    """
    _tie(record, table, data, had_other_options=had_other_options)
    outputs.archive(record_beside(table), ANY_FILE).write([record.encode()])


def add_record_within(folder: FolderSink, record: TableRecord) -> None:
    """So that a copy of the folder has it. All other files must have been written."""
    _tie(record, folder.path, folder.draft)
    folder.add(FOLDER_RECORD_NAME.encode(), [record.encode()])


def record_index(outputs: Outputs, index: ListOutput, provenance: Provenance) -> None:
    """An index's record says with which options its tables were made when it was written."""
    if isinstance(sink := index.sink, FileSink):
        record = TableRecord(Provenance(options=provenance.options))
        outputs.when_written(lambda: add_record(outputs, sink.path, sink.draft, record))


class RecordKeeper:
    """Keeps the records of a table and of its index in step with them.

    Unless the job begins a `record`, it removes those of the files that they replace.
    """

    def __init__(self, outputs: Outputs, data: object, index: ListOutput | None) -> None:
        """`data` is the table's sink. A stream has no place for a record."""
        self._outputs, self._index = outputs, index
        self._data = data if isinstance(data, FileSink | FolderSink) else None
        self.has_place = self._data is not None
        self.record: TableRecord | None = None
        self._is_within = False
        outputs.on_success(self._put_within)
        outputs.when_written(self._finish)

    def begin(self, provenance: Provenance) -> TableRecord:
        self.record = TableRecord(provenance)
        if self._index:
            record_index(self._outputs, self._index, provenance)
        return self.record

    def _put_within(self) -> None:
        """Only where it is needed, since a program may take each file of a folder for an array."""
        if isinstance(self._data, FolderSink) and self.record and not self.record.has_kaldis_frames:
            add_record_within(self._data, self.record)
            self._is_within = True

    def _finish(self) -> None:
        if self._data and self.record and not self._is_within:
            add_record(self._outputs, self._data.path, self._data.draft, self.record)
            return
        for sink in (self._data, self._index.sink if self._index and not self.record else None):
            if isinstance(sink, FileSink | FolderSink):
                self._outputs.remove_afterwards(record_beside(sink.path))
