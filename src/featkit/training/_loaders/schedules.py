"""Where a map-style loader gets the indices of each batch: featkit's sampler, or the user's."""

import itertools
from collections.abc import Iterator
from typing import Any, Protocol

from featkit.training._sampler import BatchSampler
from featkit.training._seeding import seeded_globals

# Seeding the global generators is slow, so it is done once for so many of a sampler's indices.
# Another number would give other orders, and spoil resumed runs.
_INDICES_PER_SEEDING = 1024


class BatchSchedule(Protocol):
    """The batches of every lap, as lists of indices."""

    sampler: Any

    def batches(self, lap: int, first: int) -> Iterator[list[Any]]:
        """Yield the batches of a lap, from number `first` on."""

    def batch_count(self, lap: int) -> int: ...

    def identity(self) -> list[object]:
        """This schedule's part of a state's `identity`, which must stay as it is."""

    def named_settings(self) -> dict[str, object]:
        """This schedule's part of a state's `settings`."""


class PlannedSchedule:
    """The schedule of featkit's own sampler, which can plan any lap directly."""

    def __init__(self, sampler: BatchSampler) -> None:
        self.sampler = sampler

    def batches(self, lap: int, first: int) -> Iterator[list[Any]]:
        return (indices.tolist() for indices in self.sampler._plan(lap)[first:])

    def batch_count(self, lap: int) -> int:
        return len(self.sampler._plan(lap))

    def identity(self) -> list[object]:
        sampler = self.sampler
        sizes = [sampler._size, sampler._batch_size, sampler._max_frames, sampler._total]
        world_size = sampler._ranks().world_size
        return [*sizes, sampler._shuffle, sampler._drop_last, sampler._seed, world_size]

    def named_settings(self) -> dict[str, object]:
        sampler = self.sampler
        return {
            "batch_size": sampler._batch_size if sampler._batch_size < sampler._size else None,
            "max_frames": sampler._max_frames,
            "shuffle": sampler._shuffle,
            "drop_last": sampler._drop_last,
            "the loader's seed": sampler._seed,
            "world_size": sampler._ranks().world_size,
        }


class ForeignSchedule:
    """The schedule of the user's sampler of indices, or with no `batch_size` of whole batches.

    Such a sampler cannot be asked for its place, so to resume it is drawn again. That loads no
    data. Its draws are made repeatable in three ways: by its `set_epoch`, by seeding the global
    generators, and by restoring the state of a torch generator that it has of its own.
    """

    def __init__(self, sampler: Any, batch_size: int | None, drop_last: bool, seed: int) -> None:
        self.sampler = sampler
        self._inner = getattr(sampler, "sampler", sampler)  # torch's BatchSampler wraps another.
        self._batch_size = batch_size
        self._drop_last = drop_last
        self._seed = seed
        self._laps_drawn = 0
        generator = getattr(self._inner, "generator", None)
        self._generator: Any = generator if hasattr(generator, "get_state") else None
        # The generator's state at the start of each lap that has been reached.
        self._generator_states = [] if self._generator is None else [self._generator.get_state()]

    def batches(self, lap: int, first: int) -> Iterator[list[Any]]:
        drawn = self._draw_lap(lap)
        batches = drawn if self._batch_size is None else self._grouped(drawn, self._batch_size)
        return map(list, itertools.islice(batches, first, None))

    def _grouped(self, indices: Iterator[Any], batch_size: int) -> Iterator[list[Any]]:
        while batch := list(itertools.islice(indices, batch_size)):
            if len(batch) == batch_size or not self._drop_last:
                yield batch

    def _draw_lap(self, lap: int) -> Iterator[Any]:
        """Yield all that the sampler yields in a lap."""
        has_generator = self._generator is not None
        settable = [x for x in (self.sampler, self._inner) if hasattr(x, "set_epoch")]
        if has_generator or not settable:  # Each lap may then depend on all those before it.
            while self._laps_drawn < lap:
                for _ in self._draw_lap(self._laps_drawn):
                    pass
        if has_generator:
            self._generator.set_state(self._generator_states[lap])
        for sampler in settable:
            sampler.set_epoch(lap)

        with seeded_globals(self._seed, "sampler", lap):
            indices = iter(self.sampler)
        for block_number in itertools.count():
            with seeded_globals(self._seed, "sampler", lap, block_number):
                block = list(itertools.islice(indices, _INDICES_PER_SEEDING))
            if not block:
                break
            yield from block

        self._laps_drawn = max(self._laps_drawn, lap + 1)
        if len(self._generator_states) == lap + 1:
            self._generator_states.append(self._generator.get_state())

    def batch_count(self, lap: int) -> int:
        full_batches, left_over = divmod(len(self.sampler), self._batch_size or 1)
        return full_batches + 1 if left_over and not self._drop_last else full_batches

    def identity(self) -> list[object]:
        return [
            type(self._inner).__name__,
            len(self.sampler) if hasattr(self.sampler, "__len__") else None,
            getattr(self._inner, "seed", None),
            self._batch_size,
            self._drop_last,
            self._seed,
        ]

    def named_settings(self) -> dict[str, object]:
        return {"sampler": type(self._inner).__name__, "the loader's seed": self._seed}
