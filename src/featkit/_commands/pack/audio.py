"""A pack straight from audio. Its bytes are those of `fbank` followed by `pack`."""

import itertools
import os
import tempfile
from collections.abc import Iterable, Mapping

from featkit._commands.audio_or_features import settings_for
from featkit._commands.extract import feed_features, summary_of
from featkit._commands.pack.records import Records
from featkit._commands.pack.summaries import AudioPackSummary
from featkit._errors import DataError, JobError, UsageError
from featkit._features.dither import utterance_seed
from featkit._inputs.corpus import Corpus
from featkit._inputs.extras import Wanted
from featkit._run.front_ends import as_recorded
from featkit._run.lists import one_line
from featkit._run.origins import FromAudio
from featkit._run.pieces import line_of
from featkit._run.request import Request
from featkit._run.run import Result
from featkit._run.variants import Variants
from featkit._streams.names import parse_read
from featkit._streams.sinks import reporting, write_at
from featkit._streams.stores import Handle, read_chunks
from featkit._tables.access import Access
from featkit._tables.index import Index
from featkit._tables.label_sequences import sequence_of, sequences_in
from featkit._tables.packs.writer import PackWriter, Record


def pack_audio(
    records: Records,
    audio: tuple[str, str | None],
    request: Request,
    access: Access,
    lists: Mapping[str, str | None],
    seed: int | None,
) -> AudioPackSummary:
    run, settings = records.run, settings_for("pack", request, records.run)
    if settings.inputs.chunk and lists["text"]:
        hint = "Drop any --text. For a data directory's own text, add --text-column none."
        raise UsageError("a transcript would not fit the pieces of --chunk", hint)
    variants, speakers = Variants(settings.inputs), lists["labels"]
    if (sequences := sequences_in(speakers, access.inputs, access.problems)) is not None:
        if variants.chunk or variants.prefixes:
            raise UsageError(
                f"the sequences of {sequences.name} would not fit what --chunk or --speed makes",
                "Compute the features first, label those, and pack them.",
            )
        records.has_label_sequences, speakers = True, None
    wanted = Wanted(settings.inputs.vtln_map, speakers or "", lists["text"] or "", True)
    corpus = Corpus(parse_read(audio[0]), audio[1], access, settings.manifests, wanted)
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

    def __init__(self, records: Records, variants: Variants, sequences: Index | None) -> None:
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
                    result.extra["label"] = sequence_of(self._sequences, line.key)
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
        with reporting(self._folder), tempfile.TemporaryFile(dir=self._folder) as file:
            self._file = Handle(os.dup(file.fileno()))

    def write(self, records: Iterable[tuple[int, str, Record]]) -> None:
        for row, key, (members, size, facts) in records:
            self._waiting.append((row, key, self._end, size, facts))
            for chunk in members:
                with reporting(self._folder):
                    write_at(self._file.descriptor, self._end, [chunk])
                self._end += len(chunk)

    def finish(self) -> None:
        self._file.size = self._end
        self._waiting.sort(key=lambda x: utterance_seed(self._seed, x[1]))
        for row, key, offset, size, facts in self._waiting:
            members = read_chunks(self._file, offset, size)
            self._writer.write([(row, key, Record(members, size, facts))])
