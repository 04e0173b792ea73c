"""Both adapters replace code that is private to another library, and that a later version or a
changed attribute may give another meaning. So each compares itself with that code on one signal."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from featkit._errors import DataError
from featkit._rows import Array

# The mean difference, as a share of the values' standard deviation. Rounding comes to a fifth of it
# at worst, and frames that start one sample late at 44.1 kHz to about four times it.
_TOLERANCE = 2e-4
_AS_IT_IS = "Use the extractor as it is, without the adapter."


def signal(rate: int) -> Array:
    """About a second of noise, of an odd length that leaves part of a frame over."""
    return np.random.default_rng(0).normal(0, 0.1, (rate + 122) | 1).astype(np.float32)


def agree(ours: Any, theirs: Any) -> bool:
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    return ours.shape == theirs.shape and bool(
        abs(ours - theirs).mean() < _TOLERANCE * theirs.std()
    )


def unknown(extractor: object) -> DataError:
    cause = (
        f"this {type(extractor).__name__} is not the one that featkit knows: with its version and "
        "its settings, the two give different features"
    )
    return DataError(cause, _AS_IT_IS)


@contextlib.contextmanager
def adapting() -> Iterator[None]:
    """The readers of models' configs suggest flags, which an adapter does not have."""
    try:
        yield
    except DataError as error:
        raise DataError(error.message, _AS_IT_IS) from None
