"""What one reader may do, the files that it has open, and the way from a place to its value."""

import os
import re

from featkit import _limits as limits
from featkit._errors import DataError
from featkit._io.archives import BINARY_MARK
from featkit._io.cursor import ByteCursor, check_value_size
from featkit._io.inputs import Inputs
from featkit._io.permission import CommandGate, command_refused_error, may_run_command
from featkit._io.processes import shell_arguments
from featkit._io.specifiers import input_command, split_offset, to_bytes
from featkit._io.spool import Spool, chunks_of
from featkit._io.stores import ByteStore, FileOpener, FileStore, read_bytes
from featkit._io.text import InputProblems
from featkit._rows import LONG_BYTES, Array
from featkit._tables.formats import kaldi, registry
from featkit._tables.formats.registry import ReadPolicy
from featkit._tables.stored import StoredArray, apply_range, split_range

_KEY_REACH = limits.KEY_BYTES + 2
STALE = "The archive may have been written again since its index. Make a new one with convert."


class TableAccess:
    def __init__(self, policy: ReadPolicy, inputs: Inputs, problems: InputProblems) -> None:
        self.policy, self.inputs, self.problems = policy, inputs, problems
        self.files, self.gate = FileOpener(inputs.guard), CommandGate(policy.allow_commands)

    def at(self, place: str) -> StoredArray:
        """What an scp line points to."""
        name, span = split_range(place)
        if (command := input_command(name)) is not None:
            stored = registry.only_array(registry.read_file(self._run(command), "", self.policy))
        else:
            path, offset = split_offset(name)
            stored = self.whole_file(path) if offset is None else self._at_offset(path, offset)
        stored.place = name
        return stored if span is None else apply_range(stored, span)

    def plain_matrix(self, path: str, offset: int, key: str) -> Array | None:
        """The matrix there, if it has this key. None leaves it to the general reader."""
        label = to_bytes(key) + b" "
        try:
            file = self.files.handle(path)
            head = os.pread(file.descriptor, len(label) + kaldi.HEAD_BYTES, offset - len(label))
            if head.startswith(label) and (
                found := kaldi.matrix_at(file, offset, head[len(label) :])
            ):
                file.check()
                return found[0]
        except (DataError, OSError):
            pass
        return None

    def labelled(self, place: str, key: str) -> StoredArray | None:
        """The short cut to a binary value at `path:offset` that has this key."""
        path, _, offset = place.rpartition(":")
        label = to_bytes(key) + b" "
        if not (len(offset) < 19 and offset.isascii() and offset.isdecimal() and path):
            return None
        cursor = ByteCursor(FileStore(self.files, path), max(0, int(offset) - len(label)))
        if int(offset) < len(label) or cursor.peek(len(label) + 2) != label + BINARY_MARK:
            return None
        cursor.read(len(label))
        (stored := registry.read_entry(cursor, self.policy)).place = place
        return stored

    def before(self, path: str, offset: int, count: int) -> bytes:
        return read_bytes(FileStore(self.files, path), max(0, offset - count), min(offset, count))

    def whole_file(self, path: str) -> StoredArray:
        stored = registry.only_array(
            registry.read_file(FileStore(self.files, path), path, self.policy)
        )
        stored.place = path
        return stored

    def _at_offset(self, path: str, offset: int) -> StoredArray:
        file = FileStore(self.files, path)
        cursor = ByteCursor(file, max(0, offset - 1))
        before = cursor.read(1) if 0 < offset < file.size else b""
        is_binary = cursor.peek(2) == BINARY_MARK
        if offset and not (before and (is_binary or before in b" \t")):
            raise DataError("no entry starts at this offset", STALE)
        stored = registry.read_entry(cursor, self.policy)
        # A line of numbers has no mark of its own, and could be the rest of a matrix's row.
        if stored.encoding == "text" and len(stored.shape) == 1:
            key = self.before(path, offset, _KEY_REACH)
            if not re.fullmatch(rb"\S+[ \t]", key.rpartition(b"\n")[2]):
                raise DataError("no entry starts at this offset", STALE)
        return stored

    def _run(self, command: str) -> ByteStore:
        if not may_run_command(self.policy.allow_commands, is_in_list=True):
            raise command_refused_error()
        with self.inputs.commands.output_of(shell_arguments(command), "the command") as pipe:
            output = Spool(LONG_BYTES).record([])
            for chunk in chunks_of(pipe):
                check_value_size(output.size + len(chunk))
                output.append(chunk)
        return output
