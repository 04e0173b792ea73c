"""What an `AudioDataset`'s audio is for: a front end, or a model that takes samples.

The target decides the rate that audio is resampled to, and the lengths that it may have. All the
rest of the dataset works alike for both kinds.
"""

import bisect
import math
import numbers
import re
from typing import NamedTuple, Protocol

from featkit._audio.base import Samples
from featkit._corpus.clips import CorpusClip, CorpusOptions
from featkit._corpus.lists import UnusableUtterance
from featkit._corpus.opening import refuse_absurd_rate
from featkit._errors import UsageError
from featkit._extraction.extractor import BatchExtractor
from featkit._frontend.load_audio import check_resampling
from featkit._frontend.pipeline import Pipeline
from featkit._frontend.settings import DEFAULT_SAMPLE_RATE, ExtractionSettings, FrontEndSpec
from featkit._jit.arena import Arena
from featkit._job.ledger import JobWarnings
from featkit._options.job import InputOptions
from featkit._rows import read_whole


class RateRules(NamedTuple):
    """What a target does with audio at one sample rate."""

    input_rate: int
    output_rate: int  # of the samples that are augmented and served
    resampler: str
    # The lengths that the target can take, in samples of the input.
    min_samples: int
    max_samples: float
    pipeline: Pipeline | None  # None with no front end


class AudioTarget(Protocol):
    corpus_options: CorpusOptions  # its channel, and its rounding of segments
    sample_rate: int | None  # None if all audio keeps its own rate

    def rules(self, rate: int) -> RateRules:
        """Return the rules for audio at this rate, or raise `DataError` if that cannot be used."""

    def default_rules(self) -> RateRules:
        """Return the rules for audio at the target's own rate, or without one at 16 kHz."""

    def check_clip(self, clip: CorpusClip) -> None:
        """Refuse a clip, at its final speed and crop, by what is known before it is read."""

    def read(self, clip: CorpusClip) -> Samples:
        """Read a clip with the commands' checks and warnings. The result must not be written to."""

    def identity(self) -> tuple[object, ...]:
        """The target's part of the dataset's fingerprint, which must stay as it is."""

    def named_settings(self) -> dict[str, object]:
        """The target's part of the settings in a loader's state."""


class SampleTarget:
    """The target with no front end: samples at one rate, as `load_audio` gives them."""

    sample_rate: int | None

    def __init__(self, sample_rate: int, channel: int | str | None, resampler: str | None) -> None:
        self._resampler = "kaldi" if resampler is None else resampler
        check_resampling(sample_rate, self._resampler)
        self.sample_rate = self._rate = int(sample_rate)
        self.corpus_options = CorpusOptions()
        if channel is not None:
            inputs = InputOptions(channel=_checked_channel(channel))
            self.corpus_options = CorpusOptions(inputs, is_channel_chosen=True)

    def rules(self, rate: int) -> RateRules:
        refuse_absurd_rate(rate)
        return RateRules(
            rate, self._rate, self._resampler, min_samples=1, max_samples=math.inf, pipeline=None
        )

    def default_rules(self) -> RateRules:
        return self.rules(self._rate)

    def check_clip(self, clip: CorpusClip) -> None:
        if not clip.length:
            raise UnusableUtterance(
                "has no samples", "Leave such utterances out with min_duration."
            )

    def read(self, clip: CorpusClip) -> Samples:
        return clip.samples(Arena())

    def identity(self) -> tuple[object, ...]:
        return "samples", self._rate

    def named_settings(self) -> dict[str, object]:
        return {
            "sample_rate": self._rate,
            "channel": self.corpus_options.inputs.channel,
            "resampler": self._resampler,
        }


def _checked_channel(channel: object) -> int | str:
    if isinstance(channel, str) and channel == "mix":
        return channel
    if (
        isinstance(channel, numbers.Integral)
        and not isinstance(channel, bool)
        and int(channel) >= 0
    ):
        return int(channel)
    raise UsageError(f'channel must be a number from 0 or "mix", not {channel!r:.60}')


class FrontEndTarget:
    """The target of a dataset with a front end, whether it serves features, samples or both."""

    def __init__(self, spec: FrontEndSpec, warnings: JobWarnings, *, serves_features: bool) -> None:
        self.spec = spec
        self.corpus_options = CorpusOptions.of(ExtractionSettings.for_front_end(spec))
        self.sample_rate = spec.features.sample_frequency
        self._extractor = BatchExtractor(spec.features, warnings)
        self._warnings = warnings
        self._serves_features = serves_features
        self._rules_by_rate: dict[int, RateRules] = {}
        self._first_rate = 0

    def rules(self, rate: int) -> RateRules:
        if rate not in self._rules_by_rate:
            self._rules_by_rate[rate] = _rules_of(self._extractor.pipeline(rate))
        return self._rules_by_rate[rate]

    def default_rules(self) -> RateRules:
        return _rules_of(self.spec.pipeline())

    def check_clip(self, clip: CorpusClip) -> None:
        rate = clip.rate
        refuse_if_past_window(self._extractor.pipeline(rate), clip.length)
        if self.sample_rate:
            return
        # A front end with no rate of its own is another front end at each rate.
        if not self._serves_features and rate != DEFAULT_SAMPLE_RATE:
            # Such samples go to `front.module()`, and a tensor that is moved forgets its rate.
            raise UsageError(
                f"{clip.key} is at {rate} Hz, but the front end has no rate of its own, so its "
                f"module() would take these samples for {DEFAULT_SAMPLE_RATE} Hz",
                f"Make the front end with sample_frequency={rate}. For audio at several rates, add "
                "allow_downsample=True and allow_upsample=True.",
            )
        self._first_rate = self._first_rate or rate
        if rate != self._first_rate:
            self._warnings.once(
                "rates",
                f"mixed sample rates, so a column does not mean one frequency: {clip.key} is at "
                f"{rate} Hz, and others at {self._first_rate} Hz. Give the front end a "
                "sample_frequency.",
            )

    def read(self, clip: CorpusClip) -> Samples:
        return read_whole(self._extractor.samples(clip, Arena()))

    def identity(self) -> tuple[object, ...]:
        frame_rate = 1 / self.spec.pipeline().frame_seconds
        return self.spec.features.columns, round(frame_rate, 3)

    def named_settings(self) -> dict[str, object]:
        settings: dict[str, str] = {}
        for flag, value in re.findall(r"--([\w-]+)=(.*)", self.spec.config()):
            name = f"the front end's {flag.replace('-', '_')}"
            settings[name] = settings.get(name, "") + value  # `then` comes once for each step.
        # Under the usual name, older states say `nearest` whatever the rounding was.
        settings["the rounding of segments"] = settings.pop("the front end's segment_rounding")
        return {**settings, "the front end's features": self.spec.features.name}


def _rules_of(pipeline: Pipeline) -> RateRules:
    lengths = range(pipeline.max_samples or 2**31)
    return RateRules(
        input_rate=pipeline.input_rate,
        output_rate=pipeline.rate,
        resampler=pipeline.options.resampler,
        min_samples=bisect.bisect_left(lengths, 1, key=pipeline.frame_count),
        max_samples=pipeline.max_samples or math.inf,
        pipeline=pipeline,
    )


def refuse_if_past_window(pipeline: Pipeline, samples: int) -> None:
    """Refuse audio that is longer than a front end's `pad_to`, with a hint for datasets."""
    if cause := pipeline.why_too_long(samples):
        hint = "Leave such utterances out with max_duration, or cut them with segments or crop."
        raise UnusableUtterance(cause, hint)
