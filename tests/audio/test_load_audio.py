from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

import featkit
from tests.support.encoding import encode, ffmpeg, load, load_error
from tests.support.files import extract, wav_bytes, write
from tests.support.tolerance import assert_close


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "a.ogg", "a.aiff"])
@pytest.mark.parametrize("channels", [1, 2])
def test_paths_and_bytes_give_float32_and_the_rate(voice, name, channels):
    soundfile.write(name, np.stack([voice, voice[::-1]], axis=1)[:, :channels], 22050)
    expected = soundfile.read(name, dtype="float32", always_2d=True)[0]
    for audio in (name, Path(name), Path(name).read_bytes()):
        samples, rate = featkit.load_audio(audio, channel="each")
        assert (samples.dtype, rate) == (np.float32, 22050) and samples.flags.writeable
        np.testing.assert_allclose(samples, expected, atol=1e-6)
        np.testing.assert_allclose(load(audio, channel="mix"), expected.mean(axis=1), atol=1e-6)
        cut = load(audio, start=0.5, end=1.00003, channel=channels - 1)
        np.testing.assert_array_equal(cut, samples[11025:22051, -1])


def test_the_first_of_several_channels_comes_with_a_warning(voice):
    soundfile.write("a.wav", np.stack([voice, 0 * voice], axis=1), 16000)
    with pytest.warns(UserWarning, match="a.wav has 2 channels") as caught:
        np.testing.assert_array_equal(featkit.load_audio("a.wav")[0], voice / 32768)
    assert caught[0].filename == __file__


def test_loaded_segment_gives_the_features_of_that_segment_in_a_job(voice):
    write("wav.scp", f"rec {encode('a.m4a', np.tile(voice, 5), 44100)}\n")
    write("segments", "utt rec 0.777 2.5\n")
    expected = extract(segments="segments", sample_frequency=16000, allow_downsample=True)["utt"]
    assert_close(featkit.fbank(*featkit.load_audio("a.m4a", 16000, start=0.777, end=2.5)), expected)


def test_soxr_resamples_each_channel(voice):
    frames = np.stack([voice, voice[::-1]], axis=1)[:32000].astype("f4") / 32768
    soundfile.write("a.wav", frames, 16000, "FLOAT")
    samples, rate = featkit.load_audio("a.wav", 8000, channel="each", resampler="soxr")
    assert rate == 8000
    np.testing.assert_allclose(samples, soxr.resample(frames, 16000, 8000), atol=1e-6)


def test_an_end_is_clipped_only_up_to_half_a_second():
    write("a.wav", wav_bytes(np.ones(16000)))
    assert len(load("a.wav", start=0.5, end=1.5)) == 8000
    assert load("a.wav", start=1, sample_rate=8000).shape == (0,)
    assert load_error("a.wav", end=1.6) == "a.wav: end is 1.6 s, but it is 1.00 s long"
    assert "start is 1.1 s" in load_error("a.wav", start=1.1)
    assert "no channel 1" in load_error("a.wav", channel=1)


@pytest.mark.parametrize(
    ("keyword", "values"),
    [
        ("sample_rate", [0, -1, 10**7, 8000.5, "16k", True, float("nan")]),
        ("start", [-1, "0", None, float("nan"), float("inf")]),
        ("end", [0, -1, "1", float("nan")]),
        ("channel", [-1, 1.0, "left", [0], True]),
        ("resampler", ["sox", None, []]),
    ],
)
def test_an_impossible_argument_is_named(keyword, values):
    for value in values:
        message = load_error("a.wav", featkit.UsageError, **{keyword: value})
        assert message.startswith(f"{keyword} must be")


def test_the_samples_are_the_callers_to_change(voice):
    for name in ("a.m4a", "a.mp3"):
        assert load(encode(name, voice)).flags.writeable


def test_only_files_and_bytes_are_opened(voice):
    write("a.wav", wav_bytes(voice))
    for audio in (voice, None, 0, "a\0b"):
        assert "audio must be" in load_error(audio, featkit.UsageError)
    assert "No such file" in load_error("cat a.wav |")
    assert "empty" in load_error(b"")
    assert "plain file" in load_error(".")
    soundfile.write("nan.wav", [0, np.nan], 16000, "FLOAT")
    assert "nan.wav: its samples include NaN" in load_error("nan.wav")


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.aiff"])
def test_a_file_with_no_samples_is_an_error(voice, name):
    ffmpeg(f"-i {write('in.wav', wav_bytes(voice))} -t 0 {name}")
    assert load_error(name) == f"{name}: it holds no samples"


def test_an_mp3_that_is_all_the_encoders_padding_is_an_error(voice):
    ffmpeg(f"-i {write('in.wav', wav_bytes(voice[:160]))} -id3v2_version 0 a.mp3")
    contents = bytearray(Path("a.mp3").read_bytes())
    # The header counts the samples to drop at the start and at the end, in 12 bits each.
    place = contents.index(b"Info") + 141
    contents[place : place + 3] = (576 << 12 | 4095).to_bytes(3)
    assert "holds no samples" in load_error(bytes(contents))
