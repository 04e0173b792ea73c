"""Each system call on the outputs fails in turn, and the power fails after each."""

import itertools
import json
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

from tests.stress import power, spy
from tests.stress.jobs import JOB_COUNTS, contents
from tests.stress.tally import OTHER, TORN, WRONG, Tally

_ALIKE = 8  # Of more calls that are alike, so many fail, and the last.
# featkit checks these, or needs nothing of what they hold.
_MAY_BE_TORN = ".lock", ".joined"


def _spied(job, jobs, tally, statuses, *flags, planted="", **how):
    """A run from the old outputs, and its calls."""
    job.restore()
    with tempfile.NamedTemporaryFile() as log:
        install = f"install({str(job.work)!r}, {log.name!r}, **{how!r})"
        prelude = "\n".join([Path(spy.__file__).read_text(), install, planted])
        run = job.start(jobs, *flags, prelude=prelude)
        run.label += f", with {how}"
        run.end(tally, statuses, "error: ")
        Path(f"{log.name}.count").unlink(missing_ok=True)
        return run, [json.loads(line) for line in log]


def calls_of(job, jobs, tally, as_on_nfs):
    _, calls = _spied(job, jobs, tally, {0}, as_on_nfs=as_on_nfs)
    counts = Counter(spy.likeness(*call[:2]) for call in calls)
    return [
        (likeness, turn)
        for likeness, count in counts.items()
        for turn in range(1, count + 1)
        if turn <= _ALIKE or turn == count
    ]


def fail_call(job, jobs, tally, failing, **how):
    run, calls = _spied(job, jobs, tally, {0, 1}, failing=failing, **how)
    if not any(call[0] == "failed" for call in calls):  # Threads and workers vary the number.
        return
    tally.count(run)
    if not run.status and failing[0].startswith(("fsync", "syncfs")):
        tally.fault(WRONG, f"{run.label}: the failure was not reported")
    # A draft may stay, since the call may have been one that removes it.
    tally.seen[job.verdict(contents(job.work), run, tally) or "faulty"] += 1
    job.finish(jobs, tally)


def failed_calls(settings):
    for job in settings.jobs:
        tally = Tally(f"each call fails: {job.name}")
        ways = zip(settings.job_counts(tally.case), (False, True), strict=False)
        cases = [(*way, call) for way in ways for call in calls_of(job, way[0], tally, way[1])]
        for jobs, as_on_nfs, failing in settings.some(cases):
            fail_call(job, jobs, tally, failing, as_on_nfs=as_on_nfs)
        yield tally


def cut_power(job, jobs, tally, random, *flags, **how):
    run, calls = _spied(job, jobs, tally, {0}, *flags, **how)
    tally.count(run)
    model, old, new = power.Model(job.saved, calls), contents(job.saved), contents(job.work)
    if unseen := new.keys() - model.new.values():
        tally.fault(OTHER, f"{run.label}: {min(unseen)} was made by calls that are not logged")
    sums = {node: new.get(path) for node, path in model.new.items()}
    sums |= {node: old.get(path) for node, path in model.old.items()}
    faults = tally.faults.total()
    for when, files in model.states(random):
        cut = SimpleNamespace(label=f"{run.label}: a cut {when or 'after the end'}", status=None)
        kept = {x: node for x, node in files.items() if ".featkit-" not in x}
        if torn := [x for x in kept if kept[x] == power.TORN and not x.endswith(_MAY_BE_TORN)]:
            tally.fault(TORN, f"{cut.label}: {torn[0]} has its name before its bytes")
        else:
            audio_name = {x: sums.get(node) for x, node in kept.items() if "/." not in f"/{x}"}
            tally.seen[seen := job.verdict(audio_name, cut, tally) or "faulty"] += 1
            if not when and seen not in ("new", "faulty"):
                tally.fault(WRONG, f"{cut.label} leaves outputs that are {seen}")
        if tally.faults.total() > faults:  # Thousands more would follow.
            return


def power_cuts(settings):
    for job in settings.jobs:
        tally = Tally(f"power cuts: {job.name}")
        for jobs, as_on_nfs in settings.some([*itertools.product(JOB_COUNTS, (False, True))]):
            cut_power(job, jobs, tally, settings.random(tally.case), as_on_nfs=as_on_nfs)
        yield tally
