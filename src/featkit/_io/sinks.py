"""What every destination of bytes shares."""

import contextlib
import errno
import fcntl
import functools
import io
import os
import stat
import subprocess
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from featkit._errors import DataError, JobError
from featkit._io.processes import (
    ChildProcesses,
    _explaining_limits,
    describe_status,
    shell_arguments,
)
from featkit._io.specifiers import output_command

Bytes = bytes | bytearray | memoryview  # of single bytes, so that len() is the size
WriteAt = Callable[[int, Sequence[Bytes]], None]  # at an offset, from any thread

_IOV_MAX = 1024


def write_all(descriptor: int, pieces: Sequence[Bytes]) -> None:
    write_through(functools.partial(os.writev, descriptor), pieces)


def write_at(descriptor: int, offset: int, pieces: Sequence[Bytes]) -> None:
    def write(group: Sequence[Bytes]) -> int:
        nonlocal offset
        offset += (written := os.pwritev(descriptor, group, offset))
        return written

    write_through(write, pieces)


def write_through(write: Callable[[Sequence[Bytes]], int], pieces: Sequence[Bytes]) -> None:
    for first in range(0, len(pieces), _IOV_MAX):
        group = pieces[first : first + _IOV_MAX]
        written = write(group)
        if written < sum(map(len, group)):
            for piece in group:
                rest, written = memoryview(piece)[written:], max(0, written - len(piece))
                while rest:
                    rest = rest[write([rest]) :]


@contextlib.contextmanager
def reporting_write_errors(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hints = {
            errno.ENOENT: "Create its folder first.",
            errno.ENOSPC: "Free some space and run it again.",
        }
        hint = hints.get(error.errno or 0, "")
        raise JobError(f"cannot write {name}: {error.strerror}", hint) from error


def is_file(path: str) -> bool:
    """os.path.isfile would take a failing disk for one that lacks the file."""
    with reporting_write_errors(path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return stat.S_ISREG(os.stat(path).st_mode)
    return False


def list_folder(folder: str) -> list[str]:
    """A folder that is not there has none."""
    with reporting_write_errors(folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(folder)
    return []


class Sink(Protocol):
    name: str

    @property
    def is_open(self) -> bool: ...

    def write(self, pieces: Sequence[Bytes]) -> None: ...


class SinkFile(io.RawIOBase):
    """For libraries that want a file object. Once the job has ended, it drops what they write."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.failure: DataError | None = None

    def close(self) -> None:
        pass  # zipfile writes its directory when it is collected, perhaps after this is.

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        try:
            if self._sink.is_open:
                self._sink.write([view])
        except DataError as error:
            self.failure = error
            raise
        return len(view)


def preexisting_bytes(descriptor: int) -> int:
    """The size of a file that the shell has opened without emptying it, as `>>` does.

    It may be one of the job's inputs, even one that a failed job never came to.
    """
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        return 0
    is_appended = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
    is_overwritten = os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
    return status.st_size if is_appended or is_overwritten else 0


# MERGED: Output that cannot be taken back.


_PIPE_BYTES = 2**20
_SECONDS_TO_NOTICE_FAILURE = 5


class StreamSink:
    """Standard output, a device, a FIFO or a command.

    What has been written cannot be taken back, so a failure must show in the stream itself. The
    last `hold_back` bytes always wait for the next write: a killed job then leaves a value that is
    cut short. A job that can still act ends the stream with `on_failure`. Only a file that it
    is appended to is put back as it was instead.
    """

    def __init__(self, name: str, descriptor: int | None, hold_back: int, on_failure: bytes):
        self.name = "standard output" if name == "-" else name
        self._is_stdout = descriptor == 1
        self._hold_back, self._on_failure = hold_back, on_failure
        self._held, self._mid_write = b"", False
        self._command = output_command(name)
        self._commands = ChildProcesses()
        self._child: subprocess.Popen[bytes] | None = None
        self._descriptor: int | None = None
        self._earlier = self._sent = 0
        # A command starts with the first write, so that a refused job does not run `> file`.
        with reporting_write_errors(self.name):
            if descriptor is not None:
                self._earlier = preexisting_bytes(descriptor)
                self._use(os.dup(descriptor))
            elif self._command is None:
                self._use(os.open(name, os.O_WRONLY))

    def _use(self, descriptor: int) -> None:
        self._descriptor = descriptor
        with contextlib.suppress(OSError, AttributeError):
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None or (self._command is not None and self._child is None)

    def write(self, pieces: Sequence[Bytes]) -> None:
        last = memoryview(pieces[-1])
        cut = max(0, len(last) - self._hold_back)
        self._send([self._held, *pieces[:-1], last[:cut]])
        self._held = bytes(last[cut:])

    def _send(self, pieces: Sequence[Bytes]) -> None:
        if self._command is not None and self._child is None:
            with _explaining_limits():
                reading, writing = os.pipe()
            self._use(writing)
            try:
                self._child = self._commands.start(shell_arguments(self._command), stdin=reading)
            finally:
                os.close(reading)
        self._mid_write = True
        try:
            write_through(self._counted, pieces)
        except OSError as error:
            if isinstance(error, BrokenPipeError) and self._is_stdout:
                raise
            if self._child:
                self._close()
                ending = describe_status(self._child.wait())
                raise JobError(f"`{self._command}` {ending} before it had read all") from error
            with reporting_write_errors(self.name):
                raise
        self._mid_write = False

    def _counted(self, pieces: Sequence[Bytes]) -> int:
        assert self._descriptor is not None
        self._sent += (count := os.writev(self._descriptor, pieces))
        return count

    def finish(self) -> None:
        self._send([self._held])
        self._close()
        if self._child and self._child.wait():
            raise DataError(f"`{self._command}` {describe_status(self._child.returncode)}")
        self._commands.stop(kill=False)

    def abandon(self) -> None:
        try:
            if self._descriptor is not None and not os.isatty(self._descriptor):
                with contextlib.suppress(OSError):
                    # A write that was interrupted has cut its entry short already.
                    if not (self._take_back(self._descriptor) or self._mid_write):
                        write_all(self._descriptor, [self._held, self._on_failure])
            self._close()
            if self._child:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._child.wait(_SECONDS_TO_NOTICE_FAILURE)
        finally:
            self._commands.stop(kill=True)
            if self._child:
                self._child.wait()

    def _take_back(self, descriptor: int) -> bool:
        """Not if another program has appended too."""
        if not self._earlier:
            return False
        if self._sent and os.fstat(descriptor).st_size == self._earlier + self._sent:
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, self._earlier)
                return True
        return not self._sent

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
