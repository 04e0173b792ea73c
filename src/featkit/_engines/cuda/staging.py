"""The back end that carries batches from host memory through a device and back.

A batch is cut into chunks of a bounded size, so that a long recording fits a small GPU, and the
bound falls when the GPU runs out of memory. For each chunk, a worker thread fills a pinned buffer
of its own and then borrows one of a few CUDA streams for the upload, the work and the download.
So those overlap with each other, with decoding and with writing, and the device holds only as many
chunks as there are streams.
"""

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

from featkit._engines.cuda.self_check import CheckedEngines, is_out_of_memory, summarise_error
from featkit._engines.dither import utterance_seed
from featkit._engines.plan import EngineInput, FeatureMatrix, Samples, compute_batch
from featkit._engines.torch_engine import PieceColumn, RaggedBatch, TensorEngine
from featkit._errors import JobError
from featkit._jit.arena import Arena, aligned_bytes

_log = logging.getLogger(__name__)

STREAMS = 3
BATCH_BYTES = 2**23
# The most samples, and the most values of features, in one chunk. A usual batch is one chunk.
CHUNK_VALUES = 2**23
# So many chunks must fit before a lowered bound on their size is raised again.
_FIRST_WAIT = 8
_LONGEST_WAIT = 1024


def describe_device(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


@contextlib.contextmanager
def reporting_device_errors(device: torch.device) -> Iterator[None]:
    """Turn torch's errors into a `JobError`, which --skip-bad never takes for a bad utterance."""
    try:
        yield
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        hint = "Free some of its memory" if is_out_of_memory(error) else "Check nvidia-smi"
        raise JobError(
            f"{device} failed: {summarise_error(error)}", f"{hint}, or use --device cpu."
        ) from error


class ChunkCursor(NamedTuple):
    """How far a batch has been cut into chunks."""

    input: int = 0
    frame: int = 0  # within that input
    row: int = 0  # of all inputs together


class DeviceChunk(NamedTuple):
    """As much of a batch as goes to the device at once."""

    parts: list[Samples]  # the samples of each piece
    table: NDArray[np.int64]  # for each piece, the PieceColumns and then the row at which it ends
    rows: int
    after: ChunkCursor


def next_chunk(inputs: Sequence[EngineInput], cursor: ChunkCursor, max_frames: int) -> DeviceChunk:
    """Up to `max_frames` frames from the cursor on. The inputs share a plan."""
    plan = inputs[0].plan
    parts: list[Samples] = []
    table = []
    samples_so_far = rows_so_far = 0
    index, frame = cursor.input, cursor.frame
    while index < len(inputs) and rows_so_far < max_frames:
        key, samples, _, frames, excerpt = inputs[index]
        frames_before, samples_before, count = excerpt or (0, 0, len(samples))
        stop = min(frames, frame + max_frames - rows_so_far)
        first_sample, stop_sample = plan.samples_of(frames_before + frame, frames_before + stop)
        part = samples[first_sample - samples_before : stop_sample - samples_before]
        sample_origin = samples_so_far - first_sample
        row_origin = rows_so_far - frame - frames_before
        seed = utterance_seed(plan.seed, key) if plan.dither else 0
        samples_so_far += len(part)
        rows_so_far += stop - frame
        parts.append(part)
        table.append((sample_origin, count, row_origin, seed, rows_so_far))
        index, frame = (index + 1, 0) if stop == frames else (index, stop)
    after = ChunkCursor(index, frame, cursor.row + rows_so_far)
    return DeviceChunk(parts, np.array(table, np.int64), rows_so_far, after)


class ChunkSize:
    """The bound on the values in a chunk, which all threads share.

    The bound falls when memory runs out. It doubles again after some chunks have fitted, since
    another program may have let go of its memory. Each rise that fails doubles that wait.
    """

    def __init__(self, largest: int) -> None:
        self.values = largest
        self._largest = largest
        self._chunks_fitted = 0
        self._wait = _FIRST_WAIT
        self._has_just_risen = False
        self._has_ever_fallen = False
        self._lock = threading.Lock()

    def lower(self, values: int) -> bool:
        """Lower the bound after a failure. Returns whether this is the first time."""
        with self._lock:
            if self._has_just_risen:
                self._wait = min(2 * self._wait, _LONGEST_WAIT)
            self.values = min(self.values, values)
            self._chunks_fitted = 0
            self._has_just_risen = False
            is_first = not self._has_ever_fallen
            self._has_ever_fallen = True
            return is_first

    def count_success(self) -> None:
        with self._lock:
            self._chunks_fitted += 1
            if self._chunks_fitted >= self._wait:
                if self._has_just_risen:
                    self._wait = _FIRST_WAIT
                self._has_just_risen = self.values < self._largest
                self.values = min(2 * self.values, self._largest)
                self._chunks_fitted = 0


class StagedBackend:
    """The `Backend` of the Triton and torch engines. `backend` is auto, triton or torch."""

    batch_bytes = BATCH_BYTES
    takes_excerpts = True

    def __init__(self, device: torch.device, backend: str) -> None:
        self.device = describe_device(device)
        self._device = device
        self._on_gpu = device.type == "cuda"
        self._engines = CheckedEngines(device, backend, self._run_probe)
        self._chunk_size = ChunkSize(CHUNK_VALUES)
        self._per_thread = threading.local()
        self._streams: queue.SimpleQueue[torch.cuda.Stream] = queue.SimpleQueue()
        if self._on_gpu:
            for _ in range(STREAMS):
                self._streams.put(torch.cuda.Stream(device))

    @property
    def name(self) -> str:
        return " and ".join(self._engines.names_used)

    def new_arena(self) -> Arena:
        return Arena(self._allocate)

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        return allocate_pinned(size, self._device) if self._on_gpu else aligned_bytes(size)

    def compute(self, inputs: Sequence[EngineInput], arena: Arena) -> list[FeatureMatrix]:
        # A thread starts on GPU 0, where any call of CUDA may open a context. -1 changes nothing.
        gpu = self._device if self._on_gpu else -1
        with reporting_device_errors(self._device), torch.cuda.device(gpu):
            return compute_batch(inputs, arena, self._fill)

    def _fill(self, inputs: Sequence[EngineInput], rows: FeatureMatrix) -> None:
        """Compute the rows a chunk at a time. A chunk that does not fit is halved and repeated."""
        plan = inputs[0].plan
        dtype = torch.int16 if inputs[0].samples.dtype == np.int16 else torch.float32
        values_per_frame = max(plan.shift, plan.columns)
        cursor = ChunkCursor()
        while cursor.row < len(rows):
            chunk = next_chunk(inputs, cursor, max(1, self._chunk_size.values // values_per_frame))
            try:
                self._run(self._engines.get(plan, dtype), chunk, rows[cursor.row : chunk.after.row])
            except RuntimeError as error:
                if not is_out_of_memory(error) or chunk.rows == 1:
                    raise
            else:
                self._chunk_size.count_success()
                cursor = chunk.after
                continue
            # Outside the handler, whose traceback keeps the failed attempt's tensors alive.
            if self._chunk_size.lower(chunk.rows // 2 * values_per_frame):
                _log.info("%s ran out of memory; going on with smaller batches", self._device)
            torch.cuda.empty_cache()

    def _run_probe(self, engine: TensorEngine, inputs: Sequence[EngineInput]) -> FeatureMatrix:
        """Run the self-check's probe as any batch is run, with a seam inside its second input."""
        frames = sum(each.frames for each in inputs)
        columns = inputs[0].plan.columns
        size = 4 * frames * columns
        rows = self._allocate(size)[:size].view(np.float32).reshape(frames, columns)
        rows[:] = np.nan  # The memory may hold an earlier probe's right answer.
        cursor = ChunkCursor()
        while cursor.row < len(rows):
            chunk = next_chunk(inputs, cursor, inputs[0].frames * 3 // 2)
            self._run(engine, chunk, rows[cursor.row : chunk.after.row])
            cursor = chunk.after
        return rows

    def _run(self, engine: TensorEngine, chunk: DeviceChunk, rows: FeatureMatrix) -> None:
        """Upload one chunk, compute it, and download its features into `rows`."""
        on_host = self._stage(chunk)
        with self._borrowed_stream():
            samples, table = (tensor.to(self._device, non_blocking=True) for tensor in on_host)
            row_numbers = torch.arange(chunk.rows, device=self._device)
            owners = torch.searchsorted(table[:, -1].contiguous(), row_numbers, right=True)
            pieces = table[:, : len(PieceColumn)].contiguous()
            features = engine(RaggedBatch(samples, pieces, owners))
            torch.from_numpy(rows).copy_(features, non_blocking=True)

    def _stage(self, chunk: DeviceChunk) -> tuple[torch.Tensor, torch.Tensor]:
        """Copy the chunk's samples and its table into this thread's buffer."""
        table_bytes = chunk.table.nbytes
        size = table_bytes + sum(part.nbytes for part in chunk.parts)
        if len(getattr(self._per_thread, "buffer", ())) < size:
            self._per_thread.buffer = self._allocate(size)
        buffer: NDArray[np.uint8] = self._per_thread.buffer
        table = buffer[:table_bytes].view(np.int64).reshape(chunk.table.shape)
        table[:] = chunk.table
        samples = buffer[table_bytes:size].view(chunk.parts[0].dtype)
        np.concatenate(chunk.parts, out=samples)
        return torch.from_numpy(samples), torch.from_numpy(table)

    @contextlib.contextmanager
    def _borrowed_stream(self) -> Iterator[None]:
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


# Pinned memory is host memory that a GPU copies from and to by itself. The system cannot page it
# out, so its total is bounded.
MAX_PINNED_BYTES = 2**31
# torch notes each copy that starts at a block's first byte, and calls CUDA about it when the block
# is freed. On a GPU that has failed, that aborts the process. Staging waits for its own copies and
# needs no such notes, so it leaves the start of each block unused.
_UNUSED_BYTES = 64

_pinned_bytes = 0
_pinned_lock = threading.RLock()  # The collector may free a block on a thread that holds the lock.


def allocate_pinned(size: int, device: torch.device) -> NDArray[np.uint8]:
    """At least `size` bytes. Where no more can be pinned they are plain, and slower to copy."""
    block_bytes = 1 << (size + _UNUSED_BYTES - 1).bit_length()  # as torch would round it
    if _add_pinned_bytes(block_bytes) <= MAX_PINNED_BYTES:
        try:
            with torch.cuda.device(device):  # Or it would open a context on GPU 0.
                tensor = torch.empty(block_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
                block = tensor.numpy()
        except RuntimeError:
            pass  # If the GPU is at fault, its next work will say so.
        else:
            # Every view keeps the block alive.
            weakref.finalize(block, _add_pinned_bytes, -block_bytes)
            return block[_UNUSED_BYTES:]
    _add_pinned_bytes(-block_bytes)
    return aligned_bytes(size)


def _add_pinned_bytes(change: int) -> int:
    """Change the count of pinned bytes, and return the new total."""
    global _pinned_bytes
    with _pinned_lock:
        _pinned_bytes += change
        return _pinned_bytes
