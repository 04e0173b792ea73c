"""What the readers of all forms of AUDIO share: their context, paths, keys and refusals."""

import logging
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from featkit._audio.sources import URL, AudioSource
from featkit._corpus.utterances import Utterance
from featkit._errors import DataError
from featkit._io.archives import key_problem
from featkit._io.file_types import PeekedInput
from featkit._io.inputs import Inputs
from featkit._io.permission import CommandGate
from featkit._io.specifiers import ASCII_SPACE, from_bytes, split_offset, to_bytes
from featkit._io.spool import Spool
from featkit._io.text import InputProblems
from featkit._options.job import ManifestOptions

_log = logging.getLogger(__name__)

SHARD_RANGE = re.compile(r"\{([0-9]{1,9})\.\.([0-9]{1,9})\}")  # as in shard-{000..127}.tar

# A placeholder for the corpus's folder at the start of a path: $data_root/, ${root}/ or {root}/.
_ROOT_VARIABLE = re.compile(r"(\$[A-Za-z_]\w*|\$?\{[A-Za-z_]\w*\})/+")
_WHITE_SPACE = re.compile(f"[{ASCII_SPACE}]+")


@dataclass(repr=False, eq=False)
class PathSearches:
    """Where files were searched for. The same lists may mean other files at another time or place.

    A cache of a corpus must therefore depend on these too.
    """

    patterns: list[str] = field(default_factory=list)  # of shards, with a `*`
    from_working_directory: bool = False


@dataclass(repr=False, eq=False)
class DialectReport:
    """How AUDIO was understood, for a job's summary and for `inspect`. A wav.scp leaves it empty."""

    names: list[str] = field(default_factory=list)  # Several, if the records or the shards differ.
    columns_by_role: dict[str, list[str]] = field(default_factory=dict)

    def note(self, name: str, columns: Mapping[str, str] | None = None) -> None:
        """Say that some records are in this dialect, and which column holds their "text" and so on.

        Call it for each file or each kind of record, not for each record. Repeats are dropped.
        """
        if name not in self.names:
            self.names.append(name)
        for role, column in (columns or {}).items():
            known = self.columns_by_role.setdefault(role, [])
            if column not in known:
                known.append(column)

    @property
    def name(self) -> str:
        return " and ".join(self.names)

    @property
    def columns(self) -> tuple[tuple[str, str], ...]:
        """Each role with its column, such as `("text", "sentence")`."""
        return tuple((role, " or ".join(names)) for role, names in self.columns_by_role.items())


@dataclass(repr=False, eq=False)
class ReadingContext:
    """What a reader of AUDIO is given, and where it leaves what it finds besides utterances."""

    inputs: Inputs
    problems: InputProblems  # A reader notes a bad line here, and reads on.
    options: ManifestOptions
    gate: CommandGate
    audio_name: str  # what errors call AUDIO
    # Whether AUDIO is a temporary copy of a stream, so that its own name and folder mean nothing.
    is_copy: bool = False

    # What the job wants.
    wants_notes: bool = False  # the text and the speakers
    uses_text: bool = False  # whether AUDIO's own text is stored or served, if it has any
    wants_cuts: bool = False  # the fields of lhotse's cuts, in order to write new cuts
    may_stream: bool = False  # whether it can take audio as that comes by

    # What the reader has found.
    # Whether utterances bring their audio along. A reader sets this before its first utterance.
    is_streaming_audio: bool | None = None
    is_manifest: bool = False  # whether relative paths may start elsewhere than here
    is_list: bool = False  # whether it is a wav.scp or a list of shards, which may run commands
    other_files: Counter[str] = field(default_factory=Counter)  # passed over, by extension
    spool: Spool = field(default_factory=Spool)  # for audio that is brought along
    searches: PathSearches = field(default_factory=PathSearches)
    dialect: DialectReport = field(default_factory=DialectReport)
    shard_names: list[str] = field(default_factory=list)  # all of AUDIO's, once they are known
    table_keys: Any = None  # how the rows of Arrow and Parquet shards get their keys

    _has_warned: bool = False
    _line_of_key: dict[str, int] = field(default_factory=dict)

    def for_another_list(self) -> Self:
        """Return a context for a second list, whose keys may be those of the first."""
        return replace(self, _line_of_key={})

    def claim_key(self, key: str, file_name: str, line: int = 0) -> bool:
        """Return whether the key is valid and has not come before. If not, note the problem."""
        if cause := key_problem(key):
            self.problems.add(
                f"{_place(file_name, line)}: {cause}", "Rename it, or give --key-column."
            )
            return False
        if key not in self._line_of_key:
            self._line_of_key[key] = line
            return True
        first_line = self._line_of_key[key]
        cause = f"{key} is on line {first_line} too" if first_line else f"the key {key} comes twice"
        hint = "Keys must be unique. --key-column names others, such as audio.path, or none."
        self.problems.add(f"{_place(file_name, line)}: {cause}", hint, key)
        return False

    def may_run(self, place: str, command: AudioSource) -> bool:
        """Whether a command may be run. Only a survey goes on after one that may not."""
        return self.gate.admits(f"{place}: {command}", is_in_list=self.is_list)

    def warn_once(self, message: str) -> None:
        """Log the message, unless this input has given a warning already."""
        if not self._has_warned:
            self._has_warned = True
            _log.warning("%s", message)

    def paths_of_manifest(self, manifest: str) -> "ManifestPaths":
        """Return the resolver for the paths in this file, and note that AUDIO is a manifest."""
        self.is_manifest = True
        has_folder = os.path.isfile(manifest) and not self.is_copy
        folder = os.path.dirname(manifest) if has_folder else ""
        return ManifestPaths(self.options.audio_root, folder, self.searches)


