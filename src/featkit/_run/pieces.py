"""Reading audio where a line gives several utterances, whose number shows only when it is open."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from featkit._audio.base import ALL_SAMPLES, Audio
from featkit._audio.recordings import RecordingUses
from featkit._audio.segments import Segment
from featkit._audio.small_files import read_small_files
from featkit._audio.sources import AudioSource
from featkit._audio.views import SpooledStretch
from featkit._corpus.lists import ErrorLocator, UnusableUtterance
from featkit._corpus.utterances import Utterance
from featkit._corpus.variants import Variant, Variants
from featkit._corpus.views import SpeedChangedAudio, channel_numbers
from featkit._engines.plan import Backend
from featkit._errors import DataError, Filtered
from featkit._frontend.settings import ExtractionSettings
from featkit._jit.arena import Arena
from featkit._rows import split_into_spans
from featkit._run.audio import AudioReader
from featkit._run.cutter import Extent
from featkit._run.run import Batch, Result, Run

# Beyond a segment, what another speed may read: for the rounding of its times, and for the filter.
_MARGIN_SECONDS, _MARGIN_SAMPLES = 0.011, 512


def audio_reader(
    run: Run,
    places: ErrorLocator,
    uses: RecordingUses,
    settings: ExtractionSettings,
    backend: Backend | None,
) -> AudioReader:
    kind = PieceReader if Variants(settings.inputs) else AudioReader
    return kind(run, places, uses, settings, backend)


class Piece(NamedTuple):
    line: Utterance[AudioSource]
    audio: Audio | DataError
    extent: Extent = (0, 0, 0)
    is_tail: bool = False
    is_last: bool = False
    recording_seconds: float = 0  # at the usual speed, if the reader `measures`


def line_of(utterance: Utterance[Any]) -> Utterance[AudioSource]:
    return utterance.source.line if isinstance(utterance.source, Piece) else utterance


class PieceReader(AudioReader):
    """The threads open a few recordings ahead, and the loop is fed with their pieces."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._variants = Variants(self._options)

    def split(self, utterances: Iterable[Any]) -> Iterator[Utterance[Piece]]:
        lines = ((line, 2) for line in super().split(utterances))
        for pieces in self._pool.weighed(self._pieces, lines):
            last = next(pieces)
            for piece in pieces:
                yield last
                last = piece
            yield last._replace(source=last.source._replace(is_last=True))

    def _pieces(self, line: Utterance[AudioSource]) -> Iterator[Utterance[Piece]]:
        variants = self._variants
        try:
            if variants.is_ambiguous(line.key):
                raise UnusableUtterance(
                    "has the key of a copy at another speed", "Perturb the original list."
                )
            small = (
                read_small_files([line.source], Arena())[0] if self._cutter.is_small(line) else None
            )
            audio, segment = self._cutter.open(line, small)
            pipeline, step = (
                self._cutter.pipeline(audio.rate, line.warp),
                variants.piece_samples(audio.rate),
            )
            if variants.chunk and not pipeline.fills_a_frame(step):
                raise UnusableUtterance(f"would have pieces of {step} samples, too few for a frame")
            seconds = audio.reach() / audio.rate if self.measures else 0
            copies = list(self._copies(audio, segment))
        except DataError as error:
            return iter([Utterance(line.key, Piece(line, error.with_traceback(None)))])
        finally:
            self._recordings.used({line.source: 1})

        def pieces(variant: Variant, audio: Audio, extent: Extent) -> Iterator[Utterance[Piece]]:
            first, stop, channel = extent
            cuts = (
                split_into_spans(stop - first, step)
                if step and stop > first
                else [(0, stop - first)]
            )
            for number, (start, end) in enumerate(cuts):
                is_tail, own = (
                    number > 0 and first + end >= stop,
                    (first + start, first + end, channel),
                )
                key = variant._replace(chunk=number if step else None).key(line.key)
                yield Utterance(
                    key, Piece(line, audio, own, is_tail, False, seconds), None, line.warp
                )

        return (piece for copy in copies for piece in pieces(*copy))

    def _copies(
        self, audio: Audio, segment: Segment | None
    ) -> Iterator[tuple[Variant, Audio, Extent]]:
        """At each speed, each channel. What they are read from is decoded once."""
        variants, rate = self._variants, audio.rate
        first, stop, channel = self._cutter.extent(segment, audio)
        self._cutter.refuse_silence(segment, audio, (first, stop, channel))
        channels: Sequence[tuple[int | None, int]] = [(None, channel)]
        if variants.each_channel:
            numbers = channel_numbers(segment, audio)
            channels = [(x, i) for i, x in enumerate(numbers) if channel in (-1, i)]
        margin = 0 if variants.speeds == (1,) else int(_MARGIN_SECONDS * rate) + _MARGIN_SAMPLES
        low, high = max(0, first - margin), audio.reach(min(ALL_SAMPLES, stop + margin))
        if audio.decodes_on_each_read and len(variants.speeds) * len(channels) > 1:
            audio = SpooledStretch(audio, low, high, self._spool)
        for speed in variants.speeds:
            own, extent = audio, (first, stop)
            if speed != 1:
                own = SpeedChangedAudio(audio, speed, high)
                moved = segment and Variant(speed).moved(segment)
                total, rounding = own.reach(), self._options.segment_rounding
                extent = moved.samples(rate, total, rounding) if moved else (0, total)
            for number, column in channels:
                yield Variant(speed, number), own, (*extent, column)

    def weigh(self, utterances: Batch) -> list[float]:
        def seconds(piece: Piece) -> float:
            first, stop, _ = piece.extent
            return 0 if isinstance(piece.audio, DataError) else (stop - first) / piece.audio.rate

        window = self._features.pad_to
        return [max(window, seconds(x.source)) * self._bytes_a_second for x in utterances]

    def read(self, batch: Batch, memory: Arena) -> list[Result]:
        return self._each(batch, [None] * len(batch), self._arena_for_samples(memory), memory)

    def _cut(self, utterance: Utterance[Any], _: Audio | None, arena: Arena) -> Result:
        line, audio, extent, is_tail, *_rest = utterance.source
        if isinstance(audio, DataError):
            raise audio
        pipeline, count = self._cutter.pipeline(audio.rate, line.warp), extent[1] - extent[0]
        if is_tail and not pipeline.fills_a_frame(count):
            raise Filtered(f"the last {count} samples of {line.key} are too few for a frame")
        if (seconds := count / audio.rate) < self._options.min_duration:
            raise Filtered(f"{seconds:.3f} s is less than --min-duration")
        return self._cutter.samples(utterance, line.source, audio, pipeline, extent, arena)

    def lines_in(self, results: Sequence[Result]) -> int:  # type: ignore[override]
        return sum(result.utterance.source.is_last for result in results)

    def blame(self, utterance: Utterance[Piece], error: DataError) -> DataError:
        return super().blame(utterance.source.line._replace(key=utterance.key), error)
