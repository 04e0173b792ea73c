"""`make_loader`: checks its arguments, and builds the loader that suits the dataset."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from featkit._errors import UsageError
from featkit._options.keywords import explains_type_errors
from featkit.training._batches import PaddedBatch, import_torch
from featkit.training._datasets.options import unknown_keyword_error
from featkit.training._loaders.base import Loader, no_collation
from featkit.training._loaders.iterable import IterableLoader
from featkit.training._loaders.map_style import BatchFetcher, MapLoader
from featkit.training._loaders.schedules import BatchSchedule, ForeignSchedule, PlannedSchedule
from featkit.training._sampler import ProcessGroupSampler


@explains_type_errors
def make_loader(
    dataset: Any,
    batch_size: int | None = None,
    *,
    max_frames: int | None = None,
    lengths: Any = None,
    shuffle: bool = False,
    drop_last: bool = False,
    seed: int = 0,
    sampler: Any = None,
    batch_sampler: Any = None,
    collate_fn: Callable[[Any], Any] | None = None,
    looped_nominal_epoch: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    **options: Any,
) -> Loader:
    """Return a loader of batches from any dataset, which can stop and resume.

    docs/training.md explains the arguments. Other `options`, such as `num_workers`, go to torch's
    DataLoader.

    >>> import featkit
    >>> from featkit.training import FeatureDataset, make_loader
    >>> _ = featkit.extract_fbank("clips", "feats.ark", "feats.scp")
    >>> loader = make_loader(FeatureDataset("feats.scp"), batch_size=3)
    >>> next(iter(loader))["feats"].lengths.tolist()
    [156, 192, 158]
    >>> loader.load_state_dict(loader.state_dict())
    >>> [batch["key"] for batch in loader]
    [['spk2-utt2']]
    """
    torch = import_torch()
    torch_keywords = inspect.signature(torch.utils.data.DataLoader).parameters.keys()
    if unknown := options.keys() - torch_keywords:
        raise unknown_keyword_error("make_loader", min(unknown))
    if looped_nominal_epoch is not None and looped_nominal_epoch < 1:
        raise UsageError(f"looped_nominal_epoch must be at least 1, not {looped_nominal_epoch}")
    if not options.get("in_order", True):
        raise UsageError("batches that come in any order could not be resumed", "Drop in_order.")
    # Otherwise each start of an epoch, or of a resumed run, would draw from the model's generator.
    options.setdefault("generator", torch.Generator().manual_seed(int(seed)))

    has_sampler = sampler is not None or batch_sampler is not None
    asks_for_order = shuffle or max_frames or rank or world_size
    if isinstance(dataset, torch.utils.data.IterableDataset):
        if asks_for_order or has_sampler:
            raise UsageError(
                "an iterable dataset has its own order: no shuffle, max_frames, rank or sampler"
            )
        # With no batch_size, the dataset makes its own batches.
        default = functools.partial(PaddedBatch, tensors=True) if batch_size else no_collation
        options.update(batch_size=batch_size, collate_fn=collate_fn or default, drop_last=drop_last)
        return IterableLoader(dataset, looped_nominal_epoch, options)

    schedule: BatchSchedule
    if not has_sampler:
        planner = ProcessGroupSampler(
            dataset,
            1 if batch_size is None and max_frames is None else batch_size,
            max_frames=max_frames,
            lengths=lengths,
            shuffle=shuffle,
            drop_last=drop_last,
            seed=seed,
            rank=rank,
            world_size=world_size or None,
        )
        schedule = PlannedSchedule(planner)
    elif asks_for_order:
        raise UsageError("a sampler sets the order, so it goes with no shuffle, max_frames or rank")
    elif batch_sampler is None:
        schedule = ForeignSchedule(sampler, batch_size or 1, drop_last, seed)
    elif sampler is not None or batch_size or drop_last:
        raise UsageError("a batch_sampler goes with no sampler, batch_size or drop_last")
    else:
        schedule = ForeignSchedule(batch_sampler, None, drop_last, seed)
    fetcher = BatchFetcher(dataset, collate_fn, seed)
    return MapLoader(dataset, looped_nominal_epoch, schedule, fetcher, options)
