"""The jobs that are put under stress, and the verdict on what a run of one leaves."""

import os
import shutil
import signal
import time
import zlib
from typing import NamedTuple

from tests.stress.processes import Run
from tests.stress.tally import OTHER, TORN, WRONG, Tally

AUDIO = ["--device=cpu", "--segments=../corpus/data/segments", "../corpus/data/wav.scp"]
FEATURES = "../corpus/feats.scp"
# From four up, a job shares out its work in another way.
FEW_JOBS, MANY_JOBS = (1, 3), (8, 32)
JOB_COUNTS = FEW_JOBS + MANY_JOBS


class Recipe(NamedTuple):
    arguments: list[str]
    older: list[str]  # the flags that made the outputs which are there before each run
    index: str  # the file that says that the others are whole


RECIPES = {
    "fbank": Recipe(
        ["fbank", "--write-utt2dur=utt2dur", *AUDIO, "out.ark", "out.scp"],
        ["--num-mel-bins=23"],
        "out.scp",
    ),
    "fbank-parts": Recipe(
        ["fbank", "--parts=3", "--write-utt2dur=utt2dur", *AUDIO, "out.JOB.ark", "out.scp"],
        ["--num-mel-bins=23", "--parts=4"],
        "out.scp",
    ),
    # With this step, half a minute gives 19 MB of features, which are written a block at a time.
    "fbank-long": Recipe(
        ["fbank", "--device=cpu", "--frame-shift=0.5", "../corpus/long.scp", "out.ark", "out.scp"],
        ["--num-mel-bins=23"],
        "out.scp",
    ),
    "convert": Recipe(
        ["convert", "--compress", "--write-num-frames=frames", FEATURES, "out.ark", "out.scp"],
        ["--compression-method=3"],
        "out.scp",
    ),
    "convert-npy": Recipe(
        ["convert", FEATURES, "npy:out", "out.scp"], ["--dtype=float16"], "out.scp"
    ),
    "pack": Recipe(
        ["pack", "--text=../corpus/data/text", "--shard-size=9M", FEATURES, "out"],
        ["--dtype=float16"],
        "out/manifest.json",
    ),
    "data-dir": Recipe(
        ["fbank", "--device=cpu", "--data-dir=data", "--feat-dir=fbank", "--parts=3"],
        ["--num-mel-bins=23", "--parts=4"],
        "data/feats.scp",
    ),
}
# Its archives lie in fbank/storage/, behind links.
RECIPES["data-dir-storage"] = RECIPES["data-dir"]


def contents(folder):
    """A checksum of each file that is not hidden, or in a hidden folder."""
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    audio_name = (name for name in names if not any(part[0] == "." for part in name.parts))
    return {str(name): zlib.crc32((folder / name).read_bytes()) for name in audio_name}


def empty(folder):
    """It may be a mount point, so it stays."""
    folder.mkdir(exist_ok=True)
    for path in folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


class Job:
    """Runs its recipe unharmed, to know the old outputs and the new ones, which one job makes."""

    def __init__(self, name, folder):
        self.name, self._recipe = name, RECIPES[name]
        self.work, self.saved = folder / "work", folder / f"old-{name}"
        tally = Tally(f"{name}, unharmed")
        empty(self.work)
        if "--data-dir=data" in self._recipe.arguments:
            shutil.copytree(folder / "corpus/data", self.work / "data")
        for number in (1, 2) if name == "data-dir-storage" else ():
            (self.work / f"fbank/storage/{number}").mkdir(parents=True)
        self.start(1, *self._recipe.older).end(tally, {0})
        self._old = contents(shutil.copytree(self.work, self.saved, symlinks=True))
        self.start(1).end(tally, {0})
        self._new = contents(self.work)
        self._seconds = {}
        self.sizes = [(self.work / name).stat().st_size for name in self._new]
        if tally.faults or self._old == self._new or self._recipe.index not in self._new:
            raise SystemExit(f"{name} does not work even when it is left alone")

    def restore(self):
        empty(self.work)
        shutil.copytree(self.saved, self.work, symlinks=True, dirs_exist_ok=True)

    def start(self, jobs, *flags, **settings):
        return Run([*self._recipe.arguments, *flags], self.work, jobs=jobs, **settings)

    def start_working(self, jobs):
        """Returns once it has touched its folder, so that no kill is spent on Python's start."""
        before = _names(self.work)
        run = self.start(jobs)
        run.wait_until(lambda: _names(self.work) != before)
        return run

    def seconds(self, jobs, tally):
        """How long it works with so many jobs, if it is left alone."""
        if jobs not in self._seconds:
            self.restore()
            run, started = self.start_working(jobs), time.monotonic()
            run.wait_until(lambda: False)
            self._seconds[jobs] = time.monotonic() - started
            self.judge(run.end(tally, {0}), tally)
        return self._seconds[jobs]

    def judge(self, run, tally):
        """Counts what a run has left. Returns which outputs those are, or None after a fault."""
        if run.status != -signal.SIGKILL and (drafts := list(self.work.rglob(".*.featkit-[ot]*"))):
            tally.fault(OTHER, f"{run.label}: status {run.status}: it left {drafts[0]}")
        return self.verdict(contents(self.work), run, tally)

    def verdict(self, files, run, tally):
        found, old, new = files.items(), self._old.items(), self._new.items()
        if run.status == 0 and found != new:
            return tally.fault(WRONG, f"{run.label}: {min(found ^ new)[0]} differs\n{run.said}")
        if odd := found - old - new:  # Even with no index, each file must be a whole one.
            return tally.fault(TORN, f"{run.label}: status {run.status}: {min(odd)[0]} is neither")
        if self._recipe.index not in dict(found):
            return "with no index"
        if found == old or found >= new:
            return "old" if found == old else "new"
        return tally.fault(TORN, f"{run.label}: status {run.status}: its index is among a mixture")

    def count(self, run, tally):
        tally.count(run)
        tally.seen[self.judge(run, tally) or "faulty"] += 1

    def finish(self, jobs, tally):
        """The next run must give the bytes of an unbroken one, and clear what is left."""
        self.judge(self.start(jobs).end(tally, {0}), tally)


def _names(folder):
    return [(root, sorted(folders + files)) for root, folders, files in os.walk(folder)]
