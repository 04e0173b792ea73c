"""The source of the FLAC decoder, by RFC 9639. It gives up on whatever is rare or wrong."""

from enum import IntEnum

from featkit._audio.flac import Job
from featkit._native.program import Function, Program, Variable
from featkit._native.values import I8, I16, I32, I64, Pointer, Value, vector

_SURE_BITS = 57  # of eight bytes, from any bit of the first
_MOST_TAPS = 32
# Each sample waits for the one before it. So its nearest taps are scalar, which is quick to
# answer, and the others are summed ahead in a vector of one of these widths.
_NEAR_TAPS = 2
_WIDTHS = (8, 16, 32)
_FIXED_PREDICTORS = ((0, 0, 0, 0), (1, 0, 0, 0), (2, -1, 0, 0), (3, -3, 1, 0), (4, -6, 4, -1))
# By a frame header's code. 6 and 7 mean that the size follows.
_BLOCK_SIZES = (0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << i for i in range(8)))


class _Subframe(IntEnum):
    CONSTANT = 0
    VERBATIM = 1
    FIXED = 8  # plus the order
    LINEAR = 31  # plus the order


class _Bits:
    """Reads at bit addresses. A function that gets past the `end` returns 0, which is failure."""

    def __init__(self, f: Function, start: Value, end: Value) -> None:
        self._f, self._end = f, end
        self.position = f.variable(start)

    def fail_if(self, condition: Value) -> None:
        with self._f.when(condition, rarely=True):
            self._f.finish()

    def window(self) -> Value:
        """The next bits, from the top down."""
        position = self.position.value
        self.fail_if(position > self._end)
        return (position >> 3).pointer_to(I64)[0].byte_swapped() << (position & 7)

    def unsigned(self, count: Value | int) -> Value:
        window = self.window()
        self.position.value += count
        return window.shift_in_zeros(1).shift_in_zeros(63 - window.like(count))

    def signed(self, count: Value) -> Value:
        window = self.window()
        self.position.value += count
        return window >> (64 - count)

    def unary(self) -> Value:
        start = self.position.value
        with self._f.repeat(lambda: self.window().leading_zeros() >= _SURE_BITS):
            self.position.value += _SURE_BITS
        self.position.value += self.window().leading_zeros() + 1
        return self.position.value - start - 1


class _Rice:
    """Reads Rice codes in a row. Each is cut from the bits that were loaded at the start of the one
    before it, so that it need not wait for a load of its own."""

    def __init__(self, f: Function, bits: _Bits, low_bits: Value) -> None:
        self._f, self._bits, self._low_bits = f, bits, low_bits
        self._window, self._used = f.variable(bits.window()), f.variable(low_bits.like(0))

    def next(self) -> Value:
        f, bits, low_bits = self._f, self._bits, self._low_bits
        start, window, loaded = bits.position.value, self._window.value, bits.window()
        zeros = window.leading_zeros()
        length = zeros + (low_bits + 1)
        fits = length + self._used.value <= _SURE_BITS
        bits.position.value = start + length
        self._window.value, self._used.value = loaded << (length & 63), length
        # The one that ends the zeros is read along with the low bits, and so counts for one zero.
        folded = f.variable(window.shift_in_zeros(-length & 63) + ((zeros - 1) << low_bits))
        with f.when(fits.equals(0), rarely=True):
            bits.position.value = start
            high = bits.unary() << low_bits
            folded.value = high + bits.unsigned(low_bits)
            self._window.value, self._used.value = bits.window(), length.like(0)
        return (folded.value >> 1) ^ -(folded.value & 1)


def generate(program: Program, shape: None) -> None:
    """Write kernel(jobs, job count). The LENGTH of a job that fails becomes 0."""
    subframe = _subframe(program, [_predictor(program, width) for width in _WIDTHS])
    frames = _frames(program, subframe, _checksum(program))
    f = program.function("kernel", 2)
    with f.loop(0, f.arguments[1]) as index:
        job = f.arguments[0].pointer_to(I64) + index * len(Job)
        start, end, length = job[Job.START], job[Job.END], job[Job.LENGTH]
        is_sound = f.call(frames, start * 8, end * 8, job[Job.SAMPLES], length, job[Job.RATE])
        job[Job.LENGTH] = length * is_sound
    f.finish()


