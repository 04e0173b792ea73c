"""Runs steps on whichever featkit PYTHONPATH names: a line of JSON in, a line of JSON out.

Each step gets a fork of this process. So it starts as fresh as a command, without the imports.
"""

import json
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path

import featkit

SECONDS_FOR_A_STEP = 120
SUMMARY_FIELDS = (
    *("utterances", "frames", "skipped", "filtered"),
    *("audio_seconds", "device", "backend", "jobs", "preset"),
    *("parts", "parts_made", "trimmed", "lists_to_fix"),
    *("frame_rate", "frame_rate_origin"),
)


def command(arguments):
    sys.argv = ["featkit", *arguments]
    runpy.run_module("featkit", run_name="__main__")


def call(function, arguments, options):
    try:
        summary = getattr(featkit, function)(*arguments, **options)
    except featkit.FeatkitError as error:
        public = [kind.__name__ for kind in type(error).__mro__ if kind.__name__ in featkit.__all__]
        text = "\n  ".join(filter(None, [error.message, error.hint]))
        print(f"raised: {public[0]}\nerror: {text}", file=sys.stderr)
        sys.exit(2 if isinstance(error, featkit.UsageError) else 1)
    fields = {name: getattr(summary, name) for name in SUMMARY_FIELDS if hasattr(summary, name)}
    print(f"returned: {json.dumps(fields)}", file=sys.stderr)


def run(folder, stdin, stdout, stderr, action):
    """Gives the exit status."""
    try:
        signal.alarm(SECONDS_FOR_A_STEP)
        os.chdir(folder)
        writing = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        for descriptor, name in enumerate((stdin, stdout, stderr)):
            os.dup2(os.open(name, writing if descriptor else os.O_RDONLY), descriptor)
        (call if "function" in action else command)(**action)
    except SystemExit as ending:
        return ending.code or 0
    except BaseException:
        traceback.print_exc()
        return os.EX_SOFTWARE
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


def serve():
    import llvmlite.binding  # noqa: F401
    import soundfile  # noqa: F401

    for name in featkit.__all__:
        getattr(featkit, name)
    # Through copies, so that a step finds sys.stdin and sys.stdout unused.
    with open(os.dup(0)) as requests, open(os.dup(1), "w", buffering=1) as replies:
        print(json.dumps(str(Path(featkit.__file__).parents[1])), file=replies)
        for line in requests:
            if not (child := os.fork()):
                status = os.EX_SOFTWARE
                try:
                    status = run(**json.loads(line))
                finally:
                    os._exit(status)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=replies)


if __name__ == "__main__":
    serve()
