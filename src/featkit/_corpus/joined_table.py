"""A table of features by row number, joined with its transcripts and labels.

`FeatureDataset` and `featkit pack` both read through this. With a caption list, each row is the
stretch of a stored matrix that one caption covers.
"""

import functools
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from featkit._audio.segments import Segment
from featkit._corpus.data_dir import data_dir_files
from featkit._corpus.side_lists import CAPTION_FORM, read_captions
from featkit._errors import DataError, JobError, UsageError, with_location
from featkit._io.specifiers import parse_rspecifier
from featkit._io.text import KeyedList
from featkit._options.job import NO_COLUMN
from featkit._rows import Array, Rows, read_unless_long, read_whole
from featkit._tables.access import TableAccess
from featkit._tables.catalog import Catalog, TableEntry
from featkit._tables.formats.compressed import CompressedMatrix
from featkit._tables.frame_times import FrameRate, RowSelector
from featkit._tables.lists import KeyIndex
from featkit._tables.notes import EntryNotes
from featkit._tables.pack_reader import PackCatalog, PackRecord
from featkit._tables.stored import ArrayRange, StoredArray

# What a row has besides its array, such as "text" and "label". A pack may store any JSON there.
RowFields = dict[str, Any]
# The field of a row that each of a table's own notes becomes.
_FIELD_OF_NOTE = {"text": "text", "speaker": "label"}


class _Caption(NamedTuple):
    segment: Segment
    sentence: str
    frames: range  # of the stored matrix

    def stamp_text(self) -> str:
        """Return the text that a table's stamp covers.

        Pickled datasets hold that stamp, so the text must not follow any renaming of these fields.
        """
        segment = self.segment
        return (
            f"_Caption(segment=Segment(key={segment.key!a}, recording={segment.recording!a}, "
            f"start={segment.start!a}, end={segment.end!a}, channel=None, line={segment.line}, "
            f"terms=None), sentence={self.sentence!a}, rows={self.frames!a})"
        )


def text_and_labels_of_data_dir(folder: str) -> dict[str, str]:
    """Return the `text` and `labels` that a data directory has, or nothing if this is not one."""
    if not data_dir_files(folder):
        return {}
    paths = {"text": os.path.join(folder, "text"), "labels": os.path.join(folder, "utt2spk")}
    return {keyword: path for keyword, path in paths.items() if os.path.exists(path)}


def notes_of_table(
    source: str, catalog: Catalog, access: TableAccess
) -> Callable[[str], EntryNotes] | None:
    """Return the way to a key's text and speaker, or None if the table `source` has neither.

    A data directory has them in its lists, and a pack in its records, where a label is the speaker.
    """
    if catalog.has_notes:
        return catalog.notes
    if isinstance(catalog, PackCatalog):
        return functools.partial(_notes_in_pack, catalog)
    lists = text_and_labels_of_data_dir(source)
    texts = _open_list(lists.get("text"), "KEY [WORDS]", access) or dict[str, str]()
    speakers = _open_list(lists.get("labels"), "KEY SPEAKER", access) or dict[str, str]()
    access.problems.raise_if_any()
    return (lambda key: EntryNotes(texts.get(key), speakers.get(key))) if lists else None


def _notes_in_pack(pack: PackCatalog, key: str) -> EntryNotes:
    fields = pack.record(key).glance()
    return EntryNotes(fields.get("text"), None if pack.has_label_sequences else fields.get("label"))


