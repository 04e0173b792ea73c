"""From the text of a step to the step. A matrix for all utterances becomes part of the text, so a
front end's record needs no other file."""

import contextlib
import functools
import math
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn, Protocol

import numpy as np

from featkit import _limits as limits
from featkit._errors import DataError, UsageError, located
from featkit._features.cmvn import ShiftAndScale
from featkit._features.kinds import PitchOptions
from featkit._features.steps import Step
from featkit._features.then.options import VadOptions
from featkit._features.then.programs import STEPS, ApplyCmvn, Program, SelectVoicedFrames
from featkit._features.then.voicing import Voiced
from featkit._options import command_line
from featkit._options.config import ConfigLine
from featkit._options.declare import OptionError, nearest
from featkit._rows import Array, Rows


class Table(Protocol):
    @property
    def names(self) -> tuple[str, str]:
        """Its own and that of its utt2spk, as they hold from any folder."""

    @property
    def is_in_files(self) -> bool: ...

    def owner(self, key: str) -> str:
        """Whose entry an utterance gets."""

    def entry(self, owner: str) -> Array: ...

    def sound_entries(self) -> Iterator[Array]: ...

    def checksum(self) -> str: ...


class Files(Protocol):
    """This layer reads none itself."""

    def config(self, name: str) -> Iterable[ConfigLine]: ...

    def table(self, name: str, utt2spk: str) -> Table | Array: ...


class _NoFiles:
    def config(self, name: str, utt2spk: str = "") -> NoReturn:
        raise UsageError(f"this call reads no files, such as {name}", "Use featkit.FrontEnd.")

    table = config


NO_FILES: Files = _NoFiles()


class Link(str):
    """A step's text, with only those options that are not the defaults."""

    name: str
    step: Step
    table: Table | None = None

    @property
    def changes_energy(self) -> bool:
        return STEPS[self.name].changes_energy

    @property
    def vad_options(self) -> VadOptions | None:
        """If it decides by itself which frames are voiced."""
        return self.step.options if isinstance(self.step, Voiced) else None

    def columns(self, count: int) -> int:
        try:
            count = math.prod(self.step.width((count,)))
        except DataError as error:
            raise OptionError(f"{self.name}: {error.message}", error.hint, ["then"]) from None
        if count > limits.COLUMNS:
            raise OptionError(f"{self.name} would give {count} columns", "", ["then"])
        return count

    @property
    def record(self) -> str:
        """It changes if its table does, and not if that is only moved."""
        if not self.table:
            return str(self)
        words = [x for x in command_line.words_of(self)[:-1] if not x.startswith("--utt2spk=")]
        return " ".join([*words, self.table.checksum()])

    def __eq__(self, other: object) -> bool:
        return self.record == (other.record if isinstance(other, Link) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.name if self.table else str(self))


def linked(texts: Iterable[str], files: Files = NO_FILES) -> tuple[Link, ...]:
    links = tuple(x if isinstance(x, Link) else _parsed(x, files) for x in texts)
    for place, link in enumerate(links):
        moved = [x for x in links[:place] if not x.step.is_counted or x.step.count(9999) != 9999]
        if moved and isinstance(link.step, Voiced):
            cause = f"{link.name} decides by the frames as they were before {moved[0].name}"
            raise OptionError(cause, "Put it before that.", ["then"])
    return links


def _parsed(text: str, files: Files) -> Link:
    with _naming(f"--then '{text if len(text) < 60 else text[:57] + '...'}'", "then"):
        name, *words = command_line.words_of(text)
        if name not in STEPS:
            close = nearest(name, STEPS)
            hint = f"Did you mean {close}?" if close else f"The steps are {', '.join(STEPS)}."
            raise UsageError(f"there is no step {name}", hint)
        if "|" in words:
            raise UsageError("it is a pipeline", "Give each step its own --then.")
        values, arguments = command_line.parse(words, STEPS[name].fields(), files.config)
        return link(STEPS[name](**values), arguments, files)


