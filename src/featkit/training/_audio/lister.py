"""From AUDIO and its lists to a `Listing`, through the commands' own readers or from the cache."""

import glob
import os
import tempfile
import zlib
from array import array
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from featkit._audio.base import ALL, nearest_sample
from featkit._audio.sources import Source
from featkit._errors import DataError, JobError, skippable
from featkit._inputs.corpus import UNKNOWN, Corpus
from featkit._inputs.data_dir import lists_in
from featkit._inputs.extras import Extras, Wanted
from featkit._inputs.folders import find_files
from featkit._inputs.forms import form_by_name
from featkit._inputs.reading import RANGE, refused
from featkit._inputs.segments import NOMINAL_RATE, TO_THE_END, Segment
from featkit._inputs.unpacker import Unpacker
from featkit._inputs.utterances import Chunk, Notes, Utterance
from featkit._run.lists import one_line
from featkit._run.settings import Settings
from featkit._run.variants import Variant, Variants
from featkit._streams.inputs import Inputs
from featkit._streams.lines import Problems
from featkit._streams.names import from_bytes, parse_read, split_offset, to_bytes
from featkit._streams.sinks import write_at
from featkit._streams.spool import Spool, blaming_folder
from featkit._streams.stores import Handle, read_chunks
from featkit._tables.access import Access
from featkit._tables.index import Index
from featkit._tables.label_sequences import sequence_of, sequences_in
from featkit._tables.values import Policy
from featkit.training._audio.cache import Cached, stamp_of_all
from featkit.training._audio.listing import UNKNOWN_LENGTH, Held, Listing, encode_row

_FEW = 2000  # Fewer are listed in a moment, and would only clutter the cache.


class Wish(NamedTuple):
    audio: str
    settings: Settings
    allow_commands: bool
    skips: bool = False
    wants_text: bool = True  # of a data directory
    segments: str | None = None
    text: str | None = None
    labels: str | None = None
    durations: str | None = None
    advice: str = "Fix the input, or leave out such utterances with skip_bad='1%'."

    def of_directory(self) -> "Wish":
        """A data directory stands for its lists."""
        if "wav.scp" not in (own := lists_in(self.audio)):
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
        audio = parse_read(self.audio)
        paths, form = [audio.name], form_by_name(audio)
        if form == "folder":
            return sorted(find_files(audio.name)) + self._lists() if self._are_files([]) else None
        if form == "range":
            paths = sorted(glob.glob(RANGE.sub("*", audio.name)))
        return [*map(_text, paths), *self._lists()] if self._are_files(paths) else None

    def _lists(self) -> list[str]:
        names = self.segments, self.text, self.labels, self.durations
        return [_text(parse_read(name).name) for name in names if name]

    def _are_files(self, paths: list[str]) -> bool:
        return all(os.path.isfile(to_bytes(x)) for x in [*map(_text, paths), *self._lists()])


def _text(path: str) -> str:
    return from_bytes(os.fsencode(path))


def listing_of(wish: Wish, inputs: Inputs) -> Listing:
    wish = wish.of_directory()
    if (files := wish.files()) is None:
        return _Lister(wish, inputs).listing()
    subject = [x and os.path.abspath(parse_read(x).name) for x in (wish.audio, wish.segments)]
    choices = wish.audio, wish.settings.inputs, wish.settings.manifests, wish[2:]
    state = stamp_of_all(files) + ascii(choices).encode()
    found: tuple[Listing, _Watched] | None = Cached(subject, state).load()
    if found and found[0].state == state + found[1].stamp():
        return found[0]
    listing = (lister := _Lister(wish, inputs)).listing()
    # Mending a fault need not touch any file that is watched.
    if len(listing) >= _FEW and not (listing.held or lister.has_faults):
        watched = lister.watched()
        listing.subject, listing.state = subject, state + watched.stamp()
        Cached(subject, state).store((listing, watched))
    return listing


class _Watched(NamedTuple):
    """What a listing proves to depend on, beyond the files that were asked for."""

    files: list[str]  # the archives and shards whose offsets it has
    patterns: list[str]
    is_relative: bool  # to the working directory

    def stamp(self) -> bytes:
        matches = [_text(x) for pattern in self.patterns for x in sorted(glob.glob(pattern))]
        return stamp_of_all(self.files + matches) + (os.getcwdb() if self.is_relative else b"")


