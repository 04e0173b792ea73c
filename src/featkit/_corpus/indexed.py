"""Opening a listing's rows in any order, with the commands' rules."""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from featkit._audio.base import Audio, FileSlice, Samples
from featkit._audio.formats import stated_length
from featkit._audio.recordings import RecordingOpener, RecordingUses
from featkit._audio.segments import NOMINAL_RATE
from featkit._audio.small_files import read_small_files
from featkit._audio.sources import AudioSource
from featkit._corpus.index import UNKNOWN_LENGTH, CorpusIndex
from featkit._corpus.index_cache import IndexCacheFile, stamp_of_all
from featkit._corpus.unpacker import ShardUnpacker
from featkit._corpus.utterances import Utterance
from featkit._errors import DataError, raise_unless_skippable
from featkit._frontend.pipeline import Pipeline
from featkit._frontend.settings import ExtractionSettings
from featkit._io.inputs import Inputs, unguarded
from featkit._io.processes import ChildProcesses
from featkit._io.spool import Spool
from featkit._io.stores import FileOpener
from featkit._jit.arena import Arena
from featkit._job.ledger import JobWarnings
from featkit._rows import Array, read_whole
from featkit._run.cutter import Cutter, Extent

# Open recordings that are kept for their next segments. One that had to be decoded holds samples.
_KEPT, _KEPT_DECODED = 256, 4
_FAR_SECONDS = 120
_FROM_THE_START = (
    "is decoded from its start for each of its segments, which is slow in a random order. "
    "WAV and FLAC files are read by range."
)


def _is_far_in(utterance: Utterance[AudioSource]) -> bool:
    return bool(utterance.segment and utterance.segment.start > _FAR_SECONDS)


class OpenedRow(NamedTuple):
    utterance: Utterance[AudioSource]
    audio: Audio
    extent: Extent

    @property
    def length(self) -> int:
        return self.extent[1] - self.extent[0]


class RowReader:
    """For one thread of one process."""

    def __init__(self, listing: CorpusIndex, settings: ExtractionSettings) -> None:
        (commands := ChildProcesses()).stop(kill=False)  # Each command then cleans up after itself.
        self._warnings, spool = JobWarnings(), Spool()
        recordings = RecordingOpener(commands, spool, RecordingUses(), 1)
        self._cutter = Cutter(recordings, settings, self._warnings)
        self._unpacker = ShardUnpacker(Inputs(commands), spool, settings.manifests)
        self._listing, self._arena, self._first_rate = listing, Arena(), 0
        self._seekable = functools.lru_cache(_KEPT)(recordings.open)
        self._decoded = functools.lru_cache(_KEPT_DECODED)(recordings.open)
        self.blame = listing.places.blame

    def located(self, row: int) -> Utterance[AudioSource]:
        """Any fault has its place in front."""
        utterance = self._listing.utterance(row)
        try:
            source = utterance.source.located(unguarded)
            if source.kind == "member":
                source = next(self._unpacker.attach([utterance])).source
        except DataError as error:
            raise self.blame(utterance, error) from None
        return utterance._replace(source=source)

    def cuts(self, rows: Sequence[int], *, is_ranged: bool = False) -> list[OpenedRow | DataError]:
        """They are valid until the next call. Unless only ranges of them will be read, the small
        files among them are read and decoded in one native call."""
        self._arena.clear()
        found: list[Any] = []
        for row in rows:
            try:
                found.append(self.located(row))
            except DataError as error:
                found.append(raise_unless_skippable(error))
        sound = [(n, x) for n, x in enumerate(found) if not isinstance(x, DataError)]
        small = {} if is_ranged else {n: x.source for n, x in sound if self._cutter.is_small(x)}
        read = read_small_files([*small.values()], self._arena) if small else []
        ahead = dict(zip(small, read, strict=True))
        for place, utterance in sound:
            found[place] = self._opened(utterance, ahead.get(place))
        return found

    def _opened(
        self, utterance: Utterance[AudioSource], audio: Audio | None
    ) -> OpenedRow | DataError:
        source = utterance.source
        try:
            if not (audio or source.spooled):
                is_slow = source.is_slow_to_open() or source.kind != "file"
                audio = (self._decoded if is_slow else self._seekable)(source._replace(line=0))
                if source.is_slow_to_open() and _is_far_in(utterance):
                    self._warnings.once("far", f"{source} {_FROM_THE_START}")
            audio, segment = self._cutter.open(utterance, audio)
            return OpenedRow(utterance, audio, self._cutter.extent(segment, audio))
        except DataError as error:
            return raise_unless_skippable(self.blame(utterance, error))

    def pipeline(self, rate: int) -> Pipeline:
        return self._cutter.pipeline(rate, None)

    def note_rate(self, rate: int, key: str) -> None:
        """For a front end that has none of its own."""
        self._first_rate = self._first_rate or rate
        if rate != self._first_rate:
            self._warnings.once(
                "rates",
                f"mixed sample rates, so a column does not mean one frequency: {key} is at {rate} "
                f"Hz, and others at {self._first_rate} Hz. Give the front end a sample_frequency.",
            )

    def refuse_silence(self, cut: OpenedRow) -> None:
        """Of the whole utterance, before any crop, since a crop may fall in a pause."""
        self._cutter.refuse_silence(cut.utterance.segment, cut.audio, cut.extent)

    def samples(self, cut: OpenedRow) -> Samples:
        """With the commands' checks and warnings. Nothing may write to them."""
        (utterance, audio, extent), pipeline = cut, self.pipeline(cut.audio.rate)
        result = self._cutter.samples(utterance, utterance.source, audio, pipeline, extent, Arena())
        return read_whole(result.value)


