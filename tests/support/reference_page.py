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
    helps = {name: click.Context(x, parent, name).get_help() for name, x in cli.commands.items()}
    page, known = INTRODUCTION, helps["fbank"].split("\n\n")
    for name, text in helps.items():
        groups = text.split("\n\n")
        same = [x for x in groups if name != "fbank" and x in known and x[0] != " "]
        own = "\n\n".join(x for x in groups if x not in same)
        page += f"\n## featkit {name}\n\n```\n{own}\n```\n"
        if same:
            page += f"\nAs for fbank: {'; '.join(x.split(':')[0] for x in same)}.\n"
    return page


if __name__ == "__main__":
    PAGE.write_text(render())
