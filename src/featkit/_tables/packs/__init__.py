"""Packs: tar shards that WebDataset reads in order, and a manifest for reading them at random.

docs/training.md describes the format. Those in tests/data must open in every later release.
"""

import functools
import re
from collections.abc import Iterable

import numpy as np

from featkit._native import loader
from featkit._native.arena import address
from featkit._streams.sinks import Bytes

FORMAT, VERSION = "featkit-pack", 4
# A pack gets the lowest version that can hold it, so that more readers open it.
PLAIN_VERSION, COMPRESSED_VERSION, SEQUENCES_VERSION = 2, 3, 4
MANIFEST, RECORDS, VOCABULARY = "manifest.json", "manifest.records", "vocab.txt"
COPY_AGAIN = "Copy the pack again, or make it again."
OWN_FILES = re.compile(r"manifest\.json|manifest\.records|vocab\.txt|shard-[0-9]{6,}\.tar")


def shard_name(number: int | str) -> str:
    return f"shard-{int(number):06d}.tar"


@functools.cache
def _kernel() -> loader.Kernel:
    return loader.load("featkit._tables.packs.checksum_kernel", None, 3)


def checksum(chunks: Iterable[Bytes]) -> str:
    """Fletcher's two sums over 64-bit words. It is checked on every read, for which CRC-32 would
    take several times as long as the read itself."""
    sums, first, second = np.empty(2, np.uint64), 0, 0
    for chunk in chunks:
        _kernel()(address(np.frombuffer(chunk, np.uint8)), words := len(chunk) // 8, address(sums))
        own_first, own_second = sums.tolist()
        first, second = first + own_first, second + own_second + first * words
    return f"{first % 2**64:016x}{second % 2**64:016x}"
