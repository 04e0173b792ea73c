"""`dask scheduler` and one-thread `dask worker` processes, on loopback."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

from tests.support.files import wait_until

DASK = Path(sys.executable).with_name("dask")


@contextlib.contextmanager
def dask_cluster(folder, workers):
    """The scheduler's address, and the workers' processes, once all have joined."""
    from distributed import Client

    contact, processes = Path(folder, "scheduler.json"), []
    contact.unlink(missing_ok=True)

    def start(*arguments):
        shared = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        with open(Path(folder, "dask.log"), "a") as log:
            command = [DASK, *arguments, *shared, f"--scheduler-file={contact}"]
            processes.append(subprocess.Popen(command, cwd=folder, stdout=log, stderr=log))

    try:
        start("scheduler", "--port=0")
        wait_until(lambda: contact.exists() and contact.read_text().endswith("}"), 90)
        for _ in range(workers):
            start("worker", "--nthreads=1", "--no-nanny", f"--local-directory={folder}")
        address = json.loads(contact.read_text())["address"]
        with Client(address, set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=90)
        yield address, processes[1:]
    finally:
        for process in processes:
            process.kill()
            process.wait()
