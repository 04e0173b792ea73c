"""Parts of featkit 0.1 are made again where the reading of audio has changed their values."""

from pathlib import Path

import numpy as np
import pytest
import soundfile

import featkit
from tests.support.corpora import cut_of, json_lines
from tests.support.encoding import encode
from tests.support.files import wav_bytes, write
from tests.support.hugging_face import make_dataset


@pytest.mark.parametrize(
    ("name", "speed", "is_kept"), [("a.wav", 1, True), ("a.wav", 0.9, False), ("a.m4a", 1, False)]
)
def test_a_speed_or_an_mp4_file_outdates_a_part(voice, monkeypatch, name, speed, is_kept):
    def made():
        featkit.extract_fbank("wav.scp", "out.JOB.ark", "out.scp", parts=1, speed=speed, jobs=1)
        return Path("out.1.ark").stat().st_mtime_ns

    write("a.wav", wav_bytes(voice))
    encode("a.m4a", voice)
    write("wav.scp", f"a {name}\n")
    with monkeypatch.context() as patch:
        patch.setattr("featkit._parts.maker.VERSION", "0.1.0")
        before = made()
    after = made()
    assert (after == before) == is_kept
    assert made() == after


def parts_made_of(audio, **options):
    return featkit.extract_fbank(audio, "out.JOB.ark", "out.scp", parts=1, **options).parts_made


@pytest.mark.parametrize("options", [{}, {"chunk": 1.25, "channel": "each"}])
@pytest.mark.parametrize(("missing_seconds", "parts_made"), [(0, 0), (0.1, 1)])
def test_a_cut_that_was_not_padded_outdates_a_part(
    clips, monkeypatch, missing_seconds, parts_made, options
):
    def made():
        return parts_made_of("c.jsonl", **options)

    seconds = len(clips["spk1-utt1"]) / 16000 + missing_seconds
    write("c.jsonl", json_lines([cut_of("spk1-utt1") | {"duration": seconds}]))
    with monkeypatch.context() as patch:
        patch.setattr("featkit._parts.maker.VERSION", "0.1.0")
        patch.setattr("featkit._corpus.views.padded_at_end", lambda audio, *_, **__: audio)
        made()
    assert [made(), made()] == [parts_made, 0]


@pytest.mark.parametrize(
    ("stated", "options", "parts_made"),
    [
        ({"sampling_rate": 16000}, {"speed": (0.9, 1)}, 0),
        ({"sampling_rate": 8000}, {"speed": 0.9, "chunk": 0.5}, 1),
        ({"num_channels": 1}, {}, 1),
    ],
)
def test_a_columns_rate_or_channels_outdate_a_part_that_ignored_them(
    voice, monkeypatch, stated, options, parts_made
):
    soundfile.write("a.wav", np.stack([voice, voice[::-1]], 1), 16000)
    cell = {"bytes": Path("a.wav").read_bytes(), "path": "a.wav"}
    make_dataset({"audio": [cell]}, **stated).to_parquet("x.parquet")
    with monkeypatch.context() as patch:
        patch.setattr("featkit._corpus.hugging_face.columns._cast_of", lambda *_: ())
        parts_made_of("x.parquet", **options)
    assert [parts_made_of("x.parquet", **options) for _ in range(2)] == [parts_made, 0]
