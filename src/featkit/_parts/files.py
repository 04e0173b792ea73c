"""The files of a job's parts, and the locks that keep runs apart. Beside the archive NAME.ark:

.featkit/NAME.stats   each utterance's statistics in turn, as little-endian float64, if wanted
.featkit/NAME.record  written last
.featkit/NAME.lock    held while the part is written
"""

import contextlib
import fcntl
import gzip
import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from featkit._errors import DataError, UsageError
from featkit._frontend.settings import OutputOptions
from featkit._io.atomic import FileSink
from featkit._io.disk import DURABLE_DISK
from featkit._io.outputs import Outputs
from featkit._io.replacing import ANY_FILE, ARCHIVE_FILE, CUTS_FILE, INDEX_FILE, refuse_to_replace
from featkit._io.sinks import is_file, list_folder, reporting_write_errors
from featkit._io.snapshots import STAMP_SIZE_AND_MTIME, lasting_stamp
from featkit._io.specifiers import WriteSpecifier, output_command, parse_wspecifier, to_bytes
from featkit._io.stores import FileHandle, store_crc32
from featkit._parts.records import PartRecord, decode
from featkit._run.output import check
from featkit._tables.ark_writer import ArkWriter
from featkit._tables.provenance import record_beside, record_path
from featkit._tables.writers import checked_specifier, is_archive

_log = logging.getLogger(__name__)

_PLACE_OF_CUT = re.compile(rb'"storage_path": ("(?:[^"\\]|\\.)*")')


