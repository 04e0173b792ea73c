"""Read many small files in one call that releases the GIL once.

With a release around each open, read and close, threads spend more time waking each other than
they do on one-second files.
"""

from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from featkit._native import loader
from featkit._native.arena import Arena, address
from featkit._streams.names import to_bytes

_ALIGNMENT = 64


def read_files(
    paths: Sequence[str], sizes: Sequence[int], arena: Arena
) -> tuple[NDArray[np.uint8], NDArray[np.int64], NDArray[np.int64]]:
    """The memory that holds them, and where each starts and stops in it.

    One that cannot be read, or does not have that size, is empty. 64 spare bytes follow each.
    """
    names = array("B", to_bytes("\0".join(paths) + "\0"))
    expected = np.array(sizes, np.int64)
    counts = (expected | (_ALIGNMENT - 1)) + (_ALIGNMENT + 1)  # Room that shows growth too.
    starts = (ends := counts.cumsum()) - counts
    memory, kernel = arena.take(int(ends[-1])), loader.load("featkit._streams.bulk.kernel", None, 4)
    kernel(names.buffer_info()[0], address(memory), address(counts), len(counts))
    return memory, starts, starts + expected * (counts == expected)
