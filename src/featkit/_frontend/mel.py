"""Triangular mel filters, in float64: Kaldi's, HTK's and Slaney's, with Kaldi's VTLN warp.

The corners of the triangles are equally spaced on a mel scale. Kaldi's triangles are straight
lines in mel, and those of the others are straight lines in Hz.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from featkit import _limits as limits
from featkit._engines.plan import MelFilter
from featkit._frontend.options import MelOptions
from featkit._options.declare import OptionError

_Doubles = NDArray[np.float64]

_SLANEY_LOG_STEP = math.log(6.4) / 27  # above 1 kHz, for each mel
_SLANEY_MEL_AT_1_KHZ = 15


def mel_filters(
    options: MelOptions, rate: int, fft_length: int, *, equal_loudness: bool = False
) -> list[MelFilter]:
    """The filter bank for an FFT of audio at this rate.

    With `equal_loudness`, as for PLP, each filter is weighted by Hermansky's curve at its centre.
    """
    low, high = _band_edges(options, rate)
    if options.mel_scale == "slaney":
        to_mel, to_hertz = _hertz_to_slaney_mel, _slaney_mel_to_hertz
    else:
        to_mel, to_hertz = _hertz_to_mel, _mel_to_hertz

    # Filter i rises from corner i to corner i + 1, and falls to corner i + 2.
    corners = np.linspace(to_mel(low), to_mel(high), options.num_mel_bins + 2)
    if options.vtln_warp != 1:
        corners = to_mel(_vtln_warp(to_hertz(corners), options, low, high, rate / 2))

    heights = np.ones(options.num_mel_bins)
    if options.mel_norm == "slaney":  # Every triangle has an area of 1.
        heights = 2 / (to_hertz(corners[2:]) - to_hertz(corners[:-2]))
    if equal_loudness:
        square = to_hertz(corners[1:-1]) ** 2
        heights *= (square / (square + 1.6e5)) ** 2 * (square + 1.44e6) / (square + 9.61e6)

    # Bring the FFT's bins and the corners to the scale on which the sides are straight.
    bins = np.arange(fft_length // 2 + 1) * rate / fft_length
    if options.mel_scale == "kaldi":
        bins = to_mel(bins[:-1])  # Kaldi never uses the bin at Nyquist.
    else:
        corners = to_hertz(corners)

    # A bin on a filter's very edge has no weight, whichever way the two were rounded.
    starts = np.searchsorted(bins, corners[:-2] + 1e-9).tolist()
    stops = np.searchsorted(bins, corners[2:] - 1e-9).tolist()
    return [
        MelFilter(start, np.interp(bins[start:stop], corners[i : i + 3], (0, heights[i], 0)))
        for i, (start, stop) in enumerate(zip(starts, stops, strict=True))
    ]


def _band_edges(options: MelOptions, rate: int) -> tuple[float, float]:
    """The lowest and the highest frequency of the filters, in Hz."""
    nyquist = rate / 2
    low = options.low_freq
    high = options.high_freq if options.high_freq > 0 else nyquist + options.high_freq
    # Other libraries let the filters run on past the end of the spectrum.
    highest = nyquist if options.mel_scale == "kaldi" else limits.HIGHEST_RATE
    if not (low < min(high, nyquist) and high <= highest):
        raise OptionError(
            f"the filters would span {low:g} to {high:g} Hz, "
            f"but audio at {rate} Hz holds 0 to {nyquist:g} Hz",
            "Change --low-freq or --high-freq.",
            ["high_freq", "low_freq", "sample_frequency"],
        )
    return low, high


def _vtln_warp(
    hertz: _Doubles, options: MelOptions, low: float, high: float, nyquist: float
) -> _Doubles:
    """Three straight lines: the ends of the band stay, and the middle is divided by the factor."""
    factor = options.vtln_warp
    vtln_high = options.vtln_high + (nyquist if options.vtln_high < 0 else 0)
    low_knee = options.vtln_low * max(1, factor)
    high_knee = vtln_high * min(1, factor)
    if not (low < options.vtln_low and low_knee < high_knee and vtln_high < high):
        raise OptionError(
            f"a warp of {factor:g} with knees at {options.vtln_low:g} and {vtln_high:g} Hz "
            f"does not fit between {low:g} and {high:g} Hz",
            "Put --vtln-low and --vtln-high, in this order, between --low-freq and --high-freq.",
            ["vtln_low", "vtln_high", "vtln_warp", "low_freq", "high_freq"],
        )
    warped = low, low_knee / factor, high_knee / factor, high
    return np.interp(hertz, (low, low_knee, high_knee, high), warped)


def _hertz_to_mel(hertz: ArrayLike) -> _Doubles:
    """The scale of Kaldi and HTK."""
    return 1127 * np.log1p(np.asarray(hertz, np.float64) / 700)


def _mel_to_hertz(mel: _Doubles) -> _Doubles:
    return 700 * np.expm1(mel / 1127)


def _hertz_to_slaney_mel(hertz: ArrayLike) -> _Doubles:
    """The scale of Slaney and librosa: linear up to 1 kHz, and logarithmic above."""
    kilohertz = np.asarray(hertz, np.float64) / 1000
    above = _SLANEY_MEL_AT_1_KHZ + np.log(np.maximum(kilohertz, 1)) / _SLANEY_LOG_STEP
    return np.where(kilohertz < 1, _SLANEY_MEL_AT_1_KHZ * kilohertz, above)


def _slaney_mel_to_hertz(mel: _Doubles) -> _Doubles:
    above = np.exp((mel - _SLANEY_MEL_AT_1_KHZ) * _SLANEY_LOG_STEP)
    return 1000 * np.where(mel < _SLANEY_MEL_AT_1_KHZ, mel / _SLANEY_MEL_AT_1_KHZ, above)
