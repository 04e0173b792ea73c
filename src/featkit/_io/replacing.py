"""What an output may replace: an empty file, or a file of the kind that it writes.

A shell pattern or a forgotten argument easily puts one of the user's own files in an output's
place, as in `featkit fbank *.tsv`. So every output declares a `FileKind`, and the start of any
existing file is compared with it before the job begins.
"""

import contextlib
import functools
import os
import re
import zlib
from collections.abc import Callable
from typing import NamedTuple

from featkit._errors import DataError, UsageError
from featkit._io import archives
from featkit._io.file_types import (
    AUDIO_EXTENSIONS,
    AUDIO_SIGNATURES,
    HEAD_BYTES,
    OTHER_FORMAT_EXTENSIONS,
    content_type_of,
)
from featkit._io.sinks import reporting_write_errors
from featkit._io.specifiers import output_command

# Many of Kaldi's lists look alike, but their names tell them apart.
_KALDI_NAME = (
    r"text|segments|wav\.scp|spk2(utt|gender|warp)|reco2(dur|file_and_channel)"
    r"|utt2(spk|dur|num_frames|lang|uniq|warp)|(lexiconp?|words|phones|tokens|units)\.txt"
)


class FileKind(NamedTuple):
    description: str  # as in "it is not an index"
    fits: Callable[[bytes], object]  # by the file's first `HEAD_BYTES`
    # Such a file holds offsets, which are wrong as soon as the archive is another.
    points_into_data: bool = False
    is_index: bool = False
    extensions: tuple[str, ...] = ()  # those of well-known formats that it may have
    kaldi_names: tuple[str, ...] = ()  # those of `_KALDI_NAME` that are of this kind


def refuse_misleading_name(name: str, kind: FileKind, *, is_stated: bool = False) -> None:
    """Raise if the name promises another format. After `ark:` the kind `is_stated`, and then only
    the names of audio and of gzip are refused."""
    extension = "" if output_command(name) is not None else os.path.splitext(name)[1].lower()
    is_other = extension in OTHER_FORMAT_EXTENSIONS and (extension == ".gz" or not is_stated)
    if extension in kind.extensions or not (is_other or extension in AUDIO_EXTENSIONS):
        return
    # If the file is there, it was probably meant as an input, and that is the thing to say.
    refuse_to_replace(name, kind)
    if extension in AUDIO_EXTENSIONS:
        raise UsageError(
            f"the output {name} has the name of an audio file",
            "To read several audio files, give their folder or a wav.scp.",
        )
    if extension == ".gz":
        raise UsageError(f"{name} would not be gzipped", "Write 'ark:| gzip > x.ark.gz'.")
    raise UsageError(
        f"the output {name} would be {kind.description}, not a {extension} file",
        "Choose another name. featkit writes tables as x.ark with an index x.scp, x.npz, x.npy, "
        "x.pkl, x.pt, and the folders npy:DIR, pickle:DIR and htk:DIR.",
    )


def refuse_to_replace(name: str, kind: FileKind) -> None:
    """Raise if there is a file of this name that an output of this kind must leave alone."""
    if kind in (ANY_FILE, ANY_INDEX_FILE) or not os.path.isfile(name):
        return
    with (
        reporting_write_errors(name),
        contextlib.suppress(FileNotFoundError),
        open(name, "rb") as file,
    ):
        head = file.read(HEAD_BYTES)
        if ".gz" in kind.extensions:
            with contextlib.suppress(zlib.error):
                head = zlib.decompressobj(wbits=31).decompress(head, HEAD_BYTES)
        base = os.path.basename(name)
        is_named_otherwise = re.fullmatch(_KALDI_NAME, base) and base not in kind.kaldi_names
        if head and (is_named_otherwise or not kind.fits(head)):
            raise DataError(
                f"the output {name} is there already and is not {kind.description}, "
                "so it is not replaced",
                "Check the order of the arguments. Several inputs go in one argument: a list, a "
                "folder, or for shards a pattern in quotes. If the file is not needed, remove it.",
            )


def _starts_with(pattern: bytes) -> Callable[[bytes], object]:
    """The pattern is compiled when it is first needed, which most runs never come to."""
    return functools.partial(re.match, pattern)


