from pathlib import Path

import kaldiio
import pytest

from tests.support.files import assert_same, extract, refusal, run, wav_bytes, write
from tests.support.kaldi import kaldi


@pytest.fixture
def archive(clips):
    contents = b"".join(f"{key} ".encode() + wav_bytes(samples) for key, samples in clips.items())
    return Path(write("wav.ark", contents)).read_bytes()


@pytest.mark.parametrize("audio", ["ark:wav.ark", "wav.ark", "ark,s,cs:cat wav.ark |"])
@pytest.mark.parametrize("segments", [None, "segments"])
def test_an_archive_equals_its_files(archive, audio, segments):
    write("segments", "b spk2-utt1 0 1\na spk1-utt1 0.5 -1\nc spk2-utt1 0.3 0.6\n")
    assert_same(extract(audio, segments=segments), extract(segments=segments))


def test_an_archive_on_standard_input(archive):
    assert run("fbank", "ark:-", "-", input=archive).stdout == run("fbank", "wav.scp", "-").stdout


def test_offsets_into_kaldis_archive(clips):
    kaldi("wav-copy", "scp:wav.scp", "ark,scp:wav.ark,offsets.scp")
    assert_same(extract("offsets.scp"), extract())


def test_a_stale_offset_is_refused(archive):
    assert "no WAV file starts here" in refusal(write("stale.scp", "utt wav.ark:11\n"))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: data[:-5], "spk2-utt2 at byte"),
        (lambda data: data + b"spk3", "middle of a key"),
        (lambda data: data + data, "spk1-utt1 at byte 212264: the key comes twice"),
        (lambda data: b"", "is empty"),
        (lambda data: b"utt \0BFM \4\1\0\0\0" + bytes(9), "archive of audio"),
        (lambda data: b"x" * 10000, "no key"),
    ],
)
def test_a_damaged_archive_is_refused_even_when_skipping(archive, spoil, cause):
    assert cause in refusal(write("bad.ark", spoil(archive)), skip_bad="all")


def test_a_producer_that_fails_after_whole_entries_is_refused(archive):
    assert "exited with status 1" in refusal("ark:cat wav.ark; false |")


@pytest.mark.parametrize("form", ["wav", "flac"])
def test_audio_entries_as_espnet_writes_them(clips, form):
    table = {key: (16000, samples) for key, samples in clips.items()}
    arguments = {"write_function": "soundfile", "write_kwargs": {"format": form}}
    kaldiio.save_ark("audio.ark", table, scp="audio.scp", **arguments)
    expected = extract()
    assert_same(extract("audio.ark"), expected)
    assert_same(extract("audio.scp"), expected)
