"""Voice activity decisions in parts, for a table of features or for a data directory.

The driver plans with lists of utterances and their sources. Here the source of an utterance is the
place of its features, such as `feats.ark:1234[0:99]`, which any worker can open.
"""

import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from featkit._audio.sources import AudioSource
from featkit._corpus.utterances import Utterance, UtteranceList, in_chunks
from featkit._engines.plan import Backend
from featkit._errors import DataError, UsageError
from featkit._extraction.provenance import stored_provenance
from featkit._extraction.vad import check_features_for_vad, vad_change
from featkit._frontend.steps.options import ComputeVadOptions
from featkit._io.outputs import Outputs
from featkit._io.replacing import ANY_INDEX_FILE, VAD_ARCHIVE_FILE
from featkit._job.batch import Batch
from featkit._job.job import Job
from featkit._job.output import Encoder
from featkit._job.table_source import StoredMatrix, TableSource, all_entries
from featkit._options.job import ExtractionJobOptions, OutputOptions
from featkit._parts.driver import PartArchives, PartsDriver, TablePartsSummary, options_for_parts
from featkit._parts.files import PartFiles, VadFolder
from featkit._parts.fingerprint import SourceStamp, SourceStamper
from featkit._parts.maker import EncodedBatch, PartTask, TrialRead
from featkit._parts.plan import Timeline
from featkit._parts.records import JoinedRecords, RecordOptions
from featkit._tables.access import TableAccess
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.formats.base import ReadPolicy
from featkit._tables.history import RecordFinder
from featkit._tables.readers import open_catalog
from featkit._tables.scp_reader import ScpCatalog
from featkit._tables.stored import StoredArray, split_range


@dataclass(frozen=True)
class VadTask(PartTask):
    """Parts that hold the decisions for stored features."""

    vad_options: ComputeVadOptions
    binary: bool
    trust_pickle: bool

    @property
    def output(self) -> OutputOptions:
        return OutputOptions(binary=self.binary)

    @property
    def columns(self) -> int:
        return 1

    def record_options(self) -> RecordOptions:
        values = vars(self.vad_options) | {"binary": self.binary}
        defaults = self.default_options()
        return {name: value for name, value in values.items() if value != defaults[name]}

    def default_options(self) -> RecordOptions:
        return vars(ComputeVadOptions()) | {"binary": True}

    def batches(
        self, job: Job, groups: Sequence[UtteranceList], backend: Backend, encoder: Encoder
    ) -> Iterator[EncodedBatch]:
        return job.batches(self._decisions(job, groups), encoder.encode)

    def try_reading(self, job: Job, utterances: UtteranceList) -> Iterator[Batch[TrialRead]]:
        def as_trial(batch: Batch[StoredMatrix]) -> Batch[TrialRead]:
            return batch.map(lambda matrix: TrialRead(matrix.key, matrix.rows))

        return job.batches(self._decisions(job, [utterances]), as_trial)

    def _decisions(self, job: Job, groups: Sequence[UtteranceList]) -> TableSource:
        policy = ReadPolicy(
            trust_pickle=self.trust_pickle, allow_commands=job.options.allow_commands
        )
        access = TableAccess(policy, job.inputs, job.problems)
        table_records = RecordFinder()  # They tell where any padding starts.

        def open_features(place: str, key: str) -> StoredArray:
            return table_records.describe(access.at(place), place, key)

        def as_entry(utterance: Utterance) -> TableEntry:
            key, place = utterance.key, utterance.source.name
            return TableEntry(key, f"{key}: {place}", functools.partial(open_features, place, key))

        entries = [map(as_entry, group) for group in groups]
        return TableSource(*entries, change=vad_change(self.vad_options, job.warnings))


def vad_in_parts(
    source: str, output: str, index: str | None, options: ExtractionJobOptions, task: VadTask
) -> TablePartsSummary:
    """Do what `featkit vad --parts N IN out.JOB.ark out.scp` does."""
    options = options_for_parts(options)
    with Job(options) as job:
        archives = PartArchives(job, output, index, task.output, part=options.part, kind="vad")
        task = replace(task, binary=archives.is_binary)
        driver, table = _decide_in_parts(job, options, archives.files, source, task)
        if driver.joins:
            with driver.publishing_index():
                archives.write_index(table)
    return _summary(driver)


