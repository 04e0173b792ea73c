"""A table by row, joined with its transcripts and labels, or cut by a caption list."""

import functools
import os
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featkit._audio.segments import Segment
from featkit._corpus.data_dir import data_dir_files
from featkit._corpus.side_lists import CAPTION_FORM, read_captions
from featkit._errors import DataError, JobError, UsageError, with_location
from featkit._io.specifiers import parse_rspecifier
from featkit._io.text import KeyedList
from featkit._rows import Array, Rows, read_unless_long, read_whole
from featkit._tables.access import TableAccess
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.formats.compressed import CompressedMatrix
from featkit._tables.frame_times import FrameRate, RowSelector
from featkit._tables.lists import KeyIndex
from featkit._tables.pack_reader import PackCatalog, PackRecord
from featkit._tables.stored import ArrayRange, StoredArray


class _Caption(NamedTuple):
    segment: Segment
    sentence: str
    rows: range


def text_and_labels_of_data_dir(name: str) -> dict[str, str]:
    """The text and the labels that a data directory brings along, if this is one."""
    paths = {"text": os.path.join(name, "text"), "labels": os.path.join(name, "utt2spk")}
    is_one = bool(data_dir_files(name))
    return {kind: path for kind, path in paths.items() if is_one and os.path.exists(path)}


