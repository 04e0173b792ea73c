"""Fetching the audio of utterances that were listed from shards, just before it is due."""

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


class ShardUnpacker:
    """A shard that cannot be read by range is read once, in order. If it is asked for out of order,
    as segments may do, all of it waits in the spool from then on."""

    def __init__(self, inputs: Inputs, spool: Spool, options: ManifestOptions) -> None:
        self._inputs, self._spool, self._options, self._files = inputs, spool, options, FileOpener()
        self._whole: dict[str, dict[int, ByteStore]] = {}
        self._begun: set[str] = set()
        self._name, self._position = "", -1
        self._data: ByteStore | None = None
        self._rest: Generator[tuple[int, ByteStore], None, None] | None = None

    def close(self) -> None:
        if self._rest:
            self._rest.close()

    def attach(
        self, utterances: Iterable[Utterance[AudioSource]]
    ) -> Iterator[Utterance[AudioSource]]:
        for utterance in utterances:
            source = utterance.source
            if source.kind in ("member", "packed"):
                try:
                    data = self._fetch(source)
                except DataError as error:  # It is the fault of more than one utterance.
                    raise JobError(*error.args) from None
                utterance = utterance._replace(source=source._replace(spooled=data))
            yield utterance

    def _fetch(self, source: AudioSource) -> ByteStore:
        name, position = source.shard
        if source.kind == "member":
            data = FileSlice(self._files, name, position)
            source.check(name, data.stamp)
            data.size = source.size
            return data
        if name not in self._whole and (name != self._name or position < self._position):
            self._leave()
            if name in self._begun:
                stores = self._contents(source, 0)
                self._whole[name] = {
                    at: self._spool.record(read_chunks(x, 0, x.size)) for at, x in stores
                }
            else:
                self._begun.add(name)
                self._name, self._rest = name, self._contents(source, position)
        while self._rest and name not in self._whole and self._position < position:
            self._position, self._data = next(self._rest, (position, None))
        found = self._data if self._position == position else None
        found = self._whole[name].get(position) if name in self._whole else found
        if not found or (name.endswith("|") and store_crc32(found) != source.modified):
            raise file_changed_error(name)
        return found

    def _leave(self) -> None:
        self.close()
        self._name, self._position, self._data = "", -1, None

    def _contents(
        self, source: AudioSource, first: int
    ) -> Generator[tuple[int, ByteStore], None, None]:
        from featkit._corpus.shards import shard_format_of  # Most runs have no shards.

        name = source.shard[0]
        with open_and_peek(os.fsdecode(to_bytes(name)), self._inputs) as file:
            if not name.endswith("|"):
                source.check(name, stamp_of_path(to_bytes(name)))
            yield from shard_format_of(file).contents(file, first, self._options, self._spool)
