"""A sink is where a writer puts bytes. This is what all sinks share, and the sink for pipes.

A write takes a list of pieces, such as a key, a header and a matrix's own memory. They go to the
system in one call, and are never joined. The sinks for files and folders are in `atomic`.
"""

import contextlib
import errno
import fcntl
import functools
import io
import os
import stat
import subprocess
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from featkit._errors import DataError, JobError
from featkit._io.processes import (
    Child,
    ChildProcesses,
    describe_status,
    reporting_start_errors,
    shell_arguments,
)
from featkit._io.specifiers import output_command

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

Bytes = bytes | bytearray | memoryview  # A view must be of single bytes, so that len() is its size.
WriteAt = Callable[[int, Sequence[Bytes]], None]  # writes pieces at an offset, from any thread


class Sink(Protocol):
    name: str

    @property
    def is_open(self) -> bool: ...

    def write(self, pieces: Sequence[Bytes]) -> None: ...


class SinkFile(io.RawIOBase):
    """A sink as a file object, for libraries that want one.

    Once the job has ended, whatever a library still writes is dropped. A library may replace the
    sink's error with one of its own, so the original is kept in `failure`.
    """

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.failure: DataError | None = None

    def close(self) -> None:
        pass  # zipfile writes its directory when it is collected, which may be after this file is.

    def writable(self) -> bool:
        return True

    def write(self, data: "ReadableBuffer") -> int:
        view = memoryview(data).cast("B")
        try:
            if self._sink.is_open:
                self._sink.write([view])
        except DataError as error:
            self.failure = error
            raise
        return len(view)


# System calls for output

_IOV_MAX = 1024  # the most pieces that one call of writev takes
_WRITE_HINTS = {
    errno.ENOENT: "Create its folder first.",
    errno.ENOSPC: "Free some space and run it again.",
}


@contextlib.contextmanager
def reporting_write_errors(name: str) -> Iterator[None]:
    """Turn an OSError into the error "cannot write NAME", which ends the job."""
    try:
        yield
    except OSError as error:
        hint = _WRITE_HINTS.get(error.errno or 0, "")
        raise JobError(f"cannot write {name}: {error.strerror}", hint) from error


