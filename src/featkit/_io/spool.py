"""Bytes that are needed later: in memory up to a budget, and beyond it in a temporary file."""

import bisect
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import IO, Any

from featkit._io.sinks import Bytes, reporting_write_errors, write_at
from featkit._io.stores import FileHandle

SPOOL_BLOCK_BYTES = 2**20
MEMORY_BUDGET = 64 * 2**20


def chunks_of(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: stream.read(SPOOL_BLOCK_BYTES), b"")


def reporting_tmpdir_errors() -> AbstractContextManager[None]:
    return reporting_write_errors(f"a temporary file in {tempfile.gettempdir()} (TMPDIR)")


class Spool:
    """All that it holds shares one file with no name, so it costs one descriptor, and nothing is
    left behind by a kill. A block is memory, or the offset of its place in the file."""

    def __init__(self, budget: int = MEMORY_BUDGET) -> None:
        self._budget, self._end = budget, 0
        self._lock = threading.RLock()  # The garbage collector may release a block at any time.
        self._free: list[int] = []
        self.file: FileHandle

    def record(self, chunks: Iterable[bytes]) -> "SpooledBytes":
        spooled = SpooledBytes(self)
        for chunk in chunks:
            for start in range(0, len(chunk), SPOOL_BLOCK_BYTES):
                spooled.append(chunk[start : start + SPOOL_BLOCK_BYTES])
        return spooled

    def reserve(self, size: int) -> "SpooledBytes":
        """To be filled through `write_at`."""
        spooled = SpooledBytes(self)
        for start in range(0, size, SPOOL_BLOCK_BYTES):
            spooled.grow(min(SPOOL_BLOCK_BYTES, size - start))
        return spooled

    def claim(self, size: int) -> int | None:
        """A place in the file, or None if the budget has room for a block of this size."""
        with self._lock:
            if size <= self._budget:
                self._budget -= size
                return None
            if not self._end:
                with reporting_tmpdir_errors(), tempfile.TemporaryFile() as file:
                    self.file = FileHandle(os.dup(file.fileno()))
            if not self._free:
                self._free.append(self._end)
                self._end += SPOOL_BLOCK_BYTES
            return self._free.pop()

    def release(self, blocks: Iterable[Bytes | int]) -> None:
        with self._lock:
            for block in blocks:
                if isinstance(block, int):
                    self._free.append(block)
                else:
                    self._budget += len(block)


class SpooledBytes:
    """Read at any offset by any number of threads. Its room is freed with its last reference."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._edges, self.size = spool, [0], 0
        self._blocks: list[Any] = []

    def __del__(self) -> None:
        self._spool.release(reversed(self._blocks))

    @property
    def in_memory(self) -> bool:
        return not any(isinstance(block, int) for block in self._blocks)

    def grow(self, size: int, data: Bytes | None = None) -> None:
        place = self._spool.claim(size)
        self._blocks.append((data or bytearray(size)) if place is None else place)
        self.size += size
        self._edges.append(self.size)

    def append(self, data: Bytes) -> None:
        self.grow(len(data), data)
        if self._blocks[-1] is not data:
            self.write_at(self.size - len(data), [data])

    def _stretches(self, offset: int, view: memoryview) -> Iterator[tuple[Any, int, memoryview]]:
        """Each block from `offset` on, the place in it, and its share of `view`."""
        index = bisect.bisect_right(self._edges, offset) - 1
        while len(view) and index < len(self._blocks):
            start, stop = self._edges[index : index + 2]
            yield self._blocks[index], offset - start, view[: stop - offset]
            view, offset, index = view[stop - offset :], stop, index + 1

    def write_at(self, offset: int, pieces: Sequence[Bytes]) -> None:
        for piece in pieces:
            for block, start, view in self._stretches(offset, memoryview(piece)):
                if isinstance(block, int):
                    with reporting_tmpdir_errors():
                        write_at(self._spool.file.descriptor, block + start, [view])
                else:
                    block[start : start + len(view)] = view
            offset += len(piece)

    def read_into(self, offset: int, target: memoryview) -> int:
        for block, start, view in self._stretches(offset, target):
            if isinstance(block, int):
                self._spool.file.read_into(block + start, view)
            else:
                view[:] = memoryview(block)[start : start + len(view)]
        return max(0, min(len(target), self.size - offset))
