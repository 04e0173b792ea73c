"""The source of the loop behind `read_files`."""

import os

from featkit._native.program import Program
from featkit._native.values import I8, I32, I64


def generate(program: Program, shape: None) -> None:
    """Write kernel(names, memory, counts, files).

    `names` each end in NUL. File i gets the next `counts[i]` bytes of `memory`, and `counts[i]`
    becomes the number that were read, or -1.
    """
    f = program.function("kernel", 4)
    name, target = f.variable(f.arguments[0]), f.variable(f.arguments[1])
    counts = f.arguments[2].pointer_to(I64)
    flags = f.constant(I32, os.O_RDONLY | os.O_CLOEXEC | os.O_NONBLOCK)
    with f.loop(0, f.arguments[3]) as i:
        room, path = counts[i], name.value.pointer_to(I8)
        counts[i] = -1
        descriptor = f.call_c("open", I32, path, flags)
        with f.when(descriptor >= 0):
            counts[i] = f.call_c("read", I64, descriptor, target.value.pointer_to(I8), room)
            f.call_c("close", I32, descriptor)
        name.value += f.call_c("strlen", I64, path) + 1
        target.value += room
    f.finish()
