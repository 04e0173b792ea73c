"""A file or a folder that appears whole or not at all.

Each is written as a draft, under a hidden name beside its own. `Outputs` then takes it through:

    finish    Check the draft, and sync it to the disk.
    publish   Rename the draft to the real name.
    abandon   Remove whatever is left. This is always called, also after `publish`.

The hidden name is fixed, so that the next run clears what a killed one has left. A lock keeps two
runs from writing the same output. Some cluster file systems have no locks, and nothing depends on
them: there the later run's output is whole, and the earlier run fails.
"""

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
    """`dir/.NAME.featkit-tmp` for `dir/NAME`. A long name is cut, to stay within 255 bytes."""
    folder, base = os.path.split(os.fsencode(path))
    return os.path.join(folder, b".%s.featkit-%s" % (base[-240:], ending))


def _open_and_lock(path: bytes, flags: int, output_name: str) -> int:
    """Open a hidden file of an output, and lock it for as long as the descriptor is open."""
    descriptor = os.open(path, os.O_WRONLY | flags, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The run that held the lock may have published this very file in the meantime.
        is_taken = not os.path.samestat(os.fstat(descriptor), os.stat(path))
    except (BlockingIOError, FileNotFoundError):
        is_taken = True
    except OSError:
        is_taken = False  # This file system has no locks.
    if is_taken:
        os.close(descriptor)
        raise _busy_error(output_name)
    return descriptor


def _busy_error(name: str) -> JobError:
    return JobError(f"another featkit is writing {name}", "Wait for it, or choose another name.")


class FileSink:
    """A sink for one file, whose draft is `.NAME.featkit-tmp`.

    If `name` is a symbolic link, the file that it leads to is replaced. Without `through_link`,
    the link itself is.
    """

    def __init__(self, name: str, disk: Disk = SCRATCH_DISK, *, through_link: bool = True) -> None:
        self.name = name
        if through_link:
            self.path = os.path.realpath(name)
        else:
            folder, base = os.path.split(name)
            self.path = f"{os.path.realpath(folder)}/{base}"
        self._draft = hidden_path_beside(self.path)
        self._disk = disk
        self._write_back = WriteBack(disk)
        self._size = 0
        self._is_finished = False
        with reporting_write_errors(name):
            # A rename would replace even a file that the user has protected.
            has_old_file = os.path.exists(self.path) and not os.path.islink(self.path)
            if has_old_file and not os.access(self.path, os.W_OK):
                raise PermissionError(errno.EACCES, "the file is write-protected")
            self._remove_stale_draft()
            self._descriptor: int | None = self._create_draft()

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
        """Give the next `size` bytes, to be written in any order. A failure takes them back."""
        assert self._descriptor is not None
        start = self._size
        try:
            yield lambda offset, pieces: self._write_at(start + offset, pieces)
        except DataError:
            with reporting_write_errors(self.name):
                os.ftruncate(self._descriptor, start)
            raise
        self._size += size

    def finish(self) -> None:
        """Sync the draft, and give it the old file's permissions. More may still be written."""
        assert self._descriptor is not None
        if not self._owns_draft():
            raise _busy_error(self.name)
        if self._is_finished:
            return
        with reporting_write_errors(self.name):
            os.close(os.dup(self._descriptor))  # NFS reports a full disk only on closing.
            with contextlib.suppress(OSError):
                os.fchmod(self._descriptor, stat.S_IMODE(os.stat(self.path).st_mode))
            self._disk.sync(self._descriptor)
        self._is_finished = True

    def differs_from_old(self) -> bool:
        """Whether publishing the draft would change the file's bytes."""
        filecmp.clear_cache()
        with reporting_write_errors(self.name):
            if not os.path.exists(self.path):
                return True
            return not filecmp.cmp(self.draft, self.path, shallow=False)

    def withdraw_old(self) -> None:
        """Remove the file that the draft will replace."""
        self._disk.remove(self.path)

    def publish(self) -> None:
        if not self._owns_draft():
            raise _busy_error(self.name)
        with reporting_write_errors(self.name):
            os.replace(self._draft, self.path)
        self._close()

    def abandon(self) -> None:
        if self._descriptor is None:
            return
        if self._owns_draft():
            with contextlib.suppress(OSError):
                os.unlink(self._draft)
        self._close()

    def _remove_stale_draft(self) -> None:
        """Remove what a killed run has left. A live run's draft is locked, which is an error."""
        with contextlib.suppress(FileNotFoundError):
            descriptor = _open_and_lock(self._draft, os.O_NOFOLLOW, self.name)
            try:
                os.unlink(self._draft)
            finally:
                os.close(descriptor)

    def _create_draft(self) -> int:
        try:
            return _open_and_lock(self._draft, os.O_CREAT | os.O_EXCL, self.name)
        except FileExistsError:
            raise _busy_error(self.name) from None

    def _owns_draft(self) -> bool:
        """Where there are no locks, a later run may have taken the name for a draft of its own."""
        assert self._descriptor is not None
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self._draft))
        except OSError:
            return False

    def _write_at(self, offset: int, pieces: Sequence[Bytes]) -> None:
        assert self._descriptor is not None
        with reporting_write_errors(self.name):
            write_at(self._descriptor, offset, pieces)
        self._is_finished = False
        self._write_back.wrote_to_file(self._descriptor, sum(map(len, pieces)))

    def _close(self) -> None:
        descriptor = self._descriptor
        assert descriptor is not None
        self._descriptor = None
        with contextlib.suppress(OSError):
            os.close(descriptor)


