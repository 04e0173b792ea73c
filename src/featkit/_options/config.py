"""Kaldi's config files: one `--name=value` a line, and `#` comments."""

import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from featkit import _limits as limits
from featkit._errors import DataError, UsageError
from featkit._io.inputs import Inputs, display_name
from featkit._io.specifiers import ASCII_SPACE
from featkit._io.text import InputProblems, read_lines
from featkit._options.declare import (
    OptionField,
    as_flag,
    format_option_value,
    is_boolean,
    parse_option_value,
    unknown_option_error,
)

# Marks an option that Kaldi lacks. To Kaldi the line is a comment.
FEATKIT_ONLY_PREFIX = "# featkit: "

_FEATKIT_ONLY = re.compile(r"#\s*featkit:\s*(?=--)")
_SETTING = re.compile(r"--([\w-]+)\s*(?:=(.*))?", re.ASCII)


class ConfigLine(NamedTuple):
    name: str  # in lower case, with underscores
    value: str | None  # None for a bare option
    place: str


def read_config(
    name: str, inputs: Inputs, problems: InputProblems, text: str | None = None
) -> Iterator[ConfigLine]:
    """From the file, unless its `text` is at hand."""
    for number, line in (
        read_lines(name, inputs, longest=limits.RECORD_CHARACTERS)  # A step may hold a matrix.
        if text is None
        else enumerate(text.split("\n"), 1)
    ):
        place = f"{display_name(name)}:{number}"
        if ours := _FEATKIT_ONLY.match(line):
            line = line[ours.end() :]
        if not (line := line.partition("#")[0].rstrip(ASCII_SPACE)):
            continue
        if match := _SETTING.fullmatch(line):
            value = match[2] and match[2].strip(ASCII_SPACE)
            yield ConfigLine(match[1].lower().replace("-", "_"), value, place)
        else:
            problems.add(
                f"{place}: expected `--name=value`, but found `{line[:100]}`",
                "Write one option on each line, with two hyphens and an equals sign.",
            )


def config_at_rate(config: str, rate: int) -> str:
    """A printed config that takes each file's own rate, once all audio has proved to have one."""
    return config.replace(
        f"{FEATKIT_ONLY_PREFIX}--sample-frequency=auto", f"--sample-frequency={rate}"
    )


# MERGED: The command line of one of Kaldi's programs, where it is itself the value of an option.


ReadConfig = Callable[[str], Iterable[ConfigLine]]

_OF_ANY_PROGRAM = "verbose", "print_args"  # They change no result.


def split_words(text: str) -> list[str]:
    """As a shell splits them, but nothing is expanded."""
    try:
        return shlex.split(text) if re.search(r"""['"\\]""", text) else text.split()
    except ValueError as error:
        raise UsageError(f"it cannot be split into words: {str(error).lower()}") from None


def parse_command_line(
    words: Sequence[str], fields: Mapping[str, OptionField], read_config: ReadConfig
) -> tuple[dict[str, Any], list[str]]:
    """The options, which beat those of any --config, and the arguments."""
    from_configs, given, arguments = dict[str, Any](), dict[str, Any](), []
    for word in words:
        name, equals, text = word.partition("=")
        name = name[2:].lower().replace("-", "_")
        if not word.startswith("--"):
            arguments.append(word)
        elif name != "config" or not equals:
            given |= _setting(name, text if equals else None, fields)
        elif text:
            for line in read_config(text):
                try:
                    from_configs |= _setting(line.name, line.value, fields)
                except UsageError as error:
                    raise DataError(f"{line.place}: {error.message}", error.hint) from None
    return from_configs | given, arguments


def _setting(name: str, text: str | None, fields: Mapping[str, OptionField]) -> dict[str, Any]:
    if name in _OF_ANY_PROGRAM:
        return {}
    if name not in fields and name != "config":
        raise unknown_option_error(name, fields)
    if name in fields and is_boolean(fields[name]):
        text = text or "true"
    if text is None or name == "config":
        raise UsageError(f"{as_flag(name)} needs a value", f"Write {as_flag(name)}=VALUE.")
    return {name: parse_option_value(fields[name], text)}


def format_flags(values: Mapping[str, object]) -> list[str]:
    return [
        shlex.quote(f"{as_flag(name)}={format_option_value(value)}")
        for name, value in values.items()
    ]
