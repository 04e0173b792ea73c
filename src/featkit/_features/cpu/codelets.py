"""Straight-line code for a small DFT."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

from featkit._native.values import Value


class Term:
    """`factor * value`, with the multiplication put off until it can join an addition.

    Every constant of a DFT then costs nothing on a processor with fused multiply-add.
    A term with no value is zero, which prunes the work on padding and on real input.
    """

    def __init__(self, value: Value | None = None, factor: float = 1.0) -> None:
        self.value = value if abs(factor) > 1e-12 else None
        self.factor = factor

    def __mul__(self, factor: float) -> "Term":
        return Term(self.value, self.factor * factor)

    def __add__(self, other: "Term") -> "Term":
        if self.value is None or other.value is None:
            return other if self.value is None else self
        base, rest = sorted((self, other), key=Term._rank)
        assert base.value is not None and rest.value is not None
        ratio = rest.factor / base.factor
        if math.isclose(abs(ratio), 1):
            total = base.value + rest.value if ratio > 0 else base.value - rest.value
            return Term(total, base.factor)
        # A fused multiply-add takes its addend's sign for free; a negation later would cost.
        addend = base.value if base.factor > 0 else -base.value
        return Term(rest.value.mul_add(rest.factor / abs(base.factor), addend), abs(base.factor))

    def _rank(self) -> tuple[bool, float, bool]:
        """A sum keeps the factor 1 if it can, and else the larger one, which rounds less."""
        return not math.isclose(abs(self.factor), 1), -round(abs(self.factor), 9), self.factor < 0

    def settle(self, zero: Value) -> Value:
        if self.value is None:
            return zero
        if math.isclose(abs(self.factor), 1):
            return self.value if self.factor > 0 else -self.value
        return self.value * self.factor


class Complex(NamedTuple):
    re: Term
    im: Term = Term()

    def plus(self, other: "Complex") -> "Complex":
        return Complex(self.re + other.re, self.im + other.im)

    def times(self, factor: float) -> "Complex":
        return Complex(self.re * factor, self.im * factor)

    def conjugate(self) -> "Complex":
        return Complex(self.re, self.im * -1)

    def turned(self, turns: float) -> "Complex":
        """This times exp(-2πi * turns)."""
        cos, sin = math.cos(math.tau * turns), -math.sin(math.tau * turns)
        return Complex(self.re * cos + self.im * -sin, self.re * sin + self.im * cos)


Input = Callable[[], Complex]


def dft(
    inputs: Sequence[Input], *, real: bool = False, paired: bool = True
) -> Iterator[tuple[int, Complex]]:
    """Yield (k, X[k]), by decimation in time. For `real` input, only k up to n/2 is yielded.

    Inputs are fetched as late, and outputs yielded as early, as possible, to spare registers.
    All are fetched before the first output, so the caller may work in place.
    """
    size = len(inputs)
    if size == 1:
        yield 0, inputs[0]()
        return
    radix = next(factor for factor in range(2, size + 1) if size % factor == 0)
    step = size // radix
    parts = [dict(dft(inputs[first::radix], real=real, paired=paired)) for first in range(radix)]
    for k in sorted(parts[0]):
        turned = [part[k].turned(j * k / size) for j, part in enumerate(parts)]
        butterfly = _in_pairs(turned) if paired and radix % 2 else partial(_term_by_term, turned)
        for q in range(radix):
            index = k + q * step
            mirrored = real and 2 * index > size
            if mirrored and 2 * k % step == 0:
                continue  # Its mirror image comes from this same k.
            total = butterfly(q)
            yield (size - index, total.conjugate()) if mirrored else (index, total)


def _term_by_term(points: Sequence[Complex], q: int) -> Complex:
    turned = (point.turned(j * q / len(points)) for j, point in enumerate(points) if j)
    return reduce(Complex.plus, turned, points[0])


def _in_pairs(points: Sequence[Complex]) -> Callable[[int], Complex]:
    """For an odd number. Points j and -j share a cosine, and outputs q and -q all their products,
    which leaves two fifths of the work."""
    size = len(points)
    sums = {j: points[j].plus(points[-j]) for j in range(1, (size + 1) // 2)}
    differences = {j: points[j].plus(points[-j].times(-1)) for j in sums}

    @cache
    def halves(q: int) -> tuple[Complex, Complex]:
        angle = math.tau * q / size
        even = reduce(
            Complex.plus, (x.times(math.cos(j * angle)) for j, x in sums.items()), points[0]
        )
        return even, reduce(
            Complex.plus, (x.times(math.sin(j * angle)) for j, x in differences.items())
        )

    def output(q: int) -> Complex:
        even, odd = halves(min(q, size - q))
        return even.plus(odd.turned(0.25 if 2 * q < size else 0.75))

    return output
