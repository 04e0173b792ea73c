"""From an utterance and its open recording to a clip, and from the clip to checked samples.

The commands, Kaldi's programs, the datasets and `open_corpus` all cut their clips here. They read
them here too, except for Kaldi's programs that copy a recording with all its channels.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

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
from featkit._audio.clips import UNCHOSEN_CHANNEL, Clip, ClipRows
from featkit._audio.segments import MAX_OVERSHOOT_SECONDS, TO_THE_END, Segment, round_times
from featkit._audio.silence import is_silent_throughout
from featkit._audio.small_files import InMemoryAudio, sample_extents
from featkit._columns import column
from featkit._corpus.lists import UnusableUtterance
from featkit._corpus.utterances import Utterance, segments_of_all
from featkit._corpus.variants import Variant
from featkit._corpus.views import ProcessedAudio, channel_numbers
from featkit._engines.constants import INT16_SCALE
from featkit._errors import DataError, Filtered
from featkit._frontend.options import CHOOSE_CHANNEL_HINT, PEAK_NEEDS_ONE_CHANNEL
from featkit._frontend.settings import ExtractionSettings
from featkit._frontend.steps import extremes
from featkit._jit.arena import Arena
from featkit._job.ledger import JobWarnings
from featkit._options.job import InputOptions, ManifestOptions
from featkit._rows import Array, Rows

_AS_LISTED = Variant()


class CorpusOptions(NamedTuple):
    """All that decides which utterances a corpus has, and which samples."""

    inputs: InputOptions = InputOptions()
    manifests: ManifestOptions = ManifestOptions()
    # If the user chose the channel, a line that names another is refused. A preset's is a default.
    is_channel_chosen: bool = False
    normalises_peak: bool = False  # The front end then refuses to guess at the channel.

    @staticmethod
    def of(settings: ExtractionSettings) -> "CorpusOptions":
        normalises_peak = bool(settings.features.normalize_peak)
        return CorpusOptions(
            settings.inputs, settings.manifests, settings.is_channel_chosen, normalises_peak
        )


@dataclass(slots=True, repr=False, eq=False)
class CorpusClip(Clip):
    """The audio of one utterance of a corpus, with all that its list says about it."""

    key: str  # It differs from that of the `utterance` if the `variant` says so.
    utterance: Utterance
    segment: Segment | None  # that of the utterance, with its times in seconds of `audio`
    cutter: "Cutter"
    variant: Variant = _AS_LISTED
    recording_seconds: float = 0  # at the usual speed, if the corpus `measures_recordings`
    is_channel_checked: bool = False
    is_whole: bool = True  # False for one of several pieces that --chunk has cut an utterance into

    def view(self, **changes: Any) -> Self:
        """The channel is checked first, on the whole utterance: a crop may fall in a pause."""
        self.cutter.check_channel(self)
        return Clip.view(self, **changes)

    def samples(self, memory: Arena) -> Samples:
        """Read the samples, with every check and warning. The caller must not write to them."""
        self.cutter.warn_about(self)
        samples = self.read(memory)
        if samples.itemsize > 2:
            _refuse_absurd(samples)
        if self.audio.channels > 1:
            self.cutter.check_channel(self, samples)
        return samples

    def lazy_samples(self) -> Rows:
        """As `samples`, for a clip that is too long for memory."""
        self.cutter.warn_about(self)
        rows = _CheckedRows(self)
        self.cutter.check_channel(self)
        return rows


class _CheckedRows(ClipRows):
    def __init__(self, clip: Clip) -> None:
        audio = clip.audio
        if isinstance(audio, InMemoryAudio):
            audio = audio.copy_of(clip.first, clip.stop)
        super().__init__(Clip(audio, clip.first, clip.stop, clip.channel))
        self.read(0, 1)  # This sets `dtype`.

    def read(self, first: int, stop: int) -> Samples:
        samples = super().read(first, stop)
        if samples.itemsize > 2:
            _refuse_absurd(samples)
        return samples


def _refuse_absurd(floats: Samples) -> None:
    peak = extremes.peak(np.ascontiguousarray(floats))
    if not peak * INT16_SCALE <= limits.SAMPLE_PEAK:  # NaN fails this too.
        raise BadAudio("its samples include NaN, infinity or absurdly large numbers")


@dataclass(repr=False, eq=False)
class Cutter:
    """Applies the options for segments, channels and durations. Any thread may use it."""

    options: CorpusOptions
    warnings: JobWarnings
    max_overshoot: float = MAX_OVERSHOOT_SECONDS  # by which a segment may end after its recording
    too_short: Callable[[str], DataError] = Filtered  # Kaldi's extract-segments calls that bad.
    # For each open recording, whether the chosen channel is silent from start to end.
    _is_dead_channel: weakref.WeakKeyDictionary[Audio, bool] = field(
        default_factory=weakref.WeakKeyDictionary, init=False
    )

    def __post_init__(self) -> None:
        self._inputs = options = self.options.inputs
        if isinstance(options.channel, str):
            self._channel = MIX_CHANNELS if options.channel == "mix" else UNCHOSEN_CHANNEL
        else:
            self._channel = options.channel
        is_unchosen = options.channel == UNCHOSEN_CHANNEL
        self._needs_chosen_channel = self.options.normalises_peak and is_unchosen
        # Kaldi compares with a float32, so at 0.1 it drops every segment of exactly 0.10 s.
        self._min_segment_seconds = float(np.float32(min(options.min_segment_length, 1e30)))
        # A slower copy may reach --min-duration although the original does not.
        self._min_seconds = options.min_duration * min(options.speed)

    def cut(self, utterance: Utterance, audio: Audio, segment: Segment | None) -> CorpusClip:
        """Find the utterance's samples in its recording, which is decoded no further than that."""
        if segment:
            first, stop = self._segment_samples(segment, audio)
        else:
            first, stop = 0, audio.reach()
        channel = self._channel
        if segment and segment.channel is not None:
            self._refuse_other_channel(segment.channel, audio)
            channel = segment.channel
            if channel == MIX_CHANNELS and audio.channels == 1:
                channel = 0  # Mono audio is its own mean.
        if (seconds := (stop - first) / audio.rate) < self._min_seconds:
            raise Filtered(f"{seconds:.3f} s is less than --min-duration")
        if channel >= 0:
            numbers = channel_numbers(segment, audio)
            if channel not in numbers:
                cause = f"has no channel {channel}, of {audio.channels}"
                raise UnusableUtterance(cause, "They count from 0.")
            channel = numbers.index(channel)
        elif channel == UNCHOSEN_CHANNEL and audio.channels > 1 and self._needs_chosen_channel:
            cause = f"has {audio.channels} channels, {PEAK_NEEDS_ONE_CHANNEL}"
            raise UnusableUtterance(cause, CHOOSE_CHANNEL_HINT)
        return CorpusClip(audio, first, stop, channel, utterance.key, utterance, segment, self)

    def _segment_samples(self, segment: Segment, audio: Audio) -> tuple[int, int]:
        rate = audio.rate
        if segment.end == TO_THE_END:
            available = audio.reach(ALL_SAMPLES)
            end = available / rate
        else:
            available = audio.reach(int(segment.end * rate) + ROUNDING_MARGIN_SAMPLES)
            end = min(segment.end, available / rate)
        if cause := segment.why_outside(available / rate, self.max_overshoot):
            raise UnusableUtterance(cause)
        if end - segment.start < self._min_segment_seconds:
            raise self.too_short(f"{end - segment.start:.3f} s is less than --min-segment-length")
        return segment.samples(rate, available, self._inputs.segment_rounding)

    def _refuse_other_channel(self, listed: int, audio: Audio) -> None:
        """A line's own channel beats that of a preset, but must not contradict the user's."""
        is_mean = listed == MIX_CHANNELS
        agrees = self._channel in (UNCHOSEN_CHANNEL, listed) or not self.options.is_channel_chosen
        if agrees and not (is_mean and self._inputs.channel == "each"):
            return
        if audio.channels > 1 or not (is_mean or self._channel == MIX_CHANNELS):
            what = "the mean of its channels" if is_mean else f"on channel {listed}"
            raise UnusableUtterance(
                f"is {what}, which contradicts --channel {self._inputs.channel}",
                "Drop --channel, so that each line gets its own channel, or change the line.",
            )

    def cut_columns(
        self, utterances: Sequence[Utterance], audios: Sequence[InMemoryAudio | None]
    ) -> "ClipColumns | None":
        """The batch form of `cut`, for whole small files, or for segments of one recording.

        It has no rules of its own. The utterances must differ only in their times, and `cut` must
        accept the shortest of them. Otherwise it returns None, and each is to be cut singly.
        """
        audio = audios[0]
        segments = column(utterances, Utterance.segment)
        if not audio or audio.samples.itemsize != 2 or any(column(utterances, Utterance.warp)):
            return None
        if listed := segments_of_all(utterances):
            starts = np.array(column(listed, Segment.start), np.float64)
            ends = np.array(column(listed, Segment.end), np.float64)
            if len(set(column(listed, Segment.channel))) > 1:
                return None
            if ends.max() > audio.length / audio.rate:
                return None
            rounding = self._inputs.segment_rounding
            spans = round_times(starts, ends, audio.rate, rounding, lambda x: x.astype(np.int64))
            firsts, stops = np.minimum(spans, audio.length)
            addresses = audio.address + 2 * firsts
            shortest = {int((ends - starts).argmin()), int((stops - firsts).argmin())}
        else:
            if not (extents := sample_extents(audios)) or (extents[2] != audio.rate).any():
                return None
            addresses, stops, _ = extents
            firsts = np.zeros_like(stops)
            shortest = {int(stops.argmin())}
        try:
            for n in shortest:
                example = self.cut(utterances[n], audios[n] or audio, segments[n])
        except DataError:
            return None
        return ClipColumns(utterances, audios, firsts, stops - firsts, addresses, example)

    def warn_about(self, clip: CorpusClip) -> None:
        audio = clip.audio
        if audio.channels > 1 and clip.is_channel_assumed:
            self.warnings.once(
                "channels",
                f"{clip.key} has {audio.channels} channels. The first is used, for it and for "
                "any others like it; choose with --channel.",
            )
        if audio.remark:
            source = clip.utterance.source
            name = clip.key if source.spooled else str(source)
            self.warnings.about_recording(name, f"{name}: {audio.remark}")

    def check_channel(self, clip: CorpusClip, samples: Samples | None = None) -> None:
        """Refuse a clip that is silent while another channel of its recording has sound."""
        segment = clip.segment
        is_named_by_list = segment is not None and segment.channel is not None
        if clip.is_channel_checked or is_named_by_list or self._inputs.channel == "each":
            return
        silence = clip.find_silent_channel(samples)
        # One side of a call is silent while the other speaks. If that side was asked for, and has
        # sound somewhere else in the recording, the silence is what the user wants.
        if silence and (self._channel < 0 or self._never_has_sound(clip)):
            numbers = channel_numbers(segment, clip.audio)
            hint = silence.hint(numbers)
            if segment and not segment.constraints:
                hint += " Or name each segment's channel in its fifth column."
            raise UnusableUtterance(silence.cause(numbers), hint)
        clip.is_channel_checked = True

    def _never_has_sound(self, clip: Clip) -> bool:
        recording = clip.audio.audio if isinstance(clip.audio, ProcessedAudio) else clip.audio
        if recording not in self._is_dead_channel:
            self._is_dead_channel[recording] = is_silent_throughout(recording, clip.channel_to_read)
        return self._is_dead_channel[recording]


@dataclass(repr=False, eq=False)
class ClipColumns(Sequence[CorpusClip]):
    """Many tiny clips of mono 16-bit audio in memory, all at one rate.

    An object for each would cost more than its features, so one is made only on request.
    """

    utterances: Sequence[Utterance]
    audios: Sequence[InMemoryAudio | None]  # never None
    firsts: Array
    lengths: Array
    addresses: Array  # of each clip's first sample
    example: CorpusClip  # one of the shortest

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[CorpusClip]:
        channel, cutter = self.example.channel, self.example.cutter
        for utterance, audio, first, length in zip(
            self.utterances, self.audios, self.firsts.tolist(), self.lengths.tolist(), strict=True
        ):
            assert audio
            key, segment = utterance.key, utterance.segment
            yield CorpusClip(audio, first, first + length, channel, key, utterance, segment, cutter)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def seconds(self) -> list[float]:
        seconds: list[float] = (self.lengths / self.example.rate).tolist()
        return seconds
