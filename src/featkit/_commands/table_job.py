"""What the jobs that read a table share: their inputs and outputs, and the account of both."""

import contextlib
import os
import time
from collections.abc import Container, Iterator
from dataclasses import dataclass

from featkit._commands.ledger import Ledger, Progress
from featkit._errors import DataError, JobError
from featkit._streams.commands import Commands
from featkit._streams.inputs import Inputs
from featkit._streams.lines import Problems
from featkit._streams.names import Name, parse_read
from featkit._streams.outputs import Outputs
from featkit._tables.access import Access
from featkit._tables.catalogs import open_catalog
from featkit._tables.catalogs.base import Catalog, Entry
from featkit._tables.stored import Stored
from featkit._tables.values import Policy


@dataclass(frozen=True, kw_only=True)
class TableSummary:
    utterances: int
    frames: int
    skipped: int
    filtered: int
    elapsed_seconds: float


class TableJob:
    def __init__(
        self,
        outputs: Outputs,
        commands: Commands,
        source: Name,
        policy: Policy,
        progress: Progress | None,
    ) -> None:
        self.outputs, self.source, self._progress = outputs, os.fspath(source), progress
        self.inputs, self.problems = Inputs(commands, outputs.guard), Problems()
        self.access = Access(policy, self.inputs, self.problems)
        self.utterances, self.frames = 0, 0
        self._started = time.perf_counter()

    def open(self, skip_bad: int | str | None, rejects: Name | None) -> Catalog:
        """Call this once the outputs are open, so that a refusal reaches a reader on a pipe."""
        permissive = parse_read(self.source).permissive
        self.ledger = Ledger.opened(self.outputs, skip_bad, permissive, rejects)
        return open_catalog(self.source, self.access)

    def sound_entries(
        self, catalog: Catalog, wanted: Container[str] | None = None
    ) -> Iterator[tuple[Entry, Stored]]:
        """The entries that open. Missing files are put to the ledger first, and together."""
        missing = {
            key: error for key, error in catalog.missing() if wanted is None or key in wanted
        }
        self.ledger.bad(list(missing.items()))
        for entry in catalog.scan():
            if entry.key not in missing and (wanted is None or entry.key in wanted):
                try:
                    stored = entry.open()
                except DataError as error:
                    self.ledger.bad([(entry.key, skippable(error))])
                else:
                    yield entry, stored

    def count(self, utterances: int, frames: int) -> None:
        self.utterances += utterances
        self.frames += frames
        if self._progress:
            self._progress(self.utterances + self.ledger.left_out, self.ledger.total)

    def summary(self) -> TableSummary:
        return TableSummary(
            utterances=self.utterances,
            frames=self.frames,
            skipped=self.ledger.skipped,
            filtered=self.ledger.filtered,
            elapsed_seconds=time.perf_counter() - self._started,
        )


def skippable(error: DataError) -> DataError:
    """The error, if it is one utterance's fault. Otherwise it is raised."""
    if isinstance(error, JobError):
        raise error
    return error.with_traceback(None)


@contextlib.contextmanager
def table_job(
    source: Name, policy: Policy, progress: Progress | None, command_timeout: float | None = None
) -> Iterator[TableJob]:
    with Outputs() as outputs, Commands(command_timeout) as commands:
        job = TableJob(outputs, commands, source, policy, progress)
        yield job
        job.ledger.close(job.utterances)
