"""The lists of a Kaldi data directory, and what they must hold to agree with each other."""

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

# The lists that Kaldi checks, by what their keys are. spk2utt follows utt2spk. Without segments,
# the recordings are the utterances.
LIST_KEY_KINDS = {
    **dict.fromkeys(("utt2spk", "segments", "text", "vad.scp", "utt2lang"), "utterance"),
    **dict.fromkeys(("utt2uniq", "utt2warp"), "utterance"),
    **dict.fromkeys(("spk2gender", "spk2warp"), "speaker"),
    **dict.fromkeys(("wav.scp", "reco2dur", "reco2file_and_channel"), "recording"),
}
CHECKED_LISTS = (*LIST_KEY_KINDS, "spk2utt")
# fix_data_dir.sh drops no utterance for want of a line in these.
_MAY_LACK = "vad.scp", "utt2uniq", "utt2warp", "spk2warp", "reco2dur", "reco2file_and_channel"
_FIRST_WORD = re.compile(rb"[^\S\n]*(\S*).*\n")
_PRINTING = bytes(range(ord("!"), 256))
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


def data_dir_files(folder: str) -> dict[str, str]:
    """The paths of a data directory's files by name, or nothing if this is not one."""
    paths = {name: os.path.join(folder, name) for name in UTTERANCE_LISTS + SPEAKER_LISTS}
    paths = {name: path for name, path in paths.items() if os.path.isfile(path)}
    return paths if paths.keys() & {"wav.scp", "feats.scp"} else {}


class DataDir:
    def __init__(self, path: str) -> None:
        self.path = path

    def check(self) -> None:
        if not os.path.isdir(path := self.path):
            raise DataError(f"there is no data directory {path}")
        if not self.has("wav.scp"):
            raise DataError(f"{path} has no wav.scp")
        if not self.has("utt2spk"):
            keys = "segments" if self.has("segments") else "wav.scp"
            hint = (
                f"If the speakers are unknown, run there: awk '{{print $1, $1}}' {keys} > utt2spk"
            )
            raise DataError(f"{path} has no utt2spk", hint)

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def has(self, name: str) -> bool:
        return os.path.lexists(self.file(name))  # A broken link is an error, not a missing list.

    def table(self, name: str) -> str:
        """A specifier, so that nothing in the directory's name is taken for one."""
        return f"ark:{self.file(name)}"


class FixableProblems(InputProblems):
    """A key may come twice in this directory's lists. As in Kaldi, its first line counts."""

    def __init__(self, directory: DataDir) -> None:
        super().__init__()
        self._files = set(map(directory.file, CHECKED_LISTS))

    def add_repeat(self, file: str, line: int, key: str, first_line: int) -> None:
        if file not in self._files:
            super().add_repeat(file, line, key, first_line)


class DataDirLists:
    """Every list as it was before the work. Those that may be rewritten are read `strictly`."""

    def __init__(self, directory: DataDir, inputs: Inputs, *, strictly: bool, fixing: bool) -> None:
        self._texts: dict[str, bytes] = {}
        self.lines: dict[str, dict[str, bytes]] = {}
        for name in filter(directory.has, CHECKED_LISTS):
            try:
                with inputs.open(directory.file(name)) as file:
                    self._texts[name] = text = file.read()
            except DataError as error:
                if strictly or isinstance(error, JobError):
                    raise
                self._texts[name] = b""
            if strictly and name in LIST_KEY_KINDS:
                is_empty = name in _MAY_LACK and not text
                self.lines[name] = (
                    {} if is_empty else _by_key(directory.table(name), text, inputs, fixing)
                )

    def first_list_lacking(self, **keys: str) -> str:
        """The name of a list that has no line for this utterance, speaker or recording."""
        needed = (x for x in self.lines if x not in _MAY_LACK)
        return next((x for x in needed if keys[LIST_KEY_KINDS[x]] not in self.lines[x]), "")

    def gaps(self, **keys: list[str]) -> dict[str, list[str]]:
        """The keys that each list lacks, though their utterances are kept."""
        lists = {name: self.lines[name] for name in _MAY_LACK if name in self.lines}
        gaps = {
            x: [k for k in keys[LIST_KEY_KINDS[x]] if k not in lines] for x, lines in lists.items()
        }
        return {name: own for name, own in gaps.items() if own}

    def mended(self, spk2utt: list[bytes], **keys: list[str]) -> dict[str, list[bytes]]:
        """The lists that Kaldi would not accept beside these sorted keys of each kind. If they
        were read strictly, each has the lines that it would."""
        words = {kind: to_bytes("\n".join(own)).split(b"\n") for kind, own in keys.items()}
        mended = {}
        for name in filter(self._texts.__contains__, LIST_KEY_KINDS):
            if not self._holds(name, words[kind := LIST_KEY_KINDS[name]]):
                lines = self.lines.get(name, {})
                own = [lines[key] for key in keys[kind] if key in lines]
                if not self.lines or b"\n".join([*own, b""]) != self._texts[name]:
                    mended[name] = own
        found = [b" ".join(line.split()) for line in self._texts.get("spk2utt", b"").splitlines()]
        is_right = found == spk2utt and self._holds("spk2utt", words["speaker"])
        return mended if is_right else mended | {"spk2utt": spk2utt}

    def _holds(self, name: str, keys: list[bytes]) -> bool:
        """Kaldi minds CRLF and blank lines, and in utt2spk, which it sorts, uneven spacing."""
        text = self._texts[name]
        if not text.endswith(b"\n") or b"\r" in text or b"\0" in text:
            return False
        spacings = text.translate(None, _PRINTING).split(b"\n")[:-1] if name == "utt2spk" else ()
        return _FIRST_WORD.findall(text) == keys and len(set(spacings)) <= 1


def _by_key(name: str, text: bytes, inputs: Inputs, fixing: bool) -> dict[str, bytes]:
    problems, lines, dropped = InputProblems(), dict[str, bytes](), []
    file = KeyedList(name, "KEY VALUE", inputs, problems, io.BytesIO(text))
    for number, found in file.lines():
        key, *rest = split_fields(found, 1)
        # A line that is only repeated says nothing new, and one copy of it is kept.
        if lines.setdefault(key, line := to_bytes(" ".join([key, *rest]))) != line:
            dropped.append((number, f"{key} has another line too"))
    for number, cause in () if fixing else dropped:
        file.refuse(number, cause, UNIQUE_KEYS_HINT)
    problems.raise_if_any()
    if dropped:
        more = f", here and in {len(dropped) - 1} more cases" if dropped[1:] else ""
        _log.warning("%s:%d: %s. The first is kept%s.", file.name, *dropped[0], more)
    return lines


def group_by_speaker(speakers: Iterable[str], items: Iterable[T]) -> list[tuple[str, list[T]]]:
    """Each speaker, sorted in the C locale, with its items in their order."""
    groups: dict[str, list[T]] = defaultdict(list)
    for speaker, item in zip(speakers, items, strict=True):
        groups[speaker].append(item)
    return sorted(groups.items(), key=lambda group: to_bytes(group[0]))


def spk2utt_lines(speakers: Mapping[str, str], sorted_keys: Sequence[str]) -> list[bytes]:
    groups = group_by_speaker(map(speakers.__getitem__, sorted_keys), sorted_keys)
    return [to_bytes(" ".join([speaker, *keys])) for speaker, keys in groups]
