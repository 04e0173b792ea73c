"""The kinds of front end. Each is frozen options, whose `groups` are the headings of --help."""

import functools
from typing import TYPE_CHECKING, Any, ClassVar

from featkit import _limits as limits
from featkit._frontend.options import (
    INT16_SCALE,
    FrameOptions,
    LogOptions,
    MelOptions,
    ModelFrameOptions,
    RateOptions,
    ThenOptions,
    UtteranceStepOptions,
    WithPitchOptions,
    mel_bins,
)
from featkit._frontend.pitch.options import (
    OnlinePitchOptions,
    PitchTrackerOptions,
    ProcessPitchOptions,
)
from featkit._options.declare import OptionError, Options, as_flag, option, option_group

if TYPE_CHECKING:
    from featkit._frontend.steps.parsing import ParsedStep


@option_group
class _Kind(ThenOptions):
    name: ClassVar[str]
    groups: ClassVar[tuple[type[Options], ...]]
    kaldi_lacks: ClassVar[tuple[str, ...]] = ()  # of the options that its fbank program has

    @property
    def links(self) -> "tuple[ParsedStep, ...]":
        return self.then  # type: ignore[return-value]

    @property
    def columns_before_then(self) -> int:
        """Before --then."""
        raise NotImplementedError

    @property
    def starts_with_energy(self) -> bool:
        """Before --then: whether compute-vad's thresholds mean anything in the first column."""
        return False

    @property
    def frame_seconds_before_then(self) -> float:
        raise NotImplementedError

    @functools.cached_property
    def columns(self) -> int:
        return functools.reduce(
            lambda count, x: x.columns(count), self.links, self.columns_before_then
        )

    @property
    def frame_seconds(self) -> float:
        """From one row to the next. Kaldi's own rounding to whole samples is not counted."""
        return functools.reduce(
            lambda time, x: time * x.step.pace, self.links, self.frame_seconds_before_then
        )

    def _link(self) -> None:
        if self.then:
            from featkit._frontend.steps.parsing import parse_steps  # Most runs need none of it.

            object.__setattr__(self, "then", parse_steps(self.then))
        assert self.columns  # This refuses steps that do not fit.


@option_group
class _SpectralKind(_Kind, UtteranceStepOptions, ModelFrameOptions, FrameOptions):
    """What comes from each frame's Fourier transform."""

    with_pitch, pitch_options, exact_pitch_frames = False, "", False

    @property
    def frame_columns(self) -> int:
        raise NotImplementedError

    @property
    def columns_before_then(self) -> int:
        return self.frame_columns * self.stack_frames + (self.pitch.columns if self.pitch else 0)

    @property
    def frame_seconds_before_then(self) -> float:
        if self.hop_length and self.sample_frequency:
            return self.hop_length * self.stack_shift / self.sample_frequency
        return self.frame_shift * self.stack_shift / 1000

    @functools.cached_property
    def pitch(self) -> "PitchOptions | None":
        """Of --with-pitch."""
        if not self.with_pitch:
            return None
        from featkit._frontend.steps.parsing import parse_pitch_options

        shared = (*RateOptions.fields(), "frame_length", "frame_shift", "seed")
        values: dict[str, Any] = {name: getattr(self, name) for name in shared}
        values |= {"snip_edges": self.fits_frames_inside, "process": True}
        return PitchOptions(**values | parse_pitch_options(self.pitch_options))

    @property
    def starts_with_energy(self) -> bool:
        """Or with the zeroth cepstrum, which Kaldi's recipes also take for that."""
        own: Any = self
        is_kept = not (own.htk_compat or own.subtract_mean) and self.unit_variance == "none"
        return is_kept and (own.use_energy or hasattr(self, "num_ceps"))

    @property
    def fits_frames_inside(self) -> bool:
        return self.framing == "valid" or (self.framing == "kaldi" and self.snip_edges)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, in_time in (("win_length", "frame_length"), ("hop_length", "frame_shift")):
            if samples := getattr(self, name):
                if not self.sample_frequency:
                    raise OptionError(f"{as_flag(name)} needs --sample-frequency", "", [name])
                object.__setattr__(self, in_time, 1000 * samples / self.sample_frequency)
        for name in ("value_shift", "value_scale"):
            count, columns = len(getattr(self, name)), self.frame_columns * self.stack_frames
            if count not in (1, columns):
                cause = f"{as_flag(name)} has {count} numbers, for {columns} columns"
                raise OptionError(cause, "Give one, or one for each column.", [name])
        self._check_pitch()
        object.__setattr__(self, "exact_pitch_frames", self._needs_exact_pitch_frames())
        self._link()

    def _needs_exact_pitch_frames(self) -> bool:
        """The option is kept only where it may change something, since configs record it."""
        if not self.pitch:
            return False
        if self.hop_length and self.pitch.rounds_frame_shift:
            return True  # Kaldi has no --hop-length, so there is no drift of Kaldi's to follow.
        return self.exact_pitch_frames

    def _check_pitch(self) -> None:
        if self.pitch_options and not self.pitch:
            raise OptionError("options for pitch need --with-pitch", "", ["pitch_options"])
        if self.pitch and (self.pad_to or self.stack_shift > 1):
            cause = "pitch would not have the frames of --pad-to or --stack-shift"
            raise OptionError(cause, "Drop those, or --with-pitch.", ["with_pitch"])
        if self.pitch and self.pitch.frame_shift != self.frame_shift:
            cause = f"the pitch's frames would be {self.pitch.frame_shift:g} ms apart, and the "
            cause += f"features' {self.frame_shift:g}"
            raise OptionError(cause, "Give both one --frame-shift.", ["pitch_options"])


