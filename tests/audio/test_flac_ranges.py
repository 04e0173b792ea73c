"""The FLAC decoder reads a long file by ranges."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from featkit._audio.base import MIX_CHANNELS
from featkit._audio.flac.reader import FlacAudio
from featkit._io.stores import MemoryStore
from featkit._jit.arena import Arena
from tests.support.flac_reading import (
    assert_equal,
    by_libflac,
    opened,
)


class Counted(MemoryStore):
    bytes_read = 0

    def read_into(self, offset, target):
        self.bytes_read += (count := super().read_into(offset, target))
        return count


@pytest.fixture(scope="module")
def long(voice):
    """Ten minutes, half of them silent. It has no seek table."""
    samples = np.zeros(600 * 16000, np.int16)
    samples[: 60 * 16000] = np.resize(voice, 60 * 16000)
    samples[-240 * 16000 :] = np.random.default_rng(0).integers(-32768, 32768, 240 * 16000)
    return samples, by_libflac(samples)


@pytest.mark.parametrize("second", [0, 30, 61, 300, 359, 570, 599])
def test_one_segment_reads_little_of_a_long_file(long, second):
    samples, first = long[0], second * 16000
    audio = FlacAudio(store := Counted(long[1]), is_from_command=False)
    assert_equal(audio.read(first, first + 16000, 0, Arena()), samples[first : first + 16000])
    assert store.bytes_read < store.size / 8


def test_shuffled_segments_on_many_threads_read_the_file_only_a_few_times(long):
    samples, audio = long[0], FlacAudio(store := Counted(long[1]), is_from_command=False)
    firsts = np.random.default_rng(0).permutation(range(0, len(samples), 160_000)).tolist()
    with ThreadPoolExecutor(4) as pool:
        parts = pool.map(lambda first: audio.read(first, first + 160_000, 0, Arena()), firsts)
        for first, part in zip(firsts, parts, strict=True):
            assert_equal(part, samples[first : first + 160_000])
    assert store.bytes_read < 5 * store.size


def test_a_long_read_needs_little_memory_besides_its_result():
    noise = np.random.default_rng(0).integers(-32768, 32768, (2**22, 2), np.int16)
    audio = opened(by_libflac(noise))
    tracemalloc.start()
    mixed = audio.read(0, len(noise), MIX_CHANNELS, Arena())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_equal(mixed, noise.sum(1, np.float32) / 65536)
    assert peak < 1.5 * mixed.nbytes
