"""The kinds of features: fbank, MFCC, PLP, spectrogram and pitch.

Each kind is a frozen class of options, put together from the groups in `options.py` and a few of
its own. It checks its options against each other, and knows the shape of its features without
computing any. A docstring of one or two words is a heading in `--help`.

A printed config lists the options in the order of the fields, which follows from the order of the
base classes. Stored records hold such configs, so that order must not change.
"""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, cast

from featkit import _limits as limits
from featkit._engines.constants import INT16_SCALE
from featkit._errors import UsageError, declare_keywords
from featkit._frontend.framing import fft_length
from featkit._frontend.options import (
    FrameOptions,
    LogOptions,
    MelOptions,
    ModelFrameOptions,
    RateOptions,
    ThenOptions,
    UtteranceStepOptions,
    WithPitchOptions,
    num_mel_bins_option,
)
from featkit._frontend.pitch.options import (
    OnlinePitchOptions,
    PitchTrackerOptions,
    ProcessPitchOptions,
)
from featkit._options.declare import OptionError, Options, as_flag, option, option_group

if TYPE_CHECKING:
    from featkit._frontend.steps.parsing import ParsedStep
    from featkit._options.config import ConfigLine


@option_group
class _FeatureKind(ThenOptions):
    """What all kinds of features have in common.

    Where a kind lacks an option that the shared code reads, a class attribute of that name gives
    its fixed value. Having no annotation, that is no field, and so no flag.
    """

    name: ClassVar[str]  # of the command
    groups: ClassVar[tuple[type[Options], ...]]  # its options, in the order of --help
    # Options that Kaldi's program for this kind lacks, although compute-fbank-feats has them.
    kaldi_lacks: ClassVar[tuple[str, ...]] = ()

    @property
    def then_steps(self) -> "tuple[ParsedStep, ...]":
        """The steps of --then. `_parse_then_steps` has put them in place of their texts."""
        return cast("tuple[ParsedStep, ...]", self.then)

    @property
    def columns_before_then(self) -> int:
        raise NotImplementedError

    @property
    def frame_seconds_before_then(self) -> float:
        raise NotImplementedError

    @property
    def starts_with_energy(self) -> bool:
        """Whether, before --then, compute-vad's thresholds mean anything for the first column."""
        return False

    @functools.cached_property
    def columns(self) -> int:
        columns = self.columns_before_then
        for step in self.then_steps:
            columns = step.columns(columns)
        return columns

    @property
    def frame_seconds(self) -> float:
        """The nominal time from one row to the next. `Pipeline` has it rounded to whole samples."""
        seconds = self.frame_seconds_before_then
        for parsed in self.then_steps:
            seconds *= parsed.step.pace
        return seconds

    def _set(self, name: str, value: object) -> None:
        """Put a value in its normal form. Only `__post_init__` may, since options are frozen."""
        vars(self)[name] = value

    def _parse_then_steps(self) -> None:
        if self.then:
            from featkit._frontend.steps.parsing import parse_steps  # Most jobs have no steps.

            self._set("then", parse_steps(self.then))
        _ = self.columns  # Counting them refuses a step that does not fit the columns before it.


