"""From host memory through a device and back.

Each worker thread fills a pinned buffer of its own and then borrows one of a few streams for its
upload, work and download. So those overlap with each other, with decoding and with writing, and
the device holds only as many chunks as there are streams.
"""

import contextlib
import logging
import queue
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from featkit._errors import DataError
from featkit._features.batches import compute_batch
from featkit._features.gpu.chunks import Chunk, Cursor, next_chunk
from featkit._features.gpu.ragged import Piece, Ragged
from featkit._features.gpu.self_check import Engines, first_line, is_out_of_memory
from featkit._features.plan import Clip, Matrix
from featkit._native.arena import Arena, aligned

_log = logging.getLogger(__name__)

STREAMS = 3
BATCH_BYTES = 2**23
# The most samples, and the most values of features, in one chunk. A usual batch is one chunk.
CHUNK_VALUES = 2**23
_MOST_PINNED_BYTES = 2**31  # The buffers of any more jobs are plain memory, and slower to copy.


def describe(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


@contextlib.contextmanager
def blaming_device(device: torch.device) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        hint = "Free some of its memory" if is_out_of_memory(error) else "Check nvidia-smi"
        raise DataError(
            f"{device} failed: {first_line(error)}", f"{hint}, or use --device cpu."
        ) from error


class StagedBackend:
    batch_bytes = BATCH_BYTES
    takes_windows = True

    def __init__(self, engines: Engines) -> None:
        self._engines, self._device = engines, engines.device
        self._on_gpu = self._device.type == "cuda"
        self._chunk_values, self._pinned_bytes = CHUNK_VALUES, 0
        self._lock = threading.Lock()
        self._per_thread = threading.local()
        self._streams: queue.SimpleQueue[torch.cuda.Stream | None] = queue.SimpleQueue()
        with blaming_device(self._device):
            self.device = describe(self._device)
            for _ in range(STREAMS):
                self._streams.put(torch.cuda.Stream(self._device) if self._on_gpu else None)

    @property
    def name(self) -> str:
        return " and ".join(self._engines.used)

    def new_arena(self) -> Arena:
        return Arena(self._pinned if self._on_gpu else aligned)

    def _pinned(self, size: int) -> NDArray[np.uint8]:
        with self._lock:
            self._pinned_bytes += size
            if self._pinned_bytes > _MOST_PINNED_BYTES:
                return aligned(size)
        with blaming_device(self._device), torch.cuda.device(self._device):
            return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()

    def compute(self, clips: Sequence[Clip], arena: Arena) -> list[Matrix]:
        with blaming_device(self._device):
            return compute_batch(clips, arena, self._fill)

    def _fill(self, clips: Sequence[Clip], rows: Matrix) -> None:
        plan, at = clips[0].plan, Cursor()
        while at.row < len(rows):
            values = self._chunk_values
            chunk = next_chunk(clips, at, max(1, values // max(plan.shift, plan.columns)))
            try:
                self._run(clips[0], chunk, rows[at.row : chunk.after.row])
            except RuntimeError as error:
                if not is_out_of_memory(error) or chunk.rows == 1:
                    raise
            else:
                at = chunk.after
                continue
            # Outside the handler, whose traceback keeps the failed attempt's tensors alive.
            self._shrink(chunk.rows // 2 * max(plan.shift, plan.columns))

    def _shrink(self, values: int) -> None:
        with self._lock:
            if self._chunk_values == CHUNK_VALUES:
                _log.info("%s ran out of memory; going on with smaller batches", self._device)
            self._chunk_values = min(self._chunk_values, values)
        torch.cuda.empty_cache()

    def _run(self, clip: Clip, chunk: Chunk, rows: Matrix) -> None:
        if not hasattr(self._per_thread, "staging"):
            self._per_thread.staging = self.new_arena()
        staging: Arena = self._per_thread.staging
        staging.clear()
        table = staging.take(chunk.table.nbytes).view(np.int64).reshape(chunk.table.shape)
        table[:] = chunk.table
        samples = staging.take(sum(part.nbytes for part in chunk.parts)).view(clip.samples.dtype)
        on_host = (
            torch.from_numpy(np.concatenate(chunk.parts, out=samples)),
            torch.from_numpy(table),
        )
        engine = self._engines.get(clip.plan, on_host[0].dtype)

        with self._stream():
            uploaded, pieces = (tensor.to(self._device, non_blocking=True) for tensor in on_host)
            numbers = torch.arange(chunk.rows, device=self._device)
            owners = torch.searchsorted(pieces[:, -1].contiguous(), numbers, right=True)
            features = engine(Ragged(uploaded, pieces[:, : len(Piece)].contiguous(), owners))
            torch.from_numpy(rows).copy_(features, non_blocking=True)

    @contextlib.contextmanager
    def _stream(self) -> Iterator[None]:
        """Queue work on a free stream, and wait at the end until all of it is done."""
        stream = self._streams.get()
        try:
            # On the CPU both do nothing. Without the first, leaving the second would go back to
            # GPU 0, and so open a context there.
            with (
                torch.cuda.device(-1 if stream is None else self._device),
                torch.cuda.stream(stream),
            ):
                yield
        finally:
            try:
                if stream is not None:
                    # Also after a failure, since the pinned buffers are about to be used again.
                    stream.synchronize()
            finally:
                self._streams.put(stream)
