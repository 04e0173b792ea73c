"""The source of the loop behind `read_files`."""

import os

from featkit._io.snapshots import STATUS_BYTES
from featkit._jit.program import KernelProgram
from featkit._jit.values import I8, I32, I64


def generate(program: KernelProgram, mtime_word: int | None) -> None:
    """Write kernel(names, memory, counts, times, files).

    `names` each end in NUL. File i gets the next `counts[i]` bytes of `memory`, and `counts[i]`
    becomes the number that were read, or -1. With the place of mtime in a struct stat, a file whose
    time after the read is not `times[i]` gets -1 too.
    """
    f = program.function("kernel", 5)
    name, target = f.variable(f.arguments[0]), f.variable(f.arguments[1])
    counts, times = (argument.pointer_to(I64) for argument in f.arguments[2:4])
    status = f.local_array(I64, STATUS_BYTES // 8)
    flags = f.constant(I32, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
    with f.loop(0, f.arguments[4]) as i:
        room, path = counts[i], name.value.pointer_to(I8)
        counts[i] = -1
        descriptor = f.call_c("open", I32, path, flags)
        with f.when(descriptor >= 0):
            counts[i] = f.call_c("read", I64, descriptor, target.value.pointer_to(I8), room)
            if mtime_word is not None:
                with f.when(f.call_c("fstat", I32, descriptor, status) < 0):
                    counts[i] = -1
                with f.when(
                    (status[mtime_word] * 10**9 + status[mtime_word + 1]).differs(times[i])
                ):
                    counts[i] = -1
            f.call_c("close", I32, descriptor)
        name.value += f.call_c("strlen", I64, path) + 1
        target.value += room
    f.finish()
