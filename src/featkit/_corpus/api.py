"""`featkit.open_corpus`: the commands' own reader, for programs that compute something else."""

import contextlib
import functools
import itertools
import operator
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import NDArray

from featkit._audio.base import Samples
from featkit._audio.recordings import RecordingOpener, RecordingUses
from featkit._corpus.clips import CorpusClip, Cutter
from featkit._corpus.corpus import Corpus
from featkit._corpus.data_dir import data_dir_files
from featkit._corpus.lists import AnnotationRequest, CorpusLists, ErrorLocator
from featkit._corpus.opening import ClipConsumer, ClipOpener
from featkit._corpus.unpacker import ShardUnpacker
from featkit._corpus.utterances import Utterance, UtteranceList, one_line
from featkit._corpus.variants import Variants
from featkit._errors import DataError
from featkit._frontend.load_audio import check_resampling, resampled
from featkit._frontend.resolver import FrontEndOptions
from featkit._io.inputs import Inputs
from featkit._io.processes import ChildProcesses
from featkit._io.specifiers import PathName, optional_name, parse_rspecifier
from featkit._io.spool import Spool
from featkit._jit.arena import Arena
from featkit._job.batch import Batch
from featkit._job.job import Job
from featkit._job.ledger import JobWarnings
from featkit._options.job import InputOptions, JobOptions, ManifestOptions
from featkit._options.keywords import also_takes
from featkit._rows import LONG_BYTES, Rows, read_whole

# A loop keeps the samples of the utterances that it has just passed, up to this much. That serves
# a program that collects a batch before it loads it, and still lets `list(corpus)` fit in memory.
_RECENT_BYTES = 2**26


@also_takes(InputOptions, ManifestOptions, without=("vtln_map", "utt2spk", "text"))
def open_corpus(
    audio: PathName,
    *,
    segments: PathName | None = None,
    text: PathName | None = None,
    utt2spk: PathName | None = None,
    skip_bad: int | str | None = None,
    allow_commands: bool = False,
    command_timeout: float | None = None,
    jobs: int | None = None,
    **options: Any,
) -> "AudioCorpus":
    """Open any AUDIO, or a data directory, to loop over its utterances.

    The keywords are the flags of `featkit fbank` that concern its input, with underscores.

    >>> import featkit
    >>> for utterance in featkit.open_corpus("clips"):
    ...     samples, rate = utterance.load(sample_rate=8000)
    >>> utterance.key, rate
    ('spk2-utt2', 8000)
    """
    lists = {"segments": segments, "text": text, "utt2spk": utt2spk}
    job_options = JobOptions(
        jobs=jobs, skip_bad=skip_bad, allow_commands=allow_commands, command_timeout=command_timeout
    )
    names = {name: optional_name(path) for name, path in lists.items()}
    return AudioCorpus(os.fspath(audio), names, job_options, options)


class CorpusUtterance:
    """One utterance of a corpus. `text` and `speaker` are None if the corpus has none."""

    __module__ = "featkit"

    def __init__(self, corpus: "AudioCorpus", clip: CorpusClip, memory: Arena) -> None:
        notes = corpus._variants.notes_of(clip.utterance, clip.variant)
        self.key = clip.key
        self.text = None if notes.text is None else one_line(notes.text)
        self.speaker = notes.speaker
        self.duration = clip.seconds
        self.sample_rate = clip.rate
        self._corpus = corpus
        self._line = clip.utterance
        self._samples: Samples | Rows | None = _read(clip, memory)

    def load(
        self, sample_rate: int | None = None, *, resampler: Literal["kaldi", "soxr"] = "kaldi"
    ) -> tuple[NDArray[np.float32], int]:
        """Return float32 samples with full scale at ±1, and their rate, as `load_audio` does."""
        check_resampling(sample_rate, resampler)
        stored = self._samples
        with self._corpus._blaming(self._line, self.key):
            if stored is None:
                stored = self._corpus._reopen(self._line, self.key)._samples
                assert stored is not None
            samples = read_whole(stored)
        loaded, rate = resampled(samples, self.sample_rate, sample_rate, resampler, self.key)
        return loaded.copy() if loaded is stored else loaded, rate

    def _forget_samples(self) -> None:
        source = self._line.source
        if all(part.kind != "device" for part in source.parts or [source]):  # A pipe is read once.
            self._samples = None

    def __repr__(self) -> str:
        return f"<CorpusUtterance {self.key}: {self.duration:.2f} s at {self.sample_rate} Hz>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an utterance cannot be pickled. Send its samples, or its corpus and index")


def _read(clip: CorpusClip, memory: Arena) -> Samples | Rows:
    """Read a short clip into an array of its own. A long one is read when it is loaded."""
    return clip.lazy_samples() if 2 * clip.length > LONG_BYTES else clip.samples(memory).copy()


