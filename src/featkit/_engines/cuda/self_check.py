"""No engine on torch computes users' features before it has got a probe signal right.

Drivers, compilers and GPUs vary more than tests can cover. So each engine, for each plan and
sample type, is first compared with the CPU kernel. Triton's engine gives way to torch's if it
fails, and if torch's fails too the job does.
"""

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
from featkit._engines.constants import INT16_SCALE
from featkit._engines.cpu import backend as cpu
from featkit._engines.plan import EngineInput, FeatureMatrix, Plan
from featkit._engines.torch_engine import TensorEngine, TorchEngine
from featkit._errors import JobError

_log = logging.getLogger(__name__)

# The sizes that Triton's kernel takes. An FFT must be even, with no prime factor above 7.
TRITON_FFT_LENGTHS = {size for size in range(128, 2049, 2) if (2 * 3 * 5 * 7) ** 11 % size == 0}
TRITON_MEL_BINS = 256
_PROBE_FRAMES = 19


class CheckedEngines:
    """The engines of one device, built and checked when they are first needed.

    `backend` is auto, triton or torch. `run_probe` takes the probe through an engine by the same
    way that users' samples will go, so that the check covers that way too.
    """

    def __init__(
        self,
        device: torch.device,
        backend: str,
        run_probe: Callable[[TensorEngine, list[EngineInput]], FeatureMatrix],
    ) -> None:
        self.device = device
        self.names_used: list[str] = []
        self._run_probe = run_probe
        self._asked_for_triton = backend == "triton"
        self._try_triton = self._asked_for_triton or (backend == "auto" and device.type == "cuda")
        self._lock = threading.Lock()
        self._cached_build = functools.lru_cache(maxsize=256)(self._build)

    def get(self, plan: Plan, dtype: torch.dtype) -> TensorEngine:
        """The best engine that has passed its check for this plan and type of sample."""
        with self._lock:
            return self._cached_build(plan, dtype)

    def _build(self, plan: Plan, dtype: torch.dtype) -> TensorEngine:
        # Tables made in inference mode could never take part in a backward pass.
        with torch.inference_mode(False):
            engine = self._build_triton(plan, dtype) or self._build_torch(plan, dtype)
        if engine.name not in self.names_used:
            self.names_used.append(engine.name)
        return engine

    def _build_triton(self, plan: Plan, dtype: torch.dtype) -> TensorEngine | None:
        if not self._try_triton:
            return None
        if unsupported := _what_triton_lacks(plan):
            if self._asked_for_triton and "torch" not in self.names_used:
                _log.info(
                    "there is no Triton kernel for %s; the torch back end takes it", unsupported
                )
            return None
        try:
            if self.device.type == "cpu" and "triton" not in sys.modules:
                os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import.
            module = importlib.import_module("featkit._engines.cuda.triton_engine")
            engine: TensorEngine = module.TritonEngine(plan, self.device)
            problem = self._check(engine, plan, dtype)
            if not problem:
                return engine
        except Exception as error:  # A compiler, a driver or a missing gcc can raise anything.
            if is_out_of_memory(error):
                raise
            problem = summarise_error(error)
        _log.warning("Triton failed its self-check (%s); going on with the torch back end", problem)
        self._try_triton = False
        return None

    def _build_torch(self, plan: Plan, dtype: torch.dtype) -> TensorEngine:
        engine = TorchEngine(plan, self.device)
        if self.device.type == "meta":  # Its tensors have shapes but no values.
            return engine
        if problem := self._check(engine, plan, dtype):
            raise self_check_error("torch", self.device, problem)
        return engine

    def _check(self, engine: TensorEngine, plan: Plan, dtype: torch.dtype) -> str:
        return self_check(plan, dtype, functools.partial(self._run_probe, engine))


def _what_triton_lacks(plan: Plan) -> str:
    if plan.gains:
        return "linear prediction"
    if plan.fft_length in TRITON_FFT_LENGTHS and 0 < len(plan.filters) <= TRITON_MEL_BINS:
        return ""
    return f"an FFT of {plan.fft_length} points with {len(plan.filters)} mel bins"


def self_check(
    plan: Plan, dtype: torch.dtype, compute: Callable[[list[EngineInput]], FeatureMatrix]
) -> str:
    """How `compute` differs from the CPU kernel on the probe, or "" if it agrees.

    The probe is two utterances: a loud sweep over noise, and the same reversed and quiet.
    """
    count = plan.fft_length + plan.shift * plan.drops_last_frame
    count += min(_PROBE_FRAMES * plan.shift, max(plan.shift, 2**20))
    sweep = 3000 * np.sin(np.pi / 2 * np.arange(count) ** 2 / count) + 500
    loud = sweep + np.random.default_rng(0).normal(0, 2000, count)
    signals = np.array([loud, loud[::-1] / 100])
    if dtype == torch.int16:
        signals = signals.astype(np.int16)
    else:
        signals = (signals / INT16_SCALE).astype(np.float32)
    frames = plan.frame_count(count)
    inputs = [EngineInput(f"probe{i}", samples, plan, frames) for i, samples in enumerate(signals)]
    trusted = np.empty((2 * frames, plan.columns), np.float32)
    cpu.fill(inputs, trusted)
    return describe_disagreement(compute(inputs), trusted, plan)


def self_check_error(backend: str, device: torch.device, problem: str) -> JobError:
    return JobError(
        f"the {backend} back end failed its self-check on {device}: {problem}",
        "Check the driver and torch's version, or use --device cpu --backend cpu.",
    )


def is_out_of_memory(error: Exception) -> bool:
    """Whether torch, or one of CUDA's libraries, has run out of memory on any device."""
    signs = ("out of memory", "ALLOC_FAILED", "can't allocate memory")
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)


def summarise_error(error: Exception) -> str:
    """The error's type and first line. Those of CUDA and of compilers have many more."""
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first_line}"
