"""Read many small files in one call that releases the GIL once.

With a release around each open, read and close, threads spend more time waking each other than
they do on one-second files.
"""

import os
from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from featkit._errors import DataError
from featkit._io.snapshots import HAS_C_FSTAT, STAMP_SIZE_AND_MTIME, stamp_of_path
from featkit._io.specifiers import to_bytes
from featkit._io.stores import ByteStore
from featkit._jit import loader
from featkit._jit.arena import Arena, address_of

_ALIGNMENT = 64
# Where a struct stat has its mtime. On other systems Python compares the times.
_IS_KNOWN = os.uname().sysname == "Linux" and os.uname().machine in ("x86_64", "aarch64")
_MTIME_WORD = 11 if _IS_KNOWN and HAS_C_FSTAT else None

# The memory that holds them, and where each starts and stops in it. 64 spare bytes follow each.
BulkContents = tuple[NDArray[np.uint8], NDArray[np.int64], NDArray[np.int64]]


def bulk_read_files(
    paths: Sequence[str], sizes: Sequence[int], times: Sequence[int], arena: Arena
) -> BulkContents:
    """One that cannot be read, or does not have that size and time of change, is empty."""
    names, expected = array("B", to_bytes("\0".join(paths) + "\0")), np.array(sizes, np.int64)
    memory, starts, counts = _room(expected, arena)
    try:
        listed = array("q", times)
    except OverflowError:  # A date beyond the year 2262 is left to the general reader.
        return memory, starts, starts
    kernel = loader.load("featkit._io.bulk_read_kernel", _MTIME_WORD, 5)
    places = names.buffer_info()[0], address_of(memory), address_of(counts), listed.buffer_info()[0]
    kernel(*places, len(counts))
    if _MTIME_WORD is None:
        now = (stamp_of_path(to_bytes(path))[STAMP_SIZE_AND_MTIME] for path in paths)
        counts *= [x == tuple(old) for x, *old in zip(now, sizes, times, strict=True)]
    return memory, starts, starts + expected * (counts == expected)


def bulk_read_stores(stores: Sequence[ByteStore], arena: Arena) -> BulkContents:
    """One that cannot be read whole is empty."""
    sizes = [store.size for store in stores]
    memory, starts, _ = _room(expected := np.array(sizes, np.int64), arena)
    view, counts = memory.data, []
    for store, start, size in zip(stores, starts.tolist(), sizes, strict=True):
        try:
            counts.append(store.read_into(0, view[start : start + size]))
        except DataError:
            counts.append(0)
    return memory, starts, starts + expected * (expected == counts)


def _room(sizes: NDArray[np.int64], arena: Arena) -> BulkContents:
    """The memory, where each starts, and how much it has."""
    counts = (sizes | (_ALIGNMENT - 1)) + (_ALIGNMENT + 1)  # Room that shows growth too.
    ends = counts.cumsum()
    return arena.take(int(ends[-1])), ends - counts, counts
