"""Where a recording comes from, and what can be known about it without reading it."""

import contextlib
import enum
import os
import re
import stat
from collections.abc import Iterator

from featkit._audio.base import BadAudio
from featkit._streams.extensions import SEEKABLE_EXTENSIONS
from featkit._streams.inputs import Guard
from featkit._streams.names import input_command, split_offset, to_bytes
from featkit._streams.spool import Tape

# A word in single quotes, in double quotes or in none; or what starts another command.
_WORD = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s'"|;&()<>]+)|([|;&(])""")


class Kind(enum.Enum):
    FILE = enum.auto()
    ENTRY = enum.auto()  # x.ark:offset
    COMMAND = enum.auto()
    DEVICE = enum.auto()  # a FIFO or standard input, which can be read only once
    TAPE = enum.auto()  # taken from an archive that is streaming by


class Source:
    __slots__ = ("kind", "line", "modified", "name", "size", "tape")

    def __init__(self, name: str, line: int = 0, tape: Tape | None = None) -> None:
        self.name = name
        self.line = line
        self.tape = tape
        self.size = tape.size if tape else 0  # in bytes; 0 until known
        self.modified = 0  # in nanoseconds
        self.kind = Kind.TAPE if tape else Kind.COMMAND if name.endswith("|") else Kind.FILE

    def __str__(self) -> str:
        return f"`{input_command(self.name)}`" if self.kind is Kind.COMMAND else self.name

    def locate(self, guard: Guard) -> None:
        """Check that the file is there, and note its kind and size."""
        if self.kind is not Kind.FILE:
            return
        path, offset = split_offset(self.name)
        try:
            status = os.stat(0 if path == "-" else to_bytes(path))
        except OSError as error:
            raise BadAudio(error.strerror or "", _hint_for_missing(path)) from None
        guard(status, path)
        self.modified = status.st_mtime_ns
        if stat.S_ISDIR(status.st_mode):
            raise BadAudio("it is a folder", "Name one audio file on each line.")
        if path == "-" or not stat.S_ISREG(status.st_mode):
            self.kind = Kind.DEVICE
        elif offset is not None:
            self.kind = Kind.ENTRY
        elif status.st_size:
            self.size = status.st_size
        else:
            raise BadAudio("the file is empty", "Copy or download it again.")

    def stamp(self, guard: Guard) -> str:
        """Changes when the audio does. Of a command it covers the files that the arguments name."""
        if self.kind is not Kind.COMMAND:
            return f"{self.name} {self.size} {self.modified}"
        stamps = [self.name]
        for path in _arguments(self.name):
            with contextlib.suppress(OSError):
                status = os.stat(to_bytes(path))
                if stat.S_ISREG(status.st_mode):
                    guard(status, path)
                    stamps.append(f"{status.st_size} {status.st_mtime_ns}")
        return " ".join(stamps)

    def is_slow_to_open(self) -> bool:
        """Whether opening it probably means decoding all of it."""
        if self.kind is Kind.FILE:
            return os.path.splitext(self.name)[1].lower() not in SEEKABLE_EXTENSIONS
        return self.kind in (Kind.COMMAND, Kind.DEVICE)


def _arguments(command: str) -> Iterator[str]:
    """What may be the names of its files. Programs are left out: each machine has its own."""
    is_program = True
    for word in _WORD.finditer(command):
        if quoted := word[1] or word[2]:
            yield from _arguments(quoted)  # wav-reverberate takes commands as arguments.
        if not is_program and (text := quoted or word[3]):
            yield from dict.fromkeys([text, split_offset(text.rpartition("=")[2])[0]])
        is_program = bool(word[4])


def _hint_for_missing(path: str) -> str:
    if path[0] in "\"'~$" or "\\" in path:
        return "A path in a list is taken as it stands: no quotes, backslashes, ~ or variables."
    if " -" in path:
        return "If this is a command, end it with |."
    if not os.path.isabs(path):
        return "A relative path starts from the current folder. A list has no header row."
    return ""
