"""Tables of integer vectors, such as alignments, read as the lines of a list of labels.

A binary archive or an scp becomes the text that `ark,t:` would have written, so the code that takes
labels knows only that one form. Every job imports this module, so the readers of tables are
imported only when such labels are met.
"""

import functools
import os
import re
import shlex
from collections.abc import Iterable
from typing import TYPE_CHECKING

from featkit import _limits as limits
from featkit._errors import DataError
from featkit._io.inputs import Inputs
from featkit._io.specifiers import to_bytes
from featkit._io.text import InputProblems
from featkit._tables.access import TableAccess
from featkit._tables.formats.base import ReadPolicy
from featkit._tables.stored import StoredArray, split_place

if TYPE_CHECKING:
    from featkit._tables.catalog import TableEntry

EMPTY_LABEL_HINT = "Give it a label, or leave the utterance out of both the data and the labels."


def starts_as_binary_archive(data: bytes) -> bool:
    return bool(re.match(rb"[^\0- ]{1,%d} \0B" % limits.KEY_BYTES, data))


def is_place(label: str) -> bool:
    """Whether a label points to an array, as `u.ark:16` does. `speaker:16` names a class."""
    path, offset = split_place(label)
    if offset is None:
        return path.endswith(".npy") and os.path.isfile(to_bytes(path))
    return path.endswith(".ark") or os.path.isfile(to_bytes(path))


def text_of_archive(name: str, inputs: Inputs, problems: InputProblems) -> bytes:
    from featkit._tables.ark_reader import ArkCatalog

    access = TableAccess(ReadPolicy(), inputs, problems)
    return b"".join(map(_line_of, ArkCatalog(name, access).scan()))


def text_of_scp(
    name: str, lines: Iterable[tuple[int, str, str]], inputs: Inputs, problems: InputProblems
) -> bytes:
    """`lines` has the number, the key and the place of each line. No command is ever run."""
    from featkit._tables.catalog import TableEntry

    access = TableAccess(ReadPolicy(), inputs, problems)
    text = bytearray()
    for line_number, key, place in lines:
        opener = functools.partial(_open, access, name, key, place)
        text += _line_of(TableEntry(key, f"{name}:{line_number}: {key}: {place}", opener))
    return bytes(text)


def _open(access: TableAccess, scp: str, key: str, place: str) -> StoredArray:
    stored = access.at(place)
    path, offset = split_place(place)
    prefix = to_bytes(f"{key} ")
    if offset and access.bytes_before(path, offset, len(prefix)) != prefix:
        raise DataError(
            "the archive has another key at this offset",
            "If the archive was written again, give it as the labels. If the keys were renamed, "
            f"give the list from `featkit convert {shlex.quote(f'scp:{scp}')} ark,t:labels.txt`.",
        )
    return stored


def _line_of(entry: "TableEntry") -> bytes:
    stored = entry.open()
    if not stored.size:
        raise DataError(f"{entry.where}: its label is empty", EMPTY_LABEL_HINT)
    if stored.ndim != 1 or stored.dtype.kind not in "iu":
        raise DataError(
            f"{entry.where}: a label is a vector of integers, not {stored.dtype} {stored.shape}"
        )
    integers = " ".join(map(str, entry.read(stored).tolist()))
    return to_bytes(f"{entry.key} {integers}\n")
