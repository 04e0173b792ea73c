"""Open a back end on the device that `--device` names.

With `--device auto`, a GPU that is busy or breaks costs time and not the job: the work goes on
with the CPU. A GPU that was asked for by name is never replaced.
"""

import logging
import threading
from collections.abc import Callable, Sequence

import torch

from featkit._engines.cpu.backend import CpuBackend
from featkit._engines.cuda.gpu_assignment import assign_gpu
from featkit._engines.cuda.staging import StagedBackend, reporting_device_errors
from featkit._engines.plan import Backend, EngineInput, FeatureMatrix
from featkit._errors import JobError, UsageError
from featkit._jit.arena import Arena

_log = logging.getLogger(__name__)


def why_no_cuda(index: int) -> str:
    """Why the GPU with this number cannot be used, or "" if it can."""
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no GPU with a driver that it can use"
    count = torch.cuda.device_count()
    if index >= count:
        return f"the GPUs here are numbered 0 to {count - 1}"
    return ""


def count_visible_gpus() -> int:
    """The number of GPUs that torch can use. None of them is opened."""
    return 0 if why_no_cuda(0) else torch.cuda.device_count()


def open_backend(
    device_name: str, backend_name: str, make: Callable[[torch.device], Backend] | None = None
) -> Backend:
    """The back end for these values of --device and --backend.

    By default it runs featkit's own engines. `make` builds another kind on the chosen device.
    """

    def open_on(device: torch.device) -> Backend:
        with reporting_device_errors(device):
            return make(device) if make else StagedBackend(device, backend_name)

    def open_on_cpu() -> Backend:
        return CpuBackend() if backend_name == "auto" else open_on(torch.device("cpu"))

    def open_on_gpu() -> Backend:
        return open_on(_choose_gpu("cuda" if device_name == "auto" else device_name))

    if device_name == "cpu":
        return open_on_cpu()
    # Triton's interpreter is far too slow to be anyone's silent choice.
    if device_name != "auto" or backend_name == "triton":
        return open_on_gpu()
    if not count_visible_gpus():
        return open_on_cpu()
    try:
        return _GpuWithFallback(open_on_gpu(), open_on_cpu)
    except JobError as error:
        _warn_of_fallback(error)
        return open_on_cpu()


def _choose_gpu(name: str) -> torch.device:
    """GPU N for "cuda:N", and for "cuda" the one that the fewest featkit processes use."""
    _, _, number = name.partition(":")
    if reason := why_no_cuda(int(number or 0)):
        raise UsageError(f"cannot use {name}: {reason}", "Check nvidia-smi, or use --device cpu.")
    if number:
        return torch.device("cuda", int(number))
    with reporting_device_errors(torch.device("cuda")):
        gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return torch.device("cuda", assign_gpu(tuple(str(gpu.uuid) for gpu in gpus)))


def _warn_of_fallback(error: JobError) -> None:
    _log.warning("%s; going on with the CPU", error.message)


class _GpuWithFallback:
    """A `Backend` that uses a GPU until that fails, and the CPU from the failed batch on."""

    def __init__(self, gpu: Backend, open_on_cpu: Callable[[], Backend]) -> None:
        self.batch_bytes = gpu.batch_bytes
        self.takes_excerpts = gpu.takes_excerpts
        self._gpu = gpu
        self._current = gpu
        self._open_on_cpu = open_on_cpu
        self._gpu_has_worked = False
        self._lock = threading.Lock()

    @property
    def name(self) -> str:
        return " and ".join(dict.fromkeys(backend.name for backend in self._backends_used()))

    @property
    def device(self) -> str:
        return " and ".join(backend.device for backend in self._backends_used())

    def _backends_used(self) -> list[Backend]:
        if self._gpu_has_worked and self._current is not self._gpu:
            return [self._gpu, self._current]
        return [self._current]

    def new_arena(self) -> Arena:
        return self._current.new_arena()

    def compute(self, inputs: Sequence[EngineInput], arena: Arena) -> list[FeatureMatrix]:
        if self._current is self._gpu:
            try:
                matrices = self._gpu.compute(inputs, arena)
            except JobError as error:
                with self._lock:  # Several threads may fail at once.
                    if self._current is self._gpu:
                        _warn_of_fallback(error)
                        self._current = self._open_on_cpu()
            else:
                if inputs:
                    self._gpu_has_worked = True
                return matrices
        return self._current.compute(inputs, arena)
