"""The one list of the formats: the names and first bytes that tell each, and what writes it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from featkit._errors import DataError
from featkit._streams import espnet
from featkit._streams.contents import COMMON_AUDIO
from featkit._streams.cursor import Cursor
from featkit._streams.framing import BINARY
from featkit._streams.sinks import Sink
from featkit._streams.stores import Memory, Store, read_bytes
from featkit._tables import htk, kaldi_values, npy, npz, pickles, statistics, torch_files
from featkit._tables.base import FolderForm
from featkit._tables.stored import Loaded, Stored

# Each has a `close`, which ends its format.
FILE_WRITERS: dict[str, Callable[[Sink], Any]] = {
    ".npy": npy.NpyWriter,
    ".npz": npz.NpzWriter,
    **dict.fromkeys((".pkl", ".pickle"), pickles.PickleWriter),
    **dict.fromkeys((".pt", ".pth"), torch_files.TorchWriter),
}
FOLDERS = {
    "npy": FolderForm(".npy", lambda value, _: npy.layout(value)),
    "pickle": FolderForm(".pkl", lambda value, _: pickles.layout(value), is_by_rows=False),
    "htk": FolderForm(".htk", htk.layout, holds_float16=False, holds_frame_shift=True),
}
FOLDER_FORM = re.compile(f"({'|'.join(FOLDERS)}):(.+)", re.DOTALL)
PICKLE_EXTENSIONS = (".pkl", ".pickle", ".p")
HTK_EXTENSIONS = (".htk", ".mfc", ".fbk", ".plp", ".fea")
FILE_EXTENSIONS = tuple(dict.fromkeys([*FILE_WRITERS, *PICKLE_EXTENSIONS, *HTK_EXTENSIONS]))
STATISTICS_EXTENSIONS = (".json", ".mvn")
_PICKLED_ENTRY = b"PKL"
_JSON_STARTS = (b'{"', b"{\n", b"{\r")  # WeNet calls its statistics global_cmvn


@dataclass(frozen=True)
class Policy:
    trust_pickle: bool = False
    allow_commands: bool = False
    headerless: str = ""  # "htk" or "sphinx", if every value is known to be that


def read_entry(cursor: Cursor, policy: Policy) -> Stored:
    """The value at the cursor in an archive."""
    if policy.headerless:
        return htk.read(cursor) if policy.headerless == "htk" else htk.read_sphinx(cursor)
    head = cursor.peek(5)
    if head.startswith(BINARY):
        return kaldi_values.read_binary(cursor)
    if head.startswith(_PICKLED_ENTRY):
        cursor.read(len(_PICKLED_ENTRY))
        return only(pickles.read(cursor, trust=policy.trust_pickle))
    if head.startswith((espnet.NUMPY, espnet.AUDIO, b"RIFF")):
        return _through_kaldiio(cursor)
    return kaldi_values.read_text(cursor)


def read_file(store: Store, name: str, policy: Policy) -> Mapping[str, Stored]:
    """The arrays of a file that is no archive, by key. One that has no key is under ""."""
    cursor = Cursor(store)
    arrays = _parse_file(store, cursor, name.lower(), policy)
    if name and cursor.position and cursor.peek(64).strip():
        raise DataError(
            f"more follows its first value, at byte {cursor.position}",
            "Save each array in a file of its own, or all of them in one dictionary.",
        )
    return arrays


def _parse_file(store: Store, cursor: Cursor, name: str, policy: Policy) -> Mapping[str, Stored]:
    head = cursor.peek(16)
    if not head:
        raise DataError("the file is empty")
    is_htk = htk.fits(head, store.size)
    if policy.headerless or (not is_htk and head.lstrip().startswith((BINARY, b"["))):
        return {"": read_entry(cursor, policy)}
    if head.startswith(_JSON_STARTS) or name.endswith(".json"):
        return {"": Loaded(statistics.from_json(read_bytes(store, 0, 2**26)), "json")}
    if _is_nnet(head) or name.endswith(".mvn"):
        return {"": Loaded(statistics.from_nnet(read_bytes(store, 0, 2**26)), "nnet")}
    if head.startswith(npy.MAGIC):
        return npy.read(cursor, trust_pickle=policy.trust_pickle)
    if head.startswith(npz.MAGIC):
        members = npz.members(store)
        if any(member.filename.endswith("/data.pkl") for member in members):
            return torch_files.read(store, members, trust_pickle=policy.trust_pickle)
        return npz.Npz(store, members, policy.trust_pickle)
    if head.startswith(torch_files.OLD_MAGIC):
        return torch_files.read(store, [], trust_pickle=policy.trust_pickle)
    if is_htk or name.endswith(HTK_EXTENSIONS):
        return {"": htk.read(cursor)}
    # Pickles before protocol 2 have no magic number, but an array's starts by naming NumPy.
    if head.startswith((b"\x80", b"cnumpy")) or name.endswith(PICKLE_EXTENSIONS):
        return pickles.read(cursor, trust=policy.trust_pickle)
    if head.startswith(COMMON_AUDIO):
        raise DataError(
            "it is audio, not features", "Compute those first, with featkit fbank or mfcc."
        )
    raise DataError(f"it is in no format that featkit reads: it starts with {head[:8]!r}")


def has_no_keys(head: bytes, size: int) -> bool:
    """Whether a file that starts so is for `read_file`, and not an archive."""
    starts = (
        BINARY,
        npy.MAGIC,
        b"PK\3\4",
        b"PK\5\6",
        b"cnumpy.",
        b" [",
        b"[ ",
        b"[\n",
        *_JSON_STARTS,
    )
    is_known = head.startswith(starts) or head[:2] in _PICKLE_STARTS or _is_nnet(head)
    return is_known or htk.fits(head, size)


def _is_nnet(head: bytes) -> bool:
    return head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<Nnet>")


_PICKLE_STARTS = {bytes([0x80, protocol]) for protocol in range(2, 6)}


def only(arrays: Mapping[str, Stored]) -> Stored:
    if len(arrays) != 1:
        some = ", ".join(list(arrays)[:3])
        raise DataError(
            f"it holds {len(arrays)} arrays where one is expected", some and f"Keys: {some}, ..."
        )
    return arrays[next(iter(arrays))]


def _through_kaldiio(cursor: Cursor) -> Stored:
    head = cursor.peek(espnet.HEAD_BYTES)
    is_wav = head.startswith(b"RIFF")
    skipped, size = (0, 8 + int.from_bytes(head[4:8], "little")) if is_wav else espnet.framing(head)
    store, offset = cursor.take(skipped + size)
    entry = read_bytes(store, offset, skipped + size)
    if not head.startswith(espnet.NUMPY):
        return Loaded(np.asarray(espnet.decode(entry)[1]), "audio", is_pcm=True)
    # Our parser goes first, to refuse a pickle or a header that claims too much.
    if only(npy.read(Cursor(Memory(entry), skipped), trust_pickle=False)).encoding != "npy":
        raise DataError("it is an array of objects")
    return Loaded(np.asarray(espnet.decode(entry)), "npy", is_pcm=True)
