"""What `cmvn` and `pack` share: their IN is stored features, or audio to compute features from."""

import os
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from featkit._corpus.data_dir import data_dir_files
from featkit._corpus.forms import form_by_name
from featkit._corpus.lists import AnnotationRequest
from featkit._corpus.live import LiveAudio
from featkit._corpus.probes import looks_like_audio
from featkit._errors import UsageError
from featkit._extraction.extractor import BatchExtractor, ComputedMatrix, extraction_summary
from featkit._extraction.from_audio import read_corpus
from featkit._frontend.backends import check_device_and_backend
from featkit._frontend.resolver import FrontEndOptions
from featkit._frontend.settings import ExtractionSettings
from featkit._io.specifiers import ReadSpecifier, parse_rspecifier
from featkit._job.batch import Batch, Stage
from featkit._job.job import Job
from featkit._job.summaries import Summary
from featkit._options.declare import as_flag
from featkit._options.job import ExtractionJobOptions, ExtractionOutputOptions, ManifestOptions
from featkit._tables.access import TableAccess
from featkit._tables.corpus_tables import find_stored_features

T = TypeVar("T")

# The keywords of an extraction that these commands do not offer.
PARTS_KEYWORDS = "parts", "part", "scheduler"
# These choose among the fields of a corpus, whether its audio is read or its features.
_COLUMN_KEYWORDS = "text_column", "speaker_column"


class FoundAudio(NamedTuple):
    """The AUDIO and --segments that an IN stands for."""

    audio: str
    segments: str | None


def find_audio(
    source: str,
    segments: str | None,
    audio_keywords: list[str],
    access: TableAccess,
    manifests: ManifestOptions,
    *,
    names_front_end: bool = False,
) -> FoundAudio | None:
    """Tell whether IN is audio. For stored features, return None and refuse any option for audio.

    `audio_keywords` are the options that the user gave and that only audio takes. They decide for
    a stream, which cannot be looked into, and for a data directory or cuts that have both.
    `names_front_end` is for an option such as pack's --preset, which features take too.
    """
    lists = data_dir_files(source)
    if "wav.scp" in lists and (audio_keywords or "feats.scp" not in lists):
        return FoundAudio(lists["wav.scp"], segments or lists.get("segments"))
    if found := find_stored_features(parse_rspecifier(source).name, access):
        audio_keywords = [name for name in audio_keywords if name not in _COLUMN_KEYWORDS]
        # --audio-root and its like say how a corpus is laid out, and ask for no new features.
        asks_for_audio = set(audio_keywords) - ManifestOptions.fields().keys()
        is_audio = found.has_audio and bool(asks_for_audio or segments or names_front_end)
    elif isinstance(source, LiveAudio):
        is_audio = True
    elif _is_on_disk(source):
        is_audio = not lists and looks_like_audio(source, access, manifests)
    else:
        is_audio = bool(audio_keywords or segments)
    if is_audio:
        return FoundAudio(source, segments)
    if audio_keywords or segments is not None:
        flag = as_flag(audio_keywords[0] if audio_keywords else "segments")
        hint = "To compute them anew, add --features fbank." if found and found.has_audio else ""
        raise UsageError(f"{source} holds features, and {flag} is not an option for those", hint)
    return None


def _is_on_disk(source: str) -> bool:
    """Whether it is a file, a folder or a range of shards, and so can be read more than once."""
    path = parse_rspecifier(source).name
    return os.path.isfile(path) or form_by_name(ReadSpecifier("", path)) in ("folder", "range")


def resolve_for_audio(
    command: str,
    job: Job,
    job_options: ExtractionJobOptions,
    front_end: FrontEndOptions,
    *,
    with_model_cmvn: bool = True,
) -> ExtractionSettings:
    """Resolve the front end, and refuse the options of `fbank` that this command has no use for."""
    check_device_and_backend(job_options.device, job_options.backend)
    settings = front_end.resolve(
        job.inputs, allow_commands=job_options.allow_commands, with_model_cmvn=with_model_cmvn
    )
    if job_options.is_in_parts:
        raise UsageError(f"{command} makes no parts", "Store the features, and run it on those.")
    for name in front_end.given:
        if name in ExtractionOutputOptions.fields():
            raise UsageError(f"{command} writes no table of features, so it has no {as_flag(name)}")
    return settings


class FeaturesOfAudio:
    """The features of a corpus, computed as `fbank` does, for a job that uses them at once."""

    def __init__(
        self,
        job: Job,
        job_options: ExtractionJobOptions,
        access: TableAccess,
        audio: FoundAudio,
        settings: ExtractionSettings,
        annotations: AnnotationRequest | None = None,
    ) -> None:
        self._job = job
        self._settings = settings
        self._corpus = read_corpus(job, access, audio.audio, audio.segments, settings, annotations)
        self._extractor = BatchExtractor.for_corpus(self._corpus, settings.features, job_options)

    def map(self, next_stage: Stage[ComputedMatrix, T]) -> Iterator[Batch[T]]:
        """Compute the features and take them through one more stage, as `Job.map` does."""
        extractor = self._extractor
        return self._job.map(self._corpus.clips(extractor), extractor.compute, next_stage)

    def summary(self) -> Summary:
        corpus, backend = self._corpus, self._extractor.backend
        return extraction_summary(
            self._job, corpus.totals, self._settings, backend.device, backend.name
        )
