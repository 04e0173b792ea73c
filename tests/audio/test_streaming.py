"""Long recordings that can only be decoded in order."""

import contextlib
import os
import random
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import featkit
from featkit._audio import decoding
from featkit._audio.recordings import RecordingOpener, RecordingUses
from featkit._audio.sources import AudioSource
from featkit._errors import JobError
from featkit._io.inputs import unguarded
from featkit._io.processes import ChildProcesses
from featkit._io.spool import Spool
from featkit._jit.arena import Arena
from tests.support.encoding import encode, load
from tests.support.files import assert_same, extract, write

SECONDS = 40
NAMES = ["a.mp3", "a.opus", "a.m4a", "a.webm"]


@pytest.fixture(scope="module")
def recordings(voice, tmp_path_factory):
    folder, samples = tmp_path_factory.mktemp("long"), np.resize(voice, SECONDS * 48000)
    return {name: encode(folder / name, samples, 48000) for name in NAMES}


@pytest.fixture
def decoded_samples(monkeypatch):
    """The length of each block that any decoder gives."""
    lengths, keep = [], decoding.DecodedAudio._append
    monkeypatch.setattr(
        decoding.DecodedAudio,
        "_append",
        lambda self, x: (lengths.append(len(x.samples)), keep(self, x)),
    )
    return lengths


@contextlib.contextmanager
def opening():
    with (
        ChildProcesses() as commands,
        contextlib.closing(RecordingOpener(commands, Spool(), RecordingUses(), 1)) as files,
    ):
        yield lambda name: files.open(AudioSource(str(name)).located(unguarded))


def write_segments(recordings, starts):
    lines = [
        f"{name}-{start} {name} {start} {start + 1.5}\n" for name in recordings for start in starts
    ]
    random.Random(0).shuffle(lines)
    write("segments", "".join(lines))


@pytest.mark.parametrize("name", NAMES)
def test_an_early_segment_costs_only_the_start(recordings, name, decoded_samples):
    write("wav.scp", f"rec {recordings[name]}\n")
    write_segments(["rec"], [1, 2])
    extract(segments="segments")
    assert 3.5 * 48000 <= sum(decoded_samples) < 6 * 48000


@pytest.mark.parametrize("name", NAMES)
def test_segments_are_cuts_of_the_whole_which_is_decoded_once(recordings, name, decoded_samples):
    whole = load(recordings[name])
    soundfile.write("whole.wav", whole, 48000, "FLOAT")
    write_segments(["rec"], np.arange(0, SECONDS - 1, 0.7).round(1))
    expected = extract(write("whole.scp", "rec whole.wav\n"), segments="segments")
    decoded_samples.clear()
    write("wav.scp", f"rec {recordings[name]}\n")
    assert_same(extract(segments="segments", jobs=4), expected)
    assert sum(decoded_samples) == len(whole)


@pytest.mark.parametrize("jobs", [1, 4])
def test_only_segments_after_the_damage_fail_whatever_their_order(recordings, jobs):
    contents = bytearray(recordings["a.m4a"].read_bytes())
    write_segments(["rec"], range(0, SECONDS - 2, 3))
    write("wav.scp", f"rec {write('a.m4a', contents)}\n")
    sound = extract(segments="segments")
    contents[len(contents) // 2 : len(contents) // 2 + 999] = bytes(999)  # at about 20 s
    write("a.m4a", contents)
    early = {key: matrix for key, matrix in sound.items() if int(key[4:]) < 20}
    assert_same(extract(segments="segments", jobs=jobs, skip_bad="all"), early)


def test_a_warning_is_given_only_when_its_position_is_reached(voice):
    encode("a.mkv", voice, retime=lambda time: time + (time > 1))
    with opening() as open_file:
        audio = open_file("a.mkv")
        audio.decode_up_to(10**9)
        assert audio.reach(8000) == 8000 and not audio.remark
        assert audio.reach(24000) == 24000 and "timestamps skip" in audio.remark


def test_an_interruption_is_not_taken_for_the_end():
    def blocks():
        yield decoding.DecodedBlock(np.zeros((9, 1), np.float32), 16000, "")
        raise KeyboardInterrupt

    audio = decoding.OpenDecoders(Spool()).start(blocks())
    with pytest.raises(KeyboardInterrupt):
        audio.reach()
    with pytest.raises(featkit.DataError, match="interrupted"):
        audio.reach()


@pytest.mark.parametrize("name", ["a.mp3", "a.m4a"])
def test_many_open_recordings_hold_few_descriptors(voice, name, decoded_samples):
    samples = np.resize(voice, (6 * 48000, 2))
    count = len(load(encode(name, samples, 48000), channel=0))
    decoded_samples.clear()
    limits, before = resource.getrlimit(resource.RLIMIT_NOFILE), len(os.listdir("/dev/fd"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 40, limits[1]))
    try:
        with opening() as open_file:
            waiting = [open_file(name) for _ in range(60)]
            assert [audio.reach() for audio in waiting] == [count] * 60
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert sum(decoded_samples) == 60 * count


@pytest.mark.parametrize("name", NAMES)
def test_a_recording_that_is_dropped_closes_its_decoder(recordings, name):
    load(recordings[name], end=1)
    before = os.listdir("/dev/fd")
    load(recordings[name], end=1)
    assert len(os.listdir("/dev/fd")) == len(before)


@pytest.mark.parametrize("name", ["a.wav", "a.opus", "a.m4a", "a.aiff"])
@pytest.mark.parametrize("replace", [shutil.copyfile, os.rename])
def test_a_recording_replaced_between_two_segments_is_refused(recordings, voice, name, replace):
    """Or it is read to its end, if its old bytes are still open."""
    if name in recordings:
        shutil.copy(recordings[name], name)
    else:
        soundfile.write(name, np.resize(voice, SECONDS * 48000), 48000, "PCM_24")
    os.utime(name, (0, 0))
    Path("other").write_bytes(bytes(os.path.getsize(name)))
    expected = load(name)
    with opening() as open_file:
        audio = open_file(name)
        audio.read(0, audio.reach(9), 0, Arena())
        replace("other", name)
        try:
            rest = audio.read(9, audio.reach(), 0, Arena())
        except JobError as error:
            assert "changed while" in error.message
        else:
            assert replace is os.rename and np.array_equal(rest, expected[9:])
