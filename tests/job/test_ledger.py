from pathlib import Path

import pytest

import featkit
from tests.support.files import extract, refusal, run, wav_bytes, write


@pytest.fixture(autouse=True)
def _two_bad_in_ten(voice):
    """One is known to be bad before any work, and one only when it is read."""
    write("good.wav", wav_bytes(voice))
    write("cut.wav", wav_bytes(voice)[:9000])
    lines = [f"utt{i} good.wav\n" for i in range(8)]
    write("wav.scp", "".join([*lines[:4], "cut cut.wav\n", *lines[4:], "gone gone.wav\n"]))


@pytest.mark.parametrize("limit", [2, "2", "20%", "all"])
def test_a_limit_that_is_kept_lets_the_job_finish(limit):
    assert list(extract(skip_bad=limit, rejects="rejects")) == [f"utt{i}" for i in range(8)]
    reasons = dict(line.split("\t") for line in Path("rejects").read_text().splitlines())
    assert reasons.keys() == {"cut", "gone"}
    assert "truncated" in reasons["cut"] and "No such file" in reasons["gone"]


@pytest.mark.parametrize("limit", [1, "19.9%"])
def test_a_limit_that_is_passed_fails_the_job(limit):
    message = refusal(skip_bad=limit, rejects="rejects")
    assert "cut.wav" in message and "gone.wav" in message and "more than the 1" in message


def test_kaldis_p_flag_means_all_unless_there_is_a_limit():
    result = run("fbank", "scp,p:wav.scp", "out.ark")
    assert "8 utterances" in result.stderr and "2 skipped" in result.stderr
    assert (
        "skipping wav.scp:5: cut" in result.stderr and "skipping wav.scp:10: gone" in result.stderr
    )
    run("fbank", "--skip-bad=1", "scp,p:wav.scp", "out.ark", status=1)


def test_a_percentage_of_a_stream_is_judged_at_its_end(voice):
    entries = [b"short " + wav_bytes([0] * 9)] + [b"u%d " % i + wav_bytes(voice) for i in range(3)]
    write("wav.ark", b"".join(entries))
    assert len(extract("wav.ark", skip_bad="25%")) == 3
    assert "more than the 0" in refusal("wav.ark", skip_bad="24%")


def test_writing_nothing_is_always_a_failure():
    assert "No utterance is left" in refusal(write("bad.scp", "cut cut.wav\n"), skip_bad="all")
    assert "too short" in refusal("good.wav", min_duration=60)


@pytest.mark.parametrize("limit", ["some", "-1", "101%", "0.5", ""])
def test_a_limit_that_makes_no_sense_is_refused(limit):
    assert "--skip-bad must be" in refusal(error=featkit.UsageError, skip_bad=limit)


@pytest.mark.parametrize("option", ["min_duration", "min_segment_length"])
def test_filters_are_counted_and_listed_but_are_not_bad(option):
    write("segments", "long utt0 0 1\nshort utt0 0 0.09\ntiny utt0 0 0.01\n")
    options = {"segments": "segments", "rejects": "rejects", option: 0.1}
    summary = featkit.extract_fbank("wav.scp", "out.ark", **options)
    assert (summary.utterances, summary.filtered, summary.skipped) == (1, 2, 0)
    assert [line.split("\t")[0] for line in Path("rejects").read_text().splitlines()] == [
        "short",
        "tiny",
    ]


def test_many_skipped_utterances_are_all_named_only_when_verbose():
    write("wav.scp", "good good.wav\n" + "".join(f"u{i} gone.wav\n" for i in range(30)))
    assert run("fbank", "scp,p:wav.scp", "out.ark").stderr.count("gone.wav") == 20
    assert run("fbank", "--verbose=1", "scp,p:wav.scp", "out.ark").stderr.count("gone.wav") == 30
