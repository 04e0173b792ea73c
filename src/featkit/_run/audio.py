"""Reading audio in the job loop: from utterances to clips, and from clips to features."""

import contextlib
import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any, TypeVar

import numpy as np

from featkit._audio.base import Audio
from featkit._audio.recordings import RecordingOpener, RecordingUses
from featkit._audio.segments import MAX_OVERSHOOT_SECONDS, TO_THE_END, Segment
from featkit._audio.small_files import (
    MIN_COLUMNAR_BATCH,
    InMemoryAudio,
    read_small_files,
    read_stretch,
    sample_extents,
)
from featkit._audio.sources import AudioSource
from featkit._columns import columns_of, none_missing
from featkit._corpus.lists import ErrorLocator
from featkit._corpus.unpacker import ShardUnpacker
from featkit._corpus.utterances import Utterance, UtteranceList
from featkit._engines.cpu.backend import CpuBackend, compute_stacked
from featkit._engines.plan import Backend
from featkit._errors import DataError
from featkit._frontend.settings import ExtractionSettings
from featkit._jit.arena import Arena
from featkit._rows import BLOCK_BYTES, LONG_BYTES
from featkit._run.cutter import Cutter, LongSamples
from featkit._run.run import OVERFLOW, Batch, Result, Run, Stack, apply
from featkit._run.screen import BYTES_A_SECOND, seconds_of

R = TypeVar("R", bound=Sized)

_NOT_SMALL = AudioSource("")
_TERMS = Segment._fields.index("constraints")


def _counted(result: Result, features_of: Callable[[str, Any, Any], Any], more: Any) -> Any:
    """A step may leave fewer frames than were reckoned with."""
    features = features_of(result.utterance.key, result.value, more)
    result.frames = features.shape[0]
    return features


