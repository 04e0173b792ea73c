import io
from pathlib import Path

import numpy as np
import pytest
import soundfile

from featkit._audio.small_files import MIN_COLUMNAR_BATCH, read_small_files, sample_extents
from featkit._audio.sources import AudioSource
from featkit._io import bulk_read
from featkit._io.spool import Spool
from featkit._io.stores import MemoryStore
from featkit._jit.arena import Arena
from tests.support.files import wav_bytes, write


def encoded(samples, form, subtype="PCM_16"):
    soundfile.write(file := io.BytesIO(), samples, 16000, subtype, format=form)
    return file.getvalue()


def spooled(store):
    return AudioSource("shard.tar/member.mp3", 0, "spooled", store.size, 0, store)


def samples_of(audio):
    return audio and audio.read(0, audio.reach(), 0, Arena()).tolist()


@pytest.mark.parametrize("is_native", [True, False])
def test_format_of_spooled_bytes_is_found_in_a_batch_with_files(voice, monkeypatch, is_native):
    write("a.wav", wav_bytes(voice[:500]))
    size, time = Path("a.wav").stat().st_size, Path("a.wav").stat().st_mtime_ns
    monkeypatch.setattr(bulk_read, "_MTIME_WORD", bulk_read._MTIME_WORD if is_native else None)
    shrunk = MemoryStore(wav_bytes(voice[:500])[:-2])
    shrunk.size += 2
    cases = [
        (spooled(MemoryStore(wav_bytes(voice[:700]))), voice[:700].tolist()),
        (AudioSource("a.wav", 0, "file", size, time), voice[:500].tolist()),
        (AudioSource("a.wav", 0, "file", size, time - 1), None),
        (spooled(Spool(budget=0).record([encoded(voice, "FLAC")])), voice.tolist()),
        (AudioSource("cat a.wav |", 0, "command"), None),
        (spooled(MemoryStore(encoded(voice, "FLAC", "PCM_24"))), None),
        (spooled(MemoryStore(encoded(np.stack([voice, voice], 1), "FLAC"))), None),
        (spooled(MemoryStore(b"")), None),
        (spooled(shrunk), None),
    ]
    sources, expected = zip(*cases, strict=True)
    assert tuple(map(samples_of, read_small_files(sources, Arena()))) == expected


def test_many_spooled_files_can_be_stacked(voice):
    clips = [voice[i : 400 + 2 * i] for i in range(MIN_COLUMNAR_BATCH)]
    found = read_small_files([spooled(MemoryStore(wav_bytes(clip))) for clip in clips], Arena())
    assert sample_extents(found)[1].tolist() == list(map(len, clips))
    assert list(map(samples_of, found)) == [clip.tolist() for clip in clips]
