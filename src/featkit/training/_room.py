"""The memory of one batch. Features are computed where they will lie once they are padded."""

import math
from typing import Any

import numpy as np

from featkit._rows import Array
from featkit.training._batches import PaddedBatch, PaddedData, pad

_LARGE_FIELDS = ("feats", "samples")


class Room:
    """It takes from `memory` while that lasts, and else makes new arrays."""

    def __init__(self, memory: Array | None = None) -> None:
        self._memory, self._used = np.empty(0, np.uint8) if memory is None else memory, 0
        self._places: dict[str, tuple[Array, list[Array]]] = {}

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        size, start = math.prod(shape) * np.dtype(dtype).itemsize, self._used
        if not size or start + size > len(self._memory):
            return np.empty(shape, dtype)
        self._used += size + -size % 64
        return np.reshape(self._memory[start : start + size].view(dtype), shape)

    def places(self, field: str, lengths: list[int], *width: int) -> list[Array]:
        """A float32 array of each length. If the items come to hold just these, none is copied."""
        block = self.empty((len(lengths), max(lengths, default=0), *width), np.float32)
        places = [row[:length] for row, length in zip(block, lengths, strict=True)]
        self._places[field] = block, places
        return places

    def collate(self, items: list[dict[str, Any]]) -> PaddedBatch:
        """As `PaddedBatch(items)`."""
        names = [x for x in _LARGE_FIELDS if all(_is_floats(item.get(x)) for item in items)]
        padded = {name: self._padded(name, [item[name] for item in items]) for name in names}
        return PaddedBatch._with_padded(items, padded)

    def _padded(self, field: str, values: list[Array]) -> PaddedData:
        block, places = self._places.get(field, (None, []))
        if block is None or [*map(id, places)] != [*map(id, values)]:
            return PaddedData(*pad(field, values, 0, self.empty))
        for row, value in zip(block, values, strict=True):
            row[len(value) :] = 0
        return PaddedData(block, np.array([*map(len, values)], np.int64))


def _is_floats(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float32 and value.ndim > 0
