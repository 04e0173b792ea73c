"""`--beside-release`: featkit's side of the timed benchmarks, from two sources in turn.

Each source has a process that runs the same benchmarks, and stops wherever one would time featkit.
The two are then timed in pairs of runs. Only one is awake at a time, also while it prepares.
"""

import contextlib
import os
import subprocess
import sys
import time
from multiprocessing.connection import Connection, Pipe

import numpy as np

from tests.bench import cuts, hugging_face, lhotse_features, measure, parquet, registry
from tests.bench.corpora import Corpora
from tests.bench.release import TARGET, environments
from tests.support.files import ROOT

# The first two time the same command as `moving`. The others measure memory, bytes or shares.
_LEFT_OUT = "kaldi", "torchaudio", "memory", "slicing", "long", "long_manifest", "serial"
# The release cannot read or write what these do.
_LEFT_OUT += tuple(
    benchmark.__name__
    for group in (cuts, hugging_face, lhotse_features, parquet)
    for benchmark in group.BENCHMARKS
)
BENCHMARKS = {name: run for name, run in registry.BENCHMARKS.items() if name not in _LEFT_OUT}


def beside_release(corpora, speech, names, seconds):
    with contextlib.ExitStack() as stack:
        sides = [
            stack.enter_context(_started(env, corpora, corpora.folder / name, speech, names))
            for name, env in zip(("new", "old"), environments(corpora.folder), strict=True)
        ]
        for side in sides:
            side.recv()  # Its imports are done.
        timings = []
        while True:
            (event, named), (other, _) = (_ask(side, "go on") for side in sides)
            assert event == other, "the two sources took different paths through a benchmark"
            if event == "end":
                return
            if event == "timer":
                timings.append(_pairs(sides, seconds))
            for work, number in named:
                if timings[number] is not None:  # Some times are in several rows.
                    yield _row(work, timings[number])
                    timings[number] = None


@contextlib.contextmanager
def _started(env, corpora, folder, speech, names):
    folder.mkdir()
    near, far = Pipe()
    paths = map(os.path.abspath, (speech, folder, corpora.store))
    arguments = map(str, (far.fileno(), corpora.scale, *paths, *names))
    command = [sys.executable, "-m", __name__, *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | env, pass_fds=[far.fileno()]), near:
        far.close()
        yield near


def _ask(side, request):
    side.send(request)
    try:
        return side.recv()
    except EOFError:
        raise SystemExit("a benchmark failed; its error is above") from None


def _pairs(sides, seconds):
    """Time pairs of runs until they show on which side of the target a row is, or time is up."""
    pairs, deadline = [], time.monotonic() + seconds
    while len(pairs) < 3 or (time.monotonic() < deadline and not _is_settled(pairs)):
        step = -1 if len(pairs) % 2 else 1  # Neither always has the caches that the other leaves.
        pairs.append([_ask(side, "time") for side in sides[::step]][::step])
    return np.array(pairs)


def _is_settled(pairs):
    low, _, high = ratio_with_interval(pairs)
    return len(pairs) >= 6 and not low <= TARGET < high


def ratio_with_interval(pairs):
    """The typical ratio of the pairs' times, between the ends of its 90% confidence interval.

    The machine's speed drifts, and the two runs of a pair share most of that. The estimate is
    Hodges and Lehmann's, with Wilcoxon's interval, so that a few disturbed runs do not move it.
    """
    logs = np.log([new / old for new, old in pairs])
    count = len(logs)
    means = np.sort(np.add.outer(logs, logs)[np.triu_indices(count)]) / 2
    deviation = np.sqrt(count * (count + 1) * (2 * count + 1) / 24)
    outside = max(0, int(len(means) / 2 - 1.645 * deviation - 0.5))
    return np.exp([means[outside], np.median(means), means[-1 - outside]])


def _row(work, pairs):
    low, ratio, high = ratio_with_interval(pairs)
    spread = f"{low:.2f} to {high:.2f} in {len(pairs)} pairs"
    verdict = f"{ratio:.2f} of the release's time; {spread}", f"≤ {TARGET}", bool(ratio <= TARGET)
    return measure.compared(work, "the release", *np.median(pairs, axis=0), *verdict)


class _Timing(float):
    """Seconds that keep their number on the way into a row, which gives them a name."""

    number: int


def _serve(descriptor, scale, speech, folder, store, *names):
    parent, timings = Connection(int(descriptor)), []

    def tell(message):
        try:
            parent.send(message)
            return parent.recv()
        except (EOFError, ConnectionError):
            raise SystemExit from None

    def take_turns(timer):
        times, request = [], tell(("timer", []))
        while request == "time":
            times.append(np.median(timer()))
            request = tell(times[-1])
        timings.append(_Timing(np.median(times)))
        timings[-1].number = len(timings) - 1
        return timings[-1]

    measure.take_turns = take_turns
    corpora = Corpora(speech, folder, float(scale), store)
    tell("ready")
    for name in names:
        for row in BENCHMARKS[name](corpora):
            ours = [(work, x.number) for work, x in row.timed if isinstance(x, _Timing)]
            tell(("row", [(f"{name}: {work}", number) for work, number in ours]))
    tell(("end", []))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
