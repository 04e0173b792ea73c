"""From the text of a --then, such as "add-deltas --delta-order=1", to its step.

The text is rewritten in a standard form, which is what configs and records hold. One matrix for
all utterances is written into that text, so the record of a front end needs no other file. A table
with an entry for each utterance or speaker stays a file, and is known by its checksum.
"""

import functools
import importlib
import math
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, Protocol

import numpy as np

from featkit import _limits as limits
from featkit._errors import DataError, UsageError, with_location
from featkit._frontend.steps.base import Step, StepProgram
from featkit._frontend.steps.options import STEP_MODULES, VadOptions
from featkit._frontend.steps.voicing import VoicedFrameSelector
from featkit._options.config import ConfigLine, format_flags, parse_command_line, split_words
from featkit._options.declare import OptionError, closest_name
from featkit._rows import Array, Rows


def _load_programs() -> dict[str, type[StepProgram]]:
    for module in STEP_MODULES.values():
        importlib.import_module(f"featkit._frontend.{module}")
    defined = {program.name: program for program in StepProgram.__subclasses__()}
    names = [usage.split()[0] for usage in STEP_MODULES]
    return {name: defined[name] for name in names}


# The steps of --then by name, in the order of `STEP_MODULES`.
STEP_PROGRAMS = _load_programs()


class StepTable(Protocol):
    """A table that a step names, with an entry for each utterance or for each speaker."""

    @property
    def names(self) -> tuple[str, str]:
        """The names of the table and of its utt2spk, or "", in a form that holds in any folder."""

    @property
    def is_in_files(self) -> bool:
        """Whether it can be opened again later, unlike a pipe."""

    def owner(self, key: str) -> str:
        """The key of the entry that this utterance gets: its own key, or its speaker."""

    def entry(self, owner: str) -> Array: ...

    def valid_entries(self) -> Iterator[Array]:
        """The entries that can be read, in order."""

    def checksum(self) -> str:
        """A hash of the entries and of the speakers."""


class StepFileOpener(Protocol):
    """Opens the files that a step names. `files.StepFiles` does, and `NO_FILES` refuses."""

    def config(self, name: str) -> Iterable[ConfigLine]: ...

    def table(self, name: str, utt2spk: str) -> StepTable | Array: ...


class _NoFiles:
    def config(self, name: str) -> NoReturn:
        raise UsageError(f"this call reads no files, such as {name}", "Use featkit.FrontEnd.")

    def table(self, name: str, utt2spk: str) -> NoReturn:
        self.config(name)


NO_FILES: StepFileOpener = _NoFiles()


class ParsedStep(str):
    """The standard text of a step, which carries the step itself.

    The text has only the options that differ from their defaults. Being a string, it can be a
    value of the option `then`, and is printed in a config as any other.
    """

    name: str  # of the program
    step: Step
    table: StepTable | None = None

    @property
    def vad_options(self) -> VadOptions | None:
        """The step's thresholds, if it decides by itself which frames are voiced."""
        return self.step.options if isinstance(self.step, VoicedFrameSelector) else None

    def columns(self, count: int) -> int:
        """The columns that the step makes of `count`. Raises OptionError if they do not fit."""
        try:
            count = math.prod(self.step.row_shape((count,)))
        except DataError as error:
            raise OptionError(f"{self.name}: {error.message}", error.hint, ["then"]) from None
        if count > limits.COLUMNS:
            raise OptionError(f"{self.name} would give {count} columns", "", ["then"])
        return count

    @property
    def record(self) -> str:
        """The text with a checksum in place of its table's names, so that a table may move."""
        if not self.table:
            return str(self)
        *words, _table_name = split_words(self)
        words = [word for word in words if not word.startswith("--utt2spk=")]
        return " ".join([*words, self.table.checksum()])

    def __eq__(self, other: object) -> bool:
        return self.record == (other.record if isinstance(other, ParsedStep) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.name if self.table else str(self))  # A checksum would read the table.


def parse_steps(texts: Iterable[str], files: StepFileOpener = NO_FILES) -> tuple[ParsedStep, ...]:
    """Parse the values of --then. Any that are parsed already stay as they are."""
    steps = tuple(x if isinstance(x, ParsedStep) else _parse_step(x, files) for x in texts)
    reframer = None  # the first step that changes the number of frames
    for parsed in steps:
        if reframer and parsed.vad_options:
            cause = f"{parsed.name} decides by the frames as they were before {reframer.name}"
            raise OptionError(cause, "Put it before that.", ["then"])
        if not reframer and _changes_frame_count(parsed.step):
            reframer = parsed
    return steps


def _changes_frame_count(step: Step) -> bool:
    any_count = 9999
    return not step.is_counted or step.count(any_count) != any_count


def _parse_step(text: str, files: StepFileOpener) -> ParsedStep:
    try:
        name, *words = split_words(text)
        if name not in STEP_PROGRAMS:
            hint = f"The steps are {', '.join(STEP_PROGRAMS)}."
            if closest := closest_name(name, STEP_PROGRAMS):
                hint = f"Did you mean {closest}?"
            raise UsageError(f"there is no step {name}", hint)
        if "|" in words:
            raise UsageError("it is a pipeline", "Give each step its own --then.")
        program_type = STEP_PROGRAMS[name]
        values, arguments = parse_command_line(words, program_type.fields(), files.config)
        return build_step(program_type(**values), arguments, files)
    except UsageError as error:
        shown = text if len(text) < 60 else text[:57] + "..."
        raise OptionError(f"--then '{shown}': {error.message}", error.hint, ["then"]) from None


