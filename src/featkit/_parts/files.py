"""Where the files of a job's parts are, and the locks that keep runs apart.

A part is an archive NAME.ark, and these files in the folder .featkit/ beside it:

    NAME.record   what the part was made from, and what it holds; written last (see records.py)
    NAME.stats    in a feature folder, each utterance's CMVN statistics, as little-endian float64
    NAME.lock     locked while the part is written

One more lock, shared by all parts, is held while an archive or an index takes its final name. So
no run can publish an index while another replaces an archive that the index points into.
"""

import contextlib
import fcntl
import gzip
import itertools
import json
import logging
import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from featkit._errors import DataError, UsageError
from featkit._io.atomic import FileSink
from featkit._io.disk import Disk
from featkit._io.outputs import Outputs
from featkit._io.replacing import ANY_FILE
from featkit._io.sinks import is_file, list_folder, reporting_write_errors
from featkit._io.snapshots import STAMP_SIZE_AND_MTIME, lasting_stamp
from featkit._io.specifiers import to_bytes
from featkit._io.stores import FileHandle, store_crc32
from featkit._parts.records import PartRecord, StoredStamps
from featkit._tables.provenance import record_beside, record_path

_log = logging.getLogger(__name__)

# In a line of lhotse's cuts: the place of the features, as a JSON string.
_CUT_STORAGE_PATH = re.compile(rb'"storage_path": ("(?:[^"\\]|\\.)*")')


