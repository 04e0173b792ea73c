"""`featkit fbank` and its like: from a corpus to a table of features."""

import os
from typing import Any

from featkit._corpus.live import AudioInput, audio_name, refuse_if_live
from featkit._extraction.extractor import BatchExtractor, extraction_summary
from featkit._extraction.from_audio import open_feature_table, read_corpus
from featkit._extraction.written_lists import annotations_for
from featkit._frontend.backends import check_device_and_backend
from featkit._frontend.resolver import FrontEndOptions
from featkit._io.replacing import FEATURE_ARCHIVE_FILE
from featkit._io.specifiers import PathName, optional_name
from featkit._job.job import Job
from featkit._job.summaries import Summary
from featkit._options.job import ExtractionJobOptions
from featkit._options.keywords import also_takes
from featkit._tables.writers import open_writer


@also_takes(ExtractionJobOptions, FrontEndOptions)
def extract_fbank(
    audio: AudioInput,
    output: PathName,
    index: PathName | None = None,
    *,
    segments: PathName | None = None,
    **flags: Any,
) -> Summary:
    """Do what `featkit fbank AUDIO OUT` does. The keywords are its flags, with underscores.

    `audio` may also be a Hugging Face `Dataset` or `IterableDataset`, or lhotse's `CutSet`.

    Shell commands inside files run only with `allow_commands=True`. `progress` is called with the
    utterances done and their total, if that is known. Warnings go to the logger `featkit`.

    >>> import featkit
    >>> featkit.extract_fbank("clips", "out.ark", "out.scp", num_mel_bins=40).utterances
    4
    """
    return _extract("fbank", audio, output, index, segments, flags)


@also_takes(ExtractionJobOptions, FrontEndOptions)
def extract_mfcc(
    audio: AudioInput,
    output: PathName,
    index: PathName | None = None,
    *,
    segments: PathName | None = None,
    **flags: Any,
) -> Summary:
    """Do what `featkit mfcc AUDIO OUT` does. The keywords are as for `extract_fbank`.

    >>> import featkit
    >>> featkit.extract_mfcc("clips", "out.ark", "out.scp", use_energy=False).utterances
    4
    """
    return _extract("mfcc", audio, output, index, segments, flags)


@also_takes(ExtractionJobOptions, FrontEndOptions)
def extract_features(
    audio: AudioInput,
    output: PathName,
    index: PathName | None = None,
    *,
    features: str = "fbank",
    segments: PathName | None = None,
    **flags: Any,
) -> Summary:
    """Do what the command does that `features` names: fbank, mfcc, plp, spectrogram or pitch.

    The other keywords are as for `extract_fbank`.

    >>> import featkit
    >>> featkit.extract_features("clips", "out.ark", features="pitch", process=True).utterances
    4
    """
    return _extract(features, audio, output, index, segments, flags)


def _extract(
    kind: str,
    audio: AudioInput,
    output: PathName,
    index: PathName | None,
    segments: PathName | None,
    flags: dict[str, Any],
) -> Summary:
    audio, output = audio_name(audio), os.fspath(output)
    index, segments = optional_name(index), optional_name(segments)
    job_options = ExtractionJobOptions.pop_from(flags)
    front_options = FrontEndOptions(kind, **flags)
    if job_options.is_in_parts:
        refuse_if_live(audio, "--parts")
        from featkit._parts.extraction import features_in_parts  # Most jobs do without.

        return features_in_parts(audio, segments, output, index, job_options, front_options)

    with Job(job_options) as job:
        writer = open_writer(job.outputs, output, index, kind=FEATURE_ARCHIVE_FILE)
        if "JOB" in os.path.basename(output).split("."):
            job.warnings.once("JOB", f"without --parts, JOB stays as it is in {output}")
        check_device_and_backend(job_options.device, job_options.backend)
        settings = front_options.resolve(
            job.inputs, allow_commands=job_options.allow_commands, stores_notes=writer.holds_notes
        )
        table = open_feature_table(job, writer, settings)
        access = job.begin(audio, verbose=settings.output.verbose > 0)

        annotations = annotations_for(settings, for_table=writer.holds_notes)
        corpus = read_corpus(job, access, audio, segments, settings, annotations)
        extractor = BatchExtractor.for_corpus(corpus, settings.features, job_options)
        if writer.holds_repeats:
            extractor.leave_padding_lazy()
        for batch in job.map(corpus.clips(extractor), extractor.compute, table.encode):
            table.write(batch)
    backend = extractor.backend
    return extraction_summary(job, corpus.totals, settings, backend.device, backend.name)
