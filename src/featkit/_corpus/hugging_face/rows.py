"""From the rows of a Hugging Face dataset to utterances, whichever form the dataset has.

Such a dataset promises no key. FLEURS's `id` is that of the sentence, so it repeats, and many have
no column but the audio. So all the rows are looked over first, and the keys are the first of these
that tells them apart: the `id`, the name of the audio's file, or the number of the row.
"""

import importlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from featkit._audio.cells import Cast
from featkit._audio.sources import AudioSource
from featkit._corpus.hugging_face.columns import HubColumns
from featkit._corpus.manifests.fields import has_audio_column
from featkit._corpus.manifests.rows import ManifestRows
from featkit._corpus.reading import (
    ReadingContext,
    UnsupportedUtterance,
    key_from_file_name,
    key_from_text,
)
from featkit._corpus.utterances import Utterance, Utterances
from featkit._errors import DataError, Filtered, raise_unless_skippable, with_location
from featkit._io.file_types import content_type_of, open_and_peek
from featkit._io.records import RecordFields
from featkit._io.specifiers import to_bytes
from featkit._options.job import NO_COLUMN

_DIALECT = "Hugging Face"
_TABLE_TYPES = ("arrow", "parquet")
_REPEATED_KEY_HINT = (
    "Is a shard named twice? If not, drop --key-column, and keys that differ are chosen."
)
# AMI and GigaSpeech are clips. These columns say where in a long recording each was cut from.
_ORIGIN_COLUMNS = frozenset({"audio_id", "begin_time", "end_time"})
_FLEURS_COLUMNS = frozenset({"id", "raw_transcription", "lang_group_id"})


class HubRow(NamedTuple):
    number: int  # from 1, in its shard
    fields: RecordFields  # all but the audio
    path: object  # that its cell of audio has
    source: AudioSource | None  # of the audio that the table holds
    cast: Cast = ()  # of the file at its path, if the cell states one and its column does not


class HubKeys:
    """Gives each row of a dataset its key. `prefix` is the dataset's name, if it has one."""

    def __init__(self, prefix: str = "") -> None:
        self.prefix = key_from_text(prefix)
        self.uses_ids = self.uses_names = True
        self.is_chosen = False
        self.rows_before = 0  # in earlier shards
        self.shards_by_prefix: Counter[str] = Counter()
        # A stream cannot be looked over. There, a key that has come before gives way to the next.
        self._taken: set[str] | None = set()

    def choose(self, tables: Iterable[tuple[HubColumns, Iterable[HubRow]]]) -> None:
        """Look over all the rows."""
        by_id: set[int] = set()  # Hashes take less room than keys.
        by_name: set[int] = set()
        for columns, rows in tables:
            for row in rows:
                name = _name_of(row)
                start = None if row.source else columns.roles.get(row.fields, "start")
                name_and_start = name and start and f"{name} {start}"
                for_name = name_and_start or name
                self.uses_ids = self.uses_ids and _is_new(_id_of(row, columns) or for_name, by_id)
                self.uses_names = self.uses_names and _is_new(for_name, by_name)
                if not (self.uses_ids or self.uses_names):
                    break
        self.is_chosen, self._taken = True, None

    def choose_for_stream(self, columns: HubColumns) -> None:
        self.uses_ids = not _FLEURS_COLUMNS.issubset(columns.roles.names)
        self.is_chosen = True

    def of(self, row: HubRow, columns: HubColumns, shard: str, start: float) -> tuple[str, str]:
        """Return the row's key, and the column that it is from. `shard` is that shard's prefix."""
        key = self.uses_ids and _id_of(row, columns)
        if key and self._is_free(key):
            return key, columns.roles.name("key")
        name = (self.uses_ids or self.uses_names) and _name_of(row)
        key = name and (f"{name}-{round(1000 * start):09d}" if start else name)
        if key and self._is_free(key):
            return key, f"{columns.audio}.path"
        number = row.number - 1 + (self.rows_before if self.prefix else 0)
        return f"{self.prefix or shard}-{number:06d}", "the row's number"

    def _is_free(self, key: str) -> bool:
        if self._taken is None:
            return True
        is_free = key not in self._taken
        self._taken.add(key)
        return is_free


def _id_of(row: HubRow, columns: HubColumns) -> str:
    value = columns.roles.get(row.fields, "key")
    return key_from_text(str(value).strip()) if type(value) in (str, int) else ""


def _name_of(row: HubRow) -> str:
    # A streamed dataset has paths such as zip://a.wav::https://host/audio.zip.
    return key_from_file_name(row.path.partition("::")[0]) if isinstance(row.path, str) else ""


def _is_new(key: str, hashes: set[int]) -> bool:
    """A row with no key of this kind counts as new, since it gets its number."""
    count = len(hashes)
    hashes.add(hash(key))
    return not key or len(hashes) > count


def table_of_shard(shard: AudioSource, columns: HubColumns, context: ReadingContext) -> "HubTable":
    """Begin on a shard. At the first table of a corpus, all its tables are looked over."""
    keys: HubKeys = context.table_keys or HubKeys()
    context.table_keys = keys
    path = os.fsdecode(to_bytes(shard.name))
    if columns.audio and not keys.is_chosen:
        names = dict.fromkeys(context.shard_names or [path])
        keys.shards_by_prefix.update(map(_prefix_of_file, names))
        is_stream = context.is_streaming_audio or not all(map(os.path.isfile, names))
        if is_stream or _has_named_keys(columns):
            keys.choose_for_stream(columns)
        else:
            keys.choose(_tables_for_keys(names, context))

    prefix = _prefix_of_file(path)
    if shard.kind != "file" or context.is_copy or keys.shards_by_prefix[prefix] > 1:
        prefix = key_from_text(context.shard_label) if context.shard_names else "row"
    return HubTable(columns, keys, context, name=shard.name, path=path, prefix=prefix)


