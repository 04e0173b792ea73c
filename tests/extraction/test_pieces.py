"""`--chunk`."""

import os
from pathlib import Path

import numpy as np
import pytest
import soundfile

import featkit
from tests.support.data_dirs import make_data_dir
from tests.support.files import (
    assert_same,
    extract,
    refusal,
    refused,
    run,
    table_of,
    wav_bytes,
    write,
)
from tests.support.long import speech_of

WHISPER = {"preset": "whisper", "pad_to": 1}


@pytest.fixture
def audio(voice):
    """The tail of c is too short for a frame."""
    counts = {"b": 40_000, "a-0001": 16_000, "c": 32_100, "a": 17_000, "d": 100}
    samples = {key: speech_of(voice, count) for key, count in counts.items()}
    for key, own in samples.items():
        soundfile.write(f"{key}.flac" if key == "c" else f"{key}.wav", own, 16000)
    write("wav.scp", "b cat b.wav |\na-0001 a-0001.wav\nc c.flac\na a.wav\nd d.wav\n")
    return samples


def pieces(audio, size=16000, rate=16000):
    return {
        f"{key}-{start // size:04d}": featkit.fbank(samples[start : start + size], rate, **WHISPER)
        for key, samples in audio.items()
        for start in range(0, len(samples), size)
        if not start or len(samples) - start >= 160
    }


def test_audio_past_the_window_is_bad_and_the_message_names_the_flag(audio):
    message = refusal(**WHISPER)
    assert "wav.scp:1: b" in message and "is 2.5 s long" in message and "--chunk 1" in message
    assert list(extract(skip_bad=3, **WHISPER)) == ["a-0001", "d"]


@pytest.mark.parametrize("jobs", [1, 3])
def test_each_piece_is_an_utterance_and_a_short_tail_is_filtered(audio, jobs):
    calls = []
    flags = {"rejects": "rejects", "allow_commands": True, "progress": lambda *x: calls.append(x)}
    summary = featkit.extract_fbank("wav.scp", "out.ark", chunk=1, jobs=jobs, **flags, **WHISPER)
    assert_same(table_of("out.ark"), pieces(audio))
    assert (summary.utterances, summary.filtered, calls[-1]) == (9, 1, (5, 5))
    assert Path("rejects").read_text().startswith("c-0002\tthe last 100 samples of c")


def test_pieces_of_segments_of_a_stream_and_at_another_rate(voice):
    samples = speech_of(voice, 150_000)
    write("wav.ark", b"rec " + wav_bytes(samples, 44100))
    flags = {"chunk": 1} | WHISPER
    assert_same(extract("ark:cat wav.ark |", **flags), pieces({"rec": samples}, 44100, 44100))
    write("segments", "late rec 2 -1\nearly rec 0.5 1.75\n")
    cuts = {"late": samples[88200:], "early": samples[22050:77175]}
    assert_same(extract("wav.ark", segments="segments", **flags), pieces(cuts, 44100, 44100))


def test_short_pieces_can_be_filtered(audio):
    assert list(extract("a.wav", chunk=1, min_duration=0.1)) == ["a-0000"]


def test_a_command_runs_once(audio):
    write("wav.scp", "b echo >> count; cat b.wav |\n")
    assert len(extract(chunk=0.25)) == 10 and Path("count").read_text() == "\n"


@pytest.mark.parametrize("jobs", [1, 4])
def test_parts_keep_the_order_and_try_again_what_failed(audio, jobs):
    def make():
        flags = {"parts": 3, "chunk": 1, "jobs": jobs, "skip_bad": 1, "allow_commands": True}
        return featkit.extract_fbank("wav.scp", "out.JOB.ark", "out.scp", **flags, **WHISPER)

    write("wav.scp", Path("wav.scp").read_text().replace("cat b.wav", "test -d up && cat b.wav"))
    assert make().skipped == 1 and make().parts_made == 0
    os.mkdir("up")
    assert make().parts_made == 1
    assert_same(table_of("out.scp"), pieces(audio))


def test_a_bad_piece_is_named_and_the_others_are_kept(voice):
    samples = speech_of(voice, 48000) / np.float32(32768)
    samples[20000] = np.nan
    soundfile.write("rec.wav", samples, 16000, "FLOAT")
    assert "rec-0001: rec.wav: its samples include NaN" in refusal("rec.wav", chunk=1)
    assert list(extract("rec.wav", chunk=1, skip_bad=1)) == ["rec-0000", "rec-0002"]


def test_what_cannot_work_is_refused(clips):
    assert "too few for a frame" in refusal(chunk=0.001)
    said = run("fbank", "--preset=whisper", "--chunk=31", "wav.scp", "out.ark", status=2).stderr
    assert "longer than the window of 30 s" in said
    make_data_dir("data")
    assert "--chunk" in refused(featkit.extract_data_dir, "data", chunk=1, error=featkit.UsageError)
