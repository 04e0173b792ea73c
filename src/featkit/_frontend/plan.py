"""Make an engine's `Plan` from options: where the frames lie, the window, the filters and the DCT.

This is the one place where the options of fbank, MFCC, PLP and the spectrogram become numbers, so
all engines give them the same meaning. Tables are computed in float64.
"""

import functools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from featkit._engines.constants import EPSILON, LEAST_FLOOR
from featkit._engines.plan import (
    Logarithm,
    MelFilter,
    Plan,
)
from featkit._frontend.framing import fft_length, samples_per_frame, samples_per_shift
from featkit._frontend.kinds import MfccOptions, PlpOptions, SpectralOptions, SpectrogramOptions
from featkit._frontend.mel import mel_filters
from featkit._frontend.options import LOG_SCALES


class SpectralPlan(Plan):
    """The plan for these options and audio at this rate. Only the front end reads `options`."""

    def __init__(self, options: SpectralOptions, rate: int) -> None:
        self.options = options
        length = samples_per_frame(options, rate)
        fft_points = fft_length(options, rate)
        shift = samples_per_shift(options, rate)
        first_sample, count_offset = _place_frames(options, length, shift, fft_points)
        has_kaldi_framing = options.framing == "kaldi"
        emphasises_frames = options.preemphasis_scope == "frame"  # Or else a step does it.
        super().__init__(
            rate=rate,
            length=length,
            shift=shift,
            first_sample=first_sample,
            count_offset=count_offset,
            edges=options.edges or ("mirror" if has_kaldi_framing else "reflect"),
            has_kaldi_framing=has_kaldi_framing,
            snips_edges=has_kaldi_framing and options.snip_edges,
            drops_last_frame=options.drop_last_frame,
            sample_scale=options.sample_scale,
            dither=options.dither,
            seed=options.seed,
            remove_dc_offset=options.remove_dc_offset,
            preemphasis=options.preemphasis_coefficient if emphasises_frames else 0.0,
            window=_window(options, length),
            fft_length=fft_points,
            use_power=options.use_power,
            power_offset=options.power_offset,
            filters=_filters(options, rate, fft_points),
            log=_logarithm(options),
            dct=_cepstral_transform(options),
            gains=_plp_gains(options) if isinstance(options, PlpOptions) else (),
            use_energy=options.use_energy,
            raw_energy=options.raw_energy,
            energy_floor=max(options.energy_floor, EPSILON),
            columns=options.frame_columns,
            energy_last=options.htk_compat,
        )

    def warning(self) -> str:
        """What is legal about the options but probably not meant, or "" if nothing is."""
        return " ".join(self._warnings())

    def _warnings(self) -> Iterator[str]:
        options, rate = self.options, self.rate
        empty = sum(not len(weights) for _, weights in self.filters)
        if empty and not getattr(options, "allow_empty_filters", False):
            yield (
                f"{empty} of the {len(self.filters)} mel filters cover no FFT bin at {rate} Hz, "
                "so their columns are constant. Fewer bins or a longer frame would fill them."
            )
        for name, samples, flag_in_samples in [
            ("frame_length", self.length, "--win-length"),
            ("frame_shift", self.shift, "--hop-length"),
        ]:
            milliseconds = getattr(options, name)
            is_default = milliseconds == options.fields()[name].default
            lost_by_rounding = milliseconds * rate / 1000 - samples
            if not is_default and lost_by_rounding > 0.5 + 1e-9:
                yield (
                    f"{milliseconds:g} ms is {samples} samples at {rate} Hz, since Kaldi rounds "
                    f"down. For {samples + 1}, give {flag_in_samples} {samples + 1} and "
                    "--sample-frequency."
                )


# Engines keep their kernels and tables by the plan's identity, so equal options must share a plan.
make_plan = functools.lru_cache(maxsize=256)(SpectralPlan)


