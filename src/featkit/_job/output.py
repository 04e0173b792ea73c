"""A table as the output of a job.

Writing has two halves. `TableOutput.encode` is a stage: it casts or compresses a batch on any
thread. `TableOutput.write` then takes the batches in order, and also keeps the side files and the
record of how the table was made.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Self

import numpy as np

from featkit._errors import JobError, UsageError
from featkit._frontend.steps.cmvn_statistics import accumulate_cmvn
from featkit._io.outputs import Outputs
from featkit._job.batch import Batch
from featkit._job.job import Job
from featkit._job.matrices import AnyMatrix, Matrix, MatrixStack
from featkit._options.job import OutputOptions
from featkit._rows import Array, MappedRows, RepeatedRows, Rows, map_rows, read_blocks
from featkit._tables.formats.compressed import CompressedMatrix, compress, compress_long, decompress
from featkit._tables.lists import NumberWriter
from featkit._tables.notes import EntryNotes
from featkit._tables.provenance import FrameFacts, Provenance
from featkit._tables.stored import DenseArray, checked_cast
from featkit._tables.writer_base import EncodedArray, TableWriter, copy_rows, reserve_in_spool


def check_output_options(
    options: OutputOptions, writer: TableWriter | type[TableWriter], *, changes_values: bool = False
) -> None:
    """Refuse what this writer, or this class of writers, cannot do."""
    needs_values = changes_values or options.compress is not None or options.dtype
    if needs_values and not writer.holds_values:
        raise UsageError(
            "an scp alone would only point into the input, so it can change no value",
            "For new values name an archive too: out.ark out.scp.",
        )
    if options.dtype and options.compress:
        raise UsageError("compressed matrices have no --dtype", "Give one of the two.")
    if options.dtype == "float16" and not writer.holds_float16:
        hint = "Use --compress, or write x.npz." if writer.takes_compression else "Write x.npz."
        raise UsageError("this output cannot hold float16", hint)
    if options.compress and not writer.takes_compression:
        raise UsageError("only an archive holds compressed matrices", "Drop --compress.")


@dataclass(slots=True, repr=False, eq=False)
class Encoded(Generic[AnyMatrix]):
    """A matrix with the form that it will be stored in."""

    matrix: AnyMatrix
    # An array, or compressed bytes. `Rows` if it is long: those are encoded while they are written.
    # A string, for an scp alone, is the place of the matrix in the input.
    value: Array | EncodedArray | Rows | str
    statistics: Array | None = None  # for CMVN, if the encoder gathers them

    @property
    def is_long(self) -> bool:
        return isinstance(self.value, Rows) and not isinstance(self.value, RepeatedRows)


@dataclass(repr=False, eq=False)
class Encoder:
    """Casts and compresses matrices as the output options ask."""

    options: OutputOptions
    # If the format cannot hold compressed bytes, as Kaldi's text cannot, it gets their values.
    holds_compressed: bool = False
    # As in Kaldi, the statistics are those of the values that a reader will get.
    gathers_statistics: bool = False
    # Kaldi's programs clamp the values that a compression method cannot hold. Commands refuse them.
    clamps: bool = False

    def encode(self, batch: Batch[AnyMatrix]) -> Batch[Encoded[AnyMatrix]]:
        encoded = batch.map(self._cast)
        if self.options.compress or self.gathers_statistics:
            return encoded.map_together(self._compress_and_count)
        return encoded

    def keeps_compressed(self, rows: Array | Rows) -> bool:
        """Whether the rows are compressed as wanted, and so can be copied without further loss."""
        if not (isinstance(rows, CompressedMatrix) and self.holds_compressed and rows.size):
            return False
        if self.options.dtype:
            return False
        if self.options.compress is None:
            return True
        return self.options.compress and rows.is_result_of(self.options.compression_method)

    def _cast(self, matrix: AnyMatrix) -> Encoded[AnyMatrix]:
        rows, dtype = matrix.rows, self.options.dtype
        if isinstance(rows, RepeatedRows):  # Only a writer that `holds_repeats` is given those.
            head = checked_cast(rows.head, dtype or rows.dtype)
            return Encoded(matrix, RepeatedRows(head, matrix.frames))
        if dtype:
            cast = functools.partial(checked_cast, dtype=dtype)
            encoded = Encoded(matrix, map_rows(rows, cast, dtype))
            matrix.release_rows()
            return encoded
        if not isinstance(rows, Rows) or rows.is_long:
            return Encoded(matrix, rows)
        if isinstance(rows, CompressedMatrix) and self.keeps_compressed(rows):
            stored = rows.layout()
            assert isinstance(stored.body, Rows)
            return Encoded(matrix, EncodedArray(stored.head, stored.body.whole()))
        return Encoded(matrix, rows.whole())

    def _compress_and_count(
        self, batch: Sequence[Encoded[AnyMatrix]]
    ) -> Sequence[Encoded[AnyMatrix]]:
        """Take all the short matrices of a batch through one native call. Vectors stay."""
        items, arrays = [], []
        for item in batch:
            if isinstance(item.value, np.ndarray) and is_matrix(item.value):
                items.append(item)
                arrays.append(item.value)
        if not items:
            return batch
        values: Sequence[Array | EncodedArray] = arrays
        if self.options.compress:
            floats = [checked_cast(array, "float32") for array in arrays]
            values = compressed = compress(
                floats, self.options.compression_method, clips=self.clamps
            )
            if self.gathers_statistics or not self.holds_compressed:
                arrays = decompress(compressed)
            if not self.holds_compressed:
                values = arrays
        if self.gathers_statistics:
            pairs = zip(arrays, items, strict=True)
            sums = accumulate_cmvn([array[: item.matrix.unpadded] for array, item in pairs])
            for item, statistics in zip(items, sums, strict=True):
                item.statistics = statistics
        for item, value in zip(items, values, strict=True):
            item.value = value
            item.matrix.release_rows()
        return batch

    def encode_long(self, rows: Rows, job: Job) -> tuple[Rows, EncodedArray | None]:
        """Compress long rows if that is wanted, on all the job's threads.

        Returns the values that a reader will get, and their compressed bytes if those are to be
        stored. Both are read from the spool, or from the input.
        """
        rows.prepare(job.pool.map)
        is_compressed = self.keeps_compressed(rows)
        if self.options.compress and is_matrix(rows) and not is_compressed:
            method = self.options.compression_method
            floats = _cheap_to_reread(rows, job)
            rows = compress_long(floats, method, job.spool, job.pool.map, clips=self.clamps)
            is_compressed = self.holds_compressed
        if is_compressed and isinstance(rows, CompressedMatrix):
            return rows, rows.layout()
        return rows, None


def is_matrix(rows: Array | Rows) -> bool:
    return rows.ndim == 2 and bool(rows.size)


def _cheap_to_reread(rows: Rows, job: Job) -> Rows:
    """Put the rows in the spool as float32, since compression passes over them several times."""
    if isinstance(rows, DenseArray) and rows.dtype == np.float32:
        return rows
    floats = MappedRows(rows, functools.partial(checked_cast, dtype="float32"), "float32")
    fill, spooled = reserve_in_spool(floats, job.spool)
    copy_rows(floats, fill, job.pool.map)
    return spooled


class _EncodedStack(Sequence[Encoded[AnyMatrix]]):
    """A stack whose values are stored just as they are."""

    def __init__(self, stack: MatrixStack[AnyMatrix]) -> None:
        self.stack = stack

    def __len__(self) -> int:
        return len(self.stack)

    def __iter__(self) -> Iterator[Encoded[AnyMatrix]]:
        return (Encoded(matrix, matrix.rows) for matrix in self.stack)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


class SideFiles:
    """The files of --write-num-frames and --write-utt2dur."""

    def __init__(self, outputs: Outputs, options: OutputOptions, frame_seconds: float = 0) -> None:
        self.frame_seconds = frame_seconds  # for stored matrices that do not know their own
        self._durations = self._frame_counts = None
        if options.write_utt2dur:
            self._durations = NumberWriter(outputs, options.write_utt2dur)
        if options.write_num_frames:
            self._frame_counts = NumberWriter(outputs, options.write_num_frames)

    def add(self, matrices: Iterable[Matrix]) -> None:
        self.write((x.key, x.frames, x.seconds(self.frame_seconds)) for x in matrices)

    def write(self, lengths: Iterable[tuple[str, int, float]]) -> None:
        """Add lines from each utterance's key, frames and seconds."""
        if not (self._durations or self._frame_counts):
            return
        lengths = list(lengths)
        if self._durations:
            self._durations.write((key, float(seconds)) for key, _, seconds in lengths)
        if self._frame_counts:
            self._frame_counts.write((key, frames) for key, frames, _ in lengths)


