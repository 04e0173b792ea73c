"""torch's .pt and .pth, through torch itself."""

import contextlib
import io
import pickle
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from featkit._errors import DataError, JobError, missing_extra_message
from featkit._io.cursor import ByteCursor
from featkit._io.sinks import Sink, SinkFile
from featkit._io.stores import ByteStore, StoreAsFile, read_bytes
from featkit._rows import Array, Rows, read_whole
from featkit._tables.formats import npz, pickles
from featkit._tables.stored import NUMERIC_KINDS, DenseArray, StoredArray
from featkit._tables.writer_base import TableWriter

# How the form before torch 1.6 starts: a pickle of torch's magic number.
OLD_MAGIC = b"\x80\x02\x8a\x0al\xfc\x9cF"


def _torch() -> Any:
    try:
        import torch
    except ImportError:
        raise JobError(missing_extra_message("a .pt file", "torch")) from None
    return torch


class _TorchZipMember:
    """A member of the zip file, whose CRC torch does not check. The first read does."""

    def __init__(self, store: ByteStore, member: zipfile.ZipInfo, has_crc: bool) -> None:
        self._contents, self._is_unchecked = npz.ZipMemberBytes(store, member), has_crc
        self.name, self.size = member.filename.partition("/")[2], member.file_size
        self.start = None if member.compress_type else self._contents.start

    def check(self) -> None:
        if self._is_unchecked:
            self._contents.checked()
            self._is_unchecked = False

    def read_into(self, offset: int, target: memoryview) -> int:
        self.check()
        return self._contents.read_into(offset, target)


def read(
    store: ByteStore, members: list[zipfile.ZipInfo], *, trust_pickle: bool
) -> dict[str, StoredArray]:
    """Only the old form has no `members`. It is never mapped: that crashes if the file shrinks."""
    torch = _torch()
    has_crcs = any(member.CRC for member in members)  # torch can be told to compute none.
    records = [_TorchZipMember(store, member, has_crcs) for member in members]
    for record in records:
        if not record.name.startswith("data/"):
            record.check()

    def load(device: str) -> Any:
        numbers = [type(np.dtype(code)) for code in "efdbhilqBHILQ?"]
        arrays = [np.ndarray, np.dtype, np.empty(0).__reduce__()[0], *numbers]
        with torch.serialization.safe_globals(arrays):
            file = io.BufferedReader(StoreAsFile(store))
            return torch.load(file, device, weights_only=not trust_pickle)

    orders = {read_bytes(x, 0, x.size) for x in records if x.name == "byteorder"}
    if records and orders <= {b"little"}:
        with contextlib.suppress(Exception):  # Loading all of it then works, or says why not.
            value, places = load("meta"), {record.start: record for record in records}
            items = value if isinstance(value, dict) else {"": value}
            found = {key: _in_place(item, places) for key, item in items.items()}
            return pickles.arrays_in(found, "pt", is_pcm=False)
    for record in records:
        record.check()
    try:
        return pickles.arrays_in(load("cpu"), "pt", is_pcm=False)
    except DataError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and not trust_pickle:
            raise DataError("it names more than tensors and containers", pickles.TRUST) from None
        raise DataError(f"torch cannot read it: {error!s:.200}") from None


def _in_place(tensor: Any, places: Mapping[int | None, _TorchZipMember]) -> StoredArray:
    """A tensor that was loaded without its values, if they lie in the file row after row."""
    storage, dtype = tensor.untyped_storage(), np.dtype(str(tensor.dtype).removeprefix("torch."))
    record = places[int(storage._checkpoint_offset)]
    is_plain = tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    if not is_plain or dtype.kind not in NUMERIC_KINDS or record.size != storage.nbytes():
        raise ValueError
    cursor = ByteCursor(record, tensor.storage_offset() * dtype.itemsize)
    return DenseArray(cursor, tuple(tensor.shape), dtype, "pt")


class TorchWriter(TableWriter):
    """A dictionary from keys to tensors. torch can only save it whole, so it waits in memory."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._torch = sink, _torch()
        self._tensors: dict[str, Any] = {}

    def write(self, entries: Iterable[tuple[str, Array | Rows]]) -> None:
        for key, value in entries:
            array = read_whole(value).astype(value.dtype.newbyteorder("="))
            self._tensors[key] = self._torch.from_numpy(array)

    def close(self) -> None:
        file = SinkFile(self._sink)
        try:
            self._torch.save(self._tensors, file)
        except RuntimeError as error:  # torch wraps the sink's own error in this.
            raise file.failure or error from None
