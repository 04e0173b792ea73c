"""How a table was made, and the hidden file beside it that records that.

An archive has no room for its frame rate or its padding, and Kaldi must still be able to read it.
So the table NAME gets the record `.NAME.featkit-info`, which docs/formats.md describes. A record
holds checksums of its data, and counts for nothing once another program has replaced that.
"""

import contextlib
import logging
import os
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from featkit._errors import DataError, JobError
from featkit._streams.file_sink import FileSink, hidden_beside
from featkit._streams.folder_sink import FolderSink
from featkit._streams.outputs import Listing, Outputs
from featkit._streams.replacing import OWN_NAME
from featkit._streams.sealed import sealed, unsealed
from featkit._streams.sinks import reporting
from featkit._streams.stores import unreadable

_log = logging.getLogger(__name__)

_FORMAT = b"featkit-table 1"
# To read all of an archive for a checksum would take as long as the job. Other options change
# every value, so a few windows are enough to tell. So are a few files of a folder.
_SAMPLES, _WINDOW_BYTES = 8, 4096
_EARLIER_KEPT = 16


class Timing(NamedTuple):
    """Where a matrix's rows lie in its audio."""

    frame_seconds: float  # from one row to the next
    frame_length: float  # in milliseconds
    snip_edges: bool  # whether only frames that fit inside the audio were kept
    has_gaps: bool = False  # Unvoiced frames were removed, so a row's number tells no time.
    sample_rate: int | None = None  # of the samples that were framed

    def after_step(self, pace: float, *, keeps_times: bool) -> Self:
        has_gaps = self.has_gaps or not keeps_times
        return self._replace(frame_seconds=self.frame_seconds * pace, has_gaps=has_gaps)


