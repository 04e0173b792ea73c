"""Where lhotse keeps a matrix. A manifest says that in three fields:

storage_type    storage_path                   storage_key
lilcom_chunky   an .lca archive                an offset, and the size of each piece: "0,912,77"
lilcom_files    a folder                       a file in it
numpy_files     a folder                       a file in it
kaldiio         an scp, or x.ark:OFFSET        the key in that scp
memory_...      nothing                        the bytes themselves, so only in a live object
shar            nothing                        nothing: the cut's id names a member of a tar
"""

import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from featkit import _limits as limits
from featkit._errors import DataError, JobError
from featkit._io import lhotse_records as fields
from featkit._io.cursor import ByteCursor
from featkit._io.record_values import parse_text
from featkit._io.records import RecordFields
from featkit._io.specifiers import from_bytes, input_command, to_bytes
from featkit._io.stores import ByteStore, FileStore, MemoryStore
from featkit._io.tar import tar_members
from featkit._tables.access import TableAccess
from featkit._tables.formats import npy, pickles
from featkit._tables.formats.base import only_array
from featkit._tables.lhotse.lilcom_array import LilcomArray, RecentPieces
from featkit._tables.lists import KeyIndex
from featkit._tables.stored import StoredArray, split_place

_log = logging.getLogger(__name__)

MOVED_HINT = (
    "Run this in the folder where lhotse ran, or put the manifest beside its features. "
    "`featkit convert --relocate OLD=NEW` reads them from anywhere else."
)
_COPY_FEATS_HINT = "Have lhotse copy them, with cuts.copy_feats(LilcomChunkyWriter(...))."
_OFFSET_AND_SIZES = re.compile(r"[0-9]{1,18}(,[0-9]{1,18})+")
_FORMAT_OF_FILES = {"lilcom_files": "lilcom", "numpy_files": "npy"}
_FORMAT_IN_MEMORY = {"memory_lilcom": "lilcom", "memory_npy": "npy", "memory_raw": "pickle"}
_FORMAT_IN_SHAR = {"llc": "lilcom", "npy": "npy"}


class UnreadableCut(DataError):
    """A valid record whose features cannot be had. --skip-bad may leave it out."""


class ForbiddenCommand(Exception):
    """The features come from a command that `inspect` counts, and may not run."""


class MatrixAddress(NamedTuple):
    """A stored matrix, once its path has been found."""

    format: str  # "lilcom", "npy", "pickle" or "kaldi"
    source: str | bytes  # a path, a place as in an scp, or the data itself
    extent: str = ""  # as lilcom_chunky's key, or "" for all of the source

    @property
    def path(self) -> str | None:
        """The file that holds it, if one does."""
        if isinstance(self.source, bytes):
            return None
        if self.format != "kaldi":
            return self.source
        path, _ = split_place(self.source)
        return None if path.endswith("|") else path


