"""`make_loader`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from featkit._errors import UsageError
from featkit._options.keywords import explains_type_errors
from featkit.training._batches import PaddedBatch, import_torch
from featkit.training._datasets.options import unknown_keyword
from featkit.training._loaders.base import Loader
from featkit.training._loaders.iterable import IterableLoader
from featkit.training._loaders.map_style import BatchFetcher, MapLoader, as_it_is
from featkit.training._loaders.schedules import BatchSchedule, ForeignSchedule, PlannedSchedule
from featkit.training._sampler import GroupBatchSampler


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
    """Batches of any dataset, which can stop and resume. Other `options` go to torch's DataLoader.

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
    for name in options.keys() - inspect.signature(torch.utils.data.DataLoader).parameters.keys():
        raise unknown_keyword("make_loader", name)
    if looped_nominal_epoch is not None and looped_nominal_epoch < 1:
        raise UsageError(f"looped_nominal_epoch must be at least 1, not {looped_nominal_epoch}")
    if not options.get("in_order", True):
        raise UsageError("batches that come in any order could not be resumed", "Drop in_order.")
    # Otherwise each start of an epoch, or of a resumed run, would draw from the model's generator.
    options.setdefault("generator", torch.Generator().manual_seed(int(seed)))
    padded = collate_fn or functools.partial(PaddedBatch, tensors=True)
    foreign = sampler if batch_sampler is None else batch_sampler

    if isinstance(dataset, torch.utils.data.IterableDataset):
        if shuffle or max_frames or rank or world_size or foreign is not None:
            raise UsageError(
                "an iterable dataset has its own order: no shuffle, max_frames, rank or sampler"
            )
        collate = padded if batch_size else collate_fn or as_it_is
        options |= {"batch_size": batch_size, "collate_fn": collate, "drop_last": drop_last}
        return IterableLoader(dataset, looped_nominal_epoch, options)

    schedule: BatchSchedule
    if foreign is None:
        own = GroupBatchSampler(
            dataset,
            1 if batch_size is max_frames is None else batch_size,
            max_frames=max_frames,
            lengths=lengths,
            shuffle=shuffle,
            drop_last=drop_last,
            seed=seed,
            rank=rank,
            world_size=world_size or None,
        )
        schedule = PlannedSchedule(own)
    elif shuffle or max_frames or rank or world_size:
        raise UsageError("a sampler sets the order, so it goes with no shuffle, max_frames or rank")
    elif batch_sampler is not None and (sampler is not None or batch_size or drop_last):
        raise UsageError("a batch_sampler goes with no sampler, batch_size or drop_last")
    else:
        size = None if batch_sampler is not None else batch_size or 1
        schedule = ForeignSchedule(foreign, size, drop_last, seed)
    fetcher = BatchFetcher(dataset, collate_fn, seed)
    return MapLoader(dataset, looped_nominal_epoch, schedule, fetcher, options)