class PartFiles:
    """The files of one job's parts. Workers are sent a copy, so this holds nothing open.

    `name_pieces` are joined by a part's number to give its archive's name: out.JOB.ark has the
    pieces "out." and ".ark". `pointer_files` are the indexes and manifests that may point into the
    archives. `record_options` go into each record: whatever else shapes the archives, where their
    names do not tell it.
    """

    has_statistics = False

    def __init__(
        self,
        folder: str,
        name_pieces: Sequence[str],
        pointer_files: Sequence[str],
        disk: Disk,
        record_options: Mapping[str, str] | None = None,
    ) -> None:
        self.folder = folder
        self.disk = disk
        self.record_options = dict(record_options or {})
        self.working_folder = os.getcwd()  # of the command; a cluster's workers may have another
        self._name_pieces = name_pieces
        self._pointer_files = pointer_files
        self._hidden_folder = os.path.join(folder, ".featkit")
        self._shared_lock_path = os.path.join(self._hidden_folder, "lock")

    # Names

    def archive_name(self, number: int) -> str:
        return str(number).join(self._name_pieces)

    def archive_path(self, number: int) -> str:
        return os.path.join(self.folder, self.archive_name(number))

    def storage_path(self, number: int) -> str:
        """Where the archive's bytes go. If that is elsewhere, `archive_path` becomes a link."""
        return self.archive_path(number)

    def hidden_path(self, number: int, extension: str) -> str:
        stem = self.archive_name(number).removesuffix(".ark")
        return os.path.join(self._hidden_folder, f"{stem}.{extension}")

    def part_record_path(self, number: int) -> str:
        return self.hidden_path(number, "record")

    def statistics_path(self, number: int) -> str:
        return self.hidden_path(number, "stats")

    def data_paths(self, number: int) -> list[str]:
        """The files that the part's record vouches for."""
        if self.has_statistics:
            return [self.archive_path(number), self.statistics_path(number)]
        return [self.archive_path(number)]

    def all_paths(self, number: int) -> list[str]:
        return [self.part_record_path(number), *self.data_paths(number)]

    # Locks

    def prepare(self) -> None:
        """Create the folders and the shared lock, so that any refusal comes before the work."""
        with reporting_write_errors(self.folder):
            self.disk.make_folders(self._hidden_folder)
        with self.shared_lock():
            pass

    def part_lock(self, number: int) -> contextlib.AbstractContextManager[int]:
        return _locked(self.hidden_path(number, "lock"), f"another featkit is making part {number}")

    def shared_lock(self) -> contextlib.AbstractContextManager[int]:
        return _locked(self._shared_lock_path)

    # Records, and whether the files are as they describe

    def read_record(self, number: int) -> PartRecord | None:
        """None if the record is missing, damaged or of a later featkit."""
        try:
            return PartRecord.decode(Path(self.part_record_path(number)).read_bytes())
        except FileNotFoundError:
            return None

    def write_record(self, number: int, record: PartRecord) -> None:
        with Outputs(self.disk) as outputs:
            outputs.archive(self.part_record_path(number), ANY_FILE).write([record.encode()])

    def last_part_count(self) -> int | None:
        """How many parts the last run had, by the newest record."""
        numbers_by_time = {}
        for number in self._begun_numbers():
            path = self.part_record_path(number)
            if is_file(path):
                numbers_by_time[os.path.getmtime(path)] = number
        if not numbers_by_time:
            return None
        record = self.read_record(numbers_by_time[max(numbers_by_time)])
        return record.parts if record else None

    def _begun_numbers(self) -> list[int]:
        """The numbers of all parts that any run has begun, found by their locks."""
        stem = "\0".join(self._name_pieces).removesuffix(".ark")
        lock_name = re.compile(re.escape(f"{stem}.lock").replace("\0", "([1-9][0-9]*)"))
        matches = map(lock_name.fullmatch, list_folder(self._hidden_folder))
        return [int(match[1]) for match in matches if match]

    def data_stamps(self, number: int) -> StoredStamps:
        return [list(lasting_stamp(os.stat(path))) for path in self.data_paths(number)]

    def statistics_checksum(self, number: int) -> int:
        if not self.has_statistics:
            return 0
        return store_crc32(FileHandle(os.open(self.statistics_path(number), os.O_RDONLY)))

    def is_intact(self, number: int, record: PartRecord) -> bool:
        """Whether nothing has touched the part's files since its record was written."""
        try:
            stamps = self.data_stamps(number)
            if stamps == record.files:
                return True
            # An older record has only sizes and mtimes. Then the files' ctimes must be no later
            # than the record itself.
            recorded_ns = os.stat(self.part_record_path(number)).st_mtime_ns
            ctimes = [os.stat(path).st_ctime_ns for path in self.data_paths(number)]
        except FileNotFoundError:
            return False
        return max(ctimes) <= recorded_ns and _sizes_and_mtimes(stamps) == record.files

    def _has_recorded_sizes_and_mtimes(self, number: int, record: PartRecord) -> bool:
        """A laxer `is_intact`. A worker on another machine may see other inodes than we do."""
        try:
            return _sizes_and_mtimes(self.data_stamps(number)) == _sizes_and_mtimes(record.files)
        except FileNotFoundError:
            return False

    # Replacing one part

    def withdraw_pointers_into(self, number: int) -> None:
        """Remove each index that points into this archive, which is about to be replaced.

        Otherwise a killed run could leave old offsets into the new archive.
        """
        archive = os.fsencode(self.archive_path(number))
        working_folder = os.fsencode(self.working_folder)
        for pointer_file in filter(is_file, self._pointer_files):
            listed = _archives_listed_in(pointer_file, os.path.basename(archive))
            resolved = {os.path.realpath(os.path.join(working_folder, path)) for path in listed}
            if os.path.realpath(archive) in resolved:
                self._withdraw(pointer_file)

    def _withdraw(self, pointer_file: str) -> None:
        self.disk.remove(pointer_file)

    def link_to_storage(self, number: int) -> None:
        """If the archive was written elsewhere, link its name there, and remove any old copy."""
        archive = self.archive_path(number)
        storage = self.storage_path(number)
        if storage == archive:
            return
        obsolete = {archive, *self._linked_storage(number)} - {storage}
        remove_files(*obsolete, *map(record_beside, obsolete))
        with reporting_write_errors(archive):
            os.symlink(os.path.relpath(storage, self.folder), archive)
            self.disk.sync_path(self.folder)

    def _linked_storage(self, number: int) -> list[str]:
        """The file that the archive links to, if that is one of ours in storage/N/."""
        archive = self.archive_path(number)
        if not os.path.islink(archive):
            return []
        target = os.readlink(archive)
        is_ours = re.fullmatch(f"storage/[0-9]+/{re.escape(self.archive_name(number))}", target)
        return [os.path.join(self.folder, target)] if is_ours else []

    def remove_drafts(self, number: int) -> None:
        """Remove what a killed worker left half written, unless another run has the part by now."""
        lock_path = self.hidden_path(number, "lock")
        with contextlib.suppress(DataError, OSError), open(lock_path, "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in {self.storage_path(number), *self.all_paths(number)}:
                FileSink(path).abandon()

    # Joining all parts

    @contextlib.contextmanager
    def publishing_index(self, records: Sequence[PartRecord]) -> Iterator[None]:
        """Keep all parts as `records` describe them while the block publishes their index.

        Afterwards, the further parts of an earlier run that had more are removed.
        """
        with self.shared_lock():
            for number, record in enumerate(records, 1):
                if not self._has_recorded_sizes_and_mtimes(number, record):
                    raise DataError(
                        f"{self.archive_path(number)} is not as this run made or found it",
                        "Does another run use other options? Do all machines share this folder?",
                    )
                if record.provisional:  # It is taken on trust only this once.
                    self.write_record(number, replace(record, provisional=False))
            yield
            for number in self._begun_numbers():
                if number > len(records):
                    self._remove_surplus_part(number)

    def _remove_surplus_part(self, number: int) -> None:
        record = self.read_record(number)
        if record and record.parts < number:
            return  # It is another job's: a21.ark may be part 1 of a2JOB.ark, not 21 of aJOB.ark.
        remove_files(record_path(self.archive_path(number)), *self._linked_storage(number))
        remove_files(*self.all_paths(number), self.hidden_path(number, "lock"))


class FeatureFolder(PartFiles):
    """The parts of one data directory, under the names that Kaldi's scripts give them.

    Several data directories may share the folder. For fbank features of data/train it holds:

        raw_fbank_train.1.ark ...          the parts
        storage/1/ ...                     the user's folders on other disks, for the archives
        cmvn_fbank_train.ark               the statistics of each speaker
        .featkit/raw_fbank_train.lock      the shared lock, which also names the data directory
        .featkit/raw_fbank_train.joined    what the last run read and wrote (see up_to_date.py)
    """

    has_statistics = True
    _archive_prefix = "raw_"
    # The first index points into the parts. Any other is worthless without it.
    _index_names: tuple[str, ...] = ("feats.scp", "cmvn.scp")

    def __init__(self, data_dir: str, feat_dir: str | None, kind: str, disk: Disk) -> None:
        self._data_dir = os.path.realpath(data_dir)
        name = f"{kind}_{os.path.basename(absolute_path(data_dir))}"
        stem = self._archive_prefix + name
        folder = absolute_path(os.path.join(data_dir, "data") if feat_dir is None else feat_dir)
        index = os.path.join(self._data_dir, self._index_names[0])
        super().__init__(folder, (f"{stem}.", ".ark"), [index], disk)
        self._shared_lock_path = os.path.join(self._hidden_folder, f"{stem}.lock")
        self.cache_path = os.path.join(self._hidden_folder, f"{stem}.joined")
        self.cmvn_path = os.path.join(folder, f"cmvn_{name}.ark")
        if "\n" in self.cmvn_path or "\r" in self.cmvn_path:
            raise UsageError(f"an index cannot hold the name {self.cmvn_path!r}", "Choose another.")

    def storage_path(self, number: int) -> str:
        """If there is a storage/, the place in it that Kaldi's create_data_link.pl would choose.

        That script adds up the numbers in the file's name, weighing them in turn by the integers
        that are coprime with the number of disks.
        """
        storage = os.path.join(self.folder, "storage")
        disk_count = sum(name.isdecimal() for name in list_folder(storage))
        if not disk_count:
            return self.archive_path(number)
        name = self.archive_name(number)
        coprimes = [n for n in range(1, disk_count + 1) if math.gcd(n, disk_count) == 1]
        map_weighted = zip(re.findall("[0-9]+", name), itertools.cycle(coprimes))
        total = sum(int(digits) * weight for digits, weight in map_weighted)
        folder = os.path.join(storage, str(total % disk_count + 1))
        if not os.path.isdir(folder):
            hint = f"The folders in storage/ must be 1 to {disk_count}. Is a disk not mounted?"
            raise DataError(f"there is no folder {folder}", hint)
        return os.path.join(folder, name)

    @contextlib.contextmanager
    def shared_lock(self) -> Iterator[int]:
        with _locked(self._shared_lock_path) as descriptor:
            self._claim_names(descriptor)
            yield descriptor

    def _claim_names(self, lock: int) -> None:
        """Refuse a folder whose archives belong to another data directory of the same name.

        The lock file holds the path to the owner. It is relative, so both may be moved together.
        """
        folder = os.path.realpath(self.folder)
        our_path = os.fsencode(os.path.relpath(self._data_dir, folder))
        stored_path = os.pread(lock, 2**16, 0)
        if stored_path == our_path:
            return
        owner = os.path.normpath(os.path.join(folder, os.fsdecode(stored_path)))
        if stored_path and os.path.isdir(owner) and not os.path.samefile(owner, self._data_dir):
            raise DataError(
                f"{self.folder} holds the features of {owner}, which has the same name",
                "Give another --feat-dir, or rename one of the two.",
            )
        with reporting_write_errors(self._shared_lock_path):
            length = os.pwrite(lock, our_path, 0)
            os.ftruncate(lock, length)

    def _withdraw(self, pointer_file: str) -> None:
        for name in self._index_names:
            self.back_up(name)
            self.disk.remove(os.path.join(self._data_dir, name))

    def back_up(self, name: str) -> None:
        """Copy a file of the data directory to its .backup/, as Kaldi's scripts do."""
        path = os.path.join(self._data_dir, name)
        if not is_file(path):
            return
        backups = os.path.join(self._data_dir, ".backup")
        backup = os.path.join(backups, os.path.basename(name))
        # On a file system without locks, another worker may remove either name at any moment.
        with reporting_write_errors(backups), contextlib.ExitStack() as open_files:
            try:
                original = open_files.enter_context(open(path, "rb"))
            except FileNotFoundError:
                return
            self.disk.make_folders(backups)
            remove_files(backup)
            copy = open_files.enter_context(open(backup, "wb"))
            shutil.copyfileobj(original, copy)
            copy.flush()
            self.disk.sync(copy.fileno())
            self.disk.sync_path(backups)


class VadFolder(FeatureFolder):
    """A data directory's voice activity decisions, named as by compute_vad_decision.sh."""

    has_statistics = False
    _archive_prefix = ""
    _index_names = ("vad.scp",)


def absolute_path(path: str) -> str:
    """Make a path absolute, and keep its links, which may be the names that all machines share.

    Only a path with `..` is resolved, since `link/..` is not the folder that holds the link.
    """
    return os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)


