"""docs/commands.md, from the commands' own help. `make docs` runs this."""

import click

from featkit._cli.main import cli
from tests.support.files import ROOT

PAGE = ROOT / "docs/commands.md"
INTRODUCTION = """# Commands

This page is the output of `--help`. `make docs` writes it.

Data goes to standard output. Progress, warnings and the closing summary go to standard error.

| exit status | meaning |
|---|---|
| 0 | complete |
| 1 | bad data, or a failed job |
| 2 | bad usage |
| 130, 143, 129 | stopped by Ctrl-C, SIGTERM or SIGHUP |
| 141 | standard output was closed |
"""


def render():
    parent = click.Context(cli, info_name="featkit", terminal_width=100)
    sections = [
        f"\n## featkit {name}\n\n```\n{click.Context(command, parent, name).get_help()}\n```\n"
        for name, command in cli.commands.items()
    ]
    return INTRODUCTION + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(render())
