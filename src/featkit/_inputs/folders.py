"""A folder of audio files in place of a list."""

import os
from collections import Counter
from collections.abc import Iterator

from featkit._errors import DataError
from featkit._inputs.reading import made_key, path_key, stem
from featkit._streams.framing import key_problem
from featkit._streams.lines import Problems
from featkit._streams.names import from_bytes, to_bytes


def keyed(paths: list[str], folder: str | None, problems: Problems) -> list[tuple[str, str]]:
    """(key, path), sorted by key in the C locale. A key is the stem, or the path from `folder`."""
    found: dict[str, str] = {}
    hint = "Rename the file, or list the files in a wav.scp with keys of your own."
    way_out = hint if folder else f"{hint} --key-column path keys them by their paths."
    paths = sorted(paths)
    keys = _path_keys(paths, folder) if folder else map(stem, paths)
    for key, path in zip(keys, paths, strict=True):
        if problem := key_problem(key):
            problems.add(f"{path}: {problem}", hint)
        elif found.setdefault(key, path) != path:
            problems.add(f"{found[key]} and {path} would both have the key {key}", way_out)
    return sorted(found.items(), key=lambda item: to_bytes(item[0]))


def _path_keys(paths: list[str], folder: str) -> list[str]:
    """Files that differ only in their extensions keep those."""
    within = [path.removeprefix(folder).lstrip("/") for path in paths]
    counts = Counter(keys := [*map(path_key, within)])
    return [made_key(x) if counts[key] > 1 else key for key, x in zip(keys, within, strict=True)]


def find_files(folder: str) -> Iterator[str]:
    """At any depth. Links to folders are followed, each folder once."""

    def refuse(error: OSError) -> None:
        raise DataError(f"cannot list {os.fsdecode(error.filename)}: {error.strerror}")

    visited = set()
    for parent, folders, files in os.walk(os.fsencode(folder), onerror=refuse, followlinks=True):
        status = os.stat(parent)
        if (status.st_dev, status.st_ino) in visited:
            folders.clear()
            continue
        visited.add((status.st_dev, status.st_ino))
        for name in files:
            path = os.path.join(parent, name)
            if not os.path.splitext(name)[1] and not os.path.exists(path):
                cause = f"{from_bytes(path)} is a link to nothing, and may be a folder of audio"
                raise DataError(cause, "Mount its disk, or remove the link.")
            # macOS leaves a ._name file of attributes beside each file that it copies.
            if not name.startswith(b"._"):
                yield from_bytes(path)
