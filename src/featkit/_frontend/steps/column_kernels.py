"""What the kernels of deltas, sliding CMVN and transforms share: vectors across the columns.

These kernels compute each row on its own and in a fixed order. So a row's bits do not depend on
the block that it is in, as they would with BLAS.

A vector holds `VECTOR_COLUMNS` neighbouring columns. The columns that are left over get one
narrower vector, so a kernel is compiled for that remainder.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from featkit._rows import Array

if TYPE_CHECKING:
    from featkit._jit.program import KernelFunction
    from featkit._jit.values import Pointer, Value

VECTOR_COLUMNS = 16  # on any processor


def as_contiguous_floats(values: Array) -> Array:
    return np.ascontiguousarray(values, np.float32)


def column_vectors(
    f: "KernelFunction", columns: "Value", remainder: int
) -> Iterator[tuple["Value", int]]:
    """Yield the first column and the width of a vector: inside a loop, then for any remainder.

    So the body of the caller's `for` is written once or twice, and covers all columns.
    """
    with f.loop(0, columns - remainder, VECTOR_COLUMNS) as column:
        yield column, VECTOR_COLUMNS
    if remainder:
        yield columns - remainder, remainder


def vector_at(floats: "Pointer", index: "Value", width: int) -> "Pointer":
    """The place of `width` floats from this index on."""
    from featkit._jit.values import F32, vector_type

    return (floats + index).view(vector_type(F32, width))
