"""Host memory that a card copies from and to by itself. The system cannot page it out."""

import threading
import weakref

import numpy as np
import torch
from numpy.typing import NDArray

from featkit._native.arena import aligned

MOST_BYTES = 2**31
# torch notes each copy that starts at a block's first byte, and calls CUDA about it when the block
# is freed. On a card that has failed, that aborts the process. Staging waits for its own copies.
_UNUSED_BYTES = 64

_lock = threading.RLock()  # The collector may give a block back on a thread that holds it.
_bytes_in_use = 0


def pinned(size: int, device: torch.device) -> NDArray[np.uint8]:
    """At least `size` bytes. Where no more can be pinned they are plain, and slower to copy."""
    whole = 1 << (size + _UNUSED_BYTES - 1).bit_length()  # as torch would round it
    if _count(whole) <= MOST_BYTES:
        try:
            with torch.cuda.device(device):  # Or it would open a context on GPU 0.
                block = torch.empty(whole, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
        except RuntimeError:
            pass  # If the card is at fault, its next work will say so.
        else:
            weakref.finalize(block, _count, -whole)  # Every view keeps the block alive.
            return block[_UNUSED_BYTES:]
    _count(-whole)
    return aligned(size)


def _count(more: int) -> int:
    global _bytes_in_use
    with _lock:
        _bytes_in_use += more
        return _bytes_in_use
