"""The source of the kernel that compresses to CM, with one column in each lane."""

from featkit._jit.program import KernelFunction, KernelProgram
from featkit._jit.values import F32, F64, I8, I16, I32, Pointer, Value, vector_type
from featkit._tables.formats.compressed_decoding import STEPS, mark_value


def generate(program: KernelProgram, shape: tuple[int, bool]) -> None:
    """Write kernel(header, matrix, scratch, marks, bytes, rows, columns).

    `columns` is a multiple of `lanes`, and `scratch` holds that many int32 for each row. If the
    marks are given, they are read and not written, and the rows may be any part of the matrix.
    """
    lanes, marks_are_given = shape
    f = program.function("kernel", 7)
    header, matrix = (argument.pointer_to(F32) for argument in f.arguments[:2])
    codes = f.arguments[2].pointer_to(vector_type(I32, lanes))
    stored_marks, stored_bytes = f.arguments[3].pointer_to(I16), f.arguments[4].pointer_to(I8)
    rows, columns = f.arguments[5:]
    with f.loop(0, columns, lanes) as left:

        def value(row: Value) -> Value:
            return (matrix + (row * columns + left)).view(vector_type(F32, lanes))[0]

        if marks_are_given:
            given = (stored_marks + 4 * left).view(vector_type(I16, 4 * lanes))[0].to(I32) & 0xFFFF
            marks = [given.pick(range(i, 4 * lanes, 4)) for i in range(4)]
        else:
            with f.loop(0, rows) as row:
                share = (value(row) - header[0].spread(lanes)) / header[1].spread(lanes)
                codes[row] = ((share.at_least(0).at_most(1) * 65535).to(F64) + 0.499).to(I32)
            marks = _marks(f, codes, rows, lanes)
            for lane in range(lanes):
                for i, mark in enumerate(marks):
                    stored_marks[4 * (left + lane) + i] = mark.lane(lane).to(I16)
        levels = [mark_value(header, mark, lanes) for mark in marks]
        with f.loop(0, rows) as row:
            codes[row] = _byte(value(row), levels)
        with f.loop(0, lanes) as lane_index, f.loop(0, rows) as row:
            byte = codes.view(I32)[row * lanes + lane_index].to(I8)
            stored_bytes[(left + lane_index) * rows + row] = byte
    f.finish()


def _marks(f: KernelFunction, codes: Pointer, rows: Value, lanes: int) -> list[Value]:
    """The codes of each column's least value, quartiles and largest value, strictly rising.

    Codes rise with the values, so the k-th smallest can be found among the codes, a bit at a time
    by counting those below a guess. That needs no sorting and no branches.
    """
    zero = f.constant(vector_type(I32, lanes), 0)
    least, most = f.variable(codes[0]), f.variable(codes[0])
    with f.loop(1, rows) as row:
        least.value, most.value = least.value.at_most(codes[row]), most.value.at_least(codes[row])
    # With fewer than five rows Kaldi takes the first four, and counts up where there are none.
    ranks = [(rows < 5).choose(rows.like(i), rows // 4 * (2 * i - 1)) for i in (1, 2)]
    found = [f.variable(zero) for _ in ranks]
    with f.loop(0, 16) as step:
        bit = (step.like(0x8000) >> step).to(I32).spread(lanes)
        guesses, below = [so_far.value | bit for so_far in found], [f.variable(zero) for _ in ranks]
        with f.loop(0, rows) as row:
            for guess, count in zip(guesses, below, strict=True):
                count.value -= (codes[row] < guess).to(I32)  # True is -1.
        for so_far, guess, count, rank in zip(found, guesses, below, ranks, strict=True):
            so_far.value = (count.value <= rank.to(I32).spread(lanes)).choose(guess, so_far.value)
    marks = [least.value.at_most(65532)]
    for i, candidate in enumerate([*found, most], 1):
        known = (rows > i).choose(candidate.value, 0)
        marks.append(known.at_least(marks[-1] + 1).at_most(65532 + i))
    return marks


def _byte(value: Value, levels: list[Value]) -> Value:
    def of_interval(options: list[Value]) -> Value:
        return (value < levels[1]).choose(options[0], (value < levels[2]).choose(*options[1:3]))

    low, high = of_interval(levels), of_interval(levels[1:])
    first, last = (of_interval([value.like(step) for step in STEPS[i:]]) for i in (0, 1))
    steps = (value - low) / (high - low) * (last - first)
    # An interval of no width gives NaN or infinity, which x86 turns into the least integer.
    steps = (steps < 2.0**31).choose(steps.at_least(0).at_most(last - first), 0)
    return first.to(I32) + (steps.to(F64) + 0.5).to(I32)
