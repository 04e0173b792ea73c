"""Any AUDIO by row, in a few arrays: forked workers share them, and a later run loads them."""

import glob
import marshal
import os
import tempfile
import zlib
from array import array
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from featkit._audio.base import ALL_SAMPLES, nearest_sample
from featkit._audio.segments import NOMINAL_RATE, TO_THE_END, ManifestConstraints, Segment
from featkit._audio.sources import AudioSource
from featkit._corpus.data_dir import data_dir_files
from featkit._corpus.forms import find_files, form_by_name
from featkit._corpus.index_cache import IndexCacheFile, stamp_of_all
from featkit._corpus.lists import (
    UNLISTED_RECORDING,
    AnnotationRequest,
    Annotator,
    CorpusLists,
    ErrorLocator,
)
from featkit._corpus.reading import SHARD_RANGE, refused_source
from featkit._corpus.unpacker import ShardUnpacker
from featkit._corpus.utterances import Annotations, Utterance, UtteranceChunk
from featkit._corpus.variants import Variant, Variants
from featkit._errors import DataError, JobError, raise_unless_skippable
from featkit._extraction.written_lists import one_line
from featkit._frontend.settings import ExtractionSettings
from featkit._io.inputs import Inputs
from featkit._io.sinks import write_at
from featkit._io.specifiers import from_bytes, parse_rspecifier, split_offset, to_bytes
from featkit._io.spool import Spool, reporting_tmpdir_errors
from featkit._io.stores import FileHandle, pread_into, read_chunks
from featkit._io.text import InputProblems
from featkit._rows import Array
from featkit._tables.access import TableAccess
from featkit._tables.formats.registry import ReadPolicy
from featkit._tables.lists import KeyIndex, label_sequence_of, read_label_sequences

UNKNOWN_LENGTH = -1


def encode_row(utterance: Utterance[AudioSource], notes: Annotations) -> bytes:
    key, source, segment, *_ = utterance
    cut = segment and (*segment[1:6], segment.constraints and tuple(segment.constraints))
    return marshal.dumps((key, notes.text, notes.speaker, _plain(source), cut))


def _plain(source: AudioSource) -> tuple[Any, ...]:
    """A file is looked at again when its turn comes."""
    if source.kind == "file":
        return source[:2]
    start = source.spooled.start if isinstance(source.spooled, CopiedAudio) else None
    return (*source[:5], start, tuple(map(_plain, source.parts)), source.fault)


def _source(fields: tuple[Any, ...], held: FileHandle | None) -> AudioSource:
    source = AudioSource(*fields[:5])
    if len(fields) == 2:
        return source
    start, parts, fault = fields[5:]
    spooled = CopiedAudio(held, start, source.size) if held and start is not None else None
    return source._replace(
        spooled=spooled, parts=tuple(_source(x, held) for x in parts), fault=fault
    )


class CopiedAudio:
    """A stretch of the file in which the audio of streams and of compressed shards waits."""

    def __init__(self, file: FileHandle, start: int, size: int) -> None:
        self._file, self.start, self.size = file, start, size

    def read_into(self, offset: int, target: memoryview) -> int:
        target = target[: max(0, self.size - offset)]
        return pread_into(self._file.descriptor, self.start + offset, target)


@dataclass(eq=False)
class CorpusIndex:
    places: ErrorLocator
    rows: Array  # their bytes, one after another
    ends: Array
    hashes: Array  # of the keys
    counts: Array  # of samples, where the lists tell them
    rates: Array  # of those counts
    speakers: list[str]
    having: dict[str, int]  # how many have a text, and a label
    crc32: int  # of all but where the audio is, which may be moved
    held: FileHandle | None = None
    has_label_sequences: bool = False  # in place of speakers
    subject: object = None  # its name in the cache, if it is large enough for that
    state: bytes = b""

    def __len__(self) -> int:
        return len(self.hashes)

    def _row(self, row: int) -> Any:
        return marshal.loads(self.rows[self.ends[row] : self.ends[row + 1]].data)

    def utterance(self, row: int) -> Utterance[AudioSource]:
        key, text, speaker, fields, cut = self._row(row)
        source, segment = _source(fields, self.held), None
        if cut:
            segment = Segment(key, *cut[:5], cut[5] and ManifestConstraints(*cut[5]))  # type: ignore[call-arg]
        return Utterance(key, source, segment, None, Annotations(text, speaker))

    def key(self, row: int) -> str:
        return str(self._row(row)[0])

    def glance(self, row: int) -> dict[str, Any]:
        return fields_of(Annotations(*self._row(row)[1:3]))

    def fingerprint(self, count: int) -> int:
        return self.crc32

    def labels(self) -> Iterable[Hashable]:
        return self.speakers

    def stored_label_ids(self) -> Mapping[Any, int]:
        return {}


def fields_of(notes: Annotations | None) -> dict[str, Any]:
    found = {"text": notes.text, "label": notes.speaker} if notes else {}
    return {name: value for name, value in found.items() if value is not None}


