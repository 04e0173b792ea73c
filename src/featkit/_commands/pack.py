"""`featkit pack`: from stored features or audio, and their texts and labels, to a pack.

This module finds the matrices and the fields that go with each, and `pack_output` writes them.
A pack of audio has the same bytes as `fbank` followed by `pack` would give.
"""

import functools
import os
import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from featkit._commands.audio_or_features import (
    PARTS_KEYWORDS,
    FeaturesOfAudio,
    FoundAudio,
    find_audio,
    resolve_for_audio,
)
from featkit._commands.pack_output import PackItem, PackOutput, check_pack_options
from featkit._corpus.joined_table import JoinedTable, text_and_labels_of_data_dir
from featkit._corpus.lists import AnnotationRequest
from featkit._corpus.live import AudioInput, audio_name
from featkit._corpus.utterances import one_line
from featkit._corpus.variants import Variants
from featkit._engines.dither import utterance_seed
from featkit._errors import DataError, Filtered, JobError, UsageError
from featkit._extraction.extractor import ComputedMatrix
from featkit._extraction.provenance import (
    after_slicing,
    differing_option,
    provenance_of,
    recorded_settings,
    refuse_mixed_front_ends,
    stored_provenance,
)
from featkit._frontend.recorded import as_recorded
from featkit._frontend.resolver import FrontEndOptions, named_front_end
from featkit._frontend.settings import ExtractionSettings
from featkit._io.archives import key_problem
from featkit._io.specifiers import PathName, optional_name
from featkit._job.job import Job
from featkit._job.summaries import Summary, TableSummary
from featkit._job.table_source import StoredMatrix, TableSource
from featkit._options.declare import as_flag, pop_fields
from featkit._options.job import NO_COLUMN, ExtractionJobOptions, ManifestOptions, OutputOptions
from featkit._options.keywords import also_takes
from featkit._rows import Array, Rows, map_rows
from featkit._tables.access import TableAccess
from featkit._tables.formats.base import ReadPolicy
from featkit._tables.frame_times import find_frame_rate
from featkit._tables.lists import (
    KeyIndex,
    holds_label_sequences,
    label_sequence_of,
    read_label_sequences,
)
from featkit._tables.pack_reader import PackCatalog
from featkit._tables.pack_writer import PackWriter
from featkit._tables.readers import open_catalog
from featkit._tables.stored import as_float32, checked_cast
from featkit._tables.vocabulary import TokenScheme, Vocabulary

# These keywords also apply to stored features, where they say what those came from.
_NAMES_OF_FRONT_END = "preset", "model", "config"
_SHARD_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) *([kmgt]?)b?", re.IGNORECASE)
_SIZE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


@dataclass(frozen=True, kw_only=True)
class PackSummary(TableSummary):
    """What `pack` wrote."""

    __module__ = "featkit"

    unknown_share: float | None = None  # of the tokens, if the vocabulary was not built here


@dataclass(frozen=True, kw_only=True)
class AudioPackSummary(Summary, PackSummary):
    """What `pack` wrote, when it computed the features too."""

    __module__ = "featkit"


@dataclass(frozen=True, kw_only=True)
class _PackInput:
    """IN, and the keywords of `pack` that say how to read it."""

    source: str
    text: str | None
    labels: str | None
    captions: str | None
    frame_rate: float | None
    frame_shift: float | None
    shuffle_seed: int | None  # None keeps the input's order.


