"""Ways to put bytes to featkit's FLAC decoder."""

import io

import numpy as np
import pytest
import soundfile

from featkit._audio.base import ALL_CHANNELS, MIX_CHANNELS, BadAudio
from featkit._audio.flac.decoder import SPARE_BYTES, decode_small_files
from featkit._audio.flac.reader import FlacAudio
from featkit._io.stores import MemoryStore
from featkit._jit.arena import Arena

ID3 = b"ID3\4\0\0\0\0\1\2" + bytes(130)
ID3_WITH_FOOTER = b"ID3\4\0\x10\0\0\0\5" + bytes(5) + b"3DI\4\0\x10\0\0\0\5"
ID3_1 = b"TAG".ljust(128)


def opened(data, is_from_command=False):
    return FlacAudio(MemoryStore(data), is_from_command=is_from_command)


def whole(data, is_from_command=False):
    audio = opened(data, is_from_command)
    return audio.read(0, audio.reach(), ALL_CHANNELS if audio.channels > 1 else 0, Arena())


def in_batch(data):
    return decode_small_files(
        np.frombuffer(bytes(data) + bytes(SPARE_BYTES), "u1"), [(0, len(data))], Arena()
    )[0]


def cause(data):
    """Why it is refused. The short cut must not take it either."""
    assert in_batch(data) is None
    with pytest.raises(BadAudio) as caught:
        whole(data)
    return caught.value.message


def by_libflac(samples, rate=16000, subtype="PCM_16", **settings):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format="FLAC", **settings)
    return file.getvalue()


def scaled(samples, depth):
    if depth <= 16:
        return (samples << (16 - depth)).astype(np.int16)
    return (samples / 2 ** (depth - 1)).astype(np.float32)


def assert_equal(ours, expected):
    np.testing.assert_array_equal(ours, expected, strict=True)


def assert_reads(data, expected):
    """Whole and in ranges, each channel alone and all together."""
    audio, expected = opened(data), expected.reshape(len(expected), -1)
    assert (audio.reach(), audio.channels, audio.remark) == (*expected.shape, "")
    ranges = np.sort(np.random.default_rng(0).integers(0, len(expected) + 1, (6, 2))).tolist()
    for first, stop in [*ranges, (0, len(expected)), (7, 7)]:
        part = expected[first:stop]
        for channel in range(audio.channels):
            assert_equal(audio.read(first, stop, channel, Arena()), part[:, channel])
        if audio.channels > 1:
            assert_equal(audio.read(first, stop, ALL_CHANNELS, Arena()), part)
            mean = part.mean(1, np.float64) / (32768 if part.itemsize == 2 else 1)
            np.testing.assert_allclose(
                audio.read(first, stop, MIX_CHANNELS, Arena()), mean, atol=2e-7
            )
