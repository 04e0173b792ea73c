"""`CorpusIndex`: the utterances of any corpus, numbered by row so that they can come in any order.

A job reads its lists once, from top to bottom. A dataset needs any utterance at any time, from any
worker. So the lists are read through the same `CorpusLists`, and the result is kept in a few NumPy
arrays. Forked workers share those, which they would not do with a million Python objects, because
reference counts dirty their pages. A later run loads the arrays from the cache (index_cache.py).

indexed.py opens the audio of the rows.
"""

import gc
import glob
import itertools
import marshal
import os
import pickle
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from featkit._audio.base import ALL_SAMPLES, nearest_sample
from featkit._audio.segments import NOMINAL_RATE, TO_THE_END, ManifestConstraints, Segment
from featkit._audio.sources import AudioSource
from featkit._columns import Columns, column, columns_of
from featkit._corpus.clips import CorpusOptions
from featkit._corpus.data_dir import data_dir_files
from featkit._corpus.folders import find_files
from featkit._corpus.forms import form_by_name
from featkit._corpus.index_cache import IndexCacheFile, stamp_of_files
from featkit._corpus.lists import (
    UNLISTED_RECORDING,
    AnnotationRequest,
    Annotator,
    CorpusLists,
    ErrorLocator,
)
from featkit._corpus.reading import refused_source
from featkit._corpus.unpacker import ShardUnpacker
from featkit._corpus.utterances import Annotations, Utterance, UtteranceChunk, one_line
from featkit._corpus.variants import Variant, Variants
from featkit._errors import DataError, JobError, raise_unless_skippable
from featkit._io.inputs import Inputs
from featkit._io.shard_ranges import SHARD_RANGE
from featkit._io.sinks import write_at
from featkit._io.specifiers import from_bytes, parse_rspecifier, split_offset, to_bytes
from featkit._io.spool import Spool, SpooledBytes, reporting_tmpdir_errors
from featkit._io.stores import FileHandle, MemoryStore, pread_into, read_chunks
from featkit._io.text import InputProblems
from featkit._rows import Array
from featkit._tables.access import TableAccess
from featkit._tables.formats.base import ReadPolicy
from featkit._tables.lists import KeyIndex, label_sequence_of, read_label_sequences

UNKNOWN_LENGTH = -1
_NO_NOTES = Annotations()
_CONTROL_BYTES = bytes([*range(0x20), 0x7F])
_LONGEST_BELIEVED_BOUND = 600  # seconds. A longer duration in NeMo's manifests is a placeholder.
_MIN_CACHED_ROWS = 2000  # Fewer are listed in a moment, and would only clutter the cache.


@dataclass(frozen=True)
class IndexRequest:
    """Which corpus to index, and with which lists."""

    audio: str
    options: CorpusOptions
    allow_commands: bool
    # Lists by key. They take precedence over a manifest's columns and a data directory's files.
    segments: str | None = None
    text: str | None = None
    labels: str | None = None  # speakers, other classes, or sequences of integers
    durations: str | None = None
    wants_data_dir_text: bool = True
    uses_text: bool = False  # If so, a manifest whose text is empty in every row is refused.
    # If true, a bad utterance keeps its row, and fails when it is opened. So ranks that lack
    # different files still plan from the same rows. If false, all bad ones are refused together.
    keeps_bad: bool = False
    hint_for_bad: str = (
        "Fix the input, or leave such utterances out with skip_bad=10 or skip_bad='1%'."
    )

    def with_data_dir_expanded(self) -> "IndexRequest":
        """If `audio` is a data directory, name its lists in its place."""
        files = data_dir_files(self.audio)
        if "wav.scp" not in files:
            return self
        durations = os.path.join(self.audio, "utt2dur")  # It does not describe other segments.
        return replace(
            self,
            audio=files["wav.scp"],
            segments=self.segments or files.get("segments"),
            text=self.text or (files.get("text") if self.wants_data_dir_text else None),
            labels=self.labels or files.get("utt2spk"),
            durations=durations if os.path.isfile(durations) and not self.segments else None,
        )

    def input_files(self) -> list[str] | None:
        """The files that the index is made from, or None if any input is a stream."""
        names = self.segments, self.text, self.labels, self.durations
        lists = [_listed_name(parse_rspecifier(name).name) for name in names if name]
        audio = parse_rspecifier(self.audio)
        form = form_by_name(audio)
        if form == "folder":
            return sorted(find_files(audio.name)) + lists if _are_files(lists) else None
        paths = [audio.name]
        if form == "range":
            paths = sorted(glob.glob(SHARD_RANGE.sub("*", audio.name)))
        files = [*map(_listed_name, paths), *lists]
        return files if _are_files(files) else None


