"""Cut a corpus into parts.

The cuts depend on the lists alone, and never on the audio or on which files are missing. So runs
on different machines, each with `--part`, agree on the parts without talking to each other.
"""

import bisect
import hashlib
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from featkit._audio.segments import TO_THE_END
from featkit._corpus.utterances import USUAL_SECONDS, Utterance, UtteranceChunk, UtteranceList
from featkit._io.specifiers import to_bytes
from featkit._io.spool import Spool
from featkit._parts.fingerprint import FingerprintBuilder, PartFingerprint, StampSource

_CUT_LEEWAY = 1 / 8  # the share of a part's length by which each of its ends may move
_MANY_PARTS = 64
_MOST_HOURS_PER_PART = 50
_MILLISECONDS_PER_HOUR = 3.6e6
_MOST_UNPICKLED = 2**16  # utterances that wait in memory as objects, over all parts


class Part(NamedTuple):
    """The utterances that go into one archive."""

    number: int  # from 1
    utterances: UtteranceList
    fingerprint: PartFingerprint


class Timeline:
    """The recordings laid end to end, each as long as the lists make its utterances.

    Recordings come in the order in which the list first names them. With `sort_by_name` they are
    sorted in the C locale, so that the order of the list makes no difference.
    """

    def __init__(self, utterances: Iterable[Utterance], *, sort_by_name: bool) -> None:
        milliseconds: dict[str, int] = {}
        for utterance in utterances:
            segment = utterance.segment
            if segment and segment.end != TO_THE_END:
                seconds = segment.end - segment.start
            else:
                seconds = USUAL_SECONDS
            recording = segment.recording if segment else utterance.key
            # The extra millisecond gives every recording a start of its own.
            milliseconds[recording] = milliseconds.get(recording, 0) + 1 + round(1000 * seconds)
        self._recordings = list(milliseconds)
        if sort_by_name:
            self._recordings.sort(key=to_bytes)
        lengths = [milliseconds[recording] for recording in self._recordings]
        self._starts = [0, *itertools.accumulate(lengths)]  # and lastly, the end
        self._length = self._starts[-1]

    def default_part_count(self, *, for_cluster: bool) -> int:
        """A part for each hour, since an interruption loses the unfinished parts.

        Beyond 64 hours the parts grow, up to 50 hours each. A cluster gets at least 64 parts, to
        keep its workers busy.
        """
        hours = self._length / _MILLISECONDS_PER_HOUR
        count = _MANY_PARTS if for_cluster else min(_MANY_PARTS, math.ceil(hours))
        count = max(count, math.ceil(hours / _MOST_HOURS_PER_PART))
        return max(1, min(count, len(self._recordings)))

    def split(self, part_count: int) -> dict[str, int]:
        """Give each recording the number of its part. Parts are of about equal length."""
        cuts = sorted(self._cut_after(number, part_count) for number in range(1, part_count))
        bounds = [0, *cuts, len(self._recordings)]
        part_numbers: dict[str, int] = {}
        for number, (first, stop) in enumerate(itertools.pairwise(bounds), 1):
            part_numbers |= dict.fromkeys(self._recordings[first:stop], number)
        return part_numbers

    def _cut_after(self, number: int, part_count: int) -> int:
        """The position of the first recording after part `number`.

        A small edit of the lists moves every even cut a little, which would make every part stale.
        So among the recordings near the even cut, the one whose name has the least hash is chosen,
        and that is nearly always the same one as before the edit.
        """
        part_length = self._length / part_count
        even_cut = number * part_length
        leeway = _CUT_LEEWAY * part_length
        first = bisect.bisect_left(self._starts, even_cut - leeway)
        stop = bisect.bisect_left(self._starts, even_cut + leeway)
        if nearby := range(first, min(stop, len(self._recordings))):
            return min(nearby, key=self._hash_of_name)
        if first == 0:
            return 0
        # A long recording spans the whole leeway. Cut at the nearer of its ends.
        return min(first - 1, first, key=lambda position: abs(self._starts[position] - even_cut))

    def _hash_of_name(self, position: int) -> bytes:
        return hashlib.md5(to_bytes(self._recordings[position]), usedforsecurity=False).digest()


def fill_parts(
    chunks: Iterable[UtteranceChunk],
    part_numbers: Mapping[str, int],
    wanted: Iterable[int],
    stamp_source: StampSource,
) -> list[Part]:
    """Deal located utterances into the `wanted` parts, in order, and take each part's fingerprint.

    `part_numbers` is what `Timeline.split` gave.
    """
    spool = Spool()
    lists = {number: UtteranceList((), spool) for number in wanted}
    fingerprints = {number: FingerprintBuilder(stamp_source) for number in lists}
    unpickled = 0
    for chunk in chunks:
        for number, group in itertools.groupby(chunk, lambda x: part_numbers[x.recording]):
            # Workers need no text or speakers.
            utterances = [x._replace(notes=None) if x.notes else x for x in group]
            fingerprints[number].add(utterances)
            lists[number].add(utterances)
        unpickled += len(chunk)
        if unpickled > _MOST_UNPICKLED:
            _settle(lists.values())
            unpickled = 0
    _settle(lists.values())
    return [Part(number, lists[number], fingerprints[number].finish()) for number in lists]


def _settle(lists: Iterable[UtteranceList]) -> None:
    for utterances in lists:
        utterances.settle()