@also_takes(
    OutputOptions,
    ExtractionJobOptions,
    FrontEndOptions,
    without=(*_NAMES_OF_FRONT_END, *PARTS_KEYWORDS),
)
def pack(
    source: AudioInput,
    output: PathName,
    *,
    text: PathName | None = None,
    labels: PathName | None = None,
    captions: PathName | None = None,
    frame_rate: float | None = None,
    frame_shift: float | None = None,
    preset: str | None = None,
    model: PathName | None = None,
    config: PathName | None = None,
    vocab: PathName | None = None,
    unit: str | None = None,
    start_token: str | None = None,
    end_token: str | None = None,
    unknown_token: str | None = None,
    shard_size: int | str = "1G",
    shuffle: bool = True,
    seed: int = 0,
    trust_pickle: bool = False,
    features: str | None = None,
    segments: PathName | None = None,
    **flags: Any,
) -> PackSummary:
    """Do what `featkit pack` does. For audio, it takes the options of `extract_fbank`.

    >>> import featkit
    >>> _ = featkit.extract_fbank("clips", "feats.ark")
    >>> featkit.pack("feats.ark", "pack", dtype="float16").utterances
    4
    """
    source = audio_name(source)
    options = OutputOptions(**pop_fields(flags, OutputOptions))
    check_pack_options(options)
    tokens = {"unit": unit, "start": start_token, "end": end_token, "unknown": unknown_token}
    token_options = {name: value for name, value in tokens.items() if value is not None}
    scheme = TokenScheme(**token_options).checked()
    job_options = ExtractionJobOptions.pop_from(flags)
    front_end = FrontEndOptions(features, preset=preset, model=model, config=config, **flags)
    given = _PackInput(
        source=source,
        text=optional_name(text),
        labels=optional_name(labels),
        captions=optional_name(captions),
        frame_rate=frame_rate,
        frame_shift=frame_shift,
        shuffle_seed=seed if shuffle else None,
    )

    with Job(job_options) as job:
        writer = PackWriter(job.outputs, os.fspath(output), _parse_shard_size(shard_size))
        packed = PackOutput(job, writer, options, scheme)
        if vocab is not None:
            packed.vocabulary = Vocabulary.read(os.fspath(vocab), scheme, job.inputs)

        access = job.begin(source, trust_pickle=trust_pickle)
        manifests = ManifestOptions.from_matching(flags)
        given = _with_lists_of_data_dir(given, manifests)
        computed = None
        if audio := _find_audio(source, optional_name(segments), front_end, access, manifests):
            settings = _resolve_for_audio(given, job, job_options, front_end)
            computed = _pack_audio(job, job_options, access, audio, settings, given, packed)
        else:
            access.columns = manifests
            named = named_front_end(job.inputs, preset=preset, model=model, config=config)
            stored_as = _pack_stored(job, access, given, named, token_options, packed)

    if computed:
        return AudioPackSummary(**vars(computed.summary()), unknown_share=packed.unknown_share)
    summary = replace(job.summary(), stored_features=stored_as)
    return PackSummary(**vars(summary), unknown_share=packed.unknown_share)


def _parse_shard_size(size: int | str) -> int:
    match = _SHARD_SIZE.fullmatch(str(size).strip())
    if not match or float(match[1]) <= 0:
        raise UsageError(f"--shard-size cannot be '{size}'", "Write bytes, or 500M or 1G.")
    number, unit = match.groups()
    return int(float(number) * _SIZE_UNITS[unit.lower()])


def _with_lists_of_data_dir(given: _PackInput, manifests: ManifestOptions) -> _PackInput:
    """Take the text and the speakers of a data directory, unless the user has named others."""
    if given.captions:
        return given
    lists = text_and_labels_of_data_dir(given.source)
    if "text" in lists and not given.text and manifests.text_column != NO_COLUMN:
        given = replace(given, text=lists["text"])
    if "labels" in lists and not given.labels:
        given = replace(given, labels=lists["labels"])
    return given


def _find_audio(
    source: str,
    segments: str | None,
    front_end: FrontEndOptions,
    access: TableAccess,
    manifests: ManifestOptions,
) -> FoundAudio | None:
    if not front_end.given:  # Only with a front end is a command run to see if it sends audio.
        access = TableAccess(ReadPolicy(), access.inputs, access.problems)
    audio_keywords = [name for name in front_end.given if name not in _NAMES_OF_FRONT_END]
    names_front_end = len(audio_keywords) < len(front_end.given)
    return find_audio(
        source, segments, audio_keywords, access, manifests, names_front_end=names_front_end
    )


# From audio


def _resolve_for_audio(
    given: _PackInput, job: Job, job_options: ExtractionJobOptions, front_end: FrontEndOptions
) -> ExtractionSettings:
    if given.captions is not None or given.frame_rate is not None:
        cause = f"{given.source} is audio, and --captions and --frame-rate are for stored features"
        raise UsageError(cause, "Cut it with --segments.")
    if given.frame_shift is not None:
        front_end = front_end.with_options(frame_shift=given.frame_shift)
    settings = resolve_for_audio("pack", job, job_options, front_end)
    if settings.inputs.chunk and given.text:
        hint = "Drop any --text. For a data directory's own text, add --text-column none."
        raise UsageError("a transcript would not fit the pieces of --chunk", hint)
    return settings


