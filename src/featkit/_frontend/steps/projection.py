"""The step transform-feats: multiply each frame by a matrix, as for LDA or fMLLR."""

import functools
from typing import TYPE_CHECKING

import numpy as np

from featkit._errors import DataError
from featkit._frontend.steps.base import Constants, Padded, Step, StepProgram, utt2spk_option
from featkit._frontend.steps.column_kernels import (
    VECTOR_COLUMNS,
    as_contiguous_floats,
    column_vectors,
    vector_at,
)
from featkit._jit import loader
from featkit._jit.arena import address_of
from featkit._options.declare import option_group
from featkit._rows import Array, Rows, read_rows

if TYPE_CHECKING:
    from torch import Tensor

    from featkit._jit.program import KernelProgram


@option_group
class TransformFeats(StepProgram):
    """Multiply each frame by MATRIX: one for all, or a table by utterance or by speaker. A column
    more than the frames have is an offset."""

    name = "transform-feats"
    argument = "MATRIX"
    changes_energy = True
    utt2spk_needs_table = False  # Kaldi's scripts pass it whichever kind of transform they have.
    utt2spk: str = utt2spk_option()

    def step(self, argument: Array) -> Step:
        return Projection(argument)


class Projection(Step):
    """The matrix has a column for each column of a frame, and perhaps one more of offsets."""

    def __init__(self, matrix: Array) -> None:
        matrix = np.atleast_2d(matrix)  # Text on one line is read as a vector.
        if matrix.ndim != 2 or not matrix.size or not (abs(matrix) < 1e38).all():
            cause = f"a transform is a matrix of numbers, and this is {matrix.shape} or NaN"
            raise DataError(cause)
        self._matrix = as_contiguous_floats(matrix)

    @functools.cached_property
    def _weights(self) -> Array:
        """The matrix transposed, then zeros: for any missing offsets, and to end a whole vector."""
        return np.append(self._matrix.T, np.zeros(len(self._matrix) + VECTOR_COLUMNS, np.float32))

    def row_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        outputs, inputs = self._matrix.shape
        if inputs - shape[0] not in (0, 1):
            cause = f"a transform of {outputs} by {inputs} does not fit {shape[0]} columns"
            raise DataError(cause)
        return (outputs,)

    def read(self, source: Array | Rows, first: int, stop: int) -> Array:
        frames = as_contiguous_floats(read_rows(source, first, stop))
        rows, inputs = frames.shape
        outputs = len(self._matrix)
        result = np.empty((rows, outputs), np.float32)
        weights = address_of(self._weights)
        call = address_of(frames), address_of(result), rows, outputs, weights, inputs, 0, 0
        loader.call_each(__name__, outputs % VECTOR_COLUMNS, [call])
        return result

    def torch_constants(self) -> dict[str, Array]:
        return {"weights": self._matrix.T}

    def on_tensors(self, values: "Tensor", lengths: "Tensor", constants: Constants) -> Padded:
        weights = constants["weights"].double()  # Autocast and TF32 leave float64 alone.
        inputs = values.shape[2]
        offsets = weights[inputs:].sum(0)  # of one row, or of none
        return (values.double() @ weights[:inputs] + offsets).float(), lengths


def generate(program: "KernelProgram", remainder: int) -> None:
    """Write kernel(source, result, rows, outputs, weights, inputs, unused, unused).

    The weights have a row for each input, and then one of offsets. They are read in whole vectors.
    """
    from featkit._jit.values import F32

    f = program.function("kernel", 8)
    source, result, rows, outputs, weights, inputs, *_ = f.arguments
    rows_at_once = f.lanes * 3 // 4
    with f.loop(0, rows, rows_at_once) as first:
        group = [(first + row).at_most(rows - 1) for row in range(rows_at_once)]
        frames = [source.pointer_to(F32) + row * inputs for row in group]
        for column, width in column_vectors(f, outputs, remainder):
            band = weights.pointer_to(F32) + column
            totals = [
                f.variable(vector_at(band, inputs * outputs, VECTOR_COLUMNS)[0]) for _ in group
            ]
            with f.loop(0, inputs) as i:
                weight = vector_at(band, i * outputs, VECTOR_COLUMNS)[0]
                for frame, total in zip(frames, totals, strict=True):
                    total.value = frame[i].spread(VECTOR_COLUMNS).mul_add(weight, total.value)
            for row, total in zip(group, totals, strict=True):
                target = vector_at(result.pointer_to(F32), row * outputs + column, width)
                target[0] = total.value.pick(range(width))
    f.finish()
