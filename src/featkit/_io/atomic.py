"""A file that appears whole or not at all."""

import contextlib
import errno
import fcntl
import filecmp
import os
import re
import shutil
import stat
from collections.abc import Iterator, Sequence

from featkit._errors import DataError, JobError
from featkit._io.disk import SCRATCH_DISK, Disk, WriteBack, system_call
from featkit._io.sinks import Bytes, WriteAt, reporting_write_errors, write_all, write_at


def hidden_path_beside(path: str, ending: bytes = b"tmp") -> bytes:
    folder, base = os.path.split(os.fsencode(path))
    return os.path.join(folder, b".%s.featkit-%s" % (base[-240:], ending))


def _lock_draft(descriptor: int, draft: bytes, name: str) -> int:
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

    def __init__(self, name: str, disk: Disk = SCRATCH_DISK, *, through_link: bool = True) -> None:
        self.name, self._disk, self._write_back = name, disk, WriteBack(disk)
        folder, base = os.path.split(name)
        self.path = os.path.realpath(name) if through_link else f"{os.path.realpath(folder)}/{base}"
        self._draft = hidden_path_beside(self.path)
        self._size, self._is_finished = 0, False
        with reporting_write_errors(name):
            is_file = os.path.exists(self.path) and not os.path.islink(self.path)
            if is_file and not os.access(self.path, os.W_OK):
                raise PermissionError(errno.EACCES, "the file is write-protected")
            with contextlib.suppress(FileNotFoundError):
                left = _lock_draft(
                    os.open(self._draft, os.O_WRONLY | os.O_NOFOLLOW), self._draft, name
                )
                try:
                    os.unlink(self._draft)
                finally:
                    os.close(left)
            try:
                descriptor = os.open(self._draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            except FileExistsError:
                raise _busy(name) from None
            self._descriptor: int | None = _lock_draft(descriptor, self._draft, name)

    @property
    def draft(self) -> str:
        return os.fsdecode(self._draft)

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    def write(self, pieces: Sequence[Bytes]) -> None:
        self._write_at(self._size, pieces)
        self._size += sum(map(len, pieces))

    @contextlib.contextmanager
    def reserve(self, size: int) -> Iterator[WriteAt]:
        """The next bytes, to be written in any order. After a failure they are taken back."""
        assert self._descriptor is not None
        start = self._size
        try:
            yield lambda offset, pieces: self._write_at(start + offset, pieces)
        except DataError:
            with reporting_write_errors(self.name):
                os.ftruncate(self._descriptor, start)
            raise
        self._size += size

    def _write_at(self, offset: int, pieces: Sequence[Bytes]) -> None:
        assert self._descriptor is not None
        with reporting_write_errors(self.name):
            write_at(self._descriptor, offset, pieces)
        self._is_finished = False
        self._write_back.of_file(self._descriptor, sum(map(len, pieces)))

    def finish(self) -> None:
        assert self._descriptor is not None
        if not self._owns_draft():
            raise _busy(self.name)
        if self._is_finished:
            return
        with reporting_write_errors(self.name):
            os.close(os.dup(self._descriptor))  # NFS reports a full disk only on closing.
            with contextlib.suppress(OSError):
                os.fchmod(self._descriptor, stat.S_IMODE(os.stat(self.path).st_mode))
            self._disk.sync(self._descriptor)
        self._is_finished = True

    def _owns_draft(self) -> bool:
        assert self._descriptor is not None
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._draft))
        except OSError:
            return False

    def differs_from_old(self) -> bool:
        filecmp.clear_cache()
        with reporting_write_errors(self.name):
            return not os.path.exists(self.path) or not filecmp.cmp(
                self.draft, self.path, shallow=False
            )

    def withdraw_old(self) -> None:
        self._disk.remove(self.path)

    def publish(self) -> None:
        if not self._owns_draft():
            raise _busy(self.name)
        with reporting_write_errors(self.name):
            os.replace(self._draft, self.path)
        self._close()

    def abandon(self) -> None:
        if self._descriptor is not None:
            if self._owns_draft():
                with contextlib.suppress(OSError):
                    os.unlink(self._draft)
            self._close()

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        assert descriptor is not None
        with contextlib.suppress(OSError):
            os.close(descriptor)


