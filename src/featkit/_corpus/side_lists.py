"""Two lists that may come beside a corpus: captions, and VTLN warp factors."""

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
    """Yield each line of a caption list as a segment and its sentence.

    The id names a recording, and may come on many lines. Its segments get the keys `id-0000`,
    `id-0001` and so on. A bad line is noted as a problem.
    """
    captions_so_far: Counter[str] = Counter()
    for line, text in file.lines():
        recording, *fields = (field.strip(ASCII_SPACE) for field in text.split("\t", 3))
        if len(fields) < 2:
            file.refuse_malformed(line, text)
            continue
        if problem := key_problem(recording):
            file.refuse(line, problem, "Rename it.")
            continue

        start_text, end_text, *sentence = fields
        start = file.number(line, start_text, f"the start of {recording}")
        if start is None:
            continue
        end = file.number(line, end_text, f"the end of {recording}")
        if end is None:
            continue
        if end < start:
            cause = f"{recording} ends at {end_text} s, before its start at {start_text} s"
            file.refuse(line, cause)
            continue

        key = f"{recording}-{captions_so_far[recording]:04d}"
        captions_so_far[recording] += 1
        yield Segment(key, recording, start, end, None, line), "".join(sentence)


class VtlnWarps:
    """The warp factors of --vtln-map, which are by utterance, or with `speakers` by speaker."""

    def __init__(
        self, vtln_map: str, speakers: SpeakerMap | None, inputs: Inputs, problems: InputProblems
    ) -> None:
        file = KeyedList(vtln_map, "KEY FACTOR", inputs, problems)
        self._name = file.name
        self._speakers = speakers
        self._factors: dict[str, float] = {}
        for line, key, text in file:
            factor = file.number(line, text, f"the warp of {key}")
            if factor is None:
                continue
            if not LOWEST_WARP <= factor <= HIGHEST_WARP:
                file.refuse(line, f"the warp of {key} is {text}", "Warps are close to 1.")
            self._factors[key] = factor

    def factor(self, key: str) -> float:
        """Return an utterance's warp factor. Raises `DataError` if the map has none for it."""
        owner = self._speakers.of(key) if self._speakers else key
        if owner not in self._factors:
            who = key if owner == key else f"{owner}, the speaker of {key}"
            hint = f"Add the line `{owner} 1` for no warp. No utterance is trimmed for want of one."
            raise DataError(f"{self._name} has no warp for {who}", hint)
        return self._factors[owner]
