"""The source of the kernels that decompress. Each operation is rounded as Kaldi rounds it."""

from featkit._jit.program import KernelFunction, KernelProgram
from featkit._jit.values import F32, F64, I8, I16, I32, Pointer, Value, vector_type

# The bytes at which the three intervals of a CM column start and end.
STEPS = (0, 64, 192, 255)


def mark_value(header: Pointer, code: Value, lanes: int = 0) -> Value:
    """A column's least value, quartile or largest value, from its 16-bit code."""
    least, step = header[0], header[1] * (1 / 65535)
    if lanes:
        least, step = least.spread(lanes), step.spread(lanes)
    return least + step * code.to(F32)


def generate(program: KernelProgram, token: str) -> None:
    """Write kernel(header, body, values, rows, columns)."""
    f = program.function("kernel", 5)
    header, body, values, rows, columns = f.arguments
    pointers = header.pointer_to(F32), body.pointer_to(I16), values.pointer_to(F32)
    if token == "CM":
        _by_columns(f, *pointers, rows, columns)
    else:
        _evenly(f, *pointers, rows * columns, 16 if token == "CM2" else 8)
    f.finish()


def _evenly(
    f: KernelFunction, header: Pointer, body: Pointer, values: Pointer, count: Value, bits: int
) -> None:
    largest, element = 2**bits - 1, I16 if bits == 16 else I8
    least, step = header[0], (header[1].to(F64) * (1 / largest)).to(F32)
    # Single values first, up to a place where no vector that is stored straddles two cache lines.
    head = ((0 - values.address()) // 4 & (f.lanes - 1)).at_most(count)
    tail = count - (count - head) % f.lanes
    for start, stop, lanes in ((0, head, 1), (head, tail, f.lanes), (tail, count, 1)):
        with f.loop(start, stop, lanes) as i:
            codes = (body.view(element) + i).view(vector_type(element, lanes))[0].to(I32) & largest
            decoded = least.spread(lanes) + codes.to(F32) * step.spread(lanes)
            (values + i).view(vector_type(F32, lanes))[0] = decoded


def _by_columns(
    f: KernelFunction, header: Pointer, body: Pointer, values: Pointer, rows: Value, columns: Value
) -> None:
    """A column has only 256 possible values, so they are worked out first and then looked up."""
    table, lanes = f.local_array(F32, 256 + f.lanes), f.lanes
    counting = f.table(F32, range(1, 129 + lanes))
    with f.loop(0, columns) as column:
        marks = [mark_value(header, body[4 * column + i].to(I32) & 0xFFFF) for i in range(4)]
        table[0] = marks[0] + (marks[1] - marks[0]) * 0
        for low, high, first, last in zip(marks, marks[1:], STEPS, STEPS[1:], strict=False):
            with f.loop(0, last - first, lanes) as i:
                rise = (high - low).spread(lanes) * (counting + i).view(f.floats)[0]
                level = low.spread(lanes).to(F64) + rise.to(F64) * (1 / (last - first))
                (table + (i + first + 1)).view(f.floats)[0] = level.to(F32)
        codes = body.view(I8) + (8 * columns + column * rows)
        with f.loop(0, rows) as row:
            values[row * columns + column] = table[codes[row].to(I32) & 0xFF]
