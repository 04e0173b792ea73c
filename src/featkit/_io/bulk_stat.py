"""Look for many files in one native call. `os.stat` spends half of its time on its result."""

import os
from typing import TYPE_CHECKING

import numpy as np

from featkit._io.snapshots import HAS_C_FSTAT, STATUS_BYTES
from featkit._jit import loader
from featkit._jit.arena import address_of

if TYPE_CHECKING:
    from featkit._jit.program import KernelProgram

# Where C's struct stat has the mode, in bytes. Its other fields here lie alike on both machines.
_MODE_OFFSETS = {("Linux", "x86_64"): 24, ("Linux", "aarch64"): 16}
_MODE_OFFSET = _MODE_OFFSETS.get((os.uname().sysname, os.uname().machine)) if HAS_C_FSTAT else None
_SIZE_WORD = 6
_MTIME_WORD = 11  # the seconds, which the nanoseconds follow
_LATEST_SECONDS = 2**63 // 10**9  # Later times, in nanoseconds, would overflow.


def modes_sizes_and_mtimes(paths: bytes) -> tuple[list[int], list[int], list[int]] | None:
    """Return `st_mode`, `st_size` and `st_mtime_ns` for paths that each end in NUL.

    The result is None if any file is missing, or if this system's layout is not known.
    """
    if _MODE_OFFSET is None:
        return None
    names = np.frombuffer(paths, np.uint8)
    words = np.empty((paths.count(b"\0"), STATUS_BYTES // 8), np.int64)
    if loader.load(__name__, None, 3)(address_of(names), address_of(words), len(words)):
        return None
    seconds, nanoseconds = words[:, _MTIME_WORD], words[:, _MTIME_WORD + 1]
    if np.abs(seconds).max() >= _LATEST_SECONDS:
        return None
    modes = words.view(np.uint32)[:, _MODE_OFFSET // 4]
    return modes.tolist(), words[:, _SIZE_WORD].tolist(), (seconds * 10**9 + nanoseconds).tolist()


def generate(program: "KernelProgram", _: None) -> None:
    """Write kernel(names, statuses, count), which returns how many of the files it did not find."""
    from featkit._jit.values import I8, I32, I64  # Only a run that compiles needs LLVM's builder.

    f = program.function("kernel", 3)
    names, statuses, count = f.arguments
    next_name = f.variable(names)
    failures = f.variable(f.constant(I64, 0))
    with f.loop(0, count) as i:
        path = next_name.value.pointer_to(I8)
        status = (statuses + i * STATUS_BYTES).pointer_to(I8)
        with f.when(f.call_c("stat", I32, path, status) < 0):
            failures.value += 1
        next_name.value += f.call_c("strlen", I64, path) + 1
    f.finish(failures.value)
