"""feat-to-dim and feat-to-len, which read only the header of each matrix."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from featkit._commands.kaldi.program import KaldiCall, KaldiProgramOptions, whole_table
from featkit._errors import DataError
from featkit._io.replacing import NUMBER_LIST_FILE
from featkit._io.specifiers import parse_wspecifier
from featkit._job.job import Job
from featkit._job.summaries import TableSummary
from featkit._job.table_source import StoredMatrix, TableSource
from featkit._options.declare import option_group
from featkit._tables.catalog import TableEntry
from featkit._tables.lists import NumberWriter
from featkit._tables.readers import open_catalog


class _MatrixSize(NamedTuple):
    key: str
    rows: int
    columns: int


@option_group
class FeatToDim(KaldiProgramOptions):
    """Write each matrix's number of columns. If OUT is a plain name, only that of the first."""

    def run(self, call: KaldiCall) -> TableSummary:
        source, output = call.arguments
        with call.job() as job:
            if parse_wspecifier(output).kind:
                writer = NumberWriter(job.outputs, output)
                entries = whole_table(job, open_catalog(source, job.begin()))
                for sizes in _read_sizes(job, entries):
                    writer.write((size.key, size.columns) for size in sizes)
            else:
                line = job.outputs.listing(output, NUMBER_LIST_FILE)
                first_entry = list(itertools.islice(open_catalog(source, job.begin()).scan(), 1))
                [size] = itertools.chain.from_iterable(_read_sizes(job, first_entry))
                line.write([b"%d\n" % size.columns])
        return job.summary()


@option_group
class FeatToLen(KaldiProgramOptions):
    """Write each matrix's number of rows. With no OUT, print their sum."""

    def run(self, call: KaldiCall) -> TableSummary:
        source, *output = call.arguments
        with call.job() as job:
            if output:
                writer = NumberWriter(job.outputs, output[0])
                entries = whole_table(job, open_catalog(source, job.begin()))
                for sizes in _read_sizes(job, entries):
                    writer.write((size.key, size.rows) for size in sizes)
            else:
                line = job.outputs.listing("-", NUMBER_LIST_FILE)
                entries = whole_table(job, open_catalog(source, job.begin()))
                total = sum(size.rows for sizes in _read_sizes(job, entries) for size in sizes)
                line.write([b"%d\n" % total])
        return job.summary()


def _read_sizes(job: Job, entries: Iterable[TableEntry]) -> Iterator[Sequence[_MatrixSize]]:
    """Run the job, and yield the sizes a batch at a time."""
    for batch in job.map(TableSource(entries), lambda batch: batch.map(_size_of)):
        batch.frames_taken += sum(size.rows for size in batch)
        yield batch.values


def _size_of(matrix: StoredMatrix) -> _MatrixSize:
    shape = matrix.stored.shape
    if len(shape) == 1 and matrix.stored.encoding == "text":  # Kaldi reads one line as one row.
        (columns,) = shape
        return _MatrixSize(matrix.key, 1 if columns else 0, columns)
    if len(shape) != 2:
        raise DataError(f"its shape is {shape}, and not that of a matrix")
    rows, columns = shape
    return _MatrixSize(matrix.key, rows, columns)


PROGRAMS = [
    FeatToDim.as_program("feat-to-dim", "IN OUT"),
    FeatToLen.as_program("feat-to-len", "IN [OUT]"),
]
