"""A pack as the output of a job.

Like `TableOutput`, `PackOutput` has a stage, `encode`, that runs on any thread, and a `write` that
takes the batches in order. Meanwhile it gathers the texts and labels, from which `close` makes the
vocabulary and the labels' ids. `_tables/pack_writer.py` has the format itself.
"""

import functools
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from featkit._engines.dither import utterance_seed
from featkit._errors import UsageError
from featkit._frontend.recorded import RecordedFrontEnd
from featkit._io.sinks import reporting_write_errors, write_at
from featkit._io.specifiers import to_bytes
from featkit._io.stores import FileHandle, read_chunks
from featkit._job.batch import Batch
from featkit._job.job import Job
from featkit._job.matrices import Matrix
from featkit._job.output import (
    Encoded,
    Encoder,
    SideFiles,
    check_output_options,
    facts_in_table,
    starting_with,
)
from featkit._options.job import OutputOptions
from featkit._rows import Array, Rows, map_rows
from featkit._tables.lists import parse_label_sequence
from featkit._tables.pack_writer import EncodedRecord, PackWriter, encode_record
from featkit._tables.provenance import Provenance, TableRecord
from featkit._tables.stored import checked_cast
from featkit._tables.vocabulary import TokenScheme, Vocabulary, share_of_unknown
from featkit._tables.writer_base import EncodedArray, TableWriter


class _PackCapabilities(TableWriter):
    """Tells `check_output_options` what a pack can store."""

    takes_compression = True


def check_pack_options(options: OutputOptions) -> None:
    check_output_options(options, _PackCapabilities)
    if options.dtype == "float64" or not options.binary:
        raise UsageError("a pack holds float32 or float16, in binary form", "Drop the flag.")


@dataclass(slots=True, repr=False, eq=False)
class PackItem(Matrix):
    """A matrix with the fields that its record is to hold."""

    original: Matrix  # as it was read or computed
    fields: dict[str, Any]  # the record's JSON, such as "text" and "label"
    row: int | None = None  # in the pack's manifest; None is the order of writing

    def seconds(self, usual_frame_seconds: float) -> float:
        return self.original.seconds(usual_frame_seconds)


class EncodedPackItem(NamedTuple):
    item: PackItem
    record: EncodedRecord | Rows  # A long matrix is encoded only when its turn comes.

    @property
    def is_long(self) -> bool:
        return isinstance(self.record, Rows)


