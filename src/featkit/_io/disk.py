"""What it takes for bytes and names to outlast a power cut.

A file's bytes are safe once the file is synced, and its name once its folder is. Until then they
may reach the disk in any order. Every sync goes through a `Disk`, so that --no-sync is one switch.
"""

import contextlib
import ctypes
import errno
import fcntl
import functools
import os
import threading
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from featkit._io.sinks import is_file, reporting_write_errors

# How a file system says that it cannot sync. Some virtiofs servers answer EBADF for a folder.
_UNSUPPORTED = errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EBADF
# Up to so many files are synced one by one. For more, one `syncfs` is faster, although it also
# waits for whatever other programs have written to that file system.
_FEW_FILES = 64


@dataclass(frozen=True)
class Disk:
    """Syncs files and folders, or does not, if `syncs` is false."""

    syncs: bool = True

    def sync(self, descriptor: int) -> None:
        if not self.syncs:
            return
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        # On macOS, fsync stops at the drive's cache.
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
            with contextlib.suppress(OSError):
                fcntl.fcntl(descriptor, full_sync)

    def sync_path(self, path: str | bytes | Path) -> None:
        """Sync a file or a folder."""
        if not self.syncs:
            return
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except PermissionError:  # A folder may take files, and yet not be readable.
            return
        try:
            self.sync(descriptor)
        finally:
            os.close(descriptor)

    def sync_files(self, folder: bytes, names: Collection[str], early_descriptor: int) -> None:
        """Sync new files and their folder.

        `early_descriptor` must have been opened on this file system before the files were written,
        because `syncfs` reports only the failures that came after its descriptor was opened.
        """
        if not self.syncs:
            return
        if len(names) <= _FEW_FILES or not _sync_file_system(early_descriptor):
            for name in names:
                self.sync_path(os.path.join(folder, os.fsencode(name)))
        self.sync_path(folder)

    def sync_existing(self, paths: Iterable[str]) -> None:
        """Sync outputs that are kept from an earlier run, which may have had --no-sync."""
        if not self.syncs:
            return
        folders = []
        for path in filter(is_file, paths):
            with reporting_write_errors(path):
                self.sync_path(path)
            # A link and the file that it leads to each have a folder.
            folders += [os.path.dirname(os.path.realpath(path)), os.path.dirname(path) or "."]
        for folder in dict.fromkeys(folders):
            with reporting_write_errors(folder):
                self.sync_path(folder)

    def remove(self, path: str) -> None:
        """Remove a file, if it is there, so that it stays removed."""
        with reporting_write_errors(path):
            Path(path).unlink(missing_ok=True)
            self.sync_path(Path(path).parent)

    def make_folders(self, path: str) -> None:
        """Like `mkdir -p`, and sync every folder above, up to the mount point.

        Those that were there already are synced too, since another run may just have made them.
        """
        os.makedirs(path, exist_ok=True)
        folder = Path(path).resolve()
        while self.syncs and not os.path.ismount(folder):
            folder = folder.parent
            self.sync_path(folder)


DURABLE_DISK = Disk()
SCRATCH_DISK = Disk(syncs=False)


def _sync_file_system(descriptor: int) -> bool:
    """Sync the whole file system that `descriptor` is on. Return False if that is not possible."""
    try:
        system_call("syncfs", descriptor)
    except OSError as error:
        if error.errno not in (*_UNSUPPORTED, errno.EPERM):
            raise
        return False
    return True


_WRITE_BACK_BYTES = 2**23
_SYNC_FILE_RANGE_WRITE = 2  # Start writing, and do not wait.


class WriteBack:
    """Sends data to the disk during the job, so that the last sync has little to wait for.

    This is only a hint to the system. Failures are ignored, since that last sync reports them, and
    it does no harm if threads miscount the bytes.
    """

    def __init__(self, disk: Disk) -> None:
        self._syncs = disk.syncs
        self._pending_bytes = 0
        self._thread: threading.Thread | None = None

    def wrote_to_file(self, descriptor: int, size: int) -> None:
        """Call this after each write to a large file."""
        if self._count_until_full(size):
            whole_file = ctypes.c_int64(0), ctypes.c_int64(0)
            with contextlib.suppress(OSError):
                system_call("sync_file_range", descriptor, *whole_file, _SYNC_FILE_RANGE_WRITE)

    def wrote_small_file(self, folder: bytes, file_count: int, size: int) -> None:
        """Call this after each file of a folder, which now has `file_count`.

        A system call for each would cost as much as writing it, so a thread syncs them together.
        """
        if not self._count_until_full(size) or file_count <= _FEW_FILES:
            return
        if self._thread and self._thread.is_alive():
            return
        thread = threading.Thread(target=_write_back_file_system, args=[folder], daemon=True)
        with contextlib.suppress(RuntimeError):  # There may be no thread to spare.
            thread.start()
            self._thread = thread

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def _count_until_full(self, size: int) -> bool:
        """Count more bytes, and say whether it is time to write them back."""
        self._pending_bytes += size
        if self._pending_bytes < _WRITE_BACK_BYTES:
            return False
        self._pending_bytes = 0
        return self._syncs


def _write_back_file_system(folder: bytes) -> None:
    with contextlib.suppress(OSError):
        # A new descriptor, since each is told of a failure only once, and the last sync must be.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            system_call("syncfs", descriptor)
        finally:
            os.close(descriptor)


def system_call(name: str, *arguments: object) -> None:
    """Make a Linux system call that Python lacks. Elsewhere this raises ENOSYS."""
    function = getattr(_libc(), name, None)
    if function is None:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    if function(*arguments):
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number))


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
