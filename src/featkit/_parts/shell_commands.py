"""Find the files that a shell command in a wav.scp reads, from its words alone.

A finished part may be kept only if its audio is unchanged. Many of Kaldi's recipes give every
recording as a command, such as `sph2pipe -f wav a.sph | sox - -t wav - speed 0.9 |`. Without this
module, such a corpus would either start from nothing after each interruption, or keep stale
features in silence when a file changes.

This is no parser of the shell. It recognises a small, plain subset: literal words, given to
programs that read only the files that their arguments name. Any other command "may hide its
files", and its part is made again by every run. So a command that is wrongly refused costs only
time, and every doubt is settled that way. docs/parts.md lists the subset for users.
"""

import functools
import itertools
import os
import re
from collections.abc import Container, Iterator, Sequence

from featkit._io.snapshots import FileStamp, stamp_of_path
from featkit._io.specifiers import split_offset, to_bytes

# A command may name these, though they are no inputs of the part.
STANDARD_STREAMS = "/dev/stdin", "/dev/stdout", "/dev/null"

# The programs that read no files but those that their arguments name.
_KNOWN_PROGRAMS = (
    "sox|flac|ffmpeg|avconv|sph2pipe|shorten|lame|mpg123|oggdec|opusdec|wav-copy|wav-reverberate"
    "|cat|head|tail|dd|gzip|gunzip|zcat|bzip2|bunzip2|bzcat|xz|xzcat|zstd|zstdcat|tar|unzip"
    "|test|true|false"
)

# The grammar of a plain command: calls of known programs, each ended by `|`, `||`, `&&` or `;`.
_QUOTED_WORD = r"""(?:--?[\w-]+=)?(?:'[^']*'|"[^"$`\\]*")"""  # 'a b', "a b" or --name='a b'
_BARE_WORD = r"""[^\s'"|;&()<>$`*?\[{~\\]++"""  # with nothing that the shell would expand
_STDERR_REDIRECTION = re.compile("2>&1|2> ?/dev/null")
_ARGUMENT = f"{_STDERR_REDIRECTION.pattern}|{_QUOTED_WORD}|{_BARE_WORD}"
_CALL = rf"\s*(?:[\w./+-]*/)?(?:{_KNOWN_PROGRAMS})(?:\s+(?:{_ARGUMENT}))*+\s*"
_PLAIN_COMMAND = re.compile(rf"(?:{_CALL}(?:\|\|?|&&|;))++")

_TOKEN = re.compile(
    r"""
      '([^']*)'             # a word in single quotes
    | "([^"]*)"             # a word in double quotes
    | ([^\s'"|;&()<>]+)     # a bare word
    | ([|;&(])              # a separator, after which comes the name of a program
    """,
    re.VERBOSE,
)

# With a playlist, or with one of these flags, a file names further files.
_PLAYLIST = re.compile(r"\sconcat\s|\.(?:m3u8?|pls|mpd|ffconcat|txt)\b", re.IGNORECASE)
_LIST_FLAG = re.compile(
    r"""
    [\s'"] (?:
          --(?:config|effects-file|files0?|filelist|list)\b
        | -@                    # mpg123's list of files
        | -/\w+[\s:]            # ffmpeg reads the value of such an option from a file
        | -filter\w*_script
    )
    """,
    re.VERBOSE,
)

# These programs add a suffix to a name that does not exist, or go through a whole folder.
_DECOMPRESSOR = re.compile("g(?:un)?zip|b(?:un)?zip2|xz|zstd|(?:z|bz|xz|zstd)cat")

# The flags with which tar only extracts, and has its archive's name as a word of its own.
_TAR_FLAG = re.compile(
    r"-[xOzjJZavi]*f?|--(?:extract|get|to-stdout|gzip|gunzip|bzip2|xz|zstd|wildcards"
    r"|(?:file|occurrence)(?:=.*)?)"
)
_TAR_LETTERS = re.compile("[xOzjJZavif]+")  # tar's old style, as in `tar xfO a.tar`

