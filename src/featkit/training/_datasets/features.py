"""Whether stored features from several sources can be one dataset."""

import contextlib
import functools
import itertools
import math
import os
import zlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from featkit._corpus.joined_table import JoinedTable, text_and_labels_of_data_dir
from featkit._corpus.probes import holds_audio
from featkit._errors import DataError, UsageError, with_location
from featkit._extraction.provenance import (
    differing_option,
    recorded_settings,
    refuse_mixed_front_ends,
    refuse_unknown_padding,
    stored_provenance,
)
from featkit._frontend.kinds import FeatureOptions
from featkit._io.inputs import Inputs
from featkit._io.processes import ChildProcesses
from featkit._io.specifiers import PathName, split_offset, to_bytes
from featkit._io.stores import FileStore, read_bytes
from featkit._io.text import InputProblems
from featkit._options.job import ManifestOptions
from featkit._options.keywords import also_takes
from featkit._rows import Array
from featkit._tables.access import TableAccess
from featkit._tables.catalog import verify_unpickled
from featkit._tables.formats.registry import ReadPolicy
from featkit._tables.frame_times import FrameRate, find_frame_rate
from featkit._tables.provenance import Provenance
from featkit._tables.readers import open_catalog
from featkit._tables.stored import split_range
from featkit.training._batch_memory import BatchBuffer
from featkit.training._datasets.base import BaseDataset, LoadedRecord
from featkit.training._datasets.feature_sources import (
    FeatureSource,
    FieldNames,
    RecordList,
    TableSource,
    pickled_list,
)
from featkit.training._datasets.options import (
    DatasetOptions,
    Lists,
    Names,
    for_each,
    names_of,
    naming_unknown_keywords,
)
from featkit.training._datasets.selection import Draws, Numbers
from featkit.training._epochs import EpochCounter


class SourceFacts(NamedTuple):
    """What is known of a source's front end. Whatever is None agrees with anything."""

    name: str
    columns: int | None
    frame_rate: float | None
    features: FeatureOptions | None
    later_steps: list[str] | None


def facts_of(
    name: str,
    width: tuple[int, ...] | None,
    rate: FrameRate,
    provenance: Provenance | None,
    inputs: Inputs,
) -> SourceFacts:
    settings = provenance and recorded_settings(provenance, name, inputs)
    # By their names alone, since each source has statistics and transforms of its own.
    steps = [change.split()[0] for change in provenance.changes] if provenance else []
    return SourceFacts(
        name=name,
        columns=None if width is None else math.prod(width),
        frame_rate=None if rate.is_assumed else round(rate.hertz, 1),
        features=settings.features if settings else None,
        later_steps=[step for step in steps if step != "slice"] if settings else None,
    )


def _differences(own: SourceFacts, theirs: SourceFacts) -> Iterator[tuple[str, object, object]]:
    def if_unlike(fact: str, one: object, other: object) -> Iterator[tuple[str, object, object]]:
        if None not in (one, other) and one != other:
            yield fact, one, other

    yield from if_unlike("columns", own.columns, theirs.columns)
    if own.features and theirs.features:
        yield from if_unlike("features", own.features.name, theirs.features.name)
        if option := differing_option(own.features, theirs.features):
            yield option, getattr(own.features, option), getattr(theirs.features, option)
    yield from if_unlike("the list of later steps", own.later_steps, theirs.later_steps)
    yield from if_unlike("frame rate", own.frame_rate, theirs.frame_rate)


def refuse_unless_alike(sources: Sequence[SourceFacts]) -> None:
    for own, theirs in itertools.combinations(sources, 2):
        for fact, one, other in _differences(own, theirs):
            raise DataError(
                f"{own.name} and {theirs.name} come from different front ends: "
                f"{fact} is {one!s:.60} in one, and {other!s:.60} in the other",
                "Compute the features of both with the same options.",
            )


# MERGED: `FeatureDataset`.


_PAYLOADS = ("feats", "path", "bytes")


def _pointing_on(error: DataError, name: str, inputs: Inputs) -> DataError:
    with contextlib.suppress(DataError):
        if holds_audio(name, TableAccess(ReadPolicy(), inputs, InputProblems()), ManifestOptions()):
            hint = f"{error.hint} AudioDataset trains straight from audio."
            return DataError(error.message, hint.lstrip())
    return error


class FeatureDataset(BaseDataset):
    """Items are dictionaries, loaded on demand. docs/training.md lists the arguments and fields.

    >>> import featkit
    >>> from featkit.training import FeatureDataset
    >>> _ = featkit.extract_fbank("clips", "feats.ark", "feats.scp")
    >>> item = FeatureDataset("feats.scp")[0]
    >>> item["key"], item["feats"].shape
    ('spk1-utt1', (156, 80))
    """

    _sources: list[FeatureSource]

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
        root: PathName | None = None,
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
        self._sources, self._accesses, self._rates = [], list[TableAccess](), list[FrameRate]()
        self._provenances: list[Provenance | None] = []
        self._lengths: dict[int, Numbers] = {}
        fields = FieldNames(id_field, path_field, label_field)
        policy = ReadPolicy(trust_pickle, self._options.allow_commands)
        each = for_each(count, text=text, labels=labels, captions=captions)
        with ChildProcesses() as commands:
            inputs = Inputs(commands)
            for name, lists in zip(self._names, each, strict=True):
                self._accesses.append(TableAccess(policy, inputs, InputProblems()))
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
        root: PathName | None,
        fields: FieldNames,
    ) -> FeatureSource:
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
        own = {} if lists["captions"] else text_and_labels_of_data_dir(name)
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
        joined = JoinedTable(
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

    def _load(self, draws: Draws, room: BatchBuffer | None) -> list[LoadedRecord]:
        loaded: dict[int, LoadedRecord] = {}
        for source, places, rows in self._selection.by_source(draws.picks):
            for place, row in zip(places.tolist(), rows.tolist(), strict=True):
                loaded[place] = self._record(source, row)
        return [loaded[place] for place in range(len(loaded))]

    def _record(self, number: int, row: int) -> LoadedRecord:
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

    def _file(self, path: str, key: str, access: TableAccess) -> str | bytes:
        if split_offset(split_range(path)[0])[1] is not None and self._payload == "bytes":
            raise UsageError(f"{key} is at {path}, and has no file of its own")
        if self._payload == "path":
            if not os.path.exists(split_offset(split_range(path)[0])[0]):
                raise DataError(f"{key}: {path}: there is no such file")
            return path
        try:
            file = FileStore(access.files, path)
            return read_bytes(file, 0, file.size)
        except DataError as error:
            raise with_location(error, key) from None

    def _stamp(self, source: FeatureSource) -> int:
        # A tokenizer travels in the pickle, and its vocabulary need not keep its order.
        ids = dict(self._tokens.ids()) if self._tokens and self._options.tokenizer is None else {}
        return zlib.crc32(to_bytes(ascii(ids) + self._steps.record()), source.stamp())

    def __getstate__(self) -> tuple[Any, ...]:
        pairs = zip(self._accesses, self._sources, strict=True)
        known = [(access.files.snapshot.saved(), self._stamp(source)) for access, source in pairs]
        return self._arguments, self._counter.saved(), *known

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        arguments, epoch, *known = state  # Older pickles know nothing of their files.
        self._is_restored = True
        FeatureDataset.__init__(self, **arguments)
        self._counter = EpochCounter.restored(epoch)
        for n, own in enumerate(known):
            source, snapshot = self._sources[n], self._accesses[n].files.snapshot
            self._sources[n] = verify_unpickled(
                source, self._names[n], snapshot, self._stamp(source), own
            )