def _place_frames(
    options: SpectralOptions, length: int, shift: int, fft_points: int
) -> tuple[int, int]:
    """The plan's `first_sample` and `count_offset`."""
    if options.framing != "kaldi":
        # A short-time Fourier transform pads the audio on both sides, takes every FFT that fits,
        # and has the window in the middle of its FFT.
        total_padding = {"center": fft_points, "same": max(0, fft_points - shift), "valid": 0}
        padding = total_padding[options.framing] // 2
        first_sample = (fft_points - length) // 2 - padding
        count_offset = 2 * padding - fft_points + shift
    elif options.snip_edges:
        first_sample = 0
        count_offset = shift - length
    else:  # There is a frame for each shift, centred on the middle of that shift.
        first_sample = shift // 2 - length // 2
        count_offset = shift // 2
    if options.drop_last_frame:
        count_offset -= shift
    return first_sample, count_offset


def _window(options: SpectralOptions, length: int) -> NDArray[np.float64]:
    is_symmetric = not options.periodic_window
    angle = np.linspace(0, 2 * np.pi, length, endpoint=is_symmetric, dtype=np.float64)
    cosine = np.cos(angle)
    blackman = options.blackman_coeff
    windows = {
        "povey": (0.5 - 0.5 * cosine) ** 0.85,
        "hamming": 0.54 - 0.46 * cosine,
        "hanning": 0.5 - 0.5 * cosine,
        "rectangular": np.ones(length),
        "sine": np.sin(angle / 2),
        "blackman": blackman - 0.5 * cosine + (0.5 - blackman) * np.cos(2 * angle),
    }
    return np.asarray(windows[options.window_type], np.float64)


def _filters(options: SpectralOptions, rate: int, fft_points: int) -> list[MelFilter]:
    if not isinstance(options, SpectrogramOptions):
        equal_loudness = isinstance(options, PlpOptions)
        return mel_filters(options, rate, fft_points, equal_loudness=equal_loudness)
    if options.return_raw_fft:
        return []
    # One filter for each bin. As in Kaldi, the energy takes the place of the bin at 0 Hz.
    return [MelFilter(fft_bin, np.ones(1)) for fft_bin in range(1, fft_points // 2 + 1)]


def _logarithm(options: SpectralOptions) -> Logarithm | None:
    if isinstance(options, PlpOptions):  # The engine takes exp of this, which gives the power law.
        return Logarithm(0, LEAST_FLOOR, options.compress_factor)
    if not options.use_log_fbank:
        return None
    floor = max(options.log_floor, LEAST_FLOOR)
    return Logarithm(options.log_offset, floor, LOG_SCALES[options.log_base])


def _cepstral_transform(options: SpectralOptions) -> NDArray[np.float64] | None:
    if isinstance(options, MfccOptions):
        return _liftered_dct(options)
    if isinstance(options, PlpOptions):
        return _spectrum_to_autocorrelation(options)
    return None


def _liftered_dct(options: MfccOptions) -> NDArray[np.float64]:
    """(cepstra, mel bins)"""
    bins = options.num_mel_bins
    scales = np.sqrt(2 / bins) * _lifter(options)
    if not options.htk_compat:  # HTK's transform is not orthonormal.
        scales[0] /= np.sqrt(2)
    cosines = np.cos(np.pi / bins * np.outer(np.arange(options.num_ceps), np.arange(bins) + 0.5))
    return np.asarray(scales[:, None] * cosines)


def _spectrum_to_autocorrelation(options: PlpOptions) -> NDArray[np.float64]:
    """(lags, mel bins): the inverse Fourier transform of a real and even spectrum.

    As in Kaldi, the first and the last mel bin are repeated, at 0 Hz and at Nyquist.
    """
    steps = options.num_mel_bins + 1
    cosines = np.cos(np.pi / steps * np.outer(range(options.lpc_order + 1), range(steps + 1)))
    cosines[:, [1, -2]] += cosines[:, [0, -1]] / 2
    return np.asarray(cosines[:, 1:-1] / steps)


def _plp_gains(options: PlpOptions) -> tuple[float, ...]:
    return tuple((options.cepstral_scale * _lifter(options)).tolist())


def _lifter(options: MfccOptions | PlpOptions) -> NDArray[np.float64]:
    """The weight of each cepstrum. With a --cepstral-lifter of 0 they are all 1."""
    lifter = options.cepstral_lifter
    return 1 + lifter / 2 * np.sin(np.pi * np.arange(options.num_ceps) / (lifter or 1))
