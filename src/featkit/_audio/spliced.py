"""Bytes as a library should see them: tidied, and in a file of their own."""

import bisect
import contextlib
import copy
import functools
import io
import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence

from featkit._audio.base import FileData
from featkit._streams.identity import OpenFile
from featkit._streams.names import to_bytes
from featkit._streams.sinks import write_all
from featkit._streams.spool import blaming_folder
from featkit._streams.stores import Store, read_chunks

_LARGEST_IN_MEMORY = 2**22


class Spliced:
    """Ranges of a store, and bytes, one after the other."""

    def __init__(self, data: Store, pieces: Sequence[range | bytes]) -> None:
        self._data, self._pieces = data, pieces
        self._edges = [0, *itertools.accumulate(map(len, pieces))]
        self.size = self._edges[-1]

    def read_into(self, offset: int, target: memoryview) -> int:
        index, done = bisect.bisect_right(self._edges, offset) - 1, 0
        while done < len(target) and index < len(self._pieces):
            piece = self._pieces[index][offset + done - self._edges[index] :][: len(target) - done]
            share = target[done : done + len(piece)]
            if isinstance(piece, bytes):
                share[:] = piece
            elif (count := self._data.read_into(piece.start, share)) < len(piece):
                return done + count
            index, done = index + 1, done + len(piece)
        return done


def spliced(data: Store, pieces: Sequence[range | bytes]) -> Store:
    if list(pieces) == [range(data.size)]:
        return data
    if isinstance(data, FileData) and len(pieces) == 1 and isinstance(piece := pieces[0], range):
        data = copy.copy(data)
        data.start, data.size = data.start + piece.start, len(piece)
        return data
    return Spliced(data, pieces)


class OwnFile(io.FileIO):
    """A descriptor for one decoder.

    A library that called back into Python for its bytes would take the GIL for each frame, and
    would take an exception there, such as Ctrl-C's, for the end of the file.
    """

    original: FileData | None = None  # unless it is a copy

    @functools.cached_property
    def _opened(self) -> OpenFile:
        return OpenFile(self.fileno(), self.original.path if self.original else "")

    def check_same(self) -> None:
        if self.original:
            self.original.check(self._opened)


@contextlib.contextmanager
def own_file(data: Store, *, any_position: bool = False) -> Iterator[OwnFile]:
    """The data go from its position to its end. That is 0, unless the reader takes any."""
    if isinstance(data, FileData) and data.is_tail and (any_position or not data.start):
        with OwnFile(os.open(to_bytes(data.path), os.O_RDONLY | os.O_NONBLOCK)) as file:
            file.original = data
            file.check_same()
            file.seek(data.start)
            yield file
        return
    with OwnFile(_nameless(data.size), "r+") as file:
        for chunk in read_chunks(data, 0, data.size):
            with blaming_folder():
                write_all(file.fileno(), [chunk])
        file.seek(0)
        yield file


def _nameless(size: int) -> int:
    if size <= _LARGEST_IN_MEMORY:
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has it.
            return os.memfd_create("audio")
    with blaming_folder(), tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
