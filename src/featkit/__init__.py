"""Kaldi's speech features, fast, with no utterance lost in silence.

The names in `__all__` are the whole public interface. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from featkit.errors import DataError, FeatkitError, UsageError

if TYPE_CHECKING:
    from featkit.features.api import fbank
    from featkit.jobs.extract import extract_fbank
    from featkit.tables.writing import write

__version__ = "0.1.0"
__all__ = ["DataError", "FeatkitError", "UsageError", "extract_fbank", "fbank", "write"]

# Imported on first use, so that `featkit --help` does not wait for NumPy and LLVM.
_HOMES = {
    "extract_fbank": "featkit.jobs.extract",
    "fbank": "featkit.features.api",
    "write": "featkit.tables.writing",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'featkit' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