class _Lister:
    """With `skips`, a bad utterance keeps its row. So ranks that lack different files still plan
    from the same rows."""

    def __init__(self, wish: Wish, inputs: Inputs) -> None:
        self._wish, self._folder = wish, from_bytes(os.getcwdb())
        self._access = access = Access(Policy(False, wish.allow_commands), inputs, Problems())
        manifests, audio = wish.settings.manifests, parse_read(wish.audio)
        self._corpus = Corpus(audio, wish.segments, access, manifests, Wanted(notes=True))
        self._sequences = sequences_in(wish.labels, inputs, access.problems)
        speakers = wish.labels if self._sequences is None else None
        wanted = Wanted("", speakers or "", wish.text or "", True)
        self._extras = Extras(wanted, access, manifests)
        self._durations = wish.durations and Index(wish.durations, inputs, access.problems)
        self._unpacker = Unpacker(inputs, Spool(), manifests)
        self._held: Handle | None = None
        self._archives, self._is_relative, self.has_faults = set[str](), False, False

    def watched(self) -> _Watched:
        searches = self._corpus.searches
        is_relative = self._is_relative or searches.from_working_directory
        return _Watched(sorted(self._archives), searches.patterns, is_relative)

    def listing(self) -> Listing:
        rows, ends, hashes = bytearray(), array("q", [0]), array("Q")
        counts, rates, speakers = array("q"), array("q"), set[str | None]()
        variants, crc, texts, labels = Variants(self._wish.settings.inputs), 0, 0, 0
        as_it_is = Variant()
        for utterance in self._utterances():
            key, segment = utterance.key, utterance.segment
            text, speaker, _, _ = variants.notes_of(utterance, as_it_is)
            notes = Notes(text and one_line(text), speaker)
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
        self._access.problems.refuse_any()
        arrays = (np.asarray(x) for x in (memoryview(rows), ends, hashes, counts, rates))
        named, having = [*filter(None, speakers)], {"text": texts, "label": labels}
        listing = Listing(self._corpus.places, *arrays, named, having, crc, self._held)  # type: ignore[call-arg, arg-type]
        listing.has_label_sequences = self._sequences is not None
        return listing

    def _utterances(self) -> Iterator[Utterance[Source]]:
        with closing(self._unpacker):
            for chunk in self._corpus.chunks():
                yield from self._checked(chunk)

    def _checked(self, chunk: Chunk) -> Iterator[Utterance[Source]]:
        corpus, faults = self._corpus, dict[str, DataError]()
        found = {
            x.key: x.source for own in corpus.located([chunk], faults.__setitem__) for x in own
        }
        for utterance in chunk:
            key, source, *_ = utterance
            fault = faults.get(key)
            is_lasting = source == UNKNOWN or source.fault or source.parts
            try:
                if self._sequences is not None:
                    label, notes = sequence_of(self._sequences, key), utterance.notes or Notes()
                    notes = notes._replace(speaker=label, by_channel=None)
                    utterance = utterance._replace(notes=notes)
                if self._extras:
                    utterance = self._extras.added(utterance, corpus.places.audio)
            except DataError as error:
                fault, is_lasting = fault or skippable(error), True
            self.has_faults |= bool(fault)
            if fault and not self._wish.skips:
                self._access.problems.add(fault.message, fault.hint or self._wish.advice)
            elif fault and is_lasting:
                yield utterance._replace(source=refused(fault.message, fault.hint))
            else:
                yield Utterance(key, self._lasting(key, found.get(key, source)), *utterance[2:])

    def _lasting(self, key: str, source: Source) -> Source:
        """One that can be read again and again, from any process and any folder."""
        if source.kind == "device":
            cause = f"{self._corpus.places.audio}: {key}: {source} can be read only once"
            raise JobError(cause, "A dataset reads it in every epoch, so store it in a file.")
        if source.kind in ("packed", "spooled"):
            return self._hold(next(self._unpacker.attach([Utterance(key, source)])).source)
        if source.name[:1] != "/" or source.kind != "file":
            source, given = source.anchored(self._folder), source
            self._is_relative |= source != given
        if source.kind in ("entry", "member"):
            self._archives.add(split_offset(source.name)[0])
        return source

    def _hold(self, source: Source) -> Source:
        assert source.spooled
        with blaming_folder():
            if not self._held:
                with tempfile.TemporaryFile() as file:
                    self._held = Handle(os.dup(file.fileno()))
            start = self._held.size
            for piece in read_chunks(source.spooled, 0, source.spooled.size):
                write_at(self._held.descriptor, self._held.size, [piece])
                self._held.size += len(piece)
        size = source.spooled.size
        return Source(source.name, source.line, "spooled", size, 0, Held(self._held, start, size))

    def _length(self, key: str, segment: Segment | None) -> tuple[int, int]:
        terms = segment.terms if segment else None
        rate = (terms and terms.rate) or NOMINAL_RATE
        if segment and segment.end != TO_THE_END and not (terms and terms.times == "samples"):
            return nearest_sample(segment.end, rate) - nearest_sample(segment.start, rate), rate
        if not self._durations or (text := self._durations.get(key)) is None:
            return UNKNOWN_LENGTH, rate
        try:
            if 0 <= (count := round(float(text) * rate)) < ALL:
                return count, rate
        except (ValueError, OverflowError):
            pass
        raise DataError(f"{self._durations.name}: {key} lasts '{text}', which is no duration")
