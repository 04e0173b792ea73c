"""From four jobs up, parts are made in processes of their own, which end with the run."""

import os
import signal
from pathlib import Path

import pytest

import featkit
from tests.stress.processes import Run, is_running
from tests.stress.tally import Tally
from tests.support.data_dirs import edit
from tests.support.files import assert_same, run, table_of, wait_until, write
from tests.support.parts import KEYS, drafts, make_list

COMMAND = "fbank", "--device=cpu", "--parts=3", "wav.scp", "out.JOB.ark", "out.scp"


@pytest.fixture(autouse=True)
def expected(voice):
    return {key: featkit.fbank(samples) for key, samples in make_list(voice).items()}


@pytest.mark.parametrize(
    ("jobs", "parts", "workers"), [(1, 4, 0), (3, 4, 0), (4, 1, 0), (4, 4, 4), (8, 2, 2)]
)
def test_workers_start_only_for_many_jobs_and_several_parts(jobs, parts, workers):
    write("wav.scp", "".join(f"{x} echo $PPID >> parents; cat audio/{x}.wav |\n" for x in KEYS))
    flags = {"parts": parts, "jobs": jobs, "device": "cpu", "allow_commands": True}
    featkit.extract_fbank("wav.scp", "out.JOB.ark", **flags)
    parents = set(map(int, Path("parents").read_text().split()))
    if workers:
        assert len(parents - {os.getpid()}) == len(parents) == workers
        assert not any(map(is_running, parents))
    else:
        assert parents == {os.getpid()}


def held_run():
    """A run whose last part waits for a command, with that command's process and its worker's."""
    gate = "test -d go || { echo $$ $PPID > ids; mv ids held; sleep 60; }; cat"
    edit("wav.scp", f"audio/{KEYS[-1]}.wav", f"{gate} audio/{KEYS[-1]}.wav |")
    started = Run(COMMAND, ".", jobs=4)
    needed = "held", ".featkit/out.1.record", ".featkit/out.2.record", ".out.3.ark.featkit-tmp"
    started.wait_until(lambda: all(map(os.path.exists, needed)))
    command, worker = map(int, Path("held").read_text().split())
    assert worker != started.process.pid
    return started, command, worker


def assert_the_next_run_finishes_it(expected):
    assert not Path("out.scp").exists()
    os.mkdir("go")
    assert "1 of 3 parts made" in run(*COMMAND).stderr and not drafts()
    assert_same(table_of("out.scp"), expected)


def test_a_killed_worker_is_one_clear_error(expected):
    started, command, worker = held_run()
    os.kill(worker, signal.SIGKILL)
    started.end(
        tally := Tally(""), {1}, "the process that was making part 3 was stopped by signal 9"
    )
    assert not tally.faults and not is_running(command) and not drafts(), started.said
    assert_the_next_run_finishes_it(expected)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_worker_or_command_outlives_a_run_that_is_stopped(expected, number):
    started, command, worker = held_run()
    started.process.send_signal(number)
    started.end(tally := Tally(""), {-number, 128 + number})
    assert not tally.faults, started.said
    wait_until(lambda: not (is_running(command) or is_running(worker)), 5)
    assert number == signal.SIGKILL or not drafts()  # After that, only the next run can clear them.
    assert_the_next_run_finishes_it(expected)


def test_a_warning_of_every_worker_is_said_once():
    assert run(*COMMAND, "--jobs=4", "--num-mel-bins=129").stderr.count("cover no FFT bin") == 1
