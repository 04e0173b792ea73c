"""The source of the step from residuals to samples.

Each sample waits for the one before it, so one subframe cannot fill a processor. Several are
therefore read first, each into a row, and then predicted together, with a row in each lane.
"""

from typing import NamedTuple

from featkit._audio.flac.jobs import ROW_LENGTH, ROWS
from featkit._native.lanes import gather, scatter
from featkit._native.program import Function, Program
from featkit._native.target import QUAD
from featkit._native.values import I32, I64, Pointer, Type, Value, vector

MOST_TAPS = 32
# Taps are scaled as if every sum were shifted by this, the most that it may be. A sum of 32 bits
# may then overflow: the 17 bits that remain, which are all of a side channel's, are still right.
SHIFT = 15
# A table has a column for each row: its taps, padded with zeros, and these.
ORDER, WASTED, SIZE = range(MOST_TAPS, MOST_TAPS + 3)
TABLE_LENGTH = (SIZE + 1) * ROWS

_WIDTHS = (8, 12, MOST_TAPS)  # The usual encoders go up to 8 or to 12 taps.


class Types(NamedTuple):
    sample: Type
    sum: Type


def predictor(program: Program, types: Types) -> Function:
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


def _greatest(f: Function, numbers: Pointer, count: Value) -> Value:
    greatest = f.variable(count.like(0))
    with f.loop(0, count) as i:
        greatest.value = greatest.value.at_least(numbers[i].to(I64))
    return greatest.value


def _predictor(program: Program, types: Types, width: int) -> Function:
    f = program.function(f"predictor{width}", 3)
    rows, table, size = f.arguments
    columns, zero = table.pointer_to(vector(I32, ROWS)), f.constant(vector(types.sum, ROWS), 0)
    # What the samples so far add to the predictions of the next ones.
    sums = [f.variable(zero) for _ in range(width)]
    given = f.variable(columns[ORDER])
    with f.loop(0, size, QUAD) as i:
        places = [rows.pointer_to(types.sample) + (i + row * ROW_LENGTH) for row in range(ROWS)]
        samples = []
        for folded in gather(places):
            residual = (folded.shift_in_zeros(1) ^ -(folded & 1)).to(types.sum) << SHIFT
            predicted = (given.value > 0).choose(zero, sums[0].value)
            given.value -= 1
            sample = ((predicted + residual) >> SHIFT).to(types.sample)
            later = [*(total.value for total in sums[1:]), zero]
            for tap, (total, rest) in enumerate(zip(sums, later, strict=True)):
                total.value = sample.to(types.sum) * columns[tap].to(types.sum) + rest
            samples.append(sample << (columns[WASTED] & types.sample.width - 1).to(types.sample))
        scatter(samples, places)
    f.finish()
    return f
