"""How Kaldi names inputs and outputs.

An extended file name says where the bytes are:

    feats.ark            a file
    -                    standard input or output
    gunzip -c x.gz |     the output of a command
    | gzip > x.gz        the input of a command
    feats.ark:123        one value, at a byte offset

A specifier puts the kind of table, and flags, before such a name. Kaldi calls it an rspecifier for
reading (`scp,p:feats.scp`), and a wspecifier for writing (`ark,scp:feats.ark,feats.scp`). featkit
also takes a plain name in place of either, and then goes by the file's contents or extension.
"""

import os
import re
from typing import NamedTuple

from featkit._errors import UsageError

PathName = str | os.PathLike[str]

# Only these separate fields. str.split() would also cut at a no-break or an ideographic space.
ASCII_SPACE = " \t\n\r\f\v"


def optional_name(name: PathName | None) -> str | None:
    return None if name is None else os.fspath(name)


def to_bytes(text: str) -> bytes:
    """The bytes that a key or a path had in its list, whatever their encoding."""
    return text.encode("utf-8", "surrogateescape")


def from_bytes(data: bytes) -> str:
    """Decode UTF-8, and keep any other bytes in a form that `to_bytes` restores."""
    return data.decode("utf-8", "surrogateescape")


# Extended file names

_NAME_AND_OFFSET = re.compile(r"(.+):([0-9]{1,18})", re.DOTALL)


def input_command(name: str) -> str | None:
    """The command in `command |`, or None for any other name."""
    name = name.rstrip(ASCII_SPACE)
    return name[:-1].strip(ASCII_SPACE) if name.endswith("|") else None


def output_command(name: str) -> str | None:
    """The command in `| command`, or None for any other name."""
    name = name.lstrip(ASCII_SPACE)
    return name[1:].strip(ASCII_SPACE) if name.startswith("|") else None


def split_offset(name: str) -> tuple[str, int | None]:
    """The file and the offset in `x.ark:123`. A name with no offset gives None."""
    match = _NAME_AND_OFFSET.fullmatch(name) if name[-1:].isdigit() else None
    return (match[1], int(match[2])) if match else (name, None)


# Specifiers


class ReadSpecifier(NamedTuple):
    kind: str  # "ark", "scp", or "" for a plain name
    name: str
    permissive: bool = False  # the flag `p`: bad entries may be skipped


class WriteSpecifier(NamedTuple):
    kind: str  # "ark", or "" for a plain name
    name: str
    scp: str | None = None  # the index, for `ark,scp:`
    text: bool = False  # the flag `t`: Kaldi's text form in place of the binary one
    flush: bool = False  # the flag `f`: each entry is sent at once


class _SpecifierParts(NamedTuple):
    kinds: list[str]  # the words "ark" and "scp", in their order
    flags: set[str]  # those that are in force
    name: str


# Capitals match only so that `ark,T:x` is refused, and is not taken for the name of a file.
_SPECIFIER = re.compile(r"(?is)((?:[a-z]* *, *)*(?:ark|scp)(?: *, *[a-z]*)*):(.*)")
# Apart from p, these are promises and hints that change nothing for a reader that goes in order.
_READ_FLAGS = {"b", "t", "p", "np", "o", "no", "s", "ns", "cs", "ncs", "bg"}
_WRITE_FLAGS = {"b", "t", "f", "nf", "p"}
# Kaldi reads the flags from left to right, and each of these turns another off again.
_CANCELS = {"b": "t", "nf": "f", "np": "p", "no": "o", "ns": "s", "ncs": "cs"}


def parse_rspecifier(text: str) -> ReadSpecifier:
    """Parse the name of an input: `ark:x.ark`, `scp,p:x.scp` or a plain name."""
    kinds, flags, name = _split_specifier(text, _READ_FLAGS)
    if len(kinds) > 1:
        raise UsageError(f"{text}: an input is either ark: or scp:, not both")
    return ReadSpecifier(kinds[0] if kinds else "", name, permissive="p" in flags)


def rspecifier_flags(text: str) -> set[str]:
    """The flags that are in force in an input's specifier: {"s"} for `ark,s,cs,ncs:x.ark`."""
    return _split_specifier(text, _READ_FLAGS).flags


def parse_wspecifier(text: str) -> WriteSpecifier:
    """Parse the name of an output: `ark,t:-`, `ark,scp:x.ark,x.scp` or a plain name."""
    kinds, flags, name = _split_specifier(text, _WRITE_FLAGS)
    index = None
    if kinds == ["ark", "scp"]:
        name, _, index = name.partition(",")
    if kinds not in ([], ["ark"], ["ark", "scp"]) or "" in (name, index):
        raise UsageError(
            f"cannot write to '{text}'", "Write ark:x.ark, or ark,scp:x.ark,x.scp for an index too."
        )
    if not kinds:
        return WriteSpecifier("", name)
    for path in (name, index or ""):
        if path != path.strip(ASCII_SPACE) and output_command(path) is None:
            cause = f"cannot write to '{text}': the name '{path}' starts or ends with a space"
            raise UsageError(cause, "Remove the space.")
    return WriteSpecifier("ark", name, index, text="t" in flags, flush="f" in flags)


def _split_specifier(text: str, known_flags: set[str]) -> _SpecifierParts:
    match = _SPECIFIER.fullmatch(text)
    if not match:
        return _SpecifierParts([], set(), text)
    prefix, name = match.groups()
    kinds: list[str] = []
    flags: set[str] = set()
    for word in map(str.strip, prefix.split(",")):
        if word in ("ark", "scp"):
            kinds.append(word)
        elif word not in known_flags:
            raise UsageError(
                f"{text}: '{word}' is not a flag of this kind of specifier",
                f"Beside ark and scp, the flags are {', '.join(sorted(known_flags))}.",
            )
        elif word in _CANCELS:
            flags.discard(_CANCELS[word])
        else:
            flags.add(word)
    if not name:
        raise UsageError(f"{text} has no name after the colon", "Add a file name, or - for a pipe.")
    return _SpecifierParts(kinds, flags, name)
