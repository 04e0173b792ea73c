"""From AUDIO and the lists that go with it to utterances, checked as far as can be without audio.

Reading has two steps. `CorpusLists.chunks` parses AUDIO and joins the segments to their recordings.
`CorpusLists.located` then looks for each file, and adds transcripts, speakers and VTLN warps.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from featkit._audio.segments import SEGMENT_FORM, Segment, read_segments, with_recording_constraints
from featkit._audio.sources import AudioSource, locate_plain_files
from featkit._columns import Columns, column
from featkit._corpus.forms import read_utterances
from featkit._corpus.live import LiveAudio
from featkit._corpus.reading import ReadingContext, refused_source
from featkit._corpus.side_lists import VtlnWarps
from featkit._corpus.utterances import (
    Annotations,
    Utterance,
    UtteranceChunk,
    in_chunks,
    segments_of_all,
)
from featkit._errors import DataError, JobError, UsageError, raise_unless_skippable, with_location
from featkit._io.file_types import content_type_of, open_and_peek
from featkit._io.inputs import display_name
from featkit._io.specifiers import ReadSpecifier, parse_rspecifier
from featkit._io.text import KeyedList
from featkit._options.job import NO_COLUMN, ManifestOptions
from featkit._tables.access import TableAccess
from featkit._tables.lists import KeyIndex, SpeakerMap

UNLISTED_RECORDING = AudioSource("")  # the source of a segment whose recording is not in AUDIO

_AUDIO_ROOT_HINT = (
    "If the audio is elsewhere, give --audio-root DIR, or for absolute paths OLD=NEW."
)

OnBadUtterance = Callable[[str, DataError], object]  # with its key
# A source with its kind and size, or why it has none. None is a command that `inspect` skips.
_Lookup = AudioSource | DataError | None


class UnusableUtterance(DataError):
    """The recording is valid, but this utterance cannot be made from it.

    The message starts with a verb, as in "has no channel 2", and the key is put in front of it.
    """


class ErrorLocator(NamedTuple):
    """Knows the names of a corpus's lists, and so can say where an utterance came from."""

    audio: str
    segments: str  # empty unless the segments are in a list of their own
    is_copy: bool = False  # AUDIO was copied, so the names of its entries would mean nothing.

    def blame(self, utterance: Utterance, error: DataError) -> DataError:
        """Put the list, the line and the key in front of the error.

        The line is that of the segment if its times are at fault, and else that of the recording.
        """
        key, source, segment = utterance.key, utterance.source, utterance.segment
        segment_place = f"{self.segments or self.audio}:{segment.line}: {key}" if segment else ""
        if source.fault:  # The message has the recording's place already.
            return with_location(error, segment_place) if self.segments else error
        is_unusable = isinstance(error, UnusableUtterance)
        if is_unusable and segment and segment.line:
            return DataError(f"{segment_place} {error.message}", error.hint)
        line = segment.line if segment and not self.segments else source.line
        place = f"{self.audio}:{line}: " if line else ""
        recording = f" in {segment.recording}" if segment and self.segments else ""
        is_inside_copy = self.is_copy and source.kind in ("entry", "member", "packed")
        name = self.audio if is_inside_copy else source
        cause = f"it {error.message}" if is_unusable else error.message
        kind = JobError if isinstance(error, JobError) else DataError
        return kind(f"{place}{key}{recording}: {name}: {cause}", error.hint)

    def unknown_recording(self, utterance: Utterance) -> DataError:
        cause = f"is cut from {utterance.recording}, not in {self.audio}"
        return self.blame(utterance, UnusableUtterance(cause))


class AnnotationRequest(NamedTuple):
    """What a job needs to know about its utterances, besides their audio."""

    # Lists by key. They take precedence over a manifest's columns.
    vtln_map: str = ""
    utt2spk: str = ""
    text: str = ""
    notes: bool = False  # whether to read transcripts and speakers at all
    needs_text: bool = False  # whether an utterance without a transcript is bad
    cuts: bool = False  # whether to keep the other fields of lhotse's cuts
    uses_text: bool = True  # False if the notes are wanted only for their speakers


