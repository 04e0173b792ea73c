"""The memory of one batch. Features are computed where they will lie once they are padded."""

import contextlib
import math
import mmap
import os
import pickle
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from featkit._jit.arena import address_of
from featkit._rows import Array
from featkit.training._batches import PaddedBatch, PaddedData, pad

_LARGE_FIELDS = ("feats", "samples")


class BatchBuffer:
    """It takes from `memory` while that lasts, and else makes new arrays."""

    def __init__(self, memory: Array | None = None) -> None:
        self._memory, self._used = np.empty(0, np.uint8) if memory is None else memory, 0
        self._places: dict[str, tuple[Array, list[Array]]] = {}

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        size, start = math.prod(shape) * np.dtype(dtype).itemsize, self._used
        if not size or start + size > len(self._memory):
            return np.empty(shape, dtype)
        self._used += size + -size % 64
        return np.reshape(self._memory[start : start + size].view(dtype), shape)

    def places(self, field: str, lengths: list[int], *width: int) -> list[Array]:
        """A float32 array of each length. If the items come to hold just these, none is copied."""
        block = self.empty((len(lengths), max(lengths, default=0), *width), np.float32)
        places = [row[:length] for row, length in zip(block, lengths, strict=True)]
        self._places[field] = block, places
        return places

    def collate(self, items: list[dict[str, Any]]) -> PaddedBatch:
        """As `PaddedBatch(items)`."""
        names = [x for x in _LARGE_FIELDS if all(_is_floats(item.get(x)) for item in items)]
        padded = {name: self._padded(name, [item[name] for item in items]) for name in names}
        return PaddedBatch._with_padded(items, padded)

    def _padded(self, field: str, values: list[Array]) -> PaddedData:
        block, places = self._places.get(field, (None, []))
        if block is None or [*map(id, places)] != [*map(id, values)]:
            return PaddedData(*pad(field, values, 0, self.empty))
        for row, value in zip(block, values, strict=True):
            row[len(value) :] = 0
        return PaddedData(block, np.array([*map(len, values)], np.int64))


def _is_floats(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float32 and value.ndim > 0


# MERGED: Batches from forked workers to the main process, through shared memory that is used again.
# MERGED: torch makes, maps and frees new shared memory for every tensor, and those page faults cost more
# MERGED: than reading and padding the batch. Here a worker builds its batch in a slot, which the caller then
# MERGED: holds until it lets go of the batch. From a caller that keeps many, the rest get copies.


_SLOT_BYTES = 2**27  # of address space; only what batches touch takes memory
_MOST_LENT = 3

_rings: "weakref.WeakSet[SharedBatchSlots]" = weakref.WeakSet()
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


class BatchInSlot(NamedTuple):
    skeleton: bytes
    extents: list[tuple[int, int]]


class SharedBatchSlots:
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

    def put(self, slot: int, batch: Any) -> BatchInSlot | None:
        """None if a large array of the batch has found no room in the slot."""
        origin, extents, outside = address_of(self.memory(slot)), [], [0]

        def is_copied(buffer: pickle.PickleBuffer) -> bool:
            part = np.frombuffer(buffer.raw(), np.uint8)
            if 0 <= (start := address_of(part) - origin) < _SLOT_BYTES:
                extents.append((start, start + len(part)))
                return False
            outside.append(len(part))
            return len(part) <= _SLOT_BYTES // 16

        skeleton = pickle.dumps(batch, 5, buffer_callback=is_copied)
        return BatchInSlot(skeleton, extents) if max(outside) <= _SLOT_BYTES // 16 else None

    def take(self, slot: int, batch: Any) -> Any:
        """What the worker sent for this slot, which may be a parcel."""
        if isinstance(batch, BatchInSlot):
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
