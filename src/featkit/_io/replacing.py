"""What an output may replace: an empty file, or a file of the kind that it writes.

A shell pattern or a forgotten argument easily puts one of the user's own files in an output's
place, as in `featkit fbank *.tsv`. So every output declares a `FileKind`, and the start of any
existing file is compared with it before the job begins.

Each kind must recognise all that featkit itself writes, or a second run of the same command would
be refused. Within that, it should recognise as little else as it can.
"""

import contextlib
import functools
import os
import re
import zlib
from collections.abc import Callable
from typing import NamedTuple

from featkit._errors import DataError, UsageError
from featkit._io.archives import KALDIIO_AUDIO_TAG
from featkit._io.file_types import (
    AUDIO_EXTENSIONS,
    AUDIO_SIGNATURES,
    HEAD_BYTES,
    OTHER_FORMAT_EXTENSIONS,
    TABLE_FORMAT_EXTENSIONS,
    content_type_of,
)
from featkit._io.sinks import reporting_write_errors
from featkit._io.specifiers import output_command


class FileKind(NamedTuple):
    """A kind of output, and how to recognise an existing file of that kind."""

    description: str  # as in "it is not an index"
    fits: Callable[[bytes], object]  # true for the head of such a file
    # Such a file holds offsets, which are wrong as soon as the archive is another.
    points_into_data: bool = False
    is_index: bool = False  # It is the scp itself, which `Outputs` publishes last of all.
    extensions: tuple[str, ...] = ()  # those of well-known formats that such a file may have
    kaldi_names: tuple[str, ...] = ()  # those of `_KALDI_LIST_NAME` that are of this kind


# For files whose names are featkit's choice and not the user's, such as a data directory's utt2dur.
ANY_FILE = FileKind("", bool)
ANY_INDEX_FILE = FileKind("", bool, points_into_data=True, is_index=True)

# Many of Kaldi's lists look alike, but their names tell them apart.
_KALDI_LIST_NAME = (
    r"text|segments|wav\.scp|spk2(utt|gender|warp)|reco2(dur|file_and_channel)"
    r"|utt2(spk|dur|num_frames|lang|uniq|warp)|(lexiconp?|words|phones|tokens|units)\.txt"
)


def refuse_to_replace(name: str, kind: FileKind) -> None:
    """Raise if there is a file of this name that an output of this kind must leave alone."""
    if kind in (ANY_FILE, ANY_INDEX_FILE) or not os.path.isfile(name):
        return
    with reporting_write_errors(name), contextlib.suppress(FileNotFoundError):
        with open(name, "rb") as file:
            head = file.read(HEAD_BYTES)
        if ".gz" in kind.extensions:
            with contextlib.suppress(zlib.error):  # It need not be gzipped.
                head = zlib.decompressobj(wbits=31).decompress(head, HEAD_BYTES)
        base = os.path.basename(name)
        is_another_list = re.fullmatch(_KALDI_LIST_NAME, base) and base not in kind.kaldi_names
        if head and (is_another_list or not kind.fits(head)):
            raise DataError(
                f"the output {name} is there already and is not {kind.description}, "
                "so it is not replaced",
                "Check the order of the arguments. Several inputs go in one argument: a list, a "
                "folder, or for shards a pattern in quotes. If the file is not needed, remove it.",
            )


def refuse_misleading_name(name: str, kind: FileKind, *, is_stated: bool = False) -> None:
    """Raise if an output's extension promises another format than the one that it would have.

    `is_stated` means that the user has spelled the format out, as with `ark:`. Then only the
    extensions of audio and of gzip are refused.
    """
    if output_command(name) is not None:
        return
    extension = os.path.splitext(name)[1].lower()
    is_audio = extension in AUDIO_EXTENSIONS
    is_other_format = extension in OTHER_FORMAT_EXTENSIONS and (extension == ".gz" or not is_stated)
    if extension in kind.extensions or not (is_audio or is_other_format):
        return
    # If the file is there, it was probably meant as an input, and that is the thing to say.
    refuse_to_replace(name, kind)
    if is_audio:
        raise UsageError(
            f"the output {name} has the name of an audio file",
            "To read several audio files, give their folder or a wav.scp.",
        )
    if extension == ".gz":
        raise UsageError(f"{name} would not be gzipped", "Write 'ark:| gzip > x.ark.gz'.")
    raise UsageError(
        f"the output {name} would be {kind.description}, not a {extension} file",
        "Choose another name. featkit writes tables as x.ark with an index x.scp, x.parquet, "
        "x.npz, x.npy, x.pkl, x.pt, and the folders npy:DIR, pickle:DIR and htk:DIR.",
    )


# Ways to recognise a file. Patterns stay uncompiled until they are used, which most runs never do.

_KEY = rb"[^\0- \x7f]+"
_NUMBER = rb"-?[0-9]+(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?"
_CHECKED_LINES = 100


