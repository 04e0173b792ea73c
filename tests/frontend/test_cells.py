"""A `FrontEnd` and `load_audio` on a file in memory, and on the cells of a dataset."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soxr

import featkit
from tests.support.files import CLIPS, refused, wav_bytes, write
from tests.support.oracles import folder, need, program

FRONT = featkit.FrontEnd()


def test_every_holder_of_a_file_gives_the_same(voice):
    data = wav_bytes(voice)
    written = io.BytesIO()
    written.write(data)
    floats = voice / 32768
    cells = [
        {"bytes": data, "path": "gone.mp3"},
        {"bytes": None, "path": write("a.wav", data)},
        {"bytes": data, "array": floats[:999], "sampling_rate": 16000},
        {"path": "gone.mp3", "array": floats, "sampling_rate": 16000},
        {"array": floats.tolist(), "sampling_rate": np.int64(16000)},
        {"array": voice[None], "sampling_rate": 16000.0},
    ]
    holders = [written, memoryview(data), bytearray(data), *cells]
    for audio in holders:
        samples, rate = featkit.load_audio(audio, start=0.5)
        assert rate == 16000 and np.array_equal(samples, floats[8000:])
    with Path("a.wav").open("rb") as file:
        for features in FRONT([*holders, file, memoryview(voice)]):
            assert np.array_equal(features, featkit.fbank(voice))


def test_a_cell_of_tensors_in_two_channels(voice):
    need("torch")
    import torch

    both = np.stack([voice, voice[::-1]]) / np.float32(32768)
    cell = {"array": torch.tensor(both, requires_grad=True), "sampling_rate": torch.tensor(8000)}
    samples, rate = featkit.load_audio(cell, channel="each")
    assert rate == 8000 and np.array_equal(samples, both.T)


def test_a_stated_rate_is_soxrs_in_any_stretch_of_a_long_file(voice):
    samples = np.resize(voice, 65 * 11025 + 7)
    cell = {"bytes": wav_bytes(samples, 11025), "sampling_rate": 16000}
    ours, rate = featkit.load_audio(cell)
    theirs = soxr.resample(samples / np.float32(32768), 11025, 16000)
    assert rate == 16000 and len(ours) == -(-len(samples) * 16000 // 11025)
    assert abs(ours[: len(theirs)] - theirs).max() < 2e-6
    assert np.array_equal(featkit.load_audio(cell, start=29, end=61)[0], ours[464_000:976_000])


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        ({"audio": {"bytes": b""}, "text": "a"}, 'such as row["audio"], and not the whole row'),
        ({"bytes": None, "path": None}, "no bytes, path or array"),
        ({"array": [0.1] * 999}, "its sampling_rate is None"),
        ({"array": [999.0] * 999, "sampling_rate": 16000}, "reach 999"),
        ({"array": [999] * 999, "sampling_rate": 16000}, "int64, whose scale is not known"),
        ({"array": [np.nan] * 999, "sampling_rate": 16000}, "NaN"),
        ({"array": [], "sampling_rate": 16000}, "no samples"),
        ({"array": [[0.1], [0.1, 0.2]], "sampling_rate": 16000}, "differ in length"),
        ({"bytes": None, "path": "echo a |"}, "cannot read echo a |"),
    ],
)
def test_a_bad_cell_says_why(cell, said):
    assert said in refused(FRONT, cell) and said in refused(featkit.load_audio, cell)


WITH_TORCHCODEC = """
import sys, datasets, numpy as np, soundfile, soxr, featkit
from torchcodec.decoders import AudioDecoder

voice, _ = soundfile.read(sys.argv[1])
both = soxr.resample(np.stack([voice, voice[::-1]], axis=1), 16000, 44100)
soundfile.write("stereo.flac", both, 44100)
cells = [{"bytes": open(x, "rb").read(), "path": None} for x in (sys.argv[1], "stereo.flac")]
dataset = datasets.Dataset.from_dict({"audio": [*cells, {"bytes": None, "path": "stereo.flac"}]})

def check(ours, rate, decoder):
    theirs = decoder.get_all_samples()
    assert rate == theirs.sample_rate and ours.shape[1] == len(theirs.data)
    assert abs(len(ours) - theirs.data.shape[1]) <= 1
    ours, theirs = ours[:12000], theirs.data.numpy().T[:12000]
    if rate == decoder.metadata.sample_rate and ours.shape[1] == decoder.metadata.num_channels:
        assert np.array_equal(ours, theirs)
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    assert error < 0.03, error

for stated in ({}, {"sampling_rate": 16000}, {"sampling_rate": 22050, "num_channels": 1}):
    cast = dataset.cast_column("audio", datasets.Audio(**stated))
    stream = cast.to_iterable_dataset().map(lambda row: row)  # Its cells stay decoders.
    corpora = (featkit.open_corpus(x, channel=0, key_column="none") for x in (cast, stream))
    for row, *utterances in zip(cast, *corpora, strict=True):
        samples, rate = featkit.load_audio(row["audio"], channel="each")
        check(samples, rate, row["audio"])
        assert all(np.array_equal(x.load()[0], samples[:, 0]) for x in utterances)
        features = featkit.FrontEnd(channel=0)(row["audio"])
        assert np.array_equal(features, featkit.fbank(samples[:, 0], rate))
bare = AudioDecoder("stereo.flac", sample_rate=8000)
check(*featkit.load_audio(bare, channel="each"), bare)
"""


@pytest.mark.slow
def test_torchcodecs_decoders_beside_their_own_samples():
    """In a process of its own, since torchcodec changes what other libraries do."""
    need("datasets")
    program("ffmpeg")  # for its libraries
    paths = os.pathsep.join(
        [str(folder("FEATKIT_TOOLKITS") / "torchcodec"), os.environ["PYTHONPATH"]]
    )
    command = [sys.executable, "-c", WITH_TORCHCODEC, CLIPS / "spk1-utt1.wav"]
    environment = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
