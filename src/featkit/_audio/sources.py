"""Where a recording comes from, and what can be known about it without reading it.

A list names a source. `AudioSource.located` then looks for it, and notes its kind, its size and
the time of its last change, so that missing files are reported before any work, and a file that
changes during the job is noticed.
"""

import operator
import os
import re
import shlex
import stat
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from featkit._audio import wav
from featkit._audio.base import FETCH_AGAIN_HINT, BadAudio, FileSlice
from featkit._columns import Columns, column
from featkit._io.archives import KALDIIO_AUDIO_TAG, KALDIIO_HEAD_BYTES, kaldiio_entry_sizes
from featkit._io.cursor import ByteCursor
from featkit._io.file_types import SEEKABLE_EXTENSIONS
from featkit._io.inputs import InputGuard, unguarded
from featkit._io.snapshots import STAMP_SIZE_AND_MTIME, FileStamp, file_changed_error, lasting_stamp
from featkit._io.specifiers import input_command, split_offset, to_bytes
from featkit._io.stores import ByteStore, MemoryStore, read_bytes

if TYPE_CHECKING:
    from featkit._audio.mixes import Mix

URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]{1,15}://")

SourceKind = Literal[
    "",  # not located yet
    "file",
    "entry",  # in an archive of audio: x.ark:OFFSET
    "range",  # some bytes of a file, such as a stored member of a zip: x.zip:OFFSET:LENGTH
    "command",  # a shell command that writes the audio: `sox a.sph -t wav - |`
    "device",  # a FIFO or standard input, which can be read only once
    "spooled",  # bytes that are at hand: from a stream that has gone by, or from the caller
    "member",  # in a tar file that can be read by range: shard.tar:OFFSET
    "packed",  # in a shard that can only be read in order: shard.tar.gz:OFFSET or x.parquet:ROW
    "joined",  # several sources, which hold the channels of one recording
    "mixed",  # several sources or none, which a `Mix` pads and adds up
    "refused",  # no audio, but an error that is raised when the utterance's turn comes
]

_OFFSET_AT_END = re.compile(":[0-9]+\0")
_MIN_NATIVE_SEARCH = 500  # files. A corpus of fewer does not repay compiling it.
_MODE_SIZE_AND_MTIME = operator.attrgetter("st_mode", "st_size", "st_mtime_ns")


