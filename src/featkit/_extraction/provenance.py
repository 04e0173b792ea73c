"""How a table of features was made: the record that a job leaves, and what later jobs read from it.

`_tables/provenance.py` stores that record. This module turns it to and from a front end's options.
"""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from featkit._errors import DataError, FeatkitError, UsageError
from featkit._frontend.kinds import FeatureOptions, PitchOptions
from featkit._frontend.pipeline import Pipeline
from featkit._frontend.plan import make_plan
from featkit._frontend.resolver import FrontEndOptions, inline_config
from featkit._frontend.settings import ExtractionSettings, make_pipeline
from featkit._io.inputs import Inputs
from featkit._options.declare import as_flag, format_option_value
from featkit._tables.provenance import FrameFacts, FrameTiming, Provenance, options_checksum

if TYPE_CHECKING:
    from featkit._frontend.recorded import RecordedFrontEnd
    from featkit._tables.catalog import Catalog

# These options only allow what would otherwise be refused. They change no value.
_PERMISSIONS = "allow_downsample", "allow_upsample", "allow_empty_filters"
# Features that differ only in these options can be pooled: each column means the same.
_HARMLESS = *_PERMISSIONS, "seed", "resampler"


def chosen_options(settings: ExtractionSettings) -> dict[str, object]:
    """The options that decide the bytes of an archive, as the records of parts store them.

    Options at their defaults are left out, so that a new option does not make old parts stale.
    """
    # These lists, and the options for manifests, only say what the inputs are.
    inputs = replace(settings.inputs, vtln_map="", utt2spk="", text="")
    options: dict[str, object] = {}
    for group in (settings.features, inputs):
        for name, declared in group.fields().items():
            value = getattr(group, name)
            if value != declared.default:
                options[name] = format_option_value(value) if isinstance(value, tuple) else value
    if steps := settings.features.then_steps:  # A step's table counts by contents, not by name.
        options["then"] = "; ".join(step.record for step in steps)
    if settings.manifests.audio_column:  # A row of Parquet may hold several files.
        options["audio_column"] = settings.manifests.audio_column
    output = settings.output
    if output.compress:
        options["compression_method"] = output.compression_method
    if output.dtype == "float64":
        options["dtype"] = output.dtype
    if not output.binary:
        options["binary"] = False
    return options


def timing_of(features: FeatureOptions, rate: int | None) -> FrameTiming:
    """Where the frames lie in audio at this rate, or without one where the options say.

    Frames are a whole number of samples apart, so at 22,050 Hz a shift of 10 ms is a little less.
    """
    pipeline = make_pipeline(features, rate) if rate else None
    return FrameTiming(
        frame_seconds=(pipeline or features).frame_seconds,
        frame_length=features.frame_length,
        snip_edges=features.fits_frames_inside,
        has_gaps=not all(parsed.step.is_counted for parsed in features.then_steps),
        sample_rate=pipeline.rate if pipeline else None,
    )


def provenance_of(settings: ExtractionSettings, timing: FrameTiming | None = None) -> Provenance:
    """The record for features that are computed with these settings."""
    try:
        config = settings.front.config()
    except UsageError:  # A step's table comes from a pipe, so no config can name it.
        config = ""
    options = [item for item in chosen_options(settings).items() if item[0] not in _PERMISSIONS]
    return Provenance(
        options=options_checksum(sorted(options)),
        features=settings.features.name,
        preset=settings.base,
        config=config,
        timing=timing or timing_of(settings.features, None),
        padding="recorded" if settings.features.pad_to else "",
    )


class FeatureFacts:
    """Works out the `FrameFacts` of each matrix that a front end computes."""

    def __init__(self, features: FeatureOptions) -> None:
        self._features = features
        self._pads = bool(features.pad_to)
        self.at_rate = functools.lru_cache(maxsize=256)(self._unpadded_facts)
        self._without_padding = functools.lru_cache(maxsize=256)(self._pipeline_without_padding)

    def of(self, rate: int, seconds: float, frames: int) -> FrameFacts:
        """The facts of a matrix with so many frames, from so many seconds of audio."""
        facts = self.at_rate(rate)
        if not self._pads or (facts.timing and facts.timing.has_gaps):
            return facts
        unpadded = max(1, self._without_padding(rate).frame_count(round(seconds * rate)))
        return facts._replace(unpadded=unpadded) if unpadded < frames else facts

    def _unpadded_facts(self, rate: int) -> FrameFacts:
        return FrameFacts(timing_of(self._features, rate))

    def _pipeline_without_padding(self, rate: int) -> Pipeline:
        no_padding: dict[str, Any] = {"pad_to": 0.0}
        return make_pipeline(replace(self._features, **no_padding), rate)


