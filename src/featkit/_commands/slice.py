"""Cutting stored features by time."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from featkit._audio.segments import SEGMENT_FORM, Segment, read_segments
from featkit._corpus.side_lists import CAPTION_FORM, read_captions
from featkit._corpus.utterances import Utterance
from featkit._errors import (
    DataError,
    Filtered,
    JobError,
    UsageError,
    raise_unless_skippable,
    with_location,
)
from featkit._extraction.provenance import FromTable, after_slicing, stored_provenance, timing_of
from featkit._frontend.resolver import named_front_end
from featkit._frontend.settings import JobOptions, OutputOptions
from featkit._frontend.steps.options import parse_columns
from featkit._frontend.stored import as_recorded
from featkit._io.specifiers import PathName, optional_name
from featkit._io.text import KeyedList
from featkit._job.summaries import TableSummary
from featkit._options.declare import pop_fields
from featkit._options.keywords import also_takes
from featkit._run.output import open_output
from featkit._run.run import Run
from featkit._run.tables import TableReader
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.frame_times import SLICING_RULES, RowSelector, find_frame_rate
from featkit._tables.provenance import Provenance
from featkit._tables.readers import open_catalog
from featkit._tables.stored import ArrayRange, StoredArray
from featkit._tables.writer_base import copy_rows, reserve_in_spool
from featkit._tables.writers import open_writer


@dataclass(frozen=True, kw_only=True)
class SliceSummary(TableSummary):
    frame_rate: float
    frame_rate_origin: str


@also_takes(OutputOptions, JobOptions)
def slice_features(
    source: PathName,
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
    source, given = os.fspath(source), pop_fields(flags, OutputOptions)
    with Run(JobOptions(**flags)) as run:
        writer = open_writer(run.outputs, os.fspath(output), optional_name(index), may_point=True)
        if rule not in SLICING_RULES:
            raise UsageError(f"--rule must be one of {', '.join(SLICING_RULES)}, not '{rule}'")
        if not (0 <= (frame_length or 0) < 1e9 and 0 <= min_segment_length < 1e9):
            raise UsageError("--frame-length and --min-segment-length must be zero or more")
        options = OutputOptions(**given)
        options = replace(options, compress=options.compress or None)  # No slice comes compressed.
        named = named_front_end(run.inputs, preset=preset, model=model, config=config)
        front = as_recorded(named) if named else None
        catalog = open_catalog(source, run.begin(source, trust_pickle=trust_pickle))
        provenance = stored_provenance(catalog, source, run.inputs)
        rate = find_frame_rate(
            *(frame_rate, frame_shift, source, run.inputs, front),
            provenance=provenance,
            assume=rule != "captions",
        )
        origin = origin_of_slices(provenance, source, columns)
        table = open_output(run, writer, options, rate.seconds, origin=origin)
        run.inputs.guard_again()

        if named:
            own = timing_of(named.features, None)
            frame_length = own.frame_length if frame_length is None else frame_length
            snip_edges = own.snip_edges if snip_edges is None else snip_edges
            if own.has_gaps and not (frame_rate or frame_shift):
                cause = f"{source} has only the voiced frames, so they are not at the audio's times"
                raise DataError(cause, "To cut by the time within those frames, give --frame-rate.")
        timing = provenance.timing if provenance else None
        cutting = RowSelector(rule, rate, frame_length, snip_edges, timing=timing)
        kept = None if columns is None else parse_columns(columns, "--columns")
        slicer = Slicer(run, cutting, kept, min_segment_length, writer.holds_values)
        run.feed(slicer.slices(catalog, os.fspath(segments)), TableReader(), table)
    return SliceSummary(**run.counts(), frame_rate=rate.hertz, frame_rate_origin=rate.origin)


def origin_of_slices(provenance: Provenance | None, source: str, columns: str | None) -> FromTable:
    provenance = after_slicing(provenance, source)
    if provenance and columns is not None:
        provenance = provenance.changed_by(f"columns {columns}")
    return FromTable(provenance)


@dataclass
class Slicer:
    run: Run
    cutting: RowSelector
    columns: Sequence[int] | None
    shortest: float
    reads_values: bool
    too_short: Callable[[str], DataError] = Filtered

    def slices(self, catalog: Catalog, name: str) -> Iterator[Utterance[TableEntry]]:
        """In the list's order. A source is opened once: what is cut from it for later, waits."""
        run, captions = self.run, self.cutting.rule == "captions"
        file = KeyedList(name, CAPTION_FORM if captions else SEGMENT_FORM, run.inputs, run.problems)
        chunks = [[cut for cut, _ in read_captions(file)]] if captions else read_segments(file)
        listed = [segment for chunk in chunks for segment in chunk]
        run.problems.raise_if_any()
        run.ledger.total = len(listed)

        def where(segment: Segment) -> str:
            return f"{file.name}:{segment.line}: {segment.key}"

        sources, faults = _find(catalog, listed)
        lost = [segment for segment in listed if segment.recording in faults]
        run.leave_out([(cut.key, with_location(faults[cut.recording], where(cut))) for cut in lost])
        listed, by_source = [cut for cut in listed if cut.recording in sources], defaultdict(list)
        for turn, segment in enumerate(listed):
            by_source[segment.recording].append(turn)
        waiting: dict[int, StoredArray | DataError] = {}
        for turn, segment in enumerate(listed):
            if turns := by_source.pop(segment.recording, None):
                cuts = self._cuts(sources.pop(segment.recording), listed, turns)
                waiting.update(zip(turns, cuts, strict=True))
            yield Utterance(
                segment.key, TableEntry.of(segment.key, where(segment), waiting.pop(turn))
            )

    def _cuts(
        self, entry: TableEntry, listed: list[Segment], turns: list[int]
    ) -> Iterator[StoredArray | DataError]:
        try:
            whole = self._open(entry)
        except DataError as error:
            yield from [raise_unless_skippable(error)] * len(turns)
            return
        for number, turn in enumerate(turns):
            try:
                part: StoredArray = self._part(whole, listed[turn])
                if self.reads_values and turn != turns[0] + number:
                    fill, aside = reserve_in_spool(part, self.run.spool)
                    copy_rows(part, fill, map)
                    aside.frame_seconds, aside.facts = part.frame_seconds, part.facts
                    part = aside
                yield part
            except DataError as error:
                yield raise_unless_skippable(error)

    def _open(self, entry: TableEntry) -> StoredArray:
        whole, rate = entry.open(), self.cutting.rate
        if not whole.shape:
            raise DataError(f"{entry.where}: it is a single number, with no frames")
        if rate.is_assumed and whole.frame_seconds not in (None, rate.seconds):
            cause = f"{entry.where}: its frames are {whole.frame_seconds} s apart, not 0.01 s"
            raise JobError(cause, "Give --frame-shift, in milliseconds.")
        if self.columns and (whole.ndim != 2 or max(self.columns) >= whole.shape[1]):
            raise DataError(f"{entry.where}: {whole.shape} has no column {max(self.columns)}")
        if self.reads_values:  # Once, and not by each thread that gets a slice.
            try:
                whole.prepare(self.run.pool.map)
            except DataError as error:
                raise with_location(error, entry.where) from None
        return whole

    def _part(self, whole: StoredArray, segment: Segment) -> ArrayRange:
        rows = self.cutting.rows(segment, whole)
        # As extract-feature-segments does, this drops a slice of just the least length too.
        if len(rows) > int(self.shortest * self.cutting.rate.for_entry(whole).hertz + 0.5):
            return ArrayRange(whole, rows, self.columns)
        if self.shortest:
            raise self.too_short(f"{len(rows)} frames: see --min-segment-length")
        if self.cutting.rule == "captions":
            raise Filtered("it holds no frame")
        hint = "To leave out short ones without counting them as bad, use --min-segment-length."
        raise DataError("it is too short to hold a frame", hint)


def _find(
    catalog: Catalog, listed: list[Segment]
) -> tuple[dict[str, TableEntry], dict[str, DataError]]:
    """The sources that are there, and what is wrong with the others."""
    sources, faults = {}, dict(catalog.missing())
    for name in {segment.recording for segment in listed} - faults.keys():
        try:
            sources[name] = catalog.with_frame_facts(catalog.source_entry(name), always=True)
        except KeyError:
            faults[name] = DataError(f"{name} is not in {catalog.name}")
    return sources, faults
