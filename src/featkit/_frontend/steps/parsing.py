"""Each of Kaldi's programs that is a step: its options, its argument, and the step that they give.

This one declaration serves --then, a `FrontEnd`, its streams, the datasets and `featkit kaldi`.
The command line, which starts without NumPy, knows their names from `options.STEP_USAGES`.
"""

import contextlib
import functools
import math
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, NoReturn, Protocol

import numpy as np

from featkit import _limits as limits
from featkit._errors import DataError, UsageError, with_location
from featkit._frontend.kinds import PitchOptions
from featkit._frontend.pitch.options import ProcessPitchOptions
from featkit._frontend.pitch.processing import PitchProcessor
from featkit._frontend.steps import rearrange, voicing
from featkit._frontend.steps.base import Step
from featkit._frontend.steps.cmvn_statistics import CmvnNormaliser, ShiftAndScale, skip_cmvn_columns
from featkit._frontend.steps.options import VadOptions, parse_columns, parse_skip_dims
from featkit._frontend.steps.transforms import FrameStacker
from featkit._frontend.steps.voicing import VoicedFrameSelector
from featkit._options import config as command_line
from featkit._options.config import ConfigLine
from featkit._options.declare import OptionError, Options, closest_name, option, option_group
from featkit._rows import Array, Rows

_MOST = 10**6


class StepProgram(Options):
    name: ClassVar[str]
    # A word; a matrix for all or a table of them; a table of vectors; or nothing.
    argument: ClassVar[str] = ""
    changes_energy: ClassVar[bool] = False  # so that compute-vad's thresholds do not fit it
    # Whether --utt2spk is an error when the argument is one matrix. If not, it is ignored there.
    utt2spk_needs_table: ClassVar[bool] = True
    utt2spk = ""

    @property
    def opens_argument(self) -> bool:
        return True

    def step(self, value: Any) -> Step:
        """From the word, from one entry of the table, or from None."""
        raise NotImplementedError


def _speakers() -> str:
    return option("", "Each utterance's speaker, for a table by speaker.")


@option_group
class AddDeltas(StepProgram):
    """Add the slopes of the columns over time, and the slopes of those."""

    name = "add-deltas"
    delta_order: int = option(2, "How many times to take the slope.", low=0, high=20)
    delta_window: int = option(2, "Frames on each side, each time.", low=1, high=999)
    truncate: int = option(0, "First keep only so many columns; 0 for all.", low=0)

    def step(self, value: None) -> Step:
        return rearrange.Deltas(self.delta_order, self.delta_window, self.truncate)


@option_group
class SpliceFeats(StepProgram):
    """Put each frame's neighbours beside it. The end frames are repeated."""

    name = "splice-feats"
    left_context: int = option(4, "Frames before it.", low=0, high=_MOST)
    right_context: int = option(4, "Frames after it.", low=0, high=_MOST)

    def step(self, value: None) -> Step:
        return FrameStacker(self.left_context + 1 + self.right_context, 1, self.left_context, None)


@option_group
class ApplyCmvn(StepProgram):
    """Normalise by STATS: one matrix for all, or a table by utterance or by speaker."""

    name, argument = "apply-cmvn", "STATS"
    changes_energy = True
    utt2spk: str = _speakers()
    norm_means: bool = option(True, "If false, nothing is changed.")
    norm_vars: bool = option(False, "Divide by the standard deviations too.")
    reverse: bool = option(False, "Give normalised features these means and deviations.")
    skip_dims: str = option("", "Columns to leave as they are, such as 13:14:15.", metavar="N:...")

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_skip_dims(self.skip_dims, "--skip-dims")
        if self.norm_vars and not self.norm_means:
            raise UsageError("--norm-vars needs --norm-means")

    @property
    def opens_argument(self) -> bool:
        return self.norm_means

    def step(self, value: Array) -> Step:
        if not self.norm_means:
            return rearrange.IdentityStep()
        statistics = skip_cmvn_columns(value, parse_skip_dims(self.skip_dims, "--skip-dims"))
        return CmvnNormaliser(statistics, variances=self.norm_vars, reverse=self.reverse)


