"""One destination of bytes: a file that appears whole or not at all, or a stream."""

import contextlib
import errno
import fcntl
import filecmp
import functools
import io
import os
import stat
import subprocess
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any

from featkit.errors import DataError, JobError
from featkit.streams.commands import Commands, describe_status, shell
from featkit.streams.names import output_command

Bytes = bytes | bytearray | memoryview  # of single bytes, so that len() is the size

_IOV_MAX = 1024
_PIPE_BYTES = 2**20
_SECONDS_TO_NOTICE_FAILURE = 5


def write_all(descriptor: int, pieces: Sequence[Bytes]) -> None:
    _write_through(functools.partial(os.writev, descriptor), pieces)


def _write_through(write: Callable[[Sequence[Bytes]], int], pieces: Sequence[Bytes]) -> None:
    for first in range(0, len(pieces), _IOV_MAX):
        group = pieces[first : first + _IOV_MAX]
        written = write(group)
        if written < sum(map(len, group)):
            for piece in group:
                rest, written = memoryview(piece)[written:], max(0, written - len(piece))
                while rest:
                    rest = rest[write([rest]) :]


@contextlib.contextmanager
def reporting(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        hints = {
            errno.ENOENT: "Create its folder first.",
            errno.ENOSPC: "Free some space and run it again.",
        }
        hint = hints.get(error.errno or 0, "")
        raise JobError(f"cannot write {name}: {error.strerror}", hint) from error


def hidden_beside(path: str, ending: bytes = b"tmp") -> bytes:
    folder, base = os.path.split(os.fsencode(path))
    return os.path.join(folder, b".%s.featkit-%s" % (base[-240:], ending))


def claim(descriptor: int, draft: bytes, name: str) -> int:
    """Lock the draft of the output `name`, which `descriptor` has open."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The run that held the lock may have published this very file in the meantime.
        taken = not os.path.samestat(os.fstat(descriptor), os.stat(draft))
    except (BlockingIOError, FileNotFoundError):
        taken = True
    except OSError:
        taken = False  # Some cluster file systems have no locks.
    if taken:
        os.close(descriptor)
        raise _busy(name)
    return descriptor


def _busy(name: str) -> DataError:
    return JobError(f"another featkit is writing {name}", "Wait for it, or choose another name.")


class FileSink:
    """Writes beside its file under a hidden name, and takes the file's place when published.

    The hidden name is fixed, so that the next run clears what a killed one left. A lock on it
    keeps two runs apart. Where there are no locks, the later run takes the name for a file of its
    own, and the earlier one fails.
    """

    def __init__(self, name: str, *, through_link: bool = True) -> None:
        self.name = name
        folder, base = os.path.split(name)
        self.path = os.path.realpath(name) if through_link else f"{os.path.realpath(folder)}/{base}"
        self._draft = hidden_beside(self.path)
        self._size, self._writes = 0, deque[Future[None]]()
        with reporting(name):
            is_file = os.path.exists(self.path) and not os.path.islink(self.path)
            if is_file and not os.access(self.path, os.W_OK):
                raise PermissionError(errno.EACCES, "the file is write-protected")
            with contextlib.suppress(FileNotFoundError):
                left = claim(os.open(self._draft, os.O_WRONLY | os.O_NOFOLLOW), self._draft, name)
                try:
                    os.unlink(self._draft)
                finally:
                    os.close(left)
            try:
                descriptor = os.open(self._draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            except FileExistsError:
                raise _busy(name) from None
            self._descriptor: int | None = claim(descriptor, self._draft, name)

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    def write(self, pieces: Sequence[Bytes]) -> None:
        self._write_at(self._reserve(pieces), pieces)

    def write_on(self, threads: Executor, pieces: Sequence[Bytes]) -> Future[None]:
        """As `write`, but on one of these threads. The pieces must last until it is done."""
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()
        self._writes.append(threads.submit(self._write_at, self._reserve(pieces), pieces))
        return self._writes[-1]

    def _reserve(self, pieces: Sequence[Bytes]) -> int:
        offset, self._size = self._size, self._size + sum(map(len, pieces))
        return offset

    def _write_at(self, offset: int, pieces: Sequence[Bytes]) -> None:
        def write(group: Sequence[Bytes]) -> int:
            nonlocal offset
            assert self._descriptor is not None
            offset += (written := os.pwritev(self._descriptor, group, offset))
            return written

        with reporting(self.name):
            _write_through(write, pieces)

    def finish(self) -> None:
        assert self._descriptor is not None
        for write in self._writes:
            write.result()
        if not self._owns_draft():
            raise _busy(self.name)
        with reporting(self.name):
            os.close(os.dup(self._descriptor))  # NFS reports a full disk only on closing.
            with contextlib.suppress(OSError):
                os.fchmod(self._descriptor, stat.S_IMODE(os.stat(self.path).st_mode))

    def _owns_draft(self) -> bool:
        assert self._descriptor is not None
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._draft))
        except OSError:
            return False

    def differs_from_old(self) -> bool:
        filecmp.clear_cache()
        with reporting(self.name):
            return not os.path.exists(self.path) or not filecmp.cmp(
                os.fsdecode(self._draft), self.path, shallow=False
            )

    def withdraw_old(self) -> None:
        with reporting(self.name), contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)

    def publish(self) -> None:
        if not self._owns_draft():
            raise _busy(self.name)
        with reporting(self.name):
            os.replace(self._draft, self.path)
        self._close()

    def abandon(self) -> None:
        if self._descriptor is not None:
            for write in self._writes:
                if not write.cancel():
                    write.exception()  # Waits, so that it does not outlast the descriptor.
            if self._owns_draft():
                with contextlib.suppress(OSError):
                    os.unlink(self._draft)
            self._close()

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        assert descriptor is not None
        with contextlib.suppress(OSError):
            os.close(descriptor)


class StreamSink:
    """Standard output, a device, a FIFO or a command.

    What has been written cannot be taken back, so a failure must show in the stream itself. The
    last `hold_back` bytes always wait for the next write: a killed job then leaves a value that is
    cut short. A job that can still act ends the stream with `on_failure`.
    """

    def __init__(self, name: str, descriptor: int | None, hold_back: int, on_failure: bytes):
        self.name = "standard output" if name == "-" else name
        self._is_stdout = descriptor == 1
        self._hold_back, self._on_failure = hold_back, on_failure
        self._held, self._mid_write = b"", False
        self._command = output_command(name)
        self._commands = Commands()
        self._child: subprocess.Popen[bytes] | None = None
        self._descriptor: int | None = None
        # A command starts with the first write, so that a refused job does not run `> file`.
        with reporting(self.name):
            if descriptor is not None:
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
            reading, writing = os.pipe()
            self._use(writing)
            self._child = self._commands.start(shell(self._command), stdin=reading)
            os.close(reading)
        assert self._descriptor is not None
        self._mid_write = True
        try:
            write_all(self._descriptor, pieces)
        except OSError as error:
            if isinstance(error, BrokenPipeError) and self._is_stdout:
                raise
            if self._child:
                self._close()
                ending = describe_status(self._child.wait())
                raise JobError(f"`{self._command}` {ending} before it had read all") from error
            with reporting(self.name):
                raise
        self._mid_write = False

    def finish(self) -> None:
        self._send([self._held])
        self._close()
        if self._child and self._child.wait():
            raise DataError(f"`{self._command}` {describe_status(self._child.returncode)}")
        self._commands.stop(kill=False)

    def abandon(self) -> None:
        try:
            # A write that was interrupted has cut its entry short already.
            if self._descriptor is not None and not self._mid_write:
                with contextlib.suppress(OSError):
                    if not os.isatty(self._descriptor):
                        write_all(self._descriptor, [self._held, self._on_failure])
            self._close()
            if self._child:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._child.wait(_SECONDS_TO_NOTICE_FAILURE)
        finally:
            self._commands.stop(kill=True)
            if self._child:
                self._child.wait()

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


class SinkFile(io.RawIOBase):
    """For libraries that want a file object. Once the job has ended, it drops what they write."""

    def __init__(self, sink: FileSink | StreamSink) -> None:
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
