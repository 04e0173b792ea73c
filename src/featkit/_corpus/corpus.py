"""`Corpus`: the utterances of any input, as the source of a job."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from featkit._audio.recordings import RecordingOpener, RecordingUses
from featkit._columns import column
from featkit._corpus.clips import ClipColumns, CorpusClip, CorpusOptions, Cutter
from featkit._corpus.lists import AnnotationRequest, CorpusLists, ErrorLocator
from featkit._corpus.opening import ClipConsumer, ClipOpener
from featkit._corpus.reading import DialectReport
from featkit._corpus.unpacker import ShardUnpacker
from featkit._corpus.utterances import Utterance, UtteranceChunk, UtteranceList, guess_durations
from featkit._corpus.variants import Variants
from featkit._errors import DataError
from featkit._io.specifiers import parse_rspecifier
from featkit._job.batch import MAX_BATCH_GROWTH, BatchMemory, BatchSource, Listed, one_by_one
from featkit._job.job import Job
from featkit._job.ledger import Failures
from featkit._rows import BLOCK_BYTES, LONG_BYTES
from featkit._tables.access import TableAccess


@dataclass(repr=False, eq=False)
class AudioTotals:
    """What a job has taken from a corpus, for its summary."""

    seconds: float = 0.0
    rates: Counter[int] = field(default_factory=Counter)  # utterances at each sample rate
    mixed: int = 0  # utterances that are the mean of several channels
    other_files: Counter[str] = field(default_factory=Counter)  # that are no audio, by extension
    dialect: DialectReport = field(default_factory=DialectReport)

    def add(self, clips: Sequence[CorpusClip]) -> None:
        if isinstance(clips, ClipColumns):
            self.seconds += sum(clips.seconds())
            self.rates[clips.example.rate] += len(clips)
            return
        self.seconds += sum([clip.seconds for clip in clips])
        self.rates.update([clip.audio.rate for clip in clips])
        self.mixed += sum([clip.is_mixed for clip in clips])


class Corpus:
    """Utterances whose files have been found. `clips` makes them the source of a job.

    Each of the `groups` is an `UtteranceList`, or else a stream that can be read once. A job with
    --parts has a group for each part, and any other job has one.
    """

    def __init__(
        self,
        job: Job,
        groups: Sequence[Iterable[Utterance]],
        locator: ErrorLocator,
        options: CorpusOptions,
    ) -> None:
        self.job = job
        self.groups = groups
        self.locator = locator
        self.options = options
        self.cutter = Cutter(options, job.warnings)
        self.totals = AudioTotals()
        self.measures_recordings = False  # for the reco2dur of a speed-perturbed data directory

    @staticmethod
    def read(
        job: Job,
        access: TableAccess,
        audio: str,
        segments: str | None,
        options: CorpusOptions,
        annotations: AnnotationRequest,
    ) -> "Corpus":
        """Read the lists, and report all that they show to be wrong before any audio is read.

        An input that brings its audio along, such as an archive on a pipe, is read as the job goes.
        """
        lists = CorpusLists(
            parse_rspecifier(audio),
            segments,
            access,
            options.manifests,
            annotations,
            jobs=job.options.jobs,
        )
        is_stream, chunks = lists.start()
        utterances: Iterable[Utterance]
        if is_stream:
            utterances = itertools.chain.from_iterable(lists.located(chunks, None))
        else:
            utterances = UtteranceList(preflight(job, lists, chunks))
        corpus = Corpus(job, [utterances], lists.locator, options)
        corpus.totals.other_files = lists.other_files  # A stream goes on adding to it.
        corpus.totals.dialect = lists.dialect
        return corpus

    def guess_seconds(self) -> float:
        """About how much audio there is. A stream counts for nothing."""
        return sum(group.guess_seconds() for group in self._listed_groups())

    def clips(self, consumer: ClipConsumer | None = None) -> BatchSource[Any, CorpusClip]:
        """The source for `Job.map`, with batches of the size that `consumer` wants.

        What the source lists before it opens a clip is its own affair, hence the `Any`.
        """
        job, consumer = self.job, consumer or ClipConsumer()
        uses = RecordingUses()
        for group in self._listed_groups():
            for source, count in group.uses.counts.items():
                uses.add(source, count, group.uses.ends[source])
        recordings = RecordingOpener(job.commands, job.spool, uses, job.pool.threads)
        job.cleanup.callback(recordings.close)
        makes_variants = bool(Variants(self.options.inputs))
        if makes_variants:
            return _VariantSource(self, recordings, consumer)
        return _UtteranceSource(self, recordings, consumer)

    def _listed_groups(self) -> list[UtteranceList]:
        return [group for group in self.groups if isinstance(group, UtteranceList)]


def preflight(
    job: Job, lists: CorpusLists, chunks: Iterable[UtteranceChunk], known_bad: Failures = ()
) -> Iterator[UtteranceChunk]:
    """Yield the utterances whose files are there. At the end, report all the others together."""
    bad = list(known_bad)
    found = 0
    for chunk in lists.located(chunks, lambda key, error: bad.append((key, error))):
        found += len(chunk)
        yield chunk
    job.ledger.total = job.ledger.total or found + len(bad)
    if job.problems.count and len(bad) > job.ledger.allowance():
        # Malformed lines end the job anyway. One message then names the missing files too.
        for _, error in bad:
            job.problems.add(error.message, error.hint)
    job.problems.raise_if_any()
    job.leave_out(bad)


class _ClipSource(BatchSource[Listed, CorpusClip]):
    """What the two sources below share. They differ only in when a recording is opened."""

    def __init__(self, corpus: Corpus, recordings: RecordingOpener, consumer: ClipConsumer) -> None:
        job = corpus.job
        self._corpus = corpus
        self._recordings = recordings
        self._consumer = consumer
        self._opener = ClipOpener(recordings, corpus.cutter, consumer)
        self._unpacker = ShardUnpacker(job.inputs, job.spool, corpus.options.manifests)
        job.cleanup.callback(self._unpacker.close)
        self.new_arena = consumer.new_arena  # type: ignore[method-assign]
        self.batch_bytes = consumer.batch_bytes
        if job.pool.threads >= 4:  # Python's work on each batch is not shared among the threads.
            self.batch_bytes = max(self.batch_bytes, 2 * BLOCK_BYTES)

    def count(self, done: Sequence[CorpusClip]) -> None:
        self._corpus.totals.add(done)

    def finish(self) -> None:
        self._consumer.finish(self._corpus.totals.rates)


class _UtteranceSource(_ClipSource[Utterance]):
    """Each line of the list gives one clip. The thread that takes a batch opens it."""

    def groups(self) -> Iterator[Iterable[UtteranceChunk]]:
        for group in self._corpus.groups:
            if isinstance(group, UtteranceList) and not group.has_shards:
                yield group.chunks()
            else:
                yield one_by_one(self._unpacker.attach(group))

    def guess_bytes(self, chunk: UtteranceChunk) -> list[float]:
        guesses = self._consumer.guess_bytes(guess_durations(chunk))
        return [size or self.batch_bytes for size in guesses]  # An unknown one fills a batch.

    def open(
        self, listed: UtteranceChunk, memory: BatchMemory
    ) -> tuple[Sequence[CorpusClip], dict[int, DataError]]:
        arena = memory.results if self._consumer.keeps_samples else memory.scratch
        clips, errors = self._opener.open_batch(listed, arena, MAX_BATCH_GROWTH * self.batch_bytes)
        if any(column(listed, Utterance.segment)):  # Only segments share recordings.
            sources = column(listed, Utterance.source)
            self._recordings.used(Counter(sources[: len(clips) + len(errors)]))
        return clips, errors

    def blame(self, listed: Utterance, error: DataError) -> DataError:
        return self._corpus.locator.blame(listed, error)


class _ListedVariant(NamedTuple):
    key: str
    line: Utterance
    clip: CorpusClip | DataError
    is_last_of_line: bool = False


class _VariantSource(_ClipSource[_ListedVariant]):
    """A line gives several clips, with --speed, --channel each or --chunk.

    Their number shows only when the recording is open. So the threads open a few lines ahead of
    the batches, and the clips of one long recording can be shared among all of them.
    """

    def groups(self) -> Iterator[Iterable[Sequence[_ListedVariant]]]:
        for group in self._corpus.groups:
            yield one_by_one(self._variants_of_all(self._unpacker.attach(group)))

    def _variants_of_all(self, lines: Iterable[Utterance]) -> Iterator[_ListedVariant]:
        variants = Variants(self._corpus.options.inputs)

        def open_line(line: Utterance) -> Iterator[_ListedVariant]:
            corpus = self._corpus
            try:
                clips = self._opener.open_variants(
                    line, variants, corpus.job.spool, measures_recording=corpus.measures_recordings
                )
            except DataError as error:
                return iter([_ListedVariant(line.key, line, error.with_traceback(None))])
            finally:
                self._recordings.used({line.source: 1})
            return (_ListedVariant(clip.key, line, clip) for clip in clips)

        # An open line may hold decoded audio, so it counts double and fewer of them wait.
        for of_line in self._corpus.job.pool.map_weighted(open_line, ((x, 2) for x in lines)):
            last = next(of_line)
            for following in of_line:
                yield last
                last = following
            yield last._replace(is_last_of_line=True)

    def guess_bytes(self, chunk: Sequence[_ListedVariant]) -> list[float]:
        seconds = [0 if isinstance(x.clip, DataError) else x.clip.seconds for x in chunk]
        return self._consumer.guess_bytes(seconds)

    def open(
        self, listed: Sequence[_ListedVariant], memory: BatchMemory
    ) -> tuple[list[CorpusClip], dict[int, DataError]]:
        clips: list[CorpusClip] = []
        errors: dict[int, DataError] = {}
        size = 0.0
        for position, (_, _, clip, _) in enumerate(listed):
            try:
                if isinstance(clip, DataError):
                    raise clip
                self._opener.check_variant(clip)
            except DataError as error:
                errors[position] = error.with_traceback(None)
                continue
            clips.append(clip)
            clip_bytes = self._consumer.bytes_for(clip, clip.length)
            size += clip_bytes
            if size >= MAX_BATCH_GROWTH * self.batch_bytes or clip_bytes > LONG_BYTES:
                break
        return clips, errors

    def blame(self, listed: _ListedVariant, error: DataError) -> DataError:
        return self._corpus.locator.blame(listed.line._replace(key=listed.key), error)

    def lines_in(self, listed: Sequence[_ListedVariant]) -> int:
        return sum(variant.is_last_of_line for variant in listed)
