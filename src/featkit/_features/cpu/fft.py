"""The spectrum of real frames: a mixed-radix FFT in place, a few large codelets deep.

After each stage the buffer holds `count` interleaved transforms of `size` points: entry `row` of
transform `column` is at `column + count * row`. Real input has a symmetric spectrum, so `size`
rows suffice. Rows 0 and 1 are the two real values X[0] and X[size/2]. Each further pair of rows is
one complex value, whose frequency is tracked here while the code is written and never sorted.
"""

import math
from collections.abc import Callable
from functools import partial

from featkit._features.cpu.codelets import Complex, Term, dft
from featkit._features.cpu.layout import Shape
from featkit._native.program import Function
from featkit._native.values import F32, I64, Pointer, Value

# Reads the windowed sample `column + offset` of the frames.
Reader = Callable[[Value, int], Value]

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


class Spectrum:
    """Writes the code that leaves |X[k]|², or |X[k]|, in `spectrum[k]` for k up to size/2.

    For a shape with no mel bins it leaves X[k] itself, in `spectrum[2 * k]` and the next.
    """

    def __init__(self, f: Function, shape: Shape, frames: Pointer, spectrum: Pointer) -> None:
        self._f, self._size, self._power = f, shape.fft_length, shape.power
        self._offset, self._dft = shape.power_offset, partial(dft, paired=shape.paired)
        self._frames, self._spectrum = frames, spectrum
        self._zero = f.constant(f.floats, 0)
        self._is_raw, self._sign = not shape.mel_bins, 1 if shape.as_they_are else -1

    def emit(self, read: Reader, length: int) -> None:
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

    def _first_stage(self, read: Reader, length: int, radix: int) -> None:
        count = self._size // radix
        with self._f.loop(0, count) as column:

            def sample(offset: int) -> Complex:
                return Complex(Term(read(column, offset) if offset < length else None))

            inputs = [partial(sample, count * j) for j in range(radix)]
            for k, value in self._dft(inputs, real=True):
                self._store(self._frames + column, count, k, radix, k, value)

    def _direct_first_stage(self, read: Reader, radix: int) -> None:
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
