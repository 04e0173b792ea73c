"""A small run finds nothing, and each check can fail."""

import itertools
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.stress import corpus, processes
from tests.stress.jobs import Job
from tests.stress.processes import Run
from tests.stress.settings import Settings
from tests.stress.tally import OTHER, PROCESS, TORN, TRACEBACK, WRONG, Tally
from tests.support.files import ROOT


@pytest.mark.slow
def test_a_small_run_finds_nothing():
    campaigns = "kills", "steps", "disk", "files", "pipes", "limits"
    command = [sys.executable, "-m", "tests.stress", *campaigns, "--share=0.02", "--recipes=fbank"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = [line.split(" | ") for line in result.stdout.splitlines()[2:]]
    assert [(int(row[1]) > 0, row[2:7]) for row in rows] == [(True, ["0"] * 5)] * len(campaigns)
    jobs = {int(count) for row in rows for count in row[7].split(", ")}
    assert min(jobs) < 4 and max(jobs) >= 8


def test_job_counts_follow_the_seed_and_each_round_has_them_all():
    def draw(seed):
        return [*itertools.islice(Settings(SimpleNamespace(seed=seed), None).job_counts("a"), 12)]

    assert draw(1) == draw(1) != draw(2)
    assert [sorted(draw(1)[start:][:4]) for start in (0, 4, 8)] == [[1, 3, 8, 32]] * 3


def test_the_job_count_reaches_the_command(clips):
    run = Run(["fbank", "wav.scp", "out.ark"], ".", jobs=10**6).end(Tally(""), {2})
    assert run.status == 2 and "--jobs" in run.said


def test_spoiled_outputs_are_seen(tmp_path):
    corpus.build(tmp_path / "corpus", 1)
    job = Job("convert", tmp_path)
    new, run = Path("work/out.ark").read_bytes(), job.start(3).end(Tally(""), {0})

    def faults(status, name, contents):
        job.restore()
        Path("work", name).write_bytes(contents)
        run.status, tally = status, Tally("")
        job.judge(run, tally)
        return set(tally.faults)

    assert faults(1, "out.ark", new) == {TORN}  # beside the old index
    assert faults(1, "out.ark", new[:-1]) == {TORN}
    assert faults(0, "out.ark", new) == {WRONG}
    assert faults(1, ".out.ark.featkit-tmp", b"") == {OTHER}
    assert faults(-signal.SIGKILL, ".out.ark.featkit-tmp", b"") == set()


@pytest.mark.parametrize(
    ("prelude", "fault"),
    [
        ("import click; click.group = None", TRACEBACK),
        ("import os; os.system('sleep 60 &'); os._exit(0)", PROCESS),
        ("import os; os._exit(3)", OTHER),
    ],
)
def test_a_bad_ending_is_seen(monkeypatch, prelude, fault):
    monkeypatch.setattr(processes, "_SECONDS_FOR_CHILDREN", 0.1)
    Run(["--version"], ".", prelude=prelude).end(tally := Tally(""), {0})
    assert tally.faults == {fault: 1}
