"""`featkit.open_corpus`: the commands' own reader, for programs that compute something else."""

import contextlib
import functools
import itertools
import numbers
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Literal, NoReturn

import numpy as np
from numpy.typing import NDArray

from featkit._audio.base import BadAudio, Samples
from featkit._corpus.clips import CorpusClip, CorpusOptions, Cutter
from featkit._corpus.corpus import Corpus
from featkit._corpus.data_dir import data_dir_files
from featkit._corpus.indexed import RandomReaders
from featkit._corpus.lists import AnnotationRequest
from featkit._corpus.live import AudioInput, as_given, audio_name
from featkit._corpus.opening import ClipConsumer, refuse_absurd_rate
from featkit._corpus.utterances import Utterance, UtteranceList, in_chunks, one_line
from featkit._corpus.variants import Variants
from featkit._errors import DataError, Filtered, UsageError
from featkit._frontend.front_end import FrontEnd, spec_of
from featkit._frontend.load_audio import check_resampling, resampled
from featkit._frontend.resolver import FrontEndOptions
from featkit._frontend.settings import ExtractionSettings
from featkit._io.inputs import Inputs
from featkit._io.specifiers import PathName, optional_name
from featkit._jit.arena import Arena
from featkit._job.batch import Batch
from featkit._job.job import Job
from featkit._job.ledger import Failures, JobWarnings
from featkit._options.job import InputOptions, JobOptions, ManifestOptions
from featkit._options.keywords import also_takes
from featkit._rows import LONG_BYTES, Rows, read_whole
from featkit._tables.access import TableAccess

# A loop keeps the samples of the utterances that it has just passed, up to this much. That serves
# a program that collects a batch before it loads it, and still lets `list(corpus)` fit in memory.
_RECENT_BYTES = 2**26
_PICKLE_VERSION = 1  # of an utterance


@also_takes(InputOptions, ManifestOptions, without=("vtln_map", "utt2spk", "text"))
def open_corpus(
    audio: AudioInput,
    *,
    front: FrontEnd | None = None,
    segments: PathName | None = None,
    text: PathName | None = None,
    utt2spk: PathName | None = None,
    skip_bad: int | str | None = None,
    allow_commands: bool = False,
    command_timeout: float | None = None,
    jobs: int | None = None,
    **options: Any,
) -> "AudioCorpus":
    """Open any AUDIO, a data directory, a `Dataset` or a `CutSet`, to loop over its utterances.

    The keywords are the flags of `featkit fbank` that concern its input, with underscores. With a
    `front`, channels are chosen and segments are rounded as the command does for that front end.

    >>> import featkit
    >>> for utterance in featkit.open_corpus("clips"):
    ...     samples, rate = utterance.load(sample_rate=8000)
    >>> utterance.key, rate
    ('spk2-utt2', 8000)
    """
    if not isinstance(front, FrontEnd | None):
        raise UsageError(f"front must be a featkit.FrontEnd, not {front!r:.60}")
    lists = {"segments": segments, "text": text, "utt2spk": utt2spk}
    job_options = JobOptions(
        jobs=jobs, skip_bad=skip_bad, allow_commands=allow_commands, command_timeout=command_timeout
    )
    return AudioCorpus(
        audio_name(audio),
        {name: optional_name(path) for name, path in lists.items()},
        front,
        job_options,
        {name: value for name, value in options.items() if value is not None},
    )


