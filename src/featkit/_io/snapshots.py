"""Whether a file is still the one that it was."""

import ctypes
import itertools
import operator
import os
import stat
import time
from collections.abc import Callable, Iterable

from featkit._errors import JobError

FileStamp = tuple[int, ...]

# Within a run. ctime is left out: backups, chmod and ln move it, and must not end a job.
file_stamp: Callable[[os.stat_result], FileStamp] = operator.attrgetter(
    "st_size", "st_mtime_ns", "st_ino", "st_dev"
)
# Across runs, where a false alarm costs only work. No program can set ctime back.
lasting_stamp: Callable[[os.stat_result], FileStamp] = operator.attrgetter(
    "st_size", "st_mtime_ns", "st_ctime_ns", "st_ino"
)
# The part of either that a job sends to its workers: other machines number files in their own way.
STAMP_SIZE_AND_MTIME = slice(2)
# The rest, which no program can choose. It is all that tells one folder from another.
STAMP_IDENTITY = slice(2, 4)

MAX_STAMPED_FILES = (
    4096  # So many are looked at when a table is opened. More would take seconds on NFS.
)
_FOLDERS = 2**16

# os.fstat spends most of its time on its result, and on giving up the GIL.
HAS_C_FSTAT = hasattr(_libc := ctypes.PyDLL(None), "fstat")  # glibc has it from 2.33
_fstat = getattr(_libc, "fstat", lambda *_: -1)
STATUS_BYTES = 256  # more than any system's struct stat

# The machine, when the table was opened, and its files and folders. Pickles hold this, and some
# have a whole status in the place of a stamp.
SavedSnapshot = tuple[str, int, dict[bytes, FileStamp]]


def file_changed_error(name: str, how: str = "changed") -> JobError:
    """Never one utterance's fault: what is read after it would not belong with the rest."""
    return JobError(
        f"{name} {how} while it was being read",
        "Wait for whatever writes it, and then run the job, or open the table, again.",
    )


def stamp_of_path(path: str | bytes) -> FileStamp:
    """Nothing for a pipe or a device, or if it is not there."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ()
    return file_stamp(status) if stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR) else ()


class WatchedFile:
    """One that another program may write to."""

    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor, self.name = descriptor, name
        # Threads may share it, since each finds there a status at least as late as its own.
        self._now = bytearray(STATUS_BYTES)
        self._pointer = ctypes.byref(ctypes.c_char.from_buffer(self._now))
        self._approved = b"" if _fstat(descriptor, self._pointer) else bytes(self._now)
        self.status = os.fstat(descriptor)
        self.stamp, self.size = file_stamp(self.status), self.status.st_size

    def check(self) -> None:
        """After a read, since a write changes the file's times before its bytes."""
        if _fstat(self.descriptor, self._pointer) or self._now != self._approved:
            now = bytes(self._now)
            if file_stamp(os.fstat(self.descriptor)) != self.stamp:
                raise file_changed_error(self.name)
            self._approved = now


class FileSnapshot:
    """The files of a table as they were when it was opened.

    Any that was not looked at then must be older than that moment, in the folder that was there.
    """

    def __init__(self) -> None:
        self._since, self._files, self._folders = (
            0,
            dict[bytes, FileStamp](),
            dict[bytes, FileStamp](),
        )

    def begin(self, table: bytes, files: Iterable[bytes]) -> None:
        """`table` is its file, its index or its folder."""
        self._since = time.time_ns()
        if os.path.isfile(table) or os.path.isdir(table):
            # A file server's clock may be ahead of ours.
            if (written := os.stat(table).st_ctime_ns) > self._since:
                self._since = written + 10**9
            self._note_folder(os.path.join(table, b"") if os.path.isdir(table) else table)
        for path in itertools.islice(files, MAX_STAMPED_FILES):
            if found := stamp_of_path(path):
                self._files.setdefault(path, found)
                self._note_folder(path)

    def _note_folder(self, path: bytes) -> None:
        if (folder := _folder_of(path)) not in self._folders:
            self._folders[folder] = stamp_of_path(folder)

    def note(self, path: bytes, status: os.stat_result) -> None:
        """A job looks for all the files before it reads any, which pins more at no cost."""
        if len(self._files) < 2 * MAX_STAMPED_FILES and self.admits(path, status):
            self._files[path] = file_stamp(status)

    def admits(self, path: bytes, status: os.stat_result) -> bool:
        if path in self._files:
            return self._files[path] == file_stamp(status)
        return not self._since or (not self._is_newer(status) and self._is_in_place(path, status))

    def _is_newer(self, status: os.stat_result) -> bool:
        """A time beyond the file's own ctime was set by hand, and tells nothing."""
        return self._since < status.st_mtime_ns <= status.st_ctime_ns

    def _is_in_place(self, path: bytes, status: os.stat_result) -> bool:
        """A folder that is renamed, or linked to, leaves the times of its files alone."""
        around = os.stat(folder := _folder_of(path))
        keep = self._folders.setdefault if len(self._folders) < _FOLDERS else self._folders.get
        first = keep(folder, now := file_stamp(around))
        # mv, ln -f and rsync keep a file's time. Unlike chmod or a backup, they change its folder.
        if self._since < status.st_ctime_ns and (first != now or self._is_newer(around)):
            return False
        return first[STAMP_IDENTITY] == now[STAMP_IDENTITY]

    def saved(self) -> SavedSnapshot:
        return os.uname().nodename, self._since, self._files | self._folders

    def resume(self, saved: SavedSnapshot) -> bool:
        """Go on as that one, and say whether it admits the files that this one has seen."""
        machine, self._since, seen = saved
        if machine != os.uname().nodename:  # It has other numbers for the files, or a copy.
            return not any(os.path.exists(x) and self._is_newer(os.stat(x)) for x in self._files)
        own, self._files, self._folders = self._files, {}, {}
        for path, old in seen.items():
            known = self._folders if path.endswith(b"/") else self._files
            known[path] = file_stamp(old) if isinstance(old, os.stat_result) else old
        others = (x for x in own if own[x] != self._files.get(x) and os.path.exists(x))
        return all(self.admits(path, os.stat(path)) for path in others)


def _folder_of(path: bytes) -> bytes:
    return path.rpartition(b"/")[0] + b"/"
