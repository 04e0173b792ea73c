"""No engine computes users' features before it has got a probe signal right."""

import functools
import importlib
import logging
import os
import sys
import threading
from collections.abc import Callable

import numpy as np
import torch

from featkit._engines.compare import describe_disagreement
from featkit._engines.cpu import backend as cpu
from featkit._engines.torch_engine import TensorEngine, TorchEngine
from featkit._errors import JobError
from featkit._frontend.options import INT16_SCALE
from featkit._frontend.plan import EngineInput, FeatureMatrix, SpectralPlan

_log = logging.getLogger(__name__)

# Even, and with no prime factor above 7.
TRITON_FFT_LENGTHS = {size for size in range(128, 2049, 2) if 210**11 % size == 0}
TRITON_MEL_BINS = 256
_PROBE_FRAMES = 19


def is_out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "ALLOC_FAILED", "can't allocate memory")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def self_check(
    plan: SpectralPlan, dtype: torch.dtype, compute: Callable[[list[EngineInput]], FeatureMatrix]
) -> str:
    """How `compute` differs from the CPU kernel on two clips of a sweep over noise, or nothing."""
    count = plan.fft_length + plan.shift * plan.options.drop_last_frame
    count += min(_PROBE_FRAMES * plan.shift, max(plan.shift, 2**20))
    sweep = 3000 * np.sin(np.pi / 2 * np.arange(count) ** 2 / count) + 500
    loud = sweep + np.random.default_rng(0).normal(0, 2000, count)
    signals = np.array([loud, loud[::-1] / 100])
    rows = (
        signals.astype(np.int16) if dtype == torch.int16 else (signals / INT16_SCALE).astype("f4")
    )
    frames = plan.frame_count(count)
    clips = [EngineInput(f"probe{i}", row, plan, frames) for i, row in enumerate(rows)]
    trusted = np.empty((2 * frames, plan.columns), np.float32)
    cpu.fill(clips, trusted)
    return describe_disagreement(compute(clips), trusted, plan)


class CheckedEngines:
    """The checked engines of one device. `backend` is auto, triton or torch.

    `route` takes the probe through an engine by the way that users' samples will go.
    """

    def __init__(
        self,
        device: torch.device,
        backend: str,
        route: Callable[[TensorEngine, list[EngineInput]], FeatureMatrix],
    ) -> None:
        self.device, self._route = device, route
        self.used: dict[str, None] = {}
        self._asked_for_triton = backend == "triton"
        self._try_triton = self._asked_for_triton or (backend == "auto" and device.type == "cuda")
        self._lock = threading.Lock()
        self._checked = functools.lru_cache(maxsize=256)(self._build)

    def get(self, plan: SpectralPlan, dtype: torch.dtype) -> TensorEngine:
        with self._lock:
            return self._checked(plan, dtype)

    def _build(self, plan: SpectralPlan, dtype: torch.dtype) -> TensorEngine:
        # Tables made in inference mode could never take part in a backward pass.
        with torch.inference_mode(False):
            engine = self._triton(plan, dtype) or self._torch(plan, dtype)
        self.used[engine.name] = None
        return engine

    def _triton(self, plan: SpectralPlan, dtype: torch.dtype) -> TensorEngine | None:
        if not self._try_triton:
            return None
        has_size = (
            plan.fft_length in TRITON_FFT_LENGTHS and 0 < len(plan.filters) <= TRITON_MEL_BINS
        )
        if plan.gains or not has_size:
            if self._asked_for_triton and "torch" not in self.used:
                sizes = f"an FFT of {plan.fft_length} points with {len(plan.filters)} mel bins"
                what = "linear prediction" if plan.gains else sizes
                _log.info("there is no Triton kernel for %s; the torch back end takes it", what)
            return None
        try:
            if self.device.type == "cpu" and "triton" not in sys.modules:
                os.environ.setdefault("TRITON_INTERPRET", "1")
            module = importlib.import_module("featkit._engines.cuda.triton_engine")
            engine: TensorEngine = module.TritonEngine(plan, self.device)
            if not (problem := self._probe(engine, plan, dtype)):
                return engine
        except Exception as error:  # A compiler, a driver or a missing gcc can raise anything.
            if is_out_of_memory(error):
                raise
            problem = first_line(error)
        _log.warning("Triton failed its self-check (%s); going on with the torch back end", problem)
        self._try_triton = False
        return None

    def _torch(self, plan: SpectralPlan, dtype: torch.dtype) -> TensorEngine:
        engine = TorchEngine(plan, self.device)
        # Tensors on the meta device have shapes but no values.
        if self.device.type != "meta" and (problem := self._probe(engine, plan, dtype)):
            raise failed_check("torch", self.device, problem)
        return engine

    def _probe(self, engine: TensorEngine, plan: SpectralPlan, dtype: torch.dtype) -> str:
        return self_check(plan, dtype, functools.partial(self._route, engine))


def failed_check(backend: str, device: torch.device, problem: str) -> JobError:
    return JobError(
        f"the {backend} back end failed its self-check on {device}: {problem}",
        "Check the driver and torch's version, or use --device cpu --backend cpu.",
    )