class AudioCorpus:
    """What `open_corpus` returns. Each loop over it reads the audio again, ahead and on threads.

    `len(corpus)` and `corpus[i]` work if the utterances can be counted and reached without reading
    the audio. Otherwise they raise `TypeError` with the reason.
    """

    __module__ = "featkit"

    def __init__(
        self,
        audio: str,
        lists: dict[str, str | None],
        job_options: JobOptions,
        options: dict[str, Any],
    ) -> None:
        self._arguments = audio, lists, options
        if "wav.scp" in (directory := data_dir_files(audio)):
            audio = directory["wav.scp"]
            lists = {name: path or directory.get(name) for name, path in lists.items()}
        self._audio = audio
        self._lists = lists
        self._job_options = job_options
        self._warnings = JobWarnings()  # shared by all loops, so that each warning comes once
        self._listed: UtteranceList | None = None  # None for a stream
        self._skipped = 0  # utterances whose files are missing
        with contextlib.ExitStack() as open_job:
            job = open_job.enter_context(Job(job_options))
            self._settings = FrontEndOptions("fbank", **options).resolve(job.inputs)
            corpus = self._read_lists(job)
            [utterances] = corpus.groups
            # A stream has been begun and may not come again, so the first loop goes on with it.
            self._begun: tuple[Corpus, contextlib.ExitStack] | None = None
            if isinstance(utterances, UtteranceList):
                self._listed, self._skipped = utterances, job.ledger.skipped
                if not utterances:
                    job.ledger.close(0)
            else:
                self._begun = corpus, open_job.pop_all()
        self._locator: ErrorLocator = corpus.locator
        self._variants = Variants(self._settings.inputs)

    def _read_lists(self, job: Job) -> Corpus:
        job.warnings = self._warnings
        access = job.begin(self._audio)
        job.ledger.action = "read"
        annotations = AnnotationRequest(
            utt2spk=self._lists["utt2spk"] or "", text=self._lists["text"] or "", notes=True
        )
        lists = CorpusLists(
            parse_rspecifier(self._audio),
            self._lists["segments"],
            access,
            self._settings.manifests,
            annotations,
        )
        return Corpus.read(job, lists, self._settings)

    @contextlib.contextmanager
    def _corpus_in_a_job(self) -> Iterator[Corpus]:
        if self._begun:
            (corpus, open_job), self._begun = self._begun, None
            with open_job:
                yield corpus
            return
        with Job(self._job_options) as job:
            if self._listed is None:
                yield self._read_lists(job)
                return
            job.warnings = self._warnings
            job.begin(self._audio)
            job.ledger.action = "read"
            job.ledger.skipped = self._skipped
            job.ledger.total = self._skipped + len(self._listed)
            yield Corpus(job, [self._listed], self._locator, self._settings)

    def __iter__(self) -> Iterator[CorpusUtterance]:
        def read(batch: Batch[CorpusClip]) -> Batch[CorpusUtterance]:
            return batch.map(lambda clip: CorpusUtterance(self, clip, batch.memory.results))

        recent: deque[tuple[CorpusUtterance, float]] = deque()
        recent_bytes = 0.0
        with self._corpus_in_a_job() as corpus:
            for utterance in itertools.chain.from_iterable(corpus.job.map(corpus.clips(), read)):
                yield utterance
                size = 4 * utterance.duration * utterance.sample_rate
                recent.append((utterance, size))
                recent_bytes += size
                while recent_bytes > _RECENT_BYTES:
                    oldest, size = recent.popleft()
                    oldest._forget_samples()
                    recent_bytes -= size

    def __len__(self) -> int:
        return len(self._indexable_list())

    def __bool__(self) -> bool:
        return True  # An empty input is refused when it is opened.

    def __getitem__(self, index: int) -> CorpusUtterance:
        line = self._indexable_list()[operator.index(index)]
        with self._blaming(line, line.key):
            return self._reopen(line, line.key)

    def _indexable_list(self) -> UtteranceList:
        inputs = self._settings.inputs
        if self._listed is None or self._listed.source_kinds & {"packed", "device"}:
            cause = "it can only be read from its start"
        elif self._variants:
            cause = "speed, chunk and channel='each' make several utterances of each line"
        elif inputs.min_duration or inputs.min_segment_length:
            cause = "only the audio tells which utterances are long enough"
        else:
            return self._listed
        raise TypeError(
            f"{self._locator.audio} has no length or index, since {cause}. Loop over it"
        )

    def _reopen(self, line: Utterance, key: str) -> CorpusUtterance:
        """Read one utterance outside any loop. Threads and forked workers may do so at once."""
        spool = Spool()
        with (
            ChildProcesses(self._job_options.command_timeout) as commands,
            contextlib.closing(RecordingOpener(commands, spool, RecordingUses(), 1)) as recordings,
        ):
            if not line.source.spooled:
                unpacker = ShardUnpacker(Inputs(commands), spool, self._settings.manifests)
                [line] = unpacker.attach([line])
            opener = ClipOpener(recordings, Cutter(self._settings, self._warnings), ClipConsumer())
            if self._variants:
                clips = opener.open_variants(line, self._variants, spool)
                clip = next((clip for clip in clips if clip.key == key), None)
                if clip is None:
                    raise DataError("it has changed since it was first read")
            else:
                clip = opener.open(line)
            return CorpusUtterance(self, clip, Arena())

    @contextlib.contextmanager
    def _blaming(self, line: Utterance, key: str) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            raise self._locator.blame(line._replace(key=key), error) from None

    def __repr__(self) -> str:
        return f"<AudioCorpus {self._locator.audio}>"

    def __reduce__(self) -> tuple[Callable[[], "AudioCorpus"], tuple[()]]:
        """A pickle holds only the call of `open_corpus`, so it opens in any later release."""
        audio, lists, options = self._arguments
        shared = "skip_bad", "allow_commands", "command_timeout", "jobs"
        keywords: dict[str, Any] = (
            lists | options | {name: getattr(self._job_options, name) for name in shared}
        )
        return functools.partial(open_corpus, audio, **keywords), ()