@option_group
class _SpectralKind(_FeatureKind, UtteranceStepOptions, ModelFrameOptions, FrameOptions):
    """Features that come from each frame's Fourier transform."""

    with_pitch = False
    pitch_options = ""
    exact_pitch_frames = False

    @property
    def frame_columns(self) -> int:
        """The columns that the engine gives for one frame."""
        raise NotImplementedError

    @property
    def columns_before_then(self) -> int:
        pitch_columns = self.pitch.columns if self.pitch else 0
        return self.frame_columns * self.stack_frames + pitch_columns

    @property
    def frame_seconds_before_then(self) -> float:
        if self.hop_length and self.sample_frequency:
            return self.hop_length * self.stack_shift / self.sample_frequency
        return self.frame_shift * self.stack_shift / 1000

    @functools.cached_property
    def pitch(self) -> "PitchOptions | None":
        """The options of --with-pitch: --pitch-options over these features' rate and frames."""
        if not self.with_pitch:
            return None
        inherited = (*RateOptions.fields(), "frame_length", "frame_shift", "seed")
        values = {name: getattr(self, name) for name in inherited}
        values |= {"snip_edges": self.fits_frames_inside, "process": True}
        return PitchOptions(**values | parse_pitch_options(self.pitch_options))

    @property
    def starts_with_energy(self) -> bool:
        """The zeroth cepstrum counts too, since Kaldi's recipes take it for the energy."""
        options = cast("SpectralOptions", self)  # The subclasses declare these options.
        is_normalised = options.subtract_mean or options.unit_variance != "none"
        has_energy = options.use_energy or isinstance(options, _CepstralKind)
        return has_energy and not options.htk_compat and not is_normalised

    @property
    def fits_frames_inside(self) -> bool:
        """Whether every frame lies within the audio, so that none reads beyond its ends."""
        return self.framing == "valid" or (self.framing == "kaldi" and self.snip_edges)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._derive_milliseconds("frame_length", from_samples="win_length")
        self._derive_milliseconds("frame_shift", from_samples="hop_length")
        self._check_one_number_per_column("value_shift")
        self._check_one_number_per_column("value_scale")
        self._check_pitch()
        self._set("exact_pitch_frames", self._needs_exact_pitch_frames())
        self._parse_then_steps()

    def _derive_milliseconds(self, name: str, *, from_samples: str) -> None:
        """If a size is given in samples, make Kaldi's option for that size agree with it."""
        if samples := getattr(self, from_samples):
            if not self.sample_frequency:
                cause = f"{as_flag(from_samples)} needs --sample-frequency"
                raise OptionError(cause, "", [from_samples])
            self._set(name, 1000 * samples / self.sample_frequency)

    def _check_one_number_per_column(self, name: str) -> None:
        count = len(getattr(self, name))
        columns = self.frame_columns * self.stack_frames
        if count not in (1, columns):
            cause = f"{as_flag(name)} has {count} numbers, for {columns} columns"
            raise OptionError(cause, "Give one, or one for each column.", [name])

    def _check_pitch(self) -> None:
        if not self.pitch:
            if self.pitch_options:
                raise OptionError("options for pitch need --with-pitch", "", ["pitch_options"])
            return
        if self.pad_to or self.stack_shift > 1:
            cause = "pitch would not have the frames of --pad-to or --stack-shift"
            raise OptionError(cause, "Drop those, or --with-pitch.", ["with_pitch"])
        if self.pitch.frame_shift != self.frame_shift:
            raise OptionError(
                f"the pitch's frames would be {self.pitch.frame_shift:g} ms apart, and the "
                f"features' {self.frame_shift:g}",
                "Give both one --frame-shift.",
                ["pitch_options"],
            )

    def _needs_exact_pitch_frames(self) -> bool:
        """Keep the option only where it may change something, since Kaldi would refuse it."""
        if not self.pitch:
            return False
        if self.hop_length and self.pitch.rounds_frame_shift:
            return True  # Kaldi has no --hop-length, so there is no drift of Kaldi's to follow.
        return self.exact_pitch_frames


# Filterbanks


@option_group
class _EnergyOptions(Options):
    """Values"""

    raw_energy: bool = option(True, "Measure energy before pre-emphasis and the window.")
    energy_floor: float = option(0.0, "Least energy, before the logarithm.", high=1e30)


def _subtract_mean_option() -> bool:
    return option(False, "Subtract each column's mean over the utterance.")


@option_group
class _MelValueOptions(_EnergyOptions):
    """Values"""

    htk_compat: bool = option(False, "Put the energy, or the zeroth cepstrum, in the last column.")
    subtract_mean: bool = _subtract_mean_option()


