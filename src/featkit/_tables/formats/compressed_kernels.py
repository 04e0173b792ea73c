"""The machine code behind compressed.py, whose docstring describes the format.

The functions here do not compute. They write the code that will, through `featkit._jit`, and are
imported only when that code is not in the cache. Every operation is rounded as Kaldi rounds it,
which is why some values go through float64 and others do not.
"""

from featkit._jit.program import KernelFunction, KernelProgram
from featkit._jit.values import F32, F64, I8, I16, I32, Pointer, Value, vector_type
from featkit._tables.formats.compressed import ENCODER_COLUMNS

# The bytes that stand for the four marks of a CM column, and so bound its three intervals.
_MARK_BYTES = (0, 64, 192, 255)


def generate(program: KernelProgram, name: str) -> None:
    """Write the kernel of this name."""
    if name == "bounds":
        _write_bounds(program)
    elif name in ("encode", "encode with given marks"):
        _write_encoder(program, marks_are_given=name != "encode")
    else:
        _write_decoder(program, token=name.removeprefix("decode "))


def _write_bounds(program: KernelProgram) -> None:
    """kernel(values, count, bounds) stores the least and the largest of some float32 values.

    The largest is NaN if any value is not finite.
    """
    f = program.function("kernel", 3)
    values = f.arguments[0].pointer_to(F32)
    count, bounds = f.arguments[1:]
    least = f.variable(values[0].spread(f.lanes))
    largest = f.variable(values[0].spread(f.lanes))
    zero_or_nan = f.variable(f.constant(f.floats, 0))  # NaN and infinity times 0 are both NaN.

    def include(vector: Value) -> None:
        least.value = vector.at_most(least.value)
        largest.value = vector.at_least(largest.value)
        zero_or_nan.value += vector * 0

    in_full_vectors = count & -f.lanes
    with f.loop(0, in_full_vectors, f.lanes) as i:
        include((values + i).view(f.floats)[0])
    with f.loop(in_full_vectors, count) as i:
        include(values[i].spread(f.lanes))
    for lane in range(f.lanes):
        least.value = least.value.lane(lane).spread(f.lanes).at_most(least.value)
        largest.value = largest.value.lane(lane).spread(f.lanes).at_least(largest.value)
        zero_or_nan.value += zero_or_nan.value.lane(lane).spread(f.lanes)
    bounds.pointer_to(F32)[0] = least.value.lane(0)
    bounds.pointer_to(F32)[1] = (largest.value + zero_or_nan.value).lane(0)
    f.finish()


def _value_of_mark(header: Pointer, mark: Value, lanes: int = 0) -> Value:
    """The value that a 16-bit mark stands for. With `lanes`, `mark` is a vector."""
    least = header[0]
    step = header[1] * (1 / 65535)
    if lanes:
        least, step = least.spread(lanes), step.spread(lanes)
    return least + step * mark.to(F32)


# Decoding


def _write_decoder(program: KernelProgram, token: str) -> None:
    """kernel(header, body, values, rows, columns) decompresses into float32 `values`."""
    f = program.function("kernel", 5)
    header, body, values, rows, columns = f.arguments
    pointers = header.pointer_to(F32), body.pointer_to(I16), values.pointer_to(F32)
    if token == "CM":
        _decode_by_columns(f, *pointers, rows, columns)
    else:
        _decode_uniform(f, *pointers, rows * columns, bits=16 if token == "CM2" else 8)
    f.finish()


