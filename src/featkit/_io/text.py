"""Lists as people save them: wav.scp, segments, utt2spk, text.

Each line of such a list is a key, white space, and a value. The reader accepts what editors and
shells add: byte-order marks, Windows line endings, blank lines and bytes that are not UTF-8. What
is wrong with a line goes to `InputProblems`, so that one run reports many mistakes together.

A list may have millions of lines, so it is read in blocks of many lines.
"""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple

from featkit import _limits as limits
from featkit._errors import DataError
from featkit._io.archives import key_problem
from featkit._io.file_types import AUDIO_SIGNATURES, foreign_file_error, wrong_type_error
from featkit._io.inputs import Inputs, display_name
from featkit._io.specifiers import ASCII_SPACE, to_bytes

# `split_fields(line)` or `split_fields(line, 1)`, like str.split but only at ASCII white space.
split_fields = re.compile(f"[{ASCII_SPACE}]+").split

UNIQUE_KEYS_HINT = "Keys must be unique."

_BYTE_ORDER_MARK = "\ufeff"
_SHOWN_PROBLEMS = 20


class InputProblems:
    """Collects what is wrong with the input, so that one error reports it together.

    With a `listener`, as under `inspect`, each problem's message and key go there instead, and
    nothing is ever raised.
    """

    def __init__(self, listener: Callable[[str, str], None] | None = None) -> None:
        self.count = 0
        self._listener = listener
        self._messages: list[str] = []
        self._hints: list[str] = []

    def add(self, message: str, hint: str = "", key: str = "") -> None:
        if self._listener:
            self._listener(message, key)
            return
        self.count += 1
        if self.count <= _SHOWN_PROBLEMS:
            self._messages.append(message)
            if hint not in self._hints:
                self._hints.append(hint)

    def add_repeat(self, file: str, line: int, key: str, first_line: int) -> None:
        """Note that a list has a key for the second time."""
        self.add(f"{file}:{line}: {key} is on line {first_line} too", UNIQUE_KEYS_HINT, key)

    def raise_repeated_key(self, key: str, where: str) -> None:
        """Report a key that an archive has twice. Work is under way, so this is raised at once."""
        self.add(f"{where}: the key comes twice", UNIQUE_KEYS_HINT, key)
        self.raise_if_any()

    def raise_if_any(self, last_hint: str = "") -> None:
        """Raise one error that lists the problems so far, with each different hint once."""
        if not self.count:
            return
        hint = "\n  ".join(filter(None, [*self._hints, last_hint]))
        if self.count == 1:
            raise DataError(self._messages[0], hint)
        which = f"; the first {_SHOWN_PROBLEMS}" if self.count > _SHOWN_PROBLEMS else ""
        raise DataError("\n  ".join([f"{self.count} problems{which}:", *self._messages]), hint)


class KeyedLines(NamedTuple):
    """Some good lines of a list, as three columns."""

    numbers: Sequence[int]
    keys: Sequence[str]
    values: Sequence[str]  # all that follows the key


# A line that is certainly good: a short key with no comma or semicolon, blanks, and a value.
_TIDY_LINE = re.compile(
    rf"^([^\0- \x7f,;\ufeff]{{1,{limits.KEY_BYTES // 4}}})[ \t]+(?![\0- ])(.*[^\0- ]) *$", re.M
)
# Unlike `float`, this takes no nan, inf or underscores, and nothing that would overflow.
_DECIMAL = re.compile(r"[-+]?([0-9]{1,30}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")


