"""All the outputs of one job, which are published together or not at all."""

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

_LISTING_BUFFER = 2**18
_OWN_DESCRIPTOR = re.compile(r"/dev/std(out|err)|/(?:dev|proc/self)/fd/([0-9]{1,9})")


class ListOutput:
    """A small output beside the data, such as an index. A stream gets it whole or not at all."""

    def __init__(self, sink: FileSink | StreamSink) -> None:
        self.sink = sink
        self._pending = bytearray()

    def write(self, pieces: Sequence[Bytes]) -> None:
        self._pending += b"".join(pieces)
        if len(self._pending) > _LISTING_BUFFER and isinstance(self.sink, FileSink):
            self.flush()

    def finish(self) -> None:
        self.flush()
        self.sink.finish()

    def flush(self) -> None:
        self.sink.write([self._pending])
        self._pending = bytearray()


class Outputs:
    """Leaving the `with` block publishes everything; leaving it by an exception, nothing.

    Files cannot be renamed together. So whatever points into the data, such as an index, is
    withdrawn first and published last: whenever the job is killed, there are the old files, the
    new ones, or no index. Each step is on the disk before the next begins, so the same holds for
    a power cut.
    """

    def __init__(self, disk: Disk = DURABLE_DISK, *, through_links: bool = True) -> None:
        self.disk, self._through_links = disk, through_links
        self._data: list[FileSink | StreamSink | FolderSink] = []
        self._closers: list[Callable[[], None]] = []
        self._listings: list[ListOutput] = []
        self._pointers: list[ListOutput] = []  # into the data, in the order of publishing
        self._describers: list[Callable[[], None]] = []
        self._obsolete: list[str] = []
        self._places: set[str | int] = set()
        self._replaced: dict[tuple[int, int], str] = {}
        self._cleanup = contextlib.ExitStack()
        self._is_over = False
        self.has_waiting_reader = False  # by a reader that wants each entry at once

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._cleanup:
            if failure is None and not self._is_over:
                self.commit()

    def archive(self, name: str, kind: FileKind, *, flush: bool = False) -> FileSink | StreamSink:
        # Two bytes, because a text entry ends in "]\n".
        self._data.append(sink := self._open(name, kind, 0 if flush else 2, FAILED_ENTRY))
        self.has_waiting_reader |= flush and isinstance(sink, StreamSink)
        return sink

    def folder(self, name: str, own: re.Pattern[str], *, marker: str | None = None) -> FolderSink:
        self._data.append(sink := FolderSink(name, own, marker, self.disk))
        self._cleanup.callback(sink.abandon)
        self._places.add(sink.path)
        self.will_replace(*(os.path.join(name, old) for old in sink.old_files()))
        return sink

    def will_replace(self, *names: str) -> None:
        """Have the guard refuse these files as inputs."""
        for name in names:
            with contextlib.suppress(OSError):
                if stat.S_ISREG((status := os.stat(name)).st_mode):
                    self._replaced[status.st_dev, status.st_ino] = name

    def reserve_names(self, kind: FileKind, *names: str) -> None:
        """Files that the job writes in another way, and so neither inputs nor these outputs."""
        self.will_replace(*names)
        for name in names:
            refuse_to_replace(name, kind)
            self._claim(os.path.realpath(name), name)

    def _claim(self, place: str | int, name: str) -> None:
        if place in self._places:
            raise UsageError(f"{name} is named for two outputs", "Give each its own name.")
        if isinstance(place, str) and os.path.dirname(place) in self._places:
            raise UsageError(f"{name} is inside the output folder", "Put it beside the folder.")
        self._places.add(place)

    def on_success(self, close: Callable[[], None]) -> None:
        """Have a writer finish its format before anything is published."""
        self._closers.append(close)

    def when_written(self, describe: Callable[[], None]) -> None:
        """Call this once all drafts are complete. It may add an output that describes them."""
        self._describers.append(describe)

    def remove_afterwards(self, path: str) -> None:
        self._obsolete.append(path)

    def listing(self, name: str, kind: FileKind) -> ListOutput:
        is_index = kind.points_into_data
        is_archive = name.lower().endswith(".ark") and output_command(name) is None
        if parse_rspecifier(name).kind or (is_index and is_archive):
            raise UsageError(
                f"{name} is no name for {'an index' if is_index else 'a list'}",
                "Give a plain file name. A segments file goes in --segments, not among the names.",
            )
        refuse_misleading_name(name, kind)
        listing = ListOutput(self._open(name, kind, 0, b""))
        if not kind.points_into_data:
            self._listings.append(listing)
        else:  # The index is the very last, since it is what a Makefile looks for.
            self._pointers.insert(len(self._pointers) if kind.is_index else 0, listing)
        return listing

    def changed_files(self) -> list[str]:
        """The names of the files that would not stay as they are, with what is written so far."""
        listings = [x for x in self._listings + self._pointers if isinstance(x.sink, FileSink)]
        for listing in listings:
            listing.flush()
        sinks = [*self._data, *(listing.sink for listing in listings)]
        return [x.name for x in sinks if isinstance(x, FileSink) and x.differs_from_old()]

    def settle(self) -> None:
        """Wait until the archives are written, so that a full disk shows now."""
        for sink in self._data:
            if isinstance(sink, FileSink):
                sink.finish()

    def cancel(self) -> None:
        """Publish nothing after all."""
        self._is_over = True

    def guard(self, status: os.stat_result, name: str) -> None:
        """Refuse to go on if this input file is one that would be replaced."""
        if self._replaced and (output := self._replaced.get((status.st_dev, status.st_ino))):
            also = "an input" if output == name else f"the input {name}"
            raise JobError(f"the output {output} is also {also}", "Choose another name for it.")

    def _open(
        self, name: str, kind: FileKind, hold_back: int, on_failure: bytes
    ) -> FileSink | StreamSink:
        if not name or input_command(name) is not None:
            raise UsageError(f"cannot write to '{name}'", "An output command starts with |.")
        descriptor = _own_descriptor(name)
        is_file = descriptor is None and output_command(name) is None
        with reporting_write_errors(name), contextlib.suppress(FileNotFoundError):
            if is_file or descriptor is not None:
                status = os.stat(name if descriptor is None else descriptor)
                if stat.S_ISREG(status.st_mode):
                    self._replaced[status.st_dev, status.st_ino] = name
                else:
                    is_file = False
        if is_file and name.endswith("/"):
            raise DataError(f"cannot write {name}: it names a folder", "Add a file name.")
        if is_file or descriptor is not None:
            self._claim(os.path.realpath(name) if descriptor is None else descriptor, name)
        if is_file:
            refuse_to_replace(name, kind)
        sink = (
            FileSink(name, self.disk, through_link=self._through_links)
            if is_file
            else StreamSink(name, descriptor, hold_back, on_failure)
        )
        self._cleanup.callback(sink.abandon)
        return sink

    def commit(self) -> None:
        self._is_over = True
        for close in self._closers:
            close()
        self.settle()
        late = [index for index in self._pointers if isinstance(index.sink, StreamSink)]
        for listing in self._listings + self._pointers:
            if listing not in late:
                listing.finish()
        for sink in self._data:
            if not isinstance(sink, FileSink):
                sink.finish()
        with_frame_facts = len(self._data)
        for describe in self._describers:
            describe()
        # New data must never stand without its description, even for a moment.
        self._data = self._data[with_frame_facts:] + self._data[:with_frame_facts]
        self.settle()
        indexes = [index.sink for index in self._pointers if isinstance(index.sink, FileSink)]
        for file in reversed(indexes):
            file.withdraw_old()
        self._publish([listing.sink for listing in self._listings])
        self._publish(self._data)
        for path in filter(os.path.lexists, self._obsolete):
            self.disk.remove(path)
        for file in indexes:
            self._publish([file])
        for index in late:  # Its reader may open the data at once.
            index.finish()

    def _publish(self, sinks: Sequence[FileSink | StreamSink | FolderSink]) -> None:
        named = [sink for sink in sinks if not isinstance(sink, StreamSink)]
        for sink in named:
            sink.publish()
        for folder, name in {os.path.dirname(sink.path): sink.name for sink in named}.items():
            with reporting_write_errors(name):
                self.disk.sync_path(folder)


def _own_descriptor(name: str) -> int | None:
    """`/dev/stdout` may lead to a file that the shell opened, which must not be replaced."""
    if name == "-":
        return 1
    for path in (name, *([os.readlink(name)] if os.path.islink(name) else [])):
        if match := _OWN_DESCRIPTOR.fullmatch(path):
            return {"out": 1, "err": 2}[match[1]] if match[1] else int(match[2])
    return None
