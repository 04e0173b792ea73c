"""Memory that is used again from one batch to the next: page faults cost as much as the kernel."""

import ctypes
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT = 64
_LARGEST = 32 * 2**20


def address_of(array: NDArray[np.generic]) -> int:
    # The data pointer is an array's first field, which NumPy's C interface guarantees.
    # array.ctypes.data takes six times as long, and this runs for every utterance.
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def aligned_bytes(size: int) -> NDArray[np.uint8]:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-address_of(memory) % _ALIGNMENT :][:size]


class Arena:
    """Hands out bytes, which stay valid until `clear`. For one thread at a time."""

    def __init__(self, allocate: Callable[[int], NDArray[np.uint8]] = aligned_bytes) -> None:
        self._allocate = allocate
        self._memory = np.empty(0, np.uint8)
        self._used = 0

    def take(self, size: int) -> NDArray[np.uint8]:
        start = self._used
        self._used += size + -size % _ALIGNMENT
        if self._used > len(self._memory):
            return np.empty(size, np.uint8)
        return self._memory[start : start + size]

    def clear(self) -> None:
        if len(self._memory) < self._used <= _LARGEST:
            self._memory = self._allocate(self._used * 3 // 2)
        self._used = 0
