"""Kaldi's config files: one `--name=value` a line, and `#` comments."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from featkit import _limits as limits
from featkit._streams.inputs import Inputs, display_name
from featkit._streams.lines import Problems, read_lines
from featkit._streams.names import SPACE

# Marks an option that Kaldi lacks. To Kaldi the line is a comment.
OURS = "# featkit: "

_OURS = re.compile(r"#\s*featkit:\s*(?=--)")
_SETTING = re.compile(r"--([\w-]+)\s*(?:=(.*))?", re.ASCII)


class ConfigLine(NamedTuple):
    name: str  # in lower case, with underscores
    value: str | None  # None for a bare option
    place: str


def read_config(
    name: str, inputs: Inputs, problems: Problems, text: str | None = None
) -> Iterator[ConfigLine]:
    """From the file, unless its `text` is at hand."""
    for number, line in (
        read_lines(name, inputs, longest=limits.RECORD_CHARACTERS)  # A step may hold a matrix.
        if text is None
        else enumerate(text.split("\n"), 1)
    ):
        place = f"{display_name(name)}:{number}"
        if ours := _OURS.match(line):
            line = line[ours.end() :]
        if not (line := line.partition("#")[0].rstrip(SPACE)):
            continue
        if match := _SETTING.fullmatch(line):
            value = match[2] and match[2].strip(SPACE)
            yield ConfigLine(match[1].lower().replace("-", "_"), value, place)
        else:
            problems.add(
                f"{place}: expected `--name=value`, but found `{line[:100]}`",
                "Write one option on each line, with two hyphens and an equals sign.",
            )


def at_rate(config: str, rate: int) -> str:
    """A printed config that takes each file's own rate, once all audio has proved to have one."""
    return config.replace(f"{OURS}--sample-frequency=auto", f"--sample-frequency={rate}")
