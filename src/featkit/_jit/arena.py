"""Memory for kernels: the addresses of arrays, and buffers that are used again for each batch."""

import ctypes
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT = 64  # a cache line, and the widest vector
_LARGEST_KEPT_BATCH = 32 * 2**20


def address_of(array: NDArray[np.generic]) -> int:
    """The address of an array's first element. Keep the array alive while a kernel uses it."""
    # The data pointer is the first field after the object's header, as NumPy's C interface
    # guarantees. array.ctypes.data takes six times as long, and this runs for every utterance.
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    """Uninitialised bytes that start on a cache line."""
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -address_of(memory) % _ALIGNMENT
    return memory[start : start + size]


class Arena:
    """Hands out pieces of one buffer, which stay valid until `clear`. For one thread at a time.

    The page faults of fresh memory cost as much as the kernel itself, so each batch uses the last
    one's memory. What does not fit is allocated separately, and the buffer then grows at `clear`.
    """

    def __init__(self, allocate: Callable[[int], NDArray[np.uint8]] = aligned_bytes) -> None:
        self._allocate = allocate
        self._buffer = np.empty(0, np.uint8)
        self._requested = 0  # bytes since the last `clear`, with those that did not fit

    def take(self, size: int) -> NDArray[np.uint8]:
        start = self._requested
        self._requested += size + -size % _ALIGNMENT
        if self._requested > len(self._buffer):
            return np.empty(size, np.uint8)
        return self._buffer[start : start + size]

    def clear(self) -> None:
        if len(self._buffer) < self._requested <= _LARGEST_KEPT_BATCH:
            self._buffer = self._allocate(self._requested * 3 // 2)
        self._requested = 0