def _listed_name(path: str) -> str:
    """Spell one of Python's paths as the names in lists are spelled, whatever the locale."""
    return from_bytes(os.fsencode(path))


def _are_files(names: list[str]) -> bool:
    return all(os.path.isfile(to_bytes(name)) for name in names)


class IndexCacheKey(NamedTuple):
    subject: object  # which corpus it is
    state: bytes  # It changes with any file or option that the index depends on.


@dataclass(eq=False, kw_only=True)
class CorpusIndex:
    """All that the lists say about a corpus, with a row for each utterance."""

    locator: ErrorLocator
    row_bytes: Array  # each row in the format of `marshal`, one after another
    row_starts: Array  # within those bytes, and at last their end
    key_hashes: Array  # CRC-32s, which seed the augmentation
    sample_counts: Array  # or UNKNOWN_LENGTH, where the lists do not tell
    sample_rates: Array  # of those counts; NOMINAL_RATE where the lists give only seconds
    labels: list[str]  # each class once
    has_label_sequences: bool  # in place of classes
    bad_rows: int  # that fail whenever they are opened. The next two numbers do not count them.
    rows_with_text: int
    rows_with_label: int
    crc32: int  # of the keys, texts, labels and segments. The audio may move without changing it.
    copied_audio: FileHandle | None = None  # see `_CopiedAudio`
    cache_key: IndexCacheKey | None = None  # if the index is in the cache

    def __len__(self) -> int:
        return len(self.key_hashes)

    def key(self, row: int) -> str:
        key, *_ = self._decode_row(row)
        return str(key)

    def annotations(self, row: int) -> Annotations:
        _, text, label, _, _ = self._decode_row(row)
        return Annotations(text, label)

    def utterance(self, row: int) -> Utterance:
        """Return a row's utterance. If its source is a plain file, that is yet to be `located`."""
        key, text, label, source, segment = self._decode_row(row)
        return Utterance(
            key,
            _decode_source(source, self.copied_audio),
            _decode_segment(key, segment) if segment else None,
            notes=Annotations(text, label),
        )

    def _decode_row(self, row: int) -> Any:
        return marshal.loads(self.row_bytes[self.row_starts[row] : self.row_starts[row + 1]].data)


def index_corpus(request: IndexRequest, inputs: Inputs) -> CorpusIndex:
    """Load the index from the cache if none of its inputs has changed, and otherwise build it."""
    request = request.with_data_dir_expanded()
    key = _cache_key(request)
    if key is None:
        return _IndexBuilder(request, inputs).build()

    cache = IndexCacheFile(key.subject, key.state)
    cached: tuple[CorpusIndex, _IndexDependencies] | None = cache.load()
    if cached:
        index, dependencies = cached
        if index.cache_key == dependencies.added_to(key):
            return index

    builder = _IndexBuilder(request, inputs)
    index = builder.build()
    # A bad utterance can be mended without touching any of the files that the key covers.
    if len(index) >= _MIN_CACHED_ROWS and not index.copied_audio and not builder.has_found_bad:
        dependencies = builder.dependencies()
        index.cache_key = dependencies.added_to(key)
        cache.store((index, dependencies))
    return index


