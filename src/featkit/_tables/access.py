"""From a place in an scp's notation to the value that is stored there.

A *place* is whatever follows the key on a line of an scp:

    feats.ark:12        the value at this offset in an archive
    utt1.npy            a file that holds one array
    gunzip -c x.gz |    the output of a command

Any of these may end in a range, such as `[0:9]`.
"""

import functools
import os
import re
from collections.abc import Callable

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
from featkit._options.job import ManifestOptions
from featkit._rows import LONG_BYTES, Array
from featkit._tables.formats.base import ArraysByKey, ReadPolicy, only_array
from featkit._tables.formats.kaldi import FAST_HEAD_BYTES, read_matrix_fast
from featkit._tables.stored import StoredArray, apply_range, split_range

STALE_INDEX_HINT = (
    "The archive may have been written again since its index. Make a new one with convert."
)
MAX_OFFSET_DIGITS = 18  # More could overflow a file offset.


class TableAccess:
    """What the readers of one job or one open table share: permissions, open files and problems."""

    def __init__(self, policy: ReadPolicy, inputs: Inputs, problems: InputProblems) -> None:
        self.policy = policy
        self.inputs = inputs
        self.problems = problems
        self.files = FileOpener(inputs.guard)
        self.gate = CommandGate(policy.allow_commands)
        self.columns = ManifestOptions()  # for a table with fields: which are text and speaker

    def at(self, place: str) -> StoredArray:
        """Open the value at any kind of place."""
        name, range_text = split_range(place)
        command = input_command(name)
        if command is not None:
            stored = only_array(self._read_file(self._output_of(command), "", self.policy))
        else:
            path, offset = split_offset(name)
            stored = self.whole_file(path) if offset is None else self._open_offset(path, offset)
        stored.place = name
        return stored if range_text is None else apply_range(stored, range_text)

    def whole_file(self, path: str) -> StoredArray:
        """Open a file that holds exactly one array."""
        stored = only_array(self._read_file(FileStore(self.files, path), path, self.policy))
        stored.place = path
        return stored

    def open_if_keyed(self, place: str, key: str) -> StoredArray | None:
        """A short cut for the usual place: `path:offset`, with a binary value that follows `key`.

        Any other place returns None, and needs `at`.
        """
        path, _, digits = place.rpartition(":")
        if not (
            path and len(digits) <= MAX_OFFSET_DIGITS and digits.isascii() and digits.isdecimal()
        ):
            return None
        prefix = to_bytes(key) + b" "
        key_offset = int(digits) - len(prefix)
        cursor = ByteCursor(FileStore(self.files, path), max(0, key_offset))
        if key_offset < 0 or cursor.peek(len(prefix) + len(BINARY_MARK)) != prefix + BINARY_MARK:
            return None
        cursor.read(len(prefix))
        stored = self._read_entry(cursor, self.policy)
        stored.place = place
        return stored

    def read_matrix_if_keyed(self, path: str, offset: int, key: str) -> Array | None:
        """The fastest way to read a whole binary matrix, if it follows `key` in its archive.

        Anything else returns None, even an error, which the general reader will then explain.
        """
        prefix = to_bytes(key) + b" "
        try:
            file = self.files.handle(path)
            head = os.pread(file.descriptor, len(prefix) + FAST_HEAD_BYTES, offset - len(prefix))
            found = head.startswith(prefix) and read_matrix_fast(file, offset, head[len(prefix) :])
            if found:
                file.check()
                matrix, _, _ = found
                return matrix
        except (DataError, OSError):
            pass
        return None

    def bytes_before(self, path: str, offset: int, count: int) -> bytes:
        """Up to `count` bytes that end at `offset`."""
        return read_bytes(FileStore(self.files, path), max(0, offset - count), min(offset, count))

    def _open_offset(self, path: str, offset: int) -> StoredArray:
        """Open the value at an offset, after checking that a value plausibly starts there."""
        file = FileStore(self.files, path)
        cursor = ByteCursor(file, max(0, offset - 1))
        previous_byte = cursor.read(1) if 0 < offset < file.size else b""
        is_binary = cursor.peek(len(BINARY_MARK)) == BINARY_MARK
        if offset and not (previous_byte and (is_binary or previous_byte in b" \t")):
            raise DataError("no entry starts at this offset", STALE_INDEX_HINT)
        stored = self._read_entry(cursor, self.policy)
        # A line of numbers has no mark of its own and could be the end of a matrix's row. So the
        # line must hold exactly one word before it, the key.
        if stored.encoding == "text" and len(stored.shape) == 1:
            _, _, line_start = self.bytes_before(path, offset, limits.KEY_BYTES + 2).rpartition(
                b"\n"
            )
            if not re.fullmatch(rb"\S+[ \t]", line_start):
                raise DataError("no entry starts at this offset", STALE_INDEX_HINT)
        return stored

    def _output_of(self, command: str) -> ByteStore:
        if not may_run_command(self.policy.allow_commands, is_in_list=True):
            raise command_refused_error()
        with self.inputs.commands.output_of(shell_arguments(command), "the command") as pipe:
            output = Spool(LONG_BYTES).record([])
            for chunk in chunks_of(pipe):
                check_value_size(output.size + len(chunk))
                output.append(chunk)
        return output

    # Every job has access to tables, but one that reads none need not wait for all the formats.

    @functools.cached_property
    def _read_file(self) -> Callable[[ByteStore, str, ReadPolicy], ArraysByKey]:
        from featkit._tables.formats.registry import read_file

        return read_file

    @functools.cached_property
    def _read_entry(self) -> Callable[[ByteCursor, ReadPolicy], StoredArray]:
        from featkit._tables.formats.registry import read_entry

        return read_entry