def _frames(program: Program, subframe: Function, checksum: Function) -> Function:
    """Returns 1 if the frames are in order, give `length` samples and reach just to the end."""
    f = program.function("frames", 5)
    start, end, samples, length, rate = f.arguments
    bits, zero = _Bits(f, start, end), f.constant(I64, 0)
    done, number = f.variable(zero), f.variable(zero)
    with f.repeat(lambda: done.value < length):
        first = bits.position.value
        bits.fail_if(bits.unsigned(16).differs(0xFFF8))  # 0xFFF9 has blocks of varying size.
        size_code, rate_code = bits.unsigned(4), bits.unsigned(4)
        layout = bits.unsigned(8)  # one channel, of 16 bits or as the stream's header says
        bits.fail_if(layout.differs(0x08) & layout.differs(0))
        bits.fail_if(_frame_number(f, bits).differs(number.value))
        size = f.variable(f.table(I64, _BLOCK_SIZES)[size_code])
        with f.when((size_code >> 1).equals(3)):
            size.value = bits.unsigned((size_code - 5) * 8) + 1
        bits.fail_if(_frame_rate(f, bits, rate_code, rate).differs(rate))
        bits.fail_if(size.value.equals(0) | (size.value > length - done.value))
        # The header's own checksum is skipped: the frame's covers it.
        target = samples + 2 * done.value
        after = f.call(subframe, bits.position.value + 8, end, target, size.value)
        bits.fail_if(after.equals(0))
        bits.position.value = ((after + 7) & -8) + 16
        bits.fail_if(bits.position.value > end)
        bits.fail_if(f.call(checksum, first >> 3, bits.position.value >> 3).differs(0))
        done.value += size.value
        number.value += 1
    bits.fail_if(bits.position.value.differs(end))
    f.finish(zero + 1)
    return f


def _frame_number(f: Function, bits: _Bits) -> Value:
    """It is coded as UTF-8 is."""
    ones = (bits.window() ^ -1).leading_zeros().at_most(6)
    bits.position.value += ones + 1
    number = f.variable(bits.unsigned(7 - ones))
    with f.loop(1, ones):
        number.value = (number.value << 6) | (bits.unsigned(8) ^ 0x80)
    return number.value


def _frame_rate(f: Function, bits: _Bits, code: Value, of_stream: Value) -> Value:
    # Codes 12 to 14 mean that a number follows, and their entries are its unit.
    rates = (0, 88200, 176400, 192000, 8000, 16000, 22050, 24000, 32000, 44100, 48000, 96000)
    rate = f.variable(f.table(I64, (*rates, 1000, 1, 10, 0))[code])
    with f.when(code >= 12):
        rate.value *= bits.unsigned(code.equals(12).choose(code.like(8), 16))
    return code.equals(0).choose(of_stream, rate.value)


def _subframe(program: Program, predictors: list[Function]) -> Function:
    """Returns the position after the subframe."""
    f = program.function("subframe", 4)
    start, end, target, size = f.arguments
    bits, samples = _Bits(f, start, end), target.pointer_to(I16)
    kind, wasted = bits.unsigned(7), f.variable(f.constant(I64, 0))
    with f.when(bits.unsigned(1) > 0):
        wasted.value = bits.unary() + 1
    bits.fail_if((wasted.value > 15) | (kind > _Subframe.LINEAR + _MOST_TAPS))
    depth, is_linear = 16 - wasted.value, kind > _Subframe.LINEAR

    with f.when(kind.equals(_Subframe.CONSTANT)):
        level = bits.signed(depth).to(I16)
        with f.loop(0, size) as i:
            samples[i] = level
    with f.when(kind.equals(_Subframe.VERBATIM)), f.loop(0, size) as i:
        samples[i] = bits.signed(depth).to(I16)
    with f.when(kind > _Subframe.VERBATIM):
        order = kind - is_linear.choose(kind.like(_Subframe.LINEAR), _Subframe.FIXED)
        bits.fail_if((order < 0) | (order > is_linear.choose(size, size.at_most(4))))
        with f.loop(0, order) as i:
            samples[i] = bits.signed(depth).to(I16)
        taps, shift = _read_predictor(f, bits, order, is_linear)
        after = f.variable(f.constant(I64, 0))
        for predictor, least, width in zip(predictors, (-3, *_WIDTHS), _WIDTHS, strict=False):
            with f.when((order > least + _NEAR_TAPS) & (order <= width + _NEAR_TAPS)):
                arguments = bits.position.value, end, target, size, order, taps.address(), shift
                after.value = f.call(predictor, *arguments)
        bits.fail_if(after.value.equals(0))
        bits.position.value = after.value
    with f.when(wasted.value > 0), f.loop(0, size) as i:
        whole = samples[i].to(I64) << wasted.value
        bits.fail_if(whole.differs(whole.to(I16).to(I64)))
        samples[i] = whole.to(I16)
    f.finish(bits.position.value)
    return f


