"""The sizes of a frame in samples, from options that may give them in milliseconds.

A spectrogram's number of columns depends on these sizes, so the options themselves need them, and
this module does without NumPy.
"""

import struct
from typing import Protocol

from featkit import _limits as limits
from featkit._options.declare import OptionError


class FrameSizeOptions(Protocol):
    """The options that decide the sizes. A size in samples beats one in time, unless it is 0."""

    @property
    def frame_length(self) -> float: ...
    @property
    def frame_shift(self) -> float: ...
    @property
    def win_length(self) -> int: ...
    @property
    def hop_length(self) -> int: ...
    @property
    def n_fft(self) -> int: ...
    @property
    def round_to_power_of_two(self) -> bool: ...


def samples_per_frame(options: FrameSizeOptions, rate: int) -> int:
    length = options.win_length or _to_samples(options.frame_length, rate)
    if not 2 <= length <= limits.FRAME_SAMPLES:
        raise OptionError(
            f"a frame of {options.frame_length:g} ms is {length} samples at {rate} Hz, "
            f"and must be 2 to {limits.FRAME_SAMPLES}",
            "Change --frame-length, which is in milliseconds.",
            ["frame_length", "sample_frequency"],
        )
    return length


def samples_per_shift(options: FrameSizeOptions, rate: int) -> int:
    shift = options.hop_length or _to_samples(options.frame_shift, rate)
    if shift < 1:
        raise OptionError(
            f"a shift of {options.frame_shift:g} ms is less than a sample at {rate} Hz",
            "Change --frame-shift, which is in milliseconds.",
            ["frame_shift", "sample_frequency"],
        )
    return shift


def fft_length(options: FrameSizeOptions, rate: int) -> int:
    """The number of points to which a frame is padded with zeros. It is always even."""
    length = samples_per_frame(options, rate)
    if options.n_fft:
        if options.n_fft < length or options.n_fft % 2:
            raise OptionError(
                f"--n-fft must be even and at least a frame, {length} samples at {rate} Hz",
                "Change it, or --win-length.",
                ["n_fft", "win_length", "frame_length"],
            )
        return options.n_fft
    if options.round_to_power_of_two:
        return 1 << (length - 1).bit_length()
    if length % 2:
        raise OptionError(
            f"a frame is {length} samples at {rate} Hz, and Kaldi's FFT has no odd lengths",
            "Change --frame-length, or use --round-to-power-of-two=true.",
            ["round_to_power_of_two", "frame_length"],
        )
    return length


def _to_samples(milliseconds: float, rate: int) -> int:
    # Kaldi holds the option in float32 and truncates. At 22,050 Hz a minute then has 6,012 frames.
    (as_float32,) = struct.unpack("f", struct.pack("f", milliseconds))
    return int(rate * 0.001 * as_float32)
