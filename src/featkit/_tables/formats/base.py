"""What a format's module provides, and the helpers that several formats share."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from featkit._errors import DataError
from featkit._io.cursor import ByteCursor
from featkit._io.permission import AllowCommands
from featkit._io.replacing import FileKind
from featkit._io.sinks import Sink
from featkit._io.stores import ByteStore
from featkit._rows import Array, Rows
from featkit._tables.stored import StoredArray
from featkit._tables.writer_base import EncodedArray, TableWriter

# The contents of one file. A file that holds a single array with no key has it under "".
ArraysByKey = Mapping[str, StoredArray]


@dataclass(frozen=True)
class ReadPolicy:
    """What the user allows a reader to do, and has told it about the input."""

    trust_pickle: bool = False
    allow_commands: AllowCommands = False
    headerless: str = ""  # "htk" or "sphinx" if all values are that. Neither has a magic number.


class FileWriter(TableWriter):
    """Writes a whole table into one file, such as x.npz."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def close(self) -> None:
        """Write whatever ends the file. This is called once, and only if the job has succeeded."""


class FileOutput(NamedTuple):
    """How a format is written as one file for the whole table."""

    extensions: tuple[str, ...]  # An output whose name ends in one of these gets this format.
    writer: Callable[[Sink], FileWriter]
    replaces: FileKind  # what an existing file must look like for the output to replace it


class FolderOutput(NamedTuple):
    """How a format is written as a folder with one file for each key."""

    prefix: str  # The output PREFIX:DIR gets this format.
    extension: str
    encode: Callable[[Array | Rows, float], EncodedArray]  # from a value and its frame shift in s
    is_row_by_row: bool = True  # whether the encoded body is the rows, to be filled in any order
    holds_float16: bool = True
    holds_frame_shift: bool = False


class FileFormat(NamedTuple):
    """A format of files that hold one array, or several by key. Kaldi's archives are not one."""

    extensions: tuple[str, ...]  # in lower case. A file's key is its name without one of these.
    # From a file's first 16 bytes or more, and its size. No Kaldi archive may match.
    matches: Callable[[bytes, int], bool]
    # Takes the file's bytes and a cursor at their start, and may use either. If it moves the
    # cursor, only white space may follow. It raises DataError for a damaged file, and the caller
    # adds the file's name. It should return lazy arrays where it can, such as `DenseArray`.
    read: Callable[[ByteStore, ByteCursor, ReadPolicy], ArraysByKey]
    is_known_by_extension: bool = False  # for a format of which not every file `matches`
    file_output: FileOutput | None = None
    folder_output: FolderOutput | None = None


def starts_with(*magic_numbers: bytes) -> Callable[[bytes, int], bool]:
    """A `FileFormat.matches` for files that start with any of these."""
    return lambda head, size: head.startswith(magic_numbers)


def only_array(arrays: ArraysByKey) -> StoredArray:
    """The array of a file that must hold exactly one."""
    if len(arrays) != 1:
        first_keys = ", ".join(list(arrays)[:3])
        hint = f"Keys: {first_keys}, ..." if first_keys else ""
        raise DataError(f"it holds {len(arrays)} arrays where one is expected", hint)
    return arrays[next(iter(arrays))]


# A key is percent-encoded only where its file would leave the folder (/) or be hidden (a leading
# dot), or where it already looks like one of these escapes.
_NEEDS_ESCAPE = re.compile(r"/|^\.|%(?=2[5EF])")
_ESCAPE = re.compile(r"%(2[5EF])")


def file_stem(key: str) -> str:
    """The name, without extension, of a key's file in a folder, a zip or a tar."""
    return _NEEDS_ESCAPE.sub(lambda match: f"%{ord(match[0]):X}", key)


def key_of_stem(stem: str) -> str:
    """The inverse of `file_stem`."""
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), stem)
