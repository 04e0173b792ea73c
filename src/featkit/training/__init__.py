"""Datasets, batches and loaders. Only `make_loader` needs torch.

The names in `__all__` are public. Every submodule is private.
"""

from featkit.training._augment import SpecAugment
from featkit.training._batches import PaddedBatch, PaddedData
from featkit.training._datasets.audio import AudioDataset
from featkit.training._datasets.features import FeatureDataset
from featkit.training._loaders.api import make_loader
from featkit.training._sampler import BatchSampler

__all__ = [
    "AudioDataset",
    "BatchSampler",
    "FeatureDataset",
    "PaddedBatch",
    "PaddedData",
    "SpecAugment",
    "make_loader",
]
