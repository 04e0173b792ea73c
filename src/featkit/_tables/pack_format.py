"""The format of a pack: tar shards that WebDataset reads in order, and an index for random access.

A pack is a folder of these files. docs/training.md describes them for users.

    shard-000000.tar ...   for each record, KEY.npy or KEY.cm, perhaps KEY.txt, and KEY.json
    manifest.records       a line for each record; see `RECORD_LINE`
    vocab.txt              the vocabulary, if there are transcripts
    manifest.json          the version, the type, the labels, and checksums of the last two files

Packs are kept for years, so those in tests/data must open in every later release.
"""

import functools
import json
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from featkit._errors import DataError
from featkit._io.sinks import Bytes
from featkit._io.specifiers import to_bytes
from featkit._jit import loader
from featkit._jit.arena import address_of

if TYPE_CHECKING:
    from featkit._jit.program import KernelProgram

FORMAT_NAME = "featkit-pack"
# A pack gets the lowest version that can hold it, so that more releases can open it.
PLAIN_VERSION = 2
COMPRESSED_VERSION = 3
SEQUENCES_VERSION = 4  # Its labels are sequences of integers.
_LATEST_VERSION = SEQUENCES_VERSION

PACK_MANIFEST = "manifest.json"
PACK_RECORDS = "manifest.records"
PACK_VOCABULARY = "vocab.txt"
PACK_FILE_NAMES = re.compile(r"manifest\.json|manifest\.records|vocab\.txt|shard-[0-9]{6,}\.tar")

COPY_AGAIN_HINT = "Copy the pack again, or make it again."


def shard_name(number: int | str) -> str:
    return f"shard-{int(number):06d}.tar"


# A line of manifest.records is `KEY SHARD OFFSET SIZE VALUES_AT JSON_AT CHECKSUM SHAPE`:
#
#   SHARD, OFFSET, SIZE   where the record's tar members are, with their headers
#   VALUES_AT, JSON_AT    where the matrix's values and KEY.json start, counted from OFFSET
#   CHECKSUM              `fletcher_checksum` of those SIZE bytes
#   SHAPE                 such as 156,80
NUMBER_PATTERN = "[0-9]{1,18}"
RECORD_LINE = re.compile(  # without its key
    rf"(?:{NUMBER_PATTERN} ){{5}}[0-9a-f]{{32}} {NUMBER_PATTERN}(?:,{NUMBER_PATTERN}){{0,31}}"
)
ROWS_IN_RECORD_LINE = rb"^(?:[^ \n]+ ){7}([0-9]{1,18})"


# The manifest. From version 2 on, its last field is the CRC-32 of all the bytes before that field.

_CRC_FIELD = b' "crc32": '
_VERSION_1_FIELDS = "format version dtype records records_crc32 shard_bytes vocabulary labels"


def encode_manifest(fields: Mapping[str, object]) -> bytes:
    unclosed = json.dumps(fields, indent=1).encode().removesuffix(b"\n}")
    return _close_with_crc(unclosed + b",\n")


def _close_with_crc(body: bytes) -> bytes:
    return b"%s%s%d\n}\n" % (body, _CRC_FIELD, zlib.crc32(body))


def decode_manifest(text: bytes, path: str) -> dict[str, Any]:
    """The fields of a manifest, once its format, version and checksum have been checked."""
    try:
        fields: dict[str, Any] = json.loads(text)
        if fields["format"] != FORMAT_NAME:
            raise ValueError("it is another program's")
        if fields["version"] > _LATEST_VERSION:
            cause = f"{path} is of a pack of version {fields['version']}"
            raise DataError(cause, "Read it with a newer featkit.")
        body, _, _ = text.rpartition(_CRC_FIELD)
        if fields["version"] == 1:
            _check_version_1(fields)
        elif text != _close_with_crc(body):
            raise ValueError("its checksum is wrong")
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged_manifest(path, error) from None
    return fields


def _check_version_1(fields: Mapping[str, Any]) -> None:
    """Version 1 has no checksum, but every release that wrote it kept to these rules."""
    unexpected = (fields.keys() ^ _VERSION_1_FIELDS.split()) - {"front_end"}
    if unexpected:
        raise ValueError(f"the field {min(unexpected)} is missing or unknown")
    names = sorted(map(str, fields["labels"]), key=to_bytes)
    if fields["labels"] != {name: number for number, name in enumerate(names)}:
        raise ValueError("its labels are not numbered in their order")


def damaged_manifest(path: str, error: Exception) -> DataError:
    cause = f"{path} is damaged, or no manifest of a pack: {error!s:.100}"
    return DataError(cause, COPY_AGAIN_HINT)


# The checksum of a record


def fletcher_checksum(chunks: Iterable[Bytes]) -> str:
    """Fletcher's two sums over 64-bit words: of the words, and of that sum after each word.

    Every read of a record checks this. CRC-32 would take several times as long as the read itself.
    Each chunk's size must be a multiple of 64 bytes, as that of any part of a tar file is.
    """
    chunk_sums = np.empty(2, np.uint64)
    first = second = 0
    for chunk in chunks:
        words = len(chunk) // 8
        _checksum_kernel()(
            address_of(np.frombuffer(chunk, np.uint8)), words, address_of(chunk_sums)
        )
        chunk_first, chunk_second = chunk_sums.tolist()
        second += chunk_second + first * words
        first += chunk_first
    return f"{first % 2**64:016x}{second % 2**64:016x}"


@functools.cache
def _checksum_kernel() -> loader.Kernel:
    return loader.load(__name__, None, 3)


def generate(program: "KernelProgram", shape: None) -> None:
    """Write the machine code of kernel(words, count, sums). `loader` calls this on a cache miss.

    Each of eight lanes sums every eighth word, and the lanes are then weighted and added.
    """
    from featkit._jit.values import I64, vector_type  # Only compiling needs llvmlite's IR.

    lanes = 8
    vector = vector_type(I64, lanes)
    f = program.function("kernel", 3)
    words = f.arguments[0].pointer_to(vector)
    count = f.arguments[1]
    sums = f.arguments[2].pointer_to(I64)
    first = f.variable(f.constant(vector, 0))
    second = f.variable(f.constant(vector, 0))
    with f.loop(0, count // lanes) as i:
        first.value += words[i]
        second.value += first.value
    sums[0] = 0
    sums[1] = 0
    for lane in range(lanes):
        sums[0] += first.value.lane(lane)
        sums[1] += second.value.lane(lane) * lanes - first.value.lane(lane) * lane
    f.finish()
