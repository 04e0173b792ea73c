"""The shards that AUDIO names: one shard, a range or a pattern of them, a list, or a folder.

To add a kind of shard, write a module in this package that is a `ShardFormat`, and give its name a
row in `SHARD_TYPES` in `_io/file_types.py`.
"""

import glob
import importlib
import os
from collections.abc import Iterable, Iterator
from typing import Protocol

from featkit._audio.sources import URL, AudioSource
from featkit._corpus.folders import FolderListing
from featkit._corpus.reading import SHARD_RANGE, ReadingContext, first_line_of
from featkit._corpus.utterances import Utterances
from featkit._errors import DataError
from featkit._io.file_types import (
    SHARD_EXTENSIONS,
    SHARD_TYPES,
    PeekedInput,
    content_type_of,
    open_and_peek,
    wrong_type_error,
)
from featkit._io.inputs import display_name
from featkit._io.specifiers import from_bytes, input_command, to_bytes
from featkit._io.spool import Spool
from featkit._io.stores import ByteStore
from featkit._io.text import KeyedList
from featkit._options.job import ManifestOptions

_PIPE_PREFIX = "pipe:"  # WebDataset's way to write a command
_MAX_MISSING_SHARDS = 1000  # A range may be absurd, so the search for its shards ends here.


class ShardFormat(Protocol):
    """What the module of a kind of shard has."""

    def utterances(
        self, file: PeekedInput, shard: AudioSource, context: ReadingContext
    ) -> Utterances:
        """Yield the utterances of an open shard. `shard` is the whole file, as a source."""

    def contents(
        self, file: PeekedInput, first: int, options: ManifestOptions, spool: Spool
    ) -> Iterator[tuple[int, ByteStore]]:
        """Yield the position and the bytes of each recording, from position `first` on.

        A position is what stands after the colon in the name of a "packed" source.
        """


def shard_format_of(file: PeekedInput) -> ShardFormat:
    """Return the module for a shard, by its first bytes, or if those are damaged by its name."""
    kind = content_type_of(file.head)
    if kind not in SHARD_TYPES:
        name = file.name.lower()
        by_name = (x for x, details in SHARD_TYPES.items() if name.endswith(details.extensions))
        kind = next(by_name, "tar")  # The oldest form of tar has no magic.
    return importlib.import_module(f"{__package__}.{kind}")


def is_shard(file: PeekedInput, options: ManifestOptions) -> bool:
    return content_type_of(file.head) in SHARD_TYPES or file.name.lower().endswith(SHARD_EXTENSIONS)


def read_shard(file: PeekedInput, context: ReadingContext) -> Utterances:
    """Read the one shard that AUDIO is. If that is a pipe or a command, it is read only once."""
    if file.name != "-" and os.path.isfile(file.name):
        shard = _source_of_shard(file.name, context)
    else:
        shard = AudioSource(display_name(file.name), kind="device")
    return _utterances_of_shard(file, shard, context)


def is_list_of_shards(file: PeekedInput, options: ManifestOptions) -> bool:
    line = first_line_of(file)
    return line.lower().endswith(SHARD_EXTENSIONS) or line.startswith(_PIPE_PREFIX)


def read_list_of_shards(file: PeekedInput, context: ReadingContext) -> Utterances:
    """Read a list whose lines are each a shard, a range, a pattern, or a command that sends one."""
    list_name = context.audio_name
    lines = KeyedList(f"scp:{list_name}", "SHARD", context.inputs, context.problems, file.stream)
    paths = context.paths_of_manifest(file.name)

    def listed_shards() -> Iterator[tuple[str, str]]:
        for line, text in lines.lines():
            place = f"{list_name}:{line}"
            if text.startswith(_PIPE_PREFIX):
                text = f"{text.removeprefix(_PIPE_PREFIX).strip()} |"
            if input_command(text) is not None:
                if not context.may_run(place, AudioSource(text)):
                    continue
            elif URL.match(text):
                hint = f"Fetch it with a command in its place: pipe:curl -sSfL {text}"
                lines.refuse(line, f"{text} is a URL", hint)
                continue
            for name in _expand(text, context):
                yield place, os.fsdecode(to_bytes(paths.source(name).name))

    return read_shards(listed_shards(), context)


