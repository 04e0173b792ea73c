"""Make parts, and commit each one whole. This runs in the command itself, or in a worker.

A part goes through the same job loop as any table. It differs in two ways. Its counts and failures
go into its record, from which the command takes them later. And it is committed in an order that
leaves no wrong file behind, at whatever moment the process is killed.
"""

import contextlib
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from featkit._corpus.utterances import UtteranceList
from featkit._engines.cpu.backend import CpuBackend
from featkit._engines.plan import Backend
from featkit._io.outputs import Outputs
from featkit._io.replacing import ANY_FILE
from featkit._io.specifiers import WriteSpecifier
from featkit._job.batch import Batch
from featkit._job.job import Job
from featkit._job.ledger import Failures, JobWarnings
from featkit._job.matrices import Matrix
from featkit._job.output import Encoded, Encoder, TableOutput
from featkit._options.job import ExtractionJobOptions, OutputOptions
from featkit._parts.files import PartFiles
from featkit._parts.plan import Part
from featkit._parts.records import PartRecord, RecordOptions, StoredStamps
from featkit._parts.staleness import StalenessCheck
from featkit._rows import Array, Rows, read_blocks
from featkit._tables.ark_writer import ArkWriter
from featkit._tables.provenance import TableRecord, add_record
from featkit._tables.stored import bytes_of_array
from featkit._version import VERSION

_SECONDS_BETWEEN_REPORTS = 0.5

EncodedBatch = Batch[Encoded[Any]]  # of whichever kind of `Matrix` the task makes


class TrialRead(NamedTuple):
    """An utterance that has opened. If its `rows` are long, they are still to be read."""

    key: str
    rows: Array | Rows


class PartTask:
    """What the parts of a job hold: features of audio, or VAD's decisions.

    A task is pickled for the workers. Unless a subclass says otherwise, it runs on the CPU, and
    makes one entry from each line of its list.
    """

    has_table_record = False  # whether `table_record` describes each archive

    @property
    def output(self) -> OutputOptions:
        raise NotImplementedError

    @property
    def columns(self) -> int:
        raise NotImplementedError

    def record_options(self) -> RecordOptions:
        """The options that shape an archive, without those that are at their defaults."""
        raise NotImplementedError

    def default_options(self) -> RecordOptions:
        raise NotImplementedError

    def batches(
        self, job: Job, groups: Sequence[UtteranceList], backend: Backend, encoder: Encoder
    ) -> Iterator[EncodedBatch]:
        """Do the work for several parts, in order. No batch spans two of the `groups`."""
        raise NotImplementedError

    def try_reading(self, job: Job, utterances: UtteranceList) -> Iterator[Batch[TrialRead]]:
        """Do as much of the work as shows whether the utterances are valid."""
        raise NotImplementedError

    def table_record(self, record: PartRecord) -> TableRecord:
        """The record of how a table was made, which goes beside a finished part's archive."""
        raise NotImplementedError

    def line_of(self, key: str) -> str:
        """The key of the line of the list that this entry is made from."""
        return key

    def count_gpus(self, options: ExtractionJobOptions, due: Sequence[Part], threads: int) -> int:
        """How many GPUs are worth using for these parts."""
        return 0

    def backend_for(
        self, options: ExtractionJobOptions, due: Sequence[Part], threads: int
    ) -> Backend:
        """The back end with which one process would best make all these parts."""
        return CpuBackend()

    def backend_for_worker(self, options: ExtractionJobOptions) -> Backend:
        return CpuBackend()


class WorkerAnswer(NamedTuple):
    """What a worker sends back for a part that it has made."""

    number: int
    record: PartRecord
    warnings: dict[str, str]  # by topic, for the command to log


