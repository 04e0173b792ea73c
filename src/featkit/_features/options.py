"""The feature options, with Kaldi's names and meanings, and the presets."""

from collections.abc import Mapping
from dataclasses import dataclass

from featkit import _limits as limits
from featkit._options.declare import OptionError, Options, option, unknown_option

INT16_SCALE = 32768.0
LOWEST_WARP, HIGHEST_WARP = 0.1, 10.0
BACKENDS = ("auto", "cpu", "triton", "torch", "torchaudio")
ON_THE_CPU = ("cpu", "numba")  # The second is its former name.
WINDOWS = ("povey", "hamming", "hanning", "rectangular", "sine", "blackman")


@dataclass(frozen=True, kw_only=True)
class FrameOptions(Options):
    """Frames"""

    sample_frequency: int | None = option(
        None,
        "Sample rate in Hz that the audio must have, or is resampled to; auto is each file's own.",
        low=limits.LOWEST_RATE,
        high=limits.HIGHEST_RATE,
    )
    allow_downsample: bool = option(False, "Resample audio whose rate is above --sample-frequency.")
    allow_upsample: bool = option(False, "Resample audio whose rate is below --sample-frequency.")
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


def _mel_bins(default: int) -> int:
    return option(default, "Number of triangular filters.", low=3, high=limits.MEL_BINS)


@dataclass(frozen=True, kw_only=True)
class MelOptions(Options):
    """Mel filters"""

    num_mel_bins: int = _mel_bins(80)
    low_freq: float = option(20.0, "Lower edge of the filters, in Hz.", low=0)
    high_freq: float = option(0.0, "Upper edge, in Hz. Zero or less counts from Nyquist.")
    vtln_warp: float = option(1.0, "VTLN warp factor.", low=LOWEST_WARP, high=HIGHEST_WARP)
    vtln_low: float = option(100.0, "Lower knee of the VTLN warp, in Hz.")
    vtln_high: float = option(-500.0, "Upper knee, in Hz. Less than zero counts from Nyquist.")


@dataclass(frozen=True, kw_only=True)
class _SharedColumns(Options):
    raw_energy: bool = option(True, "Measure energy before pre-emphasis and the window.")
    energy_floor: float = option(0.0, "Least energy, before the logarithm.", high=1e30)
    htk_compat: bool = option(False, "Put the energy, or the zeroth cepstrum, in the last column.")
    subtract_mean: bool = option(False, "Subtract each column's mean over the utterance.")


@dataclass(frozen=True, kw_only=True)
class _FbankColumns(_SharedColumns):
    """Values"""

    use_energy: bool = option(False, "Add a first column with the frame's log energy.")
    use_power: bool = option(True, "Filter the power spectrum. If false, the magnitudes.")
    use_log_fbank: bool = option(True, "Take the logarithm of the filters' sums.")


@dataclass(frozen=True, kw_only=True)
class _MfccFilters(MelOptions):
    """Mel filters"""

    num_mel_bins: int = _mel_bins(23)


@dataclass(frozen=True, kw_only=True)
class _MfccColumns(_SharedColumns):
    """Values"""

    use_energy: bool = option(True, "Put the frame's log energy in place of the zeroth cepstrum.")
    num_ceps: int = option(13, "Number of cepstra, the zeroth included.", low=1)
    cepstral_lifter: float = option(
        22.0, "How much the higher cepstra are scaled up; 0 for not at all.", low=-1e6, high=1e6
    )


# The bases of these two, from the last to the first, are the headings of --help.
@dataclass(frozen=True, kw_only=True)
class FbankOptions(_FbankColumns, MelOptions, FrameOptions):
    name = "fbank"

    @property
    def columns(self) -> int:
        return self.num_mel_bins + self.use_energy


@dataclass(frozen=True, kw_only=True)
class MfccOptions(_MfccColumns, _MfccFilters, FrameOptions):
    name = "mfcc"
    use_power = use_log_fbank = True

    @property
    def columns(self) -> int:
        return self.num_ceps

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_ceps > self.num_mel_bins:
            raise OptionError(
                f"{self.num_mel_bins} mel bins do not give {self.num_ceps} cepstra",
                "Lower --num-ceps, or raise --num-mel-bins.",
                ["num_ceps", "num_mel_bins"],
            )


FeatureOptions = FbankOptions | MfccOptions
KINDS: dict[str, type[FeatureOptions]] = {"fbank": FbankOptions, "mfcc": MfccOptions}

PRESETS: dict[str, dict[str, object]] = {
    "featkit": {},
    "kaldi": {"num_mel_bins": 23, "dither": 1.0, "sample_frequency": 16000},
    "wenet": {},  # It differs only in how it cuts segments: see _run/settings.py.
    "lhotse": {
        "sample_frequency": 16000,
        "sample_scale": 1.0,
        "snip_edges": False,
        "high_freq": -400.0,
        "energy_floor": 1e-10,
        "use_energy": False,
    },
}


def feature_options(kind: str, preset: str, values: Mapping[str, object]) -> FeatureOptions:
    """The preset, with `values` on top."""
    if preset not in PRESETS:
        raise OptionError(f"there is no preset '{preset}'", f"Use one of {', '.join(PRESETS)}.")
    known = KINDS[kind].fields()
    for name in values.keys() - known:
        raise unknown_option(name, known)
    return KINDS[kind](**{**PRESETS[preset], **values})  # type: ignore[arg-type]