def kind_starting_with(description: str, pattern: bytes, *extensions: str) -> FileKind:
    """The kind of the files whose start matches a regular expression, in which `.` is any byte."""
    fits = functools.partial(re.match, b"(?s)" + pattern)
    return FileKind(description, fits, extensions=extensions)


def _first_lines(head: bytes) -> list[bytes]:
    """A line that the end of the head cuts off is left out, unless it is the only one."""
    lines = head.splitlines()
    if len(head) == HEAD_BYTES and len(lines) > 1:
        lines.pop()
    return lines[:_CHECKED_LINES]


def _first_values(head: bytes) -> list[bytes]:
    """What follows the key on each of the first lines."""
    return [b"".join(line.split(None, 1)[1:]) for line in _first_lines(head)]


def _every_line_is(pattern: bytes, head: bytes) -> bool:
    return all(re.fullmatch(pattern, line) for line in _first_lines(head))


def _is_vocabulary(head: bytes) -> bool:
    """A table of symbols, such as Kaldi's words.txt, starts with a special token and its id."""
    return bool(re.match(rb"<\S+> [0-9]+\s", head))


# Archives and single values. An archive's first entry stands for all. `\0B` opens a binary value,
# whose type follows, `[` opens one in text form, and NPY, PKL and AUDIO are kaldiio's tags.

ARCHIVE_FILE = kind_starting_with("a Kaldi archive", _KEY + rb" (\0B| ?\[\s|NPY[\1-\10]|PKL\x80)")
# These three are for the commands that know what their values will be.
FEATURE_ARCHIVE_FILE = kind_starting_with(
    "a Kaldi archive of features", _KEY + rb" (\0B[FDC]M| ?\[ *\r?\n|NPY[\1-\10])"
)
CMVN_ARCHIVE_FILE = kind_starting_with(  # matrices of two rows
    "a Kaldi archive of CMVN statistics",
    _KEY + rb" (\0B[FD]M \x04\x02\0\0\0| ?\[ *\r?\n[^\n]*\n[^\n\]]*\])",
)
VAD_ARCHIVE_FILE = kind_starting_with(  # vectors, which in text have only 0 and 1
    "a Kaldi archive of VAD decisions", _KEY + rb" (\0BFV| ?\[ [01 ]*(\]|$))"
)
# Lines of integers are an archive too, but so is many a list. They count only where the name or
# the specifier says that an archive in text form may be there.
ARCHIVE_OR_INTEGERS_FILE = ARCHIVE_FILE._replace(
    fits=lambda head: ARCHIVE_FILE.fits(head) or _every_line_is(_KEY + rb"( -?[0-9]*)+", head)
)
AUDIO_ARCHIVE_FILE = kind_starting_with("an archive of audio", _KEY + rb" (RIFF|AUDIO[\1-\10])")
KALDI_VALUE_FILE = kind_starting_with(
    "a Kaldi matrix or vector with no key", rb"\0B|\s*\[\s+[-0-9ni\]]", ".mat"
)
WAV_FILE = kind_starting_with("a WAV file", rb"RIFF.{4}WAVE", *AUDIO_EXTENSIONS)


# Indexes. An scp of features must be told from a wav.scp, which has the same form.

_KALDI_EXTENSIONS = (".ark", ".mat", ".vec")
_FEATURE_EXTENSION = rb"(%s)\b" % b"|".join(
    re.escape(extension.encode()) for extension in (*TABLE_FORMAT_EXTENSIONS, *_KALDI_EXTENSIONS)
)


def _points_to_stored_value(value: bytes) -> bool:
    """Whether the value of an scp's line has an offset, a range, or a feature file's extension."""
    has_offset = re.search(rb"[^0-9\s][0-9]*:[0-9]+\s*$", value)  # but not "at 10:30"
    has_range = re.search(rb"\[[0-9:,]+\]\s*$", value)
    return bool(has_offset or has_range or re.search(_FEATURE_EXTENSION, value))


def _points_to_audio(value: bytes) -> bool:
    """Whether the value of an scp's line names audio, by an extension or by what it points to."""
    path, _, offset = value.strip().rpartition(b":")
    if not (path and offset.isdigit()):
        # Any word may be the file, since the value may be a command.
        extensions = re.findall(rb"\.[0-9a-z]{2,4}(?![^\s,;|\"'])", value.lower())
        if any(extension.decode() in AUDIO_EXTENSIONS for extension in extensions):
            return True
        path, offset = value.strip(), b"0"
    if os.path.isfile(path):
        with contextlib.suppress(OSError, OverflowError), open(path, "rb") as file:
            file.seek(int(offset))
            return file.read(8).startswith((*AUDIO_SIGNATURES, KALDIIO_AUDIO_TAG))
    return False


