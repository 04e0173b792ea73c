"""`make bench`: featkit and its peers in turn, on two cores, as a table for docs/performance.md."""

import argparse
import os
import platform
import sys
import tempfile
from importlib.metadata import version

from featkit._jit.target import current_target
from tests.bench import turns
from tests.bench.corpora import Corpora
from tests.bench.measure import HEADER
from tests.bench.registry import BENCHMARKS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--speech", required=True, help="a folder of 16 kHz WAV or FLAC files")
    parser.add_argument("--scale", type=float, default=1, help="shrinks or grows the corpora")
    parser.add_argument("--storage", default="/dev/shm", help="needs 18 GB at scale 1")
    parser.add_argument(
        "--beside-release", action="store_true", help="time featkit beside its release, not peers"
    )
    parser.add_argument(
        "--seconds", type=float, default=60, help="the most for each row of --beside-release"
    )
    arguments = parser.parse_args()
    known = turns.BENCHMARKS if arguments.beside_release else BENCHMARKS
    if unknown := set(arguments.names) - known.keys():
        parser.error(f"no such benchmark: {', '.join(unknown)}; choose from {', '.join(known)}")

    cores = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, cores)
    target = current_target()
    peers = ", ".join(f"{name} {version(name)}" for name in ("asrfront", "soundfile", "torchaudio"))
    print(f"{len(cores)} cores of {target.cpu}, {target.lanes} lanes; ", end="")
    print(f"Python {platform.python_version()}, {peers}\n\n{HEADER}")
    with tempfile.TemporaryDirectory(dir=arguments.storage, prefix="featkit-bench-") as folder:
        corpora = Corpora(arguments.speech, folder, arguments.scale)
        names = arguments.names or list(known)
        if arguments.beside_release:
            rows = turns.beside_release(corpora, arguments.speech, names, arguments.seconds)
        else:
            rows = (row for name in names for row in BENCHMARKS[name](corpora))
        for row in rows:
            print(row, flush=True)


sys.exit(main())
