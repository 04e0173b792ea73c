"""The short cut for a corpus of small, plain WAV or FLAC files: a batch is read in one call."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from featkit._audio import flac, wav
from featkit._audio.base import Samples
from featkit._audio.sources import Kind, Source
from featkit._native.arena import Arena
from featkit._streams.bulk import read_files
from featkit._streams.names import to_bytes

_LARGEST = 2**24
_EXTENSIONS = (".wav", ".flac")


class Plain:
    channels = 1
    holds_file = False

    def __init__(self, samples: NDArray[np.int16], rate: int, encoding: str) -> None:
        self.encoding = encoding
        self._samples, self.rate, self.length = samples, rate, len(samples)

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        return self._samples[first:stop]


def read_plain(sources: Sequence[Source], arena: Arena) -> list[Plain | None]:
    """None for each source that needs the general reader, which also explains any failure."""
    results: list[Plain | None] = [None] * len(sources)
    likely = [
        i
        for i, source in enumerate(sources)
        if source.kind is Kind.FILE and source.size < _LARGEST and source.name.endswith(_EXTENSIONS)
    ]
    paths = [to_bytes(sources[i].name) for i in likely]
    files, others = read_files(paths, [sources[i].size for i in likely], arena), {}
    for i, contents in zip(likely, files, strict=True):
        if found := wav.plain_layout(contents.data):
            rate, offset = found
            results[i] = Plain(contents[offset:].view("<i2"), rate, "PCM_16")
        else:
            others[i] = contents
    for i, decoded in zip(others, flac.decode(list(others.values()), arena), strict=True):
        if decoded:
            results[i] = Plain(*decoded, "FLAC PCM_16")
    return results
