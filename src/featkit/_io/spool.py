"""Bytes that are needed later: in memory up to a budget, and beyond it in a temporary file.

A pipe can be read only once and in order, but decoders and worker threads want a `ByteStore`. So
a command's output, or decoded audio, is first recorded in a spool, which also gives its size.
"""

import bisect
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import IO, cast

from featkit._io.sinks import Bytes, reporting_write_errors, write_at
from featkit._io.stores import FileHandle

SPOOL_BLOCK_BYTES = 2**20
_MEMORY_BUDGET = 64 * 2**20

# A block has at most `SPOOL_BLOCK_BYTES`. It is either the bytes themselves, or the offset of the
# slot that holds them in the spool's file.
_SpoolBlock = Bytes | int


def chunks_of(stream: IO[bytes]) -> Iterator[bytes]:
    """All of a stream, a block at a time."""
    return iter(lambda: stream.read(SPOOL_BLOCK_BYTES), b"")


def reporting_tmpdir_errors() -> AbstractContextManager[None]:
    """Turn an OSError into an error that names the temporary folder, and how to choose another."""
    return reporting_write_errors(f"a temporary file in {tempfile.gettempdir()} (TMPDIR)")


class Spool:
    """Space for any number of `SpooledBytes`, of which `budget` bytes are in memory.

    The rest shares one file with no name. So a spool costs one descriptor at most, and a killed
    job leaves nothing behind.
    """

    file: FileHandle  # made when the budget first runs out

    def __init__(self, budget: int = _MEMORY_BUDGET) -> None:
        self._memory_left = budget
        self._file_size = 0
        self._free_slots: list[int] = []
        # Re-entrant, because the garbage collector may release a block at any time.
        self._lock = threading.RLock()

    def record(self, chunks: Iterable[bytes]) -> "SpooledBytes":
        """Keep these chunks, of any sizes, as one store."""
        spooled = SpooledBytes(self)
        for chunk in chunks:
            for start in range(0, len(chunk), SPOOL_BLOCK_BYTES):
                spooled.append(chunk[start : start + SPOOL_BLOCK_BYTES])
        return spooled

    def reserve(self, size: int) -> "SpooledBytes":
        """A store of `size` bytes, to be filled in any order through its `write_at`."""
        spooled = SpooledBytes(self)
        for start in range(0, size, SPOOL_BLOCK_BYTES):
            spooled._add_block(min(SPOOL_BLOCK_BYTES, size - start))
        return spooled

    def _allocate(self, size: int) -> int | None:
        """A slot in the file for one block, or None if the block may stay in memory."""
        with self._lock:
            if size <= self._memory_left:
                self._memory_left -= size
                return None
            if not self._file_size:
                with reporting_tmpdir_errors(), tempfile.TemporaryFile() as file:
                    self.file = FileHandle(os.dup(file.fileno()))
            if not self._free_slots:
                self._free_slots.append(self._file_size)
                self._file_size += SPOOL_BLOCK_BYTES
            return self._free_slots.pop()

    def _release(self, blocks: Iterable[_SpoolBlock]) -> None:
        with self._lock:
            for block in blocks:
                if isinstance(block, int):
                    self._free_slots.append(block)
                else:
                    self._memory_left += len(block)


class SpooledBytes:
    """A `ByteStore` in a spool. Its space is given back with its last reference."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._blocks: list[_SpoolBlock] = []
        self._edges = [0]  # Block i has the bytes from _edges[i] up to _edges[i + 1].
        self.size = 0

    def __del__(self) -> None:
        # In reverse, so that the next store takes these slots in ascending order.
        self._spool._release(reversed(self._blocks))

    @property
    def in_memory(self) -> bool:
        return not any(isinstance(block, int) for block in self._blocks)

    def append(self, data: Bytes) -> None:
        """Add at most one block. `data` may be kept without a copy, so it must not change."""
        self._add_block(len(data), data)
        if self._blocks[-1] is not data:
            self.write_at(self.size - len(data), [data])

    def write_at(self, offset: int, pieces: Sequence[Bytes]) -> None:
        """Fill a part of what `Spool.reserve` has given, from any thread."""
        for piece in pieces:
            for block, start, part in self._split_by_blocks(offset, memoryview(piece)):
                if isinstance(block, int):
                    with reporting_tmpdir_errors():
                        write_at(self._spool.file.descriptor, block + start, [part])
                else:
                    cast(bytearray, block)[start : start + len(part)] = part
            offset += len(piece)

    def read_into(self, offset: int, target: memoryview) -> int:
        for block, start, part in self._split_by_blocks(offset, target):
            if isinstance(block, int):
                self._spool.file.read_into(block + start, part)
            else:
                part[:] = memoryview(block)[start : start + len(part)]
        return max(0, min(len(target), self.size - offset))

    def _add_block(self, size: int, data: Bytes | None = None) -> None:
        slot = self._spool._allocate(size)
        if slot is None:
            self._blocks.append(data or bytearray(size))
        else:
            self._blocks.append(slot)
        self.size += size
        self._edges.append(self.size)

    def _split_by_blocks(
        self, offset: int, view: memoryview
    ) -> Iterator[tuple[_SpoolBlock, int, memoryview]]:
        """Lay `view` over the blocks from `offset` on.

        This gives each block that it covers, where in the block it starts, and that part of `view`.
        """
        index = bisect.bisect_right(self._edges, offset) - 1
        while len(view) and index < len(self._blocks):
            block_start, block_stop = self._edges[index : index + 2]
            yield self._blocks[index], offset - block_start, view[: block_stop - offset]
            view = view[block_stop - offset :]
            offset = block_stop
            index += 1
