"""The time limit on a command, and the end of its descendants."""

import errno
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import featkit
from featkit._io.processes import ChildProcesses, CommandFailed, shell_arguments
from tests.stress.processes import is_running
from tests.support.files import FEATKIT, refused, store, table_of, wait_until, write

SLEEPER = "sh -c 'echo $$ > pid; exec sleep 300'"
needs_linux = pytest.mark.only_with("linux")  # for /proc and the timeout program


def output(commands, command, **options):
    with commands.output_of(shell_arguments(command), "it", **options) as pipe:
        return pipe.read()


def sleeper():
    """The file is read once, since the next command may empty it at any time."""
    return int(wait_until(lambda: Path("pid").exists() and Path("pid").read_text()))


@pytest.mark.parametrize(
    "command",
    [
        f"{SLEEPER} | cat",
        f"{SLEEPER} &",
        f"exec >&-; {SLEEPER}",
        f"{SLEEPER} & while :; do echo; sleep 0.05; done",
        pytest.param(f"timeout 300 {SLEEPER} &", marks=needs_linux),
    ],
)
def test_a_timeout_kills_the_command_and_its_descendants_but_no_other_command(command):
    with ChildProcesses(timeout=0.5) as commands:
        with commands.output_of(
            shell_arguments("sleep 1; echo other"), "other", stream=True
        ) as other:
            with pytest.raises(CommandFailed, match=r"ran for more than 0\.5 s.*command_timeout"):
                output(commands, command)
            wait_until(lambda: not is_running(sleeper()))
            time.sleep(0.5)
            assert other.read() == b"other\n"
        assert output(commands, "echo next") == b"next\n"


def test_a_failed_commands_descendants_are_killed_even_if_the_job_succeeds():
    with ChildProcesses() as commands:
        with pytest.raises(CommandFailed):
            output(commands, f"{SLEEPER} > /dev/null & false")
        assert is_running(sleeper())
    wait_until(lambda: not is_running(sleeper()))


def test_time_that_a_command_waits_for_featkit_does_not_count_against_its_timeout():
    with (
        ChildProcesses(timeout=0.5) as commands,
        commands.output_of(shell_arguments("head -c 1000000 /dev/zero"), "it") as pipe,
    ):
        time.sleep(0.8)
        assert len(pipe.read()) == 1_000_000


def test_a_streams_timeout_applies_to_its_pauses_and_not_its_length():
    with ChildProcesses(timeout=0.7) as commands:
        dripping = "for i in 1 2 3 4 5 6 7 8 9 10; do echo; sleep 0.1; done"
        assert output(commands, dripping, stream=True) == b"\n" * 10
        with pytest.raises(CommandFailed, match="was silent"):
            output(commands, "echo; sleep 300", stream=True)


@pytest.mark.parametrize("seconds", [0, -1, float("nan")])
def test_the_timeout_must_be_positive(seconds):
    with pytest.raises(featkit.UsageError, match="command_timeout"):
        featkit.convert("in.scp", "out.ark", command_timeout=seconds)


def test_a_hung_entry_may_be_skipped_but_not_a_hung_archive():
    store("a.npy", {"a": np.ones((2, 3), "f4")})
    options = {"allow_commands": True, "command_timeout": 0.5, "skip_bad": 1}
    write("in.scp", "a cat a.npy |\nb sleep 300 |\n")
    assert featkit.convert("in.scp", "out.ark", **options).skipped == 1
    assert list(table_of("out.ark")) == ["a"]
    hung = "ark:cat out.ark; sleep 300 |"
    assert "--command-timeout" in refused(featkit.convert, hung, "again.ark", **options)


@needs_linux
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_child_in_a_group_of_its_own_dies_with_featkit_but_a_daemon_does_not(number):
    daemon = "setsid sh -c 'echo $$ > daemon; exec sleep 30' & until [ -s daemon ]; do :; done"
    write("wav.scp", f"a {daemon}; exec timeout 300 {SLEEPER} |\n")
    job = subprocess.Popen([FEATKIT, "fbank", "wav.scp", "out.ark"])
    assert is_running(sleeper())
    job.send_signal(number)
    job.wait(20)
    wait_until(lambda: not is_running(sleeper()))
    spared = int(Path("daemon").read_text())
    assert is_running(spared)
    os.kill(spared, signal.SIGKILL)


def test_an_interrupt_ends_a_command_that_a_worker_of_pack_waits_for():
    write("in.scp", "".join(f"k{i} {SLEEPER} |\n" for i in range(40)))
    job = subprocess.Popen([FEATKIT, "pack", "--jobs=3", "in.scp", "pack"])
    sleeper()
    job.terminate()
    assert job.wait(20) == 143


FLOOD = "head -c 3000000 /dev/zero | tr '\\0' '\\n' >&2"


@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.parametrize("first", ["", "exec >&-;"])
def test_a_flood_on_standard_error_takes_no_room_and_its_end_is_kept(timeout, first):
    command = f"ulimit -f 8; {first} {FLOOD} && echo the end >&2; exit 3"
    with ChildProcesses(timeout) as commands, pytest.raises(CommandFailed) as caught:
        output(commands, command)
    assert caught.value.message == "it exited with status 3\n  | the end"


def test_an_endless_flood_does_not_hold_off_the_time_limit():
    with ChildProcesses(timeout=0.3) as commands, pytest.raises(CommandFailed, match="was silent"):
        output(commands, "yes >&2", stream=True)


def test_a_descendant_that_keeps_standard_error_open_is_not_waited_for():
    with ChildProcesses() as commands:
        assert output(commands, f"{SLEEPER} > /dev/null & echo done") == b"done\n"
        os.kill(sleeper(), signal.SIGKILL)


@pytest.mark.parametrize(("number", "limit"), [(errno.EAGAIN, "-u"), (errno.EMFILE, "-n")])
def test_a_command_that_cannot_start_names_the_limit(monkeypatch, number, limit):
    def no_fork(*arguments, **keywords):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(subprocess, "Popen", no_fork)
    write("in.scp", "a cat a.npy |\n")
    messages = [
        refused(table_of, "in.scp", allow_commands=True),
        refused(featkit.convert, "in.scp", "out.ark", allow_commands=True, skip_bad="all"),
        refused(store, "ark:| cat", {"a": np.ones(1)}),
    ]
    assert all("cannot start a command" in x and f"ulimit {limit}" in x for x in messages)


@pytest.mark.parametrize(
    ("command", "limit"),
    [
        ("echo '/bin/sh: 1: Cannot fork' >&2; exit 2", "-u"),
        ("echo 'sh: fork: Resource temporarily unavailable' >&2; exit 254", "-u"),
        ("ulimit -n 4; echo $(cat a.npy)", "-n"),
    ],
)
def test_a_shell_that_runs_out_of_resources_ends_the_job_despite_skip_bad(command, limit):
    store("a.npy", {"a": np.ones((2, 3), "f4")})
    write("in.scp", f"a a.npy\nb {command} |\n")
    message = refused(featkit.convert, "in.scp", "out.ark", allow_commands=True, skip_bad="all")
    assert f"ulimit {limit}" in message
