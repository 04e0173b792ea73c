import struct
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.support.encoding import decoded_by_pyav, encode, load, load_error
from tests.support.files import chunk, features_of, refusal_of, wav_bytes, write
from tests.support.oracles import program

FRAME = 216  # bytes, at 48 kbit/s and 16 kHz
ID3V1 = b"TAG" + bytes(125)
APE = (b"APETAGEX" + struct.pack("<IIII8x", 2000, 5032, 1, 0)).join([b"", b"\xff" * 5000, b""])
BAD_ID3V2 = b"ID3\3\0\0\0\0\0\x0fCOMM\0\0\0\5\0\0\7eng\0"


@pytest.fixture(autouse=True)
def _no_library_speaks(capfd):
    yield
    assert not capfd.readouterr().err


def mp3(samples, xing, rate=16000):
    return Path(
        encode("a.mp3", samples, rate, id3v2_version="0", write_xing=str(xing))
    ).read_bytes()


def whole(contents):
    return soundfile.read(write("whole.mp3", contents), dtype="float32")[0]


def assert_like(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5)


@pytest.mark.parametrize("xing", [0, 1])
@pytest.mark.parametrize("rate", [8000, 11025, 22050, 32000, 44100, 48000])
@pytest.mark.parametrize("channels", [1, 2])
def test_every_size_of_frame_is_walked(voice, xing, rate, channels):
    contents = mp3(np.stack([voice] * channels, axis=1), xing, rate)
    assert_like(load(contents, channel="each"), decoded_by_pyav("a.mp3"))


def test_a_variable_bit_rate_with_no_header_is_read_to_its_end(voice):
    # A loud start makes libsndfile guess too short a length.
    samples = np.concatenate([np.random.default_rng(0).normal(0, 5000, 8000), voice, voice * 0])
    soundfile.write("a.mp3", samples.astype("i2"), 16000, bitrate_mode="VARIABLE")
    contents = Path("a.mp3").read_bytes()
    write("a.mp3", contents[contents.index(b"\xff\xf3", 4) :])
    assert soundfile.info("a.mp3").frames < len(samples) <= len(load("a.mp3"))
    assert_like(load("a.mp3"), decoded_by_pyav("a.mp3")[:, 0])


@pytest.mark.parametrize("xing", [0, 1])
@pytest.mark.parametrize("filler", [b"", bytes(1000), b"x" * 1000, bytes(5000)])
@pytest.mark.parametrize("place", [3000, 3100, 10000])
def test_frames_lost_in_the_middle_are_refused(voice, xing, filler, place):
    contents = mp3(np.tile(voice, 2), xing)
    assert "frames are lost" in load_error(contents[:place] + filler + contents[place + 1000 :])


def test_xing_header_reveals_that_a_whole_frame_is_lost(voice):
    contents = mp3(voice, 1)
    holed = write("holed.mp3", contents[: -9 * FRAME] + contents[-8 * FRAME :])
    assert "frames that its header counts" in load_error(holed)


@pytest.mark.parametrize("xing", [0, 1])
@pytest.mark.parametrize("junk", [b"--boundary--\r\n" * 200, bytes(9999), b"\xff\xf3\x68\xc4" * 3])
def test_junk_at_the_end_is_left_out_with_a_warning(voice, xing, junk):
    contents = mp3(voice, xing)
    assert_like(load(contents + b"\n" + junk, "are not audio"), whole(contents))


def test_a_recording_that_starts_within_a_frame_is_read_with_a_warning(voice):
    contents = mp3(voice, 0)
    assert len(load(contents[100:], "are not audio")) == len(whole(contents)) - 576


@pytest.mark.parametrize("xing", [0, 1])
@pytest.mark.parametrize("after", [ID3V1, APE, APE + ID3V1, b"LYRICSBEGINabLYRICSEND" + ID3V1])
def test_tags_make_no_difference(voice, xing, after):
    contents = mp3(voice, xing)
    assert_like(load(BAD_ID3V2 + contents + after), whole(contents))
    assert_like(load(write("tagged.mp3", 9 * BAD_ID3V2 + contents)), whole(contents))


@pytest.mark.parametrize("xing", [0, 1])
def test_a_last_frame_may_lack_only_a_few_bytes(voice, xing):
    contents = mp3(voice, xing)
    ours, theirs = load(contents[:-3], "lacks 3 bytes"), whole(contents)
    assert len(ours) == len(theirs)
    assert_like(ours[:-576], theirs[:-576])
    assert "truncated" in load_error(contents[:-50])


@pytest.mark.parametrize("xings", [(1, 1), (1, 0), (0, 1), (0, 0)])
def test_files_joined_with_their_tags_are_read_as_one(voice, xings):
    parts = [mp3(samples, xing) for samples, xing in zip((voice, voice[::-1]), xings, strict=True)]
    joined = b"".join(BAD_ID3V2 + part + ID3V1 for part in parts)
    expected = np.concatenate([whole(part) for part in parts])
    # With no header between them, the fading end of one overlaps the start of the next.
    np.testing.assert_allclose(load(joined), expected, rtol=0, atol=1e-5 if any(xings) else 1e-3)


def test_joined_files_need_no_tags_between_them(voice):
    contents = mp3(voice, 1)
    assert len(load(3 * contents)) == 3 * len(whole(contents))


def test_a_truncated_file_is_refused_when_another_follows_it(voice):
    contents = mp3(voice, 1)
    assert "truncated" in load_error(contents[: -3 * FRAME] + BAD_ID3V2 + contents)


def test_a_tag_between_two_frames_loses_nothing(voice):
    contents = mp3(voice, 0)
    assert_like(load(contents[: 9 * FRAME] + BAD_ID3V2 + contents[9 * FRAME :]), whole(contents))


def test_joined_files_get_the_rate_and_channels_of_the_first(voice):
    mono, stereo = mp3(voice, 1), mp3(np.stack([np.resize(voice, 32000)] * 2, axis=1), 1, 32000)
    samples = load(mono + stereo, "rate or channels change")
    assert len(samples) == pytest.approx(len(whole(mono)) + len(whole(stereo)) / 2, abs=0.5)
    assert samples.ndim == 1


def test_the_headers_count_is_a_promise_from_a_command_too(voice):
    write("cut.mp3", mp3(voice, 1)[: -20 * FRAME])
    assert "26 of the 46 frames" in refusal_of("cat cut.mp3 |")


def test_mp3_that_ffmpeg_writes_to_a_pipe_promises_no_length(voice):
    write("long.mp3", mp3(np.tile(voice, 2), 1))
    piped = features_of(f"{program('ffmpeg')} -v error -i long.mp3 -t 1 -c copy -f mp3 - |")
    assert 98 <= len(piped) <= 108


def test_mp3_inside_wav(voice):
    contents = mp3(voice, 0)
    form = chunk(b"fmt ", struct.pack("<HHIIHH", 0x55, 1, 16000, 6000, 1, 0))
    inside = wav_bytes([])[:12] + form + chunk(b"data", contents)
    assert_like(load(inside), whole(contents))