def recorded_settings(
    record: "Provenance | RecordedFrontEnd", source: str, inputs: Inputs
) -> ExtractionSettings | None:
    """The settings that stored features were computed with, before any later changes.

    None if the record's config cannot be read, as when a data directory's was written by hand.
    """
    if record.config:
        with contextlib.suppress(FeatkitError):
            config = inline_config(source, record.config)
            return FrontEndOptions(record.features, config=config).resolve(inputs)
    return None


def stored_provenance(catalog: "Catalog", source: str, inputs: Inputs) -> Provenance | None:
    """How a table was made. One with no record may be in a pack or a directory with a config."""
    if catalog.history.provenance:
        return catalog.history.provenance
    from featkit._frontend.recorded import recorded_front_end  # An extraction does without it.

    recorded = recorded_front_end(source, inputs)
    settings = recorded_settings(recorded, source, inputs) if recorded else None
    if not (recorded and settings):
        return None
    timing = timing_of(settings.features, None)._replace(frame_seconds=recorded.frame_seconds)
    provenance = provenance_of(settings, timing)
    return provenance._replace(preset="", padding="unknown" if provenance.padding else "")


def refuse_unknown_padding(provenance: Provenance | None, source: str) -> None:
    """Protect a job that would take the padding for speech."""
    if provenance and provenance.padding == "unknown":
        raise DataError(
            f"the features of {source} are padded, and nothing records where their audio ends",
            "Compute them again from the audio. For a data directory, the same featkit command "
            "keeps the archives and only adds their records.",
        )


def after_slicing(provenance: Provenance | None, source: str) -> Provenance | None:
    """The record for slices. They have no padding, so a front end that pads would not give them."""
    refuse_unknown_padding(provenance, source)
    if provenance and provenance.padding:
        return provenance.changed_by("slice")._replace(padding="")
    return provenance


def refuse_mixed_front_ends(catalog: "Catalog", inputs: Inputs) -> None:
    """Protect a job that pools all entries. Dither and VTLN may differ, as in augmentation."""
    records = catalog.history.front_ends
    if len(records) < 2:
        return
    known = filter(None, (recorded_settings(record, catalog.name, inputs) for record in records))
    for one, other in itertools.pairwise(known):
        if option := differing_option(one.features, other.features, ("dither", "vtln_warp")):
            raise DataError(
                f"{catalog.name} points to the features of different front ends, whose "
                f"{as_flag(option)} differs",
                "Compute them all with the same options. If you mean to mix them, convert them "
                "into one archive first.",
            )


def differing_option(
    one: FeatureOptions, other: FeatureOptions, ignored: Sequence[str] = ()
) -> str | None:
    """The name of an option by which the columns of two front ends mean different things."""
    if one.name != other.name:
        return "features"
    ours = _comparable_values(one, other.sample_frequency)
    theirs = _comparable_values(other, one.sample_frequency)
    return next((name for name in ours if name not in ignored and ours[name] != theirs[name]), None)


def _comparable_values(options: FeatureOptions, other_rate: int | None) -> dict[str, object]:
    """The options with all sizes in samples. A front end for any rate takes the other's rate."""
    values = {name: getattr(options, name) for name in options.fields() if name not in _HARMLESS}
    rate = values["sample_frequency"] = options.sample_frequency or other_rate
    if rate and not isinstance(options, PitchOptions):
        plan = make_plan(options, rate)
        values |= {"win_length": plan.length, "hop_length": plan.shift, "n_fft": plan.fft_length}
        values |= dict.fromkeys(("frame_length", "frame_shift", "round_to_power_of_two"))
    return values
