"""Flags that read as Kaldi's do, made from the option classes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click
from click.shell_completion import CompletionItem

from featkit._io.inputs import Inputs
from featkit._io.permission import ALLOW_COMMANDS_HINT
from featkit._io.processes import ChildProcesses
from featkit._io.text import InputProblems
from featkit._options.config import read_config
from featkit._options.declare import (
    BOOLEANS,
    NumberList,
    OptionField,
    Options,
    TextList,
    as_flag,
    format_option_value,
    is_boolean,
    unknown_option_error,
)

_ALLOWS_COMMANDS = "featkit.allows_commands"
CONFIG_NAMES_TABLES = "featkit.config_names_tables"
# A config that could set these would give itself the right to run code.
_ONLY_TYPED = "allow_commands", "trust_pickle"


def complete_file(_: click.Context, __: click.Parameter, incomplete: str) -> list[CompletionItem]:
    return [CompletionItem(incomplete, type="file")]


class Flag(click.Option):
    """An option that is listed under a heading. The shell offers its `words` as values."""

    def __init__(
        self,
        *names: str,
        heading: str,
        boolean: bool = False,
        words: Sequence[str] = (),
        **settings: Any,
    ) -> None:
        super().__init__(names, **settings)
        self.heading, self.boolean, self._words = heading, boolean, words

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        if self.metavar in ("FILE", "DIR") or self.boolean:  # An argument follows a bare one.
            return complete_file(ctx, self, incomplete)
        return [CompletionItem(word) for word in self._words if word.startswith(incomplete)]

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        record = super().get_help_record(ctx)
        return (f"{self.opts[0]}[=BOOL]", record[1]) if record and self.boolean else record


def flags_of(kind: type[Options]) -> Iterator[Flag]:
    return flags_for(kind.fields(), kind.__doc__ or "", {})


def flags_for(
    fields: Mapping[str, OptionField], heading: str, defaults: Mapping[str, object]
) -> Iterator[Flag]:
    """Values stay text, and None if not given: the job converts them, as it does a config's."""
    for field in fields.values():
        usual = defaults.get(field.name, field.default)
        default = f"  [default: {format_option_value(usual)}]" if usual not in ("", ()) else ""
        yield Flag(
            as_flag(field.name),
            heading=heading,
            multiple=field.type is TextList,
            boolean=is_boolean(field),
            words=field.metadata["choices"],
            metavar=field.metadata["metavar"] or _metavar(field),
            help=field.metadata["help"] + _choices(field) + default,
            hidden=field.metadata["hidden"],
        )


def _metavar(field: OptionField) -> str:
    if field.type is str:
        is_name = field.metadata["choices"] or field.name.endswith("_column")
        return "NAME" if is_name else "DIR" if field.name.endswith("_root") else "FILE"
    return "X" if field.type is float else "X,..." if field.type is NumberList else "N"


def _choices(field: OptionField) -> str:
    choices = field.metadata["choices"]
    return f" One of {', '.join(choices)}." if len(choices) > 2 else ""


def normalise(name: str) -> str:
    return name.lower().replace("_", "-")


class KaldiCommand(click.Command):
    """Names ignore case, `_` equals `-`, and a boolean is bare or has `=true` or `=false`."""

    most_used: Sequence[str] = ()  # The help opens with these, in place of their own headings.

    def __init__(self, *arguments: Any, usage: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self._usage = usage

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", self._usage]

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
        # A config is read before the other flags are, and must know this already.
        ctx.meta[_ALLOWS_COMMANDS] = "--allow-commands=true" in map(normalise, words[:position])
        return super().parse_args(ctx, words)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        first = {name: turn for turn, name in enumerate(self.most_used)}
        for param in sorted(
            self.get_params(ctx), key=lambda x: first.get(x.name or "", len(first))
        ):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                heading = (
                    "Most used" if param.name in first else getattr(param, "heading", "Running")
                )
                sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def config_flag() -> Flag:
    return Flag(
        "--config",
        heading="Running",
        metavar="FILE",
        multiple=True,
        is_eager=True,
        expose_value=False,
        callback=_apply_configs,
        help="Read flags from a Kaldi config.",
    )


def _apply_configs(ctx: click.Context, _: click.Parameter, names: tuple[str, ...]) -> None:
    """Make the options in Kaldi configs the defaults of the other flags."""
    if ctx.resilient_parsing:  # The shell is completing a word.
        return
    known = {param.name or "": param for param in ctx.command.params if isinstance(param, Flag)}
    defaults, problems = dict[str, Any](), InputProblems()
    with ChildProcesses() as commands:
        for config in filter(None, names):
            for name, text, place in read_config(config, Inputs(commands), problems):
                if name not in known or (known[name].multiple and name != "then"):
                    error = unknown_option_error(name, known.keys() - {name})
                    problems.add(f"{place}: {error.message}", error.hint)
                elif name in _ONLY_TYPED:
                    hint = "Remove the line, and give it as a flag."
                    problems.add(f"{place}: a config cannot set {as_flag(name)}", hint)
                elif "|" in (text or "") and not ctx.meta[_ALLOWS_COMMANDS]:
                    problems.add(
                        f"{place}: {as_flag(name)} names a shell command", ALLOW_COMMANDS_HINT
                    )
                elif known[name].multiple:
                    defaults[name] = [*defaults.get(name, ()), text or ""]
                else:
                    defaults[name] = "true" if known[name].boolean and not text else text
    problems.raise_if_any()
    ctx.default_map = defaults
    ctx.meta[CONFIG_NAMES_TABLES] = not defaults.keys().isdisjoint(("then", "cmvn", "weights"))
