"""A signal ends the job, wherever it lands."""

import pytest

from tests.stress.processes import Run
from tests.stress.tally import Tally
from tests.support.files import write

SEND = """
import signal, threading, time
from featkit._tables.access import TableAccess as Access
def send():
    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
class Dying:
    def __del__(self):
        send()
def at(access, place, at=Access.at):
    %s
    return at(access, place)
Access.at = at
"""


@pytest.mark.parametrize(
    ("jobs", "action"),
    [(1, "Dying()"), (2, "time.sleep(0.5); send()")],
    ids=["in a destructor", "on a worker that the main thread waits for"],
)
def test_a_signal_is_never_lost(jobs, action):
    write("in.scp", "a sleep 20 |\n")
    arguments = ["pack", f"--jobs={jobs}", "in.scp", "out"]
    run = Run(arguments, ".", prelude=SEND % action).end(tally := Tally(""), {143})
    assert not tally.faults and run.seconds < 15
