"""Dither as a pure function of (seed, key, frame, sample).

All three engines draw the same noise, in any order, in any batch and on any thread. Each pair of
samples gets one 32-bit hash, and the Box-Muller transform turns that into two normal values:

    low, high = the halves of utterance_seed(seed, key)
    r, a, s = draw(frame_state(low, high, frame), pair)
    radius = sqrt(-2 * log((r + 0.5) * RADIUS_STEP)), negated if s is negative
    angle = (a - ANGLE_CENTRE) * ANGLE_STEP
    noise[2 * pair], noise[2 * pair + 1] = radius * cos(angle), radius * sin(angle)
"""

import hashlib
import math
from typing import Any

# Any int32 array type that wraps around and shifts arithmetically: NumPy's, torch's, or the CPU
# kernel's. They share these operators, but no base class.
Int32s = Any

# The hash's bits: a sign, 20 for the radius, which reaches 5.4 deviations, and 11 for the angle.
RADIUS_STEP = 2.0**-20
ANGLE_STEP = math.pi / 2**11
ANGLE_CENTRE = 1023.5

# Odd constants that mix well, as signed 32-bit numbers.
STRIDE = -1640531527
MIX_1 = 2146121005
MIX_2 = -2073254261


def utterance_seed(seed: int, key: str) -> int:
    """A hash of the seed and the key, as a signed 64-bit number."""
    digest = hashlib.blake2b(f"{seed} {key}".encode(errors="surrogateescape"), digest_size=8)
    return int.from_bytes(digest.digest(), "little", signed=True)


def frame_state(low: Int32s, high: Int32s, frame: Int32s) -> tuple[Int32s, Int32s]:
    """What all pairs of a frame share, from the halves of the utterance's seed."""
    return _mix(low + frame * STRIDE, high), _mix(high + frame * STRIDE, low ^ STRIDE)


def draw(state: tuple[Int32s, Int32s], pair: Int32s) -> tuple[Int32s, Int32s, Int32s]:
    """The integers for the radius, the angle and the sign of samples 2 * pair and 2 * pair + 1."""
    start, salt = state
    bits = _mix(start + pair * STRIDE, salt)
    return (bits >> 11) & 0xFFFFF, bits & 0x7FF, bits


def _mix(start: Int32s, salt: Int32s) -> Int32s:
    # The masks turn arithmetic shifts into logical ones.
    bits = (start ^ ((start >> 16) & 0xFFFF)) * MIX_1 ^ salt
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * MIX_2
    return bits ^ ((bits >> 16) & 0xFFFF)
