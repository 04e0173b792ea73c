"""The names of Kaldi's programs, and the module that defines each.

A recipe starts these programs thousands of times, so only the one module that is needed is
imported. `featkit kaldi --help` imports none of them, and no NumPy.
"""

import importlib
from typing import TYPE_CHECKING

from featkit._frontend.steps.options import STEP_USAGES

if TYPE_CHECKING:
    from featkit._commands.kaldi.program import KaldiProgram

_NAMES_BY_MODULE = {
    "features": [
        "compute-fbank-feats",
        "compute-mfcc-feats",
        "compute-plp-feats",
        "compute-spectrogram-feats",
        "compute-kaldi-pitch-feats",
    ],
    "steps": [*(usage.split()[0] for usage in STEP_USAGES), "compute-vad"],
    "statistics": ["compute-cmvn-stats", "compute-cmvn-stats-two-channel", "modify-cmvn-stats"],
    "copies": [
        "copy-feats",
        "copy-matrix",
        "copy-vector",
        "subset-feats",
        "extract-feature-segments",
    ],
    "pasting": ["paste-feats"],
    "sizes": ["feat-to-dim", "feat-to-len"],
    "waves": ["extract-segments", "wav-copy", "wav-to-duration"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
PROGRAM_NAMES = tuple(_MODULE_OF)


def load_program(name: str) -> "KaldiProgram":
    module = importlib.import_module(f"featkit._commands.kaldi.{_MODULE_OF[name]}")
    programs: list[KaldiProgram] = module.PROGRAMS
    return next(program for program in programs if program.name == name)