def _decode_uniform(
    f: KernelFunction, header: Pointer, body: Pointer, values: Pointer, count: Value, bits: int
) -> None:
    """CM2 and CM3, in which every code is a fraction of the whole matrix's range."""
    largest_code = 2**bits - 1
    code_type = I16 if bits == 16 else I8
    least = header[0]
    step = (header[1].to(F64) * (1 / largest_code)).to(F32)
    # Single values come first, so that no vector that is stored straddles two cache lines.
    first_vector = ((0 - values.address()) // 4 & (f.lanes - 1)).at_most(count)
    after_vectors = count - (count - first_vector) % f.lanes
    stretches = (
        (0, first_vector, 1),
        (first_vector, after_vectors, f.lanes),
        (after_vectors, count, 1),
    )
    for start, stop, lanes in stretches:
        with f.loop(start, stop, lanes) as i:
            stored = (body.view(code_type) + i).view(vector_type(code_type, lanes))[0]
            codes = stored.to(I32) & largest_code  # The mask undoes the extension of the sign.
            decoded = least.spread(lanes) + codes.to(F32) * step.spread(lanes)
            (values + i).view(vector_type(F32, lanes))[0] = decoded


def _decode_by_columns(
    f: KernelFunction, header: Pointer, body: Pointer, values: Pointer, rows: Value, columns: Value
) -> None:
    """CM. A column has only 256 possible values, so they are computed first and then looked up."""
    lanes = f.lanes
    value_of_byte = f.local_array(F32, 256 + lanes)
    counting = f.table(F32, range(1, 129 + lanes))  # 1, 2, 3... as far as the widest interval
    with f.loop(0, columns) as column:
        marks = [_value_of_mark(header, body[4 * column + i].to(I32) & 0xFFFF) for i in range(4)]
        value_of_byte[0] = marks[0] + (marks[1] - marks[0]) * 0  # Kaldi's formula, NaNs and all
        for interval in range(3):
            low, high = marks[interval : interval + 2]
            first, last = _MARK_BYTES[interval : interval + 2]
            with f.loop(0, last - first, lanes) as i:
                rise = (high - low).spread(lanes) * (counting + i).view(f.floats)[0]
                value = low.spread(lanes).to(F64) + rise.to(F64) * (1 / (last - first))
                (value_of_byte + (i + first + 1)).view(f.floats)[0] = value.to(F32)
        codes = body.view(I8) + (8 * columns + column * rows)
        with f.loop(0, rows) as row:
            values[row * columns + column] = value_of_byte[codes[row].to(I32) & 0xFF]


# Encoding to CM


def _write_encoder(program: KernelProgram, *, marks_are_given: bool) -> None:
    """kernel(header, matrix, scratch, marks, bytes, rows, columns), with a column in each lane.

    `columns` is a multiple of `ENCODER_COLUMNS`, and `scratch` has that many int32 for each row. If
    the marks are given they are read and not written, and the rows may be any part of the matrix.
    """
    lanes = ENCODER_COLUMNS
    f = program.function("kernel", 7)
    header = f.arguments[0].pointer_to(F32)
    matrix = f.arguments[1].pointer_to(F32)
    codes = f.arguments[2].pointer_to(vector_type(I32, lanes))
    stored_marks = f.arguments[3].pointer_to(I16)
    stored_bytes = f.arguments[4].pointer_to(I8)
    rows, columns = f.arguments[5:]
    with f.loop(0, columns, lanes) as left:

        def values_in(row: Value) -> Value:
            return (matrix + (row * columns + left)).view(vector_type(F32, lanes))[0]

        if marks_are_given:
            given = (stored_marks + 4 * left).view(vector_type(I16, 4 * lanes))[0].to(I32) & 0xFFFF
            marks = [given.pick(range(i, 4 * lanes, 4)) for i in range(4)]
        else:
            with f.loop(0, rows) as row:
                fraction = (values_in(row) - header[0].spread(lanes)) / header[1].spread(lanes)
                codes[row] = ((fraction.at_least(0).at_most(1) * 65535).to(F64) + 0.499).to(I32)
            marks = _find_marks(f, codes, rows, lanes)
            for lane in range(lanes):
                for i, mark in enumerate(marks):
                    stored_marks[4 * (left + lane) + i] = mark.lane(lane).to(I16)

        mark_values = [_value_of_mark(header, mark, lanes) for mark in marks]
        with f.loop(0, rows) as row:
            codes[row] = _byte_of_value(values_in(row), mark_values)
        # The bytes are stored column by column.
        with f.loop(0, lanes) as column, f.loop(0, rows) as row:
            stored_bytes[(left + column) * rows + row] = codes.view(I32)[row * lanes + column].to(
                I8
            )
    f.finish()


def _find_marks(f: KernelFunction, codes: Pointer, rows: Value, lanes: int) -> list[Value]:
    """The 16-bit codes of each column's least value, quartiles and largest value, strictly rising.

    Codes rise with the values, so the k-th smallest value can be found among the codes. It is found
    a bit at a time, by counting the codes below a guess, which needs no sorting and no branches.
    """
    zero = f.constant(vector_type(I32, lanes), 0)
    least = f.variable(codes[0])
    largest = f.variable(codes[0])
    with f.loop(1, rows) as row:
        least.value = least.value.at_most(codes[row])
        largest.value = largest.value.at_least(codes[row])

    # With fewer than five rows, Kaldi takes the values in sorted order as the marks.
    ranks = [(rows < 5).choose(rows.like(i), rows // 4 * (2 * i - 1)) for i in (1, 2)]
    quartiles = [f.variable(zero) for _ in ranks]
    with f.loop(0, 16) as step:
        bit = (step.like(0x8000) >> step).to(I32).spread(lanes)
        guesses = [quartile.value | bit for quartile in quartiles]
        counts_below = [f.variable(zero) for _ in ranks]
        with f.loop(0, rows) as row:
            for guess, count in zip(guesses, counts_below, strict=True):
                count.value -= (codes[row] < guess).to(I32)  # True is -1.
        for quartile, guess, count, rank in zip(
            quartiles, guesses, counts_below, ranks, strict=True
        ):
            keeps_bit = count.value <= rank.to(I32).spread(lanes)
            quartile.value = keeps_bit.choose(guess, quartile.value)

    # Each mark is above the one before, also where there are too few rows to give it a value.
    marks = [least.value.at_most(65532)]
    for i, candidate in enumerate([*quartiles, largest], 1):
        code = (rows > i).choose(candidate.value, 0)
        marks.append(code.at_least(marks[-1] + 1).at_most(65532 + i))
    return marks


def _byte_of_value(value: Value, mark_values: list[Value]) -> Value:
    """Find which of the three intervals the value is in, and the nearest byte within that."""

    def by_interval(choices: list[Value]) -> Value:
        in_upper_two = (value < mark_values[2]).choose(choices[1], choices[2])
        return (value < mark_values[1]).choose(choices[0], in_upper_two)

    mark_bytes = [value.like(byte) for byte in _MARK_BYTES]
    low, high = by_interval(mark_values[:3]), by_interval(mark_values[1:])
    first, last = by_interval(mark_bytes[:3]), by_interval(mark_bytes[1:])
    steps = (value - low) / (high - low) * (last - first)
    # An interval of no width gives NaN or infinity. Kaldi's cast on x86 turns that into the least
    # integer, which it then clamps to the interval's first byte.
    steps = (steps < 2.0**31).choose(steps.at_least(0).at_most(last - first), 0)
    return first.to(I32) + (steps.to(F64) + 0.5).to(I32)
