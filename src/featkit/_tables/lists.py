"""Kaldi's lists that have a line for each key: an scp, a text, labels, utt2spk and utt2dur."""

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
from featkit._io.file_types import foreign_file_error
from featkit._io.inputs import Inputs, display_name
from featkit._io.outputs import Outputs
from featkit._io.replacing import NUMBER_LIST_FILE
from featkit._io.sinks import StreamSink
from featkit._io.specifiers import from_bytes, parse_rspecifier, parse_wspecifier, to_bytes
from featkit._io.text import InputProblems, KeyedList, split_fields
from featkit._tables import label_tables

# The patterns in this module are compiled on first use, because most jobs need none of them.

_LABEL_FORM = "KEY LABEL"
_BLOCK_BYTES = 2**20
# A list is *tidy* if every line is a key, one space, a value and a newline, as programs write it.
_TIDY_LINE = rb"(?m)^([^\0- \x7f,;]{1,%d}) [^\0- ].*[^\0- ]\n" % limits.KEY_BYTES
_TIDIED_LINE = rb"(?m)^([^ ]+) .*\n"  # The general reader has checked these already.
_SIGNS_OF_UNTIDY = (b"\0", b"\r", b"\xef\xbb\xbf")


class KeyIndex(Mapping[str, str]):
    """A list in memory, as a mapping from each key to the rest of its line, in the file's order.

    It holds the text, the offset of each line, and the sorted CRC-32s of the keys. With no Python
    object for each line it is smaller than a dictionary. Forked workers also share it, because
    reading it changes no reference counts.
    """

    def __init__(
        self, name: str, inputs: Inputs, problems: InputProblems, form: str = "KEY PLACE"
    ) -> None:
        """`form` describes a line in messages. If it ends in `]`, a key may have no value.

        A list of the form `KEY LABEL` may also be an archive or an scp of integer vectors.
        """
        self.name = display_name(name)
        self.is_from_vectors = False
        self._line_numbers: NDArray[np.int64] | None = None  # None if they are 1, 2, 3...
        holds_labels = form == _LABEL_FORM
        if holds_labels and _is_binary_archive(name, inputs):
            self._take_vectors(label_tables.text_of_archive(name, inputs, problems))
            return
        with inputs.open(name) as stream:
            self._text = _read_text(stream)
            if holds_labels and label_tables.starts_as_binary_archive(self._text):
                cause = f"{self.name}: a binary archive of labels cannot be read from a stream"
                raise DataError(cause, "Save it to a file, and name that.")
            if error := foreign_file_error(self._text, self.name, may_be_features=False):
                raise error
            looks_tidy = not any(sign in self._text for sign in _SIGNS_OF_UNTIDY)
            if not (looks_tidy and self._index_lines(_TIDY_LINE)):
                # The general reader is slower. It tidies the list, or says what is wrong with it.
                file = KeyedList(f"scp:{name}", form, inputs, problems, io.BytesIO(self._text))
                file.value_is_optional = form.endswith("]") or holds_labels
                self._tidy(_without_empty_labels(file) if holds_labels else file)
        if holds_labels and len(self) and label_tables.is_place(self.entry(0)[1]):
            lines = ((self.line_number(row), *self.entry(row)) for row in range(len(self)))
            self._take_vectors(label_tables.text_of_scp(self.name, lines, inputs, problems))

    def _take_vectors(self, text: bytes) -> None:
        self.is_from_vectors = True
        self._text = text
        self._index_lines(_TIDIED_LINE)

    def _tidy(self, lines: Iterable[tuple[int, str, str]]) -> None:
        text = bytearray()
        line_numbers = []
        for line_number, key, value in lines:
            text += to_bytes(f"{key} {value}\n")
            line_numbers.append(line_number)
        self._text = bytes(text)
        self._line_numbers = np.array(line_numbers)
        self._index_lines(_TIDIED_LINE)

    def _index_lines(self, line_pattern: bytes) -> bool:
        """Build the arrays. Return whether all lines fit the pattern, and their keys differ."""
        text = self._text
        find_keys = re.compile(line_pattern).findall
        start_blocks = [np.zeros(1, np.int64)]
        hash_blocks = [np.zeros(0, np.uint32)]
        start = 0
        while start < len(text):  # by blocks, so that few keys exist as objects at any time
            stop = text.find(b"\n", min(start + _BLOCK_BYTES, len(text) - 1)) + 1
            if not stop:
                break
            block = np.frombuffer(text, np.uint8, stop - start, start)
            start_blocks.append(np.flatnonzero(block == ord("\n")) + (start + 1))
            hash_blocks.append(
                np.fromiter(map(zlib.crc32, find_keys(text, start, stop)), np.uint32)
            )
            start = stop

        starts = np.concatenate(start_blocks)  # of each line, and then the end of the last
        hashes = np.concatenate(hash_blocks)
        rows = np.argsort(hashes)
        sorted_hashes = hashes[rows]
        # A memoryview gives single numbers several times faster than an array does.
        self._starts = starts.data
        self._sorted_hashes = sorted_hashes.data
        self._rows_by_hash = rows.data

        if not text or start < len(text) or len(hashes) != len(starts) - 1:
            return False
        equal_to_next = np.flatnonzero(sorted_hashes[1:] == sorted_hashes[:-1])
        # np.union1d would import numpy.ma, which takes a twentieth of a short command's time.
        colliding = sorted({*equal_to_next.tolist(), *(equal_to_next + 1).tolist()})
        colliding_rows = rows[colliding].tolist()
        colliding_keys = {key for key, _ in map(self.entry, colliding_rows)}
        are_distinct = len(colliding_keys) == len(colliding_rows)
        return are_distinct and np.diff(starts).max() <= limits.LINE_CHARACTERS

    def __len__(self) -> int:
        return len(self._sorted_hashes)

    def __iter__(self) -> Iterator[str]:
        return (key for key, _ in map(self.entry, range(len(self))))

    def __getitem__(self, key: str) -> str:
        _, value = self.find(key)
        return value

    def find(self, key: str) -> tuple[int, str]:
        """The row and the value of a key. Raises KeyError if there is none."""
        hashes, starts = self._sorted_hashes, self._starts
        encoded_key = to_bytes(key)
        key_hash = zlib.crc32(encoded_key)
        position = bisect.bisect_left(hashes, key_hash)
        while position < len(hashes) and hashes[position] == key_hash:
            row = self._rows_by_hash[position]
            line_key, _, value = self._text[starts[row] : starts[row + 1] - 1].partition(b" ")
            if line_key == encoded_key:
                return row, from_bytes(value)
            position += 1
        raise KeyError(key)

    def entry(self, row: int) -> tuple[str, str]:
        """The key and the value of a row."""
        line = self._text[self._starts[row] : self._starts[row + 1] - 1]
        key, _, value = from_bytes(line).partition(" ")
        return key, value

    def line_number(self, row: int) -> int:
        """Where a row is in the file, which may also have had blank lines."""
        return row + 1 if self._line_numbers is None else int(self._line_numbers[row])

    def crc32(self) -> int:
        return zlib.crc32(self._text)

    def numbers(self, pattern: bytes) -> NDArray[np.int64]:
        """The integer that the pattern's group finds on each line, or else a ValueError."""
        matches = re.finditer(pattern, self._text, re.MULTILINE)
        return np.fromiter((int(match[1]) for match in matches), np.int64, len(self))

    def sample(self, max_lines: int) -> bytes:
        """The text of all the lines, or of up to `max_lines` at even steps."""
        if len(self) <= max_lines:
            return self._text
        step = -(-len(self) // max_lines)
        rows = range(0, len(self), step)
        return b"".join([self._text[self._starts[row] : self._starts[row + 1]] for row in rows])


def _is_binary_archive(name: str, inputs: Inputs) -> bool:
    """A stream is not looked at, as it can be read only once."""
    if name == "-" or not os.path.isfile(name):
        return False
    with inputs.open(name) as file:
        return label_tables.starts_as_binary_archive(file.read(_BLOCK_BYTES))


def _without_empty_labels(file: KeyedList) -> Iterator[tuple[int, str, str]]:
    """Yield the lines that have a label, and refuse the others."""
    for line_number, key, label in file:
        if label:
            yield line_number, key, label
        else:
            cause = f"{key}: its label is empty"
            file.refuse(line_number, cause, label_tables.EMPTY_LABEL_HINT, key)


def _read_text(stream: IO[bytes]) -> bytes:
    """Read a whole list, but stop at a line or a blank stretch that is too long to be accepted.

    So a stream that is no list, or has no end, is refused before it fills the memory.
    """
    text = io.BytesIO()
    blank_bytes = 0
    while block := stream.read(_BLOCK_BYTES):
        text.write(block)
        if len(block) == _BLOCK_BYTES and b"\n" not in block and b"\r" not in block:
            break
        blank_bytes = blank_bytes + len(block) if block.isspace() else 0
        if blank_bytes > 2 * limits.BLANK_RUN:
            break
    return text.getvalue()


# Label sequences
#
# A list of labels either names a class for each key, or gives each key a sequence of integers, such
# as k-means ids or an alignment. It holds sequences if any line has several integers. With one
# integer on every line it names classes, as LibriSpeech's utt2spk does. A binary archive or an
# scp of vectors always holds sequences.

_INTEGER = r"-?[0-9]{1,18}"
_OPEN_BRACKET = r"(?:\[[ \t]*)?"  # Kaldi prints some vectors of integers in brackets.
_SEQUENCE = rf"{_OPEN_BRACKET}{_INTEGER}(?:[ \t]+{_INTEGER})*+(?:[ \t]*\])?"
_LINE_OF_SEVERAL_INTEGERS = (
    rf"(?m)^\S+[ \t]+{_OPEN_BRACKET}{_INTEGER}(?:[ \t]+{_INTEGER})++[ \t\]\r]*$".encode()
)


def holds_label_sequences(labels: KeyIndex) -> bool:
    """Whether a list holds sequences. One that mixes them with anything else is refused."""
    if labels.is_from_vectors:
        return True
    if not re.search(_LINE_OF_SEVERAL_INTEGERS, labels.sample(len(labels))):
        return False
    is_sequence = re.compile(_SEQUENCE).fullmatch
    for row in range(len(labels)):
        key, label = labels.entry(row)
        if not is_sequence(label):
            raise DataError(
                f"{labels.name}:{labels.line_number(row)}: the label of {key} is no sequence of "
                f"integers, as others in this list are: {label:.40}",
                "Fix the line. If these are names of classes, join their words, as in 7_11.",
            )
    return True


def are_label_sequences(labels: Collection[str]) -> bool:
    """The same question for labels without their keys. A mixture gives False."""
    has_several_words = any(len(label.split()) > 1 for label in labels)
    return has_several_words and all(map(re.compile(_SEQUENCE).fullmatch, labels))


def read_label_sequences(
    name: str | None, inputs: Inputs, problems: InputProblems
) -> KeyIndex | None:
    """Read a list if it holds sequences. A stream is left alone, as it can be read only once."""
    if name is None:
        return None
    path = parse_rspecifier(name).name
    if not os.path.isfile(path):
        return None
    with inputs.open(path) as file:
        head = file.read(_BLOCK_BYTES)
    first_line = re.match(rb"\s*\S+[ \t]+(.*\S)", head)
    is_scp = first_line and label_tables.is_place(from_bytes(first_line[1]))
    is_table = label_tables.starts_as_binary_archive(head) or is_scp
    if not (is_table or re.search(_LINE_OF_SEVERAL_INTEGERS, head)):
        return None
    labels = KeyIndex(path, inputs, problems, _LABEL_FORM)
    return labels if holds_label_sequences(labels) else None


def label_sequence_of(labels: KeyIndex, key: str) -> str:
    """The sequence of a key, still as text."""
    label = labels.get(key)
    if label is None:
        raise DataError(f"{key}: it has no label in {labels.name}")
    return label


def parse_label_sequence(label: str | list[int]) -> list[int]:
    """The integers of a label. One from a pack's record is a list already."""
    return label if isinstance(label, list) else list(map(int, label.strip("[]").split()))


class SpeakerMap:
    """A utt2spk file in memory."""

    def __init__(self, name: str, inputs: Inputs, problems: InputProblems) -> None:
        file = KeyedList(name, "KEY SPEAKER", inputs, problems)
        self._name = file.name
        self.by_utterance: dict[str, str] = {}
        for line_numbers, keys, speakers in file.blocks():
            self.by_utterance.update(zip(keys, speakers, strict=True))
            # One look at the whole block saves one at each line, unless some line is wrong.
            if len(split_fields("".join(speakers), 1)) == 1:
                continue
            for line_number, key, speaker in zip(line_numbers, keys, speakers, strict=True):
                if len(split_fields(speaker)) > 1:
                    hint = "Is this spk2utt, not utt2spk?"
                    file.refuse(line_number, f"{key} has several speakers", hint, key)

    def all(self) -> set[str]:
        """All the speakers."""
        return set(self.by_utterance.values())

    def of(self, key: str) -> str:
        """The speaker of an utterance."""
        if key not in self.by_utterance:
            raise DataError(f"{key}: it has no speaker in {self._name}")
        return self.by_utterance[key]


class NumberWriter:
    """Writes one number for each key, as in utt2dur and utt2num_frames.

    A plain name gives text. So does `ark,t:`, while `ark:` gives Kaldi's binary form.
    """

    def __init__(self, outputs: Outputs, destination: str) -> None:
        specifier = parse_wspecifier(destination)
        if specifier.scp is not None:
            raise UsageError(f"{destination}: a table of numbers has no index", "Use ark,t:FILE.")
        self._is_binary = specifier.kind == "ark" and not specifier.text
        self._output = outputs.listing(specifier.name, NUMBER_LIST_FILE)
        self._flushes = specifier.flush and isinstance(self._output.sink, StreamSink)
        outputs.has_waiting_reader |= self._flushes

    def write(self, entries: Iterable[tuple[str, float]]) -> None:
        """Each number is stored as an integer or as a float, by its type in Python."""
        self._output.write([to_bytes(key) + b" " + self._encode(value) for key, value in entries])
        if self._flushes:
            self._output.flush()

    def _encode(self, number: float) -> bytes:
        is_integer = isinstance(number, int)
        if self._is_binary:
            return BINARY_MARK + struct.pack("<bi" if is_integer else "<bf", 4, number)
        return (b"%d \n" if is_integer else b"%.7g \n") % number
