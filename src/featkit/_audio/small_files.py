"""The short cut for a corpus of small, plain WAV or FLAC files: a batch is read in one call."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from featkit._audio import flac, wav
from featkit._audio.base import Samples
from featkit._audio.sources import Source
from featkit._native.arena import Arena
from featkit._rows import LONG_BYTES
from featkit._streams.bulk import read_files

# A long FLAC file is still worth holding: libsndfile would take four times as long over it.
_LARGEST = {".wav": LONG_BYTES, "flac": 2 * LONG_BYTES}


class InMemory:
    channels = 1

    def __init__(self, samples: NDArray[np.int16], rate: int, encoding: str) -> None:
        self.samples, self.rate, self.length, self.encoding = samples, rate, len(samples), encoding

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        return self.samples[first:stop]


def read_small_files(sources: Sequence[Source], arena: Arena) -> list[InMemory | None]:
    """None for each source that needs the general reader, which also explains any failure."""
    results: list[InMemory | None] = [None] * len(sources)
    likely = [
        (i, name, size)
        for i, (name, _, kind, size, _, _) in enumerate(sources)
        if kind == "file" and size < _LARGEST.get(name[-4:], 0)
    ]
    if not likely:
        return results
    (rows, names, sizes), others = zip(*likely, strict=True), {}
    for i, contents in zip(rows, read_files(names, sizes, arena), strict=True):
        if found := wav.plain_layout(contents.data):
            results[i] = InMemory(contents[found[1] :].view("<i2"), found[0], "PCM_16")
        else:
            others[i] = contents
    for i, decoded in zip(others, flac.decode(list(others.values()), arena), strict=True):
        if decoded:
            results[i] = InMemory(*decoded, "FLAC PCM_16")
    return results
