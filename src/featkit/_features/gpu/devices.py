"""From `--device` and `--backend` to a back end on torch."""

import torch

from featkit._errors import UsageError
from featkit._features.batches import Backend
from featkit._features.gpu.self_check import Engines
from featkit._features.gpu.staging import StagedBackend
from featkit._features.kinds import FeatureOptions


def why_no_cuda(index: int) -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no GPU with a driver that it can use"
    if index >= (count := torch.cuda.device_count()):
        return f"the GPUs here are numbered 0 to {count - 1}"
    return ""


def open_backend(name: str, backend: str, options: FeatureOptions) -> Backend:
    if name == "auto":
        # Triton's interpreter is far too slow to be anyone's silent choice.
        name = "cpu" if why_no_cuda(0) and backend != "triton" else "cuda"
    device = torch.device("cpu")
    if name != "cpu":
        device = torch.device("cuda", int(name.partition(":")[2] or 0))
        if reason := why_no_cuda(device.index):
            raise UsageError(
                f"cannot use {name}: {reason}", "Check nvidia-smi, or use --device cpu."
            )
    if backend == "torchaudio":
        from featkit._features.gpu.torchaudio_backend import TorchaudioBackend

        return TorchaudioBackend(device, options)
    return StagedBackend(Engines(device, backend))
