"""The members of a tar shard as sources of audio, for all the layouts that keep audio in tar.

The audio of a plain tar file stays where it is, and is later read by range. That of a compressed
file or a command is either brought along as it streams by, or fetched in a second pass.
"""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from featkit import _limits as limits
from featkit._audio.sources import AudioSource
from featkit._corpus.reading import ReadingContext, refused_source
from featkit._corpus.utterances import Utterances
from featkit._errors import DataError, EntryError, JobError
from featkit._io.cursor import ByteCursor, StreamCursor
from featkit._io.file_types import (
    SHARD_TYPES,
    PeekedInput,
    content_type_of,
    open_and_peek,
    wrong_type_error,
)
from featkit._io.specifiers import from_bytes, input_command
from featkit._io.stores import FileOpener, FileStore, store_crc32
from featkit._io.tar import TarMember, tar_members

KEYS_BY_PATH = "path"  # as --key-column


class ListedShard(NamedTuple):
    """A shard that is yet to be read."""

    name: str  # its path, or a command that sends it
    # For a shard whose utterances are listed in a manifest beside it, the function that reads both.
    read_with_manifest: Callable[[], Utterances] | None = None


def source_of_shard(name: str, context: ReadingContext) -> AudioSource:
    """Return the whole of a shard that has just been opened, as a source."""
    text = from_bytes(os.fsencode(name))
    if input_command(name) is not None:
        return AudioSource(text, kind="command")
    mtime = context.inputs.status_when_opened(name).st_mtime_ns
    return AudioSource(text, kind="file", modified=mtime)


def check_is_shard(file: PeekedInput, shard: AudioSource) -> None:
    """Refuse a file that is plainly something else, such as what a failed download leaves."""
    if not file.head:
        raise DataError(f"{shard} is empty", "Copy or download it again.")
    if content_type_of(file.head) not in SHARD_TYPES and (
        error := wrong_type_error(file.head, str(shard), "a shard", may_be_features=False)
    ):
        raise error


def key_prefix(context: ReadingContext) -> str:
    """What stands before each key of the current shard: its path, with --key-column path."""
    return f"{context.shard_label}/" if context.options.key_column.lower() == KEYS_BY_PATH else ""


def repeated_key_hint(context: ReadingContext) -> str:
    if key_prefix(context):
        return "A shard must be listed once, and have each name once."
    return "If names repeat across shards, --key-column path puts the shard's name before each."


class OpenTar:
    """A tar shard that is being walked through. Its methods are for the member that has just come.

    If it `streams`, sources bring their audio along, unless it can be read by range.
    """

    def __init__(
        self, file: PeekedInput, shard: AudioSource, context: ReadingContext, *, streams: bool
    ) -> None:
        self.name = context.audio_name if context.is_copy else str(shard)
        self._shard = shard
        self._streams = streams
        self._cursor: ByteCursor
        if file.is_plain_file:
            self._cursor = ByteCursor(FileStore(FileOpener(), from_bytes(os.fsencode(file.name))))
        else:
            self._cursor = StreamCursor(file.stream, context.spool)

    def members(self) -> Iterator[TarMember]:
        for member in tar_members(self._cursor, self.name):
            if not os.path.basename(member.name).startswith("._"):  # macOS's file of attributes
                yield member._replace(name=member.name.removeprefix("./"))

    def starts_as_audio(self, member: TarMember) -> bool:
        head = self._cursor.peek(min(member.size, 12))
        is_wav = head.startswith(b"RIFF") and head[8:] == b"WAVE"
        return is_wav or head.startswith((b"fLaC", b"OggS", b"NIST_1A"))

    def source(self, member: TarMember) -> AudioSource:
        """Return a member of audio as a source. That of a link fails when it is opened."""
        if not member.is_file:
            hint = "Make the shard with tar --dereference --hard-dereference."
            return refused_source(f"{self.name}: {member.name} is a link or a sparse file", hint)
        if not member.size:
            return refused_source(f"{self.name}: {member.name} is empty", "")
        shard, cursor, size = self._shard, self._cursor, member.size
        name = f"{shard.name}:{member.offset}"
        if not isinstance(cursor, StreamCursor):
            return AudioSource(name, 0, "member", size, shard.modified)
        if self._streams:
            return AudioSource(shard.name, 0, "spooled", size, spooled=cursor.take(size)[0])
        if shard.kind == "command":  # It has no time of change, and need not send the same again.
            return AudioSource(name, 0, "packed", size, store_crc32(cursor.take(size)[0]))
        return AudioSource(name, 0, "packed", size, shard.modified)

    def text(self, member: TarMember) -> str:
        """Read a member that is text, such as a transcript or JSON."""
        if member.size > limits.RECORD_CHARACTERS:
            most = limits.RECORD_CHARACTERS
            cause = f"it has {member.size} bytes, and the most for a text is {most}"
            raise DataError(cause, "Make the shard without it.")
        return from_bytes(self._cursor.read(member.size)).removeprefix("\ufeff").strip()

    def blame(self, member: TarMember, error: DataError) -> DataError:
        """Put the shard and the member in front of an error. No --skip-bad passes over that."""
        if isinstance(error, JobError):
            return error
        message = f"{self.name}: {member.name}: {error.message}"
        return EntryError(message, error.hint, os.path.splitext(member.name)[0])


def walk_tar(path: str, context: ReadingContext) -> Iterator[tuple[OpenTar, TarMember]]:
    """Walk through a shard whose manifest stands beside it. Its audio is read later."""
    if context.is_streaming_audio is None:
        context.is_streaming_audio = False
    with open_and_peek(path, context.inputs) as file:
        shard = source_of_shard(path, context)
        check_is_shard(file, shard)
        tar = OpenTar(file, shard, context, streams=False)
        for member in tar.members():
            yield tar, member


def warn_of_unlisted(count: int, shard: str, manifest: str, context: ReadingContext) -> None:
    """A manifest may have been filtered after its shards were made, and then it decides."""
    if count and manifest != context.audio_name:
        context.warn_once(
            "unlisted audio",
            f"{manifest} does not list {count} of the recordings in {shard}. "
            "They are left out, as is any like them.",
        )


def line_in_audio(line: int, manifest: str, context: ReadingContext) -> int:
    """Later errors say `AUDIO:LINE`, so an utterance has no line if AUDIO is not its manifest."""
    return line if manifest == context.audio_name else 0