def facts_in_table(matrix: Matrix, provenance: Provenance) -> FrameFacts:
    """The matrix's own facts, or else the usual ones of its table."""
    return matrix.facts or FrameFacts(provenance.timing)


def starting_with(provenance: Provenance, first: FrameFacts) -> Provenance:
    """The record of a new table, whose usual timing is that of its first matrix.

    A table with no usual timing has entries from other programs, and gets none here either.
    """
    return provenance._replace(timing=first.timing) if provenance.timing else provenance


class TableOutput(Generic[AnyMatrix]):
    """Writes the batches of a job to a table."""

    def __init__(
        self, job: Job, writer: TableWriter, encoder: Encoder, side_files: SideFiles | None = None
    ) -> None:
        self.writer = writer
        # Each is called right after every write, while the writer still knows the places.
        self.listeners: list[Callable[[Sequence[Encoded[AnyMatrix]]], None]] = []
        # Gives a matrix's text and speaker. A job sets it only if the writer `holds_notes`.
        self.notes_of: Callable[[AnyMatrix], EntryNotes] | None = None
        self._job = job
        self._encoder = encoder
        self._side_files = side_files
        self._provenance: Provenance | None = None
        self._stated_frame_seconds: float | None = None

    @classmethod
    def open(
        cls,
        job: Job,
        writer: TableWriter,
        options: OutputOptions,
        frame_seconds: float,
        *,
        clamps: bool = False,
    ) -> Self:
        """Check the options against the writer, and open the side files that they ask for."""
        check_output_options(options, writer)
        if not options.binary:
            writer.prefer_text()
        writer.frame_seconds = frame_seconds
        encoder = Encoder(options, writer.holds_compressed, clamps=clamps)
        return cls(job, writer, encoder, SideFiles(job.outputs, options, frame_seconds))

    @property
    def keeps_record(self) -> bool:
        """Whether there is a place for the record of how the table was made. A pipe has none."""
        return bool(self.writer.recorder and self.writer.recorder.has_place)

    def remember(self, provenance: Provenance | None) -> None:
        """Say how the table is made, before the first write."""
        self._provenance = provenance if self.keeps_record else None

    def encode(self, batch: Batch[AnyMatrix]) -> Batch[Encoded[AnyMatrix]]:
        """The stage before `write`."""
        if not self.writer.holds_values:
            return batch.map(_point_to_input)
        options = self._encoder.options
        is_plain = not (options.compress or options.dtype or self._encoder.gathers_statistics)
        if is_plain and isinstance(batch.values, MatrixStack) and not self.listeners:
            return batch.with_values(_EncodedStack(batch.values))
        return self._encoder.encode(batch)

    def write(self, batch: Batch[Encoded[AnyMatrix]]) -> None:
        if isinstance(batch.values, _EncodedStack):
            self._write_stack(batch.values.stack)
            batch.frames_taken += len(batch.values.stack.rows)
        else:
            batch.deliver(self._write_short, self._write_long)
            batch.frames_taken += sum([item.matrix.frames for item in batch])

    def _write_stack(self, stack: MatrixStack[AnyMatrix]) -> None:
        self._pass_on_notes(stack)
        self.writer.write_stack(stack.keys, stack.rows, stack.frames)
        if self._provenance:
            self._record(self._provenance, stack.keys, [stack.facts] * len(stack))
        if self._side_files:
            self._side_files.write(zip(stack.keys, stack.frames, stack.seconds, strict=True))

    def _write_short(self, items: Sequence[Encoded[AnyMatrix]]) -> None:
        self._pass_on_frame_shift(items)
        self._pass_on_notes(item.matrix for item in items)
        self.writer.write([(item.matrix.key, item.value) for item in items])
        self._after_writing(items)

    def _write_long(self, item: Encoded[AnyMatrix]) -> None:
        """Reserve the matrix's place, and let all threads read and fill blocks of it."""
        assert isinstance(item.value, Rows)
        job = self._job
        rows, compressed = self._encoder.encode_long(item.value, job)
        count_block = None
        if self._encoder.gathers_statistics:
            item.statistics = np.zeros((2, rows.shape[1] + 1))
            count_block = _block_counter(item.statistics, item.matrix.unpadded or rows.shape[0])
        self._pass_on_frame_shift([item])
        self._pass_on_notes([item.matrix])
        with self.writer.reserve(item.matrix.key, compressed or rows, job.spool) as fill:
            if compressed:
                assert isinstance(compressed.body, Rows)
                copy_rows(compressed.body, fill, job.pool.map)
            else:
                copy_rows(rows, fill, job.pool.map, count_block)
        if compressed and count_block:
            for block in read_blocks(rows, job.pool.map):
                count_block(block)
        self._after_writing([item])

    def _after_writing(self, items: Sequence[Encoded[AnyMatrix]]) -> None:
        if provenance := self._provenance:
            facts = [facts_in_table(item.matrix, provenance) for item in items]
            self._record(provenance, [item.matrix.key for item in items], facts)
        if self._side_files:
            self._side_files.add(item.matrix for item in items)
        for listener in self.listeners:
            listener(items)

    def _record(self, provenance: Provenance, keys: Sequence[str], facts: list[FrameFacts]) -> None:
        """Note in the table's record those of the last entries that are not like the first."""
        recorder = self.writer.recorder
        assert recorder
        record = recorder.record or recorder.begin(starting_with(provenance, facts[0]))
        if facts.count(FrameFacts(record.provenance.timing)) < len(facts):
            for entry, entry_facts in zip(self.writer.entries_in_record(keys), facts, strict=True):
                record.note(entry, entry_facts)

    def _pass_on_notes(self, matrices: Iterable[AnyMatrix]) -> None:
        if self.notes_of:
            self.writer.notes = {matrix.key: self.notes_of(matrix) for matrix in matrices}

    def _pass_on_frame_shift(self, items: Sequence[Encoded[AnyMatrix]]) -> None:
        """Carry the frame shift from a format that states it, such as HTK, to one that does."""
        if not self.writer.holds_frame_shift:
            return
        for item in items:
            stated = item.matrix.stated_frame_seconds
            if not stated:
                continue
            first = self._stated_frame_seconds or stated
            self.writer.frame_seconds = self._stated_frame_seconds = first
            if stated != first:
                raise JobError(
                    f"{item.matrix.where}: its frames are {stated:g} s apart, "
                    f"and earlier ones {first:g} s",
                    "Convert each kind on its own.",
                )


def _point_to_input(matrix: AnyMatrix) -> Encoded[AnyMatrix]:
    place = matrix.place
    if place is None:
        hint = "It can name only one range of an entry or a file. Write an archive."
        raise JobError("an scp cannot point to this", hint)
    return Encoded(matrix, place)


def _block_counter(statistics: Array, frames: int) -> Callable[[Array], None]:
    """A function that adds consecutive blocks to CMVN statistics, up to so many frames in all."""

    def count(block: Array) -> None:
        nonlocal frames
        if frames > 0:
            accumulate_cmvn([block[:frames]], statistics)
            frames -= len(block)

    return count
