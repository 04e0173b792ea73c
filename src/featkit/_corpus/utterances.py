"""The record that every input format gives, and a list of millions of them."""

import itertools
import math
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from featkit._audio.recordings import RecordingUses
from featkit._audio.segments import TO_THE_END, Segment
from featkit._audio.sources import AudioSource
from featkit._columns import Columns, columns_of, none_missing
from featkit._io.spool import Spool, SpooledBytes
from featkit._io.stores import read_bytes

S = TypeVar("S")

USUAL_SECONDS = 10  # of an utterance whose length the lists do not give
_FEW = 512


class Annotations(NamedTuple):
    text: str | None = None
    speaker: str | None = None
    cut: dict[str, Any] | None = None  # those of lhotse's fields that its new cut is to keep
    by_channel: "dict[int, Annotations] | None" = None  # where the channels have notes of their own


class Utterance(NamedTuple, Generic[S]):
    key: str
    source: S  # where its audio or its matrix is. That or the segment knows its place in the list.
    segment: Segment | None = None
    warp: float | None = None
    notes: Annotations | None = None  # only if the job wants them

    @property
    def recording(self) -> str:
        return self.segment.recording if self.segment else self.key


Utterances = Iterator[Utterance[AudioSource]]
UtteranceChunk = Sequence[Utterance[AudioSource]]  # of a list; never empty


class UtteranceList:
    """Pickled by columns, which takes a sixth of the memory, and is quick to send to a worker.

    A long one waits in the spool, which several may share.
    """

    def __init__(self, chunks: Iterable[UtteranceChunk], spool: Spool | None = None) -> None:
        self.uses = RecordingUses()
        self.has_shards = False  # whose audio is yet to be fetched
        self._chunks: list[Any] = []
        self._spool, self._length = spool or Spool(), 0
        self._seen, self._few = set[int](), list[Utterance[AudioSource]]()
        for chunk in chunks:
            self.add(chunk)
        self.settle()

    def add(self, chunk: UtteranceChunk) -> None:
        """`settle` must follow the last."""
        if len(chunk) < _FEW:
            self._few += chunk
        if max(len(chunk), len(self._few)) >= _FEW:
            self.settle()
            self._keep(chunk if len(chunk) >= _FEW else ())

    def settle(self) -> None:
        self._keep(self._few)
        self._few = []

    def _keep(self, chunk: UtteranceChunk) -> None:
        if not chunk:
            return
        self._length += len(chunk)
        keys, sources, segments, *more = columns_of(chunk)
        if any(segments):
            sources = list(sources)  # Each must stay the object that it is.
            kinds = {source.kind for source in self._count(sources, segments)}
            segments = (
                Columns(Segment, *columns_of(segments)) if none_missing(segments) else segments
            )
        else:
            sources = Columns(AudioSource, *columns_of(sources))
            kinds = set(columns_of(sources)[2])
        self.has_shards = self.has_shards or bool(kinds & {"member", "packed"})
        chunk = Columns(Utterance, keys, sources, segments, *more)
        self._chunks.append(
            chunk if "spooled" in kinds else self._spool.record([pickle.dumps(chunk)])
        )

    def _count(
        self, sources: Sequence[AudioSource], segments: Sequence[Any]
    ) -> Counter[AudioSource]:
        """One that is used once leaves only its hash. A clash would keep a recording for longer."""
        counts, last = Counter(sources), dict(zip(map(id, sources), itertools.count()))
        cuts = {sources[at]: at for at in sorted(last.values())}  # to guess how far each is needed
        for source, count in counts.items():
            if (is_seen := hash(source) in self._seen) or count > 1:
                cut = segments[cuts[source]]
                end = cut.end if cut and cut.end != TO_THE_END else math.inf
                self.uses.add(source, count + (is_seen and source not in self.uses.counts), end)
            self._seen.add(hash(source))
        return counts

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_chunks": [*map(_read, self._chunks)], "_spool": None, "_seen": None}

    def __len__(self) -> int:
        return self._length

    def chunks(self) -> Iterator[UtteranceChunk]:
        return (pickle.loads(x) if isinstance(x, bytes) else x for x in map(_read, self._chunks))

    def __iter__(self) -> Iterator[Utterance[AudioSource]]:
        return itertools.chain.from_iterable(self.chunks())


def _read(chunk: Any) -> Any:
    return read_bytes(chunk, 0, chunk.size) if isinstance(chunk, SpooledBytes) else chunk


def in_chunks(utterances: Iterable[Utterance[AudioSource]]) -> Iterator[UtteranceChunk]:
    """One that brings its audio along is a chunk of its own."""
    chunk: list[Utterance[AudioSource]] = []
    for utterance in utterances:
        chunk.append(utterance)
        if len(chunk) == _FEW or utterance.source.spooled:
            yield chunk
            chunk = []
    if chunk:
        yield chunk
