"""How many threads a job may use."""

import contextlib
import math
import os
from pathlib import Path

from featkit import _limits as limits
from featkit._errors import UsageError


def checked_jobs(jobs: int | None) -> int:
    if jobs is None:
        return min(_usable_cores(), limits.JOBS)
    if not 1 <= jobs <= limits.JOBS:
        raise UsageError(f"--jobs must be 1 to {limits.JOBS}, not {jobs}")
    return jobs


def _usable_cores() -> int:
    """Slurm and taskset limit the affinity; containers set a quota and leave all cores in view."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
