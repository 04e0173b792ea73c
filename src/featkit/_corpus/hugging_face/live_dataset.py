"""A live Hugging Face `Dataset` as AUDIO.

Its rows are read from its Arrow table, in memory or mapped, and never through `dataset[i]`, which
would decode them with torchcodec. After `select`, `shuffle` or `filter` the table is still the
whole one, and the dataset has a list of the rows that it stands for.
"""

import bisect
import itertools
from collections.abc import Iterator
from typing import Any

from featkit._audio.sources import AudioSource
from featkit._corpus.hugging_face.cells import LiveCells
from featkit._corpus.hugging_face.columns import (
    AudioCells,
    HubColumns,
    features_of_live,
    records_of,
)
from featkit._corpus.hugging_face.rows import HubKeys, HubRow, HubTable
from featkit._corpus.live import LiveAudio
from featkit._corpus.reading import ReadingContext
from featkit._corpus.utterances import Utterances
from featkit._errors import DataError, UsageError, with_location
from featkit._io.stores import ByteStore
from featkit._options.job import ManifestOptions


def utterances(dataset: Any, context: ReadingContext) -> Utterances:
    name = context.audio_name
    assert isinstance(name, LiveAudio)
    if dataset.format["type"] == "custom":
        cause = f"{name} has a transform, which featkit would pass by"
        raise UsageError(cause, "Give dataset.with_format(None), or apply the transform with map.")
    try:
        table = _LiveTable(dataset, str(name), context.options)
    except DataError as error:
        raise with_location(error, name) from None
    cells = LiveCells(table.store_of_row)
    name.kept.append(cells)

    keys = HubKeys(str(dataset.split or "row"))
    if table.columns.audio:
        keys.choose([(table.columns, table.rows(cells.number, only_keys=True))])
    return HubTable(table.columns, keys, context, name=name).utterances(table.rows(cells.number))


class _LiveTable:
    def __init__(self, dataset: Any, name: str, options: ManifestOptions) -> None:
        self._name = name
        self._table = dataset.data.table
        self._count = len(dataset)
        self._indices = None if dataset._indices is None else dataset._indices.column(0)
        self._positions = range(self._count) if self._indices is None else self._indices.to_numpy()
        self.columns = HubColumns.of_schema(self._table.schema, options, features_of_live(dataset))

        audio = self.columns.audio
        chunks = [chunk for chunk in self._table[audio].chunks if len(chunk)] if audio else []
        self._chunks = [AudioCells(chunk, self.columns.kind) for chunk in chunks]
        self._chunk_starts = [0, *itertools.accumulate(map(len, chunks))]

    def _place(self, row: int) -> tuple[int, int]:
        """Return the chunk that holds a row, which counts from 1, and its index there."""
        position = int(self._positions[row - 1])
        chunk = bisect.bisect_right(self._chunk_starts, position) - 1
        return chunk, position - self._chunk_starts[chunk]

    def store_of_row(self, row: int) -> ByteStore:
        chunk, index = self._place(row)
        store = self._chunks[chunk].store(index)
        assert store
        return store

    def rows(self, cells_number: int, *, only_keys: bool = False) -> Iterator[HubRow]:
        columns = self.columns
        all_have_audio = bool(columns.audio) and all(x.all_have_audio for x in self._chunks)
        names = columns.for_notes if all_have_audio else columns.for_paths
        arrays = {x: self._table[x] for x in (columns.for_keys if only_keys else names)}
        if self._indices is not None:
            arrays = {name: array.take(self._indices) for name, array in arrays.items()}
        paths = [chunk.paths() for chunk in self._chunks]
        cell, cast = ("live", cells_number), columns.cast
        for row, record in enumerate(records_of(arrays, self._count), 1):
            path = source = None
            if columns.audio:
                chunk, index = self._place(row)
                path = paths[chunk][index]
                if extent := self._chunks[chunk].extent(index):
                    name = f"{self._name}:{row}"
                    source = AudioSource(name, 0, "member", extent.size, cell=cell, cast=cast)
            yield HubRow(row, record, path, source)
