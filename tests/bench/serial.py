"""The CPU time of a job with parts, as JSON: `python serial.py table|directory PARTS JOBS`.

It reads data/ in the current folder. All the time of this process counts as the parent's, on
whichever thread. That of the workers is known once the job has waited for them.
"""

import gc
import json
import resource
import sys
import time

import featkit


def children_time():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main(form, parts, jobs):
    gc.set_threshold(100_000)  # as the command does
    # Naming a function imports it.
    if form == "table":
        extract, flags = featkit.extract_fbank, {}
        names = "data/wav.scp", "out.JOB.ark", "out.scp"
    else:
        extract, flags, names = featkit.extract_data_dir, {"compress": True}, ["data"]
    imports, earlier = time.process_time(), children_time()
    summary = extract(*names, parts=int(parts), jobs=int(jobs), device="cpu", **flags)
    times = {"parent": time.process_time() - imports, "children": children_time() - earlier}
    print(json.dumps({"imports": imports, **times, "utterances": summary.utterances}))


if __name__ == "__main__":
    main(*sys.argv[1:])