class Annotator:
    """Carries out an `AnnotationRequest`. It is false if there is nothing to add or to check."""

    def __init__(
        self, request: AnnotationRequest, access: TableAccess, options: ManifestOptions
    ) -> None:
        inputs, problems = access.inputs, access.problems
        self._request = request
        # A column that the user names must have a value for every utterance.
        self._needs_text = request.needs_text or options.text_column not in ("", NO_COLUMN)
        self._speaker_column = "" if options.speaker_column == NO_COLUMN else options.speaker_column
        self._speakers = self._warps = self._texts = None
        if request.utt2spk:
            self._speakers = SpeakerMap(request.utt2spk, inputs, problems)
        if request.vtln_map:
            self._warps = VtlnWarps(request.vtln_map, self._speakers, inputs, problems)
        if request.text:
            name = parse_rspecifier(request.text).name
            self._texts = KeyIndex(name, inputs, problems, "KEY [WORDS]")

    def __bool__(self) -> bool:
        request = self._request
        has_lists = request.vtln_map or request.utt2spk or request.text
        return bool(has_lists or (request.notes and (self._needs_text or self._speaker_column)))

    def added(self, utterance: Utterance, audio_name: str) -> Utterance:
        """The utterance with its warp and its annotations. Raises `DataError` if it lacks one."""
        key = utterance.key
        warp = self._warps.factor(key) if self._warps else None
        if not self._request.notes:
            return utterance._replace(warp=warp)
        notes = utterance.notes or Annotations()
        if self._speakers:
            notes = notes._replace(speaker=self._speakers.of(key), by_channel=None)
        if self._texts is not None:
            if key not in self._texts:
                raise DataError(f"{key}: it has no text in {self._texts.name}")
            notes = notes._replace(text=self._texts[key], by_channel=None)
        if self._speaker_column and notes.speaker is None and not notes.by_channel:
            name = self._speaker_column
            raise DataError(f"{key}: it has no {name}, the --speaker-column, in {audio_name}")
        if self._needs_text and notes.text is None:
            hint = "Name its column with --text-column, or a list of KEY WORDS with --text."
            raise DataError(f"{key}: it has no text in {audio_name}", hint)
        return utterance._replace(warp=warp, notes=notes)


