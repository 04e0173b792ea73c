"""The memory that a batch is built in, and its way from a worker to the main process.

Two copies are avoided here. Features are computed straight into their rows of the padded batch
(`BatchBuffer`). And a forked worker builds that batch in shared memory which is used again for
later batches (`SharedBatchSlots`). torch would make, map and free new shared memory for every
tensor, and those page faults cost more than reading and padding the batch.
"""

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
from numpy.typing import DTypeLike

from featkit._jit.arena import address_of
from featkit._rows import Array
from featkit.training._batches import PaddedBatch, PaddedData, pad

_LARGE_FIELDS = ("feats", "samples")
_ALIGNMENT_BYTES = 64
_SLOT_BYTES = 2**27  # This is address space. Only the pages that batches touch take up memory.
_MAX_LENT_SLOTS = 3  # A caller that holds on to more batches than this gets copies of the rest.


class BatchBuffer:
    """Allocates a batch's arrays from a shared-memory slot, or from the heap when the slot is full.

    Without a slot, all of them come from the heap.
    """

    def __init__(self, slot_memory: Array | None = None) -> None:
        self._memory = np.empty(0, np.uint8) if slot_memory is None else slot_memory
        self._used_bytes = 0
        # By field: a padded array, and the views of its rows that `reserve` has handed out.
        self._reserved: dict[str, tuple[Array, list[Array]]] = {}

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Like `np.empty`."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        start = self._used_bytes
        if not size or start + size > len(self._memory):
            return np.empty(shape, dtype)
        self._used_bytes += size + -size % _ALIGNMENT_BYTES
        return np.reshape(self._memory[start : start + size].view(dtype), shape)

    def reserve(self, field: str, lengths: list[int], *columns: int) -> list[Array]:
        """Return a float32 array of each length for the caller to fill, all in one padded array.

        If the items that reach `collate` hold exactly these arrays, nothing is copied.
        """
        padded = self.allocate((len(lengths), max(lengths, default=0), *columns), np.float32)
        views = [row[:length] for row, length in zip(padded, lengths, strict=True)]
        self._reserved[field] = padded, views
        return views

    def collate(self, items: list[dict[str, Any]]) -> PaddedBatch:
        """Return what `PaddedBatch(items)` would, with the large fields in this buffer."""
        padded = {
            field: self._pad(field, [item[field] for item in items])
            for field in _LARGE_FIELDS
            if all(_is_float32_array(item.get(field)) for item in items)
        }
        return PaddedBatch._with_padded(items, padded)

    def _pad(self, field: str, values: list[Array]) -> PaddedData:
        padded, views = self._reserved.get(field, (None, []))
        # A skipped record, or an augmentor that returns a new array, spoils the reservation.
        if padded is None or list(map(id, views)) != list(map(id, values)):
            return pad(field, values, 0, self.allocate)
        for row, value in zip(padded, values, strict=True):
            row[len(value) :] = 0
        return PaddedData(padded, np.array(list(map(len, values)), np.int64))


def _is_float32_array(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float32 and value.ndim > 0


class BatchInSlot(NamedTuple):
    """What a worker sends in place of a batch: its pickle, less the arrays that lie in the slot."""

    pickled: bytes
    byte_ranges: list[tuple[int, int]]  # of those arrays, within the slot


class SharedBatchSlots:
    """Shared memory for the batches that are on their way from forked workers, a slot for each.

    The main process keeps the books. A slot goes through these states:

        free     `claim` takes it when a batch is asked for
        claimed  a worker builds the batch in it, and sends what `pack` returns
        lent     `unpack` has given the caller tensors that lie in the slot. It is free again once
                 the caller has dropped all of them
        retired  the process forked while the slot was lent. The child shares that batch for an
                 unknown time, so the slot is never used again
    """

    def __init__(self, batches_in_flight: int) -> None:
        self._count = batches_in_flight + _MAX_LENT_SLOTS
        self._memory = mmap.mmap(-1, self._count * _SLOT_BYTES)
        self._claimed: set[int] = set()
        self._lent: set[int] = set()
        self.retired: set[int] = set()
        _all_slots.add(self)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        """Unpickle as None. Only a fork shares this memory, so a spawned worker does without."""
        return type(None), ()

    def memory(self, slot: int) -> Array:
        return np.frombuffer(self._memory, np.uint8, _SLOT_BYTES, slot * _SLOT_BYTES)

    def claim(self) -> int:
        """Take the lowest free slot, so that few of them are ever touched."""
        slot = min(set(range(self._count)) - self._claimed - self._lent - self.retired)
        self._claimed.add(slot)
        return slot

    def drop_claims(self) -> None:
        """Free the slots of batches that never arrived. No worker may still be writing to them."""
        self._claimed.clear()

    def pack(self, slot: int, batch: PaddedBatch) -> BatchInSlot | None:
        """In a worker: pickle a batch, with only a reference to each array that is in the slot.

        Returns None if a large array did not fit into the slot. torch sends that faster than a
        pickle would.
        """
        slot_address = address_of(self.memory(slot))
        max_copied_bytes = _SLOT_BYTES // 16
        byte_ranges: list[tuple[int, int]] = []
        sizes_outside = [0]

        def is_copied_into_pickle(buffer: pickle.PickleBuffer) -> bool:
            data = np.frombuffer(buffer.raw(), np.uint8)
            start = address_of(data) - slot_address
            if 0 <= start < _SLOT_BYTES:
                byte_ranges.append((start, start + len(data)))
                return False
            sizes_outside.append(len(data))
            return len(data) <= max_copied_bytes

        pickled = pickle.dumps(batch, protocol=5, buffer_callback=is_copied_into_pickle)
        return BatchInSlot(pickled, byte_ranges) if max(sizes_outside) <= max_copied_bytes else None

    def unpack(self, slot: int, sent: object) -> object:
        """In the main process: return the batch for what a worker sent, and end the claim."""
        batch = sent
        if isinstance(sent, BatchInSlot):
            memory = self.memory(slot)
            arrays = [memory[start:stop] for start, stop in sent.byte_ranges]
            if len(self._lent | self.retired) < _MAX_LENT_SLOTS:
                self._lent.add(slot)
                # Every view of the slot keeps `memory` alive, even a slice of one tensor.
                weakref.finalize(memory, self._lent.discard, slot)
            else:
                arrays = [array.copy() for array in arrays]
            buffers = [array.data for array in arrays]
            batch = pickle.loads(sent.pickled, buffers=buffers)._as_tensors()
        self._claimed.discard(slot)
        return batch


_all_slots: "weakref.WeakSet[SharedBatchSlots]" = weakref.WeakSet()
_this_thread = threading.local()


@contextlib.contextmanager
def forking_workers() -> Iterator[None]:
    """Mark the forks in this block as a loader's workers, which retire no slot.

    A worker never looks at the batches that it inherits, and must not cost a slot in every epoch.
    """
    _this_thread.is_forking_workers = True
    try:
        yield
    finally:
        _this_thread.is_forking_workers = False


def _retire_lent_slots() -> None:
    if not getattr(_this_thread, "is_forking_workers", False):
        for slots in list(_all_slots):
            slots.retired |= slots._lent


os.register_at_fork(before=_retire_lent_slots)