class AudioSource(NamedTuple):
    """The place where one recording is kept. A corpus may have millions, so it is a tuple."""

    name: str  # as a wav.scp would have it
    line: int = 0  # of the list that names it, for errors
    kind: SourceKind = ""
    size: int = 0  # in bytes, or 0 if that is not known
    # The file's mtime in nanoseconds. A shard that a command sends has none, so for audio in such
    # a shard this is the CRC-32 of the audio.
    modified: int = 0
    # The bytes of a "spooled" source. A "member" or a "packed" source gets its bytes here too,
    # just before it is opened.
    spooled: ByteStore | None = None
    parts: tuple["AudioSource", ...] = ()  # of a "joined" or a "mixed" source, never nested
    # The error of a "refused" source: a message that names its place, and a hint.
    fault: tuple[str, str] | None = None
    # A file's `lasting_stamp`, if the job keeps records of its inputs.
    lasting: FileStamp = ()
    # Where a "member" lies if its name has a row and no offset. See `hugging_face/cells.py`.
    cell: tuple[str | int, ...] = ()
    # The rate and the number of channels that a dataset's column states, each 0 if it states none.
    cast: tuple[int, ...] = ()
    mix: "Mix | None" = None  # of a "mixed" source

    def __str__(self) -> str:
        return f"`{input_command(self.name)}`" if self.name.endswith("|") else self.name

    @property
    def shard(self) -> tuple[str, int]:
        """The name of the shard that holds a "member" or "packed" source, and its place there."""
        name, _, position = self.name.rpartition(":")
        return name, int(position)

    @property
    def byte_range(self) -> tuple[str, int]:
        """The file that holds a "range" source, and the offset at which its `size` bytes start."""
        path, offset, _ = self.name.rsplit(":", 2)
        return path, int(offset)

    def located(self, guard: InputGuard, lasting: bool = False) -> "AudioSource":
        """Look for the source, and return it with its kind, size and time of change.

        `guard` hears of the file, so that no output replaces it. With `lasting`, a file also gets
        its lasting stamp. Raises `BadAudio` if the source is missing or cannot hold audio.
        """
        if self.fault:
            raise BadAudio(*self.fault)
        if self.parts:
            return self._replace(parts=tuple(self._located_parts(guard, lasting)))
        if self.kind == "range":
            return self._located_range(guard, lasting)
        if self.kind:
            return self
        name, line, cast = self.name, self.line, self.cast
        if name.endswith("|"):
            return AudioSource(name, line, "command", cast=cast)

        path, offset = split_offset(name)
        try:
            status = os.stat(0 if path == "-" else to_bytes(path))
        except OSError as error:
            raise _missing_file_error(path, error) from None
        guard(status, path)
        if path == "-" or not stat.S_ISREG(status.st_mode):
            if stat.S_ISDIR(status.st_mode):
                raise BadAudio("it is a folder", "Name one audio file on each line.")
            return AudioSource(name, line, "device", 0, status.st_mtime_ns, cast=cast)
        if offset is not None:
            return AudioSource(name, line, "entry", 0, status.st_mtime_ns, cast=cast)
        if not status.st_size:
            raise BadAudio("the file is empty", "Copy or download it again.")
        stamp = lasting_stamp(status) if lasting else ()
        size, modified = status.st_size, status.st_mtime_ns
        return AudioSource(name, line, "file", size, modified, lasting=stamp, cast=cast)

    def _located_parts(self, guard: InputGuard, lasting: bool) -> Iterator["AudioSource"]:
        for part in self.parts:
            try:
                yield part.located(guard, lasting)
            except BadAudio as error:
                which = f": {part}" if len(self.parts) > 1 else ""
                raise BadAudio(error.message + which, error.hint) from None

    def _located_range(self, guard: InputGuard, lasting: bool) -> "AudioSource":
        path, offset = self.byte_range
        try:
            status = os.stat(to_bytes(path))
        except OSError as error:
            raise _missing_file_error(path, error) from None
        guard(status, path)
        if not self.size:
            raise BadAudio("its range has no bytes", "Fix the line.")
        if offset + self.size > status.st_size:
            cause = f"it ends at byte {offset + self.size}, but the file has {status.st_size}"
            raise BadAudio(cause, FETCH_AGAIN_HINT)
        stamp = lasting_stamp(status) if lasting else ()
        return self._replace(modified=status.st_mtime_ns, lasting=stamp)

    def check(self, path: str, now: FileStamp) -> None:
        """Raise if the file at `path`, which holds the source, has changed since it was located.

        The sizes are compared only for a whole file, since an entry does not know its archive's.
        """
        size, modified = now[STAMP_SIZE_AND_MTIME] or (None, None)
        if modified != self.modified or (self.kind == "file" and size != self.size):
            raise file_changed_error(path)

    def anchored_at(self, folder: str) -> "AudioSource":
        """Return a source that means, in any working directory, what this one means in `folder`."""
        if self.kind == "spooled" or self.cell[:1] == ("live",):
            return self
        if self.parts or self.mix:
            return self._replace(parts=tuple(part.anchored_at(folder) for part in self.parts))
        if self.kind == "command" or (self.kind == "packed" and self.shard[0].endswith("|")):
            return self._replace(name=f"cd {shlex.quote(folder)} || exit; {self.name}")
        return self._replace(name=os.path.join(folder, self.name))

    def as_listed(self) -> "AudioSource":
        """Return the source without the bytes from its shard, so that it equals the list's."""
        return self._replace(spooled=None) if self.kind in ("member", "packed") else self

    def recordings(self) -> tuple["AudioSource", ...]:
        """Return the sources that are opened for this one, and that other utterances may share."""
        return self.parts if self.mix else (self,)

    def is_slow_to_open(self) -> bool:
        """Whether opening the source probably means decoding all of it."""
        if self.kind == "file":
            return os.path.splitext(self.name)[1].lower() not in SEEKABLE_EXTENSIONS
        return self.kind in ("command", "device")


def source_in_range(path: str, offset: int, size: int) -> AudioSource:
    """Return the source of an audio file that is `size` bytes within another. It is not located."""
    return AudioSource(f"{path}:{offset}:{size}", kind="range", size=size)


def source_in_memory(data: bytes | bytearray | memoryview, name: str) -> AudioSource:
    """Return the source of an audio file's contents, which are not copied. `name` is for errors."""
    store = MemoryStore(data)
    return AudioSource(name, kind="spooled", size=store.size, spooled=store)


