"""Choose a job's back end from `--device`, `--backend`, the kind of features and the job's size.

Importing torch takes longer than most jobs, so it is imported only once it is sure to be used.
"""

import functools
import importlib.util
import logging
import os
import re
import shutil
from collections.abc import Callable

from featkit._engines.constants import BACKENDS
from featkit._engines.cpu.backend import CpuBackend
from featkit._engines.plan import Backend
from featkit._errors import UsageError, missing_extra_message
from featkit._frontend.kinds import FeatureOptions, PitchOptions

_log = logging.getLogger(__name__)

# A GPU saves at most the CPU kernel's time, which is shared among the threads. It first costs the
# time to import torch, start CUDA and load Triton. That second figure is an estimate.
_CPU_SECONDS_PER_FRAME = 250e-9
_GPU_START_SECONDS = 10


def check_device_and_backend(device: str, backend: str) -> None:
    """Refuse values of --device and --backend that make no sense on any machine."""
    if not re.fullmatch("auto|cpu|cuda(:[0-9]{1,2})?", device):
        raise UsageError(f"--device must be auto, cpu, cuda or cuda:N, not '{device}'")
    if backend not in BACKENDS:
        raise UsageError(f"--backend must be one of {', '.join(BACKENDS)}, not '{backend}'")
    if backend == "cpu" and device.startswith("cuda"):
        raise UsageError("--backend cpu runs only on the CPU", "Drop it, or --device.")


def choose_backend(
    device: str, backend: str, options: FeatureOptions, seconds: Callable[[], float], jobs: int
) -> Backend:
    """Open the back end for about `seconds()` of audio on `jobs` threads.

    `seconds` may be slow, and is called only if the choice depends on it.
    """
    is_automatic = device == backend == "auto"
    if not _needs_torch(device, backend, options, seconds, jobs):
        might_use_gpu = is_automatic and not isinstance(options, PitchOptions)
        if might_use_gpu and _sees_nvidia_driver() and not _has_torch():
            what = "there is an NVIDIA driver here, but using it"
            _log.info("%s", missing_extra_message(what, "torch"))
        return CpuBackend()

    from featkit._engines.cuda.devices import open_backend, why_no_cuda

    if backend == "torchaudio":
        from featkit._frontend.torchaudio_backend import TorchaudioBackend

        return open_backend(device, backend, functools.partial(TorchaudioBackend, options=options))
    if is_automatic and (reason := why_no_cuda(0)):
        _log.info("staying on the CPU, since %s", reason)
    return open_backend(device, backend)


def count_usable_gpus(
    device: str, backend: str, options: FeatureOptions, seconds: Callable[[], float], jobs: int
) -> int:
    """How many GPUs the parts of such a job may spread over. None of them is opened."""
    if device not in ("auto", "cuda") or not _needs_torch(device, backend, options, seconds, jobs):
        return 0

    from featkit._engines.cuda.devices import count_visible_gpus

    return count_visible_gpus()


def _needs_torch(
    device: str, backend: str, options: FeatureOptions, seconds: Callable[[], float], jobs: int
) -> bool:
    """Whether the job was told to use torch, or is long enough to repay the start of a GPU."""
    if isinstance(options, PitchOptions):
        if device.startswith("cuda") or backend not in ("auto", "cpu"):
            raise UsageError("pitch is tracked only on the CPU", "Drop --device and --backend.")
        return False
    if backend == "cpu" or (device, backend) == ("cpu", "auto"):
        return False
    if device == backend == "auto":
        if not (_sees_nvidia_driver() and _has_torch()):
            return False
        frames = seconds() * 1000 / options.frame_shift
        return frames * _CPU_SECONDS_PER_FRAME / jobs >= _GPU_START_SECONDS
    if not _has_torch():
        flag = f"--device {device}" if backend == "auto" else f"--backend {backend}"
        raise UsageError(missing_extra_message(flag, "torch"))
    return True


def _has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _sees_nvidia_driver() -> bool:
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return os.path.exists("/proc/driver/nvidia") or shutil.which("nvidia-smi") is not None
