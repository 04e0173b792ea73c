"""`FeatureDataset`: items from stored features."""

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
from featkit._tables.access import TableAccess
from featkit._tables.catalog import verify_unpickled
from featkit._tables.corpus_tables import TableInput, table_name
from featkit._tables.formats.base import ReadPolicy
from featkit._tables.frame_times import find_frame_rate
from featkit._tables.readers import open_catalog
from featkit._tables.stored import split_range
from featkit._tables.vocabulary import Vocabulary
from featkit.training._batch_memory import BatchBuffer
from featkit.training._datasets.base import BaseDataset, LoadedRecord
from featkit.training._datasets.feature_sources import (
    FeatureSource,
    PickledListSource,
    RecordFieldNames,
    StoredTableSource,
    read_pickled_list,
)
from featkit.training._datasets.options import (
    DatasetOptions,
    ListPerSource,
    explains_unknown_keywords,
    list_for_each_source,
)
from featkit.training._datasets.selection import RecordDraws
from featkit.training._datasets.sources import check_shared_keys
from featkit.training._epochs import EpochCounter

_PAYLOADS = ("feats", "path", "bytes")


class _TableLists(NamedTuple):
    """The lists that the user has named for one source."""

    text: str | None
    labels: str | None
    captions: str | None


class FeatureDataset(BaseDataset):
    """A dataset of stored features: packs, any other tables, or pickled lists of records.

    Items are dictionaries, loaded on demand. docs/training.md lists the arguments and the fields.

    >>> import featkit
    >>> from featkit.training import FeatureDataset
    >>> _ = featkit.extract_fbank("clips", "feats.ark", "feats.scp")
    >>> item = FeatureDataset("feats.scp")[0]
    >>> item["key"], item["feats"].shape
    ('spk1-utt1', (156, 80))
    """

    _sources: list[FeatureSource]

    @explains_unknown_keywords
    @also_takes(DatasetOptions)
    def __init__(
        self,
        source: TableInput | Sequence[TableInput],
        *,
        text: ListPerSource = None,
        labels: ListPerSource = None,
        captions: ListPerSource = None,
        frame_rate: float | None = None,
        root: PathName | None = None,
        id_field: str = "id",
        path_field: str = "path",
        label_field: str = "label",
        payload: str = "feats",
        trust_pickle: bool = False,
        **options: Any,
    ) -> None:
        # This comes first, while the arguments are the only local names. A pickle holds them.
        self._arguments = {k: x for k, x in locals().items() if k not in ("self", "options")}
        self._arguments |= options
        if payload not in _PAYLOADS:
            raise UsageError(f"payload is one of {', '.join(_PAYLOADS)}, not {payload!r}")
        given: Any = source if isinstance(source, list | tuple) else [source]
        names = list(map(table_name, given))
        if not names:
            raise UsageError("the list of sources is empty")
        self._payload = payload
        self._serves_features = payload == "feats"
        self._options = DatasetOptions(**options)
        self._options.check(len(names), serves_features=self._serves_features)

        field_names = RecordFieldNames(id_field, path_field, label_field)
        policy = ReadPolicy(trust_pickle, self._options.allow_commands)
        lists_by_source = map(
            _TableLists,
            list_for_each_source("text", text, len(names)),
            list_for_each_source("labels", labels, len(names)),
            list_for_each_source("captions", captions, len(names)),
        )
        self._sources = []
        with ChildProcesses() as children:
            inputs = Inputs(children)
            for name, lists in zip(names, lists_by_source, strict=True):
                access = TableAccess(policy, inputs, InputProblems())
                try:
                    opened = self._open_source(name, access, lists, frame_rate, root, field_names)
                except DataError as error:
                    raise _with_hint_if_audio(error, name, inputs) from None
                self._sources.append(opened)
            self._set_up(self._stored_vocabularies(), inputs)
            if len(names) > 1:
                self._check_sources_agree(inputs)
                all_rows = [range(opened.size) for opened in self._sources]
                check_shared_keys(self._sources, all_rows, text=text, labels=labels)
            self._omit_partial_fields()

    def _open_source(
        self,
        name: str,
        access: TableAccess,
        lists: _TableLists,
        frame_rate: float | None,
        root: PathName | None,
        field_names: RecordFieldNames,
    ) -> FeatureSource:
        unpickled = read_pickled_list(name, access)
        if unpickled is None:
            if root is not None:
                raise UsageError(f"root is for a pickled list of records, and {name} is not one")
            return self._open_table(name, access, lists, frame_rate)

        if any(lists):
            raise UsageError(f"{name} is a list of records, which hold their own text and labels")
        source = PickledListSource(
            name,
            unpickled,
            root=os.path.dirname(name) if root is None else os.fspath(root),
            field_names=field_names,
            access=access,
            frame_rate=find_frame_rate(frame_rate, None, name, access.inputs),
            limit=self._options.limit,
        )
        if field_names.label != "label" and not self._options.keeps_order:
            source.warn_if_unlabelled()
        return source

    def _open_table(
        self, name: str, access: TableAccess, lists: _TableLists, given_rate: float | None
    ) -> StoredTableSource:
        options = self._options
        has_captions = lists.captions is not None
        of_data_dir = {} if lists.captions else text_and_labels_of_data_dir(name)
        catalog = open_catalog(name, access)
        refuse_mixed_front_ends(catalog, access.inputs)
        provenance = stored_provenance(catalog, name, access.inputs)
        if has_captions or options.limits_duration:  # Both turn seconds into frames.
            refuse_unknown_padding(provenance, name)
        rate = find_frame_rate(
            given_rate, None, name, access.inputs, provenance=provenance, assume=not has_captions
        )
        table = JoinedTable(
            catalog,
            access,
            text=lists.text or (None if options.keeps_order else of_data_dir.get("text")),
            labels=lists.labels or of_data_dir.get("labels"),
            captions=lists.captions,
            rate=rate,
        )
        return StoredTableSource(
            name, table, access=access, frame_rate=rate, provenance=provenance, limit=options.limit
        )

    def _stored_vocabularies(self) -> list[Vocabulary]:
        """Read the vocabularies of the packs, unless the user has given a way to number tokens."""
        if self._options.has_vocab_or_tokenizer:
            return []
        packs = [source.pack for source in self._sources if isinstance(source, StoredTableSource)]
        vocabularies = [pack.vocabulary() for pack in packs if pack is not None]
        return [vocabulary for vocabulary in vocabularies if vocabulary]

    def _check_sources_agree(self, inputs: Inputs) -> None:
        """Compare the sources' front ends, by the first record of each."""
        front_ends = [_front_end_facts(x, inputs, self._serves_features) for x in self._sources]
        for first, second in itertools.combinations(front_ends, 2):
            _refuse_if_different(first, second)

    def _omit_partial_fields(self) -> None:
        """Sources may differ in their fields, and so may the cuts of one manifest."""
        tables = [source for source in self._sources if isinstance(source, StoredTableSource)]
        if len(self._sources) > 1 or any(table.has_notes for table in tables):
            for field in ("text", "label"):
                self._omit_if_partial(field, [x.count_with(field) for x in self._sources])

    @functools.cached_property
    def paths(self) -> dict[Hashable, str]:
        """From each record's id to its payload's file, or to its place in an archive."""
        paths: dict[Hashable, str] = {}
        for source, rows in zip(self._sources, self._selection.kept_rows, strict=True):
            of_source = {source.id(row): source.path(row) for row in rows.tolist()}
            if shared := of_source.keys() & paths.keys():
                raise DataError(f"two sources have the id {shared.pop()}, so it has no one path")
            paths |= of_source
        return paths

    def _load(
        self, draws: RecordDraws, buffer: BatchBuffer | None
    ) -> list[LoadedRecord | DataError]:
        load_record = self._load_features if self._serves_features else self._load_file
        loaded: dict[int, LoadedRecord] = {}
        for source, places, rows in self._selection.by_source(draws.records):
            for place, row in zip(places.tolist(), rows.tolist(), strict=True):
                loaded[place] = load_record(self._sources[source], row)
        return [loaded[place] for place in range(len(loaded))]

    def _load_features(self, source: FeatureSource, row: int) -> LoadedRecord:
        key = source.key(row)
        array, fields = source.load(row)
        if not self._options.keeps_order:  # Only those modes give an item its `end`.
            seconds = None
        elif isinstance(source, StoredTableSource) and not source.is_uniform:
            seconds = source.unpadded_seconds(row)
        else:
            seconds = len(np.atleast_1d(array)) * source.frame_rate.seconds
        return LoadedRecord(fields | {"key": key, "feats": array}, seconds)

    def _load_file(self, source: FeatureSource, row: int) -> LoadedRecord:
        """Load a record with the payload "path" or "bytes"."""
        key = source.key(row)
        path = source.path(row)
        without_range, _ = split_range(path)
        file_name, offset = split_offset(without_range)
        payload: str | bytes
        if self._payload == "path":
            if not os.path.exists(file_name):
                raise DataError(f"{key}: {path}: there is no such file")
            payload = path
        elif offset is not None:
            raise UsageError(f"{key} is at {path}, and has no file of its own")
        else:
            try:
                file = FileStore(source.access.files, path)
                payload = read_bytes(file, 0, file.size)
            except DataError as error:
                raise with_location(error, key) from None
        return LoadedRecord(source.fields(row) | {"key": key, self._payload: payload}, None)

    # A pickle holds the arguments, the epoch, and for each source what its files were like.

    def __getstate__(self) -> tuple[Any, ...]:
        files = [(x.access.files.snapshot.saved(), self._stamp(x)) for x in self._sources]
        return self._arguments, self._epoch_counter.saved(), *files

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        arguments, epoch, *files = state  # The oldest pickles have no files.
        self._is_unpickled = True
        FeatureDataset.__init__(self, **arguments)
        self._epoch_counter = EpochCounter.restored(epoch)
        for number, saved in enumerate(files):
            source = self._sources[number]
            self._sources[number] = verify_unpickled(
                source, source.name, source.access.files.snapshot, self._stamp(source), saved
            )

    def _stamp(self, source: FeatureSource) -> int:
        """A checksum of a source, and of the vocabulary and the statistics that go with it."""
        # A tokenizer travels in the pickle itself, and its vocabulary need not keep its order.
        encoder = self._text_encoder if self._options.tokenizer is None else None
        token_ids = dict(encoder.token_ids()) if encoder else {}
        return zlib.crc32(to_bytes(ascii(token_ids) + self._steps.description()), source.stamp())