def read_range_of_shards(pattern: str, context: ReadingContext) -> Utterances:
    """Read the shards of a name such as `shard-{000..127}.tar` or `train/*.parquet`."""
    return read_shards(((pattern, name) for name in _expand(pattern, context)), context)


def is_folder_of_shards(folder: FolderListing, options: ManifestOptions) -> bool:
    return bool(folder.shards)


def read_folder_of_shards(folder: FolderListing, context: ReadingContext) -> Utterances:
    folder.count_others(folder.shards, context)
    return read_shards(((folder.name, shard) for shard in folder.shards), context)


def read_shards(shards: Iterable[tuple[str, str]], context: ReadingContext) -> Utterances:
    """Read these shards in order. All must be there before any is read.

    Each comes as the place that names it, for errors, and its path or its command.
    """
    context.is_copy = False  # AUDIO may be a copy, but the shards that it names are not.
    names = []
    for place, name in shards:
        if input_command(name) is not None or os.path.isfile(name):
            names.append(name)
            continue
        cause = "is not a plain file" if os.path.exists(name) else "is missing"
        context.problems.add(f"{place}: the shard {name} {cause}")
        if context.problems.count > _MAX_MISSING_SHARDS:
            break
    context.problems.raise_if_any()

    context.is_list = False  # A list may run commands, but the contents of its shards may not.
    for name in names:
        with open_and_peek(name, context.inputs) as file:
            yield from _utterances_of_shard(file, _source_of_shard(name, context), context)


def _expand(name: str, context: ReadingContext) -> Iterator[str]:
    """Yield the names that a name stands for.

    A range is expanded as the shell does it, with any leading zeros. A `*` after the last range is
    a pattern of files.
    """
    match = SHARD_RANGE.search(name)
    if not match:
        yield from _matching_files(name, context) or [name]
        return
    first, last = map(int, match.groups())
    step = 1 if first <= last else -1
    digits = min(map(len, match.groups()))
    for number in range(first, last + step, step):
        for rest in _expand(name[match.end() :], context):
            yield f"{name[: match.start()]}{number:0{digits}d}{rest}"


def _matching_files(pattern: str, context: ReadingContext) -> list[str]:
    """Return the files that match, in order, or none if this is no pattern."""
    if "*" not in pattern or input_command(pattern) is not None or os.path.lexists(pattern):
        return []
    context.searches.patterns.append(pattern)
    # A file's name must never be run as a command, even if it ends as one does.
    return [path for path in sorted(glob.glob(pattern)) if input_command(path) is None]


def _source_of_shard(name: str, context: ReadingContext) -> AudioSource:
    text = from_bytes(os.fsencode(name))
    if input_command(name) is not None:
        return AudioSource(text, kind="command")
    mtime = context.inputs.status_when_opened(name).st_mtime_ns
    return AudioSource(text, kind="file", modified=mtime)


def _utterances_of_shard(
    file: PeekedInput, shard: AudioSource, context: ReadingContext
) -> Utterances:
    if context.is_streaming_audio is None:  # The first shard decides for all.
        is_costly_to_read_again = not file.is_plain_file
        context.is_streaming_audio = shard.kind == "device" or (
            context.may_stream and is_costly_to_read_again
        )
    if not file.head:
        raise DataError(f"{shard} is empty", "Copy or download it again.")
    is_other_type = content_type_of(file.head) not in SHARD_TYPES
    if is_other_type and (error := wrong_type_error(file.head, str(shard), "a shard")):
        raise error
    return shard_format_of(file).utterances(file, shard, context)
