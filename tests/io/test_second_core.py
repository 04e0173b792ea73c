"""A map in a child process gives what a plain loop gives, whatever becomes of the child."""

import os
import time

import pytest

from featkit import DataError
from featkit._io.processes import ChildProcesses
from featkit._io.second_core import map_on_second_core


def pid_of_worker(item):
    parent, last_for_child = item
    if last_for_child and os.getpid() != parent:
        os._exit(1)
    return os.getpid()


def results_until_the_child_works(then):
    """The items end with `then`, once the child has given a result."""
    pids, count = [], 0

    def items():
        nonlocal count
        deadline = time.monotonic() + 60
        while set(pids) <= {os.getpid()} and time.monotonic() < deadline:
            time.sleep(0.001)
            count += 1
            yield os.getpid(), False
        for item in then:
            if isinstance(item, Exception):
                raise item
            count += 1
            yield os.getpid(), item

    error = None
    with ChildProcesses() as children:
        try:
            pids.extend(pid for _, pid in map_on_second_core(pid_of_worker, items(), children))
        except DataError as raised:
            error = raised
    assert len(pids) == count
    [child] = set(pids) - {os.getpid()}
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)
    return pids, error


def test_the_child_takes_over_once_it_has_started():
    pids, _ = results_until_the_child_works([False] * 21)
    assert pids[0] == os.getpid() != pids[-1]


def test_this_process_goes_on_if_the_child_dies():
    pids, _ = results_until_the_child_works([False, True, *[False] * 30])
    assert pids[-31:] == [os.getpid()] * 31


def test_an_error_of_the_stream_comes_after_the_items_before_it():
    _, error = results_until_the_child_works([False] * 11 + [DataError("truncated")])
    assert error.message == "truncated"


def test_no_child_is_needed(monkeypatch):
    monkeypatch.setattr("sys.executable", "./no-such-python")
    with ChildProcesses() as children:
        assert list(map_on_second_core(abs, [-1, 2], children)) == [(-1, 1), (2, 2)]
