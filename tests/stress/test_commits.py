"""Commits outlast failed calls and power cuts, and the campaigns see it if they do not."""

import random

import pytest

from tests.stress import commits, corpus
from tests.stress.jobs import Job
from tests.stress.tally import TORN, WRONG, Tally

pytestmark = [pytest.mark.slow, pytest.mark.only_with("linux")]  # for /proc

SKIP_FOLDERS = "from featkit._io.disk import Disk; Disk.sync_path = lambda *_: None"
SKIP_BARRIER = """
from featkit._io.disk import Disk
Disk.remove = lambda _, path: os.unlink(path)
"""
HIDE_FAILURE = """
def quiet(descriptor, fsync=os.fsync):
    try:
        fsync(descriptor)
    except OSError:
        pass
os.fsync = quiet
"""


@pytest.fixture
def job_of(tmp_path):
    corpus.build(tmp_path / "corpus", 4)  # so that no part is empty
    return lambda name: Job(name, tmp_path.resolve())


def cut(job, *flags, **how):
    commits.cut_power(job, 1, tally := Tally(""), random.Random(0), *flags, **how)
    return tally


@pytest.mark.parametrize("name", ["fbank-parts", "convert-npy", "data-dir", "data-dir-storage"])
def test_no_power_cut_tears_an_output(job_of, name):
    job = job_of(name)
    for tally in (cut(job), cut(job, as_on_nfs=True)):
        assert not tally.faults and tally.seen["old"] and tally.seen["new"]


def test_each_missing_sync_is_seen(job_of):
    job = job_of("convert")
    assert cut(job, "--no-sync").faults == {TORN: 1}
    assert cut(job, planted=SKIP_FOLDERS).faults in ({TORN: 1}, {WRONG: 1})
    # With no list, whose sync would cover the removal of the index too.
    assert not cut(job, "--write-num-frames=").faults
    assert cut(job, "--write-num-frames=", planted=SKIP_BARRIER).faults == {TORN: 1}


def test_a_failed_call_is_reported_and_one_that_is_hidden_is_seen(job_of):
    job, tally = job_of("convert"), Tally("")
    calls = commits.calls_of(job, 1, tally, as_on_nfs=False)
    for failing in [("fsync .out.ark.featkit-tmp", 1), ("replace .out.ark.featkit-tmp", 1)]:
        assert failing in calls
        commits.fail_call(job, 1, tally, failing)
    assert not tally.faults and tally.seen == {"old": 1, "with no index": 1}
    commits.fail_call(job, 1, tally, ("fsync .", 1), planted=HIDE_FAILURE)
    assert tally.faults == {WRONG: 1}


def test_a_folder_that_cannot_be_looked_into_is_not_taken_for_empty(job_of):
    job, tally = job_of("fbank-parts"), Tally("")
    calls = commits.calls_of(job, 1, tally, as_on_nfs=False)
    looks = [x for x in calls if x[0] in ("stat .featkit", "listdir .featkit")]
    for failing in looks:
        commits.fail_call(job, 1, tally, failing)
    assert looks and not tally.faults
