"""Calling augmentors, and SpecAugment."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np

from featkit._errors import UsageError
from featkit._rows import Array
from featkit.training._seeding import generator, seeded_globals


class SeededAugmentor:
    """A function of an array, or an object whose `perturb` changes that in place.

    If it has a parameter `rng`, that is a NumPy generator. Else the global generators are seeded.
    """

    def __init__(self, augmentor: Any, name: str = "an augmentor") -> None:
        self._call = getattr(augmentor, "perturb", augmentor)
        if not callable(self._call):
            raise UsageError(f"{name} is a function, or an object with a method `perturb`")
        try:
            self._takes_rng = "rng" in inspect.signature(self._call).parameters
        except ValueError:  # Functions written in C have no signature.
            self._takes_rng = False

    def __call__(self, purpose: tuple[object, ...], array: Any, *more: object) -> Any:
        if self._takes_rng:
            result = self._call(array, *more, rng=generator(*purpose))
        else:
            with seeded_globals(*purpose):
                result = self._call(array, *more)
        return result if isinstance(result, tuple | list) or np.ndim(result) else array


@dataclass(frozen=True, kw_only=True)
class SpecAugment:
    """Warps time, and masks bands of bins and stretches of frames, as in Park et al. (2019).

    Each mask's width is drawn from 0 up to the most, which for time is also `time_share` of the
    frames. Masks take `value`, or the utterance's mean if that is None. Before that, one frame
    moves by up to `time_warp` frames, and those on both sides of it are stretched to fit.

    >>> import numpy as np
    >>> from featkit.training import SpecAugment
    >>> features = np.ones((100, 80), np.float32)
    >>> SpecAugment(value=0).perturb(features, np.random.default_rng(0))
    >>> bool((features == 0).any())
    True
    """

    freq_masks: int = 2
    freq_width: int = 27
    time_masks: int = 2
    time_width: int = 100
    time_share: float = 0.2
    value: float | None = None
    time_warp: int = 0

    def __post_init__(self) -> None:
        counts = self.freq_masks, self.freq_width, self.time_masks, self.time_width
        if min(*counts, self.time_warp) < 0 or not 0 <= self.time_share <= 1:
            raise UsageError("SpecAugment's counts must be zero or more, and time_share at most 1")

    def perturb(self, features: Any, rng: np.random.Generator) -> None:
        frames, bins = features.shape
        if self.time_warp and frames > 2 * self.time_warp + 2:
            _warp(np.asarray(features), self.time_warp, rng)
        value = float(features.mean()) if self.value is None else self.value
        for view, masks, most in (
            (features.T, self.freq_masks, min(self.freq_width, bins)),
            (features, self.time_masks, min(self.time_width, int(self.time_share * frames))),
        ):
            for width in rng.integers(0, most + 1, masks).tolist():
                start = int(rng.integers(0, len(view) - width + 1))
                view[start : start + width] = value


def _warp(features: Array, most: int, rng: np.random.Generator) -> None:
    """In place, by linear interpolation. The first and the last frame stay."""
    last = len(features) - 1
    old = int(rng.integers(most + 1, last - most))
    new = old + int(rng.integers(-most, most + 1))
    times = np.interp(np.arange(last), (0, new, last), (0, old, last))
    before = times.astype(np.intp)
    start, rise = features[before], features[before + 1]
    rise -= start
    rise *= (times - before).astype(features.dtype)[:, None]
    np.add(start, rise, out=features[:last])
