"""An scp in memory: its text and two arrays, with no Python object for each line.

That is smaller than a dictionary, and forked workers share it, since reading it
changes no reference counts.
"""

import bisect
import io
import os
import re
import struct
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import IO

import numpy as np
from numpy.typing import NDArray

from featkit import _limits as limits
from featkit._errors import DataError, UsageError
from featkit._io.archives import BINARY_MARK
from featkit._io.inputs import Inputs, display_name
from featkit._io.outputs import Outputs
from featkit._io.replacing import NUMBER_LIST_FILE
from featkit._io.sinks import StreamSink
from featkit._io.specifiers import from_bytes, parse_rspecifier, parse_wspecifier, to_bytes
from featkit._io.text import InputProblems, KeyedList, split_fields

_BLOCK = 2**20
_TIDY_LINE = re.compile(rb"^([^\0- \x7f,;]{1,%d}) [^\0- ].*[^\0- ]\n" % limits.KEY_BYTES, re.M)
_UNTIDY = (b"\0", b"\r", b"\xef\xbb\xbf")


def _read_text(stream: IO[bytes]) -> bytes:
    """All of it, or enough to show a line or a blank stretch that is too long and is refused."""
    text, blank = io.BytesIO(), 0
    while text.write(block := stream.read(_BLOCK)):
        if len(block) == _BLOCK and b"\n" not in block and b"\r" not in block:
            break
        blank = blank + len(block) if block.isspace() else 0
        if blank > 2 * limits.BLANK_RUN:
            break
    return text.getvalue()