def kind_starting_with(description: str, pattern: bytes, *extensions: str) -> FileKind:
    return FileKind(description, _starts_with(b"(?s)" + pattern), extensions=extensions)


def _lines(head: bytes) -> list[bytes]:
    """The first few. One that the end of the head cuts off counts only if it is the first."""
    lines = head.splitlines()
    return (lines[:-1] if len(head) == HEAD_BYTES and len(lines) > 1 else lines)[:100]


def _every_line(pattern: bytes) -> Callable[[bytes], bool]:
    return lambda head: all(re.fullmatch(pattern, line) for line in _lines(head))


_KEY = rb"[^\0- \x7f]+"
# A table of symbols, such as Kaldi's words.txt, starts with a special token and its id.
_is_vocabulary = _starts_with(rb"<\S+> [0-9]+\s")
_NUMBER = rb"-?[0-9]+(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?"
_FEATURE_FILE = rb"\.(npy|npz|pkl|pickle|p|pt|pth|htk|mfc|fbk|plp|fea|mat|vec|ark)\b"

# For a file whose name is featkit's choice, such as utt2dur in a data directory.
ANY_FILE = FileKind("", bool)
ANY_INDEX_FILE = FileKind("", bool, points_into_data=True, is_index=True)


# Kaldi's tables

ARCHIVE_FILE = kind_starting_with("a Kaldi archive", _KEY + rb" (\0B| ?\[\s|NPY[\1-\10]|PKL\x80)")
# For the commands that know what their values will be. The first entry stands for all.
FEATURE_ARCHIVE_FILE = kind_starting_with(
    "a Kaldi archive of features", _KEY + rb" (\0B[FDC]M| ?\[ *\r?\n|NPY[\1-\10])"
)
CMVN_ARCHIVE_FILE = kind_starting_with(
    "a Kaldi archive of CMVN statistics",
    _KEY + rb" (\0B[FD]M \x04\x02\0\0\0| ?\[ *\r?\n[^\n]*\n[^\n\]]*\])",
)
VAD_ARCHIVE_FILE = kind_starting_with(
    "a Kaldi archive of VAD decisions", _KEY + rb" (\0BFV| ?\[ [01 ]*(\]|$))"
)
# Lines of integers are an archive too, but so is many a list. They count only where the name or
# the specifier says that an archive of text may be there.
ARCHIVE_OR_INTEGERS_FILE = ARCHIVE_FILE._replace(
    fits=lambda head: ARCHIVE_FILE.fits(head) or _every_line(_KEY + rb"( -?[0-9]*)+")(head)
)
AUDIO_ARCHIVE_FILE = kind_starting_with("an archive of audio", _KEY + rb" (RIFF|AUDIO[\1-\10])")
KALDI_VALUE_FILE = kind_starting_with(
    "a Kaldi matrix or vector with no key", rb"\0B|\s*\[\s+[-0-9ni\]]", ".mat"
)
WAV_FILE = kind_starting_with("a WAV file", rb"RIFF.{4}WAVE", *AUDIO_EXTENSIONS)
NUMBER_LIST_FILE = FileKind(
    "a list with a number for each key",
    lambda head: (
        re.match(_KEY + rb"(?s: \0B\x04.{4}(?!\x04))", head)
        or (_every_line(rb"(%s )?%s ?" % (_KEY, _NUMBER))(head) and not _is_vocabulary(head))
    ),
    kaldi_names=("utt2dur", "utt2num_frames", "reco2dur"),
)


def _names_audio(place: bytes) -> bool:
    """Whether it points into an archive of audio, or else any word of it is an audio file."""
    path, _, offset = place.strip().rpartition(b":")
    if not (path and offset.isdigit()):
        endings = re.findall(rb"\.[0-9a-z]{2,4}(?![^\s,;|\"'])", place.lower())
        if any(ending.decode() in AUDIO_EXTENSIONS for ending in endings):
            return True
        path, offset = place.strip(), b"0"
    if os.path.isfile(path):
        with contextlib.suppress(OSError, OverflowError), open(path, "rb") as file:
            file.seek(int(offset))
            return file.read(8).startswith((*AUDIO_SIGNATURES, archives.KALDIIO_AUDIO_TAG))
    return False


