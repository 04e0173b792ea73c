"""What every destination of bytes shares."""

import contextlib
import errno
import fcntl
import functools
import io
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from featkit._errors import DataError, JobError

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


def is_file(path: str) -> bool:
    """os.path.isfile would take a failing disk for one that lacks the file."""
    with reporting(path), contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return stat.S_ISREG(os.stat(path).st_mode)
    return False


def names_in(folder: str) -> list[str]:
    """A folder that is not there has none."""
    with reporting(folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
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


def earlier_bytes(descriptor: int) -> int:
    """The size of a file that the shell has opened without emptying it, as `>>` does.

    It may be one of the job's inputs, even one that a failed job never came to.
    """
    status = os.fstat(descriptor)
    if not stat.S_ISREG(status.st_mode):
        return 0
    is_appended = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
    is_overwritten = os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
    return status.st_size if is_appended or is_overwritten else 0
