"""Features of audio in parts: `featkit fbank --parts 8 AUDIO out.JOB.ark out.scp`.

Each part gets an archive, and all share one index, in the order of the list. A data directory uses
the same `ExtractionTask`, and has its own lists to write.
"""

import functools
import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from featkit._audio.sources import AudioSource
from featkit._columns import column
from featkit._corpus.clips import CorpusClip, CorpusOptions
from featkit._corpus.corpus import AudioTotals, Corpus, preflight
from featkit._corpus.forms import form_by_name, is_stream
from featkit._corpus.lists import CorpusLists, ErrorLocator
from featkit._corpus.utterances import Utterance, UtteranceList, in_chunks
from featkit._corpus.variants import Variants
from featkit._engines.plan import Backend
from featkit._extraction.extractor import BatchExtractor, extraction_summary, warn_of_mixed_rates
from featkit._extraction.provenance import FeatureFacts, chosen_options, provenance_of
from featkit._extraction.written_lists import WrittenLists, WrittenUtterance, annotations_for
from featkit._frontend.backends import choose_backend, count_usable_gpus
from featkit._frontend.kinds import FeatureOptions
from featkit._frontend.resolver import FrontEndOptions
from featkit._frontend.settings import ExtractionSettings, extraction_fields
from featkit._io.atomic import FileSink
from featkit._io.replacing import FEATURE_ARCHIVE_FILE
from featkit._io.specifiers import ReadSpecifier, from_bytes, parse_rspecifier
from featkit._io.spool import chunks_of
from featkit._job.batch import Batch
from featkit._job.job import Job
from featkit._job.output import Encoder, SideFiles
from featkit._options.job import ExtractionJobOptions, OutputOptions
from featkit._parts.driver import PartArchives, PartsDriver, PartsSummary, options_for_parts
from featkit._parts.files import PartFiles
from featkit._parts.fingerprint import SourceStamp, SourceStamper, StampSource
from featkit._parts.maker import EncodedBatch, PartTask, TrialRead
from featkit._parts.plan import Part, Timeline
from featkit._parts.records import JoinedRecords, PartRecord, RecordOptions
from featkit._tables.provenance import TableRecord, record_index


def features_in_parts(
    audio: str,
    segments: str | None,
    output: str,
    index: str | None,
    options: ExtractionJobOptions,
    front_end: FrontEndOptions,
) -> PartsSummary:
    """Do what `extract_fbank` and its like do, when they are asked for parts."""
    options = options_for_parts(options)
    with Job(options) as job:
        settings = front_end.resolve(job.inputs, allow_commands=options.allow_commands)
        archives = PartArchives(
            job,
            output,
            index,
            settings.output,
            part=options.part,
            kind=settings.features.name,
            cuts=settings.output.write_cuts,
        )
        settings = replace(settings, output=replace(settings.output, binary=archives.is_binary))
        joined_outputs = None if options.part else _JoinedOutputs(job, archives, settings)
        access = job.begin(audio, verbose=settings.output.verbose > 0)

        given = parse_rspecifier(audio)
        shared, stamp_source = _share_with_workers(job, given, archives.files, options.part)
        annotations = annotations_for(settings)
        lists = CorpusLists(
            shared, segments, access, settings.manifests, annotations, given.name, options.jobs
        )
        lists.is_for_parts = True
        listed = UtteranceList(lists.chunks())
        job.ledger.total = len(listed)

        driver = PartsDriver(job, options, archives.files, Timeline(listed, sort_by_name=False))
        job.outputs.will_replace(archives.index_name)
        driver.reserve_archives(FEATURE_ARCHIVE_FILE)
        job.inputs.guard_again()  # The lists were opened before those names were known.
        wanted = listed.chunks()
        if not driver.joins:
            wanted = in_chunks(line for line in listed if driver.wants(line.recording))
        listed = UtteranceList(preflight(job, lists, wanted))
        driver.make_parts(ExtractionTask(settings, lists.locator), listed.chunks(), stamp_source)

        table = driver.join(_keys_in_list_order(driver.records, listed, Variants(settings.inputs)))
        table.audio_totals.other_files = lists.other_files
        table.audio_totals.dialect = lists.dialect
        if joined_outputs:
            warn_of_mixed_rates(settings.features, table.audio_totals.rates, job.warnings)
            with driver.publishing_index():
                joined_outputs.write(table, listed)
    return parts_summary(driver, table.audio_totals, settings)


