"""A command in a list that never ends."""

import shutil
import signal

import featkit
from tests.stress.jobs import empty
from tests.stress.processes import Run
from tests.stress.tally import TORN, WRONG, Tally

_HANGS = [
    "sleep 600",
    "cat {0}; sleep 600",
    "cat {0}; exec >&-; sleep 600",
    "cat {0}; sleep 600 & :",
    "trap '' INT TERM HUP; sleep 600 | cat",
    "cat {0}; while :; do echo; sleep 0.1; done",
    "kill -STOP $$",
    *(["exec timeout 600 sleep 600"] if shutil.which("timeout") else []),
]
_SOURCES = {"fbank": "../corpus/rec0000.wav", "convert": "../one.npy", "pack": "../one.npy"}
_LIMIT = "--command-timeout=2"


def hung_commands(settings):
    work = settings.corpus.with_name("work")
    with featkit.write(work.with_name("one.npy")) as table:
        table["one"] = [[1.0, 2.0]]
    tally = Tally("a command that hangs")
    cases = [(name, hang) for name in _SOURCES for hang in _HANGS]
    counts = settings.job_counts(tally.case)
    for turn, (name, hang) in enumerate(settings.some(cases)):
        good, started = f"cat {_SOURCES[name]} |\n", work.with_name("started")
        hung = f"touch ../started; {hang.format(_SOURCES[name])} |\n"
        work.with_name("hung.scp").write_text(f"a {good}b {hung}c {good}")
        command, jobs = [name, "../hung.scp", "out"], next(counts)
        empty(work)

        tally.count(Run([*command, _LIMIT], work, jobs=jobs).end(tally, {1}, "--command-timeout"))
        started.unlink(missing_ok=True)
        run = Run(command, work, jobs=jobs)
        number = (signal.SIGKILL, signal.SIGINT, signal.SIGTERM)[turn % 3]
        run.label += f", with `{hang}` and {number.name}"
        run.wait_until(started.exists)
        run.process.send_signal(number)
        tally.count(run.end(tally, {-number, 128 + number}))
        if (work / "out").exists():
            tally.fault(TORN, f"{name} with `{hang}` failed, but left its output")

        run = Run([*command, _LIMIT, "--skip-bad=1"], work, jobs=jobs).end(tally, {0})
        if not run.status and list(featkit.open_table(work / "out")) != ["a", "c"]:
            tally.fault(WRONG, f"{name} with `{hang}` did not skip just that entry")
        tally.count(run)
    yield tally
