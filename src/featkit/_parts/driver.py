"""What a job in parts returns."""

import importlib.util
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from featkit import _limits as limits
from featkit._corpus.utterances import UtteranceList
from featkit._errors import UsageError, missing_extra_message
from featkit._frontend.backends import check_device_and_backend
from featkit._frontend.resolver import Request
from featkit._job.summaries import Summary, TableSummary
from featkit._parts.files import PartFiles
from featkit._parts.maker import PartMaker, WorkerAnswer
from featkit._parts.plan import Part, Timeline
from featkit._parts.records import PartRecord
from featkit._parts.staleness import tell_of_mended, tell_what_is_replaced, unproved
from featkit._parts.tasks import PartTask
from featkit._run.run import Run
from featkit._tables.history import undamaged_record


@dataclass(frozen=True, kw_only=True)
class TablePartsSummary(TableSummary):
    parts: int
    parts_made: int


@dataclass(frozen=True, kw_only=True)
class PartsSummary(TablePartsSummary, Summary):
    pass


@dataclass(frozen=True, kw_only=True)
class DirectorySummary(PartsSummary):
    trimmed: int  # utterances that fix_data_dir left out, since a list lacked them
    lists_to_fix: tuple[str, ...]


# MERGED: Find the parts that are due, and have them made: here, in local processes, or on a cluster.


# From here up, threads would wait for the GIL and for their one archive.
_JOBS_FOR_PROCESSES = 4


def run_for(request: Request) -> Run:
    """Checks the request, and gives it the defaults of a run that is one of many."""
    parts, part, scheduler, flags = request.parts, request.part, request.scheduler, request.flags
    if parts is not None and not 1 <= parts <= limits.PARTS:
        raise UsageError(f"--parts must be 1 to {limits.PARTS}, not {parts}")
    if part is not None:
        if parts is None:
            raise UsageError("--part needs --parts", "For example: --parts 8 --part 3.")
        if not 1 <= part <= parts:
            raise UsageError(f"--part must be 1 to {parts}, not {part}", "Parts count from 1.")
        if scheduler:
            raise UsageError("--part and --scheduler are two ways to share the work", "Give one.")
    if scheduler == "":
        raise UsageError("--scheduler is an empty name", "Is a variable not set?")
    if scheduler and not importlib.util.find_spec("distributed"):
        raise UsageError(missing_extra_message("--scheduler", "cluster"))
    check_device_and_backend(request.device, request.backend)
    if part and request.device == "auto" and request.backend != "triton":
        request.device = "cpu"
    jobs = 1 if flags.jobs is None and (part or scheduler) else flags.jobs
    # The run that joins lists the rejects of all parts.
    return Run(replace(flags, jobs=jobs, rejects=None if part else flags.rejects))


def settle_parts(request: Request, files: PartFiles, timeline: Timeline) -> int:
    usual = timeline.usual_parts(for_cluster=bool(request.scheduler))
    request.parts = request.parts or files.earlier_parts() or usual
    return request.parts


def make_due_parts(
    run: Run, request: Request, work: PartTask, planned: Sequence[Part], files: PartFiles
) -> tuple[list[PartRecord], dict[str, Any]]:
    """The records of all these parts, and what the summary says of the work."""
    job = PartMaker(
        files=files,
        work=work,
        options=work.options() | files.options,
        parts=request.parts or len(planned),
        flags=replace(run.flags, rejects=None, progress=None, skip_bad=run.ledger.limit),
        total=run.ledger.total,
        device=request.device,
        backend=request.backend,
        is_joined_later=bool(request.part),
    )
    files.prepare()
    found = {part.number: record for part in planned if (record := job.finished(part))}
    redone = unproved(job, planned, found)
    if bad := {key: number for number in found.keys() - redone for key, *_ in found[number].bad}:
        # What failed is one of the utterances of a line, or else all of it.
        line_of = work.line_of
        lines = {*bad, *map(line_of, bad)}
        failed = UtteranceList([x] for part in planned for x in part.utterances if x.key in lines)
        mended = {own for key in job.readable(failed) for own in (key, line_of(key)) if own in bad}
        redone |= {bad[key] for key in mended}
        tell_of_mended(job, planned, {key: bad[key] for key in mended})
    job = replace(job, redone={number: found[number].files for number in redone})
    due = {x.number: x for x in planned if x.number not in found or x.number in job.redone}
    tell_what_is_replaced(job, [x for x in due.values() if x.number not in redone])
    kept = [number for number in found if number not in due]
    files.disk.sync_existing(x for number in kept for x in files.all_of(number))
    for number in kept if work.origin else ():
        with files.writing(number):
            if not undamaged_record(files.archive(number)) and files.is_intact(
                number, found[number]
            ):
                job.remember(number, found[number])
    made, records = _made(run, job, list(due.values()), request.scheduler), []
    for part in planned:  # In order, so that the rejects do not depend on who was first.
        records.append(next(made) if part.number in due else found[part.number])
        run.ledger.leave_out(records[-1].left_out())
    next(made, None)
    fresh = [record for part, record in zip(planned, records, strict=True) if part.number in due]
    return records, makers(fresh or records) | {"parts": job.parts, "parts_made": len(due)}


def makers(records: Sequence[PartRecord]) -> dict[str, Any]:
    return {
        name: " and ".join(sorted({getattr(record, name) for record in records} - {""}))
        for name in ("device", "backend")
    }


def _made(
    run: Run, job: PartMaker, due: Sequence[Part], scheduler: str | None
) -> Iterator[PartRecord]:
    if not due:
        return
    jobs = run.pool.threads
    run.restart_progress(sum(len(part.utterances) for part in due))
    if scheduler:
        from featkit._parts.cluster import on_cluster

        answers = on_cluster(scheduler, job, due, jobs, _PartsProgress(run).hear)
    else:
        asked = job.device, job.backend, [x.utterances for x in due], jobs
        if jobs > 1 and len(due) > 1 and (cards := job.work.cards(*asked)) > 1:
            most = min(cards, jobs)  # A process for each card, while this one opens none.
        else:
            backend = job.work.backend(*asked)
            if jobs < _JOBS_FOR_PROCESSES or len(due) < 2 or backend.name != "cpu":
                yield from job.make(run, due, backend)
                return
            job, most = replace(job, device="cpu"), len(due)
        from featkit._parts.processes import in_processes

        answers = in_processes(job, due, jobs, most, _PartsProgress(run).hear)
    run.cleanup.callback(answers.close)
    early: dict[int, WorkerAnswer] = {}
    for part in due:
        while part.number not in early:
            early.update([next(answers)])
        record, warnings = early.pop(part.number)
        for topic, message in warnings.items():
            run.warnings.once(topic, message)
        yield record
    next(answers, None)


class _PartsProgress:
    """One count over all parts. It never goes back, even if a part starts again elsewhere."""

    def __init__(self, run: Run) -> None:
        self._run, self._by_part, self._lock = run, dict[int, int](), threading.Lock()

    def hear(self, number: int, done: int) -> None:
        with self._lock:
            if (more := done - self._by_part.get(number, 0)) > 0:
                self._by_part[number] = done
                self._run.advance(more)
