"""Which files a shell command reads, where its words alone tell that."""

import functools
import itertools
import os
import re
from collections.abc import Container, Iterator

from featkit._io.snapshots import FileStamp, stamp_of_path
from featkit._io.specifiers import split_offset, to_bytes

# These read no files but those that their arguments name.
_PROGRAMS = (
    "sox|flac|ffmpeg|avconv|sph2pipe|shorten|lame|mpg123|oggdec|opusdec|wav-copy|wav-reverberate"
    "|cat|head|tail|dd|gzip|gunzip|zcat|bzip2|bunzip2|bzcat|xz|xzcat|zstd|zstdcat|tar|unzip"
    "|test|true|false"
)
_LITERAL = r"""(?:--?[\w-]+=)?(?:'[^']*'|"[^"$`\\]*")|[^\s'"|;&()<>$`*?\[{~\\]++"""
_REDIRECTION = re.compile("2>&1|2> ?/dev/null")
_CALL = rf"\s*(?:[\w./+-]*/)?(?:{_PROGRAMS})(?:\s+(?:{_REDIRECTION.pattern}|{_LITERAL}))*+\s*"
_PLAIN = re.compile(rf"(?:{_CALL}(?:\|\|?|&&|;))++")
_PLAYLIST = re.compile(r"\sconcat\s|\.(?:m3u8?|pls|mpd|ffconcat|txt)\b", re.I)
# With these, a file may name other files.
_LIST_FLAG = re.compile(
    r"""[\s'"](?:--(?:config|effects-file|files0?|filelist|list)\b|-@|-/\w+[\s:]|-filter\w*_script)"""
)
# They add a suffix to a name that is not there, or go through a folder.
_UNPACKERS = re.compile("g(?:un)?zip|b(?:un)?zip2|xz|zstd|(?:z|bz|xz|zstd)cat")
_TAR_FLAG = re.compile(
    r"-[xOzjJZavi]*f?|--(?:extract|get|to-stdout|gzip|gunzip|bzip2|xz|zstd|wildcards"
    r"|(?:file|occurrence)(?:=.*)?)"
)
_TAR_LETTERS = re.compile("[xOzjJZavif]+")
# A program may take such an argument for a URL, a pattern or a list.
_PUNCTUATION, _PATH = re.compile(r"[,:=*?\[%|]"), re.compile(r"/|\.[^\W\d]|\*")
OWN_STREAMS = "/dev/stdin", "/dev/stdout", "/dev/null"
# A word in single quotes, in double quotes or in none; or what starts another command.
_WORD = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s'"|;&()<>]+)|([|;&(])""")


def arguments(command: str) -> Iterator[str]:
    """What may be the names of its files. Programs are left out: each machine has its own."""
    is_program = True
    for word in _WORD.finditer(command):
        if quoted := word[1] or word[2]:
            yield from arguments(quoted)  # wav-reverberate takes commands as arguments.
        if not is_program and (text := quoted or word[3]):
            yield from dict.fromkeys([text, split_offset(text.rpartition("=")[2])[0]])
        is_program = bool(word[4])


def reads_only(command: str, paths: Container[str]) -> bool:
    """`paths` are those of its arguments that are files."""
    if not _PLAIN.fullmatch(command) or _PLAYLIST.search(command):
        return False
    calls: list[list[str]] = [[]]
    for single, double, bare, separator in _WORD.findall(_REDIRECTION.sub("", command)):
        if separator:
            calls.append([])
        else:
            calls[-1].append(single or double or bare)
    if _LIST_FLAG.search(command) or not all(_names_all(paths, *x) for x in calls if x):
        return False
    for word in filter(_PUNCTUATION.search, itertools.chain(*calls)):
        value = word.split("=", 1)[-1]
        if word in paths or split_offset(value)[0] in paths:
            continue
        if word.rstrip().endswith("|") or word.startswith("|"):
            if not all(reads_only(f"{x}|", paths) for x in word.strip("| ").split("|,")):
                return False
        elif _PUNCTUATION.search(value) and _PATH.search(value):
            return False
    return True


def _names_all(paths: Container[str], program: str, *words: str) -> bool:
    folder, name = os.path.split(program)
    if folder not in ("", "/bin", "/usr/bin") and _is_script(program):  # The system's zcat is one.
        return False
    if name == "tar":  # Only to extract, and with the archive's name as a word of its own.
        first, *rest = words or [""]
        flags = rest if _TAR_LETTERS.fullmatch(first) else words
        is_known = first.startswith("-") or flags is rest
        return is_known and all(_TAR_FLAG.fullmatch(x) for x in flags if x.startswith("-"))
    if name != "unzip" and not _UNPACKERS.fullmatch(name):
        return True
    operands = [word for word in words if not word.startswith("-")]
    return all(x in paths for x in operands[: 1 if name == "unzip" else None])


def _is_script(program: str) -> bool:
    stamp = stamp_of_path(path := to_bytes(program))
    return bool(stamp) and _starts_as_script(path, stamp)


@functools.lru_cache(maxsize=64)
def _starts_as_script(path: bytes, stamp: FileStamp) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(2) == b"#!"
    except OSError:  # A script must be readable to run.
        return False
