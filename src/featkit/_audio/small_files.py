"""The fast path for short utterances, where opening a file would cost more than its features.

All the small files of a batch are read by one native call, and its FLAC files are decoded by
another. The path takes only mono 16-bit WAV and FLAC files that have nothing odd about them. Any
other file is left to `RecordingOpener`, which also explains whatever is wrong with it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from featkit._audio import wav
from featkit._audio.base import ALL_SAMPLES, ROUNDING_MARGIN_SAMPLES, Audio, Samples
from featkit._audio.flac import decoder as flac_decoder
from featkit._audio.sources import AudioSource
from featkit._columns import columns_of
from featkit._io.bulk_read import BulkContents, bulk_read_files, bulk_read_stores
from featkit._jit.arena import Arena, address_of
from featkit._rows import LONG_BYTES, Array

# From this many utterances up, a batch is quicker to handle as arrays than as an object for each.
MIN_COLUMNAR_BATCH = 32

# A file is small if it has fewer bytes than this, by the last four characters of its name.
_SMALL_FILE_BYTES = {".wav": LONG_BYTES, "flac": LONG_BYTES // 2}
_BYTES_PER_SAMPLE = 2


class InMemoryAudio(Audio):
    """A mono recording of `length` samples, of which sample `n` is `samples[origin + n]`.

    The array may hold other recordings too. It may also hold only a stretch of this one, and then
    `origin` is negative and only that stretch can be read.
    """

    __slots__ = ("encoding", "length", "origin", "rate", "samples")
    channels = 1

    def __init__(
        self, samples: Samples, origin: int, length: int, rate: int, encoding: str
    ) -> None:
        self.samples = samples
        self.origin = origin
        self.length = length
        self.rate = rate
        self.encoding = encoding

    @property
    def address(self) -> int:
        """The address in memory of sample 0, if the samples are int16."""
        return address_of(self.samples) + _BYTES_PER_SAMPLE * self.origin

    def reach(self, stop: int = ALL_SAMPLES) -> int:
        return min(stop, self.length)

    def read(self, first: int, stop: int, channel: int, arena: Arena) -> Samples:
        return self.samples[self.origin + first : self.origin + stop]

    def copy_of(self, first: int, stop: int) -> "InMemoryAudio":
        """Return this stretch in memory of its own. A batch's is soon used for the next batch."""
        samples = self.samples[self.origin + first : self.origin + stop].copy()
        return InMemoryAudio(samples, -first, stop, self.rate, self.encoding)


@dataclass(repr=False, eq=False)
class PlainWavFiles(Sequence[InMemoryAudio]):
    """Many WAV files in one array of samples. An `InMemoryAudio` is made only when asked for."""

    samples: Samples
    origins: Array
    lengths: Array
    rates: Array

    def __len__(self) -> int:
        return len(self.origins)

    def __iter__(self) -> Iterator[InMemoryAudio]:
        files = zip(self.origins.tolist(), self.lengths.tolist(), self.rates.tolist(), strict=True)
        return (InMemoryAudio(self.samples, *file, "PCM_16") for file in files)

    def __getitem__(self, index: int) -> InMemoryAudio:  # type: ignore[override]  # no slices
        origin = int(self.origins[index])
        length = int(self.lengths[index])
        return InMemoryAudio(self.samples, origin, length, int(self.rates[index]), "PCM_16")


def read_small_files(
    sources: Sequence[AudioSource], arena: Arena
) -> Sequence[InMemoryAudio | None]:
    """Read the sources that the fast path takes into `arena`, and give None for each other one."""
    names, _, kinds, sizes, mtimes, stores, *_ = columns_of(sources)
    small_files = [
        index
        for index, (name, size) in enumerate(zip(names, sizes, strict=True))
        if size < _SMALL_FILE_BYTES.get(name[-4:], 0) and kinds[index] == "file"
    ]
    if len(small_files) == len(sources):
        return _parse_files(bulk_read_files(names, sizes, mtimes, arena), arena)
    small_stores = [i for i, store in enumerate(stores) if store and store.size < LONG_BYTES]
    if len(small_stores) == len(sources):
        return _parse_files(bulk_read_stores(stores, arena), arena)

    # The batch is mixed, so each of the two groups is read as a batch of its own.
    found: dict[int, InMemoryAudio | None] = {}
    for group in (small_files, small_stores):
        if group:
            recordings = read_small_files([sources[index] for index in group], arena)
            found.update(zip(group, recordings, strict=True))
    return list(map(found.get, range(len(sources))))


def _parse_files(contents: BulkContents, arena: Arena) -> Sequence[InMemoryAudio | None]:
    """Find the samples of the WAV files where they lie, and decode the FLAC files."""
    memory, starts, stops = contents
    samples = memory.view(np.int16)
    if len(starts) >= MIN_COLUMNAR_BATCH:
        rates = wav.rates_of_plain_files(memory, starts, stops)
        if rates is not None:
            origins = (starts + wav.PLAIN_HEADER_BYTES) // _BYTES_PER_SAMPLE
            return PlainWavFiles(samples, origins, stops // _BYTES_PER_SAMPLE - origins, rates)

    view = memory.data
    results: list[InMemoryAudio | None] = [None] * len(starts)
    other_spans: dict[int, tuple[int, int]] = {}
    for index, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
        if plain := wav.parse_plain_file(view, start, stop):
            rate, offset = plain
            origin = offset // _BYTES_PER_SAMPLE
            length = (stop - offset) // _BYTES_PER_SAMPLE
            results[index] = InMemoryAudio(samples, origin, length, rate, "PCM_16")
        else:
            other_spans[index] = start, stop

    flac_files = flac_decoder.decode_small_files(memory, list(other_spans.values()), arena)
    for index, flac_file in zip(other_spans, flac_files, strict=True):
        if flac_file:
            decoded, rate = flac_file
            results[index] = InMemoryAudio(decoded, 0, len(decoded), rate, "FLAC PCM_16")
    return results


def sample_extents(files: Sequence[InMemoryAudio | None]) -> tuple[Array, Array, Array] | None:
    """Return the addresses, lengths and rates of these recordings, or None if any is missing."""
    if isinstance(files, PlainWavFiles):
        addresses = address_of(files.samples) + _BYTES_PER_SAMPLE * files.origins
        return addresses, files.lengths, files.rates
    if not all(files):
        return None
    present = cast("Sequence[InMemoryAudio]", files)
    table = np.array([(audio.address, audio.length, audio.rate) for audio in present])
    addresses, lengths, rates = table.T
    return addresses, lengths, rates


def read_stretch(audio: Audio, start: float, end: float, arena: Arena) -> InMemoryAudio:
    """Read a stretch of a mono recording at once, for the many short segments that lie in it.

    The result serves any segment between `start` and `end` seconds, however that is rounded. Its
    length is the end of the stretch, which may be less than the length of the recording.
    """
    stop = audio.reach(int(end * audio.rate) + ROUNDING_MARGIN_SAMPLES)
    first = min(stop, int(start * audio.rate))
    samples = audio.read(first, stop, 0, arena)
    return InMemoryAudio(samples, -first, stop, audio.rate, audio.encoding)
