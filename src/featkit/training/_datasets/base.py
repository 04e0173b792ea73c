"""What both datasets share: the way from an index to an item.

`dataset[index]` takes these steps, and `__getitems__` takes them for a whole batch:

1. `RecordSelection` maps the index to a record, and to the times that it has been served.
2. The subclass's `_load` reads or computes the record's features.
3. `_make_item` applies steps and augmentation, and numbers the label and the text.
4. A bad record raises its error, or with `skip_bad` is left out. `skips.py` tells how the loader
   hears of that.

Users subclass the datasets, so all that they need not know has an underscore. That includes the
members that the sampler and the loaders call.
"""

import contextlib
import functools
import itertools
import logging
import math
import operator
import sys
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from featkit._errors import DataError, raise_unless_skippable
from featkit._io.inputs import Inputs
from featkit._rows import Array
from featkit._tables.lists import parse_label_sequence
from featkit._tables.vocabulary import TokenScheme, Vocabulary, share_of_unknown
from featkit.training._augment import SeededAugmentor, noting_record
from featkit.training._batch_memory import BatchBuffer
from featkit.training._batches import import_torch, is_numeric_array
from featkit.training._datasets.options import DatasetOptions
from featkit.training._datasets.selection import Int64s, RecordDraws, RecordLimit, RecordSelection
from featkit.training._datasets.skips import (
    MAX_STAND_IN_TRIES,
    OPEN_COLLECTOR,
    SkippedRecord,
    collecting_skips,
    no_stand_in_error,
)
from featkit.training._datasets.sources import (
    Item,
    RecordSource,
    have_label_sequences,
    number_labels,
)
from featkit.training._datasets.steps import DatasetSteps
from featkit.training._datasets.tokens import TextEncoder, make_text_encoder
from featkit.training._epochs import EpochCounter, wrapped_datasets
from featkit.training._seeding import generator_for

_log = logging.getLogger(__name__)

_SAMPLED_TEXTS = 500  # of each source, for `unknown_share`


class LoadedRecord(NamedTuple):
    """What `_load` gives for a valid record."""

    fields: Item  # its key, its payload, and any text and label as the source has them
    seconds: float | None


class _ServedItem(NamedTuple):
    item: Item
    record: int
    times_served: int


