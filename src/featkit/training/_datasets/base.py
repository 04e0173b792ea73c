"""What both datasets share: from a source's records to items."""

import contextlib
import functools
import itertools
import logging
import operator
import sys
import zlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from featkit._errors import DataError, UsageError, raise_unless_skippable
from featkit._io.inputs import Inputs
from featkit._job.ledger import Ledger
from featkit._rows import Array
from featkit._tables.lists import parse_label_sequence
from featkit._tables.vocabulary import TokenScheme, Vocabulary, share_of_unknown
from featkit.training._augment import SeededAugmentor
from featkit.training._batch_memory import BatchBuffer
from featkit.training._batches import import_torch
from featkit.training._datasets.options import DatasetOptions, Lists
from featkit.training._datasets.selection import Draws, Numbers, RecordSelection
from featkit.training._datasets.skips import OPEN_TALLY, Losses, naming, tallying
from featkit.training._datasets.steps import DatasetSteps
from featkit.training._datasets.tokens import tokens_for
from featkit.training._epochs import EpochCounter
from featkit.training._seeding import generator

_log = logging.getLogger(__name__)

_SAMPLED_TEXTS = 500  # of each source, for the share of unknown tokens
MOST_STAND_INS = 1000

Item = dict[str, Any]
LoadedRecord = (
    tuple[Item, float | None] | DataError
)  # with its key and its payload; and its seconds


class RecordSource(Protocol):
    has_label_sequences: bool

    def __len__(self) -> int: ...
    def key(self, row: int) -> str: ...
    def glance(self, row: int) -> Item: ...
    def fingerprint(self, count: int) -> int: ...
    def labels(self) -> Iterable[Hashable]: ...
    def stored_label_ids(self) -> Mapping[Any, int]: ...


def _digest(ids: Mapping[Any, int]) -> int:
    """It does not depend on their order, which a tokenizer need not keep."""
    return zlib.crc32(ascii(sorted((int(n), str(name)) for name, n in ids.items())).encode())