def is_file(path: str) -> bool:
    """Whether an output is there. os.path.isfile would take a failing disk for a missing file."""
    with reporting_write_errors(path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return stat.S_ISREG(os.stat(path).st_mode)
    return False


def list_folder(folder: str) -> list[str]:
    """The names in a folder of outputs, or none if there is no such folder."""
    with reporting_write_errors(folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return os.listdir(folder)
    return []


def write_all(descriptor: int, pieces: Sequence[Bytes]) -> None:
    """Write every byte of the pieces, at the descriptor's position."""
    _write_fully(functools.partial(os.writev, descriptor), pieces)


def write_at(descriptor: int, offset: int, pieces: Sequence[Bytes]) -> None:
    """Write every byte of the pieces from `offset` on. The descriptor's position is not used."""

    def write_some(group: Sequence[Bytes]) -> int:
        nonlocal offset
        written = os.pwritev(descriptor, group, offset)
        offset += written
        return written

    _write_fully(write_some, pieces)


def _write_fully(write_some: Callable[[Sequence[Bytes]], int], pieces: Sequence[Bytes]) -> None:
    """Call `write_some` until all is written. Like writev, it returns how many bytes it took."""
    for first in range(0, len(pieces), _IOV_MAX):
        group = pieces[first : first + _IOV_MAX]
        written = write_some(group)
        if written == sum(map(len, group)):
            continue
        for piece in group:
            unwritten = memoryview(piece)[written:]
            written = max(0, written - len(piece))
            while unwritten:
                unwritten = unwritten[write_some([unwritten]) :]


def preexisting_bytes(descriptor: int) -> int:
    """The size of a file that the shell has opened without emptying it, as `>>` does. Else 0.

    Such a file may be one of the job's inputs, even one that a failed job never came to.
    """
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        return 0
    is_appended = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
    is_overwritten = os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
    return status.st_size if is_appended or is_overwritten else 0


# Pipes

_PIPE_BYTES = 2**20  # the largest buffer that Linux gives a pipe by default
_SECONDS_TO_NOTICE_FAILURE = 5  # that an output command gets before it is killed


class StreamSink:
    """Output to standard output, a device, a FIFO or a command.

    What has been sent cannot be taken back, so a failure must show in the stream itself:

    - The last `hold_back` bytes of each write wait for the next. A job that is killed then leaves
      a value that is cut short.
    - A job that fails, but can still act, ends the stream with `on_failure`.
    - The exception is a file that the shell appends to with `>>`, which is put back as it was.

    `descriptor` is given if `name` stands for one that is open already, as `-` does.
    """

    def __init__(
        self, name: str, descriptor: int | None, hold_back: int, on_failure: bytes
    ) -> None:
        self.name = "standard output" if name == "-" else name
        self._is_stdout = descriptor == 1
        self._hold_back = hold_back
        self._on_failure = on_failure
        self._held_back = b""
        self._is_mid_write = False
        self._preexisting_bytes = 0
        self._sent_bytes = 0
        self._descriptor: int | None = None
        # A command starts with the first write, so that a job that is refused does not run
        # `| gzip > file`, which would empty the file.
        self._command = output_command(name)
        self._processes = ChildProcesses()
        self._child: Child | None = None
        with reporting_write_errors(self.name):
            if descriptor is not None:
                self._preexisting_bytes = preexisting_bytes(descriptor)
                self._use_descriptor(os.dup(descriptor))
            elif self._command is None:
                self._use_descriptor(os.open(name, os.O_WRONLY))

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None or (self._command is not None and self._child is None)

    def write(self, pieces: Sequence[Bytes]) -> None:
        last_piece = memoryview(pieces[-1])
        cut = max(0, len(last_piece) - self._hold_back)
        self._send([self._held_back, *pieces[:-1], last_piece[:cut]])
        self._held_back = bytes(last_piece[cut:])

    def finish(self) -> None:
        """End the stream after a job that went well. An output command must succeed too."""
        self._send([self._held_back])
        self._close()
        if self._child and self._child.wait():
            raise DataError(f"`{self._command}` {describe_status(self._child.returncode)}")
        self._processes.stop(kill=False)

    def abandon(self) -> None:
        """End the stream so that its reader fails too. After `finish` this does nothing."""
        try:
            if self._descriptor is not None and not os.isatty(self._descriptor):
                with contextlib.suppress(OSError):
                    is_restored = self._restore_appended_file(self._descriptor)
                    # A write that was interrupted has cut its entry short already.
                    if not is_restored and not self._is_mid_write:
                        write_all(self._descriptor, [self._held_back, self._on_failure])
            self._close()
            if self._child:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._child.wait(_SECONDS_TO_NOTICE_FAILURE)
        finally:
            self._processes.stop(kill=True)
            if self._child:
                self._child.wait()

    def _use_descriptor(self, descriptor: int) -> None:
        self._descriptor = descriptor
        with contextlib.suppress(OSError, AttributeError):  # It may be no pipe, or not Linux.
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def _start_command(self, command: str) -> None:
        with reporting_start_errors():
            read_end, write_end = os.pipe()
        self._use_descriptor(write_end)
        try:
            self._child = self._processes.start(shell_arguments(command), stdin=read_end)
        finally:
            os.close(read_end)

    def _send(self, pieces: Sequence[Bytes]) -> None:
        if self._command is not None and self._child is None:
            self._start_command(self._command)
        self._is_mid_write = True
        try:
            _write_fully(self._write_some, pieces)
        except OSError as error:
            if isinstance(error, BrokenPipeError) and self._is_stdout:
                raise  # As after `| head`. The command line then exits quietly.
            if self._child:
                self._close()
                ending = describe_status(self._child.wait())
                raise JobError(f"`{self._command}` {ending} before it had read all") from error
            with reporting_write_errors(self.name):
                raise
        self._is_mid_write = False

    def _write_some(self, pieces: Sequence[Bytes]) -> int:
        assert self._descriptor is not None
        written = os.writev(self._descriptor, pieces)
        self._sent_bytes += written
        return written

    def _restore_appended_file(self, descriptor: int) -> bool:
        """Cut the file back to its old size, unless another program has appended to it too."""
        if not self._preexisting_bytes:
            return False
        if not self._sent_bytes:
            return True
        if os.fstat(descriptor).st_size == self._preexisting_bytes + self._sent_bytes:
            with contextlib.suppress(OSError):
                os.ftruncate(descriptor, self._preexisting_bytes)
                return True
        return False

    def _close(self) -> None:
        descriptor = self._descriptor
        self._descriptor = None
        if descriptor is not None:
            os.close(descriptor)
