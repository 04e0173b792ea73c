"""Timing, memory, agreement, and the rows of the table."""

import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from tests.support.kaldi import matrix_at
from tests.support.tolerance import assert_close

FEATKIT = Path(sys.executable).with_name("featkit")
HEADER = "| work | beside | featkit | peer | result | target | met |\n|---|---|---|---|---|---|---|"


class Row(NamedTuple):
    work: str
    beside: str
    ours: str
    theirs: str
    result: str
    target: str
    met: bool | None

    def __str__(self):
        return (
            "| "
            + " | ".join([*self[:-1], {True: "yes", False: "**no**", None: ""}[self.met]])
            + " |"
        )


def _shown(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.02 else f"{seconds * 1e6:.0f} µs"


def faster(work, beside, ours, theirs, target):
    ratio = theirs / ours
    times = _shown(ours), _shown(theirs)
    return Row(work, beside, *times, f"{ratio:.2f} times as fast", f"{target}", ratio >= target)


def at_most(work, beside, ours, theirs, target):
    ratio = ours / theirs
    times = _shown(ours), _shown(theirs)
    return Row(work, beside, *times, f"{ratio:.2f} of the time", f"≤ {target}", ratio <= target)


class Contestant:
    """Commands that run side by side, in a folder that is emptied before each run."""

    def __init__(self, folder, *commands, env=None, prepare=Path.mkdir):
        self._prepare = prepare
        self.folder, self.commands, self.times = Path(folder), commands, []
        self.env = os.environ | (env or {})

    def run(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self._prepare(self.folder)
        self.times.append(self.time())

    def time(self):
        """The seconds of one more run, in the folder as it is."""
        with open(self.folder / "log", "w") as log:
            started = time.perf_counter()
            children = [
                subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log, env=self.env)
                for command in self.commands
            ]
            statuses = [child.wait() for child in children]
            seconds = time.perf_counter() - started
        if any(statuses):
            raise SystemExit(f"{self.commands} failed:\n{(self.folder / 'log').read_text()}")
        return seconds

    @property
    def seconds(self):
        return statistics.median(self.times)

    def table(self):
        lines = [line for scp in self.folder.glob("*.scp") for line in scp.read_text().splitlines()]
        return {key: str(self.folder / place) for key, place in map(str.split, lines)}


@contextlib.contextmanager
def race(rounds, *contestants):
    """Run them in turn. The first also runs once beforehand, to warm the caches for all."""
    contestants[0].run()
    contestants[0].times.clear()
    for _ in range(rounds):
        for contestant in contestants:
            contestant.run()
    yield
    for contestant in contestants:
        shutil.rmtree(contestant.folder)


def check_agreement(ours, theirs):
    """The same keys, and equal values for 200 of them, spread evenly."""
    ours, theirs = ours.table(), theirs.table()
    assert ours and ours.keys() == theirs.keys(), "the outputs have different keys"
    for key in sorted(ours)[:: max(1, len(ours) // 200)]:
        assert_close(matrix_at(*ours[key].rsplit(":", 1)), matrix_at(*theirs[key].rsplit(":", 1)))


def peak_megabytes(command, folder, **settings):
    # A child inherits its parent's high-water mark, so a small Python stands in between.
    probe = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    contestant = Contestant(folder, [sys.executable, "-c", probe, *command], **settings)
    contestant.run()
    kilobytes = int((contestant.folder / "log").read_text().split()[-1])
    shutil.rmtree(folder)
    return kilobytes * 1024 / 1e6


def interleaved(functions, rounds=60, repeats=20):
    """The median seconds of each function, called in turns."""
    times = [[] for _ in functions]
    for _ in range(rounds):
        for function, own in zip(functions, times, strict=True):
            for _ in range(repeats):
                started = time.perf_counter()
                function()
                own.append(time.perf_counter() - started)
    return [statistics.median(own) for own in times]
