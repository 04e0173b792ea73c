"""What the generators of all forms of AUDIO share while they read."""

import logging
import os
import re
from collections import Counter
from dataclasses import dataclass, field, replace

from featkit._audio.sources import URL, AudioSource
from featkit._corpus.utterances import Utterance
from featkit._errors import DataError
from featkit._io.archives import key_problem
from featkit._io.inputs import Inputs
from featkit._io.permission import CommandGate
from featkit._io.specifiers import ASCII_SPACE, from_bytes, split_offset, to_bytes
from featkit._io.spool import Spool
from featkit._io.text import InputProblems
from featkit._options.job import ManifestOptions

SHARD_RANGE = re.compile(r"\{([0-9]{1,9})\.\.([0-9]{1,9})\}")
_ROOT = re.compile(r"(\$[A-Za-z_]\w*|\$?\{[A-Za-z_]\w*\})/+")
_SPACES = re.compile(f"[{ASCII_SPACE}]+")


@dataclass
class PathSearches:
    """Where files were looked for, so that the same lists may mean others at another time."""

    patterns: list[str] = field(default_factory=list)
    from_working_directory: bool = False


@dataclass
class ReadingContext:
    inputs: Inputs
    problems: InputProblems
    options: ManifestOptions
    gate: CommandGate
    audio_name: str  # AUDIO, for errors
    is_copy: bool = False  # of a stream, so that its own name and place mean nothing
    wants_notes: bool = False
    wants_cuts: bool = False
    may_stream: bool = False  # whether the job can take audio as it comes by
    is_streaming_audio: bool | None = None  # The form says so before its first utterance.
    is_manifest: bool = False  # whose paths may start elsewhere
    is_list: bool = False  # a wav.scp or a list of shards, whose lines are commands by custom
    other_files: Counter[str] = field(default_factory=Counter)  # by extension
    spool: Spool = field(default_factory=Spool)
    searches: PathSearches = field(default_factory=PathSearches)
    _has_warned: bool = False
    _seen: dict[str, int] = field(default_factory=dict)

    def for_another_list(self) -> "ReadingContext":
        """For another list, with keys of its own."""
        return replace(self, _seen={})

    def is_new(self, key: str, name: str, line: int = 0) -> bool:
        """If the key is unfit or has come before, that is noted as a problem."""
        count, place = len(self._seen), f"{name}:{line}" if line else name
        if problem := key_problem(key):
            self.problems.add(f"{place}: {problem}", "Rename it, or give --key-column.")
            return False
        first = self._seen.setdefault(key, line)
        if len(self._seen) == count:
            cause = f"{key} is on line {first} too" if first else f"the key {key} comes twice"
            hint = "Keys must be unique. --key-column names others, such as audio.path, or none."
            self.problems.add(f"{place}: {cause}", hint, key)
        return len(self._seen) > count

    def warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logging.getLogger(__name__).warning("%s", message)

    def may_run(self, place: str, command: AudioSource) -> bool:
        """False only in a survey. Any other job ends at a command that it may not run."""
        return self.gate.admits(f"{place}: {command}", is_in_list=self.is_list)

    def paths(self, manifest: str) -> "ManifestPaths":
        self.is_manifest = True
        is_beside = os.path.isfile(manifest) and not self.is_copy
        beside = os.path.dirname(manifest) if is_beside else ""
        return ManifestPaths(self.options.audio_root, beside, self.searches)


class ManifestPaths:
    """Where a manifest's relative paths start. The first one that is found settles it for all."""

    def __init__(self, root: str, beside: str, searches: PathSearches) -> None:
        self._searches = searches
        old, _, new = from_bytes(os.fsencode(root)).rpartition("\0" if os.path.isdir(root) else "=")
        self._moved, self._root = (
            (old.rstrip("/") + "/", new) if old else None,
            None if old else new or None,
        )
        self._beside, self._variable = from_bytes(os.fsencode(beside)), ""

    def source(self, path: str, *, is_beside_first: bool = False) -> AudioSource:
        if not path or path.endswith("|") or URL.match(path):
            return AudioSource(path)
        if variable := _ROOT.match(path):
            name, path = variable[1].strip("${}"), path[variable.end() :]
            if (first := self._variable or name) != name:
                hint = "--audio-root can stand for only one. Write out the others."
                raise DataError(
                    f"its path starts from {name}, and an earlier one from {first}", hint
                )
            self._variable = name
        if self._moved and path.startswith(self._moved[0]):
            return AudioSource(os.path.join(self._moved[1], path.removeprefix(self._moved[0])))
        if path.startswith("/"):
            return AudioSource(path)
        if self._root is None:
            self._searches.from_working_directory = True
            near = [self._beside, os.path.join(self._beside, "clips")]
            for root in [*near, ""] if is_beside_first else ["", *near]:
                if os.path.exists(to_bytes(os.path.join(root, split_offset(path)[0]))):
                    self._root = root
                    break
        path = os.path.join(self._root or "", path)
        return AudioSource("./-" if path == "-" else path)


def made_key(text: str) -> str:
    """Of a name that was never meant to be one."""
    return _SPACES.sub("_", text)


def path_key(path: str) -> str:
    path = path[variable.end() :] if (variable := _ROOT.match(path)) else path
    return made_key(os.path.splitext(os.path.normpath(path))[0].lstrip("/"))


def stem(path: str) -> str:
    return made_key(os.path.splitext(os.path.basename(path))[0])


class UnsupportedUtterance(DataError):
    """A sound line asks for what cannot be done, so its utterance is bad. It starts with a verb."""

    key = ""

    def of(self, key: str) -> "UnsupportedUtterance":
        self.key = key
        return self

    def at(self, place: str) -> Utterance[AudioSource]:
        return Utterance(self.key, refused_source(f"{place}: {self.key} {self.message}", self.hint))


def refused_source(message: str, hint: str) -> AudioSource:
    return AudioSource("", 0, "refused", fault=(message, hint))