def _with_hint_if_audio(error: DataError, name: str, inputs: Inputs) -> DataError:
    with contextlib.suppress(DataError):
        if holds_audio(name, TableAccess(ReadPolicy(), inputs, InputProblems()), ManifestOptions()):
            hint = f"{error.hint} AudioDataset trains straight from audio."
            return DataError(error.message, hint.lstrip())
    return error


# Whether features from several sources can be one dataset


class _FrontEndFacts(NamedTuple):
    """What is known of the front end that made a source. A fact of None agrees with anything."""

    source_name: str
    columns: int | None
    frame_rate: float | None
    features: FeatureOptions | None
    later_steps: list[str] | None


def _front_end_facts(source: FeatureSource, inputs: Inputs, loads_arrays: bool) -> _FrontEndFacts:
    columns = None
    if loads_arrays:
        first_array, _ = source.load(0)
        columns = math.prod(first_array.shape[1:])
    rate = None if source.frame_rate.is_assumed else round(source.frame_rate.hertz, 1)
    provenance = source.provenance
    settings = recorded_settings(provenance, source.name, inputs) if provenance else None
    if not (provenance and settings):
        return _FrontEndFacts(source.name, columns, rate, features=None, later_steps=None)
    # Steps are compared by name alone, since each source has its own statistics and transforms.
    step_names = [change.split()[0] for change in provenance.changes]
    later_steps = [name for name in step_names if name != "slice"]
    return _FrontEndFacts(source.name, columns, rate, settings.features, later_steps)


def _refuse_if_different(first: _FrontEndFacts, second: _FrontEndFacts) -> None:
    for fact, one, other in _differences(first, second):
        raise DataError(
            f"{first.source_name} and {second.source_name} come from different front ends: "
            f"{fact} is {one!s:.60} in one, and {other!s:.60} in the other",
            "Compute the features of both with the same options.",
        )


def _differences(
    first: _FrontEndFacts, second: _FrontEndFacts
) -> Iterator[tuple[str, object, object]]:
    """Yield the name and the two values of each fact that differs, the most telling first."""

    def if_different(fact: str, one: object, other: object) -> Iterator[tuple[str, object, object]]:
        if None not in (one, other) and one != other:
            yield fact, one, other

    yield from if_different("columns", first.columns, second.columns)
    if first.features and second.features:
        yield from if_different("features", first.features.name, second.features.name)
        if option := differing_option(first.features, second.features):
            yield option, getattr(first.features, option), getattr(second.features, option)
    yield from if_different("the list of later steps", first.later_steps, second.later_steps)
    yield from if_different("frame rate", first.frame_rate, second.frame_rate)
