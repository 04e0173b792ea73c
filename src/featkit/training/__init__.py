"""Datasets, batches and loaders. Only `make_loader` needs torch.

The names in `__all__` are public. Every submodule is private.
"""

from featkit.training.augment import SpecAugment
from featkit.training.batches import PaddedBatch, PaddedData
from featkit.training.dataset import FeatureDataset
from featkit.training.loader import make_loader
from featkit.training.sampler import BatchSampler

__all__ = [
    "BatchSampler",
    "FeatureDataset",
    "PaddedBatch",
    "PaddedData",
    "SpecAugment",
    "make_loader",
]