class KeyIndex(Mapping[str, str]):
    """From keys to the rest of their lines, in the order of the file."""

    def __init__(
        self, name: str, inputs: Inputs, problems: InputProblems, form: str = "KEY PLACE"
    ) -> None:
        self.name = display_name(name)
        self._numbers: NDArray[np.int64] | None = None  # of the lines, unless 1, 2, 3...
        with inputs.open(name) as stream:
            self._text = _read_text(stream)
            if any(mark in self._text for mark in _UNTIDY) or not self._locate_lines():
                # The general reader tidies it, or says what is wrong with it.
                file = KeyedList(f"scp:{name}", form, inputs, problems, io.BytesIO(self._text))
                file.value_is_optional = form.endswith("]")
                self._tidy(file)

    def _tidy(self, file: KeyedList) -> None:
        tidy, numbers = bytearray(), []
        for number, key, place in file:
            tidy += to_bytes(f"{key} {place}\n")
            numbers.append(number)
        self._text, self._numbers = bytes(tidy), np.array(numbers)
        self._locate_lines(re.compile(rb"^([^ ]+) .*\n", re.M))

    def _locate_lines(self, line: re.Pattern[bytes] = _TIDY_LINE) -> bool:
        """Whether all lines are tidy and their keys distinct."""
        text, start = self._text, 0
        ends, hashes = [np.zeros(1, np.int64)], [np.zeros(0, np.uint32)]
        while (
            stop := text.find(b"\n", min(start + _BLOCK, len(text) - 1)) + 1
            if start < len(text)
            else 0
        ):
            block = np.frombuffer(text, np.uint8, stop - start, start)
            ends.append(np.flatnonzero(block == ord("\n")) + (start + 1))
            hashes.append(np.fromiter(map(zlib.crc32, line.findall(text, start, stop)), np.uint32))
            start = stop
        starts, unsorted = np.concatenate(ends), np.concatenate(hashes)
        order = np.argsort(unsorted)
        rising = unsorted[order]
        # Views give single numbers several times faster than arrays do.
        self._starts, self._order, self._hashes = starts.data, order.data, rising.data
        if not text or start < len(text) or len(unsorted) != len(starts) - 1:
            return False
        same = np.flatnonzero(rising[1:] == rising[:-1])
        suspects = order[np.union1d(same, same + 1)].tolist()
        distinct = len({self.entry(row)[0] for row in suspects}) == len(suspects)
        return distinct and np.diff(starts).max() <= limits.LINE_CHARACTERS

    def entry(self, row: int) -> tuple[str, str]:
        key, _, place = from_bytes(
            self._text[self._starts[row] : self._starts[row + 1] - 1]
        ).partition(" ")
        return key, place

    def crc32(self) -> int:
        return zlib.crc32(self._text)

    def numbers(self, pattern: bytes) -> NDArray[np.int64]:
        """The number that the pattern finds on each line."""
        found = re.finditer(pattern, self._text, re.M)
        return np.fromiter((int(match[1]) for match in found), np.int64, len(self))

    def sample(self, most: int) -> bytes:
        """All lines, or so many at even steps."""
        if len(self) <= most:
            return self._text
        rows = range(0, len(self), -(-len(self) // most))
        return b"".join([self._text[self._starts[row] : self._starts[row + 1]] for row in rows])

    def line_number(self, row: int) -> int:
        return row + 1 if self._numbers is None else int(self._numbers[row])

    def find(self, key: str) -> tuple[int, str]:
        """The key's row and its place."""
        hashes, starts, wanted = self._hashes, self._starts, zlib.crc32(raw := to_bytes(key))
        position = bisect.bisect_left(hashes, wanted)
        while position < len(hashes) and hashes[position] == wanted:
            row = self._order[position]
            found, _, place = self._text[starts[row] : starts[row + 1] - 1].partition(b" ")
            if found == raw:
                return row, from_bytes(place)
            position += 1
        raise KeyError(key)

    def __getitem__(self, key: str) -> str:
        return self.find(key)[1]

    def __iter__(self) -> Iterator[str]:
        return (self.entry(row)[0] for row in range(len(self)))

    def __len__(self) -> int:
        return len(self._hashes)


# MERGED: Lists of labels that give each key a sequence of integers, such as k-means ids or an alignment.
# MERGED: A list is one if any line has several integers. A list with one integer on every line names
# MERGED: classes, as LibriSpeech's utt2spk does.


_INTEGER_PATTERN = r"-?[0-9]{1,18}"
# Kaldi prints some vectors of integers in brackets.
_SEQUENCE = re.compile(
    rf"(?:\[[ \t]*)?{_INTEGER_PATTERN}(?:[ \t]+{_INTEGER_PATTERN})*+(?:[ \t]*\])?"
)
_LINE_OF_SEVERAL = re.compile(
    rf"^\S+[ \t]+(?:\[[ \t]*)?{_INTEGER_PATTERN}(?:[ \t]+{_INTEGER_PATTERN})++[ \t\]\r]*$".encode(),
    re.M,
)
_PEEKED_BYTES = 2**20


def parse_label_sequence(label: str | list[int]) -> list[int]:
    """Of a line of such a list, or of a pack's record, which holds them as a list."""
    return label if isinstance(label, list) else [*map(int, label.strip("[]").split())]


def are_sequences(names: Collection[str]) -> bool:
    """Of a pack's labels. Before version 4, a pack took each sequence for the name of a class."""
    return any(len(name.split()) > 1 for name in names) and all(map(_SEQUENCE.fullmatch, names))


def holds_label_sequences(labels: KeyIndex) -> bool:
    """A list that has sequences and anything else is refused."""
    if not _LINE_OF_SEVERAL.search(labels.sample(len(labels))):
        return False
    for row in range(len(labels)):
        key, label = labels.entry(row)
        if not _SEQUENCE.fullmatch(label):
            raise DataError(
                f"{labels.name}:{labels.line_number(row)}: the label of {key} is no sequence of "
                f"integers, as others in this list are: {label:.40}",
                "Fix the line. If these are names of classes, join their words, as in 7_11.",
            )
    return True


def read_label_sequences(
    name: str | None, inputs: Inputs, problems: InputProblems
) -> KeyIndex | None:
    """The list, if it is a file of sequences. A stream can be read only once, so it is left."""
    if name is None or not os.path.isfile(path := parse_rspecifier(name).name):
        return None
    with inputs.open(path) as file:
        if not _LINE_OF_SEVERAL.search(file.read(_PEEKED_BYTES)):
            return None
    labels = KeyIndex(path, inputs, problems, "KEY LABEL")
    return labels if holds_label_sequences(labels) else None


def label_sequence_of(labels: KeyIndex, key: str) -> str:
    if (label := labels.get(key)) is None:
        raise DataError(f"{key}: it has no label in {labels.name}")
    return label


# MERGED: utt2spk.


class SpeakerMap:
    def __init__(self, name: str, inputs: Inputs, problems: InputProblems) -> None:
        file = KeyedList(name, "KEY SPEAKER", inputs, problems)
        self._name = file.name
        self.by_utterance: dict[str, str] = {}
        for lines, keys, speakers in file.blocks():
            self.by_utterance.update(zip(keys, speakers, strict=True))
            if len(split_fields("".join(speakers), 1)) > 1:
                for line, key, speaker in zip(lines, keys, speakers, strict=True):
                    if len(split_fields(speaker)) > 1:
                        hint = "Is this spk2utt, not utt2spk?"
                        file.refuse(line, f"{key} has several speakers", hint, key)

    def all(self) -> set[str]:
        return set(self.by_utterance.values())

    def of(self, key: str) -> str:
        if key not in self.by_utterance:
            raise DataError(f"{key}: it has no speaker in {self._name}")
        return self.by_utterance[key]


# MERGED: Tables with one number for each key, such as utt2dur.


class NumberWriter:
    """Writes text, unless it is given a specifier without `,t`."""

    def __init__(self, outputs: Outputs, destination: str) -> None:
        specifier = parse_wspecifier(destination)
        if specifier.scp is not None:
            raise UsageError(f"{destination}: a table of numbers has no index", "Use ark,t:FILE.")
        self._binary = specifier.kind == "ark" and not specifier.text
        self._listing = outputs.listing(specifier.name, NUMBER_LIST_FILE)
        self._flushes = specifier.flush and isinstance(self._listing.sink, StreamSink)
        outputs.has_waiting_reader |= self._flushes

    def write(self, entries: Iterable[tuple[str, float]]) -> None:
        self._listing.write([to_bytes(key) + b" " + self._encode(value) for key, value in entries])
        if self._flushes:
            self._listing.flush()

    def _encode(self, number: float) -> bytes:
        whole = isinstance(number, int)
        if self._binary:
            return BINARY_MARK + struct.pack("<bi" if whole else "<bf", 4, number)
        return (b"%d \n" if whole else b"%.7g \n") % number
