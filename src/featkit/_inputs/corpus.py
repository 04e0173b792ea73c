"""From AUDIO and its lists to utterances, checked as far as they can be before any work."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from featkit._audio.sources import Source, plain_files
from featkit._columns import Columns, columns
from featkit._errors import DataError, JobError, UsageError, skippable
from featkit._inputs.forms import FORMS, form_of, is_stream
from featkit._inputs.segments import SEGMENT_FORM, read_segments
from featkit._inputs.utterances import Chunk, Utterance
from featkit._inputs.warps import Warps
from featkit._streams.inputs import NO_COMMANDS, display_name
from featkit._streams.lines import KeyedList
from featkit._streams.names import ReadSpecifier, parse_read
from featkit._tables.access import Access

UNKNOWN = Source("")  # of a segment whose recording is not listed


class Unfit(DataError):
    """The recording is sound, but this utterance cannot be made from it. It starts with a verb."""


class Places(NamedTuple):
    """The names of the lists, for errors."""

    audio: str
    segments: str
    is_copy: bool = False  # Then the names of the sources would mean nothing to the user.

    def blame(self, utterance: Utterance[Source], error: DataError) -> DataError:
        """The error, with its place in front."""
        key, source, segment, _ = utterance
        if isinstance(error, Unfit) and segment:
            return DataError(f"{self.segments}:{segment.line}: {key} {error.message}", error.hint)
        place = f"{self.audio}:{source.line}: " if source.line else ""
        within = f" in {segment.recording}" if segment else ""
        cause = f"it {error.message}" if isinstance(error, Unfit) else error.message
        kind = JobError if isinstance(error, JobError) else DataError
        return kind(
            f"{place}{key}{within}: {self.audio if self.is_copy else source}: {cause}", error.hint
        )

    def unknown_recording(self, utterance: Utterance[Source]) -> DataError:
        return self.blame(
            utterance, Unfit(f"is cut from {utterance.recording}, not in {self.audio}")
        )


class Corpus:
    """Iterating reads the lists. Their problems go to those of `access`.

    If `audio` is a copy, errors name its `original`.
    """

    def __init__(
        self,
        audio: ReadSpecifier,
        segments: str | None,
        warp_lists: tuple[str, str],
        access: Access,
        original: str | None = None,
    ) -> None:
        if "" in (audio.name, segments):
            raise UsageError("AUDIO or --segments is an empty name", "Is a variable not set?")
        self._name, self._form, self._segments = audio.name, form_of(audio), segments
        self._warps = Warps(*warp_lists, access.inputs, access.problems) if warp_lists[0] else None
        self._access = access
        names = original or audio.name, parse_read(segments or "").name
        self.places = Places(display_name(names[0]), display_name(names[1]), names[0] != audio.name)
        self._brings_audio = self._form == "ark" and is_stream(audio.name)
        self.is_stream = self._brings_audio and not segments  # It cannot be read ahead of the work.

    def chunks(self) -> Iterator[Chunk]:
        inputs, problems = self._access.inputs, self._access.problems
        recordings = FORMS[self._form](self._name, self.places.audio, inputs, problems)
        if not self._segments:
            yield from recordings
            return
        cuts: Iterable[Any] = read_segments(
            KeyedList(self._segments, SEGMENT_FORM, inputs, problems)
        )
        if self._brings_audio:  # Only what is needed of it is kept.
            cuts = list(cuts)
            wanted = {cut.recording for chunk in cuts for cut in chunk}
            recordings = (chunk for chunk in recordings if chunk[0].key in wanted)
        sources = {x.key: x.source for chunk in recordings for x in chunk}
        for chunk in cuts:
            keys, names, *_ = columns(chunk)
            yield Columns(Utterance, keys, [sources.get(name, UNKNOWN) for name in names], chunk)

    def __iter__(self) -> Iterator[Utterance[Source]]:
        return itertools.chain.from_iterable(self.chunks())

    def located(
        self, chunks: Iterable[Chunk], on_bad: Callable[[str, DataError], object]
    ) -> Iterator[Chunk]:
        """Those whose files are there, with their warps. Unused recordings are not looked for."""
        recordings: dict[str, Source | DataError] = {}
        for chunk in chunks:
            keys, sources, segments, _ = columns(chunk)
            if self._segments:
                names = columns(segments)[1]
                for name, source in dict(zip(names, sources, strict=True)).items():
                    recordings[name] = recordings.get(name) or self._locate(source)
                found: Sequence[Any] = [recordings[name] for name in names]
            else:
                found = plain_files(sources, self._access.inputs.guard) or [
                    *map(self._locate, sources)
                ]
            if not self._warps and (
                isinstance(found, Columns) or set(map(type, found)) == {Source}
            ):
                yield Columns(Utterance, keys, found, segments)
            elif sound := list(self._sound(zip(chunk, found, strict=True), on_bad)):
                yield sound

    def _sound(
        self, found: Iterable[Any], on_bad: Callable[..., object]
    ) -> Iterator[Utterance[Source]]:
        for utterance, source in found:
            try:
                if utterance.source is UNKNOWN:
                    raise self.places.unknown_recording(utterance)
                if isinstance(source, DataError):
                    raise self.places.blame(utterance, source)
                warp = self._warps.factor(utterance.key) if self._warps else None
            except DataError as error:
                on_bad(utterance.key, error.with_traceback(None))
            else:
                yield utterance._replace(source=source, warp=warp)

    def _locate(self, source: Source) -> Source | DataError:
        if source is UNKNOWN:
            return DataError("it is not listed")
        try:
            source = source.located(self._access.inputs.guard)
        except DataError as error:
            return skippable(error)
        if source.kind == "command" and not self._access.policy.allow_commands:
            raise JobError(f"{self.places.audio}:{source.line}: {source} is a command", NO_COMMANDS)
        if source.name == "-":
            self._access.inputs.take_stdin()
        return source
