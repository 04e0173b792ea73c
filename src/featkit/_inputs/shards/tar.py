"""Tar shards, as WeNet and WebDataset have them: KEY.wav beside KEY.txt or KEY.json."""

import json
import os
from collections import deque
from collections.abc import Iterator

from featkit import _limits as limits
from featkit._audio.sources import Source
from featkit._errors import DataError, EntryError, JobError, located
from featkit._inputs.manifests.fields import Fields
from featkit._inputs.options import ManifestOptions
from featkit._inputs.reading import Objection, Reading, made_key
from featkit._inputs.utterances import Notes, Utterance
from featkit._streams import tar
from featkit._streams.contents import Opened
from featkit._streams.cursor import Cursor, StreamCursor
from featkit._streams.extensions import AUDIO_EXTENSIONS
from featkit._streams.names import from_bytes
from featkit._streams.records import check_depth, not_json
from featkit._streams.spool import Spool
from featkit._streams.stores import File, Files, Store, crc32

_BESIDE = (".txt", ".json")
# So many utterances wait for their notes, or so much of the audio that comes along.
_MOST_WAITING, _MOST_WAITING_BYTES = 100_000, 2**25


def utterances(file: Opened, whole: Source, reading: Reading) -> Iterator[Utterance[Source]]:
    """`whole` is the shard as a source."""
    shown = reading.shown if reading.is_copy else str(whole)
    cursor: Cursor = StreamCursor(file.stream, reading.spool)
    if file.is_plain_file:
        cursor = Cursor(File(Files(), from_bytes(os.fsencode(file.name))))
    pairs = _Pairs(reading, shown)
    for member in tar.members(cursor, shown):
        name, extension = os.path.splitext(member.name.removeprefix("./"))
        key, extension = made_key(name), extension.lower()
        try:
            if os.path.basename(name).startswith("._"):  # macOS keeps attributes in these.
                continue
            if extension in _BESIDE:
                data = _text_of(member, cursor) if reading.wants_notes else None
                pairs.add_notes(key, extension, data)
            elif extension not in AUDIO_EXTENSIONS and not _starts_as_audio(member, cursor):
                reading.other_files[extension] += 1
            elif reading.is_new(key, shown):
                pairs.add(Utterance(key, _source(member, cursor, whole, reading)))
        except Objection as objection:
            pairs.add(objection.of(key).at(shown))
        except DataError as error:
            if isinstance(error, JobError):
                raise
            raise EntryError(f"{shown}: {member.name}: {error.message}", error.hint, key) from None
        yield from pairs.ready(key)
    yield from pairs.rest()


def _text_of(member: tar.Member, cursor: Cursor) -> bytes:
    if member.size > limits.RECORD_CHARACTERS:
        cause = f"it has {member.size} bytes, and the most for a text is {limits.RECORD_CHARACTERS}"
        raise DataError(cause, "Make the shard without it.")
    return cursor.read(member.size)


def _characters(notes: Notes | None) -> int:
    return len(notes.text or "") + len(notes.speaker or "") if notes else 0


