"""Cut a corpus into parts from its lists alone, so that every machine finds the same ones."""

import bisect
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from featkit._audio.segments import TO_THE_END
from featkit._audio.sources import AudioSource
from featkit._corpus.utterances import USUAL_SECONDS, Utterance, UtteranceChunk, UtteranceList
from featkit._io.snapshots import STAMP_IDENTITY
from featkit._io.specifiers import to_bytes
from featkit._io.spool import Spool
from featkit._parts.fingerprint import SourceStamp

_LEEWAY = 1 / 8  # of a part's size, by which each of its ends may move
_MANY_PARTS = 64
_LARGEST_HOURS = 50
_MOST_WAITING = 2**16  # utterances that are not yet pickled


class Part(NamedTuple):
    number: int  # from 1
    utterances: UtteranceList
    inputs: str  # a digest of their lines, and of the sizes and times of their files
    identity: str  # a digest of which files those are
    changed: int  # when the last of them was written, renamed or linked, in nanoseconds
    hidden: str  # a source that may come from other files too


class Timeline:
    """The recordings in a row: as the list first names them, or else sorted in the C locale, so
    that its order makes no difference."""

    def __init__(self, utterances: Iterable[Utterance[AudioSource]], *, by_name: bool) -> None:
        lengths: dict[str, int] = {}
        for key, _, segment, *_ in utterances:
            known = segment and segment.end != TO_THE_END
            seconds = segment.end - segment.start if segment and known else USUAL_SECONDS
            name = segment.recording if segment else key
            lengths[name] = lengths.get(name, 0) + 1 + round(1000 * seconds)
        self._names = sorted(lengths, key=to_bytes) if by_name else list(lengths)
        self._starts = [0, *itertools.accumulate(map(lengths.__getitem__, self._names))]

    def usual_parts(self, *, for_cluster: bool) -> int:
        """An hour each, since that is what a kill costs; larger, where they would be very many."""
        hours = self._starts[-1] / 3.6e6
        wanted = _MANY_PARTS if for_cluster else min(_MANY_PARTS, math.ceil(hours))
        return max(1, min(len(self._names), max(wanted, math.ceil(hours / _LARGEST_HOURS))))

    def split(self, parts: int) -> dict[str, int]:
        """Each recording's part, from 1: runs of whole recordings of about equal length."""
        cuts = [0, *(self._cut(number, parts) for number in range(1, parts)), len(self._names)]
        numbers: dict[str, int] = {}
        for number, (first, stop) in enumerate(itertools.pairwise(sorted(cuts)), 1):
            numbers |= dict.fromkeys(self._names[first:stop], number)
        return numbers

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


def parts_of(
    chunks: Iterable[UtteranceChunk],
    numbers: Mapping[str, int],
    wanted: Iterable[int],
    stamp: Callable[[AudioSource], SourceStamp],
) -> list[Part]:
    """These parts, of utterances whose files have been looked for. Each keeps their order."""
    spool = Spool()
    drafts, waiting = {number: _PartBuilder(spool, stamp) for number in wanted}, 0
    for chunk in chunks:
        for number, group in itertools.groupby(chunk, lambda x: numbers[x.recording]):
            drafts[number].add(list(group))
        if (waiting := waiting + len(chunk)) > _MOST_WAITING:
            waiting = 0
            for draft in drafts.values():
                draft.utterances.settle()
    return [draft.finish(number) for number, draft in drafts.items()]


class _PartBuilder:
    def __init__(self, spool: Spool, stamp: Callable[[AudioSource], SourceStamp]) -> None:
        self.utterances, self._stamp = UtteranceList((), spool), stamp
        self._digest, self._seen = hashlib.sha256(), dict[int, int]()
        self._identity, self._changed, self._hidden = hashlib.sha256(), 0, ""

    def add(self, utterances: list[Utterance[AudioSource]]) -> None:
        lines, files, seen = [], list[tuple[int, ...]](), self._seen
        for key, source, segment, warp, _ in utterances:
            if (number := seen.setdefault(hash(source), count := len(seen))) == count:
                text, own, hides_files = self._stamp(source)
                lines.append(f"{text}\n")
                files += own
                if hides_files and not self._hidden:
                    self._hidden = str(source)
            cut = segment and (segment.start, segment.end, segment.channel)
            constraints = (
                f" {tuple(segment.constraints)}" if segment and segment.constraints else ""
            )
            lines.append(f"{key} {number} {cut} {warp}{constraints}\n")
        self._digest.update(to_bytes("".join(lines)))
        if identities := [own[STAMP_IDENTITY] for own in files]:  # The lines have the rest.
            self._identity.update(b"".join(map(b"%d %d\n".__mod__, identities)))
            self._changed = max(self._changed, max(identities)[0])
        self.utterances.add([x._replace(notes=None) if x.notes else x for x in utterances])

    def finish(self, number: int) -> Part:
        self.utterances.settle()
        digests = self._digest.hexdigest(), self._identity.hexdigest()
        return Part(number, self.utterances, *digests, self._changed, self._hidden)
