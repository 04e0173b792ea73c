"""Run the installed command, and see how it ends and which processes it leaves."""

import contextlib
import os
import resource
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from tests.stress.tally import OTHER, PROCESS, TRACEBACK
from tests.support.files import FEATKIT

_SECONDS_TO_END = 120
_SECONDS_FOR_CHILDREN = 5


def _living():
    listing = subprocess.check_output(["ps", "-A", "-o", "pid=", "-o", "stat="], text=True)
    rows = map(str.split, listing.splitlines())
    return {int(pid) for pid, state in rows if not state.startswith("Z")}


def is_running(pid):
    return pid in _living()


def _in_session(session):
    for pid in _living():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == session:
                yield pid


class Run:
    """In a session of its own, by which its descendants are known after it has gone.

    `limits` maps resources to their limits, and `prelude` is Python that runs before featkit does.
    """

    def __init__(
        self, arguments, folder, *, jobs=None, limits=None, prelude="", env=None, stdout=None
    ):
        def prepare():
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job ignores it.
            for kind, limit in (limits or {}).items():
                resource.setrlimit(kind, (limit, limit))

        self.jobs = jobs
        if jobs:  # First, so that the arguments can override it.
            arguments = [arguments[0], f"--jobs={jobs}", *arguments[1:]]
        self.label = f"featkit {' '.join(map(str, arguments))}"[:300]
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name, "log")
        env = os.environ | (env or {})
        if prelude:
            Path(self._scratch.name, "sitecustomize.py").write_text(prelude)
            paths = filter(None, [self._scratch.name, env.get("PYTHONPATH")])
            env["PYTHONPATH"] = os.pathsep.join(paths)
        with open(self._log, "wb") as log:
            self.process = subprocess.Popen(
                [FEATKIT, *map(str, arguments)],
                cwd=folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=stdout or subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,
                preexec_fn=prepare,
            )
        self._started = time.monotonic()

    def wait_until(self, condition):
        deadline = time.monotonic() + _SECONDS_TO_END
        while not condition() and self.process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)

    def end(self, tally, statuses, message=""):
        """Counts a hang, a traceback, a process left, and another status or message than these."""
        self.wait_until(lambda: False)
        self.seconds = time.monotonic() - self._started
        if hung := self.process.poll() is None:
            self.process.kill()
        self.status = self.process.wait()
        deadline = time.monotonic() + _SECONDS_FOR_CHILDREN
        while (left := list(_in_session(self.process.pid))) and time.monotonic() < deadline:
            time.sleep(0.05)
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with self._scratch:
            self.said = self._log.read_text(errors="replace")
        detail = f"{self.label}: status {self.status}\n{self.said[-3000:]}"
        if left:
            tally.fault(PROCESS, detail)
        if "Traceback" in self.said:
            tally.fault(TRACEBACK, detail)
        elif hung or self.status not in statuses or (self.status and message not in self.said):
            tally.fault(OTHER, f"{'it hung: ' if hung else ''}{detail}")
        return self
