"""The source of the decoder's reading of bits."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from featkit._audio.flac.jobs import ROW_LENGTH, ROWS
from featkit._jit.program import KernelFunction, KernelProgram, Variable
from featkit._jit.target import QUAD
from featkit._jit.values import (
    I32,
    I64,
    LlvmType,
    Pointer,
    Value,
    gather_lanes,
    scatter_lanes,
    vector_type,
)

SURE_BITS = 57  # of eight bytes, from any bit of the first


class Bits:
    """Reads at bit addresses. A function that gets past the `end` returns 0, which is failure."""

    def __init__(self, f: KernelFunction, start: Value, end: Value) -> None:
        self._f, self._end = f, end
        self.position = f.variable(start)

    def fail_if(self, condition: Value) -> None:
        with self._f.when(condition, rarely=True):
            self._f.finish()

    def window(self, skipped_bytes: int = 0) -> Value:
        """The next bits, from the top down."""
        position = self.position.value
        self.fail_if(position > self._end)
        word = ((position >> 3) + skipped_bytes).pointer_to(I64)[0]
        return word.byte_swapped() << (position & 7)

    def unsigned(self, count: Value | int) -> Value:
        window = self.window()
        self.position.value += count
        return window.shift_in_zeros(1).shift_in_zeros(63 - window.like(count))

    def signed(self, count: Value) -> Value:
        window = self.window()
        self.position.value += count
        return (count > 0).choose(window >> (64 - count), 0)

    def unary(self) -> Value:
        start = self.position.value
        with self._f.repeat(lambda: self.window().leading_zeros() >= SURE_BITS):
            self.position.value += SURE_BITS
        self.position.value += self.window().leading_zeros() + 1
        return self.position.value - start - 1


# MERGED: The source of the step from residuals to samples.
# MERGED: Each sample waits for the one before it, so one subframe cannot fill a processor. Several are
# MERGED: therefore read first, each into a row, and then predicted together, with a row in each lane.


MOST_TAPS = 32
# Taps are scaled as if every sum were shifted by this, the most that it may be. A sum of 32 bits
# may then overflow: the 17 bits that remain, which are all of a side channel's, are still right.
SHIFT = 15
# A table has a column for each row: its taps, padded with zeros, and these.
ORDER, WASTED, SIZE = range(MOST_TAPS, MOST_TAPS + 3)
TABLE_LENGTH = (SIZE + 1) * ROWS

_WIDTHS = (8, 12, MOST_TAPS)  # The usual encoders go up to 8 or to 12 taps.


class PredictorTypes(NamedTuple):
    sample: LlvmType
    sum: LlvmType


def predictor(program: KernelProgram, types: PredictorTypes) -> KernelFunction:
    """Of (rows, table, count). A row starts with its ORDER first samples. All is folded."""
    choices = [_predictor(program, types, width) for width in _WIDTHS]
    f = program.function("predictor", 3)
    rows, table, count = f.arguments
    order, size = (_greatest(f, table.pointer_to(I32) + x * ROWS, count) for x in (ORDER, SIZE))
    for choice, width in zip(choices, _WIDTHS, strict=True):
        with f.when(order <= width):
            f.finish(f.call(choice, rows, table, size))
    f.finish()
    return f


def _greatest(f: KernelFunction, numbers: Pointer, count: Value) -> Value:
    greatest = f.variable(count.like(0))
    with f.loop(0, count) as i:
        greatest.value = greatest.value.at_least(numbers[i].to(I64))
    return greatest.value


def _predictor(program: KernelProgram, types: PredictorTypes, width: int) -> KernelFunction:
    f = program.function(f"predictor{width}", 3)
    rows, table, size = f.arguments
    columns, zero = (
        table.pointer_to(vector_type(I32, ROWS)),
        f.constant(vector_type(types.sum, ROWS), 0),
    )
    # What the samples so far add to the predictions of the next ones.
    sums = [f.variable(zero) for _ in range(width)]
    given = f.variable(columns[ORDER])
    with f.loop(0, size, QUAD) as i:
        places = [rows.pointer_to(types.sample) + (i + row * ROW_LENGTH) for row in range(ROWS)]
        samples = []
        for folded in gather_lanes(places):
            residual = (folded.shift_in_zeros(1) ^ -(folded & 1)).to(types.sum) << SHIFT
            predicted = (given.value > 0).choose(zero, sums[0].value)
            given.value -= 1
            sample = ((predicted + residual) >> SHIFT).to(types.sample)
            later = [*(total.value for total in sums[1:]), zero]
            for tap, (total, rest) in enumerate(zip(sums, later, strict=True)):
                total.value = sample.to(types.sum) * columns[tap].to(types.sum) + rest
            samples.append(sample << (columns[WASTED] & types.sample.width - 1).to(types.sample))
        scatter_lanes(samples, places)
    f.finish()
    return f


# MERGED: The source of the reading of a subframe's residuals.


_STEP_BYTES = SURE_BITS // 8
_MOST_LOW_BITS_OF_FOUR = 11  # With more, four codes are too often longer than a window.

Keep = Callable[[Value, Value], None]  # of a place and its residual


def folded(number: Value) -> Value:
    """0, 1, 2, 3 stand for 0, -1, 1, -2."""
    return (number << 1) ^ (number >> 63)


def residual_reader(program: KernelProgram, element: LlvmType | None) -> KernelFunction:
    """Returns the position after them. With no `element` it keeps none."""
    f = program.function("residuals" if element else "skipper", 5)
    start, end, size, order, row = f.arguments
    bits, place = Bits(f, start, end), f.variable(order)

    def keep(at: Value, residual: Value) -> None:
        if element:
            row.pointer_to(element)[at] = residual.to(element)

    method, levels = bits.unsigned(2), bits.unsigned(4)
    step = size >> levels
    bits.fail_if((method > 1) | (step << levels).differs(size) | (step < order))
    with f.loop(1, (method.like(1) << levels) + 1) as partition:
        low_bits, stop = bits.unsigned(4 + method), partition * step
        with f.when((low_bits + 1).equals(method.like(16) << method), rarely=True):
            plain_bits = bits.unsigned(5)
            with f.loop(place.value, stop) as at:
                keep(at, folded(bits.signed(plain_bits)))
            place.value = stop
        codes = _RiceCodes(f, bits, low_bits, place, keep)
        with f.when(low_bits <= _MOST_LOW_BITS_OF_FOUR):
            codes.together(4, stop)
        codes.together(2, stop)
        codes.one_by_one(stop)
    f.finish(bits.position.value)
    return f


class _RiceCodes:
    def __init__(
        self, f: KernelFunction, bits: Bits, low_bits: Value, place: Variable, keep: Keep
    ) -> None:
        self._f, self._bits, self._low_bits = f, bits, low_bits
        self._place, self._keep = place, keep

    def one_by_one(self, stop: Value) -> None:
        with self._f.loop(self._place.value, stop) as at:
            high = self._bits.unary() << self._low_bits
            self._keep(at, high + self._bits.unsigned(self._low_bits))
        self._place.value = stop

    def together(self, count: int, stop: Value) -> None:
        """So many are cut from one window. What refills it is loaded meanwhile."""
        f, bits, low_bits, place = self._f, self._bits, self._low_bits, self._place
        window = f.variable(bits.window())
        with f.repeat(lambda: place.value <= stop - count):
            rest, later, used = window.value, bits.window(_STEP_BYTES), (low_bits + 1) * count
            for n in range(count):
                zeros = rest.leading_zeros()
                # The one that ends the zeros is read with the low bits, and counts for one zero.
                low = (rest << (zeros & 63)).shift_in_zeros(63 - low_bits)
                self._keep(place.value + n, low + ((zeros - 1) << low_bits))
                rest, used = rest << (low_bits + 1) << (zeros & 63), used + zeros
            window.value = rest | later.shift_in_zeros((8 * _STEP_BYTES - used) & 63)
            start, after = bits.position.value, place.value + count
            bits.position.value = start + used
            with f.when(used > 8 * _STEP_BYTES, rarely=True):
                bits.position.value = start
                self.one_by_one(after)
                window.value = bits.window()
            place.value = after


# MERGED: The source of the reading of one channel of one frame, up to its prediction.


_FIXED_PREDICTORS = ((0, 0, 0, 0), (1, 0, 0, 0), (2, -1, 0, 0), (3, -3, 1, 0), (4, -6, 4, -1))


class _SubframeType(IntEnum):
    CONSTANT = 0
    VERBATIM = 1
    FIXED = 8  # plus the order
    LINEAR = 31  # plus the order


def subframe(program: KernelProgram, element: LlvmType) -> KernelFunction:
    """Fills a row and its column of the table, and returns the position after it. One that is not
    wanted is only stepped over, which is quicker and leaves anything in the row."""
    skipper, reader = residual_reader(program, None), residual_reader(program, element)
    f = program.function("subframe", 7)
    start, end, target, table, size, full_depth, is_wanted = f.arguments
    bits, row, column = Bits(f, start, end), target.pointer_to(element), table.pointer_to(I32)
    kind, wasted = bits.unsigned(7), f.variable(f.constant(I64, 0))
    with f.when(bits.unsigned(1) > 0):
        wasted.value = bits.unary() + 1
    bits.fail_if((wasted.value >= full_depth) | (kind > _SubframeType.LINEAR + MOST_TAPS))
    depth, is_linear = full_depth - wasted.value, kind > _SubframeType.LINEAR
    with f.loop(0, ORDER + 1) as i:
        column[i * ROWS] = 0
    column[WASTED * ROWS], column[SIZE * ROWS] = wasted.value.to(I32), size.to(I32)

    with f.when(kind.equals(_SubframeType.CONSTANT)):
        level = folded(bits.signed(depth)).to(element)
        with f.loop(0, size) as i:
            row[i] = level
    with f.when(kind.equals(_SubframeType.VERBATIM)), f.loop(0, size) as i:
        row[i] = folded(bits.signed(depth)).to(element)
    with f.when(kind > _SubframeType.VERBATIM):
        order = kind - is_linear.choose(kind.like(_SubframeType.LINEAR), _SubframeType.FIXED)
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


def _read_taps(
    f: KernelFunction, bits: Bits, order: Value, is_linear: Value, column: Pointer
) -> None:
    column[ORDER * ROWS] = order.to(I32)
    fixed = f.table(I32, [tap << SHIFT for row in _FIXED_PREDICTORS for tap in row])
    with f.loop(0, is_linear.choose(order.like(0), order)) as i:
        column[i * ROWS] = fixed[4 * order + i]
    with f.when(is_linear):
        precision, shift = bits.unsigned(4) + 1, bits.unsigned(5)
        bits.fail_if((precision > 15) | (shift > SHIFT))
        with f.loop(0, order) as i:
            column[i * ROWS] = (bits.signed(precision) << (SHIFT - shift)).to(I32)
