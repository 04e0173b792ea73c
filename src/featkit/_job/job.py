"""`Job`: the one loop of every command, and the owner of its threads, children and outputs.

    with Job(options) as job:
        table = TableOutput.open(job, open_writer(job.outputs, output, index), ...)
        catalog = open_catalog(source, job.begin(source))
        for batch in job.map(TableSource(all_entries(job, catalog)), table.encode):
            table.write(batch)  # The stages ran on threads, and the batches come in order.

The outputs take their names when the `with` block ends without an error, and not before.
"""

import contextlib
import os
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, Self, TypeVar, overload

from featkit._errors import UsageError, resource_limit_error
from featkit._io.disk import Disk
from featkit._io.inputs import Inputs
from featkit._io.outputs import Outputs
from featkit._io.processes import ChildProcesses
from featkit._io.replacing import REJECTS_FILE
from featkit._io.specifiers import PathName
from featkit._io.spool import Spool
from featkit._io.text import InputProblems
from featkit._jit.arena import Arena
from featkit._job.batch import (
    MAX_BATCH_GROWTH,
    Batch,
    BatchMemory,
    BatchSource,
    Listed,
    Opened,
    Stage,
)
from featkit._job.ledger import Failures, JobWarnings, Ledger
from featkit._job.pool import Pool
from featkit._job.summaries import TableSummary
from featkit._options.job import JobOptions
from featkit._tables.access import TableAccess
from featkit._tables.formats.base import ReadPolicy

First = TypeVar("First")
Second = TypeVar("Second")

# Every utterance counts for this much besides its data, which bounds the length of a batch.
OVERHEAD_BYTES = 4096