def remove_files(*paths: str) -> None:
    for path in paths:
        with reporting_write_errors(path):
            Path(path).unlink(missing_ok=True)


def _sizes_and_mtimes(stamps: StoredStamps) -> StoredStamps:
    return [stamp[STAMP_SIZE_AND_MTIME] for stamp in stamps]


def _archives_listed_in(pointer_file: str, archive_name: bytes) -> set[bytes]:
    """The paths that end in `archive_name` among those in an scp, or in lhotse's cuts."""
    name_before_offset = archive_name + b":"
    paths: set[bytes] = set()
    open_file = gzip.open if pointer_file.lower().endswith(".gz") else open
    with (
        contextlib.suppress(FileNotFoundError, EOFError, gzip.BadGzipFile),
        open_file(pointer_file, "rb") as file,
    ):
        for line in file:
            if cut := _CUT_STORAGE_PATH.search(line):
                line = b"key " + to_bytes(json.loads(cut[1]))  # Now it is like a line of an scp.
            if name_before_offset in line:
                place = line.split(None, 1)[-1]
                folder, _, _ = place.rpartition(name_before_offset)
                paths.add(folder + archive_name)
    return paths


@contextlib.contextmanager
def _locked(path: str, why_waiting: str = "") -> Iterator[int]:
    """Wait for a file's lock, and give the file's descriptor. A lock ends with its process."""
    with reporting_write_errors(path):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        # Some file systems have no locks. There, FileSink still keeps two writers apart.
        with contextlib.suppress(OSError):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if why_waiting:
                    _log.info("%s; waiting for it", why_waiting)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)
