"""Run a plan through the CPU kernel: for a batch, for one utterance, or for a stream.

Every function here builds the input table that `layout` describes, and makes one native call,
which runs without the GIL.
"""

import functools
import threading
from array import array
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from featkit._engines.constants import INT16_SCALE
from featkit._engines.cpu.layout import (
    CEPSTRA_AT_ONCE,
    LANE_TABLE_VECTORS,
    FrameKernelShape,
    InputColumn,
    PlanEntry,
    PlanFactor,
    ScratchRegion,
)
from featkit._engines.dither import utterance_seed
from featkit._engines.plan import EngineInput, FeatureMatrix, Plan, compute_batch
from featkit._jit import loader
from featkit._jit.arena import Arena, address_of, aligned_bytes
from featkit._jit.target import QUAD, current_target
from featkit._rows import BLOCK_BYTES, Array

_INT16 = np.dtype(np.int16)
_INPUT_COLUMNS = len(InputColumn)
_SPARE_STREAM_SAMPLES = 2**14  # A stream's buffer is replaced about once in so many samples.
_per_thread = threading.local()


class CpuBackend:
    """The `Backend` of `--backend cpu`."""

    name = "cpu"
    device = "cpu"
    batch_bytes = BLOCK_BYTES
    takes_excerpts = True

    def new_arena(self) -> Arena:
        return Arena()

    def compute(self, inputs: Sequence[EngineInput], arena: Arena) -> list[FeatureMatrix]:
        return compute_batch(inputs, arena, fill)


def features(audio: EngineInput) -> FeatureMatrix:
    """The features of one input, in a new array."""
    rows = np.empty((audio.frames, audio.plan.columns), np.float32)
    fill([audio], rows)
    return rows


def fill(inputs: Sequence[EngineInput], rows: FeatureMatrix) -> None:
    """Fill contiguous `rows` with the frames of inputs that share a plan and a sample type."""
    plan = inputs[0].plan
    dtype = inputs[0].samples.dtype
    row_bytes = 4 * plan.columns
    next_row = address_of(rows)
    end = next_row + rows.nbytes
    table: list[int] = []
    for key, samples, _, frames, excerpt in inputs:
        first_frame, first_sample, count = excerpt or (0, 0, len(samples))
        table += (  # in the order of InputColumn
            address_of(samples) - first_sample * dtype.itemsize,
            count,
            first_frame,
            first_frame + frames,
            next_row - first_frame * row_bytes,
            utterance_seed(plan.seed, key) if plan.dither else 0,
        )
        next_row += frames * row_bytes
    assert next_row == end
    _prepare(plan, dtype == _INT16).run(array("q", table))


def compute_stacked(
    plan: Plan, keys: Sequence[str], addresses: Array, counts: Array, frames: Array, arena: Arena
) -> FeatureMatrix:
    """The frames of many whole int16 utterances as one matrix, with no Python object for each.

    Utterance i has `counts[i]` samples at `addresses[i]`, which give `frames[i]` frames.
    """
    row_bytes = 4 * plan.columns
    stops = frames.cumsum()
    rows = arena.take(int(stops[-1]) * row_bytes).view(np.float32).reshape(-1, plan.columns)
    table = np.zeros((len(keys), _INPUT_COLUMNS), np.int64)
    table[:, InputColumn.SAMPLES] = addresses
    table[:, InputColumn.COUNT] = counts
    table[:, InputColumn.STOP_FRAME] = frames
    table[:, InputColumn.RESULT] = address_of(rows) + (stops - frames) * row_bytes
    if plan.dither:
        table[:, InputColumn.SEED] = [utterance_seed(plan.seed, key) for key in keys]
    _prepare(plan, True).run(array("q", table.tobytes()))
    return rows


class FrameFlow:
    """The stage of a stream that turns float32 samples into frames.

    A piece of a stream is so short that Python's share of the time counts. So the buffer and the
    kernel's input table are kept from one piece to the next.
    """

    def __init__(self, key: str, plan: Plan) -> None:
        self._plan = plan
        self._run = _prepare(plan, False).run
        self._buffer = np.empty(0, np.float32)
        self._buffer_address = 0
        self._buffer_start = 0  # the number of the buffer's first sample in the stream
        self._samples_taken = 0
        self._frames_given = 0
        self._table = array("q", [0] * _INPUT_COLUMNS)
        self._table[InputColumn.SEED] = utterance_seed(plan.seed, key)

    def push(self, rows: Array, is_last: bool) -> Array:
        """Take the next samples, and give the frames that they complete."""
        plan = self._plan
        count = self._samples_taken + len(rows)
        if count - self._buffer_start > len(self._buffer):
            self._make_room(len(rows))
        self._buffer[self._samples_taken - self._buffer_start : count - self._buffer_start] = rows
        self._samples_taken = count

        first, stop = self._frames_given, plan.frame_count(count)
        if not is_last:  # Give only the frames that read nothing from beyond the present end.
            inside = (count - plan.first_sample - plan.length) // plan.shift + 1
            stop = max(first, min(stop, inside)) if count > -plan.first_sample else 0
        self._frames_given = stop

        result = np.empty((stop - first, plan.columns), np.float32)
        table = self._table  # Numbers index it faster than the members of InputColumn do.
        table[0] = self._buffer_address - 4 * self._buffer_start  # SAMPLES
        table[1] = count  # COUNT
        table[2] = first  # FIRST_FRAME
        table[3] = stop  # STOP_FRAME
        table[4] = address_of(result) - 4 * first * plan.columns  # RESULT
        self._run(table)
        return result

    def _make_room(self, new_samples: int) -> None:
        """Move to a new buffer, with only those samples that later frames will read."""
        first_needed, _ = self._plan.samples_of(self._frames_given, self._frames_given)
        start = min(self._samples_taken, first_needed)
        kept = self._buffer[start - self._buffer_start : self._samples_taken - self._buffer_start]
        self._buffer = np.empty(len(kept) + new_samples + _SPARE_STREAM_SAMPLES, np.float32)
        self._buffer[: len(kept)] = kept
        self._buffer_start = start
        self._buffer_address = address_of(self._buffer)