def _read_predictor(
    f: Function, bits: _Bits, order: Value, is_linear: Value
) -> tuple[Pointer, Value]:
    """Its taps, padded with zeros, and by how many bits their sum is shifted."""
    taps, shift = f.local_array(I32, _NEAR_TAPS + _WIDTHS[-1]), f.variable(f.constant(I64, 0))
    with f.loop(0, _NEAR_TAPS + _WIDTHS[-1]) as i:
        taps[i] = 0
    fixed = f.table(I32, [tap for row in _FIXED_PREDICTORS for tap in row])
    with f.loop(0, is_linear.choose(order.like(0), order)) as i:
        taps[i] = fixed[4 * order + i]
    with f.when(is_linear):
        precision = bits.unsigned(4) + 1
        shift.value = bits.unsigned(5)
        bits.fail_if((precision > 15) | (shift.value > 15))
        with f.loop(0, order) as i:
            taps[i] = bits.signed(precision).to(I32)
    return taps, shift.value


def _predictor(program: Program, width: int) -> Function:
    """Adds the residuals to the predictions, and returns the position after them.

    A sum that overflows 32 bits is shifted by at most 15, so its sample is seen not to fit in 16.
    """
    f = program.function(f"predictor{width}", 7)
    start, end, target, size, order, address, shift = f.arguments
    bits, samples, taps = _Bits(f, start, end), target.pointer_to(I16), address.pointer_to(I32)
    near, far = (
        [taps[i] for i in range(_NEAR_TAPS)],
        (taps + _NEAR_TAPS).view(vector(I32, width))[0],
    )
    # What the samples so far add to the predictions of the next ones.
    sums: list[Variable] = [f.variable(f.constant(I32, 0)) for _ in near]
    ahead = f.variable(far.like(0))

    def remember(sample: Value) -> None:
        later = [*(total.value for total in sums[1:]), ahead.value.lane(0)]
        for total, tap, rest in zip(sums, near, later, strict=True):
            total.value = sample * tap + rest
        moved = ahead.value.pick(range(1, width + 1), far.like(0))
        ahead.value = moved + sample.spread(width) * far

    with f.loop(0, order) as i:
        remember(samples[i].to(I32))
    method, levels = bits.unsigned(2), bits.unsigned(4)
    step = size >> levels
    bits.fail_if((method > 1) | (step << levels).differs(size) | (step < order))
    with f.loop(0, method.like(1) << levels) as partition:
        low_bits = bits.unsigned(4 + method)
        bits.fail_if(low_bits.equals((method.like(16) << method) - 1))  # Not Rice-coded.
        residuals = _Rice(f, bits, low_bits)
        with f.loop((partition * step).at_least(order), (partition + 1) * step) as i:
            sample = residuals.next().to(I32) + (sums[0].value >> shift.to(I32))
            bits.fail_if(sample.differs(sample.to(I16).to(I32)))
            samples[i] = sample.to(I16)
            remember(sample)
    f.finish(bits.position.value)
    return f


def _checksum(program: Program) -> Function:
    """Returns 0 if a frame passes its CRC-16. It overwrites the frame.

    A sound frame is a multiple of (x + 1)(x^15 + x + 1). The first factor asks for an even number
    of ones. The second means x^15n = x^n + 1 for n a power of two, by which each piece of n bits
    can be moved 14 and 15 pieces on, until few are left.
    """
    f = program.function("checksum", 2)
    start, end = f.arguments
    following, stop = end.pointer_to(I64)[0], start + ((end - start + 7) & -8)
    end.pointer_to(I64)[0] = 0
    parity, remainder = f.variable(f.constant(I64, 0)), f.variable(f.constant(I64, 0))
    with f.loop(start, stop, 8) as address:
        parity.value ^= address.pointer_to(I64)[0]
    for half in (32, 16, 8, 4, 2, 1):
        parity.value ^= parity.value.shift_in_zeros(half)
    for kind, size in ((I64, 8), (I8, 1)):
        rest = (stop - 15 * size).at_least(start)
        with f.loop(start, rest, size) as address:
            pieces = address.pointer_to(kind)
            piece = pieces[0]
            pieces[14] ^= piece
            pieces[15] ^= piece
        start = rest
    with f.loop(start * 8, stop * 8) as bit:
        byte = (bit >> 3).pointer_to(I8)[0].to(I64)
        longer = (remainder.value << 1) | ((byte >> (7 - (bit & 7))) & 1)
        remainder.value = longer ^ ((longer >> 15) * 0x8003)
    end.pointer_to(I64)[0] = following
    f.finish(remainder.value | (parity.value & 1))
    return f
