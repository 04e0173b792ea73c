import contextlib
import errno
import fcntl
import os
import resource
from pathlib import Path

import numpy as np
import pytest

import featkit
from featkit._io import atomic
from tests.support.files import refused, run, snapshot, store, table_of


@pytest.mark.parametrize(
    "can_exchange", [pytest.param(True, marks=pytest.mark.only_with("linux")), False]
)
def test_a_folder_is_never_absent_where_names_can_be_exchanged(monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda *names: False)
    store("npy:out", {"a": np.zeros(1)})
    rename, present = os.rename, []

    def watched(*names):
        rename(*names)
        present.append(os.path.exists("out/a.npy"))

    monkeypatch.setattr(os, "rename", watched)
    store("npy:out", {"a": np.ones(1)})
    assert all(present) == can_exchange
    assert table_of("out")["a"] == 1 and os.listdir() == ["out"]


def test_a_job_that_runs_out_of_descriptors_still_removes_its_draft():
    limits, hoard = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(256, limits[0]), limits[1]))
    try:
        with pytest.raises(OSError, match="Too many"), featkit.write("npy:out") as out:
            out["a"] = np.zeros(1)
            while True:
                hoard.append(os.dup(0))
    finally:
        for descriptor in hoard:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert os.listdir() == []


def test_more_files_are_converted_than_may_be_open():
    table = {f"k{number:02d}": np.full(1, number) for number in range(60)}

    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (20, 20))

    run("convert", "--jobs=2", store("npy:in", table), "npy:out", preexec_fn=few_files)
    assert table_of("out") == table


def as_on_nfs(monkeypatch, *, has_locks):
    flock = fcntl.flock

    def only_if_open_for_writing(descriptor, how):
        if not has_locks or fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF if has_locks else errno.ENOLCK, "no lock")
        flock(descriptor, how)

    monkeypatch.setattr(fcntl, "flock", only_if_open_for_writing)
    monkeypatch.setattr(atomic, "_exchange", lambda *names: False)


def test_on_nfs_a_second_writer_is_refused(monkeypatch):
    as_on_nfs(monkeypatch, has_locks=True)
    with featkit.write("npy:out") as first:
        first["a"] = np.ones(1)
        with pytest.raises(featkit.DataError, match="another featkit"):
            store("npy:out", {"c": np.ones(1)})
        first["b"] = np.ones(1)
    assert list(table_of("out")) == ["a", "b"] and os.listdir() == ["out"]


@pytest.mark.parametrize("more", [[], ["b"]])
def test_without_locks_the_earlier_writer_fails_and_the_later_is_whole(monkeypatch, more):
    as_on_nfs(monkeypatch, has_locks=False)
    with contextlib.ExitStack() as later:
        with pytest.raises(featkit.DataError, match="another"), featkit.write("npy:out") as first:
            first["a"] = np.ones(1)
            (second := later.enter_context(featkit.write("npy:out")))["c"] = np.ones(1)
            for key in more:
                first[key] = np.ones(1)
        assert not os.path.exists("out")
        second["d"] = np.ones(1)
    assert list(table_of("out")) == ["c", "d"] and os.listdir() == ["out"]


def test_a_file_that_is_removed_from_the_draft_fails_the_job():
    with pytest.raises(featkit.DataError, match="were removed"), featkit.write("npy:out") as out:
        out["a"] = out["b"] = np.ones(1)
        next(Path().rglob("a.npy")).unlink()
    assert os.listdir() == []


def test_the_old_folder_comes_back_if_the_new_one_cannot_take_its_name(monkeypatch):
    def rename(source, target, real=os.rename):
        if b"featkit-tmp" in os.fsencode(source):
            raise OSError(errno.EIO, "broken")
        real(source, target)

    as_on_nfs(monkeypatch, has_locks=True)
    store("npy:out", {"a": np.zeros(1)})
    monkeypatch.setattr(os, "rename", rename)
    assert "broken" in refused(store, "npy:out", {"a": np.ones(1)})


def test_what_killed_runs_have_left_is_cleared():
    for name in (".out.featkit-tmp/x.npy", ".out.featkit-tmp/12/y.npy", ".out.featkit-old/a.npy"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    store("npy:out", {"a": np.ones(1)})
    assert list(snapshot()) == ["out/a.npy"] and os.listdir() == ["out"]


@pytest.mark.parametrize("name", [".DS_Store", "._a.npy", ".nfs000000000183c4d200000001"])
def test_what_the_system_leaves_in_a_folder_does_not_keep_it_from_being_replaced(name):
    store("npy:out", {"a": np.zeros(1)})
    Path("out", name).touch()
    store("npy:out", {"a": np.ones(1)})
    assert os.listdir("out") == ["a.npy"]


def test_an_interrupt_while_the_old_folder_is_removed_leaves_none_of_it(monkeypatch):
    def interrupted(*given, **named):
        if "dir_fd" in named:  # as shutil.rmtree calls it
            monkeypatch.setattr(os, "unlink", unlink)
            raise KeyboardInterrupt
        unlink(*given, **named)

    store("npy:out", {"a": np.zeros(1), "b": np.zeros(1)})
    unlink = os.unlink
    monkeypatch.setattr(os, "unlink", interrupted)
    with pytest.raises(KeyboardInterrupt):
        store("npy:out", {"a": np.ones(1), "b": np.ones(1)})
    assert np.load("out/b.npy") == 1 and not list(Path().glob(".*featkit-tmp"))
