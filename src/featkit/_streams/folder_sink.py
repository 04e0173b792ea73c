"""A folder of files that appears whole or not at all."""

import contextlib
import ctypes
import functools
import os
import re
import shutil
from collections.abc import Iterator, Sequence

from featkit._errors import DataError
from featkit._streams.file_sink import claim, hidden_beside
from featkit._streams.sinks import Bytes, WriteAt, reporting, write_all, write_at

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _exchange(one: bytes, other: bytes) -> bool:
    """Swap two names in one step, if Linux can on this file system. On NFS it cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_AT_FDCWD, one, _AT_FDCWD, other, _RENAME_EXCHANGE) == 0


class FolderSink:
    """Fills a hidden folder, which takes the named one's place when published.

    So that nothing else is ever deleted, an older folder is replaced only if all its files match
    `own`, and then only if each is replaced, or the file `marker` shows them to be one whole.
    """

    def __init__(self, name: str, own: re.Pattern[str], marker: str | None) -> None:
        self._marker = marker
        self.name = name
        self.path = os.path.realpath(name)
        self._draft, self._old = hidden_beside(self.path), hidden_beside(self.path, b"old")
        self._is_draft = True
        with reporting(name), contextlib.ExitStack() as held:
            self._refuse_to_delete([n for n in self.old_files() if not own.fullmatch(n)])
            with contextlib.suppress(FileExistsError):
                os.mkdir(self._draft)
            lock = claim(os.open(self._draft, os.O_RDONLY | os.O_NOFOLLOW), self._draft, name)
            held.callback(os.close, lock)
            # So that a job that has run out of descriptors can still list its draft.
            self._spare = held.enter_context(open(os.devnull, "rb"))
            self._empty_draft()
            if os.path.isdir(self._old) and not os.path.exists(self.path):
                os.rename(self._old, self.path)  # A run was killed between its two renames.
            shutil.rmtree(self._old, ignore_errors=True)
            self._held = held.pop_all()

    def _empty_draft(self) -> None:
        for left in os.listdir(self._draft):
            os.unlink(os.path.join(self._draft, left))

    def old_files(self) -> list[str]:
        return os.listdir(self.path) if os.path.exists(self.path) else []

    def _refuse_to_delete(self, names: list[str]) -> None:
        if names:
            raise DataError(
                f"{self.name} holds {min(names)}, which this output would not replace",
                "Name a new folder, or remove this one first.",
            )

    def add(self, file_name: bytes, pieces: Sequence[Bytes], *, append: bool = False) -> None:
        with self._open(file_name, os.O_APPEND if append else os.O_EXCL) as descriptor:
            write_all(descriptor, pieces)

    @contextlib.contextmanager
    def reserve(self, file_name: bytes) -> Iterator[WriteAt]:
        """A new file, to be written in any order. After a failure it is taken back."""
        with self._open(file_name, os.O_EXCL) as descriptor:
            try:
                yield functools.partial(write_at, descriptor)
            except DataError:
                os.unlink(os.path.join(self._draft, file_name))
                raise

    @contextlib.contextmanager
    def _open(self, file_name: bytes, flags: int) -> Iterator[int]:
        with reporting(os.path.join(self.name, os.fsdecode(file_name))):
            path = os.path.join(self._draft, file_name)
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | flags, 0o666)
            try:
                yield descriptor
            finally:
                os.close(descriptor)

    def finish(self) -> None:
        with reporting(self.name):
            new = set(map(os.fsdecode, os.listdir(self._draft)))
            if self._marker not in (old := self.old_files()):
                self._refuse_to_delete([name for name in old if name not in new])

    def publish(self) -> None:
        with reporting(self.name):
            if os.path.exists(self.path):
                shutil.copymode(self.path, self._draft)
                self._replace_old()
            else:
                os.rename(self._draft, self.path)
        self._is_draft = False
        self._spare.close()
        with self._held:
            shutil.rmtree(self._old, ignore_errors=True)

    def _replace_old(self) -> None:
        if _exchange(self._draft, os.fsencode(self.path)):
            os.rename(self._draft, self._old)
        else:
            os.rename(self.path, self._old)
            os.rename(self._draft, self.path)

    def abandon(self) -> None:
        with self._held, contextlib.suppress(OSError):
            self._spare.close()
            if self._is_draft:
                self._empty_draft()
                os.rmdir(self._draft)
