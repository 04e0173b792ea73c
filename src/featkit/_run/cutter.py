"""From a line of a list to its checked samples, for the job loop and for training."""

import dataclasses
import weakref
from typing import Any

import numpy as np

from featkit import _limits as limits
from featkit._audio.base import (
    ALL_SAMPLES,
    MIX_CHANNELS,
    ROUNDING_MARGIN_SAMPLES,
    Audio,
    BadAudio,
    Samples,
)
from featkit._audio.recordings import RecordingOpener
from featkit._audio.segments import MAX_OVERSHOOT_SECONDS, TO_THE_END, Segment
from featkit._audio.silence import find_silent_channel, is_silent_throughout
from featkit._audio.small_files import InMemoryAudio
from featkit._audio.sources import AudioSource
from featkit._corpus.lists import UnusableUtterance
from featkit._corpus.utterances import Utterance
from featkit._corpus.views import Channel, ProcessedAudio, as_described, channel_numbers
from featkit._errors import DataError, Filtered
from featkit._frontend.options import (
    CHOOSE_CHANNEL_HINT,
    INT16_SCALE,
    PEAK_NEEDS_ONE_CHANNEL,
    MelOptions,
)
from featkit._frontend.pipeline import Pipeline, make_pipeline
from featkit._frontend.settings import ExtractionSettings
from featkit._frontend.steps import extremes
from featkit._jit.arena import Arena
from featkit._job.ledger import RECORDING_TOPIC, JobWarnings
from featkit._options.declare import OptionError
from featkit._rows import LONG_BYTES, Rows
from featkit._run.run import Result

Extent = tuple[int, int, int]  # the first sample, the one after the last, and the audio's channel

_MOST_BYTES_A_SECOND = 200_000


class LongSamples(Channel):
    def __init__(self, audio: Audio, first: int, stop: int, channel: int) -> None:
        if isinstance(audio, InMemoryAudio):  # That memory is about to be used again.
            samples = audio.read(first, stop, channel, Arena()).copy()
            audio = InMemoryAudio(samples, -first, stop, audio.rate, audio.encoding)
        super().__init__(audio, first, stop, channel)
        self.read(0, 1)

    def read(self, first: int, stop: int) -> Samples:
        return _checked(super().read(first, stop))


def _checked(samples: Samples) -> Samples:
    peak = extremes.peak(np.ascontiguousarray(samples)) if samples.itemsize > 2 else 1
    if not peak * INT16_SCALE <= limits.SAMPLE_PEAK:
        raise BadAudio("its samples include NaN, infinity or absurdly large numbers")
    return samples


