"""The FLAC decoder says why it cannot read a file."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from featkit._audio.base import BadAudio
from featkit._jit.arena import Arena
from tests.support import flac
from tests.support.flac_reading import (
    ID3,
    ID3_1,
    assert_equal,
    assert_reads,
    by_libflac,
    cause,
    opened,
)


@pytest.mark.parametrize("sizes", [(256,), (200, 312)])
@pytest.mark.parametrize("channels", [1, 2])
def test_any_frame_lost_repeated_or_moved_is_refused(voice, sizes, channels):
    head, *frames = flac.pieces(voice[: 1536 * channels].reshape(1536, -1), sizes=sizes)
    for i, frame in enumerate(frames):
        rest = frames[:i] + frames[i + 1 :]
        orders = [rest]
        for j in range(len(frames)):
            orders += [[*others[:j], frame, *others[j:]] for others in (rest, frames)]
            orders.append([*frames[:j], frame, *frames[j + 1 :]])
        for order in orders:
            if order != frames:
                assert cause(b"".join([head, *order]))
    lost = cause(b"".join([head, *frames[:2], *frames[4:]]))
    assert "at 0.03 s" in lost and "lost, repeated or moved: this one belongs at 0.06 s" in lost


@pytest.mark.parametrize(
    ("claim", "expected"),
    [
        ({"rate": 8000}, "header says 8000 Hz, but a frame says 16000"),
        ({"depth": 24}, "header says 24 bits, but a frame says 16"),
        ({"depth": 15}, "header says 15 bits, but a frame says 16"),
        ({"channels": 2}, "header says 2 channels, but a frame says 1"),
        *(({"length": n}, f"promises {n} samples") for n in (1, 768, 999, 1001, 1024, 2**35)),
    ],
)
def test_a_header_that_disagrees_with_the_frames_is_refused(voice, claim, expected):
    frames = flac.pieces(voice[:1000])[1:]
    assert expected in cause(b"".join([flac.header(**{"length": 1000} | claim), *frames]))


@pytest.mark.parametrize("length", [0, 1024])
@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("change", [{"rate": 8000}, {"depth": 24}])
def test_one_frame_that_disagrees_with_the_header_is_refused(voice, length, place, change):
    frames = flac.pieces(voice[:1024])[1:]
    frames[place] = flac.frame(voice[:256, None], place, **change)
    assert "but a frame says" in cause(b"".join([flac.header(length), *frames]))


@pytest.mark.parametrize("depth", [12, 16, 24])
@pytest.mark.parametrize("place", [9, 98])
def test_a_sample_beyond_the_depth_is_refused(depth, place):
    samples = np.arange(99)
    samples[place] = 2 ** (depth - 1)
    assert "damaged" in cause(flac.encode(samples, depth))


def test_frames_before_a_sample_beyond_the_depth_are_still_read():
    samples = np.arange(1500)
    samples[1000] = 2**15
    audio = opened(flac.encode(samples))
    with pytest.raises(BadAudio, match=r"damaged: at 0\.05 s"):  # The fourth frame starts at 768.
        audio.read(0, 1500, 0, Arena())
    assert audio.read(0, 768, 0, Arena()).tolist() == list(range(768))


@given(st.data())
def test_no_damage_to_the_frames_goes_unseen(voice, data):
    shape = data.draw(st.sampled_from([(9000,), (9000, 2)]))
    sound = bytearray(by_libflac(np.resize(voice, shape)))
    place = data.draw(st.integers(sound.index(b"\xff\xf8"), len(sound) - 1))
    assert "truncated" in cause(sound[:place])
    sound[place] ^= data.draw(st.integers(1, 255))
    assert cause(sound)


def test_a_cut_frame_shows_even_with_no_length(voice):
    head, *frames = flac.header(0), *flac.pieces(voice[:1000])[1:]
    for count in range(1, len(frames[-1])):
        assert "truncated" in cause(b"".join([head, *frames])[:-count])


def test_errors_in_two_frames_do_not_cancel(voice):
    sound = by_libflac(np.tile(voice, 4))
    for bit in range(8 * 1000, 8 * 1000 + 40):
        damaged = bytearray(sound)
        for place in (bit, bit + 3 * 32767):  # a multiple of the CRC's period apart
            damaged[place // 8] ^= 0x80 >> place % 8
        assert "damaged" in cause(damaged)


@pytest.mark.parametrize("between", [b"", ID3_1, ID3])
@pytest.mark.parametrize("known", [True, False])
def test_joined_files_are_refused(voice, between, known):
    files = []
    for count, rate in [(1000, 16000), (1000, 8000), (2000, 16000)]:
        frames = flac.pieces(voice[:count], rate=rate)[1:]
        files.append(b"".join([flac.header(known * count, rate=rate), *frames]))
    for first in files:
        for second in files:
            message = cause(first + between + second)
            assert "joined" in message or "another FLAC file follows" in message


@pytest.mark.parametrize("length", [9000, 70_000, 600_000])
@pytest.mark.parametrize(
    "peaks", [(999, 999), (999,) * 5, (30000, 1), (1, 30000), (0, 99), (99, 0)]
)
def test_no_range_is_taken_from_joined_files_of_one_length(length, peaks):
    rng = np.random.default_rng(0)
    data = b"".join(by_libflac(rng.integers(-x, x + 1, length, np.int16)) for x in peaks)
    with pytest.raises(BadAudio, match=r"joined|another FLAC file"):
        opened(data).read(length // 2, length // 2 + 99, 0, Arena())


def test_a_false_start_among_the_samples_is_no_frame():
    """Each frame's samples spell the head of another."""
    bait = np.frombuffer(flac.frame(np.arange(256)[:, None], 7)[:40], ">i2")
    samples = np.resize(bait, 9000).astype(np.int16)
    assert_reads(flac.encode(samples, verbatim=True), samples)


def test_damage_costs_just_the_frame_that_has_it(voice):
    head, *frames = flac.pieces(voice[:5120])
    for bad, frame in enumerate(frames[:-1]):
        audio = opened(b"".join([head, *frames[:bad], bytes(len(frame)), *frames[bad + 1 :]]))
        for i in np.random.default_rng(bad).permutation(len(frames)).tolist():
            span = 256 * i + i % 2, 256 * i + 256
            if i == bad:
                with pytest.raises(BadAudio, match="damaged"):
                    audio.read(*span, 0, Arena())
            else:
                assert_equal(audio.read(*span, 0, Arena()), voice[slice(*span)])
