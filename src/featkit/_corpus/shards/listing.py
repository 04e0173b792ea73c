"""The shards that AUDIO names: one shard, a range or a pattern of them, a list, or a folder.

Lhotse Shar and NeMo's tarred corpora have a manifest beside each shard. AUDIO may name either of
the two, and the other is then found.

To add a kind of shard, write a module in this package that is a `ShardFormat`, and give its name a
row in `SHARD_TYPES` in `_io/file_types.py`.
"""

import glob
import importlib
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Protocol

from featkit._audio.sources import URL, AudioSource
from featkit._corpus.folders import FolderListing
from featkit._corpus.hugging_face.splits import refuse_several_splits
from featkit._corpus.reading import ReadingContext, first_line_of, has_extension, key_from_text
from featkit._corpus.shards import nemo, shar
from featkit._corpus.shards.members import ListedShard, check_is_shard, source_of_shard
from featkit._corpus.utterances import Utterances
from featkit._errors import DataError
from featkit._io.file_types import (
    SHARD_EXTENSIONS,
    SHARD_MANIFEST_EXTENSIONS,
    SHARD_TYPES,
    PeekedInput,
    content_type_of,
    open_and_peek,
)
from featkit._io.inputs import display_name
from featkit._io.saved_datasets import missing_shards, with_missing_shards
from featkit._io.shard_ranges import expand_ranges
from featkit._io.specifiers import from_bytes, input_command, to_bytes
from featkit._io.spool import Spool
from featkit._io.stores import ByteStore
from featkit._io.text import KeyedList
from featkit._options.job import ManifestOptions

_UNNAMED = "shard0"  # what --key-column path calls a shard that comes through a pipe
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
    is_file = file.name != "-" and os.path.isfile(file.name)
    is_original = is_file and not context.is_copy
    [context.shard_label] = _labels([file.name if is_original else _UNNAMED])
    if not is_file:
        shard = AudioSource(display_name(file.name), kind="device")
        return _utterances_of_shard(file, shard, context)
    if is_original and (paired := _ManifestFinder(context).with_manifest(file.name)):
        return _read_in_order([paired], context)
    return _utterances_of_shard(file, source_of_shard(file.name, context), context)


def is_manifest_of_shards(file: PeekedInput, options: ManifestOptions) -> bool:
    return nemo.is_tarred_manifest(file, options) or shar.is_cuts_of_shard(file, options)


def read_manifest_of_shards(file: PeekedInput, context: ReadingContext) -> Utterances:
    return _read_in_order(_ManifestFinder(context).shards_of(file, context.audio_name), context)


def is_list_of_shards(file: PeekedInput, options: ManifestOptions) -> bool:
    line = first_line_of(file)
    names_manifest = has_extension(line, *SHARD_MANIFEST_EXTENSIONS) and len(line.split()) == 1
    return (
        names_manifest or line.lower().endswith(SHARD_EXTENSIONS) or line.startswith(_PIPE_PREFIX)
    )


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
    """Read the shards at any depth. Those that have manifests must be all that these list."""
    refuse_several_splits(folder)
    names = shar.shards_of_folder(folder, context)
    manifests = (file for file in folder.files if has_extension(file, *SHARD_MANIFEST_EXTENSIONS))
    folder.count_others([*names, *filter(_is_named_for_shards, manifests)], context)
    names += missing_shards(names)
    return read_shards(((folder.name, name) for name in names), context, are_whole_folders=True)


def _is_named_for_shards(manifest: str) -> bool:
    return os.path.basename(manifest).startswith(("cuts.", "manifest_", "tarred_audio_manifest"))


def is_folder_of_manifests(folder: FolderListing, options: ManifestOptions) -> bool:
    return bool(nemo.sharded_manifests_in(folder, options))


def read_folder_of_manifests(folder: FolderListing, context: ReadingContext) -> Utterances:
    manifests = nemo.sharded_manifests_in(folder, context.options)
    return read_shards(((folder.name, name) for name in manifests), context)


