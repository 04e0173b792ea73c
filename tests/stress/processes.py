"""Which processes are alive."""

import subprocess


def _living():
    """The id and the command line of each process that is not a zombie."""
    listing = subprocess.check_output(["ps", "-Aww", "-o", "pid=", "-o", "stat=", "-o", "args="])
    rows = (line.split(None, 2) for line in listing.splitlines())
    return {int(pid): b"".join(rest) for pid, state, *rest in rows if not state.startswith(b"Z")}


def is_running(pid):
    return pid in _living()
