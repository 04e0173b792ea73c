"""Tar shards, as WeNet and WebDataset have them: KEY.wav beside KEY.txt or KEY.json.

The audio of a plain tar file stays where it is, and is later read by range. That of a compressed
file or a command is either brought along as it streams by, or fetched in a second pass by
`contents`.
"""

import json
import os
from collections import deque
from collections.abc import Iterator

from featkit import _limits as limits
from featkit._audio.sources import AudioSource
from featkit._corpus.manifests.fields import ManifestColumns
from featkit._corpus.reading import ReadingContext, UnsupportedUtterance, key_from_text
from featkit._corpus.utterances import Annotations, Utterance, Utterances
from featkit._errors import DataError, EntryError, JobError, with_location
from featkit._io.cursor import ByteCursor, StreamCursor
from featkit._io.file_types import AUDIO_EXTENSIONS, PeekedInput
from featkit._io.records import check_json_depth, describe_json_error
from featkit._io.specifiers import from_bytes
from featkit._io.spool import Spool
from featkit._io.stores import ByteStore, FileOpener, FileStore, store_crc32
from featkit._io.tar import TarMember, tar_members
from featkit._options.job import ManifestOptions

_NOTES_EXTENSIONS = (".txt", ".json")
# The most utterances that may wait for their notes, and the most audio that they may bring along.
_MAX_WAITING = 100_000
_MAX_WAITING_BYTES = 2**25


def utterances(file: PeekedInput, shard: AudioSource, context: ReadingContext) -> Utterances:
    """Yield an utterance for each member that is audio, with the notes that stand beside it."""
    shard_name = context.audio_name if context.is_copy else str(shard)
    cursor: ByteCursor
    if file.is_plain_file:
        cursor = ByteCursor(FileStore(FileOpener(), from_bytes(os.fsencode(file.name))))
    else:
        cursor = StreamCursor(file.stream, context.spool)

    matcher = _NotesMatcher(context, shard_name)
    for member in tar_members(cursor, shard_name):
        stem, extension = os.path.splitext(member.name.removeprefix("./"))
        if os.path.basename(stem).startswith("._"):  # macOS keeps attributes in these.
            continue
        key = key_from_text(stem)
        extension = extension.lower()
        try:
            if extension in _NOTES_EXTENSIONS:
                data = _read_notes_file(member, cursor) if context.wants_notes else None
                matcher.add_notes(key, extension, data)
            elif extension not in AUDIO_EXTENSIONS and not _starts_as_audio(member, cursor):
                context.other_files[extension] += 1
            elif context.claim_key(key, shard_name):
                matcher.add_audio(Utterance(key, _source_of(member, cursor, shard, context)))
        except UnsupportedUtterance as error:
            matcher.add_audio(error.for_key(key).as_utterance(shard_name))
        except JobError:
            raise
        except DataError as error:
            message = f"{shard_name}: {member.name}: {error.message}"
            raise EntryError(message, error.hint, key) from None
        yield from matcher.release(current_key=key)
    yield from matcher.finish()


def contents(
    file: PeekedInput, first: int, options: ManifestOptions, spool: Spool
) -> Iterator[tuple[int, ByteStore]]:
    """Yield the offset and the data of each member, from the offset `first` on."""
    cursor = StreamCursor(file.stream, spool)
    for member in tar_members(cursor, file.name):
        if member.offset >= first:
            try:
                yield member.offset, cursor.take(member.size)[0]
            except DataError as error:
                raise with_location(error, file.name) from None


def _starts_as_audio(member: TarMember, cursor: ByteCursor) -> bool:
    head = cursor.peek(min(member.size, 12))
    is_wav = head.startswith(b"RIFF") and head[8:] == b"WAVE"
    return is_wav or head.startswith((b"fLaC", b"OggS", b"NIST_1A"))


def _source_of(
    member: TarMember, cursor: ByteCursor, shard: AudioSource, context: ReadingContext
) -> AudioSource:
    """Return the source of the member whose data start at the cursor."""
    if not member.is_file:
        hint = "Make the shard with tar --dereference --hard-dereference."
        raise UnsupportedUtterance("is a link or a sparse file", hint)
    if not member.size:
        raise UnsupportedUtterance("is empty")
    name = f"{shard.name}:{member.offset}"
    size = member.size
    if not isinstance(cursor, StreamCursor):
        return AudioSource(name, 0, "member", size, shard.modified)
    if context.is_streaming_audio:
        return AudioSource(shard.name, 0, "spooled", size, spooled=cursor.take(size)[0])
    if shard.kind == "command":  # It has no time of change, and need not send the same again.
        return AudioSource(name, 0, "packed", size, store_crc32(cursor.take(size)[0]))
    return AudioSource(name, 0, "packed", size, shard.modified)


