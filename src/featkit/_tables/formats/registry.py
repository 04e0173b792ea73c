"""The list of formats, and the functions that recognise one and read it.

`read_file` reads a whole file that is not an archive. `read_entry` reads one value inside an
archive.
"""

import os
import re

import numpy as np

from featkit._errors import DataError
from featkit._io import archives
from featkit._io.archives import BINARY_MARK
from featkit._io.cursor import ByteCursor
from featkit._io.file_types import AUDIO_SIGNATURES
from featkit._io.replacing import kind_starting_with
from featkit._io.sinks import Sink
from featkit._io.stores import ByteStore, MemoryStore, read_bytes
from featkit._tables.formats import htk, kaldi, npy, npz, pickles, statistics, torch_files
from featkit._tables.formats.base import (
    ArraysByKey,
    FileOutput,
    FileWriter,
    ReadPolicy,
    key_of_stem,
    only_array,
)
from featkit._tables.parquet import OWN_START, PARQUET_MAGIC
from featkit._tables.stored import LoadedArray, StoredArray


def _read_zip(store: ByteStore, cursor: ByteCursor, policy: ReadPolicy) -> ArraysByKey:
    """An .npz and a modern .pt are both zip files, and only their members tell them apart."""
    members = npz.list_members(store)
    if torch_files.is_torch_zip(members):
        return torch_files.read_tensors(store, members, trust_pickle=policy.trust_pickle)
    return npz.NpzArrays(store, members, policy.trust_pickle)


def _open_parquet_writer(sink: Sink) -> FileWriter:
    from featkit._tables.parquet.writer import ParquetWriter  # Most jobs do without.

    return ParquetWriter(sink)


# Parquet is a format of corpora too, so it is read through `corpus_tables.py` and is not among the
# `FORMATS`. An output replaces only what featkit wrote: another program may have added columns.
_PARQUET_OUTPUT = FileOutput(
    (".parquet",),
    _open_parquet_writer,
    kind_starting_with("a Parquet table that featkit wrote", re.escape(OWN_START), ".parquet"),
)

# A file is read by the first format that matches it, or that knows it by its extension.
FORMATS = (
    npy.FORMAT,
    npz.FORMAT._replace(read=_read_zip),
    torch_files.FORMAT,
    htk.FORMAT,
    pickles.FORMAT,
)

# Statistics are listed apart because their extensions do not mark a file as features.
_STATISTICS_FORMATS = (statistics.WENET_FORMAT, statistics.FUNASR_FORMAT)
_READABLE_FORMATS = _STATISTICS_FORMATS + FORMATS

FILE_EXTENSIONS = tuple(extension for form in FORMATS for extension in form.extensions)
READABLE_EXTENSIONS = (
    *(ending for form in _READABLE_FORMATS for ending in form.extensions),
    *_PARQUET_OUTPUT.extensions,
)
PICKLE_EXTENSIONS = pickles.FORMAT.extensions

FILE_OUTPUTS = {
    extension: form.file_output
    for form in FORMATS
    if form.file_output
    for extension in form.file_output.extensions
} | dict.fromkeys(_PARQUET_OUTPUT.extensions, _PARQUET_OUTPUT)
FOLDER_OUTPUTS = {
    form.folder_output.prefix: form.folder_output for form in FORMATS if form.folder_output
}
FOLDER_SPECIFIER = re.compile(f"(?P<prefix>{'|'.join(FOLDER_OUTPUTS)}):(?P<folder>.+)", re.DOTALL)

_PICKLE_TAG = b"PKL"  # kaldiio writes this before a pickle in an archive.
_WAV_MAGIC = b"RIFF"
_KALDIIO_STARTS = (archives.KALDIIO_NUMPY_TAG, archives.KALDIIO_AUDIO_TAG, _WAV_MAGIC)


def key_of_file(path: str) -> str:
    """The key of a file that holds one array: its name, without any extension of a format."""
    stem, extension = os.path.splitext(os.path.basename(path))
    return key_of_stem(stem if extension.lower() in FILE_EXTENSIONS else stem + extension)


