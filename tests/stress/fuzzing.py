"""Each parser of our own, fuzzed alone."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.fuzz.targets import TARGETS
from tests.stress.tally import OTHER, TRACEBACK, WRONG, Tally
from tests.support.files import ROOT


def fuzz(settings):
    arguments, folder = settings.arguments, settings.folder / "fuzz"

    def one(name):
        flags = [f"-max_total_time={arguments.fuzz_seconds}", f"-seed={arguments.seed}"]
        command = [sys.executable, "-m", "tests.fuzz.parsers", folder, name, *flags]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        tally = Tally(f"fuzzing: {name}")
        if not result.stdout:
            tally.fault(OTHER, result.stderr[-2000:])
            return tally
        counts = json.loads(result.stdout)
        tally.runs, tally.seen["s of processor time"] = counts["runs"], round(counts["cpu"])
        for finding in counts["found"]:
            tally.fault(WRONG if "AssertionError" in finding else TRACEBACK, finding)
        return tally

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        yield from pool.map(one, arguments.targets or TARGETS)
