"""Whether a name holds audio or features, for the commands and datasets that take either."""

import contextlib
import os

from featkit._corpus.folders import FolderListing, extension_of
from featkit._corpus.forms import (
    form_by_content,
    form_by_name,
    form_of_folder,
    head_of,
    is_named_as_manifest,
    starts_as_audio,
)
from featkit._errors import DataError
from featkit._io.archives import KALDIIO_AUDIO_TAG
from featkit._io.file_types import AUDIO_EXTENSIONS, open_and_peek
from featkit._io.permission import may_run_command
from featkit._io.processes import shell_arguments
from featkit._io.specifiers import (
    ReadSpecifier,
    from_bytes,
    input_command,
    parse_rspecifier,
    split_offset,
    to_bytes,
)
from featkit._options.job import ManifestOptions
from featkit._tables.access import TableAccess
from featkit._tables.corpus_tables import find_stored_features
from featkit._tables.formats import statistics
from featkit._tables.formats.registry import FILE_EXTENSIONS
from featkit._tables.pack_format import PACK_RECORDS

_UTF_8_MARK = b"\xef\xbb\xbf"
_LINES_TO_TRY = 5  # of a list, since its first entries may be missing


def holds_audio(source: str, access: TableAccess, options: ManifestOptions) -> bool:
    """Whether the input holds audio and no features. lhotse's cuts, for one, may hold both."""
    has_features = find_stored_features(parse_rspecifier(source).name, access)
    return not has_features and looks_like_audio(source, access, options)


def looks_like_audio(source: str, access: TableAccess, options: ManifestOptions) -> bool:
    """Judge by the input's form and its first entries. Any manifest passes.

    A stream cannot be looked into without using it up, so it counts as features.
    """
    name = parse_rspecifier(source).name
    form = form_by_name(ReadSpecifier("", name))
    if form == "folder":
        return _folder_holds_audio(name, options)
    if form in ("file", "range") or os.path.basename(name) == "wav.scp":
        return True

    head = head_of(name).removeprefix(_UTF_8_MARK)
    may_be_manifest = not form and head and not statistics.is_wenet_statistics(head)
    if may_be_manifest and _is_manifest_or_shard(name, access, options):
        return True
    after_first_key = b"".join(head.split(None, 1)[1:])
    if after_first_key.startswith((b"RIFF", KALDIIO_AUDIO_TAG)):  # an archive of audio
        return True
    return b"\0" not in head and _list_names_audio(name, from_bytes(head), access)


def is_folder_of_audio(name: str) -> bool:
    """Whether this is a folder of audio files, as opposed to one of shards or a data directory."""
    if not os.path.isdir(name) or os.path.exists(os.path.join(name, "wav.scp")):
        return False
    return bool(FolderListing(name).audio_files)


def _folder_holds_audio(folder: str, options: ManifestOptions) -> bool:
    """Whether a folder has audio files or shards, and is no table of features."""
    for name in os.listdir(folder):
        if name == PACK_RECORDS or name.lower().endswith(FILE_EXTENSIONS):
            return False
    return form_of_folder(FolderListing(folder), options) is not None


def _is_manifest_or_shard(name: str, access: TableAccess, options: ManifestOptions) -> bool:
    with contextlib.suppress(DataError), open_and_peek(name, access.inputs) as file:
        return form_by_content(file, options).read is not None
    return False


def _list_names_audio(name: str, text: str, access: TableAccess) -> bool:
    """Whether the first entry that tells anything, in a list that starts with `text`, is audio."""
    lines = (line.split(None, 1) for line in text.splitlines())
    places = [words[1].strip() for words in lines if len(words) == 2]
    for place in places[:_LINES_TO_TRY]:
        path, offset = split_offset(place)
        if extension_of(path) in AUDIO_EXTENSIONS:
            return True
        command = input_command(place)
        if command is None:
            start = head_of(os.fsdecode(to_bytes(path)), offset or 0)
        elif may_run_command(
            access.policy.allow_commands, is_in_list=not is_named_as_manifest(name)
        ):
            start = _start_of_output(command, access)
        elif any(extension_of(word) in AUDIO_EXTENSIONS for word in command.split()):
            return True  # The command may not be run, so only its words can tell.
        else:
            continue
        if start:
            return starts_as_audio(start) or start.startswith(KALDIIO_AUDIO_TAG)
    return False


def _start_of_output(command: str, access: TableAccess) -> bytes:
    """Return the first bytes that a command writes, or none if it fails."""
    with (
        contextlib.suppress(DataError),
        access.inputs.commands.output_of(shell_arguments(command), "") as pipe,
    ):
        return pipe.read(16)
    return b""
