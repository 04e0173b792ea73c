"""One data directory's files in a feature folder, and the locks that keep runs apart.

raw_KIND_NAME.J.ark              the features of part J
cmvn_KIND_NAME.ark               statistics by speaker
.featkit/raw_KIND_NAME.J.stats   each utterance's statistics in turn, as little-endian float64
.featkit/raw_KIND_NAME.J.record  written last
.featkit/raw_KIND_NAME.J.lock    held while the part is written
.featkit/raw_KIND_NAME.lock      held while anything is published; names the data directory
"""

import contextlib
import fcntl
import logging
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from featkit._commands.directory import records
from featkit._commands.directory.records import Record
from featkit._errors import DataError, UsageError
from featkit._streams.sinks import reporting

_log = logging.getLogger(__name__)


class FeatureFolder:
    def __init__(self, data_dir: str, feat_dir: str | None, kind: str) -> None:
        self.data_dir = os.path.realpath(data_dir)
        self.path = _absolute(os.path.join(data_dir, "data") if feat_dir is None else feat_dir)
        self._name = f"{kind}_{os.path.basename(_absolute(data_dir))}"
        self._hidden = os.path.join(self.path, ".featkit")
        self.cmvn = os.path.join(self.path, f"cmvn_{self._name}.ark")
        if "\n" in self.cmvn or "\r" in self.cmvn:
            raise UsageError(f"an index cannot hold the name {self.cmvn!r}", "Choose another.")

    def archive(self, number: int) -> str:
        return os.path.join(self.path, f"raw_{self._name}.{number}.ark")

    def statistics(self, number: int) -> str:
        return self._own(f"{number}.stats")

    def record(self, number: int) -> str:
        return self._own(f"{number}.record")

    def _own(self, ending: str) -> str:
        return os.path.join(self._hidden, f"raw_{self._name}.{ending}")

    def prepare(self) -> None:
        with reporting(self.path):
            os.makedirs(self._hidden, exist_ok=True)
        with self.publishing():
            pass

    def numbers(self) -> list[int]:
        """Of the parts that were ever begun."""
        own = re.compile(re.escape(f"raw_{self._name}.") + r"([0-9]+)\.lock")
        names = os.listdir(self._hidden) if os.path.isdir(self._hidden) else []
        return [int(match[1]) for name in names if (match := own.fullmatch(name))]

    def earlier_parts(self) -> int | None:
        """How many parts the last run had."""
        paths = [path for path in map(self.record, self.numbers()) if os.path.exists(path)]
        record = _read(max(paths, key=os.path.getmtime)) if paths else None
        return record.parts if record else None

    def stamps(self, number: int) -> list[list[int]]:
        statuses = map(os.stat, (self.archive(number), self.statistics(number)))
        return [[status.st_size, status.st_mtime_ns] for status in statuses]

    def read_record(self, number: int) -> Record | None:
        return _read(self.record(number))

    def is_intact(self, number: int, record: Record) -> bool:
        try:
            return self.stamps(number) == record.files
        except FileNotFoundError:
            return False

    def remove_beyond(self, parts: int) -> None:
        for number in self.numbers():
            if number > parts:
                own = self.record(number), self.archive(number), self.statistics(number)
                for path in (*own, self._own(f"{number}.lock")):
                    with reporting(path):
                        Path(path).unlink(missing_ok=True)

    def back_up(self, name: str) -> None:
        """Copy a file of the data directory to .backup/, as Kaldi's scripts do."""
        path, backups = os.path.join(self.data_dir, name), os.path.join(self.data_dir, ".backup")
        if os.path.exists(path):
            with reporting(backups):
                os.makedirs(backups, exist_ok=True)
                copy = os.path.join(backups, os.path.basename(name))
                Path(copy).unlink(missing_ok=True)
                shutil.copyfile(path, copy)

    def withdraw_index_of(self, number: int) -> None:
        """Before an archive is replaced, so that no offset into the old one is taken for true."""
        archive, index = self.archive(number), os.path.join(self.data_dir, "feats.scp")
        ending = os.fsencode(os.path.basename(archive)) + b":"
        with contextlib.suppress(FileNotFoundError), open(index, "rb") as file:
            named = {x.split(None, 1)[-1].rpartition(ending)[0] for x in file if ending in x}
            paths = {os.path.realpath(os.fsdecode(folder + ending[:-1])) for folder in named}
            if os.path.realpath(archive) in paths:
                for name in ("feats.scp", "cmvn.scp"):
                    self.back_up(name)
                    with reporting(path := os.path.join(self.data_dir, name)):
                        Path(path).unlink(missing_ok=True)

    @contextlib.contextmanager
    def writing(self, number: int) -> Iterator[None]:
        with _locked(self._own(f"{number}.lock"), f"another featkit is making part {number}"):
            yield

    @contextlib.contextmanager
    def publishing(self) -> Iterator[None]:
        """Also refuses a folder that holds the features of another directory of the same name."""
        base = os.path.realpath(self.path)
        ours = os.fsencode(os.path.relpath(self.data_dir, base))  # Both may be moved together.
        with _locked(self._own("lock")) as descriptor:
            if (owner := os.pread(descriptor, 2**16, 0)) != ours:
                other = os.path.normpath(os.path.join(base, os.fsdecode(owner)))
                if owner and os.path.isdir(other) and not os.path.samefile(other, self.data_dir):
                    raise DataError(
                        f"{self.path} holds the features of {other}, which has the same name",
                        "Give another --feat-dir, or rename one of the two.",
                    )
                with reporting(self._own("lock")):
                    os.ftruncate(descriptor, os.pwrite(descriptor, ours, 0))
            yield


def _absolute(path: str) -> str:
    """Links stay, as they may be the names that all machines share. `link/..` needs them gone."""
    return os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)


def _read(path: str) -> Record | None:
    try:
        return records.decode(Path(path).read_bytes())
    except FileNotFoundError:
        return None


@contextlib.contextmanager
def _locked(path: str, why_waiting: str = "") -> Iterator[int]:
    """Waits for the lock, which ends with the process that holds it."""
    with reporting(path):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        with contextlib.suppress(OSError):  # With no locks, FileSink still keeps writers apart.
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if why_waiting:
                    _log.info("%s; waiting for it", why_waiting)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)