class BaseDataset:
    """A subclass sets the first three attributes below, calls `_set_up`, and implements `_load`."""

    _options: DatasetOptions
    _sources: Sequence[RecordSource]
    _serves_features: bool
    _skips_bad = False  # If true, the subclass implements `_count_skips` too.
    _omitted_fields: tuple[str, ...] = ()  # which no item gets
    _is_unpickled = False  # A pickle must open even if its arguments would now be refused.

    def _load(
        self, draws: RecordDraws, buffer: BatchBuffer | None
    ) -> list[LoadedRecord | DataError]:
        """Load these records, in their order. Their arrays may be made in the batch's `buffer`."""
        raise NotImplementedError

    def _count_skips(self, skipped: list[SkippedRecord]) -> None:
        """Warn of these records, and raise an error if there have been too many."""

    # Setting up

    def _set_up(self, stored_vocabularies: list[Vocabulary], inputs: Inputs) -> None:
        """Open the steps and the tokenizer, apply the limits, and number the labels."""
        options = self._options
        self.mode = options.mode
        self._epoch_counter = EpochCounter()
        self._augmentor = None if options.augmentor is None else SeededAugmentor(options.augmentor)
        self._steps = DatasetSteps(options, inputs)
        self._text_encoder = make_text_encoder(
            options, stored_vocabularies, inputs, checks_ids=not self._is_unpickled
        )
        self._selection = RecordSelection(
            names=[source.name for source in self._sources],
            sizes=[source.size for source in self._sources],
            limits=[
                RecordLimit("duration", options.min_duration, options.max_duration, self._seconds),
                RecordLimit("tokens", options.min_tokens, options.max_tokens, self._token_counts),
            ],
            weights=options.weights,
            seed=options.seed,
        )
        self.dropped = self._selection.dropped
        self._latest_frames = -1, np.zeros(0, np.int64)  # a lap, and the lengths in it

        # A validation or test set cannot know how the training set numbers its tokens and labels.
        # So it serves ids only if it has been given them.
        if options.evaluates and not options.has_vocab_or_tokenizer:
            self._served_encoder = None
        else:
            self._served_encoder = self._text_encoder
        self._serves_label_ids = options.label_ids is not None or not options.evaluates
        self._has_label_sequences = have_label_sequences(self._sources, options)
        if options.label_ids is not None or options.evaluates or self._has_label_sequences:
            self.label_ids = dict(options.label_ids or {})
        else:
            self.label_ids = number_labels(self._sources, background=options.background)
        self.unknown_share = self._estimate_unknown_share()

    def _seconds(self, source: int, rows: Int64s) -> Array:
        return self._sources[source].durations(rows)

    def _token_counts(self, source: int, rows: Int64s) -> Array:
        """Count the tokens of these rows, or without a vocabulary or a tokenizer their words."""
        split = self._text_encoder.encode if self._text_encoder else TokenScheme().tokens
        records = self._sources[source]

        def count(row: int) -> float:
            text = records.peek(row).get("text")
            if isinstance(text, str):
                with noting_record(records.key(row), "tokenizer"):
                    return len(split(text))
            if self._skips_bad and self._options.has_vocab_or_tokenizer:
                return math.nan  # The record passes the limits, and is skipped when it is loaded.
            raise DataError(f"{records.key(row)} has no text, for min_tokens or max_tokens")

        return np.fromiter(map(count, rows.tolist()), np.float64, len(rows))

    def _estimate_unknown_share(self) -> float | None:
        """Return the share of unknown tokens in the worst source, with a warning if it is high."""
        encoder = self._served_encoder
        if not encoder or encoder.unknown_id is None or self._options.keeps_order:
            return None
        shares = [
            share_of_unknown(
                _encode_sample(source, rows, encoder), encoder.unknown_id, encoder.name
            )
            for source, rows in zip(self._sources, self._selection.kept_rows, strict=True)
        ]
        return max((share for share in shares if share is not None), default=None)

    def _omit_if_partial(self, field: str, counts: Sequence[int], hint: str = "") -> None:
        """Drop a field that only some records have, since a batch needs it in all items or none.

        `counts` says how many records of each source have the field.
        """
        total = sum(map(len, self._sources))
        if sum(counts) in (0, total) or (field == "text" and self._options.needs_text):
            return
        pairs = zip(self._sources, counts, strict=True)
        first_lacking = next(source.name for source, count in pairs if count < len(source))
        message = "%d of %d records have no %s, the first in %s, so no item gets that field.%s"
        _log.warning(message, total - sum(counts), total, field, first_lacking, hint)
        self._omitted_fields += (field,)

    # What users call

    @property
    def token_ids(self) -> dict[str, int]:
        """The vocabulary, which is empty if there is none."""
        return dict(self._served_encoder.token_ids()) if self._served_encoder else {}

    @property
    def frames(self) -> Int64s:
        """Each item's length in this epoch: in frames, or with no front end in samples."""
        return self._frames_in_lap(self._epoch_counter.lap)

    def set_epoch(self, epoch: int) -> None:
        """Name the epoch for torch's DataLoader. Passes are then no longer counted as epochs.

        `make_loader` passes the epoch with each batch, and needs no such call.
        """
        collector = OPEN_COLLECTOR.get()
        if collector and collector.loader_epoch is not None:
            self._epoch_counter.set_by_make_loader(epoch)
        else:
            self._epoch_counter.set_by_user(epoch)

    def __len__(self) -> int:
        self._epoch_counter.follow_sampler(sys._getframe(1), self._selection.size)
        return self._selection.size

    def __iter__(self) -> Iterator[Item]:
        """Yield all items. With `skip_bad`, bad records are passed over and nothing stands in."""
        for index in range(len(self)):
            if not self._skips_bad:
                yield self[index]
                continue
            with collecting_skips() as collector:
                item = self[index]
            for dataset, skipped in collector.skips:
                dataset._count_skips(skipped)
            if not collector.stand_ins:
                yield item

    def __getitem__(self, index: int) -> Item:
        return self._serve([index], None)[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """Return the items of a batch. torch's DataLoader calls this in place of `__getitem__`."""
        return self._get_batch(indices, None)

    # From indices to items

    def _get_batch(self, indices: Sequence[int], buffer: BatchBuffer | None) -> list[Item]:
        if type(self).__getitem__ is not BaseDataset.__getitem__:  # A subclass changes the items.
            return [self[index] for index in indices]
        return self._serve(indices, buffer)

    def _serve(self, indices: Sequence[int], buffer: BatchBuffer | None) -> list[Item]:
        """Find out the epoch, load the items, and report any skipped records."""
        collector = OPEN_COLLECTOR.get()
        if not collector:
            self._epoch_counter.follow_loader()
        elif collector.loader_epoch is not None:
            self._epoch_counter.suggest(collector.loader_epoch)

        all_indices = range(self._selection.size)  # It takes negative indices, and refuses others.
        checked = np.array([all_indices[operator.index(index)] for index in indices], np.int64)
        draws = self._selection.draws(self._epoch_counter.lap, checked)
        skipped: list[SkippedRecord] = []
        served = list(self._valid_items(draws, skipped, buffer))
        if len(checked) and not served:
            served = [self._stand_in(draws, skipped)]
        if self._epoch_counter.epoch < self._options.mixup_epochs and self._selection.size > 1:
            for one in served:
                one.item["mixup"] = self._mixup_partner(one, skipped)

        if not collector:
            self._count_skips(skipped)
        elif skipped:
            collector.skips.append((self, skipped))
        return [one.item for one in served]

    def _valid_items(
        self, draws: RecordDraws, skipped: list[SkippedRecord], buffer: BatchBuffer | None
    ) -> Iterator[_ServedItem]:
        """Yield the items of the valid records. The bad ones are added to `skipped`, or raise."""
        for loaded, record, times_served in zip(
            self._load(draws, buffer),
            draws.records.tolist(),
            draws.times_served.tolist(),
            strict=True,
        ):
            try:
                if isinstance(loaded, DataError):
                    raise loaded
                yield _ServedItem(self._make_item(loaded, times_served), record, times_served)
            except DataError as error:
                if not self._skips_bad:
                    raise
                skipped.append(SkippedRecord(self._key_of(record), raise_unless_skippable(error)))

    def _stand_in(self, draws: RecordDraws, skipped: list[SkippedRecord]) -> _ServedItem:
        """Return another record for a batch in which all are bad, so that no rank lacks a batch."""
        if collector := OPEN_COLLECTOR.get():
            collector.stand_ins += 1
        elif self._options.evaluates:
            hint = (
                f"In the mode {self.mode} no record stands in for a bad one. Use make_loader, "
                "iterate over the dataset, or take the record out of the list."
            )
            raise DataError(skipped[0].error.message, hint)
        return self._next_valid(int(draws.records[0]) + 1, int(draws.times_served[0]), skipped)

    def _mixup_partner(self, served: _ServedItem, skipped: list[SkippedRecord]) -> Item:
        epoch = self._epoch_counter.epoch
        rng = generator_for(self._options.seed, "mixup", epoch, served.item["key"])
        other = served.record + int(rng.integers(1, self._selection.size))
        return self._next_valid(other, served.times_served, skipped, excluded=served.record).item

    def _next_valid(
        self, start: int, times_served: int, skipped: list[SkippedRecord], excluded: int = -1
    ) -> _ServedItem:
        """Return the first valid record from `start` on. After the last record comes the first."""
        size = self._selection.size
        records = (number % size for number in range(start, start + size))
        candidates = (record for record in records if record != excluded)
        for record in itertools.islice(candidates, MAX_STAND_IN_TRIES):
            draws = RecordDraws(np.array([record]), np.array([times_served]))
            if served := next(self._valid_items(draws, skipped, None), None):
                return served
        raise no_stand_in_error(skipped[-1])

    def _make_item(self, loaded: LoadedRecord, times_served: int) -> Item:
        item, seconds = loaded
        key = item["key"]
        options = self._options
        if self._serves_features:
            item["feats"] = self._process(item["feats"], key, item.get("label"), times_served)
        for field in self._omitted_fields:
            item.pop(field, None)
        if "label" in item:
            item["label"] = self._served_label(item["label"], key)

        if options.keeps_order:
            item = _with_decoding_fields(item, seconds)
        elif self._served_encoder and ("text" in item or options.has_vocab_or_tokenizer):
            text = item.get("text")
            if not isinstance(text, str):
                raise DataError(f"{key} has no text", "Give text=, or mode='test'.")
            with noting_record(key, "tokenizer"):
                item |= self._served_encoder.fields(text, with_tokens=options.tokenizer is not None)

        if options.tensors:
            return {field: _tensor_if_array(value) for field, value in item.items()}
        return item

    def _process(self, matrix: Array, key: str, label: object, times_served: int) -> Any:
        """Apply the steps and the augmentor. The matrix is a new one, so they may write to it."""
        options = self._options
        features = self._steps.apply(key, label, matrix.astype(np.float32, copy=False))
        if options.tensors:
            features = _tensor_if_array(features)
        if not self._augmentor:
            return features
        purpose: tuple[object, ...] = options.seed, "augment", self._epoch_counter.epoch, key
        if self._selection.shares is not None:  # With weights, a record may come twice in an epoch.
            purpose += (times_served,)
        augmented = self._augmentor(purpose, features)
        if options.tensors and hasattr(augmented, "float"):
            return augmented.float()
        return np.asarray(augmented, np.float32)

    def _served_label(self, label: Any, key: str) -> Any:
        """Return what an item has as its `label`. docs/training.md has the cases in a table."""
        if self._has_label_sequences:
            return np.array(parse_label_sequence(label), np.int64)
        if self._serves_label_ids:
            return self._label_id(label, key)
        return np.array(label, str).tolist()  # As text, a name such as 19 cannot pass for an id.

    def _label_id(self, label: Any, key: str) -> int | Int64s:
        if isinstance(label, list):
            return np.array([self._label_id(one, key) for one in label], np.int64)
        if label in self.label_ids:
            label_id: int = self.label_ids[label]
            return label_id
        raise DataError(f"{key} has the label {label}, which is not in label_ids")

    def _key_of(self, record: int) -> str:
        (group,) = self._selection.by_source(np.array([record]))
        return self._sources[group.source].key(int(group.rows[0]))

    # What the sampler asks

    @property
    def _lengths_vary(self) -> bool:
        """Whether an index can have another length in another epoch."""
        return self._selection.shares is not None

    def _frames_in_lap(self, lap: int) -> Int64s:
        """Return the length of every item in this pass over the data, without loading any."""
        if not self._lengths_vary:
            lap = 0
        cached_lap, frames = self._latest_frames
        if cached_lap != lap:
            draws = self._selection.draws(lap)
            loaded_frames = np.empty(self._selection.size, np.int64)
            for source, places, rows in self._selection.by_source(draws.records):
                times_served = draws.times_served[places]
                loaded_frames[places] = self._sources[source].lengths(rows, times_served)
            frames = self._steps.lengths(loaded_frames)
            self._latest_frames = lap, frames
        return frames

    def _key_at(self, index: int, lap: int) -> str:
        draws = self._selection.draws(lap, np.array([index]))
        return self._key_of(int(draws.records[0]))

    # What a loader's state stores. Neither result may change, or stored states would be refused.

    def _fingerprint(self) -> int:
        """A checksum of the records, of their order, and of what seeds their items."""
        options = self._options
        selection = self._selection
        first, *others = (source.fingerprint() for source in self._sources)
        shares = [int(x) if x.denominator == 1 else float(x) for x in selection.shares or ()]
        facts = selection.size, options.seed, options.mixup_epochs, self.mode, *others, *shares
        crc = zlib.crc32(ascii(facts).encode(), first)
        if any(self.dropped.values()):
            for rows in selection.kept_rows:
                crc = zlib.crc32(rows.astype("<i8").data, crc)
        return crc

    def _named_settings(self) -> dict[str, object]:
        """The settings that a state must agree with, under the names that its refusal gives."""
        fingerprints = [source.fingerprint() for source in self._sources]
        return {
            "the records": zlib.crc32(ascii(fingerprints).encode()),
            "the limits": sum(self.dropped.values()),
            "the dataset's seed": self._options.seed,
            "mode": self.mode,
            "mixup_epochs": self._options.mixup_epochs,
            "weights": ascii([float(share) for share in self._selection.shares or ()]),
            "label_ids": _checksum_of_ids(self.label_ids),
            "the vocabulary": _checksum_of_ids(self.token_ids),
            "cmvn or then": zlib.crc32(ascii(self._steps.description()).encode()),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        # Open files do not travel. A pickle holds the arguments, and `__setstate__` opens the
        # sources again.
        make_empty = functools.partial(type(self).__new__, type(self))
        return make_empty, (), self.__getstate__()


def _encode_sample(source: RecordSource, rows: Int64s, encoder: TextEncoder) -> Iterator[list[int]]:
    """Yield the ids of some texts from all over a source."""
    stride = math.ceil(len(rows) / _SAMPLED_TEXTS)
    for row in rows[::stride].tolist():
        text = None
        with contextlib.suppress(DataError):  # A damaged record is reported when it is loaded.
            text = source.peek(row).get("text")
        if isinstance(text, str):
            with noting_record(source.key(row), "tokenizer"):
                ids = encoder.encode(text)
            yield ids


def _with_decoding_fields(item: Item, seconds: float | None) -> Item:
    """Add the fields of the modes test and infer. A caption's own id and times take precedence."""
    span = {} if seconds is None else {"start": 0.0, "end": seconds}
    first_beam = {
        "init_ids": np.zeros((1, 1), np.int64),
        "init_scores": np.zeros((1, 1), np.float32),
    }
    return {"id": item["key"]} | span | item | first_beam


def _tensor_if_array(value: Any) -> Any:
    if not is_numeric_array(value):
        return value
    return import_torch().from_numpy(np.require(value, requirements=["C_CONTIGUOUS", "WRITEABLE"]))


def _checksum_of_ids(ids: Mapping[Any, int]) -> int:
    """A checksum that does not depend on the order of the map, which a tokenizer need not keep."""
    pairs = sorted((int(number), str(name)) for name, number in ids.items())
    return zlib.crc32(ascii(pairs).encode())


# A sampler or a loader may be given featkit's datasets within wrappers, such as torch's Subset.


def walk_wrappers(dataset: Any) -> Iterator[Any]:
    """Yield the dataset, and all that it wraps at any depth."""
    yield dataset
    for part in wrapped_datasets(dataset):
        if part is not dataset:
            yield from walk_wrappers(part)


def featkit_datasets_in(dataset: Any) -> list[BaseDataset]:
    return [part for part in walk_wrappers(dataset) if isinstance(part, BaseDataset)]


def is_for_evaluation(dataset: Any) -> bool:
    """Whether the dataset is, or wraps, one in the mode valid, test or infer."""
    return any(part._options.evaluates for part in featkit_datasets_in(dataset))


def set_epoch_through_wrappers(dataset: Any, epoch: int) -> None:
    """Call `set_epoch` on the outermost datasets that have it."""
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    else:
        for part in wrapped_datasets(dataset):
            set_epoch_through_wrappers(part, epoch)
