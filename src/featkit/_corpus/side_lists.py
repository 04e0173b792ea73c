"""Caption lists: an id, a start, an end and a sentence, separated by tabs. An id may repeat."""

from collections import Counter
from collections.abc import Iterator

from featkit._audio.segments import Segment
from featkit._errors import DataError
from featkit._frontend.options import HIGHEST_WARP, LOWEST_WARP
from featkit._io.archives import key_problem
from featkit._io.inputs import Inputs
from featkit._io.specifiers import ASCII_SPACE
from featkit._io.text import InputProblems, KeyedList
from featkit._tables.lists import SpeakerMap

CAPTION_FORM = "ID<tab>START<tab>END<tab>SENTENCE"


def read_captions(file: KeyedList) -> Iterator[tuple[Segment, str]]:
    """Each line as a segment of its id, keyed `id-NNNN`, and its sentence."""
    seen: Counter[str] = Counter()
    for line, text in file.lines():
        name, *fields = (field.strip(ASCII_SPACE) for field in text.split("\t", 3))
        if len(fields) < 2:
            file.refuse_malformed(line, text)
        elif problem := key_problem(name):
            file.refuse(line, problem, "Rename it.")
        elif (start := file.number(line, fields[0], f"the start of {name}")) is None or (
            end := file.number(line, fields[1], f"the end of {name}")
        ) is None:
            pass
        elif end < start:
            file.refuse(line, f"{name} ends at {fields[1]} s, before its start at {fields[0]} s")
        else:
            yield (
                Segment(f"{name}-{seen[name]:04d}", name, start, end, None, line),
                "".join(fields[2:]),
            )
            seen[name] += 1


# MERGED: VTLN warp factors by utterance or by speaker.


class VtlnWarps:
    def __init__(
        self, vtln_map: str, speakers: SpeakerMap | None, inputs: Inputs, problems: InputProblems
    ) -> None:
        self._factors: dict[str, float] = {}
        self._map = KeyedList(vtln_map, "KEY FACTOR", inputs, problems)
        for line, key, rest in self._map:
            if (factor := self._map.number(line, rest, f"the warp of {key}")) is None:
                continue
            if not LOWEST_WARP <= factor <= HIGHEST_WARP:
                self._map.refuse(line, f"the warp of {key} is {rest}", "Warps are close to 1.")
            self._factors[key] = factor
        self._speakers = speakers

    def factor(self, key: str) -> float:
        owner = self._speakers.of(key) if self._speakers else key
        if owner not in self._factors:
            who = key if owner == key else f"{owner}, the speaker of {key}"
            hint = f"Add the line `{owner} 1` for no warp. No utterance is trimmed for want of one."
            raise DataError(f"{self._map.name} has no warp for {who}", hint)
        return self._factors[owner]
