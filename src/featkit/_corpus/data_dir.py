"""The lists of a Kaldi data directory, and what they must hold to agree with each other.

Kaldi's validate_data_dir.sh wants every list sorted, and with one line for each utterance, speaker
or recording. `DataDirLists` tells which lists fall short of that, and what fix_data_dir.sh would
leave in them.
"""

import io
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from featkit._errors import DataError, JobError
from featkit._io.inputs import Inputs
from featkit._io.specifiers import to_bytes
from featkit._io.text import UNIQUE_KEYS_HINT, InputProblems, KeyedList, split_fields

T = TypeVar("T")

_log = logging.getLogger(__name__)

# The lists that Kaldi checks, and what their keys are. Without a segments file, the recordings are
# the utterances. spk2utt is not among them, since it follows from utt2spk.
LIST_KEY_KINDS = {
    "utt2spk": "utterance",
    "segments": "utterance",
    "text": "utterance",
    "vad.scp": "utterance",
    "utt2lang": "utterance",
    "utt2uniq": "utterance",
    "utt2warp": "utterance",
    "spk2gender": "speaker",
    "spk2warp": "speaker",
    "wav.scp": "recording",
    "reco2dur": "recording",
    "reco2file_and_channel": "recording",
}
CHECKED_LISTS = (*LIST_KEY_KINDS, "spk2utt")
# fix_data_dir.sh drops no utterance for want of a line in these.
_LISTS_THAT_MAY_LACK_KEYS = (
    "vad.scp",
    "utt2uniq",
    "utt2warp",
    "spk2warp",
    "reco2dur",
    "reco2file_and_channel",
)

# The files that commands look for in a data directory, which include those of features.
UTTERANCE_LISTS = (
    "utt2spk",
    "segments",
    "wav.scp",
    "feats.scp",
    "text",
    "utt2dur",
    "utt2num_frames",
)
SPEAKER_LISTS = ("spk2utt", "cmvn.scp", "spk2gender")

_FIRST_WORD_OF_LINE = re.compile(rb"[^\S\n]*(\S*).*\n")
_ALL_BUT_SPACING = bytes(range(ord("!"), 256))


def data_dir_files(folder: str) -> dict[str, str]:
    """Return the paths of a data directory's files by name, or nothing if `folder` is not one."""
    paths = {name: os.path.join(folder, name) for name in UTTERANCE_LISTS + SPEAKER_LISTS}
    present = {name: path for name, path in paths.items() if os.path.isfile(path)}
    return present if "wav.scp" in present or "feats.scp" in present else {}


class DataDir:
    """A data directory, which need not exist yet."""

    def __init__(self, path: str) -> None:
        self.path = path

    def check(self) -> None:
        """Raise `DataError` unless the directory has the lists that features are made from."""
        if not os.path.isdir(self.path):
            raise DataError(f"there is no data directory {self.path}")
        if not self.has("wav.scp"):
            raise DataError(f"{self.path} has no wav.scp")
        if not self.has("utt2spk"):
            utterances = "segments" if self.has("segments") else "wav.scp"
            command = f"awk '{{print $1, $1}}' {utterances} > utt2spk"
            hint = f"If the speakers are unknown, run there: {command}"
            raise DataError(f"{self.path} has no utt2spk", hint)

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def has(self, name: str) -> bool:
        return os.path.lexists(self.file(name))  # A broken link is an error, not a missing list.

    def table(self, name: str) -> str:
        """Return a list's rspecifier, so that nothing in the directory's name is taken for one."""
        return f"ark:{self.file(name)}"


class FixableProblems(InputProblems):
    """For --fix: a key may come twice in this directory's lists. As in Kaldi, the first counts."""

    def __init__(self, directory: DataDir) -> None:
        super().__init__()
        self._fixable_files = set(map(directory.file, CHECKED_LISTS))

    def add_repeat(self, file: str, line: int, key: str, first_line: int) -> None:
        if file not in self._fixable_files:
            super().add_repeat(file, line, key, first_line)


