"""Checked, frozen settings: what the resolver makes of a user's options.

A `FrontEndSpec` decides the features of a file or a segment. `ExtractionSettings` add what only a
job has, such as the lists that it reads and writes. Each can be printed as a config that gives the
same settings again.

NumPy is imported only when a pipeline is made, so that `featkit --help` does without it.
"""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from featkit._errors import UsageError
from featkit._frontend.kinds import FEATURE_KINDS, FeatureOptions, PitchOptions
from featkit._frontend.presets import feature_options
from featkit._options.declare import (
    FEATKIT_ONLY_PREFIX,
    OptionField,
    Options,
    TextList,
    as_flag,
    format_option_value,
)
from featkit._options.job import (
    EXTRACTION_GROUPS,
    ExtractionOutputOptions,
    InputOptions,
    ManifestOptions,
)

if TYPE_CHECKING:
    from featkit._frontend.pipeline import Pipeline

DEFAULT_SAMPLE_RATE = 16000  # for samples in memory, if neither caller nor front end names a rate

_DEFAULT_MANIFESTS = ManifestOptions()
_VALUES_THAT_KALDI_LACKS = None, "mix", "each"  # of --sample-frequency and --channel


@dataclass(frozen=True)
class FrontEndSpec:
    """All that decides the features of a file or a segment.

    The public `FrontEnd` wraps one. Jobs, datasets and adapters work from the same object, so they
    cannot disagree with it.
    """

    base: str  # only for display: the preset's name, or `from PATH`
    features: FeatureOptions
    channel: int | str = -1  # a number from 0, "mix", or -1 for the first with a warning
    segment_rounding: str = "nearest"
    # True if the user chose the channel, so that a segment or a cut on another one is refused.
    # The channel of a preset, a model or a printed config is only a default, which theirs beats.
    is_channel_chosen: bool = False

    @classmethod
    def default(cls) -> Self:
        """The spec of `FrontEnd()`."""
        return cls("featkit", feature_options("fbank", "featkit", {}))

    @property
    def default_rate(self) -> int:
        """The rate that samples are taken to have if nobody says."""
        return self.features.sample_frequency or DEFAULT_SAMPLE_RATE

    def pipeline(self, rate: int | None = None) -> "Pipeline":
        """The pipeline for audio at this rate. A rate that the options refuse is an OptionError."""
        return make_pipeline(self.features, self.default_rate if rate is None else rate)

    def config(self) -> str:
        return ExtractionSettings.for_front_end(self).as_config()


@dataclass(frozen=True)
class ExtractionSettings:
    """A front end's settings, with those of the job's input and output."""

    base: str  # as in `FrontEndSpec`
    features: FeatureOptions
    inputs: InputOptions
    output: ExtractionOutputOptions
    manifests: ManifestOptions = _DEFAULT_MANIFESTS
    is_channel_chosen: bool = False  # as in `FrontEndSpec`

    @classmethod
    def for_front_end(
        cls,
        front: FrontEndSpec,
        manifests: ManifestOptions = _DEFAULT_MANIFESTS,
        **input_options: Any,
    ) -> Self:
        """The settings for reading a corpus through this front end."""
        of_front = {"channel": front.channel, "segment_rounding": front.segment_rounding}
        inputs = InputOptions.from_matching(of_front | input_options)
        output = ExtractionOutputOptions()
        return cls(front.base, front.features, inputs, output, manifests, front.is_channel_chosen)

    @functools.cached_property
    def front(self) -> FrontEndSpec:
        # With --channel each, the job splits a recording, and the front end sees one channel.
        channel = -1 if self.inputs.channel == "each" else self.inputs.channel
        rounding = self.inputs.segment_rounding
        return FrontEndSpec(self.base, self.features, channel, rounding, self.is_channel_chosen)

    def as_config(self) -> str:
        """A config that gives featkit these features again.

        Kaldi accepts it too, if Kaldi can compute such features.
        """
        for step in self.features.then_steps:
            if step.table and not step.table.is_in_files:
                cause = f"the table of {step.name} is from a pipe, so no config can record it"
                raise UsageError(cause, "Put it in a file.")
        groups = self.features, self.inputs, self.manifests
        return "".join(f"{line}\n" for group in groups for line in self._config_lines(group))

    def _config_lines(self, group: Options) -> list[str]:
        lines = []
        for name, field in group.fields().items():
            value = getattr(group, name)
            items = value if field.type is TextList else [value]
            for item in items:
                line = f"{as_flag(name)}={format_option_value(item)}"
                if "#" in line or "\n" in line:
                    raise UsageError(f"a config cannot hold {line!r}", "Rename the file.")
                if item == "" or (field.metadata["if_set"] and item == field.default):
                    continue
                is_for_kaldi = (
                    field.metadata["in_kaldi"]
                    and name not in self.features.kaldi_lacks
                    and item not in _VALUES_THAT_KALDI_LACKS
                )
                lines.append(line if is_for_kaldi else FEATKIT_ONLY_PREFIX + line)
        return lines


def extraction_fields(kind: str) -> dict[str, OptionField]:
    """Every option that a config may set for the command `kind`, such as fbank."""
    fields = FEATURE_KINDS[kind].fields()
    for group in EXTRACTION_GROUPS:
        fields |= group.fields()
    return fields


def make_pipeline(options: FeatureOptions, input_rate: int) -> "Pipeline":
    """The pipeline that computes these features from audio at this rate. It is usually cached."""
    if any(step.table for step in options.then_steps):
        # A cached pipeline would bring along a table that an earlier job opened.
        return _new_pipeline(options, input_rate)
    return _cached_pipeline(options, input_rate)


def _new_pipeline(options: FeatureOptions, input_rate: int) -> "Pipeline":
    if isinstance(options, PitchOptions):
        from featkit._frontend.pitch.pipeline import PitchPipeline

        return PitchPipeline(options, input_rate)
    from featkit._frontend.spectral import SpectralPipeline

    return SpectralPipeline(options, input_rate)


_cached_pipeline = functools.lru_cache(maxsize=256)(_new_pipeline)
