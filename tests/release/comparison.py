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
# The release gave libsndfile's words for damage in a FLAC file, which do not say where it is.
_FLAC_ERROR = re.compile(
    rb"flac decoder lost sync|unknown error in flac decoder"
    rb"|at [\d.]+ s \(byte \d+\), a frame is cut short or fails its checksum"
)
_NEW_HINT = re.compile(r"  It can be \S+ to \S+\.")
# The release named neither the archives nor the values.
_REPLACING = re.compile(r"warning: replacing .*: (the last run had another \S+) \(.*\)")
_NEW_IN_SUMMARY = re.compile(
    r", to be indexed by a run without --part|; at [\d and]+ Hz.*"
    r'|, "(sample_rates": \[[^]]*]|resampled": \d+|resampler": "kaldi"|mixed_down": 0)'
    r'|"mixed_down": 0, '
)
_NEW_IN_PACK = re.compile(rb',\n "front_end": \{\n.*?\n \}|,\n "crc32": \d+', re.S)


def _alike(contents):
    if contents.startswith(b'{\n "format": "featkit-pack"'):
        contents = _NEW_IN_PACK.sub(b"", contents).replace(b'"version": 2', b'"version": 1')
    return _FLAC_ERROR.sub(b"FLAC", contents) if len(contents) < 2**16 else contents


def summary(stderr):
    found = "\n".join(filter(_SUMMARY.match, stderr.splitlines()))
    found = _NEW_IN_SUMMARY.sub("", found)
    found = _SUM_OF_SECONDS.sub(lambda match: f"{float(match[0]):.9g}", found)
    return re.sub(r'(backend |"backend": ")numba', r"\1cpu", _TIMES.sub("_", found))


def wording(stderr):
    """Sorted, since threads warn in any order."""
    # The release named the method where --compress itself had changed.
    stderr = stderr.replace("had another --compression-method", "had another --compress")
    # It suggested 1% also where that was too little.
    stderr = re.sub(r"(utterances with --skip-bad) \d+\.", r"\1 1%.", stderr)
    stderr = _REPLACING.sub(r"note: \1", stderr)
    lines = _FIRST_SEEN.sub("KEY", _alike(stderr.encode()).decode()).splitlines()
    return sorted(x for x in lines if not any(y.match(x) for y in (_SUMMARY, _PASSING, _NEW_HINT)))


def _names(folder):
    names = set()
    for parent, folders, files in os.walk(folder):  # It does not follow the link to the inputs.
        for name in (*folders, *files):
            path = Path(parent, name).relative_to(folder)
            if name == "sample_frequency":  # new in a data directory
                continue
            if ".featkit" not in path.parts[:-1] or path.suffix in (".stats", ".record"):
                names.add(path)
    return names


def _record(path):
    heading, body = _alike(path.read_bytes()).split(b"\n", 1)
    record = json.loads(body)
    del record["featkit"]  # the version that made it
    return record | {
        "heading": heading.split()[0],  # Version 2 adds fields, and the checksum covers the times.
        "files": [size for size, *_ in record["files"]],
        "backend": record["backend"].replace("numba", "cpu"),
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
