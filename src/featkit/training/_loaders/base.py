"""A loader's place in the data that can be saved and gone back to."""

import math
import operator
import sys
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import asdict, astuple, dataclass, replace
from types import SimpleNamespace
from typing import Any, NoReturn

from featkit._errors import UsageError
from featkit.training._loaders.workers import is_for_evaluation

# Version 2 added a checksum. From version 3, `max_frames` gives all epochs equally many batches.
STATE_VERSION = 3


class NoBatch:
    """In the place of one that has lost all its records. The class itself survives a pickle."""


@dataclass(frozen=True)
class LoaderPosition:
    epoch: int = 0
    position: int = 0  # batches served in this epoch
    lap: int = 0  # passes over the data; the epoch, unless epochs are nominal
    offset: int = 0  # batches served in this lap

    def crc32(self) -> int:
        return zlib.crc32(b"%d %d %d %d" % astuple(self))


class Loader:
    """Iterating serves the rest of the current epoch, or all of a validation or test set."""

    def __init__(self, dataset: Any, nominal_epoch: int | None) -> None:
        self.dataset, self._nominal = dataset, nominal_epoch
        self._evaluates, self._version = is_for_evaluation(dataset), STATE_VERSION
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
        self._go_to(LoaderPosition())
        self._asked_epoch: int | None = None
        self._is_resuming = False  # from `load_state_dict` until the next iteration
        self._iteration: object = None  # the one that may end the epoch

    def set_epoch(self, epoch: int) -> None:
        """The next iteration serves this epoch from its start.

        A state that has just been loaded keeps its place, unless it is of an earlier epoch.
        """
        self._asked_epoch = operator.index(epoch)

    @property
    def batch_sampler(self) -> SimpleNamespace:
        """Lightning calls `batch_sampler.sampler.set_epoch` before each pass over any loader."""
        return SimpleNamespace(sampler=SimpleNamespace(set_epoch=self.set_epoch))

    @property
    def sampler(self) -> NoReturn:
        """Accelerate's `skip_first_batches` asks for it, in order to build another loader."""
        raise AttributeError(
            "a loader of make_loader has no sampler, and resumes by its own state. In place of "
            "skip_first_batches, call accelerator.register_for_checkpointing(loader). Give "
            "transformers' Trainer the dataset, not a loader."
        )

    def _go_to(self, place: LoaderPosition) -> None:
        self._place = place
        self._stream: Iterator[tuple[int, int, Any]] | None = None

    def _open(self) -> Iterator[tuple[int, int, Any]]:
        """(lap, offset, batch) from the current place: to the lap's end, or for ever if nominal.

        It must not refer to the loader. Freed as a cycle, torch waits 5 s for each worker to end.
        """
        raise NotImplementedError

    def __iter__(self) -> Iterator[Any]:
        """Nothing happens until a batch is asked for: Lightning calls `set_epoch` after `iter`."""
        self._choose_start()
        self._iteration = iteration = object()
        try:
            yield from self._rest_of_epoch()
        except GeneratorExit:
            if self._iteration is iteration and not sys.is_finalizing():
                self._end_epoch_if_served()
            raise

    def _choose_start(self) -> None:
        asked, is_resuming = self._asked_epoch, self._is_resuming
        self._asked_epoch, self._is_resuming = None, False
        if is_resuming and (asked is None or asked <= self.epoch):
            return
        self._end_epoch_if_served()
        if asked is None and not self._evaluates:
            return
        epoch = self.epoch if asked is None else asked
        if (self.epoch, self.position) != (epoch, 0):
            carried_on = replace(self._place, epoch=epoch, position=0)
            self._go_to(carried_on if self._nominal else LoaderPosition(epoch, 0, epoch, 0))

    def _end_epoch_if_served(self) -> None:
        """A caller that takes `len(loader)` batches need not ask for another to end the epoch."""
        if not self.position or self.position != operator.length_hint(self):
            return
        if not self._nominal:
            if self._stream:  # At its end it frees the workers and their memory.
                next(self._stream, None)
            self._go_to(replace(self._place, lap=self._place.lap + 1, offset=0))
        self._place = replace(self._place, epoch=self.epoch + 1, position=0)

    def _rest_of_epoch(self) -> Iterator[Any]:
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
            self._place = LoaderPosition(self.epoch, self.position + 1, lap, offset + 1)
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
        return {"version": self._version, **known, **place}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or state.get("version") not in (1, 2, STATE_VERSION):
            raise UsageError(f"this is no state of a loader of version 1 to {STATE_VERSION}")
        try:
            identity, settings = list(state["identity"]), dict(state.get("settings", {}))
            counts = [operator.index(state[name]) for name in asdict(LoaderPosition())]
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(f"this state is damaged: {type(error).__name__}: {error}") from None
        odd = [name for name, x in self._settings().items() if settings.get(name, x) != x]
        if odd or identity != self._identity():
            which = f": it differs in {', '.join(odd[:5])}" if odd else ""
            raise UsageError(
                f"this state is from other data, or from other settings of the batches{which}",
                "Only the workers and the rank may differ. To start afresh, do not load it.",
            )
        place = LoaderPosition(*counts)
        if (
            not all(0 <= n < 2**63 for n in counts)
            or place.position > (self._nominal or math.inf)
            or (not self._nominal and (place.epoch, place.position) != (place.lap, place.offset))
        ):
            raise UsageError("this state is damaged: no loader comes to such a place")
        # torch.load checks nothing of the checkpoint that it is kept in.
        if (state["version"] > 1 or "crc32" in state) and state.get("crc32") != place.crc32():
            raise UsageError("this state is damaged: its checksum is wrong")
        self._use_version(max(2, state["version"]))
        self._go_to(place)
        self._is_resuming, self._iteration = True, None

    def _use_version(self, version: int) -> None:
        """A run keeps the batches of the version that it began with."""
        self._version = version