@option_group
class _FbankValueOptions(_MelValueOptions):
    """Values"""

    use_energy: bool = option(False, "Add a first column with the frame's log energy.")
    use_power: bool = option(True, "Filter the power spectrum. If false, the magnitudes.")
    use_log_fbank: bool = option(True, "Take the logarithm of the filters' sums.")


# These come last in --help, after the groups that Kaldi has.
_MODEL_GROUPS = ModelFrameOptions, LogOptions, UtteranceStepOptions


@option_group
class FbankOptions(WithPitchOptions, _FbankValueOptions, MelOptions, LogOptions, _SpectralKind):
    """Log-mel filterbank features, as from compute-fbank-feats."""

    name = "fbank"
    groups = (
        FrameOptions,
        MelOptions,
        _FbankValueOptions,
        WithPitchOptions,
        ThenOptions,
        *_MODEL_GROUPS,
    )

    @property
    def frame_columns(self) -> int:
        return self.num_mel_bins + self.use_energy


# Cepstra: MFCC and PLP


@option_group
class _CepstralMelOptions(MelOptions):
    """Mel filters"""

    num_mel_bins: int = num_mel_bins_option(23)


@option_group
class _CepstralValueOptions(_MelValueOptions):
    """Values"""

    use_energy: bool = option(True, "Put the frame's log energy in place of the zeroth cepstrum.")
    num_ceps: int = option(13, "Number of cepstra, the zeroth included.", low=1)
    cepstral_lifter: float = option(
        22.0, "How much the higher cepstra are scaled up; 0 for not at all.", low=-1e6, high=1e6
    )


