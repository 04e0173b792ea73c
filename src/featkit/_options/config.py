"""Options as Kaldi writes them: in a config file, and on the command line of one of its programs.

A config has one `--name=value` on each line, and `#` starts a comment. A boolean may stand alone,
which means true. Kaldi refuses an option that it does not know, so featkit writes its own
options as comments with a mark. One file then serves both programs:

    --num-mel-bins=80
    # featkit: --seed=3

A command line, such as `add-deltas --delta-order=1`, is the value of `--then`.
"""

import re
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from featkit import _limits as limits
from featkit._errors import DataError, UsageError
from featkit._io.inputs import Inputs, display_name
from featkit._io.permission import ALLOW_COMMANDS_HINT
from featkit._io.specifiers import (
    ASCII_SPACE,
    input_command,
    output_command,
    parse_rspecifier,
    parse_wspecifier,
)
from featkit._io.text import InputProblems, read_lines
from featkit._options.declare import (
    FEATKIT_ONLY_PREFIX,
    OptionError,
    OptionField,
    TextList,
    as_flag,
    format_option_value,
    is_boolean,
    parse_option_value,
    unknown_option_error,
)

_FEATKIT_ONLY = re.compile(r"#\s*featkit:\s*(?=--)")
_SETTING = re.compile(r"--([\w-]+)\s*(?:=(.*))?", re.ASCII)
# A bar that starts a name, as in `ark,scp:x.ark,| cmd`, or ends one, as in `cmd |[0:9]`.
_BAR_AT_EDGE = re.compile(r"(?:^|[:,])\s*\||\|\s*(?:\[|$)")
_IGNORED_BY_PROGRAMS = "verbose", "print_args"  # All Kaldi's programs take them, to no effect here.


class ConfigLine(NamedTuple):
    name: str  # in lower case, with underscores
    value: str | None  # None if there is no equals sign
    place: str  # as in `conf/fbank.conf:3`


class ConfigValues(NamedTuple):
    """The options that a config sets, by name."""

    values: dict[str, Any]  # each in the type of its field
    places: dict[str, str]  # the last line that sets each


def read_config(
    name: str, inputs: Inputs, problems: InputProblems, text: str | None = None
) -> Iterator[ConfigLine]:
    """Split a config into settings. It is read from the file `name`, unless its `text` is given.

    A line that is neither a setting nor a comment is added to `problems`.
    """
    lines: Iterable[tuple[int, str]]
    if text is None:
        # A line may be long, since a step of --then may hold a whole matrix.
        lines = read_lines(name, inputs, longest=limits.RECORD_CHARACTERS)
    else:
        lines = enumerate(text.split("\n"), 1)
    for number, line in lines:
        if prefix := _FEATKIT_ONLY.match(line):
            line = line[prefix.end() :]
        line = line.partition("#")[0].rstrip(ASCII_SPACE)
        if not line:
            continue
        place = f"{display_name(name)}:{number}"
        if setting := _SETTING.fullmatch(line):
            flag, value = setting.groups()
            yield ConfigLine(_option_name(flag), value and value.strip(ASCII_SPACE), place)
        else:
            problems.add(
                f"{place}: expected `--name=value`, but found `{line[:100]}`",
                "Write one option on each line, with two hyphens and an equals sign.",
            )


def interpret_config(
    lines: Iterable[ConfigLine],
    fields: Mapping[str, OptionField],
    report: Callable[[str, str], None],
    *,
    may_run_commands: bool,
    unknown_error: Callable[[str, Collection[str]], OptionError] = unknown_option_error,
) -> ConfigValues:
    """Check the settings of a config against the declared `fields`, and parse their values.

    A later line beats an earlier one, except that the lines of an option that may be repeated add
    up. Each bad line is passed to `report`, as a message that names the line and a hint.
    """
    values: dict[str, Any] = {}
    places: dict[str, str] = {}
    for name, text, place in lines:
        try:
            if name == "config":
                raise UsageError("a config cannot name another", "Give --config twice.")
            if name not in fields:
                raise unknown_error(name, fields)
            if text and not may_run_commands and _names_a_command(name, text):
                raise UsageError(f"{as_flag(name)} names a shell command", ALLOW_COMMANDS_HINT)
            value = _parse_setting(fields[name], text)
        except UsageError as error:
            report(f"{place}: {error.message}", error.hint)
            continue
        is_repeated = name in values and fields[name].type is TextList
        values[name] = values[name] + value if is_repeated else value
        places[name] = place
    return ConfigValues(values, places)


