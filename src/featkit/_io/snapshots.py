"""Whether a file is still the one that it was. No other module decides that.

An archive that is rewritten while it is read gives valid numbers of the wrong utterance. So a file
is known by a stamp, a few fields of its status, and any change is an error:

    file_stamp      within a run
    lasting_stamp   across runs, for the records of parts and for caches
    WatchedFile     compares an open file's stamp after each read
    FileSnapshot    all the files of a table as they were when it was opened, also in a pickle
"""

import ctypes
import itertools
import operator
import os
import stat
import time
from collections.abc import Callable, Iterable

from featkit._errors import JobError

# A plain tuple, because one is made for every file of a corpus, and records and pickles hold them.
FileStamp = tuple[int, ...]

# ctime is left out: backups, chmod and ln move it, and must not end a job.
file_stamp: Callable[[os.stat_result], FileStamp] = operator.attrgetter(
    "st_size", "st_mtime_ns", "st_ino", "st_dev"
)
# Across runs a false alarm costs only work, so this has ctime, which no program can set back.
lasting_stamp: Callable[[os.stat_result], FileStamp] = operator.attrgetter(
    "st_size", "st_mtime_ns", "st_ctime_ns", "st_ino"
)
# The half of either stamp that holds on other machines too, which number files in their own way.
STAMP_SIZE_AND_MTIME = slice(2)
# The other half, which no program can choose. It is all that tells one folder from another.
STAMP_IDENTITY = slice(2, 4)


