"""Run a polyphase filter through the compiled kernel, as the product with a band matrix."""

import math
from array import array
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from featkit._jit import loader
from featkit._jit.arena import address_of, aligned_bytes
from featkit._rows import Array

WIDTH = 16  # new samples in a band, on any processor
MOST_PERIODS = 12  # that the kernel takes at once
_LONG_PERIOD = 128  # So long a one loses little to a last band that reaches into the next.


class Resampling(NamedTuple):
    """New sample `n * phases + p` is `weights[p]` times the old ones from `n * stride + starts[p]`.

    Samples beyond the ends are zero.
    """

    stride: int
    starts: NDArray[np.int64]
    weights: NDArray[np.float32]  # (phases, taps)


class Polyphase:
    """A band holds the weights of WIDTH neighbouring new samples, each moved down to where its old
    samples start. The bands repeat after a period, which is a multiple of the phases."""

    def __init__(self, resampling: Resampling) -> None:
        self._stride, self._starts, weights = resampling
        phases, self.taps = weights.shape
        repeats = min(WIDTH // math.gcd(phases, WIDTH), -(-_LONG_PERIOD // phases))
        period, stride = repeats * phases, repeats * self._stride
        turn, phase = np.divmod(np.arange(period + -period % WIDTH).reshape(-1, WIDTH), phases)
        starts = turn * self._stride + self._starts[phase]
        lowered = starts - starts[:, :1]
        count, height = len(starts), int(lowered.max()) + self.taps
        self._bands = aligned_bytes(4 * count * height * WIDTH).view(np.float32)
        self._bands[:] = 0
        for band, down, rows in zip(
            self._bands.reshape(count, height, -1), lowered, phase, strict=True
        ):
            band[down + np.arange(self.taps)[:, None], np.arange(WIDTH)] = weights[rows].T
        self._offsets = starts[:, 0] - starts[0, 0]
        span = int(self._offsets[-1]) + height  # the old samples that one period reads
        # The kernel aligns its start, and clears whole vectors at its end.
        self._scratch_bytes = 4 * ((MOST_PERIODS - 1) * stride + span + 2 * WIDTH)
        tables = address_of(self._bands), address_of(self._offsets)
        self._settings = array("q", [*tables, count, height, period, stride, starts[0, 0], span])

    def start(self, new: int) -> int:
        """The first of the old samples that this one is made of."""
        turn, phase = divmod(new, len(self._starts))
        return turn * self._stride + int(self._starts[phase])

    def run(self, old: Array, origin: int, first: int, stop: int) -> Array:
        """These new samples. `old` begins at sample `origin`, and all outside it is zero."""
        is_int16 = old.dtype == np.int16
        old = np.ascontiguousarray(old, np.int16 if is_int16 else np.float32)
        # Whole bands are written, which reach past both ends.
        new = np.empty(stop - first + 2 * WIDTH, np.float32)[WIDTH:-WIDTH]
        scratch = np.empty(self._scratch_bytes, np.uint8)
        loader.load("featkit._frontend.steps.polyphase_kernel", is_int16, 8)(
            self._settings.buffer_info()[0],
            address_of(scratch),
            *(address_of(old) - origin * old.itemsize, origin, origin + len(old)),
            *(address_of(new) - 4 * first, first, stop),
        )
        return new