def _is_place(place: bytes) -> bool:
    """Whether an scp would point to stored values so. A time of day, as in "at 10:30", does not."""
    has_offset = re.search(rb"[^0-9\s][0-9]*:[0-9]+\s*$", place)
    return bool(
        has_offset or re.search(rb"\[[0-9:,]+\]\s*$", place) or re.search(_FEATURE_FILE, place)
    )


def _values(head: bytes) -> list[bytes]:
    """What follows the key on each line."""
    return [b"".join(line.split(None, 1)[1:]) for line in _lines(head)]


def _is_index(head: bytes, *, of_audio: bool = False) -> bool:
    places = _values(head)
    is_list = b"\0" not in head and not content_type_of(head)
    return is_list and all(map(_is_place, places)) and (of_audio or not _names_audio(places[0]))


INDEX_FILE = FileKind("an index of features", _is_index, points_into_data=True, is_index=True)
AUDIO_INDEX_FILE = INDEX_FILE._replace(
    description="an index into an archive",
    fits=functools.partial(_is_index, of_audio=True),
    kaldi_names=("wav.scp",),
)


# The lists that describe a table

SEGMENTS_FILE = FileKind(
    "a segments file",
    _every_line(rb"%s\s+%s\s+%s\s+%s(\s+[0-9]+)?\s*" % (_KEY, _KEY, _NUMBER, _NUMBER)),
    extensions=(".gz",),
    kaldi_names=("segments",),
)
CUTS_FILE = FileKind(
    "a manifest of lhotse cuts that point into a Kaldi archive",
    # A cut with many supervisions may be longer than the head. Only featkit starts one so.
    _starts_with(
        rb'\{.*"storage_type": "kaldiio"'
        rb'|\{"id": "[^"]*", "start": [^,]*, "duration": [^,]*, "channel": [0-9]+, '
        rb'"supervisions": \[[^\n]*\Z'
    ),
    points_into_data=True,
    extensions=(".jsonl", ".gz"),
)


def _names_a_file(value: bytes) -> bool:
    is_path = b"." in value or b"/" in value
    is_command = re.search(rb"[-/].*\|\s*$", value)
    return bool(is_command or (is_path and _is_place(value)) or _names_audio(value))


def _is_text(head: bytes) -> bool:
    """Any words may follow a key, so this looks for the marks of the files that are no text."""
    keys, values = [line.partition(b" ")[0] for line in _lines(head)], _values(head)
    is_keyed = _every_line(_KEY + rb"( [^\0-\37]*)?")(head) and len(set(keys)) == len(keys)
    is_other = (
        content_type_of(head)
        or _is_vocabulary(head)
        or head.startswith((b"#!", b"# ", b"--"))  # a script, a config
        or re.match(rb"\S*[,;](\S+\r?\n\S*[,;]| )|\S*\|", head)  # a table
        or all(map(_names_a_file, values))
        or (SEGMENTS_FILE.fits(head) and b"." in b"".join(values))
    )
    return is_keyed and not is_other


TRANSCRIPTS_FILE = FileKind(
    "a list of transcripts", _is_text, extensions=(".gz",), kaldi_names=("text",)
)
SPEAKERS_FILE = FileKind(
    "a list of speakers",
    # An utterance with no known speaker is its own, whatever its key looks like.
    lambda head: (
        _every_line(rb"(%s) \1" % _KEY)(head)
        or (_every_line(rb"%s %s" % (_KEY, _KEY))(head) and _is_text(head))
    ),
    extensions=(".gz",),
    kaldi_names=("utt2spk",),
)
PLACEHOLDER_SPEAKERS_FILE = SPEAKERS_FILE._replace(fits=_starts_with(rb"(%s) \1\n" % _KEY))
# A table with tabs differs in its header, which is no sentence, and a transcript in its words. A
# reason names a place or a flag, or else speaks of frames or of a list that lacks the key.
REJECTS_FILE = FileKind(
    "a list of rejected utterances",
    _every_line(rb"[^\t]*\t(?=[^\t]* )[^\t]*(: | --|frame| not in | has no )[^\t]*"),
    extensions=(".tsv",),
)
