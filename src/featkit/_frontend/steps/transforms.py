"""The steps that front ends take before and after an engine's work."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from featkit._frontend.options import INT16_SCALE
from featkit._frontend.steps import extremes
from featkit._frontend.steps.base import Step, read_with_fill, read_with_repeated_ends
from featkit._frontend.steps.cmvn_statistics import accumulate_cmvn
from featkit._options.declare import NumberList
from featkit._rows import Array, Rows, read_rows


def as_float_samples(samples: Array) -> Array:
    return samples * np.float32(1 / INT16_SCALE) if samples.itemsize == 2 else samples


@dataclass(repr=False, eq=False)
class PeakNormaliser(Step):
    """Scales the samples so that the largest is at this `level`. Silence stays as it is."""

    level: float
    needs_whole = "normalize_peak"

    def fitted(self, source: Iterable[Array]) -> Step:
        peak = max(float(abs(as_float_samples(block)).max()) for block in source)
        return _Amplified(self.level / (peak or 1))


@dataclass(repr=False, eq=False)
class _Amplified(Step):
    gain: float  # beyond float32, if the peak is tiny

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        samples = as_float_samples(read_rows(source, first, stop))
        return np.multiply(samples, self.gain, dtype=np.float64).astype(np.float32)


@dataclass(repr=False, eq=False)
class Preemphasis(Step):
    """Over the whole signal. The first sample stays as it is."""

    coefficient: float

    def first_needed(self, row: int) -> int:
        return row - 1

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        samples = as_float_samples(read_rows(source, max(0, first - 1), stop))
        result = np.empty_like(samples)
        result[0] = 0
        np.multiply(samples[:-1], np.float32(-self.coefficient), out=result[1:])
        result += samples
        return result[1:] if first else result


@dataclass(repr=False, eq=False)
class SilencePadding(Step):
    """Zeros up to a `total`, but no more than `enough`, whose last frame stands for the rest."""

    total: int
    enough: int

    def count(self, rows: int) -> int:
        return min(self.total, rows + self.enough)

    def ready(self, rows: int) -> int:
        return rows

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        return read_with_fill(source, first, stop)


@dataclass(repr=False, eq=False)
class FramePadding(Step):
    """Up to a `total` of frames: zeros, or else the last frame again."""

    total: int
    repeats: bool

    def count(self, rows: int) -> int:
        return self.total

    def ready(self, rows: int) -> int:
        return rows

    def first_needed(self, row: int) -> int:
        return row - 1

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        count = source.shape[0]
        fill = read_rows(source, count - 1, count) if self.repeats and stop > count else 0
        return read_with_fill(source, first, stop, fill)

    def complete(self, rows: Array, count: int) -> None:
        """In place, where the first so many are there."""
        if self.repeats:
            extremes.repeat(rows, count)
        else:
            rows[count:] = 0


@dataclass(repr=False, eq=False)
class _InPlace(Step):
    change: Callable[[Array], object]

    def whole(self, source: Array) -> Array:
        self.change(source)
        return source

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        self.change(rows := read_rows(source, first, stop))
        return rows


@dataclass(repr=False, eq=False)
class DynamicRangeFloor(Step):
    """So far below the largest value. It can take on an `AffineStep` of two numbers for nothing."""

    depth: float
    shift: float = 0
    scale: float = 1
    needs_whole = "dynamic_range"

    def fitted(self, source: Iterable[Array]) -> Step:
        least = max(map(extremes.largest, source)) - min(self.depth, 1e38)
        return _InPlace(lambda rows: extremes.floor(rows, least, self.shift, self.scale))


@dataclass(repr=False, eq=False)
class Standardiser(Step):
    """Each column by its own mean and deviation. One that does not vary is divided to zero."""

    centres: bool
    lost_freedom: int | None  # 1 for a sample's variance and 0 for a population's; None for neither
    variance_offset: float
    deviation_offset: float

    @property
    def needs_whole(self) -> str:  # type: ignore[override]
        return "subtract_mean" if self.centres else "unit_variance"

    def fitted(self, source: Iterable[Array]) -> Step:
        total = functools.reduce(
            lambda sums, block: accumulate_cmvn([block], sums)[0], source, None
        )
        assert total is not None
        (sums, squares), count = total[:, :-1], total[0, -1]
        mean, scale = sums / count, None
        if self.lost_freedom is not None:
            spread = np.where((rest := squares - sums * mean) > 1e-12 * squares, rest, 0)
            variance = spread / max(1, count - self.lost_freedom) + self.variance_offset
            deviation = np.sqrt(variance) + self.deviation_offset
            scale = (1 / np.where(deviation > 0, deviation, np.inf)).astype(np.float32)

        def change(rows: Array) -> None:
            if self.centres:
                rows -= mean
            if scale is not None:
                rows *= scale

        return _InPlace(change)


@dataclass(repr=False, eq=False)
class FrameStacker(Step):
    """`size` frames side by side, from `lead` before each `shift`th one. Beyond the ends lie the
    end frames again, or else after the last a `fill`."""

    size: int
    shift: int
    lead: int
    fill: float | None

    def count(self, rows: int) -> int:
        return -(-rows // self.shift)

    def width(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.size * shape[0],)

    def ready(self, rows: int) -> int:
        return (rows + self.lead - self.size) // self.shift + 1

    def first_needed(self, row: int) -> int:
        return row * self.shift - self.lead

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        low, step = first * self.shift - self.lead, self.shift
        rows = read_with_repeated_ends(source, low, low + (stop - first - 1) * step + self.size)
        if self.fill is not None:
            rows[max(0, source.shape[0] - low) :] = self.fill
        shape, strides = (
            (stop - first, self.size * rows.shape[1]),
            (step * rows.strides[0], rows.itemsize),
        )
        return np.ndarray(shape, rows.dtype, rows, strides=strides).copy()


class AffineStep(Step):
    """(x + shift) * scale"""

    def __init__(self, shift: NumberList, scale: NumberList) -> None:
        self.shift, self.scale = (np.array(x, np.float32).squeeze() for x in (shift, scale))

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        rows = read_rows(source, first, stop)
        rows += self.shift
        rows *= self.scale
        return rows
