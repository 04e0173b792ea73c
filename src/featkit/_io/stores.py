"""Bytes that can be read at any offset, from any thread, and after a fork.

A decoder or a table reader takes a `ByteStore`, and need not know where the bytes are: in memory
(`MemoryStore`), in a file (`FileStore`), or saved from a pipe (`SpooledBytes` in `spool`). A store
has no position of its own, so threads and forked workers never disturb each other.
"""

import errno
import functools
import io
import os
import resource
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Protocol

from featkit._errors import DataError, JobError, resource_limit_error
from featkit._io.inputs import InputGuard, unguarded
from featkit._io.snapshots import FileSnapshot, WatchedFile, file_changed_error
from featkit._io.specifiers import to_bytes

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAX_OPEN_FILES = 32  # that one reader keeps open
_CHUNK_BYTES = 2**20


class ByteStore(Protocol):
    size: int

    def read_into(self, offset: int, target: memoryview) -> int:
        """Fill `target` from `offset` on, unless the data ends first. Return the bytes read."""


def read_bytes(store: ByteStore, offset: int, count: int) -> bytes:
    """`count` bytes, or fewer at the end. A count that is far too large takes no memory."""
    buffer = memoryview(bytearray(max(0, min(count, store.size - offset))))
    return bytes(buffer[: store.read_into(offset, buffer)])


def read_chunks(store: ByteStore, offset: int, count: int) -> Iterator[bytes]:
    """`count` bytes from `offset` on, a megabyte at a time."""
    stop = offset + count
    for start in range(offset, stop, _CHUNK_BYTES):
        yield read_bytes(store, start, min(_CHUNK_BYTES, stop - start))


def store_crc32(store: ByteStore) -> int:
    checksum = 0
    for chunk in read_chunks(store, 0, store.size):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


class MemoryStore:
    """A store of bytes that are in memory. They are not copied."""

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        self._data = memoryview(data)
        self.size = len(self._data)

    def read_into(self, offset: int, target: memoryview) -> int:
        piece = self._data[offset : offset + len(target)]
        target[: len(piece)] = piece
        return len(piece)


class StoreAsFile(io.RawIOBase):
    """A store as a seekable file object, for libraries that want one."""

    def __init__(self, store: ByteStore) -> None:
        self._store = store
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        count = self._store.read_into(self._position, memoryview(buffer).cast("B"))
        self._position += count
        return count

    def read(self, size: int = -1) -> bytes:
        data = read_bytes(self._store, self._position, self._store.size if size < 0 else size)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._store.size
        self._position = max(0, offset)
        return self._position


# Files


def pread_into(descriptor: int, offset: int, target: memoryview) -> int:
    """`ByteStore.read_into` for a descriptor. One system call may give less than was asked for."""
    done = 0
    while done < len(target):
        count = os.preadv(descriptor, [target[done:]], offset + done)
        if not count:
            break
        done += count
    return done


def unreadable_error(name: str, error: OSError) -> DataError:
    """The error for a failed read. It may be skipped unless the machine is to blame.

    To skip an utterance because descriptors or disk space ran out would lose a good one.
    """
    if limit_error := resource_limit_error(error, f"cannot read {name}"):
        return limit_error
    error_type = JobError if error.errno == errno.ENOSPC else DataError
    return error_type(f"cannot read {name}: {error.strerror}")


class FileHandle:
    """A store that owns a descriptor.

    The descriptor is closed with the handle's last reference, so never under a thread that reads.
    """

    descriptor = -1  # until __init__ has set it, which an interrupt may prevent

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.status = os.fstat(descriptor)
        self.size = self.status.st_size

    # When Python exits, the modules `os` and `contextlib` may be gone before this runs.
    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        try:  # noqa: SIM105
            close(self.descriptor)
        except OSError:
            pass  # A failure to close loses nothing of a file that is only read back.

    def read_into(self, offset: int, target: memoryview) -> int:
        return pread_into(self.descriptor, offset, target)


class WatchedHandle(WatchedFile, FileHandle):
    """A handle of one of the user's files, with a `check` that the file has not changed."""


class FileOpener:
    """Opens the files of one table or corpus by name.

    `open(path)` gives a new handle. `handle(path)` shares one, and keeps only the most recently
    used files open. Relative paths start from the working folder of the moment when the opener was
    made, since a table outlives changes of that folder.
    """

    def __init__(self, guard: InputGuard = unguarded) -> None:
        self._folder = os.path.join(os.getcwdb(), b"")
        self.snapshot = FileSnapshot()
        descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        kept_open = max(1, min(MAX_OPEN_FILES, descriptor_limit // 4))
        # A cache of a method would refer back to the opener, and its files would then stay open
        # until the garbage collector next looked for cycles.
        self.open = functools.partial(_open_watched, guard, self._folder, self.snapshot)
        self.handle = functools.lru_cache(maxsize=kept_open)(self.open)

    def pin(self, table: str, paths: Iterable[str]) -> None:
        """From now on, refuse any of the table's files that is not as it is now."""
        files = (_full_path(self._folder, path) for path in paths)
        self.snapshot.begin(os.path.join(self._folder, os.fsencode(table)), files)

    def stat_and_pin(self, path: str) -> os.stat_result:
        """The status of a file, which is also added to the snapshot."""
        full_path = _full_path(self._folder, path)
        status = os.stat(full_path)
        self.snapshot.note(full_path, status)
        return status


def _full_path(folder: bytes, path: str) -> bytes:
    """What os.path.join gives, which would take as long as opening the file."""
    return to_bytes(path) if path.startswith("/") else folder + to_bytes(path)


def _open_watched(
    guard: InputGuard, folder: bytes, snapshot: FileSnapshot, path: str
) -> WatchedHandle:
    full_path = _full_path(folder, path)
    try:
        # Without O_NONBLOCK, a FIFO would wait here for a writer.
        handle = WatchedHandle(os.open(full_path, os.O_RDONLY | os.O_NONBLOCK), path)
        if not stat.S_ISREG(handle.status.st_mode):
            raise DataError(f"cannot read {path}: it is not a plain file")
        guard(handle.status, path)
        if not snapshot.admits(full_path, handle.status):
            raise file_changed_error(path)
    except OSError as error:
        raise unreadable_error(path, error) from None
    return handle


class FileStore:
    """A store that gives the bytes that a file had when the store was made, or an error.

    It borrows a descriptor from the opener for each read, so any number of these may be waiting.
    """

    def __init__(self, files: FileOpener, path: str) -> None:
        handle = files.handle(path)
        self._files = files
        self.path = path
        self.stamp = handle.stamp
        self.size = handle.size

    def read_into(self, offset: int, target: memoryview) -> int:
        handle = self._files.handle(self.path)
        try:
            count = pread_into(handle.descriptor, offset, target)
            self.check(handle)
        except OSError as error:
            raise unreadable_error(self.path, error) from None
        return count

    def check(self, opened: WatchedFile) -> None:
        """Raise unless what has been read through `opened` came from this store's file."""
        opened.check()
        if opened.stamp != self.stamp:
            raise file_changed_error(self.path)
