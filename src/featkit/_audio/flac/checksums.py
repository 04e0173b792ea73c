"""The source of the decoder's two checksums. Each is 0 over bytes that end with their own."""

import functools
import operator

from featkit._jit.program import KernelFunction, KernelProgram
from featkit._jit.values import I8, I64, Value, vector_type

_LINE = vector_type(I64, 8)


def of_header(f: KernelFunction, start: Value, end: Value) -> Value:
    remainder = f.variable(f.constant(I64, 0))
    with f.loop(start * 8, end * 8) as bit:
        remainder.value = _divided(remainder.value, bit, 8, 0x107)
    return remainder.value


def of_frame(program: KernelProgram) -> KernelFunction:
    """It works on a copy, which takes 64 bytes more than the frame.

    A sound frame is a multiple of (x + 1)(x^15 + x + 1). The first factor asks for an even number
    of ones. The second means x^15n = x^n + 1 for n a power of two, by which each piece of n bits
    can be moved 14 and 15 pieces on, until few are left.
    """
    f = program.function("checksum", 3)
    frame, count, start = f.arguments
    f.call_c("memcpy", I8.as_pointer(), start.pointer_to(I8), frame.pointer_to(I8), count)
    (start + count).pointer_to(_LINE)[0] = 0
    stop, lines = start + ((count + 63) & -64), f.variable(f.constant(_LINE, 0))
    with f.loop(start, stop, 64) as address:
        lines.value ^= address.pointer_to(_LINE)[0]
    parity = functools.reduce(operator.xor, map(lines.value.lane, range(8)))
    for half in (32, 16, 8, 4, 2, 1):
        parity ^= parity.shift_in_zeros(half)
    for kind, size in ((_LINE, 64), (I64, 8), (I8, 1)):
        rest = (stop - 15 * size).at_least(start)
        with f.loop(start, rest, size) as address:
            pieces = address.pointer_to(kind)
            piece = pieces[0]
            pieces[14] ^= piece
            pieces[15] ^= piece
        start = rest
    remainder = f.variable(f.constant(I64, 0))
    with f.loop(start * 8, stop * 8) as bit:
        remainder.value = _divided(remainder.value, bit, 15, 0x8003)
    f.finish(remainder.value | (parity & 1))
    return f


def _divided(remainder: Value, bit: Value, degree: int, polynomial: int) -> Value:
    """The remainder with the bit at this address after it."""
    byte = (bit >> 3).pointer_to(I8)[0].to(I64)
    longer = (remainder << 1) | ((byte >> (7 - (bit & 7))) & 1)
    return longer ^ (longer >> degree > 0).choose(longer.like(polynomial), 0)
