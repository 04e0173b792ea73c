"""Makes click read a command line as Kaldi's programs do.

Names ignore case, and `_` equals `-`. A boolean is bare, or has `=true` or `=false`. `--config`
names a file with more flags. Most flags are not written by hand: `flags_of` makes them from an
option class, which gives their names, defaults and help.
"""

import functools
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import click
from click.shell_completion import CompletionItem

from featkit._io.inputs import Inputs
from featkit._io.processes import ChildProcesses
from featkit._io.text import InputProblems
from featkit._jit.startup import import_numpy
from featkit._options.config import interpret_config, read_config
from featkit._options.declare import (
    BOOLEANS,
    NumberList,
    OptionError,
    OptionField,
    Options,
    TextList,
    as_flag,
    format_option_value,
    is_boolean,
    option,
    unknown_option_error,
)

# Keys in the `meta` of click's context.
_ALLOWS_COMMANDS = "featkit.allows_commands"
_CONFIG_NAMES_TABLES = "featkit.config_names_tables"

# A config that could set these options would give itself the right to run code.
_FORBIDDEN_IN_CONFIGS = "allow_commands", "trust_pickle"
# These options name tables, and the lines of an scp may be shell commands.
_OPTIONS_THAT_NAME_TABLES = "then", "cmvn", "weights"


class Flag(click.Option):
    """An option that the help lists under a `heading`. The shell offers its `words` as values.

    A `boolean` flag is unlike click's `is_flag`: it may have a value, as in `--binary=false`.
    """

    def __init__(
        self,
        name: str,
        *,
        heading: str,
        boolean: bool = False,
        words: Sequence[str] = (),
        field: OptionField | None = None,
        **settings: Any,
    ) -> None:
        super().__init__([name], **settings)
        self.heading = heading
        self.boolean = boolean
        self._words = words
        self._field = field

    def as_field(self) -> OptionField:
        """The option that the flag was made from, or for one written by hand, one of its type."""
        if self._field:
            return self._field
        value_type = {click.BOOL: bool, click.INT: int, click.FLOAT: float}.get(self.type, str)
        field: OptionField = option(value_type(), self.help or "")
        field.name, field.type = self.name or "", value_type
        return field

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        # The word after a bare boolean is one of the command's arguments, and so a file too.
        if self.metavar in ("FILE", "DIR") or self.boolean:
            return complete_file(ctx, self, incomplete)
        return [CompletionItem(word) for word in self._words if word.startswith(incomplete)]

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        record = super().get_help_record(ctx)
        if record and self.boolean:
            _, help_text = record
            return f"{self.opts[0]}[=BOOL]", help_text
        return record


def complete_file(_: click.Context, __: click.Parameter, incomplete: str) -> list[CompletionItem]:
    """Leave it to the shell to complete a file's name."""
    return [CompletionItem(incomplete, type="file")]


class KaldiCommand(click.Command):
    """A command with Kaldi's syntax, whose help groups the flags under their headings.

    `usage` shows the arguments, as in "IN OUT [OUT_SCP]". The help opens with the `most_used`
    flags. `make_params` is called only for the command that runs, since making the flags of all
    commands would slow every start.
    """

    def __init__(
        self,
        name: str,
        *,
        usage: str,
        make_params: Callable[[], list[click.Parameter]],
        most_used: Sequence[str] = (),
        **settings: Any,
    ) -> None:
        super().__init__(name, **settings)
        del self.params  # click has set an empty list, which would hide the property below.
        self._usage = usage
        self._make_params = make_params
        self._most_used = most_used

    @functools.cached_property
    def params(self) -> list[click.Parameter]:  # type: ignore[override]
        return self._make_params()

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.token_normalize_func = _normalise
        end_of_flags, words = self._with_boolean_values(ctx, args)
        # click reads a config before the other flags, and the config's reader needs this one.
        ctx.meta[_ALLOWS_COMMANDS] = "--allow-commands=true" in map(
            _normalise, words[:end_of_flags]
        )
        return super().parse_args(ctx, words)

    def _with_boolean_values(self, ctx: click.Context, args: list[str]) -> tuple[int, list[str]]:
        """Return where the flags end, and the words with `=true` added to each bare boolean."""
        flags = {param.opts[0]: param for param in self.params if isinstance(param, Flag)}
        words = list(args)
        position = 0
        while position < len(words) and words[position] != "--":
            name, equals, value = words[position].partition("=")
            flag = flags.get(_normalise(name))
            if flag and flag.boolean and not value:
                next_word = words[position + 1] if position + 1 < len(words) else ""
                if next_word.lower() in BOOLEANS and not os.path.exists(next_word):
                    raise click.UsageError(f"write {name}={next_word}, with an equals sign", ctx)
                words[position] = f"{name}=true"
            elif flag and not flag.is_flag and not equals:
                position += 1  # The next word is this flag's value, whatever it looks like.
            position += 1
        return position, words

    def invoke(self, ctx: click.Context) -> Any:
        import_numpy()  # First, since any other import of NumPy would start OpenBLAS's threads.
        return super().invoke(ctx)

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", self._usage]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rank = {name: position for position, name in enumerate(self._most_used)}
        params = sorted(self.get_params(ctx), key=lambda x: rank.get(x.name or "", len(rank)))
        sections: dict[str, list[tuple[str, str]]] = {}
        for param in params:
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                heading = param.heading if isinstance(param, Flag) else "Running"
                heading = "Most used" if param.name in rank else heading
                sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records)


