"""`FeatureDataset`."""

import contextlib
import functools
import os
import zlib
from collections.abc import Hashable
from typing import Any

import numpy as np

from featkit._errors import DataError, UsageError, located
from featkit._inputs.frames import FrameRate, find_frame_rate
from featkit._inputs.joined import Joined, lists_of_directory
from featkit._inputs.options import ManifestOptions
from featkit._inputs.probes import holds_audio
from featkit._options.keywords import also_takes
from featkit._rows import Array
from featkit._run.origins import refuse_mixed_front_ends, refuse_unknown_padding, stored_provenance
from featkit._streams.commands import Commands
from featkit._streams.inputs import Inputs
from featkit._streams.lines import Problems
from featkit._streams.names import Name, split_offset, to_bytes
from featkit._streams.stores import File, read_bytes
from featkit._tables.access import Access
from featkit._tables.catalogs import open_catalog
from featkit._tables.catalogs.base import resumed
from featkit._tables.provenance import Provenance
from featkit._tables.ranges import split_range
from featkit._tables.values import Policy
from featkit.training._agreement import facts_of, refuse_unless_alike
from featkit.training._base import Dataset, Loaded
from featkit.training._epochs import EpochCounter
from featkit.training._options import (
    DatasetOptions,
    Lists,
    Names,
    for_each,
    names_of,
    naming_unknown_keywords,
)
from featkit.training._room import Room
from featkit.training._selection import Draws, Numbers
from featkit.training._sources import FieldNames, RecordList, Source, TableSource, pickled_list

_PAYLOADS = ("feats", "path", "bytes")


def _pointing_on(error: DataError, name: str, inputs: Inputs) -> DataError:
    with contextlib.suppress(DataError):
        if holds_audio(name, Access(Policy(), inputs, Problems()), ManifestOptions()):
            hint = f"{error.hint} AudioDataset trains straight from audio."
            return DataError(error.message, hint.lstrip())
    return error


