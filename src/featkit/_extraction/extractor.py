"""`BatchExtractor`: the stage of a job that computes features from clips."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from featkit import _limits as limits
from featkit._audio.base import Samples
from featkit._columns import column
from featkit._corpus.clips import ClipColumns, CorpusClip
from featkit._corpus.corpus import AudioTotals, Corpus
from featkit._corpus.lists import UnusableUtterance
from featkit._corpus.opening import ClipConsumer
from featkit._corpus.utterances import BYTES_PER_SECOND, Utterance
from featkit._engines.cpu.backend import CpuBackend, compute_stacked
from featkit._engines.plan import Backend, EngineInput
from featkit._errors import DataError
from featkit._extraction.provenance import FeatureFacts
from featkit._frontend.backends import choose_backend
from featkit._frontend.kinds import FeatureOptions
from featkit._frontend.options import MelOptions
from featkit._frontend.pipeline import Pipeline
from featkit._frontend.settings import ExtractionSettings, make_pipeline
from featkit._jit.arena import Arena
from featkit._job.batch import Batch
from featkit._job.job import Job
from featkit._job.ledger import JobWarnings
from featkit._job.matrices import Matrix, MatrixStack
from featkit._job.summaries import Summary
from featkit._options.declare import OptionError
from featkit._options.job import ExtractionJobOptions
from featkit._rows import LONG_BYTES, Array, Rows, split_rows
from featkit._tables.provenance import FrameFacts

_MAX_PIPELINES = 256


@dataclass(slots=True, repr=False, eq=False)
class ComputedMatrix(Matrix):
    """The features of a clip. The clip's facts are still valid, but its samples may not be."""

    clip: CorpusClip

    def seconds(self, usual_frame_seconds: float) -> float:
        return self.clip.seconds


class _ComputedStack(MatrixStack[ComputedMatrix]):
    def __init__(
        self, clips: ClipColumns, rows: Array, frames: list[int], facts: FrameFacts
    ) -> None:
        self.keys = column(clips.utterances, Utterance.key)
        self.rows = rows
        self.frames = frames
        self.seconds = clips.seconds()
        self.facts = facts
        self._clips = clips

    def __iter__(self) -> Iterator[ComputedMatrix]:
        for clip, rows in zip(self._clips, split_rows(self.rows, self.frames), strict=True):
            yield ComputedMatrix(clip.key, rows, self.facts, clip)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


class _ReadClip(NamedTuple):
    clip: CorpusClip
    pipeline: Pipeline
    samples: Samples | Rows  # `Rows` if the clip is long
    engine_input: EngineInput | None  # None if it is long, and for pitch, which needs no engine


