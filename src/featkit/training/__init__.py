"""Datasets, batches and loaders for training. Only `make_loader` and tensors need torch.

The names in `__all__` are public, and every submodule is private. A batch is made in four stages:

    _sampler     plans which indices make up each batch, from lengths alone
    _datasets/   turns an index into an item: `FeatureDataset` reads it, `AudioDataset` computes it
    _batches     pads the items into a `PaddedBatch`; `_collator` does that for transformers
    _loaders/    runs those stages in torch's workers, and can stop and resume

Nothing random depends on what ran before it (`_seeding`). That is why a resumed run has the same
batches as an unbroken one, with any number of workers.
"""

from featkit.training._augment import SpecAugment
from featkit.training._batches import PaddedBatch, PaddedData
from featkit.training._collator import TrainerCollator
from featkit.training._datasets.audio import AudioDataset
from featkit.training._datasets.features import FeatureDataset
from featkit.training._loaders.api import make_loader
from featkit.training._loaders.base import Loader as Loader
from featkit.training._sampler import BatchSampler

__all__ = [
    "AudioDataset",
    "BatchSampler",
    "FeatureDataset",
    "PaddedBatch",
    "PaddedData",
    "SpecAugment",
    "TrainerCollator",
    "make_loader",
]

# A pickle names the module of each class. With the public one there, private files may move.
# `Loader` is what `make_loader` returns. Users never call it, so it is not in `__all__`.
for _name in (*__all__, "Loader"):
    globals()[_name].__module__ = __name__


def __dir__() -> list[str]:
    return __all__
