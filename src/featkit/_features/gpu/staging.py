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

from featkit._errors import JobError
from featkit._features.batches import compute_batch
from featkit._features.gpu.chunks import Chunk, ChunkSize, Cursor, next_chunk
from featkit._features.gpu.pinned import pinned
from featkit._features.gpu.ragged import Engine, Piece, Ragged
from featkit._features.gpu.self_check import Engines, first_line, is_out_of_memory
from featkit._features.plan import Clip, Matrix
from featkit._native.arena import Arena, aligned

_log = logging.getLogger(__name__)

STREAMS = 3
BATCH_BYTES = 2**23
# The most samples, and the most values of features, in one chunk. A usual batch is one chunk.
CHUNK_VALUES = 2**23


def describe(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


@contextlib.contextmanager
def blaming_device(device: torch.device) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        hint = "Free some of its memory" if is_out_of_memory(error) else "Check nvidia-smi"
        raise JobError(
            f"{device} failed: {first_line(error)}", f"{hint}, or use --device cpu."
        ) from error


class StagedBackend:
    batch_bytes = BATCH_BYTES
    takes_windows = True

    def __init__(self, device: torch.device, backend: str) -> None:
        self.device, self._device, self._on_gpu = describe(device), device, device.type == "cuda"
        self._engines = Engines(device, backend, self._probe)
        self._size, self._per_thread = ChunkSize(CHUNK_VALUES), threading.local()
        self._streams: queue.SimpleQueue[torch.cuda.Stream] = queue.SimpleQueue()
        for _ in range(STREAMS if self._on_gpu else 0):
            self._streams.put(torch.cuda.Stream(device))

    @property
    def name(self) -> str:
        return " and ".join(self._engines.used)

    def new_arena(self) -> Arena:
        return Arena(self._allocate)

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        return pinned(size, self._device) if self._on_gpu else aligned(size)

    def compute(self, clips: Sequence[Clip], arena: Arena) -> list[Matrix]:
        # A thread starts on GPU 0, where any call of CUDA may open a context. -1 changes nothing.
        with blaming_device(self._device), torch.cuda.device(self._device if self._on_gpu else -1):
            return compute_batch(clips, arena, self._fill)

    def _fill(self, clips: Sequence[Clip], rows: Matrix) -> None:
        plan, at = clips[0].plan, Cursor()
        dtype = torch.int16 if clips[0].samples.dtype == np.int16 else torch.float32
        frame_values = max(plan.shift, plan.columns)
        while at.row < len(rows):
            chunk = next_chunk(clips, at, max(1, self._size.values // frame_values))
            try:
                self._run(self._engines.get(plan, dtype), chunk, rows[at.row : chunk.after.row])
            except RuntimeError as error:
                if not is_out_of_memory(error) or chunk.rows == 1:
                    raise
            else:
                self._size.fitted()
                at = chunk.after
                continue
            # Outside the handler, whose traceback keeps the failed attempt's tensors alive.
            if self._size.lower(chunk.rows // 2 * frame_values):
                _log.info("%s ran out of memory; going on with smaller batches", self._device)
            torch.cuda.empty_cache()

    def _probe(self, engine: Engine, clips: Sequence[Clip]) -> Matrix:
        """The self-check's way, which is a batch's. A seam lies inside the second clip."""
        shape, at = (sum(clip.frames for clip in clips), clips[0].plan.columns), Cursor()
        size = 4 * shape[0] * shape[1]
        rows = self._allocate(size)[:size].view(np.float32).reshape(shape)
        rows[:] = np.nan  # The memory may hold an earlier probe's right answer.
        while at.row < len(rows):
            chunk = next_chunk(clips, at, clips[0].frames * 3 // 2)
            self._run(engine, chunk, rows[at.row : chunk.after.row])
            at = chunk.after
        return rows

    def _run(self, engine: Engine, chunk: Chunk, rows: Matrix) -> None:
        on_host = self._staged(chunk)
        with self._stream():
            uploaded, pieces = (tensor.to(self._device, non_blocking=True) for tensor in on_host)
            numbers = torch.arange(chunk.rows, device=self._device)
            owners = torch.searchsorted(pieces[:, -1].contiguous(), numbers, right=True)
            features = engine(Ragged(uploaded, pieces[:, : len(Piece)].contiguous(), owners))
            torch.from_numpy(rows).copy_(features, non_blocking=True)

    def _staged(self, chunk: Chunk) -> tuple[torch.Tensor, torch.Tensor]:
        """The samples and the table, in this thread's buffer."""
        split = chunk.table.nbytes
        size = split + sum(part.nbytes for part in chunk.parts)
        if len(getattr(self._per_thread, "buffer", ())) < size:
            self._per_thread.buffer = self._allocate(size)
        buffer: NDArray[np.uint8] = self._per_thread.buffer
        table = buffer[:split].view(np.int64).reshape(chunk.table.shape)
        table[:] = chunk.table
        samples = np.concatenate(chunk.parts, out=buffer[split:size].view(chunk.parts[0].dtype))
        return torch.from_numpy(samples), torch.from_numpy(table)

    @contextlib.contextmanager
    def _stream(self) -> Iterator[None]:
        """Queue work on a free stream, and wait at the end until all of it is done."""
        if not self._on_gpu:  # Even torch.cuda.stream(None) would start CUDA.
            yield
            return
        stream = self._streams.get()
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            try:
                # Also after a failure, since the pinned buffers are about to be used again.
                stream.synchronize()
            finally:
                self._streams.put(stream)
