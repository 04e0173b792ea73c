import os
import random
from pathlib import Path

import av
import numpy as np
import pytest

import featkit
from tests.support.encoding import decoded_by_pyav, encode, ffmpeg, load, load_error
from tests.support.files import extract, features_of, refusal_of, wav_bytes, write
from tests.support.reference import reference_fbank
from tests.support.tolerance import assert_close

NAMES = ["m4a", "3gp", "aac", "mkv", "webm", "ts", "mpg", "avi", "flv", "wma", "mp2"]
NAMES += ["ac3", "eac3", "tta", "wv"]


def encoded(extension, samples, **options):
    rate = 48000 if extension in ("ac3", "eac3", "webm") else 16000
    return encode(f"a.{extension}", samples, rate, bits=64000, **options), rate


@pytest.mark.parametrize("extension", NAMES)
def test_every_format_is_read_from_a_folder_a_command_and_memory(voice, extension, capfd):
    name, rate = encoded(extension, np.stack([voice[::-1], voice], axis=1))
    expected = decoded_by_pyav(name)
    assert len(expected) > len(voice) - 2048
    np.testing.assert_array_equal(load(Path(name).read_bytes(), channel="each"), expected)
    np.testing.assert_allclose(load(name, channel="mix"), expected.mean(axis=1), atol=1e-7)
    length = rate // 40
    sizes = {"length": length, "shift": rate // 100, "fft_length": 1 << length.bit_length()}
    features = reference_fbank(expected[:, 1] * 32768.0, rate, **sizes)
    assert_close(extract(".", channel=1)["a"], features)
    assert_close(features_of(f"cat {name} |", channel=1), features)
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    "output",
    ["a.m4a", "a.mkv", "a.webm", "a.spx", "a.oga", "-c:a pcm_s24le a.mkv", "-c:a pcm_u8 a.mov"],
)
def test_the_samples_are_those_of_the_ffmpeg_program(voice, output):
    ffmpeg(f"-i {write('a.wav', wav_bytes(voice))} {output}")
    name = output.split()[-1]
    expected = np.frombuffer(ffmpeg(f"-i {name} -f f32le -"), "<f4")
    samples = load(name)
    if name == "a.m4a" and len(voice) in (len(samples), len(expected)):
        # From version 9, FFmpeg drops the encoder's padding at the end.
        samples, expected = samples[: len(voice)], expected[: len(voice)]
    np.testing.assert_allclose(samples, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("form", ["caf", "aiff", "au", "w64", "wv", "tta", "sox"])
def test_a_file_that_was_written_to_a_pipe_has_all_its_samples(voice, form):
    contents = ffmpeg(f"-i {write('a.wav', wav_bytes(voice))} -f {form} -")
    np.testing.assert_array_equal(load(contents), voice / 32768)


def test_the_sound_of_a_video(voice):
    ffmpeg(f"-f lavfi -i color=d=9:s=32x32 -i {write('a.wav', wav_bytes(voice))} -c:a flac a.mkv")
    np.testing.assert_array_equal(load("a.mkv"), voice / 32768)
    ffmpeg("-i a.mkv -an -c copy mute.mkv")
    assert "no audio stream" in load_error("mute.mkv")
    ffmpeg("-i a.mkv -map 0:a -map 0:a -c copy two.mkv")
    assert len(load("two.mkv", "2 audio streams")) == len(voice)


def test_the_pauses_of_amr_keep_their_time():
    # Frames of 20 ms: speech at 4.75 kbit/s, a description of noise, and no data.
    speech, noise, nothing = b"\x04" + bytes(range(12)), b"\x44" + bytes(5), b"\x7c"
    assert len(load(b"#!AMR\n" + 50 * speech)) == 8000
    has_noise = av.library_versions["libavcodec"] >= (63,)
    contents = b"#!AMR\n" + 10 * (20 * speech + noise + 29 * nothing)
    samples = load(contents, None if has_noise else "pauses")
    assert len(samples) == 80000 and samples[8000:9000].any()
    assert samples[3200:8000].any() == has_noise


@pytest.mark.parametrize("extension", ["webm", "mkv", "m4a", "ts", "flv"])
def test_a_gap_in_the_timestamps_is_silence(voice, extension):
    samples = np.tile(voice, 8)
    name, rate = encoded(extension, samples)
    unbroken = load(name)
    encoded(extension, samples, retime=lambda time: time + 2 * (time > 1) + (time > 2))
    paused = load(name, "timestamps skip 2.00 s")
    assert abs(len(paused) - len(unbroken) - 3 * rate) <= rate / 500
    assert not paused[int(1.2 * rate) : 3 * rate].any()
    np.testing.assert_array_equal(paused[-rate:], unbroken[-rate:])


def test_one_lost_packet_moves_nothing(voice):
    samples = np.tile(voice, 2)
    count = len(load(encode("a.webm", samples, 48000)))
    encode("a.webm", samples, 48000, retime=lambda time: None if 0.5 < time < 0.52 else time)
    assert abs(len(load("a.webm", "skip 0.02 s")) - count) <= 48


def test_a_wavering_clock_is_no_gap(voice):
    expected, draw = load(encode("a.mkv", voice)), random.Random(0).uniform
    encode("a.mkv", voice, retime=lambda time: time + 0.1 + draw(-0.03, 0.03))
    np.testing.assert_array_equal(load("a.mkv"), expected)


def test_a_gap_of_days_is_refused(voice):
    encode("a.mkv", voice, retime=lambda time: time + 10**6 * (time > 1))
    assert "skip more than 6 hours" in load_error("a.mkv")


def test_a_broadcast_with_a_stretch_cut_out_keeps_its_times(voice):
    contents = Path(encode("a.ts", np.tile(voice, 4))).read_bytes()
    cut = contents[: 188 * 100] + contents[188 * 150 :]
    with pytest.warns(UserWarning):
        assert len(featkit.load_audio(cut)[0]) == len(load(contents))


def test_broadcasts_joined_with_cat_keep_all_their_samples(voice):
    contents = Path(encode("a.ts", voice)).read_bytes()
    with pytest.warns(UserWarning):
        assert len(featkit.load_audio(2 * contents)[0]) >= 2 * len(voice)


def test_a_job_warns_once_for_all_the_segments_of_a_recording(voice, caplog):
    encode("a.mkv", voice, retime=lambda time: time + 2 * (time > 1))
    write("wav.scp", "rec a.mkv\n")
    write("segments", "a rec 0 0.5\nb rec 3.2 3.6\nc rec 3.5 4\n")
    extract(segments="segments")
    assert caplog.text.count("a.mkv: its timestamps skip") == 1


@pytest.mark.parametrize(
    ("extension", "options"),
    [
        *((name, {}) for name in NAMES if name not in ("ts", "mpg")),
        ("m4a", {"movflags": "faststart"}),
        ("m4a", {"movflags": "empty_moov", "frag_duration": "500000"}),
        ("webm", {"live": "1"}),
    ],
)
@pytest.mark.parametrize("share", [0.513, 0.871])
def test_a_truncated_file_is_refused(voice, extension, options, share):
    name, _ = encoded(extension, np.tile(voice, 4), **options)
    assert len(load(name)) > 3 * len(voice)
    os.truncate(name, int(os.path.getsize(name) * share))
    assert f"{name}: truncated" in refusal_of(name)


def test_bare_aac_that_has_lost_bytes_is_refused(voice):
    contents = Path(encode("a.aac", np.tile(voice, 2))).read_bytes()
    for place in range(3000, 14000, 131):
        assert "damaged" in load_error(contents[:place] + contents[place + 2001 :])


def test_an_index_that_points_to_no_samples_is_refused(voice):
    contents = bytearray(Path(encode("a.m4a", voice)).read_bytes())
    contents[5000:6000] = bytes(1000)
    assert "truncated or damaged after 0." in load_error(bytes(contents))


@pytest.mark.parametrize(
    "text",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:3,\n{path}\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile a.ts\n",
    ],
)
def test_a_playlist_is_not_followed(voice, text):
    text = text.format(path=Path(encode("a.ts", voice)).absolute())
    with av.open(write("list.m3u8", text)) as container:
        assert next(container.decode(audio=0)).samples
    assert "playlist is not followed" in load_error("list.m3u8")


def test_a_tag_in_another_encoding_is_no_fault(voice):
    contents = Path(encode("a.mkv", voice)).read_bytes()
    np.testing.assert_array_equal(load(contents.replace(b"Lavf", b"L\xe4\xffv")), load(contents))
