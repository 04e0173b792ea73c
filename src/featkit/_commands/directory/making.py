"""Make parts, and commit each one whole. This runs in the command, or on a worker of a cluster."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import featkit
from featkit._commands.directory.folder import FeatureFolder
from featkit._commands.directory.planning import Part
from featkit._commands.directory.records import Record, recorded_options
from featkit._commands.ledger import Ledger, Warnings
from featkit._commands.pipeline import Computed, Pipeline
from featkit._commands.settings import Settings
from featkit._commands.utterances import Places, Utterance, shared_sources
from featkit._errors import DataError
from featkit._features.backends import Backend
from featkit._features.cpu.backend import CpuBackend
from featkit._streams.commands import Commands
from featkit._streams.names import WriteSpecifier
from featkit._streams.outputs import Outputs
from featkit._streams.spool import Spool
from featkit._tables.ark import ArkWriter
from featkit._tables.compressed import compress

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
    redone: frozenset[int] = frozenset()  # parts that are made again whatever their records say

    def finished(self, part: Part) -> Record | None:
        """The part's record, if it was made from what is wanted now and is still as it was left."""
        found, wanted = self.folder.read_record(part.number), self._new_record(part)
        if found is None or part.number in self.redone:
            return None
        origins = [(record.parts, record.inputs, record.options) for record in (found, wanted)]
        is_fresh = origins[0] == origins[1] and self.folder.is_intact(part.number, found)
        return found if is_fresh else None

    def changed_options(self, part: Part) -> list[str]:
        new, old = self._new_record(part).options, self.folder.read_record(part.number)
        return sorted({name for name, _ in new.items() ^ old.options.items()}) if old else []

    def mended(self, failed: list[Utterance]) -> set[str]:
        """Those that can be read now. A command, for one, may have failed for a passing reason."""
        with self._computing([failed], CpuBackend(), Warnings()) as batches:
            still_bad = {key for batch in batches for key, _ in batch.bad}
        return {utterance.key for utterance in failed} - still_bad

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
        made = []
        with self._computing([part.utterances for part in parts], backend, warnings) as batches:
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

    @contextlib.contextmanager
    def _computing(
        self, groups: list[list[Utterance]], backend: Backend, warnings: Warnings
    ) -> Iterator[Iterator[Computed]]:
        run = self.settings.run
        pack = functools.partial(compress, method=run.compression_method)
        pipeline = Pipeline(
            places=self.places,
            settings=self.settings,
            backend=backend,
            jobs=self.jobs,
            warnings=warnings,
            pack=pack if run.compress else None,
            gathers_statistics=True,
        )
        with (
            Commands(self.command_timeout) as commands,
            Spool() as spool,
            pipeline.run(groups, shared_sources(itertools.chain(*groups)), commands, spool) as done,
        ):
            yield done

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
                    entries = zip(batch.keys, batch.matrices, strict=True)
                    record.offsets += writer.append(entries, batch.send)
                    if batch.statistics is not None:
                        statistics.write([batch.statistics.astype("<f8", copy=False).tobytes()])
                    record.keys += batch.keys
                    record.frames += (matrix.shape[0] for matrix in batch.matrices)
                    record.seconds += batch.seconds
                    record.rates += batch.rates
                    record.columns = batch.matrices[0].shape[1] if batch.keys else record.columns
                outputs.settle()
                held.enter_context(folder.publishing())
                folder.withdraw_index_of(number)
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
