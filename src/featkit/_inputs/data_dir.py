"""The lists of a Kaldi data directory, and what they must hold to agree with each other."""

import itertools
import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from featkit._errors import DataError, JobError
from featkit._streams.inputs import Inputs
from featkit._streams.lines import KeyedList, Problems, split_fields
from featkit._streams.names import to_bytes


class Owners(NamedTuple):
    """The keys under which the lists speak of one utterance."""

    utterance: str
    speaker: str
    recording: str  # without segments, the utterance again


# The lists that Kaldi checks, by the field of Owners that is their key. spk2utt follows utt2spk.
_KEYED_BY = {
    **dict.fromkeys(("utt2spk", "segments", "text", "vad.scp", "utt2lang"), "utterance"),
    **dict.fromkeys(("utt2uniq", "utt2warp"), "utterance"),
    **dict.fromkeys(("spk2gender", "spk2warp"), "speaker"),
    **dict.fromkeys(("wav.scp", "reco2dur", "reco2file_and_channel"), "recording"),
}
_PRINTING = bytes(range(ord("!"), 256))


class DataDir:
    def __init__(self, path: str) -> None:
        self.path = path
        if not os.path.isdir(path):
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


class Lists:
    """The lines of every list, by key. `strict` is for lists that are about to be rewritten."""

    def __init__(self, directory: DataDir, inputs: Inputs, *, strict: bool) -> None:
        self._directory, self._inputs = directory, inputs
        self._lines: dict[str, dict[str, bytes]] = {}
        for name in filter(directory.has, _KEYED_BY):
            try:
                self._lines[name] = self._read(name)
            except DataError as error:
                if strict or isinstance(error, JobError):
                    raise
                self._lines[name] = {}

    def _read(self, name: str) -> dict[str, bytes]:
        problems, lines = Problems(), dict[str, bytes]()
        file = KeyedList(self._directory.table(name), "KEY VALUE", self._inputs, problems)
        for number, text in file.lines():
            key, *rest = split_fields(text, 1)
            # A line that is only repeated says nothing new, and one copy of it is kept.
            if lines.setdefault(key, line := to_bytes(" ".join([key, *rest]))) != line:
                file.refuse(number, f"{key} has another line too", "Keys must be unique.")
        problems.refuse_any()
        return lines

    def lacking(self, owners: Owners) -> str:
        """The name of a list that has no line for this utterance, or nothing."""
        for name, lines in self._lines.items():
            if getattr(owners, _KEYED_BY[name]) not in lines:
                return name
        return ""

    def mended(self, kept: list[Owners]) -> dict[str, list[bytes]]:
        """For each list that Kaldi would not accept beside these utterances, the lines it would."""
        keys = {
            field: sorted({getattr(owners, field) for owners in kept}, key=to_bytes)
            for field in Owners._fields
        }
        wanted = {
            name: [lines.get(key, b"") for key in keys[_KEYED_BY[name]]]
            for name, lines in self._lines.items()
        }
        wanted["spk2utt"] = spk2utt({owners.utterance: owners.speaker for owners in kept})
        return {name: lines for name, lines in wanted.items() if not self._holds(name, lines)}

    def _holds(self, name: str, lines: list[bytes]) -> bool:
        """Kaldi minds CRLF and blank lines, and in utt2spk, which it sorts, uneven spacing."""
        if not self._directory.has(name):
            return False
        spacings = set()
        with self._inputs.open(self._directory.file(name)) as file:
            for found, line in itertools.zip_longest(file, lines, fillvalue=b""):
                if (
                    not line
                    or found.split() != line.split()
                    or found[-1:] != b"\n"
                    or b"\r" in found
                ):
                    return False
                if name == "utt2spk":
                    spacings.add(found.translate(None, _PRINTING))
        return len(spacings) <= 1


def by_speaker(speakers: Mapping[str, str]) -> Iterable[tuple[str, list[str]]]:
    """Each speaker with its utterances, both sorted in the C locale."""
    groups: dict[str, list[str]] = {}
    for key in sorted(speakers, key=to_bytes):
        groups.setdefault(speakers[key], []).append(key)
    return sorted(groups.items(), key=lambda group: to_bytes(group[0]))


def spk2utt(speakers: Mapping[str, str]) -> list[bytes]:
    return [to_bytes(" ".join([speaker, *keys])) for speaker, keys in by_speaker(speakers)]