class BatchExtractor(ClipConsumer):
    """Computes one front end's features on one back end. Any thread may use it."""

    keeps_samples = False

    def __init__(
        self, features: FeatureOptions, warnings: JobWarnings, backend: Backend | None = None
    ) -> None:
        self.backend = backend or CpuBackend()
        self.batch_bytes = self.backend.batch_bytes
        self._features = features
        self._warnings = warnings
        self._facts = FeatureFacts(features)
        self._pipelines: dict[tuple[int, float | None], Pipeline] = {}
        feature_bytes = 4 * features.columns / max(features.frame_seconds, 1e-6)
        self._bytes_per_second = max(BYTES_PER_SECOND, feature_bytes)
        self._is_padding_lazy = False

    def leave_padding_lazy(self) -> None:
        """For an output that `holds_repeats`: give padded features as `RepeatedRows`."""
        if self._features.pad_to and (rate := self._features.sample_frequency):
            self._is_padding_lazy = make_pipeline(self._features, rate).ends_in_repeats

    @staticmethod
    def for_corpus(
        corpus: Corpus, features: FeatureOptions, options: ExtractionJobOptions
    ) -> "BatchExtractor":
        """With `--device auto`, the size of the corpus decides whether a GPU is worth starting."""
        job = corpus.job
        backend = choose_backend(
            options.device, options.backend, features, corpus.guess_seconds, job.pool.threads
        )
        return BatchExtractor(features, job.warnings, backend)

    def compute(self, batch: Batch[CorpusClip]) -> Batch[ComputedMatrix]:
        """The stage. One call of the back end does all the short clips of the batch.

        The features of a long clip stay lazy, and are computed in blocks while they are written.
        """
        results, scratch = batch.memory
        clips = batch.values
        if isinstance(clips, ClipColumns) and (stack := self._compute_columns(clips, results)):
            return batch.with_values(stack)
        read = batch.map(functools.partial(self._read_for_engine, scratch))
        inputs = [each.engine_input for each in read if each.engine_input]
        engine_outputs = iter(self.backend.compute(inputs, results))
        return read.map(functools.partial(self._finish, engine_outputs))

    def _read_for_engine(self, memory: Arena, clip: CorpusClip) -> _ReadClip:
        pipeline = self.pipeline(clip.audio.rate, clip.utterance.warp)
        samples = self._read(clip, pipeline, memory)
        if isinstance(samples, Rows):
            return _ReadClip(clip, pipeline, samples, None)
        # Steps such as resampling run now, while the samples are in the cache.
        return _ReadClip(clip, pipeline, samples, pipeline.engine_input(clip.key, samples))

    def _finish(self, engine_outputs: Iterator[Array], read: _ReadClip) -> ComputedMatrix:
        clip, pipeline, samples, engine_input = read
        rows: Array | Rows
        if isinstance(samples, Rows):
            rows = pipeline.compute_long(clip.key, samples, self.backend)
        elif self._is_padding_lazy:
            rows = pipeline.after_engine_lazily(next(engine_outputs))
        else:
            from_engine = next(engine_outputs) if engine_input else None
            rows = pipeline.after_engine(clip.key, samples, from_engine)
        facts = self._facts.of(clip.audio.rate, clip.seconds, rows.shape[0])
        return ComputedMatrix(clip.key, rows, facts, clip)

    def _compute_columns(self, clips: ClipColumns, memory: Arena) -> _ComputedStack | None:
        """The batch form of `compute`, where the CPU's kernel does all the work."""
        shortest = clips.example
        pipeline = self.pipeline(shortest.rate, None)
        if not (pipeline.is_engine_only and isinstance(self.backend, CpuBackend)):
            return None
        if not pipeline.frame_count(int(clips.lengths.min())):
            return None  # That clip is refused when they are read singly.
        frames = pipeline.plan.unclipped_frame_count(clips.lengths)
        keys = column(clips.utterances, Utterance.key)
        rows = compute_stacked(pipeline.plan, keys, clips.addresses, clips.lengths, frames, memory)
        return _ComputedStack(clips, rows, frames.tolist(), self._facts.at_rate(shortest.rate))

    def samples(self, clip: CorpusClip, memory: Arena) -> Samples | Rows:
        """Read a clip, and refuse it if the front end cannot take it. A long one stays lazy."""
        return self._read(clip, self.pipeline(clip.rate, clip.utterance.warp), memory)

    def _read(self, clip: CorpusClip, pipeline: Pipeline, memory: Arena) -> Samples | Rows:
        count = clip.stop - clip.first
        frames = pipeline.frame_count(count)
        if not frames:
            raise UnusableUtterance(
                f"has {count} samples, too few for one frame of {self._features.frame_length:g} ms",
                "To leave out short utterances without counting them as bad, use --min-duration.",
            )
        if cause := pipeline.why_too_long(count):
            window = f"{self._features.pad_to:g}"
            hint = f"Cut it with --chunk {window} or with segments, or use --pad-to 0."
            raise UnusableUtterance(cause, hint)
        if pipeline.estimate_bytes(count) <= LONG_BYTES:
            return clip.samples(memory)
        if frames > limits.UTTERANCE_FRAMES:
            cause = f"is too long for one matrix: {clip.seconds:.0f} s"
            raise UnusableUtterance(cause, "Use --segments.")
        return clip.lazy_samples()

    def pipeline(self, rate: int, warp: float | None = None) -> Pipeline:
        """The front end for audio at this rate. If it cannot take the rate, the audio is bad."""
        if pipeline := self._pipelines.get((rate, warp)):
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
        if len(self._pipelines) < _MAX_PIPELINES:
            self._pipelines[rate, warp] = pipeline
        return pipeline

    # The rest answers the corpus, as `ClipConsumer` describes.

    def new_arena(self) -> Arena:
        return self.backend.new_arena()

    def guess_bytes(self, seconds: Sequence[float]) -> list[float]:
        if (window := self._features.pad_to) and not self._is_padding_lazy:
            seconds = [duration and max(duration, window) for duration in seconds]
        return [duration * self._bytes_per_second for duration in seconds]

    def check_rate(self, rate: int, warp: float | None) -> None:
        self.pipeline(rate, warp)

    def bytes_for(self, clip: CorpusClip, samples: int) -> float:
        pipeline = self.pipeline(clip.audio.rate, clip.utterance.warp)
        size = pipeline.estimate_bytes(samples)
        is_lazy = self._is_padding_lazy and size <= LONG_BYTES
        return samples * pipeline.bytes_per_sample if is_lazy else size

    def fills_a_frame(self, clip: CorpusClip, samples: int) -> bool:
        return self.pipeline(clip.rate, clip.utterance.warp).fills_a_frame(samples)

    def finish(self, rates: Counter[int]) -> None:
        warn_of_mixed_rates(self._features, rates, self._warnings)


def warn_of_mixed_rates(
    features: FeatureOptions, rates: Counter[int], warnings: JobWarnings
) -> None:
    """A front end with no rate of its own puts its filters at other frequencies at each rate."""
    if len(rates) > 1 and features.sample_frequency is None:
        counts = ", ".join(f"{count} at {rate} Hz" for rate, count in rates.most_common())
        warnings.once(
            "rates",
            f"mixed sample rates, so a column does not mean one frequency: {counts}. "
            "To resample, give --sample-frequency with --allow-downsample or --allow-upsample.",
        )


def extraction_summary(
    job: Job, totals: AudioTotals, settings: ExtractionSettings, device: str, backend: str
) -> Summary:
    rate = settings.features.sample_frequency
    most_first = sorted(totals.other_files.items(), key=lambda item: (-item[1], item[0]))
    return Summary(
        **vars(job.summary()),
        audio_seconds=totals.seconds,
        device=device,
        backend=backend,
        jobs=job.pool.threads,
        preset=settings.base,
        sample_rates=(rate,) if rate else tuple(sorted(totals.rates)),
        resampled=job.utterances - totals.rates[rate] if rate else 0,
        resampler=settings.features.resampler,
        mixed_down=totals.mixed,
        other_files=tuple(most_first),
        dialect=totals.dialect.name,
        columns=totals.dialect.columns,
    )
