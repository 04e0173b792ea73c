"""Triangular mel filters, in float64."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from featkit import _limits as limits
from featkit._frontend.options import MelOptions
from featkit._options.declare import OptionError

_SLANEY_STEP = math.log(6.4) / 27


class MelFilter(NamedTuple):
    first_bin: int
    weights: NDArray[np.float64]  # empty if the filter falls between two FFT bins


def _mel(hertz: ArrayLike) -> NDArray[np.float64]:
    return 1127 * np.log1p(np.asarray(hertz, np.float64) / 700)


def _hertz(mel: NDArray[np.float64]) -> NDArray[np.float64]:
    return 700 * np.expm1(mel / 1127)


def _slaney_mel(hertz: ArrayLike) -> NDArray[np.float64]:
    """Linear up to 1 kHz, and logarithmic above."""
    kilohertz = np.asarray(hertz, np.float64) / 1000
    above = 15 + np.log(np.maximum(kilohertz, 1)) / _SLANEY_STEP
    return np.where(kilohertz < 1, 15 * kilohertz, above)


def _slaney_hertz(mel: NDArray[np.float64]) -> NDArray[np.float64]:
    return 1000 * np.where(mel < 15, mel / 15, np.exp((mel - 15) * _SLANEY_STEP))


def mel_filters(
    options: MelOptions, rate: int, fft_length: int, *, as_heard: bool = False
) -> list[MelFilter]:
    """`as_heard`, each has the height of Hermansky's curve of equal loudness at its centre."""
    nyquist, is_kaldi = rate / 2, options.mel_scale == "kaldi"
    low = options.low_freq
    high = options.high_freq if options.high_freq > 0 else nyquist + options.high_freq
    # Other libraries let the filters run on past the end of the spectrum.
    if not (low < min(high, nyquist) and high <= (nyquist if is_kaldi else limits.HIGHEST_RATE)):
        raise OptionError(
            f"the filters would span {low:g} to {high:g} Hz, "
            f"but audio at {rate} Hz holds 0 to {nyquist:g} Hz",
            "Change --low-freq or --high-freq.",
            ["high_freq", "low_freq", "sample_frequency"],
        )
    mel, hertz = (_slaney_mel, _slaney_hertz) if options.mel_scale == "slaney" else (_mel, _hertz)
    edges = np.linspace(mel(low), mel(high), options.num_mel_bins + 2)
    if options.vtln_warp != 1:
        edges = mel(_warp(hertz(edges), options, low, high, nyquist))
    widths = hertz(edges[2:]) - hertz(edges[:-2])
    heights = 2 / widths if options.mel_norm == "slaney" else np.ones(len(widths))
    if as_heard:
        square = hertz(edges[1:-1]) ** 2
        heights *= (square / (square + 1.6e5)) ** 2 * (square + 1.44e6) / (square + 9.61e6)

    bins = np.arange(fft_length // 2 + 1) * rate / fft_length
    # Kaldi never uses the bin at Nyquist.
    bins, edges = (mel(bins[:-1]), edges) if is_kaldi else (bins, hertz(edges))
    # A bin on a filter's very edge has no weight, whichever way the two were rounded.
    starts = np.searchsorted(bins, edges[:-2] + 1e-9).tolist()
    stops = np.searchsorted(bins, edges[2:] - 1e-9).tolist()
    return [
        MelFilter(start, np.interp(bins[start:stop], edges[i : i + 3], (0, heights[i], 0)))
        for i, (start, stop) in enumerate(zip(starts, stops, strict=True))
    ]


def _warp(
    hertz: NDArray[np.float64], options: MelOptions, low: float, high: float, nyquist: float
) -> NDArray[np.float64]:
    """Three straight lines: the ends of the band stay, and the middle is divided by the factor."""
    factor = options.vtln_warp
    vtln_high = options.vtln_high + (nyquist if options.vtln_high < 0 else 0)
    knees = options.vtln_low * max(1, factor), vtln_high * min(1, factor)
    if not (low < options.vtln_low and knees[0] < knees[1] and vtln_high < high):
        raise OptionError(
            f"a warp of {factor:g} with knees at {options.vtln_low:g} and {vtln_high:g} Hz "
            f"does not fit between {low:g} and {high:g} Hz",
            "Put --vtln-low and --vtln-high, in this order, between --low-freq and --high-freq.",
            ["vtln_low", "vtln_high", "vtln_warp", "low_freq", "high_freq"],
        )
    return np.interp(hertz, (low, *knees, high), (low, knees[0] / factor, knees[1] / factor, high))
