"""Where a recording comes from, and what can be known about it without reading it."""

import operator
import os
import re
import shlex
import stat
from collections.abc import Sequence
from typing import Literal, NamedTuple

from featkit._audio.base import BadAudio
from featkit._columns import Columns, columns_of
from featkit._io.file_types import SEEKABLE_EXTENSIONS
from featkit._io.inputs import InputGuard
from featkit._io.snapshots import STAMP_SIZE_AND_MTIME, FileStamp, file_changed_error, lasting_stamp
from featkit._io.specifiers import input_command, split_offset, to_bytes
from featkit._io.stores import ByteStore

_OFFSET = re.compile(":[0-9]+\0")
_FACTS = operator.attrgetter("st_mode", "st_size", "st_mtime_ns")


# An entry is x.ark:offset. A device, such as a FIFO or standard input, can be read only once.
# What is spooled was taken from an archive as that streamed by. A member is shard.tar:offset, and
# what is packed is at such a position in a shard that can only be read in order: both get their
# bytes just before they are opened. The parts of what is joined hold its channels. What is
# refused has only a fault. Until it is located, it is "".
SourceKind = Literal[
    "", "file", "entry", "command", "device", "spooled", "member", "packed", "joined", "refused"
]
URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]{1,15}://")


class AudioSource(NamedTuple):
    name: str
    line: int = 0  # in its list
    kind: SourceKind = ""
    size: int = 0  # in bytes, if that is known
    modified: int = 0  # in nanoseconds; of what a command sends in a shard, its CRC-32
    spooled: ByteStore | None = None
    parts: tuple["AudioSource", ...] = ()
    fault: tuple[str, str] | None = None  # a message that names its place, and a hint
    lasting: FileStamp = ()  # of a file, for a job that keeps records of its inputs

    @property
    def shard(self) -> tuple[str, int]:
        name, _, position = self.name.rpartition(":")
        return name, int(position)

    def anchored_at(self, folder: str) -> "AudioSource":
        """What means anywhere what this means in `folder`."""
        if self.parts:
            return self._replace(parts=tuple(part.anchored_at(folder) for part in self.parts))
        if self.kind == "command" or (self.kind == "packed" and self.shard[0].endswith("|")):
            return self._replace(name=f"cd {shlex.quote(folder)} || exit; {self.name}")
        return self._replace(name=os.path.join(folder, self.name))

    def listed(self) -> "AudioSource":
        """As it was before it got its bytes."""
        return self._replace(spooled=None) if self.kind in ("member", "packed") else self

    def check(self, path: str, now: FileStamp) -> None:
        """That the file which holds it is as it was listed. Only a whole file's size is known."""
        size, modified = now[STAMP_SIZE_AND_MTIME] or (None, None)
        if modified != self.modified or (self.kind == "file" and size != self.size):
            raise file_changed_error(path)

    def __str__(self) -> str:
        return f"`{input_command(self.name)}`" if self.name.endswith("|") else self.name

    def located(self, guard: InputGuard, lasting: bool = False) -> "AudioSource":
        """With its kind and size. The file must be there."""
        name, line, kind, *_ = self
        if self.fault:
            raise BadAudio(*self.fault)
        if self.parts:
            return self._replace(parts=tuple(part.located(guard, lasting) for part in self.parts))
        if kind or name.endswith("|"):
            return self if kind else AudioSource(name, line, "command")
        path, offset = split_offset(name)
        try:
            status = os.stat(0 if path == "-" else to_bytes(path))
        except OSError as error:
            if URL.match(path):
                hint = f"Fetch it with a command in its place: curl -sSfL {shlex.quote(path)} |"
                raise BadAudio("it is a URL", hint) from None
            raise BadAudio(error.strerror or "", _hint_for_missing(path)) from None
        guard(status, path)
        if path == "-" or not stat.S_ISREG(status.st_mode):
            if stat.S_ISDIR(status.st_mode):
                raise BadAudio("it is a folder", "Name one audio file on each line.")
            return AudioSource(name, line, "device", 0, status.st_mtime_ns)
        if offset is not None:
            return AudioSource(name, line, "entry", 0, status.st_mtime_ns)
        if not status.st_size:
            raise BadAudio("the file is empty", "Copy or download it again.")
        own = lasting_stamp(status) if lasting else ()
        return AudioSource(name, line, "file", status.st_size, status.st_mtime_ns, lasting=own)

    def is_slow_to_open(self) -> bool:
        """Whether opening it probably means decoding all of it."""
        if self.kind == "file":
            return os.path.splitext(self.name)[1].lower() not in SEEKABLE_EXTENSIONS
        return self.kind in ("command", "device")


def join_sources(sources: Sequence[AudioSource]) -> AudioSource:
    """One recording, with the channels of all these."""
    if len(sources) == 1:
        return sources[0]
    return AudioSource(
        " and ".join(map(str, sources)) + " together", 0, "joined", parts=tuple(sources)
    )


def locate_plain_files(
    sources: Sequence[AudioSource], guard: InputGuard, lasting: bool
) -> Sequence[AudioSource]:
    """The short cut for locating many. It gives none unless all are files, and not empty."""
    names, lines, kinds, *_ = columns_of(sources)
    text = "\0".join(["", *names, ""])
    if any(kinds) or "|\0" in text or "\0-\0" in text or _OFFSET.search(text):
        return []
    try:
        statuses = list(map(os.stat, to_bytes(text[1:-1]).split(b"\0")))
    except OSError:
        return []
    modes, sizes, times = zip(*map(_FACTS, statuses), strict=True)
    if not all(sizes) or not all(map(stat.S_ISREG, set(modes))):
        return []
    list(map(guard, statuses, names))
    found = Columns(AudioSource, names, lines, ["file"] * len(names), sizes, times).columns
    return Columns(
        AudioSource, *found[:-1], [*map(lasting_stamp, statuses)] if lasting else found[-1]
    )


def _hint_for_missing(path: str) -> str:
    if path[0] in "\"'~$" or "\\" in path:
        return "A path in a list is taken as it stands: no quotes, backslashes, ~ or variables."
    if " -" in path:
        return "If this is a command, end it with |."
    if not os.path.isabs(path):
        return "A relative path starts from the current folder. A list has no header row."
    return ""
