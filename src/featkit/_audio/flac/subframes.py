"""The source of the FLAC decoder, for one channel of one frame: bits, residuals and prediction.

Nothing here decodes: these functions write the machine code that does. In each, `f` is the function
being written, and `with f.loop(...)` or `with f.when(...)` happen when the decoder runs.

A subframe stores each sample as the error of a linear prediction from the samples before it. That
error is the "residual", and the predictor's coefficients are its "taps". Each sample must wait for
the one before it, so one subframe cannot keep a processor busy. Decoding therefore has two passes:

1. `write_subframe_reader` reads a subframe's residuals into a row of scratch memory, and its taps
   into that row's column of a table.
2. `write_predictor` turns several rows into samples at once, with a row in each lane of a vector.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple

from featkit._audio.flac.decoder import SCRATCH_ROW_LENGTH, SCRATCH_ROWS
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

_MAX_TAPS = 32
# Taps are scaled as if every sum were shifted by this, which is the most that FLAC allows. A sum of
# 32 bits may then overflow: the 17 bits that remain, all that a side channel has, are still right.
_TAP_SHIFT = 15

# The table of taps is of int32, with a column for each row of scratch memory. Its first lines are
# the taps, padded with zeros, and these three lines follow.
_ORDER_LINE = _MAX_TAPS  # the number of taps
_WASTED_BITS_LINE = _MAX_TAPS + 1  # the low bits that are zero in every sample, and are not stored
_SIZE_LINE = _MAX_TAPS + 2  # the number of samples
TAP_TABLE_LENGTH = (_SIZE_LINE + 1) * SCRATCH_ROWS

_WINDOW_BITS = 57  # that a load of eight bytes is sure to give, from any bit of its first byte


class BitReader:
    """Writes code that reads bits, the highest first. Positions are addresses times eight.

    If the position gets past `end`, the function that is being written returns 0, for failure.
    """

    def __init__(self, f: KernelFunction, start: Value, end: Value) -> None:
        self._f = f
        self._end = end
        self.position = f.variable(start)

    def fail_if(self, condition: Value) -> None:
        with self._f.when(condition, rarely=True):
            self._f.finish()

    def window(self, skipped_bytes: int = 0) -> Value:
        """Return the next `_WINDOW_BITS` or more at the top of a word, without moving on."""
        position = self.position.value
        self.fail_if(position > self._end)
        word = ((position >> 3) + skipped_bytes).pointer_to(I64)[0]
        return word.byte_swapped() << (position & 7)

    def unsigned(self, count: Value | int) -> Value:
        window = self.window()
        self.position.value += count
        # Two shifts, because `count` may be 0 and a shift by 64 is undefined.
        return window.shift_in_zeros(1).shift_in_zeros(63 - window.like(count))

    def signed(self, count: Value) -> Value:
        window = self.window()
        self.position.value += count
        return (count > 0).choose(window >> (64 - count), 0)

    def unary(self) -> Value:
        """Read zeros and the one that ends them, and return the number of zeros."""
        start = self.position.value
        with self._f.repeat(lambda: self.window().leading_zeros() >= _WINDOW_BITS):
            self.position.value += _WINDOW_BITS
        self.position.value += self.window().leading_zeros() + 1
        return self.position.value - start - 1


def _fold(number: Value) -> Value:
    """Map 0, -1, 1, -2... to 0, 1, 2, 3..., as Rice codes have them. A row holds only these."""
    return (number << 1) ^ (number >> 63)


def _unfold(folded: Value) -> Value:
    return folded.shift_in_zeros(1) ^ -(folded & 1)


# The first pass: subframes


class _SubframeType(IntEnum):
    CONSTANT = 0  # one value for all samples
    VERBATIM = 1  # samples that are not compressed
    FIXED = 8  # plus the order, of one of `_FIXED_TAPS`
    LINEAR = 31  # plus the order, of a predictor whose taps are stored


_FIXED_TAPS = ((0, 0, 0, 0), (1, 0, 0, 0), (2, -1, 0, 0), (3, -3, 1, 0), (4, -6, 4, -1))


def write_subframe_reader(program: KernelProgram, sample_type: LlvmType) -> KernelFunction:
    """Write subframe(start, end, row, column, size, depth, is_wanted).

    It fills a row and that row's column of the table of taps, and returns the position after the
    subframe, or 0. A subframe that is not wanted is only stepped over, which is quicker and may
    leave anything in the row. A constant or verbatim subframe becomes residuals with no taps.
    """
    skip_residuals = _write_residual_reader(program, None)
    read_residuals = _write_residual_reader(program, sample_type)
    f = program.function("subframe", 7)
    start, end, row_address, column_address, size, full_depth, is_wanted = f.arguments
    bits = BitReader(f, start, end)
    row = row_address.pointer_to(sample_type)
    column = column_address.pointer_to(I32)

    subframe_type = bits.unsigned(7)
    wasted_bits = f.variable(f.constant(I64, 0))
    with f.when(bits.unsigned(1) > 0):
        wasted_bits.value = bits.unary() + 1
    has_no_bits_left = wasted_bits.value >= full_depth
    bits.fail_if(has_no_bits_left | (subframe_type > _SubframeType.LINEAR + _MAX_TAPS))
    depth = full_depth - wasted_bits.value
    is_linear = subframe_type > _SubframeType.LINEAR

    with f.loop(0, _ORDER_LINE + 1) as line:
        column[line * SCRATCH_ROWS] = 0
    column[_WASTED_BITS_LINE * SCRATCH_ROWS] = wasted_bits.value.to(I32)
    column[_SIZE_LINE * SCRATCH_ROWS] = size.to(I32)

    def read_plain_sample() -> Value:
        return _fold(bits.signed(depth)).to(sample_type)

    with f.when(subframe_type.equals(_SubframeType.CONSTANT)):
        constant = read_plain_sample()
        with f.loop(0, size) as i:
            row[i] = constant
    with f.when(subframe_type.equals(_SubframeType.VERBATIM)), f.loop(0, size) as i:
        row[i] = read_plain_sample()
    with f.when(subframe_type > _SubframeType.VERBATIM):
        base = is_linear.choose(subframe_type.like(_SubframeType.LINEAR), _SubframeType.FIXED)
        order = subframe_type - base
        bits.fail_if((order < 0) | (order > is_linear.choose(size, size.at_most(4))))
        with f.loop(0, order) as i:  # The first samples have none before them to predict from.
            row[i] = read_plain_sample()
        _read_taps(f, bits, order, is_linear, column)
        arguments = (bits.position.value, end, size, order, row_address)
        with f.when(is_wanted.equals(0)):
            f.finish(f.call(skip_residuals, *arguments))
        f.finish(f.call(read_residuals, *arguments))
    f.finish(bits.position.value)
    return f


def _read_taps(
    f: KernelFunction, bits: BitReader, order: Value, is_linear: Value, column: Pointer
) -> None:
    """Put the order and the scaled taps of a fixed or a linear predictor into its column."""
    column[_ORDER_LINE * SCRATCH_ROWS] = order.to(I32)
    fixed_taps = f.table(I32, [tap << _TAP_SHIFT for taps in _FIXED_TAPS for tap in taps])
    with f.loop(0, is_linear.choose(order.like(0), order)) as i:
        column[i * SCRATCH_ROWS] = fixed_taps[4 * order + i]
    with f.when(is_linear):
        precision = bits.unsigned(4) + 1
        shift = bits.unsigned(5)
        bits.fail_if((precision > 15) | (shift > _TAP_SHIFT))
        with f.loop(0, order) as i:
            column[i * SCRATCH_ROWS] = (bits.signed(precision) << (_TAP_SHIFT - shift)).to(I32)


# The first pass: residuals. They come in 2**n partitions of equal length, as Rice codes: a number's
# high part in unary, and then its low bits as they are. Each partition says how many low bits.

_REFILL_BYTES = _WINDOW_BITS // 8
_MAX_LOW_BITS_FOR_FOUR_CODES = 11  # With more, four codes are too often longer than a window.

_StoreResidual = Callable[[Value, Value], None]  # takes an index in the row, and a folded residual


def _write_residual_reader(program: KernelProgram, sample_type: LlvmType | None) -> KernelFunction:
    """Write residuals(start, end, size, order, row), which returns the position after them, or 0.

    With no `sample_type`, the function only steps over the residuals.
    """
    f = program.function("residuals" if sample_type else "skipper", 5)
    start, end, size, order, row = f.arguments
    bits = BitReader(f, start, end)
    next_index = f.variable(order)

    def store(index: Value, residual: Value) -> None:
        if sample_type:
            row.pointer_to(sample_type)[index] = residual.to(sample_type)

    method = bits.unsigned(2)  # 0 or 1, if the number of low bits takes 4 bits or 5
    partition_order = bits.unsigned(4)
    partition_size = size >> partition_order
    bits.fail_if(
        (method > 1) | (partition_size << partition_order).differs(size) | (partition_size < order)
    )
    with f.loop(1, (method.like(1) << partition_order) + 1) as partition:
        low_bits = bits.unsigned(4 + method)
        stop = partition * partition_size
        # All ones in place of that number mean that the residuals are plain, of a stated width.
        with f.when((low_bits + 1).equals(method.like(16) << method), rarely=True):
            width = bits.unsigned(5)
            with f.loop(next_index.value, stop) as index:
                store(index, _fold(bits.signed(width)))
            next_index.value = stop
        codes = _RiceCodeReader(f, bits, low_bits, next_index, store)
        with f.when(low_bits <= _MAX_LOW_BITS_FOR_FOUR_CODES):
            codes.read_in_groups(4, stop)
        codes.read_in_groups(2, stop)
        codes.read_singly(stop)
    f.finish(bits.position.value)
    return f


class _RiceCodeReader:
    """Writes code that reads the Rice codes of one partition, from `next_index` on."""

    def __init__(
        self,
        f: KernelFunction,
        bits: BitReader,
        low_bits: Value,
        next_index: Variable,
        store: _StoreResidual,
    ) -> None:
        self._f = f
        self._bits = bits
        self._low_bits = low_bits
        self._next_index = next_index
        self._store = store

    def read_singly(self, stop: Value) -> None:
        """Read the codes up to `stop`, however long each one is."""
        with self._f.loop(self._next_index.value, stop) as index:
            high_part = self._bits.unary() << self._low_bits
            self._store(index, high_part + self._bits.unsigned(self._low_bits))
        self._next_index.value = stop

    def read_in_groups(self, count: int, stop: Value) -> None:
        """Read `count` codes at a time from one window, as long as so many are left before `stop`.

        The bits that refill the window are loaded meanwhile. A group that proves longer than the
        window is read again, singly.
        """
        f, bits, low_bits, next_index = self._f, self._bits, self._low_bits, self._next_index
        window = f.variable(bits.window())
        with f.repeat(lambda: next_index.value <= stop - count):
            unread = window.value
            refill = bits.window(_REFILL_BYTES)
            used_bits = (low_bits + 1) * count
            for n in range(count):
                zeros = unread.leading_zeros()
                # The one that ends the zeros is read with the low bits, and counts for one zero.
                low_part = (unread << (zeros & 63)).shift_in_zeros(63 - low_bits)
                self._store(next_index.value + n, low_part + ((zeros - 1) << low_bits))
                unread = unread << (low_bits + 1) << (zeros & 63)
                used_bits += zeros
            window.value = unread | refill.shift_in_zeros((8 * _REFILL_BYTES - used_bits) & 63)

            group_position = bits.position.value
            group_stop = next_index.value + count
            bits.position.value = group_position + used_bits
            with f.when(used_bits > 8 * _REFILL_BYTES, rarely=True):
                bits.position.value = group_position
                self.read_singly(group_stop)
                window.value = bits.window()
            next_index.value = group_stop


# The second pass: prediction

# There is code for each of these numbers of taps. The usual encoders go up to 8 or to 12.
_TAP_COUNTS = (8, 12, _MAX_TAPS)


class PredictorTypes(NamedTuple):
    """The integer types of a sample, and of a sum of samples times taps."""

    sample: LlvmType
    sum: LlvmType


def write_predictor(program: KernelProgram, types: PredictorTypes) -> KernelFunction:
    """Write predictor(rows, table, row_count), which turns rows of residuals into samples.

    It calls the narrowest code that has enough taps for all the rows.
    """
    predictors = [_write_predictor_of(program, types, taps) for taps in _TAP_COUNTS]
    f = program.function("predictor", 3)
    rows, table, row_count = f.arguments
    order = _maximum(f, table.pointer_to(I32) + _ORDER_LINE * SCRATCH_ROWS, row_count)
    size = _maximum(f, table.pointer_to(I32) + _SIZE_LINE * SCRATCH_ROWS, row_count)
    for predictor, taps in zip(predictors, _TAP_COUNTS, strict=True):
        with f.when(order <= taps):
            f.finish(f.call(predictor, rows, table, size))
    f.finish()
    return f


def _maximum(f: KernelFunction, numbers: Pointer, count: Value) -> Value:
    maximum = f.variable(count.like(0))
    with f.loop(0, count) as i:
        maximum.value = maximum.value.at_least(numbers[i].to(I64))
    return maximum.value


def _write_predictor_of(program: KernelProgram, types: PredictorTypes, taps: int) -> KernelFunction:
    """Write predictorN(rows, table, size) for rows of at most N taps. It works in place.

    The filter is in its transposed form: each new sample adds its share to the predictions of all
    the next `taps` samples at once.
    """
    f = program.function(f"predictor{taps}", 3)
    rows, table_address, size = f.arguments
    table = table_address.pointer_to(vector_type(I32, SCRATCH_ROWS))  # Each line is one vector.
    zero = f.constant(vector_type(types.sum, SCRATCH_ROWS), 0)
    predictions = [f.variable(zero) for _ in range(taps)]  # so far, of the next samples
    # A row starts with as many plain samples as its order, to which no prediction is added.
    plain_samples_left = f.variable(table[_ORDER_LINE])

    with f.loop(0, size, QUAD) as i:
        pointers = [
            rows.pointer_to(types.sample) + (i + row * SCRATCH_ROW_LENGTH)
            for row in range(SCRATCH_ROWS)
        ]
        samples = []
        for folded in gather_lanes(pointers):
            residual = _unfold(folded).to(types.sum) << _TAP_SHIFT
            predicted = (plain_samples_left.value > 0).choose(zero, predictions[0].value)
            plain_samples_left.value -= 1
            sample = ((predicted + residual) >> _TAP_SHIFT).to(types.sample)

            moved_up = [*(prediction.value for prediction in predictions[1:]), zero]
            for tap, prediction in enumerate(predictions):
                share = sample.to(types.sum) * table[tap].to(types.sum)
                prediction.value = share + moved_up[tap]
            # The mask keeps the shift defined in a lane whose row is not in use.
            wasted_bits = table[_WASTED_BITS_LINE] & (types.sample.width - 1)
            samples.append(sample << wasted_bits.to(types.sample))
        scatter_lanes(samples, pointers)
    f.finish()
    return f
