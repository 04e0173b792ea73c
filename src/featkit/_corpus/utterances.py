"""`Utterance`, which every form of input gives, and `UtteranceList`, which holds millions."""

import bisect
import math
import operator
import pickle
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from featkit._audio.recordings import RecordingUses
from featkit._audio.segments import TO_THE_END, Segment
from featkit._audio.sources import AudioSource
from featkit._columns import Columns, column, columns_of, none_missing
from featkit._io.spool import Spool, SpooledBytes
from featkit._io.stores import read_bytes

BYTES_PER_SECOND = 32_000  # of 16-bit samples at 16 kHz, and also of 80 bins every 10 ms
USUAL_SECONDS = 10  # the guess for an utterance whose lists say nothing about its length
_CHUNK_LENGTH = 512  # the least number of utterances that are pickled together
# How much a file grows when it is decoded, by the last four letters of its name.
_GROWTH = {".wav": 1, ".WAV": 1, ".sph": 1, "flac": 2}
_LOSSY_GROWTH = 4
# A control character, such as a line break, with any spaces around it.
_LINE_BREAKS = re.compile(r"[\0- \x7f]*[\0-\x1f\x7f][\0- \x7f]*")


class Annotations(NamedTuple):
    """What the lists say about an utterance's speech."""

    text: str | None = None
    speaker: str | None = None
    cut: dict[str, Any] | None = None  # the fields of a lhotse cut that --write-cuts passes on
    by_channel: "dict[int, Annotations] | None" = None  # if each channel has its own


def one_line(text: str) -> str:
    """A transcript as Kaldi's `text` can hold it."""
    return (text if text.isprintable() else _LINE_BREAKS.sub(" ", text)).strip(" ")


class Utterance(NamedTuple):
    """One line of a list or a manifest. The `segment`, or else the `source`, knows its number."""

    key: str
    source: AudioSource
    segment: Segment | None = None  # None for a whole recording
    warp: float | None = None  # from --vtln-map
    notes: Annotations | None = None  # read only if the job needs them

    @property
    def recording(self) -> str:
        return self.segment.recording if self.segment else self.key


Utterances = Iterator[Utterance]
UtteranceChunk = Sequence[Utterance]  # consecutive ones, often `Columns`; never empty


def in_chunks(utterances: Iterable[Utterance]) -> Iterator[UtteranceChunk]:
    """Group utterances into chunks. One that brings its audio along ends its chunk."""
    chunk: list[Utterance] = []
    for utterance in utterances:
        chunk.append(utterance)
        source = utterance.source
        brings_audio = source.spooled or (source.parts and any(x.spooled for x in source.parts))
        if brings_audio or len(chunk) == _CHUNK_LENGTH:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def segments_of_all(chunk: UtteranceChunk) -> Sequence[Segment] | None:
    """The utterances' segments, if every one of them has a segment."""
    segments = column(chunk, Utterance.segment)
    return cast(Sequence[Segment], segments) if none_missing(segments) else None


def guess_durations(chunk: UtteranceChunk) -> list[float]:
    """Guess each utterance's seconds from its segment or its file's size. 0 means unknown."""
    if segments := segments_of_all(chunk):
        ends = column(segments, Segment.end)
        if TO_THE_END not in ends:
            return list(map(operator.sub, ends, column(segments, Segment.start)))
    sources = column(chunk, Utterance.source)
    return [
        segment.end - segment.start
        if segment and segment.end != TO_THE_END
        else size
        * (_GROWTH.get(name[-4:], _LOSSY_GROWTH) if kind == "file" else 1)
        / BYTES_PER_SECOND
        for segment, name, kind, size in zip(
            column(chunk, Utterance.segment),
            column(sources, AudioSource.name),
            column(sources, AudioSource.kind),
            column(sources, AudioSource.size),
            strict=True,
        )
    ]


