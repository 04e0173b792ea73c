"""The benchmarks of parts in local worker processes. Each yields rows of the table."""

import functools
import json
import os
import shutil
import statistics
import sys
from pathlib import Path

from tests.bench.directories import with_text
from tests.bench.measure import FEATKIT, Contestant, Row, faster, medians

PARTS, JOBS = 64, 4
ALL_CORES = os.sched_getaffinity(0)  # Read on import, before the benchmarks are pinned to two.


def _sixty_hours(corpora, kind):
    lines = corpora.files(10, kind).read_text().splitlines(keepends=True)
    wav_scp = corpora.folder / "repeated.scp"
    wav_scp.write_text("".join(f"{copy}{line}" for copy in "abcdef" for line in lines))
    return wav_scp


def _cpu_times(corpora, form, wav_scp):
    """The medians of what serial.py reports."""
    script = Path(__file__).with_name("serial.py")
    command = [sys.executable, "-P", script, form, str(PARTS), str(JOBS)]
    # As in the command: OpenBLAS's idle threads would spin, and count as work.
    settings = {"env": {"OPENBLAS_NUM_THREADS": "1"}, "prepare": with_text(wav_scp)}
    job, runs = Contestant(corpora.folder / "serial", command, **settings), []
    for _ in range(3):
        job.run()
        runs.append(json.loads(job.log.splitlines()[-1]))
        assert runs[-1]["utterances"] == wav_scp.read_text().count("\n")
    shutil.rmtree(job.folder)
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def serial(corpora):
    for kind, form, flags in [
        ("flac", "table", ""),
        ("wav", "table", ""),
        ("wav", "directory", ", `--data-dir --compress`"),
    ]:
        # With 50 ms in each part, the workers do little but start. That is not shared work.
        start_up = _cpu_times(corpora, form, corpora.tiny_files(PARTS, kind))["children"]
        times = _cpu_times(corpora, form, _sixty_hours(corpora, kind))
        parent, workers = times["parent"], max(0, times["children"] - start_up)
        assert start_up or not workers, "the tiny job had no workers, so their start-up is unknown"
        share = parent / (parent + workers)
        work = f"serial share, {60 * corpora.scale:g} h of {kind.upper()} in {PARTS} parts{flags}"
        result = (
            f"the parent {parent:.2f} s, after {times['imports']:.2f} s of imports; "
            f"{JOBS} workers {workers:.1f} s, after {start_up:.1f} s of start-up"
        )
        yield Row(work, "", f"{share:.1%}", "", result, "< 2%", share < 0.02)


def cores(corpora):
    wav_scp, outputs = _sixty_hours(corpora, "flac"), set()

    def run(jobs):
        flags = f"--parts={PARTS}", f"--jobs={jobs}", "--device=cpu"
        command = [FEATKIT, "fbank", *flags, wav_scp, "out.JOB.ark", "out.scp"]
        job = Contestant(corpora.folder / "featkit", command)
        seconds = job.run()
        size = sum(ark.stat().st_size for ark in job.folder.glob("*.ark"))
        outputs.add(((job.folder / "out.scp").read_text(), size))
        shutil.rmtree(job.folder)  # Not a race, which would hold both outputs at once.
        return seconds

    pinned = os.sched_getaffinity(0)
    os.sched_setaffinity(0, ALL_CORES)
    try:
        seconds = medians([functools.partial(run, jobs) for jobs in (len(ALL_CORES), 1)], 3)
    finally:
        os.sched_setaffinity(0, pinned)
    assert [index.count("\n") for index, _ in outputs] == [wav_scp.read_text().count("\n")]
    work = f"{60 * corpora.scale:g} h of FLAC in {PARTS} parts, all {len(ALL_CORES)} cores"
    yield faster(work, "1 job", *seconds, None)


BENCHMARKS = [serial, cores]
