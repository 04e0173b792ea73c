"""Reading a pack at random, through its manifest. pack_format.py describes the files."""

import contextlib
import functools
import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featkit._errors import DataError
from featkit._io.cursor import ByteCursor, truncated_error
from featkit._io.sinks import Bytes
from featkit._io.snapshots import WatchedFile, file_changed_error
from featkit._io.stores import (
    ByteStore,
    FileStore,
    MemoryStore,
    read_bytes,
    read_chunks,
    store_crc32,
)
from featkit._rows import Array, OrderedMap, Rows, read_rows, read_whole
from featkit._tables import pack_format
from featkit._tables.access import TableAccess
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.formats import compressed, npy
from featkit._tables.lists import KeyIndex, are_label_sequences
from featkit._tables.pack_format import (
    COPY_AGAIN_HINT,
    PACK_MANIFEST,
    PACK_RECORDS,
    PACK_VOCABULARY,
    fletcher_checksum,
    shard_name,
)
from featkit._tables.stored import DenseArray, StoredArray, read_into_array
from featkit._tables.vocabulary import TokenScheme, Vocabulary

# A record's matrix, and the contents of its KEY.json.
_RecordContents = tuple[Array | Rows, dict[str, Any]]


class PackCatalog(Catalog):
    """An open pack. Its manifest and its list of records are verified when it is opened."""

    dtype: np.dtype[Any]
    labels: dict[str, int]  # the id of each class
    fingerprint: int  # the CRC-32 of manifest.records, which covers every record's checksum

    def __init__(self, name: str, access: TableAccess) -> None:
        self.name = name
        self.files = access.files
        self._access = access
        self._folder = self._name_as_place

        manifest = self._read_file(PACK_MANIFEST)
        self._manifest_crc32 = zlib.crc32(manifest)
        fields = pack_format.decode_manifest(manifest, self._path(PACK_MANIFEST))
        try:
            self._take_manifest(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise pack_format.damaged_manifest(self._path(PACK_MANIFEST), error) from None

        self._index = KeyIndex(os.path.join(name, PACK_RECORDS), access.inputs, access.problems)
        if self._index.crc32() != self.fingerprint or len(self._index) != fields.get("records"):
            self.refuse_if_made_again()
            raise DataError(f"{self._index.name} is damaged or cut short", COPY_AGAIN_HINT)

    def _take_manifest(self, fields: dict[str, Any]) -> None:
        self.dtype = np.dtype({"float16": "<f2", "float32": "<f4"}[fields["dtype"]])
        self._labels_are_lists = fields["labels"] is None
        self.labels = {} if self._labels_are_lists else dict(fields["labels"])
        self._shard_bytes: list[int] = list(fields["shard_bytes"])
        self._token_scheme = None
        if vocabulary := fields["vocabulary"]:
            scheme = TokenScheme(*(vocabulary[name] for name in TokenScheme._fields))
            self._token_scheme = scheme.checked()
            self._vocabulary_crc32 = vocabulary["crc32"]
        self.fingerprint = fields["records_crc32"]
        if any(type(number) is not int for number in [*self.labels.values(), *self._shard_bytes]):
            raise ValueError("an id or a size is no integer")

    def keys(self) -> Iterable[str]:
        return self._index

    def __len__(self) -> int:
        return len(self._index)

    def key_at(self, row: int) -> str:
        key, _ = self._index.entry(row)
        return key

    def stamp(self) -> int:
        return self._manifest_crc32

    def entry(self, key: str) -> TableEntry:
        shard, _, _ = self._index[key].partition(" ")
        is_number = re.fullmatch(pack_format.NUMBER_PATTERN, shard)
        file = shard_name(shard) if is_number else PACK_RECORDS
        return TableEntry(key, f"{self._path(file)}: {key}", functools.partial(self.record, key))

    def record(self, key: str) -> "PackRecord":
        line = self._index[key]
        if not pack_format.RECORD_LINE.fullmatch(line):
            raise DataError(f"{self._index.name}: the line of {key} is damaged", COPY_AGAIN_HINT)
        shard, *fields = line.split()
        return PackRecord(self, self._path(shard_name(shard)), fields)

    def frames(self) -> NDArray[np.int64]:
        """The number of rows of every record, without opening a shard."""
        try:
            return self._index.numbers(pack_format.ROWS_IN_RECORD_LINE)
        except ValueError:
            raise DataError(f"{self._index.name} is damaged", COPY_AGAIN_HINT) from None

    @property
    def has_label_sequences(self) -> bool:
        # Before version 4, a pack took each sequence for the name of a class.
        return self._labels_are_lists or are_label_sequences(self.labels)

    def vocabulary(self) -> Vocabulary | None:
        if not self._token_scheme:
            return None
        text = self._read_file(PACK_VOCABULARY)
        if zlib.crc32(text) != self._vocabulary_crc32:
            self.refuse_if_made_again()
            raise DataError(f"{self._path(PACK_VOCABULARY)} has been changed", COPY_AGAIN_HINT)
        name = os.path.join(self.name, PACK_VOCABULARY)
        return Vocabulary.read(name, self._token_scheme, self._access.inputs, io.BytesIO(text))

    def faults(self) -> Iterator[DataError]:
        for number, expected_size in enumerate(self._shard_bytes):
            path = self._path(shard_name(number))
            size = os.path.getsize(path) if os.path.exists(path) else expected_size
            if size != expected_size:  # A missing shard shows in each of its records.
                yield DataError(f"{path} has {size} bytes, and should have {expected_size}")
        try:
            self.vocabulary()
        except DataError as error:
            yield error

    def refuse_if_made_again(self) -> None:
        """Raise if the manifest has been replaced. Call this before blaming an error on damage."""
        crc32 = self._manifest_crc32
        with contextlib.suppress(DataError, OSError):
            crc32 = store_crc32(self.files.open(self._path(PACK_MANIFEST)))
        if crc32 != self._manifest_crc32:
            raise file_changed_error(f"the pack {self.name}", "was made again") from None

    def _path(self, file: str) -> str:
        return os.path.join(self._folder, file)

    def _read_file(self, name: str) -> bytes:
        file = FileStore(self.files, self._path(name))
        return read_bytes(file, 0, file.size)


class _UncheckedShard(FileStore):
    """A shard whose times are not watched. A short record's checksum tells more than they do."""

    def check(self, opened: WatchedFile) -> None:
        pass


class PackRecord(StoredArray):
    """One record. The first read verifies its checksum, so a few rows cost as much as all."""

    encoding = "pack"
    _contents: _RecordContents | None = None

    def __init__(self, pack: PackCatalog, path: str, fields: list[str]) -> None:
        """`fields` are those that follow the shard's number in manifest.records."""
        offset, size, values_at, json_at, checksum, shape = fields
        self._pack = pack
        self._offset = int(offset)
        self._size = int(size)
        self._values_at = int(values_at)
        self._json_at = int(json_at)
        self._checksum = checksum
        self.path = path
        self.address = f"{path}:{self._offset}"
        self.dtype = pack.dtype
        self.shape = tuple(map(int, shape.split(",")))

    def prepare(self, each: OrderedMap) -> None:
        self.loaded()

    def whole(self) -> Array:
        matrix, _ = self.load()
        return read_whole(matrix)

    def read(self, first: int, stop: int) -> Array:
        matrix, _ = self.loaded()
        return np.require(read_rows(matrix, first, stop), requirements="O")

    def loaded(self) -> _RecordContents:
        """Like `load`, but the result is kept for later calls."""
        self._contents = self._contents or self.load()
        return self._contents

    def load(self) -> _RecordContents:
        """Read and verify the record. Its matrix stays lazy if it is long or compressed."""
        try:
            return self._load_long() if self.is_long else self._load_short()
        except DataError:
            self._pack.refuse_if_made_again()
            raise

    def glance(self) -> dict[str, Any]:
        """The contents of KEY.json alone, for a quick count. The checksum is not verified."""
        file = _UncheckedShard(self._pack.files, self.path)
        text = read_bytes(file, self._offset + self._json_at, self._size - self._json_at)
        try:
            return dict(json.loads(text.rstrip(b"\0")))
        except (ValueError, TypeError):
            _, fields = self.load()  # This explains the damage.
            return fields

    def _load_short(self) -> _RecordContents:
        """Read the whole record with one call. The matrix is a view of that memory."""
        file = _UncheckedShard(self._pack.files, self.path)
        self._check_size(file)
        record = read_into_array(file, self._offset, np.empty(self._size, np.uint8))
        self._verify([record.data])
        head = record[: self._values_at].tobytes()
        try:
            fields = _parse_json(record[self._json_at :].tobytes())
            if token := compressed.token_before_body(head):
                return self._open_compressed(MemoryStore(record.data), 0, token), fields
            self._check_npy_header(head)
            values = record[self._values_at :][: self.nbytes]
            return values.view(self.dtype).reshape(self.shape), fields
        except ValueError:
            raise self._unlike_manifest() from None

    def _load_long(self) -> _RecordContents:
        """Verify the record in chunks. Its rows are read again later, so the file is watched."""
        file = FileStore(self._pack.files, self.path)
        offset, size = self._offset, self._size
        self._check_size(file)
        self._verify(read_chunks(file, offset, size))
        try:
            fields = _parse_json(read_bytes(file, offset + self._json_at, size - self._json_at))
            head = read_bytes(file, offset, min(self._values_at, size))
            if token := compressed.token_before_body(head):
                return self._open_compressed(file, offset, token), fields
            self._check_npy_header(head)
            cursor = ByteCursor(file, offset + self._values_at)
            return DenseArray(cursor, self.shape, self.dtype, ""), fields
        except ValueError:
            raise self._unlike_manifest() from None

    def _check_size(self, shard: ByteStore) -> None:
        if self._offset + self._size > shard.size:
            raise truncated_error(self._size, max(0, shard.size - self._offset))

    def _verify(self, chunks: Iterable[Bytes]) -> None:
        if fletcher_checksum(chunks) != self._checksum:
            cause = f"damaged: the checksum at byte {self._offset} is wrong"
            raise DataError(cause, COPY_AGAIN_HINT)

    def _open_compressed(self, store: ByteStore, record_offset: int, token: str) -> Rows:
        cursor = ByteCursor(store, record_offset + self._values_at - compressed.HEADER.size)
        matrix = compressed.CompressedMatrix(cursor, token)
        if matrix.shape != self.shape:
            raise ValueError("the shape differs")
        return matrix

    def _check_npy_header(self, head: bytes) -> None:
        """In version 1 no checksum covers the manifest's dtype, so the record's own is compared."""
        fits = self._values_at + self.nbytes <= self._size
        if not (fits and head.endswith(npy.encode_header(self.dtype, self.shape))):
            raise ValueError("the type or the shape differs")

    def _unlike_manifest(self) -> DataError:
        cause = f"damaged: the record at byte {self._offset} is not as the manifest says"
        return DataError(cause, COPY_AGAIN_HINT)


def _parse_json(member: bytes) -> Any:
    """Parse KEY.json, which tar has padded with zeros."""
    return json.loads(member.rstrip(b"\0").decode())
