"""The source of the kernel that gathers CMVN statistics."""

from featkit._jit.program import KernelProgram
from featkit._jit.values import F32, F64, vector_type


def generate(program: KernelProgram, width: int) -> None:
    """Write kernel(matrix, rows, columns, statistics), which adds floats of so many bytes."""
    f, element = program.function("kernel", 4), F32 if width == 4 else F64
    matrix, rows, columns, statistics = f.arguments
    sums = statistics.pointer_to(F64)
    squares, whole = sums + (columns + 1), columns & -f.lanes
    for start, stop, lanes in ((0, whole, f.lanes), (whole, columns, 1)):
        with f.loop(start, stop, lanes) as left:
            places = [(row + left).view(vector_type(F64, lanes)) for row in (sums, squares)]
            total, square = (f.variable(place[0]) for place in places)
            with f.loop(0, rows) as row:
                value = (matrix.pointer_to(element) + (row * columns + left)).view(
                    vector_type(element, lanes)
                )[0]
                value = value.to(F64) if width == 4 else value
                total.value += value
                square.value += value * value
            places[0][0], places[1][0] = total.value, square.value
    sums[columns] += rows.to(F64)
    f.finish()
