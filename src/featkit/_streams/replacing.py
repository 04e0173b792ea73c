"""What an output may replace: an empty file, or a file of the kind that it writes.

A shell pattern or a forgotten argument easily puts one of the user's own files in an output's
place, as in `featkit fbank *.tsv`. So every output declares a `FileKind`, and the start of any
existing file is compared with it before the job begins.
"""

import contextlib
import os
import re
import zlib
from collections.abc import Callable
from typing import NamedTuple

from featkit._errors import DataError
from featkit._streams import espnet
from featkit._streams.contents import COMMON_AUDIO, HEAD_BYTES
from featkit._streams.extensions import AUDIO_EXTENSIONS
from featkit._streams.sinks import reporting


class FileKind(NamedTuple):
    description: str  # as in "it is not an index"
    fits: Callable[[bytes], object]  # by the file's first `HEAD_BYTES`
    # Such a file holds offsets, which are wrong as soon as the archive is another.
    points_into_data: bool = False
    may_be_gzipped: bool = False


def refuse_to_replace(name: str, kind: FileKind) -> None:
    """Raise if there is a file of this name that an output of this kind must leave alone."""
    if kind in (OWN_NAME, OWN_INDEX) or not os.path.isfile(name):
        return
    with reporting(name), contextlib.suppress(FileNotFoundError), open(name, "rb") as file:
        head = file.read(HEAD_BYTES)
        if kind.may_be_gzipped:
            with contextlib.suppress(zlib.error):
                head = zlib.decompressobj(wbits=31).decompress(head, HEAD_BYTES)
        if head and not kind.fits(head):
            raise DataError(
                f"the output {name} is there already and is not {kind.description}, "
                "so it is not replaced",
                "Check the order of the arguments. Several inputs go in one argument: a list, a "
                "folder, or a pattern in quotes. If the file is not needed, remove it.",
            )


def starting(description: str, pattern: bytes) -> FileKind:
    return FileKind(description, re.compile(pattern, re.DOTALL).match)


def _lines(head: bytes) -> list[bytes]:
    """The first few. One that the end of the head cuts off counts only if it is the first."""
    lines = head.splitlines()
    return (lines[:-1] if len(head) == HEAD_BYTES and len(lines) > 1 else lines)[:100]


def _every_line(pattern: bytes) -> Callable[[bytes], bool]:
    return lambda head: all(re.fullmatch(pattern, line) for line in _lines(head))


_KEY = rb"[^\0- \x7f]+"
_NUMBER = rb"-?[0-9]+(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?"
_FEATURE_FILE = re.compile(rb"\.(npy|npz|pkl|pickle|p|pt|pth|htk|mfc|fbk|plp|fea|mat|vec|ark)\b")

# For a file whose name is featkit's choice, such as utt2dur in a data directory.
OWN_NAME = FileKind("", bool)
OWN_INDEX = FileKind("", bool, points_into_data=True)


# Kaldi's tables

ARCHIVE = starting("a Kaldi archive of features", _KEY + rb" (\0B| ?\[\s|NPY[\1-\10]|PKL\x80)")
# Lines of integers are an archive too, but so is many a list. They count only where the name or
# the specifier says that an archive of text may be there.
ARCHIVE_OR_INTEGERS = ARCHIVE._replace(
    fits=lambda head: ARCHIVE.fits(head) or _every_line(_KEY + rb"( -?[0-9]*)+")(head)
)
AUDIO_ARCHIVE = starting("an archive of audio", _KEY + rb" (RIFF|AUDIO[\1-\10])")
KALDI_VALUE = starting("a Kaldi matrix or vector with no key", rb"\0B|\s*\[\s+[-0-9ni\]]")
WAV = starting("a WAV file", rb"RIFF.{4}WAVE")
NUMBERS = FileKind(
    "a list with a number for each key",
    lambda head: (
        re.match(_KEY + rb" \0B\x04", head) or _every_line(rb"(%s )?%s ?" % (_KEY, _NUMBER))(head)
    ),
)


