"""Dither as a pure function of (seed, key, frame, sample).

Every back end that we write draws the same noise, in any order and in any batch. Each pair of
samples gets one 32-bit hash, and Box-Muller turns that into two normal values. The functions here
work on any int32 array type that wraps around and shifts arithmetically: NumPy's, torch's and the
CPU kernel's.
"""

import hashlib
import math
from typing import Any

# The hash's bits: 20 for the radius, which reaches 5.4 deviations, a sign, and 11 for the angle.
RADIUS_STEP = 2.0**-20
ANGLE_STEP = math.pi / 2**11

# Odd constants that mix well, as signed 32-bit numbers.
STRIDE = -1640531527
MIX_1 = 2146121005
MIX_2 = -2073254261


def utterance_seed(seed: int, key: str) -> int:
    """A signed 64-bit number. Its halves are `low` and `high` below."""
    digest = hashlib.blake2b(f"{seed} {key}".encode(errors="surrogateescape"), digest_size=8)
    return int.from_bytes(digest.digest(), "little", signed=True)


def _mix(start: Any, salt: Any) -> Any:
    bits = (start ^ ((start >> 16) & 0xFFFF)) * MIX_1 ^ salt
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * MIX_2
    return bits ^ ((bits >> 16) & 0xFFFF)


def frame_state(low: Any, high: Any, frame: Any) -> tuple[Any, Any]:
    return _mix(low + frame * STRIDE, high), _mix(high + frame * STRIDE, low ^ STRIDE)


def draw(state: tuple[Any, Any], pair: Any) -> tuple[Any, Any, Any]:
    """Integers (r, a, s) for samples 2 * pair and 2 * pair + 1 of a frame.

    With radius sqrt(-2 log((r + 0.5) * RADIUS_STEP)) and angle (a - 1023.5) * ANGLE_STEP, their
    noise is radius * (cos, sin) of the angle, negated if s is negative.
    """
    bits = _mix(state[0] + pair * STRIDE, state[1])
    return (bits >> 11) & 0xFFFFF, bits & 0x7FF, bits
