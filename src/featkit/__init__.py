"""Kaldi's speech features, fast, with no utterance lost in silence.

The public interface is `__all__`, here and in `featkit.training`. Every other module is private.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from featkit import _former
from featkit._errors import DataError, FeatkitError, UsageError

if TYPE_CHECKING:
    from featkit._features.api import fbank, mfcc
    from featkit._jobs.cmvn import compute_cmvn
    from featkit._jobs.convert import convert
    from featkit._jobs.directory import extract_data_dir
    from featkit._jobs.extract import extract_fbank, extract_mfcc
    from featkit._jobs.inspection import inspect
    from featkit._jobs.packing import pack
    from featkit._jobs.slicing import slice_features
    from featkit._tables.api import load, open_table, read, write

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
    "compute_cmvn": "featkit._jobs.cmvn",
    "convert": "featkit._jobs.convert",
    "extract_data_dir": "featkit._jobs.directory",
    "inspect": "featkit._jobs.inspection",
    "pack": "featkit._jobs.packing",
    "slice_features": "featkit._jobs.slicing",
    **dict.fromkeys(("extract_fbank", "extract_mfcc"), "featkit._jobs.extract"),
    **dict.fromkeys(("fbank", "mfcc"), "featkit._features.api"),
    **dict.fromkeys(("load", "open_table", "read", "write"), "featkit._tables.api"),
}

sys.meta_path.insert(0, _former.Importer())


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'featkit' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