class DataDirLists:
    """The contents of every list in a data directory, as they were before the job.

    Lists that may be rewritten are read `strictly`: each must be readable, and is parsed into
    `lines`. With `fixing`, a key that has two different lines is a warning and not an error.

    The methods take keys by their kind, as in `gaps(utterance=..., speaker=..., recording=...)`.
    """

    def __init__(self, directory: DataDir, inputs: Inputs, *, strictly: bool, fixing: bool) -> None:
        self._contents: dict[str, bytes] = {}
        self.lines: dict[str, dict[str, bytes]] = {}  # by the name of the list, and then by key
        for name in filter(directory.has, CHECKED_LISTS):
            try:
                with inputs.open(directory.file(name)) as file:
                    contents = file.read()
            except DataError as error:
                if strictly or isinstance(error, JobError):
                    raise
                contents = b""
            self._contents[name] = contents

            if not strictly or name not in LIST_KEY_KINDS:
                continue
            if not contents and name in _LISTS_THAT_MAY_LACK_KEYS:
                self.lines[name] = {}
            else:
                self.lines[name] = _lines_by_key(directory.table(name), contents, inputs, fixing)

    def first_list_lacking(self, **keys: str) -> str:
        """Return the name of a list that needs a line for one of these keys and has none, or ""."""
        for name, lines in self.lines.items():
            if name not in _LISTS_THAT_MAY_LACK_KEYS and keys[LIST_KEY_KINDS[name]] not in lines:
                return name
        return ""

    def gaps(self, **keys: list[str]) -> dict[str, list[str]]:
        """Return the keys that are missing from each of the lists that may lack some."""
        gaps = {}
        for name in _LISTS_THAT_MAY_LACK_KEYS:
            if name in self.lines:
                lines = self.lines[name]
                if missing := [key for key in keys[LIST_KEY_KINDS[name]] if key not in lines]:
                    gaps[name] = missing
        return gaps

    def mended(self, spk2utt: list[bytes], **keys: list[str]) -> dict[str, list[bytes]]:
        """Return the lists that Kaldi would not accept beside these sorted keys, by name.

        If the lists were read strictly, each comes with the lines that it should have. `spk2utt`
        are the lines that spk2utt should have.
        """
        encoded_keys = {kind: to_bytes("\n".join(x)).split(b"\n") for kind, x in keys.items()}
        mended = {}
        for name, kind in LIST_KEY_KINDS.items():
            if name not in self._contents or self._satisfies_kaldi(name, encoded_keys[kind]):
                continue
            lines = self.lines.get(name, {})
            new_lines = [lines[key] for key in keys[kind] if key in lines]
            # A list that may lack keys can fall short, and yet have nothing to mend.
            is_unchanged = self.lines and b"\n".join([*new_lines, b""]) == self._contents[name]
            if not is_unchanged:
                mended[name] = new_lines

        old_lines = self._contents.get("spk2utt", b"").splitlines()
        has_same_words = [b" ".join(line.split()) for line in old_lines] == spk2utt
        if not (has_same_words and self._satisfies_kaldi("spk2utt", encoded_keys["speaker"])):
            mended["spk2utt"] = spk2utt
        return mended

    def _satisfies_kaldi(self, name: str, keys: list[bytes]) -> bool:
        """Whether a list has just these keys in this order, and no CRLF or blank line."""
        contents = self._contents[name]
        if not contents.endswith(b"\n") or b"\r" in contents or b"\0" in contents:
            return False
        if name == "utt2spk":  # Kaldi sorts its whole lines, so they must all be spaced alike.
            spacings = contents.translate(None, _ALL_BUT_SPACING).split(b"\n")[:-1]
            if len(set(spacings)) > 1:
                return False
        return _FIRST_WORD_OF_LINE.findall(contents) == keys


def _lines_by_key(name: str, contents: bytes, inputs: Inputs, fixing: bool) -> dict[str, bytes]:
    """Return the first line of each key, with one space after the key.

    A line that is only repeated says nothing new, so only a different second line is a problem.
    """
    problems = InputProblems()
    file = KeyedList(name, "KEY VALUE", inputs, problems, io.BytesIO(contents))
    lines: dict[str, bytes] = {}
    conflicts: list[tuple[int, str]] = []
    for number, text in file.lines():
        key, *rest = split_fields(text, 1)
        line = to_bytes(" ".join([key, *rest]))
        if lines.setdefault(key, line) != line:
            conflicts.append((number, f"{key} has another line too"))

    if not fixing:
        for number, cause in conflicts:
            file.refuse(number, cause, UNIQUE_KEYS_HINT)
    problems.raise_if_any()
    if conflicts:
        number, cause = conflicts[0]
        others = f", here and in {len(conflicts) - 1} more cases" if len(conflicts) > 1 else ""
        _log.warning("%s:%d: %s. The first is kept%s.", file.name, number, cause, others)
    return lines


def group_by_speaker(speakers: Iterable[str], items: Iterable[T]) -> list[tuple[str, list[T]]]:
    """Return each speaker, sorted in the C locale, with its items in their order."""
    groups: dict[str, list[T]] = defaultdict(list)
    for speaker, item in zip(speakers, items, strict=True):
        groups[speaker].append(item)
    return [(speaker, groups[speaker]) for speaker in sorted(groups, key=to_bytes)]


def spk2utt_lines(speakers: Mapping[str, str], sorted_keys: Sequence[str]) -> list[bytes]:
    """Return the lines of spk2utt for these utterances, given the speaker of each."""
    groups = group_by_speaker(map(speakers.__getitem__, sorted_keys), sorted_keys)
    return [to_bytes(" ".join([speaker, *keys])) for speaker, keys in groups]
