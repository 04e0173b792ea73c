"""The source of the reading of a subframe's residuals."""

from collections.abc import Callable

from featkit._audio.flac.bits import SURE_BITS, Bits
from featkit._native.program import Function, Program, Variable
from featkit._native.values import Type, Value

_STEP_BYTES = SURE_BITS // 8
_MOST_LOW_BITS_OF_FOUR = 11  # With more, four codes are too often longer than a window.

Keep = Callable[[Value, Value], None]  # of a place and its residual


def folded(number: Value) -> Value:
    """0, 1, 2, 3 stand for 0, -1, 1, -2."""
    return (number << 1) ^ (number >> 63)


def residual_reader(program: Program, element: Type | None) -> Function:
    """Returns the position after them. With no `element` it keeps none."""
    f = program.function("residuals" if element else "skipper", 5)
    start, end, size, order, row = f.arguments
    bits, place = Bits(f, start, end), f.variable(order)

    def keep(at: Value, residual: Value) -> None:
        if element:
            row.pointer_to(element)[at] = residual.to(element)

    method, levels = bits.unsigned(2), bits.unsigned(4)
    step = size >> levels
    bits.fail_if((method > 1) | (step << levels).differs(size) | (step < order))
    with f.loop(1, (method.like(1) << levels) + 1) as partition:
        low_bits, stop = bits.unsigned(4 + method), partition * step
        with f.when((low_bits + 1).equals(method.like(16) << method), rarely=True):
            plain_bits = bits.unsigned(5)
            with f.loop(place.value, stop) as at:
                keep(at, folded(bits.signed(plain_bits)))
            place.value = stop
        codes = _RiceCodes(f, bits, low_bits, place, keep)
        with f.when(low_bits <= _MOST_LOW_BITS_OF_FOUR):
            codes.together(4, stop)
        codes.together(2, stop)
        codes.one_by_one(stop)
    f.finish(bits.position.value)
    return f


class _RiceCodes:
    def __init__(
        self, f: Function, bits: Bits, low_bits: Value, place: Variable, keep: Keep
    ) -> None:
        self._f, self._bits, self._low_bits = f, bits, low_bits
        self._place, self._keep = place, keep

    def one_by_one(self, stop: Value) -> None:
        with self._f.loop(self._place.value, stop) as at:
            high = self._bits.unary() << self._low_bits
            self._keep(at, high + self._bits.unsigned(self._low_bits))
        self._place.value = stop

    def together(self, count: int, stop: Value) -> None:
        """So many are cut from one window. What refills it is loaded meanwhile."""
        f, bits, low_bits, place = self._f, self._bits, self._low_bits, self._place
        window = f.variable(bits.window())
        with f.repeat(lambda: place.value <= stop - count):
            rest, later, used = window.value, bits.window(_STEP_BYTES), (low_bits + 1) * count
            for n in range(count):
                zeros = rest.leading_zeros()
                # The one that ends the zeros is read with the low bits, and counts for one zero.
                low = (rest << (zeros & 63)).shift_in_zeros(63 - low_bits)
                self._keep(place.value + n, low + ((zeros - 1) << low_bits))
                rest, used = rest << (low_bits + 1) << (zeros & 63), used + zeros
            window.value = rest | later.shift_in_zeros((8 * _STEP_BYTES - used) & 63)
            start, after = bits.position.value, place.value + count
            bits.position.value = start + used
            with f.when(used > 8 * _STEP_BYTES, rarely=True):
                bits.position.value = start
                self.one_by_one(after)
                window.value = bits.window()
            place.value = after
