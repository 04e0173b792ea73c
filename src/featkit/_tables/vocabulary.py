"""A vocabulary: the first word of each line is a token, and its id is the line's number, from 0."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import IO, NamedTuple, Self

from featkit._errors import DataError, UsageError
from featkit._io.inputs import Inputs
from featkit._io.specifiers import to_bytes
from featkit._io.text import InputProblems, KeyedList, split_fields

_log = logging.getLogger(__name__)

UNITS = ("word", "char")
SPACE_TOKEN = "<space>"  # stands between words, when the unit is the character
_MANY_UNKNOWN = 0.05  # A vocabulary of words that fits its corpus misses fewer.


def share_of_unknown(encoded: Iterable[Sequence[int]], unknown: int, name: str) -> float | None:
    """Of these ids, with a warning if it is high. None if there are none."""
    missed = total = 0
    for ids in encoded:
        missed, total = missed + ids.count(unknown), total + len(ids)
    if missed > _MANY_UNKNOWN * total:
        message = "%.1f%% of the tokens are unknown to %s. Does it fit the text, its case and unit?"
        _log.warning(message, 100 * missed / total, name)
    return missed / total if total else None


class TokenScheme(NamedTuple):
    unit: str = "word"
    start: str = "<s>"
    end: str = "</s>"
    unknown: str = "<unk>"

    def checked(self) -> Self:
        if self.unit not in UNITS:
            raise UsageError(f"the unit must be word or char, not '{self.unit}'")
        for token in self[1:]:
            if not token or len(split_fields(token)) > 1:
                raise UsageError(f"the token '{token}' must be one word")
        return self

    def tokens(self, text: str) -> list[str]:
        words = [word for word in split_fields(text) if word]
        if self.unit == "word":
            return words
        return [token for word in words for token in (SPACE_TOKEN, *word)][1:]


class Vocabulary:
    def __init__(self, ids: dict[str, int], spelling: TokenScheme, name: str) -> None:
        for token in dict.fromkeys(spelling[1:]):
            if token not in ids:
                hint = "Add it, or name the start, end and unknown tokens that this vocabulary has."
                raise DataError(f"{name} has no token {token}", hint)
        self.ids, self.spelling, self.name = ids, spelling, name

    @classmethod
    def read(
        cls,
        name: str,
        spelling: TokenScheme,
        inputs: Inputs,
        opened: IO[bytes] | None = None,
        *,
        checks_ids: bool = True,
    ) -> Self:
        """A token's id is its line's number. A second column that says otherwise may be ids that
        a model has learned or only counts, so it is refused."""
        problems, ids = InputProblems(), dict[str, int]()
        file = KeyedList(name, "TOKEN [ID]", inputs, problems, opened)
        for line, text in file.lines():
            token, *rest = split_fields(text, 2)
            if ids.setdefault(token, line - 1) != line - 1:
                file.refuse(line, f"{token} is on line {ids[token] + 1} too", "Remove one.")
            if checks_ids and rest and rest[0] != str(line - 1):
                checks_ids = False  # The first says enough.
                file.refuse(
                    line,
                    f"{token} gets the id {line - 1}, its line's number from 0, and not {rest[0]}",
                    "If the second column has ids, put each token on that line, and fill any gap "
                    "with a spare token. If it has counts, remove it: cut -d' ' -f1.",
                )
        problems.raise_if_any()
        return cls(ids, spelling, file.name)

    @classmethod
    def gather(cls, texts: Iterable[str], spelling: TokenScheme) -> Self:
        """The three special tokens, and then the others from the commonest down."""
        counts = Counter(token for text in texts for token in spelling.tokens(text))
        ranked = sorted(counts, key=lambda token: (-counts[token], to_bytes(token)))
        tokens = dict.fromkeys([*spelling[1:], *ranked])
        return cls({token: number for number, token in enumerate(tokens)}, spelling, "")

    @property
    def unknown(self) -> int:
        return self.ids[self.spelling.unknown]

    def look_up(self, tokens: Iterable[str]) -> list[int]:
        ids, unknown = self.ids, self.unknown
        return [ids.get(token, unknown) for token in tokens]

    def encode(self, text: str) -> list[int]:
        """With no start and no end."""
        return self.look_up(self.spelling.tokens(text))

    def as_file(self) -> bytes:
        lines = [""] * (max(self.ids.values()) + 1)  # A blank line keeps its number.
        for token, number in self.ids.items():
            lines[number] = f"{token} {number}"
        return to_bytes("\n".join(lines) + "\n")
