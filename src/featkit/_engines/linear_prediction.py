"""The last stage of PLP: from an autocorrelation to the cepstra of its linear prediction."""

from collections.abc import Callable, Sequence
from typing import Any

from featkit._engines.constants import LEAST_FLOOR

# One number for each frame: a torch tensor, or a value in the CPU kernel. They share their
# arithmetic operators, but no base class.
PerFrame = Any
AtLeast = Callable[[PerFrame, float], PerFrame]

# As in Kaldi, one more order leaves at least this share of the prediction error.
_LEAST_ERROR_SHARE = 1e-5


def lpc_cepstra(
    autocorrelation: Sequence[PerFrame],
    gains: Sequence[float],
    at_least: AtLeast,
    log: Callable[[PerFrame], PerFrame],
) -> list[PerFrame]:
    """One cepstrum for each gain, times that gain. `at_least` and `log` are the engine's.

    The zeroth cepstrum is the logarithm of the prediction error, but never below zero.
    """
    coefficients, error = _levinson_durbin(autocorrelation, at_least)
    cepstra = [at_least(log(error), 0)]
    for order, total in enumerate(coefficients[: len(gains) - 1], 1):
        for lower in range(1, order):
            total = total + cepstra[lower] * coefficients[order - lower - 1] * (lower / order)
        cepstra.append(total)
    return [cepstrum * gain for cepstrum, gain in zip(cepstra, gains, strict=True)]


def _levinson_durbin(
    autocorrelation: Sequence[PerFrame], at_least: AtLeast
) -> tuple[list[PerFrame], PerFrame]:
    """The coefficients of the prediction, and the error that it leaves."""
    error = autocorrelation[0]
    coefficients: list[PerFrame] = []
    for order in range(1, len(autocorrelation)):
        residual = autocorrelation[order]
        for lag, coefficient in enumerate(coefficients, 1):
            residual = residual - coefficient * autocorrelation[order - lag]
        reflection = residual / error
        share_left = at_least(1 - reflection * reflection, _LEAST_ERROR_SHARE)
        error = at_least(error * share_left, LEAST_FLOOR)
        pairs = zip(coefficients, reversed(coefficients), strict=True)
        coefficients = [forward - reflection * backward for forward, backward in pairs]
        coefficients.append(reflection)
    return coefficients, error