def parts_summary(
    driver: PartsDriver, totals: AudioTotals, settings: ExtractionSettings
) -> PartsSummary:
    """The summary names the hardware that this run used, or else that of the parts it kept."""
    device, backend = hardware_of(driver.new_records or driver.records)
    return PartsSummary(
        **vars(extraction_summary(driver.job, totals, settings, device, backend)),
        parts=driver.part_count,
        parts_made=len(driver.new_records),
    )


def hardware_of(records: Sequence[PartRecord]) -> tuple[str, str]:
    """The devices and the back ends that made these parts, such as "cuda:0 and cuda:1"."""
    devices = sorted({record.device for record in records if record.device})
    backends = sorted({record.backend for record in records if record.backend})
    return " and ".join(devices), " and ".join(backends)


@dataclass(frozen=True)
class ExtractionTask(PartTask):
    """Parts that hold the features of audio."""

    settings: ExtractionSettings
    locator: ErrorLocator
    measures_recordings: bool = False  # for the reco2dur of a speed-perturbed data directory

    has_table_record = True

    @property
    def output(self) -> OutputOptions:
        return self.settings.output

    @property
    def columns(self) -> int:
        return self.settings.features.columns

    def record_options(self) -> RecordOptions:
        return chosen_options(self.settings)

    def default_options(self) -> RecordOptions:
        fields = extraction_fields(self.settings.features.name)
        return {name: field.default for name, field in fields.items()}

    def batches(
        self, job: Job, groups: Sequence[UtteranceList], backend: Backend, encoder: Encoder
    ) -> Iterator[EncodedBatch]:
        extractor = BatchExtractor(self.settings.features, job.warnings, backend)
        clips = self._corpus(job, groups).clips(extractor)
        return job.batches(clips, lambda batch: encoder.encode(extractor.compute(batch)))

    def try_reading(self, job: Job, utterances: UtteranceList) -> Iterator[Batch[TrialRead]]:
        extractor = BatchExtractor(self.settings.features, job.warnings)

        def read_samples(batch: Batch[CorpusClip]) -> Batch[TrialRead]:
            memory = batch.memory.results
            return batch.map(lambda clip: TrialRead(clip.key, extractor.samples(clip, memory)))

        return job.batches(self._corpus(job, [utterances]).clips(extractor), read_samples)

    def _corpus(self, job: Job, groups: Sequence[UtteranceList]) -> Corpus:
        corpus = Corpus(job, groups, self.locator, CorpusOptions.of(self.settings))
        corpus.measures_recordings = self.measures_recordings
        return corpus

    def table_record(self, record: PartRecord) -> TableRecord:
        facts_of = FeatureFacts(self.settings.features).of
        facts = list(map(facts_of, record.rates, record.seconds, record.frames))
        usual_timing = facts[0].timing if facts else None
        table_record = TableRecord(provenance_of(self.settings)._replace(timing=usual_timing))
        for offset, entry_facts in zip(record.offsets, facts, strict=True):
            table_record.note(str(offset), entry_facts)
        return table_record

    def line_of(self, key: str) -> str:
        return Variants(self.settings.inputs).line_of(key)

    def count_gpus(self, options: ExtractionJobOptions, due: Sequence[Part], threads: int) -> int:
        seconds = functools.partial(_guess_seconds, due)
        features = self.settings.features
        return count_usable_gpus(options.device, options.backend, features, seconds, threads)

    def backend_for(
        self, options: ExtractionJobOptions, due: Sequence[Part], threads: int
    ) -> Backend:
        seconds = functools.partial(_guess_seconds, due)
        features = self.settings.features
        return choose_backend(options.device, options.backend, features, seconds, threads)

    def backend_for_worker(self, options: ExtractionJobOptions) -> Backend:
        return _worker_backend(options.device, options.backend, self.settings.features)