class CorpusLists:
    """Reads AUDIO and its lists, once. Malformed lines are added to `access.problems`.

    If `audio` is a copy of a stream, errors name the `original` instead. With `jobs` of 1, the
    reading keeps to one core.
    """

    is_for_parts = False  # If set, each file comes with the stamp that a part's record needs.

    def __init__(
        self,
        audio: ReadSpecifier,
        segments: str | None,
        access: TableAccess,
        options: ManifestOptions,
        annotations: AnnotationRequest,
        original: str | None = None,
        jobs: int | None = None,
    ) -> None:
        if "" in (audio.name, segments):
            raise UsageError("AUDIO or --segments is an empty name", "Is a variable not set?")
        self._audio = audio
        self._segments = parse_rspecifier(segments).name if segments else None
        self._access = access
        self._annotator = Annotator(annotations, access, options)
        self.locator = ErrorLocator(
            audio=display_name(original or audio.name),
            segments=display_name(self._segments or ""),
            is_copy=bool(original and original != audio.name),
        )
        self._reading = ReadingContext(
            access.inputs,
            access.problems,
            options,
            access.gate,
            audio_name=self.locator.audio,
            is_copy=self.locator.is_copy,
            wants_notes=annotations.notes,
            wants_cuts=annotations.cuts,
            may_use_second_core=jobs != 1,
            uses_text=annotations.notes and annotations.uses_text and not annotations.text,
        )
        self.other_files = self._reading.other_files
        self.dialect = self._reading.dialect
        self.searches = self._reading.searches

    def __iter__(self) -> Iterator[Utterance]:
        return itertools.chain.from_iterable(self.chunks())

    def chunks(self) -> Iterator[UtteranceChunk]:
        """The utterances in order. Their files have not been looked for yet."""
        if self._segments is None:
            return self._read_audio()
        return self._joined(self._read_audio(), self._read_segments(self._segments))

    def _read_audio(self) -> Iterator[UtteranceChunk]:
        if isinstance(self._audio.name, LiveAudio):
            yield from in_chunks(self._audio.name.utterances(self._reading))
        else:
            yield from read_utterances(self._audio, self._reading)
        self._reading.report_skipped_rows()

    def start(
        self, wrap: Callable[[Iterator[UtteranceChunk]], Iterator[UtteranceChunk]] = iter
    ) -> tuple[bool, Iterator[UtteranceChunk]]:
        """Start reading for a job. Returns whether the input is a stream, and its `chunks`.

        A stream brings its audio along, as an archive on a pipe does. The job should take it as it
        comes, and not list it first. `wrap` may watch the chunks, from the very first on.
        """
        self._reading.may_stream = self._segments is None
        chunks = _started(wrap(self.chunks()))
        if self._reading.is_streaming_audio and self._segments is None:
            return True, self._until_first_problem(chunks)
        return False, chunks

    def _until_first_problem(self, chunks: Iterable[UtteranceChunk]) -> Iterator[UtteranceChunk]:
        for chunk in chunks:
            self._access.problems.raise_if_any()
            yield chunk
        self._access.problems.raise_if_any()

    def _read_segments(self, name: str) -> Iterator[UtteranceChunk]:
        """Read Kaldi's segments file or lhotse's supervisions, as utterances with no source yet."""
        inputs, problems = self._access.inputs, self._access.problems
        with open_and_peek(name, inputs) as file:
            if content_type_of(file.head) == "json":
                from featkit._corpus.manifests.readers import (
                    read_supervisions,  # Most jobs do without.
                )

                yield from in_chunks(read_supervisions(file, self._reading.for_another_list()))
                return
            lines = KeyedList(f"ark:{name}", SEGMENT_FORM, inputs, problems, file.stream)
            for segments in read_segments(lines):
                sources = [UNLISTED_RECORDING] * len(segments)
                yield Columns(Utterance, column(segments, Segment.key), sources, segments)

    def _joined(
        self, recordings: Iterator[UtteranceChunk], cuts: Iterable[UtteranceChunk]
    ) -> Iterator[UtteranceChunk]:
        """Give each segment the source of its recording."""
        lines: Iterable[Utterance] = itertools.chain.from_iterable(_started(recordings))
        if self._reading.is_streaming_audio:  # Keep only the audio that some segment needs.
            cuts = list(cuts)
            needed = {cut.recording for chunk in cuts for cut in chunk}
            lines = (line for line in lines if line.key in needed)
        sources: dict[str, AudioSource] = {}
        manifest_lines: dict[str, Utterance] = {}
        for line in lines:
            sources[line.key] = line.source
            if line.segment:
                sources[line.key] = line.source._replace(line=line.segment.line)
                manifest_lines[line.key] = line
        for chunk in cuts:
            names = column(segments_of_all(chunk) or (), Segment.recording)
            chunk = _with_sources(chunk, [sources.get(name, UNLISTED_RECORDING) for name in names])
            if manifest_lines:
                chunk = [_on_manifest_line(cut, manifest_lines.get(cut.recording)) for cut in chunk]
            yield chunk

    def located(
        self, chunks: Iterable[UtteranceChunk], on_bad: OnBadUtterance | None
    ) -> Iterator[UtteranceChunk]:
        """Look for each utterance's file, and annotate it. Unused recordings are not looked for.

        A bad utterance is given to `on_bad` and left out. With no `on_bad` it keeps its place, and
        fails when it is opened.
        """
        # A manifest may have as many recordings as lines, so only the last few are remembered.
        look_up = functools.lru_cache(maxsize=None if self._segments else 256)(self._look_up)
        guard = self._access.inputs.guard
        for chunk in chunks:
            sources = column(chunk, Utterance.source)
            found: Sequence[_Lookup]
            if self._segments:
                found = _once_for_each_object(look_up, list(sources))
            else:
                found = locate_plain_files(sources, guard, self.is_for_parts)
                found = found or [look_up(source) for source in sources]
            are_all_found = isinstance(found, Columns) or set(map(type, found)) == {AudioSource}
            if are_all_found and not self._annotator:
                yield _with_sources(chunk, found)
            elif valid := list(self._annotated(chunk, found, on_bad)):
                yield valid

    def _annotated(
        self, chunk: UtteranceChunk, found: Sequence[_Lookup], on_bad: OnBadUtterance | None
    ) -> Iterator[Utterance]:
        for utterance, source in zip(chunk, found, strict=True):
            if source is None:
                continue
            try:
                if utterance.source == UNLISTED_RECORDING:
                    raise self.locator.unknown_recording(utterance)
                if isinstance(source, DataError):
                    raise self.locator.blame(utterance, source)
                valid = self._annotator.added(utterance._replace(source=source), self.locator.audio)
            except DataError as error:
                raise_unless_skippable(error)
                if on_bad:
                    on_bad(utterance.key, error)
                else:
                    yield Utterance(utterance.key, refused_source(error.message, error.hint))
            else:
                yield valid

    def _look_up(self, source: AudioSource) -> _Lookup:
        if source == UNLISTED_RECORDING:
            return DataError("it is not listed")
        try:
            source = source.located(self._access.inputs.guard, self.is_for_parts)
        except DataError as error:
            if self._reading.is_manifest and error.message.startswith("No such"):
                error.hint = _AUDIO_ROOT_HINT
            return raise_unless_skippable(error)
        if source.name == "-":
            self._access.inputs.take_stdin()
        for part in source.parts or [source]:
            if part.kind == "command":
                line = f":{source.line}" if source.line else ""
                if not self._reading.may_run(f"{self.locator.audio}{line}", part):
                    return None
        return source


