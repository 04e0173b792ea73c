"""`featkit cmvn`: the statistics for mean and variance normalisation, of features or of audio.

The statistics have one of three scopes. They are by speaker with --utt2spk. Without it they are by
utterance if OUT is a specifier such as `ark:x`, as in compute-cmvn-stats, and otherwise global.
Only global statistics can be written in the formats of WeNet, ESPnet and FunASR.
"""

import functools
import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from featkit._commands.audio_or_features import (
    PARTS_KEYWORDS,
    FeaturesOfAudio,
    find_audio,
    resolve_for_audio,
)
from featkit._corpus.live import AudioInput, audio_name
from featkit._corpus.variants import Variants
from featkit._errors import UsageError
from featkit._extraction.extractor import ComputedMatrix
from featkit._extraction.provenance import (
    refuse_mixed_front_ends,
    refuse_unknown_padding,
    stored_provenance,
)
from featkit._frontend.resolver import FrontEndOptions
from featkit._io.outputs import Outputs
from featkit._io.replacing import CMVN_ARCHIVE_FILE, FileKind, kind_starting_with
from featkit._io.specifiers import PathName, optional_name, parse_wspecifier, to_bytes
from featkit._job.job import Job
from featkit._job.matrices import Matrix
from featkit._job.statistics import CmvnSums, WriteStatistics
from featkit._job.summaries import TableSummary
from featkit._job.table_source import TableSource, all_entries
from featkit._options.job import ExtractionJobOptions, ManifestOptions
from featkit._options.keywords import also_takes
from featkit._rows import Array
from featkit._tables.ark_writer import SingleValueWriter
from featkit._tables.catalog import Catalog
from featkit._tables.formats.statistics import encode_global_statistics, is_wenet_statistics
from featkit._tables.lists import SpeakerMap
from featkit._tables.readers import open_catalog
from featkit._tables.writer_base import TableWriter
from featkit._tables.writers import is_archive, open_writer

_log = logging.getLogger(__name__)


class _ToolkitFormat(NamedTuple):
    """A file of global statistics, as another toolkit reads it."""

    extension: str
    title: str
    file_kind: FileKind  # what such an output may replace


_TOOLKIT_FORMATS = {
    "wenet": _ToolkitFormat(
        ".json", "WeNet's JSON", FileKind("WeNet's statistics", is_wenet_statistics)
    ),
    "espnet": _ToolkitFormat(
        ".npz",
        "ESPnet's file",
        kind_starting_with("ESPnet's statistics", rb"PK\x03\x04.{26}(count|sum|sum_square)\.npy"),
    ),
    "funasr": _ToolkitFormat(
        ".mvn",
        "FunASR's am.mvn",
        kind_starting_with("FunASR's am.mvn", rb"(\xef\xbb\xbf)?\s*<Nnet>"),
    ),
}


@also_takes(ExtractionJobOptions, FrontEndOptions, without=PARTS_KEYWORDS)
def compute_cmvn(
    source: AudioInput,
    output: PathName,
    index: PathName | None = None,
    *,
    utt2spk: PathName | None = None,
    format: str | None = None,
    binary: bool = True,
    trust_pickle: bool = False,
    features: str | None = None,
    segments: PathName | None = None,
    **flags: Any,
) -> TableSummary:
    """Do what `featkit cmvn` does. For audio, it takes the options of `extract_fbank`.

    >>> import featkit
    >>> _ = featkit.extract_fbank("clips", "feats.ark")
    >>> _ = featkit.compute_cmvn("feats.ark", "global_cmvn")
    >>> featkit.load("global_cmvn").shape
    (2, 81)
    """
    source, output = audio_name(source), os.fspath(output)
    job_options = ExtractionJobOptions.pop_from(flags)
    front_end = FrontEndOptions(features, **flags)
    with Job(job_options) as job:
        is_table = utt2spk is not None or bool(parse_wspecifier(output).kind)
        format = _choose_format(output, format, is_table)
        write = _open_output(job.outputs, output, optional_name(index), format, binary, is_table)

        access = job.begin(source, trust_pickle=trust_pickle)
        manifests = ManifestOptions.from_matching(flags)
        audio = find_audio(source, optional_name(segments), front_end.given, access, manifests)
        catalog = None if audio else open_catalog(source, access)
        speakers = None
        if utt2spk is not None:
            speakers = SpeakerMap(os.fspath(utt2spk), job.inputs, job.problems)
        job.problems.raise_if_any()

        is_by_utterance = is_table and not speakers
        owner_of = functools.partial(_owner_of, speakers)
        sums = CmvnSums(job.pool.map, owner_of, write if is_by_utterance else None)
        computed = None
        speed_prefixes: Iterable[str] = ()
        if audio:
            # The statistics that a model brings along are what these are to replace.
            settings = resolve_for_audio("cmvn", job, job_options, front_end, with_model_cmvn=False)
            speed_prefixes = Variants(settings.inputs).prefixes
            computed = FeaturesOfAudio(job, job_options, access, audio, settings)
            batches = computed.map(sums.measure)
        else:
            assert catalog is not None
            batches = job.map(_stored_features(job, catalog, source), sums.measure)
        for batch in batches:
            sums.add(batch)

        if speakers:
            _warn_of_idle_speakers(speakers, sums.totals, speed_prefixes)
        if sums.totals:
            write([(owner, sums.totals[owner]) for owner in sorted(sums.totals, key=to_bytes)])
    if computed:
        return computed.summary()
    assert catalog is not None
    return replace(job.summary(), stored_features=catalog.description)