def _cache_key(request: IndexRequest) -> IndexCacheKey | None:
    """Return what is known of an index's key before the lists are read. A stream has none."""
    files = request.input_files()
    if files is None:
        return None
    names = request.audio, request.segments
    subject = [name and os.path.abspath(parse_rspecifier(name).name) for name in names]
    # The other options only concern cutting, so front ends that differ in them share one index.
    choices = vars(request) | {"options": (request.options.inputs, request.options.manifests)}
    return IndexCacheKey(subject, stamp_of_files(files) + ascii(choices).encode())


class _IndexDependencies(NamedTuple):
    """What an index turns out to depend on, beyond the files that the request names."""

    files: list[str]  # all that were read for it, and the archives into which it has offsets
    patterns: list[str]  # such as `shard-*.tar`, in a list of shards
    has_relative_paths: bool  # so that it depends on the working directory

    def added_to(self, key: IndexCacheKey) -> IndexCacheKey:
        matches = [path for pattern in self.patterns for path in sorted(glob.glob(pattern))]
        files = self.files + [_listed_name(path) for path in matches]
        folder = os.getcwdb() if self.has_relative_paths else b""
        return key._replace(state=key.state + stamp_of_files(files) + folder)


@dataclass(repr=False, eq=False)
class _IndexRows:
    """The rows of an index that is being built. `CorpusIndex` explains the fields."""

    encoded: bytearray = field(default_factory=bytearray)
    sizes: "array[int]" = field(default_factory=lambda: array("q", [0]))  # after one 0
    key_hashes: "array[int]" = field(default_factory=lambda: array("Q"))
    sample_counts: "array[int]" = field(default_factory=lambda: array("q"))
    sample_rates: "array[int]" = field(default_factory=lambda: array("q"))
    labels: set[str | None] = field(default_factory=set)
    bad: int = 0
    with_text: int = 0
    with_label: int = 0
    crc32: int = 0