@option_group
class _Energy(Options):
    """Values"""

    raw_energy: bool = option(True, "Measure energy before pre-emphasis and the window.")
    energy_floor: float = option(0.0, "Least energy, before the logarithm.", high=1e30)


def _subtract_mean() -> bool:
    return option(False, "Subtract each column's mean over the utterance.")


@option_group
class _MelColumns(_Energy):
    """Values"""

    htk_compat: bool = option(False, "Put the energy, or the zeroth cepstrum, in the last column.")
    subtract_mean: bool = _subtract_mean()


@option_group
class _FbankColumns(_MelColumns):
    """Values"""

    use_energy: bool = option(False, "Add a first column with the frame's log energy.")
    use_power: bool = option(True, "Filter the power spectrum. If false, the magnitudes.")
    use_log_fbank: bool = option(True, "Take the logarithm of the filters' sums.")


_LATER = ModelFrameOptions, LogOptions, UtteranceStepOptions


@option_group
class FbankOptions(WithPitchOptions, _FbankColumns, MelOptions, LogOptions, _SpectralKind):
    name = "fbank"
    groups = FrameOptions, MelOptions, _FbankColumns, WithPitchOptions, ThenOptions, *_LATER

    @property
    def frame_columns(self) -> int:
        return self.num_mel_bins + self.use_energy


@option_group
class _CepstralFilters(MelOptions):
    """Mel filters"""

    num_mel_bins: int = mel_bins(23)


@option_group
class _Cepstra(_MelColumns):
    """Values"""

    use_energy: bool = option(True, "Put the frame's log energy in place of the zeroth cepstrum.")
    num_ceps: int = option(13, "Number of cepstra, the zeroth included.", low=1)
    cepstral_lifter: float = option(
        22.0, "How much the higher cepstra are scaled up; 0 for not at all.", low=-1e6, high=1e6
    )


@option_group
class _CepstralKind(WithPitchOptions, _Cepstra, _CepstralFilters, _SpectralKind):
    use_power = use_log_fbank = True

    @property
    def frame_columns(self) -> int:
        return self.num_ceps

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < abs(self.cepstral_lifter) < 1e-6:
            cause = "--cepstral-lifter is too small to divide by"
            raise OptionError(cause, "Use 0 for none.", ["cepstral_lifter"])
        if self.dynamic_range:
            raise OptionError("cepstra have no --dynamic-range", "Drop it.", ["dynamic_range"])


@option_group
class MfccOptions(LogOptions, _CepstralKind):
    name = "mfcc"
    groups = FrameOptions, _CepstralFilters, _Cepstra, WithPitchOptions, ThenOptions, *_LATER

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_ceps > self.num_mel_bins:
            raise OptionError(
                f"{self.num_mel_bins} mel bins do not give {self.num_ceps} cepstra",
                "Lower --num-ceps, or raise --num-mel-bins.",
                ["num_ceps", "num_mel_bins"],
            )


@option_group
class _Prediction(_Cepstra):
    """Values"""

    lpc_order: int = option(12, "Order of the linear prediction.", low=1, high=64)
    compress_factor: float = option(0.33333, "The power that gives loudness.", low=0.01, high=1)
    cepstral_scale: float = option(1.0, "Multiplies the cepstra.", low=-1e15, high=1e15)