def _names_audio(line: bytes) -> bool:
    """Whether a word of the line is an audio file's name, or it points into an archive of audio."""
    endings = re.findall(rb"\.[0-9a-z]{2,4}(?![^\s,;|\"'])", line.lower())
    if any(ending.decode() in AUDIO_EXTENSIONS for ending in endings):
        return True
    path, _, offset = line.strip().rpartition(b":")
    path, start = (path, int(offset)) if path and offset.isdigit() else (line.strip(), 0)
    if not os.path.isfile(path):
        return False
    with contextlib.suppress(OSError, OverflowError), open(path, "rb") as file:
        file.seek(start)
        return file.read(8).startswith((*COMMON_AUDIO, espnet.AUDIO))
    return False


def _is_place(place: bytes) -> bool:
    """Whether an scp would point to stored values so."""
    return bool(re.search(rb"\S:[0-9]+\s*$|\[[0-9:,]+\]\s*$", place) or _FEATURE_FILE.search(place))


def _values(head: bytes) -> list[bytes]:
    """What follows the key on each line."""
    return [b"".join(line.split(None, 1)[1:]) for line in _lines(head)]


def _is_index(head: bytes, *, of_audio: bool = False) -> bool:
    places = _values(head)
    is_list = b"\0" not in head and not head.lstrip().startswith((b"{", b"["))
    return is_list and all(map(_is_place, places)) and (of_audio or not _names_audio(places[0]))


INDEX = FileKind("an index of features", _is_index, points_into_data=True)
AUDIO_INDEX = FileKind(
    "an index into an archive", lambda head: _is_index(head, of_audio=True), points_into_data=True
)


# The lists that describe a table

SEGMENTS = FileKind(
    "a segments file",
    _every_line(rb"%s\s+%s\s+%s\s+%s(\s+[0-9]+)?\s*" % (_KEY, _KEY, _NUMBER, _NUMBER)),
    may_be_gzipped=True,
)
CUTS = FileKind(
    "a manifest of lhotse cuts that point into a Kaldi archive",
    # A cut with many supervisions may be longer than the head. Only featkit starts one so.
    re.compile(
        rb'\{.*"storage_type": "kaldiio"'
        rb'|\{"id": "[^"]*", "start": [^,]*, "duration": [^,]*, "channel": [0-9]+, '
        rb'"supervisions": \[[^\n]*\Z'
    ).match,
    points_into_data=True,
    may_be_gzipped=True,
)


def _is_text(head: bytes) -> bool:
    """Any words may follow a key, so this looks for the marks of the files that are no text."""
    keys, values = [line.partition(b" ")[0] for line in _lines(head)], _values(head)
    is_keyed = _every_line(_KEY + rb"( [^\0-\37]*)?")(head) and len(set(keys)) == len(keys)
    is_other = (
        head.startswith((b"{", b"[", b"#", b"--"))  # JSON, a script, a config
        or re.match(rb"\S*[,;](\S+\r?\n| )|\S*\|", head)  # a table
        or all(_is_place(x) or _names_audio(x) or re.search(rb"[-/].*\|\s*$", x) for x in values)
        or (SEGMENTS.fits(head) and b"." in b"".join(values))
    )
    return is_keyed and not is_other


TEXT = FileKind("a list of transcripts", _is_text, may_be_gzipped=True)
SPEAKERS = FileKind(
    "a list of speakers",
    # An utterance with no known speaker is its own, whatever its key looks like.
    lambda head: (
        _every_line(rb"(%s) \1" % _KEY)(head)
        or (_every_line(rb"%s %s" % (_KEY, _KEY))(head) and _is_text(head))
    ),
    may_be_gzipped=True,
)
# A table with tabs differs in its header, which is no sentence, and a transcript in its words. A
# reason names a place or a flag, or else speaks of frames or of a list that lacks the key.
REJECTS = FileKind(
    "a list of rejected utterances",
    _every_line(rb"[^\t]*\t(?=[^\t]* )[^\t]*(: | --|frame| not in | has no )[^\t]*"),
)