def config_at_rate(config: str, rate: int) -> str:
    """Put the rate that all audio proved to have in place of a config's `auto`."""
    any_rate = f"{FEATKIT_ONLY_PREFIX}--sample-frequency=auto"
    return config.replace(any_rate, f"--sample-frequency={rate}")


def split_words(command_line: str) -> list[str]:
    """Split a command line as a shell would, but expand nothing."""
    has_quoting = re.search(r"""['"\\]""", command_line)
    try:
        # shlex is slow on a line that holds a whole matrix, and such a line has no quotes.
        return shlex.split(command_line) if has_quoting else command_line.split()
    except ValueError as error:
        raise UsageError(f"it cannot be split into words: {str(error).lower()}") from None


def parse_command_line(
    words: Sequence[str],
    fields: Mapping[str, OptionField],
    open_config: Callable[[str], Iterable[ConfigLine]],
) -> tuple[dict[str, Any], list[str]]:
    """Return the options of a Kaldi program's command line, and its other arguments.

    As in Kaldi, a flag beats a `--config` wherever it stands. `open_config` reads such a config,
    and it decides whether that may name shell commands.
    """
    from_configs: dict[str, Any] = {}
    from_flags: dict[str, Any] = {}
    arguments = []
    for word in words:
        if not word.startswith("--"):
            arguments.append(word)
            continue
        flag, equals, text = word[2:].partition("=")
        name = _option_name(flag)
        if name == "config":
            if not equals:
                raise _missing_value_error(name)
            if text:
                lines = [x for x in open_config(text) if x.name not in _IGNORED_BY_PROGRAMS]
                from_configs |= interpret_config(lines, fields, _fail, may_run_commands=True).values
        elif name not in _IGNORED_BY_PROGRAMS:
            if name not in fields:
                raise unknown_option_error(name, fields)
            from_flags[name] = _parse_setting(fields[name], text if equals else None)
    return from_configs | from_flags, arguments


def format_flags(values: Mapping[str, object]) -> list[str]:
    """Write options as the words of a command line, quoted where they need it."""
    return [
        shlex.quote(f"{as_flag(name)}={format_option_value(value)}")
        for name, value in values.items()
    ]


def _option_name(flag: str) -> str:
    """Kaldi ignores the case of a flag, and takes a hyphen for an underscore."""
    return flag.lower().replace("-", "_")


def _parse_setting(field: OptionField, text: str | None) -> object:
    if is_boolean(field) and not text:
        return True
    if text is None:
        raise _missing_value_error(field.name)
    return parse_option_value(field, text)


def _names_a_command(name: str, text: str) -> bool:
    """Whether featkit would run a shell command to read or write what this option names."""
    if name in ("then", "pitch_options"):  # Any word of a command line may name one.
        return "|" in text
    if _BAR_AT_EDGE.search(text):  # An option's name need not tell if it is read or written.
        return True
    if name.startswith("write_"):
        return output_command(parse_wspecifier(text).name) is not None
    return input_command(parse_rspecifier(text).name) is not None


def _missing_value_error(name: str) -> UsageError:
    return UsageError(f"{as_flag(name)} needs a value", f"Write {as_flag(name)}=VALUE.")


def _fail(message: str, hint: str) -> NoReturn:
    raise DataError(message, hint) from None
