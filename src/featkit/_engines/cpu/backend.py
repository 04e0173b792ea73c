"""Run clips through the compiled kernel."""

import functools
import threading
from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from featkit._engines.cpu.layout import (
    CEPSTRA,
    HEAD,
    FrameKernelShape,
    InputColumn,
    PlanEntry,
    PlanFactor,
    ScratchRegion,
)
from featkit._engines.dither import utterance_seed
from featkit._engines.plan import compute_batch
from featkit._frontend.options import INT16_SCALE
from featkit._frontend.plan import EngineInput, FeatureMatrix, SpectralPlan
from featkit._jit import loader
from featkit._jit.arena import Arena, address_of, aligned_bytes
from featkit._jit.target import QUAD, current_target
from featkit._rows import BLOCK_BYTES, Array

_INT16 = np.dtype(np.int16)
_JOB_COLUMNS = len(InputColumn)
_SPARE_SAMPLES = 2**14
_per_thread = threading.local()


class CpuBackend:
    name = "cpu"
    device = "cpu"
    batch_bytes = BLOCK_BYTES
    takes_excerpts = True

    def new_arena(self) -> Arena:
        return Arena()

    def compute(self, clips: Sequence[EngineInput], arena: Arena) -> list[FeatureMatrix]:
        return compute_batch(clips, arena, fill)


def features(clip: EngineInput) -> FeatureMatrix:
    fill([clip], rows := np.empty((clip.frames, clip.plan.columns), np.float32))
    return rows


def fill(clips: Sequence[EngineInput], rows: FeatureMatrix) -> None:
    options, jobs, width = clips[0].plan.options, list[int](), clips[0].samples.itemsize
    place, row_bytes = address_of(rows), 4 * clips[0].plan.columns
    end = place + rows.nbytes
    for key, samples, _, frames, window in clips:
        seed = utterance_seed(options.seed, key) if options.dither else 0
        before, origin, count = window or (0, 0, len(samples))
        start = address_of(samples) - origin * width
        jobs += start, count, before, before + frames, place - before * row_bytes, seed
        place += frames * row_bytes
    assert place == end
    _prepare(clips[0].plan, clips[0].samples.dtype == _INT16).run(array("q", jobs))


def compute_stacked(
    plan: SpectralPlan,
    keys: Sequence[str],
    addresses: Array,
    counts: Array,
    frames: Array,
    arena: Arena,
) -> FeatureMatrix:
    """As `fill`, of whole int16 utterances that are given as columns."""
    ends, options = frames.cumsum(), plan.options
    rows = arena.take(4 * int(ends[-1]) * plan.columns).view(np.float32).reshape(-1, plan.columns)
    jobs = np.zeros((len(keys), len(InputColumn)), np.int64)
    jobs[:, InputColumn.SAMPLES], jobs[:, InputColumn.COUNT], jobs[:, InputColumn.STOP_FRAME] = (
        addresses,
        counts,
        frames,
    )
    jobs[:, InputColumn.RESULT] = address_of(rows) + (ends - frames) * 4 * plan.columns
    jobs[:, InputColumn.SEED] = (
        [utterance_seed(options.seed, key) for key in keys] if options.dither else 0
    )
    _prepare(plan, True).run(array("q", jobs.tobytes()))
    return rows


class FrameFlow:
    """The frames of a stream of float32 samples. A piece is so short that Python's share of the
    time counts, so the buffer and the kernel's job are kept from one to the next."""

    def __init__(self, key: str, plan: SpectralPlan) -> None:
        self._plan, self._run = plan, _prepare(plan, False).run
        self._buffer, self._address = np.empty(0, np.float32), 0
        self._origin = self._count = self._done = 0  # The first is the buffer's, in all samples.
        self._job = array("q", [0] * len(InputColumn))
        self._job[InputColumn.SEED] = utterance_seed(plan.options.seed, key)

    def push(self, rows: Array, is_last: bool) -> Array:
        plan, first, count = self._plan, self._done, self._count + len(rows)
        if count - self._origin > len(self._buffer):
            self._make_room(len(rows))
        self._buffer[self._count - self._origin : count - self._origin], self._count = rows, count
        stop = plan.frame_count(count)
        if not is_last:  # Only those that will read nothing from beyond the end.
            inside = (count - plan.first_sample - plan.length) // plan.shift + 1
            stop = max(first, min(stop, inside)) if count > -plan.first_sample else 0
        result, job, self._done = (
            np.empty((stop - first, plan.columns), np.float32),
            self._job,
            stop,
        )
        job[0], job[1], job[2], job[3] = self._address - 4 * self._origin, count, first, stop
        job[4] = address_of(result) - 4 * first * plan.columns
        self._run(job)
        return result

    def _make_room(self, more: int) -> None:
        origin = min(self._count, self._plan.samples_of(self._done, self._done)[0])
        kept = self._buffer[origin - self._origin : self._count - self._origin]
        self._buffer, self._origin = np.empty(len(kept) + more + _SPARE_SAMPLES, np.float32), origin
        self._buffer[: len(kept)], self._address = kept, address_of(self._buffer)


