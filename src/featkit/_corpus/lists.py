"""What other lists add to an utterance: its warp, its transcript and its speaker."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from featkit._audio.segments import SEGMENT_FORM, Segment, read_segments, with_recording_constraints
from featkit._audio.sources import AudioSource, locate_plain_files
from featkit._columns import Columns, columns_of
from featkit._corpus.forms import read_utterances
from featkit._corpus.reading import ReadingContext, refused_source
from featkit._corpus.side_lists import VtlnWarps
from featkit._corpus.utterances import Annotations, Utterance, UtteranceChunk, in_chunks
from featkit._errors import DataError, JobError, UsageError, raise_unless_skippable, with_location
from featkit._io.file_types import content_type_of, open_and_peek
from featkit._io.inputs import display_name
from featkit._io.specifiers import ReadSpecifier, parse_rspecifier
from featkit._io.text import KeyedList
from featkit._options.job import NO_COLUMN, ManifestOptions
from featkit._tables.access import TableAccess
from featkit._tables.lists import SpeakerMap


class AnnotationRequest(NamedTuple):
    """The lists to add, which beat a manifest, and what the job does with the notes."""

    vtln_map: str = ""
    utt2spk: str = ""
    text: str = ""
    notes: bool = False
    needs_text: bool = False
    cuts: bool = False


class Annotator:
    """It is false if it would neither add nor check anything."""

    def __init__(
        self, wanted: AnnotationRequest, access: TableAccess, options: ManifestOptions
    ) -> None:
        self._wanted, lists = wanted, (access.inputs, access.problems)
        # Every utterance must have a column that is named.
        self._text_column, self._speaker_column = (
            "" if name == NO_COLUMN else name
            for name in (options.text_column, options.speaker_column)
        )
        self._speakers = SpeakerMap(wanted.utt2spk, *lists) if wanted.utt2spk else None
        self._warps = (
            VtlnWarps(wanted.vtln_map, self._speakers, *lists) if wanted.vtln_map else None
        )
        self._texts = None
        if wanted.text:
            from featkit._tables.lists import KeyIndex

            self._texts = KeyIndex(parse_rspecifier(wanted.text).name, *lists, "KEY [WORDS]")

    def __bool__(self) -> bool:
        wanted = self._wanted
        checks_notes = wanted.needs_text or self._text_column or self._speaker_column
        return bool(
            wanted.vtln_map or wanted.utt2spk or wanted.text or (wanted.notes and checks_notes)
        )

    def added(self, utterance: Utterance[AudioSource], audio_name: str) -> Utterance[AudioSource]:
        key, notes = utterance.key, utterance.notes or Annotations()
        warp = self._warps.factor(key) if self._warps else None
        if not self._wanted.notes:
            return utterance._replace(warp=warp)
        if self._speakers:
            notes = notes._replace(speaker=self._speakers.of(key), by_channel=None)
        if self._texts is not None:
            if key not in self._texts:
                raise DataError(f"{key}: it has no text in {self._texts.name}")
            notes = notes._replace(text=self._texts[key], by_channel=None)
        if notes.speaker is None and not notes.by_channel and (name := self._speaker_column):
            raise DataError(f"{key}: it has no {name}, the --speaker-column, in {audio_name}")
        if notes.text is None and (self._wanted.needs_text or self._text_column):
            hint = "Name its column with --text-column, or a list of KEY WORDS with --text."
            raise DataError(f"{key}: it has no text in {audio_name}", hint)
        return utterance._replace(warp=warp, notes=notes)


# MERGED: From AUDIO and its lists to utterances, checked as far as they can be before any work.


UNLISTED_RECORDING = AudioSource("")  # of a segment whose recording is not listed

_GIVE_ROOT = "If the audio is elsewhere, give --audio-root DIR, or for absolute paths OLD=NEW."


class UnusableUtterance(DataError):
    """The recording is sound, but this utterance cannot be made from it. It starts with a verb."""


class ErrorLocator(NamedTuple):
    """The names of the lists, for errors."""

    audio: str
    segments: str  # nothing, if any segments are AUDIO's own
    is_copy: bool = False  # Then the names of the sources would mean nothing to the user.

    def blame(self, utterance: Utterance[AudioSource], error: DataError) -> DataError:
        """The error, with its place in front."""
        key, source, segment, *_ = utterance
        place = f"{self.segments or self.audio}:{segment.line}: {key}" if segment else ""
        if source.fault:
            return with_location(error, place) if self.segments else error
        if isinstance(error, UnusableUtterance) and segment and segment.line:
            return DataError(f"{place} {error.message}", error.hint)
        line = segment.line if segment and not self.segments else source.line
        place = f"{self.audio}:{line}: " if line else ""
        within = f" in {segment.recording}" if segment and self.segments else ""
        cause = f"it {error.message}" if isinstance(error, UnusableUtterance) else error.message
        kind = JobError if isinstance(error, JobError) else DataError
        is_hidden = self.is_copy and source.kind in ("entry", "member", "packed")
        return kind(
            f"{place}{key}{within}: {self.audio if is_hidden else source}: {cause}", error.hint
        )

    def unknown_recording(self, utterance: Utterance[AudioSource]) -> DataError:
        return self.blame(
            utterance, UnusableUtterance(f"is cut from {utterance.recording}, not in {self.audio}")
        )


class CorpusLists:
    """Its lists can be read once. Their problems go to those of `access`.

    If `audio` is a copy, errors name its `original`.
    """

    is_for_parts = False  # Then its files come with the stamps that the parts' records need.

    def __init__(
        self,
        audio: ReadSpecifier,
        segments: str | None,
        access: TableAccess,
        options: ManifestOptions,
        wanted: AnnotationRequest,
        original: str | None = None,
    ) -> None:
        if "" in (audio.name, segments):
            raise UsageError("AUDIO or --segments is an empty name", "Is a variable not set?")
        self._audio, self._segments, self._access = audio, segments, access
        self._extras = Annotator(wanted, access, options)
        names = original or audio.name, parse_rspecifier(segments or "").name
        self.places = ErrorLocator(
            display_name(names[0]), display_name(names[1]), names[0] != audio.name
        )
        self._reading = ReadingContext(
            *(access.inputs, access.problems, options, access.gate),
            *(self.places.audio, self.places.is_copy, wanted.notes, wanted.cuts),
        )
        self.other_files, self.searches = self._reading.other_files, self._reading.searches

    def chunks(self) -> Iterator[UtteranceChunk]:
        recordings = read_utterances(self._audio, self._reading)
        return self._cut(recordings) if self._segments else recordings

    def start(
        self, through: Callable[[Any], Iterator[UtteranceChunk]] = iter
    ) -> tuple[bool, Iterator[UtteranceChunk]]:
        """The chunks, after whether they are a stream: one that brings its audio along is not read
        ahead of the work."""
        self._reading.may_stream = not self._segments
        first = list(itertools.islice(chunks := through(self.chunks()), 1))
        is_stream = bool(self._reading.is_streaming_audio and not self._segments)
        chunks = itertools.chain(first, chunks)
        return is_stream, self._without_problems(chunks) if is_stream else chunks

    def _without_problems(self, chunks: Iterable[UtteranceChunk]) -> Iterator[UtteranceChunk]:
        for chunk in chunks:
            self._access.problems.raise_if_any()
            yield chunk
        self._access.problems.raise_if_any()

    def _cut(self, recordings: Iterator[UtteranceChunk]) -> Iterator[UtteranceChunk]:
        cuts: Iterable[UtteranceChunk] = self._read_segments(
            parse_rspecifier(self._segments or "").name
        )
        first = list(itertools.islice(recordings, 1))
        lines = itertools.chain(*first, itertools.chain.from_iterable(recordings))
        if self._reading.is_streaming_audio:  # Only what is needed of it is kept.
            cuts = list(cuts)
            wanted = {cut.recording for chunk in cuts for cut in chunk}
            lines = itertools.chain(line for line in lines if line.key in wanted)
        sources, with_frame_facts = {}, {}
        for key, source, segment, _, notes in lines:
            sources[key] = source._replace(line=segment.line) if segment else source
            if segment:
                with_frame_facts[key] = segment, notes
        for chunk in cuts:
            keys, _, segments, _, notes_of_cuts = columns_of(chunk)
            found = [sources.get(name, UNLISTED_RECORDING) for name in columns_of(segments)[1]]
            chunk = Columns(Utterance, keys, found, segments, [None] * len(keys), notes_of_cuts)
            yield (
                [_on(x, *with_frame_facts.get(x.recording, ())) for x in chunk]
                if with_frame_facts
                else chunk
            )

    def _read_segments(self, name: str) -> Iterator[UtteranceChunk]:
        inputs, problems = self._access.inputs, self._access.problems
        with open_and_peek(name, inputs) as file:
            if content_type_of(file.head) == "json":
                from featkit._corpus.manifests import read_supervisions

                yield from in_chunks(read_supervisions(file, self._reading.for_another_list()))
                return
            listed = KeyedList(f"ark:{name}", SEGMENT_FORM, inputs, problems, file.stream)
            for chunk in read_segments(listed):
                yield Columns(
                    Utterance, columns_of(chunk)[0], [UNLISTED_RECORDING] * len(chunk), chunk
                )

    def __iter__(self) -> Iterator[Utterance[AudioSource]]:
        return itertools.chain.from_iterable(self.chunks())

    def located(
        self, chunks: Iterable[UtteranceChunk], on_bad: Callable[[str, DataError], object] | None
    ) -> Iterator[UtteranceChunk]:
        """Those whose files are there, with their extras. Unused recordings are not looked for.

        With no `on_bad` the others keep their places, and fail when they are opened.
        """
        # A manifest may have as many recordings as lines, and names each of them again.
        locate = functools.lru_cache(maxsize=None if self._segments else 256)(self._locate)
        for chunk in chunks:
            keys, sources, segments, _, notes = columns_of(chunk)
            if self._segments:
                sources = list(sources)  # The segments of a recording share one object, as a rule.
                once = {
                    n: locate(x)
                    for n, x in dict(zip(map(id, sources), sources, strict=True)).items()
                }
                found: Sequence[Any] = list(map(once.__getitem__, map(id, sources)))
            else:
                found = locate_plain_files(sources, self._access.inputs.guard, self.is_for_parts)
                found = found or [*map(locate, sources)]
            if not self._extras and (
                isinstance(found, Columns) or set(map(type, found)) == {AudioSource}
            ):
                yield Columns(Utterance, keys, found, segments, [None] * len(keys), notes)
            elif sound := list(self._sound(zip(chunk, found, strict=True), on_bad)):
                yield sound

    def _sound(
        self, found: Iterable[Any], on_bad: Callable[..., object] | None
    ) -> Iterator[Utterance[AudioSource]]:
        for utterance, source in found:
            if source is None:
                continue
            try:
                if utterance.source == UNLISTED_RECORDING:
                    raise self.places.unknown_recording(utterance)
                if isinstance(source, DataError):
                    raise self.places.blame(utterance, source)
                utterance = self._extras.added(utterance._replace(source=source), self.places.audio)
            except DataError as error:
                if on_bad:
                    on_bad(utterance.key, raise_unless_skippable(error))
                else:
                    yield Utterance(
                        utterance.key,
                        refused_source(raise_unless_skippable(error).message, error.hint),
                    )
            else:
                yield utterance

    def _locate(self, source: AudioSource) -> AudioSource | DataError | None:
        """None for a command that a survey passes over."""
        if source == UNLISTED_RECORDING:
            return DataError("it is not listed")
        try:
            source = source.located(self._access.inputs.guard, self.is_for_parts)
        except DataError as error:
            if self._reading.is_manifest and error.message.startswith("No such"):
                error.hint = _GIVE_ROOT
            return raise_unless_skippable(error)
        if source.name == "-":
            self._access.inputs.take_stdin()
        for part in source.parts or [source]:
            if part.kind == "command":
                line = f":{source.line}" if source.line else ""
                if not self._reading.may_run(f"{self.places.audio}{line}", part):
                    return None
        return source


def _on(
    cut: Utterance[AudioSource], recording: Segment | None = None, notes: Any = None
) -> Utterance[AudioSource]:
    """A segment of a recording that is a line of a manifest."""
    if not (cut.segment and recording and recording.constraints):
        return cut
    if recording.start:
        cause = f"{recording.key} is itself only a stretch of a recording"
        return cut._replace(source=refused_source(cause, "Give whole recordings as AUDIO."))
    segment = with_recording_constraints(cut.segment, recording.constraints)
    if segment.channel is None and not (segment.constraints and segment.constraints.chosen):
        segment = segment._replace(channel=recording.channel)
    if cut.notes and cut.notes.cut and notes and notes.cut and "recording" in notes.cut:
        cut.notes.cut["recording"] = notes.cut["recording"]
    return cut._replace(segment=segment)
