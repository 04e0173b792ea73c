"""Flags that read as Kaldi's do, made from the option classes."""

import os
from collections.abc import Iterator
from typing import Any

import click

from featkit.corpus.declare import BOOLEANS, Option, Options, flag, spell


class Flag(click.Option):
    """An option that is listed under a heading."""

    def __init__(self, *names: str, heading: str, boolean: bool = False, **settings: Any) -> None:
        super().__init__(names, **settings)
        self.heading, self.boolean = heading, boolean

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        record = super().get_help_record(ctx)
        return (f"{self.opts[0]}[=BOOL]", record[1]) if record and self.boolean else record


def flags_of(kind: type[Options]) -> Iterator[Flag]:
    """Values stay text, and None if not given: the job converts them, as it does a config's."""
    for field in kind.fields().values():
        default = f"  [default: {spell(field.default)}]" if field.default != "" else ""
        yield Flag(
            flag(field.name),
            heading=kind.__doc__ or "",
            boolean=field.type is bool,
            metavar=_metavar(field),
            help=field.metadata["help"] + _choices(field) + default,
            hidden=field.metadata["hidden"],
        )


def _metavar(field: Option) -> str:
    if field.type is str:
        return "NAME" if field.metadata["choices"] else "FILE"
    return "X" if field.type is float else "N"


def _choices(field: Option) -> str:
    choices = field.metadata["choices"]
    return f" One of {', '.join(choices)}." if len(choices) > 2 else ""


def normalise(name: str) -> str:
    return name.lower().replace("_", "-")


class KaldiCommand(click.Command):
    """Names ignore case, `_` equals `-`, and a boolean is bare or has `=true` or `=false`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.token_normalize_func = normalise
        flags = {param.opts[0]: param for param in self.params if isinstance(param, Flag)}
        words, position = list(args), 0
        while position < len(words) and words[position] != "--":
            name, equals, value = words[position].partition("=")
            param = flags.get(normalise(name))
            if param and param.boolean and not value:
                following = words[position + 1] if position + 1 < len(words) else ""
                if following.lower() in BOOLEANS and not os.path.exists(following):
                    raise click.UsageError(f"write {name}={following}, with an equals sign", ctx)
                words[position] = f"{name}=true"
            elif param and not param.is_flag and not equals:
                position += 1
            position += 1
        return super().parse_args(ctx, words)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                sections.setdefault(getattr(param, "heading", "Running"), []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)
