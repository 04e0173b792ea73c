"""The source of the decoder's reading of bits."""

from featkit._native.program import Function
from featkit._native.values import I64, Value

SURE_BITS = 57  # of eight bytes, from any bit of the first


class Bits:
    """Reads at bit addresses. A function that gets past the `end` returns 0, which is failure."""

    def __init__(self, f: Function, start: Value, end: Value) -> None:
        self._f, self._end = f, end
        self.position = f.variable(start)

    def fail_if(self, condition: Value) -> None:
        with self._f.when(condition, rarely=True):
            self._f.finish()

    def window(self, skipped_bytes: int = 0) -> Value:
        """The next bits, from the top down."""
        position = self.position.value
        self.fail_if(position > self._end)
        word = ((position >> 3) + skipped_bytes).pointer_to(I64)[0]
        return word.byte_swapped() << (position & 7)

    def unsigned(self, count: Value | int) -> Value:
        window = self.window()
        self.position.value += count
        return window.shift_in_zeros(1).shift_in_zeros(63 - window.like(count))

    def signed(self, count: Value) -> Value:
        window = self.window()
        self.position.value += count
        return (count > 0).choose(window >> (64 - count), 0)

    def unary(self) -> Value:
        start = self.position.value
        with self._f.repeat(lambda: self.window().leading_zeros() >= SURE_BITS):
            self.position.value += SURE_BITS
        self.position.value += self.window().leading_zeros() + 1
        return self.position.value - start - 1
