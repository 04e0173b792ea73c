"""With `--device auto`, a card that is busy or breaks costs time and not the job."""

import logging
import threading
from collections.abc import Callable, Sequence

from featkit._errors import JobError
from featkit._features.batches import Backend
from featkit._features.plan import Clip, Matrix
from featkit._native.arena import Arena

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
        self.batch_bytes, self.takes_windows = card.batch_bytes, card.takes_windows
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

    def compute(self, clips: Sequence[Clip], arena: Arena) -> list[Matrix]:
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