def _stored_features(job: Job, catalog: Catalog, source: str) -> TableSource:
    """All of a table, once its record shows that its matrices can be pooled."""
    refuse_mixed_front_ends(catalog, job.inputs)
    refuse_unknown_padding(stored_provenance(catalog, source, job.inputs), source)
    job.ledger.total = catalog.known_length()
    return TableSource(all_entries(job, catalog))


def _owner_of(speakers: SpeakerMap | None, matrix: Matrix) -> str:
    """The name of the statistics that a matrix counts towards."""
    if speakers is None:
        return "global"
    if isinstance(matrix, ComputedMatrix):  # A copy at another speed has a speaker of its own.
        clip = matrix.clip
        return clip.variant.renamed(speakers.of(clip.utterance.key))
    return speakers.of(matrix.key)


def _warn_of_idle_speakers(
    speakers: SpeakerMap, totals: dict[str, Array], speed_prefixes: Iterable[str]
) -> None:
    counted = {owner.removeprefix(prefix) for owner in totals for prefix in ("", *speed_prefixes)}
    if idle := speakers.all() - counted:
        _log.warning("%d speakers, such as %s, have no features to count", len(idle), min(idle))


def _choose_format(output: str, chosen: str | None, is_table: bool) -> str:
    """Return "kaldi" or a key of `_TOOLKIT_FORMATS`, by --format or else by the extension."""
    names = ["kaldi", *_TOOLKIT_FORMATS]
    if chosen is not None and chosen not in names:
        raise UsageError(f"--format must be one of {', '.join(names)}, not '{chosen}'")
    extension = os.path.splitext(output)[1].lower()
    by_extension = {toolkit.extension: name for name, toolkit in _TOOLKIT_FORMATS.items()}
    implied = by_extension.get(extension)
    if chosen and implied and chosen != implied:
        raise UsageError(f"a name with {extension} means --format {implied}", "Choose another.")
    if is_table and implied in ("espnet", "funasr"):  # A table may have such a name too.
        implied = None
    return chosen or implied or "kaldi"


def _open_output(
    outputs: Outputs, output: str, index: str | None, format: str, binary: bool, is_table: bool
) -> WriteStatistics:
    toolkit = _TOOLKIT_FORMATS.get(format)
    if toolkit and is_table:
        raise UsageError(f"{toolkit.title} holds only global statistics", "Name an archive.")
    writer: TableWriter
    if is_table or (not toolkit and output.lower().endswith(".npy")):
        writer = open_writer(outputs, output, index, kind=CMVN_ARCHIVE_FILE)
    elif index is not None or not (is_archive(output) or format == "espnet"):
        raise UsageError(
            "global statistics are one matrix with no key, so they go in no table or index",
            "Name a plain file, x.json, x.npz, x.mvn or x.npy, or give --utt2spk.",
        )
    elif toolkit:
        return _open_toolkit_file(outputs, output, format)
    else:
        writer = SingleValueWriter(outputs, output)
    if not binary:
        writer.prefer_text()
    return writer.write


def _open_toolkit_file(outputs: Outputs, output: str, format: str) -> WriteStatistics:
    sink = outputs.archive(output, _TOOLKIT_FORMATS[format].file_kind)

    def write(totals: list[tuple[str, Array]]) -> None:
        [(_, statistics)] = totals
        sink.write(encode_global_statistics(statistics, format))

    return write
