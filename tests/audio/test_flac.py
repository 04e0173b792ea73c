"""featkit's own FLAC decoder, beside libsndfile."""

import io
import subprocess

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from featkit._audio import flac
from featkit._native.arena import Arena
from tests.support.files import refusal_of, wav_bytes, write
from tests.support.kaldi import program


def decode(data):
    return flac.decode([np.frombuffer(bytearray(data + bytes(8)), np.uint8)[:-8]], Arena())[0]


def encode(samples, rate=16000, subtype="PCM_16", **settings):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format="FLAC", **settings)
    return file.getvalue()


def awkward(voice):
    """Speech; silence and clicks; noise that cannot be predicted; unused low bits; clipping."""
    rng = np.random.default_rng(0)
    clicks = np.zeros(9000)
    clicks[8500::97] = 32767, -32768, 30000, -1, 32767, -32768
    square = np.tile([32767] * 7 + [-32768] * 7, 700)
    pieces = (
        voice,
        clicks,
        rng.integers(-32768, 32768, 9000),
        voice[:9000] & -16,
        square,
        voice[:99],
    )
    return np.concatenate(pieces).astype(np.int16)


def test_real_files_are_all_taken(speech_folder):
    paths = sorted(speech_folder.rglob("*.flac"))[:100]
    assert paths
    for path in paths:
        samples, rate = decode(path.read_bytes())
        assert rate == 16000 and (samples == soundfile.read(path, dtype="int16")[0]).all()


@pytest.mark.parametrize("rate", [8000, 11025, 12000, 44100, 96010])
@pytest.mark.parametrize("level", [0, 0.6, 1])
def test_every_level_of_libflac(voice, rate, level):
    samples = awkward(voice)
    decoded, found = decode(encode(samples, rate, compression_level=level))
    assert found == rate and (decoded == samples).all()


@pytest.mark.parametrize(
    "flags",
    [
        "-compression_level 12",
        "-frame_size 200",  # Frame numbers take two bytes.
        "-lpc_type levinson -min_prediction_order 32 -max_prediction_order 32",
        "-lpc_type levinson -min_prediction_order 18 -max_prediction_order 18",
        "-lpc_type levinson -min_prediction_order 11 -max_prediction_order 11",
        "-lpc_type fixed -frame_size 16384",
    ],
)
def test_ffmpegs_encoder(voice, flags):
    samples = awkward(voice)
    command = ["-v", "error", "-i", write("a.wav", wav_bytes(samples)), *flags.split(), "a.flac"]
    subprocess.run([program("ffmpeg"), *command], check=True)
    assert (decode(open("a.flac", "rb").read())[0] == samples).all()  # noqa: SIM115


def test_other_kinds_are_left_to_libsndfile(voice):
    assert decode(encode(np.stack([voice, voice], axis=1))) is None
    assert decode(encode(voice, subtype="PCM_24")) is None
    assert decode(encode(voice) + b"TAG".ljust(128)) is None


@given(st.data())
def test_no_damage_to_the_frames_goes_unseen(voice, data):
    whole = bytearray(encode(voice[:9000]))
    place = data.draw(st.integers(whole.index(b"\xff\xf8"), len(whole) - 1))
    assert decode(whole[:place]) is None
    whole[place] ^= data.draw(st.integers(1, 255))
    assert decode(whole) is None


def test_errors_in_two_frames_do_not_cancel(voice):
    whole = encode(np.tile(voice, 4))
    for bit in range(8 * 1000, 8 * 1000 + 40):
        damaged = bytearray(whole)
        for place in (bit, bit + 3 * 32767):  # a multiple of the CRC's period apart
            damaged[place // 8] ^= 0x80 >> place % 8
        assert decode(damaged) is None


def test_a_damaged_file_is_refused_with_its_cause(voice):
    whole = bytearray(encode(voice))
    whole[len(whole) // 2] ^= 1
    assert "truncated or damaged" in refusal_of(write("a.flac", whole))
