"""One data directory's files in a feature folder. Beside those of any parts, they are:

storage/N/                     the user's folders on other disks, for the archives
cmvn_KIND_NAME.ark             statistics by speaker
.featkit/raw_KIND_NAME.lock    held while anything is published; names the data directory
.featkit/raw_KIND_NAME.joined  what the last run read and wrote
"""

import contextlib
import itertools
import math
import operator
import os
import re
import shutil
from collections.abc import Iterator

from featkit._errors import DataError, UsageError
from featkit._io.sinks import is_file, list_folder, reporting_write_errors
from featkit._parts.files import PartFiles, absolute, locked, remove


class FeatureFolder(PartFiles):
    has_statistics = True
    _prefix, _indexes = "raw_", ["feats.scp", "cmvn.scp"]

    def __init__(self, data_dir: str, feat_dir: str | None, kind: str) -> None:
        self._data_dir = os.path.realpath(data_dir)
        name = f"{kind}_{os.path.basename(absolute(data_dir))}"
        folder = absolute(os.path.join(data_dir, "data") if feat_dir is None else feat_dir)
        stem = self._prefix + name
        super().__init__(folder, (f"{stem}.", ".ark"), [f"{self._data_dir}/{self._indexes[0]}"])
        self._shared_lock, self.joined = (f"{self._hidden}/{stem}.{x}" for x in ("lock", "joined"))
        self.cmvn = os.path.join(folder, f"cmvn_{name}.ark")
        if "\n" in self.cmvn or "\r" in self.cmvn:
            raise UsageError(f"an index cannot hold the name {self.cmvn!r}", "Choose another.")

    def place(self, number: int) -> str:
        """The folder that Kaldi's create_data_link.pl would choose."""
        storage, name = os.path.join(self.path, "storage"), os.path.basename(self.archive(number))
        if not (count := sum(map(str.isdecimal, list_folder(storage)))):
            return self.archive(number)
        steps = itertools.cycle(n for n in range(1, count + 1) if math.gcd(n, count) == 1)
        total = sum(map(operator.mul, map(int, re.findall("[0-9]+", name)), steps))
        if not os.path.isdir(folder := os.path.join(storage, str(total % count + 1))):
            hint = f"The folders in storage/ must be 1 to {count}. Is a disk not mounted?"
            raise DataError(f"there is no folder {folder}", hint)
        return os.path.join(folder, name)

    def back_up(self, name: str) -> None:
        """Copy a file of the data directory to .backup/, as Kaldi's scripts do."""
        path, backups = os.path.join(self._data_dir, name), os.path.join(self._data_dir, ".backup")
        if not is_file(path):
            return
        # Where there are no locks, another worker may remove either name at any moment.
        with reporting_write_errors(backups), contextlib.ExitStack() as files:
            try:
                original = files.enter_context(open(path, "rb"))
            except FileNotFoundError:
                return
            self.disk.make_folders(backups)
            remove(place := os.path.join(backups, os.path.basename(name)))
            shutil.copyfileobj(original, copy := files.enter_context(open(place, "wb")))
            copy.flush()
            self.disk.sync(copy.fileno())
            self.disk.sync_path(backups)

    def _withdraw(self, index: str) -> None:
        for name in self._indexes:
            self.back_up(name)
            self.disk.remove(os.path.join(self._data_dir, name))

    @contextlib.contextmanager
    def publishing(self) -> Iterator[int]:
        """Also refuses a folder that holds the features of another directory of the same name."""
        base = os.path.realpath(self.path)
        ours = os.fsencode(os.path.relpath(self._data_dir, base))  # Both may be moved together.
        with locked(self._shared_lock) as descriptor:
            if (owner := os.pread(descriptor, 2**16, 0)) != ours:
                other = os.path.normpath(os.path.join(base, os.fsdecode(owner)))
                if owner and os.path.isdir(other) and not os.path.samefile(other, self._data_dir):
                    raise DataError(
                        f"{self.path} holds the features of {other}, which has the same name",
                        "Give another --feat-dir, or rename one of the two.",
                    )
                with reporting_write_errors(self._shared_lock):
                    os.ftruncate(descriptor, os.pwrite(descriptor, ours, 0))
            yield descriptor


class VadFolder(FeatureFolder):
    """With the names of compute_vad_decision.sh."""

    has_statistics = False
    _prefix, _indexes = "", ["vad.scp"]
