"""The tables and the launch of the fused kernel."""

import contextlib
import threading
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from featkit._features.gpu.ragged import Ragged
from featkit._features.gpu.triton_kernel import DCT_ROWS, RUN_TAPS, fbank_kernel
from featkit._features.plan import Plan

WARPS = 4
_POINTS = 1024  # complex points in one program: 8 for each thread, which leaves registers to spare
_INTERPRETED_FRAMES = 256  # The interpreter's time goes by programs, not by their size.

_interpreter_lock = threading.Lock()


def is_interpreted() -> bool:
    return not isinstance(fbank_kernel, triton.JITFunction)


class TritonEngine:
    name = "triton"

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._plan, options = plan, plan.options
        half = plan.fft_length // 2
        stages = half.bit_length() - 1
        # Bit reversal is its own inverse: bin k is at place order[k], and place j has bin order[j].
        order = np.arange(half, dtype=np.int32).reshape([2] * stages).T.ravel()
        run_bins, run_weights, filter_runs = _runs(plan)
        tables = {
            "window": np.pad(plan.window, (0, plan.fft_length - plan.length)).astype(np.float32),
            "twiddles": _cos_sin(np.arange(half // 2) / half),
            "partners": order[-order % half],
            "unpacking": _cos_sin(order / plan.fft_length),
            "run_bins": order[run_bins],
            "run_weights": run_weights,
            "filter_runs": filter_runs,
            "dct": _padded_dct(plan, len(filter_runs)),
        }
        self._frames = _INTERPRETED_FRAMES if is_interpreted() else max(1, _POINTS // half)
        self._fixed = {
            name: torch.tensor(table, device=device) for name, table in tables.items()
        } | {
            "shift": plan.shift,
            "first_sample": plan.first_sample,
            "dither_amount": options.dither,
            "emphasis_rest": 1 - options.preemphasis_coefficient,
            "energy_floor": plan.energy_floor,
            "FRAMES": self._frames,
            "LENGTH": plan.length,
            "STAGES": stages,
            "RUNS": len(run_bins),
            "BINS": filter_runs.shape[0],
            "FILTER_RUNS": filter_runs.shape[1],
            "MEL_BINS": options.num_mel_bins,
            "CEPSTRA": 0 if plan.dct is None else len(plan.dct),
            "MEL_COLUMN": plan.mel_column,
            "ENERGY_COLUMN": plan.energy_column,
            "ENERGY": int(options.use_energy),
            "RAW_ENERGY": options.raw_energy,
            "DITHER": options.dither > 0,
            "REMOVE_DC": options.remove_dc_offset,
            "POWER": options.use_power,
            "LOG": options.use_log_fbank,
        }

    def arguments(self, batch: Ragged) -> dict[str, Any]:
        rows = len(batch.owners)
        result = batch.samples.new_empty((rows, self._plan.columns), dtype=torch.float32)
        varying = {"result": result, "rows": rows, "scale": batch.scale(self._plan)}
        return self._fixed | batch._asdict() | varying

    def __call__(self, batch: Ragged) -> Tensor:
        arguments = self.arguments(batch)
        grid = (triton.cdiv(len(batch.owners), self._frames),)
        with contextlib.ExitStack() as stack:
            if is_interpreted():
                stack.enter_context(_interpreter_lock)  # It keeps its state in globals.
            if batch.samples.is_cuda:
                stack.enter_context(torch.cuda.device(batch.samples.device))
            fbank_kernel[grid](**arguments, num_warps=WARPS)
        result: Tensor = arguments["result"]
        return result


def _cos_sin(turns: NDArray[np.floating[Any]]) -> NDArray[np.float32]:
    return np.array([np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)], np.float32)


def _padded_dct(plan: Plan, bins: int) -> NDArray[np.float32]:
    dct = np.zeros((1, 1)) if plan.dct is None else plan.dct
    return np.pad(dct, ((0, -len(dct) % DCT_ROWS), (0, bins - dct.shape[1]))).astype(np.float32)


def _runs(plan: Plan) -> tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.int32]]:
    """Each run's bins and weights, and each filter's runs, all padded to powers of two.

    Filters differ tenfold in width, so padding each to the widest would be mostly zeros.
    Run 0 has no weight, and pads the filters.
    """
    counts = [triton.cdiv(len(filter.weights), RUN_TAPS) for filter in plan.filters]
    bins = np.zeros((triton.next_power_of_2(1 + sum(counts)), RUN_TAPS), np.int32)
    weights = np.zeros(bins.shape, np.float32)
    shape = triton.next_power_of_2(len(counts)), triton.next_power_of_2(max(1, *counts))
    filter_runs, run = np.zeros(shape, np.int32), 1
    for row, ((first, own), count) in enumerate(zip(plan.filters, counts, strict=True)):
        taps = slice(run * RUN_TAPS, run * RUN_TAPS + len(own))
        bins.ravel()[taps], weights.ravel()[taps] = first + np.arange(len(own)), own
        filter_runs[row, :count] = run + np.arange(count)
        run += count
    return bins, weights, filter_runs
