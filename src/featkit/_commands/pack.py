"""What `pack` returns."""

import functools
import itertools
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from featkit._commands.audio_or_features import audio_in, settings_for
from featkit._commands.extract import feed_features, summary_of
from featkit._commands.pack_records import PackOutput
from featkit._corpus.joined_table import JoinedTable, text_and_labels_of_data_dir
from featkit._corpus.lists import AnnotationRequest, CorpusLists
from featkit._corpus.utterances import Utterance
from featkit._corpus.variants import Variants
from featkit._engines.dither import utterance_seed
from featkit._errors import DataError, Filtered, JobError, UsageError
from featkit._extraction.provenance import (
    FromAudio,
    FromTable,
    after_slicing,
    differing_option,
    recorded_settings,
    refuse_mixed_front_ends,
    stored_provenance,
)
from featkit._extraction.written_lists import one_line
from featkit._frontend.recorded import RecordedFrontEnd
from featkit._frontend.resolver import FrontEndOptions, Request, named_front_end
from featkit._frontend.settings import ExtractionSettings, JobOptions, OutputOptions
from featkit._frontend.stored import as_recorded
from featkit._io.archives import key_problem
from featkit._io.inputs import Inputs
from featkit._io.sinks import reporting_write_errors, write_at
from featkit._io.specifiers import PathName, optional_name, parse_rspecifier
from featkit._io.stores import FileHandle, read_chunks
from featkit._job.summaries import Summary, TableSummary
from featkit._options.declare import as_flag, pop_fields
from featkit._options.job import ManifestOptions
from featkit._options.keywords import also_takes
from featkit._rows import Array, Rows, map_rows
from featkit._run.output import Encoder, SideFiles, check
from featkit._run.pieces import line_of
from featkit._run.run import Result, Run
from featkit._run.tables import TableReader
from featkit._tables.access import TableAccess
from featkit._tables.formats.registry import ReadPolicy
from featkit._tables.frame_times import find_frame_rate
from featkit._tables.lists import (
    KeyIndex,
    holds_label_sequences,
    label_sequence_of,
    read_label_sequences,
)
from featkit._tables.pack_reader import PackCatalog
from featkit._tables.pack_writer import EncodedRecord, PackWriter
from featkit._tables.provenance import Provenance
from featkit._tables.readers import open_catalog
from featkit._tables.stored import as_float32, checked_cast
from featkit._tables.vocabulary import TokenScheme, Vocabulary
from featkit._tables.writer_base import TableWriter


@dataclass(frozen=True, kw_only=True)
class PackSummary(TableSummary):
    unknown_share: float | None = None  # of the tokens, if the vocabulary was given


@dataclass(frozen=True, kw_only=True)
class AudioPackSummary(Summary, PackSummary):
    pass


# MERGED: A pack straight from audio. Its bytes are those of `fbank` followed by `pack`.


def pack_audio(
    records: PackOutput,
    audio: tuple[str, str | None],
    request: Request,
    access: TableAccess,
    lists: Mapping[str, str | None],
    seed: int | None,
) -> AudioPackSummary:
    run, settings = records.run, settings_for("pack", request, records.run)
    if settings.inputs.chunk and lists["text"]:
        hint = "Drop any --text. For a data directory's own text, add --text-column none."
        raise UsageError("a transcript would not fit the pieces of --chunk", hint)
    variants, speakers = Variants(settings.inputs), lists["labels"]
    if (sequences := read_label_sequences(speakers, access.inputs, access.problems)) is not None:
        if variants.chunk or variants.prefixes:
            raise UsageError(
                f"the sequences of {sequences.name} would not fit what --chunk or --speed makes",
                "Compute the features first, label those, and pack them.",
            )
        records.has_label_sequences, speakers = True, None
    wanted = AnnotationRequest(settings.inputs.vtln_map, speakers or "", lists["text"] or "", True)
    corpus = CorpusLists(parse_rspecifier(audio[0]), audio[1], access, settings.manifests, wanted)
    if shuffler := None if seed is None else _Shuffler(records.writer, seed):
        records.write = shuffler.write
    records.remember(FromAudio(settings))
    backend = feed_features(run, corpus, settings, request, _Noted(records, variants, sequences))
    if shuffler:
        shuffler.finish()
    records.close(as_recorded(settings))
    summary = summary_of(run, settings, backend)
    return AudioPackSummary(**vars(summary), unknown_share=records.unknown_share)


