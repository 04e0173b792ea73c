"""What is synced, and when. tests/stress/power.py judges the order."""

import errno
import os

import numpy as np
import pytest

import featkit
from featkit._io import disk
from tests.support.data_dirs import make_data_dir
from tests.support.files import refused, run, store, table_of, write

ONE = {"a": np.ones((2, 3), "f4")}
needs_linux = pytest.mark.only_with("linux")


@pytest.fixture
def calls(monkeypatch):
    made, real = [], disk.system_call
    monkeypatch.setattr(os, "fsync", lambda descriptor: made.append("fsync"))
    monkeypatch.setattr(disk, "system_call", lambda *x: made.append(x[0]) or real(*x))
    return made


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


def write_one(**flags):
    with featkit.write("out.ark", "out.scp", **flags) as out:
        out["a"] = ONE["a"]


@pytest.mark.parametrize(
    "job",
    [
        write_one,
        lambda **flags: featkit.extract_fbank("wav.scp", "out.ark", **flags),
        lambda **flags: featkit.extract_fbank("wav.scp", "o.JOB.ark", "o.scp", parts=2, **flags),
        lambda **flags: featkit.extract_data_dir("clips", parts=2, **flags),
        lambda **flags: featkit.convert("in.ark", "npy:out", **flags),
        lambda **flags: featkit.pack("in.ark", "out", **flags),
    ],
)
@pytest.mark.parametrize("flags", [{}, {"no_sync": True}])
def test_every_job_syncs_unless_it_is_told_not_to(clips, calls, job, flags):
    store("in.ark", ONE)
    write("clips/wav.scp", "a clips/spk1-utt1.wav\nb clips/spk2-utt2.wav\n")
    write("clips/utt2spk", "a a\nb b\n")
    calls.clear()
    job(**flags)
    assert bool(calls) != bool(flags)


@pytest.mark.parametrize("command", ["convert", "cmvn", "pack"])
def test_the_commands_take_no_sync(command):
    run(command, "--no-sync", store("in.ark", ONE), "out")
    assert os.path.exists("out")


@needs_linux
@pytest.mark.parametrize(("output", "call"), [("a.ark", "sync_file_range"), ("npy:a", "syncfs")])
def test_write_back_starts_during_the_job_and_many_files_take_few_syncs(calls, output, call):
    with featkit.write(output) as out:
        for number in range(300):
            out[f"k{number}"] = np.ones((100, 80), "f4")
    assert calls.count(call) == 1 + (call == "syncfs") and calls.count("fsync") == 2


def test_without_syncfs_each_file_is_synced(calls, monkeypatch):
    monkeypatch.setattr(disk, "_libc", object)
    store("npy:out", {f"k{number}": np.ones(1) for number in range(100)})
    assert calls.count("fsync") == 100 + 2


@pytest.mark.parametrize("output", ["out.ark", "npy:out"])
def test_a_failed_sync_leaves_the_old_outputs(monkeypatch, output):
    store(output, {"a": np.zeros(1)}, "out.scp")
    monkeypatch.setattr(os, "fsync", failing(errno.EIO))
    assert "Input/output error" in refused(store, output, ONE, "out.scp")


def test_a_file_system_that_cannot_sync_still_takes_outputs(monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    store("out.ark", ONE, "out.scp")
    assert list(table_of("out.scp")) == ["a"]


@needs_linux
@pytest.mark.parametrize("flags", [{}, {"fix_data_dir": True}, {"part": 2}])
def test_outputs_kept_from_a_no_sync_run_are_synced_by_the_next(monkeypatch, flags):
    data, synced = make_data_dir(), set()
    featkit.extract_data_dir(data, parts=2, no_sync=True, **flags)
    monkeypatch.setattr(os, "fsync", lambda x: synced.add(os.readlink(f"/proc/self/fd/{x}")))
    assert featkit.extract_data_dir(data, parts=2, **flags).parts_made == 0
    names = ["data", "data/raw_fbank_train.2.ark", "data/.featkit/raw_fbank_train.2.record"]
    names += [] if "part" in flags else ["feats.scp", "utt2dur", "spk2utt", "conf/fbank.conf", "."]
    assert {os.path.realpath(data / name) for name in names} <= synced