class PartFiles:
    """A part's number joins the `pieces` to its archive's name.

    `pointers` are the files that may point into the archives: an index, or lhotse's cuts.
    `options` are for the records: what shapes the archives, where their names do not tell it.
    """

    has_statistics = False
    disk = DURABLE_DISK

    def __init__(
        self, folder: str, pieces: Sequence[str], pointers: Sequence[str], **options: str
    ) -> None:
        self.path, self._pieces, self._pointers, self.options = folder, pieces, pointers, options
        self._hidden, self.working_folder = os.path.join(folder, ".featkit"), os.getcwd()
        self._shared_lock = os.path.join(self._hidden, "lock")

    def archive(self, number: int) -> str:
        return os.path.join(self.path, str(number).join(self._pieces))

    def place(self, number: int) -> str:
        """Where the archive is written. If that is elsewhere, its name becomes a link."""
        return self.archive(number)

    def link(self, number: int) -> None:
        if (place := self.place(number)) != (archive := self.archive(number)):
            others = {archive, *self._stored(number)} - {place}
            remove(*others, *map(record_beside, others))
            with reporting_write_errors(archive):
                os.symlink(os.path.relpath(place, self.path), archive)
                self.disk.sync_path(self.path)

    def _stored(self, number: int) -> list[str]:
        """What the archive links to, if that is in storage/."""
        target = os.readlink(path) if os.path.islink(path := self.archive(number)) else ""
        is_ours = re.fullmatch(f"storage/[0-9]+/{re.escape(os.path.basename(path))}", target)
        return [os.path.join(self.path, target)] if is_ours else []

    def own(self, number: int, ending: str) -> str:
        stem = str(number).join(self._pieces).removesuffix(".ark")
        return os.path.join(self._hidden, f"{stem}.{ending}")

    def data(self, number: int) -> list[str]:
        return [self.archive(number), *[self.own(number, "stats")] * self.has_statistics]

    def all_of(self, number: int) -> list[str]:
        return [self.own(number, "record"), *self.data(number)]

    def prepare(self) -> None:
        with reporting_write_errors(self.path):
            self.disk.make_folders(self._hidden)
        with self.publishing():
            pass

    def numbers(self) -> list[int]:
        """Of the parts that were ever begun."""
        name = "\0".join(self._pieces).removesuffix(".ark") + ".lock"
        own = re.compile(re.escape(name).replace("\0", "([1-9][0-9]*)"))
        return [
            int(match[1]) for name in list_folder(self._hidden) if (match := own.fullmatch(name))
        ]

    def earlier_parts(self) -> int | None:
        """How many parts the last run had."""
        paths = {number: self.own(number, "record") for number in self.numbers()}
        times = {os.path.getmtime(path): n for n, path in paths.items() if is_file(path)}
        record = self.read_record(times[max(times)]) if times else None
        return record.parts if record else None

    def stamps(self, number: int) -> list[list[int]]:
        return [list(lasting_stamp(os.stat(path))) for path in self.data(number)]

    def read_record(self, number: int) -> PartRecord | None:
        try:
            return decode(Path(self.own(number, "record")).read_bytes())
        except FileNotFoundError:
            return None

    def write_record(self, number: int, record: PartRecord) -> None:
        with Outputs(self.disk) as outputs:
            outputs.archive(self.own(number, "record"), ANY_FILE).write([record.encode()])

    def checksum(self, number: int) -> int:
        if not self.has_statistics:
            return 0
        return store_crc32(FileHandle(os.open(self.own(number, "stats"), os.O_RDONLY)))

    def is_intact(self, number: int, record: PartRecord) -> bool:
        """Whether nothing has touched its files since the record was written."""
        try:
            if (now := self.stamps(number)) == record.files:
                return True
            # A record with only sizes and times is itself the mark to compare the ctimes with.
            written = os.stat(self.own(number, "record")).st_mtime_ns
            is_older = all(os.stat(path).st_ctime_ns <= written for path in self.data(number))
            return is_older and [own[STAMP_SIZE_AND_MTIME] for own in now] == record.files
        except FileNotFoundError:
            return False

    def _is_there(self, number: int, record: PartRecord) -> bool:
        """A worker on another machine may have had other numbers for the same files."""
        try:
            return [x[STAMP_SIZE_AND_MTIME] for x in self.stamps(number)] == [
                x[STAMP_SIZE_AND_MTIME] for x in record.files
            ]
        except FileNotFoundError:
            return False

    @contextlib.contextmanager
    def indexing(self, records: Sequence[PartRecord]) -> Iterator[None]:
        """To publish an index of these parts. Those of a run that had more go afterwards."""
        with self.publishing():
            for number, record in enumerate(records, 1):
                if not self._is_there(number, record):
                    raise DataError(
                        f"{self.archive(number)} is not as this run made or found it",
                        "Does another run use other options? Do all machines share this folder?",
                    )
                if record.provisional:
                    self.write_record(number, replace(record, provisional=False))
            yield
            for number in (number for number in self.numbers() if number > len(records)):
                # Else it only looks like one of these, as a21.ark of a2JOB.ark beside aJOB.ark.
                if not (old := self.read_record(number)) or old.parts >= number:
                    remove(record_path(self.archive(number)), *self._stored(number))
                    remove(*self.all_of(number), self.own(number, "lock"))

    def withdraw_pointers_into(self, number: int) -> None:
        """Before an archive is replaced, so that no offset into the old one is taken for true."""
        archive, here = os.fsencode(self.archive(number)), os.fsencode(self.working_folder)
        for pointer in filter(is_file, self._pointers):
            named = _archives_named(pointer, os.path.basename(archive))
            if os.path.realpath(archive) in {
                os.path.realpath(os.path.join(here, x)) for x in named
            }:
                self._withdraw(pointer)

    def _withdraw(self, index: str) -> None:
        self.disk.remove(index)

    def writing(self, number: int) -> contextlib.AbstractContextManager[int]:
        return locked(self.own(number, "lock"), f"another featkit is making part {number}")

    def publishing(self) -> contextlib.AbstractContextManager[int]:
        return locked(self._shared_lock)

    def clear_drafts(self, number: int) -> None:
        """Those that a worker left when it was killed, unless another run has the part by now."""
        with contextlib.suppress(DataError, OSError), open(self.own(number, "lock"), "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in {self.place(number), *self.all_of(number)}:
                FileSink(path).abandon()


def _archives_named(pointer: str, name: bytes) -> set[bytes]:
    """The paths with this file name that an index or a manifest of cuts points into."""
    ending, paths = name + b":", set[bytes]()
    opener = gzip.open if pointer.lower().endswith(".gz") else open
    with (
        contextlib.suppress(FileNotFoundError, EOFError, gzip.BadGzipFile),
        opener(pointer, "rb") as file,
    ):
        for line in file:
            if cut := _PLACE_OF_CUT.search(line):
                line = b"key " + to_bytes(json.loads(cut[1]))
            if ending in line:
                paths.add(line.split(None, 1)[-1].rpartition(ending)[0] + name)
    return paths


def absolute(path: str) -> str:
    """Links stay, as they may be the names that all machines share. `link/..` needs them gone."""
    return os.path.realpath(path) if ".." in path.split("/") else os.path.abspath(path)


def remove(*paths: str) -> None:
    for path in paths:
        with reporting_write_errors(path):
            Path(path).unlink(missing_ok=True)


@contextlib.contextmanager
def locked(path: str, why_waiting: str = "") -> Iterator[int]:
    """Waits for the lock, which ends with the process that holds it."""
    with reporting_write_errors(path):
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


# MERGED: From OUT, with its JOB, to the files of the parts.


T = TypeVar("T", bound=OutputOptions)


def part_files(
    output: str, index: str | None, part: int | None, kind: str, cuts: str = ""
) -> tuple[WriteSpecifier, PartFiles]:
    target = checked_specifier(output, index, ARCHIVE_FILE)
    folder, name = os.path.split(target.name)
    if not is_archive(output) or target.name == "-" or output_command(target.name) is not None:
        raise UsageError("parts are archives in files", "Write out.JOB.ark out.scp, then convert.")
    _check_names(folder, name, os.path.basename(target.scp or ""), part)
    named = {target.scp or "": INDEX_FILE, parse_wspecifier(cuts).name if cuts else "": CUTS_FILE}
    for pointer, holds in named.items():  # A run with --part opens neither, yet may remove them.
        refuse_to_replace(pointer, holds)
    pointers = [os.path.realpath(pointer) for pointer in named if pointer]
    return target, PartFiles(absolute(folder), name.split("JOB"), pointers, features=kind)


def stored_as(target: WriteSpecifier, options: T) -> T:
    check(options, ArkWriter)
    return replace(options, binary=not target.text if target.kind else options.binary)


def as_named(target: WriteSpecifier, files: PartFiles) -> Callable[[int], str]:
    """An index names each archive as the user did."""
    folder = os.path.dirname(target.name)
    return lambda number: os.path.join(folder, os.path.basename(files.archive(number)))


def _check_names(folder: str, archive: str, index: str, part: int | None) -> None:
    """run.pl puts the part's number in the place of every JOB before featkit sees it."""
    if "JOB" not in archive and str(part) not in re.findall("[0-9]+", archive):
        raise UsageError(
            f"with parts, the archive's own name, {archive}, needs JOB in it",
            "Write out.JOB.ark: each part's number takes its place. Under run.pl, add --part JOB.",
        )
    is_twin = "JOB" not in archive and os.path.splitext(index)[0] == os.path.splitext(archive)[0]
    if "JOB" in index or is_twin or f".{part}." in index:
        raise UsageError(
            f"all parts share one index, so {index} cannot have JOB, or a part's number, in it",
            "Give each part the whole list and the same index. For a split list, drop --parts.",
        )
    if not os.path.isdir(folder or "."):
        only = " JOB counts only in the archive's own name." if "JOB" in folder else ""
        raise DataError(f"there is no folder {folder} for the parts", f"Create it first.{only}")
