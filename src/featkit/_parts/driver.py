"""The one driver of every job in parts: of a plain list, a data directory or VAD.

    options = options_for_parts(options)
    with Job(options) as job:
        driver = PartsDriver(job, options, files, Timeline(utterances, ...))  # cuts the list
        driver.make_parts(task, located_utterances, stamp_source)  # only those that are due
        table = driver.join(keys)
        if driver.joins:
            with driver.publishing_index():
                ...  # Write the index, and any other lists, from `table`.

A run with `--part` makes that one part, and writes nothing else. Any other run *joins*: it makes
whichever parts are still due, and then writes the index and accounts for all utterances.
"""

import contextlib
import importlib.util
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from featkit import _limits as limits
from featkit._corpus.utterances import UtteranceChunk, UtteranceList
from featkit._errors import DataError, UsageError, missing_extra_message
from featkit._frontend.backends import check_device_and_backend
from featkit._io.replacing import ARCHIVE_FILE, CUTS_FILE, INDEX_FILE, FileKind, refuse_to_replace
from featkit._io.specifiers import output_command, parse_wspecifier
from featkit._job.job import Job
from featkit._job.output import check_output_options
from featkit._job.summaries import Summary, TableSummary
from featkit._options.job import ExtractionJobOptions, OutputOptions
from featkit._parts.files import PartFiles, absolute_path
from featkit._parts.fingerprint import StampSource
from featkit._parts.maker import PartMaker, PartTask, WorkerAnswer
from featkit._parts.plan import Part, Timeline, fill_parts
from featkit._parts.records import JoinedRecords, PartRecord
from featkit._parts.staleness import (
    StalenessCheck,
    find_unprovable_parts,
    report_readable_again,
    report_stale_parts,
)
from featkit._tables.ark_writer import ArkWriter, open_index
from featkit._tables.writers import checked_specifier, is_archive

if TYPE_CHECKING:
    from featkit._parts.workers import WorkerAnswers

# From this many jobs up, threads would wait for the GIL and for their one archive.
_JOBS_FOR_PROCESSES = 4


@dataclass(frozen=True, kw_only=True)
class TablePartsSummary(TableSummary):
    """The summary of a job in parts. Its counts include the parts that earlier runs made."""

    __module__ = "featkit"

    parts: int
    parts_made: int  # by this run


@dataclass(frozen=True, kw_only=True)
class PartsSummary(TablePartsSummary, Summary):
    """The summary of a job in parts that computed features from audio."""

    __module__ = "featkit"


@dataclass(frozen=True, kw_only=True)
class DirectorySummary(PartsSummary):
    """The summary of a job that computed the features of a data directory."""

    __module__ = "featkit"

    trimmed: int  # utterances that fix_data_dir left out, since a list lacked them
    lists_to_fix: tuple[str, ...]  # the lists that stay out of step with the features


def options_for_parts(options: ExtractionJobOptions) -> ExtractionJobOptions:
    """Check the options for parts, and fill in the defaults of a run that is one of many."""
    parts, part, scheduler = options.parts, options.part, options.scheduler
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
    check_device_and_backend(options.device, options.backend)

    # Many such runs or tasks share a machine, so none takes all of its cores or its GPU unasked.
    if (part or scheduler) and options.jobs is None:
        options = replace(options, jobs=1)
    if part and options.device == "auto" and options.backend != "triton":
        options = replace(options, device="cpu")
    if part:  # The run that joins lists the rejects of all parts.
        options = replace(options, rejects=None)
    return options


