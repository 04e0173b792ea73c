"""The groups of options that several kinds of features share. `kinds.py` combines them.

Wherever Kaldi has an option, featkit's has the same name and meaning. The others describe the
front ends of models such as Whisper. The docstring of each group is its heading in `--help`.

To add an option, add a field here or in `kinds.py`. That gives it a flag, a keyword, a line in
configs and a place in the records of outputs. Then use it in `plan.py` if it changes what an engine
does to a frame, or else make it a step in `spectral.py`.
"""

import math
from typing import Any, TypeVar

from featkit import _limits as limits
from featkit._engines.constants import EPSILON, INT16_SCALE
from featkit._frontend.steps.options import STEP_USAGES
from featkit._options.declare import NumberList, Options, TextList, option, option_group

T = TypeVar("T")

# For each --log-base, what the natural logarithm is multiplied by.
LOG_SCALES = {"e": 1.0, "10": 1 / math.log(10), "dB": 10 / math.log(10)}
LOWEST_WARP, HIGHEST_WARP = 0.1, 10.0
WINDOWS = ("povey", "hamming", "hanning", "rectangular", "sine", "blackman")

# The error for --normalize-peak on audio with several channels and no --channel. ESPnet would take
# the peak of all channels, so any silent choice would give other values than ESPnet's.
PEAK_NEEDS_ONE_CHANNEL = "but --normalize-peak can measure only the one that is used"
CHOOSE_CHANNEL_HINT = "Choose it with --channel 0, or use their mean with --channel mix."


def beyond_kaldi(default: T, help: str, **rules: Any) -> T:
    """Declare an option for features that Kaldi cannot compute.

    A printed config has it only if it is set, and then not in a comment. Kaldi will refuse such a
    config, which is better than computing other features from it.
    """
    return option(default, help, if_set=True, **rules)


# The sample rate, which is all that pitch shares with the spectral features.
@option_group
class RateOptions(Options):
    """Frames"""

    sample_frequency: int | None = option(
        None,
        "Sample rate in Hz that the audio must have, or is resampled to; auto is each file's own.",
        low=limits.LOWEST_RATE,
        high=limits.HIGHEST_RATE,
    )
    allow_downsample: bool = option(False, "Resample audio whose rate is above --sample-frequency.")
    allow_upsample: bool = option(False, "Resample audio whose rate is below --sample-frequency.")
    resampler: str = option(
        "kaldi",
        "kaldi, or soxr, the sharper one that librosa uses.",
        choices=("kaldi", "soxr"),
        in_kaldi=False,
        if_set=True,
    )


# Kaldi's FrameExtractionOptions: how audio is cut into frames, and what happens before the FFT.
@option_group
class FrameOptions(RateOptions):
    """Frames"""

    sample_scale: float = option(
        INT16_SCALE,
        "The value of a full-scale sample: 32768 for Kaldi, 1 for lhotse.",
        low=1e-6,
        high=2.0**31,
        in_kaldi=False,
    )
    frame_length: float = option(25.0, "Length of a frame, in milliseconds.", low=0, high=1e6)
    frame_shift: float = option(10.0, "Step between frames, in milliseconds.", low=0, high=1e6)
    snip_edges: bool = option(
        True, "Keep only frames that fit in the audio. If false, mirror the audio at its ends."
    )
    dither: float = option(
        0.0, "Standard deviation of the noise added to each frame.", low=0, high=INT16_SCALE
    )
    seed: int = option(
        0,
        "Seeds the dither, together with each utterance's key.",
        low=-(2**53),
        high=2**53,
        in_kaldi=False,
    )
    remove_dc_offset: bool = option(True, "Subtract each frame's mean.")
    preemphasis_coefficient: float = option(0.97, "Pre-emphasis; 0 for none.", low=0, high=1)
    window_type: str = option("povey", "The window function.", choices=WINDOWS)
    blackman_coeff: float = option(0.42, "The constant of the Blackman window.", low=-1, high=1)
    round_to_power_of_two: bool = option(True, "Pad frames with zeros to a power of two.")


def _size_in_samples(help: str) -> int:
    return beyond_kaldi(0, f"{help} 0 leaves it to that.", low=0, high=10**9)


# The framing of torch.stft and librosa, under their names.
@option_group
class ModelFrameOptions(Options):
    """Frames of other models"""

    win_length: int = _size_in_samples("--frame-length in samples.")
    hop_length: int = _size_in_samples("--frame-shift in samples.")
    n_fft: int = _size_in_samples("Points of the FFT, in place of --round-to-power-of-two.")
    framing: str = beyond_kaldi(
        "kaldi",
        "Where frames lie: as --snip-edges says, or as in a short-time Fourier transform of audio "
        "that is extended by half an FFT, by half of an FFT less a hop, or not at all.",
        choices=("kaldi", "center", "same", "valid"),
    )
    edges: str = beyond_kaldi(
        "",
        "What lies beyond the ends. mirror repeats the last sample, and reflect does not. By "
        "default Kaldi's framing mirrors and the others reflect.",
        choices=("mirror", "reflect", "zeros"),
    )
    drop_last_frame: bool = beyond_kaldi(False, "Leave out the last frame.")
    periodic_window: bool = beyond_kaldi(False, "As torch's windows, and not symmetric.")
    preemphasis_scope: str = beyond_kaldi(
        "frame", "Pre-emphasise each frame, or the whole signal.", choices=("frame", "signal")
    )