class JoinedTable:
    """The entries of `catalog`, or its captions, as rows that are numbered from 0.

    `text`, `labels` and `captions` are the names of lists. Captions need the frame `rate`. Where no
    list is named, a table such as lhotse's cuts gives its own text, and its speakers as labels.

    Two kinds of utterance get no row. `faults` has those that lack a text or a label, or whose
    caption does not fit its matrix, each with its error. `empty` has the captions of no frames.
    """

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
        self.catalog = catalog
        self.text = _open_list(text, "KEY [WORDS]", access)
        self.labels = _open_list(labels, "KEY LABEL", access)
        self.faults: list[tuple[str, DataError]] = []
        self.empty: list[str] = []
        self._captions: list[_Caption] | None = None
        # Each row's index in the captions or the catalog. None if no row has been left out.
        self._kept: NDArray[np.intp] | None = None

        if captions is not None:
            assert rate
            self._captions = list(self._read_captions(captions, access, rate))
        access.problems.raise_if_any()
        if self.text is not None or self.labels is not None:
            self._leave_out(self._lacking_in_lists)

        # The notes that rows take from the table itself. A transcript would not fit a caption.
        self._own_notes: list[str] = []
        if catalog.has_notes:
            if text is None and captions is None and access.columns.text_column != NO_COLUMN:
                self._own_notes.append("text")
            if labels is None and access.columns.speaker_column != NO_COLUMN:
                self._own_notes.append("speaker")

    def __len__(self) -> int:
        if self._kept is not None:
            return len(self._kept)
        return len(self.catalog if self._captions is None else self._captions)

    def key(self, row: int) -> str:
        caption = self._caption(row)
        return caption.segment.key if caption else self.catalog.key_at(self._index(row))

    def label(self, row: int) -> str | None:
        """Return the row's label. In a list, a caption is labelled by its key, or by its id."""
        if self.labels is None:
            return self._own_fields(row).get("label")
        label = self.labels.get(self.key(row))
        caption = self._caption(row)
        if label is None and caption:
            return self.labels.get(caption.segment.recording)
        return label

    def entry(self, row: int) -> TableEntry:
        """Return the row's entry, which has not been opened yet."""
        caption = self._caption(row)
        if not caption:
            return self.catalog.with_frame_facts(self.catalog.entry(self.key(row)))
        recording = self._entry_of_recording(caption.segment.recording)
        return TableEntry(
            caption.segment.key,
            recording.where,
            lambda: ArrayRange(recording.opener(), caption.frames),
        )

    def load(self, row: int) -> tuple[Array, RowFields]:
        """Return a new array, and the row's fields. The lists override what a pack stores."""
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

    def contents(self, row: int, stored: StoredArray) -> tuple[Array | Rows, RowFields]:
        """As `load`, given the row's open entry, but a long or compressed array is left unread."""
        if isinstance(stored, PackRecord):
            value, fields = stored.load()
            del fields["key"]
            return value, fields | self.listed_fields(row)
        if isinstance(stored, CompressedMatrix):
            return stored, self.listed_fields(row)
        return read_unless_long(stored), self.listed_fields(row)

    def fields(self, row: int) -> RowFields:
        """Return the fields that `load` gives. Only a pack's record must be read for them."""
        if self._captions is not None or not isinstance(self.catalog, PackCatalog):
            return self.listed_fields(row)
        entry = self.entry(row)
        try:
            _, fields = self.contents(row, entry.opener())
        except DataError as error:
            raise with_location(error, entry.where) from None
        return fields

    def listed_fields(self, row: int) -> RowFields:
        """Return the fields that come from lists and notes, and need no reading of a value."""
        fields: RowFields = dict(self._own_fields(row))
        if caption := self._caption(row):
            fields["text"] = caption.sentence
            fields["id"] = caption.segment.recording
            fields["start"] = caption.segment.start
            fields["end"] = caption.segment.end
        if self.text is not None:
            fields["text"] = self.text[self.key(row)]
        if self.labels is not None:
            fields["label"] = self.label(row)
        return fields

    def frames(self, count: int) -> NDArray[np.int64]:
        """Return the lengths of the first `count` rows. Most tables must open each for that."""
        if self._captions is None and (lengths := self.catalog.frames()) is not None:
            return (lengths if self._kept is None else lengths[self._kept])[:count]
        return np.fromiter(map(self._length, range(count)), np.int64, count)

    @functools.cached_property
    def own_field_counts(self) -> dict[str, int]:
        """How many rows have each field that the table itself gives to any."""
        rows = range(len(self) if self._own_notes else 0)
        return Counter(field for row in rows for field in self._own_fields(row))

    def leave_out_rows_without_notes(self) -> None:
        """Add to `faults` the rows that lack a text or a speaker which others have in the table."""
        if any(count < len(self) for count in self.own_field_counts.values()):
            self._leave_out(self._lacking_in_notes)
            del self.own_field_counts

    def stamp(self) -> int:
        """Return a checksum of the table and the lists, by which a pickle knows them again."""
        lists = [index.crc32() for index in (self.text, self.labels) if index is not None]
        captions = "None"
        if self._captions is not None:
            captions = f"[{', '.join(caption.stamp_text() for caption in self._captions)}]"
        return zlib.crc32(f"({lists}, {captions})".encode(), self.catalog.stamp())

    def _index(self, row: int) -> int:
        return row if self._kept is None else int(self._kept[row])

    def _caption(self, row: int) -> _Caption | None:
        return None if self._captions is None else self._captions[self._index(row)]

    def _length(self, row: int) -> int:
        if caption := self._caption(row):
            return len(caption.frames)
        shape = self.entry(row).open().shape
        return shape[0] if shape else 1

    def _entry_of_recording(self, name: str) -> TableEntry:
        try:
            return self.catalog.with_frame_facts(self.catalog.source_entry(name), always=True)
        except KeyError:
            raise DataError(f"{name} is not in {self.catalog.name}") from None

    def _read_captions(self, name: str, access: TableAccess, rate: FrameRate) -> Iterator[_Caption]:
        """Yield the captions that have frames, and note the others in `faults` and `empty`."""
        file = KeyedList(name, CAPTION_FORM, access.inputs, access.problems)
        listed = list(read_captions(file))
        access.problems.raise_if_any()
        selector = RowSelector("captions", rate)

        @functools.lru_cache(maxsize=256)
        def open_recording(recording: str) -> StoredArray:
            return self._entry_of_recording(recording).open()

        for segment, sentence in listed:
            try:
                frames = selector.rows(segment, open_recording(segment.recording))
            except JobError:
                raise
            except DataError as error:
                place = f"{file.name}:{segment.line}"
                self.faults.append((segment.key, with_location(error, place)))
                continue
            if frames:
                yield _Caption(segment, sentence, frames)
            else:
                self.empty.append(segment.key)

    def _own_fields(self, row: int) -> dict[str, str]:
        if not self._own_notes:
            return {}
        caption = self._caption(row)
        notes = self.catalog.notes(caption.segment.recording if caption else self.key(row))
        values = {_FIELD_OF_NOTE[name]: getattr(notes, name) for name in self._own_notes}
        return {field: value for field, value in values.items() if value is not None}

    def _lacking_in_lists(self, row: int) -> DataError | None:
        if self.text is not None and self.key(row) not in self.text:
            return DataError(f"it has no text in {self.text.name}")
        if self.labels is not None and self.label(row) is None:
            return DataError(f"it has no label in {self.labels.name}")
        return None

    def _lacking_in_notes(self, row: int) -> DataError | None:
        fields = self._own_fields(row)
        for note, field in _FIELD_OF_NOTE.items():
            if field in self.own_field_counts and field not in fields:
                cause = f"it has no {note} of its own in {self.catalog.name}, and others have"
                return DataError(cause, f"To keep no {note}s, give --{note}-column none.")
        return None

    def _leave_out(self, fault_of: Callable[[int], DataError | None]) -> None:
        """Move the rows for which there is an error to `faults`."""
        is_kept = np.ones(len(self), bool)
        for row in range(len(is_kept)):
            if error := fault_of(row):
                self.faults.append((self.key(row), with_location(error, self.key(row))))
                is_kept[row] = False
        if not is_kept.all():
            self._kept = np.flatnonzero(is_kept) if self._kept is None else self._kept[is_kept]


def _open_list(name: str | None, line_form: str, access: TableAccess) -> KeyIndex | None:
    if name is None:
        return None
    return KeyIndex(parse_rspecifier(name).name, access.inputs, access.problems, line_form)
