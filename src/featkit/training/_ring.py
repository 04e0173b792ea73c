"""Batches from forked workers to the main process, through shared memory that is used again.

torch makes, maps and frees new shared memory for every tensor, and those page faults cost more
than reading and padding the batch. Here a worker copies its arrays into a slot, and the main
process copies them out at once, so nothing that the caller holds is ever overwritten.
"""

import mmap
import pickle
from typing import Any, NamedTuple

import numpy as np

_SLOT_BYTES = 2**27  # of address space; only what batches touch takes memory


class Parcel(NamedTuple):
    skeleton: bytes
    extents: list[tuple[int, int]]


class Ring:
    """`slots` must exceed the number of batches that are on their way at any time."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._memory = np.frombuffer(mmap.mmap(-1, slots * _SLOT_BYTES), np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # Only a fork shares the memory. A spawned worker goes without.

    def put(self, turn: int, batch: Any) -> Parcel | None:
        """None if the batch is too large."""
        buffers: list[pickle.PickleBuffer] = []
        skeleton = pickle.dumps(batch, 5, buffer_callback=buffers.append)
        parts = [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers]
        if sum(map(len, parts)) > _SLOT_BYTES:
            return None
        extents, start = [], turn % self._slots * _SLOT_BYTES
        for part in parts:
            extents.append((start, start := start + len(part)))
            self._memory[slice(*extents[-1])] = part
        return Parcel(skeleton, extents)

    def take(self, parcel: Parcel) -> Any:
        copies = [self._memory[start:stop].copy().data for start, stop in parcel.extents]
        return pickle.loads(parcel.skeleton, buffers=copies)