class CorpusUtterance:
    """One utterance of a corpus. `text` and `speaker` are None if the corpus has none."""

    __module__ = "featkit"

    def __init__(self, corpus: "AudioCorpus", clip: CorpusClip, memory: Arena) -> None:
        if not clip.length:
            raise BadAudio("it holds no samples")
        notes = corpus._variants.notes_of(clip.utterance, clip.variant)
        self.key = clip.key
        self.text = None if notes.text is None else one_line(notes.text)
        self.speaker = notes.speaker
        self.duration = clip.seconds
        self.sample_rate = clip.rate
        # Where to read it again. An utterance from a pickle has its samples instead.
        self._origin: tuple[AudioCorpus, Utterance] | None = corpus, clip.utterance
        self._samples: Samples | Rows | None
        if 2 * clip.length > LONG_BYTES:
            self._samples = clip.lazy_samples()
        else:
            self._samples = clip.samples(memory).copy()

    def load(
        self, sample_rate: int | None = None, *, resampler: Literal["kaldi", "soxr"] = "kaldi"
    ) -> tuple[NDArray[np.float32], int]:
        """Return float32 samples with full scale at ±1, and their rate, as `load_audio` does."""
        check_resampling(sample_rate, resampler)
        stored = self._stored_samples()
        samples, rate = resampled(stored, self.sample_rate, sample_rate, resampler, self.key)
        return samples.copy() if samples is self._samples else samples, rate

    def _stored_samples(self) -> Samples:
        samples = self._samples
        if isinstance(samples, np.ndarray):
            return samples
        assert self._origin
        corpus, line = self._origin
        if samples is None:
            return corpus._open_again(line, self.key)._stored_samples()
        with corpus._locating_errors(line, self.key):
            return read_whole(samples)

    def _forget_samples(self) -> None:
        assert self._origin
        source = self._origin[1].source
        if all(part.kind != "device" for part in source.parts or [source]):  # A pipe is read once.
            self._samples = None

    def __repr__(self) -> str:
        return f"<CorpusUtterance {self.key}: {self.duration:.2f} s at {self.sample_rate} Hz>"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the samples, so that a DataLoader's worker can return an utterance."""
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return {"version": _PICKLE_VERSION, "fields": fields, "samples": self._stored_samples()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] != _PICKLE_VERSION:
            cause = f"this utterance was pickled in version {state['version']}"
            raise DataError(cause, "Load it with a newer featkit.")
        vars(self).update(state["fields"])
        self._origin = None
        self._samples = state["samples"]


class _SampleConsumer(ClipConsumer):
    def check_rate(self, rate: int, warp: float | None) -> None:
        refuse_absurd_rate(rate)  # Now, when skip_bad can still pass over it, and not in `load`.


