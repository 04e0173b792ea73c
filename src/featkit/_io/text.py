"""Lines of a text file as people save them, and the problems found in them."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from featkit import _limits as limits
from featkit._errors import DataError
from featkit._io.archives import key_problem
from featkit._io.file_types import AUDIO_SIGNATURES, wrong_type_error
from featkit._io.inputs import Inputs, display_name
from featkit._io.specifiers import ASCII_SPACE, to_bytes

split_fields = re.compile(f"[{ASCII_SPACE}]+").split

UNIQUE_KEYS_HINT = "Keys must be unique."

_SHOWN = 20
_BLANK = ASCII_SPACE + "\ufeff"
_UTF_16 = re.compile(rb"\xff\xfe(?!.[\xfe\xff])|\xfe\xff(?!.[\xfe\xff])|\0?([\t\n -~]\0){6}", re.S)
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x1f]")
_BLOCK_CHARACTERS = limits.LINE_CHARACTERS
_TIDY_LINE = re.compile(
    rf"^([^\0- \x7f,;\ufeff]{{1,{limits.KEY_BYTES // 4}}})[ \t]+(?![\0- ])(.*[^\0- ]) *$", re.M
)


class InputProblems:
    """Collects what is wrong with the input, so that one run reports it together.

    With a `listener`, each problem and its key go there instead, and nothing is ever refused.
    """

    def __init__(self, listener: Callable[[str, str], None] | None = None) -> None:
        self.count, self._listener = 0, listener
        self._messages: list[str] = []
        self._hints: dict[str, None] = {}

    def add(self, message: str, hint: str = "", key: str = "") -> None:
        if self._listener:
            return self._listener(message, key)
        self.count += 1
        if self.count <= _SHOWN:
            self._messages.append(message)
            self._hints[hint] = None
        return None

    def add_repeat(self, file: str, line: int, key: str, first_line: int) -> None:
        self.add(f"{file}:{line}: {key} is on line {first_line} too", UNIQUE_KEYS_HINT, key)

    def raise_repeated_key(self, key: str, where: str) -> None:
        self.add(f"{where}: the key comes twice", UNIQUE_KEYS_HINT, key)
        self.raise_if_any()

    def raise_if_any(self, last_hint: str = "") -> None:
        if not self.count:
            return
        hint = "\n  ".join(filter(None, [*self._hints, last_hint]))
        if self.count == 1:
            raise DataError(self._messages[0], hint)
        some = f"; the first {_SHOWN}" if self.count > _SHOWN else ""
        raise DataError("\n  ".join([f"{self.count} problems{some}:", *self._messages]), hint)


def _read_blocks(
    name: str, inputs: Inputs, opened: IO[bytes] | None, longest: int
) -> Iterator[tuple[int, str]]:
    """Many whole lines at a time, each with its newline, and the number of the first."""
    with (
        opened or inputs.open(name) as stream,
        io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as text,
    ):
        number, blank = 1, 0
        while block := text.read(_BLOCK_CHARACTERS):
            block += "" if block.endswith("\n") else text.readline(longest + 1)
            block += "" if block.endswith("\n") else "\n"
            if (nul := block.find("\0")) >= 0:
                head = to_bytes(block) if number == 1 else b""
                raise _not_text(head, display_name(name), number + block.count("\n", 0, nul))
            count = block.count("\n")
            if len(block) - block.rfind("\n", 0, -1) - 2 > longest:  # No earlier line can be.
                cause = f"the line is longer than {longest} characters"
                raise DataError(
                    f"{display_name(name)}:{number + count - 1}: {cause}",
                    "Check that this is the right file.",
                )
            blank = 0 if block.strip(_BLANK) else blank + len(block)
            if blank > limits.BLANK_RUN:
                raise too_blank_error(display_name(name), number, "characters of white space")
            yield number, block
            number += count


def too_blank_error(name: str, line: int, what: str) -> DataError:
    """A few kilobytes of gzip can hold more blank lines than could ever be read."""
    cause = f"it has more than {limits.BLANK_RUN} {what} in a row"
    return DataError(f"{name}:{line}: {cause}", "If this is the right file, remove them.")


def _not_text(head: bytes, name: str, line: int) -> DataError:
    if head.startswith(AUDIO_SIGNATURES):
        return DataError(
            f"{name} holds one {'WAV' if head[0] == ord('R') else 'audio'} file where a list "
            "should be",
            "Give it a key in a wav.scp: `utt1 command |`, or `utt1 -` for standard input.",
        )
    if head.startswith(b"PK\3\4"):
        return DataError(f"{name} is a zip archive, not a list", "Unpack it first.")
    if _UTF_16.match(head):
        return DataError(f"{name}:{line}: NUL bytes: this is UTF-16", "Save it as UTF-8.")
    if line > 1 and not _CONTROL.search(head.partition(b"\0")[0]):
        return DataError(f"{name}:{line}: NUL bytes, which text does not have", "Is it damaged?")
    return wrong_type_error(head, name, "a list") or DataError(
        f"{name} is not text, nor audio with a header",
        "For an archive, write ark: before its name. For headerless PCM, list it in a wav.scp as "
        "`utt1 sox -t raw -r 16000 -e signed -b 16 -c 1 FILE -t wav - |`.",
    )


def _trimmed(first: int, block: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(block.split("\n"), first):
        # `cat a b` leaves the second file's byte-order mark in the middle.
        if line := line.removeprefix("\ufeff").strip(ASCII_SPACE):
            yield number, line


def read_lines(
    name: str, inputs: Inputs, *, longest: int = limits.LINE_CHARACTERS
) -> Iterator[tuple[int, str]]:
    """The number and the trimmed text of each line that is not blank."""
    for first, block in _read_blocks(name, inputs, None, longest):
        yield from _trimmed(first, block)


class KeyedList:
    """A file whose lines each start with a key that no other line has."""

    value_is_optional = False
    longest_line = limits.LINE_CHARACTERS

    def __init__(
        self,
        specifier: str,
        form: str,
        inputs: Inputs,
        problems: InputProblems,
        opened: IO[bytes] | None = None,
    ) -> None:
        self._opened = opened
        self._source = inputs.specifier(specifier).name
        self.name = display_name(self._source)
        self._form, self._inputs, self._problems = form, inputs, problems

    def __iter__(self) -> Iterator[tuple[int, str, str]]:
        """Each good line's number, its key and the rest of it."""
        for numbers, keys, rests in self.blocks():
            yield from zip(numbers, keys, rests, strict=True)

    def blocks(self) -> Iterator[tuple[Sequence[int], Sequence[str], Sequence[str]]]:
        """The same as three columns, many lines at a time. Tidy lines need no closer look."""
        seen: dict[str, int] = {}
        for first, block in self.text():
            if first == 1 and (
                error := wrong_type_error(to_bytes(block[:512]), self.name, "a list")
            ):
                raise error
            numbers = range(first, first + block.count("\n"))
            if len(found := _TIDY_LINE.findall(block)) == len(numbers):
                keys, rests = zip(*found, strict=True)
                if list(map(seen.setdefault, keys, numbers)) == list(numbers):
                    yield numbers, keys, rests
                    continue
            for number, line in _trimmed(first, block):
                key, *rest = split_fields(line, 1)
                if not (rest or self.value_is_optional) or key[-1] in ",;":
                    self.refuse_malformed(number, line)
                elif problem := key_problem(key):
                    self.refuse(number, problem, "Rename it.")
                elif seen.setdefault(key, number) != number:
                    self._problems.add_repeat(self.name, number, key, seen[key])
                else:
                    yield [number], [key], ["".join(rest)]

    def lines(self) -> Iterator[tuple[int, str]]:
        for first, block in self.text():
            yield from _trimmed(first, block)

    def text(self) -> Iterator[tuple[int, str]]:
        """Many whole lines at a time, and the number of the first."""
        is_empty = True
        for first, block in _read_blocks(
            self._source, self._inputs, self._opened, self.longest_line
        ):
            is_empty = is_empty and not any(_trimmed(first, block))
            yield first, block
            self.stop_if_too_many_problems()
        if is_empty:
            self._problems.add(f"{self.name} is empty", f"Each line should be `{self._form}`.")

    def stop_if_too_many_problems(self) -> None:
        """Stop reading what is plainly the wrong file, since it may have no end."""
        if self._problems.count > limits.PROBLEMS:
            self._problems.raise_if_any(f"{self.name} was not read to its end.")

    def first_words(self) -> dict[str, int]:
        """The first word of each line, and its line. Whatever follows it is ignored."""
        return {split_fields(line, 1)[0]: number for number, line in self.lines()}

    def refuse(self, number: int, cause: str, hint: str = "", key: str = "") -> None:
        self._problems.add(f"{self.name}:{number}: {cause}", hint, key)

    def refuse_malformed(self, number: int, line: str) -> None:
        hint = "Fix the line, or remove it."
        if "<tab>" in self._form:
            hint = "Separate the columns with tabs."
        elif "," in line or ";" in line:
            hint = "Separate columns with spaces or tabs, not commas or semicolons."
        audio_name = line if len(line) < 100 else line[:100] + "..."
        self.refuse(number, f"expected `{self._form}`, but found `{audio_name}`", hint)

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
