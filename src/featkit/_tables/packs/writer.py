"""Records as tar members, shards of them, and the manifest."""

import json
import tarfile
import zlib
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featkit._streams.names import to_bytes
from featkit._streams.outputs import Outputs
from featkit._streams.sinks import Bytes
from featkit._tables import npy, packs
from featkit._tables.ark import label
from featkit._tables.filenames import file_stem
from featkit._tables.stored import Array
from featkit._tables.vocabulary import Vocabulary

_BLOCK = tarfile.BLOCKSIZE
_END = bytes(2 * _BLOCK)
_BLANK_HEADER = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)


class Record(NamedTuple):
    key: str
    members: NDArray[np.uint8]  # as they stand in the shard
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


def encode_record(key: str, array: Array, fields: Mapping[str, Any]) -> Record:
    # WebDataset ends a key at the first dot. KEY.json has the key as it really is.
    stem = file_stem(key).replace(".", "%2E")
    files: dict[str, list[Bytes]] = {"npy": npy.encode(array)}
    if "text" in fields:
        files["txt"] = [to_bytes(fields["text"])]
    files["json"] = [json.dumps({"key": key, **fields}).encode()]
    pieces: list[Bytes] = []
    last_piece_at = {}
    for extension, contents in files.items():
        size = sum(map(len, contents))
        pieces += [_header(f"{stem}.{extension}", size), *contents]
        last_piece_at[extension] = sum(map(len, pieces[:-1]))
        pieces.append(bytes(-size % _BLOCK))
    members = np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces])
    places = f"{last_piece_at['npy']} {last_piece_at['json']}"
    shape = ",".join(map(str, array.shape))
    return Record(key, members, f"{len(members)} {places} {packs.checksum(members)} {shape}")


class PackWriter:
    def __init__(self, outputs: Outputs, folder: str, shard_bytes: int) -> None:
        self._sink = outputs.folder(folder, packs.OWN_FILES, marker=packs.MANIFEST)
        self._shard_bytes = shard_bytes
        self._sizes: list[int] = []
        self._pending: list[Bytes] = []
        self._lines: dict[int, bytes] = {}

    def write(self, records: Iterable[tuple[int, Record]]) -> None:
        """Each record comes with its row in the manifest, which keeps the input's order."""
        for row, (key, members, facts) in records:
            if not self._sizes or self._sizes[-1] + len(members) + len(_END) > self._shard_bytes:
                self._end_shard()
                self._sizes.append(0)
            shard = len(self._sizes) - 1
            self._lines[row] = label(key) + f"{shard} {self._sizes[-1]} {facts}\n".encode()
            self._append(members.data)
        self._flush()

    def _append(self, data: Bytes) -> None:
        self._pending.append(data)
        self._sizes[-1] += len(data)

    def _flush(self) -> None:
        if self._pending:
            name = packs.shard_name(len(self._sizes) - 1).encode()
            self._sink.add(name, self._pending, append=True)
            self._pending = []

    def _end_shard(self) -> None:
        if self._sizes:
            self._append(_END)
            self._flush()

    def close(self, dtype: str, labels: Mapping[str, int], vocabulary: Vocabulary | None) -> None:
        self._end_shard()
        lines = b"".join(self._lines[row] for row in sorted(self._lines))
        manifest = {
            "format": packs.FORMAT,
            "version": packs.VERSION,
            "dtype": dtype,
            "records": len(self._lines),
            "records_crc32": zlib.crc32(lines),
            "shard_bytes": self._sizes,
            "vocabulary": None,
            "labels": labels,
        }
        if vocabulary:
            tokens = vocabulary.as_file()
            manifest["vocabulary"] = vocabulary.spelling._asdict() | {"crc32": zlib.crc32(tokens)}
            self._sink.add(packs.VOCABULARY.encode(), [tokens])
        self._sink.add(packs.RECORDS.encode(), [lines])
        self._sink.add(packs.MANIFEST.encode(), [json.dumps(manifest, indent=1).encode(), b"\n"])
