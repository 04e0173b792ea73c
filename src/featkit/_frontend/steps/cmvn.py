"""The steps apply-cmvn and apply-cmvn-sliding: cepstral mean and variance normalisation.

The first takes stored statistics, which `cmvn_statistics` describes and applies. The second takes
its own from a window of frames.
"""

import dataclasses
from typing import TYPE_CHECKING, Self, TypeVar

import numpy as np

from featkit._errors import UsageError
from featkit._frontend.steps.base import (
    Constants,
    Padded,
    Step,
    StepProgram,
    gather_frames,
    utt2spk_option,
)
from featkit._frontend.steps.cmvn_statistics import CmvnNormaliser, ShiftAndScale, skip_cmvn_columns
from featkit._frontend.steps.column_kernels import (
    VECTOR_COLUMNS,
    as_contiguous_floats,
    column_vectors,
    vector_at,
)
from featkit._frontend.steps.options import parse_skip_dims
from featkit._jit import loader
from featkit._jit.arena import address_of
from featkit._options.declare import option, option_group
from featkit._rows import Array, Rows, read_rows

if TYPE_CHECKING:
    from torch import Tensor

    from featkit._jit.program import KernelProgram
    from featkit._jit.values import Value

_Integers = TypeVar("_Integers", Array, "Tensor")

_LEAST_SLIDING_VARIANCE = 1e-10  # Kaldi's floor in a window


@option_group
class ApplyCmvn(StepProgram):
    """Normalise by STATS: one matrix for all, or a table by utterance or by speaker."""

    name = "apply-cmvn"
    argument = "STATS"
    changes_energy = True
    utt2spk: str = utt2spk_option()
    norm_means: bool = option(True, "If false, nothing is changed.")
    norm_vars: bool = option(False, "Divide by the standard deviations too.")
    reverse: bool = option(False, "Give normalised features these means and deviations.")
    skip_dims: str = option("", "Columns to leave as they are, such as 13:14:15.", metavar="N:...")

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_skip_dims(self.skip_dims, "--skip-dims")  # Refuse a mistake before any file is read.
        if self.norm_vars and not self.norm_means:
            raise UsageError("--norm-vars needs --norm-means")

    @property
    def opens_argument(self) -> bool:
        return self.norm_means

    def for_matrix(self, matrix: Array) -> Self:
        if isinstance(matrix, ShiftAndScale):
            return dataclasses.replace(self, norm_vars=True)
        return self

    def step(self, argument: Array) -> Step:
        if not self.norm_means:
            return IdentityStep()
        statistics = skip_cmvn_columns(argument, parse_skip_dims(self.skip_dims, "--skip-dims"))
        return CmvnNormaliser(statistics, variances=self.norm_vars, reverse=self.reverse)


class IdentityStep(Step):
    """apply-cmvn --norm-means=false, which Kaldi's scripts use to turn normalisation off."""

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        return read_rows(source, first, stop)

    def on_tensors(self, values: "Tensor", lengths: "Tensor", constants: Constants) -> Padded:
        return values, lengths


@option_group
class ApplyCmvnSliding(StepProgram):
    """Normalise each frame by a window of the frames before it, or around it."""

    name = "apply-cmvn-sliding"
    changes_energy = True
    cmn_window: int = option(600, "Frames in the window.", low=1, high=10**9)
    center: bool = option(False, "Put the frame in the window's middle, and not at its end.")
    min_cmn_window: int = option(100, "The least window at the start.", low=0, high=10**9)
    norm_vars: bool = option(False, "Divide by the standard deviations too.")
    max_warnings: int = option(5, "", hidden=True)  # Kaldi has it. Here it does nothing.

    def step(self, argument: None) -> Step:
        return SlidingCmvn(self.cmn_window, self.center, self.min_cmn_window, self.norm_vars)