def _pack_audio(
    job: Job,
    job_options: ExtractionJobOptions,
    access: TableAccess,
    audio: FoundAudio,
    settings: ExtractionSettings,
    given: _PackInput,
    packed: PackOutput,
) -> FeaturesOfAudio:
    """Compute the features in the corpus's order. The records are shuffled afterwards."""
    variants = Variants(settings.inputs)
    # --labels holds a speaker for each key, or else a sequence of integers.
    sequences = read_label_sequences(given.labels, access.inputs, access.problems)
    if sequences is not None and (variants.chunk or variants.prefixes):
        raise UsageError(
            f"the sequences of {sequences.name} would not fit what --chunk or --speed makes",
            "Compute the features first, label those, and pack them.",
        )
    packed.has_label_sequences = sequences is not None
    annotations = AnnotationRequest(
        vtln_map=settings.inputs.vtln_map,
        utt2spk="" if packed.has_label_sequences else given.labels or "",
        text=given.text or "",
        notes=True,
    )
    if given.shuffle_seed is not None:
        packed.shuffle_at_close(given.shuffle_seed)
    packed.provenance = provenance_of(settings)

    computed = FeaturesOfAudio(job, job_options, access, audio, settings, annotations)
    with_fields = functools.partial(_item_of_computed, variants, sequences)
    first = None
    for batch in computed.map(lambda batch: packed.encode(batch.map(with_fields))):
        packed.write(batch)
        for encoded in batch:
            first = first or encoded.item
            _require_same_fields(first, encoded.item)
    packed.close(as_recorded(settings))
    return computed


def _item_of_computed(
    variants: Variants, sequences: KeyIndex | None, matrix: ComputedMatrix
) -> PackItem:
    line = matrix.clip.utterance
    notes = variants.notes_of(line, matrix.clip.variant)
    fields = {}
    if notes.text is not None:
        fields["text"] = one_line(notes.text)
    elif line.notes and line.notes.text:
        raise JobError(
            f"the transcript of {line.key} would not fit the pieces of --chunk",
            "Drop --chunk, or pack no text with --text-column none.",
        )
    if sequences is not None:
        fields["label"] = label_sequence_of(sequences, line.key)
    elif notes.speaker:
        fields["label"] = notes.speaker
    return PackItem(matrix.key, matrix.rows, matrix.facts, matrix, fields)


def _require_same_fields(first: PackItem, item: PackItem) -> None:
    """A manifest may give a text or a speaker for only some utterances. A pack cannot."""
    for field, role, flag in (("text", "text", "--text"), ("label", "speaker", "--labels")):
        if (field in first.fields) != (field in item.fields):
            having, lacking = (first, item) if field in first.fields else (item, first)
            raise JobError(
                f"{having.key} has a {role}, but {lacking.key} has none",
                f"To keep no {role}s, give --{role}-column none. To leave out such utterances, "
                f"name that column and give --skip-bad. Or list all in {flag}.",
            )


# From stored features


def _pack_stored(
    job: Job,
    access: TableAccess,
    given: _PackInput,
    named: ExtractionSettings | None,
    token_options: dict[str, str],
    packed: PackOutput,
) -> str:
    """Read the features in the shuffled order, and return the table's description.

    `named` is the front end that the user named.
    """
    source = given.source
    has_captions = given.captions is not None
    catalog = open_catalog(source, access)
    refuse_mixed_front_ends(catalog, job.inputs)
    provenance = stored_provenance(catalog, source, job.inputs)
    rate = find_frame_rate(
        given.frame_rate,
        given.frame_shift,
        # A frame_shift file beside the input is read only if the rate is needed.
        source if has_captions or packed.options.write_utt2dur else "",
        job.inputs,
        as_recorded(named) if named else None,
        provenance=provenance,
        assume=not has_captions,
    )
    packed.provenance = after_slicing(provenance, source) if has_captions else provenance
    packed.side_files.frame_seconds = rate.seconds

    table = JoinedTable(
        catalog, access, text=given.text, labels=given.labels, captions=given.captions, rate=rate
    )
    table.leave_out_rows_without_notes()
    if table.labels is not None:
        packed.has_label_sequences = holds_label_sequences(table.labels)
    if isinstance(catalog, PackCatalog):
        _keep_ids_of_pack(catalog, given, token_options, packed)

    rows = _usable_rows(job, table, has_captions=has_captions)
    if (seed := given.shuffle_seed) is not None:  # A hash, unlike NumPy's shuffle, never changes.
        rows.sort(key=lambda row: utterance_seed(seed, table.key(row)))
    entries = (table.entry(row)._replace(row=row) for row in rows)
    with_fields = functools.partial(_item_of_stored, job, table)
    frame_shapes = set()
    for batch in job.map(TableSource(entries), lambda batch: packed.encode(batch.map(with_fields))):
        packed.write(batch)
        frame_shapes |= {encoded.item.rows.shape[1:] for encoded in batch}

    recorded = None
    if packed.provenance and not packed.provenance.changes:
        recorded = recorded_settings(packed.provenance, source, job.inputs)
    settings = _front_end_of_stored(source, named, recorded, frame_shapes)
    packed.close(as_recorded(settings) if settings else None)
    return catalog.description


