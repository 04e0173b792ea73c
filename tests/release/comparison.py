"""How two runs of a case differ, apart from the ways in which they may."""

import json
import os
import re
from pathlib import Path

import numpy as np

# The closing line of a command, or what child.py says of a call.
_SUMMARY = re.compile(r"(fbank|mfcc|convert|slice|cmvn|pack): .* skipped|returned: |raised: ")
_TIMES = re.compile(r"(?<=; )[\d.]+ (s|min|h)\b|[\d,]+(?= times real time)")
# Progress and compiling depend on the clock and on earlier cases.
_PASSING = re.compile(r"note: compiling|\w+: [\d,]+ utterances?( of .* left)?$")
# The warning about channels names whichever utterance a thread opened first.
_FIRST_SEEN = re.compile(r"\S+(?= has \d+ channels\. The first)")
# Its last bits depend on the batches.
_SUM_OF_SECONDS = re.compile(r'(?<="audio_seconds": )[\d.]+')
# The release had no record of a table, and so took every one for Kaldi's.
_RATE_ORIGIN = re.compile(r"the default|the table's record|the front end of \w+|\w+/frame_shift")
_NEW_IN_INSPECT = re.compile(
    rb'\n  "(padding_frames|commands_not_run)": 0,|\n  "front_end": (null|\{\n.*?\n  \}),', re.S
)


def _alike(contents):
    if not contents.startswith(b'{\n  "source": '):
        return contents
    return _RATE_ORIGIN.sub("_", _NEW_IN_INSPECT.sub(b"", contents).decode()).encode()


def summary(stderr):
    found = "\n".join(filter(_SUMMARY.match, stderr.splitlines()))
    found = _SUM_OF_SECONDS.sub(lambda match: f"{float(match[0]):.9g}", found)
    return _RATE_ORIGIN.sub("_", _TIMES.sub("_", found))


def wording(stderr):
    """Sorted, since threads warn in any order."""
    lines = _FIRST_SEEN.sub("KEY", stderr).splitlines()
    return sorted(x for x in lines if not (_SUMMARY.match(x) or _PASSING.match(x)))


def _names(folder):
    names = set()
    for parent, folders, files in os.walk(folder):  # It does not follow the link to the inputs.
        for name in (*folders, *files):
            path = Path(parent, name).relative_to(folder)
            if name.endswith(".featkit-info"):  # The release had no such records.
                continue
            if ".featkit" not in path.parts[:-1] or path.suffix in (".stats", ".record"):
                names.add(path)
    return names


def _record(path):
    heading, body = path.read_bytes().split(b"\n", 1)
    record = json.loads(body)
    del record["featkit"]  # the version that made it
    return record | {
        "heading": heading.split()[0],  # Version 3 adds a field, and the checksum covers the times.
        "files": [size for size, *_ in record["files"]],
    }


def _record_difference(released, new):
    released, new = _record(released), _record(new)
    for field, value in released.items():
        if new.get(field) != value:
            return f"`{field}` was {value!s:.300}, and is {new.get(field)!s:.300}"
    return None


def _byte_difference(released, new):
    released, new = _alike(released.read_bytes()), _alike(new.read_bytes())
    if released == new:
        return None
    shared = min(len(released), len(new))
    unequal = np.frombuffer(released, "u1", shared) != np.frombuffer(new, "u1", shared)
    offset = int(unequal.argmax()) if unequal.any() else shared
    return (
        f"first differs at byte {offset}: was {released[offset : offset + 16]} of {len(released)} "
        f"bytes, and is {new[offset : offset + 16]} of {len(new)}"
    )


def file_differences(released, new):
    """A line for each file that differs between two folders."""
    old_names, new_names = _names(released), _names(new)
    for name in sorted(old_names | new_names):
        if name not in old_names or name not in new_names:
            yield f"{name}: only the {'release' if name in old_names else 'working tree'} left it"
        elif (released / name).is_file():
            compare = _record_difference if name.suffix == ".record" else _byte_difference
            if difference := compare(released / name, new / name):
                yield f"{name}: {difference}"


def ending_differences(released, new):
    if released.status != new.status:
        yield f"exit status: was {released.status}, and is {new.status}\n{new.stderr}"
    elif summary(released.stderr) != summary(new.stderr):
        yield f"summary: was\n  {summary(released.stderr)}\nand is\n  {summary(new.stderr)}"
