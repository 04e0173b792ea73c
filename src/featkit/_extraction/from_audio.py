"""The two ends of a job that computes features: the corpus it reads, and the table it writes."""

import functools

from featkit._corpus.clips import CorpusOptions
from featkit._corpus.corpus import Corpus
from featkit._corpus.lists import AnnotationRequest
from featkit._corpus.variants import Variants
from featkit._extraction.extractor import ComputedMatrix
from featkit._extraction.provenance import provenance_of
from featkit._extraction.written_lists import WrittenLists, annotations_for, notes_for_table
from featkit._frontend.settings import ExtractionSettings
from featkit._job.job import Job
from featkit._job.output import TableOutput
from featkit._tables.access import TableAccess
from featkit._tables.writer_base import TableWriter


def read_corpus(
    job: Job,
    access: TableAccess,
    audio: str,
    segments: str | None,
    settings: ExtractionSettings,
    annotations: AnnotationRequest | None = None,
) -> Corpus:
    """Read AUDIO and its lists. By default it is annotated as the settings' own lists need."""
    annotations = annotations or annotations_for(settings)
    return Corpus.read(job, access, audio, segments, CorpusOptions.of(settings), annotations)


def open_feature_table(
    job: Job, writer: TableWriter, settings: ExtractionSettings
) -> TableOutput[ComputedMatrix]:
    """Open the lists and side files that go with a table of features, and begin its record."""
    lists = WrittenLists(job, settings, has_places=writer.has_places)
    table = TableOutput[ComputedMatrix].open(
        job, writer, settings.output, settings.features.frame_seconds
    )
    if lists:
        table.listeners.append(functools.partial(lists.add, writer))
    if writer.holds_notes:
        table.notes_of = functools.partial(notes_for_table, Variants(settings.inputs), job.warnings)
    if table.keeps_record:  # The record costs a checksum of every table that a step names.
        table.remember(provenance_of(settings))
    return table
