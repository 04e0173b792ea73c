"""Whether a name holds audio, for commands that also take features."""

import contextlib
import os

from featkit._errors import DataError
from featkit._inputs.folders import find_files
from featkit._inputs.forms import (
    extension_of,
    form_by_content,
    form_by_name,
    head_of,
    is_named_as_manifest,
    starts_as_audio,
)
from featkit._inputs.options import ManifestOptions
from featkit._streams import espnet
from featkit._streams.commands import shell
from featkit._streams.contents import SHARD_EXTENSIONS, look_into
from featkit._streams.extensions import AUDIO_EXTENSIONS
from featkit._streams.names import (
    ReadSpecifier,
    from_bytes,
    input_command,
    parse_read,
    split_offset,
    to_bytes,
)
from featkit._streams.permission import may_run
from featkit._tables import statistics
from featkit._tables.access import Access
from featkit._tables.packs import RECORDS
from featkit._tables.values import FILE_EXTENSIONS


def is_folder_of_audio(name: str) -> bool:
    """As opposed to one of shards, or a data directory."""
    if not os.path.isdir(name) or os.path.exists(os.path.join(name, "wav.scp")):
        return False
    return any(extension_of(path) in AUDIO_EXTENSIONS for path in find_files(name))


def holds_audio(source: str, access: Access, options: ManifestOptions) -> bool:
    """As opposed to features, by the first entries that can be read. A stream is features."""
    name = parse_read(source).name
    if (form := form_by_name(ReadSpecifier("", name))) == "folder":
        if any(x.lower().endswith(FILE_EXTENSIONS) or x == RECORDS for x in os.listdir(name)):
            return False
        return any(
            x.lower().endswith((*AUDIO_EXTENSIONS, *SHARD_EXTENSIONS)) for x in find_files(name)
        )
    if form in ("file", "range") or os.path.basename(name) == "wav.scp":
        return True
    head = head_of(name).removeprefix(b"\xef\xbb\xbf")
    if not form and head and not statistics.is_json(head):
        with contextlib.suppress(DataError), look_into(name, access.inputs) as file:
            if form_by_content(file, options):
                return True
    if b"".join(head.split(None, 1)[1:]).startswith((b"RIFF", espnet.AUDIO)):
        return True
    lines = [] if b"\0" in head else from_bytes(head).splitlines()
    for place in [words[1].strip() for line in lines if (words := line.split(None, 1))[1:]][:5]:
        if extension_of(split_offset(place)[0]) in AUDIO_EXTENSIONS:
            return True
        if start := _start_of(place, access, is_in_list=not is_named_as_manifest(name)):
            return starts_as_audio(start) or start.startswith(espnet.AUDIO)
    return False


def _start_of(place: str, access: Access, *, is_in_list: bool) -> bytes:
    if (command := input_command(place)) is None:
        path, offset = split_offset(place)
        return head_of(os.fsdecode(to_bytes(path)), offset or 0)
    if not may_run(access.policy.allow_commands, is_in_list=is_in_list):  # Its words must tell.
        return b"RIFF" if AUDIO_EXTENSIONS & set(map(extension_of, command.split())) else b""
    with (
        contextlib.suppress(DataError),
        access.inputs.commands.output_of(shell(command), "") as pipe,
    ):
        return pipe.read(16)
    return b""