class _NotesMatcher:
    """Gives each utterance the text and the speaker from the members that have its key.

    A member may stand far from its notes, before or after them, since tar keeps the order of a
    folder. So if the job wants notes, utterances wait here for as long as memory allows.
    """

    def __init__(self, context: ReadingContext, shard_name: str) -> None:
        self._context = context
        self._shard_name = shard_name
        self._waiting: deque[Utterance] = deque()
        self._waiting_bytes = 0  # of the audio that they bring along
        self._notes: dict[str, Annotations] = {}  # that no utterance has taken yet
        self._notes_characters = 0
        self._extension_of_notes: dict[str, str] = {}  # for every key that has had a notes file
        self._released_keys: set[str] = set()

    def add_audio(self, utterance: Utterance) -> None:
        self._waiting.append(utterance)
        if utterance.source.spooled:
            self._waiting_bytes += utterance.source.size

    def add_notes(self, key: str, extension: str, data: bytes | None) -> None:
        """Take a .txt or .json member. Its `data` are None if the job wants no notes."""
        self._extension_of_notes[key] = extension
        if data is None:
            return
        if key in self._released_keys:
            hint = "Make the shard with tar --sort=name, or give it as a file without gzip."
            raise DataError("it stands too far behind its audio", hint)
        if self._notes_characters > limits.TAR_TEXT_CHARACTERS:
            cause = f"over {limits.TAR_TEXT_CHARACTERS} characters of text wait for their audio"
            raise DataError(cause, "Make the shard with tar --sort=name, or make smaller shards.")
        earlier = self._notes.get(key, Annotations())
        merged = _merge_notes(earlier, extension, data, self._context.options)
        self._notes[key] = merged
        self._notes_characters += _count_characters(merged) - _count_characters(earlier)

    def release(self, current_key: str | None) -> Utterances:
        """Yield the utterances that cannot wait any longer, or with no `current_key` all of them.

        The utterance of the member that has just been read always waits, as its notes may be next.
        """
        may_wait = self._context.wants_notes and bool(current_key)
        while self._waiting:
            oldest = self._waiting[0]
            if may_wait and (oldest.key == current_key or self._has_room()):
                return
            self._waiting.popleft()
            if oldest.source.spooled:
                self._waiting_bytes -= oldest.source.size
            yield Utterance(oldest.key, oldest.source, None, None, self._take_notes(oldest.key))

    def finish(self) -> Utterances:
        """Yield all that still wait, and a failing utterance for each notes file with no audio."""
        yield from self.release(current_key=None)
        if not self._released_keys:
            hint = "A shard has KEY.wav, or audio of another type, beside KEY.txt or KEY.json."
            raise DataError(f"there is no audio in {self._shard_name}", hint)
        # A text without audio is a loss only where others come in pairs. Else it may be a README.
        has_pairs = not self._released_keys.isdisjoint(self._extension_of_notes)
        for key, extension in self._extension_of_notes.items():
            if key in self._released_keys:
                continue
            if not has_pairs:
                self._context.other_files[extension] += 1
            elif self._context.claim_key(key, self._shard_name):
                error = UnsupportedUtterance(f"has a {extension} file, but no audio")
                yield error.for_key(key).as_utterance(self._shard_name)

    def _has_room(self) -> bool:
        return (
            len(self._waiting) <= _MAX_WAITING
            and self._waiting_bytes <= _MAX_WAITING_BYTES
            and self._notes_characters <= limits.TAR_TEXT_CHARACTERS
        )

    def _take_notes(self, key: str) -> Annotations | None:
        """Return the notes for an utterance that is being released."""
        # WebDataset ends a key at the first dot of a name, so a.txt also belongs to a.clean.wav.
        folder, slash, name = key.rpartition("/")
        shared_key = folder + slash + name.partition(".")[0]
        self._released_keys.add(key)
        if shared_key in self._extension_of_notes:
            self._released_keys.add(shared_key)
        notes = self._notes.pop(key, None)
        if notes is None:
            return self._notes.get(shared_key)  # Other audio may share these, so they stay.
        self._notes_characters -= _count_characters(notes)
        return notes


def _read_notes_file(member: TarMember, cursor: ByteCursor) -> bytes:
    if member.size > limits.RECORD_CHARACTERS:
        cause = f"it has {member.size} bytes, and the most for a text is {limits.RECORD_CHARACTERS}"
        raise DataError(cause, "Make the shard without it.")
    return cursor.read(member.size)


def _merge_notes(
    notes: Annotations, extension: str, data: bytes, options: ManifestOptions
) -> Annotations:
    """Add a notes file. KEY.txt beats a text in KEY.json, unless --text-column names that one."""
    text = from_bytes(data).removeprefix("\ufeff").strip()
    if extension == ".txt":
        return notes if notes.text and options.text_column else notes._replace(text=text)
    try:
        record = json.loads(text)
        check_json_depth(record, text)
    except (ValueError, RecursionError) as error:
        raise DataError(describe_json_error(error)) from None
    if not isinstance(record, dict):
        return notes
    from_json = ManifestColumns(record, options, strict=False).notes(record)
    keeps_text = notes.text is not None and not options.text_column
    return from_json._replace(text=notes.text) if keeps_text else from_json


def _count_characters(notes: Annotations) -> int:
    return len(notes.text or "") + len(notes.speaker or "")
