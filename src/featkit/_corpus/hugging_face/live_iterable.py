"""A Hugging Face `IterableDataset` as AUDIO: a stream, whose rows bring their audio along."""

import copy
import itertools
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

from featkit._audio.base import BadAudio
from featkit._audio.cells import contents_of_cell, is_cell
from featkit._audio.sources import AudioSource
from featkit._corpus.hugging_face.columns import (
    ColumnKind,
    HubColumns,
    failing_store,
    features_of_live,
)
from featkit._corpus.hugging_face.rows import HubKeys, HubRow, HubTable
from featkit._corpus.reading import ReadingContext
from featkit._corpus.utterances import Utterances
from featkit._errors import DataError, UsageError, with_location
from featkit._io.stores import ByteStore


def utterances(dataset: Any, context: ReadingContext) -> Utterances:
    name = context.audio_name
    features = features_of_live(dataset)
    records = _records_of(dataset, name)
    first = next(records, None)
    if first is None:
        return
    kinds = {column: _kind_of(x, features.get(column, {})) for column, x in first.items()}
    try:
        columns = HubColumns(kinds, features, context.options)
    except DataError as error:
        raise with_location(error, name) from None
    context.is_streaming_audio = True  # Even a list of paths may have no end.

    keys = HubKeys(str(dataset.split or "row"))
    keys.choose_for_stream(columns)
    numbered = enumerate(itertools.chain([first], records), 1)
    rows = (_row_of(number, record, columns, context) for number, record in numbered)
    yield from HubTable(columns, keys, context, name=name).utterances(rows)


def _records_of(dataset: Any, name: str) -> Iterator[Any]:
    """A step such as `filter` keeps the features that the stream had then, and so decodes."""
    try:
        yield from _undecoded(dataset)
    except ImportError as error:
        if "torchcodec" not in str(error):
            raise
        raise UsageError(
            f"{name} has a step, such as filter or map, for which datasets needs torchcodec",
            "Put .decode(False) before filter and map. Drop any renaming or removing of columns: "
            "featkit ignores those that it has no use for, and text_column= names another.",
        ) from None


def _undecoded(dataset: Any) -> Any:
    """Return the same rows as plain values, and with the bytes of their audio."""
    plain = dataset.with_format(None)
    for name, feature in (dataset.features or {}).items():
        if getattr(feature, "decode", False):
            undecoded = copy.copy(feature)
            undecoded.decode = False
            plain = plain.cast_column(name, undecoded)
    plain.set_epoch(dataset.epoch)
    return plain


def _kind_of(value: object, feature: Mapping[str, Any]) -> ColumnKind:
    """Tell what a column holds by its first cell, since a stream need not know its features."""
    if feature.get("_type") == "Audio":
        return "files"
    if isinstance(value, Mapping):
        if {"array", "sampling_rate"} <= value.keys():
            return "samples"
        return "files" if "bytes" in value else "small"
    if is_cell(value):
        return "files"
    if isinstance(value, bytes):
        return "bytes"
    return "small" if isinstance(value, str | numbers.Number | None) else "other"


def _row_of(number: int, record: Any, columns: HubColumns, context: ReadingContext) -> HubRow:
    fields = {name: _plain(record.get(name)) for name in columns.for_paths}
    cell = record.get(columns.audio) if columns.audio else None
    cell = {"bytes": cell} if isinstance(cell, bytes) else cell
    if not is_cell(cell):
        return HubRow(number, fields, cell, None)
    encoded = cell if isinstance(cell, Mapping) else getattr(cell, "_hf_encoded", {})
    path = encoded.get("path")
    if encoded is cell and cell.get("bytes") is None and cell.get("array") is None:
        return HubRow(number, fields, path, None)

    data: ByteStore
    try:
        file, cast = contents_of_cell(cell)
    except BadAudio as error:
        data, cast = failing_store(error), ()
    else:
        if isinstance(file, str):
            return HubRow(number, fields, file, None, cast)
        data = context.spool.record([file])
    name = f"{context.audio_name}:{number}"
    source = AudioSource(name, 0, "spooled", data.size, spooled=data, cast=columns.cast or cast)
    return HubRow(number, fields, path, source)


def _plain(value: Any) -> Any:
    """A function that was given to `map` may have returned NumPy's numbers, or torch's."""
    return value.tolist() if hasattr(value, "tolist") else value
