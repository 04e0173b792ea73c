"""From an autocorrelation to the cepstra of its linear prediction.

The values may be of any type with arithmetic: torch's, and the CPU kernel's.
"""

from collections.abc import Callable, Sequence
from typing import Any

from featkit._frontend.options import LEAST_FLOOR

_LEAST_REST = 1e-5  # of the error after one more order, as in Kaldi


def cepstra(
    autocorrelation: Sequence[Any],
    gains: Sequence[float],
    at_least: Callable[[Any, float], Any],
    log: Callable[[Any], Any],
) -> list[Any]:
    """As many as there are gains. The zeroth is the log of the error, but never below zero."""
    error, taps = autocorrelation[0], list[Any]()
    for order in range(1, len(autocorrelation)):  # Levinson and Durbin's recursion
        total = autocorrelation[order]
        for lag, tap in enumerate(taps, 1):
            total = total - tap * autocorrelation[order - lag]
        reflection = total / error
        error = at_least(error * at_least(1 - reflection * reflection, _LEAST_REST), LEAST_FLOOR)
        pairs = zip(taps, reversed(taps), strict=True)
        taps = [*(tap - reflection * mirrored for tap, mirrored in pairs), reflection]
    result = [at_least(log(error), 0)]
    for order, total in enumerate(taps[: len(gains) - 1], 1):
        for lower in range(1, order):
            total = total + result[lower] * taps[order - lower - 1] * (lower / order)
        result.append(total)
    return [value * gain for value, gain in zip(result, gains, strict=True)]
