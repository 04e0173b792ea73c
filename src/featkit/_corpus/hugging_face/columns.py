"""The column of audio in a Hugging Face dataset: which it is, what it states, and its cells.

Arrow files, Parquet files and a live `Dataset` all come as pyarrow's arrays, which have no types
and are `Any` here. pyarrow is imported only once there are such arrays.
"""

import contextlib
import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from featkit._audio.base import BadAudio
from featkit._audio.cells import Cast, checked_rate, samples_as_wav
from featkit._corpus.hugging_face.cells import LazyStore, wav_size
from featkit._corpus.manifests.fields import ManifestColumns, has_audio_column
from featkit._errors import DataError
from featkit._io.records import RecordFields
from featkit._io.stores import ByteStore, MemoryStore
from featkit._options.job import ManifestOptions

# What a column holds:
#   "files"    a struct with `bytes`, and as a rule `path`
#   "bytes"    the contents of files, with no struct around them
#   "samples"  a struct with `array` and `sampling_rate`
#   "small"    numbers or text, among which may be paths and times
#   "other"    anything else
ColumnKind = Literal["files", "bytes", "samples", "small", "other"]
# What `datasets` says of each column, such as {"_type": "Audio", "sampling_rate": 16000}.
ColumnFeatures = Mapping[str, Mapping[str, Any]]

_BINARY_TYPES = ("binary", "large_binary", "binary_view")
_SMALL_TYPES = ("int", "uint", "float", "double", "decimal", "string", "large_string")
_SAMPLE_TYPES = {"float": "<f4", "double": "<f8", "int16": "<i2"}
_ROWS_AT_A_TIME = 256  # that become Python objects


class HubColumns:
    """The roles of a table's columns. `audio` is "" if the table has only paths, as a manifest."""

    def __init__(
        self, kinds: Mapping[str, ColumnKind], features: ColumnFeatures, options: ManifestOptions
    ) -> None:
        self.audio = _choose_audio(kinds, features, options)
        self.kind = kinds.get(self.audio)
        self.cast = _cast_of(self.audio, features.get(self.audio, {}))
        names = list(kinds)
        if {"key", "feats"} <= set(names) and not has_audio_column(tuple(names), self.audio):
            hint = (
                "It may be the IN of convert, cmvn, pack or inspect. Give several such files as a "
                "pattern in quotes: 'DIR/*.parquet'."
            )
            raise DataError("it holds features, not audio", hint)
        self.roles = ManifestColumns(names, options, audio=self.audio)
        if not self.roles.has("audio"):
            raise self.roles.missing_column_error("column of audio", "Name it with --audio-column.")
        # The other columns that are read: for keys, for rows with audio, and for rows with a path.
        self.for_keys = self._others(self.roles.name(role) for role in ("key", "start"))
        self.for_notes = self._others(self.roles.name(role) for role in ("key", "text", "speaker"))
        small = [name for name, kind in kinds.items() if kind == "small"]
        self.for_paths = self._others([*self.roles.names_in_use(), *small])

    def _others(self, names: Iterable[str]) -> list[str]:
        known = self.roles.names
        outermost = {name if name in known else name.partition(".")[0] for name in names}
        return sorted(outermost.intersection(known) - {self.audio})

    @staticmethod
    def of_schema(
        schema: Any, options: ManifestOptions, features: ColumnFeatures | None = None
    ) -> "HubColumns":
        kinds = {field.name: _kind_of_type(field.type) for field in schema}
        if len(kinds) < len(schema):
            raise DataError("two of its columns have the same name", "Rename one.")
        return HubColumns(kinds, _features_of(schema) if features is None else features, options)


def features_of_live(dataset: Any) -> ColumnFeatures:
    return {
        name: {"_type": type(feature).__name__, **getattr(feature, "__dict__", {})}
        for name, feature in (dataset.features or {}).items()
    }


def _features_of(schema: Any) -> ColumnFeatures:
    text: Any = (schema.metadata or {}).get(b"huggingface")
    with contextlib.suppress(KeyError, TypeError, AttributeError, RecursionError):
        features = json.loads(text)["info"]["features"]  # If this is not JSON, that is damage.
        return {name: feature for name, feature in features.items() if isinstance(feature, dict)}
    return {}


def _fields_of(data_type: Any) -> dict[str, Any]:
    """Return the types of a struct's fields. Any other type has none."""
    is_struct = str(data_type).startswith("struct<")
    return {field.name: field.type for field in data_type} if is_struct else {}


def _kind_of_type(data_type: Any) -> ColumnKind:
    fields = _fields_of(data_type)
    if str(fields.get("bytes")) in _BINARY_TYPES:
        return "files"
    if {"array", "sampling_rate"} <= fields.keys():
        return "samples"
    if str(data_type) in _BINARY_TYPES:
        return "bytes"
    is_small = all(str(x).startswith(_SMALL_TYPES) for x in fields.values() or [data_type])
    return "small" if is_small else "other"


def _choose_audio(
    kinds: Mapping[str, ColumnKind], features: ColumnFeatures, options: ManifestOptions
) -> str:
    """Return the column that holds audio itself. It beats any of paths, which may well be stale."""
    embedded = [name for name, kind in kinds.items() if kind in ("files", "bytes", "samples")]
    if options.audio_column:
        chosen = ManifestColumns(kinds, options, strict=False).name("audio")
        chosen = chosen if chosen in kinds else chosen.removesuffix(".bytes")
        return chosen if chosen in embedded else ""
    if usual := ManifestColumns(embedded, options, strict=False).name("audio"):
        return usual
    types = {name: features.get(name, {}).get("_type") for name in embedded}
    candidates = [name for name in embedded if types[name] == "Audio"]
    if not candidates and not has_audio_column(tuple(kinds), ""):
        candidates = [name for name in embedded if kinds[name] != "bytes" and not types[name]]
    if len(candidates) > 1:
        cause = f"it has audio in {' and in '.join(candidates)}"
        raise DataError(cause, "Choose one with --audio-column.")
    return candidates[0] if candidates else ""


