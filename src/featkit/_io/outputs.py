"""All the outputs of one job, which are published together or not at all.

    with Outputs() as outputs:
        archive = outputs.archive("feats.ark", FEATURE_ARCHIVE_FILE)
        index = outputs.listing("feats.scp", INDEX_FILE)
        ...

Leaving the block publishes everything. Leaving it by an exception keeps the old files as they were.

Several files cannot be renamed in one step, and an old index beside a new archive would give wrong
features without any error. So whatever points into the data is withdrawn first and published last.
Whenever the job is killed, there are the old files, the new ones, or no index. Each step is on the
disk before the next begins, so the same holds for a power cut.
"""

import contextlib
import os
import re
import stat
from collections.abc import Callable, Sequence
from typing import Self

from featkit._errors import DataError, JobError, UsageError
from featkit._io.archives import FAILED_ENTRY
from featkit._io.atomic import FileSink, FolderSink
from featkit._io.disk import DURABLE_DISK, Disk
from featkit._io.replacing import FileKind, refuse_misleading_name, refuse_to_replace
from featkit._io.sinks import Bytes, StreamSink, reporting_write_errors
from featkit._io.specifiers import input_command, output_command, parse_rspecifier

_LIST_BUFFER_BYTES = 2**18
# An entry in text form ends in "]\n", so two bytes must be missing for it to read as cut short.
_HELD_BACK_BYTES = 2


class ListOutput:
    """A small output beside the data, such as an index or utt2dur.

    A list that is cut short still looks valid. So a pipe gets it only at the end, and whole.
    """

    def __init__(self, sink: FileSink | StreamSink) -> None:
        self.sink = sink
        self._pending = bytearray()

    def write(self, pieces: Sequence[Bytes]) -> None:
        self._pending += b"".join(pieces)
        if len(self._pending) > _LIST_BUFFER_BYTES and isinstance(self.sink, FileSink):
            self.flush()

    def flush(self) -> None:
        self.sink.write([self._pending])
        self._pending = bytearray()

    def finish(self) -> None:
        self.flush()
        self.sink.finish()


