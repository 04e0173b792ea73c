"""The tables and the launch of the fused kernel."""

import contextlib
import math
import threading
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from featkit._engines.cuda.triton_kernel import DCT_ROWS, LARGEST_RADIX, RUN_TAPS, fbank_kernel
from featkit._engines.torch_engine import RaggedBatch, scale_of
from featkit._frontend.plan import Logarithm, SpectralPlan

WARPS = 4
_POINTS = 1024  # complex points in one program: 8 for each thread, which leaves registers to spare
_INTERPRETED_FRAMES = 256  # The interpreter's time goes by programs, not by their size.

_interpreter_lock = threading.Lock()


def is_interpreted() -> bool:
    return not isinstance(fbank_kernel, triton.JITFunction)


class TritonEngine:
    name = "triton"

    def __init__(self, plan: SpectralPlan, device: torch.device) -> None:
        self._plan, options = plan, plan.options
        half = plan.fft_length // 2
        width = triton.next_power_of_2(half)
        stages, radices = width.bit_length() - 1, _radices(half) if half < width else []
        order = np.arange(width, dtype=np.int32)  # Bin k is at order[k], and so is the reverse.
        if radices:
            sources, twiddles = _passes(radices, width)
        else:
            sources = order = order.reshape([2] * stages).T.ravel()
            twiddles = _cos_sin(np.arange(half // 2) / half)
        run_bins, run_weights, filter_runs = _runs(plan)
        nyquist_weights = np.zeros(len(filter_runs), np.float32)
        nyquist_weights[: len(plan.filters)] = [x[half - at :].sum() for at, x in plan.filters]
        tables = {
            "window": np.pad(plan.window, (0, 2 * width - plan.length)).astype(np.float32),
            "twiddles": twiddles,
            "sources": sources,
            "partners": order[-order % half],
            "unpacking": _cos_sin(order / plan.fft_length),
            "nyquist_weights": nyquist_weights,
            "run_bins": order[run_bins],
            "run_weights": run_weights,
            "filter_runs": filter_runs,
            "dct": _padded_dct(plan, len(filter_runs)),
        }
        self._frames = _INTERPRETED_FRAMES if is_interpreted() else max(1, _POINTS // width)
        self._fixed = {
            name: torch.tensor(table, device=device) for name, table in tables.items()
        } | {
            "shift": plan.shift,
            "first_sample": plan.first_sample,
            "dither_amount": options.dither,
            "emphasis_rest": 1.0 - plan.preemphasis,
            "energy_floor": plan.energy_floor,
            "power_offset": options.power_offset,
            **{f"log_{name}": value for name, value in (plan.log or Logarithm())._asdict().items()},
            "EDGES": plan.edges,
            "PASSES": len(radices),
            "RADICES": sum(radix << 3 * stage for stage, radix in enumerate(radices)),
            "NYQUIST": bool(nyquist_weights.any()),
            "EMPHASIS": plan.preemphasis > 0,
            "FRAMES": self._frames,
            "LENGTH": plan.length,
            "STAGES": stages,
            "RUNS": len(run_bins),
            "BINS": filter_runs.shape[0],
            "FILTER_RUNS": filter_runs.shape[1],
            "MEL_BINS": len(plan.filters),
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

    def arguments(self, batch: RaggedBatch) -> dict[str, Any]:
        rows = len(batch.owners)
        result = batch.samples.new_empty((rows, self._plan.columns), dtype=torch.float32)
        varying = {"result": result, "rows": rows, "scale": scale_of(batch.samples, self._plan)}
        return self._fixed | batch._asdict() | varying

    def __call__(self, batch: RaggedBatch) -> Tensor:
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


def _radices(points: int) -> list[int]:
    radix = next(x for x in (4, *range(LARGEST_RADIX, 0, -1)) if points % x == 0)
    return [radix, *_radices(points // radix)] if points > 1 else []


def _passes(radices: list[int], width: int) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """For each pass, term and new point: the old point, and the cosine and sine that turn it."""
    points, size = math.prod(radices), 1
    new, constraints = np.arange(width) % points, np.arange(LARGEST_RADIX)[:, None]
    sources, twiddles = [], []
    for radix in radices:
        group, frequency = np.divmod(new, size * radix)
        sources.append((group * size + new % size + constraints * (points // radix)) % points)
        size *= radix
        twiddles.append(_cos_sin(constraints * frequency / size).swapaxes(0, 1))
    return np.array(sources, np.int32), np.ascontiguousarray(twiddles)


def _padded_dct(plan: SpectralPlan, bins: int) -> NDArray[np.float32]:
    dct = np.zeros((1, 1)) if plan.dct is None else plan.dct
    return np.pad(dct, ((0, -len(dct) % DCT_ROWS), (0, bins - dct.shape[1]))).astype(np.float32)


def _runs(plan: SpectralPlan) -> tuple[NDArray[np.int32], NDArray[np.float32], NDArray[np.int32]]:
    """Each run's bins and weights, and each filter's runs, all padded to powers of two.

    Filters differ tenfold in width, so padding each to the widest would be mostly zeros.
    Run 0 has no weight, and pads the filters. The bin at Nyquist is in no run.
    """
    filters = [(first, own[: plan.fft_length // 2 - first]) for first, own in plan.filters]
    counts = [triton.cdiv(len(own), RUN_TAPS) for _, own in filters]
    bins = np.zeros((triton.next_power_of_2(1 + sum(counts)), RUN_TAPS), np.int32)
    weights = np.zeros(bins.shape, np.float32)
    shape = triton.next_power_of_2(len(counts)), triton.next_power_of_2(max(1, *counts))
    filter_runs, run = np.zeros(shape, np.int32), 1
    for row, ((first, own), count) in enumerate(zip(filters, counts, strict=True)):
        taps = slice(run * RUN_TAPS, run * RUN_TAPS + len(own))
        bins.ravel()[taps], weights.ravel()[taps] = first + np.arange(len(own)), own
        filter_runs[row, :count] = run + np.arange(count)
        run += count
    return bins, weights, filter_runs
