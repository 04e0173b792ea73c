"""With `--device auto`, a card that is busy or breaks costs time and not the job."""

import logging
import threading
from collections.abc import Callable, Sequence

import torch

from featkit._engines.cpu.backend import CpuBackend
from featkit._engines.cuda.gpu_assignment import assign_gpu
from featkit._engines.cuda.staging import StagedBackend, blaming_device
from featkit._engines.plan import Backend
from featkit._errors import JobError, UsageError
from featkit._frontend.kinds import FeatureOptions
from featkit._frontend.plan import EngineInput, FeatureMatrix
from featkit._jit.arena import Arena

_log = logging.getLogger(__name__)


def card_or_else(on_card: Callable[[], Backend], on_cpu: Callable[[], Backend]) -> Backend:
    try:
        return _Fallback(on_card(), on_cpu)
    except JobError as error:
        _tell(error)
        return on_cpu()


def _tell(error: JobError) -> None:
    _log.warning("%s; going on with the CPU", error.message)


class _Fallback:
    def __init__(self, card: Backend, on_cpu: Callable[[], Backend]) -> None:
        self.batch_bytes, self.takes_excerpts = card.batch_bytes, card.takes_excerpts
        self._card, self._current, self._on_cpu = card, card, on_cpu
        self._card_has_worked, self._lock = False, threading.Lock()

    @property
    def name(self) -> str:
        return " and ".join(dict.fromkeys(backend.name for backend in self._makers()))

    @property
    def device(self) -> str:
        return " and ".join(backend.device for backend in self._makers())

    def _makers(self) -> list[Backend]:
        are_both = self._card_has_worked and self._current is not self._card
        return [self._card, self._current] if are_both else [self._current]

    def new_arena(self) -> Arena:
        return self._current.new_arena()

    def compute(self, clips: Sequence[EngineInput], arena: Arena) -> list[FeatureMatrix]:
        if self._current is self._card:
            try:
                matrices = self._card.compute(clips, arena)
            except JobError as error:
                with self._lock:
                    if self._current is self._card:
                        _tell(error)
                        self._current = self._on_cpu()
            else:
                if clips:
                    self._card_has_worked = True
                return matrices
        return self._current.compute(clips, arena)


# MERGED: From `--device` and `--backend` to a back end on torch.


def why_no_cuda(index: int) -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    if not torch.cuda.is_available():
        return "torch finds no GPU with a driver that it can use"
    if index >= (count := torch.cuda.device_count()):
        return f"the GPUs here are numbered 0 to {count - 1}"
    return ""


def count_visible_gpus() -> int:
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
    return card_or_else(on_card, on_cpu) if count_visible_gpus() else on_cpu()


def _card(name: str) -> torch.device:
    number = name.partition(":")[2]
    if reason := why_no_cuda(int(number or 0)):
        raise UsageError(f"cannot use {name}: {reason}", "Check nvidia-smi, or use --device cpu.")
    if number:
        return torch.device("cuda", int(number))
    with blaming_device(torch.device("cuda")):
        cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return torch.device("cuda", assign_gpu(tuple(str(card.uuid) for card in cards)))


def _open(device: torch.device, backend: str, options: FeatureOptions) -> Backend:
    with blaming_device(device):
        if backend == "torchaudio":
            from featkit._frontend.torchaudio_backend import TorchaudioBackend

            return TorchaudioBackend(device, options)
        return StagedBackend(device, backend)
