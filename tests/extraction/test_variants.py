"""--speed and --channel each, and the lists that describe what was written."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile

import featkit
from featkit._audio.formats import FormatOpener
from tests.support.corpora import expected, with_lists
from tests.support.data_dirs import read_list
from tests.support.files import assert_same, extract, refusal, table_of, wav_bytes, write
from tests.support.oracles import program
from tests.support.tolerance import amplitude_error, assert_like_sox

SPEEDS = "0.9,1,1.1"
KEY = "spk1-utt1"


def sox_list(keys):
    """Without dither, which would hide any difference."""
    program("sox")
    command = "sox -D clips/{}.wav -t wav - speed {} |".format
    lines = (f"sp{x}-{key} {command(key, x)}\n" for key in keys for x in (0.9, 1.1))
    return write("sox.scp", "".join(lines))


def test_each_speed_gives_what_sox_gives(clips):
    table, theirs = extract(speed=SPEEDS), extract(sox_list(clips))
    assert list(table) == [f"{x}{key}" for key in clips for x in ("sp0.9-", "", "sp1.1-")]
    assert_same({key: table[key] for key in clips}, expected(clips))
    for key in theirs:
        assert_like_sox(table[key], theirs[key])


def test_segments_are_cut_from_the_changed_recording_and_say_where(clips):
    write("segments", f"a {KEY} 0.333 0.987\nb {KEY} 0.5 -1\nc {KEY} 0 0.2\n")
    table = extract(speed="0.9,1.1", segments="segments", write_segments="written")
    assert read_list("written")["sp0.9-a"] == f"sp0.9-{KEY} 0.37 1.1"
    theirs = extract(sox_list([KEY]), segments="written")
    assert list(theirs) == list(table)
    for key in theirs:
        assert_like_sox(table[key], theirs[key])


@pytest.mark.parametrize("form", ["-c 2", "-b 24", "-e float", "-e float -c 2"])
def test_slower_audio_has_the_floor_of_16_bits_whatever_it_is_read_from(clips, form):
    """Each form holds the same samples as the 16-bit mono file that sox changes."""
    subprocess.run([program("sox"), "-D", f"clips/{KEY}.wav", *form.split(), "a.wav"], check=True)
    ours = extract("a.wav", speed=0.9, channel="mix")["sp0.9-a"]
    theirs = extract(sox_list([KEY]))[f"sp0.9-{KEY}"]
    assert_like_sox(ours, theirs)
    assert abs(ours[:, -1].mean() - theirs[:, -1].mean()) < 0.1


def test_a_speed_does_not_clip_floats_beyond_full_scale():
    tone = 4 * np.sin(2 * np.pi * np.arange(16000) / 20)
    soundfile.write("tone.wav", tone, 16000, "FLOAT")
    soundfile.write("low.wav", 4 * np.sin(2 * np.pi * np.arange(20000) / 25), 16000, "FLOAT")
    slow, low = extract("tone.wav", speed=0.8)["sp0.8-tone"], extract("low.wav")["low"]
    assert amplitude_error(slow[2:-2], low[2:-2]) < 1e-3


def test_a_speed_moves_a_tone_by_its_factor():
    write("tone.wav", wav_bytes(8000 * np.sin(2 * np.pi * 1000 * np.arange(16000) / 16000)))
    write("high.wav", wav_bytes(8000 * np.sin(2 * np.pi * 1250 * np.arange(12800) / 16000)))
    fast, high = extract("tone.wav", speed=1.25)["sp1.25-tone"], extract("high.wav")["high"]
    assert fast.shape == high.shape
    assert amplitude_error(fast[2:-2], high[2:-2]) < 1e-3


@pytest.fixture
def stereo(voice):
    samples = np.stack([voice, voice[::-1]], 1)
    soundfile.write("two.flac", samples, 16000)
    write("one.wav", wav_bytes(voice))
    write("wav.scp", "two two.flac\none one.wav\n")
    return samples


def test_each_channel_gets_a_key(stereo):
    wanted = {
        "two-0": stereo[:, 0].copy(),
        "two-1": stereo[:, 1].copy(),
        "one-0": stereo[:, 0].copy(),
    }
    assert_same(extract(channel="each"), expected(wanted))
    write("segments", "a two 0 1\nb two 0 1 1\n")
    assert list(extract(channel="each", segments="segments", write_segments="s")) == [
        "a-0",
        "a-1",
        "b-1",
    ]
    assert read_list("s") == {"a-0": "two 0 1 0", "a-1": "two 0 1 1", "b-1": "two 0 1 1"}


def test_speeds_channels_and_pieces_combine_for_any_jobs_and_parts(stereo):
    options = {"speed": SPEEDS, "channel": "each", "chunk": 0.5, "dither": 1}
    table = extract(jobs=1, write_segments="segments", **options)
    assert {"sp0.9-two-1-0001", "one-0-0000"} <= table.keys()
    assert_same(extract(jobs=3, **options), table)
    featkit.extract_fbank(
        "wav.scp", "p.JOB.ark", "p.scp", parts=2, write_segments="again", **options
    )
    assert_same(table_of("p.scp"), table)
    assert Path("again").read_text() == Path("segments").read_text()
    assert read_list("segments")["sp0.9-two-1-0001"] == "sp0.9-two 0.5 1 1"
    alone = extract(write("one.scp", "two two.flac\n"), speed=1.1, channel=1)["sp1.1-two"]
    np.testing.assert_array_equal(extract(speed=SPEEDS, channel="each")["sp1.1-two-1"], alone)


def test_a_recording_is_decoded_once_for_all_its_copies(stereo, monkeypatch):
    reads, real = [], FormatOpener.open

    def counting(*arguments):
        audio = real(*arguments)
        read = audio.read
        audio.read = lambda first, stop, *more: (
            reads.append(stop - first),
            read(first, stop, *more),
        )[1]
        return audio

    monkeypatch.setattr(FormatOpener, "open", counting)
    write("segments", "a two 0 0.5\nb two 0.5 1\n")
    assert len(extract(speed=SPEEDS, channel="each", segments="segments")) == 12
    assert 16000 <= sum(reads) < 20000  # with a margin for the filter
    write("wav.scp", "two echo >> runs; cat two.flac |\n")
    extract(speed=SPEEDS, channel="each", segments="segments")
    assert Path("runs").read_text() == "\n"


def test_a_long_recording_gives_in_blocks_what_its_start_gives_whole(voice):
    samples = np.resize(voice, (5_000_000, 2))
    soundfile.write("long.flac", samples, 16000)
    soundfile.write("short.flac", samples[:2_000_000], 16000)
    long, short = (extract(name, speed=0.9, channel="each") for name in ("long.flac", "short.flac"))
    np.testing.assert_array_equal(long["sp0.9-long-1"][:13000], short["sp0.9-short-1"][:13000])


def test_the_lists_have_exactly_the_keys_that_were_written(clips):
    write("text", "".join(f"{key} said {key}\n" for key in clips))
    write("utt2spk", "".join(f"{key} {key[:4]}\n" for key in clips))
    os.remove("clips/spk1-utt2.wav")
    write("clips/spk2-utt1.wav", wav_bytes(clips[KEY][:420]))  # a frame, but not when faster
    table, texts, speakers = with_lists(
        "wav.scp", text="text", utt2spk="utt2spk", speed=SPEEDS, skip_bad=2
    )
    assert list(table) == list(texts) == list(speakers) and len(table) == 8
    assert (texts["sp0.9-spk2-utt1"], speakers["sp0.9-spk2-utt1"]) == (
        "said spk2-utt1",
        "sp0.9-spk2",
    )


def test_the_least_duration_is_that_of_each_copy(voice):
    write("a.wav", wav_bytes(voice[:16000]))
    assert list(extract("a.wav", speed=SPEEDS, min_duration=1.05)) == ["sp0.9-a"]


def test_statistics_by_speaker_follow_the_copies(clips, caplog):
    write("utt2spk", "".join(f"{key} {key[:4]}\n" for key in clips))
    featkit.compute_cmvn("wav.scp", "ark:cmvn.ark", utt2spk="utt2spk", speed=0.9)
    assert list(table_of("cmvn.ark")) == ["sp0.9-spk1", "sp0.9-spk2"] and not caplog.records


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"speed": "0.9,0.9"}, "different factors"),
        ({"speed": "0,9"}, "at least 0.5"),
        ({"speed": 0.9001}, "three decimals"),
        ({"chunk": 1, "write_text": "x"}, "would not fit the pieces"),
        ({"text": "wav.scp"}, "only for --write-text"),
        ({"write_cuts": "cuts.json"}, "x.jsonl.gz"),
    ],
)
def test_impossible_options_are_refused(clips, options, cause):
    assert cause in refusal(error=featkit.UsageError, **options)


def test_a_missing_text_and_a_key_that_could_clash_are_refused(clips):
    assert f"{KEY}: it has no text in wav.scp" in refusal(write_text="text")
    write("wav.scp", f"a clips/{KEY}.wav\nsp0.9-a clips/{KEY}.wav\n")
    assert "has the key of a copy at another speed" in refusal(speed=SPEEDS)
