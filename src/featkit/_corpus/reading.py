"""What the readers of all forms of AUDIO share: their context, paths, keys and refusals."""

import filecmp
import logging
import os
import re
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from featkit._audio.sources import URL, AudioSource
from featkit._corpus.utterances import Utterance
from featkit._errors import DataError, JobError
from featkit._io.archives import key_problem
from featkit._io.file_types import PeekedInput
from featkit._io.inputs import Inputs
from featkit._io.permission import CommandGate
from featkit._io.specifiers import ASCII_SPACE, from_bytes, split_offset, to_bytes
from featkit._io.spool import Spool
from featkit._io.text import InputProblems
from featkit._options.job import ManifestOptions

_log = logging.getLogger(__name__)

# Where a relative path may start: here, beside the manifest, or in a folder beside the manifest.
SearchFolder = Literal["working", "manifest", "clips", "wavs"]
_USUAL_FOLDERS: tuple[SearchFolder, ...] = ("working", "manifest", "clips")

# A placeholder for the corpus's folder at the start of a path: $data_root/, ${root}/ or {root}/.
_ROOT_VARIABLE = re.compile(r"(\$[A-Za-z_]\w*|\$?\{[A-Za-z_]\w*\})/+")
_WHITE_SPACE = re.compile(f"[{ASCII_SPACE}]+")
_REPEATED_KEY_HINT = (
    "Keys must be unique. --key-column names their column. `--key-column none` makes them of the "
    "files' names and the times, and `--key-column path` of whole paths."
)


@dataclass(repr=False, eq=False)
class PathSearches:
    """Where files were searched for. The same lists may mean other files at another time or place.

    A cache of a corpus must therefore depend on these too.
    """

    patterns: list[str] = field(default_factory=list)  # of shards, with a `*`
    from_working_directory: bool = False


@dataclass(repr=False, eq=False)
class DialectReport:
    """How AUDIO was understood, for the summary and `inspect`. A wav.scp leaves it empty."""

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
    may_use_second_core: bool = True  # to parse a large manifest
    may_stream: bool = False  # whether it can take audio as that comes by

    # What the reader has found.
    # Whether utterances bring their audio along. A reader sets this before its first utterance.
    is_streaming_audio: bool | None = None
    is_manifest: bool = False  # whether relative paths may start elsewhere than here
    is_list: bool = False  # whether it is a wav.scp or a list of shards, which may run commands
    skipped_rows: int = 0  # that the manifest itself says to leave out
    other_files: Counter[str] = field(default_factory=Counter)  # passed over, by extension
    spool: Spool = field(default_factory=Spool)  # for audio that is brought along
    searches: PathSearches = field(default_factory=PathSearches)
    dialect: DialectReport = field(default_factory=DialectReport)
    shard_names: list[str] = field(default_factory=list)  # all of AUDIO's, once they are known
    shard_label: str = ""  # the path of the shard that is being read, for --key-column path
    table_keys: Any = None  # how the rows of Arrow and Parquet shards get their keys

    # For each key that was made from a path, a hash of any times and channel of its first row.
    stretch_of_key: dict[str, int] = field(default_factory=dict)

    _warned_of: set[str] = field(default_factory=set)
    _line_of_key: dict[str, int] = field(default_factory=dict)

    def for_another_list(self) -> Self:
        """Return a context for a second list, whose keys may be those of the first."""
        return replace(self, _line_of_key={}, stretch_of_key={})

    def has_key(self, key: str) -> bool:
        return key in self._line_of_key

    def claim_key(self, key: str, file_name: str, line: int = 0, hint: str = "") -> bool:
        """Return whether the key is valid and has not come before. If not, note the problem.

        `hint` says what to do about a repeated key, if a manifest's remedies would not work.
        """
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
        self.problems.add(f"{_place(file_name, line)}: {cause}", hint or _REPEATED_KEY_HINT, key)
        return False

    def may_run(self, place: str, command: AudioSource) -> bool:
        """Whether a command may be run. Only a survey goes on after one that may not."""
        return self.gate.admits(f"{place}: {command}", is_in_list=self.is_list)

    def warn_once(self, topic: str, message: str) -> None:
        """Log the message, unless this input has given one on this topic already."""
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            _log.warning("%s", message)

    def report_skipped_rows(self) -> None:
        """Call this once all of AUDIO has been read."""
        if not self.skipped_rows:
            return
        message = f"{self.audio_name}: _skipme leaves out {self.skipped_rows} of its rows"
        if self._line_of_key:
            self.warn_once("skipped rows", message)
        else:
            self.problems.add(f"{message}, and none remains", "Remove that field to read them.")

    def paths_of_manifest(
        self,
        manifest: str,
        folders: tuple[SearchFolder, ...] = _USUAL_FOLDERS,
        *,
        root: str = "",
        is_strict: bool = False,
    ) -> "ManifestPaths":
        """Return the resolver for the paths in this file, and note that AUDIO is a manifest."""
        self.is_manifest = True
        has_folder = os.path.isfile(manifest) and not self.is_copy
        folder = os.path.dirname(manifest) if has_folder else ""
        beside = from_bytes(os.fsencode(folder))
        places = {"working": "", "manifest": beside}
        candidates = [places.get(name, os.path.join(beside, name)) for name in folders]
        strict_manifest = manifest if is_strict else ""
        return ManifestPaths(
            self.options.audio_root, candidates, self.searches, root, strict_manifest
        )


def _place(file_name: str, line: int) -> str:
    return f"{file_name}:{line}" if line else file_name


