"""torch's .pt and .pth files, which hold a tensor or a dictionary of tensors.

Since torch 1.6 a file is a zip, with the pickle `data.pkl` and one member under `data/` for the
values of each tensor. Older files are a series of pickles. torch itself parses both. Where it can,
this module has torch load only the shapes, and then reads each tensor from the file on demand.

A file is never mapped into memory, because the process would crash if the file shrank.
"""

import contextlib
import io
import pickle
import re
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from featkit._errors import DataError, JobError, missing_extra_message
from featkit._io.cursor import ByteCursor
from featkit._io.replacing import kind_starting_with
from featkit._io.sinks import Sink, SinkFile
from featkit._io.stores import ByteStore, StoreAsFile, read_bytes
from featkit._rows import Array, Rows, read_whole
from featkit._tables.formats import npz, pickles
from featkit._tables.formats.base import (
    ArraysByKey,
    FileFormat,
    FileOutput,
    FileWriter,
    starts_with,
)
from featkit._tables.stored import NUMERIC_KINDS, DenseArray, StoredArray

_OLD_MAGIC = b"\x80\x02\x8a\x0al\xfc\x9cF"  # the start of a pickle of torch's magic number


def _import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise JobError(missing_extra_message("a .pt file", "torch")) from None
    return torch


class _TorchZipMember:
    """A member of the zip, as a `ByteStore`. torch checks no CRCs, so the first read here does."""

    def __init__(self, store: ByteStore, member: zipfile.ZipInfo, has_crc: bool) -> None:
        self._contents = npz.ZipMemberBytes(store, member)
        self._needs_verifying = has_crc
        _folder, _, self.name = member.filename.partition("/")
        self.size = member.file_size
        self.offset_in_file = None if self._contents.is_deflated else self._contents.start

    def verify(self) -> None:
        if self._needs_verifying:
            self._contents.verified()
            self._needs_verifying = False

    def read_into(self, offset: int, target: memoryview) -> int:
        self.verify()
        return self._contents.read_into(offset, target)


def is_torch_zip(members: list[zipfile.ZipInfo]) -> bool:
    return any(member.filename.endswith("/data.pkl") for member in members)


def read_tensors(
    store: ByteStore, directory: list[zipfile.ZipInfo], *, trust_pickle: bool
) -> ArraysByKey:
    """Read a .pt file. `directory` lists its zip members, and is empty for the old format."""
    torch = _import_torch()
    has_crcs = any(member.CRC for member in directory)  # torch can be told to compute none.
    members = [_TorchZipMember(store, member, has_crcs) for member in directory]
    for member in members:
        if not member.name.startswith("data/"):
            member.verify()

    byte_orders = {read_bytes(x, 0, x.size) for x in members if x.name == "byteorder"}
    if members and byte_orders <= {b"little"}:
        # If anything goes wrong here, loading all of the file either works or says why not.
        with contextlib.suppress(Exception):
            return _lazy_tensors(_load(torch, store, "meta", trust_pickle), members)

    for member in members:
        member.verify()
    try:
        return pickles.arrays_in(_load(torch, store, "cpu", trust_pickle), "pt", is_pcm=False)
    except DataError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and not trust_pickle:
            cause = "it names more than tensors and containers"
            raise DataError(cause, pickles.TRUST_HINT) from None
        raise DataError(f"torch cannot read it: {error!s:.200}") from None


def _load(torch: Any, store: ByteStore, device: str, trust_pickle: bool) -> Any:
    """Call `torch.load`. An untrusted file may hold NumPy's arrays of numbers as well."""
    number_types = [type(np.dtype(code)) for code in "efdbhilqBHILQ?"]
    reconstruct_array = np.empty(0).__reduce__()[0]
    with torch.serialization.safe_globals([np.ndarray, np.dtype, reconstruct_array, *number_types]):
        file = io.BufferedReader(StoreAsFile(store))
        return torch.load(file, device, weights_only=not trust_pickle)


def _lazy_tensors(loaded: Any, members: list[_TorchZipMember]) -> ArraysByKey:
    """Find the values of tensors that were loaded onto the meta device, which holds none."""
    by_offset = {member.offset_in_file: member for member in members}
    tensors = loaded if isinstance(loaded, dict) else {"": loaded}
    arrays = {key: _lazy_tensor(tensor, by_offset) for key, tensor in tensors.items()}
    return pickles.arrays_in(arrays, "pt", is_pcm=False)


def _lazy_tensor(tensor: Any, by_offset: Mapping[int | None, _TorchZipMember]) -> StoredArray:
    storage = tensor.untyped_storage()
    member = by_offset[int(storage._checkpoint_offset)]
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    if not is_plain or dtype.kind not in NUMERIC_KINDS or member.size != storage.nbytes():
        raise ValueError("its values do not lie in the file row after row")
    cursor = ByteCursor(member, tensor.storage_offset() * dtype.itemsize)
    return DenseArray(cursor, tuple(tensor.shape), dtype, "pt")


class TorchWriter(FileWriter):
    """Writes a dictionary of tensors. torch can only save it whole, so it waits in memory."""

    def __init__(self, sink: Sink) -> None:
        super().__init__(sink)
        self._torch = _import_torch()
        self._tensors: dict[str, object] = {}

    def write(self, entries: Iterable[tuple[str, Array | Rows]]) -> None:
        for key, value in entries:
            copy = read_whole(value).astype(value.dtype.newbyteorder("="))
            self._tensors[key] = self._torch.from_numpy(copy)

    def close(self) -> None:
        file = SinkFile(self._sink)
        try:
            self._torch.save(self._tensors, file)
        except RuntimeError as error:  # torch wraps the sink's own error in this.
            raise file.failure or error from None


# An output must never replace a model's weights. Those are an OrderedDict, which the pickle names
# before its first tensor.
_FEATURES_FILE = kind_starting_with(
    "a torch file of features",
    rb"(PK\x03\x04.{26}[^\0]*?/data\.pkl|%s)((?!OrderedDict).)*?(_rebuild_tensor|\}q\0\.)"
    % re.escape(_OLD_MAGIC),
)

# This matches only the old format. The registry sends a zip here if it `is_torch_zip`.
FORMAT = FileFormat(
    extensions=(".pt", ".pth"),
    matches=starts_with(_OLD_MAGIC),
    read=lambda store, cursor, policy: read_tensors(store, [], trust_pickle=policy.trust_pickle),
    file_output=FileOutput((".pt", ".pth"), TorchWriter, _FEATURES_FILE),
)
