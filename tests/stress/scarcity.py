"""A full disk, and few open files. With --skip-bad, so that a good utterance could be lost."""

import contextlib
import itertools
import os
import resource
import shutil
import subprocess

from tests.stress.jobs import JOB_COUNTS
from tests.stress.tally import Tally

_DISKS = 10
_OPEN_FILES = [*range(6, 24), 32, 48, 64, 128, 256]


@contextlib.contextmanager
def _own_disk(folder, size):
    """Whether a tmpfs could be mounted there, which takes root."""
    command = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]
    mounted = shutil.which("mount") and not subprocess.run(command, capture_output=True).returncode
    try:
        yield mounted
    finally:
        if mounted:
            subprocess.run(["umount", folder], check=True)


def _resize(folder, room):
    size = shutil.disk_usage(folder).used + room
    subprocess.run(["mount", "-o", f"remount,size={size}", folder], check=True)


def full_disk(settings):
    for job in settings.jobs:
        size = sum(job.sizes)
        ample = 10 * size
        with _own_disk(job.work, ample) as mounted:
            tally = Tally(f"{'full disk' if mounted else 'file size limit'}: {job.name}")
            random = settings.random(tally.case)
            counts, counts_after = (settings.job_counts(f"{tally.case} {x}") for x in ("", "after"))
            for turn, jobs in zip(range(settings.count(_DISKS)), counts, strict=False):
                # In every other run, it is the last few small files that find no room.
                room = random.randrange(size) if turn % 2 == 0 else size - 4096 * (turn // 2)
                job.restore()
                if mounted:
                    _resize(job.work, room)
                    run = job.start(jobs, "--skip-bad=all", env={"TMPDIR": os.fspath(job.work)})
                else:
                    limit = max(4096, room * max(job.sizes) // size)  # Its log is a file too.
                    run = job.start(jobs, "--skip-bad=all", limits={resource.RLIMIT_FSIZE: limit})
                job.count(run.end(tally, {0, 1}, "error: "), tally)
                if mounted:
                    _resize(job.work, ample)
                job.finish(next(counts_after), tally)
        yield tally


def few_files(settings):
    for job in settings.jobs:
        tally = Tally(f"few open files: {job.name}")
        for limit, jobs in settings.some([*itertools.product(_OPEN_FILES, JOB_COUNTS)]):
            job.restore()
            run = job.start(jobs, "--skip-bad=all", limits={resource.RLIMIT_NOFILE: limit})
            run.label += f", with {limit} files"
            job.count(run.end(tally, {0, 1}, "error: "), tally)
        yield tally
