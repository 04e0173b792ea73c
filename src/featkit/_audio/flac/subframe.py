"""The source of the reading of one channel of one frame, up to its prediction."""

from enum import IntEnum

from featkit._audio.flac.bits import Bits
from featkit._audio.flac.jobs import ROWS
from featkit._audio.flac.prediction import MOST_TAPS, ORDER, SHIFT, SIZE, WASTED
from featkit._audio.flac.residuals import folded, residual_reader
from featkit._native.program import Function, Program
from featkit._native.values import I32, I64, Pointer, Type, Value

_FIXED_PREDICTORS = ((0, 0, 0, 0), (1, 0, 0, 0), (2, -1, 0, 0), (3, -3, 1, 0), (4, -6, 4, -1))


class _Kind(IntEnum):
    CONSTANT = 0
    VERBATIM = 1
    FIXED = 8  # plus the order
    LINEAR = 31  # plus the order


def subframe(program: Program, element: Type) -> Function:
    """Fills a row and its column of the table, and returns the position after it. One that is not
    wanted is only stepped over, which is quicker and leaves anything in the row."""
    skipper, reader = residual_reader(program, None), residual_reader(program, element)
    f = program.function("subframe", 7)
    start, end, target, table, size, full_depth, is_wanted = f.arguments
    bits, row, column = Bits(f, start, end), target.pointer_to(element), table.pointer_to(I32)
    kind, wasted = bits.unsigned(7), f.variable(f.constant(I64, 0))
    with f.when(bits.unsigned(1) > 0):
        wasted.value = bits.unary() + 1
    bits.fail_if((wasted.value >= full_depth) | (kind > _Kind.LINEAR + MOST_TAPS))
    depth, is_linear = full_depth - wasted.value, kind > _Kind.LINEAR
    with f.loop(0, ORDER + 1) as i:
        column[i * ROWS] = 0
    column[WASTED * ROWS], column[SIZE * ROWS] = wasted.value.to(I32), size.to(I32)

    with f.when(kind.equals(_Kind.CONSTANT)):
        level = folded(bits.signed(depth)).to(element)
        with f.loop(0, size) as i:
            row[i] = level
    with f.when(kind.equals(_Kind.VERBATIM)), f.loop(0, size) as i:
        row[i] = folded(bits.signed(depth)).to(element)
    with f.when(kind > _Kind.VERBATIM):
        order = kind - is_linear.choose(kind.like(_Kind.LINEAR), _Kind.FIXED)
        bits.fail_if((order < 0) | (order > is_linear.choose(size, size.at_most(4))))
        with f.loop(0, order) as i:
            row[i] = folded(bits.signed(depth)).to(element)
        _read_taps(f, bits, order, is_linear, column)
        arguments = bits.position.value, end, size, order, target
        with f.when(is_wanted.equals(0)):
            f.finish(f.call(skipper, *arguments))
        f.finish(f.call(reader, *arguments))
    f.finish(bits.position.value)
    return f


def _read_taps(f: Function, bits: Bits, order: Value, is_linear: Value, column: Pointer) -> None:
    column[ORDER * ROWS] = order.to(I32)
    fixed = f.table(I32, [tap << SHIFT for row in _FIXED_PREDICTORS for tap in row])
    with f.loop(0, is_linear.choose(order.like(0), order)) as i:
        column[i * ROWS] = fixed[4 * order + i]
    with f.when(is_linear):
        precision, shift = bits.unsigned(4) + 1, bits.unsigned(5)
        bits.fail_if((precision > 15) | (shift > SHIFT))
        with f.loop(0, order) as i:
            column[i * ROWS] = (bits.signed(precision) << (SHIFT - shift)).to(I32)
