"""The functions that processors lack."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial
from numpy.typing import NDArray

from featkit._jit.values import F32, I32, Value


def _horner(coefficients: Sequence[float], x: Value) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.mul_add(x, coefficient)
    return total


def _fit(
    function: Callable[[NDArray[np.float64]], NDArray[np.float64]],
    degree: int,
    domain: tuple[float, float],
) -> Callable[[Value], Value]:
    series = Chebyshev.interpolate(function, degree, domain).convert(kind=Polynomial)

    def evaluate(x: Value) -> Value:
        # Even and odd powers apart: one long chain of multiplications would leave the core idle.
        even, odd = (_horner(series.coef[first::2].tolist(), x * x) for first in (0, 1))
        return odd.mul_add(x, even)

    return evaluate


_ROOT_HALF = math.sqrt(0.5)
_log1p_over_x = _fit(lambda x: np.log1p(x) / x, 6, (_ROOT_HALF - 1, 2 * _ROOT_HALF - 1))
_exp2 = _fit(np.exp2, 6, (-0.5, 0.5))
_sin_over_x = _fit(lambda x2: np.sin(np.sqrt(x2)) / np.sqrt(x2), 3, (0, math.pi**2 / 4))
_cos = _fit(lambda x2: np.cos(np.sqrt(x2)), 3, (0, math.pi**2 / 4))


def log(x: Value) -> Value:
    """The natural logarithm of positive, normal floats, to within 1e-7 before rounding."""
    bits = x.bits_as(I32)
    # Split into a power of two and a mantissa between sqrt(1/2) and sqrt(2).
    exponent = (bits - int(np.float32(_ROOT_HALF).view(np.int32))) & -(1 << 23)
    near_zero = (bits - exponent).bits_as(F32) - 1
    return exponent.to(F32).mul_add(math.log(2) / (1 << 23), near_zero * _log1p_over_x(near_zero))


def exp(x: Value) -> Value:
    """Where the result is a normal float."""
    twos, rounder = x * (1 / math.log(2)), 1.5 * 2**23
    rounded = twos + rounder  # Its lowest bits are now the nearest whole number.
    return (_exp2(twos - (rounded - rounder)).bits_as(I32) + (rounded.bits_as(I32) << 23)).bits_as(
        F32
    )


def cos_sin(angle: Value) -> tuple[Value, Value]:
    """For angles within ±π/2, to within 1e-5."""
    square = angle * angle
    return _cos(square), angle * _sin_over_x(square)
