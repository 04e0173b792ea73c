"""The command line of one of Kaldi's programs, where it is itself the value of an option."""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from featkit._errors import DataError, UsageError
from featkit._options.config import ConfigLine
from featkit._options.declare import Option, convert, flag, is_boolean, spell, unknown_option

ReadConfig = Callable[[str], Iterable[ConfigLine]]

_OF_ANY_PROGRAM = "verbose", "print_args"  # They change no result.


def words_of(text: str) -> list[str]:
    """As a shell splits them, but nothing is expanded."""
    try:
        return shlex.split(text) if re.search(r"""['"\\]""", text) else text.split()
    except ValueError as error:
        raise UsageError(f"it cannot be split into words: {str(error).lower()}") from None


def parse(
    words: Sequence[str], fields: Mapping[str, Option], read_config: ReadConfig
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


def _setting(name: str, text: str | None, fields: Mapping[str, Option]) -> dict[str, Any]:
    if name in _OF_ANY_PROGRAM:
        return {}
    if name not in fields and name != "config":
        raise unknown_option(name, fields)
    if name in fields and is_boolean(fields[name]):
        text = text or "true"
    if text is None or name == "config":
        raise UsageError(f"{flag(name)} needs a value", f"Write {flag(name)}=VALUE.")
    return {name: convert(fields[name], text)}


def spelled(values: Mapping[str, object]) -> list[str]:
    return [shlex.quote(f"{flag(name)}={spell(value)}") for name, value in values.items()]