def _is_index(head: bytes) -> bool:
    is_list = b"\0" not in head and not content_type_of(head)
    return is_list and all(map(_points_to_stored_value, _first_values(head)))


def _is_index_of_features(head: bytes) -> bool:
    return _is_index(head) and not _points_to_audio(_first_values(head)[0])


INDEX_FILE = FileKind(
    "an index of features", _is_index_of_features, points_into_data=True, is_index=True
)
AUDIO_INDEX_FILE = FileKind(
    "an index into an archive",
    _is_index,
    points_into_data=True,
    is_index=True,
    kaldi_names=("wav.scp",),
)


# The lists that describe a table


def _is_number_list(head: bytes) -> bool:
    is_binary = re.match(_KEY + rb"(?s: \0B\x04.{4}(?!\x04))", head)  # one int32, and no vector
    is_text = _every_line_is(rb"(%s )?%s ?" % (_KEY, _NUMBER), head) and not _is_vocabulary(head)
    return bool(is_binary or is_text)


def _is_segments(head: bytes) -> bool:
    """Each line is KEY RECORDING START END, and perhaps a channel."""
    line = rb"%s\s+%s\s+%s\s+%s(\s+[0-9]+)?\s*" % (_KEY, _KEY, _NUMBER, _NUMBER)
    return _every_line_is(line, head)


def _is_cuts(head: bytes) -> bool:
    names_kaldi_storage = re.match(rb'\{.*"storage_type": "kaldiio"', head)
    # A cut with many supervisions may be longer than the head. Only featkit starts one so.
    is_our_long_cut = re.match(
        rb'\{"id": "[^"]*", "start": [^,]*, "duration": [^,]*, "channel": [0-9]+, '
        rb'"supervisions": \[[^\n]*\Z',
        head,
    )
    return bool(names_kaldi_storage or is_our_long_cut)


def _names_a_file(value: bytes) -> bool:
    is_path = b"." in value or b"/" in value
    is_command = re.search(rb"[-/].*\|\s*$", value)
    return bool(
        is_command or (is_path and _points_to_stored_value(value)) or _points_to_audio(value)
    )


def _is_transcripts(head: bytes) -> bool:
    """Any words may follow a key, so this looks for the marks of other files."""
    keys = [line.partition(b" ")[0] for line in _first_lines(head)]
    values = _first_values(head)
    is_keyed = _every_line_is(_KEY + rb"( [^\0-\37]*)?", head) and len(set(keys)) == len(keys)
    is_something_else = (
        content_type_of(head)
        or _is_vocabulary(head)
        or head.startswith((b"#!", b"# ", b"--"))  # a script or a config
        or re.match(rb"\S*[,;](\S+\r?\n\S*[,;]| )|\S*\|", head)  # a table with separators
        or all(map(_names_a_file, values))
        or (_is_segments(head) and b"." in b"".join(values))
    )
    return is_keyed and not is_something_else


# An utterance with no known speaker is written as its own speaker, whatever its key looks like.
_OWN_SPEAKER_LINE = rb"(%s) \1" % _KEY


def _is_speakers(head: bytes) -> bool:
    if _every_line_is(_OWN_SPEAKER_LINE, head):
        return True
    return _every_line_is(rb"%s %s" % (_KEY, _KEY), head) and _is_transcripts(head)


def _is_rejects(head: bytes) -> bool:
    """Each line is a key, a tab and a reason.

    A reason names a place or a flag, or speaks of frames or of a list that lacks the key. That
    tells it from a transcript, and from a table's header, which is no sentence.
    """
    line = rb"[^\t]*\t(?=[^\t]* )[^\t]*(: | --|frame| not in | has no )[^\t]*"
    return _every_line_is(line, head)


NUMBER_LIST_FILE = FileKind(
    "a list with a number for each key",
    _is_number_list,
    kaldi_names=("utt2dur", "utt2num_frames", "reco2dur"),
)
SEGMENTS_FILE = FileKind(
    "a segments file", _is_segments, extensions=(".gz",), kaldi_names=("segments",)
)
CUTS_FILE = FileKind(
    "a manifest of lhotse cuts that point into a Kaldi archive",
    _is_cuts,
    points_into_data=True,
    extensions=(".jsonl", ".gz"),
)
TRANSCRIPTS_FILE = FileKind(
    "a list of transcripts", _is_transcripts, extensions=(".gz",), kaldi_names=("text",)
)
SPEAKERS_FILE = FileKind(
    "a list of speakers", _is_speakers, extensions=(".gz",), kaldi_names=("utt2spk",)
)
# For a job that knows no speakers. Its utt2spk must not replace one that has real speakers.
PLACEHOLDER_SPEAKERS_FILE = SPEAKERS_FILE._replace(
    fits=functools.partial(re.match, _OWN_SPEAKER_LINE + rb"\n")
)
REJECTS_FILE = FileKind("a list of rejected utterances", _is_rejects, extensions=(".tsv",))