class BaseDataset:
    """An index stands for a draw, which `_load` reads and `_finished` makes an item of."""

    _options: DatasetOptions
    _sources: Sequence[RecordSource]
    _gives_features: bool
    _ledger: Ledger | None = None  # if bad records may be skipped
    _left_out: tuple[str, ...] = ()  # fields that no item is to have
    _is_restored = False  # from a pickle, which must open even if its arguments are now refused

    def _begin(self, names: list[str], stored: list[Vocabulary], inputs: Inputs) -> None:
        """Once the sources are open."""
        options = self._options
        self.mode, self._counter = options.mode, EpochCounter()
        self._augment = None if options.augmentor is None else SeededAugmentor(options.augmentor)
        self._steps, self._tokens = (
            DatasetSteps(options, inputs),
            tokens_for(options, stored, inputs, checks_ids=not self._is_restored),
        )
        self._needs_text = options.sets_tokens
        self._sizes = [min(len(x), options.limit or len(x)) for x in self._sources]
        self._selection = RecordSelection(
            names, self._sizes, options, duration=self._seconds, tokens=self._token_counts
        )
        self.dropped, self._planned = self._selection.dropped, (-1, np.zeros(0, np.int64))
        # A validation or test set cannot know how the training set numbers its labels and tokens.
        self._numbers_tokens = options.sets_tokens or not options.evaluates
        self._numbers_labels = options.label_ids is not None or not options.evaluates
        self._has_label_sequences = self._check_label_sequences(names)
        derives = options.label_ids is None and not (options.evaluates or self._has_label_sequences)
        self.label_ids = self._derive_label_ids() if derives else dict(options.label_ids or {})
        self.unknown_share = self._sample_unknown()

    def _load(self, draws: Draws, room: BatchBuffer | None) -> list[LoadedRecord]:
        raise NotImplementedError

    def _seconds(self, source: int, rows: Numbers) -> Array:
        raise NotImplementedError

    def _own_frames(self, source: int, rows: Numbers, turns: Numbers) -> Numbers:
        raise NotImplementedError

    def _leave_out_unless_everywhere(
        self, field: str, counts: Sequence[int], names: list[str]
    ) -> None:
        """So many records of each source have it. A batch needs it in all its items or none."""
        sizes = [*map(len, self._sources)]
        is_needed = field == "text" and self._needs_text and not self._options.keeps_order
        if 0 < sum(counts) < sum(sizes) and not is_needed:
            name = next(
                name for name, n, size in zip(names, counts, sizes, strict=True) if n < size
            )
            message = "%d of %d records have no %s, the first in %s, so no item gets that field"
            _log.warning(message, sum(sizes) - sum(counts), sum(sizes), field, name)
            self._left_out += (field,)

    def _maybe_shared(self, source: int) -> Iterable[int]:
        """Its rows whose keys another source may have too."""
        return range(self._sizes[source])

    def _check_keys(self, names: list[str], **lists: Lists) -> None:
        first, shared = dict[str, int](), list[tuple[str, int]]()
        for number, source in enumerate(self._sources):
            keys = map(source.key, self._maybe_shared(number))
            shared += [(key, number) for key in keys if first.setdefault(key, number) != number]
        if not shared:
            return
        key, number = shared[0]
        cause = f"{len(shared)} keys come again, such as {key} in {names[first[key]]} and "
        cause += names[number]
        for name, given in lists.items():
            if given is not None and not isinstance(given, list | tuple):
                hint = f"Give {name} a list for each source, which may be the same file."
                raise DataError(f"{cause}, and would share their lines of {name}", hint)
        _log.warning("%s. Records with one key get the same augmentation.", cause)

    def _check_label_sequences(self, names: list[str]) -> bool:
        """Whether the labels are sequences of integers, which are served as they are."""
        pairs = [*zip(names, self._sources, strict=True)]
        if not (having := [name for name, source in pairs if source.has_label_sequences]):
            return False
        cause = f"the labels of {having[0]} are sequences of integers"
        if self._options.label_ids or self._options.background:
            raise UsageError(f"{cause}, which are not numbered", "Drop label_ids and background.")
        for name, source in pairs:
            if not source.has_label_sequences and (source.stored_label_ids() or [*source.labels()]):
                hint = "Give labels a list of the same kind for each source."
                raise DataError(f"{cause}, and those of {name} are classes", hint)
        return True

    def _derive_label_ids(self) -> dict[Any, int]:
        """From all records, whatever the limits, so that a trial run has the same classes."""
        stored = [source.stored_label_ids() for source in self._sources]
        if not ((ids := stored[0]) and stored.count(ids) == len(stored)):
            pairs = zip(stored, self._sources, strict=True)
            found = {label for own, source in pairs for label in own or source.labels()}
            ranked = sorted(found, key=lambda x: (isinstance(x, str), x))
            ids = {label: number for number, label in enumerate(ranked)}
        shift = self._options.background and min(ids.values(), default=1) == 0
        return {label: number + shift for label, number in ids.items()}

    def _token_counts(self, source: int, rows: Numbers) -> Array:
        """Without a vocabulary or a tokenizer, of words."""
        split, records = (
            self._tokens.encode if self._tokens else TokenScheme().tokens,
            self._sources[source],
        )

        def count(row: int) -> float:
            if isinstance(text := records.glance(row).get("text"), str):
                with naming(records.key(row), "tokenizer"):
                    return len(split(text))
            if self._ledger and self._needs_text:  # It is skipped when its turn comes.
                return np.nan
            raise DataError(f"{records.key(row)} has no text, for min_tokens or max_tokens")

        return np.fromiter(map(count, rows.tolist()), np.float64, len(rows))

    def _sample_unknown(self) -> float | None:
        if not (tokens := self._tokens) or tokens.unknown is None:
            return None
        if self._options.keeps_order or not self._numbers_tokens:
            return None

        def encoded(source: RecordSource, rows: Numbers) -> Iterator[list[int]]:
            for row in rows[:: -(-len(rows) // _SAMPLED_TEXTS)].tolist():
                text = None
                with contextlib.suppress(DataError):  # Whoever loads it is told.
                    text = source.glance(row).get("text")
                if isinstance(text, str):
                    with naming(source.key(row), "tokenizer"):
                        ids = tokens.encode(text)
                    yield ids

        shares = [
            share_of_unknown(encoded(source, rows), tokens.unknown, tokens.name)
            for source, rows in zip(self._sources, self._selection.rows, strict=True)
        ]
        return max((share for share in shares if share is not None), default=None)

    @property
    def _varies(self) -> bool:
        """Whether the lengths differ between epochs."""
        return self._selection.shares is not None

    @property
    def token_ids(self) -> dict[str, int]:
        """The vocabulary, or nothing if there is none."""
        return dict(self._tokens.ids()) if self._tokens and self._numbers_tokens else {}

    @property
    def frames(self) -> Numbers:
        """Each item's length in this epoch."""
        return self._frames(self._counter.lap)

    def _frames(self, lap: int) -> Numbers:
        if (planned := self._planned)[0] != (lap := lap if self._varies else 0):
            draws, frames = self._selection.draws(lap), np.empty(self._selection.size, np.int64)
            for source, at, rows in self._selection.by_source(draws.picks):
                frames[at] = self._own_frames(source, rows, draws.turns[at])
            planned = self._planned = lap, self._steps.counts(frames)
        return planned[1]

    def set_epoch(self, epoch: int) -> None:
        """Name the epoch for torch's DataLoader. Passes are then no longer counted as epochs.

        `make_loader` passes the epoch with each batch, and needs no such call.
        """
        if (tally := OPEN_TALLY.get()) and tally.epoch is not None:
            self._counter.set_for_batch(epoch)
        else:
            self._counter.set(epoch)

    def __len__(self) -> int:
        self._counter.follow_sampler(sys._getframe(1), self._selection.size)
        return self._selection.size

    def __iter__(self) -> Iterator[Item]:
        """Bad records that may be skipped are passed over."""
        for index in range(len(self)):
            if not self._ledger:
                yield self[index]
                continue
            with tallying() as tally:
                item = self[index]
            for dataset, losses in tally.losses:
                dataset._account(losses)
            if not tally.stand_ins:
                yield item

    def __getitem__(self, index: int) -> Item:
        return self._reported([index], None)[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """torch's DataLoader asks for a batch with this."""
        return self._fetch(indices, None)

    def _fetch(self, indices: Sequence[int], room: BatchBuffer | None) -> list[Item]:
        if (
            type(self).__getitem__ is not BaseDataset.__getitem__
        ):  # A subclass has items of its own.
            return [self[index] for index in indices]
        return self._reported(indices, room)

    def _reported(self, indices: Sequence[int], room: BatchBuffer | None) -> list[Item]:
        if not (tally := OPEN_TALLY.get()):  # Under `make_loader` one is open.
            self._counter.follow_loader()
        elif tally.epoch is not None:
            self._counter.suggest(tally.epoch)
        items = self._items(indices, losses := Losses(), room)
        if not tally:
            self._account(losses)
        elif losses:
            tally.losses.append((self, losses))
        return items

    def _items(
        self, indices: Sequence[int], losses: Losses, room: BatchBuffer | None
    ) -> list[Item]:
        """The sound ones. If none is, another record stands in, so that no rank lacks a batch."""
        every = range(self._selection.size)
        slots = np.array([every[operator.index(index)] for index in indices], np.int64)
        draws = self._selection.draws(self._counter.lap, slots)
        picks, turns = draws.picks.tolist(), draws.turns.tolist()
        found = list(self._sound(draws, losses, room))
        if picks and not found:
            if tally := OPEN_TALLY.get():
                tally.stand_ins += 1
            elif self._options.evaluates:
                hint = (
                    f"In the mode {self.mode} no record stands in for a bad one. Use make_loader, "
                    "iterate over the dataset, or take the record out of the list."
                )
                raise DataError(losses[0][1].message, hint)
            found = [self._first_sound(picks[0] + 1, turns[0], losses)]
        epoch = self._counter.epoch
        for item, pick, turn in found if epoch < self._options.mixup_epochs else ():
            if self._selection.size > 1:
                rng = generator(self._options.seed, "mixup", epoch, item["key"])
                other = pick + int(rng.integers(1, self._selection.size))
                item["mixup"] = self._first_sound(other, turn, losses, but=pick)[0]
        return [item for item, *_ in found]

    def _sound(
        self, draws: Draws, losses: Losses, room: BatchBuffer | None
    ) -> Iterator[tuple[Item, int, int]]:
        each = zip(self._load(draws, room), draws.picks.tolist(), draws.turns.tolist(), strict=True)
        for loaded, pick, turn in each:
            try:
                if isinstance(loaded, DataError):
                    raise loaded
                yield self._finished(*loaded, turn), pick, turn
            except DataError as error:
                if not self._ledger:
                    raise
                losses.append((self._key_of(pick), raise_unless_skippable(error)))

    def _first_sound(
        self, start: int, turn: int, losses: Losses, but: int = -1
    ) -> tuple[Item, int, int]:
        picks = (pick % self._selection.size for pick in range(start, start + self._selection.size))
        for pick in itertools.islice((x for x in picks if x != but), MOST_STAND_INS):
            for found in self._sound(Draws(np.array([pick]), np.array([turn])), losses, None):
                return found
        cause = f"no sound record is left to stand in for a bad one: {losses[-1][1].message}"
        raise DataError(cause, losses[-1][1].hint)

    def _account(self, losses: Losses) -> None:
        """Only a dataset with a ledger has any."""

    def _key_of(self, pick: int) -> str:
        ((source, _, rows),) = self._selection.by_source(np.array([pick]))
        return self._sources[source].key(int(rows[0]))

    def _key_at(self, index: int, lap: int) -> str:
        return self._key_of(int(self._selection.draws(lap, np.array([index])).picks[0]))

    def _finished(self, item: Item, seconds: float | None, turn: int) -> Item:
        key, options = item["key"], self._options
        if self._gives_features:
            item["feats"] = self._features(item["feats"], key, item.get("label"), turn)
        for field in self._left_out:
            item.pop(field, None)
        if "label" in item:
            item["label"] = self._served_label(item["label"], key)
        if self._options.keeps_order:
            item = {"id": key} | ({} if seconds is None else {"start": 0.0, "end": seconds}) | item
            item |= {
                "init_ids": np.zeros((1, 1), np.int64),
                "init_scores": np.zeros((1, 1), np.float32),
            }
        elif self._tokens and self._numbers_tokens and ("text" in item or self._needs_text):
            if not isinstance(item.get("text"), str):
                raise DataError(f"{key} has no text", "Give text=, or mode='test'.")
            with naming(key, "tokenizer"):
                item |= self._tokens.fields(item["text"], with_bare=options.tokenizer is not None)
        return {name: self._as_asked(x) for name, x in item.items()} if options.tensors else item

    def _as_asked(self, value: Any) -> Any:
        is_array = isinstance(value, np.ndarray) and value.dtype.kind in "fiubc"
        if self._options.tensors and is_array:
            return import_torch().from_numpy(np.require(value, requirements=["C", "W"]))
        return value

    def _features(self, matrix: Array, key: str, label: Any, turn: int) -> Any:
        """The matrix is new, so an augmentor cannot reach what is stored."""
        features = self._as_asked(self._steps(key, label, matrix.astype(np.float32, copy=False)))
        if not self._augment:
            return features
        # With weights, a record may come more than once in an epoch.
        again = () if self._selection.shares is None else (turn,)
        features = self._augment(
            (self._options.seed, "augment", self._counter.epoch, key, *again), features
        )
        if self._options.tensors and hasattr(features, "float"):
            return features.float()
        return np.asarray(features, np.float32)

    def _served_label(self, label: Any, key: str) -> Any:
        if self._has_label_sequences:
            return np.array(parse_label_sequence(label), np.int64)
        if self._numbers_labels:
            return self._label_id(label, key)
        # As text, so that a name such as 19 cannot be taken for an id.
        return np.array(label, str).tolist()

    def _label_id(self, label: Any, key: str) -> Any:
        if isinstance(label, list):
            return np.array([self._label_id(one, key) for one in label], np.int64)
        if label in self.label_ids:
            return self.label_ids[label]
        raise DataError(f"{key} has the label {label}, which is not in label_ids")

    def _fingerprint(self) -> int:
        """Changes with the records, their order, and what makes their items random."""
        options, selection = self._options, self._selection
        pairs = zip(self._sources, self._sizes, strict=True)
        first, *others = (source.fingerprint(size) for source, size in pairs)
        facts = self._selection.size, options.seed, options.mixup_epochs, self.mode, *others
        shares = [int(x) if x.denominator == 1 else float(x) for x in selection.shares or ()]
        crc = zlib.crc32(ascii((*facts, *shares)).encode(), first)
        for rows in selection.rows if any(self.dropped.values()) else ():
            crc = zlib.crc32(rows.astype("<i8").data, crc)
        return crc

    def _settings(self) -> dict[str, Any]:
        """By name, what a loader's state must agree in."""
        options, pairs = self._options, zip(self._sources, self._sizes, strict=True)
        return {
            "the records": zlib.crc32(ascii([x.fingerprint(size) for x, size in pairs]).encode()),
            "the limits": sum(self.dropped.values()),
            "the dataset's seed": options.seed,
            "mode": self.mode,
            "mixup_epochs": options.mixup_epochs,
            "weights": ascii([*map(float, self._selection.shares or ())]),
            "label_ids": _digest(self.label_ids),
            "the vocabulary": _digest(self.token_ids),
            "cmvn or then": zlib.crc32(ascii(self._steps.record()).encode()),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        # Open files do not travel, so a spawned worker opens the sources again.
        return functools.partial(type(self).__new__, type(self)), (), self.__getstate__()
