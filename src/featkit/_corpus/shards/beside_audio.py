"""A folder that has both audio files and shards.

Often the shard is the archive that the files were unpacked from, or has no audio at all, and then
the files are the corpus. But the files may also be a few samples beside the real corpus. To read
only them would lose nearly everything, so a folder whose shards have other audio is refused.
"""

import contextlib
import itertools
import os
from collections.abc import Generator

from featkit._corpus.folders import FolderListing, extension_of
from featkit._corpus.reading import ReadingContext, key_from_file_name
from featkit._corpus.shards.listing import shard_format_of
from featkit._corpus.shards.members import OpenTar, source_of_shard
from featkit._errors import DataError, UsageError
from featkit._io.file_types import (
    AUDIO_EXTENSIONS,
    SHARD_EXTENSIONS,
    SHARD_TYPES,
    content_type_of,
    open_and_peek,
)
from featkit._io.specifiers import to_bytes
from featkit._io.text import InputProblems
from featkit._options.job import ManifestOptions

# A gzipped archive must be unpacked to be listed, so only the start of each shard is compared.
_RECORDINGS_TO_COMPARE = 200


def refuse_if_shards_have_other_audio(folder: FolderListing, context: ReadingContext) -> None:
    loose = set(map(key_from_file_name, folder.audio_files))
    for shard in folder.shards:
        try:
            with contextlib.closing(_names_of_audio(shard, context)) as names:
                first = itertools.islice(names, _RECORDINGS_TO_COMPARE)
                if loose.issuperset(first):
                    continue
        except (DataError, UsageError):  # It is damaged, or pyarrow is missing. Sizes must tell.
            if sum(map(_size, folder.shards)) <= sum(map(_size, folder.audio_files)):
                continue
        cause = f"{folder.name} has audio files, such as {min(folder.audio_files)}, and also "
        raise DataError(f"{cause}shards with other audio, such as {shard}", _hint(folder, shard))


def _size(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.path.getsize(to_bytes(path))
    return 0


def _names_of_audio(shard: str, context: ReadingContext) -> Generator[str, None, None]:
    """Yield the names that the recordings within a shard would have as files, less extensions."""
    apart = ReadingContext(
        context.inputs, InputProblems(), ManifestOptions(), context.gate, shard, shard_names=[shard]
    )
    with open_and_peek(shard, context.inputs) as file:
        source = source_of_shard(shard, context)
        kind = content_type_of(file.head)
        if kind == "tar":
            for member in OpenTar(file, source, apart, streams=False).members():
                if member.is_file and extension_of(member.name) in AUDIO_EXTENSIONS:
                    yield key_from_file_name(member.name)
        elif kind not in SHARD_TYPES:
            raise DataError("it is no shard")
        else:
            with contextlib.suppress(DataError):  # as for a table of features, or of text
                for utterance in shard_format_of(file).utterances(file, source, apart):
                    if utterance.source.kind:  # Otherwise it only names a file.
                        yield utterance.key


def _hint(folder: FolderListing, shard: str) -> str:
    extension = next(x for x in SHARD_EXTENSIONS if shard.lower().endswith(x))
    field = "recording." if os.path.basename(shard).startswith("recording.") else ""
    depth = os.path.relpath(shard, folder.name).count("/")
    pattern = folder.path(*["*"] * depth, f"{field}*{shard[-len(extension) :]}")
    return (
        f"For the shards, give '{pattern}'. For the files, give a folder or a wav.scp that has "
        "only them."
    )
