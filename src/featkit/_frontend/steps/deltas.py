"""The step add-deltas: the slopes of the features over time.

The first order is a linear regression over a window of frames. As in Kaldi, each higher order is
one longer filter over the frames themselves, and the end frames are repeated.
"""

from typing import TYPE_CHECKING

import numpy as np

from featkit._errors import DataError
from featkit._frontend.steps.base import (
    Constants,
    Padded,
    Step,
    StepProgram,
    gather_frames,
    read_with_repeated_ends,
)
from featkit._frontend.steps.column_kernels import (
    VECTOR_COLUMNS,
    as_contiguous_floats,
    column_vectors,
    vector_at,
)
from featkit._jit import loader
from featkit._jit.arena import address_of
from featkit._options.declare import option, option_group
from featkit._rows import Array, Rows

if TYPE_CHECKING:
    from torch import Tensor

    from featkit._jit.program import KernelProgram


@option_group
class AddDeltas(StepProgram):
    """Add the slopes of the columns over time, and the slopes of those."""

    name = "add-deltas"
    delta_order: int = option(2, "How many times to take the slope.", low=0, high=20)
    delta_window: int = option(2, "Frames on each side, each time.", low=1, high=999)
    truncate: int = option(0, "First keep only so many columns; 0 for all.", low=0)

    def step(self, argument: None) -> Step:
        return Deltas(self.delta_order, self.delta_window, self.truncate)


class Deltas(Step):
    """A row is the frame and then each order of its deltas, side by side."""

    def __init__(self, order: int, window: int, truncate: int) -> None:
        slope = np.arange(-window, window + 1.0)
        filters = [np.ones(1)]
        for _ in range(order):
            filters.append(np.convolve(filters[-1], slope / (slope @ slope)))
        self._filters = [as_contiguous_floats(taps) for taps in filters]
        self._context = order * window  # frames on each side
        self._kept_columns = truncate or None

    def row_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        columns = self._kept_columns or shape[0]
        if columns > shape[0]:
            raise DataError(f"it cannot truncate {shape[0]} columns to {columns}")
        return (columns * len(self._filters),)

    def ready(self, rows: int) -> int:
        return rows - self._context

    def first_needed(self, row: int) -> int:
        return row - self._context

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        frames = read_with_repeated_ends(source, first - self._context, stop + self._context)
        frames = as_contiguous_floats(frames[:, : self._kept_columns])
        rows, columns = stop - first, frames.shape[1]
        stride = columns * len(self._filters)
        result = np.empty((rows, stride), np.float32)
        calls = []
        for order, taps in enumerate(self._filters):
            start = address_of(frames) + 4 * columns * (self._context - len(taps) // 2)
            target = address_of(result) + 4 * columns * order
            calls.append((start, target, rows, columns, address_of(taps), len(taps), stride, 0))
        loader.call_each(__name__, columns % VECTOR_COLUMNS, calls)
        return result

    def torch_constants(self) -> dict[str, Array]:
        padded = [np.pad(taps, self._context - len(taps) // 2) for taps in self._filters]
        return {"taps": np.array(padded).T[..., None]}  # (lags, orders, 1)

    def on_tensors(self, values: "Tensor", lengths: "Tensor", constants: Constants) -> Padded:
        import torch

        values = values[..., : self._kept_columns]
        rows = torch.arange(values.shape[1], device=values.device)
        total = values.new_zeros(())
        for lag, weights in enumerate(constants["taps"].unbind(), -self._context):
            places = torch.minimum(rows + lag, lengths[:, None] - 1).clamp(min=0)
            total = total + gather_frames(values, places)[:, :, None] * weights
        return total.flatten(2), lengths


def generate(program: "KernelProgram", remainder: int) -> None:
    """Write kernel(source, result, rows, columns, weights, taps, result's columns, unused).

    Row i of the result is the weighted sum of the source's rows from i on.
    """
    from featkit._jit.values import F32, vector_type

    f = program.function("kernel", 8)
    source, result, rows, columns, weights, taps, stride, _ = f.arguments
    rows_at_once = f.lanes // 2  # Each sum waits for its last term, so several are made at once.
    with f.loop(0, rows, rows_at_once) as first:
        group = [(first + row).at_most(rows - 1) for row in range(rows_at_once)]
        for column, width in column_vectors(f, columns, remainder):
            totals = [f.variable(f.constant(vector_type(F32, width), 0)) for _ in group]
            with f.loop(0, taps) as tap:
                weight = weights.pointer_to(F32)[tap].spread(width)
                offset = tap * columns + column
                for row, total in zip(group, totals, strict=True):
                    values = vector_at(source.pointer_to(F32), row * columns + offset, width)[0]
                    total.value = values.mul_add(weight, total.value)
            for row, total in zip(group, totals, strict=True):
                vector_at(result.pointer_to(F32), row * stride + column, width)[0] = total.value
    f.finish()
