"""Open an input that is read from start to end: a file, standard input or a command's output.

For files that are read at any offset, see `stores`.
"""

import contextlib
import io
import os
import re
import stat
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING

from featkit._errors import DataError
from featkit._io.processes import ChildProcesses, shell_arguments
from featkit._io.snapshots import WatchedFile
from featkit._io.specifiers import ReadSpecifier, input_command, parse_rspecifier

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# A guard is called with the status and the name of every file that a job reads. It raises if the
# job would overwrite that file. See `Outputs.guard`.
InputGuard = Callable[[os.stat_result, str], None]


def unguarded(status: os.stat_result, name: str) -> None:
    """The guard of a reader that writes nothing."""


def display_name(name: str) -> str:
    return "standard input" if name == "-" else name


class Inputs:
    """Opens the inputs of one job, and remembers what the job must know about them all."""

    def __init__(self, commands: ChildProcesses, guard: InputGuard = unguarded) -> None:
        self.commands = commands
        self.guard = guard
        self.is_permissive = False  # Kaldi's `,p` on any input lets the job skip bad utterances.
        self.open_streams: set[IO[bytes]] = set()  # pipes, whose next bytes may be long in coming
        self._is_stdin_taken = False
        self._opened_files: list[tuple[os.stat_result, str]] = []

    def specifier(self, text: str) -> ReadSpecifier:
        """Parse the name of a table or a list, and take note of its `,p`."""
        parsed = parse_rspecifier(text)
        self.is_permissive |= parsed.permissive
        return parsed

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """Open a path, `-` or `command |`. A file that changes, or a failed command, raises."""
        command = input_command(name)
        if command is not None:
            output = self.commands.output_of(
                shell_arguments(command), f"`{command}`", keep_stdin=True, stream=True
            )
            with output as pipe, self._noted_as_stream(pipe):
                yield pipe
            return

        if name == "-":
            self.take_stdin()
        with contextlib.ExitStack() as stack:
            try:
                raw = _WatchedFileIO(name)
                file = stack.enter_context(io.BufferedReader(raw))
            except OSError as error:
                looks_like_command = re.search(" (-|ark|scp)", name)
                raise DataError(
                    f"cannot read {display_name(name)}: {error.strerror}",
                    "If it is a command, end it with |." if looks_like_command else "",
                ) from error
            self._opened_files.append((raw.watched.status, display_name(name)))
            self.guard(raw.watched.status, display_name(name))
            if not raw.is_plain_file:
                stack.enter_context(self._noted_as_stream(file))
            yield file

    def take_stdin(self) -> None:
        """Claim standard input, which only one of a job's inputs can be."""
        if self._is_stdin_taken:
            raise DataError("standard input is named twice", "Put one of the inputs in a file.")
        self._is_stdin_taken = True

    def guard_again(self, *tables: str) -> None:
        """Show the guard these tables, and every file that has been opened so far.

        A config is read before the outputs are known, and may itself name one of them.
        """
        for table in tables:
            path = parse_rspecifier(table).name
            if os.path.isfile(path):
                self.guard(os.stat(path), path)
        for status, name in self._opened_files:
            self.guard(status, name)

    def names_of_opened(self) -> list[str]:
        """The files that have been opened so far, in that order and with any repeats."""
        return [name for _, name in self._opened_files]

    def status_when_opened(self, name: str) -> os.stat_result:
        """The file that this name led to when it was last opened. Another may have it by now."""
        return next(status for status, opened in reversed(self._opened_files) if opened == name)

    @contextlib.contextmanager
    def _noted_as_stream(self, stream: IO[bytes]) -> Iterator[None]:
        self.open_streams.add(stream)
        try:
            yield
        finally:
            self.open_streams.discard(stream)


class _WatchedFileIO(io.FileIO):
    """For a plain file, this gives the bytes that it had when it was opened, or an error."""

    def __init__(self, name: str) -> None:
        super().__init__(os.dup(0) if name == "-" else name)
        self.watched = WatchedFile(self.fileno(), display_name(name))
        self.is_plain_file = stat.S_ISREG(self.watched.status.st_mode)

    def readinto(self, buffer: "WriteableBuffer") -> int:
        count = super().readinto(buffer)
        if self.is_plain_file:
            self.watched.check()
        return count

    def readall(self) -> bytes:
        data = super().readall()
        if self.is_plain_file:
            self.watched.check()
        return data