class _Noted:
    """Gives the records their fields and their rows."""

    def __init__(self, records: PackOutput, variants: Variants, sequences: KeyIndex | None) -> None:
        self._sequences = sequences
        self._records, self._variants, self._rows = records, variants, itertools.count()
        self._first: tuple[str, dict[str, str]] | None = None
        self.take, self.take_long, records.row_of = records.take, records.take_long, self._row

    def prepare(self, results: list[Result]) -> None:
        for result in results:
            line, variant = line_of(result.utterance), self._variants.parse(result.utterance.key)[1]
            notes, result.extra = self._variants.notes_of(line, variant), {}
            if notes.text is not None:
                result.extra["text"] = one_line(notes.text)
            elif line.notes and line.notes.text:
                raise JobError(
                    f"the transcript of {line.key} would not fit the pieces of --chunk",
                    "Drop --chunk, or pack no text with --text-column none.",
                )
            if self._sequences is not None:
                try:
                    result.extra["label"] = label_sequence_of(self._sequences, line.key)
                except DataError as error:
                    result.value = error
            elif notes.speaker:
                result.extra["label"] = notes.speaker
        self._records.prepare([x for x in results if not isinstance(x.value, DataError)])

    def _row(self, result: Result) -> int:
        first, fields = self._first = self._first or (result.utterance.key, result.extra)
        for name in result.extra.keys() ^ fields.keys():
            keys = (first, result.utterance.key)[:: 1 if name in fields else -1]
            role, option = ("text", "--text") if name == "text" else ("speaker", "--labels")
            raise JobError(
                f"{keys[0]} has a {role}, but {keys[1]} has none",
                f"To keep no {role}s, give --{role}-column none. To leave out such utterances, "
                f"name that column and give --skip-bad. Or list all in {option}.",
            )
        return next(self._rows)


class _Shuffler:
    """Audio is read in its own order, so the records wait in a nameless file beside the pack."""

    def __init__(self, writer: PackWriter, seed: int) -> None:
        self._writer, self._seed = writer, seed
        self._folder, self._end = os.path.dirname(writer.path), 0
        self._waiting: list[tuple[int, str, int, int, str]] = []
        with reporting_write_errors(self._folder), tempfile.TemporaryFile(dir=self._folder) as file:
            self._file = FileHandle(os.dup(file.fileno()))

    def write(self, records: Iterable[tuple[int, str, EncodedRecord]]) -> None:
        for row, key, (members, size, facts) in records:
            self._waiting.append((row, key, self._end, size, facts))
            for chunk in members:
                with reporting_write_errors(self._folder):
                    write_at(self._file.descriptor, self._end, [chunk])
                self._end += len(chunk)

    def finish(self) -> None:
        self._file.size = self._end
        self._waiting.sort(key=lambda x: utterance_seed(self._seed, x[1]))
        for row, key, offset, size, facts in self._waiting:
            members = read_chunks(self._file, offset, size)
            self._writer.write([(row, key, EncodedRecord(members, size, facts))])


# MERGED: A pack from stored features, which are read in the shuffled order.


