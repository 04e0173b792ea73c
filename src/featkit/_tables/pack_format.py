"""Packs: tar shards that WebDataset reads in order, and a manifest for reading them at random.

docs/training.md describes the format. Those in tests/data must open in every later release.
"""

import functools
import json
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from featkit._errors import DataError
from featkit._io.sinks import Bytes
from featkit._io.specifiers import to_bytes
from featkit._jit import loader
from featkit._jit.arena import address_of

FORMAT, VERSION = "featkit-pack", 4
# A pack gets the lowest version that can hold it, so that more readers open it.
PLAIN_VERSION, COMPRESSED_VERSION, SEQUENCES_VERSION = 2, 3, 4
PACK_MANIFEST, PACK_RECORDS, PACK_VOCABULARY = "manifest.json", "manifest.records", "vocab.txt"
COPY_AGAIN = "Copy the pack again, or make it again."
OWN_FILES = re.compile(r"manifest\.json|manifest\.records|vocab\.txt|shard-[0-9]{6,}\.tar")


def shard_name(number: int | str) -> str:
    return f"shard-{int(number):06d}.tar"


@functools.cache
def _kernel() -> loader.Kernel:
    return loader.load("featkit._tables.pack_kernel", None, 3)


def fletcher_checksum(chunks: Iterable[Bytes]) -> str:
    """Fletcher's two sums over 64-bit words. It is checked on every read, for which CRC-32 would
    take several times as long as the read itself."""
    sums, first, second = np.empty(2, np.uint64), 0, 0
    for chunk in chunks:
        _kernel()(
            address_of(np.frombuffer(chunk, np.uint8)), words := len(chunk) // 8, address_of(sums)
        )
        own_first, own_second = sums.tolist()
        first, second = first + own_first, second + own_second + first * words
    return f"{first % 2**64:016x}{second % 2**64:016x}"


# MERGED: A pack's manifest.json. From version 2, its last field is the CRC-32 of the bytes before it.


_FIELDS = "format version dtype records records_crc32 shard_bytes vocabulary labels"
_LAST = b' "crc32": '


def encode_manifest(fields: Mapping[str, Any]) -> bytes:
    return _sealed(json.dumps(fields, indent=1).encode().removesuffix(b"\n}") + b",\n")


def _sealed(body: bytes) -> bytes:
    return b"%s%s%d\n}\n" % (body, _LAST, zlib.crc32(body))


def decode_manifest(text: bytes, path: str) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = json.loads(text)
        if fields["format"] != FORMAT:
            raise ValueError("it is another program's")
        if fields["version"] > VERSION:
            cause = f"{path} is of a pack of version {fields['version']}"
            raise DataError(cause, "Read it with a newer featkit.")
        if fields["version"] == 1:
            _check_version_1(fields)
        elif text != _sealed(text.rpartition(_LAST)[0]):
            raise ValueError("its checksum is wrong")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged_manifest(path, error) from None
    return fields


def _check_version_1(fields: Mapping[str, Any]) -> None:
    """It has no checksum, but every writer of it kept to these rules."""
    if odd := (fields.keys() ^ _FIELDS.split()) - {"front_end"}:
        raise ValueError(f"the field {min(odd)} is missing or unknown")
    names = sorted(map(str, fields["labels"]), key=to_bytes)
    if fields["labels"] != {name: number for number, name in enumerate(names)}:
        raise ValueError("its labels are not numbered in their order")


def damaged_manifest(path: str, error: Exception) -> DataError:
    return DataError(f"{path} is damaged, or no manifest of a pack: {error!s:.100}", COPY_AGAIN)