def _guess_seconds(parts: Sequence[Part]) -> float:
    return sum(part.utterances.guess_seconds() for part in parts)


@functools.lru_cache(maxsize=4)
def _worker_backend(device: str, backend: str, features: FeatureOptions) -> Backend:
    """A worker keeps its back end for many parts, so a GPU is worth starting for any of them."""
    return choose_backend(device, backend, features, lambda: math.inf, 1)


def _share_with_workers(
    job: Job, audio: ReadSpecifier, files: PartFiles, part: int | None
) -> tuple[ReadSpecifier, StampSource]:
    """AUDIO in a form that every worker can read, and the function that stamps its sources.

    A stream can be read only once, so it is copied beside the parts for as long as the run lasts.
    The copy is a new file each time. So any audio within it is known by the stream's contents.
    """
    stamper = SourceStamper(job.inputs.guard)
    form = form_by_name(audio)
    if form not in ("", "ark") or not is_stream(audio.name):
        return audio, stamper.stamp

    digest = hashlib.sha256()
    with job.inputs.open(audio.name) as stream:
        files.prepare()
        copy = FileSink(files.hidden_path(part or 0, "audio"))
        job.cleanup.callback(copy.abandon)
        for chunk in chunks_of(stream):
            copy.write([chunk])
            digest.update(chunk)
    copy.finish()
    within_copy = f"{from_bytes(os.fsencode(copy.draft))}:"  # An offset follows.
    within_contents = f"{digest.hexdigest()}:"

    def stamp_source(source: AudioSource) -> SourceStamp:
        if source.name.startswith(within_copy):
            return SourceStamp(source.name.replace(within_copy, within_contents), [], False)
        return stamper.stamp(source)

    return ReadSpecifier(form, copy.draft), stamp_source


def _keys_in_list_order(
    records: Sequence[PartRecord], listed: UtteranceList, variants: Variants
) -> list[str]:
    """The keys for the index. With variants, only the records tell which keys a line has given."""
    line_keys = [key for chunk in listed.chunks() for key in column(chunk, Utterance.key)]
    if not variants:
        return line_keys
    position_of = {key: position for position, key in enumerate(line_keys)}
    keys = (key for record in records for key in record.keys)
    return sorted(keys, key=lambda key: position_of[variants.line_of(key)])


class _JoinedOutputs:
    """What the run that joins writes for all parts: the index, the side files and the lists."""

    def __init__(self, job: Job, archives: PartArchives, settings: ExtractionSettings) -> None:
        self._outputs = job.outputs
        self._archives = archives
        self._settings = settings
        self._side_files = SideFiles(job.outputs, settings.output)
        self._lists = WrittenLists(job, settings, has_places=True)

    def write(self, table: JoinedRecords, listed: UtteranceList) -> None:
        self._side_files.write(zip(table.keys, table.frames, table.seconds, strict=True))
        if self._lists:
            self._lists.write(self._written_utterances(table, listed))
        self._archives.write_index(table)
        if self._archives.index:
            record_index(self._outputs, self._archives.index, provenance_of(self._settings))

    def _written_utterances(
        self, table: JoinedRecords, listed: UtteranceList
    ) -> Iterator[WrittenUtterance]:
        """Pair each entry with its line, which has its text and speaker. Both are in one order."""
        variants = Variants(self._settings.inputs)
        places = table.places(self._archives.name_in_index)
        lines = iter(listed)
        line = None
        for row, key in enumerate(table.keys):
            line_key, variant = variants.parse(key)
            while line is None or line.key != line_key:
                line = next(lines)
            yield WrittenUtterance(
                line=line,
                key=key,
                frames=table.frames[row],
                seconds=table.seconds[row],
                rate=table.rates[row],
                is_multichannel=table.multichannel[row],
                place=places[row],
                variant=variant,
            )