# MERGED: From AUDIO and its lists to a `CorpusIndex`, through the commands' own readers or from the cache.


_FEW = 2000  # Fewer are listed in a moment, and would only clutter the cache.


class IndexRequest(NamedTuple):
    audio: str
    settings: ExtractionSettings
    allow_commands: bool
    skips: bool = False
    wants_text: bool = True  # of a data directory
    segments: str | None = None
    text: str | None = None
    labels: str | None = None
    durations: str | None = None
    advice: str = "Fix the input, or leave out such utterances with skip_bad='1%'."

    def of_directory(self) -> "IndexRequest":
        """A data directory stands for its lists."""
        if "wav.scp" not in (own := data_dir_files(self.audio)):
            return self
        durations = os.path.join(self.audio, "utt2dur")
        return self._replace(
            audio=own["wav.scp"],
            segments=self.segments or own.get("segments"),
            text=self.text or (own.get("text") if self.wants_text else None),
            labels=self.labels or own.get("utt2spk"),
            durations=durations if os.path.isfile(durations) and not self.segments else None,
        )

    def files(self) -> list[str] | None:
        """Those that the listing comes from. None if any is a stream."""
        audio = parse_rspecifier(self.audio)
        paths, form = [audio.name], form_by_name(audio)
        if form == "folder":
            return sorted(find_files(audio.name)) + self._lists() if self._are_files([]) else None
        if form == "range":
            paths = sorted(glob.glob(SHARD_RANGE.sub("*", audio.name)))
        return [*map(_text, paths), *self._lists()] if self._are_files(paths) else None

    def _lists(self) -> list[str]:
        names = self.segments, self.text, self.labels, self.durations
        return [_text(parse_rspecifier(name).name) for name in names if name]

    def _are_files(self, paths: list[str]) -> bool:
        return all(os.path.isfile(to_bytes(x)) for x in [*map(_text, paths), *self._lists()])


def _text(path: str) -> str:
    return from_bytes(os.fsencode(path))


def index_corpus(wish: IndexRequest, inputs: Inputs) -> CorpusIndex:
    wish = wish.of_directory()
    if (files := wish.files()) is None:
        return _IndexBuilder(wish, inputs).listing()
    subject = [x and os.path.abspath(parse_rspecifier(x).name) for x in (wish.audio, wish.segments)]
    choices = wish.audio, wish.settings.inputs, wish.settings.manifests, wish[2:]
    state = stamp_of_all(files) + ascii(choices).encode()
    found: tuple[CorpusIndex, _IndexDependencies] | None = IndexCacheFile(subject, state).load()
    if found and found[0].state == state + found[1].stamp():
        return found[0]
    listing = (lister := _IndexBuilder(wish, inputs)).listing()
    # Mending a fault need not touch any file that is watched.
    if len(listing) >= _FEW and not (listing.held or lister.has_faults):
        watched = lister.watched()
        listing.subject, listing.state = subject, state + watched.stamp()
        IndexCacheFile(subject, state).store((listing, watched))
    return listing


class _IndexDependencies(NamedTuple):
    """What a listing proves to depend on, beyond the files that were asked for."""

    files: list[str]  # the archives and shards whose offsets it has
    patterns: list[str]
    is_relative: bool  # to the working directory

    def stamp(self) -> bytes:
        matches = [_text(x) for pattern in self.patterns for x in sorted(glob.glob(pattern))]
        return stamp_of_all(self.files + matches) + (os.getcwdb() if self.is_relative else b"")


