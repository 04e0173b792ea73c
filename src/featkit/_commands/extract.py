"""Audio to a table of features."""

import os
from typing import Any

from featkit._commands.cores import checked_jobs
from featkit._commands.ledger import Ledger, Warnings
from featkit._commands.pipeline import Computed, Pipeline
from featkit._commands.request import Request, Summary, Tally
from featkit._commands.settings import RunOptions
from featkit._commands.utterances import Corpus, shared_sources
from featkit._commands.weights import guess_seconds
from featkit._features.backends import check_names, choose
from featkit._streams.commands import Commands
from featkit._streams.inputs import Inputs
from featkit._streams.names import Name, optional_name, parse_read
from featkit._streams.outputs import Outputs
from featkit._streams.spool import Spool
from featkit._tables.ark import ArkWriter
from featkit._tables.numbers import NumberWriter
from featkit._tables.writers import Writer, compressor, open_writer, set_frame_shift


def extract_fbank(
    audio: Name,
    output: Name,
    index: Name | None = None,
    *,
    segments: Name | None = None,
    **flags: Any,
) -> Summary:
    """Do what `featkit fbank AUDIO OUT` does. The keywords are its flags, with underscores.

    Commands in a wav.scp or a config run only with `allow_commands=True`. `progress` is called with
    the utterances done and their total, if that is known. Warnings go to the logger `featkit`.

    >>> import featkit
    >>> featkit.extract_fbank("clips", "out.ark", "out.scp", num_mel_bins=40).utterances
    4
    """
    return _extract(audio, output, index, segments, Request("fbank", **flags))


def extract_mfcc(
    audio: Name,
    output: Name,
    index: Name | None = None,
    *,
    segments: Name | None = None,
    **flags: Any,
) -> Summary:
    """Do what `featkit mfcc AUDIO OUT` does. The keywords are as for `extract_fbank`.

    >>> import featkit
    >>> featkit.extract_mfcc("clips", "out.ark", "out.scp", use_energy=False).utterances
    4
    """
    return _extract(audio, output, index, segments, Request("mfcc", **flags))


def _extract(
    audio: Name, output: Name, index: Name | None, segments: Name | None, request: Request
) -> Summary:
    with Outputs() as outputs:
        # The archive is opened first, so that any refusal reaches a reader on a pipe.
        writer = open_writer(outputs, os.fspath(output), optional_name(index))
        jobs = checked_jobs(request.jobs)
        check_names(request.device, request.backend)
        with Commands(request.command_timeout) as commands, Spool() as spool:
            inputs = Inputs(commands, outputs.guard)
            settings, source = request.settings(inputs), parse_read(os.fspath(audio))
            run, features = settings.run, settings.features
            ledger = Ledger.opened(
                outputs, request.skip_bad, source.permissive, request.rejects, run.verbose > 0
            )
            set_frame_shift(writer, features.frame_shift / 1000)
            pack = compressor(writer, run.compression_method) if run.compress else None
            results = _Results(writer, outputs, run, ledger)
            inputs.check_again()
            cuts, allowed = optional_name(segments), request.allow_commands
            corpus = Corpus(source, cuts, settings.inputs, inputs, spool, ledger, allowed)
            corpus.screen()
            backend = choose(
                request.device,
                request.backend,
                features,
                lambda: guess_seconds(corpus.listed),
                jobs,
            )
            pipeline = Pipeline(
                places=corpus.places,
                settings=settings,
                backend=backend,
                jobs=jobs,
                warnings=Warnings(),
                pack=pack,
            )
            with pipeline.run([corpus], shared_sources(corpus.listed), commands, spool) as batches:
                request.progress(ledger.left_out, ledger.total)
                for batch in batches:
                    results.store(batch)
                    request.progress(results.utterances + ledger.left_out, ledger.total)
            ledger.close(results.utterances)
            results.warn_of_mixed_rates(settings)
    fields = results.fields(request, ledger, settings)
    return Summary(**fields, device=backend.device, backend=backend.name, jobs=jobs)


class _Results(Tally):
    def __init__(self, writer: Writer, outputs: Outputs, options: RunOptions, ledger: Ledger):
        super().__init__()
        self._writer, self._ledger = writer, ledger
        self._durations, self._frame_counts = (
            NumberWriter(outputs, name) if name else None
            for name in (options.write_utt2dur, options.write_num_frames)
        )

    def store(self, batch: Computed) -> None:
        for key, reason in batch.filtered:
            self._ledger.filter(key, reason)
        self._ledger.bad(batch.bad)
        entries = zip(batch.keys, batch.matrices, strict=True)
        if isinstance(self._writer, ArkWriter):
            self._writer.append(entries, batch.send)
        else:
            self._writer.write(entries)
        frame_counts = [matrix.shape[0] for matrix in batch.matrices]
        if self._durations:
            self._durations.write(zip(batch.keys, batch.seconds, strict=True))
        if self._frame_counts:
            self._frame_counts.write(zip(batch.keys, frame_counts, strict=True))
        self.add(frame_counts, batch.seconds, batch.rates)
