"""Speech features for any model, fast, with no utterance lost in silence.

The public interface is `__all__`, here and in `featkit.training` and `featkit.adapters`. Every
other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from featkit import _former
from featkit._errors import DataError, FeatkitError, UsageError

if TYPE_CHECKING:
    from featkit._commands.cmvn import compute_cmvn
    from featkit._commands.convert import convert
    from featkit._commands.data_dir import extract_data_dir
    from featkit._commands.extract import extract_fbank, extract_features, extract_mfcc
    from featkit._commands.inspection.survey import inspect
    from featkit._commands.pack import pack
    from featkit._commands.slice import slice_features
    from featkit._commands.vad import compute_vad
    from featkit._frontend.front_end import FrontEnd
    from featkit._frontend.functions import fbank, mfcc
    from featkit._frontend.load_audio import load_audio
    from featkit._tables.api import load, open_table, read, write

__version__ = "0.2.0"
__all__ = [
    "DataError",
    "FeatkitError",
    "FrontEnd",
    "UsageError",
    "compute_cmvn",
    "compute_vad",
    "convert",
    "extract_data_dir",
    "extract_fbank",
    "extract_features",
    "extract_mfcc",
    "fbank",
    "inspect",
    "load",
    "load_audio",
    "mfcc",
    "open_table",
    "pack",
    "read",
    "slice_features",
    "write",
]

# Imported on first use, so that `featkit --help` does not wait for NumPy and LLVM.
_HOMES = {
    "FrontEnd": "featkit._frontend.front_end",
    "compute_cmvn": "featkit._commands.cmvn",
    "compute_vad": "featkit._commands.vad",
    "convert": "featkit._commands.convert",
    "extract_data_dir": "featkit._commands.data_dir",
    "inspect": "featkit._commands.inspection.survey",
    "load_audio": "featkit._frontend.load_audio",
    "pack": "featkit._commands.pack",
    "slice_features": "featkit._commands.slice",
    **dict.fromkeys(
        ("extract_fbank", "extract_features", "extract_mfcc"), "featkit._commands.extract"
    ),
    **dict.fromkeys(("fbank", "mfcc"), "featkit._frontend.functions"),
    **dict.fromkeys(("load", "open_table", "read", "write"), "featkit._tables.api"),
}

_former.register()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'featkit' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
