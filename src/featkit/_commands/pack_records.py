"""The destination of the job loop that fills a pack."""

import functools
from collections.abc import Callable, Mapping

from featkit._errors import DataError
from featkit._extraction.provenance import Origin
from featkit._frontend.recorded import RecordedFrontEnd
from featkit._io.specifiers import to_bytes
from featkit._rows import Rows, map_rows
from featkit._run.output import Encoder, SideFiles, is_matrix, settled
from featkit._run.run import Result, Run, apply
from featkit._tables.formats.compressed import compress_long
from featkit._tables.lists import parse_label_sequence
from featkit._tables.pack_writer import EncodedRecord, PackWriter, encode_record
from featkit._tables.provenance import TableRecord
from featkit._tables.stored import checked_cast
from featkit._tables.vocabulary import TokenScheme, Vocabulary, share_of_unknown
from featkit._tables.writer_base import EncodedArray


class PackOutput:
    """A result's `extra` is its fields. Ids that are not given come from what has been written."""

    label_ids: Mapping[str, int] | None = None
    has_label_sequences = False
    unknown_share: float | None = None
    _origin: Origin | None = None
    _record: TableRecord | None = None

    def __init__(
        self,
        run: Run,
        writer: PackWriter,
        encoder: Encoder,
        side_files: SideFiles,
        spelling: TokenScheme,
        vocabulary: Vocabulary | None,
    ) -> None:
        self.run, self.writer, self._encoder, self._side_files = run, writer, encoder, side_files
        self.spelling, self.vocabulary, self.write = spelling, vocabulary, writer.write
        self.row_of: Callable[[Result], int] = lambda result: result.utterance.source.row
        self._texts, self._labels = list[str](), set[str]()

    def remember(self, origin: Origin) -> None:
        self._origin = self._side_files.origin = origin

    def _note(self, result: Result, origin: Origin) -> None:
        facts = origin.facts_of(result)
        if not self._record and (provenance := origin.provenance(facts)):
            self._record = TableRecord(provenance)
        if self._record:
            self._record.note(result.utterance.key, facts)
        else:
            self._origin = None

    def prepare(self, results: list[Result]) -> None:
        fields = [result.extra for result in results]
        self._encoder(results)
        for result, own in zip(results, fields, strict=True):
            result.extra = own  # Compression puts its statistics there.
        apply(self._encode, [x for x in results if not isinstance(x.value, Rows | DataError)])

    def _encode(self, result: Result) -> EncodedRecord:
        key, value, run = result.utterance.key, result.value, self.run
        if self._encoder.options.compress and not isinstance(
            value, EncodedArray
        ):  # It is no matrix.
            value = map_rows(value, functools.partial(checked_cast, dtype="float32"), "float32")
        fields = result.extra
        if self.has_label_sequences:
            fields = fields | {"label": parse_label_sequence(fields["label"])}
        return encode_record(key, value, fields, run.spool, run.pool.map)

    def take(self, results: list[Result]) -> None:
        self.write((self.row_of(x), x.utterance.key, x.value) for x in results)
        self._side_files(results)
        for result in results:
            if self._origin:
                self._note(result, self._origin)
        self._texts += [x.extra["text"] for x in results if "text" in x.extra]
        if not self.has_label_sequences:
            self._labels |= {x.extra["label"] for x in results if "label" in x.extra}

    def take_long(self, result: Result) -> None:
        rows, options = result.value, self._encoder.options
        if self._encoder.keeps(rows):
            result.value = rows.layout()
        elif options.compress and is_matrix(rows):
            method, run = options.compression_method, self.run
            rows = compress_long(settled(rows, run), method, run.spool, run.pool.map)
            result.value = rows.layout()
        result.value = self._encode(result)
        self.take([result])

    def close(self, front: RecordedFrontEnd | None) -> None:
        labels, vocabulary = self.label_ids, self.vocabulary
        if self.has_label_sequences:
            labels = None
        elif labels is None:
            labels = {name: n for n, name in enumerate(sorted(self._labels, key=to_bytes))}
        if vocabulary:
            encoded = map(vocabulary.encode, self._texts)
            self.unknown_share = share_of_unknown(encoded, vocabulary.unknown, vocabulary.name)
        elif self._texts:
            vocabulary = Vocabulary.gather(self._texts, self.spelling)
        dtype = self._encoder.options.dtype
        # As a rule the manifest's front end says all, and the pack needs no further record.
        record = self._record
        if front and record and not (record.provenance.padding or record.other_timings):
            record = None
        self.writer.close(dtype, labels, vocabulary, front._asdict() if front else None, record)