class _Prepared:
    """A kernel, and a plan in the form in which the kernel reads it."""

    def __init__(self, plan: SpectralPlan, int16: bool) -> None:
        options = plan.options
        shape = FrameKernelShape(
            length=plan.length,
            fft_length=plan.fft_length,
            mel_bins=len(plan.filters),
            int16=int16,
            dither=options.dither > 0,
            energy=("raw" if options.raw_energy else "windowed") if options.use_energy else "none",
            power=options.use_power,
            log=plan.log,
            cepstra=0 if plan.dct is None else len(plan.dct),
            edges=plan.edges,
            power_offset=options.power_offset,
            paired=options.framing != "kaldi",
            is_unprocessed=not (plan.preemphasis or options.remove_dc_offset),
            gains=plan.gains,
        )
        target = current_target()
        self._kernel = loader.load("featkit._engines.cpu.kernel", shape, 4, target)
        self._scratch_bytes = (HEAD + len(ScratchRegion) * shape.region) * 4 * target.lanes

        # The samples are never scaled: the window and the other factors are.
        scale = options.sample_scale / shape.unit / (INT16_SCALE if int16 else 1)
        factors = {
            PlanFactor.PREEMPHASIS: plan.preemphasis,
            PlanFactor.REMOVE_DC: options.remove_dc_offset,
            PlanFactor.DITHER: options.dither / scale,
            PlanFactor.ENERGY_SCALE: scale**2 if options.raw_energy else 1,
            PlanFactor.ENERGY_FLOOR: plan.energy_floor,
        }
        window = np.zeros(plan.fft_length, np.float32)
        window[: plan.length] = plan.window * scale
        spans, weights = _interleave_filters(plan)
        self._arrays: dict[PlanEntry, NDArray[np.generic]] = {
            PlanEntry.FACTORS: np.array([factors[name] for name in PlanFactor], np.float32),
            PlanEntry.WINDOW: window,
            PlanEntry.MEL_SPANS: spans,
            PlanEntry.MEL_WEIGHTS: weights,
            PlanEntry.DCT: _interleave_dct(plan),
        }
        settings = {
            PlanEntry.SHIFT: plan.shift,
            PlanEntry.FIRST_SAMPLE: plan.first_sample,
            PlanEntry.ROW_BYTES: 4 * plan.columns,
            PlanEntry.MEL_COLUMN: plan.mel_column,
            PlanEntry.ENERGY_COLUMN: plan.energy_column,
        } | {name: address_of(table) for name, table in self._arrays.items()}
        self._settings = array("q", [settings[name] for name in PlanEntry])

    def run(self, jobs: "array[int]") -> None:
        settings = self._settings.buffer_info()[0]
        table, entries = jobs.buffer_info()
        self._kernel(settings, _scratch(self._scratch_bytes), table, entries // _JOB_COLUMNS)


_prepare = functools.lru_cache(maxsize=256)(_Prepared)


def _scratch(size: int) -> int:
    if len(getattr(_per_thread, "scratch", ())) < size:
        _per_thread.scratch = aligned_bytes(size)
        _per_thread.address = address_of(_per_thread.scratch)
    return int(_per_thread.address)


def _interleave_filters(plan: SpectralPlan) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """The MEL_SPANS and MEL_WEIGHTS tables. The filters of a group are padded to one length."""
    spans, blocks = [], [np.empty((0, QUAD), np.float32)]
    for first in range(0, len(plan.filters), QUAD):
        group = plan.filters[first : first + QUAD]
        taps = max(len(filter.weights) for filter in group)
        starts, block = [0] * QUAD, np.zeros((taps, QUAD), np.float32)
        for i, (first_bin, weights) in enumerate(group):
            starts[i] = min(first_bin, plan.fft_length // 2 + 1 - taps)  # Stay in the spectrum.
            block[first_bin - starts[i] :, i][: len(weights)] = weights
        spans.append([taps, *starts])
        blocks.append(block)
    return np.array(spans, np.int64), np.concatenate(blocks)


def _interleave_dct(plan: SpectralPlan) -> NDArray[np.float32]:
    if plan.dct is None:
        return np.empty(0, np.float32)
    cepstra, bins = plan.dct.shape
    lower = np.pad(plan.dct[:, : -(-bins // 2)], ((0, -cepstra % CEPSTRA), (0, 0)))
    lower[:, bins // 2 :] /= 2  # A middle bin is its own mirror image, and is added to itself.
    groups = lower.reshape(-1, CEPSTRA, lower.shape[1])
    return np.ascontiguousarray(groups.transpose(0, 2, 1), np.float32)
