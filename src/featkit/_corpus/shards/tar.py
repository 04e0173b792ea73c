"""Tar shards, as WeNet and WebDataset have them: KEY.wav beside KEY.txt or KEY.json."""

import json
import os
from collections import deque
from collections.abc import Iterator

from featkit import _limits as limits
from featkit._audio.sources import AudioSource
from featkit._corpus.manifests.fields import ManifestColumns
from featkit._corpus.reading import ReadingContext, UnsupportedUtterance, made_key
from featkit._corpus.utterances import Annotations, Utterance
from featkit._errors import DataError, EntryError, JobError, with_location
from featkit._io import tar
from featkit._io.cursor import ByteCursor, StreamCursor
from featkit._io.file_types import AUDIO_EXTENSIONS, PeekedInput
from featkit._io.records import check_json_depth, describe_json_error
from featkit._io.specifiers import from_bytes
from featkit._io.spool import Spool
from featkit._io.stores import ByteStore, FileOpener, FileStore, store_crc32
from featkit._options.job import ManifestOptions

_BESIDE = (".txt", ".json")
# So many utterances wait for their notes, or so much of the audio that comes along.
_MOST_WAITING, _MOST_WAITING_BYTES = 100_000, 2**25


def utterances(
    file: PeekedInput, whole: AudioSource, reading: ReadingContext
) -> Iterator[Utterance[AudioSource]]:
    """`whole` is the shard as a source."""
    audio_name = reading.audio_name if reading.is_copy else str(whole)
    cursor: ByteCursor = StreamCursor(file.stream, reading.spool)
    if file.is_plain_file:
        cursor = ByteCursor(FileStore(FileOpener(), from_bytes(os.fsencode(file.name))))
    pairs = _Pairs(reading, audio_name)
    for member in tar.tar_members(cursor, audio_name):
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
            elif reading.is_new(key, audio_name):
                pairs.add(Utterance(key, _source(member, cursor, whole, reading)))
        except UnsupportedUtterance as objection:
            pairs.add(objection.of(key).at(audio_name))
        except DataError as error:
            if isinstance(error, JobError):
                raise
            raise EntryError(
                f"{audio_name}: {member.name}: {error.message}", error.hint, key
            ) from None
        yield from pairs.ready(key)
    yield from pairs.rest()


def _text_of(member: tar.TarMember, cursor: ByteCursor) -> bytes:
    if member.size > limits.RECORD_CHARACTERS:
        cause = f"it has {member.size} bytes, and the most for a text is {limits.RECORD_CHARACTERS}"
        raise DataError(cause, "Make the shard without it.")
    return cursor.read(member.size)


def _characters(notes: Annotations | None) -> int:
    return len(notes.text or "") + len(notes.speaker or "") if notes else 0


class _Pairs:
    """A member may be far from its notes, as tar keeps the order of a folder."""

    def __init__(self, reading: ReadingContext, audio_name: str) -> None:
        self._reading, self._shown, self._bytes = reading, audio_name, 0
        self._waiting, self._notes = deque[Utterance[AudioSource]](), dict[str, Annotations]()
        self._gone, self._beside = set[str](), dict[str, str]()
        self._characters = 0  # of the notes

    def add(self, utterance: Utterance[AudioSource]) -> None:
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
        before = self._notes.get(key, Annotations())
        self._notes[key] = _noted(before, extension, data, self._reading)
        self._characters += _characters(self._notes[key]) - _characters(before)

    def ready(self, current: str | None) -> Iterator[Utterance[AudioSource]]:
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

    def rest(self) -> Iterator[Utterance[AudioSource]]:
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
                yield (
                    UnsupportedUtterance(f"has a {extension} file, but no audio")
                    .of(key)
                    .at(self._shown)
                )


def _starts_as_audio(member: tar.TarMember, cursor: ByteCursor) -> bool:
    head = cursor.peek(min(member.size, 12))
    return head.startswith((b"fLaC", b"OggS", b"NIST_1A")) or head[:4] + head[8:] == b"RIFFWAVE"


def _source(
    member: tar.TarMember, cursor: ByteCursor, whole: AudioSource, reading: ReadingContext
) -> AudioSource:
    name, size = f"{whole.name}:{member.offset}", member.size
    if not member.is_file:
        hint = "Make the shard with tar --dereference --hard-dereference."
        raise UnsupportedUtterance("is a link or a sparse file", hint)
    if not size:
        raise UnsupportedUtterance("is empty")
    if not isinstance(cursor, StreamCursor):
        return AudioSource(name, 0, "member", size, whole.modified)
    if reading.is_streaming_audio:
        return AudioSource(whole.name, 0, "spooled", size, 0, cursor.take(size)[0])
    # A command has no time of change, and need not send the same again.
    stamp = store_crc32(cursor.take(size)[0]) if whole.kind == "command" else whole.modified
    return AudioSource(name, 0, "packed", size, stamp)


def _noted(notes: Annotations, extension: str, data: bytes, reading: ReadingContext) -> Annotations:
    """KEY.txt beats a text in KEY.json, unless a flag names that."""
    text = from_bytes(data).removeprefix("\ufeff").strip()
    if extension == ".txt":
        return notes if notes.text and reading.options.text_column else notes._replace(text=text)
    try:
        record = json.loads(text)
        check_json_depth(record, text)
    except (ValueError, RecursionError) as error:
        raise DataError(describe_json_error(error)) from None
    if not isinstance(record, dict):
        return notes
    found = ManifestColumns(record, reading.options, strict=False).notes(record)
    keeps_text = notes.text is not None and not reading.options.text_column
    return found._replace(text=notes.text) if keeps_text else found


def contents(
    file: PeekedInput, first: int, options: ManifestOptions, spool: Spool
) -> Iterator[tuple[int, ByteStore]]:
    """The offset and the data of each member from this offset on."""
    cursor = StreamCursor(file.stream, spool)
    for member in tar.tar_members(cursor, file.name):
        if member.offset >= first:
            try:
                yield member.offset, cursor.take(member.size)[0]
            except DataError as error:
                raise with_location(error, file.name) from None
