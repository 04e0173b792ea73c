"""Lines of a text file as people save them, and the problems found in them."""

import io
import re
from collections.abc import Iterator
from typing import IO

from featkit import _limits as limits
from featkit._errors import DataError
from featkit._streams.framing import key_problem
from featkit._streams.inputs import Inputs, display_name
from featkit._streams.names import SPACE, parse_read

split_fields = re.compile(f"[{SPACE}]+").split

_SHOWN = 20


class Problems:
    """Collects what is wrong with the input, so that one run reports it together."""

    def __init__(self) -> None:
        self.count = 0
        self._messages: list[str] = []
        self._hints: dict[str, None] = {}

    def add(self, message: str, hint: str = "", key: str = "") -> None:
        self.count += 1
        if self.count <= _SHOWN:
            self._messages.append(message)
            self._hints[hint] = None

    def refuse_any(self, last_hint: str = "") -> None:
        if not self.count:
            return
        hint = "\n  ".join(filter(None, [*self._hints, last_hint]))
        if self.count == 1:
            raise DataError(self._messages[0], hint)
        some = f"; the first {_SHOWN}" if self.count > _SHOWN else ""
        raise DataError("\n  ".join([f"{self.count} problems{some}:", *self._messages]), hint)


def read_lines(
    name: str,
    inputs: Inputs,
    opened: IO[bytes] | None = None,
    longest: int = limits.LINE_CHARACTERS,
) -> Iterator[tuple[int, str]]:
    """The number and the trimmed text of each line that is not blank."""
    with (
        opened or inputs.open(name) as stream,
        io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as text,
    ):
        number = 0
        while line := text.readline(longest + 1):
            number += 1
            if number == 1 and line.startswith("RIFF") and "\0" in line:
                raise DataError(
                    f"{display_name(name)} holds one WAV file where a list should be",
                    "Give it a key in a wav.scp: `utt1 command |`, or `utt1 -` for standard input.",
                )
            if "\0" in line:
                raise DataError(
                    f"{display_name(name)}:{number}: NUL bytes: this is UTF-16, or is not text",
                    "Save it as UTF-8. For an archive, write ark: before its name.",
                )
            if len(line) > longest and not line.endswith("\n"):
                raise DataError(
                    f"{display_name(name)}:{number}: the line is longer than {longest} characters",
                    "Check that this is the right file.",
                )
            # `cat a b` leaves the second file's byte-order mark in the middle.
            if line := line.removeprefix("\ufeff").strip(SPACE):
                yield number, line


class KeyedList:
    """A file whose lines each start with a key that no other line has."""

    value_is_optional = False
    longest_line = limits.LINE_CHARACTERS

    def __init__(
        self,
        specifier: str,
        form: str,
        inputs: Inputs,
        problems: Problems,
        opened: IO[bytes] | None = None,
    ) -> None:
        self._opened = opened
        self._source = parse_read(specifier).name
        self.name = display_name(self._source)
        self._form, self._inputs, self._problems = form, inputs, problems

    def __iter__(self) -> Iterator[tuple[int, str, str]]:
        """Each good line's number, its key and the rest of it."""
        seen: dict[str, int] = {}
        for number, line in self.lines():
            key, *rest = split_fields(line, 1)
            if not (rest or self.value_is_optional) or key[-1] in ",;":
                self.malformed(number, line)
            elif problem := key_problem(key):
                self.refuse(number, problem, "Rename it.")
            elif seen.setdefault(key, number) != number:
                self.refuse(
                    number, f"{key} is on line {seen[key]} too", "Keys must be unique.", key
                )
            else:
                yield number, key, "".join(rest)

    def lines(self) -> Iterator[tuple[int, str]]:
        number = 0
        for number, line in read_lines(self._source, self._inputs, self._opened, self.longest_line):
            yield number, line
        if not number:
            self._problems.add(f"{self.name} is empty", f"Each line should be `{self._form}`.")

    def first_words(self) -> dict[str, int]:
        """The first word of each line, and its line. Whatever follows it is ignored."""
        return {split_fields(line, 1)[0]: number for number, line in self.lines()}

    def refuse(self, number: int, cause: str, hint: str = "", key: str = "") -> None:
        self._problems.add(f"{self.name}:{number}: {cause}", hint, key)

    def malformed(self, number: int, line: str) -> None:
        hint = "Fix the line, or remove it."
        if "<tab>" in self._form:
            hint = "Separate the columns with tabs."
        elif "," in line or ";" in line:
            hint = "Separate columns with spaces or tabs, not commas or semicolons."
        shown = line if len(line) < 100 else line[:100] + "..."
        self.refuse(number, f"expected `{self._form}`, but found `{shown}`", hint)

    def number(self, line_number: int, text: str, what: str) -> float | None:
        """A finite decimal number, or None after noting why the text is not one."""
        if _NUMBER.fullmatch(text):
            return float(text)
        if _NUMBER.fullmatch(text.replace(",", ".")):
            hint = "Write decimals with a point, not a comma."
        else:
            hint = "If this is a header row, remove it." if line_number == 1 else "Fix the line."
        self.refuse(line_number, f"{what} is '{text}', which is not a number", hint)
        return None


_NUMBER = re.compile(r"[-+]?([0-9]{1,30}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
