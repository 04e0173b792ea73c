"""A stored table as the source of a job."""

import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from featkit._errors import DataError, with_location
from featkit._frontend.steps.base import apply_steps
from featkit._job.batch import MAX_BATCH_GROWTH, BatchMemory, BatchSource, one_by_one
from featkit._job.job import Job
from featkit._job.matrices import Matrix
from featkit._rows import Array, Rows, map_rows, read_whole
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.provenance import FrameFacts, Provenance
from featkit._tables.stored import StoredArray, checked_cast

if TYPE_CHECKING:
    from featkit._frontend.steps.parsing import ParsedStep


@dataclass(slots=True, repr=False, eq=False)
class StoredMatrix(Matrix):
    """A matrix from a table. Its `rows` may have been changed since; `stored` is the original."""

    entry: TableEntry
    stored: StoredArray
    frame_seconds: float | None  # if the file's format states it, as HTK's does

    @staticmethod
    def open(entry: TableEntry) -> "StoredMatrix":
        stored = entry.opener()
        return StoredMatrix(entry.key, stored, stored.facts, entry, stored, stored.frame_seconds)

    def seconds(self, usual_frame_seconds: float) -> float:
        timing = self.facts.timing if self.facts else None
        frame_seconds = timing.frame_seconds if timing else self.frame_seconds
        frames = self.frames if self.unpadded is None else self.unpadded
        return frames * (frame_seconds or usual_frame_seconds)

    @property
    def stated_frame_seconds(self) -> float | None:
        return self.frame_seconds

    @property
    def place(self) -> str | None:
        return self.stored.place

    @property
    def where(self) -> str:
        return self.entry.where

    def with_rows(self, rows: Array | Rows) -> "StoredMatrix":
        """The same utterance with other values, at the same times."""
        return StoredMatrix(self.key, rows, self.facts, self.entry, self.stored, self.frame_seconds)

    def as_float_matrix(self) -> "StoredMatrix":
        """Read it as Kaldi's programs do: as float32, and text on one line as a single row."""
        rows = as_float32_rows(self.rows)
        if rows.ndim == 1 and self.stored.encoding == "text":
            rows = read_whole(rows).reshape(1 if rows.size else 0, rows.size)
        if rows.ndim != 2:
            raise DataError(f"its shape is {rows.shape}, and not that of a matrix")
        return self.with_rows(rows)

    def after_steps(
        self, steps: "Sequence[ParsedStep]", normalised: Array | Rows | None = None
    ) -> "StoredMatrix":
        """Apply the steps of --then, which may change the rate of the frames.

        The steps work on `normalised` if that is given. One that looks at the energy still takes
        it from the matrix as it was stored.
        """
        result = self.as_float_matrix()
        result.rows = apply_steps(steps, self.key, result.rows, normalised)
        if result.facts:
            result.facts = _facts_after_steps(result.facts, steps)
        if result.frame_seconds:
            for parsed in steps:
                result.frame_seconds *= parsed.step.pace
        return result


def as_float32_rows(rows: Array | Rows) -> Array | Rows:
    """Convert to float32. The result is in memory, unless it is long."""
    return map_rows(rows, functools.partial(checked_cast, dtype="float32"), "float32")


def _facts_after_steps(facts: FrameFacts, steps: "Sequence[ParsedStep]") -> FrameFacts:
    timing, unpadded, leading = facts
    for parsed in steps:
        step = parsed.step
        if timing:
            timing = timing.after_step(step.pace, keeps_times=step.is_counted)
        if unpadded is not None:
            unpadded = math.ceil(unpadded / step.pace) if step.is_counted else None
        leading = math.ceil(leading / step.pace) if step.is_counted else 0
    return FrameFacts(timing, unpadded, leading)