def stamp_of_path(path: str | bytes) -> FileStamp:
    """The `file_stamp` of a file or a folder, or () for a pipe, a device or a missing file."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ()
    return file_stamp(status) if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR) else ()


def file_changed_error(name: str, how: str = "changed") -> JobError:
    """This error is never skipped: what is read after it would not belong with the rest."""
    return JobError(
        f"{name} {how} while it was being read",
        "Wait for whatever writes it, and then run the job, or open the table, again.",
    )


# One open file

# os.fstat spends most of its time on building its result, and on giving up the GIL. The C
# library's, called through PyDLL, does neither. glibc exports it from version 2.33.
_libc = ctypes.PyDLL(None)
HAS_C_FSTAT = hasattr(_libc, "fstat")
_c_fstat = _libc.fstat if HAS_C_FSTAT else lambda *_: -1
STATUS_BYTES = 256  # more than any system's struct stat


class WatchedFile:
    """An open file that another program may write to. Call `check` after each read.

    The check is on the hot path. So it first compares the raw bytes of C's struct stat with those
    that it last approved, and looks at the fields only if the bytes differ.
    """

    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor = descriptor
        self.name = name
        # Threads may share this buffer: each finds there a status at least as late as its own.
        self._raw_status = bytearray(STATUS_BYTES)
        self._raw_pointer = ctypes.byref(ctypes.c_char.from_buffer(self._raw_status))
        has_failed = _c_fstat(descriptor, self._raw_pointer)
        self._approved = b"" if has_failed else bytes(self._raw_status)
        self.status = os.fstat(descriptor)
        self.stamp = file_stamp(self.status)
        self.size = self.status.st_size

    def check(self) -> None:
        """Raise if the file has changed since it was opened.

        One check after a read is enough, since a write changes the file's times before its bytes.
        """
        if _c_fstat(self.descriptor, self._raw_pointer) or self._raw_status != self._approved:
            latest = bytes(self._raw_status)
            if file_stamp(os.fstat(self.descriptor)) != self.stamp:
                raise file_changed_error(self.name)
            self._approved = latest


# All the files of a table

MAX_STAMPED_FILES = 4096  # when a table is opened. More would take seconds on NFS.
_MAX_STAMPED_FOLDERS = 2**16

# The machine's name, the time of the snapshot in nanoseconds, and the stamps of files and folders.
# Users' pickles hold this, and old ones have a whole os.stat_result in the place of each stamp.
SavedSnapshot = tuple[str, int, dict[bytes, FileStamp]]


class FileSnapshot:
    """The files of a table as they were when it was opened.

    A table may point into a million files, which are opened long afterwards. The first
    `MAX_STAMPED_FILES` are stamped at once. Any other must be older than the snapshot, and lie in
    the folder that was there. Until `begin` is called, any file that has no stamp is admitted.
    """

    def __init__(self) -> None:
        self._taken_ns = 0
        self._files: dict[bytes, FileStamp] = {}
        self._folders: dict[bytes, FileStamp] = {}  # Their paths end in a slash.

    def begin(self, table: bytes, files: Iterable[bytes]) -> None:
        """Take the snapshot. `table` is the path of the table's file, index or folder."""
        self._taken_ns = time.time_ns()
        if os.path.isfile(table) or os.path.isdir(table):
            written_ns = os.stat(table).st_ctime_ns
            if written_ns > self._taken_ns:  # A file server's clock may be ahead of ours.
                self._taken_ns = written_ns + 10**9
            self._stamp_folder_of(os.path.join(table, b"") if os.path.isdir(table) else table)
        for path in itertools.islice(files, MAX_STAMPED_FILES):
            if stamp := stamp_of_path(path):
                self._files.setdefault(path, stamp)
                self._stamp_folder_of(path)

    def note(self, path: bytes, status: os.stat_result) -> None:
        """Stamp one more file. A job looks for all files before it reads any, so this is free."""
        if len(self._files) < 2 * MAX_STAMPED_FILES and self.admits(path, status):
            self._files[path] = file_stamp(status)

    def admits(self, path: bytes, status: os.stat_result) -> bool:
        """Whether the file that now has this path and status is the one in the snapshot."""
        if path in self._files:
            return self._files[path] == file_stamp(status)
        if not self._taken_ns:
            return True
        return not self._is_newer(status) and self._is_in_same_folder(path, status)

    def saved(self) -> SavedSnapshot:
        """The snapshot as plain data, for a pickle."""
        return os.uname().nodename, self._taken_ns, self._files | self._folders

    def resume(self, saved: SavedSnapshot) -> bool:
        """Become the saved snapshot, and say whether it admits the files that this one has seen.

        An unpickled table opens its files again, which takes a new snapshot, and then calls this.
        """
        machine, self._taken_ns, saved_stamps = saved
        if machine != os.uname().nodename:
            # This machine has other numbers for the files, or copies of them. Only times can tell.
            present = filter(os.path.exists, self._files)
            return not any(self._is_newer(os.stat(path)) for path in present)

        current_stamps = self._files
        self._files, self._folders = {}, {}
        for path, stamp in saved_stamps.items():
            stamps = self._folders if path.endswith(b"/") else self._files
            stamps[path] = file_stamp(stamp) if isinstance(stamp, os.stat_result) else stamp
        doubtful = (path for path, now in current_stamps.items() if now != self._files.get(path))
        return all(self.admits(path, os.stat(path)) for path in filter(os.path.exists, doubtful))

    def _stamp_folder_of(self, path: bytes) -> None:
        folder = _folder_of(path)
        if folder not in self._folders:
            self._folders[folder] = stamp_of_path(folder)

    def _is_newer(self, status: os.stat_result) -> bool:
        """An mtime that is later than the file's ctime was set by hand, and tells nothing."""
        return self._taken_ns < status.st_mtime_ns <= status.st_ctime_ns

    def _is_in_same_folder(self, path: bytes, status: os.stat_result) -> bool:
        """Catch an old file that was moved or linked into this place, which keeps its mtime."""
        folder = _folder_of(path)
        folder_status = os.stat(folder)
        current = file_stamp(folder_status)
        if len(self._folders) < _MAX_STAMPED_FOLDERS:
            self._folders.setdefault(folder, current)
        original = self._folders.get(folder, current)

        # mv, ln -f and rsync move the file's ctime. So do chmod and backups, which are harmless,
        # but those leave its folder alone.
        is_file_touched = self._taken_ns < status.st_ctime_ns
        if is_file_touched and (original != current or self._is_newer(folder_status)):
            return False
        # A whole folder that is renamed, or linked to, leaves the times of its files alone.
        return original[STAMP_IDENTITY] == current[STAMP_IDENTITY]


def _folder_of(path: bytes) -> bytes:
    return path.rpartition(b"/")[0] + b"/"
