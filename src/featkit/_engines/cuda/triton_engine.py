"""The Triton engine: the tables that the fused kernel reads, and its launch.

`triton_kernel` explains the algorithm. The argument names here are those of `fbank_kernel`.
"""

import contextlib
import math
import threading

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from featkit._engines.cuda.triton_kernel import DCT_ROWS, LARGEST_RADIX, RUN_TAPS, fbank_kernel
from featkit._engines.plan import Logarithm, Plan
from featkit._engines.torch_engine import RaggedBatch, sample_factor
from featkit._rows import Array

WARPS = 4
# Complex points in one program: 8 for each thread, which leaves registers to spare.
_POINTS_PER_PROGRAM = 1024
_INTERPRETED_FRAMES = 256  # The interpreter's time goes by programs, not by their size.

_interpreter_lock = threading.Lock()


def is_interpreted() -> bool:
    """Whether Triton runs the kernel in Python on the CPU, as it does with TRITON_INTERPRET."""
    return not isinstance(fbank_kernel, triton.JITFunction)


class TritonEngine:
    """A `TensorEngine`, for the plans that `self_check` finds that the kernel can take."""

    name = "triton"

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan = plan
        points = plan.fft_length // 2  # Two real samples make one complex point.
        width = triton.next_power_of_2(points)  # Triton's blocks are powers of two.
        stages = width.bit_length() - 1
        radices = _choose_radices(points) if points < width else []

        # The FFT leaves bin k in column order[k]. That permutation is its own inverse.
        order = np.arange(width, dtype=np.int32)
        if radices:
            sources, twiddles = _stockham_tables(radices, width)
        else:
            order = order.reshape([2] * stages).T.ravel()  # Reverse the bits.
            sources = order  # This FFT does not read them.
            twiddles = _cos_sin(np.arange(points // 2) / points)

        run_bins, run_weights, filter_runs = _filter_tables(plan)
        padded_filters, runs_per_filter = filter_runs.shape
        nyquist_weights = np.zeros(padded_filters, np.float32)
        for row, (first_bin, weights) in enumerate(plan.filters):
            nyquist_weights[row] = weights[points - first_bin :].sum()

        tables = {
            "window": np.pad(plan.window, (0, 2 * width - plan.length)).astype(np.float32),
            "twiddles": twiddles,
            "sources": sources,
            "partners": order[-order % points],
            "unpacking": _cos_sin(order / plan.fft_length),
            "nyquist_weights": nyquist_weights,
            "run_bins": order[run_bins],
            "run_weights": run_weights,
            "filter_runs": filter_runs,
            "dct": _padded_dct(plan, padded_filters),
        }
        if is_interpreted():
            self._frames_per_program = _INTERPRETED_FRAMES
        else:
            self._frames_per_program = max(1, _POINTS_PER_PROGRAM // width)
        log = plan.log or Logarithm()
        self._fixed_arguments: dict[str, Tensor | float | str] = {
            **{name: torch.tensor(table, device=device) for name, table in tables.items()},
            "shift": plan.shift,
            "first_sample": plan.first_sample,
            "dither_amount": plan.dither,
            "emphasis_rest": 1.0 - plan.preemphasis,
            "energy_floor": plan.energy_floor,
            "power_offset": plan.power_offset,
            "log_offset": log.offset,
            "log_floor": log.floor,
            "log_scale": log.scale,
            "EDGES": plan.edges,
            "PASSES": len(radices),
            "RADICES": sum(radix << 3 * stage for stage, radix in enumerate(radices)),
            "NYQUIST": bool(nyquist_weights.any()),
            "EMPHASIS": plan.preemphasis > 0,
            "FRAMES": self._frames_per_program,
            "LENGTH": plan.length,
            "STAGES": stages,
            "RUNS": len(run_bins),
            "PADDED_FILTERS": padded_filters,
            "FILTER_RUNS": runs_per_filter,
            "MEL_BINS": len(plan.filters),
            "CEPSTRA": 0 if plan.dct is None else len(plan.dct),
            "MEL_COLUMN": plan.mel_column,
            "ENERGY_COLUMN": plan.energy_column,
            "ENERGY": int(plan.use_energy),
            "RAW_ENERGY": plan.raw_energy,
            "DITHER": plan.dither > 0,
            "REMOVE_DC": plan.remove_dc_offset,
            "POWER": plan.use_power,
            "LOG": plan.log is not None,
        }

    def __call__(self, batch: RaggedBatch) -> Tensor:
        rows = len(batch.owners)
        result = batch.samples.new_empty((rows, self._plan.columns), dtype=torch.float32)
        grid = (triton.cdiv(rows, self._frames_per_program),)
        with contextlib.ExitStack() as stack:
            if is_interpreted():
                stack.enter_context(_interpreter_lock)  # It keeps its state in globals.
            if batch.samples.is_cuda:
                stack.enter_context(torch.cuda.device(batch.samples.device))
            fbank_kernel[grid](
                **self._fixed_arguments,
                **batch._asdict(),
                result=result,
                rows=rows,
                scale=sample_factor(batch.samples, self._plan),
                num_warps=WARPS,
            )
        return result


def _cos_sin(turns: Array) -> NDArray[np.float32]:
    """The cosines of these angles, and then their sines, on a new first axis."""
    return np.array([np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)], np.float32)


def _choose_radices(points: int) -> list[int]:
    """The radix of each pass: 4 while it divides what is left, and then the largest that does."""
    radices = []
    while points > 1:
        radices.append(next(x for x in (4, *range(LARGEST_RADIX, 0, -1)) if points % x == 0))
        points //= radices[-1]
    return radices


def _stockham_tables(
    radices: list[int], width: int
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """For each pass, term and new point: the old point, and the cosine and sine that turn it."""
    points = math.prod(radices)
    new_points = np.arange(width) % points
    terms = np.arange(LARGEST_RADIX)[:, None]
    size = 1  # of the transforms so far
    sources, twiddles = [], []
    for radix in radices:
        group, frequency = np.divmod(new_points, size * radix)
        sources.append((group * size + new_points % size + terms * (points // radix)) % points)
        size *= radix
        twiddles.append(_cos_sin(terms * frequency / size).swapaxes(0, 1))
    return np.array(sources, np.int32), np.ascontiguousarray(twiddles)


def _filter_tables(plan: Plan) -> tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.int32]]:
    """Each run's bins and weights, and each filter's runs, all padded to powers of two.

    Filters differ tenfold in width, so padding each to the widest would be mostly zeros. Instead
    each is cut into runs of RUN_TAPS bins. Run 0 has no weight, and pads the filters. The bin at
    Nyquist is in no run.
    """
    nyquist_bin = plan.fft_length // 2
    filters = [(first, weights[: nyquist_bin - first]) for first, weights in plan.filters]
    run_counts = [triton.cdiv(len(weights), RUN_TAPS) for _, weights in filters]
    run_bins = np.zeros((triton.next_power_of_2(1 + sum(run_counts)), RUN_TAPS), np.int32)
    run_weights = np.zeros(run_bins.shape, np.float32)
    runs_per_filter = triton.next_power_of_2(max(1, *run_counts))
    filter_runs = np.zeros((triton.next_power_of_2(len(filters)), runs_per_filter), np.int32)
    next_run = 1
    for row, ((first_bin, weights), count) in enumerate(zip(filters, run_counts, strict=True)):
        taps = slice(next_run * RUN_TAPS, next_run * RUN_TAPS + len(weights))
        run_bins.ravel()[taps] = first_bin + np.arange(len(weights))
        run_weights.ravel()[taps] = weights
        filter_runs[row, :count] = next_run + np.arange(count)
        next_run += count
    return run_bins, run_weights, filter_runs


def _padded_dct(plan: Plan, padded_filters: int) -> NDArray[np.float32]:
    dct = np.zeros((1, 1)) if plan.dct is None else plan.dct
    cepstra, filters = dct.shape
    padding = (0, -cepstra % DCT_ROWS), (0, padded_filters - filters)
    return np.pad(dct, padding).astype(np.float32)