def num_mel_bins_option(default: int) -> int:
    """Declare --num-mel-bins, whose default depends on the kind of features."""
    return option(default, "Number of triangular filters.", low=3, high=limits.MEL_BINS)


@option_group
class MelOptions(Options):
    """Mel filters"""

    num_mel_bins: int = num_mel_bins_option(80)
    low_freq: float = option(20.0, "Lower edge of the filters, in Hz.", low=0)
    high_freq: float = option(0.0, "Upper edge, in Hz. Zero or less counts from Nyquist.")
    mel_scale: str = beyond_kaldi(
        "kaldi",
        "Kaldi's triangles are linear in mel, and the others in Hz.",
        choices=("kaldi", "htk", "slaney"),
    )
    mel_norm: str = beyond_kaldi(
        "none", "none, or slaney for filters of equal area.", choices=("none", "slaney")
    )
    allow_empty_filters: bool = beyond_kaldi(False, "Do not warn of filters that cover no FFT bin.")
    vtln_warp: float = option(1.0, "VTLN warp factor.", low=LOWEST_WARP, high=HIGHEST_WARP)
    vtln_low: float = option(100.0, "Lower knee of the VTLN warp, in Hz.")
    vtln_high: float = option(-500.0, "Upper knee, in Hz. Less than zero counts from Nyquist.")


# A value is log(max(filters(power + power_offset) + log_offset, log_floor)).
@option_group
class LogOptions(Options):
    """Logarithm"""

    power_offset: float = beyond_kaldi(0.0, "Added to the power spectrum.", low=0, high=1e30)
    log_offset: float = beyond_kaldi(0.0, "Added to the filters' sums.", low=0, high=1e30)
    log_floor: float = beyond_kaldi(EPSILON, "The least sum after that.", low=0, high=1e30)
    log_base: str = beyond_kaldi("e", "dB is ten times base 10.", choices=tuple(LOG_SCALES))


# What models do to a whole utterance, before the engine or after it. Each becomes a `Step`.
@option_group
class UtteranceStepOptions(Options):
    """Steps over the utterance, in order, with --subtract-mean before --unit-variance"""

    normalize_peak: float = beyond_kaldi(
        0.0,
        "Scale the audio so that its largest sample is this share of full scale; 0 for no scaling. "
        "Audio with several channels then needs --channel.",
        low=0,
        high=1e6,
    )
    pad_to: float = beyond_kaldi(
        0.0, "Pad to so many seconds; 0 for none. Longer audio is bad, never cut.", low=0, high=3600
    )
    pad_with: str = beyond_kaldi(
        "silence",
        "silence pads the audio. zeros pads the features, just before they are stacked.",
        choices=("silence", "zeros"),
    )
    dynamic_range: float = beyond_kaldi(
        0.0, "Raise values to so much below the utterance's largest; 0 for no limit.", low=0
    )
    unit_variance: str = beyond_kaldi(
        "none",
        "Divide each column by its deviation over the utterance: of a sample, with n - 1, or of a "
        "population.",
        choices=("none", "sample", "population"),
    )
    variance_offset: float = beyond_kaldi(0.0, "Added to that variance.", low=0)
    deviation_offset: float = beyond_kaldi(0.0, "Added to that deviation.", low=0)
    stack_frames: int = beyond_kaldi(1, "Put so many frames side by side.", low=1, high=64)
    stack_shift: int = beyond_kaldi(1, "Frames from one such row to the next.", low=1, high=64)
    stack_edges: str = beyond_kaldi(
        "repeat",
        "repeat centres a row on its frame, and repeats the end frames. fill starts it there, and "
        "ends with --stack-fill.",
        choices=("repeat", "fill"),
    )
    stack_fill: float = beyond_kaldi(0.0, "The value of such missing frames.", low=-1e30, high=1e30)
    value_shift: NumberList = beyond_kaldi(
        (0.0,), "Added to the values: one number, or one for each column.", low=-1e15, high=1e15
    )
    value_scale: NumberList = beyond_kaldi((1.0,), "Then multiplies them.", low=-1e15, high=1e15)


def exact_pitch_frames() -> bool:
    """Declare --exact-pitch-frames, which both `featkit pitch` and --with-pitch have."""
    return beyond_kaldi(
        False,
        "Raise the pitch tracker's --resample-frequency until the step between frames is whole "
        "samples, so that they do not drift. Every preset but kaldi turns this on.",
    )


@option_group
class WithPitchOptions(Options):
    """Pitch"""

    with_pitch: bool = beyond_kaldi(
        False, "Add the three columns of pitch that make_fbank_pitch.sh adds."
    )
    pitch_options: str = beyond_kaldi(
        "",
        "Options of featkit pitch for them, such as '--min-f0=60 --add-raw-log-pitch'. By default "
        "their frames are those of the features.",
        metavar="TEXT",
    )
    exact_pitch_frames: bool = exact_pitch_frames()


# Every kind of features has this option, and so have `convert` and the datasets.
@option_group
class ThenOptions(Options):
    """Kaldi's steps"""

    then: TextList = beyond_kaldi(
        (),
        "Follow with a step that has the name and options of Kaldi's program: "
        f"{', '.join(STEP_USAGES[:-1])} or {STEP_USAGES[-1]}. May be repeated.",
        metavar="'PROGRAM OPTIONS'",
    )