class KeyedList:
    """A file whose lines each start with a key that no other line has.

    `form` is how a line should look, for messages: "KEY SPEAKER". If the caller has `opened` the
    file already, that stream is read, and `specifier` only names it.

    A bad line is added to `problems` and left out. The caller raises them when it has read all.
    """

    value_is_optional = False  # A transcript may be empty.
    longest_line = limits.LINE_CHARACTERS

    def __init__(
        self,
        specifier: str,
        form: str,
        inputs: Inputs,
        problems: InputProblems,
        opened: IO[bytes] | None = None,
    ) -> None:
        self._source = inputs.specifier(specifier).name
        self.name = display_name(self._source)
        self._form = form
        self._inputs = inputs
        self._problems = problems
        self._opened = opened

    def __iter__(self) -> Iterator[tuple[int, str, str]]:
        """Each good line's number, key and value."""
        for numbers, keys, values in self.blocks():
            yield from zip(numbers, keys, values, strict=True)

    def blocks(self) -> Iterator[KeyedLines]:
        """The good lines, many at a time where they are tidy, and otherwise one by one."""
        line_of_key: dict[str, int] = {}
        for first_number, block in self.text():
            if first_number == 1:
                head = to_bytes(block[:512])
                if error := wrong_type_error(head, self.name, "a list"):
                    raise error
            if tidy := _tidy_lines(first_number, block, line_of_key):
                yield tidy
            else:
                yield from self._checked_lines(first_number, block, line_of_key)

    def lines(self) -> Iterator[tuple[int, str]]:
        """The number and the trimmed text of each line that is not blank. Keys are not checked."""
        for first_number, block in self.text():
            yield from trimmed_lines(first_number, block)

    def first_words(self) -> dict[str, int]:
        """The first word of each line, with its line number. Whatever follows it is ignored."""
        return {split_fields(line, 1)[0]: number for number, line in self.lines()}

    def text(self) -> Iterator[tuple[int, str]]:
        """Blocks of whole lines as they stand, each with the number of its first line."""
        is_empty = True
        blocks = _read_blocks(self._source, self._inputs, self._opened, self.longest_line)
        for first_number, block in blocks:
            is_empty = is_empty and not any(trimmed_lines(first_number, block))
            yield first_number, block
            self.stop_if_too_many_problems()
        if is_empty:
            self._problems.add(f"{self.name} is empty", f"Each line should be `{self._form}`.")

    def number(self, line_number: int, text: str, what: str) -> float | None:
        """Parse a field as a finite decimal number, or note the problem and return None."""
        if _DECIMAL.fullmatch(text):
            return float(text)
        if _DECIMAL.fullmatch(text.replace(",", ".")):
            hint = "Write decimals with a point, not a comma."
        elif line_number == 1:
            hint = "If this is a header row, remove it."
        else:
            hint = "Fix the line."
        self.refuse(line_number, f"{what} is '{text}', which is not a number", hint)
        return None

    def refuse(self, number: int, cause: str, hint: str = "", key: str = "") -> None:
        """Note a problem with the line of this number."""
        self._problems.add(f"{self.name}:{number}: {cause}", hint, key)

    def refuse_malformed(self, number: int, line: str) -> None:
        """Note that a line does not have the list's form."""
        if "<tab>" in self._form:
            hint = "Separate the columns with tabs."
        elif "," in line or ";" in line:
            hint = "Separate columns with spaces or tabs, not commas or semicolons."
        else:
            hint = "Fix the line, or remove it."
        shown = line if len(line) < 100 else line[:100] + "..."
        self.refuse(number, f"expected `{self._form}`, but found `{shown}`", hint)

    def stop_if_too_many_problems(self) -> None:
        """Stop reading what is plainly the wrong file, since it may have no end."""
        if self._problems.count > limits.PROBLEMS:
            self._problems.raise_if_any(f"{self.name} was not read to its end.")

    def _checked_lines(
        self, first_number: int, block: str, line_of_key: dict[str, int]
    ) -> Iterator[KeyedLines]:
        """The slow way through a block, which says what is wrong with each bad line."""
        for number, line in trimmed_lines(first_number, block):
            key, *rest = split_fields(line, 1)
            value = rest[0] if rest else ""
            if not (value or self.value_is_optional) or key.endswith((",", ";")):
                self.refuse_malformed(number, line)
            elif problem := key_problem(key):
                self.refuse(number, problem, "Rename it.")
            elif line_of_key.setdefault(key, number) != number:
                self._problems.add_repeat(self.name, number, key, line_of_key[key])
            else:
                yield KeyedLines([number], [key], [value])


def _tidy_lines(first_number: int, block: str, line_of_key: dict[str, int]) -> KeyedLines | None:
    """The fast way through a block, with no Python code for each line.

    It gives None unless every line is tidy and every key is new.
    """
    numbers = range(first_number, first_number + block.count("\n"))
    pairs = _TIDY_LINE.findall(block)
    if len(pairs) != len(numbers):
        return None
    keys, values = zip(*pairs, strict=True)
    first_seen_on = list(map(line_of_key.setdefault, keys, numbers))
    return KeyedLines(numbers, keys, values) if first_seen_on == list(numbers) else None


