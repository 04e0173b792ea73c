"""The record that every input format gives, and a list of millions of them."""

import itertools
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from featkit._audio.sources import Source
from featkit._inputs.segments import Segment

S = TypeVar("S")

USUAL_SECONDS = 10  # of an utterance whose length the lists do not give
_CHUNK = 4096


class Utterance(NamedTuple, Generic[S]):
    key: str
    source: S  # where its audio or its matrix is, which knows its place in the list
    segment: Segment | None = None
    warp: float | None = None

    @property
    def recording(self) -> str:
        return self.segment.recording if self.segment else self.key


class UtteranceList:
    """Pickled by columns, which takes a sixth of the memory, and is quick to send to a worker."""

    def __init__(self, utterances: Iterable[Utterance[Source]]) -> None:
        self._chunks: list[bytes | list[Utterance[Source]]] = []
        self.uses = Counter[Source]()  # how many segments each source has, in order
        self._length, remaining = 0, iter(utterances)
        while chunk := list(itertools.islice(remaining, _CHUNK)):
            keys, sources, segments, warps = zip(*chunk, strict=True)
            self._length += len(chunk)
            self.uses.update(itertools.compress(sources, segments))
            if sources[0].spooled:
                self._chunks.append(chunk)
            else:
                self._chunks.append(
                    pickle.dumps((keys, _columns(sources), _columns(segments), warps))
                )

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Utterance[Source]]:
        return itertools.chain.from_iterable(map(_unpickled, self._chunks))


def _columns(records: tuple[Any, ...]) -> list[Any] | None:
    return list(zip(*records, strict=True)) if records[0] else None


def _records(kind: type[Any], columns: Iterable[Any] | None) -> Iterator[Any]:
    if columns is None:
        return itertools.repeat(None)
    return map(tuple.__new__, itertools.repeat(kind), zip(*columns, strict=False))


def _unpickled(chunk: bytes | list[Utterance[Source]]) -> Iterable[Utterance[Source]]:
    if isinstance(chunk, list):
        return chunk
    keys, sources, segments, warps = pickle.loads(chunk)
    return _records(
        Utterance, (keys, _records(Source, sources), _records(Segment, segments), warps)
    )
