"""Signals at random moments, and SIGKILL at each step that changes a name."""

import signal
import time

from tests.stress.jobs import JOB_COUNTS, RECIPES
from tests.stress.tally import Tally

_KILLS = 200
_SIGNALS = (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
# Publishing takes so little time that a random moment would hardly ever fall within it. Removals
# relative to a descriptor are those of the many files in a folder, of which one is enough.
# A job's processes count their steps together, as the length of a file, and the first of them dies
# with the one that was to take the step.
_KILL_AT_STEP = """
import os, sys
first = int(os.environ.setdefault("FIRST_PROCESS", str(os.getpid())))
in_folder = False
def watch(event, arguments):
    global in_folder
    if event in ("os.rename", "os.remove", "os.rmdir"):
        was_in_folder, in_folder = in_folder, event == "os.remove" and arguments[1] != -1
        if not (was_in_folder and in_folder):
            with open(__file__ + ".steps", "ab", buffering=0) as steps:
                steps.write(b".")
                if steps.tell() == {}:
                    os.kill(first, 9)
                    os.kill(os.getpid(), 9)
sys.addaudithook(watch)
"""


def at_random_moments(settings):
    for job in settings.jobs:
        tally = Tally(f"kills at random: {job.name}")
        random = settings.random(tally.case)
        counts, counts_after = (settings.job_counts(f"{tally.case} {x}") for x in ("", "after"))
        jobs = next(counts)
        # A signal that comes after the end is no kill, and another is drawn.
        wanted = settings.count(_KILLS / len(RECIPES))
        for _ in range(5 * wanted):
            number = _SIGNALS[tally.runs % len(_SIGNALS)]
            delay = random.uniform(0, job.seconds(jobs, tally))
            job.restore()
            run = job.start_working(jobs)
            time.sleep(delay)
            run.process.send_signal(number)
            if run.end(tally, {0, -number, 128 + number}).status:
                job.count(run, tally)
                job.finish(next(counts_after), tally)
                jobs = next(counts)
            else:
                job.judge(run, tally)
            if tally.runs == wanted:
                break
        yield tally


def at_each_step(settings):
    for job in settings.jobs:
        tally = Tally(f"kills at each step: {job.name}")
        counts_after = settings.job_counts(tally.case)
        # The steps may differ with the number of jobs, so each number goes through all of its own.
        for jobs in settings.some(JOB_COUNTS):
            for step in range(1, settings.count(100) + 1):
                job.restore()
                run = job.start(jobs, prelude=_KILL_AT_STEP.format(step))
                job.count(run.end(tally, {0, -signal.SIGKILL}), tally)
                if not run.status:
                    break
                job.finish(next(counts_after), tally)
        yield tally
