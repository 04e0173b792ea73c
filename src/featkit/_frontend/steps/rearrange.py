"""The steps that move frames or columns about, and change no value.

They are splice-feats, subsample-feats and select-feats, and the pasting of other features.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from featkit._engines.plan import Count
from featkit._errors import DataError, UsageError
from featkit._frontend.steps.base import Constants, Padded, Step, StepProgram, take_rows
from featkit._frontend.steps.options import parse_columns
from featkit._frontend.steps.transforms import FrameStacker
from featkit._options.declare import option, option_group
from featkit._rows import Array, Rows, read_rows

if TYPE_CHECKING:
    from torch import Tensor

_MAX_FRAMES = 10**6


@option_group
class SpliceFeats(StepProgram):
    """Put each frame's neighbours beside it. The end frames are repeated."""

    name = "splice-feats"
    left_context: int = option(4, "Frames before it.", low=0, high=_MAX_FRAMES)
    right_context: int = option(4, "Frames after it.", low=0, high=_MAX_FRAMES)

    def step(self, argument: None) -> Step:
        size = self.left_context + 1 + self.right_context
        return FrameStacker(size, shift=1, lead=self.left_context, fill=None)


@option_group
class SubsampleFeats(StepProgram):
    """Keep every nth frame, or repeat each."""

    name = "subsample-feats"
    n: int = option(
        1, "The step, or below 0 how often to give each frame.", low=-_MAX_FRAMES, high=_MAX_FRAMES
    )
    offset: int = option(0, "The first frame to keep.", low=0, high=10**9)

    def step(self, argument: None) -> Step:
        if not self.n or (self.n < 0 and self.offset):
            raise UsageError("--n cannot be 0, nor below that with --offset")
        return Subsampler(stride=max(1, self.n), offset=self.offset, repeats=max(1, -self.n))


@dataclass(repr=False, eq=False)
class Subsampler(Step):
    """Keeps every `stride`th frame from the `offset` on, and gives each `repeats` times."""

    stride: int
    offset: int
    repeats: int

    def __post_init__(self) -> None:
        self.pace = self.stride / self.repeats

    def count(self, rows: int) -> int:
        return max(0, self._frames_kept(rows)) * self.repeats

    def _frames_kept(self, frames: Count) -> Count:
        return (frames + (self.stride - 1 - self.offset)) // self.stride

    def _source_row(self, row: Count) -> Count:
        return row // self.repeats * self.stride + self.offset

    def first_needed(self, row: int) -> int:
        return self._source_row(row)

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        return take_rows(source, self._source_row(np.arange(first, stop, dtype=np.int64)))

    def on_tensors(self, values: "Tensor", lengths: "Tensor", constants: Constants) -> Padded:
        import torch

        rows = torch.arange(self._frames_kept(values.shape[1]) * self.repeats, device=values.device)
        new_lengths = self._frames_kept(lengths).clamp(min=0) * self.repeats
        return values[:, self._source_row(rows)], new_lengths


@option_group
class SelectFeats(StepProgram):
    """Keep these COLUMNS, in this order: such as 0,24-22,3-12."""

    name = "select-feats"
    argument = "COLUMNS"
    opens_argument = False

    def step(self, argument: str) -> Step:
        return ColumnSelector(parse_columns(argument, "the columns"))


class ColumnSelector(Step):
    """Keeps these columns, in this order."""

    def __init__(self, columns: Sequence[int]) -> None:
        self._columns = np.array(columns)
        self._highest = max(columns)

    def row_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self._highest >= shape[0]:
            cause = f"there is no column {self._highest}, of {shape[0]}"
            raise DataError(cause, "They count from 0.")
        return self._columns.shape

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        # `row_shape` has checked the columns, and "clip" spares NumPy its own check.
        return read_rows(source, first, stop).take(self._columns, axis=1, mode="clip")

    def torch_constants(self) -> dict[str, Array]:
        return {"columns": self._columns}

    def on_tensors(self, values: "Tensor", lengths: "Tensor", constants: Constants) -> Padded:
        return values[..., constants["columns"]], lengths


@dataclass(repr=False, eq=False)
class ColumnPaster(Step):
    """Appends the columns of `others`, for as many frames as the shortest matrix has.

    This is paste-feats and --with-pitch. It has several inputs, so it is no step of --then.
    """

    others: Sequence[Array | Rows]
    tolerance: int  # by how many frames the lengths may differ

    def count(self, rows: int) -> int:
        counts = [rows, *(other.shape[0] for other in self.others)]
        if max(counts) - min(counts) > self.tolerance:
            raise DataError(
                f"there are {' and '.join(map(str, counts))} frames to join, which is more than "
                f"{self.tolerance} apart",
                "Give all the same framing. If the shift is not whole samples, resample with "
                "--sample-frequency 16000 --allow-downsample.",
            )
        return min(counts)

    def row_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (shape[0] + sum(other.shape[1] for other in self.others),)

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        parts = [read_rows(matrix, first, stop) for matrix in (source, *self.others)]
        return np.concatenate(parts, axis=1, dtype=np.float32)
