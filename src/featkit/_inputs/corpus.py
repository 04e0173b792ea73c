"""From AUDIO and its lists to utterances, checked as far as they can be before any work."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from featkit._audio.sources import Source, plain_files
from featkit._columns import Columns, columns
from featkit._errors import DataError, JobError, UsageError, located, skippable
from featkit._inputs.extras import Extras, Wanted
from featkit._inputs.forms import read_audio
from featkit._inputs.options import ManifestOptions
from featkit._inputs.reading import Reading, refused
from featkit._inputs.segments import SEGMENT_FORM, Segment, on_recording, read_segments
from featkit._inputs.utterances import Chunk, Utterance, in_chunks
from featkit._streams.contents import kind_of, look_into
from featkit._streams.inputs import display_name
from featkit._streams.lines import KeyedList
from featkit._streams.names import ReadSpecifier, parse_read
from featkit._tables.access import Access

UNKNOWN = Source("")  # of a segment whose recording is not listed

_GIVE_ROOT = "If the audio is elsewhere, give --audio-root DIR, or for absolute paths OLD=NEW."


class Unfit(DataError):
    """The recording is sound, but this utterance cannot be made from it. It starts with a verb."""


class Places(NamedTuple):
    """The names of the lists, for errors."""

    audio: str
    segments: str  # nothing, if any segments are AUDIO's own
    is_copy: bool = False  # Then the names of the sources would mean nothing to the user.

    def blame(self, utterance: Utterance[Source], error: DataError) -> DataError:
        """The error, with its place in front."""
        key, source, segment, *_ = utterance
        place = f"{self.segments or self.audio}:{segment.line}: {key}" if segment else ""
        if source.fault:
            return located(error, place) if self.segments else error
        if isinstance(error, Unfit) and segment and segment.line:
            return DataError(f"{place} {error.message}", error.hint)
        line = segment.line if segment and not self.segments else source.line
        place = f"{self.audio}:{line}: " if line else ""
        within = f" in {segment.recording}" if segment and self.segments else ""
        cause = f"it {error.message}" if isinstance(error, Unfit) else error.message
        kind = JobError if isinstance(error, JobError) else DataError
        is_hidden = self.is_copy and source.kind in ("entry", "member", "packed")
        return kind(
            f"{place}{key}{within}: {self.audio if is_hidden else source}: {cause}", error.hint
        )

    def unknown_recording(self, utterance: Utterance[Source]) -> DataError:
        return self.blame(
            utterance, Unfit(f"is cut from {utterance.recording}, not in {self.audio}")
        )


class Corpus:
    """Its lists can be read once. Their problems go to those of `access`.

    If `audio` is a copy, errors name its `original`.
    """

    is_for_parts = False  # Then its files come with the stamps that the parts' records need.

    def __init__(
        self,
        audio: ReadSpecifier,
        segments: str | None,
        access: Access,
        options: ManifestOptions,
        wanted: Wanted,
        original: str | None = None,
    ) -> None:
        if "" in (audio.name, segments):
            raise UsageError("AUDIO or --segments is an empty name", "Is a variable not set?")
        self._audio, self._segments, self._access = audio, segments, access
        self._extras = Extras(wanted, access, options)
        names = original or audio.name, parse_read(segments or "").name
        self.places = Places(display_name(names[0]), display_name(names[1]), names[0] != audio.name)
        self._reading = Reading(
            *(access.inputs, access.problems, options, access.gate),
            *(self.places.audio, self.places.is_copy, wanted.notes, wanted.cuts),
        )
        self.other_files, self.searches = self._reading.other_files, self._reading.searches

    def chunks(self) -> Iterator[Chunk]:
        recordings = read_audio(self._audio, self._reading)
        return self._cut(recordings) if self._segments else recordings

    def start(
        self, through: Callable[[Any], Iterator[Chunk]] = iter
    ) -> tuple[bool, Iterator[Chunk]]:
        """The chunks, after whether they are a stream: one that brings its audio along is not read
        ahead of the work."""
        self._reading.may_stream = not self._segments
        first = list(itertools.islice(chunks := through(self.chunks()), 1))
        is_stream = bool(self._reading.brings_audio and not self._segments)
        chunks = itertools.chain(first, chunks)
        return is_stream, self._without_problems(chunks) if is_stream else chunks

    def _without_problems(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            self._access.problems.refuse_any()
            yield chunk
        self._access.problems.refuse_any()

    def _cut(self, recordings: Iterator[Chunk]) -> Iterator[Chunk]:
        cuts: Iterable[Chunk] = self._read_segments(parse_read(self._segments or "").name)
        first = list(itertools.islice(recordings, 1))
        lines = itertools.chain(*first, itertools.chain.from_iterable(recordings))
        if self._reading.brings_audio:  # Only what is needed of it is kept.
            cuts = list(cuts)
            wanted = {cut.recording for chunk in cuts for cut in chunk}
            lines = itertools.chain(line for line in lines if line.key in wanted)
        sources, described = {}, {}
        for key, source, segment, _, notes in lines:
            sources[key] = source._replace(line=segment.line) if segment else source
            if segment:
                described[key] = segment, notes
        for chunk in cuts:
            keys, _, segments, _, notes_of_cuts = columns(chunk)
            found = [sources.get(name, UNKNOWN) for name in columns(segments)[1]]
            chunk = Columns(Utterance, keys, found, segments, [None] * len(keys), notes_of_cuts)
            yield [_on(x, *described.get(x.recording, ())) for x in chunk] if described else chunk

    def _read_segments(self, name: str) -> Iterator[Chunk]:
        inputs, problems = self._access.inputs, self._access.problems
        with look_into(name, inputs) as file:
            if kind_of(file.head) == "json":
                from featkit._inputs.manifests import of_supervisions

                yield from in_chunks(of_supervisions(file, self._reading.anew()))
                return
            listed = KeyedList(f"ark:{name}", SEGMENT_FORM, inputs, problems, file.stream)
            for chunk in read_segments(listed):
                yield Columns(Utterance, columns(chunk)[0], [UNKNOWN] * len(chunk), chunk)

    def __iter__(self) -> Iterator[Utterance[Source]]:
        return itertools.chain.from_iterable(self.chunks())

    def located(
        self, chunks: Iterable[Chunk], on_bad: Callable[[str, DataError], object] | None
    ) -> Iterator[Chunk]:
        """Those whose files are there, with their extras. Unused recordings are not looked for.

        With no `on_bad` the others keep their places, and fail when they are opened.
        """
        # A manifest may have as many recordings as lines, and names each of them again.
        locate = functools.lru_cache(maxsize=None if self._segments else 256)(self._locate)
        for chunk in chunks:
            keys, sources, segments, _, notes = columns(chunk)
            if self._segments:
                sources = list(sources)  # The segments of a recording share one object, as a rule.
                once = {
                    n: locate(x)
                    for n, x in dict(zip(map(id, sources), sources, strict=True)).items()
                }
                found: Sequence[Any] = list(map(once.__getitem__, map(id, sources)))
            else:
                found = plain_files(sources, self._access.inputs.guard, self.is_for_parts)
                found = found or [*map(locate, sources)]
            if not self._extras and (
                isinstance(found, Columns) or set(map(type, found)) == {Source}
            ):
                yield Columns(Utterance, keys, found, segments, [None] * len(keys), notes)
            elif sound := list(self._sound(zip(chunk, found, strict=True), on_bad)):
                yield sound

    def _sound(
        self, found: Iterable[Any], on_bad: Callable[..., object] | None
    ) -> Iterator[Utterance[Source]]:
        for utterance, source in found:
            if source is None:
                continue
            try:
                if utterance.source == UNKNOWN:
                    raise self.places.unknown_recording(utterance)
                if isinstance(source, DataError):
                    raise self.places.blame(utterance, source)
                utterance = self._extras.added(utterance._replace(source=source), self.places.audio)
            except DataError as error:
                if on_bad:
                    on_bad(utterance.key, skippable(error))
                else:
                    yield Utterance(utterance.key, refused(skippable(error).message, error.hint))
            else:
                yield utterance

    def _locate(self, source: Source) -> Source | DataError | None:
        """None for a command that a survey passes over."""
        if source == UNKNOWN:
            return DataError("it is not listed")
        try:
            source = source.located(self._access.inputs.guard, self.is_for_parts)
        except DataError as error:
            if self._reading.is_manifest and error.message.startswith("No such"):
                error.hint = _GIVE_ROOT
            return skippable(error)
        if source.name == "-":
            self._access.inputs.take_stdin()
        for part in source.parts or [source]:
            if part.kind == "command":
                line = f":{source.line}" if source.line else ""
                if not self._reading.may_run(f"{self.places.audio}{line}", part):
                    return None
        return source


def _on(
    cut: Utterance[Source], recording: Segment | None = None, notes: Any = None
) -> Utterance[Source]:
    """A segment of a recording that is a line of a manifest."""
    if not (cut.segment and recording and recording.terms):
        return cut
    if recording.start:
        cause = f"{recording.key} is itself only a stretch of a recording"
        return cut._replace(source=refused(cause, "Give whole recordings as AUDIO."))
    segment = on_recording(cut.segment, recording.terms)
    if segment.channel is None and not (segment.terms and segment.terms.chosen):
        segment = segment._replace(channel=recording.channel)
    if cut.notes and cut.notes.cut and notes and notes.cut and "recording" in notes.cut:
        cut.notes.cut["recording"] = notes.cut["recording"]
    return cut._replace(segment=segment)
