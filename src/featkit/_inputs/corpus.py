"""From AUDIO and its lists to utterances, checked as far as they can be before any work."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from featkit._audio.sources import Source
from featkit._errors import DataError, JobError, UsageError, skippable
from featkit._inputs.forms import FORMS, form_of, is_stream
from featkit._inputs.segments import SEGMENT_FORM, Segment, read_segments
from featkit._inputs.utterances import Utterance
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

    def blame(self, utterance: Utterance[Source], error: DataError) -> DataError:
        """The error, with its place in front."""
        key, source, segment, _ = utterance
        if isinstance(error, Unfit) and segment:
            return DataError(f"{self.segments}:{segment.line}: {key} {error.message}", error.hint)
        place = f"{self.audio}:{source.line}: " if source.line else ""
        within = f" in {segment.recording}" if segment else ""
        cause = f"it {error.message}" if isinstance(error, Unfit) else error.message
        kind = JobError if isinstance(error, JobError) else DataError
        return kind(f"{place}{key}{within}: {source}: {cause}", error.hint)

    def unknown_recording(self, utterance: Utterance[Source]) -> DataError:
        return self.blame(
            utterance, Unfit(f"is cut from {utterance.recording}, not in {self.audio}")
        )


class Corpus:
    """Iterating reads the lists. Their problems go to those of `access`."""

    def __init__(
        self,
        audio: ReadSpecifier,
        segments: str | None,
        warp_lists: tuple[str, str],
        access: Access,
    ) -> None:
        if "" in (audio.name, segments):
            raise UsageError("AUDIO or --segments is an empty name", "Is a variable not set?")
        self._name, self._form, self._segments = audio.name, form_of(audio), segments
        self._warps = Warps(*warp_lists, access.inputs, access.problems) if warp_lists[0] else None
        self._access = access
        self.places = Places(
            display_name(audio.name), display_name(parse_read(segments or "").name)
        )
        self.brings_audio = self._form == "ark" and is_stream(audio.name)
        self.is_stream = self.brings_audio and not segments  # It cannot be read ahead of the work.

    def __iter__(self) -> Iterator[Utterance[Source]]:
        inputs, problems = self._access.inputs, self._access.problems
        sources = FORMS[self._form](self._name, inputs, problems)
        if not self._segments:
            return (Utterance(key, source) for key, source in sources)
        cuts: Iterable[Segment] = read_segments(
            KeyedList(self._segments, SEGMENT_FORM, inputs, problems)
        )
        if self.brings_audio:  # Only what is needed of it is kept.
            cuts = list(cuts)
            wanted = {cut.recording for cut in cuts}
            sources = (pair for pair in sources if pair[0] in wanted)
        find = dict(sources).get
        return (Utterance(cut.key, find(cut.recording, UNKNOWN), cut) for cut in cuts)

    def located(
        self, utterances: Iterable[Utterance[Source]], on_bad: Callable[[str, DataError], object]
    ) -> Iterator[Utterance[Source]]:
        """Those whose files are there, with their warps. Unused recordings are not looked for."""
        recordings: dict[str, Source | DataError] = {}
        for utterance in utterances:
            key, source, segment, _ = utterance
            if not segment:
                found = self._locate(source)
            elif source is UNKNOWN:
                on_bad(key, self.places.unknown_recording(utterance))
                continue
            elif not (found := recordings.get(segment.recording)):  # type: ignore[assignment]
                found = recordings[segment.recording] = self._locate(source)
            try:
                if isinstance(found, DataError):
                    raise self.places.blame(utterance, found)
                warp = self._warps.factor(key) if self._warps else None
            except DataError as error:
                on_bad(key, error.with_traceback(None))
            else:
                yield Utterance(key, found, segment, warp)

    def _locate(self, source: Source) -> Source | DataError:
        try:
            source = source.located(self._access.inputs.guard)
        except DataError as error:
            return skippable(error)
        if source.kind == "command" and not self._access.policy.allow_commands:
            raise JobError(f"{self.places.audio}:{source.line}: {source} is a command", NO_COMMANDS)
        if source.name == "-":
            self._access.inputs.take_stdin()
        return source
