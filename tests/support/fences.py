"""Memory that shows when a kernel steps outside it."""

import ctypes
import mmap

import numpy as np


def fenced(count, dtype, at_end):
    """An array that starts or ends at a page which kills the process when it is touched."""
    size, page = count * np.dtype(dtype).itemsize, mmap.PAGESIZE
    inside = size + -size % page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for fence in (memory[:page], memory[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0) == 0
    start = page + (inside - size if at_end else 0)
    return memory[start : start + size].view(dtype)