# MERGED: A folder of files that appears whole or not at all. While NAME is written, these lie beside it:
# MERGED: .NAME.featkit-tmp/lock     a file, since NFS cannot lock a folder
# MERGED: .NAME.featkit-tmp/RANDOM/  the draft, and after publishing the folder that it has replaced
# MERGED: .NAME.featkit-old/         the old folder, for a moment, where two names cannot be exchanged
# MERGED: Nothing depends on the lock. No two runs share a draft, and a run renames another's before it
# MERGED: empties it. So without locks the later run is whole, and the earlier one fails.


_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
FOLDER_RECORD_NAME = ".featkit-info"  # It describes the other files, and goes when they do.
# What a file manager leaves, and NFS's name for a removed file that is still open.
_LITTER = re.compile(r"\.DS_Store|\._.+|Thumbs\.db|\.nfs[0-9a-fA-F.]{4,}")


def _exchange(one: bytes, other: bytes) -> bool:
    """Swap two names in one step, if Linux can on this file system. On NFS it cannot."""
    try:
        system_call("renameat2", _AT_FDCWD, one, _AT_FDCWD, other, _RENAME_EXCHANGE)
    except OSError:
        return False
    return True


class FolderSink:
    """Fills a hidden folder, which takes the named one's place when published.

    So that nothing else is ever deleted, an older folder is replaced only if all its files match
    `own`, and then only if each is replaced, or the file `marker` shows them to be one whole.
    """

    def __init__(self, name: str, own: re.Pattern[str], marker: str | None, disk: Disk) -> None:
        self._marker, self._disk, self._write_back = marker, disk, WriteBack(disk)
        self.name = name
        self.path = os.path.realpath(name)
        self._hidden, self._old = (
            hidden_path_beside(self.path),
            hidden_path_beside(self.path, b"old"),
        )
        self._draft, lock = self._new_name(), os.path.join(self._hidden, b"lock")
        self._count, self._growing = 0, set[bytes]()
        with reporting_write_errors(name), contextlib.ExitStack() as held:
            self._refuse_to_delete([n for n in self.old_files() if not own.fullmatch(n)])
            if os.path.exists(self.path) and not os.access(self.path, os.W_OK):
                raise PermissionError(errno.EACCES, "the folder is write-protected")
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._hidden)
            if os.path.islink(self._hidden):  # What it leads to is not ours to clear.
                raise NotADirectoryError(errno.ENOTDIR, f"{os.fsdecode(self._hidden)} is a link")
            held.callback(self._remove_draft)
            flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW
            self._lock = _lock_draft(os.open(lock, flags, 0o666), lock, name)
            held.callback(os.close, self._lock)
            held.callback(os.unlink, lock)
            # With the lock's, the two descriptors that it takes to remove the draft.
            held.enter_context(open(os.devnull, "rb"))
            self._clear_leftovers()
            os.mkdir(self._draft)
            self._held = held.pop_all()

    @property
    def draft(self) -> str:
        return os.fsdecode(self._draft)

    def _new_name(self) -> bytes:
        return os.path.join(self._hidden, os.urandom(8).hex().encode())

    def _clear_leftovers(self) -> None:
        self._settle_old(self._new_name())
        for left in set(os.listdir(self._hidden)) - {b"lock"}:
            with contextlib.suppress(OSError):  # Its own run may be removing it.
                os.rename(os.path.join(self._hidden, left), taken := self._new_name())
                shutil.rmtree(taken) if os.path.isdir(taken) else os.unlink(taken)

    def _settle_old(self, if_replaced: bytes) -> None:
        """A run that stopped between its two renames has left the only copy there."""
        if os.path.isdir(self._old):
            os.rename(self._old, if_replaced if os.path.exists(self.path) else self.path)

    def _remove_draft(self) -> None:
        """Many files take a while, so an interrupt that comes meanwhile must not leave half."""
        try:
            shutil.rmtree(self._draft, ignore_errors=True)
        except BaseException:
            shutil.rmtree(self._draft, ignore_errors=True)
            raise
        finally:
            with contextlib.suppress(OSError):
                os.rmdir(self._hidden)

    def old_files(self) -> list[str]:
        try:
            return [
                name
                for name in os.listdir(self.path)
                if not _LITTER.fullmatch(name) and name != FOLDER_RECORD_NAME
            ]
        except FileNotFoundError:
            return []

    def _refuse_to_delete(self, names: list[str]) -> None:
        if names:
            raise DataError(
                f"{self.name} holds {min(names)}, which this output would not replace",
                "Nothing is deleted unasked. Move that away, remove the folder, or name a new one.",
            )

    def _lost(self) -> JobError:
        return JobError(
            f"files of {self.name} were removed while it was written",
            "Is another featkit writing it? Wait for that, or choose another name.",
        )

    def add(self, file_name: bytes, pieces: Sequence[Bytes], *, append: bool = False) -> None:
        with self._open(file_name, is_new=file_name not in self._growing) as descriptor:
            write_all(descriptor, pieces)
            if append:
                self._growing.add(file_name)
                self._write_back.of_file(descriptor, sum(map(len, pieces)))
        if not append:
            self._write_back.of_folder(self._draft, self._count, sum(map(len, pieces)))

    @contextlib.contextmanager
    def reserve(self, file_name: bytes) -> Iterator[WriteAt]:
        """A new file, to be written in any order. After a failure it is taken back."""

        def write(offset: int, pieces: Sequence[Bytes]) -> None:
            write_at(descriptor, offset, pieces)
            self._write_back.of_file(descriptor, sum(map(len, pieces)))

        with self._open(file_name, is_new=True) as descriptor:
            try:
                yield write
            except DataError:
                os.unlink(os.path.join(self._draft, file_name))
                self._count -= 1
                raise

    @contextlib.contextmanager
    def _open(self, file_name: bytes, *, is_new: bool) -> Iterator[int]:
        flags = os.O_WRONLY | (os.O_CREAT | os.O_EXCL if is_new else os.O_APPEND)
        with reporting_write_errors(os.path.join(self.name, os.fsdecode(file_name))):
            try:
                descriptor = os.open(os.path.join(self._draft, file_name), flags, 0o666)
            except FileNotFoundError:
                raise self._lost() from None
            self._count += is_new
            try:
                yield descriptor
            finally:
                os.close(descriptor)

    @contextlib.contextmanager
    def _with_draft(self) -> Iterator[None]:
        with reporting_write_errors(self.name):
            try:
                yield
            except FileNotFoundError:
                raise self._lost() from None

    def finish(self) -> None:
        with self._with_draft():
            new = set(map(os.fsdecode, os.listdir(self._draft)))
            if len(new) < self._count:
                raise self._lost()
            if self._marker not in (old := self.old_files()):
                self._refuse_to_delete([name for name in old if name not in new])
            if os.path.exists(self.path):
                shutil.copymode(self.path, self._draft)
            self._write_back.wait()
            self._disk.sync_files(self._draft, new, self._lock)

    def publish(self) -> None:
        with self._with_draft():
            if os.path.exists(self.path):
                if _exchange(self._draft, os.fsencode(self.path)):
                    return
                os.rename(self.path, self._old)
            os.rename(self._draft, self.path)

    def abandon(self) -> None:
        """Remove the draft, or once that is published, the old folder."""
        with contextlib.suppress(OSError), self._held:
            self._settle_old(self._draft)
