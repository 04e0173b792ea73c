"""VTLN warp factors by utterance or by speaker."""

from featkit._errors import DataError
from featkit._features.options import HIGHEST_WARP, LOWEST_WARP
from featkit._inputs.speakers import Speakers
from featkit._streams.inputs import Inputs
from featkit._streams.lines import KeyedList, Problems


class Warps:
    def __init__(
        self, vtln_map: str, speakers: Speakers | None, inputs: Inputs, problems: Problems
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