def _cast_of(name: str, feature: Mapping[str, Any]) -> Cast:
    if feature.get("_type") != "Audio":  # A plain struct may have a field named sampling_rate.
        return ()
    if feature.get("stream_index"):
        cause = f"its {name} asks for the stream {feature['stream_index']!r:.20} of each file"
        raise DataError(cause, "Cast the column to Audio() for each file's own audio.")
    rate = feature.get("sampling_rate")
    try:
        cast = (0 if rate is None else checked_rate(rate), int(feature.get("num_channels") == 1))
    except BadAudio as error:
        raise DataError(f"in its column {name}, {error.message}") from None
    return cast if any(cast) else ()


class AudioExtent(NamedTuple):
    """Where a row's audio lies within the `buffer` of its `AudioCells`."""

    start: int
    size: int  # as an audio file
    samples: tuple[Any, ...] = ()  # their count, type and rate, if it is no file


class AudioCells:
    """The cells in one array of the column of audio.

    If `buffer` is not None, all their audio lies in that, and only `store` touches it.
    """

    def __init__(self, array: Any, kind: ColumnKind | None) -> None:
        self._array = array
        self._holds_samples = kind == "samples"
        self._values = array
        if kind != "bytes":
            self._values = array.field("array" if self._holds_samples else "bytes")
        value_type = str(self._values.type)
        self._offset_type = "<i8" if value_type.startswith("large_") else "<i4"
        self._sample_type = ""
        self.buffer = None
        if value_type in ("binary", "large_binary"):
            self.buffer = self._values.buffers()[2]
        elif value_type.startswith(("list<", "large_list<")):
            samples = self._values.values
            self._sample_type = _SAMPLE_TYPES.get(str(samples.type), "")
            if self._sample_type and not samples.null_count and not samples.offset:
                self.buffer = samples.buffers()[1]

    def paths(self) -> list[Any]:
        if "path" not in _fields_of(self._array.type):
            return [None] * len(self._array)
        paths = self._array.field("path").to_pylist()
        return [x if valid else None for x, valid in zip(paths, _valid(self._array), strict=True)]

    @functools.cached_property
    def _has_audio(self) -> Any:
        return _valid(self._array) & _valid(self._values)

    @property
    def all_have_audio(self) -> bool:
        return bool(self._has_audio.all())

    @functools.cached_property
    def _offsets(self) -> Any:
        return np.frombuffer(self._values.buffers()[1], self._offset_type)[self._values.offset :]

    def extent(self, row: int) -> AudioExtent | None:
        """Return None if the row has no audio. With no `buffer`, the size is only a guess."""
        if not self._has_audio[row]:
            return None
        if self.buffer is None:
            return AudioExtent(0, 1 + self._values.get_total_buffer_size() // len(self._values))
        start, stop = self._offsets[row : row + 2].tolist()
        if not self._holds_samples:
            return AudioExtent(start, stop - start)
        dtype, count = self._sample_type, stop - start
        first_byte = start * np.dtype(dtype).itemsize
        return AudioExtent(first_byte, wav_size(count, dtype), (count, dtype, self._rate(row)))

    def store(self, row: int) -> ByteStore | None:
        """Return a row's audio as a file, or None if it has none. A file's bytes are not copied."""
        if not (extent := self.extent(row)):
            return None
        if self.buffer is not None:
            data = memoryview(self.buffer).cast("B")[extent.start :]
            if not extent.samples:
                return MemoryStore(data[: extent.size])
            count, dtype, rate = extent.samples
            samples = np.frombuffer(data, dtype, count)
            return LazyStore(extent.size, functools.partial(samples_as_wav, samples, rate))
        if not self._holds_samples:
            return MemoryStore(self._values[row].as_py())
        try:
            return MemoryStore(samples_as_wav(self._values[row].as_py(), self._rate(row)))
        except BadAudio as error:
            return failing_store(error)

    def _rate(self, row: int) -> float | None:
        rate = self._array.field("sampling_rate")[row].as_py()
        return rate if isinstance(rate, int | float) else None


def failing_store(error: BadAudio) -> ByteStore:
    """Return a store that raises this error in its utterance's turn."""
    message, hint = error.args

    def fail() -> bytes:
        raise BadAudio(message, hint)

    return LazyStore(1, fail)


def _valid(array: Any) -> Any:
    """Which items are not null. pyarrow's own ways to tell would import pandas."""
    if array.null_count in (0, len(array)):
        return np.full(len(array), not array.null_count)
    bits = np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little")
    return bits[array.offset :][: len(array)].astype(bool)


def records_of(arrays: Mapping[str, Any], count: int) -> Iterator[RecordFields]:
    """Yield the fields of each of `count` rows."""
    for first in range(0, count, _ROWS_AT_A_TIME):
        values = {name: x.slice(first, _ROWS_AT_A_TIME).to_pylist() for name, x in arrays.items()}
        for row in range(min(_ROWS_AT_A_TIME, count - first)):
            yield {name: of_column[row] for name, of_column in values.items()}
