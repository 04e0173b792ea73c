"""`FeatureDataset`."""

import functools
import operator
import os
import zlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featkit._errors import DataError, UsageError, located
from featkit._inputs.frames import find_frame_rate
from featkit._inputs.joined import Joined, lists_of_directory
from featkit._options.keywords import explained
from featkit._streams.commands import Commands
from featkit._streams.inputs import Inputs
from featkit._streams.lines import Problems
from featkit._streams.names import Name, optional_name, split_offset
from featkit._streams.stores import File, read_bytes
from featkit._tables.access import Access
from featkit._tables.catalogs import open_catalog
from featkit._tables.catalogs.base import resumed
from featkit._tables.ranges import split_range
from featkit._tables.values import Policy
from featkit._tables.vocabulary import Spelling, Vocabulary
from featkit.training._augment import Augmenting
from featkit.training._batches import import_torch
from featkit.training._seeding import generator
from featkit.training._sources import FieldNames, RecordList, Source, TableSource, pickled_list

_MODES = ("train", "valid", "test", "infer")
_PAYLOADS = ("feats", "path", "bytes")

Item = dict[str, Any]


class FeatureDataset:
    """Items are dictionaries, loaded on demand. docs/training.md lists the arguments and fields.

    >>> import featkit
    >>> from featkit.training import FeatureDataset
    >>> _ = featkit.extract_fbank("clips", "feats.ark", "feats.scp")
    >>> item = FeatureDataset("feats.scp")[0]
    >>> item["key"], item["feats"].shape
    ('spk1-utt1', (156, 80))
    """

    @explained
    def __init__(
        self,
        source: Name,
        *,
        text: Name | None = None,
        labels: Name | None = None,
        captions: Name | None = None,
        frame_rate: float | None = None,
        root: Name | None = None,
        id_field: str = "id",
        path_field: str = "path",
        label_field: str = "label",
        payload: str = "feats",
        tensors: bool = False,
        limit: int | None = None,
        label_ids: Mapping[Any, int] | None = None,
        background: bool = False,
        vocab: Name | None = None,
        unit: str = "word",
        start_token: str = "<s>",
        end_token: str = "</s>",
        unknown_token: str = "<unk>",
        mode: str = "train",
        augmentor: Any = None,
        mixup_epochs: int = 0,
        seed: int = 0,
        trust_pickle: bool = False,
        allow_commands: bool = False,
    ) -> None:
        self._arguments = {name: value for name, value in locals().items() if name != "self"}
        if mode not in _MODES or payload not in _PAYLOADS:
            raise UsageError(
                f"mode is one of {', '.join(_MODES)}, and payload of {', '.join(_PAYLOADS)}"
            )
        if limit is not None and limit < 1:
            raise UsageError(f"limit must be at least 1, not {limit}")
        if augmentor is not None and payload != "feats":
            raise UsageError("an augmentor works on features, so it needs payload='feats'")
        self.mode, self._payload, self._tensors = mode, payload, tensors
        self._mixup_epochs, self._seed, self._epoch = mixup_epochs, seed, 0
        self._augment = None if augmentor is None else Augmenting(augmentor)

        name = os.fspath(source)
        with Commands() as commands:
            self._access = Access(
                Policy(trust_pickle, allow_commands), Inputs(commands), Problems()
            )
            inputs = self._access.inputs
            self._rate = find_frame_rate(frame_rate, None, name, inputs, assume=captions is None)
            self._source: Source
            self._vocabulary = None
            if (listed := pickled_list(name, self._access)) is not None:
                if text or labels or captions:
                    raise UsageError(
                        f"{name} is a list of records, which hold their own text and labels"
                    )
                folder = os.path.dirname(name) if root is None else os.fspath(root)
                names = FieldNames(id_field, path_field, label_field)
                self._source = records = RecordList(name, listed, folder, names, self._access)
                if label_field != "label" and not self._keeps_order:
                    records.warn_if_unlabelled()
            elif root is not None:
                raise UsageError(f"root is for a pickled list of records, and {name} is not one")
            else:
                self._source = table = TableSource(self._join(name, text, labels, captions))
                if table.pack is not None and vocab is None:
                    self._vocabulary = table.pack.vocabulary()
            if vocab is not None:
                spelling = Spelling(unit, start_token, end_token, unknown_token).checked()
                self._vocabulary = Vocabulary.read(os.fspath(vocab), spelling, inputs)
        self._size = min(len(self._source), limit or len(self._source))
        if not self._size:
            raise DataError(f"{name} has no records")
        self.label_ids = (
            self._derive_label_ids(background) if label_ids is None else dict(label_ids)
        )

    def _join(
        self, name: str, text: Name | None, labels: Name | None, captions: Name | None
    ) -> Joined:
        own = {} if captions else lists_of_directory(name)
        return Joined(
            open_catalog(name, self._access),
            self._access,
            text=optional_name(text) or (None if self._keeps_order else own.get("text")),
            labels=optional_name(labels) or own.get("labels"),
            captions=optional_name(captions),
            rate=self._rate,
        )

    def _derive_label_ids(self, background: bool) -> dict[Any, int]:
        """From all records, whatever the limit, so that a trial run has the same classes."""
        ids = self._source.stored_label_ids()
        if not ids:
            ranked = sorted(set(self._source.labels()), key=lambda x: (isinstance(x, str), x))
            ids = {label: number for number, label in enumerate(ranked)}
        shift = background and min(ids.values(), default=1) == 0
        return {label: number + shift for label, number in ids.items()}

    @property
    def _keeps_order(self) -> bool:
        return self.mode in ("test", "infer")

    @property
    def token_ids(self) -> dict[str, int]:
        """The vocabulary, or nothing if there is none."""
        return dict(self._vocabulary.ids) if self._vocabulary else {}

    @functools.cached_property
    def paths(self) -> dict[Hashable, str]:
        """From each record's id to its payload's file, or its place in an archive."""
        return {self._source.id(row): self._source.path(row) for row in range(self._size)}

    @functools.cached_property
    def frames(self) -> NDArray[np.int64]:
        """Each record's length. Unless this is a pack, that opens every record once."""
        return self._source.frames(self._size)

    def set_epoch(self, epoch: int) -> None:
        """For other frameworks' loaders. `make_loader` passes the epoch with each batch."""
        self._epoch = epoch

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Item]:
        return map(self.__getitem__, range(self._size))

    def __getitem__(self, index: int) -> Item:
        return self._item(range(self._size)[operator.index(index)], self._epoch)

    def _item(self, row: int, epoch: int) -> Item:
        item = self._record(row, epoch)
        if epoch < self._mixup_epochs and self._size > 1:
            step = generator(self._seed, "mixup", epoch, item["key"]).integers(1, self._size)
            item["mixup"] = self._record((row + int(step)) % self._size, epoch)
        return item

    def _record(self, row: int, epoch: int) -> Item:
        key, seconds = self._source.key(row), None
        if self._payload == "feats":
            array, fields = self._source.load(row)
            seconds = len(np.atleast_1d(array)) * self._rate.seconds
            payload = self._features(array, epoch, key)
        else:
            payload, fields = self._file(row, key), self._source.fields(row)
        item = fields | {"key": key, self._payload: payload}
        if "label" in item:
            item["label"] = self._label_id(item["label"], key)
        if self._keeps_order:
            item = {"id": key} | ({} if seconds is None else {"start": 0.0, "end": seconds}) | item
            item |= {
                "init_ids": np.zeros((1, 1), np.int64),
                "init_scores": np.zeros((1, 1), np.float32),
            }
        elif self._vocabulary and ("text" in item or self._arguments["vocab"]):
            if not isinstance(item.get("text"), str):
                raise DataError(f"{key} has no text", "Give text=, or mode='test'.")
            ids = np.array(self._vocabulary.encode(item["text"]), np.int64)
            item |= {"word_ids": ids[:-1], "word_ids_next": ids[1:].copy()}
        return (
            {name: self._as_asked(value) for name, value in item.items()} if self._tensors else item
        )

    def _as_asked(self, value: Any) -> Any:
        is_array = isinstance(value, np.ndarray) and value.dtype.kind in "fiubc"
        return (
            import_torch().from_numpy(np.require(value, requirements=["C", "W"]))
            if self._tensors and is_array
            else value
        )

    def _features(self, array: NDArray[Any], epoch: int, key: str) -> Any:
        """The array is new, so an augmentor cannot reach what is stored."""
        features = self._as_asked(array.astype(np.float32, copy=False))
        if not self._augment:
            return features
        features = self._augment(features, self._seed, "augment", epoch, key)
        return (
            features.float()
            if self._tensors and hasattr(features, "float")
            else np.asarray(features, np.float32)
        )

    def _file(self, row: int, key: str) -> str | bytes:
        path = self._source.path(row)
        if split_offset(split_range(path)[0])[1] is not None and self._payload == "bytes":
            raise UsageError(f"{key} is at {path}, and has no file of its own")
        if self._payload == "path":
            if not os.path.exists(split_offset(split_range(path)[0])[0]):
                raise DataError(f"{key}: {path}: there is no such file")
            return path
        try:
            file = File(self._access.files, path)
            return read_bytes(file, 0, file.size)
        except DataError as error:
            raise located(error, key) from None

    def _label_id(self, label: Any, key: str) -> Any:
        if isinstance(label, list):
            return np.array([self._label_id(one, key) for one in label], np.int64)
        if label in self.label_ids:
            return self.label_ids[label]
        raise DataError(f"{key} has the label {label}, which is not in label_ids")

    def _fingerprint(self) -> int:
        """Changes with the records, their order, and what makes their items random."""
        crc = self._source.fingerprint(self._size)
        return zlib.crc32(
            ascii((self._size, self._seed, self._mixup_epochs, self.mode)).encode(), crc
        )

    def _stamp(self) -> int:
        return zlib.crc32(ascii(self.token_ids).encode(), self._source.stamp())

    def __reduce__(self) -> tuple[Any, ...]:
        # Open files do not travel, so a spawned worker opens the source again.
        state = self._arguments, self._epoch, (self._access.files.edition.saved(), self._stamp())
        return functools.partial(type(self).__new__, type(self)), (), state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        arguments, epoch, *known = state  # Older pickles know nothing of their files.
        FeatureDataset.__init__(self, **arguments)
        self._epoch = epoch
        name, edition = os.fspath(arguments["source"]), self._access.files.edition
        for own in known:
            self._source = resumed(self._source, name, edition, self._stamp(), own)
