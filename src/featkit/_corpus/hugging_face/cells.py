"""Where a row of a table has its audio, so that any thread or worker can read just that.

The `cell` of an `AudioSource` is one of these. They hold plain values, since an index stores them.

    ("bytes", OFFSET)                       an audio file, as it lies in the table's file
    ("snappy", OFFSET, SKIP, REMAINING)     the same, at a `SnappyPlace`
    ("samples", OFFSET, COUNT, TYPE, RATE)  an array of samples, which is served as a WAV file
    ("live", NUMBER)                        in memory, in the `LiveCells` of that number
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from featkit._audio.base import FileSlice
from featkit._audio.cells import WAV_HEADER_BYTES, samples_as_wav
from featkit._audio.sources import AudioSource
from featkit._io.snappy import SnappyPlace, SnappyReader
from featkit._io.snapshots import file_changed_error
from featkit._io.stores import ByteStore, FileOpener, FileStore, MemoryStore, read_bytes

Cell = tuple[Any, ...]


class PlacedStore:
    """The bytes of a row that was reached in order, and the cell by which to reach it again."""

    def __init__(self, store: ByteStore, cell: Cell) -> None:
        self.cell = cell
        self.size = store.size
        self._store = store

    def read_into(self, offset: int, target: memoryview) -> int:
        return self._store.read_into(offset, target)


class LazyStore:
    """Bytes that are made by the thread that first reads them. Its errors are the utterance's."""

    def __init__(self, size: int, make: Callable[[], bytes | memoryview]) -> None:
        self.size = size
        self._make = make
        self._made: MemoryStore | None = None

    def read_into(self, offset: int, target: memoryview) -> int:
        self._made = self._made or MemoryStore(self._make())
        return self._made.read_into(offset, target)


def wav_size(count: int, dtype: str) -> int:
    """The size of what `samples_as_wav` makes of so many samples."""
    return WAV_HEADER_BYTES + count * (2 if np.dtype(dtype) == np.int16 else 4)


class LiveCells:
    """The audio of a table in memory, by row. Forked workers inherit it, and others make their own.

    It can be found by its `number` for as long as somebody holds it.
    """

    def __init__(self, store_of_row: Callable[[int], ByteStore]) -> None:
        self.store_of_row = store_of_row
        self.number = next(_live_numbers)
        _live_cells[self.number] = self


_live_numbers = itertools.count()
_live_cells: weakref.WeakValueDictionary[int, LiveCells] = weakref.WeakValueDictionary()


def open_cell(source: AudioSource, files: FileOpener) -> ByteStore:
    """Return the bytes of a source that has a cell. Nothing is read yet."""
    table, row = source.shard
    cell: Cell = source.cell
    if cell[0] == "live":
        return _live_cells[cell[1]].store_of_row(row)
    store = store_at(cell, source.size, files, table)
    source.check(table, files.handle(table).stamp)
    return store


def store_at(cell: Cell, size: int, files: FileOpener, path: str) -> ByteStore:
    how, *place = cell
    if how == "bytes":
        data = FileSlice(files, path, *place)
        data.size = size
        return data
    file = FileStore(files, path)
    if how == "snappy":
        return LazyStore(size, functools.partial(_unpack, file, SnappyPlace(*place), size))
    return LazyStore(size, functools.partial(_read_samples, file, *place))


def _unpack(file: FileStore, place: SnappyPlace, size: int) -> memoryview:
    try:
        return SnappyReader(file, place).read(size)
    except ValueError:  # It could be unpacked when its place was found.
        raise file_changed_error(file.path) from None


def _read_samples(file: FileStore, offset: int, count: int, dtype: str, rate: int | None) -> bytes:
    data = read_bytes(file, offset, count * np.dtype(dtype).itemsize)
    return samples_as_wav(np.frombuffer(data, dtype), rate)
