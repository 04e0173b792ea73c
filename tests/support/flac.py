"""A FLAC encoder by RFC 9639, for what real ones write rarely, or should never write."""

import itertools
import math

import numpy as np

LEFT_SIDE, SIDE_RIGHT, MID_SIDE = 8, 9, 10
_DEPTH_CODES = {8: 1, 12: 2, 16: 4, 20: 5, 24: 6, 32: 7}


def _bits(number, count):
    return f"{number % 2**count:0{count}b}" if count else ""


def _packed(bits):
    bits += "0" * (-len(bits) % 8)
    return int(bits, 2).to_bytes(len(bits) // 8)


def _with_crc(data, degree, polynomial):
    remainder = 0
    for byte in data:
        remainder ^= byte << (degree - 8)
        for _ in range(8):
            remainder = remainder << 1 ^ (polynomial if remainder >> (degree - 1) else 0)
    return data + remainder.to_bytes(degree // 8)


def _coded(number):
    if number < 0x80:
        return _bits(number, 8)
    count = next(n for n in range(2, 8) if number < 2 ** (5 * n + 1))
    rest = ("10" + _bits(number >> 6 * i, 6) for i in reversed(range(count - 1)))
    return "1" * count + "0" + _bits(number >> 6 * (count - 1), 7 - count) + "".join(rest)


def _partition(residuals, is_plain):
    folded = [2 * x if x >= 0 else -2 * x - 1 for x in residuals]
    if is_plain and (width := max(folded, default=0).bit_length()) < 32:
        return "11111" + _bits(width, 5) + "".join(_bits(x, width) for x in residuals)
    low = min(30, (sum(folded) // max(1, len(folded))).bit_length())
    return _bits(low, 5) + "".join("0" * (x >> low) + "1" + _bits(x, low) for x in folded)


def _subframe(samples, depth, taps=(), shift=0, fixed=None, plain=False, verbatim=False):
    """`fixed` is the order of a fixed predictor. With `plain`, residuals are not Rice-coded."""
    wasted = min(((x & -x).bit_length() - 1 for x in samples if x), default=0)
    samples, depth = [x >> wasted for x in samples], depth - wasted
    flag = "1" + "0" * (wasted - 1) + "1" if wasted else "0"
    if len(set(samples)) == 1:
        return _bits(0, 7) + flag + _bits(samples[0], depth)
    if taps:
        kind, audio_name = (
            31 + len(taps),
            "1110" + _bits(shift, 5) + "".join(_bits(x, 15) for x in taps),
        )
    else:
        order = 2 if fixed is None else fixed
        kind, audio_name = 8 + order, ""
        taps = [(-1) ** i * math.comb(order, i + 1) for i in range(order)]
    order, size = len(taps), len(samples)
    residuals = [
        samples[i] - (sum(tap * samples[i - 1 - j] for j, tap in enumerate(taps)) >> shift)
        for i in range(order, size)
    ]
    if verbatim or not residuals or max(map(abs, residuals)) >= 2**31:
        return _bits(1, 7) + flag + "".join(_bits(x, depth) for x in samples)
    levels = int(size % 2 == 0 and size // 2 >= order)
    half = size // 2 - order
    parts = [residuals[:half], residuals[half:]] if levels else [residuals]
    body = "01" + _bits(levels, 4) + "".join(_partition(part, plain) for part in parts)
    return (
        _bits(kind, 7)
        + flag
        + "".join(_bits(x, depth) for x in samples[:order])
        + audio_name
        + body
    )


def frame(samples, number, depth=16, rate=16000, layout=None, variable=False, **coding):
    """`samples` have a column for each channel."""
    channels = [(column, depth) for column in np.asarray(samples, np.int64).T]
    if layout:
        (left, _), (right, _) = channels
        side, mid = (left - right, depth + 1), ((left + right) >> 1, depth)
        channels = [(channels[0], side), (side, channels[1]), (mid, side)][layout - LEFT_SIDE]
    head = f"111111111111100{int(variable)}01111101{_bits(layout or len(channels) - 1, 4)}"
    head += _bits(_DEPTH_CODES.get(depth, 0), 3) + "0" + _coded(number)
    head = _with_crc(_packed(head + _bits(len(samples) - 1, 16) + _bits(rate, 16)), 8, 0x107)
    body = "".join(_subframe(column.tolist(), bits, **coding) for column, bits in channels)
    return _with_crc(head + _packed(body), 16, 0x18005)


def header(length, channels=1, depth=16, rate=16000, blocks=(256, 256), largest=0):
    sizes = _bits(blocks[0], 16) + _bits(blocks[1], 16) + _bits(largest, 48)
    facts = _bits(rate, 20) + _bits(channels - 1, 3) + _bits(depth - 1, 5) + _bits(length, 36)
    return b"fLaC\x80\0\0\x22" + _packed(sizes + facts) + bytes(16)


def pieces(samples, depth=16, sizes=(256,), **settings):
    """The header, and then each frame. With several `sizes`, frames are numbered by sample."""
    samples, frames, first = np.reshape(samples, (len(samples), -1)), [], 0
    settings = {"variable": len(sizes) > 1} | settings
    for size in itertools.cycle(sizes):
        if first >= len(samples):
            break
        number = first if len(sizes) > 1 else len(frames)
        frames.append(frame(samples[first : first + size], number, depth, **settings))
        first += size
    blocks, largest = (min(sizes), max(sizes)), max(map(len, frames))
    return [header(*samples.shape, depth, blocks=blocks, largest=largest), *frames]


def encode(samples, depth=16, **settings):
    return b"".join(pieces(samples, depth, **settings))
