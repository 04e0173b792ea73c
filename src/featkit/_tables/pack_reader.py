"""A pack, read at random through its manifest."""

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
from featkit._io.snapshots import WatchedFile, file_changed_error
from featkit._io.specifiers import from_bytes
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
from featkit._tables import pack_format as manifest
from featkit._tables.access import TableAccess
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.formats import compressed, npy
from featkit._tables.lists import KeyIndex, are_sequences
from featkit._tables.pack_format import COPY_AGAIN
from featkit._tables.stored import DenseArray, StoredArray, read_into_array
from featkit._tables.vocabulary import TokenScheme, Vocabulary

_NUMBER = "[0-9]{1,18}"
# What follows a key: shard, offset, size, two offsets within that, checksum and shape.
_RECORD = re.compile(rf"(?:{_NUMBER} ){{5}}[0-9a-f]{{32}} {_NUMBER}(?:,{_NUMBER}){{0,31}}")


class PackCatalog(Catalog):
    def __init__(self, name: str, access: TableAccess) -> None:
        self.name, self._access = name, access
        self._folder, self.files = from_bytes(os.fsencode(name)), access.files
        path, text = (
            self._path(pack_format.PACK_MANIFEST),
            self._contents(pack_format.PACK_MANIFEST),
        )
        fields, self._stamp = manifest.decode_manifest(text, path), zlib.crc32(text)
        try:
            self.dtype = np.dtype({"float16": "<f2", "float32": "<f4"}[fields["dtype"]])
            self.labels: dict[str, int] = {} if fields["labels"] is None else dict(fields["labels"])
            self._lists_labels = fields["labels"] is None
            self._shard_bytes: list[int] = list(fields["shard_bytes"])
            self._spelling = None
            if tokens := fields["vocabulary"]:
                self._spelling = TokenScheme(
                    *(tokens[name] for name in TokenScheme._fields)
                ).checked()
                self._vocabulary_crc32 = tokens["crc32"]
            self.fingerprint: int = fields["records_crc32"]
            if set(map(type, [*self.labels.values(), *self._shard_bytes])) - {int}:
                raise ValueError("an id or a size is no integer")
        except (ValueError, KeyError, TypeError) as error:
            raise manifest.damaged_manifest(path, error) from None
        self._index = KeyIndex(
            os.path.join(name, pack_format.PACK_RECORDS), access.inputs, access.problems
        )
        if (self._index.crc32(), len(self._index)) != (self.fingerprint, fields.get("records")):
            self.refuse_if_made_again()
            raise DataError(f"{self._index.name} is damaged or cut short", COPY_AGAIN)

    @property
    def has_label_sequences(self) -> bool:
        return self._lists_labels or are_sequences(self.labels)

    def stamp(self) -> int:
        return self._stamp

    def refuse_if_made_again(self) -> None:
        """Before a fault is put down to damage."""
        stamp = self._stamp
        with contextlib.suppress(DataError, OSError):
            stamp = store_crc32(self.files.open(self._path(pack_format.PACK_MANIFEST)))
        if stamp != self._stamp:
            raise file_changed_error(f"the pack {self.name}", "was made again") from None

    def _path(self, file: str) -> str:
        return os.path.join(self._folder, file)

    def _contents(self, name: str) -> bytes:
        file = FileStore(self.files, self._path(name))
        return read_bytes(file, 0, file.size)

    def vocabulary(self) -> Vocabulary | None:
        if not self._spelling:
            return None
        if (
            zlib.crc32(text := self._contents(pack_format.PACK_VOCABULARY))
            != self._vocabulary_crc32
        ):
            self.refuse_if_made_again()
            raise DataError(
                f"{self._path(pack_format.PACK_VOCABULARY)} has been changed", COPY_AGAIN
            )
        return Vocabulary.read(
            os.path.join(self.name, pack_format.PACK_VOCABULARY),
            self._spelling,
            self._access.inputs,
            io.BytesIO(text),
        )

    def keys(self) -> Iterable[str]:
        return self._index

    def __len__(self) -> int:
        return len(self._index)

    def key_at(self, row: int) -> str:
        return self._index.entry(row)[0]

    def frames(self) -> NDArray[np.int64]:
        try:
            return self._index.numbers(rb"^(?:[^ \n]+ ){7}([0-9]{1,18})")
        except ValueError:
            raise DataError(f"{self._index.name} is damaged", COPY_AGAIN) from None

    def record(self, key: str) -> "PackRecord":
        if not _RECORD.fullmatch(line := self._index[key]):
            raise DataError(f"{self._index.name}: the line of {key} is damaged", COPY_AGAIN)
        shard, *facts = line.split()
        return PackRecord(self, self._path(pack_format.shard_name(shard)), *facts)

    def entry(self, key: str) -> TableEntry:
        shard = self._index[key].partition(" ")[0]
        file = (
            pack_format.shard_name(shard)
            if re.fullmatch(_NUMBER, shard)
            else pack_format.PACK_RECORDS
        )
        return TableEntry(key, f"{self._path(file)}: {key}", functools.partial(self.record, key))

    def faults(self) -> Iterator[DataError]:
        for number, size in enumerate(self._shard_bytes):
            path = self._path(pack_format.shard_name(number))
            if os.path.exists(path) and (found := os.path.getsize(path)) != size:
                yield DataError(f"{path} has {found} bytes, and should have {size}")
        try:
            self.vocabulary()
        except DataError as error:
            yield error


