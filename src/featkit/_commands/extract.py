"""Audio to a table of features."""

import functools
import itertools
import os
from typing import Any

from featkit._corpus.lists import CorpusLists
from featkit._corpus.utterances import UtteranceList
from featkit._engines.plan import Backend
from featkit._extraction.provenance import FromAudio
from featkit._extraction.written_lists import (
    WrittenLists,
    WrittenUtterance,
    annotations_for,
    is_multichannel,
)
from featkit._frontend.backends import check_device_and_backend, choose_backend
from featkit._frontend.resolver import FrontEndOptions, Request, summary_fields, warn_of_mixed_rates
from featkit._frontend.settings import ExtractionSettings, JobOptions
from featkit._io.replacing import FEATURE_ARCHIVE_FILE
from featkit._io.specifiers import PathName, optional_name, parse_rspecifier
from featkit._job.summaries import Summary
from featkit._options.keywords import also_takes
from featkit._run.output import Listener, open_output
from featkit._run.pieces import audio_reader, line_of
from featkit._run.run import Destination, Result, Run
from featkit._run.screen import guess_seconds, screened
from featkit._tables.access import TableAccess
from featkit._tables.writer_base import TableWriter
from featkit._tables.writers import open_writer


@also_takes(JobOptions, Request, FrontEndOptions)
def extract_fbank(
    audio: PathName,
    output: PathName,
    index: PathName | None = None,
    *,
    segments: PathName | None = None,
    **flags: Any,
) -> Summary:
    """Do what `featkit fbank AUDIO OUT` does. The keywords are its flags, with underscores.

    Shell commands inside files run only with `allow_commands=True`. `progress` is called with the
    utterances done and their total, if that is known. Warnings go to the logger `featkit`.

    >>> import featkit
    >>> featkit.extract_fbank("clips", "out.ark", "out.scp", num_mel_bins=40).utterances
    4
    """
    return _extract(audio, output, index, segments, Request("fbank", **flags))


@also_takes(JobOptions, Request, FrontEndOptions)
def extract_mfcc(
    audio: PathName,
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
    return _extract(audio, output, index, segments, Request("mfcc", **flags))


@also_takes(JobOptions, Request, FrontEndOptions)
def extract_features(
    audio: PathName,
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
    return _extract(audio, output, index, segments, Request(features, **flags))


def _extract(
    audio: PathName,
    output: PathName,
    index: PathName | None,
    segments: PathName | None,
    request: Request,
) -> Summary:
    target, cuts = (os.fspath(output), optional_name(index)), optional_name(segments)
    if request.is_in_parts:
        from featkit._parts.extraction import extract_in_parts  # Most runs need none of it.

        return extract_in_parts(os.fspath(audio), cuts, *target, request)
    with Run(request.flags) as run:
        writer = open_writer(run.outputs, *target, kind=FEATURE_ARCHIVE_FILE)
        if "JOB" in os.path.basename(target[0]).split("."):
            run.warnings.once("JOB", f"without --parts, JOB stays as it is in {target[0]}")
        check_device_and_backend(request.device, request.backend)
        settings = request.settings(run.inputs)
        lists = _listener(WrittenLists(run, settings, has_places=writer.has_places), writer)
        table = open_output(
            run,
            writer,
            settings.output,
            settings.features.frame_seconds,
            lists,
            origin=FromAudio(settings),
        )
        access = run.begin(audio, verbose=settings.output.verbose > 0)
        corpus = corpus_of(os.fspath(audio), cuts, access, settings)
        backend = feed_features(run, corpus, settings, request, table)
    return summary_of(run, settings, backend)


def _listener(lists: WrittenLists, writer: TableWriter) -> Listener | None:
    def listen(results: list[Result]) -> None:
        places = writer.places() if writer.has_places else [""] * len(results)
        lists.write(
            WrittenUtterance(
                line_of(x.utterance),
                x.utterance.key,
                x.frames,
                x.seconds,
                x.rate,
                is_multichannel(x),
                place,
            )
            for x, place in zip(results, places, strict=True)
        )

    return listen if lists else None


def corpus_of(
    audio: str, segments: str | None, access: TableAccess, settings: ExtractionSettings
) -> CorpusLists:
    return CorpusLists(
        parse_rspecifier(audio), segments, access, settings.manifests, annotations_for(settings)
    )


def summary_of(run: Run, settings: ExtractionSettings, backend: Backend) -> Summary:
    return Summary(**summary_fields(run, settings), device=backend.device, backend=backend.name)


def feed_features(
    run: Run,
    corpus: CorpusLists,
    settings: ExtractionSettings,
    request: Request,
    destination: Destination,
) -> Backend:
    is_stream, chunks = corpus.start()
    listed = UtteranceList(() if is_stream else screened(run, corpus, chunks))
    streamed = corpus.located(chunks, None)
    seconds, jobs = functools.partial(guess_seconds, listed.chunks()), run.pool.threads
    backend = choose_backend(request.device, request.backend, settings.features, seconds, jobs)
    reader = audio_reader(run, corpus.places, listed.uses, settings, backend)
    utterances = itertools.chain.from_iterable(streamed) if is_stream else listed
    run.feed(reader.split(utterances), reader, destination)
    run.other_files = corpus.other_files
    warn_of_mixed_rates(run, settings)
    return backend
