"""Make parts, and commit each one whole. This runs in the command, or in a worker."""

import contextlib
import os
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import featkit
from featkit._corpus.utterances import UtteranceList
from featkit._engines.plan import Backend
from featkit._errors import DataError
from featkit._frontend.settings import JobOptions
from featkit._io.outputs import Outputs
from featkit._io.replacing import ANY_FILE
from featkit._io.specifiers import WriteSpecifier
from featkit._job.ledger import Failures, JobWarnings
from featkit._parts.files import PartFiles
from featkit._parts.plan import Part
from featkit._parts.records import PartRecord
from featkit._parts.tasks import PartTask
from featkit._rows import Rows, read_blocks
from featkit._run.output import Encoder, Output
from featkit._run.run import Reader, Result, Run, apply
from featkit._tables.ark_writer import ArkWriter
from featkit._tables.provenance import FrameFacts, TableRecord, add_record
from featkit._tables.stored import bytes_of_array

WorkerAnswer = tuple[PartRecord, dict[str, str]]  # a worker's, with its warnings by topic
PartProgress = Callable[[int, int], None]  # with a part's number, and how many of it are done

_SECONDS_BETWEEN_REPORTS = 0.5


def _nothing(*_: object) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class PartMaker:
    """All that the parts of one run share. It is sent to the workers."""

    files: PartFiles
    work: PartTask
    options: dict[str, Any]  # as a record has them
    parts: int
    flags: JobOptions
    total: int | None  # of utterances, which --skip-bad may be a share of
    device: str
    backend: str
    is_joined_later: bool  # by another run
    # Parts that are made again whatever their records say, with the `files` of those records.
    redone: Mapping[int, list[list[int]]] = field(default_factory=dict)

    def finished(self, part: Part) -> PartRecord | None:
        """The part's record, if it was made from what is wanted now and is still as it was left.

        Whether a hidden file has changed, it cannot tell.
        """
        files, number = self.files, part.number
        if not (found := files.read_record(number)) or found.files == self.redone.get(number):
            return None
        is_same = (found.parts, found.inputs, found.options) == (
            self.parts,
            part.inputs,
            self.options,
        )
        is_same = is_same and not found.is_outdated(
            part.utterances, has_statistics=files.has_statistics
        )
        if not (is_same and files.is_intact(number, found)):
            return None
        with contextlib.suppress(FileNotFoundError):  # Another run may be replacing it.
            proof = part.identity, files.checksum(number)
            if found.identity:
                return found if (found.identity, found.checksum) == proof else None
            # A record of version 1 vouches only for what has not been touched since.
            record, *data = map(os.stat, files.all_of(number))
            changed = max([part.changed, *(status.st_ctime_ns for status in data[1:])])
            if changed <= record.st_mtime_ns and not part.hidden:
                return replace(found, identity=proof[0], checksum=proof[1], provisional=True)
        return None

    def remember(self, number: int, record: PartRecord, *, had_other_options: bool = False) -> None:
        """Put the record of how the table was made beside a finished part's archive."""
        if not (origin := self.work.origin):
            return
        facts = list(map(origin.facts, record.rates, record.seconds, record.frames))
        table = TableRecord(origin.provenance(facts[0] if facts else FrameFacts(None)))
        for offset, own in zip(record.offsets, facts, strict=True):
            table.note(str(offset), own)
        with Outputs(self.files.disk) as outputs:
            archive = os.path.realpath(self.files.archive(number))
            add_record(outputs, archive, archive, table, had_other_options=had_other_options)

    def readable(self, failed: UtteranceList) -> set[str]:
        """Those that can be read now. A command, for one, may have failed for a passing reason."""
        with self._own_run(self.flags) as run:
            found, reader = set(), self.work.reader(run, [failed], None)
            for results in run.batches([reader.split(failed)], reader, _nothing):
                long = [result for result in results if isinstance(result.value, Rows)]
                apply(lambda result: deque(read_blocks(result.value, run.pool.map), 0), long)
                found |= {x.utterance.key for x in results if not isinstance(x.value, DataError)}
        return found

    def make(self, run: Run, parts: Sequence[Part], backend: Backend) -> Iterator[PartRecord]:
        """The parts flow through one pool of threads, which so has work at the end of each."""
        output, groups = self.work.output, [part.utterances for part in parts]
        reader = self.work.reader(run, groups, backend)
        encoder = Encoder(output, output.binary, self.files.has_statistics, self.work.origin)
        batches = run.batches(map(reader.split, groups), reader, encoder)
        for part in parts:
            own = _batches_of(part, batches, reader, run)
            with self.files.writing(part.number):
                if record := self.finished(part):  # Another run has just made it.
                    deque(own, 0)
                else:
                    record = self._write(run, part, own, reader, encoder, backend)
            yield record

    def make_alone(
        self, part: Part, jobs: int, report: PartProgress, check: Callable[[], None] = _nothing
    ) -> WorkerAnswer:
        """In a worker. `check` is called after each batch, and `report` now and then."""
        if record := self.finished(part):  # by a worker that went before it could answer
            return record, {}
        last = time.monotonic()

        def progress(done: int, total: int | None) -> None:
            nonlocal last
            check()
            if time.monotonic() - last > _SECONDS_BETWEEN_REPORTS:
                last = time.monotonic()
                report(part.number, done)

        with self._own_run(replace(self.flags, jobs=jobs, progress=progress)) as run:
            backend = self.work.backend(self.device, self.backend, (), 1)
            [record] = self.make(run, [part], backend)
        return record, run.warnings.said

    @contextlib.contextmanager
    def _own_run(self, flags: JobOptions) -> Iterator[Run]:
        with Run(flags) as run:
            run.begin()
            run.ledger.total, run.warnings = self.total, JobWarnings(quiet=True)
            yield run

    def _write(
        self,
        run: Run,
        part: Part,
        batches: Iterator[list[Result]],
        reader: Reader,
        encoder: Encoder,
        backend: Backend,
    ) -> PartRecord:
        def note(written: list[Result]) -> None:
            record.note(written, writer.offsets)
            record.columns = self.work.columns
            for sink in statistics:
                sink.write(
                    [data := bytes_of_array(np.array([result.extra for result in written], "<f8"))]
                )
                record.checksum = zlib.crc32(data, record.checksum)

        def leave_out(failures: Failures) -> None:
            record.leave_out(failures)
            if run.ledger.skipped + len(record.bad) > run.ledger.allowance():
                run.ledger.leave_out(record.left_out())  # It refuses, and names them.

        files, number, version = self.files, part.number, featkit.__version__
        record = PartRecord(
            parts=self.parts, inputs=part.inputs, options=self.options, featkit=version
        )
        record.identity = part.identity
        record.provisional = bool(part.hidden and self.is_joined_later)
        archive = WriteSpecifier("ark", files.place(number), text=not encoder.holds_compressed)
        with contextlib.ExitStack() as held:
            with Outputs(files.disk) as outputs:
                writer = ArkWriter(outputs, archive, ANY_FILE)  # The run has looked at the old one.
                table = Output(run, writer, encoder, note)
                statistics = [outputs.archive(path, ANY_FILE) for path in files.data(number)[1:]]
                for results in batches:
                    run.deliver(results, reader, table, leave_out)
                outputs.settle()
                held.enter_context(files.publishing())
                files.withdraw_pointers_into(number)
                old = files.read_record(number)
                files.disk.remove(files.own(number, "record"))
            files.link(number)
            self.remember(
                number, record, had_other_options=bool(old and old.options != self.options)
            )
            record.device, record.backend = backend.device, backend.name
            record.files = files.stamps(number)
            files.write_record(number, record)
        return record


def _batches_of(
    part: Part, batches: Iterator[list[Result]], reader: Reader, run: Run
) -> Iterator[list[Result]]:
    left = len(part.utterances)
    while left:
        yield (results := next(batches))
        left -= (done := reader.lines_in(results))
        run.advance(done)