# A program may take a path with such punctuation for a URL, a pattern or a list of files.
_PUNCTUATION = re.compile(r"[,:=*?\[%|]")
_LOOKS_LIKE_PATH = re.compile(r"/|\.[^\W\d]|\*")  # a slash, an extension or a wildcard


def possible_paths(command: str) -> Iterator[str]:
    """Yield the words of any command that may be names of files.

    From `--name=a.ark:12` come both the whole word and `a.ark`. Programs are left out, because each
    machine has its own copies of them.
    """
    is_program = True
    for single_quoted, double_quoted, bare, separator in _TOKEN.findall(command):
        quoted = single_quoted or double_quoted
        if quoted:
            yield from possible_paths(quoted)  # wav-reverberate takes commands as arguments.
        word = quoted or bare
        if word and not is_program:
            yield word
            path, _ = split_offset(word.rpartition("=")[2])
            if path != word:
                yield path
        is_program = bool(separator)


def reads_only(command: str, files: Container[str]) -> bool:
    """Whether the command surely reads nothing but `files`: the words of it that exist as files."""
    if not _PLAIN_COMMAND.fullmatch(command):
        return False
    if _PLAYLIST.search(command) or _LIST_FLAG.search(command):
        return False
    calls = _split_into_calls(command)
    if not all(_call_names_its_files(program, words, files) for program, *words in calls):
        return False
    punctuated = filter(_PUNCTUATION.search, itertools.chain(*calls))
    return not any(_word_hides_files(word, files) for word in punctuated)


def _split_into_calls(command: str) -> list[list[str]]:
    """The program and the arguments of each call in a plain command, without their quotes."""
    calls: list[list[str]] = [[]]
    tokens = _TOKEN.findall(_STDERR_REDIRECTION.sub("", command))
    for single_quoted, double_quoted, bare, separator in tokens:
        if separator:
            calls.append([])
        else:
            calls[-1].append(single_quoted or double_quoted or bare)
    return [call for call in calls if call]


def _call_names_its_files(program: str, words: Sequence[str], files: Container[str]) -> bool:
    """Whether a known program, given these words, reads only the files that they name."""
    folder, name = os.path.split(program)
    # A script such as local/sox may do anything. The system's own zcat is a script too.
    if folder not in ("", "/bin", "/usr/bin") and _is_script(program):
        return False
    if name == "tar":
        return _tar_only_extracts(words)
    if name != "unzip" and not _DECOMPRESSOR.fullmatch(name):
        return True
    operands = [word for word in words if not word.startswith("-")]
    if name == "unzip":
        operands = operands[:1]  # The others are members of the archive.
    return all(operand in files for operand in operands)


def _tar_only_extracts(words: Sequence[str]) -> bool:
    if not words or not (words[0].startswith("-") or _TAR_LETTERS.fullmatch(words[0])):
        return False
    return all(_TAR_FLAG.fullmatch(word) for word in words if word.startswith("-"))


def _word_hides_files(word: str, files: Container[str]) -> bool:
    """Whether a word with punctuation may stand for files that are not among `files`."""
    value = word.split("=", 1)[-1]
    path, _ = split_offset(value)
    if word in files or path in files:
        return False
    # sox takes `|COMMAND` for a file, and wav-reverberate takes `COMMAND |,COMMAND |`.
    if word.rstrip().endswith("|") or word.startswith("|"):
        commands = word.strip("| ").split("|,")
        return not all(reads_only(f"{command}|", files) for command in commands)
    return bool(_PUNCTUATION.search(value) and _LOOKS_LIKE_PATH.search(value))


def _is_script(program: str) -> bool:
    path = to_bytes(program)
    stamp = stamp_of_path(path)
    return bool(stamp) and _starts_with_shebang(path, stamp)


@functools.lru_cache(maxsize=64)
def _starts_with_shebang(path: bytes, stamp: FileStamp) -> bool:
    """The `stamp` is only a key for the cache, so that a changed file is read again."""
    try:
        with open(path, "rb") as file:
            return file.read(2) == b"#!"
    except OSError:  # A script must be readable to run.
        return False
