"""Fetching the audio of utterances that were listed from shards, just before it is needed."""

import os
from collections.abc import Generator, Iterable, Iterator

from featkit._audio.base import FileSlice
from featkit._audio.sources import AudioSource
from featkit._corpus.utterances import Utterance
from featkit._errors import DataError, JobError
from featkit._io.file_types import open_and_peek
from featkit._io.inputs import Inputs
from featkit._io.snapshots import file_changed_error, stamp_of_path
from featkit._io.specifiers import to_bytes
from featkit._io.spool import Spool
from featkit._io.stores import ByteStore, FileOpener, read_chunks, store_crc32
from featkit._options.job import ManifestOptions

_ShardEntries = Generator[tuple[int, ByteStore], None, None]  # each with its position in the shard


class ShardUnpacker:
    """Gives each utterance of a shard its bytes.

    A member of a plain tar or Arrow file is read by its offset. Any other shard, such as a
    compressed one, is read from its start, and once as long as its entries are asked for in order.
    Segments may ask in another order. The whole shard is then read once more, and what cannot be
    found again by its `cell` goes into the spool.
    """

    def __init__(self, inputs: Inputs, spool: Spool, options: ManifestOptions) -> None:
        self._inputs = inputs
        self._spool = spool
        self._options = options
        self._files = FileOpener()
        self._spooled_shards: dict[str, dict[int, ByteStore | AudioSource]] = {}
        self._begun_shards: set[str] = set()
        # The shard that is being read in order, and the entry that it has got to.
        self._shard = ""
        self._entries: _ShardEntries | None = None
        self._position = -1
        self._entry: ByteStore | None = None

    def close(self) -> None:
        if self._entries:
            self._entries.close()
        self._shard, self._entries, self._position, self._entry = "", None, -1, None

    def attach(self, utterances: Iterable[Utterance]) -> Iterator[Utterance]:
        """Yield the utterances, with the `spooled` field set for those that are in a shard."""
        for utterance in utterances:
            source = utterance.source
            if source.kind in ("member", "packed"):
                try:
                    data = self._member(source) if source.kind == "member" else self._packed(source)
                except DataError as error:  # A bad shard is the fault of more than one utterance.
                    raise JobError(*error.args) from None
                utterance = utterance._replace(source=source._replace(spooled=data))
            yield utterance

    def seekable(self, source: AudioSource) -> AudioSource:
        """Return a "packed" source as a "member", if its shard can be read at random after all."""
        if not source.shard[0].endswith("|"):
            [(_, listed, *_)] = self.attach([Utterance("", source)])
            if listed.spooled and (cell := getattr(listed.spooled, "cell", ())):
                return source._replace(kind="member", size=listed.spooled.size, cell=cell)
        return source

    def _member(self, source: AudioSource) -> ByteStore:
        if source.cell:
            from featkit._corpus.hugging_face.cells import open_cell  # Most jobs have no tables.

            return open_cell(source, self._files)
        shard, offset = source.shard
        data = FileSlice(self._files, shard, offset)
        source.check(shard, data.stamp)
        data.size = source.size
        return data

    def _packed(self, source: AudioSource) -> ByteStore:
        shard, position = source.shard
        is_ahead = shard == self._shard and position >= self._position
        if not is_ahead and shard not in self._spooled_shards:
            self._begin(source)
        if shard in self._spooled_shards:
            found = self._spooled_shards[shard].get(position)
            if isinstance(found, AudioSource):
                found = self._member(found)
        else:
            while self._entries and self._position < position:
                self._position, self._entry = next(self._entries, (position, None))
            found = self._entry if self._position == position else None
        # A command has no file to compare, so its listing holds each entry's checksum.
        if not found or (shard.endswith("|") and store_crc32(found) != source.modified):
            raise file_changed_error(shard)
        return found

    def _begin(self, source: AudioSource) -> None:
        self.close()
        shard, position = source.shard
        if shard in self._begun_shards:
            self._spooled_shards[shard] = {
                at: self._kept(source, entry) for at, entry in self._read_entries(source, 0)
            }
        else:
            self._begun_shards.add(shard)
            self._shard = shard
            self._entries = self._read_entries(source, position)

    def _kept(self, source: AudioSource, entry: ByteStore) -> ByteStore | AudioSource:
        """Return an entry of the shard of `source`, in a form that can wait in any number."""
        if cell := getattr(entry, "cell", ()):
            return source._replace(size=entry.size, cell=cell)
        return self._spool.record(read_chunks(entry, 0, entry.size))

    def _read_entries(self, source: AudioSource, first: int) -> _ShardEntries:
        from featkit._corpus.shards.listing import shard_format_of  # Most jobs have no shards.

        shard, _ = source.shard
        with open_and_peek(os.fsdecode(to_bytes(shard)), self._inputs) as file:
            if not shard.endswith("|"):
                source.check(shard, stamp_of_path(to_bytes(shard)))
            yield from shard_format_of(file).contents(file, first, self._options, self._spool)