class Outputs:
    """Opens a job's outputs, checks their names, and publishes them in a safe order.

    An output whose name is a symbolic link replaces the file that the link leads to. Without
    `through_links` it replaces the link.
    """

    def __init__(self, disk: Disk = DURABLE_DISK, *, through_links: bool = True) -> None:
        self.disk = disk
        self._through_links = through_links
        # Whether a pipe was opened with `ark,f:`, whose reader wants each entry at once.
        self.has_waiting_reader = False

        self._data: list[FileSink | StreamSink | FolderSink] = []
        self._lists: list[ListOutput] = []  # that hold no offsets
        self._indexes: list[ListOutput] = []  # that point into the data, in the order of publishing

        self._on_success: list[Callable[[], None]] = []
        self._when_written: list[Callable[[], None]] = []
        self._obsolete_paths: list[str] = []

        self._destinations: set[str | int] = set()  # real paths, and descriptors
        self._replaced_files: dict[tuple[int, int], str] = {}  # their names, by device and inode
        self._cleanup = contextlib.ExitStack()
        self._is_over = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            if failure is None and not self._is_over:
                self.commit()

    # Opening outputs

    def archive(self, name: str, kind: FileKind, *, flush: bool = False) -> FileSink | StreamSink:
        """Open a file or a pipe for data. With `flush`, a pipe gets each write at once."""
        hold_back = 0 if flush else _HELD_BACK_BYTES
        sink = self._open(name, kind, hold_back=hold_back, on_failure=FAILED_ENTRY)
        self._data.append(sink)
        if flush and isinstance(sink, StreamSink):
            self.has_waiting_reader = True
        return sink

    def folder(
        self, name: str, file_names: re.Pattern[str], *, marker: str | None = None
    ) -> FolderSink:
        """Open a folder for data. `FolderSink` explains which old folder it may replace."""
        sink = FolderSink(name, file_names, marker, self.disk)
        self._data.append(sink)
        self._cleanup.callback(sink.abandon)
        self._destinations.add(sink.path)
        self.will_replace(*(os.path.join(name, old) for old in sink.old_files()))
        return sink

    def listing(self, name: str, kind: FileKind) -> ListOutput:
        """Open a file or a pipe for an index or another list."""
        is_named_as_archive = name.lower().endswith(".ark") and output_command(name) is None
        if parse_rspecifier(name).kind or (kind.points_into_data and is_named_as_archive):
            raise UsageError(
                f"{name} is no name for {'an index' if kind.points_into_data else 'a list'}",
                "Give a plain file name. A segments file goes in --segments, not among the names.",
            )
        refuse_misleading_name(name, kind)
        output = ListOutput(self._open(name, kind, hold_back=0, on_failure=b""))
        if not kind.points_into_data:
            self._lists.append(output)
        elif kind.is_index:  # The scp is the very last, since it is what a Makefile looks for.
            self._indexes.append(output)
        else:
            self._indexes.insert(0, output)
        return output

    def _open(
        self, name: str, kind: FileKind, *, hold_back: int, on_failure: bytes
    ) -> FileSink | StreamSink:
        """Open a draft if the name is or will be a plain file, and a stream for anything else."""
        if not name or input_command(name) is not None:
            raise UsageError(f"cannot write to '{name}'", "An output command starts with |.")
        descriptor = _descriptor_named(name)
        sink: FileSink | StreamSink
        if descriptor is not None:
            self._inspect_destination(name, descriptor)
            self._claim(descriptor, name)
            sink = StreamSink(name, descriptor, hold_back, on_failure)
        elif output_command(name) is None and self._inspect_destination(name, name):
            if name.endswith("/"):
                raise DataError(f"cannot write {name}: it names a folder", "Add a file name.")
            self._claim(os.path.realpath(name), name)
            refuse_to_replace(name, kind)
            sink = FileSink(name, self.disk, through_link=self._through_links)
        else:  # a command, a FIFO or a device
            sink = StreamSink(name, None, hold_back, on_failure)
        self._cleanup.callback(sink.abandon)
        return sink

    def _inspect_destination(self, name: str, destination: str | int) -> bool:
        """Whether a path or a descriptor is a plain file, or absent. `guard` learns of the file."""
        with reporting_write_errors(name):
            try:
                status = os.stat(destination)
            except FileNotFoundError:
                return True
        if not stat.S_ISREG(status.st_mode):
            return False
        self._replaced_files[status.st_dev, status.st_ino] = name
        return True

    def _claim(self, destination: str | int, name: str) -> None:
        """Make sure that no other output of this job goes to the same place."""
        if destination in self._destinations:
            raise UsageError(f"{name} is named for two outputs", "Give each its own name.")
        if isinstance(destination, str) and os.path.dirname(destination) in self._destinations:
            raise UsageError(f"{name} is inside the output folder", "Put it beside the folder.")
        self._destinations.add(destination)

    # Protecting the inputs

    def guard(self, status: os.stat_result, name: str) -> None:
        """The job's `InputGuard`: raise if this input file is one that an output would replace."""
        if not self._replaced_files:
            return
        if output := self._replaced_files.get((status.st_dev, status.st_ino)):
            as_input = "an input" if output == name else f"the input {name}"
            message = f"the output {output} is also {as_input}"
            raise JobError(message, "Choose another name for it.")

    def will_replace(self, *names: str) -> None:
        """Have `guard` refuse these files as inputs, although they are not opened here."""
        for name in names:
            with contextlib.suppress(OSError):
                status = os.stat(name)
                if stat.S_ISREG(status.st_mode):
                    self._replaced_files[status.st_dev, status.st_ino] = name

    def reserve_names(self, kind: FileKind, *names: str) -> None:
        """Check files that the job writes in another way, such as parts, as if they were opened."""
        self.will_replace(*names)
        for name in names:
            refuse_to_replace(name, kind)
            self._claim(os.path.realpath(name), name)

    # Before publishing

    def on_success(self, close: Callable[[], None]) -> None:
        """Have `commit` first call this, so that a writer can end its format."""
        self._on_success.append(close)

    def when_written(self, describe: Callable[[], None]) -> None:
        """Have `commit` call this once all drafts are complete. It may add a record of them."""
        self._when_written.append(describe)

    def remove_afterwards(self, path: str) -> None:
        """Have `commit` remove a file that the new data makes obsolete."""
        self._obsolete_paths.append(path)

    def changed_files(self) -> list[str]:
        """The names of the files whose drafts, as written so far, differ from the old files."""
        lists = [each for each in self._lists + self._indexes if isinstance(each.sink, FileSink)]
        for each in lists:
            each.flush()
        sinks = [*self._data, *(each.sink for each in lists)]
        files = [sink for sink in sinks if isinstance(sink, FileSink)]
        return [file.name for file in files if file.differs_from_old()]

    def settle(self) -> None:
        """Wait until the data files are on the disk, so that a full disk shows now."""
        for sink in self._data:
            if isinstance(sink, FileSink):
                sink.finish()

    def cancel(self) -> None:
        """Publish nothing after all."""
        self._is_over = True

    # Publishing

    def commit(self) -> None:
        """Publish everything. The end of the `with` block calls this, unless it has been called."""
        self._is_over = True
        self._finish_drafts()
        self._add_records()

        index_files = [index.sink for index in self._indexes if isinstance(index.sink, FileSink)]
        for file in reversed(index_files):
            file.withdraw_old()
        self._publish([each.sink for each in self._lists])
        self._publish(self._data)
        for path in filter(os.path.lexists, self._obsolete_paths):
            self.disk.remove(path)
        for file in index_files:
            self._publish([file])
        # An index that goes to a pipe is sent only now, since its reader may open the data at once.
        for index in self._indexes:
            if isinstance(index.sink, StreamSink):
                index.finish()

    def _finish_drafts(self) -> None:
        """Do all that may still fail. A pipe of data ends only once the files have succeeded."""
        for close in self._on_success:
            close()
        self.settle()
        for each in self._lists:
            each.finish()
        for index in self._indexes:
            if isinstance(index.sink, FileSink):
                index.finish()
        for sink in self._data:
            if not isinstance(sink, FileSink):
                sink.finish()

    def _add_records(self) -> None:
        """Call those who wait for complete drafts, and put the files that they add first in line.

        New data must never stand without the record of how it was made, even for a moment.
        """
        data_count = len(self._data)
        for describe in self._when_written:
            describe()
        self._data = self._data[data_count:] + self._data[:data_count]
        self.settle()

    def _publish(self, sinks: Sequence[FileSink | StreamSink | FolderSink]) -> None:
        """Give these drafts their names, and then sync each of their folders once."""
        drafts = [sink for sink in sinks if not isinstance(sink, StreamSink)]
        for sink in drafts:
            sink.publish()
        output_in_folder = {os.path.dirname(sink.path): sink.name for sink in drafts}
        for folder, name in output_in_folder.items():
            with reporting_write_errors(name):
                self.disk.sync_path(folder)


_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}
_NUMBERED_DESCRIPTOR = re.compile(r"/(?:dev|proc/self)/fd/([0-9]{1,9})")


def _descriptor_named(name: str) -> int | None:
    """The open descriptor that a name stands for: `-`, /dev/stdout, /dev/fd/3, or a link to one.

    Such a name may lead to a file that the shell has opened, which must not be replaced.
    """
    if name == "-":
        return 1
    paths = [name, os.readlink(name)] if os.path.islink(name) else [name]
    for path in paths:
        if path in _STANDARD_STREAMS:
            return _STANDARD_STREAMS[path]
        if match := _NUMBERED_DESCRIPTOR.fullmatch(path):
            return int(match[1])
    return None
