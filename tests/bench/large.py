"""The benchmarks of very many utterances or parts. Each yields rows of the table."""

import functools
import itertools
import shutil

import numpy as np
import soundfile

import featkit
from tests.bench.directories import with_text
from tests.bench.measure import (
    FEATKIT,
    Contestant,
    Weighed,
    at_most,
    check_same_bytes,
    compared,
    medians,
    race,
    smaller,
)
from tests.bench.release import TARGET, environments

DATA_DIR = [FEATKIT, "fbank", "--data-dir=data"]


def _both(corpora, kind, command, **settings):
    """The present source and the release, each in its own folder."""
    return [
        kind(corpora.folder / name, command, env=env, **settings)
        for name, env in zip(("featkit", "release"), environments(corpora.folder), strict=True)
    ]


def _segments(wav_scp, count):
    """So many cuts of 50 ms, spread evenly over the recordings."""
    recordings = [line.split() for line in wav_scp.read_text().splitlines()]
    shares = np.array_split(np.arange(count), len(recordings))
    for (name, path), numbers in zip(recordings, shares, strict=True):
        starts = np.linspace(0, soundfile.info(path).duration - 0.1, len(numbers)).round(2)
        for number, start in zip(numbers.tolist(), starts.tolist(), strict=True):
            yield f"utt{number:07d} {name} {start:.2f} {start + 0.05:.2f}\n"


def many(corpora):
    count, long_scp = int(1e6 * corpora.scale), corpora.recording(10, 20)[0]
    tiny_scp = corpora.tiny_files(count // 20)
    paths = itertools.cycle(tiny_scp.read_text().split()[1::2])
    wav_scp, segments = corpora.folder / "many.scp", corpora.folder / "many.segments"
    wav_scp.write_text("".join(f"utt{i:07d} {next(paths)}\n" for i in range(count)))
    segments.write_text("".join(_segments(long_scp, count)))
    for form, audio in [("files", [wav_scp]), ("segments", ["--segments", segments, long_scp])]:
        ours, theirs = _both(corpora, Weighed, [FEATKIT, "fbank", *audio, "out.ark", "out.scp"])
        with race(3, ours, theirs):
            check_same_bytes(ours, theirs)
            assert (ours.folder / "out.scp").read_text().count("\n") == count
            peaks = ours.megabytes, theirs.megabytes
        yield at_most(
            f"{count:,} {form} of 50 ms", "the release", ours.seconds, theirs.seconds, TARGET
        )
        yield smaller("the same, peak memory", "the release", *peaks, TARGET)
    shutil.rmtree(tiny_scp.parent, ignore_errors=True)  # Both sides of --beside-release come here.
    wav_scp.unlink()
    segments.unlink()


def _again(job, touching=False):
    if touching:
        (job.folder / "data/text").touch()
    seconds = job.time()
    assert "all up to date" in job.log, job.log
    return seconds


def _make(jobs, count):
    for job in jobs:
        job.run()
        assert len(featkit.open_table(job.folder / "data")) == count
        _again(job)


def rerun(corpora):
    count = int(300_000 * corpora.scale)
    wav_scp = corpora.tiny_files(count)
    jobs = _both(corpora, Contestant, DATA_DIR, prepare=with_text(wav_scp))
    _make(jobs, count)
    seconds = medians([functools.partial(_again, job) for job in jobs], 5)
    work = f"`--data-dir` with nothing to do, {count:,} files"
    yield at_most(work, "the release", *seconds, TARGET)
    for folder in (wav_scp.parent, *(job.folder for job in jobs)):
        shutil.rmtree(folder, ignore_errors=True)


def rerun_parts(corpora):
    count = max(2000, int(20_000 * corpora.scale))
    wav_scp = corpora.tiny_files(count)
    prepare = with_text(wav_scp)
    jobs = {
        parts: Contestant(
            corpora.folder / str(parts), [*DATA_DIR, f"--parts={parts}"], prepare=prepare
        )
        for parts in (10, 100, 1000, 10_000)
        if parts <= count
    }
    _make(jobs.values(), count)
    for state, touching in [("with nothing to do", False), ("after `touch text`", True)]:
        times = medians([functools.partial(_again, job, touching) for job in jobs.values()], 9)
        for (few, before), (more, after) in itertools.pairwise(zip(jobs, times, strict=True)):
            work = f"{count:,} files in {more:,} parts, {state}"
            result = f"{(after - before) / (more - few) * 1e6:.0f} µs for each further part"
            yield compared(work, f"{few:,} parts", after, before, result, "", None)
    for folder in (wav_scp.parent, *(job.folder for job in jobs.values())):
        shutil.rmtree(folder, ignore_errors=True)


BENCHMARKS = [many, rerun, rerun_parts]
