"""Opening the utterances of a corpus as clips, a batch at a time."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from featkit import _limits as limits
from featkit._audio.base import ALL_SAMPLES, Audio, BadAudio
from featkit._audio.cells import as_cast, is_changed_by_cast
from featkit._audio.recordings import RecordingOpener
from featkit._audio.segments import TO_THE_END, Segment
from featkit._audio.small_files import (
    MIN_COLUMNAR_BATCH,
    InMemoryAudio,
    read_small_files,
    read_stretch,
)
from featkit._audio.sources import AudioSource
from featkit._audio.views import SpooledStretch
from featkit._columns import column
from featkit._corpus.clips import ClipColumns, CorpusClip, Cutter
from featkit._corpus.lists import UnusableUtterance
from featkit._corpus.utterances import BYTES_PER_SECOND, Utterance, segments_of_all
from featkit._corpus.variants import Variant, Variants
from featkit._corpus.views import SpeedChangedAudio, as_described, channel_numbers
from featkit._errors import DataError, Filtered
from featkit._io.spool import Spool
from featkit._jit.arena import Arena
from featkit._rows import BLOCK_BYTES, LONG_BYTES, split_into_spans

_NOT_SMALL = AudioSource("")
_MAX_FILE_BYTES_PER_SECOND = 200_000  # 48 kHz stereo WAV has 192,000.
# How far beyond a segment another speed may read, for the rounding of times and for the filter.
_SPEED_MARGIN_SECONDS = 0.011
_SPEED_MARGIN_SAMPLES = 512


class ClipConsumer:
    """What a corpus must know about the stage that gets its clips, to size and check a batch.

    This base class is a stage that takes the samples as they are. See also `BatchExtractor`.
    """

    batch_bytes = BLOCK_BYTES
    keeps_samples = True  # If not, they can go into memory that the thread uses again at once.

    def new_arena(self) -> Arena:
        return Arena()

    def guess_bytes(self, seconds: Sequence[float]) -> list[float]:
        """The memory for utterances of about these durations, whose rate is not known yet."""
        return [duration * BYTES_PER_SECOND for duration in seconds]

    def check_rate(self, rate: int, warp: float | None) -> None:
        """Raise `DataError` if the stage cannot take audio at this rate, with this VTLN warp."""
        if not rate:
            raise BadAudio("its sample rate is 0")

    def bytes_for(self, clip: CorpusClip, samples: int) -> float:
        """The memory for so many samples of the clip."""
        return 2 * samples * clip.audio.channels

    def fills_a_frame(self, clip: CorpusClip, samples: int) -> bool:
        return samples > 0

    def finish(self, rates: Counter[int]) -> None:
        """Called at the end of a job, with the number of utterances at each rate."""


def refuse_absurd_rate(rate: int) -> None:
    """A damaged header can state any rate, and the filter to resample from it would fill memory."""
    if not limits.LOWEST_RATE <= rate <= limits.HIGHEST_RATE:
        allowed = f"{limits.LOWEST_RATE} to {limits.HIGHEST_RATE} Hz"
        raise DataError(f"the sample rate is {rate} Hz, and must be {allowed}")


class ClipOpener:
    """Opens the recordings of utterances, and has them cut. Any thread may use it."""

    def __init__(self, recordings: RecordingOpener, cutter: Cutter, consumer: ClipConsumer) -> None:
        self._recordings = recordings
        self._cutter = cutter
        self._consumer = consumer

    def open(
        self,
        utterance: Utterance,
        audio: Audio | None = None,
        tracks: Mapping[AudioSource, Audio | None] | None = None,
    ) -> CorpusClip:
        """Open one utterance. Give its `audio`, or a mix's `tracks`, if they have been read."""
        if utterance.source.mix:
            from featkit._corpus.mixes import open_mix  # Most corpora have no mix.

            audio = open_mix(utterance.source, self._recordings, tracks)
        audio = audio or self._recordings.open(utterance.source)
        if (cast := utterance.source.cast) and is_changed_by_cast(audio, cast):
            if isinstance(audio, InMemoryAudio):  # A long view is read after its batch has ended.
                audio = audio.copy_of(0, audio.length)
            audio = as_cast(audio, cast)
        segment = utterance.segment
        if segment and segment.constraints:
            audio, segment = as_described(audio, segment, segment.constraints)
        self._consumer.check_rate(audio.rate, utterance.warp)
        return self._cutter.cut(utterance, audio, segment)

    def open_batch(
        self,
        utterances: Sequence[Utterance],
        memory: Arena,
        max_bytes: float | None = None,
    ) -> tuple[Sequence[CorpusClip], dict[int, DataError]]:
        """Open utterances that will be read whole. Returns the clips, and the errors by position.

        Small files are read and decoded into `memory` by one native call. With `max_bytes`, it
        stops when the clips come to that much, or after a long one.
        """
        audios, are_alike = self._read_ahead(utterances, memory)
        if are_alike and (columns := self._as_columns(utterances, audios, max_bytes or math.inf)):
            return columns, {}
        tracks = None if are_alike else self._read_tracks_ahead(utterances)
        clips: list[CorpusClip] = []
        errors: dict[int, DataError] = {}
        size = 0.0
        for position, (utterance, audio) in enumerate(zip(utterances, audios, strict=True)):
            try:
                clip = self.open(utterance, audio, tracks)
            except DataError as error:
                errors[position] = error.with_traceback(None)
                continue
            clips.append(clip)
            if max_bytes:
                clip_bytes = self._consumer.bytes_for(clip, clip.stop - clip.first)
                size += clip_bytes
                if size >= max_bytes or clip_bytes > LONG_BYTES:
                    break
        return clips, errors

    def _read_ahead(
        self, utterances: Sequence[Utterance], memory: Arena
    ) -> tuple[Sequence[InMemoryAudio | None], bool]:
        """Read what is quicker to read together. The others get None.

        Also tells whether the utterances are all whole files, or all plain segments.
        """
        sources = column(utterances, Utterance.source)
        if not any(column(utterances, Utterance.segment)):
            return read_small_files(sources, memory), True
        segments = segments_of_all(utterances)
        if segments and not any(column(segments, Segment.constraints)):
            return [self._read_dense_stretch(sources[0], segments, memory)] * len(segments), True
        small = [x.source if self._may_fill_small_file(x) else _NOT_SMALL for x in utterances]
        return read_small_files(small, memory), False

    def _read_tracks_ahead(
        self, utterances: Sequence[Utterance]
    ) -> Mapping[AudioSource, Audio | None] | None:
        sources = column(utterances, Utterance.source)
        if not any(column(sources, AudioSource.mix)):
            return None
        from featkit._corpus.mixes import read_small_tracks

        return read_small_tracks(sources, self._recordings) or None

    def _read_dense_stretch(
        self, source: AudioSource, segments: Sequence[Segment], memory: Arena
    ) -> InMemoryAudio | None:
        """Read the audio of many segments in one call, if they lie close together in one file."""
        recordings = column(segments, Segment.recording)
        if len(segments) < MIN_COLUMNAR_BATCH or recordings.count(recordings[0]) < len(segments):
            return None
        starts, ends = column(segments, Segment.start), column(segments, Segment.end)
        start, end = min(starts), max(ends)
        if TO_THE_END in ends or end - start >= 2 * (sum(ends) - sum(starts)):
            return None
        with contextlib.suppress(DataError):  # Each segment then finds its own error.
            audio = self._recordings.open(source)
            is_usual = audio.channels == 1 and audio.rate < 2**16
            is_usual = is_usual and not is_changed_by_cast(audio, source.cast)
            if is_usual and 2 * (end - start) * audio.rate <= LONG_BYTES:
                return read_stretch(audio, start, end, memory)
        return None

    def _may_fill_small_file(self, utterance: Utterance) -> bool:
        """Whether the utterance is probably all of its file, as in many manifests."""
        segment = utterance.segment
        if not segment:
            return True
        if segment.start or not segment.constraints or segment.constraints.changes:
            return False
        if utterance.source.size >= _MAX_FILE_BYTES_PER_SECOND * segment.end:
            return False
        return not self._recordings.is_shared(utterance.source)

    def _as_columns(
        self,
        utterances: Sequence[Utterance],
        audios: Sequence[InMemoryAudio | None],
        max_bytes: float,
    ) -> ClipColumns | None:
        if len(utterances) < MIN_COLUMNAR_BATCH or not (audio := audios[0]):
            return None
        casts = set(column(column(utterances, Utterance.source), AudioSource.cast))
        if any(is_changed_by_cast(audio, cast) for cast in casts):
            return None
        try:
            self._consumer.check_rate(audio.rate, utterances[0].warp)
        except DataError:
            return None
        if not (columns := self._cutter.cut_columns(utterances, audios)):
            return None
        mean_bytes = self._consumer.bytes_for(columns.example, int(columns.lengths.mean()))
        return columns if len(columns) * mean_bytes <= max_bytes else None

    def open_variants(
        self,
        utterance: Utterance,
        variants: Variants,
        spool: Spool,
        *,
        measures_recording: bool = False,
    ) -> Iterator[CorpusClip]:
        """Open one line of the list as a clip for each speed, each channel and each chunk.

        Any error of the line is raised by this call, and not by the iterator that it returns.
        """
        if variants.is_ambiguous(utterance.key):
            cause = "has the key of a copy at another speed"
            raise UnusableUtterance(cause, "Perturb the original list.")
        is_small = self._may_fill_small_file(utterance)
        audio = read_small_files([utterance.source], Arena())[0] if is_small else None
        whole = self.open(utterance, audio)
        chunk_samples = variants.chunk_samples(whole.rate)
        if variants.chunk and not self._consumer.fills_a_frame(whole, chunk_samples):
            cause = f"would have pieces of {chunk_samples} samples, too few for a frame"
            raise UnusableUtterance(cause)
        if measures_recording:
            whole.recording_seconds = whole.audio.reach() / whole.rate
        copies = list(self._at_each_speed_and_channel(whole, variants, spool))
        if not variants.chunk:
            return iter(copies)
        return (chunk for copy in copies for chunk in _chunks_of(copy, chunk_samples))

    def _at_each_speed_and_channel(
        self, whole: CorpusClip, variants: Variants, spool: Spool
    ) -> Iterator[CorpusClip]:
        self._cutter.check_channel(whole)
        audio, segment = whole.audio, whole.segment
        channels: dict[int | None, int] = {None: whole.channel}  # by their number in the key
        if variants.each_channel:
            numbered = enumerate(channel_numbers(segment, audio))
            channels = {number: n for n, number in numbered if whole.channel in (-1, n)}
        margin = 0
        if variants.speeds != (1,):
            margin = int(_SPEED_MARGIN_SECONDS * audio.rate) + _SPEED_MARGIN_SAMPLES
        last_needed = audio.reach(min(ALL_SAMPLES, whole.stop + margin))
        if audio.decodes_on_each_read and len(variants.speeds) * len(channels) > 1:
            audio = SpooledStretch(audio, max(0, whole.first - margin), last_needed, spool)
        rounding = self._cutter.options.inputs.segment_rounding
        for speed in variants.speeds:
            copy, first, stop = audio, whole.first, whole.stop
            if speed != 1:
                # As in Kaldi, the whole recording changes speed, and the segment moves with it.
                copy = SpeedChangedAudio(audio, speed, last_needed)
                first, stop = 0, copy.reach()
                if segment:
                    first, stop = Variant(speed).moved(segment).samples(audio.rate, stop, rounding)
            for number, channel in channels.items():
                variant = Variant(speed, number)
                key = variant.key(whole.key)
                yield whole.view(
                    audio=copy, first=first, stop=stop, channel=channel, key=key, variant=variant
                )

    def check_variant(self, clip: CorpusClip) -> None:
        """Filter out a clip of `open_variants` that has come out too short."""
        if clip.variant.chunk and not self._consumer.fills_a_frame(clip, clip.length):
            line = clip.utterance.key
            raise Filtered(f"the last {clip.length} samples of {line} are too few for a frame")
        if clip.seconds < self._cutter.options.inputs.min_duration:
            raise Filtered(f"{clip.seconds:.3f} s is less than --min-duration")


def _chunks_of(clip: CorpusClip, chunk_samples: int) -> Iterator[CorpusClip]:
    spans = split_into_spans(clip.length, chunk_samples) if clip.length > 0 else [(0, clip.length)]
    for number, (first, stop) in enumerate(spans):
        variant = clip.variant._replace(chunk=number)
        key = variant.key(clip.utterance.key)
        yield clip.view(
            first=clip.first + first,
            stop=clip.first + stop,
            key=key,
            variant=variant,
            is_whole=clip.length <= chunk_samples,
        )
