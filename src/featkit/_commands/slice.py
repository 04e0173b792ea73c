"""`featkit slice`: cutting stored features by time.

A segment names a *recording*, which here is the key of a stored matrix. `RowSelector` turns its
times into rows, and `Slicer` turns the rows into an entry that a job can read like any other.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from featkit._audio.segments import SEGMENT_FORM, Segment, read_segments
from featkit._corpus.joined_table import notes_of_table
from featkit._corpus.side_lists import CAPTION_FORM, read_captions
from featkit._errors import (
    DataError,
    Filtered,
    JobError,
    UsageError,
    raise_unless_skippable,
    with_location,
)
from featkit._extraction.provenance import after_slicing, stored_provenance, timing_of
from featkit._frontend.recorded import as_recorded
from featkit._frontend.resolver import named_front_end
from featkit._frontend.steps.options import parse_columns
from featkit._io.specifiers import PathName, optional_name
from featkit._io.text import KeyedList
from featkit._job.job import Job
from featkit._job.output import TableOutput
from featkit._job.summaries import TableSummary
from featkit._job.table_source import StoredMatrix, TableSource
from featkit._options.declare import pop_fields
from featkit._options.job import JobOptions, OutputOptions
from featkit._options.keywords import also_takes
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.corpus_tables import TableInput, table_name
from featkit._tables.frame_times import SLICING_RULES, RowSelector, find_frame_rate
from featkit._tables.notes import EntryNotes
from featkit._tables.provenance import FrameTiming, Provenance
from featkit._tables.readers import open_catalog
from featkit._tables.stored import ArrayRange, StoredArray
from featkit._tables.writer_base import copy_rows, reserve_in_spool
from featkit._tables.writers import open_writer


@dataclass(frozen=True, kw_only=True)
class SliceSummary(TableSummary):
    """What `slice_features` wrote, and the frame rate that it cut by."""

    __module__ = "featkit"

    frame_rate: float
    frame_rate_origin: str  # such as "--frame-rate" or "the table's record"


@also_takes(OutputOptions, JobOptions)
def slice_features(
    source: TableInput,
    segments: PathName,
    output: PathName,
    index: PathName | None = None,
    *,
    rule: str = "kaldi",
    frame_rate: float | None = None,
    frame_shift: float | None = None,
    preset: str | None = None,
    model: PathName | None = None,
    config: PathName | None = None,
    frame_length: float | None = None,
    snip_edges: bool | None = None,
    min_segment_length: float = 0.0,
    columns: str | None = None,
    trust_pickle: bool = False,
    **flags: Any,
) -> SliceSummary:
    """Do what `featkit slice` does.

    >>> import featkit
    >>> _ = featkit.extract_fbank("clips", "feats.ark")
    >>> _ = open("segments", "w").write("word spk1-utt1 0.5 1.0\\n")
    >>> featkit.slice_features("feats.ark", "segments", "word.npy", columns="0-12").frames
    48
    """
    source = table_name(source)
    output_flags = pop_fields(flags, OutputOptions)
    with Job(JobOptions(**flags)) as job:
        writer = open_writer(job.outputs, os.fspath(output), optional_name(index), may_point=True)
        _check_options(rule, frame_length, min_segment_length)
        options = OutputOptions(**output_flags)
        # No slice comes compressed, so --compress=false asks for nothing, even of an scp alone.
        options = replace(options, compress=options.compress or None)
        named = named_front_end(job.inputs, preset=preset, model=model, config=config)

        access = job.begin(source, trust_pickle=trust_pickle)
        catalog = open_catalog(source, access)
        provenance = stored_provenance(catalog, source, job.inputs)
        rate = find_frame_rate(
            frame_rate,
            frame_shift,
            source,
            job.inputs,
            as_recorded(named) if named else None,
            provenance=provenance,
            assume=rule != "captions",
        )
        provenance_of_output = _provenance_of_slices(provenance, source, columns)
        table = TableOutput[StoredMatrix].open(job, writer, options, rate.seconds)
        table.remember(provenance_of_output)
        job.inputs.guard_again()

        timing = provenance.timing if provenance else None
        selector = RowSelector(rule, rate, frame_length, snip_edges, timing=timing)
        if named:
            named_timing = timing_of(named.features, None)
            selector = _with_named_timing(selector, named_timing)
            if named_timing.has_gaps and not (frame_rate or frame_shift):
                cause = f"{source} has only the voiced frames, so they are not at the audio's times"
                raise DataError(cause, "To cut by the time within those frames, give --frame-rate.")
        slicer = Slicer(
            job,
            selector,
            min_seconds=min_segment_length,
            columns=None if columns is None else parse_columns(columns, "--columns"),
            reads_values=writer.holds_values,
        )
        if writer.holds_notes:
            slicer.notes_of_recording = notes_of_table(source, catalog, access) or catalog.notes
            table.notes_of = lambda matrix: slicer.notes[matrix.key]
        slices = slicer.slices(catalog, os.fspath(segments))
        for batch in job.map(TableSource(slices), table.encode):
            table.write(batch)
    return SliceSummary(**vars(job.summary()), frame_rate=rate.hertz, frame_rate_origin=rate.origin)


def _check_options(rule: str, frame_length: float | None, min_segment_length: float) -> None:
    if rule not in SLICING_RULES:
        raise UsageError(f"--rule must be one of {', '.join(SLICING_RULES)}, not '{rule}'")
    if not (0 <= (frame_length or 0) < 1e9 and 0 <= min_segment_length < 1e9):
        raise UsageError("--frame-length and --min-segment-length must be zero or more")


def _provenance_of_slices(
    provenance: Provenance | None, source: str, columns: str | None
) -> Provenance | None:
    provenance = after_slicing(provenance, source)
    if provenance and columns is not None:
        return provenance.changed_by(f"columns {columns}")
    return provenance


def _with_named_timing(selector: RowSelector, timing: FrameTiming) -> RowSelector:
    """Fill in what no flag has set from the front end that the user named."""
    if selector.frame_length is None:
        selector = replace(selector, frame_length=timing.frame_length)
    if selector.snip_edges is None:
        selector = replace(selector, snip_edges=timing.snip_edges)
    return selector


@dataclass
class Slicer:
    """Makes an entry for each line of a segments file or a caption list."""

    job: Job
    selector: RowSelector
    min_seconds: float
    columns: Sequence[int] | None = None  # to keep; None keeps all
    reads_values: bool = True  # False for an output that only points into the input
    too_short: Callable[[str], DataError] = Filtered  # for a slice of up to `min_seconds`
    # If this is set, each slice gets `notes`: its caption, and the speaker of its recording.
    notes_of_recording: Callable[[str], EntryNotes] | None = None
    notes: dict[str, EntryNotes] = field(default_factory=dict)

    def slices(self, catalog: Catalog, list_name: str) -> Iterator[TableEntry]:
        """Yield the slices in the list's order.

        Each recording is opened once, at its first segment, and all its slices are cut then.
        """
        list_name, segments, sentences = self._read_list(list_name)
        self.job.ledger.total = len(segments)

        def place_of(segment: Segment) -> str:
            return f"{list_name}:{segment.line}: {segment.key}"

        recordings, errors = _find_recordings(catalog, segments)
        self.job.leave_out(
            [
                (segment.key, with_location(errors[segment.recording], place_of(segment)))
                for segment in segments
                if segment.recording in errors
            ]
        )
        segments = [segment for segment in segments if segment.recording in recordings]
        if self.notes_of_recording:
            for segment in segments:
                speaker = self.notes_of_recording(recordings[segment.recording].key).speaker
                self.notes[segment.key] = EntryNotes(sentences.get(segment.key), speaker)

        by_recording: dict[str, dict[int, Segment]] = defaultdict(dict)
        for position, segment in enumerate(segments):
            by_recording[segment.recording][position] = segment
        ready: dict[int, StoredArray | DataError] = {}
        for position, segment in enumerate(segments):
            name = segment.recording
            if name in recordings:
                ready |= self._cut_recording(recordings.pop(name), by_recording.pop(name))
            yield TableEntry.of(segment.key, place_of(segment), ready.pop(position))

    def _read_list(self, name: str) -> tuple[str, list[Segment], dict[str, str]]:
        """Return the list's name for messages, its segments, and any captions' sentences by key."""
        job = self.job
        sentences = {}
        if self.selector.rule == "captions":
            file = KeyedList(name, CAPTION_FORM, job.inputs, job.problems)
            captions = list(read_captions(file))
            segments = [segment for segment, _ in captions]
            sentences = {segment.key: sentence for segment, sentence in captions if sentence}
        else:
            file = KeyedList(name, SEGMENT_FORM, job.inputs, job.problems)
            segments = [segment for chunk in read_segments(file) for segment in chunk]
        job.problems.raise_if_any()
        return file.name, segments, sentences

    def _cut_recording(
        self, entry: TableEntry, segments: dict[int, Segment]
    ) -> dict[int, StoredArray | DataError]:
        """Cut all segments of a recording. Both dictionaries are by the position in the list."""
        try:
            recording = self._open_recording(entry)
        except DataError as error:
            return dict.fromkeys(segments, raise_unless_skippable(error))
        slices: dict[int, StoredArray | DataError] = {}
        for position_if_adjacent, (position, segment) in enumerate(segments.items(), min(segments)):
            try:
                rows: StoredArray = self._cut(recording, segment)
                # Other recordings come in between, and this one must not stay open that long.
                if self.reads_values and position != position_if_adjacent:
                    rows = self._copy_to_spool(rows)
                slices[position] = rows
            except DataError as error:
                slices[position] = raise_unless_skippable(error)
        return slices

    def _open_recording(self, entry: TableEntry) -> StoredArray:
        recording = entry.open()
        rate = self.selector.rate
        if not recording.shape:
            raise DataError(f"{entry.where}: it is a single number, with no frames")
        if rate.is_assumed and recording.frame_seconds not in (None, rate.seconds):
            cause = f"{entry.where}: its frames are {recording.frame_seconds} s apart, not 0.01 s"
            raise JobError(cause, "Give --frame-shift, in milliseconds.")
        if self.columns and (recording.ndim != 2 or max(self.columns) >= recording.shape[1]):
            raise DataError(f"{entry.where}: {recording.shape} has no column {max(self.columns)}")
        if self.reads_values:  # Prepare it once here, and not in each thread that gets a slice.
            try:
                recording.prepare(self.job.pool.map)
            except DataError as error:
                raise with_location(error, entry.where) from None
        return recording

    def _cut(self, recording: StoredArray, segment: Segment) -> ArrayRange:
        rows = self.selector.rows(segment, recording)
        min_frames = int(self.min_seconds * self.selector.rate.for_entry(recording).hertz + 0.5)
        # As extract-feature-segments does, this drops a slice of exactly the least length too.
        if len(rows) > min_frames:
            return ArrayRange(recording, rows, self.columns)
        if self.min_seconds:
            raise self.too_short(f"{len(rows)} frames: see --min-segment-length")
        if self.selector.rule == "captions":
            raise Filtered("it holds no frame")
        hint = "To leave out short ones without counting them as bad, use --min-segment-length."
        raise DataError("it is too short to hold a frame", hint)

    def _copy_to_spool(self, rows: StoredArray) -> StoredArray:
        fill, copy = reserve_in_spool(rows, self.job.spool)
        copy_rows(rows, fill, map)
        copy.frame_seconds = rows.frame_seconds
        copy.facts = rows.facts
        return copy


def _find_recordings(
    catalog: Catalog, segments: list[Segment]
) -> tuple[dict[str, TableEntry], dict[str, DataError]]:
    """Return the entries of the recordings that are there, and an error for each of the others."""
    entries = {}
    errors = dict(catalog.missing())
    for name in {segment.recording for segment in segments} - errors.keys():
        try:
            entries[name] = catalog.with_frame_facts(catalog.source_entry(name), always=True)
        except KeyError:
            errors[name] = DataError(f"{name} is not in {catalog.name}")
    return entries, errors