class PartsDriver:
    """Cuts a list into parts, has those made that are due, and joins their records."""

    def __init__(
        self, job: Job, options: ExtractionJobOptions, files: PartFiles, timeline: Timeline
    ) -> None:
        self.job = job
        self.joins = options.part is None
        self.part_count = (
            options.parts
            or files.last_part_count()
            or timeline.default_part_count(for_cluster=bool(options.scheduler))
        )
        self.records: list[PartRecord] = []  # of this run's parts, after `make_parts`
        self.new_records: list[PartRecord] = []  # those of them that this run has made
        self._options = options
        self._files = files
        self._part_numbers = timeline.split(self.part_count)

    def wants(self, recording: str) -> bool:
        """Whether the recording is in one of this run's parts."""
        return self.joins or self._part_numbers[recording] == self._options.part

    def reserve_archives(self, kind: FileKind) -> None:
        """Refuse to go on if an archive would replace an input, an output or a foreign file."""
        archives = map(self._files.archive_path, range(1, self.part_count + 1))
        self.job.outputs.reserve_names(kind, *set(archives))  # Under run.pl, all have one name.

    def make_parts(
        self, task: PartTask, chunks: Iterable[UtteranceChunk], stamp_source: StampSource
    ) -> None:
        """See to it that all this run's parts are finished, and fill in `records`.

        `chunks` are the located utterances that the driver `wants`.
        """
        job, files = self.job, self._files
        numbers = [self._options.part] if self._options.part else range(1, self.part_count + 1)
        parts = fill_parts(chunks, self._part_numbers, numbers, stamp_source)
        record_options = task.record_options() | files.record_options
        maker = PartMaker(
            task=task,
            staleness=StalenessCheck(files, self.part_count, record_options),
            options=replace(self._options, rejects=None, progress=None, skip_bad=job.ledger.limit),
            total_utterances=job.ledger.total,
        )
        files.prepare()

        kept, forced = self._sort_finished_parts(maker, parts)
        _complete_kept_parts(maker, kept)
        maker = replace(maker, forced={number: record.files for number, record in forced.items()})
        made = self._make(maker, [part for part in parts if part.number not in kept])

        # Records are taken in order, so that the rejects do not depend on which worker was first.
        for part in parts:
            record = kept.get(part.number)
            if record is None:
                record = next(made)
                self.new_records.append(record)
            self.records.append(record)
            job.ledger.leave_out(record.failures())
        next(made, None)  # This lets any workers end in good order.

    def join(self, keys: list[str]) -> JoinedRecords:
        """The finished entries in the order of `keys`. They now count as written by the job."""
        table = JoinedRecords(self.records, keys)
        self.job.utterances += len(table.keys)
        self.job.frames += sum(table.frames)
        if self.joins:
            self.job.ledger.close(self.job.utterances)
        return table

    @contextlib.contextmanager
    def publishing_index(self) -> Iterator[None]:
        """Publish what the block writes, while no other run can replace any part."""
        with self._files.publishing_index(self.records):
            yield
            self.job.outputs.commit()

    def _sort_finished_parts(
        self, maker: PartMaker, parts: Sequence[Part]
    ) -> tuple[dict[int, PartRecord], dict[int, PartRecord]]:
        """Find the records that hold, and tell the user why any part is made again.

        Returns the records of the parts to keep, and of those to make again nonetheless.
        """
        verdicts = {part.number: maker.staleness.judge(part) for part in parts}
        kept = {n: verdict.valid_record for n, verdict in verdicts.items() if verdict.valid_record}
        unprovable = find_unprovable_parts(self._files, parts, kept, joins=self.joins)
        forced = {number: kept.pop(number) for number in unprovable}
        readable_again = _retry_skipped(maker, parts, kept)
        forced |= {number: kept.pop(number) for number in set(readable_again.values())}
        report_readable_again(self._files, readable_again)
        report_stale_parts(maker.staleness, verdicts, maker.task.default_options())
        return kept, forced

    def _make(self, maker: PartMaker, due: Sequence[Part]) -> Iterator[PartRecord]:
        """Choose who makes the parts that are due, and yield their records in order."""
        if not due:
            return
        job, task, options = self.job, maker.task, self._options
        threads = job.pool.threads
        job.restart_progress(sum(len(part.utterances) for part in due))
        if options.scheduler:
            from featkit._parts.workers import make_on_cluster

            answers = make_on_cluster(options.scheduler, maker, due, threads, _Progress(job).report)
            yield from self._records_in_order(answers, due)
            return

        can_share = threads > 1 and len(due) > 1
        gpus = task.count_gpus(options, due, threads) if can_share else 0
        if gpus > 1:  # Each card gets a process, and this process opens none.
            yield from self._make_in_processes(maker, due, most_workers=min(gpus, threads))
            return
        backend = task.backend_for(options, due, threads)
        if can_share and threads >= _JOBS_FOR_PROCESSES and backend.name == "cpu":
            on_cpu = replace(maker, options=replace(maker.options, device="cpu"))
            yield from self._make_in_processes(on_cpu, due, most_workers=len(due))
        else:
            yield from maker.make(job, due, backend)

    def _make_in_processes(
        self, maker: PartMaker, due: Sequence[Part], most_workers: int
    ) -> Iterator[PartRecord]:
        from featkit._parts.workers import make_in_processes  # A small job does without.

        report = _Progress(self.job).report
        answers = make_in_processes(maker, due, self.job.pool.threads, most_workers, report)
        return self._records_in_order(answers, due)

    def _records_in_order(
        self, answers: "WorkerAnswers", due: Sequence[Part]
    ) -> Iterator[PartRecord]:
        self.job.cleanup.callback(answers.close)
        arrived: dict[int, WorkerAnswer] = {}
        for part in due:
            while part.number not in arrived:
                answer = next(answers)
                arrived[answer.number] = answer
            answer = arrived.pop(part.number)
            for topic, message in answer.warnings.items():
                self.job.warnings.once(topic, message)
            yield answer.record
        next(answers, None)


