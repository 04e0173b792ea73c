"""Speech features for any model, fast, with no utterance lost in silence.

The public interface is `__all__`, here and in `featkit.training` and `featkit.adapters`. Every
other module is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from featkit import _former
from featkit._errors import DataError, FeatkitError, UsageError
from featkit._version import VERSION

if TYPE_CHECKING:
    from featkit._commands.cmvn import compute_cmvn
    from featkit._commands.convert import convert
    from featkit._commands.data_dir import extract_data_dir
    from featkit._commands.extract import extract_fbank, extract_features, extract_mfcc
    from featkit._commands.inspection.survey import inspect
    from featkit._commands.pack import pack
    from featkit._commands.slice import slice_features
    from featkit._commands.vad import compute_vad
    from featkit._corpus.api import open_corpus
    from featkit._frontend.front_end import FrontEnd
    from featkit._frontend.functions import fbank, mfcc
    from featkit._frontend.load_audio import load_audio
    from featkit._tables.api import load, open_table, read, write

__version__ = VERSION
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
    "open_corpus",
    "open_table",
    "pack",
    "read",
    "slice_features",
    "write",
]

# Each name is imported on its first use, so that `featkit --help` does not wait for NumPy and LLVM.
# The classes that these functions return are here too, since their pickles name this module.
_NAMES_BY_MODULE = {
    "_commands.cmvn": ["compute_cmvn"],
    "_commands.convert": ["convert"],
    "_commands.data_dir": ["extract_data_dir"],
    "_commands.extract": ["extract_fbank", "extract_features", "extract_mfcc"],
    "_commands.inspection.survey": ["inspect"],
    "_commands.pack": ["pack", "PackSummary", "AudioPackSummary"],
    "_commands.slice": ["slice_features", "SliceSummary"],
    "_commands.vad": ["compute_vad"],
    "_corpus.api": ["open_corpus", "AudioCorpus", "CorpusUtterance"],
    "_frontend.front_end": ["FrontEnd"],
    "_frontend.functions": ["fbank", "mfcc"],
    "_frontend.load_audio": ["load_audio"],
    "_frontend.module": ["FrontEndModule"],
    "_frontend.stream": ["FeatureStream"],
    "_job.summaries": ["Summary", "TableSummary"],
    "_parts.driver": ["DirectorySummary", "PartsSummary", "TablePartsSummary"],
    "_tables.api": ["load", "open_table", "read", "write", "Table", "WritableTable"],
}

_former.register()


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            globals()[name] = value = getattr(import_module(f"featkit.{module}"), name)
            value.__module__ = "featkit"  # A pickled function then names no private module either.
            return value
    raise AttributeError(f"module 'featkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