@dataclasses.dataclass(repr=False, eq=False)
class SlidingCmvn(Step):
    """Normalises each frame by a window that is centred on it, or else ends with it.

    A window that ends with its frame has at least `min_window` frames, so near the start it looks
    ahead. A window that would pass an end of the utterance is moved inside.
    """

    window: int
    is_centred: bool
    min_window: int
    with_variances: bool

    def _window_bounds(
        self, rows: _Integers, count: _Integers | int
    ) -> tuple[_Integers, _Integers]:
        """The start and the stop of the window of each of these rows, among `count` frames."""
        starts = (rows - (self.window // 2 if self.is_centred else self.window)).clip(0)
        stops = starts + self.window if self.is_centred else (rows + 1).clip(self.min_window)
        overshoot = (stops - count).clip(0)
        return (starts - overshoot).clip(0), stops - overshoot

    @property
    def _period(self) -> int:
        """The running sums start anew at each multiple of this, so any block has the same bits."""
        return max(256, self.window)

    def ready(self, rows: int) -> int:
        if self.is_centred:
            return rows - (self.window - 1) // 2 if rows >= self.window else 0
        return rows if rows >= self.min_window else 0

    def first_needed(self, row: int) -> int:
        return row - row % self._period - max(self.window, self.min_window)

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        period = self._period
        first_anchor = first - first % period
        starts, stops = self._window_bounds(np.arange(first_anchor, stop), source.shape[0])
        low = int(starts[0])
        frames = as_contiguous_floats(read_rows(source, low, int(stops[-1])))
        columns = frames.shape[1]
        result = np.empty((stop - first, columns), np.float32)

        # The kernel takes the addresses that row 0 of each array would have.
        matrices = address_of(frames) - 4 * columns * low, address_of(result) - 4 * columns * first
        bounds = address_of(starts) - 8 * first_anchor, address_of(stops) - 8 * first_anchor
        calls = [
            (*matrices, anchor, columns, *bounds, first, min(stop, anchor + period))
            for anchor in range(first_anchor, stop, period)
        ]
        loader.call_each(__name__, (self.with_variances, columns % VECTOR_COLUMNS), calls)
        return result

    def on_tensors(self, values: "Tensor", lengths: "Tensor", constants: Constants) -> Padded:
        import torch

        rows = torch.arange(values.shape[1], device=values.device)
        values = values.double()
        starts, stops = self._window_bounds(rows, lengths[:, None])
        count = (stops - starts).clamp(min=1)[..., None]

        def window_means(terms: "Tensor") -> "Tensor":
            sums = torch.nn.functional.pad(terms.cumsum(1), (0, 0, 1, 0))
            return (gather_frames(sums, stops) - gather_frames(sums, starts)).div(count)

        mean = window_means(values)
        result = values - mean
        if self.with_variances:
            variance = window_means(values * values) - mean * mean
            deviation = variance.clamp(min=_LEAST_SLIDING_VARIANCE).sqrt()
            result = (result / deviation).masked_fill(count == 1, 0)
        return result.float(), lengths


def generate(program: "KernelProgram", shape: tuple[bool, int]) -> None:
    """Write kernel(source, result, anchor, columns, starts, stops, first, stop) for `SlidingCmvn`.

    The kernel keeps running sums in float64 from row `anchor` on, and writes the rows from `first`.
    """
    from featkit._jit.values import F32, F64, I64, vector_type

    with_variances, remainder = shape
    f = program.function("kernel", 8)
    source, result, anchor, columns, starts, stops, first, stop = f.arguments

    def load(row: "Value", column: "Value", width: int) -> "Value":
        return vector_at(source.pointer_to(F32), row * columns + column, width)[0].to(F64)

    for column, width in column_vectors(f, columns, remainder):
        sums, squares = (f.variable(f.constant(vector_type(F64, width), 0)) for _ in range(2))
        low, high = (f.variable(starts.pointer_to(I64)[anchor]) for _ in range(2))
        with f.loop(anchor, stop) as row:
            # Subtract the frames that leave the window, and add those that enter it.
            for edge, bounds, sign in ((low, starts, -1), (high, stops, 1)):
                old_edge = edge.value
                new_edge = bounds.pointer_to(I64)[row]
                with f.loop(old_edge, new_edge) as passed:
                    old_sums = sums.value
                    frame = load(passed, column, width)
                    sums.value = old_sums + frame * sign
                    squares.value += frame * frame * sign
                edge.value = new_edge
            with f.when(row >= first):
                share = (f.constant(F64, 1) / (high.value - low.value).to(F64)).spread(width)
                frame = load(row, column, width)
                mean = sums.value * share
                normalised = (frame - mean).to(F32)
                if with_variances:  # As in Kaldi, a window of one frame gives zero.
                    variance = (squares.value * share - mean * mean).to(F32)
                    scaled = normalised / variance.at_least(_LEAST_SLIDING_VARIANCE).sqrt()
                    normalised = (high.value - low.value > 1).choose(scaled, 0)
                vector_at(result.pointer_to(F32), row * columns + column, width)[0] = normalised
    f.finish()
