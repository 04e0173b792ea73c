"""Read many small files in one native call, which releases the GIL once.

With a release around each open, read and close, threads spend more time waking each other than
they do on one-second files.

Nothing here raises for a bad file. Such a file comes back empty, and the general reader then opens
it and says what is wrong.
"""

import os
from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featkit._errors import DataError
from featkit._io.snapshots import HAS_C_FSTAT, STAMP_SIZE_AND_MTIME, STATUS_BYTES, stamp_of_path
from featkit._io.specifiers import to_bytes
from featkit._io.stores import ByteStore
from featkit._jit import loader
from featkit._jit.arena import Arena, address_of

if TYPE_CHECKING:
    from featkit._jit.program import KernelProgram

_ALIGNMENT = 64
# Which 64-bit word of C's struct stat has the seconds of mtime. Its nanoseconds follow. On a system
# where that is not known, Python compares the times.
_IS_LAYOUT_KNOWN = os.uname().sysname == "Linux" and os.uname().machine in ("x86_64", "aarch64")
_MTIME_WORD = 11 if _IS_LAYOUT_KNOWN and HAS_C_FSTAT else None


class BulkContents(NamedTuple):
    """File i is `memory[starts[i]:stops[i]]`. At least 64 spare bytes follow each file."""

    memory: NDArray[np.uint8]
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]


def bulk_read_files(
    paths: Sequence[str], sizes: Sequence[int], mtimes_ns: Sequence[int], arena: Arena
) -> BulkContents:
    """Read whole files. One that no longer has its size and its mtime comes back empty."""
    expected = np.array(sizes, np.int64)
    memory, starts, counts = _allocate(expected, arena)
    names = array("B", to_bytes("\0".join(paths) + "\0"))
    try:
        mtimes = array("q", mtimes_ns)
    except OverflowError:  # A date beyond the year 2262 is left to the general reader.
        return BulkContents(memory, starts, starts)

    names_address, _ = names.buffer_info()
    mtimes_address, _ = mtimes.buffer_info()
    kernel = loader.load(__name__, _MTIME_WORD, 5)
    kernel(names_address, address_of(memory), address_of(counts), mtimes_address, len(counts))

    is_read = counts == expected
    if _MTIME_WORD is None:
        is_read &= [
            stamp_of_path(to_bytes(path))[STAMP_SIZE_AND_MTIME] == (size, mtime)
            for path, size, mtime in zip(paths, sizes, mtimes_ns, strict=True)
        ]
    return BulkContents(memory, starts, starts + expected * is_read)


def bulk_read_stores(stores: Sequence[ByteStore], arena: Arena) -> BulkContents:
    """Read whole stores, such as the members of a shard, into the same layout."""
    sizes = [store.size for store in stores]
    expected = np.array(sizes, np.int64)
    memory, starts, _ = _allocate(expected, arena)
    view = memory.data
    counts = []
    for store, start, size in zip(stores, starts.tolist(), sizes, strict=True):
        try:
            counts.append(store.read_into(0, view[start : start + size]))
        except DataError:
            counts.append(0)
    return BulkContents(memory, starts, starts + expected * (expected == counts))


def _allocate(
    sizes: NDArray[np.int64], arena: Arena
) -> tuple[NDArray[np.uint8], NDArray[np.int64], NDArray[np.int64]]:
    """Memory for files of these sizes, where each starts, and each one's capacity.

    A capacity is aligned, and exceeds the size, so that a file that has grown reads as too long.
    """
    capacities = (sizes | (_ALIGNMENT - 1)) + (_ALIGNMENT + 1)
    ends = capacities.cumsum()
    return arena.take(int(ends[-1])), ends - capacities, capacities


def generate(program: "KernelProgram", mtime_word: int | None) -> None:
    """Write kernel(names, memory, counts, mtimes, file_count).

    `names` each end in NUL. File i gets the next `counts[i]` bytes of `memory`, and `counts[i]`
    becomes the number that were read, or -1. If `mtime_word` is known, a file whose mtime after the
    read is not `mtimes[i]` gets -1 too.
    """
    from featkit._jit.values import I8, I32, I64  # Only a run that compiles needs LLVM's builder.

    f = program.function("kernel", 5)
    names, memory, counts_address, mtimes_address, file_count = f.arguments
    next_name = f.variable(names)
    next_target = f.variable(memory)
    counts = counts_address.pointer_to(I64)
    mtimes = mtimes_address.pointer_to(I64)
    status = f.local_array(I64, STATUS_BYTES // 8)
    flags = f.constant(I32, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)

    with f.loop(0, file_count) as i:
        capacity = counts[i]
        path = next_name.value.pointer_to(I8)
        counts[i] = -1
        descriptor = f.call_c("open", I32, path, flags)
        with f.when(descriptor >= 0):
            target = next_target.value.pointer_to(I8)
            counts[i] = f.call_c("read", I64, descriptor, target, capacity)
            if mtime_word is not None:
                with f.when(f.call_c("fstat", I32, descriptor, status) < 0):
                    counts[i] = -1
                mtime = status[mtime_word] * 10**9 + status[mtime_word + 1]
                with f.when(mtime.differs(mtimes[i])):
                    counts[i] = -1
            f.call_c("close", I32, descriptor)
        next_name.value += f.call_c("strlen", I64, path) + 1
        next_target.value += capacity
    f.finish()