def provenance_after_steps(
    provenance: Provenance | None, steps: "Sequence[ParsedStep]"
) -> Provenance | None:
    """The record for a table whose matrices all went through `StoredMatrix.after_steps`."""
    if not provenance:
        return None
    for parsed in steps:
        provenance = provenance.changed_by(f"{parsed:.200}")
    timing = _facts_after_steps(FrameFacts(provenance.timing), steps).timing
    return provenance._replace(timing=timing)


MatrixChange = Callable[[StoredMatrix], StoredMatrix]


class TableSource(BatchSource[TableEntry, StoredMatrix]):
    """The entries of a table as the input of a job. Each group of `entries` is one part.

    A `change` is made here and not in a stage, since it may multiply a matrix's size, as splicing
    does, and a batch must end before it has grown too large.
    """

    batch_bytes = 2**22

    def __init__(self, *entries: Iterable[TableEntry], change: MatrixChange | None = None) -> None:
        self._entries = entries
        self._change = change
        # The guess for an entry that is not open yet. It follows the mean of the last batch.
        self._usual_bytes = self.batch_bytes

    def groups(self) -> Iterable[Iterable[Sequence[TableEntry]]]:
        return map(one_by_one, self._entries)

    def guess_bytes(self, chunk: Sequence[TableEntry]) -> list[float]:
        return [self._usual_bytes if entry.nbytes is None else entry.nbytes for entry in chunk]

    def open(
        self, listed: Sequence[TableEntry], memory: BatchMemory
    ) -> tuple[list[StoredMatrix], dict[int, DataError]]:
        matrices: list[StoredMatrix] = []
        errors: dict[int, DataError] = {}
        size = 0
        for position, entry in enumerate(listed):
            try:
                matrix = StoredMatrix.open(entry)
                matrix_bytes = matrix.stored.nbytes
                if self._change:
                    matrix = self._change(matrix)
                    matrix_bytes = max(matrix_bytes, matrix.rows.nbytes)
            except DataError as error:
                errors[position] = error.with_traceback(None)
                continue
            matrices.append(matrix)
            size += matrix_bytes
            is_long = isinstance(matrix.rows, Rows) and matrix.rows.is_long
            if is_long or size >= MAX_BATCH_GROWTH * self.batch_bytes:
                break
        self._usual_bytes = max(2**18, size // (len(matrices) + len(errors)))
        return matrices, errors

    def blame(self, listed: TableEntry, error: DataError) -> DataError:
        return with_location(error, listed.where)


def all_entries(
    job: Job, catalog: Catalog, wanted: Container[str] | None = None
) -> Iterator[TableEntry]:
    """The table's entries in order. Those whose files are missing are left out first, together."""
    missing = {key: error for key, error in catalog.missing() if wanted is None or key in wanted}
    job.leave_out(list(missing.items()))
    for entry in catalog.scan():
        if entry.key not in missing and (wanted is None or entry.key in wanted):
            yield catalog.with_frame_facts(entry)


def listed_entries(
    job: Job, catalog: Catalog, lines: Mapping[str, int], list_name: str, hint: str = ""
) -> Iterator[TableEntry]:
    """The entries whose keys are in a list. `lines` gives each key's line number there.

    They come in the table's order, so that a stream need not be held in memory. A key that the
    table lacks is a bad utterance.
    """
    job.ledger.total = len(lines)
    unseen = dict(lines)

    def absent(key: str) -> tuple[str, DataError]:
        return f"{list_name}:{unseen.pop(key)}", DataError(f"{key} is not in {catalog.name}", hint)

    if catalog.known_length() is not None:  # Then all absent keys can be reported at the start.
        present = lines.keys() & catalog.keys()
        failures = []
        for key in lines:
            if key not in present:
                place, error = absent(key)
                failures.append((key, with_location(error, place)))
        job.leave_out(failures)
        for key, _ in catalog.missing():
            unseen.pop(key, None)
    for entry in all_entries(job, catalog, lines):
        del unseen[entry.key]
        yield entry
    for key in list(unseen):
        yield TableEntry.of(key, *absent(key))