@option_group
class PlpOptions(_Prediction, _CepstralKind):
    name = "plp"
    groups = (
        *(FrameOptions, _CepstralFilters, _Prediction, WithPitchOptions, ThenOptions),
        *(ModelFrameOptions, UtteranceStepOptions),
    )
    power_offset = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_ceps > self.lpc_order + 1:
            raise OptionError(
                f"a prediction of order {self.lpc_order} does not give {self.num_ceps} cepstra",
                "Lower --num-ceps, or raise --lpc-order.",
                ["num_ceps", "lpc_order"],
            )
        if self.lpc_order > self.num_mel_bins + 1:
            cause = f"{self.num_mel_bins} mel bins are too few for --lpc-order {self.lpc_order}"
            raise OptionError(cause, "Raise --num-mel-bins.", ["num_mel_bins", "lpc_order"])


@option_group
class _FixedRate(FrameOptions):
    """Frames"""

    sample_frequency: int = option(
        16000,
        "Sample rate in Hz that the audio must have, or is resampled to. The number of columns "
        "depends on it.",
        low=limits.LOWEST_RATE,
        high=limits.HIGHEST_RATE,
    )


@option_group
class _SpectrogramColumns(_Energy):
    """Values"""

    return_raw_fft: bool = option(
        False, "Give the transform itself: the two real values, then real and imaginary in turn."
    )
    subtract_mean: bool = _subtract_mean()


@option_group
class SpectrogramOptions(_SpectrogramColumns, LogOptions, _FixedRate, _SpectralKind):
    name = "spectrogram"
    groups = _FixedRate, _SpectrogramColumns, ThenOptions, *_LATER
    use_power, htk_compat = True, False

    @property
    def use_energy(self) -> bool:
        """It stands in the place of the bin at 0 Hz."""
        return not self.return_raw_fft

    use_log_fbank = use_energy

    @property
    def frame_columns(self) -> int:
        from featkit._frontend.plan import fft_length  # --help does without NumPy.

        size = fft_length(self, self.sample_frequency)
        return size if self.return_raw_fft else size // 2 + 1


@option_group
class _Process(ProcessPitchOptions):
    """Processing, with --process"""

    process: bool = option(
        False,
        "Give the features of process-kaldi-pitch-feats, and not the two raw columns.",
        if_set=True,
    )


@option_group
class PitchOptions(_Kind, _Process, OnlinePitchOptions, PitchTrackerOptions, RateOptions):
    name = "pitch"
    groups = RateOptions, PitchTrackerOptions, _Process, OnlinePitchOptions, ThenOptions
    pad_to, normalize_peak, sample_scale = 0.0, 0.0, INT16_SCALE
    kaldi_lacks = (
        *("allow_downsample", "allow_upsample", "channel", "min_duration"),
        *ProcessPitchOptions.fields(),
    )

    @property
    def columns_before_then(self) -> int:
        return self.processed_columns if self.process else 2

    @property
    def frame_seconds_before_then(self) -> float:
        return self.frame_shift / 1000

    @property
    def fits_frames_inside(self) -> bool:
        return self.snip_edges

    @property
    def rounds_frame_shift(self) -> bool:
        """Whether the shift is no whole number of samples at --resample-frequency."""
        samples = self.frame_shift * self.resample_frequency / 1000
        return abs(samples - round(samples)) > 1e-9

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.rounds_frame_shift:  # It changes nothing, and Kaldi would refuse the config.
            object.__setattr__(self, "exact_pitch_frames", False)
        for name, field in () if self.process else ProcessPitchOptions.fields().items():
            if getattr(self, name) != field.default:
                raise OptionError(f"{as_flag(name)} is only for --process", "Add that.", [name])
        if self.simulate_first_pass_online and not self.frames_per_chunk:
            cause = "--simulate-first-pass-online needs --frames-per-chunk"
            raise OptionError(cause, "", ["simulate_first_pass_online"])
        self._link()


SpectralOptions = FbankOptions | MfccOptions | PlpOptions | SpectrogramOptions
FeatureOptions = SpectralOptions | PitchOptions
_ALL = FbankOptions, MfccOptions, PlpOptions, SpectrogramOptions, PitchOptions
FEATURE_KINDS: dict[str, type[FeatureOptions]] = {kind.name: kind for kind in _ALL}


def unknown_kind_error(name: object) -> OptionError:
    return OptionError(f"the features must be one of {', '.join(FEATURE_KINDS)}, not '{name}'")
