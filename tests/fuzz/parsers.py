"""Fuzz parsers, each alone: `python -m tests.fuzz.parsers DIR [TARGET ...] [FLAG ...]`.

The targets are those of targets.py, by default all, and the flags are libFuzzer's, such as
-max_total_time=600. DIR/TARGET gets the corpus, the log and an input for each finding. A line of
JSON for each target gives its counts.
"""

import json
import logging
import os
import re
import resource
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import atheris

with atheris.instrument_imports(
    include=["featkit"], exclude=["featkit._jit", "featkit._engines.cpu"]
):
    import featkit
    import featkit._commands.inspection.survey
    import featkit._tables.api
    from tests.fuzz.targets import TARGETS

# libFuzzer's own limit on memory would count that of the process that started this one.
_FLAGS = ["-max_len=4096", "-timeout=30", "-rss_limit_mb=0", "-print_final_stats=1"]
# Else it reads its corpus again each second, and a run of that may come on top of -runs.
_FLAGS += ["-reload=0"]
_MEMORY = 2**30


def _fuzz(target, folder, flags):
    """Goes on after an exception, and keeps the first input for each place that raises one."""
    places = set()

    def parse(data):
        try:
            target.parse(data)
        except featkit.FeatkitError:
            pass
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            ours = [frame for frame in frames if "featkit" in Path(frame.filename).parts]
            frame = (ours or frames)[-1]
            place = f"{type(error).__name__}-{Path(frame.filename).name}-{frame.lineno}"
            if place not in places:
                places.add(place)
                (folder / place).write_bytes(data)
                print(f"\nfinding: {folder / place}\n{traceback.format_exc()}", file=sys.stderr)

    for number, seed in enumerate(target.seeds()):
        (folder / f"corpus/seed{number}").write_bytes(seed)
    warnings.simplefilter("error")
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    atheris.Setup(
        [sys.argv[0], f"{folder}/corpus", *_FLAGS, f"-artifact_prefix={folder}/", *flags], parse
    )
    atheris.Fuzz()


def _run(name, folder, flags):
    """In a child, since libFuzzer ends its process. Forking spares instrumenting featkit again."""
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    with open(folder / "log", "wb") as log, tempfile.TemporaryDirectory(dir=folder) as scratch:
        if not (child := os.fork()):
            try:
                os.dup2(log.fileno(), 2)
                os.chdir(scratch)
                _fuzz(TARGETS[name], folder, flags)
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(1)
        _, status, usage = os.wait4(child, 0)
    text = (folder / "log").read_text(errors="replace")
    findings = re.findall("^finding: (.*)", text, re.M)
    if status or not re.search("^Done [0-9]+ runs", text, re.M):
        findings.append(f"it crashed or hung: see {folder}/log")
    runs = sum(map(int, re.findall("number_of_executed_units: ([0-9]+)", text)))
    return {"target": name, "runs": runs, "cpu": usage.ru_utime + usage.ru_stime, "found": findings}


def main():
    folder, *words = sys.argv[1:]
    flags = [word for word in words if word.startswith("-")]
    # The parsers of torch and kaldiio are not ours, and would only slow the run.
    sys.modules["torch"] = sys.modules["kaldiio"] = None
    # pyarrow's own allocator would reserve all of _MEMORY at once.
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"
    logging.disable()
    found = False
    for name in [word for word in words if word not in flags] or TARGETS:
        counts = _run(name, Path(folder, name).resolve(), flags)
        print(json.dumps(counts), flush=True)
        found = found or bool(counts["found"])
    sys.exit(found)


if __name__ == "__main__":
    main()
