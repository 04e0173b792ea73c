"""A folder of audio files in place of a list."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator

from featkit._audio import archive
from featkit._audio.sources import URL, AudioSource
from featkit._columns import Columns
from featkit._corpus.reading import SHARD_RANGE, ReadingContext, made_key, path_key, stem
from featkit._corpus.utterances import Utterance, UtteranceChunk, Utterances, in_chunks
from featkit._errors import DataError
from featkit._io.archives import archive_entries, key_problem
from featkit._io.cursor import ByteCursor, StreamCursor
from featkit._io.file_types import (
    AUDIO_EXTENSIONS,
    SHARD_EXTENSIONS,
    SHARD_TYPES,
    PeekedInput,
    content_type_of,
    open_and_peek,
)
from featkit._io.specifiers import ReadSpecifier, from_bytes, input_command, split_offset, to_bytes
from featkit._io.stores import FileOpener, FileStore
from featkit._io.text import InputProblems, KeyedList
from featkit._options.job import ManifestOptions


def keyed(paths: list[str], folder: str | None, problems: InputProblems) -> list[tuple[str, str]]:
    """(key, path), sorted by key in the C locale. A key is the stem, or the path from `folder`."""
    found: dict[str, str] = {}
    hint = "Rename the file, or list the files in a wav.scp with keys of your own."
    way_out = hint if folder else f"{hint} --key-column path keys them by their paths."
    paths = sorted(paths)
    keys = _path_keys(paths, folder) if folder else map(stem, paths)
    for key, path in zip(keys, paths, strict=True):
        if problem := key_problem(key):
            problems.add(f"{path}: {problem}", hint)
        elif found.setdefault(key, path) != path:
            problems.add(f"{found[key]} and {path} would both have the key {key}", way_out)
    return sorted(found.items(), key=lambda item: to_bytes(item[0]))


def _path_keys(paths: list[str], folder: str) -> list[str]:
    """Files that differ only in their extensions keep those."""
    within = [path.removeprefix(folder).lstrip("/") for path in paths]
    counts = Counter(keys := [*map(path_key, within)])
    return [made_key(x) if counts[key] > 1 else key for key, x in zip(keys, within, strict=True)]


def find_files(folder: str) -> Iterator[str]:
    """At any depth. Links to folders are followed, each folder once."""

    def refuse(error: OSError) -> None:
        raise DataError(f"cannot list {os.fsdecode(error.filename)}: {error.strerror}")

    visited = set()
    for parent, folders, files in os.walk(os.fsencode(folder), onerror=refuse, followlinks=True):
        status = os.stat(parent)
        if (status.st_dev, status.st_ino) in visited:
            folders.clear()
            continue
        visited.add((status.st_dev, status.st_ino))
        for name in files:
            path = os.path.join(parent, name)
            if not os.path.splitext(name)[1] and not os.path.exists(path):
                cause = f"{from_bytes(path)} is a link to nothing, and may be a folder of audio"
                raise DataError(cause, "Mount its disk, or remove the link.")
            # macOS leaves a ._name file of attributes beside each file that it copies.
            if not name.startswith(b"._"):
                yield from_bytes(path)


# MERGED: The forms of AUDIO. Each is a generator of utterances, which leave here a chunk at a time.


Form = Callable[[PeekedInput, ReadingContext], Utterances]

_MANIFEST_EXTENSIONS = ".json", ".jsonl", ".csv", ".tsv", ".yaml", ".yml", ".arrow"


def read_utterances(audio: ReadSpecifier, reading: ReadingContext) -> Iterator[UtteranceChunk]:
    if (form := form_by_name(audio)) == "ark":
        yield from _of_archive(audio.name, reading)
    elif form == "scp":
        reading.is_list = True
        yield from _of_list(audio.name, None, reading)
    elif form in ("file", "folder"):
        yield from _of_files(audio.name, reading)
    elif form == "range":
        from featkit._corpus import shards  # An .scp does not wait for these imports.

        yield from in_chunks(shards.of_range(audio.name, reading))
    else:
        with open_and_peek(audio.name, reading.inputs) as file:
            generator = form_by_content(file, reading.options)
            reading.is_list = _is_list(file.name, generator)
            if generator:
                yield from in_chunks(generator(file, reading))
            else:
                yield from _of_list(audio.name, file, reading)


def _is_list(name: str, generator: Form | None) -> bool:
    from featkit._corpus import shards

    return generator in (None, shards.of_list) and not is_named_as_manifest(name)


def is_named_as_manifest(name: str) -> bool:
    """Such a file is not trusted as a list, even if it reads as one."""
    return name.lower().removesuffix(".gz").endswith(_MANIFEST_EXTENSIONS)


def form_by_name(audio: ReadSpecifier) -> str:
    """Nothing, if it takes a look inside."""
    kind, name, _ = audio
    if kind or os.path.isdir(name):
        return kind or "folder"
    if not os.path.lexists(name) and input_command(name) is None:
        if URL.match(name):
            hint = f"Fetch it with a command in its place: 'curl -sSfL {name} |'"
            raise DataError(f"{name} is a URL", hint)
        if SHARD_RANGE.search(name) or ("*" in name and name.lower().endswith(SHARD_EXTENSIONS)):
            return "range"
    if (extension := extension_of(name)) in (".ark", ".scp"):
        return extension[1:]
    head = head_of(name)
    is_binary = (b"\0" in head or head.startswith(b"NIST_1A\n")) and head[:2] != b"\xff\xfe"
    is_audio = is_binary and starts_as_audio(head) and not content_type_of(head)
    return "file" if is_audio or extension in AUDIO_EXTENSIONS else ""


def form_by_content(file: PeekedInput, options: ManifestOptions) -> Form | None:
    """None for a wav.scp."""
    from featkit._corpus import manifests, shards

    name, kind = file.name.lower().removesuffix(".gz"), content_type_of(file.head)
    if kind in SHARD_TYPES or file.name.lower().endswith(SHARD_EXTENSIONS):
        return shards.of_one
    if kind or b"\0" in file.head:
        return manifests.of_json if kind else None
    first = from_bytes(file.head).removeprefix("\ufeff").strip().partition("\n")[0].strip()
    if first.lower().endswith(SHARD_EXTENSIONS) or first.startswith("pipe:"):
        return shards.of_list
    # A wav.scp may have any name, any key, and tabs.
    *key, rest = first.split(None, 1) or [""]
    is_line = key and (
        rest.endswith("|") or extension_of(split_offset(rest)[0]) in AUDIO_EXTENSIONS
    )
    if is_line and not key[0].endswith((",", ";")) and "\t" not in rest:
        return None
    if name.endswith((".json", ".jsonl")):
        return manifests.of_json
    if name.endswith((".yaml", ".yml")):
        raise DataError(f"{file.name} is YAML", "Have lhotse save it as x.jsonl.gz.")
    is_wide = len(re.split("[\t,;|]", first)) > 1 + ("\t" in first)
    if manifests.header_of(file.head, options) or (name.endswith((".csv", ".tsv")) and is_wide):
        return manifests.of_table
    return None


def _of_list(
    name: str, file: PeekedInput | None, reading: ReadingContext
) -> Iterator[UtteranceChunk]:
    opened, root = file.stream if file else None, reading.options.audio_root
    listed = KeyedList(f"scp:{name}", "KEY AUDIO", reading.inputs, reading.problems, opened)
    listed.name = reading.audio_name
    for lines, keys, names in listed.blocks():
        if root:
            paths = reading.paths(name)
            names = [x if x[0] in "-${" else paths.source(x).name for x in names]
        yield Columns(Utterance, keys, Columns(AudioSource, names, lines))


def _of_archive(name: str, reading: ReadingContext) -> Iterator[UtteranceChunk]:
    """The entries of a file stay where they are. Those of a stream wait in a spool."""
    seen, audio_name = set[str](), reading.audio_name
    with reading.inputs.open(name) as stream:
        file = None if is_stream(name) else FileStore(FileOpener(), from_bytes(os.fsencode(name)))
        reading.is_streaming_audio = not file
        cursor = ByteCursor(file) if file else StreamCursor(stream, reading.spool)
        walk = archive_entries(
            cursor, audio_name, archive.step_over, reading.problems.raise_repeated_key, seen
        )
        for key, offset, (size, store) in walk:
            if file:
                place = f"{from_bytes(os.fsencode(name))}:{offset}"
                yield [Utterance(key, AudioSource(place, 0, "entry", size, file.stamp[1]))]
            else:
                yield [Utterance(key, AudioSource(audio_name, 0, "spooled", size, 0, store))]
        if not seen:
            raise DataError(
                f"{audio_name} is empty", "Look for an error in the program that wrote it."
            )


def _of_files(name: str, reading: ReadingContext) -> Iterator[UtteranceChunk]:
    """One file, or those of a folder: its audio, or else its shards."""
    found = list(find_files(name)) if os.path.isdir(name) else [from_bytes(os.fsencode(name))]
    paths = [x for x in found if extension_of(x) in AUDIO_EXTENSIONS or not os.path.isdir(name)]
    taken = set(paths or (x for x in found if x.lower().endswith(SHARD_EXTENSIONS)))
    if not taken:
        listed = os.path.join(name, "wav.scp")
        hint = f"Did you mean {listed}, or --data-dir?" if os.path.exists(listed) else ""
        raise DataError(f"there are no audio files in {name}", hint)
    reading.other_files.update(extension_of(x) for x in found if x not in taken)
    if paths:
        by_path = reading.options.key_column.lower() == "path" and os.path.isdir(name)
        listed_files = keyed(
            paths, from_bytes(os.fsencode(name)) if by_path else None, reading.problems
        )
        return in_chunks(Utterance(key, AudioSource(path)) for key, path in listed_files)
    from featkit._corpus import shards

    names = (os.fsdecode(x) for x in sorted(map(to_bytes, taken)))
    return in_chunks(shards.of_many(((name, x) for x in names), reading))


def is_stream(name: str) -> bool:
    return name == "-" or not os.path.isfile(name)


def starts_as_audio(head: bytes) -> bool:
    from featkit._audio.formats import STREAM_MAGIC

    return head.startswith(STREAM_MAGIC)


def extension_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def head_of(path: str, offset: int = 0) -> bytes:
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            file.seek(offset)
            return file.read(2**16)
    return b""
