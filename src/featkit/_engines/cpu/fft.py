"""The source of the CPU kernel's FFT: mixed-radix, of real frames, and in place.

The transform has a few stages, and each stage is a loop over one codelet: the straight-line code
for a DFT of up to 16 points, which `_dft` writes.

After each stage the buffer holds `count` interleaved transforms of `size` points: entry `row` of
transform `column` is at `column + count * row`. Real input has a symmetric spectrum, so `size`
rows suffice. Rows 0 and 1 are the two real values X[0] and X[size/2]. Each further pair of rows is
one complex value, whose frequency is tracked here while the code is written and never sorted.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

from featkit._engines.cpu.layout import FrameKernelShape
from featkit._jit.program import KernelFunction
from featkit._jit.values import F32, I64, Pointer, Value

# Writes the code that loads sample `index + offset` of the frames. The index is known only when
# the kernel runs, and the offset is a constant.
SampleLoader = Callable[[Value, int], Value]

_MAX_FIRST_RADIX = 16  # real points; a complex point takes twice the registers
_MAX_LATER_RADIX = 8
_LARGEST_PRIME = 13  # that gets a codelet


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
        # The sum keeps the factor of `base`, and `rest` is scaled to match it.
        base, rest = sorted((self, other), key=Term._rank_as_base)
        assert base.value is not None and rest.value is not None
        ratio = rest.factor / base.factor
        if math.isclose(abs(ratio), 1):
            total = base.value + rest.value if ratio > 0 else base.value - rest.value
            return Term(total, base.factor)
        # A fused multiply-add takes its addend's sign for free; a negation later would cost.
        addend = base.value if base.factor > 0 else -base.value
        return Term(rest.value.mul_add(rest.factor / abs(base.factor), addend), abs(base.factor))

    def _rank_as_base(self) -> tuple[bool, float, bool]:
        """A sum keeps the factor 1 if it can, and else the larger one, which rounds less."""
        return not math.isclose(abs(self.factor), 1), -round(abs(self.factor), 9), self.factor < 0

    def evaluate(self, zero: Value) -> Value:
        """Write the multiplication that was put off, if one is left."""
        if self.value is None:
            return zero
        if math.isclose(abs(self.factor), 1):
            return self.value if self.factor > 0 else -self.value
        return self.value * self.factor


class Complex(NamedTuple):
    """A complex point of a codelet."""

    re: Term
    im: Term = Term()

    def plus(self, other: "Complex") -> "Complex":
        return Complex(self.re + other.re, self.im + other.im)

    def times(self, factor: float) -> "Complex":
        return Complex(self.re * factor, self.im * factor)

    def conjugate(self) -> "Complex":
        return Complex(self.re, self.im * -1)

    def rotated(self, turns: float) -> "Complex":
        """This point times exp(-2πi * turns)."""
        cos, sin = math.cos(math.tau * turns), -math.sin(math.tau * turns)
        return Complex(self.re * cos + self.im * -sin, self.re * sin + self.im * cos)


def choose_radices(size: int) -> list[int]:
    """The radix of each stage, for an even size. There are always at least two stages.

    The first radix is even, and takes any prime factors that are too large for a codelet.
    """
    large_factors = size // 2
    small_primes = []
    for prime in range(2, _LARGEST_PRIME + 1):
        while large_factors % prime == 0:
            large_factors //= prime
            small_primes.append(prime)
    radices = [2 * large_factors]
    for prime in small_primes:
        limit = _MAX_FIRST_RADIX if len(radices) == 1 else _MAX_LATER_RADIX
        if radices[-1] * prime <= limit:
            radices[-1] *= prime
        else:
            radices.append(prime)
    first, *later = radices
    return [first, *sorted(later or [1])]


class FftWriter:
    """Writes the code that leaves |X[k]|², or |X[k]|, in `spectrum[k]` for k up to size/2.

    For a shape with no mel bins it leaves X[k] itself, in `spectrum[2 * k]` and the next.
    The stages work in `frames`, and only the last one writes to `spectrum`.
    """

    def __init__(
        self, f: KernelFunction, shape: FrameKernelShape, frames: Pointer, spectrum: Pointer
    ) -> None:
        self._f = f
        self._shape = shape
        self._size = shape.fft_length
        self._frames = frames
        self._spectrum = spectrum
        self._dft = partial(_dft, paired=shape.paired)
        self._zero = f.constant(f.floats, 0)
        self._keeps_phase = not shape.mel_bins

    def emit(self, load_sample: SampleLoader, length: int) -> None:
        """Transform frames of `length` samples, padded with zeros."""
        first_radix, *later_radices = choose_radices(self._size)
        if first_radix <= _MAX_FIRST_RADIX:
            self._first_stage(load_sample, length, first_radix)
        else:
            self._direct_first_stage(load_sample, first_radix)
        size = first_radix
        frequencies = list(range(1, size // 2))  # of the complex pairs of rows, in their order
        for stage, radix in enumerate(later_radices, 1):
            is_last = stage == len(later_radices)
            from_real_rows = self._combine_real_rows(size, radix, is_last)
            if frequencies:
                self._combine_complex_rows(size, radix, frequencies, is_last)
            frequencies = from_real_rows + [k + size * q for k in frequencies for q in range(radix)]
            size *= radix

    def _first_stage(self, load_sample: SampleLoader, length: int, radix: int) -> None:
        count = self._size // radix
        with self._f.loop(0, count) as column:

            def point(offset: int) -> Complex:
                return Complex(Term(load_sample(column, offset) if offset < length else None))

            inputs = [partial(point, count * j) for j in range(radix)]
            for k, value in self._dft(inputs, real=True):
                self._store(self._frames + column, count, k, radix, k, value)

    def _direct_first_stage(self, load_sample: SampleLoader, radix: int) -> None:
        """A DFT by its definition, for a radix with a prime factor too large for a codelet."""
        f = self._f
        count = self._size // radix
        angles = [math.tau * j / radix for j in range(radix)]
        cosines = f.table(F32, [math.cos(angle) for angle in angles])
        sines = f.table(F32, [-math.sin(angle) for angle in angles])
        samples = self._spectrum  # It is free until the last stage.
        with f.loop(0, count) as column:
            rows = self._frames + column
            with f.loop(0, radix) as j:
                samples[j] = load_sample(column + j * count, 0)
            with f.loop(0, radix // 2 + 1) as k:
                re, im = f.variable(self._zero), f.variable(self._zero)
                angle = f.variable(f.constant(I64, 0))  # j * k modulo the radix
                with f.loop(0, radix) as j:
                    re.value = samples[j].mul_add(cosines[angle.value].spread(f.lanes), re.value)
                    im.value = samples[j].mul_add(sines[angle.value].spread(f.lanes), im.value)
                    next_angle = angle.value + k
                    angle.value = (next_angle < radix).choose(next_angle, next_angle - radix)
                with f.when(k < radix // 2):
                    rows[2 * count * k] = re.value
                    rows[2 * count * k + count] = im.value
                with f.when(k.equals(radix // 2)):
                    rows[count] = re.value

    def _combine_real_rows(self, size: int, radix: int, is_last: bool) -> list[int]:
        """Combine rows 0 and 1 of `radix` transforms into the first `radix` pairs of a larger one.

        Returns the frequencies of the complex ones among these pairs.
        """
        new_size = size * radix
        count = self._size // new_size
        with self._f.loop(0, count) as column:
            rows = self._frames + column
            values = [rows[count * row] for row in range(2 * radix)]
            at_zero = [partial(Complex, Term(value)) for value in values[:radix]]
            # X[size/2] lies half a step off the grid: the odd outputs of a DFT twice as long.
            at_half = [partial(Complex, Term(value)) for value in values[radix:] + [None] * radix]
            outputs = {k * size: value for k, value in self._dft(at_zero, real=True)}
            for k, value in self._dft(at_half, real=True):
                if k % 2:
                    outputs[k * size // 2] = value
            for pair, (k, value) in enumerate(sorted(outputs.items())):
                if is_last:
                    self._write_bin(self._f.constant(I64, 0), k, value)
                else:
                    self._store(rows, count, k, new_size, pair, value)
        return sorted(outputs)[1:-1]

    def _combine_complex_rows(
        self, size: int, radix: int, frequencies: list[int], is_last: bool
    ) -> None:
        """Combine each complex pair of rows of `radix` transforms, with twiddle factors."""
        f = self._f
        new_size = size * radix
        count = self._size // new_size
        angles = [math.tau * k * j / new_size for k in frequencies for j in range(radix)]
        twiddles = f.table(F32, [part(angle) for angle in angles for part in (math.cos, math.sin)])
        frequency_of = f.table(I64, frequencies)
        with f.loop(0, len(frequencies)) as pair, f.loop(0, count) as column:
            rows = self._frames + (column + (pair + 1) * (2 * radix * count))
            twiddle = twiddles + pair * (2 * radix)
            k = frequency_of[pair]

            def twiddled(j: int) -> Complex:
                re, im = rows[count * j], rows[count * (radix + j)]
                if j:
                    cos, sin = (twiddle[2 * j + part].spread(f.lanes) for part in (0, 1))
                    re, im = im.mul_add(sin, re * cos), re.mul_add(-sin, im * cos)
                return Complex(Term(re), Term(im))

            # Output q has the frequency k + size * q. Above Nyquist, its conjugate is kept.
            for q, value in self._dft([partial(twiddled, j) for j in range(radix)]):
                if not is_last:
                    rows[count * 2 * q] = value.re.evaluate(self._zero)
                    rows[count * (2 * q + 1)] = value.im.evaluate(self._zero)
                elif 2 * q + 1 < radix:  # below Nyquist, for any k
                    self._write_bin(k, size * q, value)
                elif 2 * q + 1 > radix:  # above it, for any k
                    self._write_bin(0 - k, new_size - size * q, value.conjugate())
                else:  # The middle output of an odd radix can be on either side.
                    index = k + size * q
                    if self._keeps_phase:
                        im = value.im.evaluate(self._zero)
                        value = Complex(value.re, Term((2 * index < new_size).choose(im, -im)))
                    self._write_bin(index.at_most(new_size - index), 0, value)

    def _store(
        self, rows: Pointer, count: int, k: int, size: int, pair: int, value: Complex
    ) -> None:
        """Store X[k] of a transform of `size` points: in row 0 or 1 if real, or else in `pair`."""
        if 2 * k % size == 0:
            rows[count if k else 0] = value.re.evaluate(self._zero)
        else:
            rows[count * 2 * pair] = value.re.evaluate(self._zero)
            rows[count * (2 * pair + 1)] = value.im.evaluate(self._zero)

    def _write_bin(self, index: Value, offset: int, value: Complex) -> None:
        """Write bin `index + offset` of the finished spectrum."""
        if not self._keeps_phase:
            (self._spectrum + index)[offset] = self._power_or_magnitude(value)
            return
        sign = 1 if self._shape.is_unprocessed else -1  # Processed samples are loaded negated.
        for side, part in enumerate(value):
            (self._spectrum + 2 * index)[2 * offset + side] = (part * sign).evaluate(self._zero)

    def _power_or_magnitude(self, value: Complex) -> Value:
        re, im = (Term(part.value, abs(part.factor)).evaluate(self._zero) for part in value)
        offset = self._shape.power_offset
        power = re.mul_add(re, im.mul_add(im, offset) if offset else im * im)
        return power if self._shape.power else power.sqrt()


def _dft(
    inputs: Sequence[Callable[[], Complex]], *, real: bool = False, paired: bool = True
) -> Iterator[tuple[int, Complex]]:
    """Write a codelet by decimation in time, and yield (k, X[k]): for `real` input, up to n/2.

    Inputs are fetched as late, and outputs yielded as early, as possible, to spare registers.
    All are fetched before the first output, so the caller may work in place.
    """
    size = len(inputs)
    if size == 1:
        yield 0, inputs[0]()
        return
    radix = next(factor for factor in range(2, size + 1) if size % factor == 0)
    step = size // radix
    parts = [dict(_dft(inputs[first::radix], real=real, paired=paired)) for first in range(radix)]
    for k in sorted(parts[0]):
        points = [part[k].rotated(j * k / size) for j, part in enumerate(parts)]
        butterfly = _paired_butterfly(points) if paired and radix % 2 else _plain_butterfly(points)
        for q in range(radix):
            index = k + q * step
            is_mirrored = real and 2 * index > size
            if is_mirrored and 2 * k % step == 0:
                continue  # Its mirror image comes from this same k.
            output = butterfly(q)
            yield (size - index, output.conjugate()) if is_mirrored else (index, output)


def _plain_butterfly(points: Sequence[Complex]) -> Callable[[int], Complex]:
    """What writes output q of the DFT of these points, by its definition."""

    def output(q: int) -> Complex:
        terms = (point.rotated(j * q / len(points)) for j, point in enumerate(points) if j)
        return reduce(Complex.plus, terms, points[0])

    return output


def _paired_butterfly(points: Sequence[Complex]) -> Callable[[int], Complex]:
    """As `_plain_butterfly`, for an odd number of points and with two fifths of the work.

    Points j and -j share a cosine, and outputs q and -q share all their products.
    """
    size = len(points)
    sums = {j: points[j].plus(points[-j]) for j in range(1, (size + 1) // 2)}
    differences = {j: points[j].plus(points[-j].times(-1)) for j in sums}

    @cache
    def even_and_odd_parts(q: int) -> tuple[Complex, Complex]:
        angle = math.tau * q / size
        cosine_terms = (point.times(math.cos(j * angle)) for j, point in sums.items())
        sine_terms = (point.times(math.sin(j * angle)) for j, point in differences.items())
        return reduce(Complex.plus, cosine_terms, points[0]), reduce(Complex.plus, sine_terms)

    def output(q: int) -> Complex:
        even, odd = even_and_odd_parts(min(q, size - q))
        return even.plus(odd.rotated(0.25 if 2 * q < size else 0.75))

    return output
