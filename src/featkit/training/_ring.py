"""Batches from forked workers to the main process, through shared memory that is used again.

torch makes, maps and frees new shared memory for every tensor, and those page faults cost more
than reading and padding the batch. Here a worker builds its batch in a slot, which the caller then
holds until it lets go of the batch. From a caller that keeps many, the rest get copies.
"""

import contextlib
import mmap
import os
import pickle
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from featkit._native.arena import address
from featkit._rows import Array

_SLOT_BYTES = 2**27  # of address space; only what batches touch takes memory
_MOST_LENT = 3

_rings: "weakref.WeakSet[Ring]" = weakref.WeakSet()
_thread = threading.local()


@contextlib.contextmanager
def forking_workers() -> Iterator[None]:
    """A loader's workers are handed no batch, so they must not cost a slot in every epoch."""
    _thread.forks_workers = True
    try:
        yield
    finally:
        _thread.forks_workers = False


def _retire_lent_slots() -> None:
    """A child shares the memory of the batches that it inherits, for nobody knows how long."""
    for ring in () if getattr(_thread, "forks_workers", False) else list(_rings):
        ring.retired |= ring._lent


os.register_at_fork(before=_retire_lent_slots)


class Parcel(NamedTuple):
    skeleton: bytes
    extents: list[tuple[int, int]]


class Ring:
    """For so many batches on their way at once. The main process hands out the slots."""

    def __init__(self, batches: int) -> None:
        self._count = batches + _MOST_LENT
        self._memory = mmap.mmap(-1, self._count * _SLOT_BYTES)
        self._claimed, self._lent, self.retired = set[int](), set[int](), set[int]()
        _rings.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # Only a fork shares the memory. A spawned worker goes without.

    def claim(self) -> int:
        """The lowest, so that few are ever touched."""
        slot = min(set(range(self._count)) - self._claimed - self._lent - self.retired)
        self._claimed.add(slot)
        return slot

    def reclaim(self) -> None:
        """Once no worker is at any batch that was asked for."""
        self._claimed.clear()

    def memory(self, slot: int) -> Array:
        return np.frombuffer(self._memory, np.uint8, _SLOT_BYTES, slot * _SLOT_BYTES)

    def put(self, slot: int, batch: Any) -> Parcel | None:
        """None if a large array of the batch has found no room in the slot."""
        origin, extents, outside = address(self.memory(slot)), [], [0]

        def is_copied(buffer: pickle.PickleBuffer) -> bool:
            part = np.frombuffer(buffer.raw(), np.uint8)
            if 0 <= (start := address(part) - origin) < _SLOT_BYTES:
                extents.append((start, start + len(part)))
                return False
            outside.append(len(part))
            return len(part) <= _SLOT_BYTES // 16

        skeleton = pickle.dumps(batch, 5, buffer_callback=is_copied)
        return Parcel(skeleton, extents) if max(outside) <= _SLOT_BYTES // 16 else None

    def take(self, slot: int, batch: Any) -> Any:
        """What the worker sent for this slot, which may be a parcel."""
        if isinstance(batch, Parcel):
            memory = self.memory(slot)
            parts = [memory[start:stop] for start, stop in batch.extents]
            if len(self._lent | self.retired) < _MOST_LENT:
                self._lent.add(slot)
                weakref.finalize(memory, self._lent.discard, slot)
            else:
                parts = [part.copy() for part in parts]
            batch = pickle.loads(batch.skeleton, buffers=[x.data for x in parts])._as_tensors()
        self._claimed.discard(slot)
        return batch
