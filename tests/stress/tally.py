"""The counts of one case, and the table of all."""

import sys
from collections import Counter

TORN = "torn output"
WRONG = "wrong, with status 0"
TRACEBACK = "traceback"
PROCESS = "process left"
OTHER = "other fault"  # a hang, an unexpected status or message, a file left behind
FAULTS = (TORN, WRONG, TRACEBACK, PROCESS, OTHER)


class Tally:
    def __init__(self, case):
        self.case, self.runs = case, 0
        self.faults, self.seen = Counter(), Counter()
        self.jobs = set()  # the values of --jobs

    def count(self, run):
        self.runs += 1
        self.jobs.add(run.jobs)

    def fault(self, kind, detail):
        self.faults[kind] += 1
        print(f"{self.case}: {kind}: {detail}", file=sys.stderr)

    def row(self):
        seen = ", ".join(f"{count:,} {what}" for what, count in sorted(self.seen.items()))
        jobs = ", ".join(map(str, sorted(self.jobs)))
        faults = (self.faults[kind] for kind in FAULTS)
        return _row([self.case, f"{self.runs:,}", *faults, jobs, seen])


def heading():
    titles = ["case", "runs", *FAULTS, "jobs", "seen"]
    return f"{_row(titles)}\n{'|---' * len(titles)}|"


def _row(cells):
    return f"| {' | '.join(map(str, cells))} |"
