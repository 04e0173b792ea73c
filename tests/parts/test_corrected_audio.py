"""Parts of featkit 0.1 are made again where the reading of audio has changed their values."""

from pathlib import Path

import pytest

import featkit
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
