"""From the AUDIO argument and its lists to utterances, checked as far as can be before any work."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from featkit._audio.archive import read_archive
from featkit._audio.base import BadAudio
from featkit._audio.opening import STREAM_MAGIC
from featkit._audio.sources import Kind, Source
from featkit._commands.ledger import Ledger
from featkit._commands.settings import InputOptions
from featkit._errors import DataError, JobError, UsageError
from featkit._inputs.folders import find_audio, keyed_by_stem
from featkit._inputs.segments import SEGMENT_FORM, Segment, read_segments
from featkit._inputs.warps import Warps
from featkit._streams.extensions import AUDIO_EXTENSIONS
from featkit._streams.inputs import NO_COMMANDS, Inputs, display_name
from featkit._streams.lines import KeyedList, Problems
from featkit._streams.names import ReadSpecifier, from_bytes, parse_read
from featkit._streams.spool import Spool

UNKNOWN = Source("")  # of a segment whose recording is not listed


class Utterance(NamedTuple):
    key: str
    source: Source
    segment: Segment | None = None
    warp: float | None = None

    @property
    def recording(self) -> str:
        return self.segment.recording if self.segment else self.key


class Places(NamedTuple):
    """The names of the lists, for errors."""

    audio: str
    segments: str

    def fault(self, utterance: Utterance, error: DataError) -> DataError:
        """The error of a recording, with its place in front."""
        source = utterance.source
        place = f"{self.audio}:{source.line}: " if source.line else ""
        within = f" in {utterance.segment.recording}" if utterance.segment else ""
        return DataError(f"{place}{utterance.key}{within}: {source}: {error.message}", error.hint)

    def segment_fault(self, segment: Segment, cause: str, hint: str = "") -> DataError:
        return DataError(f"{self.segments}:{segment.line}: {segment.key} {cause}", hint)

    def unknown_recording(self, segment: Segment) -> DataError:
        return self.segment_fault(segment, f"is cut from {segment.recording}, not in {self.audio}")


def shared_sources(utterances: Iterable[Utterance]) -> dict[Source, int]:
    """The sources with several utterances, and how many, in the order of their first use."""
    uses = Counter(utterance.source for utterance in utterances if utterance.segment)
    return {source: count for source, count in uses.items() if count > 1}


class Corpus:
    """Reads the lists. Once screened, it iterates over the utterances to do."""

    def __init__(
        self,
        audio: ReadSpecifier,
        segments: str | None,
        options: InputOptions,
        inputs: Inputs,
        spool: Spool,
        ledger: Ledger,
        allow_commands: bool,
        problems: Problems | None = None,
    ) -> None:
        self._inputs, self._spool, self._ledger = inputs, spool, ledger
        self._allow_commands = allow_commands
        self._name = display_name(audio.name)
        self.places = Places(self._name, display_name(parse_read(segments or "").name))
        self._problems = problems or Problems()
        self._warps = Warps(options.vtln_map, options.utt2spk, inputs, self._problems)
        self._missing: dict[Source, BadAudio | None] = {}
        self.listed: list[Utterance] = []
        self._streamed: Iterable[Utterance] = ()

        if "" in (audio.name, segments):
            raise UsageError("AUDIO or --segments is an empty name", "Is a variable not set?")
        cuts = self._read_segments(segments) if segments else None
        form = audio.kind or _form_of(audio.name)
        if form == "ark" and cuts is None:
            self._streamed = self._stream(audio.name)
            return
        sources = self._read_sources(form, audio.name, cuts)
        if cuts is None:
            self.listed = [Utterance(key, source) for key, source in sources.items()]
        else:
            self.listed = [Utterance(c.key, sources.get(c.recording, UNKNOWN), c) for c in cuts]
        ledger.total = len(self.listed)

    def __iter__(self) -> Iterator[Utterance]:
        return iter(self.listed or self._streamed)

    def _read_segments(self, name: str) -> list[Segment]:
        return list(read_segments(KeyedList(name, SEGMENT_FORM, self._inputs, self._problems)))

    def _read_sources(self, form: str, name: str, cuts: list[Segment] | None) -> dict[str, Source]:
        if form == "scp":
            file = KeyedList(f"scp:{name}", "KEY AUDIO", self._inputs, self._problems)
            return {key: Source(rest, line) for line, key, rest in file}
        if form == "ark":
            wanted = {cut.recording for cut in cuts or ()}
            sources = {}
            for key, source in self._entries(name):
                if key in wanted:
                    sources[key] = source
                elif source.tape:
                    source.tape.close()
            return sources
        paths = [from_bytes(os.fsencode(name))] if form == "file" else list(find_audio(name))
        if not paths:
            listed = os.path.join(name, "wav.scp")
            hint = f"Did you mean {listed}?" if os.path.exists(listed) else ""
            raise DataError(f"there are no audio files in {name}", hint)
        return {key: Source(path) for key, path in keyed_by_stem(paths, self._problems)}

    def _entries(self, name: str) -> Iterator[tuple[str, Source]]:
        seen = set()
        with self._inputs.open(name) as stream:
            for key, tape in read_archive(stream, self._name, self._spool):
                if key in seen:
                    self._problems.add(
                        f"{self._name}: {key} comes twice", "Keys must be unique.", key
                    )
                    self._problems.refuse_any()
                    continue
                seen.add(key)
                yield key, Source(self._name, tape=tape)
            if not seen:
                hint = "Look for an error in the program that wrote it."
                raise DataError(f"{self._name} is empty", hint)

    def _stream(self, name: str) -> Iterator[Utterance]:
        for key, source in self._entries(name):
            checked = self._check(Utterance(key, source))
            if isinstance(checked, Utterance):
                yield checked
            else:
                self._ledger.bad([(key, checked)])

    def screen(self, known: Iterable[tuple[str, DataError]] = ()) -> None:
        """Move what cannot be done from `listed` to the ledger, with the `known` faults."""
        good, bad = [], list(known)
        for utterance in self.listed:
            checked = self._check(utterance)
            if isinstance(checked, Utterance):
                good.append(checked)
            else:
                bad.append((utterance.key, checked))
        if self._problems.count and len(bad) > self._ledger.allowance():
            for _, error in bad:
                self._problems.add(error.message, error.hint)
        self._problems.refuse_any()
        self._ledger.bad(bad)
        self.listed = good

    def _check(self, utterance: Utterance) -> Utterance | DataError:
        key, source, segment, _ = utterance
        if segment and source is UNKNOWN:
            return self.places.unknown_recording(segment)
        if segment and source not in self._missing:
            self._missing[source] = self._locate(source)
        if missing := self._missing[source] if segment else self._locate(source):
            return self.places.fault(utterance, missing)
        if not self._warps.in_use:
            return utterance
        try:
            return utterance._replace(warp=self._warps.factor(key))
        except DataError as error:
            return error

    def _locate(self, source: Source) -> BadAudio | None:
        if source.kind is Kind.COMMAND and not self._allow_commands:
            raise JobError(f"{self._name}:{source.line}: {source} is a command", NO_COMMANDS)
        if source.name == "-":
            self._inputs.take_stdin()
        try:
            source.locate(self._inputs.guard)
        except BadAudio as error:
            return error.with_traceback(None)
        return None


def _form_of(name: str) -> str:
    """What a name with no specifier is: a folder, a file of audio, an ark or an scp."""
    if os.path.isdir(name):
        return "folder"
    extension = os.path.splitext(name)[1].lower()
    if extension in AUDIO_EXTENSIONS:
        return "file"
    if extension == ".ark":
        return "ark"
    if extension != ".scp" and os.path.isfile(name):
        with contextlib.suppress(OSError), open(name, "rb") as file:
            head = file.read(1024)
            if head.startswith(STREAM_MAGIC) and (b"\0" in head or head.startswith(b"NIST_1A\n")):
                return "file"
    return "scp"