def join_sources(sources: Sequence[AudioSource]) -> AudioSource:
    """Return the source of one recording that has the channels of all these, in their order."""
    if len(sources) == 1:
        return sources[0]
    name = " and ".join(map(str, sources)) + " together"
    return AudioSource(name, kind="joined", parts=tuple(sources))


def locate_plain_files(
    sources: Sequence[AudioSource], guard: InputGuard, lasting: bool
) -> Sequence[AudioSource]:
    """Do what `AudioSource.located` does for many sources at once, by columns.

    This fast path takes only regular files that are not empty. If any source is something else,
    the result is empty, and the caller must locate each source by itself.
    """
    names = column(sources, AudioSource.name)
    kinds = column(sources, AudioSource.kind)
    # One search of the joined names finds any command, standard input or entry of an archive.
    text = "\0".join(["", *names, ""])
    if any(kinds) or "|\0" in text or "\0-\0" in text or _OFFSET_AT_END.search(text):
        return []
    statuses: list[os.stat_result] = []
    facts: Sequence[Sequence[int]] | None = None
    if guard is unguarded and not lasting and len(names) >= _MIN_NATIVE_SEARCH:
        from featkit._io.bulk_stat import modes_sizes_and_mtimes  # Only datasets come here.

        facts = modes_sizes_and_mtimes(to_bytes(text[1:]))
    if facts is None:
        try:
            statuses = list(map(os.stat, to_bytes(text[1:-1]).split(b"\0")))
        except OSError:
            return []
        facts = list(zip(*map(_MODE_SIZE_AND_MTIME, statuses), strict=True))
    modes, sizes, mtimes = facts
    if not all(sizes) or not all(map(stat.S_ISREG, set(modes))):
        return []
    for status, name in zip(statuses, names, strict=False):  # The native search needs no guard.
        guard(status, name)

    return Columns(
        AudioSource,
        name=names,
        line=column(sources, AudioSource.line),
        kind=["file"] * len(names),
        size=sizes,
        modified=mtimes,
        lasting=list(map(lasting_stamp, statuses)) if lasting else [()] * len(names),
        cast=column(sources, AudioSource.cast),
    )


def _missing_file_error(path: str, error: OSError) -> BadAudio:
    if URL.match(path):
        hint = f"Fetch it with a command in its place: curl -sSfL {shlex.quote(path)} |"
        return BadAudio("it is a URL", hint)
    if path[0] in "\"'~$" or "\\" in path:
        hint = "A path in a list is taken as it stands: no quotes, backslashes, ~ or variables."
    elif " -" in path:
        hint = "If this is a command, end it with |."
    elif not os.path.isabs(path):
        hint = "A relative path starts from the current folder. A list has no header row."
    else:
        hint = ""
    return BadAudio(error.strerror or "", hint)


# Archives of audio. An entry is a key, a space and a whole audio file. Kaldi writes a bare WAV
# file. ESPnet puts a tag and a length before the file, which may then be in any format.


def narrow_to_entry(data: FileSlice) -> None:
    """Narrow `data`, which starts where an entry's key ends, to the audio file of that entry."""
    framing_size, file_size = _entry_sizes(read_bytes(data, 0, KALDIIO_HEAD_BYTES))
    data.start += framing_size
    data.size = min(data.size - framing_size, file_size)


def take_entry(cursor: ByteCursor) -> tuple[int, ByteStore]:
    """Move past the audio file at the cursor. Returns its size, and the store that holds it."""
    framing_size, file_size = _entry_sizes(cursor.peek(KALDIIO_HEAD_BYTES))
    cursor.read(framing_size)
    return file_size, cursor.take(file_size)[0]


def _entry_sizes(head: bytes) -> tuple[int, int]:
    """Return the sizes of the framing and of the audio file in the entry that starts so."""
    if len(head) < KALDIIO_HEAD_BYTES:
        raise BadAudio("the archive ends here", "Look for an error in the program that wrote it.")
    # The byte after ESPnet's tag is the width of the length that follows.
    if head.startswith(KALDIIO_AUDIO_TAG) and 1 <= head[len(KALDIIO_AUDIO_TAG)] <= 8:
        return kaldiio_entry_sizes(head)
    if not head.startswith(b"RIFF"):
        raise BadAudio("no WAV file starts here", "Check that this is an archive of audio.")
    riff_size = int.from_bytes(head[4:8], "little")  # of all that follows this field
    if not 4 < riff_size < wav.SMALLEST_PLACEHOLDER_SIZE:
        raise BadAudio("this WAV file does not state its length", "Write it with wav-copy.")
    return 0, 8 + riff_size
