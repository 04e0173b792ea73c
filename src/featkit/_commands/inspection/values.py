"""The range, mean and deviation of the finite values in many arrays."""

from typing import NamedTuple

import numpy as np

from featkit._rows import Array, Map, Rows, Span, rows_of, spans, whole

_BLOCK_VALUES = 2**18


class Measure(NamedTuple):
    unfit: int  # values that are NaN or infinite. The rest is of the others.
    finite: int
    total: float
    squares: float
    least: float
    most: float


def measured(value: Array | Rows, each: Map) -> list[Measure]:
    value = value if value.ndim else whole(value).reshape(1)
    width = value.size // max(1, value.shape[0])

    def measure(span: Span) -> Measure:
        (first, skipped), count = divmod(span[0], width), span[1] - span[0]
        block = rows_of(value, first, -(-span[1] // width)).reshape(-1)[skipped:][:count]
        block = (abs(block) if block.dtype.kind == "c" else block).astype(np.float64)
        if not (finite := np.isfinite(block)).all():
            block = block[finite]
        with np.errstate(over="ignore", invalid="ignore"):
            sums = float(block.sum()), float(np.einsum("i,i", block, block))
        ends = float(block.min(initial=np.inf)), float(block.max(initial=-np.inf))
        return Measure(count - len(block), len(block), *sums, *ends)

    return list(each(measure, spans(value.size, _BLOCK_VALUES)))


class Values:
    def __init__(self) -> None:
        self._count, self._sum, self._squares = 0, 0.0, 0.0
        self._least, self._most = np.inf, -np.inf

    def add(self, measures: list[Measure], scale: float = 1) -> None:
        for _, count, total, squares, least, most in measures:
            self._count += count
            self._sum += total * scale
            self._squares += squares * scale**2
            self._least, self._most = min(self._least, least * scale), max(self._most, most * scale)

    def report(self) -> dict[str, float] | None:
        if not self._count or not np.isfinite(self._squares):
            return None
        mean = self._sum / self._count
        deviation = max(0, self._squares / self._count - mean**2) ** 0.5
        return {"min": self._least, "max": self._most, "mean": mean, "std": deviation}