class Job:
    """Runs stages over batches on many threads, keeps their order, and accounts for every one.

    A command opens its outputs first, and then calls `begin`. In that order, a program that waits
    at the other end of a named pipe is released even if the options are refused.
    """

    pool: Pool  # from `begin` on
    ledger: Ledger  # from `begin` on

    def __init__(self, options: JobOptions, problems: InputProblems | None = None) -> None:
        self.options = options
        self.outputs = Outputs(Disk(syncs=not options.no_sync))
        self.commands = ChildProcesses(options.command_timeout)
        self.inputs = Inputs(self.commands, self.outputs.guard)
        self.problems = problems or InputProblems()
        self.warnings = JobWarnings()
        self.spool = Spool()
        self.cleanup = contextlib.ExitStack()
        self.utterances = 0  # written so far
        self.frames = 0
        self._started = time.perf_counter()
        self._progress_done = 0
        self._progress_total = 0  # if it is not the ledger's total

    def __enter__(self) -> Self:
        self.cleanup.enter_context(self.outputs)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # The child processes end first, since threads may be waiting for them.
        self.cleanup.push(self.commands)
        self.cleanup.__exit__(kind, error, traceback)
        if explained := resource_limit_error(error):
            raise explained from None

    def begin(
        self,
        source: PathName = "",
        *,
        verbose: bool = False,
        trust_pickle: bool = False,
        headerless: str = "",
    ) -> TableAccess:
        """Check the options, and start the threads and the ledger. Returns access to the inputs.

        `source` is the main input, whose flags (as in `ark,p:x.ark`) hold for the whole job.
        """
        options = self.options
        timeout = options.command_timeout
        if timeout is not None and not timeout > 0:
            raise UsageError(f"--command-timeout must be more than 0 seconds, not {timeout:g}")
        self.pool = Pool(options.jobs, self._is_between_pipes)
        self.cleanup.callback(self.pool.close)
        self.inputs.specifier(os.fspath(source))
        rejects = None
        if options.rejects:
            rejects = self.outputs.listing(os.fspath(options.rejects), REJECTS_FILE)
        self.ledger = Ledger(options.skip_bad, rejects, verbose, lambda: self.inputs.is_permissive)
        self.inputs.guard_again()
        policy = ReadPolicy(
            allow_commands=options.allow_commands, trust_pickle=trust_pickle, headerless=headerless
        )
        return TableAccess(policy, self.inputs, self.problems)

    def _is_between_pipes(self) -> bool:
        """Whether the next input may come only after our last result has been read."""
        return self.outputs.has_waiting_reader and bool(self.inputs.open_streams)

    @overload
    def map(
        self, source: BatchSource[Listed, Opened], stage: Stage[Opened, First], /
    ) -> Iterator[Batch[First]]: ...

    @overload
    def map(
        self,
        source: BatchSource[Listed, Opened],
        stage: Stage[Opened, First],
        next_stage: Stage[First, Second],
        /,
    ) -> Iterator[Batch[Second]]: ...

    def map(self, source: BatchSource[Any, Any], *stages: Stage[Any, Any]) -> Iterator[Batch[Any]]:
        """Take the whole source through the stages on threads, and yield the batches in order.

        Each utterance that drops out, in a stage or in the caller's loop, goes to the ledger. That
        ends the job unless --skip-bad allows the loss. A batch is valid until the next is asked
        for.
        """

        def all_stages(batch: Batch[Any]) -> Batch[Any]:
            for stage in stages:
                batch = stage(batch)
            return batch

        self.advance(0)
        for batch in self.batches(source, all_stages):
            self._report_failures(batch)
            yield batch
            self._report_failures(batch)
            batch.count_as_done()
            self.utterances += len(batch)
            self.frames += batch.frames_taken
            self.advance(batch.line_count)
        self.ledger.close(self.utterances)
        source.finish()

    def _report_failures(self, batch: Batch[Any]) -> None:
        if failures := batch.take_failures():
            self.ledger.leave_out(failures)

    def batches(
        self, source: BatchSource[Listed, Opened], stage: Stage[Opened, First]
    ) -> Iterator[Batch[First]]:
        """As `map`, but the caller takes the failures, counts, and reports the progress.

        That is for parts, which each keep a record of their own, and for `inspect`.
        """
        free_arenas: deque[Arena] = deque()
        per_thread = _ThreadMemory()

        def work(listed: Sequence[Listed]) -> tuple[Batch[First], Sequence[Listed]]:
            try:
                results = free_arenas.pop()
            except IndexError:
                results = source.new_arena()
            per_thread.scratch.clear()
            batch = Batch.open(source, listed, BatchMemory(results, per_thread.scratch))
            return stage(batch), listed[batch.listed_count :]

        def in_order(planned: Iterable[tuple[Sequence[Listed], float]]) -> Iterator[Batch[First]]:
            for batch, left_over in self.pool.map_weighted(work, planned):
                yield batch
                batch.memory.results.clear()
                free_arenas.append(batch.memory.results)
                if left_over:
                    yield from in_order(_split_again(left_over, batch.listed_count))

        return in_order(
            planned for group in source.groups() for planned in self._plan_batches(source, group)
        )

    def _plan_batches(
        self, source: BatchSource[Listed, Opened], chunks: Iterable[Sequence[Listed]]
    ) -> Iterator[tuple[Sequence[Listed], float]]:
        """Join utterances until they fill a batch. Each batch comes with its weight, near 1."""
        waiting: list[Listed] = []
        size = 0.0
        for chunk in chunks:
            first = 0
            full = 0 if self.pool.is_lockstep() else source.batch_bytes
            for stop, guess in enumerate(source.guess_bytes(chunk), 1):
                size += OVERHEAD_BYTES + guess
                if size >= full:
                    # A plain slice keeps a chunk of columns as it is.
                    listed = [*waiting, *chunk[first:stop]] if waiting else chunk[first:stop]
                    yield listed, size / source.batch_bytes
                    waiting, size, first = [], 0, stop
            waiting += chunk[first:]
        if waiting:
            yield waiting, size / source.batch_bytes

    def leave_out(self, failures: Failures) -> None:
        """Account for utterances that are known to be bad before the loop starts."""
        self.ledger.leave_out(failures)
        self._progress_done += len(failures)

    def advance(self, lines: int) -> None:
        """Report that so many more lines of the list are done."""
        self._progress_done += lines
        if self.options.progress:
            self.options.progress(self._progress_done, self._progress_total or self.ledger.total)

    def restart_progress(self, total: int) -> None:
        self._progress_done = 0
        self._progress_total = total
        self.advance(0)

    def summary(self) -> TableSummary:
        return TableSummary(
            utterances=self.utterances,
            frames=self.frames,
            skipped=self.ledger.skipped,
            filtered=self.ledger.filtered,
            elapsed_seconds=time.perf_counter() - self._started,
        )


class _ThreadMemory(threading.local):
    def __init__(self) -> None:
        self.scratch = Arena()


def _split_again(left_over: Sequence[Listed], fitted: int) -> list[tuple[Sequence[Listed], float]]:
    """Split the rest of a batch that grew too large after `fitted` utterances.

    No piece is more than half of the rest, which bounds how often this can happen again. Each comes
    with its weight for the pool: the number of ordinary batches that it may be as large as.
    """
    size = min(fitted, (len(left_over) + 1) // 2)
    return [
        (left_over[first : first + size], MAX_BATCH_GROWTH)
        for first in range(0, len(left_over), size)
    ]