class AudioCorpus:
    """What `open_corpus` returns. Each loop over it reads the audio again, ahead and on threads.

    `len(corpus)` and `corpus[i]` work if the utterances can be counted and reached without reading
    the audio. Otherwise they raise `TypeError` with the reason.

    `skipped` has the bad utterances that have been left out so far, and `filtered` those that were
    too short. Both map a key to the reason.
    """

    __module__ = "featkit"

    def __init__(
        self,
        audio: str,
        lists: dict[str, str | None],
        front: FrontEnd | None,
        job_options: JobOptions,
        options: dict[str, Any],
    ) -> None:
        self.skipped: dict[str, str] = {}
        self.filtered: dict[str, str] = {}
        self._keywords = {"audio": as_given(audio), "front": front, **lists, **options}
        if "wav.scp" in (directory := data_dir_files(audio)):
            audio = directory["wav.scp"]
            lists = {name: path or directory.get(name) for name, path in lists.items()}
        self._audio = audio
        self._lists = lists
        self._job_options = job_options
        self._folder = os.getcwd()  # where relative paths start
        self._warnings = JobWarnings()  # shared by all loops, so that each warning comes once
        self._listed: UtteranceList | None = None  # None for a stream
        self._missing = 0  # utterances that were skipped while the lists were read
        # A stream has been begun and may not come again, so the first loop goes on with it.
        self._begun: tuple[Corpus, contextlib.ExitStack] | None = None
        with contextlib.ExitStack() as open_job:
            job = open_job.enter_context(Job(job_options))
            self._options = _corpus_options(front, options, job.inputs)
            corpus = self._read_lists(job)
            [utterances] = corpus.groups
            if isinstance(utterances, UtteranceList):
                self._listed, self._missing = utterances, job.ledger.skipped
                if not utterances:
                    job.ledger.close(0)  # This raises the error for an empty input.
            else:
                self._begun = corpus, open_job.pop_all()
        self._locator = corpus.locator
        self._variants = Variants(self._options.inputs)
        cutter = Cutter(self._options, self._warnings)
        self._readers = RandomReaders(cutter, _SampleConsumer(), job_options.command_timeout)

    def __iter__(self) -> Iterator[CorpusUtterance]:
        def read(batch: Batch[CorpusClip]) -> Batch[CorpusUtterance]:
            return batch.map(lambda clip: CorpusUtterance(self, clip, batch.memory.results))

        recent: deque[tuple[CorpusUtterance, float]] = deque()
        recent_bytes = 0.0
        with self._corpus_in_a_job() as corpus:
            batches = corpus.job.map(corpus.clips(_SampleConsumer()), read)
            for utterance in itertools.chain.from_iterable(batches):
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
        if not isinstance(index, numbers.Integral):
            raise TypeError(f"a corpus is indexed by one whole number, not by {index!r:.60}")
        line = self._indexable_list()[int(index)]
        return self._open_again(line, line.key)

    def __contains__(self, key: object) -> NoReturn:
        """Python would otherwise read all the audio, only to find nothing."""
        raise TypeError("a corpus cannot be searched. Loop over it, and compare the keys")

    def __repr__(self) -> str:
        return f"<AudioCorpus {self._locator.audio}>"

    def __reduce__(self) -> tuple[Callable[[], "AudioCorpus"], tuple[()]]:
        """A pickle holds only the call of `open_corpus`, so it opens in any later release."""
        of_job = "skip_bad", "allow_commands", "command_timeout", "jobs"
        keywords = self._keywords | {name: getattr(self._job_options, name) for name in of_job}
        return functools.partial(open_corpus, **keywords), ()

    def _begin(self, job: Job) -> TableAccess:
        job.warnings = self._warnings
        access = job.begin(self._audio)
        job.ledger.action = "read"
        job.ledger.on_left_out = self._note_left_out
        return access

    def _note_left_out(self, failures: Failures) -> None:
        for key, error in failures:
            (self.filtered if isinstance(error, Filtered) else self.skipped)[key] = error.message

    def _read_lists(self, job: Job) -> Corpus:
        lists = self._lists
        annotations = AnnotationRequest(
            utt2spk=lists["utt2spk"] or "", text=lists["text"] or "", notes=True, uses_text=False
        )
        access = self._begin(job)
        return Corpus.read(job, access, self._audio, lists["segments"], self._options, annotations)

    @contextlib.contextmanager
    def _corpus_in_a_job(self) -> Iterator[Corpus]:
        if self._begun:
            (corpus, open_job), self._begun = self._begun, None
            with open_job:
                yield corpus
            return
        with Job(self._job_options) as job:
            listed = self._listed
            if listed is None:
                yield self._read_lists(job)
                return
            self._begin(job)
            job.ledger.skipped = self._missing
            job.ledger.total = self._missing + len(listed)
            if os.getcwd() != self._folder:
                listed = UtteranceList(in_chunks(map(self._anchored, listed)))
            yield Corpus(job, [listed], self._locator, self._options)

    def _anchored(self, line: Utterance) -> Utterance:
        """The same line for a program that has changed its working directory since the start."""
        return line._replace(source=line.source.anchored_at(self._folder))

    def _indexable_list(self) -> UtteranceList:
        inputs = self._options.inputs
        if self._listed is None or self._listed.source_kinds & {"packed", "device"}:
            cause = "it can only be read from its start"
        elif self._variants:
            cause = "speed, chunk and channel='each' make several utterances of each line"
        elif inputs.min_duration or inputs.min_segment_length:
            cause = "only the audio tells which utterances are long enough"
        else:
            return self._listed
        name = self._locator.audio
        raise TypeError(f"{name} has no length or index, since {cause}. Loop over it")

    def _open_again(self, line: Utterance, key: str) -> CorpusUtterance:
        """Read one utterance outside any loop. Threads and forked workers may do so at once."""
        reader = self._readers.current()
        with self._locating_errors(line, key):
            located = line if os.getcwd() == self._folder else self._anchored(line)
            if not located.source.spooled:
                [located] = reader.unpacker.attach([located])
            if not self._variants:
                return CorpusUtterance(self, reader.opener.open(located), Arena())
            for clip in reader.opener.open_variants(located, self._variants, reader.spool):
                if clip.key == key:
                    return CorpusUtterance(self, clip, Arena())
            raise DataError("it has changed since it was first read")

    @contextlib.contextmanager
    def _locating_errors(self, line: Utterance, key: str) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            raise self._locator.blame(line._replace(key=key), error) from None


def _corpus_options(
    front: FrontEnd | None, keywords: dict[str, Any], inputs: Inputs
) -> CorpusOptions:
    """Check the keywords. The front end's channel and rounding hold unless a keyword sets them."""
    given = CorpusOptions.of(FrontEndOptions("fbank", **keywords).resolve(inputs))
    if front is None:
        return given
    of_inputs = {name: keywords[name] for name in keywords.keys() & InputOptions.fields()}
    settings = ExtractionSettings.for_front_end(spec_of(front), given.manifests, **of_inputs)
    is_chosen = given.is_channel_chosen or settings.is_channel_chosen
    return CorpusOptions.of(settings)._replace(is_channel_chosen=is_chosen)