def _keep_ids_of_pack(
    catalog: PackCatalog, given: _PackInput, token_options: dict[str, str], packed: PackOutput
) -> None:
    """From one pack to another, ids that a model may have learned stay as they are."""
    if given.labels is None:
        packed.label_ids = catalog.labels
        if given.captions is None:
            packed.has_label_sequences = catalog.has_label_sequences
    keeps_text = given.text is None and given.captions is None
    if keeps_text and packed.vocabulary is None and (vocabulary := catalog.vocabulary()):
        packed.token_scheme = vocabulary.spelling._replace(**token_options)
        if packed.token_scheme == vocabulary.spelling:
            packed.vocabulary = vocabulary


def _usable_rows(job: Job, table: JoinedTable, *, has_captions: bool) -> list[int]:
    """The rows to write. Those that are known to be bad are left out first, and together."""
    job.ledger.total = len(table) + len(table.faults) + len(table.empty)
    missing = {} if has_captions else dict(table.catalog.missing())
    job.leave_out(list((missing | dict(table.faults)).items()))
    job.leave_out([(key, Filtered("it holds no frame")) for key in table.empty])
    return [row for row in range(len(table)) if not missing or table.key(row) not in missing]


def _item_of_stored(job: Job, table: JoinedTable, matrix: StoredMatrix) -> PackItem:
    rows, fields = table.contents(matrix.entry.row, matrix.stored)
    if not rows.size or not rows.ndim:
        raise DataError("it has no frames")
    if problem := key_problem(matrix.key):
        raise DataError(problem, "Rename it.")
    if table.catalog.has_notes and "text" in fields:  # as when it is packed from the audio
        fields["text"] = one_line(fields["text"])
    if rows.dtype.kind not in "fc":
        rows = _integers_as_floats(job, matrix, rows)
    return PackItem(matrix.key, rows, matrix.facts, matrix, fields, matrix.entry.row)


def _integers_as_floats(job: Job, matrix: StoredMatrix, integers: Array | Rows) -> Array | Rows:
    """Convert them as a dataset would, since a pack keeps no trace of their type or format."""
    convert = functools.partial(as_float32, is_pcm=matrix.stored.is_pcm, where=matrix.key)
    try:
        convert(np.empty(0, integers.dtype))
    except TypeError as error:
        job.warnings.once("cast", f"{error}. Such values are packed as they are, not scaled.")
        return map_rows(integers, functools.partial(checked_cast, dtype=np.float32), np.float32)
    return map_rows(integers, convert, np.float32)


def _front_end_of_stored(
    source: str,
    named: ExtractionSettings | None,
    recorded: ExtractionSettings | None,
    frame_shapes: set[tuple[int, ...]],
) -> ExtractionSettings | None:
    """The front end for the pack to record: the named one, or else the source's if it fits."""
    if not named:
        return recorded if recorded and frame_shapes == {(recorded.features.columns,)} else None
    columns = named.features.columns
    if frame_shapes != {(columns,)}:
        found = " and ".join(sorted("x".join(map(str, shape)) or "1" for shape in frame_shapes))
        cause = f"that front end gives {columns} columns, and {source} has {found}"
        raise UsageError(cause, "Name the one that these features came from.")
    if recorded and (option := differing_option(recorded.features, named.features)):
        raise UsageError(
            f"{source} records another front end than the one that is named, with another "
            f"{as_flag(option)}",
            "Name none, and the pack gets the recorded one.",
        )
    return named