class FrameFacts(NamedTuple):
    """What is known of one matrix."""

    timing: Timing | None
    unpadded: int | None = None  # how many rows come from the audio, if padding follows them

    def of_rows(self, rows: range) -> Self:
        if self.unpadded is None or self.unpadded >= rows.stop:
            return self._replace(unpadded=None)
        return self._replace(unpadded=max(0, self.unpadded - rows.start))


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What holds for a whole table."""

    options: str  # a checksum of all that decided the values
    features: str = ""  # the kind, such as fbank. With the next two, empty for a mixture.
    preset: str = ""
    config: str = ""  # as --print-config gives it, or empty if no config can hold the options
    changes: tuple[str, ...] = ()  # since then, such as add-deltas
    timing: Timing | None = None  # of the first matrix, and as a rule of all
    # If the front end pads: "recorded", or "unknown" where nothing says by how much.
    padding: str = ""

    def changed_by(self, change: str) -> Self:
        options = checksum_of((self.options, change))
        return replace(self, options=options, changes=(*self.changes, change))


def checksum_of(options: object) -> str:
    return f"{zlib.crc32(ascii(options).encode()):08x}"


@dataclass
class TableRecord:
    """An entry is named by its offset in an archive, and by its key in any other table."""

    provenance: Provenance
    unpadded: dict[str, int] = field(default_factory=dict)
    other_timings: dict[str, Timing | None] = field(default_factory=dict)
    # The size and checksum of the file, under "", or of a few files of the folder.
    data: dict[str, list[int]] = field(default_factory=dict)
    # Each time that the table was made again with other options: when, and the options until then.
    earlier: list[tuple[int, str]] = field(default_factory=list)

    def note(self, entry: str, facts: FrameFacts) -> None:
        if facts.unpadded is not None:
            self.unpadded[entry] = facts.unpadded
        if facts.timing != self.provenance.timing:
            self.other_timings[entry] = facts.timing

    def facts_of(self, entry: str | None) -> FrameFacts:
        """With no `entry`, of the only one."""
        if entry is None:
            entry = next(iter(self.unpadded | self.other_timings), "")
        timing = self.other_timings.get(entry, self.provenance.timing)
        return FrameFacts(timing, self.unpadded.get(entry))

    def options_at(self, time_ns: int) -> str:
        """Those that the table had at that time."""
        return next((x for until, x in self.earlier if time_ns < until), self.provenance.options)

    def encode(self) -> bytes:
        by_timing: dict[Timing | None, list[str]] = {}
        for entry, timing in self.other_timings.items():
            by_timing.setdefault(timing, []).append(entry)
        fields = vars(self.provenance) | {
            "timing": _as_fields(self.provenance.timing),
            "other_timings": [[_as_fields(x), entries] for x, entries in by_timing.items()],
            **{name: getattr(self, name) for name in ("unpadded", "data", "earlier")},
        }
        return sealed(_FORMAT, fields)

    @classmethod
    def decode(cls, contents: bytes, path: str) -> Self:
        with contextlib.suppress(TypeError, ValueError, KeyError, AttributeError):
            fields = unsealed(_FORMAT, contents)
            unpadded, data = dict(fields.pop("unpadded")), dict(fields.pop("data"))
            earlier = [(int(time), options) for time, options in fields.pop("earlier")]
            others = {x: _timing(own) for own, names in fields.pop("other_timings") for x in names}
            fields |= {"timing": _timing(fields["timing"]), "changes": tuple(fields["changes"])}
            return cls(Provenance(**fields), unpadded, others, data, earlier)
        raise JobError(
            f"{path}, which records how its table was made, is damaged or of a later featkit",
            "Make the table again. Or remove that file, and give the front end with --preset or "
            "--frame-rate wherever times matter.",
        )


def _as_fields(timing: Timing | None) -> dict[str, Any] | None:
    return timing._asdict() if timing else None


def _timing(fields: dict[str, Any] | None) -> Timing | None:
    return Timing(**fields) if fields else None


def record_path(table: str) -> str:
    """A record lies beside the file itself, and not beside a link to it."""
    is_plain = not os.path.islink(table) and os.path.basename(table) not in ("", ".", "..")
    return record_beside(table if is_plain else os.path.realpath(table))


def record_beside(path: str) -> str:
    return os.fsdecode(hidden_beside(path, b"info"))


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
        raise unreadable(f"the record of {table}", error) from None
    if warns and os.path.exists(table):
        _log.warning(
            "%s has changed since featkit wrote it, so its front end is no longer known. "
            "To end this warning, remove %s.",
            *(table, record_path(table)),
        )
    return None


def add_record(
    outputs: Outputs, table: str, data: str, record: TableRecord, *, had_other_options: bool = False
) -> None:
    """Publish the record of `table` with these outputs. Its complete contents are now at `data`.

    `table` is where the data will be, with no link to follow. `had_other_options` is what the
    caller knows of an older table that has no record.
    """
    old = None
    with contextlib.suppress(DataError, OSError):  # A damaged record is only replaced.
        old = _stored_record(record_beside(table))
    with reporting(table):
        record.data, record.earlier = _fingerprints(data), old.earlier if old else []
        if old.provenance.options != record.provenance.options if old else had_other_options:
            change = os.stat(data).st_mtime_ns, old.provenance.options if old else ""
            record.earlier = [*record.earlier, change][-_EARLIER_KEPT:]
    outputs.archive(record_beside(table), OWN_NAME).write([record.encode()])


def add_record_within(folder: FolderSink, file: str, record: TableRecord) -> None:
    """For a folder that is moved as a whole. The record is that of one of its files."""
    with reporting(folder.name):
        record.data = _fingerprints(os.path.join(folder.draft, file))
    folder.add(os.fsencode(record_beside(file)), [record.encode()])


def record_index(outputs: Outputs, index: Listing, provenance: Provenance) -> None:
    """An index's record says with which options its tables were made when it was written."""
    if isinstance(sink := index.sink, FileSink):
        record = TableRecord(Provenance(options=provenance.options))
        outputs.when_written(lambda: add_record(outputs, sink.path, sink.draft, record))


class Recorder:
    """Keeps the records of a table and of its index in step with them.

    Unless the job begins a `record`, it removes those of the files that they replace.
    """

    def __init__(self, outputs: Outputs, data: object, index: Listing | None) -> None:
        """`data` is the table's sink. A stream has no place for a record."""
        self._outputs, self._index = outputs, index
        self._data = data if isinstance(data, FileSink | FolderSink) else None
        self.has_place = self._data is not None
        self.record: TableRecord | None = None
        outputs.when_written(self._finish)

    def begin(self, provenance: Provenance) -> TableRecord:
        self.record = TableRecord(provenance)
        if self._index:
            record_index(self._outputs, self._index, provenance)
        return self.record

    def _finish(self) -> None:
        if self._data and self.record:
            add_record(self._outputs, self._data.path, self._data.draft, self.record)
            return
        for sink in (self._data, self._index and self._index.sink):
            if isinstance(sink, FileSink | FolderSink):
                self._outputs.remove_afterwards(record_beside(sink.path))