class RowReaders:
    """A spool or a child process cannot be shared with a fork, nor an arena with a thread."""

    def __init__(self, listing: CorpusIndex, settings: ExtractionSettings) -> None:
        self._arguments, self._local = (listing, settings), threading.local()

    def own(self) -> RowReader:
        readers: dict[int, RowReader] = vars(self._local).setdefault("readers", {})
        if (process := os.getpid()) not in readers:
            readers[process] = RowReader(*self._arguments)
        return readers[process]


# MERGED: The lengths that a corpus's lists do not tell, from the headers of its files.


_log = logging.getLogger(__name__)

_MANY_COMMANDS = 1000


def lengths_of(
    listing: CorpusIndex, size: int, reader: RowReader, *, skips: bool
) -> tuple[Array, Array]:
    """The samples and the rate of the first so many rows. With `skips`, a bad one stays unknown."""
    counts, rates = listing.counts[:size].copy(), listing.rates[:size].copy()
    if not len(unknown := np.flatnonzero(counts == UNKNOWN_LENGTH)):
        return counts, rates
    # A trial with `limit` must not take the place of the whole corpus's.
    cached = IndexCacheFile(
        (listing.subject, size == len(listing)), b"%d %s" % (size, listing.state)
    )
    if listing.subject and (found := cached.load()) and found[1] == stamp_of_all(found[0]):
        return found[2], found[3]
    rows = unknown.tolist()
    names, commands = [], 0
    for source in (listing.utterance(row).source for row in rows):
        for part in source.parts or [source]:
            commands += part.kind == "command"
            names += [part.name] * (not part.kind)
    if commands >= _MANY_COMMANDS:
        message = (
            "%s: %d commands are run for their lengths. A data directory's utt2dur spares that."
        )
        _log.warning(message, listing.places.audio, commands)
    stamp = stamp_of_all(names) if listing.subject and not commands else None
    files = FileOpener()
    for row in rows:
        try:
            counts[row], rates[row] = _measured(row, reader, files)
        except DataError as error:
            if not skips:
                raise
            raise_unless_skippable(error)
    if stamp and (counts != UNKNOWN_LENGTH).all():
        cached.store((names, stamp, counts, rates))
    return counts, rates


def _measured(row: int, reader: RowReader, files: FileOpener) -> tuple[int, int]:
    _, source, segment, *_ = reader.located(row)
    with contextlib.suppress(DataError):  # The reader explains it better.
        data = source.spooled or (source.kind == "file" and FileSlice(files, source.name))
        if data and not segment and (stated := stated_length(data, NOMINAL_RATE)):
            return stated
    if isinstance(cut := reader.cuts([row], is_ranged=True)[0], DataError):
        raise cut
    return cut.length, cut.audio.rate