def _started(chunks: Iterator[UtteranceChunk]) -> Iterator[UtteranceChunk]:
    """The same chunks, with the first already read. By then the input's form is known."""
    return itertools.chain(list(itertools.islice(chunks, 1)), chunks)


def _with_sources(chunk: UtteranceChunk, sources: Sequence[_Lookup]) -> UtteranceChunk:
    return Columns(
        Utterance,
        key=column(chunk, Utterance.key),
        source=sources,
        segment=column(chunk, Utterance.segment),
        notes=column(chunk, Utterance.notes),
    )


def _once_for_each_object(
    look_up: Callable[[AudioSource], _Lookup], sources: list[AudioSource]
) -> list[_Lookup]:
    """The segments of a recording share one source, and its `id` is far quicker than its hash."""
    distinct = dict(zip(map(id, sources), sources, strict=True))
    found = {identity: look_up(source) for identity, source in distinct.items()}
    return list(map(found.__getitem__, map(id, sources)))


def _on_manifest_line(cut: Utterance, line: Utterance | None) -> Utterance:
    """Pass on to a segment what a manifest says about its recording, which is on this `line`."""
    recording = line.segment if line else None
    if not (line and cut.segment and recording and recording.constraints):
        return cut
    if recording.start:
        cause = f"{recording.key} is itself only a stretch of a recording"
        return cut._replace(source=refused_source(cause, "Give whole recordings as AUDIO."))
    segment = with_recording_constraints(cut.segment, recording.constraints)
    if segment.channel is None and not (segment.constraints and segment.constraints.chosen):
        segment = segment._replace(channel=recording.channel)
    recording_fields = (line.notes and line.notes.cut) or {}
    if cut.notes and cut.notes.cut and "recording" in recording_fields:
        cut.notes.cut["recording"] = recording_fields["recording"]
    return cut._replace(segment=segment)
