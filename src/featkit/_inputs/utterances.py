"""The record that every input format gives, and a list of millions of them."""

import itertools
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, NamedTuple, TypeVar

from featkit._audio.sources import Source
from featkit._columns import Columns, columns
from featkit._inputs.segments import Segment

S = TypeVar("S")

USUAL_SECONDS = 10  # of an utterance whose length the lists do not give
_FEW = 512


class Utterance(NamedTuple, Generic[S]):
    key: str
    source: S  # where its audio or its matrix is, which knows its place in the list
    segment: Segment | None = None
    warp: float | None = None

    @property
    def recording(self) -> str:
        return self.segment.recording if self.segment else self.key


Chunk = Sequence[Utterance[Source]]  # of a list; never empty


class UtteranceList:
    """Pickled by columns, which takes a sixth of the memory, and is quick to send to a worker."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self.uses = Counter[Source]()  # how many segments each source has, in order
        self._chunks: list[bytes | Chunk] = []
        self._length, few = 0, list[Utterance[Source]]()
        for chunk in chunks:
            if len(chunk) < _FEW:
                few += chunk
            if max(len(chunk), len(few)) >= _FEW:
                self._add(few)
                self._add(chunk if len(chunk) >= _FEW else ())
                few = []
        self._add(few)

    def _add(self, chunk: Chunk) -> None:
        if chunk:
            self._length += len(chunk)
            keys, sources, segments, warps = columns(chunk)
            if segments[0]:
                self.uses.update(sources)
                segments = Columns(Segment, *columns(segments))
            else:
                sources = Columns(Source, *columns(sources))
            chunk = Columns(Utterance, keys, sources, segments, warps)
            self._chunks.append(chunk if sources[0].spooled else pickle.dumps(chunk))

    def __len__(self) -> int:
        return self._length

    def chunks(self) -> Iterator[Chunk]:
        return (pickle.loads(x) if isinstance(x, bytes) else x for x in self._chunks)

    def __iter__(self) -> Iterator[Utterance[Source]]:
        return itertools.chain.from_iterable(self.chunks())


def in_chunks(utterances: Chunk) -> Iterator[Chunk]:
    return (utterances[at : at + 4 * _FEW] for at in range(0, len(utterances), 4 * _FEW))