@contextlib.contextmanager
def _naming(what: str, option: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise OptionError(f"{what}: {error.message}", error.hint, [option]) from None


def link(program: Program, arguments: list[str], files: Files) -> Link:
    least = bool(program.argument) and not program.argument.startswith("[")
    if not least <= len(arguments) <= bool(program.argument):
        hint = "Write options as --name=value, and name no input or output."
        raise UsageError(f"it takes {program.argument or 'no argument'}, not {arguments}", hint)
    changed, table = _changed(vars(program), program.fields()), None
    if not (arguments and program.opens_argument):
        step, arguments = program.step(next(iter(arguments), None)), [*map(shlex.quote, arguments)]
    elif isinstance(found := _value(name := arguments[0], program, files), np.ndarray):
        is_misplaced = changed.pop("utt2spk", "") and program.utt2spk_needs_table
        if is_misplaced or isinstance(program, SelectVoicedFrames):
            hint = "Drop --utt2spk." if program.utt2spk else "Name an archive or an scp."
            raise UsageError(f"{name} is one array, and no table", hint)
        if isinstance(found, ShiftAndScale) and isinstance(program, ApplyCmvn):
            program, changed = replace(program, norm_vars=True), changed | {"norm_vars": True}
        _step_of(program, found, name)  # It is checked, and then read from its text as it will be.
        arguments = [written_out(found)]
        step = program.step(_value(arguments[0], program, files))
    else:
        if changed and isinstance(program, SelectVoicedFrames):
            raise UsageError(f"{name} has the decisions already", "Drop it, or the options.")
        step, table = _ByKey(program, found, name), found
        arguments = [shlex.quote(found.names[0])]
        changed |= {"utt2spk": found.names[1]} if program.utt2spk else {}
    made = Link(" ".join([program.name, *command_line.spelled(changed), *arguments]))
    made.name, made.step, made.table = program.name, step, table
    return made


def _changed(values: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name, field in fields.items() if values[name] != field.default}


def written_out(matrix: Array) -> str:
    return f"[{';'.join(map(','.join, np.atleast_2d(matrix).astype(str)))}]"


def _value(name: str, program: Program, files: Files) -> Table | Array:
    if not (name.startswith("[") and name.endswith("]")):
        return files.table(name, program.utt2spk)
    try:
        return np.array([row.split(",") for row in name[1:-1].split(";")], np.float64)
    except ValueError:
        raise UsageError("a matrix is written as [1,2,3;4,5,6]") from None


def _step_of(program: Program, value: Array, where: str) -> Step:
    try:
        return program.step(value)
    except DataError as error:
        raise located(error, where[:200]) from None


class _ByKey(Step):
    """The table's first sound entry tells how wide a row gets."""

    def __init__(self, program: Program, table: Table, name: str) -> None:
        self._program, self._table, self._name = program, table, name
        self._first, self._rows = self._first_sound()
        self.is_counted = not isinstance(program, SelectVoicedFrames)
        self.needs_whole = "" if self.is_counted else "then"

    def _first_sound(self) -> tuple[Step, int]:
        fault = DataError(f"{self._name} has no entry that can be read")
        for value in self._table.sound_entries():
            try:
                return _step_of(self._program, value, self._name), len(value)
            except DataError as error:
                fault = error
        raise fault

    def width(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self._first.width(shape)

    @functools.cached_property
    def _of_owner(self) -> Callable[[str], Step]:
        @functools.lru_cache(maxsize=4096 if self._program.utt2spk else 0)
        def of_owner(owner: str) -> Step:
            value, where = self._table.entry(owner), f"{self._name}: {owner}"
            if self.is_counted and len(value) != self._rows:
                raise DataError(f"{where}: its rows are not as many as in the first entry")
            return _step_of(self._program, value, where)

        return of_owner

    def of(self, key: str, features: Array | Rows) -> Step:
        if not key:
            raise UsageError(f"{self._name} is a table by key", "Pass the utterance's key=.")
        return self._of_owner(self._table.owner(key))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_of_owner"}


def pitch_values(text: str, files: Files = NO_FILES) -> dict[str, Any]:
    """Those of --pitch-options."""
    fields = {k: x for k, x in PitchOptions.fields().items() if k not in ("then", "process")}
    with _naming("the options for pitch", "pitch_options"):
        words = command_line.words_of(text)
        values, arguments = command_line.parse(words, fields, files.config)
        if arguments:
            raise UsageError(f"'{arguments[0]}' is no option", "Write --name=value.")
    if any(word.startswith("--config=") for word in words):  # What it leaves out is as in Kaldi.
        return {name: fields[name].default for name in ("frame_length", "snip_edges")} | values
    return values