@option_group
class _CepstralKind(WithPitchOptions, _CepstralValueOptions, _CepstralMelOptions, _SpectralKind):
    """What MFCC and PLP share."""

    use_power = True
    use_log_fbank = True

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
    """Mel-frequency cepstral coefficients, as from compute-mfcc-feats."""

    name = "mfcc"
    groups = (
        FrameOptions,
        _CepstralMelOptions,
        _CepstralValueOptions,
        WithPitchOptions,
        ThenOptions,
        *_MODEL_GROUPS,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_ceps > self.num_mel_bins:
            raise OptionError(
                f"{self.num_mel_bins} mel bins do not give {self.num_ceps} cepstra",
                "Lower --num-ceps, or raise --num-mel-bins.",
                ["num_ceps", "num_mel_bins"],
            )


@option_group
class _PlpValueOptions(_CepstralValueOptions):
    """Values"""

    lpc_order: int = option(12, "Order of the linear prediction.", low=1, high=64)
    compress_factor: float = option(0.33333, "The power that gives loudness.", low=0.01, high=1)
    cepstral_scale: float = option(1.0, "Multiplies the cepstra.", low=-1e15, high=1e15)


@option_group
class PlpOptions(_PlpValueOptions, _CepstralKind):
    """Perceptual linear prediction, as from compute-plp-feats."""

    name = "plp"
    groups = (
        FrameOptions,
        _CepstralMelOptions,
        _PlpValueOptions,
        WithPitchOptions,
        ThenOptions,
        ModelFrameOptions,
        UtteranceStepOptions,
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


# Spectrograms


@option_group
class _FixedRateFrameOptions(FrameOptions):
    """Frames"""

    sample_frequency: int = option(
        16000,
        "Sample rate in Hz that the audio must have, or is resampled to. The number of columns "
        "depends on it.",
        low=limits.LOWEST_RATE,
        high=limits.HIGHEST_RATE,
    )


@option_group
class _SpectrogramValueOptions(_EnergyOptions):
    """Values"""

    return_raw_fft: bool = option(
        False, "Give the transform itself: the two real values, then real and imaginary in turn."
    )
    subtract_mean: bool = _subtract_mean_option()


@option_group
class SpectrogramOptions(
    _SpectrogramValueOptions, LogOptions, _FixedRateFrameOptions, _SpectralKind
):
    """The log power of each bin of the FFT, as from compute-spectrogram-feats."""

    name = "spectrogram"
    groups = _FixedRateFrameOptions, _SpectrogramValueOptions, ThenOptions, *_MODEL_GROUPS
    use_power = True
    htk_compat = False

    @property
    def use_energy(self) -> bool:
        """As in Kaldi, the frame's log energy takes the place of the bin at 0 Hz."""
        return not self.return_raw_fft

    @property
    def use_log_fbank(self) -> bool:
        return not self.return_raw_fft

    @property
    def frame_columns(self) -> int:
        size = fft_length(self, self.sample_frequency)
        return size if self.return_raw_fft else size // 2 + 1


# Pitch


@option_group
class _OptionalProcessOptions(ProcessPitchOptions):
    """Processing, with --process"""

    process: bool = option(
        False,
        "Give the features of process-kaldi-pitch-feats, and not the two raw columns.",
        if_set=True,
    )


@option_group
class PitchOptions(
    _FeatureKind, _OptionalProcessOptions, OnlinePitchOptions, PitchTrackerOptions, RateOptions
):
    """Pitch and voicing, as from compute-kaldi-pitch-feats and then process-kaldi-pitch-feats."""

    name = "pitch"
    groups = (
        RateOptions,
        PitchTrackerOptions,
        _OptionalProcessOptions,
        OnlinePitchOptions,
        ThenOptions,
    )
    kaldi_lacks = (
        "allow_downsample",
        "allow_upsample",
        "channel",
        "min_duration",
        *ProcessPitchOptions.fields(),
    )
    pad_to = 0.0
    normalize_peak = 0.0
    sample_scale = INT16_SCALE

    @property
    def columns_before_then(self) -> int:
        return self.processed_columns if self.process else 2  # the NCCF, and the pitch in Hz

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
        if not self.rounds_frame_shift:  # It would change nothing, and Kaldi would refuse it.
            self._set("exact_pitch_frames", False)
        if not self.process:
            for name, field in ProcessPitchOptions.fields().items():
                if getattr(self, name) != field.default:
                    raise OptionError(f"{as_flag(name)} is only for --process", "Add that.", [name])
        if self.simulate_first_pass_online and not self.frames_per_chunk:
            cause = "--simulate-first-pass-online needs --frames-per-chunk"
            raise OptionError(cause, "", ["simulate_first_pass_online"])
        self._parse_then_steps()


def _refuse_config(path: str) -> NoReturn:
    raise UsageError(f"this call reads no files, such as {path}", "Use featkit.FrontEnd.")


def parse_pitch_options(
    text: str, open_config: "Callable[[str], Iterable[ConfigLine]]" = _refuse_config
) -> dict[str, Any]:
    """Return the values that the text of --pitch-options sets."""
    # This loads the code for files and pipes, which `featkit.fbank` otherwise does without.
    from featkit._options.config import parse_command_line, split_words

    fields = PitchOptions.fields()
    del fields["then"], fields["process"]
    try:
        words = split_words(text)
        values, arguments = parse_command_line(words, fields, open_config)
        if arguments:
            raise UsageError(f"'{arguments[0]}' is no option", "Write --name=value.")
    except UsageError as error:
        cause = f"the options for pitch: {error.message}"
        raise OptionError(cause, error.hint, ["pitch_options"]) from None
    if any(word.startswith("--config=") for word in words):
        # What a Kaldi config leaves out has Kaldi's default, and not the value of the features.
        return {name: fields[name].default for name in ("frame_length", "snip_edges")} | values
    return values


# All kinds

SpectralOptions = FbankOptions | MfccOptions | PlpOptions | SpectrogramOptions
FeatureOptions = SpectralOptions | PitchOptions
FEATURE_KINDS: dict[str, type[FeatureOptions]] = {
    kind.name: kind
    for kind in (FbankOptions, MfccOptions, PlpOptions, SpectrogramOptions, PitchOptions)
}
declare_keywords(name for kind in FEATURE_KINDS.values() for name in kind.fields())


def unknown_kind_error(name: object) -> OptionError:
    return OptionError(f"the features must be one of {', '.join(FEATURE_KINDS)}, not '{name}'")
