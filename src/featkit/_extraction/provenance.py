"""Where a job's matrices come from, as the record of its output is to tell it."""

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from featkit._errors import DataError, FeatkitError, UsageError
from featkit._frontend.kinds import FeatureOptions, PitchOptions
from featkit._frontend.pipeline import Pipeline, make_pipeline
from featkit._frontend.plan import make_plan
from featkit._frontend.resolver import FrontEndOptions, inline_config
from featkit._frontend.settings import ExtractionSettings
from featkit._io.inputs import Inputs
from featkit._options.declare import as_flag, format_option_value
from featkit._run.run import Result
from featkit._tables.provenance import FrameFacts, FrameTiming, Provenance, options_checksum

if TYPE_CHECKING:
    from featkit._frontend.recorded import RecordedFrontEnd
    from featkit._frontend.steps.parsing import ParsedStep
    from featkit._tables.catalog import Catalog

_PERMISSIONS = "allow_downsample", "allow_upsample", "allow_empty_filters"  # They change no value.
_HARMLESS = *_PERMISSIONS, "seed", "resampler"  # They do not change what a column means.


class Origin(Protocol):
    def provenance(self, first: FrameFacts) -> Provenance | None:
        """Of the output, whose first matrix has these facts."""

    def facts_of(self, result: Result) -> FrameFacts: ...


def chosen_options(settings: ExtractionSettings) -> dict[str, Any]:
    """Those that shape an archive. Defaults are left out, so that a new option stales nothing."""
    # These lists, and the options for manifests, only say what the inputs are.
    inputs = replace(settings.inputs, vtln_map="", utt2spk="", text="")
    options = {
        name: format_option_value(value) if isinstance(value, tuple) else value
        for group in (settings.features, inputs)
        for name, declared in group.fields().items()
        if (value := getattr(group, name)) != declared.default
    }
    if links := settings.features.links:  # A step's table counts by its contents, not its name.
        options["then"] = "; ".join(link.record for link in links)
    if column := settings.manifests.audio_column:  # A row of Parquet may hold several files.
        options["audio_column"] = column
    if (output := settings.output).compress:
        options["compression_method"] = output.compression_method
    if output.dtype == "float64":
        options["dtype"] = output.dtype
    return options if output.binary else options | {"binary": False}


def timing_of(features: FeatureOptions, rate: int | None) -> FrameTiming:
    """Frames are whole samples apart, so at 22,050 Hz a shift of 10 ms is a little less."""
    pipeline = make_pipeline(features, rate) if rate else None
    seconds = (pipeline or features).frame_seconds
    has_gaps = not all(link.step.is_counted for link in features.links)
    return FrameTiming(
        seconds,
        features.frame_length,
        features.fits_frames_inside,
        has_gaps,
        pipeline.rate if pipeline else None,
    )


def provenance_of(settings: ExtractionSettings, timing: FrameTiming | None) -> Provenance:
    try:
        config = settings.of_front_end().as_config()
    except UsageError:  # A step's table is from a pipe.
        config = ""
    return Provenance(
        options=options_checksum(
            sorted(x for x in chosen_options(settings).items() if x[0] not in _PERMISSIONS)
        ),
        features=settings.features.name,
        preset=settings.base,
        config=config,
        timing=timing,
        padding="recorded" if settings.features.pad_to else "",
    )


class FromAudio:
    """Features that the job computes."""

    def __init__(self, settings: ExtractionSettings) -> None:
        self._settings, self._features = settings, settings.features
        self.pads = bool(settings.features.pad_to)
        self.at_rate = functools.lru_cache(maxsize=256)(self._at_rate)
        self._without_padding = functools.lru_cache(maxsize=256)(self._pipeline_without_padding)

    def provenance(self, first: FrameFacts) -> Provenance:
        return provenance_of(self._settings, first.timing)

    def facts_of(self, result: Result) -> FrameFacts:
        return self.facts(result.rate, result.seconds, result.frames)

    def facts(self, rate: int, seconds: float, frames: int) -> FrameFacts:
        facts = self.at_rate(rate)
        if not self.pads or (facts.timing and facts.timing.has_gaps):
            return facts
        unpadded = max(1, self._without_padding(rate).frame_count(round(seconds * rate)))
        return facts._replace(unpadded=unpadded) if unpadded < frames else facts

    def _at_rate(self, rate: int) -> FrameFacts:
        return FrameFacts(timing_of(self._features, rate))

    def _pipeline_without_padding(self, rate: int) -> Pipeline:
        without: dict[str, Any] = {"pad_to": 0.0}
        return make_pipeline(replace(self._features, **without), rate)


