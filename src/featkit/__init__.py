"""Kaldi's speech features, fast, with no utterance lost in silence.

The public interface is `__all__`, here and in `featkit.training`. Every other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from featkit.errors import DataError, FeatkitError, UsageError

if TYPE_CHECKING:
    from featkit.features.api import fbank, mfcc
    from featkit.jobs.cmvn import compute_cmvn
    from featkit.jobs.convert import convert
    from featkit.jobs.directory import extract_data_dir
    from featkit.jobs.extract import extract_fbank, extract_mfcc
    from featkit.jobs.inspection import inspect
    from featkit.jobs.packing import pack
    from featkit.jobs.slicing import slice_features
    from featkit.tables.api import load, open_table, read, write

__version__ = "0.1.0"
__all__ = [
    "DataError",
    "FeatkitError",
    "UsageError",
    "compute_cmvn",
    "convert",
    "extract_data_dir",
    "extract_fbank",
    "extract_mfcc",
    "fbank",
    "inspect",
    "load",
    "mfcc",
    "open_table",
    "pack",
    "read",
    "slice_features",
    "write",
]

# Imported on first use, so that `featkit --help` does not wait for NumPy and LLVM.
_HOMES = {
    "compute_cmvn": "featkit.jobs.cmvn",
    "convert": "featkit.jobs.convert",
    "extract_data_dir": "featkit.jobs.directory",
    "inspect": "featkit.jobs.inspection",
    "pack": "featkit.jobs.packing",
    "slice_features": "featkit.jobs.slicing",
    **dict.fromkeys(("extract_fbank", "extract_mfcc"), "featkit.jobs.extract"),
    **dict.fromkeys(("fbank", "mfcc"), "featkit.features.api"),
    **dict.fromkeys(("load", "open_table", "read", "write"), "featkit.tables.api"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'featkit' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
