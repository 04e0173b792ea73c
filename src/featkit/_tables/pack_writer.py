"""Records as tar members, shards of them, and the manifest."""

import json
import os
import tarfile
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from featkit._io.outputs import Outputs
from featkit._io.sinks import Bytes
from featkit._io.specifiers import to_bytes
from featkit._io.spool import Spool
from featkit._io.stores import read_chunks
from featkit._rows import Array, OrderedMap, Rows
from featkit._tables import pack_format
from featkit._tables import pack_format as manifest
from featkit._tables.ark_writer import key_prefix
from featkit._tables.formats import compressed, npy
from featkit._tables.formats.base import file_stem
from featkit._tables.provenance import TableRecord, add_record_within
from featkit._tables.vocabulary import Vocabulary
from featkit._tables.writer_base import EncodedArray, copy_rows

_BLOCK = tarfile.BLOCKSIZE
_END = bytes(2 * _BLOCK)
_BLANK_HEADER = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)


class EncodedRecord(NamedTuple):
    members: Iterable[Bytes]  # as they stand in the shard
    size: int
    facts: str  # the rest of its line in the manifest


def _header(name: str, size: int) -> bytes:
    """With no owner and no time, so that every run gives the same bytes."""
    if len(name) > 100 or not name.isascii() or size >= 8**11:
        member = tarfile.TarInfo(name)
        member.size = size
        return member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
    # The same bytes as tarfile would give, in a tenth of its time.
    header = bytearray(_BLANK_HEADER)
    header[: len(name)], header[124:135], header[148:156] = name.encode(), b"%011o" % size, b" " * 8
    header[148:155] = b"%06o\0" % sum(header)
    return bytes(header)


def encode_record(
    key: str,
    value: Array | Rows | EncodedArray,
    fields: Mapping[str, Any],
    spool: Spool,
    each: OrderedMap = map,
) -> EncodedRecord:
    """A layout is of a compressed matrix. A long value waits in the spool."""
    if isinstance(value, EncodedArray):
        array, kind, shape = value, "cm", compressed.shape_of(value)
    else:
        array, kind, shape = npy.layout(value), "npy", value.shape
    # WebDataset ends a key at the first dot. KEY.json has the key as it really is.
    stem = file_stem(key).replace(".", "%2E")
    array = array._replace(head=_header(f"{stem}.{kind}", size := array.size) + array.head)
    files = {"txt": to_bytes(fields["text"])} if "text" in fields else {}
    files["json"] = json.dumps({"key": key, **fields}).encode()
    tail = b""
    for extension, contents in files.items():
        tail += bytes(-size % _BLOCK) + _header(f"{stem}.{extension}", size := len(contents))
        json_at, tail = array.size + len(tail), tail + contents
    tail += bytes(-size % _BLOCK)
    size = array.size + len(tail)
    members: Iterable[Bytes]
    if isinstance(array.body, Rows):
        store = spool.reserve(size)
        copy_rows(array.body, array.filling(store.write_at), each)
        store.write_at(array.size, [tail])
        checksum, members = (
            pack_format.fletcher_checksum(read_chunks(store, 0, size)),
            read_chunks(store, 0, size),
        )
    else:
        members = [np.concatenate([np.frombuffer(x, "u1") for x in (*array.pieces(), tail)]).data]
        checksum = pack_format.fletcher_checksum(members)
    sizes = ",".join(map(str, shape))
    return EncodedRecord(members, size, f"{size} {len(array.head)} {json_at} {checksum} {sizes}")


class PackWriter:
    def __init__(self, outputs: Outputs, folder: str, shard_bytes: int) -> None:
        self._sink = outputs.folder(folder, pack_format.OWN_FILES, marker=pack_format.PACK_MANIFEST)
        self.path, self._shard_bytes = os.path.realpath(folder), shard_bytes
        self._sizes: list[int] = []
        self._pending: list[Bytes] = []
        self._lines: dict[int, bytes] = {}

    def write(self, records: Iterable[tuple[int, str, EncodedRecord]]) -> None:
        """Each record comes with its row in the manifest, which keeps the input's order."""
        for row, key, (members, size, facts) in records:
            if not self._sizes or self._sizes[-1] + size + len(_END) > self._shard_bytes:
                self._end_shard()
                self._sizes.append(0)
            shard = len(self._sizes) - 1
            self._lines[row] = key_prefix(key) + f"{shard} {self._sizes[-1]} {facts}\n".encode()
            for number, chunk in enumerate(members):
                if number:
                    self._flush()
                self._append(chunk)
        self._flush()

    def _append(self, data: Bytes) -> None:
        self._pending.append(data)
        self._sizes[-1] += len(data)

    def _flush(self) -> None:
        if self._pending:
            name = pack_format.shard_name(len(self._sizes) - 1).encode()
            self._sink.add(name, self._pending, append=True)
            self._pending = []

    def _end_shard(self) -> None:
        if self._sizes:
            self._append(_END)
            self._flush()

    def close(
        self,
        dtype: str,
        labels: Mapping[str, int] | None,
        vocabulary: Vocabulary | None,
        front_end: Mapping[str, object] | None,
        record: TableRecord | None,
    ) -> None:
        """With no `dtype`, its matrices are compressed. With no map of `labels`, each record's
        label is a list of integers. `record` is for what `front_end` cannot say."""
        self._end_shard()
        version = pack_format.PLAIN_VERSION if dtype else pack_format.COMPRESSED_VERSION
        lines = b"".join(self._lines[row] for row in sorted(self._lines))
        fields = {
            "format": pack_format.FORMAT,
            "version": pack_format.SEQUENCES_VERSION if labels is None else version,
            "dtype": dtype or "float32",
            "records": len(self._lines),
            "records_crc32": zlib.crc32(lines),
            "shard_bytes": self._sizes,
            "vocabulary": None,
            "labels": labels,
        }
        if front_end:
            fields["front_end"] = front_end
        if vocabulary:
            tokens = vocabulary.as_file()
            fields["vocabulary"] = vocabulary.spelling._asdict() | {"crc32": zlib.crc32(tokens)}
            self._sink.add(pack_format.PACK_VOCABULARY.encode(), [tokens])
        self._sink.add(pack_format.PACK_RECORDS.encode(), [lines])
        self._sink.add(pack_format.PACK_MANIFEST.encode(), [manifest.encode_manifest(fields)])
        if record:
            add_record_within(self._sink, record)
