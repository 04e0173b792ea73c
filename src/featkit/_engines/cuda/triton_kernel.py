"""One fused Triton kernel from samples to features. Frames and spectra never reach GPU memory.

A program takes FRAMES frames, and every block below has a row for each. The even and odd samples
of a frame are the real and imaginary parts of complex points, whose FFT gives that of the frame.

If the number of points is a power of two, the FFT is radix 2 with the same geometry in every
stage. That leaves the bins in bit-reversed order, and the tables that follow it are in that order
too. Other sizes get a mixed-radix FFT of their exact length, whose passes gather their terms by a
table. Only Triton's block is then padded to a power of two.

All of it is float32 with no matrix units, since TF32 is too coarse for quiet bins.
`triton_engine` makes the tables.
"""

# mypy: disable-error-code="untyped-decorator, no-untyped-def"
# Triton reads annotations as types of its own, so only the constants have any.

import triton
import triton.language as tl

from featkit._engines import dither
from featkit._engines.torch_engine import PieceColumn

RUN_TAPS = 4  # Filters are summed in runs of so many bins, and then over their runs.
DCT_ROWS = 8  # Cepstra are summed so many at a time.
LARGEST_RADIX = 7  # `RADICES` holds each pass's radix in three bits.

_RUN_TAPS, _DCT_ROWS = tl.constexpr(RUN_TAPS), tl.constexpr(DCT_ROWS)
_LARGEST_RADIX = tl.constexpr(LARGEST_RADIX)
_PIECE_COLUMNS = tl.constexpr(len(PieceColumn))
_STRIDE = tl.constexpr(dither.STRIDE)
_MIX_1, _MIX_2 = tl.constexpr(dither.MIX_1), tl.constexpr(dither.MIX_2)
_RADIUS_STEP, _ANGLE_STEP = tl.constexpr(dither.RADIUS_STEP), tl.constexpr(dither.ANGLE_STEP)


@triton.jit
def _mix(start, salt):
    """As in `dither`, whose Python functions Triton cannot call."""
    bits = (start ^ ((start >> 16) & 0xFFFF)) * _MIX_1 ^ salt
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * _MIX_2
    return bits ^ ((bits >> 16) & 0xFFFF)


@triton.jit
def _noise(seed, number, pair):
    """The noise that `dither` defines, for the even and the odd samples."""
    low, high, step = seed.to(tl.int32), (seed >> 32).to(tl.int32), number.to(tl.int32) * _STRIDE
    bits = _mix(_mix(low + step, high) + pair * _STRIDE, _mix(high + step, low ^ _STRIDE))
    radius = tl.sqrt(-2 * tl.log((((bits >> 11) & 0xFFFFF).to(tl.float32) + 0.5) * _RADIUS_STEP))
    radius = tl.where(bits < 0, -radius, radius)
    angle = ((bits & 0x7FF).to(tl.float32) - 1023.5) * _ANGLE_STEP
    # Taylor's series is enough within ±π/2. tl.cos keeps an array on the stack for large angles.
    cos, sin = 1.0, 1.0
    for order in tl.static_range(10, 0, -2):
        cos = 1 - cos * (angle * angle * (1 / (order * (order - 1))))
        sin = 1 - sin * (angle * angle * (1 / (order * (order + 1))))
    return radius * cos, radius * angle * sin


@triton.jit
def _load_extended(clip, count, index, inside, EDGES: tl.constexpr):
    """Load samples that may lie beyond the utterance's ends. Only those `inside` a frame count."""
    if EDGES == "zeros":
        inside, place = inside & (index >= 0) & (index < count), index
    elif EDGES == "mirror":
        # Sample -1 mirrors sample 0, -2 mirrors 1, and so on. Negative indexes are mirrored before
        # the %, because Triton's remainder of a negative number is negative, unlike Python's.
        phase = tl.where(index < 0, -1 - index, index) % (2 * count)
        place = tl.minimum(phase, 2 * count - 1 - phase)
    else:
        phase = tl.abs(index) % tl.maximum(2 * count - 2, 1)
        place = tl.minimum(phase, 2 * count - 2 - phase)
    return tl.load(clip + place, inside, 0)