def read_shards(
    shards: Iterable[tuple[str, str]], context: ReadingContext, *, are_whole_folders: bool = False
) -> Utterances:
    """Read these shards in order. All must be there before any is read.

    Each comes as the place that names it, for errors, and its path or its command. The path may
    be that of its manifest.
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
    finder = _ManifestFinder(context)
    names = shar.without_other_fields(names)
    listed = list(itertools.chain.from_iterable(map(finder.shards_named_by, names)))
    if are_whole_folders:
        finder.tarred.check_folders_are_whole()
    yield from _read_in_order(listed, context)


class _ManifestFinder:
    """Pairs shards with the manifests that stand beside them."""

    def __init__(self, context: ReadingContext) -> None:
        self._context = context
        self.tarred = nemo.TarredCorpora(context)

    def shards_named_by(self, name: str) -> list[ListedShard]:
        if input_command(name) is not None:
            return [ListedShard(name)]
        if not has_extension(name, *SHARD_MANIFEST_EXTENSIONS):
            return [self.with_manifest(name) or ListedShard(name)]
        with open_and_peek(name, self._context.inputs) as file:
            if content_type_of(file.head) != "json":
                return [ListedShard(name)]  # The error will say what it is.
            return self.shards_of(file, name)

    def with_manifest(self, shard: str) -> ListedShard | None:
        return shar.with_cuts(shard, self._context) or self.tarred.with_manifest(shard)

    def shards_of(self, manifest: PeekedInput, name: str) -> list[ListedShard]:
        if nemo.is_tarred_manifest(manifest, self._context.options):
            return self.tarred.shards_of(manifest, name)
        if shar.is_named_as_cuts(manifest.name):
            return [shar.with_recordings(manifest.name, self._context)]
        raise DataError(
            f"{name} is a manifest, and no shard of it is near",
            "If its shards are elsewhere, give their folder as --audio-root. If it names audio "
            "files, give one manifest as AUDIO, or several through 'cat A B |'.",
        )


def _read_in_order(shards: list[ListedShard], context: ReadingContext) -> Utterances:
    context.is_copy = False
    context.shard_names = [shard.name for shard in shards]
    for shard, label in zip(shards, _labels(context.shard_names), strict=True):
        context.shard_label = label
        if shard.read_with_manifest:
            yield from shard.read_with_manifest()
            continue
        with open_and_peek(shard.name, context.inputs) as file:
            yield from _utterances_of_shard(file, source_of_shard(shard.name, context), context)


def _labels(names: list[str]) -> list[str]:
    """What --key-column path calls these shards: their paths from their common folder.

    They have no extension, unless two would then be alike. A command goes by the shard that it
    names, or else by its number.
    """
    paths = []
    for number, name in enumerate(names):
        if input_command(name) is not None:
            words = re.split(r"""[\s'"?|]+""", name)
            named = [word for word in words if word.lower().endswith(SHARD_EXTENSIONS)]
            name = named[0] if named else f"shard{number}"
        paths.append(from_bytes(os.fsencode(os.path.abspath(name))))
    if not paths:
        return []
    root = os.path.commonpath([os.path.dirname(path) for path in paths])
    paths = [key_from_text(os.path.relpath(path, root)) for path in paths]
    stems = [re.sub(r"(?i)(\.tar)?\.[a-z]+$", "", path) for path in paths]
    counts = Counter(stems)
    return [stem if counts[stem] == 1 else path for stem, path in zip(stems, paths, strict=True)]


def _expand(pattern: str, context: ReadingContext) -> Iterator[str]:
    """Yield the names that a range stands for, and for one with a `*` the files that match."""
    for name in expand_ranges(pattern):
        yield from _matching_files(name, context) or [name]


def _matching_files(pattern: str, context: ReadingContext) -> list[str]:
    """Return the files that match, in order, or none if this is no pattern.

    Where their names show that one is missing, as in `train-00001-of-00004`, it comes last.
    """
    if "*" not in pattern or input_command(pattern) is not None or os.path.lexists(pattern):
        return []
    context.searches.patterns.append(pattern)
    # A file's name must never be run as a command, even if it ends as one does.
    paths = [path for path in sorted(glob.glob(pattern)) if input_command(path) is None]
    return with_missing_shards(pattern, paths)


def _utterances_of_shard(
    file: PeekedInput, shard: AudioSource, context: ReadingContext
) -> Utterances:
    if context.is_streaming_audio is None:  # The first shard decides for all.
        is_costly_to_read_again = not file.is_plain_file
        context.is_streaming_audio = shard.kind == "device" or (
            context.may_stream and is_costly_to_read_again
        )
    check_is_shard(file, shard)
    return shard_format_of(file).utterances(file, shard, context)
