"""The options that front ends share, with Kaldi's names and meanings wherever Kaldi has them."""

import math
from typing import Any, TypeVar

from featkit import _limits as limits
from featkit._options.declare import NumberList, Options, TextList, option, option_group

T = TypeVar("T")

INT16_SCALE = 32768.0
EPSILON = 2.0**-23  # Kaldi's floor under every logarithm
LEAST_FLOOR = 1e-37  # near the least normal float32
LOG_SCALES = {"e": 1.0, "10": 1 / math.log(10), "dB": 10 / math.log(10)}
LOWEST_WARP, HIGHEST_WARP = 0.1, 10.0
BACKENDS = ("auto", "cpu", "triton", "torch", "torchaudio")
WINDOWS = ("povey", "hamming", "hanning", "rectangular", "sine", "blackman")
# For audio with several channels and no --channel. ESPnet takes the peak of all of them.
PEAK_NEEDS_ONE_CHANNEL = "but --normalize-peak can measure only the one that is used"
CHOOSE_CHANNEL_HINT = "Choose it with --channel 0, or use their mean with --channel mix."
# The programs of then/programs.py with their arguments, for what may not import NumPy.
STEP_USAGES = (
    *("add-deltas", "splice-feats", "apply-cmvn STATS", "apply-cmvn-sliding"),
    *("transform-feats MATRIX", "subsample-feats", "select-feats COLUMNS"),
    *("select-voiced-frames [VAD]", "process-kaldi-pitch-feats"),
)


def beyond_kaldi(default: T, help: str, **rules: Any) -> T:
    """A printed config has it only if it is set, and in plain view: Kaldi had better refuse such a
    config than compute other features from it."""
    return option(default, help, if_set=True, **rules)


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


def _in_samples(what: str) -> int:
    return beyond_kaldi(0, f"{what} 0 leaves it to that.", low=0, high=10**9)


@option_group
class ModelFrameOptions(Options):
    """Frames of other models"""

    win_length: int = _in_samples("--frame-length in samples.")
    hop_length: int = _in_samples("--frame-shift in samples.")
    n_fft: int = _in_samples("Points of the FFT, in place of --round-to-power-of-two.")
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


def mel_bins(default: int) -> int:
    return option(default, "Number of triangular filters.", low=3, high=limits.MEL_BINS)


@option_group
class MelOptions(Options):
    """Mel filters"""

    num_mel_bins: int = mel_bins(80)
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


@option_group
class LogOptions(Options):
    """Logarithm"""

    power_offset: float = beyond_kaldi(0.0, "Added to the power spectrum.", low=0, high=1e30)
    log_offset: float = beyond_kaldi(0.0, "Added to the filters' sums.", low=0, high=1e30)
    log_floor: float = beyond_kaldi(EPSILON, "The least sum after that.", low=0, high=1e30)
    log_base: str = beyond_kaldi("e", "dB is ten times base 10.", choices=tuple(LOG_SCALES))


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


@option_group
class ThenOptions(Options):
    """Kaldi's steps"""

    then: TextList = beyond_kaldi(
        (),
        "Follow with a step that has the name and options of Kaldi's program: "
        f"{', '.join(STEP_USAGES[:-1])} or {STEP_USAGES[-1]}. May be repeated.",
        metavar="'PROGRAM OPTIONS'",
    )