def _place(file_name: str, line: int) -> str:
    return f"{file_name}:{line}" if line else file_name


class ManifestPaths:
    """Resolves the paths that a manifest has for its audio.

    --audio-root is either the folder that relative paths start from, or OLD=NEW, which moves the
    paths that start with OLD. Where it names no folder, a relative path is looked for in the
    working directory, beside the manifest, and in `clips` beside the manifest, as Common Voice has
    it. The first path that is found settles the folder for all the later ones.
    """

    def __init__(self, audio_root: str, manifest_folder: str, searches: PathSearches) -> None:
        self._searches = searches
        self._manifest_folder = from_bytes(os.fsencode(manifest_folder))
        self._variable = ""  # the name of the placeholder that paths start with, once one has
        self._root: str | None = None  # until it is settled
        self._old_prefix = self._new_prefix = ""

        root = from_bytes(os.fsencode(audio_root))
        old, _, new = ("", "", root) if os.path.isdir(audio_root) else root.rpartition("=")
        if old:
            self._old_prefix = old.rstrip("/") + "/"
            self._new_prefix = new
        elif new:
            self._root = new

    def source(self, path: str, *, prefers_manifest_folder: bool = False) -> AudioSource:
        """Return the source that a path stands for. A command or a URL is left as it is."""
        if not path or path.endswith("|") or URL.match(path):
            return AudioSource(path)
        if variable := _ROOT_VARIABLE.match(path):
            self._check_same_variable(variable[1].strip("${}"))
            path = path[variable.end() :]
        if self._old_prefix and path.startswith(self._old_prefix):
            return AudioSource(os.path.join(self._new_prefix, path.removeprefix(self._old_prefix)))
        if path.startswith("/"):
            return AudioSource(path)
        if self._root is None:
            self._root = self._search_for_root(path, prefers_manifest_folder)
        path = os.path.join(self._root or "", path)
        return AudioSource("./-" if path == "-" else path)  # A manifest never means standard input.

    def _check_same_variable(self, name: str) -> None:
        if self._variable not in ("", name):
            cause = f"its path starts from {name}, and an earlier one from {self._variable}"
            raise DataError(cause, "--audio-root can stand for only one. Write out the others.")
        self._variable = name

    def _search_for_root(self, path: str, prefers_manifest_folder: bool) -> str | None:
        self._searches.from_working_directory = True
        near_manifest = [self._manifest_folder, os.path.join(self._manifest_folder, "clips")]
        roots = [*near_manifest, ""] if prefers_manifest_folder else ["", *near_manifest]
        file, _ = split_offset(path)
        for root in roots:
            if os.path.exists(to_bytes(os.path.join(root, file))):
                return root
        return None


def first_line_of(file: PeekedInput) -> str:
    """Return the first line that is not blank, by which a form of text may be recognised."""
    text = from_bytes(file.head).removeprefix("\ufeff").strip()
    return text.partition("\n")[0].strip()


def has_extension(name: str, *extensions: str) -> bool:
    """Whether the name ends in one of these, in any case, and perhaps with .gz after it."""
    return name.lower().removesuffix(".gz").endswith(extensions)


# Keys for inputs that have none


def key_from_text(text: str) -> str:
    """Make a key of a name that was never meant to be one, and so may have spaces."""
    return _WHITE_SPACE.sub("_", text)


def key_from_file_name(path: str) -> str:
    """`dev/a/b c.wav` gives `b_c`."""
    return key_from_text(os.path.splitext(os.path.basename(path))[0])


def key_from_path(path: str) -> str:
    """`$data_root/dev/a/b c.wav` gives `dev/a/b_c`."""
    if variable := _ROOT_VARIABLE.match(path):
        path = path[variable.end() :]
    return key_from_text(os.path.splitext(os.path.normpath(path))[0].lstrip("/"))


# Utterances that cannot be made


class UnsupportedUtterance(DataError):
    """A valid record asks for something that featkit cannot do, such as to mix two cuts.

    Unlike a malformed record, this does not stop the job before it starts. The utterance keeps its
    place and fails when its turn comes, so --skip-bad can pass over it. The message starts with a
    verb, since the key is put before it.
    """

    key = ""

    def for_key(self, key: str) -> Self:
        self.key = key
        return self

    def as_utterance(self, place: str) -> Utterance:
        """Return the utterance that fails with this error. `place` is where its record stands."""
        return Utterance(self.key, refused_source(f"{place}: {self.key} {self.message}", self.hint))


def refused_source(message: str, hint: str) -> AudioSource:
    """Return a source that raises this error when it is located or opened."""
    return AudioSource("", kind="refused", fault=(message, hint))
