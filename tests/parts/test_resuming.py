"""Which parts a run makes, alone and beside other runs."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import featkit
from featkit._audio.segments import Segment
from featkit._audio.sources import AudioSource
from featkit._corpus.utterances import Utterance
from featkit._parts.plan import Timeline
from tests.support.data_dirs import assert_valid, edit, make_data_dir, stored_bytes
from tests.support.files import FEATKIT, bash, run, wait_until, write

EDITS = {
    "nothing": (0, lambda: None),
    "a transcript": (0, lambda: edit("data/train/text", "WORDS", "MORE WORDS")),
    "a speaker": (0, lambda: edit("data/train/utt2spk", "b-004-00 b", "b-004-00 a")),
    "a lost index": (0, lambda: os.remove("data/train/utt2dur")),
    "a time": (1, lambda: edit("data/train/segments", "b-005 0.5 1.0", "b-005 0.5 0.99")),
    "a file": (1, lambda: shutil.copy("audio/a-000.wav", "audio/c-009.wav")),
    "a command's file": (1, lambda: shutil.copy("audio/a-000.wav", "audio/a-001.wav")),
    "a lost archive": (1, lambda: os.remove("data/train/data/raw_fbank_train.2.ark")),
    "a changed archive": (1, lambda: os.truncate("data/train/data/raw_fbank_train.2.ark", 99)),
    "a damaged record": (1, lambda: edit(record_path(3), '"frames":[48', '"frames":[47')),
    "a warp": (3, lambda: write("data/train/spk2warp", "a 1\nb 0.9\nc 1\n")),
}


def record_path(number):
    return Path(f"data/train/data/.featkit/raw_fbank_train.{number}.record")


def from_scratch(data, **options):
    shutil.rmtree(data / "data")
    featkit.extract_data_dir(data, allow_commands=True, **options)
    return stored_bytes(data)


def start(*flags):
    command = [FEATKIT, "fbank", "--data-dir=data/train", *flags]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


@pytest.mark.parametrize("change", EDITS)
def test_a_second_run_makes_only_the_parts_that_a_change_touches(change):
    data, (expected, make_change) = make_data_dir(segments=2), EDITS[change]
    edit(data / "wav.scp", "audio/a-001.wav", "cat 'audio/a-001.wav' |")
    assert featkit.extract_data_dir(data, parts=3, allow_commands=True).parts_made == 3
    make_change()
    assert featkit.extract_data_dir(data, allow_commands=True).parts_made == expected
    assert stored_bytes(data) == from_scratch(data)


@pytest.mark.parametrize("option", [{"low_freq": 21}, {"compress": True}, {"min_duration": 0.55}])
def test_a_changed_option_makes_every_part_again(option):
    data = make_data_dir()
    featkit.extract_data_dir(data, parts=3)
    assert featkit.extract_data_dir(data, **option).parts_made == 3
    assert stored_bytes(data) == from_scratch(data, **option)


def test_a_run_with_nothing_to_do_touches_nothing_but_an_index_older_than_its_inputs():
    data = make_data_dir()
    featkit.extract_data_dir(data)

    def touched():
        before = {path: path.stat().st_mtime_ns for path in data.rglob("*") if path.is_file()}
        featkit.extract_data_dir(data)
        return sorted(path.name for path, time in before.items() if path.stat().st_mtime_ns != time)

    assert touched() == [] and not (data / ".backup").exists()
    os.utime(data / "feats.scp", (1, 1))
    assert touched() == ["feats.scp", "raw_fbank_train.joined"]


def test_no_index_is_left_pointing_into_a_replaced_archive():
    data = make_data_dir()
    featkit.extract_data_dir(data, parts=2)
    featkit.extract_data_dir(data, parts=2, part=2, num_mel_bins=40, feat_dir="elsewhere")
    assert (data / "feats.scp").exists()
    said = run("fbank", "--data-dir", data, "--parts=2", "--part=2", "--num-mel-bins=40").stderr
    assert "train.2.ark: the last run had another --num-mel-bins (80, now 40)" in said
    assert not (data / "feats.scp").exists() and (data / ".backup/feats.scp").exists()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"low_freq": 40},
            "train.1.ark and 1 more: the last run had another --low-freq (20, now 40)",
        ),
        ({"compress": True}, "another --compress (false, now true)"),
        ({"features": "mfcc"}, "raw_fbank_train.1.ark, and this run has mfcc"),
        ({"feat_dir": "elsewhere"}, "feats.scp: it lists fbank features"),
    ],
)
def test_a_run_says_once_which_features_it_replaces_and_why(caplog, options, words):
    data = make_data_dir(recordings=3)
    for own in ({}, options, options):
        featkit.extract_data_dir(data, parts=2, **own)
    [said] = caplog.messages
    assert said.startswith("replacing") and words in said


@pytest.mark.parametrize("jobs", [1, 8])
def test_a_full_disk_leaves_the_old_features_indexed(jobs):
    data = make_data_dir()
    featkit.extract_data_dir(data)
    before = stored_bytes(data)
    result = bash(f"ulimit -f 100; featkit fbank --data-dir {data} --jobs {jobs} --low-freq 40")
    assert result.returncode == 1 and b"cannot write" in result.stderr
    assert stored_bytes(data) == before


def test_a_failed_command_is_tried_again_and_its_part_made_again_if_it_works():
    data, flags = make_data_dir(), {"allow_commands": True, "parts": 3, "skip_bad": 1}
    edit(data / "wav.scp", "audio/b-005.wav", "test -d mended && cat audio/b-005.wav |")
    assert featkit.extract_data_dir(data, **flags).skipped == 1
    assert featkit.extract_data_dir(data, **flags).parts_made == 0
    os.mkdir("mended")
    summary = featkit.extract_data_dir(data, **flags)
    assert (summary.parts_made, summary.utterances) == (1, 12)


def test_a_killed_run_is_finished_by_the_next():
    data = make_data_dir()
    edit(data / "wav.scp", "audio/c-011.wav", "test -d go || sleep 60; cat audio/c-011.wav |")
    with start("--parts=3", "--jobs=1") as child:
        wait_until(Path("data/train/data/.raw_fbank_train.3.ark.featkit-tmp").exists)
        child.kill()
    assert not (data / "feats.scp").exists()
    os.mkdir("go")
    assert "1 of 3 parts made" in run("fbank", "--data-dir", data).stderr
    assert not list(data.rglob("*featkit-tmp"))
    assert stored_bytes(data) == from_scratch(data)


def test_parts_run_side_by_side_and_empty_ones_succeed():
    data = make_data_dir(recordings=3, segments=2)
    children = [start("--parts=5", f"--part={part}") for part in range(1, 6)]
    said = [child.communicate()[1] for child in children]
    assert [child.returncode for child in children] == [0] * 5
    assert sum("fbank: 0 utterances" in text for text in said) == 2
    assert all("on cpu with 1 job" in text for text in said) and not (data / "feats.scp").exists()
    assert "0 of 5 parts made" in run("fbank", "--data-dir", data).stderr
    assert_valid(data)


def test_two_runs_that_meet_on_a_part_both_end_with_it_whole():
    data = make_data_dir()
    gate = "mkdir held; until test -d go; do sleep 0.02; done; cat audio/a-001.wav |"
    edit(data / "wav.scp", "audio/a-001.wav", gate)
    with start("--parts=2") as first:
        wait_until(Path("held").exists)
        with start("--parts=2") as second:
            assert any("waiting for it" in line for line in second.stderr)
            os.mkdir("go")
            assert second.communicate() and first.communicate()
    assert (first.returncode, second.returncode) == (0, 0)
    assert stored_bytes(data) == from_scratch(data)


def cut_from(lengths):
    return [
        Utterance(f"{i}-{j}", AudioSource(""), Segment(f"{i}-{j}", f"rec{i}", 0, seconds, None, 0))
        for i, own in enumerate(lengths)
        for j, seconds in enumerate(own)
    ]


def split(utterances, parts):
    numbers, groups = (
        Timeline(utterances, sort_by_name=True).split(parts),
        [[] for _ in range(parts)],
    )
    for utterance in utterances:
        groups[numbers[utterance.recording] - 1].append(utterance)
    return groups


@given(
    st.lists(st.lists(st.floats(0.01, 1e4), min_size=1, max_size=3), max_size=40),
    st.integers(1, 50),
)
def test_every_recording_is_whole_in_exactly_one_part_whatever_the_order(lengths, parts):
    utterances = cut_from(lengths)
    groups = split(utterances, parts)
    assert len(groups) == parts
    assert sorted(x.key for group in groups for x in group) == sorted(x.key for x in utterances)
    assert sum(len({x.recording for x in group}) for group in groups) == len(lengths)
    backwards = split(utterances[::-1], parts)
    assert [set(group) for group in backwards] == [set(group) for group in groups]


def test_parts_are_even_and_a_removed_line_seldom_moves_their_ends():
    utterances = cut_from([[10]] * 2000)
    groups = split(utterances, 10)
    assert all(150 <= len(group) <= 250 for group in groups)
    changed = [
        sum(map(list.__ne__, groups, split(utterances[:i] + utterances[i + 1 :], 10)))
        for i in range(0, 2000, 100)
    ]
    assert sum(changed) <= 1.5 * len(changed)