class Cutter:
    """For any thread. A line is opened, then its extent is found, and then its samples are read.

    It keeps a pipeline for each rate and warp that it meets.
    """

    def __init__(
        self,
        recordings: RecordingOpener,
        settings: ExtractionSettings,
        warnings: JobWarnings,
        overshoot: float = MAX_OVERSHOOT_SECONDS,
    ) -> None:
        self._recordings, self._warnings, self._overshoot = recordings, warnings, overshoot
        self._features, self._options = settings.features, (options := settings.inputs)
        self.channel = int(
            {"mix": MIX_CHANNELS, "each": -1}.get(str(options.channel), options.channel)
        )
        self._is_channel_chosen = settings.is_channel_chosen and self.channel != -1
        # Kaldi compares with a float32, so that at 0.1 it drops every segment of just 0.10 s.
        self.shortest_segment = float(np.float32(min(options.min_segment_length, 1e30)))
        self.pipelines: dict[tuple[int, float | None], Pipeline] = {}
        # For each open recording, whether the numbered --channel is silent in all of it.
        self._is_unused = weakref.WeakKeyDictionary[Audio, bool]()

    def is_small(self, utterance: Utterance[AudioSource]) -> bool:
        """Whether it may be most of a small file, as the lines of many manifests are."""
        if not (segment := utterance.segment):
            return True
        return (
            not (segment.start or not segment.constraints or segment.constraints.changes)
            and utterance.source.size < _MOST_BYTES_A_SECOND * segment.end
            and not self._recordings.is_shared(utterance.source)
        )

    def open(
        self, line: Utterance[AudioSource], audio: Audio | None
    ) -> tuple[Audio, Segment | None]:
        audio, segment = audio or self._recordings.open(line.source), line.segment
        if segment and segment.constraints:
            return as_described(audio, segment, segment.constraints)
        return audio, segment

    def extent(self, segment: Segment | None, audio: Audio) -> Extent:
        """`AudioReader._stacked` must leave to this whatever a rule here would change."""
        options, rate = self._options, audio.rate
        needed = (
            int(segment.end * rate) + ROUNDING_MARGIN_SAMPLES
            if segment and segment.end != TO_THE_END
            else ALL_SAMPLES
        )
        first, stop, channel = 0, audio.reach(needed), self.channel
        if segment:
            duration = stop / rate
            if why_outside := segment.why_outside(duration, self._overshoot):
                raise UnusableUtterance(why_outside)
            end = duration if segment.end == TO_THE_END else min(segment.end, duration)
            if end - segment.start < self.shortest_segment:
                raise Filtered(f"{end - segment.start:.3f} s is less than --min-segment-length")
            first, stop = segment.samples(rate, stop, options.segment_rounding)
            if segment.channel is not None:
                self._refuse_other_channel(segment.channel, audio)
                channel = segment.channel
        if (stop - first) / rate < options.min_duration * min(options.speed):
            raise Filtered(f"{(stop - first) / rate:.3f} s is less than --min-duration")
        if channel >= 0:
            if channel not in (numbers := channel_numbers(segment, audio)):
                raise UnusableUtterance(
                    f"has no channel {channel}, of {audio.channels}", "They count from 0."
                )
            channel = numbers.index(channel)
        elif audio.channels > 1 and options.channel == -1 and self._features.normalize_peak:
            raise UnusableUtterance(
                f"has {audio.channels} channels, {PEAK_NEEDS_ONE_CHANNEL}", CHOOSE_CHANNEL_HINT
            )
        return first, stop, channel

    def _refuse_other_channel(self, own: int, audio: Audio) -> None:
        """`own` is the channel that a segment or a cut names. Mono audio is its own mix."""
        is_same = own == self.channel or (self.channel == MIX_CHANNELS and audio.channels == 1)
        if self._is_channel_chosen and not is_same:
            raise UnusableUtterance(
                f"is on channel {own}, which contradicts --channel {self._options.channel}",
                "Drop --channel, so that each line gets its own channel, or change the line.",
            )

    def refuse_silence(
        self, segment: Segment | None, audio: Audio, extent: Extent, samples: Samples | None = None
    ) -> None:
        """Refuse a line whose channel or mix is silent while another channel has sound.

        `extent` is the whole line's, since a chunk or a crop of it may well fall in a pause. Give
        its `samples` if they have been read.
        """
        is_named_by_line = segment is not None and segment.channel is not None
        if audio.channels == 1 or is_named_by_line or self._options.channel == "each":
            return
        first, stop, channel = extent
        channel = 0 if channel == -1 else channel
        if not (silence := find_silent_channel(audio, first, stop, channel, samples)):
            return
        # One side of a call is silent while the other speaks, and that side was asked for.
        if self.channel >= 0 and not self._never_has_sound(audio, channel):
            return
        numbers = channel_numbers(segment, audio)
        hint = silence.hint(numbers)
        if segment and not segment.constraints:
            hint += " Or name each segment's channel in its fifth column."
        raise UnusableUtterance(silence.cause(numbers), hint)

    def _never_has_sound(self, audio: Audio, channel: int) -> bool:
        recording = audio.audio if isinstance(audio, ProcessedAudio) else audio
        if recording not in self._is_unused:
            self._is_unused[recording] = is_silent_throughout(recording, channel)
        return self._is_unused[recording]

    def samples(
        self,
        utterance: Utterance[Any],
        source: AudioSource,
        audio: Audio,
        pipeline: Pipeline,
        extent: Extent,
        arena: Arena,
    ) -> Result:
        (first, stop, channel), rate = extent, audio.rate
        if not (frames := pipeline.frame_count(count := stop - first)):
            raise UnusableUtterance(
                f"has {count} samples, too few for one frame of {self._features.frame_length:g} ms",
                "To leave out short utterances without counting them as bad, use --min-duration.",
            )
        if excess := pipeline.excess(count):
            window = f"{self._features.pad_to:g}"
            raise UnusableUtterance(
                excess, f"Cut it with --chunk {window} or with segments, or use --pad-to 0."
            )
        if channel == -1 and audio.channels > 1:
            self._warnings.once(
                "channels",
                f"{utterance.key} has {audio.channels} channels. The first is used, for it and for "
                "any others like it; choose with --channel.",
            )
        if audio.remark:
            name = utterance.key if source.spooled else str(source)
            self._warnings.once(f"{RECORDING_TOPIC}{name}", f"{name}: {audio.remark}")
        channel = 0 if channel == -1 or audio.channels == 1 else channel
        samples: Samples | Rows
        if pipeline.weigh(count) <= LONG_BYTES:
            samples = audio.read(first, stop, channel, arena)
            samples = samples if samples.itemsize == 2 else _checked(samples)
        elif frames <= limits.UTTERANCE_FRAMES:
            samples = LongSamples(audio, first, stop, channel)
        else:
            raise UnusableUtterance(
                f"is too long for one matrix: {count / rate:.0f} s", "Use --segments."
            )
        return Result(
            utterance, samples, audio, frames, count / rate, rate, pipeline, channel == MIX_CHANNELS
        )

    def pipeline(self, rate: int, warp: float | None) -> Pipeline:
        if pipeline := self.pipelines.get((rate, warp)):
            return pipeline
        features = self._features
        if warp is not None and isinstance(features, MelOptions):
            features = dataclasses.replace(features, vtln_warp=warp)
        try:
            pipeline = make_pipeline(features, rate)
        except OptionError as error:
            raise DataError(error.message, error.hint) from None
        if warning := pipeline.warning():
            self._warnings.once("filters", warning)
        if len(self.pipelines) < 256:
            self.pipelines[rate, warp] = pipeline
        return pipeline