def pack_features(
    records: PackOutput,
    rows: JoinedTable,
    source: str,
    named: ExtractionSettings | None,
    provenance: Provenance | None,
    seed: int | None,
    *,
    has_captions: bool,
) -> None:
    def load(result: Result) -> Any:
        value, result.extra = rows.contents(result.utterance.source.row, result.origin)
        if not value.size or not value.ndim:
            raise DataError("it has no frames")
        if problem := key_problem(result.utterance.key):
            raise DataError(problem, "Rename it.")
        widths.add(value.shape[1:])
        return value if value.dtype.kind in "fc" else _as_loaded(value, result, run)

    run = records.run
    widths, order = set[tuple[int, ...]](), _screen(run, rows, has_captions=has_captions)
    if seed is not None:  # By a hash, which no version of NumPy changes.
        order.sort(key=lambda row: utterance_seed(seed, rows.key(row)))
    entries = (rows.entry(row)._replace(row=row) for row in order)
    run.feed((Utterance(x.key, x) for x in entries), TableReader(load), records)
    records.close(_front_end(source, named, provenance, widths, run.inputs))


def _as_loaded(integers: Array | Rows, result: Result, run: Run) -> Array | Rows:
    """What a dataset would make of them: a pack keeps no trace of their type or format."""
    floats = functools.partial(as_float32, is_pcm=result.origin.is_pcm, where=result.utterance.key)
    try:
        floats(np.empty(0, integers.dtype))
    except TypeError as error:
        run.warnings.once("cast", f"{error}. Such values are packed as they are, not scaled.")
        return map_rows(integers, functools.partial(checked_cast, dtype=np.float32), np.float32)
    return map_rows(integers, floats, np.float32)


def _screen(run: Run, rows: JoinedTable, *, has_captions: bool) -> list[int]:
    """The rows to write. What is known to be wrong is left out first, and together."""
    run.ledger.total = len(rows) + len(rows.faults) + len(rows.empty)
    missing = {} if has_captions else dict(rows.catalog.missing())
    run.leave_out(list((missing | dict(rows.faults)).items()))
    run.leave_out([(key, Filtered("it holds no frame")) for key in rows.empty])
    return [row for row in range(len(rows)) if not missing or rows.key(row) not in missing]


def _front_end(
    source: str,
    named: ExtractionSettings | None,
    provenance: Provenance | None,
    widths: set[tuple[int, ...]],
    inputs: Inputs,
) -> RecordedFrontEnd | None:
    """The one that is named, or else the source's own, as long as it fits the records."""
    own = (
        recorded_settings(provenance, source, inputs)
        if provenance and not provenance.changes
        else None
    )
    if named:
        if widths != {(named.features.columns,)}:
            found = " and ".join(sorted("x".join(map(str, width or "1")) for width in widths))
            cause = (
                f"that front end gives {named.features.columns} columns, and {source} has {found}"
            )
            raise UsageError(cause, "Name the one that these features came from.")
        if own and (option := differing_option(own.features, named.features)):
            raise UsageError(
                f"{source} records another front end than the one that is named, with another "
                f"{as_flag(option)}",
                "Name none, and the pack gets the recorded one.",
            )
        return as_recorded(named)
    return as_recorded(own) if own and widths == {(own.features.columns,)} else None


# MERGED: From a table, or audio, and its texts and labels to a pack.


_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) *([kmgt]?)b?", re.IGNORECASE)


class _Holds(TableWriter):
    """What a pack can store, for `check`."""

    takes_compression = True