class AudioReader:
    """A value is the utterance's features. With no back end it is its samples, and its `extra`
    their pipeline."""

    measures = False  # whether each piece of a line is to tell how long its whole recording is

    def __init__(
        self,
        run: Run,
        places: ErrorLocator,
        uses: RecordingUses,
        settings: ExtractionSettings,
        backend: Backend | None,
        overshoot: float = MAX_OVERSHOOT_SECONDS,
    ) -> None:
        self._places, self._backend = places, backend
        self.new_arena = backend.new_arena if backend else Arena
        self.batch_bytes = backend.batch_bytes if backend else BLOCK_BYTES
        if run.pool.threads >= 4:  # Python's work on each batch is not shared among them.
            self.batch_bytes = max(self.batch_bytes, 2 * BLOCK_BYTES)
        self._recordings = RecordingOpener(run.commands, run.spool, uses, run.pool.threads)
        run.cleanup.callback(self._recordings.close)
        self._cutter = Cutter(self._recordings, settings, run.warnings, overshoot)
        self._features, self._options = (features := settings.features), settings.inputs
        self._bytes_a_second = max(
            BYTES_A_SECOND, 4 * features.columns / max(features.frame_seconds, 1e-6)
        )
        self._pool, self._spool, self._per_thread = run.pool, run.spool, threading.local()
        self._unpacker = ShardUnpacker(run.inputs, run.spool, settings.manifests)
        run.cleanup.callback(self._unpacker.close)

    def weigh(self, utterances: Batch) -> list[float]:
        scale, unknown = self._bytes_a_second, self.batch_bytes
        seconds = seconds_of(utterances)
        if window := self._features.pad_to:
            seconds = [own and max(own, window) for own in seconds]
        return [own * scale or unknown for own in seconds]

    def split(self, utterances: Iterable[Any]) -> Iterable[Any]:
        """What the loop is to be fed for these lines of the list."""
        is_ready = isinstance(utterances, UtteranceList) and not utterances.has_shards
        return utterances if is_ready else self._unpacker.attach(utterances)

    def lines_in(self, results: Sized) -> int:
        return len(results)

    def blame(self, utterance: Utterance[Any], error: DataError) -> DataError:
        return self._places.blame(utterance, error)

    def read(self, batch: Batch, memory: Arena) -> list[Result] | Stack:
        samples, (_, sources, segments, *_) = self._arena_for_samples(memory), columns_of(batch)
        ahead: Sequence[Audio | None]
        if not any(segments):
            ahead = read_small_files(sources, samples)
        elif none_missing(segments) and not any(columns_of(segments)[_TERMS]):
            ahead = self._stretch(sources, segments, samples)
        else:
            small = [x.source if self._cutter.is_small(x) else _NOT_SMALL for x in batch]
            return self._used(
                sources, self._each(batch, read_small_files(small, samples), samples, memory)
            )
        results = self._stacked(batch, ahead, memory) or self._each(batch, ahead, samples, memory)
        return self._used(sources, results) if segments[0] else results

    def _used(self, sources: Sequence[AudioSource], results: R) -> R:
        self._recordings.used(Counter(sources[: len(results)]))
        return results

    def _arena_for_samples(self, memory: Arena) -> Arena:
        if self._backend:  # Where there are features, the samples are not needed for long.
            (memory := vars(self._per_thread).setdefault("samples", Arena())).clear()
        return memory

    def _stretch(
        self, sources: Sequence[AudioSource], segments: Any, arena: Arena
    ) -> list[InMemoryAudio | None]:
        """Many segments that lie close together are read in one call."""
        audio, (_, names, starts, ends, *_) = None, columns_of(segments)
        span = max(ends) - min(starts)
        is_dense = span < 2 * (sum(ends) - sum(starts)) and TO_THE_END not in ends
        if is_dense and names.count(names[0]) == len(names) >= MIN_COLUMNAR_BATCH:
            with contextlib.suppress(DataError):  # Each segment then finds its own fault.
                whole = self._recordings.open(sources[0])
                is_usual = whole.channels == 1 and whole.rate < 2**16
                if is_usual and 2 * span * whole.rate <= LONG_BYTES:
                    audio = read_stretch(whole, min(starts), max(ends), arena)
        return [audio] * len(names)

    def _stacked(self, batch: Batch, ahead: Sequence[Any], memory: Arena) -> Stack | None:
        """The short cut for many alike. It leaves anything unusual to `_each`."""
        options, (keys, _, segments, warps, _) = self._options, columns_of(batch)
        if not (
            len(batch) >= MIN_COLUMNAR_BATCH and isinstance(self._backend, CpuBackend) and ahead[0]
        ):
            return None
        rate, length, is_int16 = ahead[0].rate, ahead[0].length, ahead[0].samples.itemsize == 2
        if segments[0]:
            _, _, starts, ends, channels, *_ = columns_of(segments)
            if (
                any(channels)
                or max(ends) > length / rate
                or min(map(operator.sub, ends, starts)) < self._cutter.shortest_segment
            ):
                return None
            firsts, stops = np.array(
                [x.samples(rate, length, options.segment_rounding) for x in segments]
            ).T
            places, counts = ahead[0].address + 2 * firsts, stops - firsts
        elif found := sample_extents(ahead):
            places, counts, is_int16 = *found[:2], bool((found[2] == rate).all())
        else:
            return None
        pipeline = self._cutter.pipelines.get((rate, None))
        if (
            not (pipeline and pipeline.is_plain and is_int16)
            or any(warps)
            or self._cutter.channel > 0
        ):
            return None
        plan = pipeline.plan
        frames, seconds = plan.unclipped_frame_count(counts), counts / rate
        is_heavy = counts.sum() * pipeline.bytes_per_sample > OVERFLOW * self.batch_bytes
        if is_heavy or min(frames.min(), counts.min()) <= 0 or seconds.min() < options.min_duration:
            return None
        rows = compute_stacked(plan, keys, places, counts, frames, memory)
        return Stack(batch, rows, frames.tolist(), seconds.tolist(), rate)

    def _each(
        self, batch: Batch, ahead: Sequence[Audio | None], samples: Arena, memory: Arena
    ) -> list[Result]:
        results, short, clips, room = [], [], [], float(OVERFLOW * self.batch_bytes)
        for utterance, audio in zip(batch, ahead, strict=True):
            try:
                result = self._cut(utterance, audio, samples)
            except DataError as error:
                results.append(Result(utterance, error.with_traceback(None)))
                continue
            results.append(result)
            if type(result.value) is LongSamples:
                apply(self._of_long, [result] if self._backend else [])
                break
            short.append(result)
            room -= result.extra.weigh(len(result.value))
            # Now, while the samples are in the cache.
            if self._backend and (clip := result.extra.clip(utterance.key, result.value)):
                clips.append(clip)
            if room <= 0:
                break
        if self._backend:
            matrices = iter(self._backend.compute(clips, memory))
            apply(lambda x: _counted(x, x.extra.finish, next(matrices, None)), short)
        return results

    def _of_long(self, result: Result) -> Any:
        return _counted(result, result.extra.long, self._backend)

    def _cut(self, utterance: Utterance[Any], audio: Audio | None, arena: Arena) -> Result:
        audio, segment = self._cutter.open(utterance, audio)
        pipeline, extent = (
            self._cutter.pipeline(audio.rate, utterance.warp),
            self._cutter.extent(segment, audio),
        )
        result = self._cutter.samples(utterance, utterance.source, audio, pipeline, extent, arena)
        if audio.channels > 1:
            samples = None if type(result.value) is LongSamples else result.value
            self._cutter.refuse_silence(segment, audio, extent, samples)
        return result
