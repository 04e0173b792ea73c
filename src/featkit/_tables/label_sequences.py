"""Lists of labels that give each key a sequence of integers, such as k-means ids or an alignment.

A list is one if any line has several integers. A list with one integer on every line names
classes, as LibriSpeech's utt2spk does.
"""

import os
import re
from collections.abc import Collection

from featkit._errors import DataError
from featkit._streams.inputs import Inputs
from featkit._streams.lines import Problems
from featkit._streams.names import parse_read
from featkit._tables.index import Index

_INTEGER = r"-?[0-9]{1,18}"
# Kaldi prints some vectors of integers in brackets.
_SEQUENCE = re.compile(rf"(?:\[[ \t]*)?{_INTEGER}(?:[ \t]+{_INTEGER})*+(?:[ \t]*\])?")
_LINE_OF_SEVERAL = re.compile(
    rf"^\S+[ \t]+(?:\[[ \t]*)?{_INTEGER}(?:[ \t]+{_INTEGER})++[ \t\]\r]*$".encode(), re.M
)
_PEEKED_BYTES = 2**20


def integers_of(label: str | list[int]) -> list[int]:
    """Of a line of such a list, or of a pack's record, which holds them as a list."""
    return label if isinstance(label, list) else [*map(int, label.strip("[]").split())]


def are_sequences(names: Collection[str]) -> bool:
    """Of a pack's labels. Before version 4, a pack took each sequence for the name of a class."""
    return any(len(name.split()) > 1 for name in names) and all(map(_SEQUENCE.fullmatch, names))


def holds_sequences(labels: Index) -> bool:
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


def sequences_in(name: str | None, inputs: Inputs, problems: Problems) -> Index | None:
    """The list, if it is a file of sequences. A stream can be read only once, so it is left."""
    if name is None or not os.path.isfile(path := parse_read(name).name):
        return None
    with inputs.open(path) as file:
        if not _LINE_OF_SEVERAL.search(file.read(_PEEKED_BYTES)):
            return None
    labels = Index(path, inputs, problems, "KEY LABEL")
    return labels if holds_sequences(labels) else None


def sequence_of(labels: Index, key: str) -> str:
    if (label := labels.get(key)) is None:
        raise DataError(f"{key}: it has no label in {labels.name}")
    return label