class FeatureDataset(Dataset):
    """Items are dictionaries, loaded on demand. docs/training.md lists the arguments and fields.

    >>> import featkit
    >>> from featkit.training import FeatureDataset
    >>> _ = featkit.extract_fbank("clips", "feats.ark", "feats.scp")
    >>> item = FeatureDataset("feats.scp")[0]
    >>> item["key"], item["feats"].shape
    ('spk1-utt1', (156, 80))
    """

    _sources: list[Source]

    @naming_unknown_keywords
    @also_takes(DatasetOptions)
    def __init__(
        self,
        source: Names,
        *,
        text: Lists = None,
        labels: Lists = None,
        captions: Lists = None,
        frame_rate: float | None = None,
        root: Name | None = None,
        id_field: str = "id",
        path_field: str = "path",
        label_field: str = "label",
        payload: str = "feats",
        trust_pickle: bool = False,
        **options: Any,
    ) -> None:
        self._arguments = {k: x for k, x in locals().items() if k not in ("self", "options")}
        self._arguments |= options
        if payload not in _PAYLOADS:
            raise UsageError(f"payload is one of {', '.join(_PAYLOADS)}, not {payload!r}")
        self._names, self._payload = names_of(source), payload
        self._options, self._gives_features = DatasetOptions(**options), payload == "feats"
        self._options.check(count := len(self._names), gives_features=self._gives_features)
        self._sources, self._accesses, self._rates = [], list[Access](), list[FrameRate]()
        self._provenances: list[Provenance | None] = []
        self._lengths: dict[int, Numbers] = {}
        fields = FieldNames(id_field, path_field, label_field)
        policy = Policy(trust_pickle, self._options.allow_commands)
        each = for_each(count, text=text, labels=labels, captions=captions)
        with Commands() as commands:
            inputs = Inputs(commands)
            for name, lists in zip(self._names, each, strict=True):
                self._accesses.append(Access(policy, inputs, Problems()))
                try:
                    self._sources.append(self._open(name, lists, frame_rate, root, fields))
                except DataError as error:
                    raise _pointing_on(error, name, inputs) from None
            packs = [x.pack for x in self._sources if isinstance(x, TableSource)]
            is_given = self._options.sets_tokens
            stored = [pack.vocabulary() for pack in packs if pack is not None and not is_given]
            self._begin(self._names, [*filter(None, stored)], inputs)
            if count > 1:
                self._check_together(inputs)
                self._check_keys(self._names, text=text, labels=labels)

    def _open(
        self,
        name: str,
        lists: dict[str, str | None],
        frame_rate: float | None,
        root: Name | None,
        fields: FieldNames,
    ) -> Source:
        access, keeps_order = self._accesses[-1], self._options.keeps_order
        if (listed := pickled_list(name, access)) is not None:
            if any(lists.values()):
                raise UsageError(
                    f"{name} is a list of records, which hold their own text and labels"
                )
            folder = os.path.dirname(name) if root is None else os.fspath(root)
            records = RecordList(name, listed, folder, fields, access)
            if fields.label != "label" and not keeps_order:
                records.warn_if_unlabelled()
            self._provenances.append(None)
            self._rates.append(find_frame_rate(frame_rate, None, name, access.inputs))
            return records
        if root is not None:
            raise UsageError(f"root is for a pickled list of records, and {name} is not one")
        own = {} if lists["captions"] else lists_of_directory(name)
        catalog, is_cut = open_catalog(name, access), lists["captions"] is not None
        refuse_mixed_front_ends(catalog, access.inputs)
        self._provenances.append(provenance := stored_provenance(catalog, name, access.inputs))
        if is_cut or not (self._options.min_duration is self._options.max_duration is None):
            refuse_unknown_padding(provenance, name)
        self._rates.append(
            find_frame_rate(
                frame_rate, None, name, access.inputs, provenance=provenance, assume=not is_cut
            )
        )
        joined = Joined(
            catalog,
            access,
            text=lists["text"] or (None if keeps_order else own.get("text")),
            labels=lists["labels"] or own.get("labels"),
            captions=lists["captions"],
            rate=self._rates[-1],
        )
        return TableSource(joined)

    def _check_together(self, inputs: Inputs) -> None:
        """Each source's first record stands for the rest."""
        facts = []
        for n, (name, source) in enumerate(zip(self._names, self._sources, strict=True)):
            width = source.load(0)[0].shape[1:] if self._payload == "feats" else None
            facts.append(facts_of(name, width, self._rates[n], self._provenances[n], inputs))
        refuse_unless_alike(facts)
        for field in ("text", "label"):
            counts = [len(source) * (field in source.glance(0)) for source in self._sources]
            self._leave_out_unless_everywhere(field, counts, self._names)

    @functools.cached_property
    def paths(self) -> dict[Hashable, str]:
        """From each record's id to its payload's file, or its place in an archive."""
        paths: dict[Hashable, str] = {}
        for source, rows in zip(self._sources, self._selection.rows, strict=True):
            own = {source.id(row): source.path(row) for row in rows.tolist()}
            for shared in own.keys() & paths.keys():
                raise DataError(f"two sources have the id {shared}, so it has no one path")
            paths |= own
        return paths

    def _own_frames(self, source: int, rows: Numbers, turns: Numbers) -> Numbers:
        """Unless the source is a pack, that opens every record once."""
        if source not in self._lengths:
            self._lengths[source] = self._sources[source].frames(self._sizes[source])
        return self._lengths[source][rows]

    def _seconds(self, source: int, rows: Numbers) -> Array:
        own, rate = self._sources[source], self._rates[source]
        if isinstance(own, TableSource) and not own.is_uniform:
            return np.round([own.seconds(row, rate) for row in rows.tolist()], 9)
        return np.round(self._own_frames(source, rows, rows) * rate.seconds, 9)

    def _load(self, draws: Draws, room: Room | None) -> list[Loaded]:
        loaded: dict[int, Loaded] = {}
        for source, places, rows in self._selection.by_source(draws.picks):
            for place, row in zip(places.tolist(), rows.tolist(), strict=True):
                loaded[place] = self._record(source, row)
        return [loaded[place] for place in range(len(loaded))]

    def _record(self, number: int, row: int) -> Loaded:
        key = (source := self._sources[number]).key(row)
        if self._payload != "feats":
            file = self._file(source.path(row), key, self._accesses[number])
            return source.fields(row) | {"key": key, self._payload: file}, None
        array, fields = source.load(row)
        seconds = len(np.atleast_1d(array)) * self._rates[number].seconds
        # Only these modes give an item its `end`.
        if self._options.keeps_order and isinstance(source, TableSource) and not source.is_uniform:
            seconds = source.seconds(row, self._rates[number])
        return fields | {"key": key, "feats": array}, seconds

    def _file(self, path: str, key: str, access: Access) -> str | bytes:
        if split_offset(split_range(path)[0])[1] is not None and self._payload == "bytes":
            raise UsageError(f"{key} is at {path}, and has no file of its own")
        if self._payload == "path":
            if not os.path.exists(split_offset(split_range(path)[0])[0]):
                raise DataError(f"{key}: {path}: there is no such file")
            return path
        try:
            file = File(access.files, path)
            return read_bytes(file, 0, file.size)
        except DataError as error:
            raise located(error, key) from None

    def _stamp(self, source: Source) -> int:
        # A tokenizer travels in the pickle, and its vocabulary need not keep its order.
        ids = dict(self._tokens.ids()) if self._tokens and self._options.tokenizer is None else {}
        return zlib.crc32(to_bytes(ascii(ids) + self._steps.record()), source.stamp())

    def __getstate__(self) -> tuple[Any, ...]:
        pairs = zip(self._accesses, self._sources, strict=True)
        known = [(access.files.edition.saved(), self._stamp(source)) for access, source in pairs]
        return self._arguments, self._counter.saved(), *known

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        arguments, epoch, *known = state  # Older pickles know nothing of their files.
        self._is_restored = True
        FeatureDataset.__init__(self, **arguments)
        self._counter = EpochCounter.restored(epoch)
        for n, own in enumerate(known):
            source, edition = self._sources[n], self._accesses[n].files.edition
            self._sources[n] = resumed(source, self._names[n], edition, self._stamp(source), own)
