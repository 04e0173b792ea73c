"""Whether a name holds audio, for commands that also take features."""

import contextlib
import os

from featkit._corpus.forms import (
    extension_of,
    find_files,
    form_by_content,
    form_by_name,
    head_of,
    is_named_as_manifest,
    starts_as_audio,
)
from featkit._errors import DataError
from featkit._io import archives
from featkit._io.file_types import AUDIO_EXTENSIONS, SHARD_EXTENSIONS, open_and_peek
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
from featkit._tables.formats import statistics
from featkit._tables.formats.registry import FILE_EXTENSIONS
from featkit._tables.pack_format import PACK_RECORDS


def is_folder_of_audio(name: str) -> bool:
    """As opposed to one of shards, or a data directory."""
    if not os.path.isdir(name) or os.path.exists(os.path.join(name, "wav.scp")):
        return False
    return any(extension_of(path) in AUDIO_EXTENSIONS for path in find_files(name))


def holds_audio(source: str, access: TableAccess, options: ManifestOptions) -> bool:
    """As opposed to features, by the first entries that can be read. A stream is features."""
    name = parse_rspecifier(source).name
    if (form := form_by_name(ReadSpecifier("", name))) == "folder":
        if any(x.lower().endswith(FILE_EXTENSIONS) or x == PACK_RECORDS for x in os.listdir(name)):
            return False
        return any(
            x.lower().endswith((*AUDIO_EXTENSIONS, *SHARD_EXTENSIONS)) for x in find_files(name)
        )
    if form in ("file", "range") or os.path.basename(name) == "wav.scp":
        return True
    head = head_of(name).removeprefix(b"\xef\xbb\xbf")
    if not form and head and not statistics.is_wenet_statistics(head):
        with contextlib.suppress(DataError), open_and_peek(name, access.inputs) as file:
            if form_by_content(file, options):
                return True
    if b"".join(head.split(None, 1)[1:]).startswith((b"RIFF", archives.KALDIIO_AUDIO_TAG)):
        return True
    lines = [] if b"\0" in head else from_bytes(head).splitlines()
    for place in [words[1].strip() for line in lines if (words := line.split(None, 1))[1:]][:5]:
        if extension_of(split_offset(place)[0]) in AUDIO_EXTENSIONS:
            return True
        if start := _start_of(place, access, is_in_list=not is_named_as_manifest(name)):
            return starts_as_audio(start) or start.startswith(archives.KALDIIO_AUDIO_TAG)
    return False


def _start_of(place: str, access: TableAccess, *, is_in_list: bool) -> bytes:
    if (command := input_command(place)) is None:
        path, offset = split_offset(place)
        return head_of(os.fsdecode(to_bytes(path)), offset or 0)
    if not may_run_command(
        access.policy.allow_commands, is_in_list=is_in_list
    ):  # Its words must tell.
        return b"RIFF" if AUDIO_EXTENSIONS & set(map(extension_of, command.split())) else b""
    with (
        contextlib.suppress(DataError),
        access.inputs.commands.output_of(shell_arguments(command), "") as pipe,
    ):
        return pipe.read(16)
    return b""