def vad_of_data_dir(
    data_dir: str, feat_dir: str | None, options: ExtractionJobOptions, task: VadTask
) -> TablePartsSummary:
    """Do what `featkit vad --data-dir DIR` does, and so Kaldi's compute_vad_decision.sh."""
    options = options_for_parts(options)
    with Job(options) as job:
        if "" in (data_dir, feat_dir):
            raise UsageError("--data-dir or --feat-dir is an empty name", "Is a variable not set?")
        if not os.path.isfile(os.path.join(data_dir, "feats.scp")):
            raise DataError(f"{data_dir} has no feats.scp", "Run featkit mfcc --data-dir first.")
        folder = VadFolder(data_dir, feat_dir, "vad", job.outputs.disk)
        driver, table = _decide_in_parts(job, options, folder, data_dir, task)
        if driver.joins:
            with driver.publishing_index():
                _write_vad_scp(data_dir, folder, table)
    return _summary(driver)


def _decide_in_parts(
    job: Job, options: ExtractionJobOptions, files: PartFiles, source: str, task: VadTask
) -> tuple[PartsDriver, JoinedRecords]:
    catalog = open_catalog(source, job.begin(source, trust_pickle=task.trust_pickle))
    provenance = stored_provenance(catalog, source, job.inputs)
    check_features_for_vad(provenance, source, task.vad_options, job)
    job.ledger.total = len(catalog)
    job.ledger.filtered_for = "unvoiced"
    listed = list(_list_places(job, catalog))

    # The timeline has the keys whose files are missing too, so that a missing file moves no cut.
    all_keys = (Utterance(key, AudioSource("")) for key in catalog.keys())  # noqa: SIM118
    driver = PartsDriver(job, options, files, Timeline(all_keys, sort_by_name=False))
    driver.reserve_archives(VAD_ARCHIVE_FILE)
    stamper = SourceStamper(job.inputs.guard)

    def stamp_place(place: AudioSource) -> SourceStamp:
        without_range, _ = split_range(place.name)
        stamp = stamper.stamp(AudioSource(without_range).located(job.inputs.guard))
        return SourceStamp(f"{place.name} {stamp.text}", stamp.files, stamp.is_opaque)

    wanted = in_chunks(utterance for utterance in listed if driver.wants(utterance.key))
    driver.make_parts(task, wanted, stamp_place)
    return driver, driver.join([utterance.key for utterance in listed])


def _list_places(job: Job, catalog: Catalog) -> Iterator[Utterance]:
    """Each entry's key and place. An scp has the places already, so its entries stay unopened."""
    places_in_scp: dict[str, str] = {}
    if isinstance(catalog, ScpCatalog):
        places_in_scp = dict(zip(catalog.keys(), catalog.places(), strict=True))
    for entry in all_entries(job, catalog):
        place = places_in_scp.get(entry.key) or entry.open().place
        if not place:
            hint = "Name an archive or an scp, or drop --parts."
            raise UsageError(f"the parts could not each read {catalog.name}", hint)
        yield Utterance(
            entry.key, AudioSource(place, kind="command" if place.endswith("|") else "")
        )


def _write_vad_scp(data_dir: str, folder: VadFolder, table: JoinedRecords) -> None:
    # A vad.scp that links to another directory's is replaced, and that directory's stays.
    with Outputs(folder.disk, through_links=False) as outputs:
        index = outputs.listing(os.path.join(data_dir, "vad.scp"), ANY_INDEX_FILE)
        index.write([table.as_index(folder.archive_path)])
        if outputs.changed_files():
            folder.back_up("vad.scp")


def _summary(driver: PartsDriver) -> TablePartsSummary:
    return TablePartsSummary(
        **vars(driver.job.summary()), parts=driver.part_count, parts_made=len(driver.new_records)
    )