@contextmanager
def _seldom_collecting_garbage() -> Iterator[None]:
    """Reading makes millions of tuples and hardly any cycles, and torch makes a search slow."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], 100_000))  # 0 means never.
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class _IndexBuilder:
    """Reads the lists once, looks for each file, and encodes each utterance as a row."""

    def __init__(self, request: IndexRequest, inputs: Inputs) -> None:
        manifests = request.options.manifests
        self._request = request
        self._inputs = inputs
        self._opened_before = len(inputs.names_of_opened())
        self._problems = InputProblems()
        policy = ReadPolicy(allow_commands=request.allow_commands)
        access = TableAccess(policy, inputs, self._problems)
        audio = parse_rspecifier(request.audio)
        uses_text = request.uses_text and not request.text
        wanted = AnnotationRequest(notes=True, uses_text=uses_text)
        self._lists = CorpusLists(audio, request.segments, access, manifests, wanted)
        # The lists by key are applied here and not by `CorpusLists`, since an utterance whose file
        # is missing keeps its row, with its text and its label.
        self._label_sequences = read_label_sequences(request.labels, inputs, self._problems)
        classes = request.labels if self._label_sequences is None else None
        annotations = AnnotationRequest(utt2spk=classes or "", text=request.text or "", notes=True)
        self._annotator = Annotator(annotations, access, manifests)
        self._durations = None
        if request.durations:
            self._durations = KeyIndex(request.durations, inputs, self._problems)

        self._variants = Variants(request.options.inputs)
        self._unpacker = ShardUnpacker(inputs, Spool(), manifests)
        self._working_directory = from_bytes(os.getcwdb())
        self._copied_audio: FileHandle | None = None
        self._copies = weakref.WeakKeyDictionary[MemoryStore | SpooledBytes, AudioSource]()
        self._archives: set[str] = set()
        self._has_relative_paths = False
        self.has_found_bad = False

    def build(self) -> CorpusIndex:
        rows = _IndexRows()
        with closing(self._unpacker), _seldom_collecting_garbage():
            for chunk in self._lists.chunks():
                if checked := self._checked(chunk):
                    self._add(checked, rows)
        self._problems.raise_if_any()
        has_label_sequences = self._label_sequences is not None
        return CorpusIndex(
            locator=self._lists.locator,
            row_bytes=np.asarray(memoryview(rows.encoded)),
            row_starts=np.cumsum(rows.sizes),
            key_hashes=np.asarray(rows.key_hashes),
            sample_counts=np.asarray(rows.sample_counts),
            sample_rates=np.asarray(rows.sample_rates),
            labels=[label for label in rows.labels if label],
            has_label_sequences=has_label_sequences,
            bad_rows=rows.bad,
            rows_with_text=rows.with_text,
            rows_with_label=rows.with_label,
            crc32=rows.crc32,
            copied_audio=self._copied_audio,
        )

    def _add(self, chunk: UtteranceChunk, rows: "_IndexRows") -> None:
        """Append a chunk's rows. It goes by columns, since a corpus may have millions."""
        keys = column(chunk, Utterance.key)
        segments = column(chunk, Utterance.segment)
        notes = [each or _NO_NOTES for each in column(chunk, Utterance.notes)]
        if any(column(notes, Annotations.by_channel)):
            notes = [self._variants.notes_of(utterance, Variant()) for utterance in chunk]
        texts = _each_on_one_line(column(notes, Annotations.text))
        labels = column(notes, Annotations.speaker)

        sources = _encode_sources(column(chunk, Utterance.source))
        fields = zip(keys, texts, labels, sources, map(_encode_segment, segments), strict=True)
        encoded = list(map(marshal.dumps, fields))
        rows.encoded += b"".join(encoded)
        rows.sizes.extend(map(len, encoded))
        rows.key_hashes.extend(map(zlib.crc32, to_bytes("\0".join(keys)).split(b"\0")))
        counts, rates = zip(*map(self._listed_length, keys, segments), strict=True)
        rows.sample_counts.extend(counts)
        rows.sample_rates.extend(rates)

        if self._label_sequences is None:
            rows.labels.update(labels)
        rows.with_text += len(texts) - texts.count(None)
        rows.with_label += len(labels) - labels.count(None)
        if any(faults := column(column(chunk, Utterance.source), AudioSource.fault)):
            for text, label in itertools.compress(zip(texts, labels, strict=True), faults):
                rows.bad += 1
                rows.with_text -= text is not None
                rows.with_label -= label is not None
        # Loader states and pickled datasets store this checksum, so its terms must not change.
        stretches = [each and (each.start, each.end, each.channel) for each in segments]
        terms = map(ascii, zip(keys, texts, labels, stretches, strict=True))
        rows.crc32 = zlib.crc32("".join(terms).encode(), rows.crc32)

    def dependencies(self) -> _IndexDependencies:
        """Call this after `build`."""
        searches = self._lists.searches
        opened = self._inputs.names_of_opened()[self._opened_before :]
        files = self._archives.union(_listed_name(os.path.abspath(name)) for name in opened)
        has_relative_paths = self._has_relative_paths or searches.from_working_directory
        return _IndexDependencies(sorted(files), searches.patterns, has_relative_paths)

    def _checked(self, chunk: UtteranceChunk) -> UtteranceChunk:
        """Return the chunk's utterances, annotated, and with sources that can be read again."""
        errors: dict[str, DataError] = {}
        found = next(self._lists.located([chunk], on_bad=errors.__setitem__), ())
        keys = column(found, Utterance.key)
        sources = column(found, Utterance.source)
        if len(found) < len(chunk) or self._annotator or self._label_sequences is not None:
            return list(self._checked_singly(chunk, dict(zip(keys, sources, strict=True)), errors))
        if set(column(sources, AudioSource.kind)) == {"file"}:
            sources = self._anchored_files(sources)
        else:
            sources = list(map(self._reopenable, keys, sources))
        segments = column(found, Utterance.segment)
        return Columns(Utterance, keys, sources, segments, notes=column(found, Utterance.notes))

    def _anchored_files(self, files: Sequence[AudioSource]) -> Sequence[AudioSource]:
        """The batch form of `_reopenable`, for plain files."""
        listed, *other_columns = columns_of(files)
        folder = os.path.join(self._working_directory, "")
        names = [name if name.startswith("/") else folder + name for name in listed]
        self._has_relative_paths |= names != list(listed)
        return Columns(AudioSource, names, *other_columns)

    def _checked_singly(
        self,
        chunk: UtteranceChunk,
        found_sources: dict[str, AudioSource],
        errors: dict[str, DataError],
    ) -> Iterator[Utterance]:
        for utterance in chunk:
            key = utterance.key
            listed = utterance.source
            error = errors.get(key)
            # A file that is missing now is looked for again whenever its row is opened.
            is_error_final = listed == UNLISTED_RECORDING or listed.fault or listed.parts
            try:
                utterance = self._annotated(utterance)
            except DataError as annotation_error:
                error = error or raise_unless_skippable(annotation_error)
                is_error_final = True

            if error:
                self.has_found_bad = True
            if error and not self._request.keeps_bad:
                self._problems.add(error.message, error.hint or self._request.hint_for_bad)
            elif error and is_error_final:
                yield utterance._replace(source=refused_source(error.message, error.hint))
            else:
                source = self._reopenable(key, found_sources.get(key, listed))
                yield Utterance(key, source, utterance.segment, notes=utterance.notes)

    def _copy_of(self, key: str, source: AudioSource) -> AudioSource:
        """The cuts of one recording share its copy. So do all the mixes that have one noise."""
        if not isinstance(source.spooled, MemoryStore | SpooledBytes):
            return self._copy_audio(key, source)
        if source.spooled not in self._copies:
            self._copies[source.spooled] = self._copy_audio(key, source)
        return self._copies[source.spooled]

    def _annotated(self, utterance: Utterance) -> Utterance:
        if self._label_sequences is not None:
            sequence = label_sequence_of(self._label_sequences, utterance.key)
            notes = utterance.notes or Annotations()
            utterance = utterance._replace(notes=notes._replace(speaker=sequence, by_channel=None))
        if self._annotator:
            utterance = self._annotator.added(utterance, self._lists.locator.audio)
        return utterance

    def _reopenable(self, key: str, source: AudioSource) -> AudioSource:
        """Return a source that can be read again and again, from any process and any folder."""
        if source.parts:
            return source._replace(parts=tuple(self._reopenable(key, x) for x in source.parts))
        if source.kind == "device":
            cause = f"{self._lists.locator.audio}: {key}: {source} can be read only once"
            raise JobError(cause, "A dataset reads it in every epoch, so store it in a file.")
        if source.kind == "packed":
            source = self._unpacker.seekable(source)
        if source.kind in ("packed", "spooled"):
            return self._copy_of(key, source)
        if not (source.kind == "file" and source.name.startswith("/")):
            anchored = source.anchored_at(self._working_directory)
            self._has_relative_paths |= anchored != source
            source = anchored
        if source.kind in ("entry", "member"):
            archive, _ = split_offset(source.name)
            self._archives.add(archive)
        elif source.kind == "range":
            self._archives.add(source.byte_range[0])
        return source

    def _copy_audio(self, key: str, source: AudioSource) -> AudioSource:
        """Append a recording's bytes to the temporary file, and return their new source."""
        source = next(self._unpacker.attach([Utterance(key, source)])).source
        assert source.spooled
        size = source.spooled.size
        with reporting_tmpdir_errors():
            if not self._copied_audio:
                with tempfile.TemporaryFile() as temporary:
                    self._copied_audio = FileHandle(os.dup(temporary.fileno()))
            file = self._copied_audio
            start = file.size
            for piece in read_chunks(source.spooled, 0, size):
                write_at(file.descriptor, file.size, [piece])
                file.size += len(piece)
        copy = _CopiedAudio(file, start, size)
        return AudioSource(
            source.name, source.line, "spooled", size, spooled=copy, cast=source.cast
        )

    def _listed_length(self, key: str, segment: Segment | None) -> tuple[int, int]:
        """Return the number of samples that the lists give an utterance, and their rate."""
        constraints = segment.constraints if segment else None
        rate = (constraints and constraints.rate) or NOMINAL_RATE
        if segment and constraints and constraints.times in ("exact", "whole") and constraints.rate:
            return round((segment.end - segment.start) * rate), rate  # Its times lie on samples.
        # A manifest that counts samples, and names no rate, does not tell how long they last.
        is_in_samples = constraints is not None and constraints.times == "samples"
        has_length = segment and segment.end != TO_THE_END and not is_in_samples
        if segment and constraints and constraints.end_is_bound:
            has_length = has_length and segment.end - segment.start <= _LONGEST_BELIEVED_BOUND
        if segment and has_length:
            return nearest_sample(segment.end, rate) - nearest_sample(segment.start, rate), rate

        if not self._durations:
            return UNKNOWN_LENGTH, rate
        seconds = self._durations.get(key)
        if seconds is None:
            return UNKNOWN_LENGTH, rate
        try:
            count = round(float(seconds) * rate)
        except (ValueError, OverflowError):
            count = UNKNOWN_LENGTH
        if not 0 <= count < ALL_SAMPLES:
            cause = f"{key} lasts '{seconds}', which is no duration"
            raise DataError(f"{self._durations.name}: {cause}")
        return count, rate