def is_array_file(head: bytes, size: int) -> bool:
    """Whether a file that starts with `head` is one for `read_file`, and not an archive."""
    # An archive starts with a key, and a key may start with a bracket or even be just a bracket.
    starts_like_value = head.startswith((BINARY_MARK, b" [", b"[ ", b"[\n"))
    bracket_is_key = head.startswith((b"[ " + BINARY_MARK, b"[  ["))
    if starts_like_value and not bracket_is_key:
        return True
    return any(form.matches(head, size) for form in _READABLE_FORMATS)


def read_file(store: ByteStore, name: str, policy: ReadPolicy) -> ArraysByKey:
    """Read a file that is not an archive. `name` is empty for the output of a command."""
    cursor = ByteCursor(store)
    arrays = _read_first_value(store, cursor, name.lower(), policy)
    # Calling np.save or pickle.dump twice on one file would otherwise lose data in silence.
    if name and cursor.position and cursor.peek(64).strip():
        raise DataError(
            f"more follows its first value, at byte {cursor.position}",
            "Save each array in a file of its own, or all of them in one dictionary.",
        )
    return arrays


def _read_first_value(
    store: ByteStore, cursor: ByteCursor, name: str, policy: ReadPolicy
) -> ArraysByKey:
    head = cursor.peek(16)
    if not head:
        raise DataError("the file is empty")
    # HTK's header starts with a count, whose bytes may happen to look like a Kaldi value's.
    is_htk = htk.FORMAT.matches(head, store.size)
    if policy.headerless or (not is_htk and head.lstrip().startswith((BINARY_MARK, b"["))):
        return {"": read_entry(cursor, policy)}
    for form in _READABLE_FORMATS:
        if form.matches(head, store.size) or (
            form.is_known_by_extension and name.endswith(form.extensions)
        ):
            return form.read(store, cursor, policy)
    if head.startswith(AUDIO_SIGNATURES):
        raise DataError(
            "it is audio, not features", "Compute those first, with featkit fbank or mfcc."
        )
    if head.startswith(PARQUET_MAGIC):
        hint = "Give it as IN by itself, or several as a pattern in quotes: 'DIR/*.parquet'."
        raise DataError("it is a Parquet table, and not one array", hint)
    raise DataError(f"it is in no format that featkit reads: it starts with {head[:8]!r}")


def read_entry(cursor: ByteCursor, policy: ReadPolicy) -> StoredArray:
    """Read the header of the archive's value at the cursor, and move the cursor past the value."""
    if policy.headerless:
        return htk.read_htk(cursor) if policy.headerless == "htk" else htk.read_sphinx(cursor)
    head = cursor.peek(5)
    if head.startswith(BINARY_MARK):
        return kaldi.read_binary(cursor)
    if head.startswith(_PICKLE_TAG):
        cursor.read(len(_PICKLE_TAG))
        return only_array(pickles.read_arrays(cursor, trust=policy.trust_pickle))
    if head.startswith(_KALDIIO_STARTS):
        return _read_with_kaldiio(cursor)
    return kaldi.read_text(cursor)


def _read_with_kaldiio(cursor: ByteCursor) -> StoredArray:
    """Read an entry that holds a whole .npy or audio file, as those of ESPnet do."""
    head = cursor.peek(archives.KALDIIO_HEAD_BYTES)
    if head.startswith(_WAV_MAGIC):
        tag_bytes = 0
        file_bytes = 8 + int.from_bytes(head[4:8], "little")
    else:
        tag_bytes, file_bytes = archives.kaldiio_entry_sizes(head)
    store, offset = cursor.take(tag_bytes + file_bytes)
    entry = read_bytes(store, offset, tag_bytes + file_bytes)

    if not head.startswith(archives.KALDIIO_NUMPY_TAG):
        _rate, samples = archives.decode_kaldiio_entry(entry)
        return LoadedArray(np.asarray(samples), "audio", is_pcm=True)
    # Our own parser goes first, to refuse a pickle or a header that claims too much memory.
    parsed = npy.read_npy(ByteCursor(MemoryStore(entry), tag_bytes), trust_pickle=False)
    if only_array(parsed).encoding != "npy":
        raise DataError("it is an array of objects")
    return LoadedArray(np.asarray(archives.decode_kaldiio_entry(entry)), "npy", is_pcm=True)