class _UncheckedShard(FileStore):
    def check(self, opened: WatchedFile) -> None:
        """For a record that is read once, the checksum tells more than the file's times."""


class PackRecord(StoredArray):
    """The first read checks the checksum, so a range of rows costs as much as the whole."""

    encoding = "pack"
    _loaded: tuple[Array | Rows, dict[str, Any]] | None = None

    def __init__(self, pack: PackCatalog, path: str, *facts: str) -> None:
        self._pack, self.path, self.dtype = pack, path, pack.dtype
        self._offset, self._size, self._values_at, self._json_at = map(int, facts[:4])
        self._checksum, self.address = facts[4], f"{path}:{self._offset}"
        self.shape = tuple(map(int, facts[5].split(",")))

    def load(self) -> tuple[Array | Rows, dict[str, Any]]:
        """The array, unless it is long or compressed, and what KEY.json says of it."""
        try:
            return self._load()
        except DataError:
            self._pack.refuse_if_made_again()
            raise

    def _load(self) -> tuple[Array | Rows, dict[str, Any]]:
        file: ByteStore = (FileStore if self.is_long else _UncheckedShard)(
            self._pack.files, self.path
        )
        offset, size = self._offset, self._size
        if offset + size > file.size:
            raise truncated_error(size, max(0, file.size - offset))
        members = None if self.is_long else read_into_array(file, offset, np.empty(size, np.uint8))
        chunks = read_chunks(file, offset, size) if members is None else [members.data]
        if pack_format.fletcher_checksum(chunks) != self._checksum:
            raise DataError(f"damaged: the checksum at byte {offset} is wrong", COPY_AGAIN)

        def part(start: int, stop: int) -> bytes:
            if members is None:
                return read_bytes(file, offset + start, min(stop, size) - start)
            return members[start:stop].tobytes()

        try:
            fields = json.loads(part(self._json_at, size).rstrip(b"\0").decode())
            start = self._values_at
            if token := compressed.token_of(head := part(0, start)):
                store, origin = (
                    (file, offset) if members is None else (MemoryStore(members.data), 0)
                )
                cursor = ByteCursor(store, origin + start - compressed.HEADER.size)
                if (matrix := compressed.CompressedMatrix(cursor, token)).shape != self.shape:
                    raise ValueError
                return matrix, fields
            # In version 1 no checksum covers the manifest's dtype, but the record states its own.
            if start + self.nbytes > size or not head.endswith(npy.header(self.dtype, self.shape)):
                raise ValueError
            if members is None:
                return DenseArray(
                    ByteCursor(file, offset + start), self.shape, self.dtype, ""
                ), fields
            return members[start:][: self.nbytes].view(self.dtype).reshape(self.shape), fields
        except ValueError:
            cause = f"damaged: the record at byte {offset} is not as the manifest says"
            raise DataError(cause, COPY_AGAIN) from None

    def glance(self) -> dict[str, Any]:
        """What KEY.json says, for a count: the values are not read, and so nothing is verified."""
        file = _UncheckedShard(self._pack.files, self.path)
        text = read_bytes(file, self._offset + self._json_at, self._size - self._json_at)
        try:
            return dict(json.loads(text.rstrip(b"\0")))
        except (ValueError, TypeError):
            return self.load()[1]

    def loaded(self) -> tuple[Array | Rows, dict[str, Any]]:
        self._loaded = self._loaded or self.load()
        return self._loaded

    def prepare(self, each: OrderedMap) -> None:
        self.loaded()

    def whole(self) -> Array:
        return read_whole(self.load()[0])

    def read(self, first: int, stop: int) -> Array:
        return np.require(read_rows(self.loaded()[0], first, stop), requirements="O")