class FeatureStorage:
    """Finds and opens the matrices of one table."""

    def __init__(self, access: TableAccess, relocate: Callable[[str], str]) -> None:
        self._access = access
        self._relocate = relocate
        self._recent = RecentPieces()
        self._manifest_folder: str | None = None  # None for a live object
        self._found: dict[str, str] = {}  # where each path of this manifest has led
        self._scps: dict[str, KeyIndex] = {}
        self._has_warned = False
        self.listed_paths: set[str] = set()  # as the manifests have them

    def begin_manifest(self, name: str) -> None:
        """The records that follow are those of this file."""
        self._manifest_folder = from_bytes(os.fsencode(os.path.dirname(name)))
        self._found = {}

    # From a record to an address

    def address_of(self, features: RecordFields, where: str) -> MatrixAddress:
        kind = parse_text(fields.required(features, "storage_type"), "storage_type")
        key = features.get("storage_key")
        if isinstance(key, MatrixAddress):  # See `features_in_shar`.
            return key
        if kind in _FORMAT_IN_MEMORY and isinstance(key, bytes):
            return MatrixAddress(_FORMAT_IN_MEMORY[kind], key)
        if kind not in ("lilcom_chunky", "kaldiio", *_FORMAT_OF_FILES):
            raise _unsupported_storage(kind)

        path = parse_text(fields.required(features, "storage_path"), "storage_path")
        key = parse_text(fields.required(features, "storage_key"), "storage_key")
        if kind == "kaldiio":
            return self._address_in_kaldi(path, key, where)
        if kind in _FORMAT_OF_FILES:
            return MatrixAddress(_FORMAT_OF_FILES[kind], f"{self._find(path)}/{key.lstrip('/')}")
        if not _OFFSET_AND_SIZES.fullmatch(key):
            cause = f"its storage_key is '{key:.60}', and not an offset and sizes"
            raise DataError(cause, fields.FIX_LINE_HINT)
        return MatrixAddress("lilcom", self._find(path), key)

    def _address_in_kaldi(self, place: str, key: str, where: str) -> MatrixAddress:
        if place.endswith(".scp"):
            scp = self._open_scp(self._find(place))
            if key not in scp:
                raise UnreadableCut(f"{scp.name} has no key {key}", "Was it written again since?")
            place = scp[key]
        path, _ = split_place(place)
        if input_command(path) is None:
            return MatrixAddress("kaldi", self._find(path) + place.removeprefix(path))
        # An scp that a manifest names is trusted no more than the manifest.
        if not self._access.gate.admits(f"{where}: {place}", is_in_list=False):
            raise ForbiddenCommand
        return MatrixAddress("kaldi", place)

    def _open_scp(self, path: str) -> KeyIndex:
        if path not in self._scps:
            name = os.fsdecode(to_bytes(path))
            if not os.path.isfile(name):
                raise UnreadableCut(f"there is no file {path}", MOVED_HINT)
            self._scps[path] = KeyIndex(name, self._access.inputs, self._access.problems)
        return self._scps[path]

    def _find(self, path: str) -> str:
        """Where a file or a folder is. If it is nowhere, the result is where lhotse would look."""
        if path not in self._found:
            if "://" in path:
                raise UnreadableCut(f"its features are at the URL {path}", _COPY_FEATS_HINT)
            self.listed_paths.add(path)
            found = self._relocate(path)
            if found == path and not _exists(path):
                found = self._search_near_manifest(path)
            self._found[path] = sys.intern(found)
        return self._found[path]

    def _search_near_manifest(self, path: str) -> str:
        if self._manifest_folder is None:
            return path
        folder = from_bytes(os.path.abspath(to_bytes(self._manifest_folder)))
        # icefall's paths start from the recipe's folder, and its manifests lie somewhere below.
        for root in [] if os.path.isabs(path) else _folder_and_parents(folder):
            if _exists(os.path.join(root, path)):
                return os.path.join(root, path)

        # If the corpus has moved, the end of the path is still the same. The longest end wins.
        names = os.path.normpath(path).strip("/").split("/")
        for first in range(len(names)):
            is_bare_name = first == len(names) - 1
            for root in [folder] if is_bare_name else [folder, os.path.dirname(folder)]:
                if _exists(moved := os.path.join(root, *names[first:])):
                    self._warn_of_move(path, moved)
                    return moved
        return path

    def _warn_of_move(self, path: str, moved: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning("there is no %s, so %s is read in its place", path, moved)

    def features_in_shar(self, tar: str) -> dict[str, RecordFields]:
        """The `features` of each cut that has some in this features.N.tar, by the cut's id.

        A cut has two members: ID.llc or ID.npy, and then ID.json, which describes it.
        """
        path = from_bytes(os.fsencode(tar))
        cursor = ByteCursor(FileStore(self._access.files, path))
        addresses: dict[str, MatrixAddress] = {}
        features = {}
        for member in tar_members(cursor, tar):
            key, _, extension = member.name.rpartition(".")
            if extension in _FORMAT_IN_SHAR:
                extent = f"{member.offset},{member.size}"
                addresses[key] = MatrixAddress(_FORMAT_IN_SHAR[extension], path, extent)
            elif extension == "json" and key in addresses:
                record = _read_description(cursor, member.size, f"{tar}: {member.name}")
                features[key] = record | {"storage_key": addresses.pop(key)}
        return features

    # From an address to a matrix

    def open(self, address: MatrixAddress) -> StoredArray:
        """Read the header of a matrix. Its errors do not name the file."""
        source = address.source
        if address.format == "kaldi":
            return self._access.at(str(source))
        store: ByteStore
        if isinstance(source, bytes):
            store = MemoryStore(source)
        else:
            store = FileStore(self._access.files, source)
        offset, *sizes = map(int, address.extent.split(",")) if address.extent else (0, store.size)
        if address.format == "lilcom":
            return LilcomArray(store, offset, sizes, self._recent, source)

        cursor = ByteCursor(store, offset)
        if address.format == "pickle":
            return only_array(pickles.read_arrays(cursor, trust=False))
        stored = only_array(npy.read_npy(cursor, trust_pickle=False))
        if cursor.position > offset + sum(sizes):
            raise DataError(f"damaged: the matrix at byte {offset} is larger than its member")
        if isinstance(source, str) and not address.extent:
            stored.place = source
        return stored


def _unsupported_storage(kind: str) -> UnreadableCut:
    if kind == "shar":
        hint = "Keep features.N.tar beside cuts.N.jsonl.gz, and not compressed."
        return UnreadableCut("its features are in a shard of Shar, which is not there", hint)
    title = f"HDF5 ({kind})" if "hdf5" in kind else kind
    cause = f"its features are stored as {title:.60}, which featkit does not read"
    return UnreadableCut(cause, _COPY_FEATS_HINT)


def _read_description(cursor: ByteCursor, size: int, where: str) -> RecordFields:
    record: Any = None
    try:
        if size <= limits.RECORD_CHARACTERS:
            record = json.loads(cursor.read(size))
    except (ValueError, RecursionError):
        pass
    except DataError as error:
        raise JobError(f"{where}: {error.message}", error.hint) from None
    if not isinstance(record, dict):
        raise JobError(f"{where}: damaged: it is no JSON object", "Copy or download it again.")
    return record


def _exists(path: str) -> bool:
    return os.path.exists(to_bytes(path))


def _folder_and_parents(folder: str) -> Iterator[str]:
    yield folder
    while folder != (folder := os.path.dirname(folder)):
        yield folder
