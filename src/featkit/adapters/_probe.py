"""The check that an adapter gives the features of the code that it replaces.

Both adapters replace code that is private to another library. A later version of that library, or
a changed attribute, may give that code another meaning. So each adapter runs both on a probe
signal, and refuses to go on if they differ.
"""

import contextlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from featkit._errors import DataError
from featkit._rows import Array

# The mean difference, as a share of the values' standard deviation. Rounding comes to a fifth of it
# at worst, and frames that start one sample late at 44.1 kHz to about four times it.
_TOLERANCE = 2e-4
_NO_ADAPTER_HINT = "Use the extractor as it is, without the adapter."


def probe_signal(rate: int) -> Array:
    """About a second of noise, of an odd length that leaves part of a frame over."""
    return np.random.default_rng(0).normal(0, 0.1, (rate + 122) | 1).astype(np.float32)


def features_agree(ours: ArrayLike, theirs: ArrayLike) -> bool:
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape:
        return False
    return bool(abs(ours - theirs).mean() < _TOLERANCE * theirs.std())


def mismatch_error(extractor: object) -> DataError:
    cause = (
        f"this {type(extractor).__name__} is not the one that featkit knows: with its version and "
        "its settings, the two give different features"
    )
    return DataError(cause, _NO_ADAPTER_HINT)


@contextlib.contextmanager
def with_adapter_hint() -> Iterator[None]:
    """Replace the hint of an error from reading a config: it suggests flags, which do not apply."""
    try:
        yield
    except DataError as error:
        raise DataError(error.message, _NO_ADAPTER_HINT) from None