def _each_on_one_line(texts: Sequence[str | None]) -> Sequence[str | None]:
    """The batch form of `one_line`. A search of bytes is far quicker than one of characters."""
    joined = "".join(filter(None, texts)).encode(errors="surrogatepass")
    if len(joined.translate(None, _CONTROL_BYTES)) == len(joined):
        return [text and text.strip(" ") for text in texts]
    return [text and one_line(text) for text in texts]


class _CopiedAudio:
    """One recording's bytes within the index's temporary file.

    Streams and compressed shards can be read only in order. So their audio is
    copied, undecoded, to one file in which any worker can seek.
    """

    def __init__(self, file: FileHandle, start: int, size: int) -> None:
        self._file = file
        self.start = start
        self.size = size

    def read_into(self, offset: int, target: memoryview) -> int:
        target = target[: max(0, self.size - offset)]
        return pread_into(self._file.descriptor, self.start + offset, target)


# A row is the tuple (key, text, label, source, segment), in the format of `marshal`. That is
# quicker and smaller than a pickle, but takes only plain tuples.


def _encode_segment(segment: Segment | None) -> tuple[Any, ...] | None:
    if not segment:
        return None
    _, recording, start, end, channel, line, constraints = segment
    return recording, start, end, channel, line, constraints and tuple(constraints)


