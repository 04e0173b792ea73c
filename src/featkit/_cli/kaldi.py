"""`featkit kaldi`."""

from typing import Any

import click

from featkit._cli import report, shared
from featkit._cli.flags import Flag, KaldiCommand, complete_file, config_flag, flags_for
from featkit._commands.kaldi import PROGRAMS, tool
from featkit._errors import UsageError
from featkit._frontend.settings import JobOptions
from featkit._jit.startup import import_numpy
from featkit._options.declare import closest_name, pop_fields


class _Programs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(PROGRAMS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in PROGRAMS:
            return _command(cmd_name)
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        close = closest_name(cmd_name, PROGRAMS, 0.9)  # Kaldi has others with much the same names.
        hint = f" Did you mean {close}?" if close else ""
        raise click.UsageError(f"featkit has no program {cmd_name}.{hint}", ctx)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """By their names alone, since each would have to be imported to say more."""
        with formatter.section("Programs"):
            for name in self.list_commands(ctx):
                formatter.write_text(name)


def _command(name: str) -> click.Command:
    import_numpy()
    program = tool(name)

    def run(arguments: tuple[str, ...], **flags: Any) -> None:
        from featkit._commands.kaldi.base import KaldiCall

        try:
            program.check(arguments)
        except UsageError as error:
            raise click.UsageError(error.message, click.get_current_context()) from None
        given = {"jobs": 1} | shared.given(flags)
        allowed = shared.take_permission(given)
        with shared.working(name) as progress:
            running = JobOptions(
                **pop_fields(given, JobOptions), allow_commands=allowed, progress=progress
            )
            summary = program.run(KaldiCall(arguments, given, running))
        shared.summarise(name, summary, filtered="left out")

    own_config = Flag(
        "--config",
        heading="Running",
        metavar="FILE",
        multiple=True,
        help="Read options from a Kaldi config.",
    )
    parameters: list[click.Parameter] = [
        click.Argument(["arguments"], nargs=-1, shell_complete=complete_file),
        *flags_for(program.fields, "Options", program.defaults),
        *shared.leaving_out(),
        shared.no_sync(),
        shared.allow_commands(),
        shared.jobs("1"),
        own_config if program.reads_configs else config_flag(),
        *shared.kaldis_standard_flags(),
    ]
    return KaldiCommand(
        name, callback=run, params=parameters, help=program.about, usage=program.usage
    )


def _link(ctx: click.Context, _: click.Parameter, folder: str | None) -> None:
    if folder is not None and not ctx.resilient_parsing:
        from featkit._commands.kaldi.links import link_programs

        link_programs(folder)
        report.say("kaldi", "green", f"{len(PROGRAMS)} programs are in {folder}; put it on PATH")
        ctx.exit()


@click.group(cls=_Programs, subcommand_metavar="PROGRAM [ARGUMENTS]...")
@click.option(
    "--link",
    metavar="DIR",
    callback=_link,
    expose_value=False,
    help="Put a script with each program's name in this folder, for PATH.",
)
def kaldi() -> None:
    """Run one of Kaldi's programs, with no Kaldi installed.

    Each has Kaldi's command line and defaults, and a --help. Where Kaldi's would lose an utterance
    and go on, these fail, unless an input has ,p as in scp,p:wav.scp.

    \b
    Examples:
      featkit kaldi add-deltas scp:feats.scp ark:deltas.ark
      featkit kaldi --link bin && PATH=$PWD/bin:$PATH feat-to-dim scp:feats.scp -
    """