class PackOutput:
    """Writes the batches of a job to a pack. Set the public attributes before the first batch."""

    def __init__(
        self, job: Job, writer: PackWriter, options: OutputOptions, token_scheme: TokenScheme
    ) -> None:
        if not options.compress:
            options = replace(options, dtype=options.dtype or "float32")
        self.options = options
        self.side_files = SideFiles(job.outputs, options)
        self.provenance: Provenance | None = None
        self.token_scheme = token_scheme
        self.vocabulary: Vocabulary | None = None  # None builds one from the texts.
        self.label_ids: Mapping[str, int] | None = None  # None numbers the labels in sorted order.
        self.has_label_sequences = False  # whether each label is integers, and not one name
        self.unknown_share: float | None = None  # `close` sets it, if a vocabulary was given.

        self._job = job
        self._writer = writer
        self._encoder = Encoder(options, holds_compressed=True)
        self._shuffler: _RecordShuffler | None = None
        self._table_record: TableRecord | None = None
        self._written = 0
        self._texts: list[str] = []
        self._labels: set[str] = set()

    def shuffle_at_close(self, seed: int) -> None:
        """Hold the records back, for an input that cannot be read in the shuffled order."""
        self._shuffler = _RecordShuffler(self._writer, seed)

    def encode(self, batch: Batch[PackItem]) -> Batch[EncodedPackItem]:
        """The stage before `write`."""
        return self._encoder.encode(batch).map(self._encode_unless_long)

    def write(self, batch: Batch[EncodedPackItem]) -> None:
        batch.deliver(self._write_short, self._write_long)
        batch.frames_taken += sum([encoded.item.frames for encoded in batch])

    def close(self, front_end: RecordedFrontEnd | None) -> None:
        """Write the records that were held back, the vocabulary and the manifest."""
        if self._shuffler:
            self._shuffler.finish()
        # As a rule the manifest's front end says all, and the pack needs no further record.
        record = self._table_record
        if front_end and record and not (record.provenance.padding or record.other_timings):
            record = None
        self._writer.close(
            self.options.dtype,
            self._final_label_ids(),
            self._final_vocabulary(),
            front_end._asdict() if front_end else None,
            record,
        )

    def _encode_unless_long(self, encoded: Encoded[PackItem]) -> EncodedPackItem:
        item, value = encoded.matrix, encoded.value
        assert not isinstance(value, str)
        if isinstance(value, Rows):
            return EncodedPackItem(item, value)
        record = self._encode_record(item, value)
        item.release_rows()
        return EncodedPackItem(item, record)

    def _encode_record(self, item: PackItem, value: Array | Rows | EncodedArray) -> EncodedRecord:
        if self.options.compress and not isinstance(value, EncodedArray):
            # Only matrices can be compressed. Anything else is stored as float32.
            value = map_rows(value, functools.partial(checked_cast, dtype="float32"), "float32")
        fields = item.fields
        if self.has_label_sequences:
            fields = fields | {"label": parse_label_sequence(fields["label"])}
        return encode_record(item.key, value, fields, self._job.spool, self._job.pool.map)

    def _write_long(self, encoded: EncodedPackItem) -> None:
        item, rows = encoded
        assert isinstance(rows, Rows)
        rows, compressed = self._encoder.encode_long(rows, self._job)
        self._write_short([EncodedPackItem(item, self._encode_record(item, compressed or rows))])

    def _write_short(self, batch: Sequence[EncodedPackItem]) -> None:
        records = []
        for item, record in batch:
            assert isinstance(record, EncodedRecord)
            records.append((self._written if item.row is None else item.row, item.key, record))
            self._written += 1
            self._take_note_of(item)
        (self._shuffler or self._writer).write(records)
        self.side_files.add(encoded.item for encoded in batch)

    def _take_note_of(self, item: PackItem) -> None:
        """Keep what `close` needs to know about a written item."""
        if self.provenance:
            facts = facts_in_table(item, self.provenance)
            if self._table_record is None:
                self._table_record = TableRecord(starting_with(self.provenance, facts))
            self._table_record.note(item.key, facts)
        if "text" in item.fields:
            self._texts.append(item.fields["text"])
        if "label" in item.fields and not self.has_label_sequences:
            self._labels.add(item.fields["label"])

    def _final_label_ids(self) -> Mapping[str, int] | None:
        if self.has_label_sequences:
            return None
        if self.label_ids is not None:
            return self.label_ids
        return {label: number for number, label in enumerate(sorted(self._labels, key=to_bytes))}

    def _final_vocabulary(self) -> Vocabulary | None:
        if vocabulary := self.vocabulary:
            token_ids = map(vocabulary.encode, self._texts)
            self.unknown_share = share_of_unknown(token_ids, vocabulary.unknown, vocabulary.name)
            return vocabulary
        return Vocabulary.gather(self._texts, self.token_scheme) if self._texts else None


class _HeldRecord(NamedTuple):
    row: int
    key: str
    offset: int  # in the shuffler's file
    size: int
    manifest_facts: str


class _RecordShuffler:
    """Holds records in a nameless file beside the pack, and at the end writes them shuffled."""

    def __init__(self, writer: PackWriter, seed: int) -> None:
        self._writer = writer
        self._seed = seed
        self._folder = os.path.dirname(writer.path)
        self._held: list[_HeldRecord] = []
        self._end = 0
        with reporting_write_errors(self._folder), tempfile.TemporaryFile(dir=self._folder) as file:
            self._file = FileHandle(os.dup(file.fileno()))

    def write(self, records: Iterable[tuple[int, str, EncodedRecord]]) -> None:
        """Take records as `PackWriter.write` does."""
        for row, key, (members, size, manifest_facts) in records:
            self._held.append(_HeldRecord(row, key, self._end, size, manifest_facts))
            for chunk in members:
                with reporting_write_errors(self._folder):
                    write_at(self._file.descriptor, self._end, [chunk])
                self._end += len(chunk)

    def finish(self) -> None:
        self._file.size = self._end
        self._held.sort(key=lambda held: utterance_seed(self._seed, held.key))
        for row, key, offset, size, manifest_facts in self._held:
            members = read_chunks(self._file, offset, size)
            self._writer.write([(row, key, EncodedRecord(members, size, manifest_facts))])
