"""A loader's place in the data that can be saved and gone back to."""

import math
import operator
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, astuple, dataclass, replace
from typing import Any

from featkit._errors import UsageError

STATE_VERSION = 2


class NoBatch:
    """In the place of one that has lost all its records. The class itself survives a pickle."""


@dataclass(frozen=True)
class Place:
    epoch: int = 0
    position: int = 0  # batches served in this epoch
    lap: int = 0  # passes over the data; the epoch, unless epochs are nominal
    offset: int = 0  # batches served in this lap

    def crc32(self) -> int:
        return zlib.crc32(b"%d %d %d %d" % astuple(self))


class Loader:
    """Iterating serves the rest of the current epoch."""

    def __init__(self, dataset: Any, nominal_epoch: int | None) -> None:
        self.dataset, self._nominal = dataset, nominal_epoch
        self.reset()

    @property
    def epoch(self) -> int:
        """The epoch that the next iteration serves, from 0."""
        return self._place.epoch

    @property
    def position(self) -> int:
        """How many batches of it have been served."""
        return self._place.position

    @property
    def drained(self) -> bool:
        """Whether an epoch has just ended, and no batch of the next has been served."""
        return self._place.epoch > 0 and not self._place.position

    def reset(self) -> None:
        """Go back to the start of epoch 0."""
        self._go_to(Place())

    def _go_to(self, place: Place) -> None:
        self._place = place
        self._stream: Iterator[tuple[int, int, Any]] | None = None

    def _open(self) -> Iterator[tuple[int, int, Any]]:
        """(lap, offset, batch) from the current place: to the lap's end, or for ever if nominal.

        It must not refer to the loader. Freed as a cycle, torch waits 5 s for each worker to end.
        """
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        while self._place.position != self._nominal:
            # Kept between epochs, so that nominal ones lose neither workers nor their prefetch.
            self._stream = self._stream or self._open()
            try:
                lap, offset, batch = next(self._stream)
            except StopIteration:
                self._go_to(replace(self._place, lap=self._place.lap + 1, offset=0))
                break
            except BaseException:
                self._stream = None  # Going on opens the data again, at this batch if it can.
                raise
            self._place = Place(self.epoch, self.position + 1, lap, offset + 1)
            if batch is not NoBatch:
                yield batch
        self._place = replace(self._place, epoch=self.epoch + 1, position=0)

    def _identity(self) -> list[Any]:
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        """By name. Only those that a state has too are compared, so a release may add more."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers and strings. It counts the batches that were served, not those fetched."""
        place = asdict(self._place) | {"crc32": self._place.crc32()}
        known = {"identity": self._identity(), "settings": self._settings()}
        return {"version": STATE_VERSION, **known, **place}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.get("version") not in (1, STATE_VERSION):
            raise UsageError(f"this is no state of a loader of version 1 or {STATE_VERSION}")
        try:
            identity, settings = list(state["identity"]), dict(state.get("settings", {}))
            counts = [operator.index(state[name]) for name in asdict(Place())]
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"this state is damaged: {type(error).__name__}: {error}") from None
        odd = [name for name, x in self._settings().items() if settings.get(name, x) != x]
        if odd or identity != self._identity():
            which = f": it differs in {', '.join(odd[:5])}" if odd else ""
            raise UsageError(
                f"this state is from other data, or from other settings of the batches{which}",
                "Only the workers and the rank may differ. To start afresh, do not load it.",
            )
        place = Place(*counts)
        if (
            not all(0 <= n < 2**63 for n in counts)
            or place.position > (self._nominal or math.inf)
            or (not self._nominal and (place.epoch, place.position) != (place.lap, place.offset))
        ):
            raise UsageError("this state is damaged: no loader comes to such a place")
        # torch.load checks nothing of the checkpoint that it is kept in.
        if (state["version"] > 1 or "crc32" in state) and state.get("crc32") != place.crc32():
            raise UsageError("this state is damaged: its checksum is wrong")
        self._go_to(place)
