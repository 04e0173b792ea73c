"""A folder as AUDIO: the listing of its files, and the utterances of loose audio files.

Which form a folder has is decided by the table `_folder_forms` in `forms.py`.
"""

import functools
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NoReturn

from featkit._audio.sources import AudioSource
from featkit._corpus.reading import ReadingContext, key_from_file_name, key_from_path, key_from_text
from featkit._corpus.utterances import Utterance, Utterances
from featkit._errors import DataError
from featkit._io.archives import key_problem
from featkit._io.file_types import AUDIO_EXTENSIONS, SHARD_EXTENSIONS
from featkit._io.specifiers import from_bytes, to_bytes
from featkit._io.text import InputProblems

# Hugging Face's datasets leaves the results of `map` and `filter` beside a dataset's own shards.
_RESULT_OF_MAP = re.compile(r"(^|/)cache-[^/]*\.arrow$")


class FolderListing:
    """A folder whose form is to be told. It is searched only when a form asks, and only once."""

    def __init__(self, name: str) -> None:
        self.name = name

    def path(self, *names: str) -> str:
        return os.path.join(self.name, *names)

    def has(self, *names: str) -> bool:
        """Whether there is a file at this path within the folder. That needs no search."""
        return os.path.isfile(self.path(*names))

    @functools.cached_property
    def files(self) -> list[str]:
        """The files at any depth, in no order, spelled as paths in a list are."""
        return list(find_files(self.name))

    @functools.cached_property
    def audio_files(self) -> list[str]:
        return [file for file in self.files if extension_of(file) in AUDIO_EXTENSIONS]

    @functools.cached_property
    def shards(self) -> list[str]:
        """The files that are named as shards, sorted in the C locale, as paths for `open`."""
        named = (
            file
            for file in self.files
            if file.lower().endswith(SHARD_EXTENSIONS) and not _RESULT_OF_MAP.search(file)
        )
        return [os.fsdecode(file) for file in sorted(map(to_bytes, named))]

    def count_others(self, taken: Iterable[str], context: ReadingContext) -> None:
        """Note for the summary the files that a reader passes over."""
        others = set(self.files).difference(taken)
        context.other_files.update(map(extension_of, others))


def extension_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def read_audio_files(folder: FolderListing, context: ReadingContext) -> Utterances:
    """Read the audio files at any depth of a folder."""
    folder.count_others(folder.audio_files, context)
    keys_by_path = context.options.key_column.lower() == "path"
    key_root = from_bytes(os.fsencode(folder.name)) if keys_by_path else None
    return utterances_of_files(folder.audio_files, key_root, context.problems)


def utterances_of_files(
    paths: list[str], key_root: str | None, problems: InputProblems
) -> Utterances:
    """Return an utterance for each file, sorted by key in the C locale.

    A key is the file's name without its extension, or with `key_root` its path from that folder.
    """
    paths = sorted(paths)
    keys = _keys_from_paths(paths, key_root) if key_root else map(key_from_file_name, paths)
    hint = "Rename the file, or list the files in a wav.scp with keys of your own."
    clash_hint = hint if key_root else f"{hint} --key-column path keys them by their paths."
    path_of_key: dict[str, str] = {}
    for key, path in zip(keys, paths, strict=True):
        if problem := key_problem(key):
            problems.add(f"{path}: {problem}", hint)
        elif path_of_key.setdefault(key, path) != path:
            problems.add(f"{path_of_key[key]} and {path} would both have the key {key}", clash_hint)
    sorted_keys = sorted(path_of_key, key=to_bytes)
    return (Utterance(key, AudioSource(path_of_key[key])) for key in sorted_keys)


def _keys_from_paths(paths: list[str], folder: str) -> list[str]:
    """Key files by their paths from `folder`. Those that differ only in extension keep that."""
    relative_paths = [path.removeprefix(folder).lstrip("/") for path in paths]
    keys = list(map(key_from_path, relative_paths))
    counts = Counter(keys)
    return [
        key if counts[key] == 1 else key_from_text(path)
        for key, path in zip(keys, relative_paths, strict=True)
    ]


def find_files(folder: str) -> Iterator[str]:
    """Yield the files at any depth. Links to folders are followed, each folder only once."""

    def refuse(error: OSError) -> NoReturn:
        raise DataError(f"cannot list {os.fsdecode(error.filename)}: {error.strerror}")

    visited = set()
    for parent, subfolders, names in os.walk(os.fsencode(folder), onerror=refuse, followlinks=True):
        status = os.stat(parent)
        identity = (status.st_dev, status.st_ino)
        if identity in visited:
            subfolders.clear()
            continue
        visited.add(identity)
        for name in names:
            path = os.path.join(parent, name)
            _, extension = os.path.splitext(name)
            if not extension and not os.path.exists(path):
                cause = f"{from_bytes(path)} is a link to nothing, and may be a folder of audio"
                raise DataError(cause, "Mount its disk, or remove the link.")
            # macOS leaves a ._name file of attributes beside each file that it copies.
            if not name.startswith(b"._"):
                yield from_bytes(path)
