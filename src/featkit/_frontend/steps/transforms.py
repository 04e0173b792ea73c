"""The steps that a front end's own options turn on, in the order in which they run.

On the samples: --normalize-peak, pre-emphasis of the whole signal, and --pad-to with silence.
On the frames: --dynamic-range, --subtract-mean and --unit-variance, --pad-to, --stack-frames, and
--value-shift with --value-scale. Steps on the frames work in place where they can.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from featkit._engines.constants import INT16_SCALE
from featkit._frontend.steps import extremes
from featkit._frontend.steps.base import (
    Constants,
    Padded,
    Step,
    fill_padding,
    read_with_fill,
    read_with_repeated_ends,
)
from featkit._frontend.steps.cmvn_statistics import accumulate_cmvn
from featkit._options.declare import NumberList
from featkit._rows import Array, Rows, read_rows

if TYPE_CHECKING:
    from torch import Tensor

_LARGEST_DEPTH = 1e38  # A floor further down than this would not fit in float32.


def as_float_samples(samples: Array) -> Array:
    """Samples as floats with full scale at ±1. Floats are returned as they are."""
    return samples * np.float32(1 / INT16_SCALE) if samples.itemsize == 2 else samples


@dataclass(repr=False, eq=False)
class PeakNormaliser(Step):
    """Scales the samples so that the largest magnitude is `level`. Silence stays as it is."""

    level: float
    non_streaming_option = "normalize_peak"

    def fitted(self, source: Iterable[Array]) -> Step:
        peak = max(float(abs(as_float_samples(block)).max()) for block in source)
        return _Amplifier(self.level / (peak or 1))

    def on_tensors(self, values: "Tensor", lengths: "Tensor", constants: Constants) -> Padded:
        peak = values.abs().amax(dim=1, keepdim=True)
        return values / peak.masked_fill(peak == 0, 1) * self.level, lengths


@dataclass(repr=False, eq=False)
class _Amplifier(Step):
    gain: float  # It is beyond float32 if the peak is tiny.

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        samples = as_float_samples(read_rows(source, first, stop))
        return np.multiply(samples, self.gain, dtype=np.float64).astype(np.float32)


@dataclass(repr=False, eq=False)
class Preemphasis(Step):
    """Pre-emphasis of the whole signal, and not of each frame. The first sample stays as it is."""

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

    def on_tensors(self, values: "Tensor", lengths: "Tensor", constants: Constants) -> Padded:
        import torch

        previous = torch.nn.functional.pad(values, (1, -1))
        return values - self.coefficient * previous, lengths


@dataclass(repr=False, eq=False)
class SilencePadding(Step):
    """Pads the samples with zeros, up to a `total`.

    Without dither, all frames of pure silence are equal. So on arrays it adds no more than `enough`
    zeros to give one such frame, which a `FramePadding` then repeats.
    """

    total: int
    enough: int

    def count(self, rows: int) -> int:
        return min(self.total, rows + self.enough)

    def ready(self, rows: int) -> int:
        return rows

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        return read_with_fill(source, first, stop)

    def on_tensors(self, values: "Tensor", lengths: "Tensor", constants: Constants) -> Padded:
        return _pad_time_axis(values, self.total), lengths * 0 + self.total


@dataclass(repr=False, eq=False)
class _InPlace(Step):
    """What a step on the frames becomes when it is fitted: a change to each row on its own."""

    change: Callable[[Array], object]

    def whole(self, source: Array) -> Array:
        self.change(source)
        return source

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        rows = read_rows(source, first, stop)
        self.change(rows)
        return rows


@dataclass(repr=False, eq=False)
class DynamicRangeFloor(Step):
    """Raises every value to at least `depth` below the utterance's largest.

    The same pass can apply one `shift` and `scale` for nothing, which spares an `AffineStep`.
    """

    depth: float
    shift: float = 0
    scale: float = 1
    non_streaming_option = "dynamic_range"

    def fitted(self, source: Iterable[Array]) -> Step:
        floor = max(map(extremes.largest, source)) - min(self.depth, _LARGEST_DEPTH)
        return _InPlace(lambda rows: extremes.raise_to_floor(rows, floor, self.shift, self.scale))

    def on_tensors(self, values: "Tensor", lengths: "Tensor", constants: Constants) -> Padded:
        largest = fill_padding(values, lengths, float("-inf")).amax(dim=(1, 2), keepdim=True)
        floored = values.maximum(largest - min(self.depth, _LARGEST_DEPTH))
        return (floored + self.shift) * self.scale, lengths


@dataclass(repr=False, eq=False)
class Standardiser(Step):
    """Normalises each column by its mean and deviation over the utterance.

    Where the deviation is zero, the column becomes zero.
    """

    subtracts_mean: bool
    # The variance divides by the frames less this: 1 for a sample's, and 0 for a population's.
    # With None, nothing is divided by the deviation.
    ddof: int | None
    variance_offset: float
    deviation_offset: float

    def __post_init__(self) -> None:
        self.non_streaming_option = "subtract_mean" if self.subtracts_mean else "unit_variance"

    def fitted(self, source: Iterable[Array]) -> Step:
        statistics = None
        for block in source:
            (statistics,) = accumulate_cmvn([block], statistics)
        assert statistics is not None
        sums, squares = statistics[:, :-1]
        count = statistics[0, -1]
        mean = sums / count
        scale = None
        if self.ddof is not None:
            spread = squares - sums * mean
            spread = np.where(spread > 1e-12 * squares, spread, 0)  # Any less is only rounding.
            variance = spread / max(1, count - self.ddof) + self.variance_offset
            deviation = np.sqrt(variance) + self.deviation_offset
            scale = (1 / np.where(deviation > 0, deviation, np.inf)).astype(np.float32)

        def normalise(rows: Array) -> None:
            if self.subtracts_mean:
                rows -= mean
            if scale is not None:
                rows *= scale

        return _InPlace(normalise)

    def on_tensors(self, values: "Tensor", lengths: "Tensor", constants: Constants) -> Padded:
        count = lengths[:, None, None]
        # Measured from the first frame, a column that does not vary comes to exactly zero.
        from_first = fill_padding(values - values[:, :1], lengths)
        centred = from_first - from_first.sum(dim=1, keepdim=True) / count.clamp(min=1)
        if self.subtracts_mean:
            values = centred
        if self.ddof is None:
            return values, lengths
        spread = fill_padding(centred, lengths).square().sum(dim=1, keepdim=True)
        variance = spread / (count - self.ddof).clamp(min=1) + self.variance_offset
        deviation = variance.clamp(min=1e-30).sqrt() + self.deviation_offset
        return (values / deviation).masked_fill(deviation < 1e-14, 0), lengths


@dataclass(repr=False, eq=False)
class FramePadding(Step):
    """Pads the frames up to a `total`: with the last frame if it `repeats`, or else with zeros."""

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
        """Pad in place, in an array of the full size whose first `count` rows are there."""
        if self.repeats:
            extremes.repeat_last_row(rows, count)
        else:
            rows[count:] = 0

    def on_tensors(self, values: "Tensor", lengths: "Tensor", constants: Constants) -> Padded:
        # There is nothing to repeat: in torch, all of any silence has gone through the engine.
        return _pad_time_axis(values, self.total), (lengths > 0) * self.total


@dataclass(repr=False, eq=False)
class FrameStacker(Step):
    """Puts `size` frames side by side. Row i starts at frame `i * shift - lead`.

    Beyond the ends lie the end frames again. With a `fill`, that value lies after the last frame.
    """

    size: int
    shift: int
    lead: int
    fill: float | None

    def count(self, rows: int) -> int:
        return -(-rows // self.shift)

    def row_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.size * shape[0],)

    def ready(self, rows: int) -> int:
        return (rows + self.lead - self.size) // self.shift + 1

    def first_needed(self, row: int) -> int:
        return row * self.shift - self.lead

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        low = first * self.shift - self.lead
        high = low + (stop - first - 1) * self.shift + self.size
        frames = read_with_repeated_ends(source, low, high)
        if self.fill is not None:
            frames[max(0, source.shape[0] - low) :] = self.fill
        # Neighbouring frames are contiguous, so each row is a view that overlaps the next.
        shape = stop - first, self.size * frames.shape[1]
        strides = self.shift * frames.strides[0], frames.itemsize
        return np.ndarray(shape, frames.dtype, frames, strides=strides).copy()

    def on_tensors(self, values: "Tensor", lengths: "Tensor", constants: Constants) -> Padded:
        import torch

        device = values.device
        count = lengths[:, None, None]
        rows = torch.arange((values.shape[1] + self.shift - 1) // self.shift, device=device)
        wanted = rows[:, None] * self.shift + (torch.arange(self.size, device=device) - self.lead)
        clips = torch.arange(values.shape[0], device=device)[:, None, None]
        stacks = values[clips, torch.minimum(wanted, count - 1).clamp(min=0)]
        if self.fill is not None:
            stacks = stacks.masked_fill((wanted >= count)[..., None], self.fill)
        return stacks.flatten(2), (lengths + self.shift - 1) // self.shift


class AffineStep(Step):
    """(value + shift) * scale, each with one number for all columns or one for each."""

    def __init__(self, shift: NumberList, scale: NumberList) -> None:
        self.shift = np.array(shift, np.float32).squeeze()
        self.scale = np.array(scale, np.float32).squeeze()

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        rows = read_rows(source, first, stop)
        rows += self.shift
        rows *= self.scale
        return rows

    def torch_constants(self) -> dict[str, Array]:
        return {"shift": self.shift, "scale": self.scale}

    def on_tensors(self, values: "Tensor", lengths: "Tensor", constants: Constants) -> Padded:
        return (values + constants["shift"]) * constants["scale"], lengths


def _pad_time_axis(values: "Tensor", total: int) -> "Tensor":
    """Pad a batch with zeros to a length of `total`. A longer one is an error, and is never cut."""
    import torch

    clips, count, *row_shape = values.shape
    # torch.jit records no checks, but a negative size fails when the trace is run.
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return torch.cat([values, values.new_zeros((clips, total - count, *row_shape))], dim=1)
    torch._check(count <= total)
    return torch.nn.functional.pad(values, (*[0, 0] * len(row_shape), 0, total - count))