@also_takes(OutputOptions, JobOptions, FrontEndOptions, without=("preset", "model", "config"))
def pack(
    source: PathName,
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
    device: str = "auto",
    backend: str = "auto",
    **flags: Any,
) -> PackSummary:
    """Do what `featkit pack` does. For audio, it takes the options of `extract_fbank`.

    >>> import featkit
    >>> _ = featkit.extract_fbank("clips", "feats.ark")
    >>> featkit.pack("feats.ark", "pack", dtype="float16").utterances
    4
    """
    source, options = os.fspath(source), OutputOptions(**pop_fields(flags, OutputOptions))
    check(options, _Holds)
    if (dtype := options.dtype or "float32") == "float64" or not options.binary:
        raise UsageError("a pack holds float32 or float16, in binary form", "Drop the flag.")
    tokens = zip(TokenScheme._fields, (unit, start_token, end_token, unknown_token), strict=True)
    asked = {name: value for name, value in tokens if value is not None}
    spelling = TokenScheme(**asked).checked()
    encoder = Encoder(options if options.compress else replace(options, dtype=dtype), True)
    origin: dict[str, Any] = {"preset": preset, "model": model, "config": config}
    request = Request(features, device=device, backend=backend, **origin, **flags)
    paths = {"text": text, "labels": labels, "captions": captions}
    lists = {name: optional_name(path) for name, path in paths.items()}
    with Run(request.flags) as run:
        writer = PackWriter(run.outputs, os.fspath(output), _bytes_of(shard_size))
        side_files = SideFiles(run.outputs, options)
        vocabulary = (
            None if vocab is None else Vocabulary.read(os.fspath(vocab), spelling, run.inputs)
        )
        records = PackOutput(run, writer, encoder, side_files, spelling, vocabulary)
        access = run.begin(source, trust_pickle=trust_pickle)
        own = {} if captions else text_and_labels_of_data_dir(source)
        if flags.get("text_column") == "none":
            own.pop("text", None)
        lists |= {name: path for name, path in own.items() if not lists[name]}
        # Only with a front end is a command run to see whether it sends audio.
        probe = access if request.given else TableAccess(ReadPolicy(), run.inputs, run.problems)
        of_audio = [name for name in request.given if name not in origin]
        manifests, shuffle_seed = ManifestOptions.picked(flags), seed if shuffle else None
        if audio := audio_in(source, optional_name(segments), of_audio, probe, manifests):
            if (captions, frame_rate) != (None, None):
                cause = "--captions and --frame-rate are for stored features"
                raise UsageError(f"{source} is audio, and {cause}", "Cut it with --segments.")
            if frame_shift is not None:
                request.add(frame_shift=frame_shift)
            return pack_audio(records, audio, request, access, lists, shuffle_seed)
        named = named_front_end(run.inputs, **origin)
        beside = source if captions is not None or options.write_utt2dur else ""
        front = as_recorded(named) if named else None
        catalog = open_catalog(source, access)
        refuse_mixed_front_ends(catalog, run.inputs)
        provenance = stored_provenance(catalog, source, run.inputs)
        rate = find_frame_rate(
            *(frame_rate, frame_shift, beside, run.inputs, front),
            provenance=provenance,
            assume=captions is None,
        )
        if captions is not None:
            provenance = after_slicing(provenance, source)
        records.remember(FromTable(provenance))
        side_files.frame_seconds = rate.seconds
        rows = JoinedTable(catalog, access, rate=rate, **lists)
        if rows.labels is not None:
            records.has_label_sequences = holds_label_sequences(rows.labels)
        elif isinstance(catalog, PackCatalog) and captions is None:
            records.has_label_sequences = catalog.has_label_sequences
        if isinstance(catalog, PackCatalog):  # Ids that a model may have learned stay as they are.
            records.label_ids = catalog.labels if labels is None else None
            if vocab is text is captions is None and (stored := catalog.vocabulary()):
                records.spelling = stored.spelling._replace(**asked)
                records.vocabulary = stored if records.spelling == stored.spelling else None
        pack_features(
            records, rows, source, named, provenance, shuffle_seed, has_captions=bool(captions)
        )
    return PackSummary(**run.counts(), unknown_share=records.unknown_share)


def _bytes_of(size: int | str) -> int:
    match = _SIZE.fullmatch(str(size).strip())
    if not match or float(match[1]) <= 0:
        raise UsageError(f"--shard-size cannot be '{size}'", "Write bytes, or 500M or 1G.")
    return int(float(match[1]) * 1000 ** " kmgt".index(match[2].lower() or " "))
