"""The source of the kernels for steps on frames. Each row is computed on its own and in one order,
so its bits do not depend on the block that it is in, as they would with BLAS."""

from collections.abc import Iterator

from featkit._frontend.steps.rearrange import LEAST_VARIANCE, WIDTH
from featkit._jit.program import KernelFunction, KernelProgram
from featkit._jit.values import F32, F64, I64, Pointer, Value, vector_type


def generate(program: KernelProgram, shape: tuple[str, int]) -> None:
    """For matrices with so many columns beyond their whole vectors."""
    name, rest = shape
    f = program.function("kernel", 8)
    if name == "filter":
        _filter(f, rest)
    elif name == "project":
        _project(f, rest)
    else:
        _slide(f, rest, with_variances=name == "slide variances")
    f.finish()


def _vectors(f: KernelFunction, columns: Value, rest: int) -> Iterator[tuple[Value, int]]:
    with f.loop(0, columns - rest, WIDTH) as left:
        yield left, WIDTH
    if rest:
        yield columns - rest, rest


def _at(values: Pointer, index: Value, width: int) -> Pointer:
    return (values + index).view(vector_type(F32, width))


def _filter(f: KernelFunction, rest: int) -> None:
    """kernel(source, result, rows, columns, weights, taps, result's columns, nothing)

    A row is the weighted sum of the source's rows from its own on.
    """
    source, result, rows, columns, weights, taps, stride, _ = f.arguments
    together = f.lanes // 2  # Each sum waits for its last term, so several are made at once.
    with f.loop(0, rows, together) as first:
        own = [(first + row).at_most(rows - 1) for row in range(together)]
        for left, width in _vectors(f, columns, rest):
            totals = [f.variable(f.constant(vector_type(F32, width), 0)) for _ in own]
            with f.loop(0, taps) as tap:
                weight, start = weights.pointer_to(F32)[tap].spread(width), tap * columns + left
                for row, total in zip(own, totals, strict=True):
                    values = _at(source.pointer_to(F32), row * columns + start, width)[0]
                    total.value = values.mul_add(weight, total.value)
            for row, total in zip(own, totals, strict=True):
                _at(result.pointer_to(F32), row * stride + left, width)[0] = total.value


def _project(f: KernelFunction, rest: int) -> None:
    """kernel(source, result, rows, columns, weights, source's columns, nothing, nothing)

    The weights have a row for each of the source's columns, then one of offsets, then a spare.
    """
    source, result, rows, columns, weights, inner, *_ = f.arguments
    together = f.lanes * 3 // 4
    with f.loop(0, rows, together) as first:
        own = [(first + row).at_most(rows - 1) for row in range(together)]
        sources = [source.pointer_to(F32) + row * inner for row in own]
        for left, width in _vectors(f, columns, rest):
            band = weights.pointer_to(F32) + left
            totals = [f.variable(_at(band, inner * columns, WIDTH)[0]) for _ in own]
            with f.loop(0, inner) as i:
                weight = _at(band, i * columns, WIDTH)[0]
                for values, total in zip(sources, totals, strict=True):
                    total.value = values[i].spread(WIDTH).mul_add(weight, total.value)
            for row, total in zip(own, totals, strict=True):
                target = _at(result.pointer_to(F32), row * columns + left, width)
                target[0] = total.value.pick(range(width))


def _slide(f: KernelFunction, rest: int, *, with_variances: bool) -> None:
    """kernel(source, result, anchor, columns, starts, stops, first, stop)

    It sums each row's window from the `anchor` on, and writes the rows from `first`. The addresses
    are those that row 0 would have.
    """
    source, result, anchor, columns, starts, stops, first, stop = f.arguments
    for left, width in _vectors(f, columns, rest):

        def values(row: Value, left: Value = left, width: int = width) -> Value:
            return _at(source.pointer_to(F32), row * columns + left, width)[0].to(F64)

        sums, squares = (f.variable(f.constant(vector_type(F64, width), 0)) for _ in range(2))
        low, high = (f.variable(starts.pointer_to(I64)[anchor]) for _ in range(2))
        with f.loop(anchor, stop) as row:
            for edge, bounds, sign in ((low, starts, -1), (high, stops, 1)):
                with f.loop(edge.value, bound := bounds.pointer_to(I64)[row]) as moved:
                    sums.value += (value := values(moved)) * sign
                    squares.value += value * value * sign
                edge.value = bound
            with f.when(row >= first):
                share = (f.constant(F64, 1) / (high.value - low.value).to(F64)).spread(width)
                centred = (values(row) - (mean := sums.value * share)).to(F32)
                if with_variances:
                    variance = (squares.value * share - mean * mean).to(F32)
                    scaled = centred / variance.at_least(LEAST_VARIANCE).sqrt()
                    centred = (high.value - low.value > 1).choose(scaled, 0)
                _at(result.pointer_to(F32), row * columns + left, width)[0] = centred
