"""The forms that AUDIO can have, and which of them a given name is.

Some forms are told by the name alone, and are read here: a wav.scp, an archive of audio and one
audio file. Any other file is opened, and `_content_forms` is asked what it holds. For a folder,
`_folder_forms` is asked.

To add a form of manifest, write a module in `manifests/` with a function that recognises such a
file and one that yields its utterances, and give them a row in `_content_forms`. A layout of
a folder has two such functions too, and a row in `_folder_forms`.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from featkit._audio.sources import URL, AudioSource, take_entry
from featkit._columns import Columns
from featkit._corpus.folders import (
    FolderListing,
    extension_of,
    read_audio_files,
    utterances_of_files,
)
from featkit._corpus.reading import ReadingContext, first_line_of, has_extension
from featkit._corpus.utterances import Utterance, UtteranceChunk, Utterances, in_chunks
from featkit._errors import DataError
from featkit._io.archives import archive_entries
from featkit._io.cursor import ByteCursor, StreamCursor
from featkit._io.file_types import (
    AUDIO_EXTENSIONS,
    SHARD_EXTENSIONS,
    SHARD_MANIFEST_EXTENSIONS,
    PeekedInput,
    content_type_of,
    foreign_file_error,
    open_and_peek,
)
from featkit._io.inputs import display_name
from featkit._io.shard_ranges import SHARD_RANGE
from featkit._io.snapshots import STAMP_SIZE_AND_MTIME
from featkit._io.specifiers import ReadSpecifier, from_bytes, input_command, split_offset, to_bytes
from featkit._io.stores import FileOpener, FileStore
from featkit._io.text import KeyedList
from featkit._options.job import ManifestOptions

# A file with such a name never counts as one of Kaldi's lists, which are trusted to run commands.
_MANIFEST_EXTENSIONS = (".json", ".jsonl", ".csv", ".tsv", ".yaml", ".yml", ".arrow")
_HEAD_BYTES = 2**16
_EXTENSIONS_TO_TRY = 8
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
        ContentForm(shards.is_manifest_of_shards, shards.read_manifest_of_shards),
        ContentForm(manifests.starts_as_json, manifests.read_json),
        # A line of LJSpeech may end in a bar, as a command does.
        ContentForm(manifests.is_headerless, manifests.read_delimited),
        # The reader of a wav.scp explains what a binary file may be.
        ContentForm(_is_binary, _AS_WAV_SCP, is_list=True),
        ContentForm(shards.is_list_of_shards, shards.read_list_of_shards, is_list=True),
        # A wav.scp may have any name, so it comes before the forms that go by their extension.
        ContentForm(_starts_as_wav_scp, _AS_WAV_SCP, is_list=True),
        ContentForm(manifests.is_named_as_json, manifests.read_json),
        ContentForm(manifests.is_delimited, manifests.read_delimited),
    )


class FolderForm(NamedTuple):
    """A form of AUDIO that is told by the files in a folder."""

    matches: Callable[[FolderListing, ManifestOptions], bool]
    read: Callable[[FolderListing, ReadingContext], Utterances]


def _folder_forms() -> tuple[FolderForm, ...]:
    """Return the table of folders. A folder has the first form that it matches."""
    from featkit._corpus.hugging_face import saved_dataset
    from featkit._corpus.manifests import described_folders
    from featkit._corpus.shards import listing as shards

    return (
        FolderForm(saved_dataset.matches, saved_dataset.read),
        FolderForm(described_folders.is_audio_folder, described_folders.read_audio_folder),
        FolderForm(described_folders.is_ljspeech, described_folders.read_ljspeech),
        FolderForm(_has_audio_files, _read_loose_audio),
        # Also lhotse Shar and NeMo's tarred corpora, whose shards each find their manifests.
        FolderForm(shards.is_folder_of_shards, shards.read_folder_of_shards),
        FolderForm(shards.is_folder_of_manifests, shards.read_folder_of_manifests),
    )


def read_utterances(audio: ReadSpecifier, context: ReadingContext) -> Iterator[UtteranceChunk]:
    """Yield the utterances of AUDIO, whatever its form, a chunk at a time."""
    form_name = form_by_name(audio)
    if form_name == "scp":
        context.is_list = True
        yield from _read_wav_scp(audio.name, None, context)
    elif form_name == "ark":
        try:
            yield from _read_archive(audio.name, context)
        except DataError as error:
            head = head_of(audio.name)
            raise foreign_file_error(head, audio.name, may_be_features=False) or error from None
    elif form_name == "file":
        path = from_bytes(os.fsencode(audio.name))
        yield from in_chunks(utterances_of_files([path], None, context.problems))
    elif form_name == "folder":
        yield from in_chunks(_read_folder(audio.name, context))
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
        names_shards = has_extension(name, *SHARD_EXTENSIONS, *SHARD_MANIFEST_EXTENSIONS)
        if SHARD_RANGE.search(name) or ("*" in name and names_shards):
            return "range"
    extension = extension_of(name)
    if extension in (".ark", ".scp"):
        return extension.removeprefix(".")
    return "file" if extension in AUDIO_EXTENSIONS or _is_audio_file(head_of(name)) else ""


def form_by_content(file: PeekedInput, options: ManifestOptions) -> ContentForm:
    """Return the form of an open file. A file of no other form is taken for a wav.scp.

    Raises `DataError` for a file that featkit knows, but does not read.
    """
    if error := foreign_file_error(file.head, display_name(file.name), may_be_features=False):
        raise error
    for form in _content_forms():
        if form.matches(file, options):
            return form
    return ContentForm(_starts_as_wav_scp, _AS_WAV_SCP, is_list=True)


def is_named_as_manifest(name: str) -> bool:
    return has_extension(name, *_MANIFEST_EXTENSIONS)


def is_stream(name: str) -> bool:
    """Whether the name is of something that can be read only once, such as a pipe or a command."""
    return name == "-" or not os.path.isfile(name)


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


# Folders


def form_of_folder(folder: FolderListing, options: ManifestOptions) -> FolderForm | None:
    """Return the form of a folder, or None if it has no audio."""
    return next((form for form in _folder_forms() if form.matches(folder, options)), None)


def _read_folder(name: str, context: ReadingContext) -> Utterances:
    folder = FolderListing(name)
    form = form_of_folder(folder, context.options)
    if form:
        return form.read(folder, context)
    cause = f"there are no audio files in {name}"
    if folder.has("wav.scp"):
        raise DataError(cause, f"Did you mean {folder.path('wav.scp')}, or --data-dir?")
    if error := _commonest_foreign_file(folder):
        raise DataError(f"{cause}, and {error.message}", error.hint)
    raise DataError(cause)


def _commonest_foreign_file(folder: FolderListing) -> DataError | None:
    """Say what a folder with no audio has, by one file of each of its commonest extensions."""
    examples = {extension_of(file): file for file in sorted(folder.files, reverse=True)}
    for extension, _ in Counter(map(extension_of, folder.files)).most_common(_EXTENSIONS_TO_TRY):
        path = os.fsdecode(to_bytes(examples[extension]))
        if error := foreign_file_error(head_of(path), path, may_be_features=False):
            return error
    return None


def _has_audio_files(folder: FolderListing, options: ManifestOptions) -> bool:
    return bool(folder.audio_files)


def _read_loose_audio(folder: FolderListing, context: ReadingContext) -> Utterances:
    if folder.shards:
        from featkit._corpus.shards.beside_audio import refuse_if_shards_have_other_audio

        refuse_if_shards_have_other_audio(folder, context)
    return read_audio_files(folder, context)