@option_group
class ApplyCmvnSliding(StepProgram):
    """Normalise each frame by a window of the frames before it, or around it."""

    name = "apply-cmvn-sliding"
    changes_energy = True
    cmn_window: int = option(600, "Frames in the window.", low=1, high=10**9)
    center: bool = option(False, "Put the frame in the window's middle, and not at its end.")
    min_cmn_window: int = option(100, "The least window at the start.", low=0, high=10**9)
    norm_vars: bool = option(False, "Divide by the standard deviations too.")
    max_warnings: int = option(5, "", hidden=True)

    def step(self, value: None) -> Step:
        return rearrange.SlidingCmvn(
            self.cmn_window, self.center, self.min_cmn_window, self.norm_vars
        )


@option_group
class TransformFeats(StepProgram):
    """Multiply each frame by MATRIX: one for all, or a table by utterance or by speaker. A column
    more than the frames have is an offset."""

    name, argument = "transform-feats", "MATRIX"
    changes_energy = True
    utt2spk_needs_table = False  # Kaldi's scripts pass it whichever kind of transform they have.
    utt2spk: str = _speakers()

    def step(self, value: Array) -> Step:
        return rearrange.Projection(value)


@option_group
class SubsampleFeats(StepProgram):
    """Keep every nth frame, or repeat each."""

    name = "subsample-feats"
    n: int = option(1, "The step, or below 0 how often to give each frame.", low=-_MOST, high=_MOST)
    offset: int = option(0, "The first frame to keep.", low=0, high=10**9)

    def step(self, value: None) -> Step:
        if not self.n or (self.n < 0 and self.offset):
            raise UsageError("--n cannot be 0, nor below that with --offset")
        return rearrange.Subsampler(max(1, self.n), self.offset, max(1, -self.n))


@option_group
class SelectFeats(StepProgram):
    """Keep these COLUMNS, in this order: such as 0,24-22,3-12."""

    name, argument = "select-feats", "COLUMNS"
    opens_argument = False

    def step(self, value: str) -> Step:
        return rearrange.ColumnSelector(parse_columns(value, "the columns"))


@option_group
class SelectVoicedFrames(StepProgram, VadOptions):
    """Keep the frames that the table VAD has a 1 for. A step that has none decides as compute-vad
    does, by the features as they were before any step."""

    name, argument = "select-voiced-frames", "[VAD]"

    def step(self, value: Array | None) -> Step:
        return voicing.VoicedFrameSelector(self) if value is None else voicing.FrameSelector(value)


@option_group
class ProcessKaldiPitchFeats(StepProgram, ProcessPitchOptions):
    """Turn raw pitch into features: voicing, normalised log pitch and its slope."""

    name = "process-kaldi-pitch-feats"

    def step(self, value: None) -> Step:
        return PitchProcessor(self)


STEP_PROGRAMS: dict[str, type[StepProgram]] = {
    program.name: program for program in StepProgram.__subclasses__()
}


# MERGED: From the text of a step to the step. A matrix for all utterances becomes part of the text, so a
# MERGED: front end's record needs no other file.


class StepTable(Protocol):
    @property
    def names(self) -> tuple[str, str]:
        """Its own and that of its utt2spk, as they hold from any folder."""

    @property
    def is_in_files(self) -> bool: ...

    def owner(self, key: str) -> str:
        """Whose entry an utterance gets."""

    def entry(self, owner: str) -> Array: ...

    def valid_entries(self) -> Iterator[Array]: ...

    def checksum(self) -> str: ...


class StepFileOpener(Protocol):
    """This layer reads none itself."""

    def config(self, name: str) -> Iterable[ConfigLine]: ...

    def table(self, name: str, utt2spk: str) -> StepTable | Array: ...


class _NoFiles:
    def config(self, name: str, utt2spk: str = "") -> NoReturn:
        raise UsageError(f"this call reads no files, such as {name}", "Use featkit.FrontEnd.")

    table = config


NO_FILES: StepFileOpener = _NoFiles()


class ParsedStep(str):
    """A step's text, with only those options that are not the defaults."""

    name: str
    step: Step
    table: StepTable | None = None

    @property
    def changes_energy(self) -> bool:
        return STEP_PROGRAMS[self.name].changes_energy

    @property
    def vad_options(self) -> VadOptions | None:
        """If it decides by itself which frames are voiced."""
        return self.step.options if isinstance(self.step, VoicedFrameSelector) else None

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
        words = [x for x in command_line.split_words(self)[:-1] if not x.startswith("--utt2spk=")]
        return " ".join([*words, self.table.checksum()])

    def __eq__(self, other: object) -> bool:
        return self.record == (other.record if isinstance(other, ParsedStep) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.name if self.table else str(self))