@triton.jit
def _take(values, places):
    """values[:, places]

    The block is flattened first for speed. Triton compiles a gather on one axis to a lookup in
    shared memory, but a gather within each row to eight warp shuffles for each value.
    """
    FRAMES: tl.constexpr = values.shape[0]
    flat = tl.ravel(tl.arange(0, FRAMES)[:, None] * values.shape[1] + places)
    return tl.reshape(tl.gather(tl.ravel(values), flat, 0), (FRAMES, places.shape[1]))


@triton.jit
def _halves(values):
    """The left and the right half of the columns."""
    stacked = tl.reshape(values, (values.shape[0], 2, values.shape[1] // 2))
    return tl.split(tl.permute(stacked, (0, 2, 1)))


@triton.jit
def _fft(re, im, twiddles, STAGES: tl.constexpr):
    """Radix 2, by decimation in frequency. The bins come out in bit-reversed order."""
    WIDTH: tl.constexpr = re.shape[1] // 2
    column = tl.arange(0, WIDTH)[None, :]
    for stage in tl.static_range(STAGES):
        re_0, re_1 = _halves(re)
        im_0, im_1 = _halves(im)
        re_diff, im_diff = re_0 - re_1, im_0 - im_1
        if stage < STAGES - 1:
            turn = twiddles + (column >> stage << stage)
            cos, sin = tl.load(turn), tl.load(turn + WIDTH)
            re_diff, im_diff = re_diff * cos + im_diff * sin, im_diff * cos - re_diff * sin
        re, im = tl.interleave(re_0 + re_1, re_diff), tl.interleave(im_0 + im_1, im_diff)
    return re, im


@triton.jit
def _mixed_fft(re, im, sources, twiddles, PASSES: tl.constexpr, RADICES: tl.constexpr):
    """Stockham's passes. The radices are the octal digits of RADICES, from the last."""
    WIDTH: tl.constexpr = re.shape[1]
    column = tl.arange(0, WIDTH)[None, :]
    for stage in tl.static_range(PASSES):
        first = tl.load(sources + stage * _LARGEST_RADIX * WIDTH + column)
        new_re, new_im = _take(re, first), _take(im, first)
        for term in range(1, (RADICES >> (3 * stage)) & 7):
            row = stage * _LARGEST_RADIX + term
            source, turn = tl.load(sources + row * WIDTH + column), twiddles + 2 * row * WIDTH
            cos, sin = tl.load(turn + column), tl.load(turn + WIDTH + column)
            far_re, far_im = _take(re, source), _take(im, source)
            new_re += far_re * cos + far_im * sin
            new_im += far_im * cos - far_re * sin
        re, im = new_re, new_im
    return re, im


@triton.jit
def _power(re, im, partners, unpacking):
    """|X[k]|² of the real frames, from Z[k] and Z[HALF - k] of the complex ones."""
    HALF: tl.constexpr = re.shape[1]
    column = tl.arange(0, HALF)[None, :]
    partner = tl.load(partners + column)
    re_far, im_far = _take(re, partner), _take(im, partner)
    cos, sin = tl.load(unpacking + column), tl.load(unpacking + HALF + column)
    odd_re, odd_im = im + im_far, re_far - re
    x_re = (re + re_far) + (odd_re * cos + odd_im * sin)
    x_im = (im - im_far) + (odd_im * cos - odd_re * sin)
    return 0.25 * (x_re * x_re + x_im * x_im)


@triton.jit
def _filter(power, run_bins, run_weights, filter_runs, RUNS, PADDED_FILTERS, FILTER_RUNS):
    """Sum the spectrum over each run of RUN_TAPS bins, and then over each filter's runs."""
    FRAMES: tl.constexpr = power.shape[0]
    tap = tl.arange(0, RUNS * _RUN_TAPS)[None, :]
    products = _take(power, tl.load(run_bins + tap)) * tl.load(run_weights + tap)
    runs = tl.sum(tl.reshape(products, (FRAMES, RUNS, _RUN_TAPS)), 2)
    by_filter = _take(
        runs, tl.load(filter_runs + tl.arange(0, PADDED_FILTERS * FILTER_RUNS)[None, :])
    )
    return tl.sum(tl.reshape(by_filter, (FRAMES, PADDED_FILTERS, FILTER_RUNS)), 2)


# Without specialisation, the binary that passed the self-check is the one that every batch runs.
@triton.jit(
    do_not_specialize=["rows", "shift", "first_sample"],
    do_not_specialize_on_alignment=["samples", "pieces", "owners"],
)
def fbank_kernel(
    samples,
    pieces,
    owners,
    result,
    window,
    twiddles,
    sources,
    partners,
    unpacking,
    run_bins,
    run_weights,
    filter_runs,
    nyquist_weights,
    dct,
    rows,
    shift,
    first_sample,
    scale,
    dither_amount,
    emphasis_rest,
    energy_floor,
    power_offset,
    log_offset,
    log_floor,
    log_scale,
    FRAMES: tl.constexpr,
    LENGTH: tl.constexpr,
    EDGES: tl.constexpr,
    STAGES: tl.constexpr,
    PASSES: tl.constexpr,
    RADICES: tl.constexpr,
    NYQUIST: tl.constexpr,
    RUNS: tl.constexpr,
    PADDED_FILTERS: tl.constexpr,
    FILTER_RUNS: tl.constexpr,
    MEL_BINS: tl.constexpr,
    CEPSTRA: tl.constexpr,
    MEL_COLUMN: tl.constexpr,
    ENERGY_COLUMN: tl.constexpr,
    ENERGY: tl.constexpr,
    RAW_ENERGY: tl.constexpr,
    DITHER: tl.constexpr,
    REMOVE_DC: tl.constexpr,
    EMPHASIS: tl.constexpr,
    POWER: tl.constexpr,
    LOG: tl.constexpr,
):
    """Write `rows` rows of `result`. Arguments in capitals are compiled into the binary.

    The first three arguments are a `RaggedBatch`. The tables from `window` to `dct` are those of
    `TritonEngine`, and the numbers after them come from its plan.

    - `pieces` has a row of `PieceColumn`s for each utterance, or excerpt of a long one.
    - `owners` gives, for each row of `result`, the row of `pieces` that it comes from.
    - `first_sample` is where frame 0 starts. It is negative if that is before the audio's start.
    - `STAGES` is log2 of the number of complex points, once that is padded to a power of two. The
      radix-2 FFT has so many stages. If `PASSES` is not 0, the mixed-radix FFT runs in its place.
    - `PADDED_FILTERS` is the number of mel filters, `MEL_BINS`, rounded up to a power of two.
    - `RUNS` counts the runs of all filters, and `FILTER_RUNS` those of one. Both are padded too.
    - `NYQUIST` says whether any filter weights that bin.
    """
    # Find each row's utterance and frame. Rows beyond the last repeat it, and are not stored.
    row = tl.program_id(0).to(tl.int64) * FRAMES + tl.arange(0, FRAMES)[:, None]
    wanted = row < rows
    row = tl.minimum(row, rows - 1)
    piece = pieces + tl.load(owners + row) * _PIECE_COLUMNS
    clip = samples + tl.load(piece)  # PieceColumn.SAMPLE_ORIGIN
    count = tl.load(piece + 1)  # COUNT
    number = row - tl.load(piece + 2)  # ROW_ORIGIN
    start = first_sample + number * shift

    # Load the frames. Only a program with a frame at an edge pays for extending the audio.
    pair = tl.arange(0, 1 << STAGES)[None, :]
    has_even, has_odd = 2 * pair < LENGTH, 2 * pair + 1 < LENGTH
    if tl.max(((start < 0) | (start + LENGTH > count)).to(tl.int32)) > 0:
        raw_even = _load_extended(clip, count, start + 2 * pair, has_even, EDGES)
        raw_odd = _load_extended(clip, count, start + 2 * pair + 1, has_odd, EDGES)
    else:
        raw_even = tl.load(clip + start + 2 * pair, has_even, 0)
        raw_odd = tl.load(clip + start + 2 * pair + 1, has_odd, 0)
    even, odd = raw_even.to(tl.float32) * scale, raw_odd.to(tl.float32) * scale

    # Dither, mean, pre-emphasis and window
    if DITHER:
        even_noise, odd_noise = _noise(tl.load(piece + 3), number, pair)
        even = tl.where(has_even, even + dither_amount * even_noise, 0)
        odd = tl.where(has_odd, odd + dither_amount * odd_noise, 0)
    if REMOVE_DC:
        # Triton's plain division is approximate, and a constant signal must become exactly zero.
        total = tl.sum(even + odd, 1)[:, None]
        mean = tl.div_rn(total, tl.full(total.shape, LENGTH, tl.float32))
        even, odd = tl.where(has_even, even - mean, 0), tl.where(has_odd, odd - mean, 0)
    re, im = even, odd
    if EMPHASIS:
        # x - c * before, as (x - before) + (1 - c) * before, which has less rounding error.
        before = tl.where(pair > 0, _take(odd, tl.maximum(pair - 1, 0)), even)
        re, im = (even - before) + emphasis_rest * before, (odd - even) + emphasis_rest * even
    re, im = re * tl.load(window + 2 * pair), im * tl.load(window + 2 * pair + 1)

    out = result + row * (CEPSTRA if CEPSTRA else MEL_BINS + ENERGY)
    if ENERGY:
        squares = even * even + odd * odd if RAW_ENERGY else re * re + im * im
        energy = tl.maximum(tl.sum(squares, 1)[:, None], energy_floor, tl.PropagateNan.ALL)
        tl.store(out + ENERGY_COLUMN, tl.log(energy), wanted)

    # The spectrum
    if NYQUIST:  # The complex points leave that bin no place among the others.
        nyquist = tl.sum(re - im, 1)[:, None]
        nyquist = nyquist * nyquist + power_offset
    if PASSES:
        re, im = _mixed_fft(re, im, sources, twiddles, PASSES, RADICES)
    else:
        re, im = _fft(re, im, twiddles, STAGES)
    power = _power(re, im, partners, unpacking) + power_offset
    if not POWER:
        power = tl.sqrt(power)

    # Mel bins, and any cepstra
    mel = _filter(power, run_bins, run_weights, filter_runs, RUNS, PADDED_FILTERS, FILTER_RUNS)
    column = tl.arange(0, PADDED_FILTERS)[None, :]
    if NYQUIST:
        mel += (nyquist if POWER else tl.sqrt(nyquist)) * tl.load(nyquist_weights + column)
    if LOG:
        mel = tl.log(tl.maximum(mel + log_offset, log_floor, tl.PropagateNan.ALL)) * log_scale
    if CEPSTRA:
        for first in range(0, CEPSTRA, _DCT_ROWS):
            order = first + tl.arange(0, _DCT_ROWS)
            weights = tl.load(dct + order[:, None] * PADDED_FILTERS + column)
            cepstra = tl.sum(mel[:, None, :] * weights[None, :, :], 2)
            place = tl.where(order > 0, MEL_COLUMN + order - 1, ENERGY_COLUMN)[None, :]
            kept = ((order >= ENERGY) & (order < CEPSTRA))[None, :]
            tl.store(out + place, cepstra, wanted & kept)
    else:
        tl.store(out + MEL_COLUMN + column, mel, wanted & (column < MEL_BINS))
