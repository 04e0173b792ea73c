"""Fetching the audio of utterances that were listed from shards, just before it is due."""

import os
from collections.abc import Generator, Iterable, Iterator

from featkit._audio.base import FileData
from featkit._audio.sources import Source
from featkit._errors import DataError, JobError
from featkit._inputs.options import ManifestOptions
from featkit._inputs.utterances import Utterance
from featkit._streams.contents import look_into
from featkit._streams.identity import changed, stamp_of
from featkit._streams.inputs import Inputs
from featkit._streams.names import to_bytes
from featkit._streams.spool import Spool
from featkit._streams.stores import Files, Store, crc32, read_chunks


class Unpacker:
    """A shard that cannot be read by range is read once, in order. If it is asked for out of order,
    as segments may do, all of it waits in the spool from then on."""

    def __init__(self, inputs: Inputs, spool: Spool, options: ManifestOptions) -> None:
        self._inputs, self._spool, self._options, self._files = inputs, spool, options, Files()
        self._whole: dict[str, dict[int, Store]] = {}
        self._begun: set[str] = set()
        self._name, self._position = "", -1
        self._data: Store | None = None
        self._rest: Generator[tuple[int, Store], None, None] | None = None

    def close(self) -> None:
        if self._rest:
            self._rest.close()

    def attach(self, utterances: Iterable[Utterance[Source]]) -> Iterator[Utterance[Source]]:
        for utterance in utterances:
            source = utterance.source
            if source.kind in ("member", "packed"):
                try:
                    data = self._fetch(source)
                except DataError as error:  # It is the fault of more than one utterance.
                    raise JobError(*error.args) from None
                utterance = utterance._replace(source=source._replace(spooled=data))
            yield utterance

    def _fetch(self, source: Source) -> Store:
        name, position = source.shard
        if source.kind == "member":
            data = FileData(self._files, name, position)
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
        if not found or (name.endswith("|") and crc32(found) != source.modified):
            raise changed(name)
        return found

    def _leave(self) -> None:
        self.close()
        self._name, self._position, self._data = "", -1, None

    def _contents(self, source: Source, first: int) -> Generator[tuple[int, Store], None, None]:
        from featkit._inputs.shards import format_of  # Most runs have no shards.

        name = source.shard[0]
        with look_into(os.fsdecode(to_bytes(name)), self._inputs) as file:
            if not name.endswith("|"):
                source.check(name, stamp_of(to_bytes(name)))
            yield from format_of(file).contents(file, first, self._options, self._spool)
