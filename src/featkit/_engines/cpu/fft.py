"""Straight-line code for a small DFT."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

from featkit._engines.cpu.layout import FrameKernelShape
from featkit._jit.program import KernelFunction
from featkit._jit.values import F32, I64, Pointer, Value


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


# MERGED: The spectrum of real frames: a mixed-radix FFT in place, a few large codelets deep.
# MERGED: After each stage the buffer holds `count` interleaved transforms of `size` points: entry `row` of
# MERGED: transform `column` is at `column + count * row`. Real input has a symmetric spectrum, so `size`
# MERGED: rows suffice. Rows 0 and 1 are the two real values X[0] and X[size/2]. Each further pair of rows is
# MERGED: one complex value, whose frequency is tracked here while the code is written and never sorted.


# Reads the windowed sample `column + offset` of the frames.
SampleLoader = Callable[[Value, int], Value]

_FIRST_RADIX = 16  # real points; a complex point takes twice the registers
_LATER_RADIX = 8
_LARGEST_PRIME = 13


def radices(size: int) -> list[int]:
    """The stages for an even size. The first is even, and takes any large prime factors."""
    rest, primes = size // 2, []
    for prime in range(2, _LARGEST_PRIME + 1):
        while rest % prime == 0:
            rest //= prime
            primes.append(prime)
    stages = [2 * rest]
    for prime in primes:
        if stages[-1] * prime <= (_FIRST_RADIX if len(stages) == 1 else _LATER_RADIX):
            stages[-1] *= prime
        else:
            stages.append(prime)
    return [stages[0], *sorted(stages[1:] or [1])]


class FftWriter:
    """Writes the code that leaves |X[k]|², or |X[k]|, in `spectrum[k]` for k up to size/2.

    For a shape with no mel bins it leaves X[k] itself, in `spectrum[2 * k]` and the next.
    """

    def __init__(
        self, f: KernelFunction, shape: FrameKernelShape, frames: Pointer, spectrum: Pointer
    ) -> None:
        self._f, self._size, self._power = f, shape.fft_length, shape.power
        self._offset, self._dft = shape.power_offset, partial(dft, paired=shape.paired)
        self._frames, self._spectrum = frames, spectrum
        self._zero = f.constant(f.floats, 0)
        self._is_raw, self._sign = not shape.mel_bins, 1 if shape.is_unprocessed else -1

    def emit(self, read: SampleLoader, length: int) -> None:
        first, *later = radices(self._size)
        if first <= _FIRST_RADIX:
            self._first_stage(read, length, first)
        else:
            self._direct_first_stage(read, first)
        size, frequencies = first, list(range(1, first // 2))
        for stage, radix in enumerate(later, 1):
            last = stage == len(later)
            grown = self._real_rows(size, radix, last)
            if frequencies:
                self._complex_rows(size, radix, frequencies, last)
            frequencies = grown + [k + size * q for k in frequencies for q in range(radix)]
            size *= radix

    def _first_stage(self, read: SampleLoader, length: int, radix: int) -> None:
        count = self._size // radix
        with self._f.loop(0, count) as column:

            def sample(offset: int) -> Complex:
                return Complex(Term(read(column, offset) if offset < length else None))

            inputs = [partial(sample, count * j) for j in range(radix)]
            for k, value in self._dft(inputs, real=True):
                self._store(self._frames + column, count, k, radix, k, value)

    def _direct_first_stage(self, read: SampleLoader, radix: int) -> None:
        """A DFT by its definition, for a radix with a prime factor too large for a codelet."""
        f, count = self._f, self._size // radix
        angles = [math.tau * j / radix for j in range(radix)]
        cosines = f.table(F32, [math.cos(angle) for angle in angles])
        sines = f.table(F32, [-math.sin(angle) for angle in angles])
        samples = self._spectrum
        with f.loop(0, count) as column:
            rows = self._frames + column
            with f.loop(0, radix) as j:
                samples[j] = read(column + j * count, 0)
            with f.loop(0, radix // 2 + 1) as k:
                re, im = f.variable(self._zero), f.variable(self._zero)
                angle = f.variable(f.constant(I64, 0))
                with f.loop(0, radix) as j:
                    re.value = samples[j].mul_add(cosines[angle.value].spread(f.lanes), re.value)
                    im.value = samples[j].mul_add(sines[angle.value].spread(f.lanes), im.value)
                    ahead = angle.value + k
                    angle.value = (ahead < radix).choose(ahead, ahead - radix)
                with f.when(k < radix // 2):
                    rows[2 * count * k] = re.value
                    rows[2 * count * k + count] = im.value
                with f.when(k.equals(radix // 2)):
                    rows[count] = re.value

    def _real_rows(self, size: int, radix: int, last: bool) -> list[int]:
        """Grow rows 0 and 1 into the first `radix` pairs. Returns the complex ones' frequencies."""
        whole, count = size * radix, self._size // (size * radix)
        with self._f.loop(0, count) as column:
            rows = self._frames + column
            values = [rows[count * row] for row in range(2 * radix)]
            at_zero = [partial(Complex, Term(value)) for value in values[:radix]]
            # X[size/2] lies half a step off the grid: the odd outputs of a DFT twice as long.
            at_half = [partial(Complex, Term(value)) for value in values[radix:] + [None] * radix]
            outputs = {k * size: x for k, x in self._dft(at_zero, real=True)}
            for k, value in self._dft(at_half, real=True):
                if k % 2:
                    outputs[k * size // 2] = value
            for pair, (k, value) in enumerate(sorted(outputs.items())):
                if last:
                    self._finish(self._f.constant(I64, 0), k, value)
                else:
                    self._store(rows, count, k, whole, pair, value)
        return sorted(outputs)[1:-1]

    def _complex_rows(self, size: int, radix: int, frequencies: list[int], last: bool) -> None:
        f, whole, count = self._f, size * radix, self._size // (size * radix)
        angles = [math.tau * k * j / whole for k in frequencies for j in range(radix)]
        twiddles = f.table(F32, [x for a in angles for x in (math.cos(a), math.sin(a))])
        frequency_of = f.table(I64, frequencies)
        with f.loop(0, len(frequencies)) as pair, f.loop(0, count) as column:
            rows = self._frames + (column + (pair + 1) * (2 * radix * count))
            twiddle = twiddles + pair * (2 * radix)
            k = frequency_of[pair]

            def turned(j: int) -> Complex:
                re, im = rows[count * j], rows[count * (radix + j)]
                if j:
                    cos, sin = (twiddle[2 * j + part].spread(f.lanes) for part in (0, 1))
                    re, im = im.mul_add(sin, re * cos), re.mul_add(-sin, im * cos)
                return Complex(Term(re), Term(im))

            for q, value in self._dft([partial(turned, j) for j in range(radix)]):
                if not last:
                    rows[count * 2 * q] = value.re.settle(self._zero)
                    rows[count * (2 * q + 1)] = value.im.settle(self._zero)
                elif 2 * q + 1 < radix:
                    self._finish(k, size * q, value)
                elif 2 * q + 1 > radix:
                    self._finish(0 - k, whole - size * q, Complex(value.re, value.im * -1))
                else:
                    index = k + size * q
                    if self._is_raw:
                        im = value.im.settle(self._zero)
                        value = Complex(value.re, Term((2 * index < whole).choose(im, -im)))
                    self._finish(index.at_most(whole - index), 0, value)

    def _finish(self, moving: Value, fixed: int, value: Complex) -> None:
        """The bin at the sum of the two. The frames may have come negated."""
        if self._is_raw:
            for side, part in enumerate(value):
                (self._spectrum + 2 * moving)[2 * fixed + side] = (part * self._sign).settle(
                    self._zero
                )
        else:
            (self._spectrum + moving)[fixed] = self._magnitude(value)

    def _store(self, rows: Pointer, count: int, k: int, size: int, pair: int, x: Complex) -> None:
        if 2 * k % size == 0:
            rows[count if k else 0] = x.re.settle(self._zero)
        else:
            rows[count * 2 * pair] = x.re.settle(self._zero)
            rows[count * (2 * pair + 1)] = x.im.settle(self._zero)

    def _magnitude(self, value: Complex) -> Value:
        re, im = (Term(part.value, abs(part.factor)).settle(self._zero) for part in value)
        power = re.mul_add(re, im.mul_add(im, self._offset) if self._offset else im * im)
        return power if self._power else power.sqrt()