@dataclass(frozen=True, kw_only=True)
class PartMaker:
    """All that the parts of one run share. It is pickled for the workers."""

    task: PartTask
    staleness: StalenessCheck
    options: ExtractionJobOptions  # without what only the command has: its rejects and progress
    total_utterances: int | None  # of all parts, which --skip-bad may be a share of
    # The parts to make again although their records hold, each with the `files` of that record.
    # A newer record has other stamps there, which shows that another run has made the part again.
    forced: Mapping[int, StoredStamps] = field(default_factory=dict)

    @property
    def files(self) -> PartFiles:
        return self.staleness.files

    def make(self, job: Job, parts: Sequence[Part], backend: Backend) -> Iterator[PartRecord]:
        """Make the parts in order, on the job's threads, and yield the record of each.

        All go through one stream of batches. So the threads work on the next part while this one
        is committed.
        """
        encoder = Encoder(
            self.task.output,
            holds_compressed=self.task.output.binary,
            gathers_statistics=self.files.has_statistics,
        )
        all_batches = self.task.batches(job, [part.utterances for part in parts], backend, encoder)
        for part in parts:
            batches = _take_batches_of(part, all_batches, job)
            with self.files.part_lock(part.number):
                record = self._record_if_made(part)
                if record:  # Another run has made the part while we waited for its lock.
                    _discard(batches)
                else:
                    record = self._new_record(part, backend)
                    self._write(job, part.number, record, batches, encoder)
            yield record

    def make_in_worker(
        self,
        part: Part,
        threads: int,
        report_done: Callable[[int], None],
        after_batch: Callable[[], None] | None = None,
    ) -> WorkerAnswer:
        """Make one part in a job of its own. `report_done` gets the count of lines now and then."""
        if record := self._record_if_made(part):  # by a worker that died before it could answer
            return WorkerAnswer(part.number, record, {})
        last_report = time.monotonic()

        def progress(done: int, total: int | None) -> None:
            nonlocal last_report
            if after_batch:
                after_batch()
            if time.monotonic() - last_report > _SECONDS_BETWEEN_REPORTS:
                last_report = time.monotonic()
                report_done(done)

        with self._quiet_job(replace(self.options, jobs=threads, progress=progress)) as job:
            [record] = self.make(job, [part], self.task.backend_for_worker(self.options))
        return WorkerAnswer(part.number, record, job.warnings.said)

    def readable_keys(self, utterances: UtteranceList) -> set[str]:
        """The keys that these lines give without an error now."""
        keys: set[str] = set()
        with self._quiet_job(self.options) as job:

            def read_to_the_end(opened: TrialRead) -> None:
                if isinstance(opened.rows, Rows):
                    _discard(read_blocks(opened.rows, job.pool.map))

            for batch in self.task.try_reading(job, utterances):
                batch.for_each(read_to_the_end)
                keys.update(opened.key for opened in batch)
        return keys

    def write_table_record(
        self, number: int, record: PartRecord, *, had_other_options: bool = False
    ) -> None:
        """Put the record of how the table was made beside a finished part's archive."""
        table_record = self.task.table_record(record)
        archive = os.path.realpath(self.files.archive_path(number))
        with Outputs(self.files.disk) as outputs:
            add_record(outputs, archive, archive, table_record, had_other_options=had_other_options)

    @contextlib.contextmanager
    def _quiet_job(self, options: ExtractionJobOptions) -> Iterator[Job]:
        with Job(options) as job:
            job.begin()
            job.ledger.total = self.total_utterances
            job.warnings = JobWarnings(quiet=True)
            yield job

    def _record_if_made(self, part: Part) -> PartRecord | None:
        record = self.staleness.judge(part).valid_record
        return None if record and record.files == self.forced.get(part.number) else record

    def _new_record(self, part: Part, backend: Backend) -> PartRecord:
        return PartRecord(
            parts=self.staleness.part_count,
            inputs=part.fingerprint.inputs,
            identity=part.fingerprint.identity,
            options=self.staleness.options,
            # Otherwise the run that joins the parts would make this one again.
            provisional=bool(part.fingerprint.opaque_source and self.options.part),
            featkit=VERSION,
            device=backend.device,
            backend=backend.name,
        )

    def _write(
        self,
        job: Job,
        number: int,
        record: PartRecord,
        batches: Iterator[EncodedBatch],
        encoder: Encoder,
    ) -> None:
        """Write a part, fill in its record, and commit both.

        Whatever describes the old archive is removed before the new one takes its name, and the
        new record comes last. So a kill at any moment leaves at worst a part with no record.
        """
        files = self.files
        with Outputs(files.disk) as outputs:
            self._write_drafts(job, number, record, batches, encoder, outputs)
            outputs.settle()  # A full disk must show before anything old is removed.
            with files.shared_lock():
                files.withdraw_pointers_into(number)
                old_record = files.read_record(number)
                files.disk.remove(files.part_record_path(number))
                outputs.commit()
                files.link_to_storage(number)
                if self.task.has_table_record:
                    had_other_options = bool(old_record and old_record.options != record.options)
                    self.write_table_record(number, record, had_other_options=had_other_options)
                record.files = files.data_stamps(number)
                files.write_record(number, record)

    def _write_drafts(
        self,
        job: Job,
        number: int,
        record: PartRecord,
        batches: Iterator[EncodedBatch],
        encoder: Encoder,
        outputs: Outputs,
    ) -> None:
        """Write the archive and any statistics under temporary names."""
        files = self.files
        archive = WriteSpecifier(
            "ark", files.storage_path(number), text=not encoder.holds_compressed
        )
        # The command has checked already that any old file of this name may be replaced.
        writer = ArkWriter(outputs, archive, ANY_FILE)
        statistics_file = None
        if files.has_statistics:
            statistics_file = outputs.archive(files.statistics_path(number), ANY_FILE)

        def note_written(items: Sequence[Encoded[Matrix]]) -> None:
            record.columns = self.task.columns
            record.add_entries([item.matrix for item in items], writer.offsets)
            if statistics_file:
                data = bytes_of_array(np.array([item.statistics for item in items], "<f8"))
                statistics_file.write([data])
                record.checksum = zlib.crc32(data, record.checksum)

        table: TableOutput[Matrix] = TableOutput(job, writer, encoder)
        table.listeners.append(note_written)
        for batch in batches:
            _note_failures(job, record, batch.take_failures())
            table.write(batch)
            _note_failures(job, record, batch.take_failures())  # A long one is read only now.


def _note_failures(job: Job, record: PartRecord, failures: Failures) -> None:
    """Keep the failures in the record. The ledger gets them now only if they must end the job."""
    if not failures:
        return
    record.add_failures(failures)
    if job.ledger.skipped + len(record.bad) > job.ledger.allowance():
        job.ledger.leave_out(record.failures())  # This raises an error that names them.


def _take_batches_of(
    part: Part, all_batches: Iterator[EncodedBatch], job: Job
) -> Iterator[EncodedBatch]:
    """Yield the next batches, until they have covered the part's lines."""
    lines_left = len(part.utterances)
    while lines_left:
        batch = next(all_batches)
        yield batch
        lines = batch.line_count
        lines_left -= lines
        job.advance(lines)


def _discard(items: Iterable[object]) -> None:
    """Run an iterator to its end."""
    for _ in items:
        pass
