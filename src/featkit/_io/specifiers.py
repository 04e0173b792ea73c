"""Kaldi's specifiers (`ark,t:-`) and extended file names (`command |`, `x.ark:123`)."""

import os
import re
from typing import NamedTuple

from featkit._errors import UsageError

PathName = str | os.PathLike[str]

# Only these separate fields. str.split() would also cut at a no-break or an ideographic space.
ASCII_SPACE = " \t\n\r\f\v"

# Capitals match only so that `ark,T:x` is refused, and is not taken for the name of a file.
_SPECIFIER = re.compile(r"(?is)((?:[a-z]* *, *)*(?:ark|scp)(?: *, *[a-z]*)*):(.*)")
_OFFSET = re.compile(r"(.+):([0-9]{1,18})", re.DOTALL)
# Apart from p, these are promises and hints that change nothing for a reader that goes in order.
_READ_FLAGS = {"b", "t", "p", "np", "o", "no", "s", "ns", "cs", "ncs", "bg"}
_WRITE_FLAGS = {"b", "t", "f", "nf", "p"}
# Kaldi reads the flags from left to right, and each of these turns another off again.
_CANCELS = {"b": "t", "nf": "f", "np": "p", "no": "o", "ns": "s", "ncs": "cs"}


def optional_name(name: PathName | None) -> str | None:
    return None if name is None else os.fspath(name)


def to_bytes(text: str) -> bytes:
    """The bytes that a key or a path had in its list, whatever their encoding."""
    return text.encode("utf-8", "surrogateescape")


def from_bytes(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")


def input_command(name: str) -> str | None:
    name = name.rstrip(ASCII_SPACE)
    return name[:-1].strip(ASCII_SPACE) if name.endswith("|") else None


def output_command(name: str) -> str | None:
    name = name.lstrip(ASCII_SPACE)
    return name[1:].strip(ASCII_SPACE) if name.startswith("|") else None


def split_offset(name: str) -> tuple[str, int | None]:
    match = _OFFSET.fullmatch(name) if name[-1:].isdigit() else None
    return (match[1], int(match[2])) if match else (name, None)


class ReadSpecifier(NamedTuple):
    kind: str  # "ark", "scp", or "" for a plain name
    name: str
    permissive: bool = False


class WriteSpecifier(NamedTuple):
    kind: str  # "ark", or "" for a plain name
    name: str
    scp: str | None = None
    text: bool = False
    flush: bool = False


def _split(text: str, known: set[str]) -> tuple[list[str], set[str], str]:
    """The words ark and scp in their order, the flags that are in force, and the name."""
    if not (match := _SPECIFIER.fullmatch(text)):
        return [], set(), text
    kinds, flags = list[str](), set[str]()
    for word in map(str.strip, match[1].split(",")):
        if word in ("ark", "scp"):
            kinds.append(word)
        elif word not in known:
            raise UsageError(
                f"{text}: '{word}' is not a flag of this kind of specifier",
                f"Beside ark and scp, the flags are {', '.join(sorted(known))}.",
            )
        elif word in _CANCELS:
            flags.discard(_CANCELS[word])
        else:
            flags.add(word)
    if not match[2]:
        raise UsageError(f"{text} has no name after the colon", "Add a file name, or - for a pipe.")
    return kinds, flags, match[2]


def rspecifier_flags(text: str) -> set[str]:
    """The flags that are in force in an input's specifier: {"s"} for `ark,s,cs,ncs:x.ark`."""
    return _split(text, _READ_FLAGS)[1]


def parse_rspecifier(text: str) -> ReadSpecifier:
    kinds, flags, name = _split(text, _READ_FLAGS)
    if len(kinds) > 1:
        raise UsageError(f"{text}: an input is either ark: or scp:, not both")
    return ReadSpecifier("".join(kinds), name, "p" in flags)


def parse_wspecifier(text: str) -> WriteSpecifier:
    kinds, flags, name = _split(text, _WRITE_FLAGS)
    index = None
    if kinds == ["ark", "scp"]:
        name, _, index = name.partition(",")
    if kinds not in ([], ["ark"], ["ark", "scp"]) or "" in (name, index):
        raise UsageError(
            f"cannot write to '{text}'", "Write ark:x.ark, or ark,scp:x.ark,x.scp for an index too."
        )
    for path in (name, index or "") if kinds else ():
        if path != path.strip(ASCII_SPACE) and output_command(path) is None:
            cause = f"cannot write to '{text}': the name '{path}' starts or ends with a space"
            raise UsageError(cause, "Remove the space.")
    return WriteSpecifier("ark" if kinds else "", name, index, "t" in flags, "f" in flags)