class _IndexBuilder:
    """With `skips`, a bad utterance keeps its row. So ranks that lack different files still plan
    from the same rows."""

    def __init__(self, wish: IndexRequest, inputs: Inputs) -> None:
        self._wish, self._folder = wish, from_bytes(os.getcwdb())
        self._access = access = TableAccess(
            ReadPolicy(False, wish.allow_commands), inputs, InputProblems()
        )
        manifests, audio = wish.settings.manifests, parse_rspecifier(wish.audio)
        self._corpus = CorpusLists(
            audio, wish.segments, access, manifests, AnnotationRequest(notes=True)
        )
        self._sequences = read_label_sequences(wish.labels, inputs, access.problems)
        speakers = wish.labels if self._sequences is None else None
        wanted = AnnotationRequest("", speakers or "", wish.text or "", True)
        self._extras = Annotator(wanted, access, manifests)
        self._durations = wish.durations and KeyIndex(wish.durations, inputs, access.problems)
        self._unpacker = ShardUnpacker(inputs, Spool(), manifests)
        self._held: FileHandle | None = None
        self._archives, self._is_relative, self.has_faults = set[str](), False, False

    def watched(self) -> _IndexDependencies:
        searches = self._corpus.searches
        is_relative = self._is_relative or searches.from_working_directory
        return _IndexDependencies(sorted(self._archives), searches.patterns, is_relative)

    def listing(self) -> CorpusIndex:
        rows, ends, hashes = bytearray(), array("q", [0]), array("Q")
        counts, rates, speakers = array("q"), array("q"), set[str | None]()
        variants, crc, texts, labels = Variants(self._wish.settings.inputs), 0, 0, 0
        as_it_is = Variant()
        for utterance in self._utterances():
            key, segment = utterance.key, utterance.segment
            text, speaker, _, _ = variants.notes_of(utterance, as_it_is)
            notes = Annotations(text and one_line(text), speaker)
            rows += encode_row(utterance, notes)
            ends.append(len(rows))
            hashes.append(zlib.crc32(to_bytes(key)))
            count, rate = self._length(key, segment)
            counts.append(count)
            rates.append(rate)
            speakers.add(speaker if self._sequences is None else None)
            texts, labels = texts + (text is not None), labels + (speaker is not None)
            facts = key, notes.text, speaker, segment and segment[2:5]
            crc = zlib.crc32(ascii(facts).encode(), crc)
        self._access.problems.raise_if_any()
        arrays = (np.asarray(x) for x in (memoryview(rows), ends, hashes, counts, rates))
        named, having = [*filter(None, speakers)], {"text": texts, "label": labels}
        listing = CorpusIndex(self._corpus.places, *arrays, named, having, crc, self._held)  # type: ignore[call-arg, arg-type]
        listing.has_label_sequences = self._sequences is not None
        return listing

    def _utterances(self) -> Iterator[Utterance[AudioSource]]:
        with closing(self._unpacker):
            for chunk in self._corpus.chunks():
                yield from self._checked(chunk)

    def _checked(self, chunk: UtteranceChunk) -> Iterator[Utterance[AudioSource]]:
        corpus, faults = self._corpus, dict[str, DataError]()
        found = {
            x.key: x.source for own in corpus.located([chunk], faults.__setitem__) for x in own
        }
        for utterance in chunk:
            key, source, *_ = utterance
            fault = faults.get(key)
            is_lasting = source == UNLISTED_RECORDING or source.fault or source.parts
            try:
                if self._sequences is not None:
                    label, notes = (
                        label_sequence_of(self._sequences, key),
                        utterance.notes or Annotations(),
                    )
                    notes = notes._replace(speaker=label, by_channel=None)
                    utterance = utterance._replace(notes=notes)
                if self._extras:
                    utterance = self._extras.added(utterance, corpus.places.audio)
            except DataError as error:
                fault, is_lasting = fault or raise_unless_skippable(error), True
            self.has_faults |= bool(fault)
            if fault and not self._wish.skips:
                self._access.problems.add(fault.message, fault.hint or self._wish.advice)
            elif fault and is_lasting:
                yield utterance._replace(source=refused_source(fault.message, fault.hint))
            else:
                yield Utterance(key, self._lasting(key, found.get(key, source)), *utterance[2:])

    def _lasting(self, key: str, source: AudioSource) -> AudioSource:
        """One that can be read again and again, from any process and any folder."""
        if source.kind == "device":
            cause = f"{self._corpus.places.audio}: {key}: {source} can be read only once"
            raise JobError(cause, "A dataset reads it in every epoch, so store it in a file.")
        if source.kind in ("packed", "spooled"):
            return self._hold(next(self._unpacker.attach([Utterance(key, source)])).source)
        if source.name[:1] != "/" or source.kind != "file":
            source, given = source.anchored_at(self._folder), source
            self._is_relative |= source != given
        if source.kind in ("entry", "member"):
            self._archives.add(split_offset(source.name)[0])
        return source

    def _hold(self, source: AudioSource) -> AudioSource:
        assert source.spooled
        with reporting_tmpdir_errors():
            if not self._held:
                with tempfile.TemporaryFile() as file:
                    self._held = FileHandle(os.dup(file.fileno()))
            start = self._held.size
            for piece in read_chunks(source.spooled, 0, source.spooled.size):
                write_at(self._held.descriptor, self._held.size, [piece])
                self._held.size += len(piece)
        size = source.spooled.size
        return AudioSource(
            source.name, source.line, "spooled", size, 0, CopiedAudio(self._held, start, size)
        )

    def _length(self, key: str, segment: Segment | None) -> tuple[int, int]:
        constraints = segment.constraints if segment else None
        rate = (constraints and constraints.rate) or NOMINAL_RATE
        if (
            segment
            and segment.end != TO_THE_END
            and not (constraints and constraints.times == "samples")
        ):
            return nearest_sample(segment.end, rate) - nearest_sample(segment.start, rate), rate
        if not self._durations or (text := self._durations.get(key)) is None:
            return UNKNOWN_LENGTH, rate
        try:
            if 0 <= (count := round(float(text) * rate)) < ALL_SAMPLES:
                return count, rate
        except (ValueError, OverflowError):
            pass
        raise DataError(f"{self._durations.name}: {key} lasts '{text}', which is no duration")