def _has_named_keys(columns: HubColumns) -> bool:
    """Whether the user has named the column of the keys, which must then do as it is."""
    return columns.roles.options.key_column not in ("", NO_COLUMN) and columns.roles.has("key")


def _tables_for_keys(
    names: Iterable[str], context: ReadingContext
) -> Iterator[tuple[HubColumns, Iterable[HubRow]]]:
    for name in names:
        with open_and_peek(name, context.inputs) as file:
            if (kind := content_type_of(file.head)) in _TABLE_TYPES:
                table = importlib.import_module(f"featkit._corpus.shards.{kind}").open_table(
                    file, context.options
                )
                if table.columns.audio:
                    yield table.columns, table.rows(AudioSource(name), only_keys=True)


def _prefix_of_file(path: str) -> str:
    """Return what stands before the number of a row, in a key that is made of that."""
    prefix = key_from_file_name(path)
    if prefix.isdigit():  # as in train/0000.parquet
        folder = os.path.dirname(os.path.abspath(path))
        prefix = f"{key_from_file_name(folder)}-{prefix}"
    return prefix


class HubTable:
    """Makes the utterances of one shard, or of a live dataset.

    `name` is for errors. Relative paths may start beside the file at `path`, and keys that are
    numbers start with `prefix`.
    """

    def __init__(
        self,
        columns: HubColumns,
        keys: HubKeys,
        context: ReadingContext,
        *,
        name: str,
        path: str = "",
        prefix: str = "",
    ) -> None:
        self._columns = columns
        self._keys = keys
        self._context = context
        self._name = name
        self._prefix = prefix
        self._manifest = ManifestRows(context, path, file_name=name)
        self._has_named_keys = _has_named_keys(columns)
        self._key_columns: set[str] = set()  # that have been reported
        roles = columns.roles
        self._path_columns = [x for x in roles.names if has_audio_column((x,), "")] or ["audio"]
        is_clips = _ORIGIN_COLUMNS.issubset(roles.names) and not roles.options.start_column
        self._origin_columns = _ORIGIN_COLUMNS - set(columns.for_notes) if is_clips else set()

    def utterances(self, rows: Iterable[HubRow]) -> Utterances:
        context = self._context
        if not self._columns.audio:
            try:
                self._manifest.columns_of(tuple(self._columns.for_paths))
            except DataError as error:
                raise with_location(error, self._name) from None
        count = 0
        for row in rows:
            count += 1
            place = f"{self._name}:{row.number}"
            try:
                utterance = self._parse(row)
            except UnsupportedUtterance as error:
                utterance = error.as_utterance(place)
            except Filtered:
                context.skipped_rows += 1
                continue
            except DataError as error:
                raise_unless_skippable(error)
                context.problems.add(f"{place}: {error.message}", error.hint)
                continue
            hint = _REPEATED_KEY_HINT if self._columns.audio else ""
            if context.claim_key(utterance.key, place, hint=hint):
                yield utterance
        self._manifest.finish()
        self._keys.rows_before += count

    def _parse(self, row: HubRow) -> Utterance:
        """Times are not applied to audio in the table: they tell where it was cut from."""
        columns = self._columns
        if not columns.audio:
            return self._parse_paths(row.number, row.fields)
        row.fields[columns.audio] = {"path": row.path}
        if row.source:
            notes = self._manifest.notes(columns.roles, row.fields)
            return Utterance(self._key(row), row.source, None, None, notes)

        path = row.path or next(filter(_is_path, map(row.fields.get, self._path_columns)), None)
        if not path:
            raise UnsupportedUtterance("has no audio").for_key(self._key(row))
        record = {name: x for name, x in row.fields.items() if name not in self._origin_columns}
        record |= dict.fromkeys([*self._path_columns, columns.audio], path)  # Others may be stale.
        _, source, segment, _, notes = self._parse_paths(row.number, record)
        key = self._key(row._replace(path=path), segment.start if segment else 0)
        segment = segment and segment._replace(key=key)
        return Utterance(key, source._replace(cast=columns.cast or row.cast), segment, None, notes)

    def _parse_paths(self, number: int, record: RecordFields) -> Utterance:
        utterance = self._manifest.parse(number, record)
        if self._name == self._context.audio_name:
            return utterance
        # Errors would take the row's number for a line of AUDIO, of which this is only a shard.
        segment = utterance.segment and utterance.segment._replace(line=0)
        return utterance._replace(source=utterance.source._replace(line=0), segment=segment)

    def _key(self, row: HubRow, start: float = 0) -> str:
        roles, context = self._columns.roles, self._context
        key = roles.text(row.fields, "key") if self._has_named_keys else None
        column = roles.name("key")
        if key is None:
            key, column = self._keys.of(row, self._columns, self._prefix, start)
            if roles.has_keys_from_paths and context.shard_label:
                key = f"{key_from_text(context.shard_label)}/{key}"
        if column not in self._key_columns:
            self._key_columns.add(column)
            context.dialect.note(
                _DIALECT, {"key": column, **roles.used("audio", "text", "speaker")}
            )
            if not (self._keys.uses_ids or self._keys.uses_names):
                context.warn_once(
                    "numbered keys",
                    f"{context.audio_name}: its rows repeat their ids and the names of their "
                    "files, so the keys are their numbers. --key-column names others.",
                )
        return key


def _is_path(value: object) -> bool:
    return isinstance(value, str) and bool(value)