class UtteranceList:
    """A list that can be read in order, any number of times.

    Its chunks are pickled by columns, which takes a sixth of the memory of the objects and is quick
    to send to a worker. They wait in a spool, so those of a long list end up on disk.
    """

    def __init__(self, chunks: Iterable[UtteranceChunk], spool: Spool | None = None) -> None:
        self.uses = RecordingUses()  # the recordings that have several segments
        self.source_kinds: set[str] = set()
        self._chunks: list[UtteranceChunk | SpooledBytes | bytes] = []
        self._spool = spool or Spool()
        self._chunk_starts = [0]  # with the length of the list at the end
        self._waiting: list[Utterance] = []  # until they fill a chunk
        self._source_hashes: set[int] = set()
        for chunk in chunks:
            self.add(chunk)
        self.settle()

    def add(self, chunk: UtteranceChunk) -> None:
        """Append utterances. Call `settle` after the last."""
        if len(chunk) >= _CHUNK_LENGTH:
            self.settle()
            self._store(chunk)
        else:
            self._waiting += chunk
            if len(self._waiting) >= _CHUNK_LENGTH:
                self.settle()

    def settle(self) -> None:
        """Store the utterances that are still waiting to fill a chunk."""
        if self._waiting:
            self._store(self._waiting)
            self._waiting = []

    def _store(self, chunk: UtteranceChunk) -> None:
        self._chunk_starts.append(len(self) + len(chunk))
        keys, sources, segments, warps, notes = columns_of(chunk)
        if any(segments):
            # The segments of a recording share one source object, which pickle stores once.
            sources = list(sources)
            recordings = self._count_uses(sources, segments)
            kinds = {part.kind for source in recordings for part in (source, *source.parts)}
            if none_missing(segments):
                segments = Columns(Segment, *columns_of(segments))
        else:
            sources = Columns(AudioSource, *columns_of(sources))
            kinds = set(column(sources, AudioSource.kind))
        self.source_kinds |= kinds
        stored = Columns(Utterance, keys, sources, segments, warps, notes)
        if "spooled" in kinds:  # Audio that waits in the spool cannot be pickled.
            self._chunks.append(stored)
        else:
            self._chunks.append(self._spool.record([pickle.dumps(stored)]))

    def _count_uses(
        self, sources: Sequence[AudioSource], segments: Sequence[Segment | None]
    ) -> Iterable[AudioSource]:
        """Add a chunk's segments to `uses`, and return its distinct sources.

        A manifest may name millions of recordings once each. Of those, only the hash is kept. Two
        equal hashes merely keep a recording open for longer.
        """
        if any(column(sources, AudioSource.mix)):
            # A mix's own times say nothing of how far into their recordings its tracks go.
            segments = [
                None if source.mix else segment
                for source, segment in zip(sources, segments, strict=True)
                for _ in source.recordings()
            ]
            sources = [recording for source in sources for recording in source.recordings()]
        counts = Counter(sources)
        # The last segment of each recording is a guess at how far it must be decoded.
        last_positions = dict(zip(map(id, sources), range(len(sources)), strict=True))
        last_segments = {sources[n]: segments[n] for n in sorted(last_positions.values())}
        for source, count in counts.items():
            was_seen = hash(source) in self._source_hashes
            self._source_hashes.add(hash(source))
            if was_seen and source not in self.uses.counts:
                count += 1  # for its one use in an earlier chunk
            if was_seen or count > 1:
                last = last_segments[source]
                end = last.end if last and last.end != TO_THE_END else math.inf
                self.uses.add(source, count, end)
        return counts

    @property
    def has_shards(self) -> bool:
        """Whether some of the audio is still to be fetched from a shard."""
        return bool(self.source_kinds & {"member", "packed"})

    def __len__(self) -> int:
        return self._chunk_starts[-1]

    def __getitem__(self, index: int) -> Utterance:
        """This unpickles a whole chunk, so it is for a few utterances and not for a loop."""
        if not -len(self) <= index < len(self):
            raise IndexError(f"there are {len(self)} utterances, so none has the index {index}")
        index %= len(self)
        number = bisect.bisect_right(self._chunk_starts, index) - 1
        return _unpickled(self._chunks[number])[index - self._chunk_starts[number]]

    def __iter__(self) -> Iterator[Utterance]:
        for chunk in self.chunks():
            yield from chunk

    def chunks(self) -> Iterator[UtteranceChunk]:
        return map(_unpickled, self._chunks)

    def guess_seconds(self) -> float:
        """About how much audio the list has."""
        chunks = map(guess_durations, self.chunks())
        return sum(seconds or USUAL_SECONDS for durations in chunks for seconds in durations)

    def __getstate__(self) -> dict[str, object]:
        """A worker gets the chunks themselves, and can only read the list."""
        chunks = [_out_of_spool(chunk) for chunk in self._chunks]
        return vars(self) | {"_chunks": chunks, "_spool": None, "_source_hashes": None}


def _out_of_spool(chunk: UtteranceChunk | SpooledBytes | bytes) -> UtteranceChunk | bytes:
    return read_bytes(chunk, 0, chunk.size) if isinstance(chunk, SpooledBytes) else chunk


def _unpickled(chunk: UtteranceChunk | SpooledBytes | bytes) -> UtteranceChunk:
    held = _out_of_spool(chunk)
    return cast(UtteranceChunk, pickle.loads(held)) if isinstance(held, bytes) else held