class _Pairs:
    """A member may be far from its notes, as tar keeps the order of a folder."""

    def __init__(self, reading: Reading, shown: str) -> None:
        self._reading, self._shown, self._bytes = reading, shown, 0
        self._waiting, self._notes = deque[Utterance[Source]](), dict[str, Notes]()
        self._gone, self._beside = set[str](), dict[str, str]()
        self._characters = 0  # of the notes

    def add(self, utterance: Utterance[Source]) -> None:
        self._waiting.append(utterance)
        self._bytes += utterance.source.size if utterance.source.spooled else 0

    def add_notes(self, key: str, extension: str, data: bytes | None) -> None:
        self._beside[key] = extension
        if data is None:
            return
        if key in self._gone:
            hint = "Make the shard with tar --sort=name, or give it as a file without gzip."
            raise DataError("it stands too far behind its audio", hint)
        if self._characters > limits.TAR_TEXT_CHARACTERS:
            cause = f"over {limits.TAR_TEXT_CHARACTERS} characters of text wait for their audio"
            raise DataError(cause, "Make the shard with tar --sort=name, or make smaller shards.")
        before = self._notes.get(key, Notes())
        self._notes[key] = _noted(before, extension, data, self._reading)
        self._characters += _characters(self._notes[key]) - _characters(before)

    def ready(self, current: str | None) -> Iterator[Utterance[Source]]:
        while self._waiting:
            key, source, *_ = self._waiting[0]
            has_room = (
                len(self._waiting) <= _MOST_WAITING
                and self._bytes <= _MOST_WAITING_BYTES
                and self._characters <= limits.TAR_TEXT_CHARACTERS
            )
            if self._reading.wants_notes and current and (has_room or key == current):
                return
            self._waiting.popleft()
            self._gone.add(key)
            self._bytes -= source.size if source.spooled else 0
            # WebDataset ends a key at its first dot, so that a.txt is also of a.clean.wav.
            shared = key.removesuffix("".join(key.rpartition("/")[2].partition(".")[1:]))
            self._gone.add(shared if shared in self._beside else key)
            self._characters -= _characters(self._notes.get(key))
            yield Utterance(key, source, None, None, self._notes.pop(key, self._notes.get(shared)))

    def rest(self) -> Iterator[Utterance[Source]]:
        yield from self.ready(None)
        if not self._gone:
            hint = "A shard has KEY.wav, or audio of another type, beside KEY.txt or KEY.json."
            raise DataError(f"there is no audio in {self._shown}", hint)
        # Only where others come in pairs is a text without audio a loss.
        is_paired = not self._gone.isdisjoint(self._beside)
        for key, extension in self._beside.items():
            if key not in self._gone and not is_paired:
                self._reading.other_files[extension] += 1
            elif key not in self._gone and self._reading.is_new(key, self._shown):
                yield Objection(f"has a {extension} file, but no audio").of(key).at(self._shown)


def _starts_as_audio(member: tar.Member, cursor: Cursor) -> bool:
    head = cursor.peek(min(member.size, 12))
    return head.startswith((b"fLaC", b"OggS", b"NIST_1A")) or head[:4] + head[8:] == b"RIFFWAVE"


def _source(member: tar.Member, cursor: Cursor, whole: Source, reading: Reading) -> Source:
    name, size = f"{whole.name}:{member.offset}", member.size
    if not member.is_file:
        hint = "Make the shard with tar --dereference --hard-dereference."
        raise Objection("is a link or a sparse file", hint)
    if not size:
        raise Objection("is empty")
    if not isinstance(cursor, StreamCursor):
        return Source(name, 0, "member", size, whole.modified)
    if reading.brings_audio:
        return Source(whole.name, 0, "spooled", size, 0, cursor.take(size)[0])
    # A command has no time of change, and need not send the same again.
    stamp = crc32(cursor.take(size)[0]) if whole.kind == "command" else whole.modified
    return Source(name, 0, "packed", size, stamp)


def _noted(notes: Notes, extension: str, data: bytes, reading: Reading) -> Notes:
    """KEY.txt beats a text in KEY.json, unless a flag names that."""
    text = from_bytes(data).removeprefix("\ufeff").strip()
    if extension == ".txt":
        return notes if notes.text and reading.options.text_column else notes._replace(text=text)
    try:
        record = json.loads(text)
        check_depth(record, text)
    except (ValueError, RecursionError) as error:
        raise DataError(not_json(error)) from None
    if not isinstance(record, dict):
        return notes
    found = Fields(record, reading.options, strict=False).notes(record)
    keeps_text = notes.text is not None and not reading.options.text_column
    return found._replace(text=notes.text) if keeps_text else found


def contents(
    file: Opened, first: int, options: ManifestOptions, spool: Spool
) -> Iterator[tuple[int, Store]]:
    """The offset and the data of each member from this offset on."""
    cursor = StreamCursor(file.stream, spool)
    for member in tar.members(cursor, file.name):
        if member.offset >= first:
            try:
                yield member.offset, cursor.take(member.size)[0]
            except DataError as error:
                raise located(error, file.name) from None
