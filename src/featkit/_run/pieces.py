"""Reading audio that `--chunk` cuts into pieces, whose number shows only when it is open."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from featkit._audio.base import Audio
from featkit._audio.small_files import read_small_files
from featkit._audio.sources import Source
from featkit._errors import DataError, Filtered
from featkit._features.batches import Backend
from featkit._inputs.corpus import Places, Unfit
from featkit._inputs.utterances import Utterance
from featkit._native.arena import Arena
from featkit._rows import spans
from featkit._run.audio import AudioReader, Extent
from featkit._run.run import Batch, Result, Run
from featkit._run.settings import Settings


def audio_reader(
    run: Run,
    places: Places,
    uses: Mapping[Source, int],
    settings: Settings,
    backend: Backend | None,
) -> AudioReader:
    kind = _PieceReader if settings.inputs.chunk else AudioReader
    return kind(run, places, uses, settings, backend)


def line_key(key: str) -> str:
    """Of the line in the list that a piece with this key is from."""
    return key.rpartition("-")[0]


class _Piece(NamedTuple):
    line: Utterance[Source]
    audio: Audio | DataError
    extent: Extent = (0, 0, 0)
    is_tail: bool = False
    is_last: bool = True


class _PieceReader(AudioReader):
    """The threads open a few recordings ahead, and the loop is fed with their pieces."""

    def split(self, utterances: Iterable[Any]) -> Iterator[Utterance[_Piece]]:
        for pieces in self._pool.weighed(self._pieces, ((line, 2) for line in utterances)):
            yield from pieces

    def _pieces(self, line: Utterance[Source]) -> Iterable[Utterance[_Piece]]:
        try:
            small = None if line.segment else read_small_files([line.source], Arena())[0]
            audio = small or self._recordings.open(line.source)
            pipeline = self._pipeline(audio.rate, line.warp)
            first, stop, channel = self._extent(line, audio)
            if not pipeline.fills_a_frame(step := int(self._options.chunk * audio.rate + 1e-6)):
                raise Unfit(f"would have pieces of {step} samples, too few for a frame")
        except DataError as error:
            return [Utterance(line.key, _Piece(line, error.with_traceback(None)))]
        finally:
            self._recordings.used({line.source: 1})

        def piece(number: int, start: int, end: int) -> Utterance[_Piece]:
            is_last, extent = first + end >= stop, (first + start, first + end, channel)
            source = _Piece(line, audio, extent, is_last and number > 0, is_last)
            return Utterance(f"{line.key}-{number:04d}", source, None, line.warp)

        cuts = spans(stop - first, step) if stop > first else [(0, 0)]
        return (piece(number, *cut) for number, cut in enumerate(cuts))

    def weigh(self, utterances: Batch) -> list[float]:
        def seconds(piece: _Piece) -> float:
            first, stop, _ = piece.extent
            return 0 if isinstance(piece.audio, DataError) else (stop - first) / piece.audio.rate

        window = self._features.pad_to
        return [max(window, seconds(x.source)) * self._bytes_a_second for x in utterances]

    def read(self, batch: Batch, memory: Arena) -> list[Result]:
        return self._each(batch, [None] * len(batch), self._arena_for_samples(memory), memory)

    def _cut(self, utterance: Utterance[Any], _: Audio | None, arena: Arena) -> Result:
        line, audio, extent, is_tail, _is_last = utterance.source
        if isinstance(audio, DataError):
            raise audio
        pipeline, count = self._pipeline(audio.rate, line.warp), extent[1] - extent[0]
        if is_tail and not pipeline.fills_a_frame(count):
            raise Filtered(f"the last {count} samples of {line.key} are too few for a frame")
        if (seconds := count / audio.rate) < self._options.min_duration:
            raise Filtered(f"{seconds:.3f} s is less than --min-duration")
        return self._samples(utterance, audio, pipeline, extent, arena)

    def lines_in(self, results: Sequence[Result]) -> int:  # type: ignore[override]
        return sum(result.utterance.source.is_last for result in results)

    def blame(self, utterance: Utterance[_Piece], error: DataError) -> DataError:
        return super().blame(utterance.source.line._replace(key=utterance.key), error)
