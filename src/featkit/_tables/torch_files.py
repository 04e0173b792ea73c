"""torch's .pt and .pth, through torch itself."""

import io
import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np

from featkit._errors import DataError, JobError, needs_extra
from featkit._rows import Array, Rows, whole
from featkit._streams.sinks import Sink, SinkFile
from featkit._streams.stores import AsFile, File, Store
from featkit._tables import pickles
from featkit._tables.base import TableWriter
from featkit._tables.stored import Stored

# How the form before torch 1.6 starts: a pickle of torch's magic number.
OLD_MAGIC = b"\x80\x02\x8a\x0al\xfc\x9cF"


def _torch() -> Any:
    try:
        import torch
    except ImportError:
        raise JobError(needs_extra("a .pt file", "torch")) from None
    return torch


def read(store: Store, *, is_zip: bool, trust_pickle: bool) -> dict[str, Stored]:
    torch = _torch()
    # Mapped, the tensors are read from the disk only when they are used.
    mapped = is_zip and isinstance(store, File)
    source = store.path if mapped and isinstance(store, File) else io.BufferedReader(AsFile(store))
    numbers = [type(np.dtype(code)) for code in "efdbhilqBHILQ?"]
    arrays = [np.ndarray, np.dtype, np.empty(0).__reduce__()[0], *numbers]
    try:
        with torch.serialization.safe_globals(arrays):
            value = torch.load(source, "cpu", weights_only=not trust_pickle, mmap=mapped)
        return pickles.arrays_in(value, "pt", is_pcm=False)
    except DataError:
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and not trust_pickle:
            raise DataError("it names more than tensors and containers", pickles.TRUST) from None
        raise DataError(f"torch cannot read it: {error!s:.200}") from None


class TorchWriter(TableWriter):
    """A dictionary from keys to tensors. torch can only save it whole, so it waits in memory."""

    def __init__(self, sink: Sink) -> None:
        self._sink, self._torch = sink, _torch()
        self._tensors: dict[str, Any] = {}

    def write(self, entries: Iterable[tuple[str, Array | Rows]]) -> None:
        for key, value in entries:
            array = whole(value).astype(value.dtype.newbyteorder("="))
            self._tensors[key] = self._torch.from_numpy(array)

    def close(self) -> None:
        file = SinkFile(self._sink)
        try:
            self._torch.save(self._tensors, file)
        except RuntimeError as error:  # torch wraps the sink's own error in this.
            raise file.failure or error from None
