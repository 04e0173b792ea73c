"""The short cut of a run with nothing to do. The oracle is the same run without the cache."""

import json
import logging
import os
import shutil
import zlib
from dataclasses import replace
from pathlib import Path

import pytest

import featkit
from tests.support.data_dirs import edit, make_data_dir
from tests.support.files import ROOT, wav_bytes, write

DATA = Path("data/train")
JOINED = DATA / "data/.featkit/raw_fbank_train.joined"
MARK = 123_456  # frames, which only a summary from the record can have


def sealed(fields, version=1):
    body = json.dumps(fields, separators=(",", ":")).encode() + b"\n"
    return b"featkit-joined %d %08x\n%s" % (version, zlib.crc32(body), body)


def fields_of(path):
    return json.loads(Path(path).read_bytes().partition(b"\n")[2])


def extract(**flags):
    flags = {"config": os.path.abspath("my.conf"), "allow_commands": True, "jobs": 1} | flags
    return featkit.extract_data_dir(flags.pop("data_dir", DATA), **flags)


@pytest.fixture
def marked():
    """A finished directory, whose record is changed so that its use shows. Gives the fields."""
    make_data_dir(recordings=6, segments=2)
    edit(DATA / "wav.scp", "audio/a-001.wav", "cat audio/a-001.wav |")
    write(DATA / "spk2gender", "a f\nb m\nc f\n")
    write(DATA / "spk2warp", "a 1.0\nb 0.9\nc 1.0\n")
    write("my.conf", "--num-mel-bins=40\n--dither=0\n")
    extract(parts=2)
    (fields := fields_of(JOINED))["summary"]["frames"] = MARK
    write(JOINED, sealed(fields))
    assert extract().frames == MARK
    return fields


def is_noticed(**flags):
    try:
        return extract(**flags).frames != MARK
    except featkit.FeatkitError:  # The short cut refuses nothing.
        return True


def rewrite(path):
    """At the same size and in place, and with its old time, as `cp -p` or `rsync -t` leave it."""
    status, data = os.stat(path), Path(path).read_bytes()
    while os.stat(path).st_ctime_ns == status.st_ctime_ns:  # The clock of files is coarse.
        write(path, data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


LISTS = ["wav.scp", "segments", "utt2spk", "spk2utt", "text", "spk2gender", "spk2warp"]
OUTPUTS = [
    *("feats.scp", "cmvn.scp", "utt2dur", "utt2num_frames", "feats_shape", "feats_dim"),
    *("feats_type", "frame_shift", "global_cmvn.stats", "conf/fbank.conf"),
    *("data/cmvn_fbank_train.ark", "data/raw_fbank_train.2.ark"),
    *("data/.featkit/raw_fbank_train.1.record", "data/.featkit/raw_fbank_train.2.stats"),
]
FILES = [*(f"{DATA}/{x}" for x in LISTS + OUTPUTS), "audio/c-005.wav", "audio/a-001.wav", "my.conf"]


@pytest.mark.parametrize("change", [rewrite, os.remove])
@pytest.mark.parametrize("path", FILES)
def test_a_change_to_any_file_that_was_read_or_written_is_noticed(marked, path, change):
    change(path)
    assert is_noticed()


@pytest.mark.parametrize("name", ["utt2warp", "reco2dur", "utt2lang", "utt2uniq"])
def test_a_new_list_is_noticed(marked, name):
    write(DATA / name, "a-000-00 1\n")
    assert is_noticed()


@pytest.mark.parametrize(
    "flags",
    [
        {"low_freq": 30},
        {"compress": True},
        {"dtype": "float64"},
        {"min_duration": 0.1},
        {"parts": 3},
        {"parts": 2, "part": 1},
        {"config": ()},
        {"preset": "lhotse"},
        {"features": "mfcc"},
        {"feat_dir": "elsewhere"},
        {"fix_data_dir": True},
        {"allow_commands": False},
        {"rejects": "rejects"},
    ],
    ids=str,
)
def test_other_flags_bypass_the_cache(marked, flags):
    assert is_noticed(**flags)


def test_another_working_folder_is_noticed(marked, monkeypatch):
    flags = {"data_dir": DATA.resolve(), "config": os.path.abspath("my.conf")}
    extract(**flags)
    shutil.copytree("audio", "elsewhere/audio", copy_function=shutil.copy)
    monkeypatch.chdir("elsewhere")
    assert extract(**flags).parts_made == 2


def test_a_new_version_of_featkit_is_noticed(marked, monkeypatch):
    monkeypatch.setattr("featkit._parts.up_to_date.VERSION", "99.0")
    assert is_noticed()


def test_a_commands_file_that_was_not_there_is_noticed_when_it_comes():
    make_data_dir(recordings=3)
    command = "cat better.wav 2>/dev/null || cat audio/a-000.wav |"
    edit(DATA / "wav.scp", "audio/a-000.wav", command)
    extract(config=())
    shutil.copy("audio/b-001.wav", "better.wav")
    assert extract(config=()).parts_made == 1


def test_the_cache_holds_for_another_number_of_jobs(marked):
    summary = extract(jobs=5, parts=2)
    assert (summary.frames, summary.jobs, summary.parts_made) == (MARK, 5, 0)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda fields: b"",
        lambda fields: sealed(fields)[:-9],
        lambda fields: sealed(fields).replace(b"123456", b"123457"),
        lambda fields: sealed(fields, version=2),
        lambda fields: sealed([]),
        lambda fields: sealed(fields | {"paths": 1}),
        lambda fields: sealed(fields | {"summary": fields["summary"] | {"novel": 1}}),
        lambda fields: sealed({name: fields[name] for name in ("asked", "paths", "stamps")}),
    ],
)
def test_a_damaged_or_later_record_is_ignored_and_written_again(marked, spoil):
    write(JOINED, spoil(marked))
    summary = extract()
    assert (summary.frames, summary.parts_made) == (12 * 48, 0)
    assert fields_of(JOINED)["summary"]["frames"] == 12 * 48