# This file in a folder says how the others were made. It is replaced with them.
FOLDER_RECORD_NAME = ".featkit-info"
_LOCK_NAME = b"lock"
# What file managers leave, and NFS's name for a removed file that is still open.
_LITTER = re.compile(r"\.DS_Store|\._.+|Thumbs\.db|\.nfs[0-9a-fA-F.]{4,}")


class FolderSink:
    """A sink for a folder of files. While NAME is written, these lie beside it:

        .NAME.featkit-tmp/lock      a file, since NFS cannot lock a folder
        .NAME.featkit-tmp/RANDOM/   the draft, and after publishing the folder that it has replaced
        .NAME.featkit-old/          the old folder, for a moment, where names cannot be exchanged

    No two runs share a draft, and a run renames another's draft before it empties it. That is why
    no lock is needed for the later run's output to be whole.

    Publishing deletes the old folder, so nothing of the user's may be in it. All of its files must
    match `file_names`. Each must also have a successor in the draft, unless the folder has the
    file `marker`, which shows that its files are one whole, as a pack's are.
    """

    def __init__(
        self, name: str, file_names: re.Pattern[str], marker: str | None, disk: Disk
    ) -> None:
        self.name = name
        self.path = os.path.realpath(name)
        self._marker = marker
        self._disk = disk
        self._write_back = WriteBack(disk)
        self._workspace = hidden_path_beside(self.path)
        self._displaced = hidden_path_beside(self.path, b"old")
        self._draft = self._new_name_in_workspace()
        self._file_count = 0
        self._growing_files: set[bytes] = set()
        with reporting_write_errors(name), contextlib.ExitStack() as cleanup:
            self._refuse_to_delete(
                [old for old in self.old_files() if not file_names.fullmatch(old)]
            )
            if os.path.exists(self.path) and not os.access(self.path, os.W_OK):
                raise PermissionError(errno.EACCES, "the folder is write-protected")
            self._lock_descriptor = self._claim_workspace(cleanup)
            self._clear_leftovers()
            os.mkdir(self._draft)
            self._cleanup = cleanup.pop_all()

    @property
    def draft(self) -> str:
        return os.fsdecode(self._draft)

    def old_files(self) -> list[str]:
        """The names in the folder that will be replaced, apart from litter and featkit's record."""
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return []
        return [
            name for name in names if name != FOLDER_RECORD_NAME and not _LITTER.fullmatch(name)
        ]

    def add(self, file_name: bytes, pieces: Sequence[Bytes], *, append: bool = False) -> None:
        """Write a new file. With `append`, later calls with this name add to the same file."""
        size = sum(map(len, pieces))
        with self._open(file_name, is_new=file_name not in self._growing_files) as descriptor:
            write_all(descriptor, pieces)
            if append:
                self._growing_files.add(file_name)
                self._write_back.wrote_to_file(descriptor, size)
        if not append:
            self._write_back.wrote_small_file(self._draft, self._file_count, size)

    @contextlib.contextmanager
    def reserve(self, file_name: bytes) -> Iterator[WriteAt]:
        """Give a new file, to be written in any order. A failure takes it back."""
        with self._open(file_name, is_new=True) as descriptor:

            def write(offset: int, pieces: Sequence[Bytes]) -> None:
                write_at(descriptor, offset, pieces)
                self._write_back.wrote_to_file(descriptor, sum(map(len, pieces)))

            try:
                yield write
            except DataError:
                os.unlink(os.path.join(self._draft, file_name))
                self._file_count -= 1
                raise

    def finish(self) -> None:
        """Check that the draft is complete and may replace the old folder, and sync it."""
        with self._reporting_draft_errors():
            new_files = set(map(os.fsdecode, os.listdir(self._draft)))
            if len(new_files) < self._file_count:
                raise self._lost_files_error()
            old_files = self.old_files()
            if self._marker not in old_files:
                self._refuse_to_delete([old for old in old_files if old not in new_files])
            if os.path.exists(self.path):
                shutil.copymode(self.path, self._draft)
            self._write_back.wait()
            self._disk.sync_files(self._draft, new_files, self._lock_descriptor)

    def publish(self) -> None:
        with self._reporting_draft_errors():
            if os.path.exists(self.path):
                if _exchange(self._draft, os.fsencode(self.path)):
                    return
                os.rename(self.path, self._displaced)
            os.rename(self._draft, self.path)

    def abandon(self) -> None:
        """Remove the draft, or once that is published, the old folder."""
        with contextlib.suppress(OSError), self._cleanup:
            self._resolve_displaced_folder(discard_as=self._draft)

    def _claim_workspace(self, cleanup: contextlib.ExitStack) -> int:
        """Make the hidden folder and lock it. `cleanup` is told how to undo each step."""
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._workspace)
        if os.path.islink(self._workspace):  # What it leads to is not ours to clear.
            raise NotADirectoryError(errno.ENOTDIR, f"{os.fsdecode(self._workspace)} is a link")
        cleanup.callback(self._remove_draft)

        lock = os.path.join(self._workspace, _LOCK_NAME)
        descriptor = _open_and_lock(lock, os.O_CREAT | os.O_NOFOLLOW, self.name)
        cleanup.callback(os.close, descriptor)
        cleanup.callback(os.unlink, lock)
        # Removing the draft takes two descriptors, and the job may have failed for want of any.
        # This one and the lock's are closed just before.
        cleanup.enter_context(open(os.devnull, "rb"))  # noqa: SIM115
        return descriptor

    def _new_name_in_workspace(self) -> bytes:
        return os.path.join(self._workspace, os.urandom(8).hex().encode())

    def _clear_leftovers(self) -> None:
        """Remove what earlier runs have left."""
        self._resolve_displaced_folder(discard_as=self._new_name_in_workspace())
        for leftover in set(os.listdir(self._workspace)) - {_LOCK_NAME}:
            with contextlib.suppress(OSError):  # Its own run may be removing it.
                renamed = self._new_name_in_workspace()
                os.rename(os.path.join(self._workspace, leftover), renamed)
                if os.path.isdir(renamed):
                    shutil.rmtree(renamed)
                else:
                    os.unlink(renamed)

    def _resolve_displaced_folder(self, discard_as: bytes) -> None:
        """Discard `.NAME.featkit-old` if it has been replaced, and otherwise put it back.

        A run that stopped between the two renames of `publish` has left the only copy there.
        """
        if os.path.isdir(self._displaced):
            os.rename(self._displaced, discard_as if os.path.exists(self.path) else self.path)

    def _remove_draft(self) -> None:
        try:
            shutil.rmtree(self._draft, ignore_errors=True)
        except BaseException:
            # Many files take a while, and an interrupt that comes meanwhile must not leave half.
            shutil.rmtree(self._draft, ignore_errors=True)
            raise
        finally:
            with contextlib.suppress(OSError):
                os.rmdir(self._workspace)

    @contextlib.contextmanager
    def _open(self, file_name: bytes, *, is_new: bool) -> Iterator[int]:
        flags = os.O_WRONLY | (os.O_CREAT | os.O_EXCL if is_new else os.O_APPEND)
        with reporting_write_errors(os.path.join(self.name, os.fsdecode(file_name))):
            try:
                descriptor = os.open(os.path.join(self._draft, file_name), flags, 0o666)
            except FileNotFoundError:
                raise self._lost_files_error() from None
            if is_new:
                self._file_count += 1
            try:
                yield descriptor
            finally:
                os.close(descriptor)

    @contextlib.contextmanager
    def _reporting_draft_errors(self) -> Iterator[None]:
        with reporting_write_errors(self.name):
            try:
                yield
            except FileNotFoundError:
                raise self._lost_files_error() from None

    def _refuse_to_delete(self, names: list[str]) -> None:
        if names:
            raise DataError(
                f"{self.name} holds {min(names)}, which this output would not replace",
                "Nothing is deleted unasked. Move that away, remove the folder, or name a new one.",
            )

    def _lost_files_error(self) -> JobError:
        return JobError(
            f"files of {self.name} were removed while it was written",
            "Is another featkit writing it? Wait for that, or choose another name.",
        )


_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def _exchange(one: bytes, other: bytes) -> bool:
    """Swap two names in one step, and say whether that worked. On NFS and macOS it does not."""
    try:
        system_call("renameat2", _AT_FDCWD, one, _AT_FDCWD, other, _RENAME_EXCHANGE)
    except OSError:
        return False
    return True