class _PreparedPlan:
    """The kernel for a plan and a sample type, and the plan table that the kernel reads."""

    def __init__(self, plan: Plan, int16: bool) -> None:
        shape = _kernel_shape(plan, int16)
        target = current_target()
        self._kernel = loader.load("featkit._engines.cpu.kernel", shape, 4, target)
        scratch_vectors = LANE_TABLE_VECTORS + len(ScratchRegion) * shape.region_vectors
        self._scratch_bytes = scratch_vectors * 4 * target.lanes

        # The samples are never scaled: the window and the other factors are.
        scale = plan.sample_scale / shape.sample_unit / (INT16_SCALE if int16 else 1)
        factors = {
            PlanFactor.PREEMPHASIS: plan.preemphasis,
            PlanFactor.REMOVE_DC: plan.remove_dc_offset,
            PlanFactor.DITHER: plan.dither / scale,
            PlanFactor.ENERGY_SCALE: scale**2 if plan.raw_energy else 1,
            PlanFactor.ENERGY_FLOOR: plan.energy_floor,
        }
        window = np.zeros(plan.fft_length, np.float32)
        window[: plan.length] = plan.window * scale
        spans, weights = _interleave_filters(plan)
        # The plan table holds only the addresses of these, so they are kept alive here.
        self._arrays: dict[PlanEntry, NDArray[np.generic]] = {
            PlanEntry.FACTORS: np.array([factors[name] for name in PlanFactor], np.float32),
            PlanEntry.WINDOW: window,
            PlanEntry.MEL_SPANS: spans,
            PlanEntry.MEL_WEIGHTS: weights,
            PlanEntry.DCT: _interleave_dct(plan),
        }
        entries = {
            PlanEntry.SHIFT: plan.shift,
            PlanEntry.FIRST_SAMPLE: plan.first_sample,
            PlanEntry.ROW_BYTES: 4 * plan.columns,
            PlanEntry.MEL_COLUMN: plan.mel_column,
            PlanEntry.ENERGY_COLUMN: plan.energy_column,
        }
        entries |= {name: address_of(values) for name, values in self._arrays.items()}
        self._plan_table = array("q", [entries[name] for name in PlanEntry])
        self._plan_address, _ = self._plan_table.buffer_info()

    def run(self, input_table: "array[int]") -> None:
        address, entries = input_table.buffer_info()
        scratch = _scratch(self._scratch_bytes)
        self._kernel(self._plan_address, scratch, address, entries // _INPUT_COLUMNS)


_prepare = functools.lru_cache(maxsize=256)(_PreparedPlan)


def _kernel_shape(plan: Plan, int16: bool) -> FrameKernelShape:
    energy: Literal["none", "raw", "windowed"] = "none"
    if plan.use_energy:
        energy = "raw" if plan.raw_energy else "windowed"
    return FrameKernelShape(
        length=plan.length,
        fft_length=plan.fft_length,
        mel_bins=len(plan.filters),
        int16=int16,
        dither=plan.dither > 0,
        energy=energy,
        power=plan.use_power,
        log=plan.log,
        cepstra=0 if plan.dct is None else len(plan.dct),
        edges=plan.edges,
        power_offset=plan.power_offset,
        paired=not plan.has_kaldi_framing,
        is_unprocessed=not (plan.preemphasis or plan.remove_dc_offset),
        gains=plan.gains,
    )


def _scratch(size: int) -> int:
    """The address of this thread's scratch memory, which grows to at least `size` bytes."""
    if len(getattr(_per_thread, "scratch", ())) < size:
        _per_thread.scratch = aligned_bytes(size)
        _per_thread.address = address_of(_per_thread.scratch)
    return int(_per_thread.address)


def _interleave_filters(plan: Plan) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """The MEL_SPANS and MEL_WEIGHTS tables. The filters of a group are padded to one length."""
    spans = []
    blocks = [np.empty((0, QUAD), np.float32)]
    bins = plan.fft_length // 2 + 1
    for first in range(0, len(plan.filters), QUAD):
        group = plan.filters[first : first + QUAD]
        taps = max(len(member.weights) for member in group)
        starts = [0] * QUAD
        block = np.zeros((taps, QUAD), np.float32)
        for i, (first_bin, weights) in enumerate(group):
            starts[i] = min(first_bin, bins - taps)  # The padding must stay inside the spectrum.
            leading_zeros = first_bin - starts[i]
            block[leading_zeros : leading_zeros + len(weights), i] = weights
        spans.append([taps, *starts])
        blocks.append(block)
    return np.array(spans, np.int64), np.concatenate(blocks)


def _interleave_dct(plan: Plan) -> NDArray[np.float32]:
    """The DCT table. The kernel folds the bins about their middle, so it has only half of them."""
    if plan.dct is None:
        return np.empty(0, np.float32)
    cepstra, bins = plan.dct.shape
    half = -(-bins // 2)
    lower = np.pad(plan.dct[:, :half], ((0, -cepstra % CEPSTRA_AT_ONCE), (0, 0)))
    lower[:, bins // 2 :] /= 2  # A middle bin is its own mirror image, and is added to itself.
    groups = lower.reshape(-1, CEPSTRA_AT_ONCE, half)
    return np.ascontiguousarray(groups.transpose(0, 2, 1), np.float32)
