"""Audio above full scale, which Kaldi's 16-bit WAV cannot hold."""

import io
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.support.encoding import decoded_by_pyav, encode
from tests.support.files import run, write
from tests.support.kaldi import program

PROGRAMS = [("wav-copy", "scp:wav.scp"), ("extract-segments", "scp:wav.scp", "segments")]


def copied(arguments, source):
    write("wav.scp", f"u {source}\n")
    write("segments", "u u 0 -1\n")
    done = run("kaldi", *arguments, "ark:-")
    return soundfile.read(io.BytesIO(done.stdout.removeprefix(b"u ")))[0], done.stderr


def with_peak(voice, peak):
    return voice / abs(voice.astype(float)).max() * peak


@pytest.mark.parametrize("arguments", PROGRAMS)
@pytest.mark.parametrize("peak", [1.1, -3.0])
def test_float_audio_that_would_clip_is_refused_with_a_remedy_that_works(voice, arguments, peak):
    program("ffmpeg")
    soundfile.write("a.wav", samples := with_peak(voice, peak), 16000, "FLOAT")
    write("wav.scp", "u a.wav\n"), write("segments", "u u 0 -1\n")
    message = run("kaldi", *arguments, "ark:out.ark", status=1).stderr
    assert f"peaks at {abs(peak):g} times full scale" in message and not Path("out.ark").exists()
    remedy = message.partition("KEY ")[2].splitlines()[0].replace("FILE", "a.wav")
    gain = 10 ** (-np.ceil(20 * np.log10(abs(peak))) / 20)
    np.testing.assert_allclose(copied(arguments, remedy)[0], samples * gain, atol=2**-15)


def test_a_long_recording_can_be_skipped_and_its_highest_peak_is_named(voice):
    samples = np.zeros(2**22 + 9, "f4")
    samples[[5, -5]] = 2, 4
    soundfile.write("long.wav", samples, 16000, "FLOAT")
    soundfile.write("good.wav", voice, 16000)
    write("wav.scp", "long long.wav\ngood good.wav\n")
    done = run("kaldi", "wav-copy", "--skip-bad=1", "scp:wav.scp", "ark:out.ark")
    assert "peaks at 4 times" in done.stderr
    assert Path("out.ark").read_bytes() == b"good " + Path("good.wav").read_bytes()


@pytest.mark.parametrize("peak", [1, -1, 1.005])
def test_float_audio_at_full_scale_is_copied(voice, peak):
    soundfile.write("a.wav", samples := with_peak(voice, peak), 16000, "FLOAT")
    got, said = copied(PROGRAMS[0], "a.wav")
    np.testing.assert_allclose(got, samples.clip(-1, 1), atol=2**-15)
    assert ("clipped" in said) == (peak > 1)


@pytest.mark.parametrize("name", ["a.mp3", "a.m4a"])
def test_the_overshoot_of_a_lossy_codec_is_clipped_with_a_warning(voice, name):
    encode(name, with_peak(voice, 4 * 32768).clip(-32768, 32767).astype("i2"))
    decoded = decoded_by_pyav(name)[:, 0]
    assert abs(decoded).max() > 1.02
    got, said = copied(PROGRAMS[0], name)
    np.testing.assert_allclose(got[: len(voice)], decoded[: len(voice)].clip(-1, 1), atol=1e-4)
    assert "a little above full scale" in said


def test_lossy_audio_far_above_full_scale_is_refused(voice):
    soundfile.write("a.ogg", with_peak(voice, 3), 16000)
    assert "would clip" in run("kaldi", "wav-copy", "a.ogg", "out.wav", status=1).stderr
