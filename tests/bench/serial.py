"""The CPU time of a job that more cores cannot share: `python serial.py wav.scp JOBS`, as JSON.

Only time that is known to be spent without the GIL, in a call that any number of threads may be
in, counts as parallel: in featkit's kernels, and in writes that are not the calling thread's.
"""

import json
import os
import sys
import threading
import time

import featkit
from featkit._native import loader

kernels, own_writes, other_writes = [], [], []


def timed(function, where):
    def call(*arguments):
        started = time.thread_time()
        result = function(*arguments)
        where().append(time.thread_time() - started)
        return result

    return call


def writer():
    return own_writes if threading.current_thread() is threading.main_thread() else other_writes


def main(wav_scp, jobs):
    load = loader.load
    loader.load = lambda *arguments: timed(load(*arguments), lambda: kernels)
    os.writev, os.pwritev = timed(os.writev, writer), timed(os.pwritev, writer)
    extract = featkit.extract_fbank
    start_up = time.process_time()
    extract(wav_scp, "out.ark", "out.scp", jobs=int(jobs), device="cpu")
    total = time.process_time() - start_up
    serial = total - sum(kernels) - sum(other_writes)
    writing = sum(own_writes) + sum(other_writes)
    print(json.dumps({"total": total, "serial": serial, "writing": writing}))


if __name__ == "__main__":
    main(*sys.argv[1:])
