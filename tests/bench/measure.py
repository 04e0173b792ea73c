"""Timing, memory, agreement, and the rows of the table."""

import contextlib
import filecmp
import functools
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.support.kaldi import matrix_at
from tests.support.tolerance import assert_close

FEATKIT = Path(sys.executable).with_name("featkit")
HEADER = "| work | beside | featkit | peer | result | target | met |\n|---|---|---|---|---|---|---|"

# Under --beside-release, this runs a timer in turns with the other source, and gives its median.
take_turns = None


class Row(NamedTuple):
    work: str
    beside: str
    ours: str
    theirs: str
    result: str
    target: str
    met: bool | None
    timed: tuple = ()  # The names and seconds behind the row, for --beside-release.

    def __str__(self):
        return (
            "| "
            + " | ".join([*self[:6], {True: "yes", False: "**no**", None: ""}[self.met]])
            + " |"
        )


def _shown(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.02 else f"{seconds * 1e6:.0f} µs"


def compared(work, beside, ours, theirs, *verdict):
    timed = (work, ours), (f"{work}; its peer, {beside}", theirs)
    return Row(work, beside, _shown(ours), _shown(theirs), *verdict, timed)


def faster(work, beside, ours, theirs, target):
    ratio = theirs / ours
    verdict = (f"{target}", ratio >= target) if target else ("", None)
    return compared(work, beside, ours, theirs, f"{ratio:.2f} times as fast", *verdict)


def at_most(work, beside, ours, theirs, target):
    ratio = ours / theirs
    verdict = f"≤ {target}", ratio <= target
    return compared(work, beside, ours, theirs, f"{ratio:.2f} of the time", *verdict)


def smaller(work, beside, ours, theirs, target):
    sizes = f"{ours:.0f} MB", f"{theirs:.0f} MB", f"{ours / theirs:.2f} of the memory"
    return Row(work, beside, *sizes, f"≤ {target}", ours / theirs <= target)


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
        return self.times[-1]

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
            raise SystemExit(f"{self.commands} failed:\n{self.log}")
        return seconds

    @property
    def seconds(self):
        return statistics.median(self.times)

    @property
    def is_ours(self):
        runs_featkit = self.commands[0][0] == FEATKIT or self.folder.name == "featkit"
        return runs_featkit and self.folder.name != "release"

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def table(self):
        lines = [line for scp in self.folder.glob("*.scp") for line in scp.read_text().splitlines()]
        return {key: str(self.folder / place) for key, place in map(str.split, lines)}


class Weighed(Contestant):
    """One command, and the peak memory of its largest process."""

    # A child inherits its parent's high-water mark, so a small Python stands in between.
    _PROBE = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )

    def __init__(self, folder, command, **settings):
        super().__init__(folder, [sys.executable, "-c", self._PROBE, *command], **settings)

    @property
    def megabytes(self):
        return int(self.log.split()[-1]) * 1024 / 1e6


def medians(timers, rounds, ours=(0,)):
    """The median of the seconds that each returns, called in turns. Those at `ours` are featkit."""
    if take_turns:  # The peers run once, since the checks need their output.
        return [take_turns(t) if i in ours else np.median(t()) for i, t in enumerate(timers)]
    times = [[timer() for timer in timers] for _ in range(rounds)]
    return [float(np.median(own)) for own in zip(*times, strict=True)]


@contextlib.contextmanager
def race(rounds, *contestants):
    """Run them in turn. The first also runs once beforehand, to warm the caches for all."""
    if not take_turns:
        contestants[0].run()
    ours = [index for index, contestant in enumerate(contestants) if contestant.is_ours]
    seconds = medians([contestant.run for contestant in contestants], rounds, ours)
    for contestant, median in zip(contestants, seconds, strict=True):
        contestant.times = [median]
    yield
    for contestant in contestants:
        shutil.rmtree(contestant.folder)


def check_agreement(ours, theirs):
    """The same keys, and equal values for 200 of them, spread evenly."""
    ours, theirs = ours.table(), theirs.table()
    assert ours and ours.keys() == theirs.keys(), "the outputs have different keys"
    for key in sorted(ours)[:: max(1, len(ours) // 200)]:
        assert_close(matrix_at(*ours[key].rsplit(":", 1)), matrix_at(*theirs[key].rsplit(":", 1)))


def check_same_bytes(ours, theirs):
    for name in ("out.ark", "out.scp"):
        assert filecmp.cmp(ours.folder / name, theirs.folder / name, shallow=False), name


def peak_megabytes(command, folder, **settings):
    if take_turns:  # Only times are compared.
        return math.nan
    contestant = Weighed(folder, command, **settings)
    contestant.run()
    megabytes = contestant.megabytes
    shutil.rmtree(folder)
    return megabytes


def interleaved(functions, rounds=60, repeats=20, ours=(0,)):
    """The median seconds of each function, called in turns."""

    def timer(function):
        times = []
        for _ in range(repeats):
            started = time.perf_counter()
            function()
            times.append(time.perf_counter() - started)
        return times

    return medians([functools.partial(timer, function) for function in functions], rounds, ours)
