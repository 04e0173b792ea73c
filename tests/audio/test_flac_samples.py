"""featkit's own FLAC decoder gives back what was encoded."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from featkit._audio.base import BadAudio
from featkit._jit.arena import Arena
from tests.support import flac
from tests.support.files import ROOT, features_of, refusal_of, wav_bytes, write
from tests.support.flac import LEFT_SIDE, MID_SIDE, SIDE_RIGHT
from tests.support.flac_reading import (
    ID3,
    ID3_1,
    ID3_WITH_FOOTER,
    assert_equal,
    assert_reads,
    by_libflac,
    in_batch,
    opened,
    scaled,
    whole,
)
from tests.support.kaldi import program


def awkward(voice):
    """Speech; silence and clicks; noise that cannot be predicted; unused low bits; clipping."""
    rng = np.random.default_rng(0)
    clicks = np.zeros(9000)
    clicks[8500::97] = 32767, -32768, 30000, -1, 32767, -32768
    square = np.tile([32767] * 7 + [-32768] * 7, 700)
    noise = rng.integers(-32768, 32768, 9000)
    pieces = voice, clicks, noise, voice[:9000] & -16, square, voice[:99]
    return np.concatenate(pieces).astype(np.int16)


def extremes(depth, channels=2):
    """Tones at full scale in opposite phase, so that a side channel needs its extra bit."""
    peak, rng = 2 ** (depth - 1), np.random.default_rng(depth)
    waves = 1.01 * np.sin(np.arange(700)[:, None] / 40 + np.pi * np.arange(channels))
    noisy = (waves + rng.normal(0, 0.002, waves.shape)) * peak
    samples = noisy.clip(-peak, peak - 1).astype(np.int64)
    samples[256:512] &= -4
    return samples


def test_real_files_are_all_taken_in_a_batch(speech_folder):
    paths = sorted(speech_folder.rglob("*.flac"))[:100]
    assert paths
    for path in paths:
        samples, rate = in_batch(path.read_bytes())
        assert rate == 16000 and (samples == soundfile.read(path, dtype="int16")[0]).all()


@pytest.mark.parametrize("rate", [8000, 11025, 12000, 44100, 96010])
@pytest.mark.parametrize("level", [0, 0.6, 1])
def test_every_level_of_libflac(voice, rate, level):
    samples = awkward(voice)
    decoded, found = in_batch(by_libflac(samples, rate, compression_level=level))
    assert found == rate and (decoded == samples).all()


@pytest.mark.parametrize("subtype", ["PCM_S8", "PCM_16", "PCM_24"])
@pytest.mark.parametrize("channels", [1, 2, 3, 8])
def test_the_samples_and_the_name_are_libsndfiles(voice, subtype, channels):
    mono = awkward(voice) / 32768
    samples = np.stack([(1 - i / 9) * mono + np.roll(mono, i) / 99 for i in range(channels)], 1)
    data = by_libflac(samples / 1.02, 44100, subtype)
    kind = "float32" if subtype == "PCM_24" else "int16"
    assert_reads(data, soundfile.read(io.BytesIO(data), dtype=kind)[0])
    assert (opened(data).encoding, opened(data).rate) == (f"FLAC {subtype}", 44100)


@pytest.mark.parametrize(
    "flags",
    [
        "-compression_level 12",
        "-frame_size 200",  # Frame numbers take two bytes.
        "-lpc_type levinson -min_prediction_order 32 -max_prediction_order 32",
        "-lpc_type levinson -min_prediction_order 18 -max_prediction_order 18",
        "-lpc_type levinson -min_prediction_order 11 -max_prediction_order 11",
        "-lpc_type fixed -frame_size 16384",
        "-frame_size 65535",
        *(f"-ch_mode {mode}" for mode in ("indep", "left_side", "right_side", "mid_side")),
    ],
)
@pytest.mark.parametrize("depth", [16, 24])
def test_ffmpegs_encoder_through_a_pipe(voice, flags, depth):
    mono = awkward(voice).astype(np.int32) << 16 | voice[0]
    samples = np.stack([mono, ~mono], axis=1) >> (32 - depth)
    soundfile.write("a.wav", samples << (32 - depth), 16000, f"PCM_{depth}")
    command = [program("ffmpeg"), "-v", "error", "-i", "a.wav", *flags.split(), "-f", "flac", "-"]
    assert_reads(subprocess.check_output(command), scaled(samples, depth))


CODINGS = [
    {"verbatim": True},
    *({"fixed": order} for order in (0, 1, 3, 4)),
    {"plain": True},
    {"taps": [16383, -8191], "shift": 13},
    {"taps": [16383, 16383, 16383, -16384], "shift": 15},  # Its sums need more than 32 bits.
    {"taps": [2, -1], "shift": 0},
    *({"taps": [9000, *range(-7, order - 8)], "shift": 13} for order in (10, 11, 18, 19, 32)),
]


@pytest.mark.parametrize("depth", [4, 8, 12, 15, 16, 17, 20, 24, 31, 32])
@pytest.mark.parametrize("layout", [None, LEFT_SIDE, SIDE_RIGHT, MID_SIDE])
def test_every_depth_layout_and_coding(depth, layout):
    samples = extremes(depth)
    for coding in CODINGS:
        data = flac.encode(samples, depth, layout=layout, **coding)
        assert_reads(data, scaled(samples, depth))
        if depth == 24:  # The encoder is the tests' own, so it too is checked.
            assert_equal(soundfile.read(io.BytesIO(data), dtype="float32")[0], scaled(samples, 24))


@pytest.mark.parametrize("depth", [16, 24, 32])
@pytest.mark.parametrize("channels", [1, 2, 3, 7, 8])
def test_frames_that_are_predicted_together_may_differ_in_everything(depth, channels):
    samples, frames, first = np.tile(extremes(depth, channels), (3, 1)), [], 0
    for number, coding in enumerate(2 * CODINGS):
        size, layout = 33 + 13 * (number % 7), [None, *range(8, 11)][number % 4 * (channels == 2)]
        own = samples[first : first + size]
        frames.append(flac.frame(own, first, depth, layout=layout, variable=True, **coding))
        first += size
    data = b"".join([flac.header(first, channels, depth, blocks=(33, 111)), *frames])
    assert_reads(data, scaled(samples[:first], depth))


@pytest.mark.parametrize("level", [1, 2**9, 2**13])
def test_a_rice_code_of_any_length_at_any_place(level):
    samples = np.random.default_rng(0).integers(-level, level + 1, (80, 256))
    samples[range(80), range(80)] = np.linspace(level, 80 * level, 80)
    assert_reads(flac.encode(samples.ravel(), 24, fixed=0), scaled(samples.ravel(), 24))


@pytest.mark.slow
@pytest.mark.only_with("x86")
@pytest.mark.parametrize("cpu", ["generic", "avx2"])
def test_decoder_compiled_for_other_processors_gives_the_same_samples(cpu):
    code = "from tests.audio import test_flac_samples as t\n"
    code += "for depth in 16, 24, 32: t.test_every_depth_layout_and_coding(depth, t.MID_SIDE)"
    environment = os.environ | {"FEATKIT_CPU": cpu}
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, check=True)


def test_32_bits_from_the_reference_encoder(voice):
    mono = awkward(voice).astype(np.int32) * 65535
    soundfile.write("a.wav", samples := np.stack([mono, ~mono], axis=1), 16000, "PCM_32")
    subprocess.run([program("flac"), "-s", "-8", "a.wav"], check=True)
    assert_reads(Path("a.flac").read_bytes(), scaled(samples, 32))
    assert_equal(features_of("a.flac", channel=1), features_of("a.wav", channel=1))


@pytest.mark.parametrize("says_so", [True, False])
def test_blocks_of_varying_size(voice, says_so):
    data = flac.encode(voice[:9000], sizes=(100, 1000, 16, 577), variable=says_so)
    assert_equal(soundfile.read(io.BytesIO(data), dtype="int16")[0], voice[:9000])
    assert_reads(data, voice[:9000])


@pytest.mark.parametrize("blocks", [(0, 0), (40, 256), (16, 16), (4096, 4096)])
def test_the_headers_sizes_are_only_hints(voice, blocks):
    frames = flac.pieces(voice[:2600])[1:]
    assert_reads(b"".join([flac.header(2600, blocks=blocks, largest=9), *frames]), voice[:2600])


def test_sample_numbers_of_36_bits():
    ramp, last = np.arange(256)[:, None], 2**36 - 257
    frames = [flac.frame(ramp, first, variable=True) for first in (0, 256, last)]
    audio = opened(b"".join([flac.header(last + 256), *frames]))
    assert audio.read(last + 9, last + 12, 0, Arena()).tolist() == [9, 10, 11]


@pytest.mark.parametrize("length", [0, 3000])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"", b""),
        (ID3, ID3_1),
        (ID3_WITH_FOOTER + ID3, ID3),
        (b"", b"APETAGEX" + np.random.default_rng(0).bytes(2**21) + ID3_1),
    ],
    ids=["none", "both", "several", "picture"],
)
def test_tags_with_a_known_or_unknown_length(voice, length, before, after):
    data = b"".join([flac.header(length), *flac.pieces(voice[:3000])[1:], after])
    assert_reads(data, voice[:3000])
    expected = features_of(write("a.wav", wav_bytes(voice[:3000])))
    for source in (write("a.flac", before + data), "cat a.flac |"):
        assert_equal(features_of(source), expected)


def test_junk_after_the_last_frame_is_a_warning(voice, caplog):
    write("a.flac", by_libflac(voice) + b"--boundary--\r\n" * 100)
    assert_equal(features_of("a.flac"), features_of(write("a.wav", wav_bytes(voice))))
    assert "a.flac: the 1400 bytes after its last frame are not audio" in caplog.text


def test_a_file_with_no_frames_has_no_samples():
    assert "has 0 samples" in refusal_of(write("a.flac", flac.header(0)))


@pytest.mark.parametrize("guess", [2000, 4000])
def test_a_command_may_guess_its_length_until_it_has_finished_its_header(voice, guess):
    frames = b"".join(flac.pieces(voice[:3000])[1:])
    assert_equal(whole(flac.header(guess) + frames, is_from_command=True), voice[:3000])
    with pytest.raises(BadAudio, match=f"promises {guess} samples"):
        whole(flac.header(guess, largest=600) + frames, is_from_command=True)