def _retry_skipped(
    maker: PartMaker, parts: Sequence[Part], finished: Mapping[int, PartRecord]
) -> dict[str, int]:
    """The keys that finished parts skipped but that can be read now, with their parts' numbers.

    A command, for one, may have failed for a passing reason that no fingerprint shows.
    """
    skipped = {key: number for number, record in finished.items() for key, *_ in record.bad}
    if not skipped:
        return {}
    # A line may give several entries. What was skipped is one of those, or else the whole line.
    line_of = maker.task.line_of
    line_keys = {*skipped, *map(line_of, skipped)}
    lines = [line for part in parts for line in part.utterances if line.key in line_keys]
    readable = maker.readable_keys(UtteranceList([line] for line in lines))
    return {key: skipped[key] for key in {*readable, *map(line_of, readable)} if key in skipped}


def _complete_kept_parts(maker: PartMaker, kept: Mapping[int, PartRecord]) -> None:
    """Give kept parts what the run that made them may have left undone.

    That run may have had --no-sync, or have been of a release that left no table records.
    """
    # A run with nothing to do does not wait for this import.
    from featkit._tables.history import undamaged_record

    files = maker.files
    files.disk.sync_existing(path for number in kept for path in files.all_paths(number))
    if not maker.task.has_table_record:
        return
    for number, record in kept.items():
        with files.part_lock(number):
            if not undamaged_record(files.archive_path(number)) and files.is_intact(number, record):
                maker.write_table_record(number, record)


class _Progress:
    """Adds up the workers' progress. It never goes back, even if a part starts again elsewhere."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._done_by_part: dict[int, int] = {}
        self._lock = threading.Lock()  # Dask reports from a thread of its own.

    def report(self, number: int, done: int) -> None:
        with self._lock:
            more = done - self._done_by_part.get(number, 0)
            if more > 0:
                self._done_by_part[number] = done
                self._job.advance(more)


class PartArchives:
    """The output of a job in parts as the user names it: out.JOB.ark, and perhaps out.scp.

    `part` is that of --part, if any. `kind` is what the archives hold, such as "fbank". `cuts` is
    the file of --write-cuts, which points into the archives as the index does.
    """

    def __init__(
        self,
        job: Job,
        output: str,
        index: str | None,
        options: OutputOptions,
        *,
        part: int | None,
        kind: str,
        cuts: str = "",
    ) -> None:
        target = checked_specifier(output, index, ARCHIVE_FILE)
        if not is_archive(output) or target.name == "-" or output_command(target.name) is not None:
            raise UsageError(
                "parts are archives in files", "Write out.JOB.ark out.scp, then convert."
            )
        self._folder, name = os.path.split(target.name)
        self.index_name = target.scp or ""
        _check_part_names(self._folder, name, os.path.basename(self.index_name), part)

        # A run with --part opens neither of these, yet may have to remove them.
        cuts_name = parse_wspecifier(cuts).name if cuts else ""
        refuse_to_replace(self.index_name, INDEX_FILE)
        refuse_to_replace(cuts_name, CUTS_FILE)
        self.files = PartFiles(
            absolute_path(self._folder),
            name_pieces=name.split("JOB"),
            pointer_files=[os.path.realpath(x) for x in (self.index_name, cuts_name) if x],
            disk=job.outputs.disk,
            record_options={"features": kind},
        )

        check_output_options(options, ArkWriter)
        # As in Kaldi, a specifier such as ark,t: has the last word.
        self.is_binary = not target.text if target.kind else options.binary
        self.index = None
        if part is None and target.scp is not None:
            self.index = open_index(job.outputs, target.scp, target.name)

    def name_in_index(self, number: int) -> str:
        """An index names each archive as the user did, and so may hold relative paths."""
        return os.path.join(self._folder, self.files.archive_name(number))

    def write_index(self, table: JoinedRecords) -> None:
        if self.index:
            self.index.write([table.as_index(self.name_in_index)])


def _check_part_names(folder: str, archive: str, index: str, part: int | None) -> None:
    """Refuse names with which parts would share an archive, or would each have their own index.

    Kaldi's run.pl puts the part's number in the place of every JOB before featkit sees it.
    """
    if "JOB" not in archive and str(part) not in re.findall("[0-9]+", archive):
        raise UsageError(
            f"with parts, the archive's own name, {archive}, needs JOB in it",
            "Write out.JOB.ark: each part's number takes its place. Under run.pl, add --part JOB.",
        )
    have_same_stem = os.path.splitext(index)[0] == os.path.splitext(archive)[0]
    has_part_number = f".{part}." in index or (have_same_stem and "JOB" not in archive)
    if "JOB" in index or has_part_number:
        raise UsageError(
            f"all parts share one index, so {index} cannot have JOB, or a part's number, in it",
            "Give each part the whole list and the same index. For a split list, drop --parts.",
        )
    if not os.path.isdir(folder or "."):
        about_job = " JOB counts only in the archive's own name." if "JOB" in folder else ""
        raise DataError(
            f"there is no folder {folder} for the parts", f"Create it first.{about_job}"
        )
