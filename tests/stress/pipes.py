"""A reader that closes its pipe early."""

import subprocess

from tests.stress.jobs import AUDIO, FEATURES, contents, empty
from tests.stress.processes import Run
from tests.stress.tally import OTHER, TORN, Tally

_READERS = 10
_MORE_THAN_A_PIPE_HOLDS = 2**21


def closed_early(settings):
    work = settings.corpus.with_name("work")
    tally = Tally("a reader that closes the pipe")
    random, counts = settings.random(tally.case), settings.job_counts(tally.case)
    for name, *source in settings.some([["fbank", *AUDIO], ["convert", FEATURES]]):
        empty(work)
        Run([name, *source, "../whole.ark"], work, jobs=1).end(tally, {0})
        whole = work.with_name("whole.ark").read_bytes()
        command = [name, "--write-num-frames=frames", *source]
        for turn in range(settings.count(_READERS)):
            jobs = next(counts)
            count = turn and random.randrange(len(whole) - _MORE_THAN_A_PIPE_HOLDS)
            run = Run([*command, "ark:-"], work, jobs=jobs, stdout=subprocess.PIPE)
            with run.process.stdout as pipe:
                if pipe.read(count) != whole[:count]:
                    tally.fault(TORN, f"{run.label} sent other bytes than it writes to a file")
            if run.end(tally, {141}).said:
                tally.fault(OTHER, f"{run.label} was not quiet: {run.said}")
            head = f"ark:| head -c {count + 1} > /dev/null"
            tally.count(run)
            run = Run([*command, head], work, jobs=jobs).end(tally, {1}, "before it had read all")
            if left := contents(work):
                tally.fault(TORN, f"{run.label} failed, but left {min(left)}")
            tally.count(run)
    yield tally
