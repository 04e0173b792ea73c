"""Signals at random moments, and SIGKILL at each step that changes a name."""

import signal
import time

from tests.stress.jobs import RECIPES
from tests.stress.tally import Tally

_KILLS = 200
_SIGNALS = (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
# Publishing takes so little time that a random moment would hardly ever fall within it. Removals
# relative to a descriptor are those of the many files in a folder, of which one is enough.
_KILL_AT_STEP = """
import os, sys
left, in_folder = {}, False
def watch(event, arguments):
    global left, in_folder
    if event in ("os.rename", "os.remove", "os.rmdir"):
        was_in_folder, in_folder = in_folder, event == "os.remove" and arguments[1] != -1
        left -= not (was_in_folder and in_folder)
        if not left:
            os.kill(os.getpid(), 9)
sys.addaudithook(watch)
"""


def at_random_moments(settings):
    for job in settings.jobs:
        tally = Tally(f"kills at random: {job.name}")
        random = settings.random(tally.case)
        # A signal that comes after the end is no kill, and another is drawn.
        wanted = settings.count(_KILLS / len(RECIPES))
        for _ in range(5 * wanted):
            number = _SIGNALS[tally.runs % len(_SIGNALS)]
            job.restore()
            run = job.start_working()
            time.sleep(random.uniform(0, job.seconds))
            run.process.send_signal(number)
            if run.end(tally, {0, -number, 128 + number}).status:
                job.count(run, tally)
                job.finish(tally)
            else:
                job.judge(run, tally)
            if tally.runs == wanted:
                break
        yield tally


def at_each_step(settings):
    for job in settings.jobs:
        tally = Tally(f"kills at each step: {job.name}")
        for step in range(1, settings.count(100) + 1):
            job.restore()
            run = job.start(prelude=_KILL_AT_STEP.format(step)).end(tally, {0, -signal.SIGKILL})
            job.count(run, tally)
            if not run.status:
                break
            job.finish(tally)
        yield tally
