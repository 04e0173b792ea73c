"""What it takes for bytes and names to outlast a power cut.

A file's bytes are safe once it is synced, and its name once its folder is. Until then they may
reach the disk in any order.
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

# EBADF is what some virtiofs servers answer for a folder.
_UNSUPPORTED = errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EBADF
_SYNC_FILE_RANGE_WRITE = 2
_WRITE_BACK_BYTES = 2**23
# Up to so many are synced one by one, which does not wait for what other programs have written.
_FEW_FILES = 64


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def system_call(name: str, *arguments: object) -> None:
    """One of Linux's that Python lacks."""
    function = getattr(_libc(), name, None)
    if function is None or function(*arguments):
        number = ctypes.get_errno() if function else errno.ENOSYS
        raise OSError(number, os.strerror(number))


@dataclass(frozen=True)
class Disk:
    syncs: bool = True

    def sync(self, descriptor: int) -> None:
        if not self.syncs:
            return
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
        if full_sync := getattr(fcntl, "F_FULLFSYNC", None):  # macOS stops at the drive's cache.
            with contextlib.suppress(OSError):
                fcntl.fcntl(descriptor, full_sync)

    def sync_path(self, path: str | bytes | Path) -> None:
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

    def sync_files(self, folder: bytes, names: Collection[str], witness: int) -> None:
        """And their folder. `witness` was opened on this file system before they were written,
        and so is told of any failure to store them."""
        if self.syncs and len(names) > _FEW_FILES:
            try:
                system_call("syncfs", witness)
                names = ()
            except OSError as error:
                if error.errno not in (*_UNSUPPORTED, errno.EPERM):
                    raise
        for name in names if self.syncs else ():
            self.sync_path(os.path.join(folder, os.fsencode(name)))
        self.sync_path(folder)

    def sync_existing(self, paths: Iterable[str]) -> None:
        """Outputs of an earlier run, which may not have synced them, and then their folders."""
        folders: dict[str, None] = {}
        for path in filter(is_file, paths) if self.syncs else ():
            with reporting_write_errors(path):
                self.sync_path(path)
            for name in (os.path.realpath(path), path):
                folders[os.path.dirname(name) or "."] = None
        for folder in folders:
            with reporting_write_errors(folder):
                self.sync_path(folder)

    def remove(self, path: str) -> None:
        with reporting_write_errors(path):
            Path(path).unlink(missing_ok=True)
            self.sync_path(Path(path).parent)

    def make_folders(self, path: str) -> None:
        """Those that are there already may be another run's, and just as new."""
        os.makedirs(path, exist_ok=True)
        folder = Path(path).resolve()
        while self.syncs and not os.path.ismount(folder):
            self.sync_path(folder := folder.parent)


DURABLE_DISK, SCRATCH_DISK = Disk(), Disk(syncs=False)


class WriteBack:
    """Sends data on its way during the job, so that the last sync has little to wait for.

    That sync reports any failure. Threads may miscount the bytes, which does no harm.
    """

    def __init__(self, disk: Disk) -> None:
        self._syncs, self._bytes = disk.syncs, 0
        self._thread: threading.Thread | None = None

    def _is_due(self, more: int) -> bool:
        self._bytes += more
        if self._bytes < _WRITE_BACK_BYTES:
            return False
        self._bytes = 0
        return self._syncs

    def of_file(self, descriptor: int, written: int) -> None:
        if self._is_due(written):
            whole = ctypes.c_int64(0), ctypes.c_int64(0)
            with contextlib.suppress(OSError):
                system_call("sync_file_range", descriptor, *whole, _SYNC_FILE_RANGE_WRITE)

    def of_folder(self, folder: bytes, files: int, written: int) -> None:
        """For small files, where a call for each would cost as much as writing it."""
        is_due = self._is_due(written) and files > _FEW_FILES
        if is_due and not (self._thread and self._thread.is_alive()):
            thread = threading.Thread(target=_write_back_all, args=[folder], daemon=True)
            with contextlib.suppress(RuntimeError):  # There may be no thread to spare.
                thread.start()
                self._thread = thread

    def wait(self) -> None:
        if self._thread:
            self._thread.join()


def _write_back_all(folder: bytes) -> None:
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)  # Its own, since each hears of a failure once.
        try:
            system_call("syncfs", descriptor)
        finally:
            os.close(descriptor)
