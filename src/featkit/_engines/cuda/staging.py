"""Cut clips into ragged batches of a bounded size, and lay them out in one buffer."""

import contextlib
import logging
import queue
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from featkit._engines.cuda.self_check import CheckedEngines, first_line, is_out_of_memory
from featkit._engines.dither import utterance_seed
from featkit._engines.plan import compute_batch
from featkit._engines.torch_engine import PieceColumn, RaggedBatch, TensorEngine
from featkit._errors import JobError
from featkit._frontend.plan import EngineInput, FeatureMatrix, Samples
from featkit._jit.arena import Arena, aligned_bytes

_PATIENCE, _MOST_PATIENCE = 8, 1024  # in chunks


class ChunkCursor(NamedTuple):
    clip: int = 0
    frame: int = 0  # within that clip
    row: int = 0  # of all clips together


class DeviceChunk(NamedTuple):
    parts: list[Samples]
    table: NDArray[np.int64]  # the columns of Piece, and then the row at which each piece ends
    rows: int
    after: ChunkCursor


def next_chunk(clips: Sequence[EngineInput], at: ChunkCursor, most_frames: int) -> DeviceChunk:
    """Up to `most_frames` frames from `at` on. The clips share a plan and need no resampling."""
    plan = clips[0].plan
    parts, table, filled, rows = [], [], 0, 0
    index, frame = at.clip, at.frame
    while index < len(clips) and rows < most_frames:
        key, samples, _, frames, window = clips[index]
        before, origin, count = window or (0, 0, len(samples))
        stop = min(frames, frame + most_frames - rows)
        first, last = plan.samples_of(before + frame, before + stop)
        parts.append(samples[first - origin : last - origin])
        seed = utterance_seed(plan.options.seed, key) if plan.options.dither else 0
        table.append((filled - first, count, rows - frame - before, seed, rows + stop - frame))
        filled += len(parts[-1])
        rows += stop - frame
        index, frame = (index + 1, 0) if stop == frames else (index, stop)
    return DeviceChunk(
        parts, np.array(table, np.int64), rows, ChunkCursor(index, frame, at.row + rows)
    )


class ChunkSize:
    """The most values in a chunk. It falls when memory runs out, and doubles after some chunks
    have fitted, since another program may have let go. Each rise in vain doubles that wait."""

    def __init__(self, most: int) -> None:
        self.values = self._most = most
        self._fitted, self._patience, self._has_risen, self._has_fallen = 0, _PATIENCE, False, False
        self._lock = threading.Lock()

    def lower(self, values: int) -> bool:
        """Whether this is the first time."""
        with self._lock:
            if self._has_risen:
                self._patience = min(2 * self._patience, _MOST_PATIENCE)
            self.values, self._fitted, self._has_risen = min(self.values, values), 0, False
            is_first, self._has_fallen = not self._has_fallen, True
            return is_first

    def fitted(self) -> None:
        with self._lock:
            self._fitted += 1
            if self._fitted >= self._patience:
                if self._has_risen:
                    self._patience = _PATIENCE
                self._has_risen = self.values < self._most
                self.values, self._fitted = min(2 * self.values, self._most), 0


# MERGED: Host memory that a card copies from and to by itself. The system cannot page it out.


MAX_PINNED_BYTES = 2**31
# torch notes each copy that starts at a block's first byte, and calls CUDA about it when the block
# is freed. On a card that has failed, that aborts the process. Staging waits for its own copies.
_UNUSED_BYTES = 64

_lock = threading.RLock()  # The collector may give a block back on a thread that holds it.
_bytes_in_use = 0


def allocate_pinned(size: int, device: torch.device) -> NDArray[np.uint8]:
    """At least `size` bytes. Where no more can be pinned they are plain, and slower to copy."""
    whole = 1 << (size + _UNUSED_BYTES - 1).bit_length()  # as torch would round it
    if _count(whole) <= MAX_PINNED_BYTES:
        try:
            with torch.cuda.device(device):  # Or it would open a context on GPU 0.
                block = torch.empty(whole, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()
        except RuntimeError:
            pass  # If the card is at fault, its next work will say so.
        else:
            weakref.finalize(block, _count, -whole)  # Every view keeps the block alive.
            return block[_UNUSED_BYTES:]
    _count(-whole)
    return aligned_bytes(size)


def _count(more: int) -> int:
    global _bytes_in_use
    with _lock:
        _bytes_in_use += more
        return _bytes_in_use


# MERGED: From host memory through a device and back.
# MERGED: Each worker thread fills a pinned buffer of its own and then borrows one of a few streams for its
# MERGED: upload, work and download. So those overlap with each other, with decoding and with writing, and
# MERGED: the device holds only as many chunks as there are streams.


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
    takes_excerpts = True

    def __init__(self, device: torch.device, backend: str) -> None:
        self.device, self._device, self._on_gpu = describe(device), device, device.type == "cuda"
        self._engines = CheckedEngines(device, backend, self._probe)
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
        return allocate_pinned(size, self._device) if self._on_gpu else aligned_bytes(size)

    def compute(self, clips: Sequence[EngineInput], arena: Arena) -> list[FeatureMatrix]:
        # A thread starts on GPU 0, where any call of CUDA may open a context. -1 changes nothing.
        with blaming_device(self._device), torch.cuda.device(self._device if self._on_gpu else -1):
            return compute_batch(clips, arena, self._fill)

    def _fill(self, clips: Sequence[EngineInput], rows: FeatureMatrix) -> None:
        plan, at = clips[0].plan, ChunkCursor()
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

    def _probe(self, engine: TensorEngine, clips: Sequence[EngineInput]) -> FeatureMatrix:
        """The self-check's way, which is a batch's. A seam lies inside the second clip."""
        shape, at = (sum(clip.frames for clip in clips), clips[0].plan.columns), ChunkCursor()
        size = 4 * shape[0] * shape[1]
        rows = self._allocate(size)[:size].view(np.float32).reshape(shape)
        rows[:] = np.nan  # The memory may hold an earlier probe's right answer.
        while at.row < len(rows):
            chunk = next_chunk(clips, at, clips[0].frames * 3 // 2)
            self._run(engine, chunk, rows[at.row : chunk.after.row])
            at = chunk.after
        return rows

    def _run(self, engine: TensorEngine, chunk: DeviceChunk, rows: FeatureMatrix) -> None:
        on_host = self._staged(chunk)
        with self._stream():
            uploaded, pieces = (tensor.to(self._device, non_blocking=True) for tensor in on_host)
            numbers = torch.arange(chunk.rows, device=self._device)
            owners = torch.searchsorted(pieces[:, -1].contiguous(), numbers, right=True)
            features = engine(
                RaggedBatch(uploaded, pieces[:, : len(PieceColumn)].contiguous(), owners)
            )
            torch.from_numpy(rows).copy_(features, non_blocking=True)

    def _staged(self, chunk: DeviceChunk) -> tuple[torch.Tensor, torch.Tensor]:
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
