"""Open what an extended file name means: a file, standard input or a command."""

import contextlib
import io
import os
import re
import stat
from collections.abc import Callable, Iterator
from typing import IO, Any

from featkit._errors import DataError
from featkit._io.processes import ChildProcesses, shell_arguments
from featkit._io.snapshots import WatchedFile
from featkit._io.specifiers import ReadSpecifier, input_command, parse_rspecifier

# Called with every file that a job reads, and its name; raises if the job would overwrite it.
InputGuard = Callable[[os.stat_result, str], None]


def unguarded(status: os.stat_result, name: str) -> None:
    pass


def display_name(name: str) -> str:
    return "standard input" if name == "-" else name


class _Checked(io.FileIO):
    """If it is a plain file, it gives the bytes that it had when it was opened, or an error."""

    def __init__(self, name: str) -> None:
        super().__init__(os.dup(0) if name == "-" else name)
        self.opened = WatchedFile(self.fileno(), display_name(name))
        self.is_plain = stat.S_ISREG(self.opened.status.st_mode)

    def readinto(self, buffer: Any) -> Any:
        return self._checked(super().readinto(buffer))

    def readall(self) -> Any:
        return self._checked(super().readall())

    def _checked(self, result: Any) -> Any:
        if self.is_plain:
            self.opened.check()
        return result


class Inputs:
    def __init__(self, commands: ChildProcesses, guard: InputGuard = unguarded) -> None:
        self.commands = commands
        self.guard = guard
        self._stdin_taken = False
        self.is_permissive = False  # Kaldi's `,p` on any input lets the job skip bad utterances.
        self.open_streams: set[IO[bytes]] = set()  # Their next bytes may be long in coming.
        self._opened: list[tuple[os.stat_result, str]] = []

    def specifier(self, text: str) -> ReadSpecifier:
        """Parse the name of a table or a list, and take note of its `,p`."""
        parsed = parse_rspecifier(text)
        self.is_permissive |= parsed.permissive
        return parsed

    def guard_again(self, *tables: str) -> None:
        """For outputs that were opened since: a config can name one."""
        for path in filter(os.path.isfile, (parse_rspecifier(table).name for table in tables)):
            self.guard(os.stat(path), path)
        for status, name in self._opened:
            self.guard(status, name)

    def status_when_opened(self, name: str) -> os.stat_result:
        """The file that this name led to the last time. Another may have the name by now."""
        return next(status for status, own in reversed(self._opened) if own == name)

    def take_stdin(self) -> None:
        if self._stdin_taken:
            raise DataError("standard input is named twice", "Put one of the inputs in a file.")
        self._stdin_taken = True

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        if (command := input_command(name)) is not None:
            output = self.commands.output_of(
                shell_arguments(command), f"`{command}`", keep_stdin=True, stream=True
            )
            with output as pipe, self._as_stream(pipe):
                yield pipe
            return
        if name == "-":
            self.take_stdin()
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(io.BufferedReader(raw := _Checked(name)))
            except OSError as error:
                hint = (
                    "If it is a command, end it with |." if re.search(" (-|ark|scp)", name) else ""
                )
                cause = f"cannot read {display_name(name)}: {error.strerror}"
                raise DataError(cause, hint) from error
            self._opened.append((raw.opened.status, display_name(name)))
            self.guard(*self._opened[-1])
            if not raw.is_plain:
                stack.enter_context(self._as_stream(file))
            yield file

    @contextlib.contextmanager
    def _as_stream(self, stream: IO[bytes]) -> Iterator[None]:
        self.open_streams.add(stream)
        try:
            yield
        finally:
            self.open_streams.discard(stream)
