"""Turning transcripts into token ids, for packs and datasets.

A vocabulary file has one token on each line, as the line's first word. A token's id is the number
of its line, counted from 0.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import IO, NamedTuple, Self

from featkit._errors import DataError, UsageError
from featkit._io.inputs import Inputs
from featkit._io.specifiers import to_bytes
from featkit._io.text import InputProblems, KeyedList, split_fields

_log = logging.getLogger(__name__)

_SPACE_TOKEN = "<space>"  # stands between words when the tokens are characters
SUSPICIOUS_UNKNOWN_SHARE = 0.05  # A vocabulary of words that fits its corpus misses fewer.


class TokenScheme(NamedTuple):
    """How text is split into tokens, and what the special tokens are called.

    A pack's manifest stores these fields under these names.
    """

    unit: str = "word"  # or "char"
    start: str = "<s>"
    end: str = "</s>"
    unknown: str = "<unk>"

    @property
    def special_tokens(self) -> tuple[str, str, str]:
        return self.start, self.end, self.unknown

    def checked(self) -> Self:
        """Return the scheme, unless one of its fields is impossible."""
        if self.unit not in ("word", "char"):
            raise UsageError(f"the unit must be word or char, not '{self.unit}'")
        for token in self.special_tokens:
            if not token or len(split_fields(token)) > 1:
                raise UsageError(f"the token '{token}' must be one word")
        return self

    def tokens(self, text: str) -> list[str]:
        """Split a transcript. The start and end tokens are not added."""
        words = [word for word in split_fields(text) if word]
        if self.unit == "word":
            return words
        return [token for word in words for token in (_SPACE_TOKEN, *word)][1:]


class Vocabulary:
    """The id of each token."""

    def __init__(self, ids: dict[str, int], spelling: TokenScheme, name: str) -> None:
        for token in spelling.special_tokens:
            if token not in ids:
                hint = "Add it, or name the start, end and unknown tokens that this vocabulary has."
                raise DataError(f"{name} has no token {token}", hint)
        self.ids = ids
        self.spelling = spelling
        self.name = name  # of its file, for messages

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
        """Read the file `name`, from `opened` if the caller has its contents already.

        A second column that is not the line's number is refused. It could be ids that a model has
        learned, or only counts, and a wrong guess would give wrong ids in silence.
        """
        problems = InputProblems()
        file = KeyedList(name, "TOKEN [ID]", inputs, problems, opened)
        ids: dict[str, int] = {}
        for line_number, line in file.lines():
            token, *other_columns = split_fields(line, 2)
            token_id = line_number - 1
            if token in ids:
                file.refuse(line_number, f"{token} is on line {ids[token] + 1} too", "Remove one.")
            ids.setdefault(token, token_id)
            if checks_ids and other_columns and other_columns[0] != str(token_id):
                checks_ids = False  # One such message is enough.
                file.refuse(
                    line_number,
                    f"{token} gets the id {token_id}, its line's number from 0, "
                    f"and not {other_columns[0]}",
                    "If the second column has ids, put each token on that line, and fill any gap "
                    "with a spare token. If it has counts, remove it: cut -d' ' -f1.",
                )
        problems.raise_if_any()
        return cls(ids, spelling, file.name)

    @classmethod
    def gather(cls, texts: Iterable[str], spelling: TokenScheme) -> Self:
        """Build one from transcripts: the special tokens, then the rest from the commonest down."""
        counts = Counter(token for text in texts for token in spelling.tokens(text))
        ranked = sorted(counts, key=lambda token: (-counts[token], to_bytes(token)))
        tokens = dict.fromkeys([*spelling.special_tokens, *ranked])
        return cls({token: token_id for token_id, token in enumerate(tokens)}, spelling, "")

    @property
    def unknown(self) -> int:
        """The id of any token that is not in the vocabulary."""
        return self.ids[self.spelling.unknown]

    def look_up(self, tokens: Iterable[str]) -> list[int]:
        ids, unknown = self.ids, self.unknown
        return [ids.get(token, unknown) for token in tokens]

    def encode(self, text: str) -> list[int]:
        """The ids of a transcript, without the start and end tokens."""
        return self.look_up(self.spelling.tokens(text))

    def as_file(self) -> bytes:
        """The contents of a vocabulary file. An unused id gets a blank line."""
        lines = [""] * (max(self.ids.values()) + 1)
        for token, token_id in self.ids.items():
            lines[token_id] = f"{token} {token_id}"
        return to_bytes("\n".join(lines) + "\n")


def share_of_unknown(encoded: Iterable[Sequence[int]], unknown: int, name: str) -> float | None:
    """The fraction of these ids that are `unknown`, or None if there are no ids at all.

    A high one gets a warning, since the vocabulary `name` is then probably the wrong one.
    """
    unknown_count = total = 0
    for ids in encoded:
        unknown_count += ids.count(unknown)
        total += len(ids)
    if unknown_count > SUSPICIOUS_UNKNOWN_SHARE * total:
        message = "%.1f%% of the tokens are unknown to %s. Does it fit the text, its case and unit?"
        _log.warning(message, 100 * unknown_count / total, name)
    return unknown_count / total if total else None
