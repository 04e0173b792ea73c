"""What one reader may do, the files that it has open, and the way from a place to its value."""

import os
import re

from featkit import _limits as limits
from featkit._errors import DataError
from featkit._rows import LONG_BYTES, Array
from featkit._streams.commands import shell
from featkit._streams.cursor import Cursor, check_size
from featkit._streams.framing import BINARY
from featkit._streams.inputs import Inputs
from featkit._streams.lines import Problems
from featkit._streams.names import input_command, split_offset, to_bytes
from featkit._streams.permission import CommandGate, may_run, not_run
from featkit._streams.spool import Spool, chunks_of
from featkit._streams.stores import File, Files, Store, read_bytes
from featkit._tables import values, whole_matrix
from featkit._tables.ranges import apply_range, split_range
from featkit._tables.stored import Stored
from featkit._tables.values import Policy

_KEY_REACH = limits.KEY_BYTES + 2
STALE = "The archive may have been written again since its index. Make a new one with convert."


class Access:
    def __init__(self, policy: Policy, inputs: Inputs, problems: Problems) -> None:
        self.policy, self.inputs, self.problems = policy, inputs, problems
        self.files, self.gate = Files(inputs.guard), CommandGate(policy.allow_commands)

    def at(self, place: str) -> Stored:
        """What an scp line points to."""
        name, span = split_range(place)
        if (command := input_command(name)) is not None:
            stored = values.only(values.read_file(self._run(command), "", self.policy))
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
            head = os.pread(
                file.descriptor, len(label) + whole_matrix.HEAD_BYTES, offset - len(label)
            )
            if head.startswith(label) and (
                found := whole_matrix.matrix_at(file, offset, head[len(label) :])
            ):
                file.check()
                return found[0]
        except (DataError, OSError):
            pass
        return None

    def labelled(self, place: str, key: str) -> Stored | None:
        """The short cut to a binary value at `path:offset` that has this key."""
        path, _, offset = place.rpartition(":")
        label = to_bytes(key) + b" "
        if not (len(offset) < 19 and offset.isascii() and offset.isdecimal() and path):
            return None
        cursor = Cursor(File(self.files, path), max(0, int(offset) - len(label)))
        if int(offset) < len(label) or cursor.peek(len(label) + 2) != label + BINARY:
            return None
        cursor.read(len(label))
        (stored := values.read_entry(cursor, self.policy)).place = place
        return stored

    def before(self, path: str, offset: int, count: int) -> bytes:
        return read_bytes(File(self.files, path), max(0, offset - count), min(offset, count))

    def whole_file(self, path: str) -> Stored:
        stored = values.only(values.read_file(File(self.files, path), path, self.policy))
        stored.place = path
        return stored

    def _at_offset(self, path: str, offset: int) -> Stored:
        file = File(self.files, path)
        cursor = Cursor(file, max(0, offset - 1))
        before = cursor.read(1) if 0 < offset < file.size else b""
        is_binary = cursor.peek(2) == BINARY
        if offset and not (before and (is_binary or before in b" \t")):
            raise DataError("no entry starts at this offset", STALE)
        stored = values.read_entry(cursor, self.policy)
        # A line of numbers has no mark of its own, and could be the rest of a matrix's row.
        if stored.encoding == "text" and len(stored.shape) == 1:
            key = self.before(path, offset, _KEY_REACH)
            if not re.fullmatch(rb"\S+[ \t]", key.rpartition(b"\n")[2]):
                raise DataError("no entry starts at this offset", STALE)
        return stored

    def _run(self, command: str) -> Store:
        if not may_run(self.policy.allow_commands, is_in_list=True):
            raise not_run()
        with self.inputs.commands.output_of(shell(command), "the command") as pipe:
            output = Spool(LONG_BYTES).record([])
            for chunk in chunks_of(pipe):
                check_size(output.size + len(chunk))
                output.append(chunk)
        return output
