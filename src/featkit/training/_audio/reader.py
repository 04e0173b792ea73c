"""Opening a listing's rows in any order, with the commands' rules."""

import functools
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from featkit._audio.base import Audio, Samples
from featkit._audio.recordings import Recordings, Uses
from featkit._audio.small_files import read_small_files
from featkit._audio.sources import Source
from featkit._errors import DataError, skippable
from featkit._features.pipeline import Pipeline
from featkit._inputs.unpacker import Unpacker
from featkit._inputs.utterances import Utterance
from featkit._native.arena import Arena
from featkit._rows import whole
from featkit._run.cutter import Cutter, Extent
from featkit._run.ledger import Warnings
from featkit._run.settings import Settings
from featkit._streams.commands import Commands
from featkit._streams.inputs import Inputs, unguarded
from featkit._streams.spool import Spool
from featkit.training._audio.listing import Listing

# Open recordings that are kept for their next segments. One that had to be decoded holds samples.
_KEPT, _KEPT_DECODED = 256, 4
_FAR_SECONDS = 120
_FROM_THE_START = (
    "is decoded from its start for each of its segments, which is slow in a random order. "
    "WAV and FLAC files are read by range."
)


def _is_far_in(utterance: Utterance[Source]) -> bool:
    return bool(utterance.segment and utterance.segment.start > _FAR_SECONDS)


class Cut(NamedTuple):
    utterance: Utterance[Source]
    audio: Audio
    extent: Extent

    @property
    def length(self) -> int:
        return self.extent[1] - self.extent[0]


class Reader:
    """For one thread of one process."""

    def __init__(self, listing: Listing, settings: Settings) -> None:
        (commands := Commands()).stop(kill=False)  # Each command then cleans up after itself.
        self._warnings, spool = Warnings(), Spool()
        recordings = Recordings(commands, spool, Uses(), 1)
        self._cutter = Cutter(recordings, settings, self._warnings)
        self._unpacker = Unpacker(Inputs(commands), spool, settings.manifests)
        self._listing, self._arena, self._first_rate = listing, Arena(), 0
        self._seekable = functools.lru_cache(_KEPT)(recordings.open)
        self._decoded = functools.lru_cache(_KEPT_DECODED)(recordings.open)
        self.blame = listing.places.blame

    def located(self, row: int) -> Utterance[Source]:
        """Any fault has its place in front."""
        utterance = self._listing.utterance(row)
        try:
            source = utterance.source.located(unguarded)
            if source.kind == "member":
                source = next(self._unpacker.attach([utterance])).source
        except DataError as error:
            raise self.blame(utterance, error) from None
        return utterance._replace(source=source)

    def cuts(self, rows: Sequence[int], *, is_ranged: bool = False) -> list[Cut | DataError]:
        """They are valid until the next call. Unless only ranges of them will be read, the small
        files among them are read and decoded in one native call."""
        self._arena.clear()
        found: list[Any] = []
        for row in rows:
            try:
                found.append(self.located(row))
            except DataError as error:
                found.append(skippable(error))
        sound = [(n, x) for n, x in enumerate(found) if not isinstance(x, DataError)]
        small = {} if is_ranged else {n: x.source for n, x in sound if self._cutter.is_small(x)}
        read = read_small_files([*small.values()], self._arena) if small else []
        ahead = dict(zip(small, read, strict=True))
        for place, utterance in sound:
            found[place] = self._opened(utterance, ahead.get(place))
        return found

    def _opened(self, utterance: Utterance[Source], audio: Audio | None) -> Cut | DataError:
        source = utterance.source
        try:
            if not (audio or source.spooled):
                is_slow = source.is_slow_to_open() or source.kind != "file"
                audio = (self._decoded if is_slow else self._seekable)(source._replace(line=0))
                if source.is_slow_to_open() and _is_far_in(utterance):
                    self._warnings.once("far", f"{source} {_FROM_THE_START}")
            audio, segment = self._cutter.open(utterance, audio)
            return Cut(utterance, audio, self._cutter.extent(segment, audio))
        except DataError as error:
            return skippable(self.blame(utterance, error))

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

    def refuse_silence(self, cut: Cut) -> None:
        """Of the whole utterance, before any crop, since a crop may fall in a pause."""
        self._cutter.refuse_silence(cut.utterance.segment, cut.audio, cut.extent)

    def samples(self, cut: Cut) -> Samples:
        """With the commands' checks and warnings. Nothing may write to them."""
        (utterance, audio, extent), pipeline = cut, self.pipeline(cut.audio.rate)
        result = self._cutter.samples(utterance, utterance.source, audio, pipeline, extent, Arena())
        return whole(result.value)


class Readers:
    """A spool or a child process cannot be shared with a fork, nor an arena with a thread."""

    def __init__(self, listing: Listing, settings: Settings) -> None:
        self._arguments, self._local = (listing, settings), threading.local()

    def own(self) -> Reader:
        readers: dict[int, Reader] = vars(self._local).setdefault("readers", {})
        if (process := os.getpid()) not in readers:
            readers[process] = Reader(*self._arguments)
        return readers[process]
