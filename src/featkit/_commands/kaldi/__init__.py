"""Kaldi's programs by their own names. Each is its options, and a few lines over the job loop."""

import importlib
from typing import TYPE_CHECKING

from featkit._frontend.options import STEP_USAGES

if TYPE_CHECKING:
    from featkit._commands.kaldi.base import KaldiProgram

_HOMES = {
    "features": "compute-fbank-feats compute-mfcc-feats compute-plp-feats "
    "compute-spectrogram-feats compute-kaldi-pitch-feats",
    "steps": " ".join([*(usage.split()[0] for usage in STEP_USAGES), "compute-vad"]),
    "statistics": "compute-cmvn-stats compute-cmvn-stats-two-channel modify-cmvn-stats",
    "copies": "copy-feats copy-matrix copy-vector subset-feats extract-feature-segments",
    "pasting": "paste-feats",
    "sizes": "feat-to-dim feat-to-len",
    "waves": "extract-segments wav-copy wav-to-duration",
}
# Each module is imported when it is needed, since a recipe starts thousands of these.
PROGRAMS = {name: module for module, names in _HOMES.items() for name in names.split()}


def tool(name: str) -> "KaldiProgram":
    found: KaldiProgram = importlib.import_module(f"{__name__}.{PROGRAMS[name]}").TOOLS[name]
    return found