class JoinedTable:
    """Rows that cannot be had are in `faults`, and empty captions in `empty`; neither is a row."""

    def __init__(
        self,
        catalog: Catalog,
        access: TableAccess,
        *,
        text: str | None = None,
        labels: str | None = None,
        captions: str | None = None,
        rate: FrameRate | None = None,
    ) -> None:
        if text is not None and captions is not None:
            raise UsageError("a caption list has its own text", "Give one of the two.")
        self.catalog, inputs, problems = catalog, access.inputs, access.problems
        self.text = (
            None
            if text is None
            else KeyIndex(parse_rspecifier(text).name, inputs, problems, "KEY [WORDS]")
        )
        self.labels = (
            None
            if labels is None
            else KeyIndex(parse_rspecifier(labels).name, inputs, problems, "KEY LABEL")
        )
        self.faults: list[tuple[str, DataError]] = []
        self.empty: list[str] = []
        self._captions: list[_Caption] | None = None
        self._rows: NDArray[np.intp] | None = None  # of the catalog, if some are left out
        if captions is not None:
            assert rate
            self._captions = list(
                self._cut(KeyedList(captions, CAPTION_FORM, inputs, problems), access, rate)
            )
        problems.raise_if_any()
        if self.text is not None or self.labels is not None:
            self._leave_out_unmatched()

    def _cut(self, file: KeyedList, access: TableAccess, rate: FrameRate) -> Iterator[_Caption]:
        listed = list(read_captions(file))
        access.problems.raise_if_any()
        cutting = RowSelector("captions", rate)
        opened = functools.lru_cache(maxsize=256)(lambda name: self._source(name).open())
        for segment, sentence in listed:
            try:
                rows = cutting.rows(segment, opened(segment.recording))
            except JobError:
                raise
            except DataError as error:
                self.faults.append(
                    (segment.key, with_location(error, f"{file.name}:{segment.line}"))
                )
                continue
            if rows:
                yield _Caption(segment, sentence, rows)
            else:
                self.empty.append(segment.key)

    def _source(self, name: str) -> TableEntry:
        try:
            return self.catalog.with_frame_facts(self.catalog.source_entry(name), always=True)
        except KeyError:
            raise DataError(f"{name} is not in {self.catalog.name}") from None

    def _leave_out_unmatched(self) -> None:
        kept = np.ones(len(self), bool)
        for row in range(len(kept)):
            key = self.key(row)
            if self.text is not None and key not in self.text:
                cause = f"{key}: it has no text in {self.text.name}"
                self.faults.append((key, DataError(cause)))
            elif self.labels is not None and self.label(row) is None:
                cause = f"{key}: it has no label in {self.labels.name}"
                self.faults.append((key, DataError(cause)))
            else:
                continue
            kept[row] = False
        if not kept.all():
            self._rows = np.flatnonzero(kept)

    def stamp(self) -> int:
        lists = [index.crc32() for index in (self.text, self.labels) if index is not None]
        return zlib.crc32(ascii((lists, self._captions)).encode(), self.catalog.stamp())

    def _place(self, row: int) -> int:
        return row if self._rows is None else int(self._rows[row])

    def _caption(self, row: int) -> _Caption | None:
        return None if self._captions is None else self._captions[self._place(row)]

    def __len__(self) -> int:
        if self._rows is not None:
            return len(self._rows)
        return len(self.catalog if self._captions is None else self._captions)

    def key(self, row: int) -> str:
        caption = self._caption(row)
        return caption.segment.key if caption else self.catalog.key_at(self._place(row))

    def label(self, row: int) -> str | None:
        """From the list of labels. A caption may be labelled by its key or by its id."""
        if self.labels is None:
            return None
        caption, found = self._caption(row), self.labels.get(self.key(row))
        return self.labels.get(caption.segment.recording) if found is None and caption else found

    def listed_fields(self, row: int) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if caption := self._caption(row):
            segment = caption.segment
            fields = {
                "text": caption.sentence,
                "id": segment.recording,
                "start": segment.start,
                "end": segment.end,
            }
        if self.text is not None:
            fields["text"] = self.text[self.key(row)]
        if self.labels is not None:
            fields["label"] = self.label(row)
        return fields

    def entry(self, row: int) -> TableEntry:
        if not (caption := self._caption(row)):
            return self.catalog.with_frame_facts(self.catalog.entry(self.key(row)))
        whole = self._source(caption.segment.recording)
        return TableEntry(
            caption.segment.key, whole.where, lambda: ArrayRange(whole.opener(), caption.rows)
        )

    def load(self, row: int) -> tuple[Array, dict[str, Any]]:
        """A new array, and its fields: those that a pack stores, and then those of the lists."""
        if self._captions is not None:
            return self.entry(row).read(), self.listed_fields(row)
        key = self.key(row)
        if not isinstance(self.catalog, PackCatalog):
            return self.catalog.array(key), self.listed_fields(row)
        record = self.catalog.record(key)
        try:
            value, fields = self.contents(row, record)
            return read_whole(value), fields
        except DataError as error:
            raise with_location(error, f"{record.path}: {key}") from None

    def fields(self, row: int) -> dict[str, Any]:
        """Those of `load`. A pack's lie in the record, under its checksum."""
        if self._captions is not None or not isinstance(self.catalog, PackCatalog):
            return self.listed_fields(row)
        entry = self.entry(row)
        try:
            return self.contents(row, entry.opener())[1]
        except DataError as error:
            raise with_location(error, entry.where) from None

    def contents(self, row: int, stored: StoredArray) -> tuple[Array | Rows, dict[str, Any]]:
        """As `load`, of the row's open entry, but what is long or compressed stays as it is."""
        if not isinstance(stored, PackRecord):
            return stored if isinstance(stored, CompressedMatrix) else read_unless_long(
                stored
            ), self.listed_fields(row)
        value, fields = stored.load()
        del fields["key"]
        return value, fields | self.listed_fields(row)

    def frames(self, count: int) -> NDArray[np.int64]:
        """The lengths of the first `count` rows. Only a pack has them without opening each."""
        if self._captions is None and isinstance(self.catalog, PackCatalog):
            frames = self.catalog.frames()
            return (frames if self._rows is None else frames[self._rows])[:count]
        return np.fromiter(map(self._length, range(count)), np.int64, count)

    def _length(self, row: int) -> int:
        caption = self._caption(row)
        return len(caption.rows) if caption else (*self.entry(row).open().shape, 1)[0]
