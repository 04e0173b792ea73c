import os
import resource

import numpy as np
import pytest

import featkit
from featkit._streams import folder_sink
from tests.support.files import run, store, table_of


@pytest.mark.parametrize(
    "can_exchange", [pytest.param(True, marks=pytest.mark.only_with("linux")), False]
)
def test_a_folder_is_never_absent_where_names_can_be_exchanged(monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(folder_sink, "_exchange", lambda *names: False)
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
