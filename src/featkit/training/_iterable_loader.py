"""The loader of an iterable dataset, which has an order of its own."""

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from featkit._errors import DataError, UsageError
from featkit.training._batches import import_torch
from featkit.training._resumable import Loader, Place


class IterableLoader(Loader):
    def __init__(self, dataset: Any, nominal_epoch: int | None, options: dict[str, Any]) -> None:
        self._start = (
            copy.deepcopy(dataset.state_dict()) if hasattr(dataset, "state_dict") else None
        )
        super().__init__(dataset, nominal_epoch)
        self._inner = import_torch().utils.data.DataLoader(dataset, **options)

    def reset(self) -> None:
        super().reset()
        if self._start is not None:
            self.dataset.load_state_dict(copy.deepcopy(self._start))

    def __len__(self) -> int:
        return self._nominal or len(self._inner)

    def _open(self) -> Iterator[tuple[int, int, Any]]:
        place = self._place
        if place.offset and not self._keeps_place:
            raise UsageError(
                "after an error, this iterable dataset would serve its first batches again",
                "Call reset(), or read the pack with FeatureDataset, which can go on.",
            )
        return _laps(self._inner, place, endless=bool(self._nominal))

    @property
    def _keeps_place(self) -> bool:
        return not (self._start is None or self._inner.num_workers or self._inner.batch_size)

    def _identity(self) -> list[Any]:
        if not self._keeps_place:
            raise UsageError(
                "an iterable dataset can be resumed only through a state_dict of its own, "
                "with no workers and no batch_size",
                "Read the pack with FeatureDataset, which has no such limits.",
            )
        return [type(self.dataset).__name__, self._nominal]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"dataset": self.dataset.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.dataset.load_state_dict(state["dataset"])


def _laps(inner: Any, place: Place, *, endless: bool) -> Iterator[tuple[int, int, Any]]:
    for lap in itertools.count(place.lap) if endless else [place.lap]:
        offset = place.offset if lap == place.lap else 0
        if hasattr(inner.dataset, "set_epoch") and not offset:
            inner.dataset.set_epoch(lap)
        for batch in inner:
            yield lap, offset, batch
            offset += 1
        if not offset:
            raise DataError("there is not one batch in the data")
