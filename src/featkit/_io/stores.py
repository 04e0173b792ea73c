"""Bytes that can be read at any offset, from any thread and after a fork."""

import errno
import functools
import io
import os
import resource
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

from featkit._errors import DataError, JobError, resource_limit_error
from featkit._io.inputs import InputGuard, unguarded
from featkit._io.snapshots import FileSnapshot, WatchedFile, file_changed_error
from featkit._io.specifiers import to_bytes

MAX_OPEN_FILES = 32


class ByteStore(Protocol):
    size: int

    def read_into(self, offset: int, target: memoryview) -> int:
        """Fill `target`, unless the data ends first. Returns the number of bytes."""


def read_bytes(store: ByteStore, offset: int, count: int) -> bytes:
    buffer = memoryview(bytearray(max(0, min(count, store.size - offset))))
    return bytes(buffer[: store.read_into(offset, buffer)])


def read_chunks(store: ByteStore, offset: int, count: int) -> Iterator[bytes]:
    stop = offset + count
    return (read_bytes(store, at, min(2**20, stop - at)) for at in range(offset, stop, 2**20))


def store_crc32(store: ByteStore) -> int:
    chunks = read_chunks(store, 0, store.size)
    return functools.reduce(lambda total, chunk: zlib.crc32(chunk, total), chunks, 0)


def pread_into(descriptor: int, offset: int, target: memoryview) -> int:
    done = 0
    while done < len(target) and (count := os.preadv(descriptor, [target[done:]], offset + done)):
        done += count
    return done


class MemoryStore:
    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        self._data = memoryview(data)
        self.size = len(self._data)

    def read_into(self, offset: int, target: memoryview) -> int:
        piece = self._data[offset : offset + len(target)]
        target[: len(piece)] = piece
        return len(piece)


class FileHandle:
    """An open file. It closes with its last reference, so never under a thread that reads it."""

    descriptor = -1  # until __init__ has set it, which an interrupt may prevent

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.status = os.fstat(descriptor)
        self.size = self.status.st_size

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        try:  # noqa: SIM105 (contextlib may be gone when Python exits)
            close(self.descriptor)
        except OSError:
            pass  # Closing loses nothing of a file that is only read back.

    def read_into(self, offset: int, target: memoryview) -> int:
        return pread_into(self.descriptor, offset, target)


class WatchedHandle(WatchedFile, FileHandle):
    """One that was opened by its name, and is checked."""


class FileOpener:
    """Opens files by name, and keeps only the few that were used last open."""

    def __init__(self, guard: InputGuard = unguarded) -> None:
        # A table outlives changes of the working folder.
        self._folder = os.path.join(os.getcwdb(), b"")
        self.snapshot = FileSnapshot()
        share = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        self.open = functools.partial(_open, guard, self._folder, self.snapshot)
        self.handle = functools.lru_cache(maxsize=max(1, min(MAX_OPEN_FILES, share)))(self.open)

    def pin(self, table: str, paths: Iterable[str]) -> None:
        """From now on, refuse any of the table's files that is not as it is now."""
        files = (_location(self._folder, path) for path in paths)
        self.snapshot.begin(os.path.join(self._folder, os.fsencode(table)), files)

    def stat_and_pin(self, path: str) -> os.stat_result:
        """That pins it too."""
        self.snapshot.note(location := _location(self._folder, path), status := os.stat(location))
        return status


def _location(folder: bytes, path: str) -> bytes:
    """As os.path.join, which takes as long as opening the file."""
    return to_bytes(path) if path.startswith("/") else folder + to_bytes(path)


def _open(guard: InputGuard, folder: bytes, snapshot: FileSnapshot, path: str) -> WatchedHandle:
    location = _location(folder, path)
    try:
        # Without O_NONBLOCK, a FIFO would wait here for a writer.
        handle = WatchedHandle(os.open(location, os.O_RDONLY | os.O_NONBLOCK), path)
        if not stat.S_ISREG(handle.status.st_mode):
            raise DataError(f"cannot read {path}: it is not a plain file")
        guard(handle.status, path)
        if not snapshot.admits(location, handle.status):
            raise file_changed_error(path)
    except OSError as error:
        raise unreadable_error(path, error) from None
    return handle


def unreadable_error(name: str, error: OSError) -> DataError:
    """The machine's own trouble is never the utterance's: to skip it would lose a good one."""
    kind = JobError if error.errno == errno.ENOSPC else DataError
    return resource_limit_error(error, f"cannot read {name}") or kind(
        f"cannot read {name}: {error.strerror}"
    )


class FileStore:
    """Holds no descriptor of its own, so any number of these may wait to be read.

    It gives the bytes that the file had when this was made, or an error.
    """

    def __init__(self, files: FileOpener, path: str) -> None:
        handle = files.handle(path)
        self._files, self.path, self.stamp, self.size = files, path, handle.stamp, handle.size

    def read_into(self, offset: int, target: memoryview) -> int:
        handle = self._files.handle(self.path)
        try:
            count = pread_into(handle.descriptor, offset, target)
            self.check(handle)
        except OSError as error:
            raise unreadable_error(self.path, error) from None
        return count

    def check(self, opened: WatchedFile) -> None:
        """That what has been read through this descriptor was of the same file."""
        opened.check()
        if opened.stamp != self.stamp:
            raise file_changed_error(self.path)


class StoreAsFile(io.RawIOBase):
    """For libraries that want a file object."""

    def __init__(self, store: ByteStore) -> None:
        self._store, self._offset = store, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._store.read_into(self._offset, memoryview(buffer).cast("B"))
        self._offset += count
        return count

    def read(self, size: int = -1) -> bytes:
        data = read_bytes(self._store, self._offset, self._store.size if size < 0 else size)
        self._offset += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._offset = max(0, offset + (0, self._offset, self._store.size)[whence])
        return self._offset