def recorded_settings(
    stored: "Provenance | RecordedFrontEnd", source: str, inputs: Inputs
) -> ExtractionSettings | None:
    """Those that gave the features, before any `changes`. None if they cannot be read, as where a
    directory's config is its user's own."""
    with contextlib.suppress(FeatkitError):
        if stored.config:
            return FrontEndOptions(
                stored.features, config=inline_config(source, stored.config)
            ).settings(inputs)
    return None


def stored_provenance(catalog: "Catalog", source: str, inputs: Inputs) -> Provenance | None:
    """By the table's records. Without those, a pack or a data directory still has its config."""
    if catalog.history.provenance:
        return catalog.history.provenance
    from featkit._frontend.recorded import recorded_front_end  # An extraction does without it.

    if not (recorded := recorded_front_end(source, inputs)):
        return None
    if not (settings := recorded_settings(recorded, source, inputs)):
        return None
    timing = timing_of(settings.features, None)._replace(frame_seconds=recorded.frame_seconds)
    provenance = provenance_of(settings, timing)
    return provenance._replace(preset="", padding=provenance.padding and "unknown")


def refuse_unknown_padding(provenance: Provenance | None, source: str) -> None:
    """For a job that would take padding for speech."""
    if provenance and provenance.padding == "unknown":
        raise DataError(
            f"the features of {source} are padded, and nothing records where their audio ends",
            "Compute them again from the audio. For a data directory, the same featkit command "
            "keeps the archives and only adds their records.",
        )


def refuse_mixed_front_ends(catalog: "Catalog", inputs: Inputs) -> None:
    """For a job that pools all entries. Dither and VTLN may differ, as they do in augmentation."""
    if len(recorded := catalog.history.front_ends) < 2:
        return
    known = filter(None, (recorded_settings(own, catalog.name, inputs) for own in recorded))
    for one, other in itertools.pairwise(known):
        if option := differing_option(one.features, other.features, ("dither", "vtln_warp")):
            raise DataError(
                f"{catalog.name} points to the features of different front ends, whose "
                f"{as_flag(option)} differs",
                "Compute them all with the same options. If you mean to mix them, convert them "
                "into one archive first.",
            )


def after_slicing(provenance: Provenance | None, source: str) -> Provenance | None:
    """A slice has no padding, and so is no longer what a front end that pads would give."""
    refuse_unknown_padding(provenance, source)
    if provenance and provenance.padding:
        return provenance.changed_by("slice")._replace(padding="")
    return provenance


def differing_option(
    one: FeatureOptions, other: FeatureOptions, ignored: Sequence[str] = ()
) -> str | None:
    """The name of one that gives the columns of the two another meaning."""
    if one.name != other.name:
        return "features"
    ours, theirs = _meaning(one, other.sample_frequency), _meaning(other, one.sample_frequency)
    return next((name for name in ours if name not in ignored and ours[name] != theirs[name]), None)


def _meaning(options: FeatureOptions, other_rate: int | None) -> dict[str, object]:
    """The same for sizes in milliseconds and in samples. Options for any rate take the other's."""
    values = {name: getattr(options, name) for name in options.fields() if name not in _HARMLESS}
    rate = values["sample_frequency"] = options.sample_frequency or other_rate
    if rate and not isinstance(options, PitchOptions):
        plan = make_plan(options, rate)
        values |= {"win_length": plan.length, "hop_length": plan.shift, "n_fft": plan.fft_length}
        values |= dict.fromkeys(("frame_length", "frame_shift", "round_to_power_of_two"))
    return values


class FromTable:
    """Stored features, which the job copies or takes through `links`."""

    def __init__(self, source: Provenance | None, links: "Sequence[ParsedStep]" = ()) -> None:
        self._usual = FrameFacts(source.timing if source else None)
        self._source, self._links = source, links

    def provenance(self, first: FrameFacts) -> Provenance | None:
        provenance = self._source
        for link in self._links:
            provenance = provenance and provenance.changed_by(f"{link:.200}")
        if provenance and provenance.timing:  # Else the table has foreign entries too.
            return provenance._replace(timing=first.timing)
        return provenance

    def facts_of(self, result: Result) -> FrameFacts:
        facts: FrameFacts = result.origin.facts or self._usual
        for step in (link.step for link in self._links):
            timing, unpadded = facts
            timing = timing and timing.after_step(step.pace, keeps_times=step.is_counted)
            is_padded = unpadded is not None and step.is_counted
            facts = FrameFacts(
                timing, math.ceil((unpadded or 0) / step.pace) if is_padded else None
            )
        return facts
