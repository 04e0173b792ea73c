"""Cut a corpus into parts from its lists alone, so that every machine finds the same ones."""

import bisect
import hashlib
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from featkit._audio.sources import Source
from featkit._commands.utterances import Utterance
from featkit._inputs.segments import TO_THE_END
from featkit._streams.inputs import Guard
from featkit._streams.names import to_bytes

_USUAL_SECONDS = 10  # of an utterance whose length the lists do not give
_LEEWAY = 1 / 8  # of a part's size, by which each of its ends may move
_MANY_PARTS = 64
_LARGEST_HOURS = 50


class Part(NamedTuple):
    number: int  # from 1
    utterances: list[Utterance]
    inputs: str  # a digest of all that their features depend on, but the options


class Recordings:
    """Sorted in the C locale, so that the order of the lists makes no difference."""

    def __init__(self, utterances: Iterable[Utterance]) -> None:
        self._utterances: dict[str, list[Utterance]] = {}
        for utterance in utterances:
            self._utterances.setdefault(utterance.recording, []).append(utterance)
        self._names = sorted(self._utterances, key=to_bytes)
        lengths = (sum(map(_milliseconds, self._utterances[name])) for name in self._names)
        self._starts = [0, *itertools.accumulate(lengths)]

    def usual_parts(self, *, for_cluster: bool) -> int:
        """An hour each, since that is what a kill costs; larger, where they would be very many."""
        hours = self._starts[-1] / 3.6e6
        wanted = _MANY_PARTS if for_cluster else min(_MANY_PARTS, math.ceil(hours))
        return max(1, min(len(self._names), max(wanted, math.ceil(hours / _LARGEST_HOURS))))

    def split(self, parts: int) -> list[list[Utterance]]:
        """Runs of whole recordings of about equal length."""
        cuts = [0, *(self._cut(number, parts) for number in range(1, parts)), len(self._names)]
        return [
            [utterance for name in self._names[first:stop] for utterance in self._utterances[name]]
            for first, stop in itertools.pairwise(sorted(cuts))
        ]

    def _cut(self, number: int, parts: int) -> int:
        """The recording that starts the part after `number`.

        Among those near the even cut it is the one with the least hash. So a small edit of the
        lists, which moves every even cut a little, leaves most parts as they were.
        """
        size = self._starts[-1] / parts
        even, starts = number * size, self._starts
        first, stop = (bisect.bisect_left(starts, even + side * _LEEWAY * size) for side in (-1, 1))
        if near := range(first, min(stop, len(self._names))):
            return min(
                near,
                key=lambda i: hashlib.md5(to_bytes(self._names[i]), usedforsecurity=False).digest(),
            )
        return min(first - 1, first, key=lambda i: abs(starts[i] - even)) if first else 0


def _milliseconds(utterance: Utterance) -> int:
    segment = utterance.segment
    known = segment and segment.end != TO_THE_END
    seconds = segment.end - segment.start if segment and known else _USUAL_SECONDS
    return 1 + round(1000 * seconds)


def describe(number: int, utterances: Sequence[Utterance], guard: Guard) -> Part:
    """The part that is made of these utterances, whose files have been looked for."""
    ordered = sorted(utterances, key=lambda utterance: to_bytes(utterance.key))
    digest = hashlib.sha256()
    seen: dict[Source, int] = {}
    for key, source, segment, warp in ordered:
        if source not in seen:
            seen[source] = len(seen)
            digest.update(to_bytes(f"{source.stamp(guard)}\n"))
        cut = segment and (segment.start, segment.end, segment.channel)
        digest.update(to_bytes(f"{key} {seen[source]} {cut} {warp}\n"))
    return Part(number, ordered, digest.hexdigest())
