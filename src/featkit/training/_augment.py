"""`SpecAugment`, and how a dataset calls the functions that the user gives it.

The built-in augmentation of audio, such as speed and noise, is in `_datasets/waveforms.py`.
"""

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from featkit._errors import UsageError
from featkit._rows import Array
from featkit.training._seeding import generator_for, seeded_globals


@dataclass(frozen=True, kw_only=True)
class SpecAugment:
    """Warps time, and masks bands of bins and stretches of frames, as in Park et al. (2019).

    First one frame moves by up to `time_warp` frames, and those on both sides of it are stretched
    to fit. Utterances of at most `2 * time_warp + 2` frames are not warped.

    Then each mask gets a random width of up to `freq_width` bins or `time_width` frames. A time
    mask also covers at most `time_share` of the frames. Masks are filled with `value`, or with the
    utterance's mean if that is None.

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
        counts = self.freq_masks, self.freq_width, self.time_masks, self.time_width, self.time_warp
        if min(counts) < 0 or not 0 <= self.time_share <= 1:
            raise UsageError("SpecAugment's counts must be zero or more, and time_share at most 1")

    def perturb(self, features: Any, rng: np.random.Generator) -> None:
        """Augment an array or a tensor of shape (frames, bins), in place."""
        frames, bins = features.shape
        if self.time_warp and frames > 2 * self.time_warp + 2:
            _warp_time(np.asarray(features), self.time_warp, rng)
        value = float(features.mean()) if self.value is None else self.value
        max_bins = min(self.freq_width, bins)
        max_frames = min(self.time_width, int(self.time_share * frames))
        _mask_rows(features.T, self.freq_masks, max_bins, value, rng)
        _mask_rows(features, self.time_masks, max_frames, value, rng)


def _mask_rows(
    matrix: Array, masks: int, max_width: int, value: float, rng: np.random.Generator
) -> None:
    for width in rng.integers(0, max_width + 1, masks).tolist():
        start = int(rng.integers(0, len(matrix) - width + 1))
        matrix[start : start + width] = value


def _warp_time(features: Array, max_shift: int, rng: np.random.Generator) -> None:
    """Move one frame, and interpolate the others linearly, in place. The first and last stay."""
    last = len(features) - 1
    moved_from = int(rng.integers(max_shift + 1, last - max_shift))
    moved_to = moved_from + int(rng.integers(-max_shift, max_shift + 1))
    source_times = np.interp(np.arange(last), (0, moved_to, last), (0, moved_from, last))

    frame_before = source_times.astype(np.intp)
    before = features[frame_before]
    change = features[frame_before + 1]
    change -= before
    change *= (source_times - frame_before).astype(features.dtype)[:, None]
    np.add(before, change, out=features[:last])


class SeededAugmentor:
    """Calls the user's `augmentor` or `transform` so that its random draws can be repeated.

    The user gives a function of an array, or an object with such a method called `perturb`. If
    that has a parameter `rng`, it gets a NumPy generator. Otherwise the global generators are
    seeded for the call.
    """

    def __init__(self, augmentor: Any, name: str = "an augmentor") -> None:
        self._function = getattr(augmentor, "perturb", augmentor)
        if not callable(self._function):
            raise UsageError(f"{name} is a function, or an object with a method `perturb`")
        try:
            self._takes_rng = "rng" in inspect.signature(self._function).parameters
        except ValueError:  # Functions written in C have no signature.
            self._takes_rng = False

    def __call__(self, purpose: tuple[object, ...], array: Any, *arguments: object) -> Any:
        """Return the function's result, or `array` if the function has changed that in place."""
        if self._takes_rng:
            result = self._function(array, *arguments, rng=generator_for(*purpose))
        else:
            with seeded_globals(*purpose):
                result = self._function(array, *arguments)
        has_returned_data = isinstance(result, tuple | list) or np.ndim(result)
        return result if has_returned_data else array


@contextlib.contextmanager
def noting_record(key: str, function_name: str) -> Iterator[None]:
    """Add the record's key to any exception from the user's function, which keeps its type."""
    try:
        yield
    except Exception as error:
        error.add_note(f"in the {function_name}, on the record {key}")
        raise
