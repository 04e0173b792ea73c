"""From a stored matrix to its decisions."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from featkit._audio.sources import AudioSource
from featkit._corpus.utterances import Utterance, UtteranceList, in_chunks
from featkit._engines.cpu.backend import CpuBackend
from featkit._engines.plan import Backend
from featkit._errors import DataError, UsageError
from featkit._extraction.provenance import (
    FromTable,
    recorded_settings,
    refuse_unknown_padding,
    stored_provenance,
)
from featkit._frontend.resolver import Request
from featkit._frontend.settings import JobOptions, OutputOptions
from featkit._frontend.steps.chain import apply_step
from featkit._frontend.steps.options import ComputeVadOptions, VadOptions
from featkit._frontend.steps.parsing import STEP_PROGRAMS
from featkit._frontend.steps.voicing import VadDecisions, require_energy_column
from featkit._io.outputs import Outputs
from featkit._io.replacing import ANY_INDEX_FILE, VAD_ARCHIVE_FILE
from featkit._io.specifiers import PathName, optional_name
from featkit._job.ledger import RECORDING_TOPIC, JobWarnings
from featkit._job.summaries import TableSummary
from featkit._options.declare import pop_fields
from featkit._options.keywords import also_takes
from featkit._parts.driver import TablePartsSummary, make_due_parts, run_for, settle_parts
from featkit._parts.feature_folder import VadFolder
from featkit._parts.files import PartFiles, as_named, part_files, stored_as
from featkit._parts.fingerprint import SourceStamp, SourceStamper
from featkit._parts.plan import Timeline, parts_of
from featkit._parts.records import JoinedRecords
from featkit._rows import Array, Rows, read_whole
from featkit._run.output import open_output
from featkit._run.run import Result, Run
from featkit._run.tables import Change, TableReader, as_matrix, matrices
from featkit._tables.access import TableAccess
from featkit._tables.ark_writer import open_index
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.formats.registry import ReadPolicy
from featkit._tables.frame_times import find_frame_rate
from featkit._tables.history import RecordFinder
from featkit._tables.provenance import Provenance
from featkit._tables.readers import open_catalog
from featkit._tables.scp_reader import ScpCatalog
from featkit._tables.stored import StoredArray, split_range
from featkit._tables.writer_base import TableWriter
from featkit._tables.writers import open_writer


def deciding(options: ComputeVadOptions, warnings: JobWarnings) -> Change:
    step = VadDecisions(options, options.omit_unvoiced_utts)

    def decide(result: Result) -> Array | Rows:
        key, features = result.utterance.key, as_matrix(result)
        if (unpadded := result.origin.facts and result.origin.facts.unpadded) is None:
            decisions = apply_step(step.of(key, features), features)
        else:  # Padding is unvoiced, and must not pull the mean energy down.
            speech = read_whole(features)[:unpadded]
            decisions = read_whole(apply_step(step.of(key, speech), speech))
            decisions = np.pad(decisions, (0, features.shape[0] - unpadded))
        if isinstance(decisions, np.ndarray) and not decisions.any():
            warnings.once(f"{RECORDING_TOPIC}{key}", f"{key} has no voiced frame")
        return decisions

    return decide


def check_features_for_vad(
    provenance: Provenance | None,
    source: str,
    options: VadOptions,
    run: Run,
    *,
    only_warns: bool = False,
) -> None:
    """Refuse features whose record shows that the thresholds do not fit their first column."""
    refuse_unknown_padding(provenance, source)
    if not (provenance and (settings := recorded_settings(provenance, source, run.inputs))):
        return
    steps = [link.name for link in settings.features.links]
    steps += [change.split()[0] for change in provenance.changes]
    is_changed = any(name in STEP_PROGRAMS and STEP_PROGRAMS[name].changes_energy for name in steps)
    try:
        require_energy_column(settings.features, options, is_changed=is_changed)
    except UsageError as error:
        if not only_warns:
            raise DataError(f"{source}: {error.message}", error.hint) from None
        run.warnings.once("energy", f"{source}: {error.message}")


# MERGED: Decisions in parts, and for a data directory. A worker is sent the places of the features.


class _AtPlaces(TableReader):
    def __init__(self, change: Change, access: TableAccess) -> None:
        super().__init__(change)
        self._access, self._records = access, RecordFinder()

    def _open(self, place: str, key: str) -> StoredArray:
        return self._records.describe(self._access.at(place), place, key)

    def split(
        self, utterances: Iterable[Utterance[AudioSource]]
    ) -> Iterator[Utterance[TableEntry]]:
        for key, (place, *_), *_ in utterances:
            opener = functools.partial(self._open, place, key)
            yield Utterance(key, TableEntry(key, f"{key}: {place}", opener))


@dataclass(frozen=True)
class VadTask:
    chosen: ComputeVadOptions
    output: OutputOptions
    trust_pickle: bool
    columns, origin = 1, None

    def options(self) -> dict[str, Any]:
        values, usual = vars(self.chosen) | {"binary": self.output.binary}, self.defaults()
        return {name: value for name, value in values.items() if value != usual[name]}

    def defaults(self) -> dict[str, Any]:
        return vars(ComputeVadOptions()) | {"binary": True}

    def line_of(self, key: str) -> str:
        return key

    def backend(self, *_: object) -> Backend:
        return CpuBackend()

    def cards(self, *_: object) -> int:
        return 0

    def reader(self, run: Run, groups: Sequence[UtteranceList], _: Backend | None) -> _AtPlaces:
        policy = ReadPolicy(trust_pickle=self.trust_pickle, allow_commands=run.flags.allow_commands)
        access = TableAccess(policy, run.inputs, run.problems)
        return _AtPlaces(deciding(self.chosen, run.warnings), access)


def _vad_in_parts(
    source: str,
    output: str | None,
    index: str | None,
    feat_dir: str | None,
    request: Request,
    work: VadTask,
) -> TablePartsSummary:
    """With no `output`, the source is a data directory."""
    with run_for(request) as run:
        only = request.part
        if output is None:
            files: PartFiles = (folder := _folder(source, feat_dir))
        else:
            target, files = part_files(output, index, only, "vad")
            work = replace(work, output=stored_as(target, work.output))
            listing = (
                None if only or not target.scp else open_index(run.outputs, target.scp, target.name)
            )
        files.disk = run.outputs.disk
        catalog = open_catalog(source, run.begin(source, trust_pickle=work.trust_pickle))
        check_features_for_vad(
            stored_provenance(catalog, source, run.inputs), source, work.chosen, run
        )
        run.ledger.total, run.ledger.filtered_for = len(catalog), "unvoiced"
        listed = list(_places(run, catalog))
        keys = catalog.keys()  # Those left out too, so that a missing file moves no part.
        timeline = Timeline((Utterance(key, AudioSource("")) for key in keys), by_name=False)
        numbers = timeline.split(parts := settle_parts(request, files, timeline))
        run.outputs.reserve_names(
            VAD_ARCHIVE_FILE, *{files.archive(number + 1) for number in range(parts)}
        )
        own = in_chunks(x for x in listed if only in (None, numbers[x.key]))
        planned = parts_of(own, numbers, [only] if only else range(1, parts + 1), _stamper(run))
        records, done = make_due_parts(run, request, work, planned, files)
        (written := JoinedRecords(records, [x.key for x in listed])).count(run)
        if not only:
            run.ledger.close(run.utterances)
            with files.indexing(records):
                if output is None:
                    _index_directory(source, folder, written)
                elif listing:
                    listing.write(written.index(as_named(target, files)))
                run.outputs.commit()
    return TablePartsSummary(**run.counts(), parts=parts, parts_made=done["parts_made"])


def _folder(data_dir: str, feat_dir: str | None) -> VadFolder:
    if "" in (data_dir, feat_dir):
        raise UsageError("--data-dir or --feat-dir is an empty name", "Is a variable not set?")
    if not os.path.isfile(os.path.join(data_dir, "feats.scp")):
        raise DataError(f"{data_dir} has no feats.scp", "Run featkit mfcc --data-dir first.")
    return VadFolder(data_dir, feat_dir, "vad")


def _index_directory(data_dir: str, folder: VadFolder, written: JoinedRecords) -> None:
    with Outputs(folder.disk, through_links=False) as outputs:
        index = outputs.listing(os.path.join(data_dir, "vad.scp"), ANY_INDEX_FILE)
        index.write(written.index(folder.archive))
        if outputs.changed_files():
            folder.back_up("vad.scp")


def _places(run: Run, catalog: Catalog) -> Iterator[Utterance[AudioSource]]:
    listed = (
        dict(zip(catalog.keys(), catalog.places(), strict=True))
        if isinstance(catalog, ScpCatalog)
        else {}
    )
    for key, entry, *_ in matrices(run, catalog):
        if not (place := listed.get(key) or entry.open().place):
            hint = "Name an archive or an scp, or drop --parts."
            raise UsageError(f"the parts could not each read {catalog.name}", hint)
        yield Utterance(key, AudioSource(place, kind="command" if place.endswith("|") else ""))


def _stamper(run: Run) -> Callable[[AudioSource], SourceStamp]:
    stamps = SourceStamper(run.inputs.guard)

    def stamp(source: AudioSource) -> SourceStamp:
        text, *more = stamps.of(AudioSource(split_range(source.name)[0]).located(run.inputs.guard))
        return f"{source.name} {text}", *more  # type: ignore[return-value]

    return stamp


# MERGED: Kaldi's voice activity decisions, from stored features.


@also_takes(ComputeVadOptions, JobOptions)
def compute_vad(
    source: PathName | None = None,
    output: PathName | None = None,
    index: PathName | None = None,
    *,
    data_dir: PathName | None = None,
    feat_dir: PathName | None = None,
    binary: bool = True,
    trust_pickle: bool = False,
    parts: int | None = None,
    part: int | None = None,
    scheduler: str | None = None,
    **flags: Any,
) -> TableSummary:
    """Do what `featkit vad` does.

    >>> import featkit
    >>> _ = featkit.extract_mfcc("clips", "mfcc.ark")
    >>> featkit.compute_vad("mfcc.ark", "vad.ark", vad_energy_threshold=5.5).utterances
    4
    """
    options, stored = (
        ComputeVadOptions(**pop_fields(flags, ComputeVadOptions)),
        OutputOptions(binary=binary),
    )
    if (source is None, output is None) != (data_dir is not None,) * 2:
        raise UsageError("give both the features and an output, or else --data-dir")
    if data_dir is None and feat_dir is not None:
        raise UsageError("--feat-dir needs --data-dir")
    name, target = (
        os.fspath(source or data_dir or ""),
        (optional_name(output), optional_name(index)),
    )
    if target[0] is None or {parts, part, scheduler} != {None}:
        # Most runs need none of it.
        from featkit._frontend.resolver import Request

        request = Request(None, device="cpu", parts=parts, part=part, scheduler=scheduler, **flags)
        work = VadTask(options, stored, trust_pickle)
        return _vad_in_parts(name, *target, optional_name(feat_dir), request, work)
    with Run(JobOptions(**flags)) as run:
        write_vad_decisions(
            run,
            name,
            open_writer(run.outputs, target[0], target[1], kind=VAD_ARCHIVE_FILE),
            options,
            stored,
            trust_pickle,
        )
    return TableSummary(**run.counts())


def write_vad_decisions(
    run: Run,
    source: str,
    writer: TableWriter,
    options: ComputeVadOptions,
    stored: OutputOptions,
    trust_pickle: bool = False,
    *,
    as_kaldi: bool = False,
) -> None:
    """Kaldi's program decides by the first column, whatever that is."""
    catalog = open_catalog(source, run.begin(source, trust_pickle=trust_pickle))
    provenance = stored_provenance(catalog, source, run.inputs)
    check_features_for_vad(provenance, source, options, run, only_warns=as_kaldi)
    rate = find_frame_rate(None, None, "", run.inputs, provenance=provenance)
    origin = FromTable(provenance and provenance.changed_by("vad"))
    table = open_output(run, writer, stored, rate.seconds, origin=origin)
    run.ledger.total, run.ledger.filtered_for = catalog.known_length(), "unvoiced"
    run.feed(matrices(run, catalog), TableReader(deciding(options, run.warnings)), table)
