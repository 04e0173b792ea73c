"""From `--device` and `--backend` to a back end on torch."""

import torch

from featkit._errors import UsageError
from featkit._features.batches import Backend
from featkit._features.cpu.backend import CpuBackend
from featkit._features.gpu.fallback import card_or_else
from featkit._features.gpu.seats import take_seat
from featkit._features.gpu.staging import StagedBackend, blaming_device
from featkit._features.kinds import FeatureOptions


def why_no_cuda(index: int) -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no GPU with a driver that it can use"
    if index >= (count := torch.cuda.device_count()):
        return f"the GPUs here are numbered 0 to {count - 1}"
    return ""


def visible_cards() -> int:
    """It opens none of them."""
    return 0 if why_no_cuda(0) else torch.cuda.device_count()


def open_backend(name: str, backend: str, options: FeatureOptions) -> Backend:
    def on_cpu() -> Backend:
        return CpuBackend() if backend == "auto" else _open(torch.device("cpu"), backend, options)

    def on_card() -> Backend:
        return _open(_card("cuda" if name == "auto" else name), backend, options)

    if name == "cpu":
        return on_cpu()
    # Triton's interpreter is far too slow to be anyone's silent choice.
    if name != "auto" or backend == "triton":
        return on_card()
    return card_or_else(on_card, on_cpu) if visible_cards() else on_cpu()


def _card(name: str) -> torch.device:
    number = name.partition(":")[2]
    if reason := why_no_cuda(int(number or 0)):
        raise UsageError(f"cannot use {name}: {reason}", "Check nvidia-smi, or use --device cpu.")
    if number:
        return torch.device("cuda", int(number))
    with blaming_device(torch.device("cuda")):
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return torch.device("cuda", take_seat(tuple(str(card.uuid) for card in cards)))


def _open(device: torch.device, backend: str, options: FeatureOptions) -> Backend:
    with blaming_device(device):
        if backend == "torchaudio":
            from featkit._features.gpu.torchaudio_backend import TorchaudioBackend

            return TorchaudioBackend(device, options)
        return StagedBackend(device, backend)
