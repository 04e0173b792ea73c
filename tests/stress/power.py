"""The states that a power cut may leave, rebuilt from the calls of a job.

This disk keeps only what POSIX promises. A file is torn until it is synced after its last write. A
change of name is whole or absent, and any of them may be absent until its folder is synced.
"""

import itertools
import os
from collections import Counter

_WRITES = "write", "writev", "pwrite", "pwritev", "ftruncate"
_ALL_SUBSETS_UP_TO = 8
_SAMPLES = 64
TORN = "torn"


class Model:
    """Files and folders are numbers, and the root is 0. A change is a list of (folder, name, what
    it now names), of which the first is in the folder whose sync makes it last."""

    def __init__(self, before, calls):
        self._names, self._count = {0: {}}, 0
        self._changes, self._pending, self._writes, self._synced = [], [], Counter(), Counter()
        self._links = {}  # the path that each symbolic link leads to
        self.old = {}  # the paths of the files that were there before
        for path in sorted(before.rglob("*")):
            name = str(path.relative_to(before))
            self._create(name, is_folder=path.is_dir())
            self.old[self._find(name)] = name
            if path.is_symlink():
                self._links[self._count] = str(path.resolve().relative_to(before))
        self._pending = []
        # Between two syncs the possible states only grow in number, so the last moment has all.
        self._moments = []
        for call, *paths in calls:
            if call in ("fsync", "syncfs"):
                self._note(f"before {call} of {paths[0]}")
            self._follow(call, *paths)
        self._note("")
        self.new = {node: path for path, node in _files(self._names)}

    def _note(self, when):
        self._moments.append((when, len(self._changes), self._pending[:], self._synced.copy()))

    def _find(self, path):
        node = 0
        for name in path.split("/") if path not in ("", ".") else ():
            node = self._names.get(node, {}).get(name)
        return node

    def _change(self, *pairs):
        change = [(self._find(os.path.dirname(x)), os.path.basename(x), node) for x, node in pairs]
        _apply(self._names, change)
        self._pending.append(len(self._changes))
        self._changes.append(change)

    def _create(self, path, *, is_folder):
        self._count += 1
        if is_folder:
            self._names[self._count] = {}
        self._change((path, self._count))

    def _follow(self, call, path, other=None):
        node = self._find(path)
        if call in ("create", "mkdir") and node is None:
            self._create(path, is_folder=call == "mkdir")
        elif call == "symlink":
            self._create(path, is_folder=False)
            self._links[self._count] = other
        elif call in _WRITES:
            self._writes[node] += 1
        elif call in ("unlink", "rmdir"):
            self._change((path, None))
        elif call in ("rename", "replace", "renameat2"):
            self._change((other, node), (path, self._find(other) if call == "renameat2" else None))
        elif call == "fsync":
            self._synced[node] = self._writes[node]
            self._pending = [x for x in self._pending if self._changes[x][0][0] != node]
        elif call == "syncfs":
            self._synced, self._pending = self._writes.copy(), []

    def states(self, random):
        """When the power failed, which is "" after the job's end, and each file or TORN by path."""
        for when, count, pending, synced in self._moments:
            for lost in _subsets(pending, random):
                names = {folder: {} for folder in self._names}
                for number, change in enumerate(self._changes[:count]):
                    if number not in lost:
                        _apply(names, change)
                named = dict(_files(names))
                led = {x: named.get(self._links.get(node, x)) for x, node in named.items()}
                files = [(x, node) for x, node in led.items() if node is not None]
                yield when, {x: n if synced[n] == self._writes[n] else TORN for x, n in files}


def _apply(names, change):
    for folder, name, node in change:
        if node is None:
            names[folder].pop(name, None)
        else:
            names[folder][name] = node


def _files(names, folder=0, start=""):
    for name, node in names[folder].items():
        if node in names:
            yield from _files(names, node, f"{start}{name}/")
        else:
            yield start + name, node


def _subsets(items, random):
    """All of them, or of too many: each item alone, all but each, and some by chance."""
    if len(items) <= _ALL_SUBSETS_UP_TO:
        sizes = range(len(items) + 1)
        return [{*chosen} for size in sizes for chosen in itertools.combinations(items, size)]
    few = [set(), *({item} for item in random.sample(items, min(len(items), _SAMPLES)))]
    some = [{item for item in items if random.random() < 0.5} for _ in range(_SAMPLES)]
    return [*few, *({*items} - chosen for chosen in few), *some]
