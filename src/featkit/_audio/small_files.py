"""The short cuts for small utterances, whose batch is read in one call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from featkit._audio import wav
from featkit._audio.base import ALL_SAMPLES, ROUNDING_MARGIN_SAMPLES, Audio, Samples
from featkit._audio.flac import batch
from featkit._audio.sources import AudioSource
from featkit._columns import columns_of
from featkit._io.bulk_read import BulkContents, bulk_read_files, bulk_read_stores
from featkit._jit.arena import Arena, address_of
from featkit._rows import LONG_BYTES, Array

MIN_COLUMNAR_BATCH = 32  # utterances in a batch, from which on they are handled as arrays
_LARGEST = {".wav": LONG_BYTES, "flac": LONG_BYTES // 2}


class InMemoryAudio(Audio):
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
        return address_of(self.samples) + 2 * self.origin

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        return min(stop, self.length)

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        return self.samples[self.origin + first : self.origin + stop]


@dataclass
class PlainWavFiles(Sequence[InMemoryAudio]):
    """Many WAV files as columns."""

    samples: Samples
    origins: Array
    lengths: Array
    rates: Array

    def __len__(self) -> int:
        return len(self.origins)

    def __getitem__(self, i: Any) -> Any:
        origin, length, rate = (int(x[i]) for x in (self.origins, self.lengths, self.rates))
        return InMemoryAudio(self.samples, origin, length, rate, "PCM_16")


def sample_extents(files: Sequence[Any]) -> tuple[Array, Array, Array] | None:
    """Their addresses, lengths and rates, if all of them are in memory."""
    if isinstance(files, PlainWavFiles):
        return address_of(files.samples) + 2 * files.origins, files.lengths, files.rates
    if not all(files):
        return None
    places, lengths, rates = np.array([(x.address, x.length, x.rate) for x in files]).T
    return places, lengths, rates


def read_small_files(
    sources: Sequence[AudioSource], arena: Arena
) -> Sequence[InMemoryAudio | None]:
    """None for each source that needs the general reader, which also explains any failure."""
    names, _, kinds, sizes, times, stores, *_ = columns_of(sources)
    files = [
        i
        for i, (name, size) in enumerate(zip(names, sizes, strict=True))
        if size < _LARGEST.get(name[-4:], 0) and kinds[i] == "file"
    ]
    if len(files) == len(sources):
        return _parsed(bulk_read_files(names, sizes, times, arena), arena)
    held = [i for i, store in enumerate(stores) if store and store.size < LONG_BYTES]
    if len(held) == len(sources):
        return _parsed(bulk_read_stores(stores, arena), arena)
    found: dict[int, InMemoryAudio | None] = {}
    for group in filter(None, (files, held)):
        found.update(zip(group, read_small_files([sources[i] for i in group], arena), strict=True))
    return list(map(found.get, range(len(sources))))


def _parsed(contents: BulkContents, arena: Arena) -> Sequence[InMemoryAudio | None]:
    memory, starts, stops = contents
    view, samples = memory.data, memory.view(np.int16)
    if (
        len(starts) >= MIN_COLUMNAR_BATCH
        and (rates := wav.plain_rates(memory, starts, stops)) is not None
    ):
        origins = (starts + wav.PLAIN_BYTES) // 2
        return PlainWavFiles(samples, origins, stops // 2 - origins, rates)
    results: list[InMemoryAudio | None] = [None] * len(starts)
    others = {}
    for i, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
        if found := wav.plain_layout(view, start, stop):
            results[i] = InMemoryAudio(
                samples, found[1] // 2, (stop - found[1]) // 2, found[0], "PCM_16"
            )
        else:
            others[i] = start, stop
    for i, decoded in zip(others, batch.decode(memory, list(others.values()), arena), strict=True):
        if decoded:
            results[i] = InMemoryAudio(decoded[0], 0, len(decoded[0]), decoded[1], "FLAC PCM_16")
    return results


def read_stretch(audio: Audio, start: float, end: float, arena: Arena) -> InMemoryAudio:
    """For segments between these seconds, however they are rounded. It ends after them."""
    stop = audio.reach(int(end * audio.rate) + ROUNDING_MARGIN_SAMPLES)
    first = min(stop, int(start * audio.rate))
    return InMemoryAudio(
        audio.read(first, stop, 0, arena), -first, stop, audio.rate, audio.encoding
    )