def _decode_segment(key: str, fields: tuple[Any, ...]) -> Segment:
    recording, start, end, channel, line, constraints = fields
    constraints = constraints and ManifestConstraints(*constraints)
    return Segment(key, recording, start, end, channel, line, constraints)


def _encode_sources(sources: Sequence[AudioSource]) -> Iterator[tuple[Any, ...]]:
    if set(column(sources, AudioSource.kind)) != {"file"}:
        return map(_encode_source, sources)
    fields = AudioSource.name, AudioSource.line, AudioSource.cast
    return zip(*(column(sources, each) for each in fields), strict=True)


def _encode_source(source: AudioSource) -> tuple[Any, ...]:
    if source.kind == "file":  # Its size and time are found again whenever it is opened.
        return source.name, source.line, source.cast
    copy_start = source.spooled.start if isinstance(source.spooled, _CopiedAudio) else None
    parts = tuple(map(_encode_source, source.parts))
    mix = source.mix and pickle.dumps(source.mix)
    facts = source.kind, source.size, source.modified, copy_start, parts, source.fault
    return source.name, source.line, source.cast, *facts, source.cell, mix


def _decode_source(fields: tuple[Any, ...], copied_audio: FileHandle | None) -> AudioSource:
    name, line, cast, *facts = fields
    if not facts:
        return AudioSource(name, line, cast=cast)
    kind, size, modified, copy_start, parts, fault, cell, pickled_mix = facts
    copy = None
    if copied_audio and copy_start is not None:
        copy = _CopiedAudio(copied_audio, copy_start, size)
    parts = tuple(_decode_source(part, copied_audio) for part in parts)
    mix = pickled_mix and pickle.loads(pickled_mix)
    return AudioSource(name, line, kind, size, modified, copy, parts, fault, (), cell, cast, mix)
