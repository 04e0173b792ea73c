"""Audio to a table of features."""

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from featkit.audio.library import Library
from featkit.features.backends import check_names, choose
from featkit.jobs.batch import Results, Worker
from featkit.jobs.clips import Cutter
from featkit.jobs.cores import checked_jobs
from featkit.jobs.ledger import Ledger, Progress
from featkit.jobs.pool import batched, in_order
from featkit.jobs.settings import resolve
from featkit.jobs.utterances import Corpus
from featkit.jobs.weights import guess_seconds, weigh
from featkit.streams.commands import Commands
from featkit.streams.inputs import Inputs
from featkit.streams.names import Name, optional_name, parse_read
from featkit.streams.outputs import Outputs
from featkit.streams.spool import Spool
from featkit.tables.writing import compressor, open_writer, set_frame_shift


@dataclass(frozen=True, kw_only=True)
class Summary:
    utterances: int
    frames: int
    audio_seconds: float
    skipped: int
    filtered: int
    elapsed_seconds: float
    device: str
    backend: str
    jobs: int
    preset: str


def extract_fbank(
    audio: Name,
    output: Name,
    index: Name | None = None,
    *,
    segments: Name | None = None,
    preset: str | None = None,
    config: Name | Sequence[Name] | None = None,
    jobs: int | None = None,
    device: str = "auto",
    backend: str = "auto",
    skip_bad: int | str | None = None,
    rejects: Name | None = None,
    allow_commands: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> Summary:
    """Do what `featkit fbank` does. The arguments are its own, with underscores.

    Commands in a wav.scp or a config run only with `allow_commands`. `progress` is called with the
    utterances done and their total, if that is known. Warnings go to the logger `featkit`.

    >>> import featkit
    >>> featkit.extract_fbank("clips", "out.ark", "out.scp", num_mel_bins=40).utterances
    4
    """
    started = time.perf_counter()
    with Outputs() as outputs, Commands() as commands, Spool() as spool:
        # The archive is opened first, so that any refusal reaches a reader on a pipe.
        writer = open_writer(outputs, os.fspath(output), optional_name(index))
        jobs = checked_jobs(jobs)
        check_names(device, backend)
        inputs = Inputs(commands, outputs.guard)
        configs = [config] if isinstance(config, str | os.PathLike) else config or ()
        settings = resolve(
            preset, [os.fspath(c) for c in configs], options, inputs, allow_commands=allow_commands
        )
        specifier = parse_read(os.fspath(audio))
        verbose = settings.run.verbose > 0
        ledger = Ledger.opened(outputs, skip_bad, specifier.permissive, rejects, verbose)
        set_frame_shift(writer, settings.features.frame_shift / 1000)
        pack = (
            compressor(writer, settings.run.compression_method) if settings.run.compress else None
        )
        results = Results(writer, outputs, settings.run, ledger, progress)
        inputs.check_again()
        corpus = Corpus(
            specifier,
            optional_name(segments),
            settings.inputs,
            inputs,
            spool,
            ledger,
            allow_commands,
        )
        chosen = choose(device, backend, settings.features, lambda: guess_seconds(corpus), jobs)
        with Library(commands, spool, corpus.shared, jobs) as library:
            worker, size = (
                Worker(Cutter(corpus, library, settings), chosen, pack),
                chosen.batch_bytes,
            )
            batches = batched(corpus, lambda utterance: weigh(utterance, size), size)
            done = in_order(worker.run, batches, jobs, size, lambda: commands.stop(kill=True))
            results.report_progress()
            with contextlib.closing(done):
                for batch in done:
                    results.add(batch)
                    worker.recycle(batch)
        results.close(resampled=settings.features.sample_frequency is not None)
    return Summary(
        utterances=results.utterances,
        frames=results.frames,
        audio_seconds=results.seconds,
        skipped=ledger.skipped,
        filtered=ledger.filtered,
        elapsed_seconds=time.perf_counter() - started,
        device=chosen.device,
        backend=chosen.name,
        jobs=jobs,
        preset=settings.base,
    )