# Lines of any text file

# No more than the longest line, so that only a block's last line can be too long.
_BLOCK_CHARACTERS = limits.LINE_CHARACTERS
# A byte-order mark of UTF-16, or six ASCII characters that alternate with NUL.
_UTF_16 = re.compile(rb"\xff\xfe(?!.[\xfe\xff])|\xfe\xff(?!.[\xfe\xff])|\0?([\t\n -~]\0){6}", re.S)
_CONTROL_CHARACTER = re.compile(rb"[\x01-\x08\x0e-\x1f]")


def read_lines(
    name: str, inputs: Inputs, *, longest: int = limits.LINE_CHARACTERS
) -> Iterator[tuple[int, str]]:
    """The number and the trimmed text of each line that is not blank."""
    for first_number, block in _read_blocks(name, inputs, None, longest):
        yield from trimmed_lines(first_number, block)


def too_blank_error(name: str, line: int, what: str) -> DataError:
    """A few kilobytes of gzip can hold more blank lines than could ever be read."""
    cause = f"it has more than {limits.BLANK_RUN} {what} in a row"
    return DataError(f"{name}:{line}: {cause}", "If this is the right file, remove them.")


def trimmed_lines(first_number: int, block: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(block.split("\n"), first_number):
        # `cat a b` leaves the second file's byte-order mark in the middle.
        if trimmed := line.removeprefix(_BYTE_ORDER_MARK).strip(ASCII_SPACE):
            yield number, trimmed


def _read_blocks(
    name: str, inputs: Inputs, opened: IO[bytes] | None, longest_line: int
) -> Iterator[tuple[int, str]]:
    """Blocks of whole lines, each line with its newline, and the number of each block's first."""
    shown_name = display_name(name)
    with (
        opened or inputs.open(name) as stream,
        io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape") as text,
    ):
        first_number = 1
        blank_run = 0
        while block := text.read(_BLOCK_CHARACTERS):
            if not block.endswith("\n"):
                block += text.readline(longest_line + 1)
            if not block.endswith("\n"):
                block += "\n"
            line_count = block.count("\n")

            if first_number == 1:
                start = to_bytes(block[:4096])
                if error := foreign_file_error(start, shown_name, may_be_features=False):
                    raise error

            first_nul = block.find("\0")
            if first_nul >= 0:
                head = to_bytes(block) if first_number == 1 else b""
                line = first_number + block.count("\n", 0, first_nul)
                raise _not_text_error(head, shown_name, line)

            last_line_start = block.rfind("\n", 0, -1) + 1
            if len(block) - 1 - last_line_start > longest_line:
                line = first_number + line_count - 1
                raise DataError(
                    f"{shown_name}:{line}: the line is longer than {longest_line} characters",
                    "Check that this is the right file.",
                )

            is_blank = not block.strip(ASCII_SPACE + _BYTE_ORDER_MARK)
            blank_run = blank_run + len(block) if is_blank else 0
            if blank_run > limits.BLANK_RUN:
                raise too_blank_error(shown_name, first_number, "characters of white space")

            yield first_number, block
            first_number += line_count


def _not_text_error(head: bytes, name: str, line: int) -> DataError:
    """Say what a file with a NUL byte on this line probably is. `head` may be empty."""
    if head.startswith(AUDIO_SIGNATURES):
        what = "WAV" if head.startswith((b"RIFF", b"RF64")) else "audio"
        return DataError(
            f"{name} holds one {what} file where a list should be",
            "Give it a key in a wav.scp: `utt1 command |`, or `utt1 -` for standard input.",
        )
    if _UTF_16.match(head):
        return DataError(f"{name}:{line}: NUL bytes: this is UTF-16", "Save it as UTF-8.")
    starts_as_text = line > 1 and not _CONTROL_CHARACTER.search(head.partition(b"\0")[0])
    if starts_as_text:
        return DataError(f"{name}:{line}: NUL bytes, which text does not have", "Is it damaged?")
    return wrong_type_error(head, name, "a list") or DataError(
        f"{name} is not text, nor audio with a header",
        "For an archive, write ark: before its name. For headerless PCM, list it in a wav.scp as "
        "`utt1 sox -t raw -r 16000 -e signed -b 16 -c 1 FILE -t wav - |`.",
    )