class ManifestPaths:
    """Resolves the paths that a manifest has for its audio.

    --audio-root is either the folder that relative paths start from, or OLD=NEW, which moves the
    paths that start with OLD. Where it names no folder, paths start from any `listed_root`, and a
    relative one is looked for in the `candidates`. The first path that is found settles the folder
    for the later ones, unless an earlier candidate has them too.

    A manifest that is named as `strict_manifest` has no rule of its own. If its path means one file
    in the working directory and another beside the manifest, that is an error.
    """

    def __init__(
        self,
        audio_root: str,
        candidates: list[str],
        searches: PathSearches,
        listed_root: str = "",
        strict_manifest: str = "",
    ) -> None:
        self._searches = searches
        self._candidates = candidates
        self._listed_root = listed_root
        self._strict_manifest = strict_manifest
        self._rivals: list[str] = []  # the other folders that each path must be looked for in
        self._variable = ""  # the name of the placeholder that paths start with, once one has
        self._root: str | None = None  # with a slash at its end, once it is settled
        self._old_prefix = self._new_prefix = ""

        root = from_bytes(os.fsencode(audio_root))
        old, _, new = ("", "", root) if os.path.isdir(audio_root) else root.rpartition("=")
        if old:
            self._old_prefix = old.rstrip("/") + "/"
            self._new_prefix = new
        elif new:
            self._root = os.path.join(new, "")
            self._listed_root = ""

    def source(self, path: str) -> AudioSource:
        """Return the source that a path stands for. A command or a URL is left as it is."""
        if not path or path.endswith("|") or ("://" in path and URL.match(path)):
            return AudioSource(path)
        if path[0] in "${" and (variable := _ROOT_VARIABLE.match(path)):
            self._check_same_variable(variable[1].strip("${}"))
            path = path[variable.end() :]
        if self._listed_root:
            path = os.path.join(self._listed_root, path)
        if self._old_prefix and path.startswith(self._old_prefix):
            return AudioSource(os.path.join(self._new_prefix, path.removeprefix(self._old_prefix)))
        if path.startswith("/"):
            return AudioSource(path)
        if self._root is None:
            self._settle_root(path)
        root = self._root_among_rivals(path) if self._rivals else self._root
        path = (root or "") + path
        return AudioSource("./-" if path == "-" else path)  # A manifest never means standard input.

    def _check_same_variable(self, name: str) -> None:
        if self._variable not in ("", name):
            cause = f"its path starts from {name}, and an earlier one from {self._variable}"
            raise DataError(cause, "--audio-root can stand for only one. Write out the others.")
        self._variable = name

    def _settle_root(self, path: str) -> None:
        self._searches.from_working_directory = True
        # Each folder counts once, since the manifest may be in the working directory.
        by_real_path: dict[bytes, str] = {}
        for folder in self._candidates:
            real_path = os.path.realpath(to_bytes(folder))
            if os.path.isdir(real_path):
                by_real_path.setdefault(real_path, os.path.join(folder, ""))
        roots = list(by_real_path.values())
        number = next((n for n, root in enumerate(roots) if _exists(root + path)), None)
        if number is None:
            return
        self._root = roots[number]
        self._rivals = roots[:number]
        if self._strict_manifest:
            _, manifest_folder, *_ = self._candidates
            is_elsewhere = os.path.join(manifest_folder, "") in roots[1:]
            self._rivals = ([""] if number else roots[1:]) if is_elsewhere else []

    def _root_among_rivals(self, path: str) -> str | None:
        """Return the root for a path that may be in another folder than the earlier paths."""
        for rival in self._rivals:
            if not _exists(rival + path):
                continue
            if not self._strict_manifest:
                return rival
            ours, other = (split_offset(f"{root}{path}")[0] for root in (self._root, rival))
            if _are_different_files(to_bytes(ours), to_bytes(other)):
                folder = (rival or self._root or "").rstrip("/") or "/"
                raise JobError(
                    f"{self._strict_manifest}: {path} is one file in the current folder, and "
                    f"another in {folder}",
                    f"Choose with --audio-root . or --audio-root {shlex.quote(folder)}",
                )
        return self._root


def _exists(path: str) -> bool:
    """The path may be that of an entry in an archive."""
    file = split_offset(path)[0] if ":" in path else path
    return os.access(to_bytes(file), os.F_OK)


def _are_different_files(one: bytes, other: bytes) -> bool:
    try:
        return not (os.path.samefile(one, other) or filecmp.cmp(one, other, shallow=False))
    except OSError:  # That is reported if the file is used.
        return False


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
    has_none = " " not in text and text.isprintable()
    return text if has_none else _WHITE_SPACE.sub("_", text)


def key_from_file_name(path: str) -> str:
    """`dev/a/b c.wav` gives `b_c`."""
    return key_from_text(_without_extension(path.rpartition("/")[2]))


def key_from_path(path: str) -> str:
    """`$data_root/dev/a/b c.wav` gives `dev/a/b_c`."""
    if path.startswith(("$", "{")) and (variable := _ROOT_VARIABLE.match(path)):
        path = path[variable.end() :]
    return key_from_text(_without_extension(os.path.normpath(path)).lstrip("/"))


def _without_extension(path: str) -> str:
    """As `os.path.splitext`, which is slow for a million rows."""
    stem, _, extension = path.rpartition(".")
    is_usual = stem[-1:].isalnum() and "/" not in extension
    return stem if is_usual else os.path.splitext(path)[0]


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
