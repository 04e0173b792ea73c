"""Arrow as Hugging Face writes it: a column of audio, beside its text.

In a plain file that is not compressed, each row's audio is a range of bytes. Its source is then a
"member", which is read like a file of its own. Any other table is read in order, a batch at a time.
"""

from collections.abc import Iterator

from featkit._audio.base import BadAudio
from featkit._audio.sources import AudioSource
from featkit._corpus.hugging_face.columns import (
    AudioCells,
    AudioExtent,
    HubColumns,
    failing_store,
    records_of,
)
from featkit._corpus.hugging_face.rows import HubRow, table_of_shard
from featkit._corpus.reading import ReadingContext
from featkit._corpus.utterances import Utterances
from featkit._io.arrow import ArrowBatch, ArrowReader
from featkit._io.file_types import PeekedInput
from featkit._io.inputs import display_name
from featkit._io.parquet import naming_table_in_errors
from featkit._io.spool import Spool
from featkit._io.stores import ByteStore, read_chunks, store_crc32
from featkit._options.job import ManifestOptions


def utterances(file: PeekedInput, shard: AudioSource, context: ReadingContext) -> Utterances:
    """Yield an utterance for each row. Only a stream's audio is read."""
    table = open_table(file, context.options)
    spool = context.spool if context.is_streaming_audio else None
    yield from table_of_shard(shard, table.columns, context).utterances(
        table.rows(shard, spool=spool)
    )


def contents(
    file: PeekedInput, first: int, options: ManifestOptions, spool: Spool
) -> Iterator[tuple[int, ByteStore]]:
    """Yield the number and the audio of each row that has any, from the row `first` on."""
    table = open_table(file, options)
    with naming_table_in_errors(file.name):
        for first_row, batch in table.batches():
            if first_row + batch.rows <= first:
                continue
            cells = AudioCells(batch.column(table.columns.audio), table.columns.kind)
            for index in range(max(0, first - first_row), batch.rows):
                if data := cells.store(index):
                    yield first_row + index, data


def open_table(file: PeekedInput, options: ManifestOptions) -> "_ArrowShard":
    with naming_table_in_errors(display_name(file.name)):
        return _ArrowShard(file, options)


class _ArrowShard:
    def __init__(self, file: PeekedInput, options: ManifestOptions) -> None:
        self._name = display_name(file.name)
        self._reader = ArrowReader(file.stream, self._name, is_lazy=file.is_plain_file)
        self.columns = HubColumns.of_schema(self._reader.schema, options)

    def batches(self) -> Iterator[tuple[int, ArrowBatch]]:
        """Yield each batch that has rows, with the number of its first."""
        first_row = 1
        for batch in self._reader:
            if batch.rows:
                yield first_row, batch
            first_row += batch.rows

    def rows(
        self, shard: AudioSource, *, only_keys: bool = False, spool: Spool | None = None
    ) -> Iterator[HubRow]:
        """With a `spool`, audio that cannot be read by range is brought along in that."""
        columns = self.columns
        with naming_table_in_errors(self._name):
            for first_row, batch in self.batches():
                cells = self._cells(batch) if columns.audio else None
                extents = [cells and cells.extent(index) for index in range(batch.rows)]
                names = columns.for_notes if all(extents) else columns.for_paths
                arrays = {x: batch.column(x) for x in (columns.for_keys if only_keys else names)}
                paths = cells.paths() if cells else [None] * batch.rows
                for index, record in enumerate(records_of(arrays, batch.rows)):
                    source = None
                    if cells and (extent := extents[index]):
                        name = f"{shard.name}:{first_row + index}"
                        listed = AudioSource(
                            name, 0, "packed", extent.size, shard.modified, cast=columns.cast
                        )
                        if batch.is_in_place and cells.buffer is not None:
                            source = _in_place(listed, batch.offset_in_file(cells.buffer), extent)
                        else:
                            source = _in_order(listed, cells, index, spool)
                    yield HubRow(first_row + index, record, paths[index], source)

    def _cells(self, batch: ArrowBatch) -> AudioCells:
        """Read the column of audio, but for the audio itself if that can stay where it is."""
        name, kind = self.columns.audio, self.columns.kind
        buffer = AudioCells(batch.unread_column(name), kind).buffer
        return AudioCells(batch.column(name, without=[buffer] if buffer else []), kind)


def _in_place(source: AudioSource, buffer_offset: int, extent: AudioExtent) -> AudioSource:
    how = "samples" if extent.samples else "bytes"
    return source._replace(kind="member", cell=(how, buffer_offset + extent.start, *extent.samples))


def _in_order(
    source: AudioSource, cells: AudioCells, index: int, spool: Spool | None
) -> AudioSource:
    is_of_command = source.shard[0].endswith("|")
    data = cells.store(index) if spool or is_of_command else None
    if not data:
        return source
    if not spool:  # The command will be run again, and must then send the same.
        return source._replace(modified=store_crc32(data))
    try:
        data = spool.record(read_chunks(data, 0, data.size))
    except BadAudio as error:
        data = failing_store(error)
    return source._replace(kind="spooled", size=data.size, spooled=data)