def build_step(program: StepProgram, arguments: list[str], files: StepFileOpener) -> ParsedStep:
    """Make the step of a program whose options are parsed, and open any file that it names."""
    most = 1 if program.argument else 0
    fewest = 0 if program.argument.startswith("[") else most
    if not fewest <= len(arguments) <= most:
        hint = "Write options as --name=value, and name no input or output."
        raise UsageError(f"it takes {program.argument or 'no argument'}, not {arguments}", hint)
    if not arguments:
        return _assemble(program, _changed_options(program), [], program.step(None))
    (word,) = arguments
    if not program.opens_argument:
        step = program.step(word)
        return _assemble(program, _changed_options(program), [shlex.quote(word)], step)
    is_literal = word.startswith("[") and word.endswith("]")
    opened = _matrix_from_text(word) if is_literal else files.table(word, program.utt2spk)
    if isinstance(opened, np.ndarray):
        return _step_with_matrix(program, opened, word)
    return _step_with_table(program, opened, word)


def _step_with_matrix(program: StepProgram, matrix: Array, name: str) -> ParsedStep:
    if program.argument_is_vad or (program.utt2spk and program.utt2spk_needs_table):
        hint = "Drop --utt2spk." if program.utt2spk else "Name an archive or an scp."
        raise UsageError(f"{name} is one array, and no table", hint)
    options = _changed_options(program)
    program = program.for_matrix(matrix)
    options |= _changed_options(program)  # Implied options come after those that were given.
    options.pop("utt2spk", None)
    # The matrix is checked under its own name. The step is then made from the text, so that it
    # is the very step that a stored config will give.
    _step_for_entry(program, matrix, name)
    text = matrix_as_text(matrix)
    return _assemble(program, options, [text], program.step(_matrix_from_text(text)))


def _step_with_table(program: StepProgram, table: StepTable, name: str) -> ParsedStep:
    options = _changed_options(program)
    if program.argument_is_vad and options:
        raise UsageError(f"{name} has the decisions already", "Drop it, or the options.")
    step = _StepByKey(program, table, name)
    table_name, utt2spk_name = table.names
    if program.utt2spk:
        options["utt2spk"] = utt2spk_name
    parsed = _assemble(program, options, [shlex.quote(table_name)], step)
    parsed.table = table
    return parsed


def _changed_options(program: StepProgram) -> dict[str, object]:
    values = vars(program)
    return {name: values[name] for name, x in program.fields().items() if values[name] != x.default}


def _assemble(
    program: StepProgram, options: dict[str, object], arguments: list[str], step: Step
) -> ParsedStep:
    parsed = ParsedStep(" ".join([program.name, *format_flags(options), *arguments]))
    parsed.name = program.name
    parsed.step = step
    return parsed


def matrix_as_text(matrix: Array) -> str:
    """A matrix as one word with all its digits, such as [1.0,2.0;3.0,4.0]."""
    rows = np.atleast_2d(matrix).astype(str)
    return "[" + ";".join(",".join(row) for row in rows) + "]"


def _matrix_from_text(text: str) -> Array:
    try:
        return np.array([row.split(",") for row in text[1:-1].split(";")], np.float64)
    except ValueError:
        raise UsageError("a matrix is written as [1,2,3;4,5,6]") from None


def _step_for_entry(program: StepProgram, entry: Array, location: str) -> Step:
    try:
        return program.step(entry)
    except DataError as error:
        raise with_location(error, location[:200]) from None


class _StepByKey(Step):
    """A step whose argument is a table: `for_utterance` makes the real step from an entry.

    The first entry that makes a valid step stands for all in saying how wide a row gets.
    """

    def __init__(self, program: StepProgram, table: StepTable, name: str) -> None:
        self._program = program
        self._table = table
        self._name = name
        self._first_step, self._first_entry_rows = self._find_first_valid()
        if program.argument_is_vad:
            self.is_counted = False
            self.non_streaming_option = "then"

    def _find_first_valid(self) -> tuple[Step, int]:
        last_error = DataError(f"{self._name} has no entry that can be read")
        for entry in self._table.valid_entries():
            try:
                return _step_for_entry(self._program, entry, self._name), len(entry)
            except DataError as error:
                last_error = error
        raise last_error

    def row_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self._first_step.row_shape(shape)

    def for_utterance(self, key: str, features: Array | Rows) -> Step:
        if not key:
            raise UsageError(f"{self._name} is a table by key", "Pass the utterance's key=.")
        return self._cached_step_for(self._table.owner(key))

    def _step_for(self, owner: str) -> Step:
        entry = self._table.entry(owner)
        location = f"{self._name}: {owner}"
        if self.is_counted and len(entry) != self._first_entry_rows:
            raise DataError(f"{location}: its rows are not as many as in the first entry")
        return _step_for_entry(self._program, entry, location)

    @functools.cached_property
    def _cached_step_for(self) -> Callable[[str], Step]:
        """A speaker's step is needed again and again, and an utterance's only once."""
        return functools.lru_cache(maxsize=4096 if self._program.utt2spk else 0)(self._step_for)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cached_step_for"}
