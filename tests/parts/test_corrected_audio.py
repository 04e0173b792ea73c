"""Parts of featkit 0.1 are made again where the reading of audio has changed their values."""

from pathlib import Path

import pytest

import featkit
from tests.support.corpora import cut_of, json_lines
from tests.support.encoding import encode
from tests.support.files import wav_bytes, write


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


@pytest.mark.parametrize(("missing_seconds", "parts_made"), [(0, 0), (0.1, 1)])
def test_a_cut_that_was_not_padded_outdates_a_part(clips, monkeypatch, missing_seconds, parts_made):
    def made():
        return featkit.extract_fbank("c.jsonl", "out.JOB.ark", "out.scp", parts=1).parts_made

    seconds = len(clips["spk1-utt1"]) / 16000 + missing_seconds
    write("c.jsonl", json_lines([cut_of("spk1-utt1") | {"duration": seconds}]))
    with monkeypatch.context() as patch:
        patch.setattr("featkit._parts.maker.VERSION", "0.1.0")
        patch.setattr("featkit._corpus.views.padded_at_end", lambda audio, *_, **__: audio)
        made()
    assert [made(), made()] == [parts_made, 0]
