"""Harm one input of a job that is right. The only oracle is the promise: a refusal, the same
output, or where the format has no check, the output that another reader gives.

The jobs run in this process, which gives twenty times as many of them as the command would.
"""

import contextlib
import logging
import logging.handlers
import os
import re
import shutil
import traceback
import warnings
from pathlib import Path

import numpy as np

import featkit
from tests.stress.formats import CASES, RATE
from tests.stress.tally import OTHER, TORN, TRACEBACK, WRONG, Tally
from tests.support.files import CLIPS, clip_samples, table_of

JOB_COUNTS = (1, 3, 32)
_HARMS, _REPLACEMENTS = 400, 24
_OLD = b"old  [\n  0 ]\n"  # an archive, since no other file would be replaced
_WAYS = "renamed over", "overwritten", "halved"
_SHORT, _LONG = 4, 270  # seconds; the second makes several batches


def _place(size, random):
    """Headers and ends matter most, and are a small share of the bytes."""
    near = int(random.expovariate(1 / 60)) % size
    return random.choice([near, near, size - 1 - near, *random.choices(range(size), k=3)])


def _stretch(data, random):
    first = _place(len(data), random)
    return first, min(len(data), first + 1 + int(2 ** random.uniform(-1, 13)) % len(data))


def flip(data, random):
    at = _place(len(data), random)
    return data[:at] + bytes([data[at] ^ 1 << random.randrange(8)]) + data[at + 1 :]


def cut(data, random):
    first, stop = _stretch(data, random)
    return data[:first] + (data[stop:] if random.random() < 0.5 else b"")


def repeat(data, random):
    first, stop = _stretch(data, random)
    return data[:stop] + data[first:]


def swap(data, random):
    first, stop = _stretch(data, random)
    middle = (first + stop) // 2
    return data[:first] + data[middle:stop] + data[first:middle] + data[stop:]


def _speech(seconds, start=0):
    clips = np.concatenate([clip_samples(path) for path in sorted(CLIPS.iterdir())])
    return np.resize(np.roll(clips, -start), seconds * RATE)


def _same(ours, theirs, tolerance=0):
    def close(a, b):
        with np.errstate(all="ignore"):
            a, b = np.asarray(a, np.float32), np.asarray(b, np.float32)
            return a.shape == b.shape and np.allclose(a, b, 0, tolerance, equal_nan=True)

    return list(ours) == list(theirs) and all(close(ours[key], theirs[key]) for key in ours)


def _agrees(table, reader):
    try:
        with warnings.catch_warnings(action="ignore"):
            return _same(table, reader(), 0.05)
    except Exception:  # It cannot read the file at all.
        return False


@contextlib.contextmanager
def _heard():
    handler, log = logging.handlers.BufferingHandler(10**6), logging.getLogger("featkit")
    handler.setLevel(logging.WARNING)
    log.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        log.removeHandler(handler)


def judge(case, right, jobs, tally, what, progress=lambda *_: None):
    """`right` are the outputs that need no other reader. Returns whether there was no fault."""
    tally.runs, faults = tally.runs + 1, tally.faults.total()
    tally.jobs.add(jobs)
    Path("out.ark").write_bytes(_OLD)
    try:
        with _heard() as said:
            case.run(jobs=jobs, progress=progress)
    except featkit.FeatkitError:
        tally.seen["refused"] += 1
        if Path("out.ark").read_bytes() != _OLD:
            tally.fault(TORN, what)
    except Exception:
        tally.fault(TRACEBACK, f"{what}\n{traceback.format_exc()}")
    else:
        table = table_of("out.ark")
        if any(_same(table, each) for each in right):
            tally.seen["the same"] += 1
        elif any(_agrees(table, reader) for reader in case.readers):
            tally.seen["as another reader"] += 1
        elif case.warning and any(re.search(case.warning, x.getMessage()) for x in said):
            tally.seen["with a warning"] += 1
        else:
            tally.fault(WRONG, "\n".join([what, *(x.getMessage() for x in said)]))
    return tally.faults.total() == faults