def parse_steps(texts: Iterable[str], files: StepFileOpener = NO_FILES) -> tuple[ParsedStep, ...]:
    links = tuple(x if isinstance(x, ParsedStep) else _parsed(x, files) for x in texts)
    for place, link in enumerate(links):
        moved = [x for x in links[:place] if not x.step.is_counted or x.step.count(9999) != 9999]
        if moved and isinstance(link.step, VoicedFrameSelector):
            cause = f"{link.name} decides by the frames as they were before {moved[0].name}"
            raise OptionError(cause, "Put it before that.", ["then"])
    return links


def _parsed(text: str, files: StepFileOpener) -> ParsedStep:
    with _naming(f"--then '{text if len(text) < 60 else text[:57] + '...'}'", "then"):
        name, *words = command_line.split_words(text)
        if name not in STEP_PROGRAMS:
            close = closest_name(name, STEP_PROGRAMS)
            hint = (
                f"Did you mean {close}?" if close else f"The steps are {', '.join(STEP_PROGRAMS)}."
            )
            raise UsageError(f"there is no step {name}", hint)
        if "|" in words:
            raise UsageError("it is a pipeline", "Give each step its own --then.")
        values, arguments = command_line.parse_command_line(
            words, STEP_PROGRAMS[name].fields(), files.config
        )
        return build_step(STEP_PROGRAMS[name](**values), arguments, files)


@contextlib.contextmanager
def _naming(what: str, option: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise OptionError(f"{what}: {error.message}", error.hint, [option]) from None


def build_step(program: StepProgram, arguments: list[str], files: StepFileOpener) -> ParsedStep:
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
        arguments = [matrix_as_text(found)]
        step = program.step(_value(arguments[0], program, files))
    else:
        if changed and isinstance(program, SelectVoicedFrames):
            raise UsageError(f"{name} has the decisions already", "Drop it, or the options.")
        step, table = _ByKey(program, found, name), found
        arguments = [shlex.quote(found.names[0])]
        changed |= {"utt2spk": found.names[1]} if program.utt2spk else {}
    made = ParsedStep(" ".join([program.name, *command_line.format_flags(changed), *arguments]))
    made.name, made.step, made.table = program.name, step, table
    return made


def _changed(values: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name, field in fields.items() if values[name] != field.default}


def matrix_as_text(matrix: Array) -> str:
    return f"[{';'.join(map(','.join, np.atleast_2d(matrix).astype(str)))}]"


def _value(name: str, program: StepProgram, files: StepFileOpener) -> StepTable | Array:
    if not (name.startswith("[") and name.endswith("]")):
        return files.table(name, program.utt2spk)
    try:
        return np.array([row.split(",") for row in name[1:-1].split(";")], np.float64)
    except ValueError:
        raise UsageError("a matrix is written as [1,2,3;4,5,6]") from None


def _step_of(program: StepProgram, value: Array, where: str) -> Step:
    try:
        return program.step(value)
    except DataError as error:
        raise with_location(error, where[:200]) from None


class _ByKey(Step):
    """The table's first sound entry tells how wide a row gets."""

    def __init__(self, program: StepProgram, table: StepTable, name: str) -> None:
        self._program, self._table, self._name = program, table, name
        self._first, self._rows = self._first_sound()
        self.is_counted = not isinstance(program, SelectVoicedFrames)
        self.needs_whole = "" if self.is_counted else "then"

    def _first_sound(self) -> tuple[Step, int]:
        fault = DataError(f"{self._name} has no entry that can be read")
        for value in self._table.valid_entries():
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


def parse_pitch_options(text: str, files: StepFileOpener = NO_FILES) -> dict[str, Any]:
    """Those of --pitch-options."""
    fields = {k: x for k, x in PitchOptions.fields().items() if k not in ("then", "process")}
    with _naming("the options for pitch", "pitch_options"):
        words = command_line.split_words(text)
        values, arguments = command_line.parse_command_line(words, fields, files.config)
        if arguments:
            raise UsageError(f"'{arguments[0]}' is no option", "Write --name=value.")
    if any(word.startswith("--config=") for word in words):  # What it leaves out is as in Kaldi.
        return {name: fields[name].default for name in ("frame_length", "snip_edges")} | values
    return values
