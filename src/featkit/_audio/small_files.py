"""The short cuts for small utterances, whose batch is read in one call."""

from collections.abc import Sequence

import numpy as np

from featkit._audio import flac, wav
from featkit._audio.base import Audio, Samples
from featkit._audio.sources import Source
from featkit._columns import columns
from featkit._native.arena import Arena, address
from featkit._rows import LONG_BYTES
from featkit._streams.bulk import read_files

# A long FLAC file is still worth holding: libsndfile would take four times as long over it.
_LARGEST = {".wav": LONG_BYTES, "flac": 2 * LONG_BYTES}


class InMemory:
    """A mono recording of this `length`. It has at least the samples that are asked for, and its
    first would be at `origin`."""

    __slots__ = ("encoding", "length", "origin", "rate", "samples")
    channels = 1

    def __init__(
        self, samples: Samples, origin: int, length: int, rate: int, encoding: str
    ) -> None:
        self.samples, self.origin, self.length = samples, origin, length
        self.rate, self.encoding = rate, encoding

    @property
    def address(self) -> int:
        return address(self.samples) + 2 * self.origin

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        return self.samples[self.origin + first : self.origin + stop]


def read_small_files(sources: Sequence[Source], arena: Arena) -> list[InMemory | None]:
    """None for each source that needs the general reader, which also explains any failure."""
    results: list[InMemory | None] = [None] * len(sources)
    names, _, kinds, sizes, *_ = columns(sources)
    likely = [
        i
        for i, (name, size) in enumerate(zip(names, sizes, strict=True))
        if size < _LARGEST.get(name[-4:], 0) and kinds[i] == "file"
    ]
    if not likely:
        return results
    if len(likely) < len(names):
        names, sizes = ([column[i] for i in likely] for column in (names, sizes))
    (memory, spans), others = read_files(names, sizes, arena), {}
    contents, samples = memory.data, memory.view(np.int16)
    for i, (start, stop) in zip(likely, spans, strict=True):
        if found := wav.plain_layout(contents, start, stop):
            results[i] = InMemory(
                samples, found[1] // 2, (stop - found[1]) // 2, found[0], "PCM_16"
            )
        else:
            others[i] = memory[start:stop]
    for i, decoded in zip(others, flac.decode(list(others.values()), arena), strict=True):
        if decoded:
            results[i] = InMemory(decoded[0], 0, len(decoded[0]), decoded[1], "FLAC PCM_16")
    return results


def read_stretch(audio: Audio, start: float, end: float, arena: Arena) -> InMemory:
    """For segments between these seconds, however they are rounded."""
    first, stop = (
        min(audio.length, int(time * audio.rate)) for time in (start, end + 3 / audio.rate)
    )
    return InMemory(
        audio.read(first, stop, 0, arena), -first, audio.length, audio.rate, audio.encoding
    )
