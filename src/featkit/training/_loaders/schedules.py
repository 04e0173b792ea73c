"""The batches of each pass over the data, as lists of indices: ours, or a foreign sampler's."""

import itertools
from collections.abc import Iterator
from typing import Any, Protocol

from featkit.training._sampler import BatchSampler
from featkit.training._seeding import seeded_globals

_DRAWN_AT_ONCE = 1024


class BatchSchedule(Protocol):
    sampler: Any

    def batches(self, lap: int, skip: int) -> Iterator[list[Any]]:
        """The batches of pass number `lap`, from batch number `skip` on."""

    def count(self, lap: int) -> int: ...
    def settings(self) -> list[Any]: ...
    def named_settings(self) -> dict[str, Any]: ...


class PlannedSchedule:
    def __init__(self, sampler: BatchSampler) -> None:
        self.sampler, self.settings = sampler, sampler._settings
        self.named_settings = sampler._named_settings

    def batches(self, lap: int, skip: int) -> Iterator[list[Any]]:
        return (rows.tolist() for rows in self.sampler._plan(lap)[skip:])

    def count(self, lap: int) -> int:
        return len(self.sampler._plan(lap))


class ForeignSchedule:
    """A sampler of indices, or without `batch_size` of batches. It is drawn again to resume."""

    def __init__(self, sampler: Any, batch_size: int | None, drop_last: bool, seed: int) -> None:
        self.sampler, self._batch_size = sampler, batch_size
        self._drop_last, self._seed = drop_last, seed
        self._inner = getattr(sampler, "sampler", sampler)  # torch's BatchSampler wraps another.
        # A generator of its own carries on from pass to pass, so it is wound back and forward.
        own = getattr(self._inner, "generator", None)
        self._generator: Any = own if hasattr(own, "get_state") else None
        self._starts = [] if self._generator is None else [self._generator.get_state()]
        self._laps_drawn = 0

    def batches(self, lap: int, skip: int) -> Iterator[list[Any]]:
        drawn = self._draw(lap)
        if self._batch_size is None:
            return map(list, itertools.islice(drawn, skip, None))
        size = self._batch_size
        groups = iter(lambda: list(itertools.islice(drawn, size)), [])
        kept = (group for group in groups if len(group) == size or not self._drop_last)
        return itertools.islice(kept, skip, None)

    def _draw(self, lap: int) -> Iterator[Any]:
        knows_epochs = hasattr(self.sampler, "set_epoch") or hasattr(self._inner, "set_epoch")
        while self._laps_drawn < lap and (self._starts or not knows_epochs):
            for _ in self._draw(self._laps_drawn):
                pass
        if self._starts:
            self._generator.set_state(self._starts[lap])
        for sampler in (self.sampler, self._inner):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(lap)
        with seeded_globals(self._seed, "sampler", lap):
            indices = iter(self.sampler)
        for number in itertools.count():
            with seeded_globals(self._seed, "sampler", lap, number):
                some = list(itertools.islice(indices, _DRAWN_AT_ONCE))
            if not some:
                break
            yield from some
        self._laps_drawn = max(self._laps_drawn, lap + 1)
        if len(self._starts) == lap + 1:
            self._starts.append(self._generator.get_state())

    def count(self, lap: int) -> int:
        whole, rest = divmod(len(self.sampler), self._batch_size or 1)
        return whole + bool(rest and not self._drop_last)

    def named_settings(self) -> dict[str, Any]:
        return {"sampler": type(self._inner).__name__, "the loader's seed": self._seed}

    def settings(self) -> list[Any]:
        size = len(self.sampler) if hasattr(self.sampler, "__len__") else None
        return [
            type(self._inner).__name__,
            size,
            getattr(self._inner, "seed", None),
            self._batch_size,
            self._drop_last,
            self._seed,
        ]
