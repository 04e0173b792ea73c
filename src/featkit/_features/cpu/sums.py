"""The source of the kernel that gathers CMVN statistics."""

from featkit._native.program import Program
from featkit._native.values import F32, F64, vector


def generate(program: Program, shape: None) -> None:
    """Write kernel(matrix, rows, columns, statistics), from float32 to float64."""
    f = program.function("kernel", 4)
    matrix, rows, columns, statistics = f.arguments
    sums = statistics.pointer_to(F64)
    squares, whole = sums + (columns + 1), columns & -f.lanes
    for start, stop, lanes in ((0, whole, f.lanes), (whole, columns, 1)):
        with f.loop(start, stop, lanes) as left:
            total, square = (f.variable(f.constant(vector(F64, lanes), 0)) for _ in range(2))
            with f.loop(0, rows) as row:
                place = matrix.pointer_to(F32) + (row * columns + left)
                value = place.view(vector(F32, lanes))[0].to(F64)
                total.value += value
                square.value += value * value
            (sums + left).view(vector(F64, lanes))[0] = total.value
            (squares + left).view(vector(F64, lanes))[0] = square.value
    sums[columns], squares[columns] = rows.to(F64), 0
    f.finish()