ODDITIES = {
    "none": ({}, lambda: None),
    "mixed rates": ({}, lambda: write("audio/a-000.wav", wav_bytes([1, 5] * 4000, 8000))),
    "empty filters": ({"num_mel_bins": 129}, lambda: None),
    "filtered": ({"min_duration": 0.515}, lambda: None),
    "filtered and fixed": ({"min_duration": 0.515, "fix_data_dir": True}, lambda: None),
    "trimmed": ({"fix_data_dir": True}, lambda: edit(DATA / "text", "a-000 SOME WORDS\n", "")),
    "skipped": ({"skip_bad": 1}, lambda: os.truncate("audio/a-000.wav", 999)),
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_the_summary_and_the_warnings_are_the_same_without_the_cache(caplog, oddity):
    def summary_and_log():
        caplog.clear()
        with caplog.at_level(logging.INFO, "featkit"):
            return replace(extract(config=(), **flags), elapsed_seconds=0), caplog.messages

    make_data_dir(recordings=6)
    flags, make_odd = ODDITIES[oddity]
    make_odd()
    summary_and_log()
    if not JOINED.exists():  # New lists may give another plan, so that run left no record.
        summary_and_log()
    assert JOINED.exists() == (oddity != "skipped")
    quick = summary_and_log()
    JOINED.unlink(missing_ok=True)
    assert quick == summary_and_log()


def test_a_run_that_stops_before_the_old_parts_are_gone_is_finished_by_the_next():
    make_data_dir(recordings=6)
    featkit.extract_data_dir(DATA, parts=3)
    (surplus := DATA / "data/raw_fbank_train.3.ark").rename("aside")
    surplus.mkdir()  # It cannot be unlinked.
    with pytest.raises(featkit.DataError, match=surplus.name):
        featkit.extract_data_dir(DATA, parts=2)
    surplus.rmdir()
    os.rename("aside", surplus)
    assert featkit.extract_data_dir(DATA, parts=2).parts_made == 0
    assert not surplus.exists()


def test_a_record_of_version_1_is_opened(marked):
    stored = ROOT / "tests/data/joined-v1/raw_fbank_train.joined"
    fields = fields_of(stored)
    assert sealed(fields) == stored.read_bytes()
    write(JOINED, stored.read_bytes())
    assert extract().utterances == 12  # It tells of another place, so it is passed over.

    # What ties a record to its machine cannot be stored, and is taken from a fresh one.
    fresh = fields_of(JOINED)
    write(JOINED, sealed(fields | {name: fresh[name] for name in ("asked", "paths", "stamps")}))
    summary = extract()
    assert (summary.utterances, summary.frames, summary.parts, summary.parts_made) == (3, 147, 2, 0)
