"""Make parts, and commit each one whole. This runs in the command, or on a worker of a cluster."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import featkit
from featkit.errors import DataError
from featkit.features.backends import Backend
from featkit.jobs.directory.folder import FeatureFolder
from featkit.jobs.directory.planning import Part
from featkit.jobs.directory.records import Record, recorded_options
from featkit.jobs.ledger import Ledger, Warnings
from featkit.jobs.pipeline import Computed, Pipeline
from featkit.jobs.settings import Settings
from featkit.jobs.utterances import Places, shared_sources
from featkit.streams.commands import Commands
from featkit.streams.names import WriteSpecifier
from featkit.streams.outputs import Outputs
from featkit.streams.spool import Spool
from featkit.tables.ark import ArkWriter
from featkit.tables.compressed import compress

# Called with a part's number, and how many of its utterances are done.
PartProgress = Callable[[int, int], None]


@dataclass(frozen=True, kw_only=True)
class Maker:
    """All that the parts of one run share. It is sent to the workers."""

    folder: FeatureFolder
    places: Places
    settings: Settings
    parts: int
    jobs: int
    command_timeout: float | None
    retries_bad: bool = False  # whether a part with bad utterances counts as unfinished

    def finished(self, part: Part) -> Record | None:
        record = self.folder.finished(part.number, self._new_record(part))
        return None if record and record.bad and self.retries_bad else record

    def _new_record(self, part: Part) -> Record:
        options, version = recorded_options(self.settings), featkit.__version__
        return Record(parts=self.parts, inputs=part.inputs, options=options, featkit=version)

    def make(
        self,
        parts: Sequence[Part],
        backend: Backend,
        ledger: Ledger,
        warnings: Warnings,
        progress: PartProgress,
    ) -> list[Record]:
        """The parts flow through one pool of threads, which so has work at the end of each."""
        run = self.settings.run
        pipeline = Pipeline(
            places=self.places,
            settings=self.settings,
            backend=backend,
            jobs=self.jobs,
            warnings=warnings,
            pack=functools.partial(compress, method=run.compression_method)
            if run.compress
            else None,
            gathers_statistics=True,
        )
        groups = [part.utterances for part in parts]
        shared = shared_sources(itertools.chain(*groups))
        made = []
        with (
            Commands(self.command_timeout) as commands,
            Spool() as spool,
            pipeline.run(groups, shared, commands, spool) as batches,
        ):
            for part in parts:
                own = _batches_of(part, batches, progress)
                with self.folder.writing(part.number):
                    if record := self.finished(part):  # Another run has just made it.
                        for _ in own:
                            pass
                    else:
                        record = self._write(part, own, backend, ledger)
                account(record, ledger)
                made.append(record)
        return made

    def _write(
        self, part: Part, batches: Iterator[Computed], backend: Backend, ledger: Ledger
    ) -> Record:
        folder, number, record = self.folder, part.number, self._new_record(part)
        with contextlib.ExitStack() as held:
            with Outputs() as outputs:
                writer = ArkWriter(outputs, WriteSpecifier("ark", folder.archive(number)))
                statistics = outputs.archive(folder.statistics(number))
                for batch in batches:
                    record.filtered += map(list, batch.filtered)
                    record.bad += ([key, error.message, error.hint] for key, error in batch.bad)
                    if ledger.skipped + len(record.bad) > ledger.allowance():
                        account(record, ledger)  # It refuses, and names them.
                    record.offsets += writer.append(zip(batch.keys, batch.matrices, strict=True))
                    statistics.write(
                        [x.astype("<f8", copy=False).data.cast("B") for x in batch.statistics]
                    )
                    record.keys += batch.keys
                    record.frames += (matrix.shape[0] for matrix in batch.matrices)
                    record.seconds += batch.seconds
                    record.rates += batch.rates
                    record.columns = batch.matrices[0].shape[1] if batch.keys else record.columns
                held.enter_context(folder.publishing())
                folder.withdraw_indexes()
                Path(folder.record(number)).unlink(missing_ok=True)
            record.device, record.backend = backend.device, backend.name
            record.files = folder.stamps(number)
            with Outputs() as outputs:
                outputs.archive(folder.record(number)).write([record.encode()])
        return record


def _batches_of(
    part: Part, batches: Iterator[Computed], report: PartProgress
) -> Iterator[Computed]:
    done = 0
    while done < len(part.utterances):
        yield (batch := next(batches))
        report(part.number, done := done + batch.size)


def account(record: Record, ledger: Ledger) -> None:
    """Put what a part left out to the ledger."""
    for key, reason in record.filtered:
        ledger.filter(key, reason)
    ledger.bad([(key, DataError(message, hint)) for key, message, hint in record.bad])
