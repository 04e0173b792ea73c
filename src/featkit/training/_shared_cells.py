"""Small pieces of memory that a process shares with the workers that it forks or spawns.

Shared memory costs file descriptors, and a corpus may have hundreds of datasets, so the cells are
cut from large blocks. A block is freed with its last cell, and no cell is used twice.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator

# Not imported on first use, which may be inside a pickler that would then not know an Arena.
from multiprocessing.heap import Arena

CELL_BYTES = 8192
_BLOCK_BYTES = 1024 * CELL_BYTES  # Only the pages that are written take up memory.

# By process id, since a forked child must not hand out the cells that its parent will.
_unused: "dict[int, Iterator[SharedCell]]" = {}


class SharedCell:
    """It can be pickled only for a process that is being spawned."""

    def __init__(self, block: Arena, start: int) -> None:
        self._block, self._start = block, start

    @property
    def memory(self) -> memoryview:
        return memoryview(self._block.buffer)[self._start : self._start + CELL_BYTES]

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """A file lock, because the system releases that if a worker is killed."""
        fcntl.lockf(self._block.fd, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._block.fd, fcntl.LOCK_UN)


def new_cell() -> SharedCell:
    if cell := next(_unused.get(os.getpid(), iter(())), None):
        return cell
    block = Arena(_BLOCK_BYTES)
    cells = (SharedCell(block, start) for start in range(0, _BLOCK_BYTES, CELL_BYTES))
    _unused[os.getpid()] = cells
    return next(cells)
