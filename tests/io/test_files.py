"""Files are all or nothing."""

import contextlib
import errno
import fcntl
import gc
import os
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import featkit
from featkit._io.stores import FileOpener
from tests.support.files import FEATKIT, run, snapshot, wait_until, write
from tests.support.kaldi import read_ark

pytestmark = pytest.mark.usefixtures("clips")


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True).stdout.strip()
    return state and not state.startswith(b"Z")


@pytest.fixture
def stuck_job():
    """Starts a job that has written something and now waits for a command's own child."""
    jobs = []

    def start(*flags):
        os.makedirs("state", exist_ok=True)
        good = "".join(f"utt{i} cat clips/spk1-utt1.wav |\n" for i in range(30))
        write("state/stuck.scp", good + "stuck sleep 300 & echo $! > state/pid; wait |\n")
        command = [FEATKIT, "fbank", *flags, "state/stuck.scp", "out.ark", "out.scp"]

        def default_signals():
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        jobs.append(subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=default_signals))
        wait_until(lambda: Path("state/pid").exists() and Path("state/pid").read_text())
        return jobs[-1], Path("state/pid").read_text().strip()

    yield start
    for job in jobs:
        job.kill()


@pytest.mark.parametrize("jobs", ["--jobs=1", "--jobs=3"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_job_leaves_the_old_outputs_and_no_child(stuck_job, number, jobs):
    run("fbank", "wav.scp", "out.ark", "out.scp")
    job, child = stuck_job(jobs)
    before = {name: data for name, data in snapshot().items() if not name.endswith("-tmp")}
    assert is_running(child)
    job.send_signal(number)
    assert b"Traceback" not in job.communicate(timeout=20)[1]
    assert job.returncode == (-number if number == signal.SIGKILL else 128 + number)
    wait_until(lambda: not is_running(child))
    if number == signal.SIGKILL:
        assert before.items() < snapshot().items()
        run("fbank", "wav.scp", "out.ark", "out.scp")  # It clears what was left.
    assert snapshot() == before


def test_two_jobs_cannot_write_one_output(stuck_job):
    stuck_job()
    assert "another featkit is writing" in run("fbank", "wav.scp", "out.ark", status=1).stderr
    assert Path(".out.ark.featkit-tmp").exists()


def test_an_index_never_stands_beside_the_wrong_archive_during_publishing(monkeypatch):
    def pair():
        return tuple(snapshot().get(name) for name in ("out.ark", "out.scp", "frames"))

    def watched(call):
        def step(*arguments):
            call(*arguments)
            seen.append(pair())

        return step

    featkit.extract_fbank("wav.scp", "out.ark", "out.scp", write_num_frames="frames", frame_shift=5)
    old, seen = pair(), []
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, watched(getattr(os, name)))
    featkit.extract_fbank("wav.scp", "out.ark", "out.scp", write_num_frames="frames")
    assert len(seen) == 6 and seen[-1] == pair() != old
    assert all(index is None for _, index, _ in seen[:-1])


def test_a_full_disk_leaves_the_old_outputs():
    run("fbank", "wav.scp", "out.ark", "out.scp")
    before = snapshot()

    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    result = run("fbank", "wav.scp", "out.ark", "out.scp", preexec_fn=small_disk, status=1)
    assert "cannot write out.ark" in result.stderr and snapshot() == before


@pytest.mark.parametrize(
    "arguments",
    [
        "wav.scp out.ark wav.scp",
        "wav.scp link",
        "--segments=segments wav.scp segments",
        "--config=a.conf --rejects=a.conf wav.scp out.ark",
        "offsets.scp wav.ark",
        "ark:wav.ark wav.ark",
    ],
)
def test_an_output_that_is_an_input_is_refused(arguments):
    os.symlink("clips/spk2-utt2.wav", "link")
    write("segments", "a spk1-utt1 0 1\n")
    write("a.conf", "--dither=0\n")
    write("wav.ark", b"a " + Path("link").read_bytes())
    write("offsets.scp", "a wav.ark:2\n")
    before = snapshot()
    assert re.search("is also|is not replaced", run("fbank", *arguments.split(), status=1).stderr)
    assert snapshot() == before


def test_a_link_is_written_through_and_permissions_stay(clips):
    os.mkdir("disk")
    os.chmod(write("disk/real.ark", "old  [\n 0 ]\n"), 0o640)
    os.symlink("disk/real.ark", "out.ark")
    run("fbank", "wav.scp", "out.ark")
    assert Path("out.ark").is_symlink() and list(read_ark("disk/real.ark")) == list(clips)
    assert os.stat("disk/real.ark").st_mode & 0o777 == 0o640


@pytest.mark.parametrize("name", ["nowhere/out.ark", "clips", "new/"])
def test_a_place_that_cannot_be_written_is_refused(name):
    assert f"cannot write {name}" in run("fbank", "wav.scp", name, status=1).stderr


def test_without_locks_the_earlier_of_two_writers_fails_and_the_later_is_whole(monkeypatch):
    def no_locks(*arguments):
        raise OSError("not implemented")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with contextlib.ExitStack() as later:
        with pytest.raises(featkit.DataError, match="another"), featkit.write("a.ark") as first:
            first["one"] = np.ones((9, 9), "f4")
            later.enter_context(featkit.write("a.ark"))["two"] = np.ones((1, 1), "f4")
        assert not os.path.exists("a.ark")
    assert list(read_ark("a.ark")) == ["two"]


def test_a_file_whose_status_cannot_be_read_is_closed_without_a_traceback(monkeypatch):
    def failing(descriptor):
        descriptors.append(descriptor)
        raise OSError(errno.EIO, "Input/output error")

    descriptors, ignored = [], []
    Path("file").write_bytes(b"x")
    with monkeypatch.context() as patches:
        patches.setattr(sys, "unraisablehook", ignored.append)
        patches.setattr(os, "fstat", failing)
        with pytest.raises(featkit.DataError, match="cannot read file: Input/output error"):
            FileOpener().open("file")
        gc.collect()
    assert not ignored
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(descriptors[0])
