"""Writing a pack. pack_format.py describes the files.

Worker threads turn each record into its tar members with `encode_record`. `PackWriter` then only
appends those to shards, and writes the manifest at the end.
"""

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
from featkit._tables.ark_writer import key_prefix
from featkit._tables.formats import compressed, npy
from featkit._tables.formats.base import file_stem
from featkit._tables.pack_format import (
    PACK_MANIFEST,
    PACK_RECORDS,
    PACK_VOCABULARY,
    fletcher_checksum,
)
from featkit._tables.provenance import TableRecord, add_record_inside
from featkit._tables.vocabulary import Vocabulary
from featkit._tables.writer_base import EncodedArray, copy_rows

_END_OF_TAR = bytes(2 * tarfile.BLOCKSIZE)
_BLANK_TAR_HEADER = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
_SIZE_FIELD = slice(124, 135)  # in octal digits, like the next
_CHECKSUM_FIELD = slice(148, 156)


class EncodedRecord(NamedTuple):
    """One record, ready to be appended to a shard."""

    chunks: Iterable[Bytes]  # its tar members with their headers. Only a long record has several.
    size: int
    line_end: str  # its line in manifest.records, from SIZE on


def encode_record(
    key: str,
    value: Array | Rows | EncodedArray,
    fields: Mapping[str, Any],
    spool: Spool,
    each: OrderedMap = map,
) -> EncodedRecord:
    """Encode a matrix and the `fields` for its KEY.json. A long matrix waits in the spool.

    An `EncodedArray` is a compressed matrix.
    """
    shape: tuple[int, ...]
    if isinstance(value, EncodedArray):
        matrix, extension, shape = value, "cm", compressed.shape_of(value)
    else:
        matrix, extension, shape = npy.encode_npy(value), "npy", value.shape
    # WebDataset ends a key at its first dot. KEY.json holds the key as it really is.
    stem = file_stem(key).replace(".", "%2E")
    matrix = matrix._replace(head=_tar_header(f"{stem}.{extension}", matrix.size) + matrix.head)
    matrix_size = matrix.size

    tail = _tar_padding(matrix_size)  # everything after the matrix
    if "text" in fields:
        text = to_bytes(fields["text"])
        tail += _tar_header(f"{stem}.txt", len(text)) + text + _tar_padding(len(text))
    fields_json = json.dumps({"key": key, **fields}).encode()
    tail += _tar_header(f"{stem}.json", len(fields_json))
    json_at = matrix_size + len(tail)
    tail += fields_json + _tar_padding(len(fields_json))
    size = matrix_size + len(tail)

    chunks: Iterable[Bytes]
    if isinstance(matrix.body, Rows):
        store = spool.reserve(size)
        copy_rows(matrix.body, matrix.start_filling(store.write_at), each)
        store.write_at(matrix_size, [tail])
        checksum = fletcher_checksum(read_chunks(store, 0, size))
        chunks = read_chunks(store, 0, size)
    else:
        pieces = [np.frombuffer(piece, np.uint8) for piece in (*matrix.pieces(), tail)]
        chunks = [np.concatenate(pieces).data]
        checksum = fletcher_checksum(chunks)
    shape_text = ",".join(map(str, shape))
    return EncodedRecord(
        chunks, size, f"{size} {len(matrix.head)} {json_at} {checksum} {shape_text}"
    )


def _tar_header(name: str, size: int) -> bytes:
    """A member's header. It has no owner and no time, so that every run gives the same bytes."""
    fits_plain_header = len(name) <= 100 and name.isascii() and size < 8**11
    if not fits_plain_header:
        member = tarfile.TarInfo(name)
        member.size = size
        return member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")
    # These are the bytes that tarfile would give, in a tenth of its time.
    header = bytearray(_BLANK_TAR_HEADER)
    header[: len(name)] = name.encode()
    header[_SIZE_FIELD] = b"%011o" % size
    header[_CHECKSUM_FIELD] = b" " * 8  # The sum counts its own field as spaces.
    header[_CHECKSUM_FIELD] = b"%06o\0 " % sum(header)
    return bytes(header)


def _tar_padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


class PackWriter:
    """Appends records to shards of at most `shard_bytes`, unless one record alone is larger."""

    def __init__(self, outputs: Outputs, folder: str, shard_bytes: int) -> None:
        self._sink = outputs.folder(folder, pack_format.PACK_FILE_NAMES, marker=PACK_MANIFEST)
        self.path = os.path.realpath(folder)
        self._max_shard_bytes = shard_bytes
        self._shard_sizes: list[int] = []  # The last shard is the one that is being written.
        self._pending: list[Bytes] = []
        self._line_by_row: dict[int, bytes] = {}

    def write(self, records: Iterable[tuple[int, str, EncodedRecord]]) -> None:
        """Append records, each with its row in the input and its key.

        The shards may get them in a shuffled order, while manifest.records lists them by row.
        """
        for row, key, record in records:
            if not self._has_room_for(record):
                self._end_shard()
                self._shard_sizes.append(0)
            shard, offset = len(self._shard_sizes) - 1, self._shard_sizes[-1]
            line = f"{shard} {offset} {record.line_end}\n"
            self._line_by_row[row] = key_prefix(key) + line.encode()
            for number, chunk in enumerate(record.chunks):
                if number:  # A long record must not pile up in memory.
                    self._flush()
                self._append(chunk)
        self._flush()

    def close(
        self,
        dtype: str,
        labels: Mapping[str, int] | None,
        vocabulary: Vocabulary | None,
        front_end: Mapping[str, object] | None,
        record: TableRecord | None,
    ) -> None:
        """End the last shard, and write the other files.

        An empty `dtype` means that the matrices are compressed. `labels` is None if each record's
        label is a sequence of integers. `record` is needed only for what `front_end` cannot say.
        """
        self._end_shard()
        if labels is None:
            version = pack_format.SEQUENCES_VERSION
        else:
            version = pack_format.PLAIN_VERSION if dtype else pack_format.COMPRESSED_VERSION
        lines = b"".join(self._line_by_row[row] for row in sorted(self._line_by_row))
        fields = {
            "format": pack_format.FORMAT_NAME,
            "version": version,
            "dtype": dtype or "float32",
            "records": len(self._line_by_row),
            "records_crc32": zlib.crc32(lines),
            "shard_bytes": self._shard_sizes,
            "vocabulary": None,
            "labels": labels,
        }
        if front_end:
            fields["front_end"] = front_end
        if vocabulary:
            tokens = vocabulary.as_file()
            fields["vocabulary"] = vocabulary.spelling._asdict() | {"crc32": zlib.crc32(tokens)}
            self._sink.add(PACK_VOCABULARY.encode(), [tokens])
        self._sink.add(PACK_RECORDS.encode(), [lines])
        self._sink.add(PACK_MANIFEST.encode(), [pack_format.encode_manifest(fields)])
        if record:
            add_record_inside(self._sink, record)

    def _has_room_for(self, record: EncodedRecord) -> bool:
        if not self._shard_sizes:
            return False
        return self._shard_sizes[-1] + record.size + len(_END_OF_TAR) <= self._max_shard_bytes

    def _append(self, data: Bytes) -> None:
        self._pending.append(data)
        self._shard_sizes[-1] += len(data)

    def _flush(self) -> None:
        if self._pending:
            name = pack_format.shard_name(len(self._shard_sizes) - 1)
            self._sink.add(name.encode(), self._pending, append=True)
            self._pending = []

    def _end_shard(self) -> None:
        if self._shard_sizes:
            self._append(_END_OF_TAR)
            self._flush()