@contextlib.contextmanager
def _made(case, folder, speech):
    """Inside a new folder with a sound input. It gives the right output."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with contextlib.chdir(folder):
        case.make(speech)
        case.run(jobs=1, progress=lambda *_: None)
        yield table_of("out.ark")


def _chosen(settings):
    return {name: CASES[name] for name in settings.arguments.formats or CASES}.items()


def harmed_bytes(settings):
    for name, case in _chosen(settings):
        tally, random = Tally(f"harmed bytes: {name}"), settings.random(name)
        counts, folder = settings.job_counts(name, JOB_COUNTS), settings.folder / "damage"
        with _made(case, folder, _speech(_SHORT)) as right:
            sound = (file := Path(case.file)).read_bytes()
            for number in range(settings.count(_HARMS)):
                harm = (flip, flip, cut, repeat, swap)[number % 5]
                kept = settings.folder / f"{name} {number}{file.suffix}"
                before = file.stat()
                file.write_bytes(data := harm(sound, random))
                os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
                if not judge(case, [right], next(counts), tally, f"{harm.__name__}: {kept}"):
                    kept.write_bytes(data)
                if case.file.startswith((".featkit", "p.")):  # The run has mended it.
                    sound = file.read_bytes()
        yield tally


def _inputs():
    """The contents of all files here."""
    files = (x for x in sorted(Path().rglob("*")) if x.is_file() and "out.ark" not in x.name)
    return {path: path.read_bytes() for path in files}


def _put(files):
    for path, data in files.items():
        path.write_bytes(data)
        os.utime(path, (0, 10**9))


def replaced_meanwhile(settings):
    """By sound files of other speech, or by half of themselves. All must be old, or all new."""
    tallies = [Tally(f"{x} replaced during the run") for x in ("an input", "all inputs")]
    for name, case in _chosen(settings):
        folder, counts = settings.folder / "damage", settings.job_counts(name, JOB_COUNTS)
        with _made(case, folder, _speech(_LONG, RATE)) as new:
            others = _inputs()
        with _made(case, folder, _speech(_LONG)) as old:
            sound, file, with_one = _inputs(), Path(case.file), [old]
            _put({file: others[file]})
            with contextlib.suppress(featkit.FeatkitError):
                case.run(jobs=1, progress=lambda *_: None)
                with_one.append(table_of("out.ark"))
            for number in range(settings.count(_REPLACEMENTS)):
                how, turn, is_all = _WAYS[number % 3], number // 6 % 2, number // 3 % 2
                _put(sound)
                files = others if is_all else {file: others[file]}
                if how == "halved":
                    files = {x: sound[x][: len(sound[x]) // 2] for x in files}
                tally, jobs = tallies[is_all], next(counts)
                right, progress = [old, new] if is_all else with_one, _Replacer(files, how, turn)
                what = f"{name}: {how} at turn {turn}, with {jobs} jobs"
                judge(case._replace(readers=(), warning=""), right, jobs, tally, what, progress)
                if not progress.has_fired:
                    tally.fault(OTHER, f"{what}: the job ended before anything was replaced")
    yield from tallies


class _Replacer:
    """Takes the place of a job's progress bar."""

    def __init__(self, files, how, turn):
        self._files, self._how, self._calls_left = files, how, turn
        self.has_fired = False

    def __call__(self, *_):
        self._calls_left -= 1
        if self._calls_left != -1:
            return
        for path, data in self._files.items():
            if self._how == "renamed over":  # by an older file, as rsync -a may
                Path("new").write_bytes(data)
                os.utime("new", (0, 10**8))
                os.replace("new", path)
            else:
                with open(path, "r+b") as stream:
                    stream.write(data)
                    stream.truncate()
        self.has_fired = True
