"""WAV and SPHERE headers that are odd, and samples with none."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.support.encoding import load, load_error
from tests.support.files import chunk, features_of, refusal_of, wav_bytes, write
from tests.support.kaldi import program


def sphere(samples, count, **fields):
    fields = {"sample_rate": 16000, "sample_count": count, "sample_n_bytes": 2} | fields
    lines = [
        f"{name} {f'-s{len(value)}' if isinstance(value, str) else '-i'} {value}"
        for name, value in fields.items()
    ]
    return "\n".join(["NIST_1A", "   1024", *lines, "end_head\n"]).encode().ljust(1024) + samples


def shortened(frames, sample_type=5):
    """Version 2 of Shorten, with first differences. Type 5 is little-endian 16-bit."""

    def rice(value, width):
        return "0" * (value >> width) + f"{1 << width | value & (1 << width) - 1:b}"

    def number(value):
        return rice(value.bit_length(), 2) + rice(value, value.bit_length())

    bits = [*map(number, (sample_type, frames.shape[1], 256, 0, 0, 0))]
    steps = np.diff(frames.astype(int), axis=0, prepend=0)
    for start in range(0, len(steps), 256):
        if len(block := steps[start : start + 256]) < 256:
            bits += rice(5, 2), number(len(block))
        for column in block.T.tolist():
            bits += rice(1, 2), rice(8, 3), *(rice(max(2 * x, ~(2 * x)), 9) for x in column)
    text = "".join(bits) + rice(4, 2)
    text += "0" * (-len(text) % 32)
    return b"ajkg\2" + int(text, 2).to_bytes(len(text) // 8)


@pytest.mark.parametrize("channels", [1, 2])
def test_sphere_compressed_with_shorten(voice, channels):
    frames = np.stack([voice, voice[::-1]], axis=1)[:, :channels]
    fields = {"channel_count": channels, "sample_coding": "pcm,embedded-shorten-v2.00"}
    contents = sphere(shortened(frames), len(voice), **fields)
    np.testing.assert_array_equal(load(contents, channel="each"), frames / 32768)
    assert "truncated" in load_error(contents[: len(contents) * 3 // 4])


def test_shorten_from_mu_law_is_refused_with_the_line_to_use(voice):
    fields = {"channel_count": 1, "sample_coding": "ulaw,embedded-shorten-v2.00"}
    write("a.sph", sphere(shortened(voice[:, None] >> 8, 8), len(voice), **fields))
    assert "KEY sph2pipe -f wav -p a.sph |" in refusal_of("a.sph")


@pytest.mark.parametrize(("name", "kind"), [("mu-law", "ULAW"), ("alaw", "ALAW")])
def test_sphere_that_names_its_coding_as_a_byte_format(name, kind):
    codes = write("codes", bytes(range(256)))
    expected = soundfile.read(codes, samplerate=8000, channels=1, subtype=kind, format="RAW")[0]
    contents = sphere(bytes(range(256)), 256, sample_n_bytes=1, sample_byte_format=name)
    np.testing.assert_array_equal(load(contents), expected)


def test_sphere_in_an_unknown_byte_format_is_refused(voice):
    contents = sphere(voice.tobytes(), len(voice), sample_byte_format="shortpack-v0")
    assert "coded as shortpack-v0" in load_error(contents)


def test_sphere_with_one_channel_after_the_other(voice):
    planes = np.stack([voice, voice[::-1], voice // 2])
    contents = sphere(planes.tobytes(), len(voice), channel_count=3, channels_interleaved="FALSE")
    np.testing.assert_array_equal(load(contents, channel="each"), planes.T / 32768)
    np.testing.assert_array_equal(load(contents, channel=1, start=1), planes[1, 16000:] / 32768)


def test_wav_with_its_samples_before_its_format(voice):
    usual = wav_bytes(voice)
    contents = usual[:12] + usual[36:] + chunk(b"LIST", b"odd") + usual[12:36]
    np.testing.assert_array_equal(load(contents), voice / 32768)


@pytest.mark.parametrize("excess", [36, 44])
def test_a_wav_length_that_counts_the_header_is_read_with_a_warning(voice, excess):
    contents = wav_bytes(voice, size=2 * len(voice) + excess)
    np.testing.assert_array_equal(load(contents, "counts itself"), voice / 32768)
    assert "truncated" in load_error(contents[:-2])


def test_a_wav_length_between_the_placeholders_counts_as_exact(voice):
    assert "truncated" in load_error(wav_bytes(voice, size=3 * 2**30))
    assert len(load(wav_bytes(voice, size=2**31))) == len(voice)


@pytest.mark.parametrize("container", ["WAV", "NIST", "AIFF", "MP3"])
def test_a_truncated_file_is_refused_through_a_fifo_too(voice, container):
    soundfile.write("a", voice, 16000, format=container)
    os.mkfifo("fifo")
    half = Path("a").read_bytes()[:5000]
    threading.Thread(target=write, args=("fifo", half), daemon=True).start()
    assert "truncated" in refusal_of("fifo")


@pytest.mark.parametrize("start", [b"", b"\xff\xff\x10\0", b"\xff\xfb\x90\0", b"\xff\xf1\0\0"])
@pytest.mark.parametrize("order", ["<i2", ">i2"])
def test_headerless_pcm_is_named_whatever_it_starts_like(voice, start, order, capfd):
    message = refusal_of(write("a.wav", start + voice.astype(order).tobytes()))
    assert "headerless PCM" in message and "-c 1 a.wav -t wav - |" in message
    assert "headerless PCM" in refusal_of("cat a.wav |")
    assert not capfd.readouterr().err


def test_the_hint_for_headerless_pcm_works(voice):
    program("sox")
    line = refusal_of(write("a b.pcm", voice.tobytes())).partition("KEY ")[2].splitlines()[0]
    expected = features_of(write("a.wav", wav_bytes(voice)))
    np.testing.assert_array_equal(features_of(line), expected)