def _normalise(name: str) -> str:
    return name.lower().replace("_", "-")


def flags_of(group: type[Options]) -> Iterator[Flag]:
    """Make a flag of each option in a class. The docstring of the class is their heading."""
    return flags_of_fields(group.fields(), heading=group.__doc__ or "", defaults={})


def flags_of_fields(
    fields: Mapping[str, OptionField], *, heading: str, defaults: Mapping[str, object]
) -> Iterator[Flag]:
    """Make a flag of each field. The help shows `defaults` in place of the fields' own.

    A flag's value stays text, or None if it is not given. The job parses and checks it, as it does
    a value from a config.
    """
    for field in fields.values():
        yield Flag(
            as_flag(field.name),
            heading=heading,
            field=field,
            multiple=field.type is TextList,
            boolean=is_boolean(field),
            words=field.metadata["choices"],
            metavar=field.metadata["metavar"] or _guess_metavar(field),
            help=_help_of(field, defaults.get(field.name, field.default)),
            hidden=field.metadata["hidden"],
        )


def _guess_metavar(field: OptionField) -> str:
    """The word that stands for the value in the help."""
    if field.type is float:
        return "X"
    if field.type is NumberList:
        return "X,..."
    if field.type is not str:
        return "N"
    if field.metadata["choices"] or field.name.endswith("_column"):
        return "NAME"
    return "DIR" if field.name.endswith("_root") else "FILE"


def _help_of(field: OptionField, default: object) -> str:
    text: str = field.metadata["help"]
    choices = field.metadata["choices"]
    if len(choices) > 2:  # The option's own help names one or two.
        text += f" One of {', '.join(choices)}."
    if default not in ("", ()):
        text += f"  [default: {format_option_value(default)}]"
    return text


def config_of_flags() -> Flag:
    """A `--config` whose lines become the defaults of the command's other flags.

    The commands that take a front end have another `--config`, which they hand to the resolver.
    """
    return Flag(
        "--config",
        heading="Running",
        metavar="FILE",
        multiple=True,
        is_eager=True,
        expose_value=False,
        callback=_set_defaults_from_configs,
        help="Read flags from a Kaldi config.",
    )


def config_names_tables() -> bool:
    """Whether a config of the running command has named a table for it to read."""
    return bool(click.get_current_context().meta.get(_CONFIG_NAMES_TABLES))


def _set_defaults_from_configs(
    ctx: click.Context, _: click.Parameter, configs: tuple[str, ...]
) -> None:
    if ctx.resilient_parsing:  # The shell is completing a word.
        return
    fields = {
        flag.name: flag.as_field()
        for flag in ctx.command.params
        if isinstance(flag, Flag) and flag.name and flag.name not in _FORBIDDEN_IN_CONFIGS
        if flag.name == "then" or not flag.multiple
    }
    problems = InputProblems()
    with ChildProcesses() as children:
        lines = (
            line
            for config in filter(None, configs)
            for line in read_config(config, Inputs(children), problems)
        )
        values = interpret_config(
            lines,
            fields,
            problems.add,
            may_run_commands=ctx.meta[_ALLOWS_COMMANDS],
            unknown_error=_not_for_configs_error,
        ).values
    problems.raise_if_any()
    # click takes a default as it takes a flag's value: as text, or a list of texts.
    defaults = {
        name: value if fields[name].type is TextList else format_option_value(value)
        for name, value in values.items()
    }
    ctx.default_map = defaults
    ctx.meta[_CONFIG_NAMES_TABLES] = any(name in defaults for name in _OPTIONS_THAT_NAME_TABLES)


def _not_for_configs_error(name: str, known: Collection[str]) -> OptionError:
    if name in _FORBIDDEN_IN_CONFIGS:
        cause = f"a config cannot set {as_flag(name)}"
        return OptionError(cause, "Remove the line, and give it as a flag.", [name])
    return unknown_option_error(name, known)
