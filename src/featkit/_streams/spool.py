"""Bytes that came once and are needed later: in memory up to a budget, then in a temporary file."""

import bisect
import os
import tempfile
import threading
from collections.abc import Iterable
from typing import IO, NamedTuple, Self

from featkit._streams.sinks import reporting

BLOCK = 2**20
MEMORY_BUDGET = 64 * 2**20


class _Slot(NamedTuple):
    offset: int


class Spool:
    """All tapes share one file with no name, so any number of them costs one descriptor, and
    nothing is left behind by a kill. The slots of a closed tape are used again."""

    def __init__(self, budget: int = MEMORY_BUDGET) -> None:
        self._budget = budget
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._free: list[_Slot] = []
        self._slots = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()

    def record(self, chunks: Iterable[bytes]) -> "Tape":
        tape = Tape(self)
        try:
            for chunk in chunks:
                for start in range(0, len(chunk), BLOCK):
                    tape.append(chunk[start : start + BLOCK])
        except BaseException:
            tape.close()
            raise
        return tape

    def keep(self, block: bytes) -> bytes | _Slot:
        with self._lock:
            if len(block) <= self._budget:
                self._budget -= len(block)
                return block
            if not self._free:
                self._free.append(_Slot(self._slots * BLOCK))
                self._slots += 1
            slot = self._free.pop()
        with reporting(f"a temporary file in {tempfile.gettempdir()} (TMPDIR)"):
            with self._lock:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            done = 0
            while done < len(block):
                done += os.pwrite(self._file.fileno(), block[done:], slot.offset + done)
        return slot

    def fetch(self, block: bytes | _Slot, start: int, count: int) -> bytes | memoryview:
        if not isinstance(block, _Slot):
            return memoryview(block)[start : start + count]
        assert self._file
        return os.pread(self._file.fileno(), count, block.offset + start)

    def release(self, block: bytes | _Slot) -> None:
        with self._lock:
            if isinstance(block, _Slot):
                self._free.append(block)
            else:
                self._budget += len(block)


class Tape:
    """Written once, then read at any offset by any number of threads."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._blocks: list[bytes | _Slot] = []
        self._edges = [0]
        self.size = 0

    def append(self, block: bytes) -> None:
        self._blocks.append(self._spool.keep(block))
        self.size += len(block)
        self._edges.append(self.size)

    def read_into(self, offset: int, target: memoryview) -> int:
        index, done = bisect.bisect_right(self._edges, offset) - 1, 0
        while done < len(target) and index < len(self._blocks):
            start, stop = self._edges[index : index + 2]
            count = min(stop - offset - done, len(target) - done)
            piece = self._spool.fetch(self._blocks[index], offset + done - start, count)
            target[done : done + count] = piece
            index, done = index + 1, done + count
        return done

    def close(self) -> None:
        while self._blocks:
            self._spool.release(self._blocks.pop())
