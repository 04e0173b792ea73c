import io
from pathlib import Path

import numpy as np
import pytest
import soundfile

from featkit._audio.small_files import MANY, extents, read_small_files
from featkit._audio.sources import Source
from featkit._native.arena import Arena
from featkit._streams import bulk
from featkit._streams.spool import Spool
from featkit._streams.stores import Memory
from tests.support.files import wav_bytes, write


def encoded(samples, form, subtype="PCM_16"):
    soundfile.write(file := io.BytesIO(), samples, 16000, subtype, format=form)
    return file.getvalue()


def spooled(store):
    return Source("shard.tar/member.mp3", 0, "spooled", store.size, 0, store)


def samples_of(audio):
    return audio and audio.read(0, audio.reach(), 0, Arena()).tolist()


@pytest.mark.parametrize("is_native", [True, False])
def test_spooled_bytes_are_told_by_their_content_among_files(voice, monkeypatch, is_native):
    write("a.wav", wav_bytes(voice[:500]))
    size, time = Path("a.wav").stat().st_size, Path("a.wav").stat().st_mtime_ns
    monkeypatch.setattr(bulk, "_MTIME_WORD", bulk._MTIME_WORD if is_native else None)
    shrunk = Memory(wav_bytes(voice[:500])[:-2])
    shrunk.size += 2
    cases = [
        (spooled(Memory(wav_bytes(voice[:700]))), voice[:700].tolist()),
        (Source("a.wav", 0, "file", size, time), voice[:500].tolist()),
        (Source("a.wav", 0, "file", size, time - 1), None),
        (spooled(Spool(budget=0).record([encoded(voice, "FLAC")])), voice.tolist()),
        (Source("cat a.wav |", 0, "command"), None),
        (spooled(Memory(encoded(voice, "FLAC", "PCM_24"))), None),
        (spooled(Memory(encoded(np.stack([voice, voice], 1), "FLAC"))), None),
        (spooled(Memory(b"")), None),
        (spooled(shrunk), None),
    ]
    sources, expected = zip(*cases, strict=True)
    assert tuple(map(samples_of, read_small_files(sources, Arena()))) == expected


def test_many_spooled_files_can_be_stacked(voice):
    clips = [voice[i : 400 + 2 * i] for i in range(MANY)]
    found = read_small_files([spooled(Memory(wav_bytes(clip))) for clip in clips], Arena())
    assert extents(found)[1].tolist() == list(map(len, clips))
    assert list(map(samples_of, found)) == [clip.tolist() for clip in clips]
