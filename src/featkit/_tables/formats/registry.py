"""The one list of the formats: the names and first bytes that tell each, and what writes it."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from featkit._errors import DataError
from featkit._io import archives
from featkit._io.archives import BINARY_MARK
from featkit._io.cursor import ByteCursor
from featkit._io.file_types import AUDIO_SIGNATURES
from featkit._io.permission import AllowCommands
from featkit._io.replacing import FileKind, kind_starting_with
from featkit._io.sinks import Sink
from featkit._io.stores import ByteStore, MemoryStore, read_bytes
from featkit._tables.formats import htk, kaldi, npy, npz, pickles, statistics, torch_files
from featkit._tables.formats.base import key_of_stem
from featkit._tables.stored import LoadedArray, StoredArray
from featkit._tables.writer_base import FolderForm

_PICKLED_ENTRY = b"PKL"


@dataclass(frozen=True)
class ReadPolicy:
    trust_pickle: bool = False
    allow_commands: AllowCommands = False
    headerless: str = ""  # "htk" or "sphinx", if every value is known to be that


ArraysByKey = Mapping[str, StoredArray]


class FileWriter(NamedTuple):
    make: Callable[[Sink], Any]  # The writer has a `close`, which ends its format.
    replaces: FileKind


_NPZ_FILE = kind_starting_with("a NumPy .npz file", rb"PK\x05\x06|PK\x03\x04.{26}[^\0]*?\.npy")
_NPY_FILE = kind_starting_with("a NumPy .npy file", npy.MAGIC)
# A model's weights are an OrderedDict, which a pickle names before it comes to any tensor.
_TORCH_FILE = kind_starting_with(
    "a torch file of features",
    rb"(PK\x03\x04.{26}[^\0]*?/data\.pkl|%s)((?!OrderedDict).)*?(_rebuild_tensor|\}q\0\.)"
    % re.escape(torch_files.OLD_MAGIC),
)
_PICKLE_FILE = kind_starting_with("a pickled dictionary", rb"\x80[\2-\5](\x95.{8})?\}")


class FileFormat(NamedTuple):
    """Of a file that is no archive."""

    fits: Callable[[bytes, int], bool]  # by its first bytes and its size. No archive may fit.
    read: Callable[[ByteStore, ByteCursor, ReadPolicy], ArraysByKey]
    extensions: tuple[str, ...]
    is_told_by_name: bool = False  # since not every such file fits
    writer: FileWriter | None = None
    only_read: tuple[str, ...] = ()  # those of the extensions that do not choose the writer
    folder: tuple[str, FolderForm] | None = None  # for NAME:DIR


def _starts(*magic: bytes) -> Callable[[bytes, int], bool]:
    return lambda head, _: head.startswith(magic)


def _of_text(parse: Callable[[bytes], Any], encoding: str) -> Callable[..., ArraysByKey]:
    return lambda store, *_: {"": LoadedArray(parse(read_bytes(store, 0, 2**26)), encoding)}


def _of_zip(store: ByteStore, _: ByteCursor, policy: ReadPolicy) -> ArraysByKey:
    members = npz.members(store)
    if any(member.filename.endswith("/data.pkl") for member in members):
        return torch_files.read(store, members, trust_pickle=policy.trust_pickle)
    return npz.Npz(store, members, policy.trust_pickle)


_STATISTICS = (
    FileFormat(
        _starts(b'{"', b"{\n", b"{\r"),  # WeNet's file is called global_cmvn.
        _of_text(statistics.from_json, "json"),
        (".json",),
        is_told_by_name=True,
    ),
    FileFormat(
        lambda head, _: head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<Nnet>"),
        _of_text(statistics.from_nnet, "nnet"),
        (".mvn",),
        is_told_by_name=True,
    ),
)
_PICKLE = FileFormat(
    # Before protocol 2 there is no magic number, but an array's pickle starts by naming NumPy.
    _starts(*(bytes([0x80, protocol]) for protocol in range(2, 6)), b"cnumpy."),
    lambda _, cursor, policy: pickles.read(cursor, trust=policy.trust_pickle),
    (".pkl", ".pickle", ".p"),
    is_told_by_name=True,
    writer=FileWriter(pickles.PickleWriter, _PICKLE_FILE),
    only_read=(".p",),
    folder=("pickle", FolderForm(".pkl", lambda x, _: pickles.layout(x), is_by_rows=False)),
)
# The first that fits reads the file.
_FORMATS = (
    FileFormat(
        _starts(npy.MAGIC),
        lambda _, cursor, policy: npy.read(cursor, trust_pickle=policy.trust_pickle),
        (".npy",),
        writer=FileWriter(npy.NpyWriter, _NPY_FILE),
        folder=("npy", FolderForm(".npy", lambda x, _: npy.layout(x))),
    ),
    FileFormat(
        _starts(*npz.MAGIC), _of_zip, (".npz",), writer=FileWriter(npz.NpzWriter, _NPZ_FILE)
    ),
    FileFormat(
        _starts(torch_files.OLD_MAGIC),  # The later form is a zip.
        lambda store, _, policy: torch_files.read(store, [], trust_pickle=policy.trust_pickle),
        (".pt", ".pth"),
        writer=FileWriter(torch_files.TorchWriter, _TORCH_FILE),
    ),
    FileFormat(
        htk.fits,
        lambda _, cursor, __: {"": htk.read(cursor)},
        (".htk", ".mfc", ".fbk", ".plp", ".fea"),
        is_told_by_name=True,
        folder=("htk", FolderForm(".htk", htk.layout, holds_float16=False, holds_frame_shift=True)),
    ),
    _PICKLE,
)

FILE_WRITERS = {
    name: x.writer
    for x in _FORMATS
    for name in x.extensions
    if x.writer and name not in x.only_read
}
FOLDERS = dict(x.folder for x in _FORMATS if x.folder)
FOLDER_FORM = re.compile(f"({'|'.join(FOLDERS)}):(.+)", re.DOTALL)
FILE_EXTENSIONS = tuple(name for x in _FORMATS for name in x.extensions)
STATISTICS_EXTENSIONS = tuple(name for x in _STATISTICS for name in x.extensions)
PICKLE_EXTENSIONS = _PICKLE.extensions


def key_of_file(name: str) -> str:
    stem, extension = os.path.splitext(os.path.basename(name))
    return key_of_stem(stem if extension.lower() in FILE_EXTENSIONS else stem + extension)


def read_entry(cursor: ByteCursor, policy: ReadPolicy) -> StoredArray:
    """The value at the cursor in an archive."""
    if policy.headerless:
        return htk.read(cursor) if policy.headerless == "htk" else htk.read_sphinx(cursor)
    head = cursor.peek(5)
    if head.startswith(BINARY_MARK):
        return kaldi.read_binary(cursor)
    if head.startswith(_PICKLED_ENTRY):
        cursor.read(len(_PICKLED_ENTRY))
        return only_array(pickles.read(cursor, trust=policy.trust_pickle))
    if head.startswith((archives.KALDIIO_NUMPY_TAG, archives.KALDIIO_AUDIO_TAG, b"RIFF")):
        return _through_kaldiio(cursor)
    return kaldi.read_text(cursor)


def read_file(store: ByteStore, name: str, policy: ReadPolicy) -> ArraysByKey:
    """The arrays of a file that is no archive, by key. One that has no key is under ""."""
    cursor = ByteCursor(store)
    arrays = _parse_file(store, cursor, name.lower(), policy)
    if name and cursor.position and cursor.peek(64).strip():
        raise DataError(
            f"more follows its first value, at byte {cursor.position}",
            "Save each array in a file of its own, or all of them in one dictionary.",
        )
    return arrays


def _parse_file(store: ByteStore, cursor: ByteCursor, name: str, policy: ReadPolicy) -> ArraysByKey:
    head = cursor.peek(16)
    if not head:
        raise DataError("the file is empty")
    is_htk = htk.fits(head, store.size)
    if policy.headerless or (not is_htk and head.lstrip().startswith((BINARY_MARK, b"["))):
        return {"": read_entry(cursor, policy)}
    for form in (*_STATISTICS, *_FORMATS):
        if form.fits(head, store.size) or (form.is_told_by_name and name.endswith(form.extensions)):
            return form.read(store, cursor, policy)
    if head.startswith(AUDIO_SIGNATURES):
        raise DataError(
            "it is audio, not features", "Compute those first, with featkit fbank or mfcc."
        )
    raise DataError(f"it is in no format that featkit reads: it starts with {head[:8]!r}")


def has_no_keys(head: bytes, size: int) -> bool:
    """Whether a file that starts so is for `read_file`, and not an archive."""
    is_kaldis = head.startswith((BINARY_MARK, b" [", b"[ ", b"[\n"))  # A key may start with [.
    is_kaldis = is_kaldis and not head.startswith(
        (b"[ " + BINARY_MARK, b"[  [")
    )  # It may even be [.
    return is_kaldis or any(form.fits(head, size) for form in (*_STATISTICS, *_FORMATS))


def only_array(arrays: ArraysByKey) -> StoredArray:
    if len(arrays) != 1:
        some = ", ".join(list(arrays)[:3])
        raise DataError(
            f"it holds {len(arrays)} arrays where one is expected", some and f"Keys: {some}, ..."
        )
    return arrays[next(iter(arrays))]


def _through_kaldiio(cursor: ByteCursor) -> StoredArray:
    head = cursor.peek(archives.KALDIIO_HEAD_BYTES)
    is_wav = head.startswith(b"RIFF")
    skipped, size = (
        (0, 8 + int.from_bytes(head[4:8], "little"))
        if is_wav
        else archives.kaldiio_entry_sizes(head)
    )
    store, offset = cursor.take(skipped + size)
    entry = read_bytes(store, offset, skipped + size)
    if not head.startswith(archives.KALDIIO_NUMPY_TAG):
        return LoadedArray(
            np.asarray(archives.decode_kaldiio_entry(entry)[1]), "audio", is_pcm=True
        )
    # Our parser goes first, to refuse a pickle or a header that claims too much.
    if (
        only_array(npy.read(ByteCursor(MemoryStore(entry), skipped), trust_pickle=False)).encoding
        != "npy"
    ):
        raise DataError("it is an array of objects")
    return LoadedArray(np.asarray(archives.decode_kaldiio_entry(entry)), "npy", is_pcm=True)
