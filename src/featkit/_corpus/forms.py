"""The forms that AUDIO can have, and which of them a given name is.

Some forms are told by the name alone, and are read here: a wav.scp, an archive of audio, one audio
file, and a folder. Any other file is opened, and `_content_forms` is asked what it holds.

To add a form of manifest, write a module in `manifests/` with a function that recognises such a
file and one that yields its utterances, and give them a row in `_content_forms`.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

from featkit._audio.sources import URL, AudioSource, take_entry
from featkit._columns import Columns
from featkit._corpus.reading import (
    SHARD_RANGE,
    ReadingContext,
    first_line_of,
    has_extension,
    key_from_file_name,
    key_from_path,
    key_from_text,
)
from featkit._corpus.utterances import Utterance, UtteranceChunk, Utterances, in_chunks
from featkit._errors import DataError
from featkit._io.archives import archive_entries, key_problem
from featkit._io.cursor import ByteCursor, StreamCursor
from featkit._io.file_types import (
    AUDIO_EXTENSIONS,
    SHARD_EXTENSIONS,
    PeekedInput,
    content_type_of,
    open_and_peek,
)
from featkit._io.snapshots import STAMP_SIZE_AND_MTIME
from featkit._io.specifiers import ReadSpecifier, from_bytes, input_command, split_offset, to_bytes
from featkit._io.stores import FileOpener, FileStore
from featkit._io.text import InputProblems, KeyedList
from featkit._options.job import ManifestOptions

# A file with such a name never counts as one of Kaldi's lists, which are trusted to run commands.
_MANIFEST_EXTENSIONS = (".json", ".jsonl", ".csv", ".tsv", ".yaml", ".yml", ".arrow")
_HEAD_BYTES = 2**16
# In place of a form's reader. A wav.scp is read by columns, and not an utterance at a time.
_AS_WAV_SCP = None


class ContentForm(NamedTuple):
    """A form of AUDIO that is told by looking into the file."""

    matches: Callable[[PeekedInput, ManifestOptions], bool]
    read: Callable[[PeekedInput, ReadingContext], Utterances] | None
    is_list: bool = False  # whether its lines may be commands, as is the custom in Kaldi's lists


def _content_forms() -> tuple[ContentForm, ...]:
    """Return the table of forms. A file has the first form that it matches."""
    # A job whose AUDIO is named x.scp does not wait for these imports.
    from featkit._corpus.manifests import readers as manifests
    from featkit._corpus.shards import listing as shards

    return (
        ContentForm(shards.is_shard, shards.read_shard),
        ContentForm(manifests.starts_as_json, manifests.read_json),
        # The reader of a wav.scp explains what a binary file may be.
        ContentForm(_is_binary, _AS_WAV_SCP, is_list=True),
        ContentForm(shards.is_list_of_shards, shards.read_list_of_shards, is_list=True),
        # A wav.scp may have any name, so it comes before the forms that go by their extension.
        ContentForm(_starts_as_wav_scp, _AS_WAV_SCP, is_list=True),
        ContentForm(manifests.is_named_as_json, manifests.read_json),
        ContentForm(manifests.is_delimited, manifests.read_delimited),
    )


def read_utterances(audio: ReadSpecifier, context: ReadingContext) -> Iterator[UtteranceChunk]:
    """Yield the utterances of AUDIO, whatever its form, a chunk at a time."""
    form_name = form_by_name(audio)
    if form_name == "scp":
        context.is_list = True
        yield from _read_wav_scp(audio.name, None, context)
    elif form_name == "ark":
        yield from _read_archive(audio.name, context)
    elif form_name in ("file", "folder"):
        yield from in_chunks(_read_file_or_folder(audio.name, context))
    elif form_name == "range":
        from featkit._corpus.shards.listing import read_range_of_shards

        yield from in_chunks(read_range_of_shards(audio.name, context))
    else:
        with open_and_peek(audio.name, context.inputs) as file:
            form = form_by_content(file, context.options)
            context.is_list = form.is_list and not is_named_as_manifest(file.name)
            if form.read:
                yield from in_chunks(form.read(file, context))
            else:
                yield from _read_wav_scp(audio.name, file, context)


def form_by_name(audio: ReadSpecifier) -> str:
    """Return "scp", "ark", "file", "folder" or "range", or "" if the file must be opened.

    A "range" is a pattern of shards, such as `shard-{000..127}.tar` or `*.parquet`. A "file" is one
    audio file, which is told by its first bytes if its extension does not tell.
    """
    kind, name, _ = audio
    if kind:
        return kind
    if os.path.isdir(name):
        return "folder"
    if not os.path.lexists(name) and input_command(name) is None:
        if URL.match(name):
            hint = f"Fetch it with a command in its place: 'curl -sSfL {name} |'"
            raise DataError(f"{name} is a URL", hint)
        if SHARD_RANGE.search(name) or ("*" in name and name.lower().endswith(SHARD_EXTENSIONS)):
            return "range"
    extension = extension_of(name)
    if extension in (".ark", ".scp"):
        return extension.removeprefix(".")
    return "file" if extension in AUDIO_EXTENSIONS or _is_audio_file(head_of(name)) else ""


def form_by_content(file: PeekedInput, options: ManifestOptions) -> ContentForm:
    """Return the form of an open file. A file of no other form is taken for a wav.scp."""
    for form in _content_forms():
        if form.matches(file, options):
            return form
    return ContentForm(_starts_as_wav_scp, _AS_WAV_SCP, is_list=True)


def is_named_as_manifest(name: str) -> bool:
    return has_extension(name, *_MANIFEST_EXTENSIONS)


def is_stream(name: str) -> bool:
    """Whether the name is of something that can be read only once, such as a pipe or a command."""
    return name == "-" or not os.path.isfile(name)


def extension_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def head_of(path: str, offset: int = 0) -> bytes:
    """Return some bytes from `offset` on, or none if this is no plain file that can be read."""
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            file.seek(offset)
            return file.read(_HEAD_BYTES)
    return b""


def starts_as_audio(head: bytes) -> bool:
    from featkit._audio.formats import AUDIO_MAGIC  # Most jobs need none of that module.

    return head.startswith(AUDIO_MAGIC)


def _is_audio_file(head: bytes) -> bool:
    """Whether a file that starts so is audio. A list may start with RIFF too, but it is text."""
    is_utf_16 = head.startswith(b"\xff\xfe")
    is_binary = (b"\0" in head or head.startswith(b"NIST_1A\n")) and not is_utf_16
    return is_binary and starts_as_audio(head) and not content_type_of(head)


def _is_binary(file: PeekedInput, options: ManifestOptions) -> bool:
    return b"\0" in file.head


# wav.scp


def _starts_as_wav_scp(file: PeekedInput, options: ManifestOptions) -> bool:
    """Whether the first line is a key and then a command or an audio file, and no row of cells."""
    words = first_line_of(file).split(None, 1)
    if len(words) < 2:
        return False
    key, audio = words
    path, _ = split_offset(audio)
    names_audio = audio.endswith("|") or extension_of(path) in AUDIO_EXTENSIONS
    return names_audio and not key.endswith((",", ";")) and "\t" not in audio


def _read_wav_scp(
    name: str, file: PeekedInput | None, context: ReadingContext
) -> Iterator[UtteranceChunk]:
    """Read lines of `KEY AUDIO`, from `file` if the list has been opened already."""
    stream = file.stream if file else None
    wav_scp = KeyedList(f"scp:{name}", "KEY AUDIO", context.inputs, context.problems, stream)
    wav_scp.name = context.audio_name
    for lines, keys, places in wav_scp.blocks():
        if context.options.audio_root:
            paths = context.paths_of_manifest(name)
            # Standard input stays as it is, and a wav.scp has no placeholders such as $root.
            places = [x if x.startswith(("-", "$", "{")) else paths.source(x).name for x in places]
        yield Columns(Utterance, key=keys, source=Columns(AudioSource, name=places, line=lines))


# Archives of audio


def _read_archive(name: str, context: ReadingContext) -> Iterator[UtteranceChunk]:
    """The entries of a file stay where they are. Those of a stream wait in the spool."""
    shown = context.audio_name
    path = from_bytes(os.fsencode(name))
    keys: set[str] = set()
    with context.inputs.open(name) as stream:
        file = None if is_stream(name) else FileStore(FileOpener(), path)
        context.is_streaming_audio = file is None
        cursor = ByteCursor(file) if file else StreamCursor(stream, context.spool)
        on_repeat = context.problems.raise_repeated_key
        for key, offset, (size, data) in archive_entries(
            cursor, shown, take_entry, on_repeat, keys
        ):
            if file:
                _, mtime = file.stamp[STAMP_SIZE_AND_MTIME]
                source = AudioSource(f"{path}:{offset}", 0, "entry", size, mtime)
            else:
                source = AudioSource(shown, 0, "spooled", size, spooled=data)
            yield [Utterance(key, source)]
        if not keys:
            raise DataError(f"{shown} is empty", "Look for an error in the program that wrote it.")


# One file, or a folder


def _read_file_or_folder(name: str, context: ReadingContext) -> Utterances:
    """Read one audio file, or a folder: its audio files, or its shards if it has no audio files."""
    path = from_bytes(os.fsencode(name))
    if not os.path.isdir(name):
        return _utterances_of_files([path], None, context.problems)

    files = list(find_files(name))
    audio_files = [file for file in files if extension_of(file) in AUDIO_EXTENSIONS]
    taken = set(audio_files) or {file for file in files if file.lower().endswith(SHARD_EXTENSIONS)}
    if not taken:
        wav_scp = os.path.join(name, "wav.scp")
        hint = f"Did you mean {wav_scp}, or --data-dir?" if os.path.exists(wav_scp) else ""
        raise DataError(f"there are no audio files in {name}", hint)
    context.other_files.update(extension_of(file) for file in files if file not in taken)
    if audio_files:
        keys_by_path = context.options.key_column.lower() == "path"
        return _utterances_of_files(audio_files, path if keys_by_path else None, context.problems)

    from featkit._corpus.shards.listing import read_shards

    shards = map(os.fsdecode, sorted(map(to_bytes, taken)))
    return read_shards(((name, shard) for shard in shards), context)


def _utterances_of_files(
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
